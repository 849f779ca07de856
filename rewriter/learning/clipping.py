"""Bounds on the size of each client's update: fixed, or following a quantile (Andrew et al., 2021)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import rewriter as rw
from rewriter.learning.aggregators import Aggregated, Aggregator, count, or_mean, with_metrics
from rewriter.learning.checks import number, positive
from rewriter.learning.trees import kept_if, leaves, scaled, squared_norm


class Adaptive(NamedTuple):
    initial: float
    quantile: float
    rate: float
    multiplier: float
    increment: float

    def bound(self, estimate: Any) -> Any:
        return estimate * self.multiplier + self.increment

    def moved(self, estimate: Any, fraction_below: Any) -> Any:
        return (estimate * np.exp(self.rate * (self.quantile - fraction_below))).astype(estimate.dtype)


def adaptive(
    initial: float = 1.0, quantile: float = 0.8, rate: float = 0.2, *, multiplier: float = 1.0, increment: float = 0.0
) -> Adaptive:
    """A norm that adapts: `estimate * multiplier + increment`, for an estimate of a quantile of the clients' norms.

    Each round multiplies the estimate by `exp(rate * (quantile - the fraction of clients at or below it))`.
    """
    return Adaptive(
        positive("initial", initial),
        number("quantile", quantile, most=1),
        number("rate", rate),
        positive("multiplier", multiplier),
        number("increment", increment),
    )


def clip(update: Any, bound: Any) -> tuple[Any, Any]:
    """The update, no longer than the bound, and how long it was."""
    norm = np.sqrt(squared_norm(update))
    return scaled(update, np.where(norm > bound, bound / norm, 1)), norm


def _zero(update: Any, bound: Any) -> tuple[Any, Any]:
    norm = np.max(np.stack([np.max(np.abs(x), initial=0) for x in leaves(update)]))
    return kept_if(norm <= bound, update), norm


def clipped(norm: float | Adaptive, inner: Aggregator | None = None) -> Aggregator:
    """Scales each update down to a Euclidean norm, over all its arrays. Reports `clipped` and `clipping_norm`."""
    return _bounded(clip, "clipped", "clipping_norm", norm, or_mean("inner", inner))


def zeroed(norm: float | Adaptive, inner: Aggregator | None = None) -> Aggregator:
    """Puts zeros for each update with an element larger than `norm`, or NaN. Reports `zeroed` and `zeroing_norm`."""
    return _bounded(_zero, "zeroed", "zeroing_norm", norm, or_mean("inner", inner))


def _bounded(
    limit: Callable[[Any, Any], tuple[Any, Any]], counted: str, named: str, norm: float | Adaptive, inner: Aggregator
) -> Aggregator:
    def within(bound: Any, state: Any, updates: Any, weights: Any, key: Any) -> tuple[Aggregated, Any]:
        shared = rw.federated_broadcast(bound)
        updates, norms = rw.federated_map(limit, (updates, shared))
        over = rw.federated_map(lambda norm, bound: ~(norm <= bound), (norms, shared))
        result = inner.aggregate(state, updates, weights, key)
        return with_metrics(result, **{counted: count(over), named: bound}), norms

    if not isinstance(norm, Adaptive):
        fixed = np.float64(positive("norm", norm))
        return inner._replace(aggregate=lambda *given: within(rw.federated_value(fixed, rw.SERVER), *given)[0])

    def adapted(estimate: Any, below: Any, clients: Any) -> Any:
        return np.where(clients > 0, norm.moved(estimate, below / np.maximum(clients, 1)), estimate)

    def aggregate(state: Any, updates: Any, weights: Any, key: Any) -> Aggregated:
        result, norms = within(rw.federated_map(norm.bound, state["norm"]), state["inner"], updates, weights, key)
        below, present = rw.federated_map(
            lambda norm, estimate, weight: ((norm <= estimate) & (weight > 0), weight > 0),
            (norms, rw.federated_broadcast(state["norm"]), result.weights),
        )
        estimate = rw.federated_map(adapted, (state["norm"], count(below), count(present)))
        return result._replace(state=rw.federated_zip({"norm": estimate, "inner": result.state}))

    # The estimate follows exact counts, so no noise further in makes it private.
    return Aggregator(lambda: {"norm": np.float64(norm.initial), "inner": inner.init()}, aggregate)
