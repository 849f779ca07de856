"""What an aggregator is, and those that bring updates to the server: means, plain or secure, and robust ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import rewriter as rw
from rewriter.learning.checks import number, part, positive, whole
from rewriter.learning.trees import kept_if, leaves, squared_norm, tree_map

# A secure sum counts more examples at one client as this many.
_MOST_WEIGHT = 2**20


class Aggregated(NamedTuple):
    """What an aggregator gives. All but `weights` is at the server."""

    state: Any
    # Zeros, if there is no weight.
    update: Any
    # The total weight behind the update.
    weight: Any
    # Each client's weight as it counted: 0 if it was dropped.
    weights: Any
    metrics: dict[str, Any]


class Aggregator(NamedTuple):
    """`init()` gives a state. `aggregate(state, updates, weights, key)`, in a federated computation, an `Aggregated`.

    The updates and their weights are at the clients, and the state and a fresh key at the server.
    """

    init: Callable[[], Any]
    aggregate: Callable[[Any, Any, Any, Any], Aggregated]
    # Whether `update * weight` is a sum of one term for each client, no longer than its update times its weight.
    is_mean: bool = False
    # That of the Gaussian mechanism, if all that it keeps and gives, metrics aside, is the result of one.
    noise_multiplier: float | None = None


def or_mean(name: str, aggregator: Any) -> Aggregator:
    return mean() if aggregator is None else part(name, aggregator, Aggregator, "mean()")


def count(flags: Any) -> Any:
    return rw.federated_sum(rw.federated_map(lambda flag: flag.astype(np.int64), flags))


def evenly(weights: Any) -> Any:
    """1 at each client that has any weight."""
    return rw.federated_map(lambda weight: (weight > 0).astype(weight.dtype), weights)


def with_metrics(inner: Aggregated, **metrics: Any) -> Aggregated:
    renamed = {}
    for name, value in inner.metrics.items():
        while name in metrics or name in renamed:
            name = f"inner_{name}"
        renamed[name] = value
    return inner._replace(metrics=metrics | renamed)


def mean(weighted: bool = True) -> Aggregator:
    """The mean, weighted by examples; or else of the clients that have any, each counting once."""

    def aggregate(state: Any, updates: Any, weights: Any, key: Any) -> Aggregated:
        weights = weights if weighted else evenly(weights)
        total, average = rw.federated_sum(weights), rw.federated_mean(updates, weights)
        update = rw.federated_map(lambda total, average: kept_if(total > 0, average), (total, average))
        return Aggregated(state, update, total, weights, {})

    return Aggregator(tuple, aggregate, is_mean=True)


def finite(inner: Aggregator | None = None) -> Aggregator:
    """Drops each update whose squared norm is NaN or infinite, with its weight, and counts those as `non_finite`."""
    rest = or_mean("inner", inner)

    def screen(update: Any, weight: Any) -> tuple[Any, Any, Any]:
        ok = np.isfinite(squared_norm(update))
        return kept_if(ok, update), np.where(ok, weight, 0), ~ok

    def aggregate(state: Any, updates: Any, weights: Any, key: Any) -> Aggregated:
        updates, weights, dropped = rw.federated_map(screen, (updates, weights))
        return with_metrics(rest.aggregate(state, updates, weights, key), non_finite=count(dropped))

    return rest._replace(aggregate=aggregate)


def secure_mean(bound: float, bits: int = 24, weighted: bool = True) -> Aggregator:
    """The mean, by secure sums of integers. Each element is cut to `±bound`, which is divided into `2**bits` steps.

    `out_of_range` counts the clients that had an element cut. A NaN counts as cut, and adds nothing.
    """
    bound, levels = positive("bound", bound), 2 ** (whole("bits", bits, 2) - 1)
    if bits > 32:
        raise ValueError(f"`bits` must be at most 32, not {bits}")
    offset = levels * _MOST_WEIGHT

    def encode(update: Any, weight: Any) -> tuple[Any, ...]:
        weight = np.minimum(weight.astype(np.float64), _MOST_WEIGHT)

        def steps(x: Any) -> Any:
            # The cast rounds towards zero, so a clip on the norm still holds.
            return (np.clip(x.astype(np.float64) / bound, -1, 1) * levels * weight).astype(np.int64) + offset

        is_cut: Any = sum(np.sum(~(np.abs(x) <= bound)) for x in leaves(update)) > 0
        return tree_map(steps, update), (weight * levels).astype(np.int64), is_cut.astype(np.int64), np.int64(1)

    def aggregate(state: Any, updates: Any, weights: Any, key: Any) -> Aggregated:
        weights, like = weights if weighted else evenly(weights), _stacks_of(updates.type_signature.member)

        def decode(sums: Any, total: Any, clients: Any) -> tuple[Any, Any]:
            step = bound / np.maximum(total, 1)
            return tree_map(lambda x, s: ((s - offset * clients) * step).astype(x.dtype), like, sums), total / levels

        sums, total, cut, clients = rw.federated_secure_sum(
            rw.federated_map(encode, (updates, weights)), np.int64(2 * offset)
        )
        update, weight = rw.federated_map(decode, (sums, total, clients))
        return Aggregated(state, update, weight, weights, {"out_of_range": cut})

    return Aggregator(tuple, aggregate, is_mean=True)


def trimmed_mean(fraction: float) -> Aggregator:
    """For each element, the mean without that fraction of the clients at either end (Yin et al., 2018)."""
    fraction = number("fraction", fraction, below=0.5)
    return _middle(lambda clients: (clients * fraction).astype(np.int64))


def median() -> Aggregator:
    """For each element, the median over the clients."""
    return _middle(lambda clients: np.maximum(clients - 1, 0) // 2)


def _middle(trimmed: Callable[[Any], Any]) -> Aggregator:
    """Each client with any weight counts once, and NaN sorts last. The server holds all the updates."""

    def as_rows(update: Any, weight: Any) -> Any:
        return tree_map(lambda x: x[None], (kept_if(weight > 0, update), weight > 0))

    def join(a: Any, b: Any) -> Any:
        return tree_map(lambda p, q: np.concatenate([p, q]), a, b)

    def middle(rows: Any) -> Any:
        clients = np.asarray(rows.shape[0], np.int64, like=rows)
        cut = trimmed(clients)
        total = np.sort(rows, axis=0)[cut : clients - cut].astype(np.float64).sum(axis=0)
        return (total / np.maximum(clients - 2 * cut, 1)).astype(rows.dtype)

    def report(joined: Any) -> Any:
        stacks, counted = joined
        return tree_map(lambda rows: middle(rows[counted]), stacks)

    def aggregate(state: Any, updates: Any, weights: Any, key: Any) -> Aggregated:
        rows, none = rw.federated_map(as_rows, (updates, weights)), _stacks_of(updates.type_signature.member)
        update = rw.federated_aggregate(rows, (none, np.zeros(0, bool)), join, join, report)
        return Aggregated(state, update, rw.federated_sum(evenly(weights)), evenly(weights), {})

    return Aggregator(tuple, aggregate)


def _stacks_of(type_: Any) -> Any:
    """A stack with no rows for each tensor of a type."""
    if isinstance(type_, rw.TensorType):
        return np.zeros((0, *(size or 0 for size in type_.shape)), type_.dtype)
    stacks = list(map(_stacks_of, type_))
    return dict(zip(type_.names, stacks)) if any(type_.names) else tuple(stacks)
