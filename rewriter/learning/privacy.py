"""Differential privacy for each client (McMahan et al., 2018), with adaptive clipping as in Andrew et al. (2021)."""

import math
from typing import Any

import numpy as np

import rewriter as rw
from rewriter.learning.aggregators import Aggregated, Aggregator, count, evenly, finite, or_mean, with_metrics
from rewriter.learning.checks import number, positive, whole
from rewriter.learning.clipping import Adaptive, adaptive, clip
from rewriter.learning.sampling import Poisson, Sampling, checked
from rewriter.learning.trees import leaves, tree_map

# The accountant's series for fractional orders may not converge.
_ORDERS = [*range(2, 64), 128, 256, 512, 1024]


def private_mean(
    norm: float | Adaptive, noise_multiplier: float, clients_per_round: float, inner: Aggregator | None = None
) -> Aggregator:
    """Clips each update to `norm`, adds them up with Gaussian noise, and divides by the clients expected in a round.

    Each client counts once, and one whose update is not finite is dropped. A round with no clients is noise alone,
    as skipping it would tell. `inner` does the adding, and may be a `secure_mean`.
    """
    rest, multiplier = or_mean("inner", inner), number("noise_multiplier", noise_multiplier)
    expected = positive("clients_per_round", clients_per_round)
    if not rest.is_mean:
        raise ValueError("`inner` must be a mean with no state: noise does not hide a client in any other aggregate")
    adapts = isinstance(norm, Adaptive)
    bound = norm if isinstance(norm, Adaptive) else adaptive(positive("norm", norm))
    # The count of clients below the estimate takes a little of the budget, and the sum has the rest.
    count_noise = max(expected / 20, multiplier) if multiplier else 0.0
    sum_noise = (multiplier**-2 - (2 * count_noise) ** -2) ** -0.5 if adapts and multiplier else multiplier

    def noised(average: Any, weight: Any, limit: Any, key: Any) -> Any:
        keys = iter(rw.random.split(key, len(leaves(average))))

        def one(x: Any) -> Any:
            wide = np.promote_types(x.dtype, np.float32)
            noise = rw.random.normal(next(keys), x.shape, wide) * (sum_noise * limit / expected).astype(wide)
            return (x * (weight / expected).astype(wide) + noise).astype(x.dtype)

        return tree_map(one, average)

    def adapted(estimate: Any, below: Any, clients: Any, key: Any) -> Any:
        return bound.moved(estimate, 0.5 + (below - clients / 2 + count_noise * rw.random.normal(key)) / expected)

    def aggregate(state: Any, updates: Any, weights: Any, key: Any) -> Aggregated:
        sum_key, count_key, inner_key = rw.federated_map(lambda key: tuple(rw.random.split(key, 3)), key)
        estimate, weights = state["norm"], evenly(weights)
        limit = rw.federated_map(bound.bound, estimate)
        updates, norms = rw.federated_map(clip, (updates, rw.federated_broadcast(limit)))
        result = rest.aggregate(state["inner"], updates, weights, inner_key)
        if adapts:
            below = rw.federated_map(
                lambda norm, estimate, weight: (norm <= estimate) & (weight > 0),
                (norms, rw.federated_broadcast(estimate), weights),
            )
            estimate = rw.federated_map(adapted, (estimate, count(below), rw.federated_sum(weights), count_key))
        return with_metrics(result, clipping_norm=limit)._replace(
            state=rw.federated_zip({"norm": estimate, "inner": result.state}),
            update=rw.federated_map(noised, (result.update, result.weight, limit, sum_key)),
            weight=rw.federated_value(np.float64(expected), rw.SERVER),
        )

    def init() -> Any:
        return {"norm": np.float64(bound.initial), "inner": rest.init()}

    return finite(Aggregator(init, aggregate, noise_multiplier=multiplier))


def epsilon(
    noise_multiplier: float, rounds: int, delta: float, sampling: Sampling | None = None, population: int | None = None
) -> float:
    """The ε that `private_mean` spends in so many rounds, by the Rényi accountant of `dp-accounting`.

    With `poisson` sampling, or with none, it is for adding or removing one client. With `uniform` sampling, which
    needs the size of the `population`, it is for replacing one, and that can move the sum twice as far.
    """
    import dp_accounting

    multiplier, rounds = number("noise_multiplier", noise_multiplier), whole("rounds", rounds, 0)
    delta = number("delta", delta, below=1, zero=False)
    if not (rounds and multiplier):
        return math.inf if rounds else 0.0
    relation, event = dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE, dp_accounting.GaussianDpEvent(multiplier)
    if isinstance(sampling, Poisson):
        event = dp_accounting.PoissonSampledDpEvent(sampling.rate, event)
    elif sampling is not None:
        size = whole("population", population)
        relation, event = dp_accounting.NeighboringRelation.REPLACE_ONE, dp_accounting.GaussianDpEvent(multiplier / 2)
        event = dp_accounting.SampledWithoutReplacementDpEvent(size, checked(sampling, size).clients, event)
    accountant = dp_accounting.rdp.RdpAccountant(_ORDERS, relation)
    return float(accountant.compose(event, rounds).get_epsilon(delta))
