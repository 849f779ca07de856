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


def loss(weights, flights):
    """Of a line that predicts the delay on arrival from that on departure, in hours. Cancelled flights count as 0."""
    known = ~np.isnan(flights["arr_delay"] + flights["dep_delay"])
    x, y = (np.where(known, flights[name], 0) / 60 for name in ("dep_delay", "arr_delay"))
    return np.mean(np.where(known, weights["slope"] * x + weights["offset"] - y, 0) ** 2)


training = rw.learning.fed_avg(
    loss,
    {"slope": np.float64(0), "offset": np.float64(0)},
    {"dep_delay": np.zeros(1), "arr_delay": np.zeros(1)},
    client_optimizer=rw.learning.sgd(0.5),
    epochs=5,
)


def train(clients, rounds=2):
    state = training.initialize()
    for _ in range(rounds):
        state, _ = training.next(state, clients)
    return {name: float(weight) for name, weight in state.weights.items()}
