"""The computations. They are the same in a simulation and at the sites."""

import numpy as np

import rewriter as rw

DELAYS = rw.FederatedType({"arr_delay": rw.TensorType(np.float64, [None])}, rw.CLIENTS)


def totals(flights):
    """Whole minutes. A secure sum takes no negative value, so late and early are added up apart."""
    arrived = ~np.isnan(flights["arr_delay"])
    minutes = np.where(arrived, flights["arr_delay"], 0).astype(np.int64)
    return {"late": np.sum(np.maximum(minutes, 0)), "early": np.sum(np.maximum(-minutes, 0)), "count": np.sum(arrived)}


def mean(total):
    return (total["late"] - total["early"]) / total["count"]


@rw.federated_computation(DELAYS)
def plain_mean(flights):
    return rw.federated_map(mean, rw.federated_sum(rw.federated_map(totals, flights)))


@rw.federated_computation(DELAYS)
def secure_mean(flights):
    return rw.federated_map(mean, rw.federated_secure_sum(rw.federated_map(totals, flights), max_input=10**9))
