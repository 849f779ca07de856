"""Sorting, searching and counting. Sorts are stable and put NaN last."""

from typing import Any

import numpy as np

from rewriter.ops.batching import batch_size, for_one, lift, on_next_axis, spread
from rewriter.ops.builders import Builder, Symbol
from rewriter.ops.checks import (
    INT64,
    INTEGER,
    REAL,
    check_axis,
    check_integer,
    check_kind,
    check_rank,
    common_dtype,
    same_size,
)
from rewriter.ops.record import Array, Spec, define

# Up to this many comparisons for each participant, making them all at once beats a search for each.
_FEW_COMPARISONS = 1024


def _sort_spec(x: Spec, *, axis: int) -> Spec:
    check_axis(axis, len(x.shape))
    return x


def _sort(x: Array, *, axis: int) -> Array:
    # The quicker sort is not stable, which shows only in the order of -0.0 and 0.0.
    mixed_zeros = x.dtype.kind == "f" and np.signbit(x[x == 0]).any()
    return np.sort(x, axis, stable=bool(mixed_zeros or x.dtype == np.float16))


def _argsort(x: Array, *, axis: int) -> Array:
    return np.argsort(x, axis, stable=True)


def _sort_derivative(b: Builder, g: Symbol, y: Symbol, x: Symbol, *, axis: int) -> list[Symbol]:
    return [b.scatter_add_along_axis(b.zeros_like(x), b.argsort(x, axis=axis), g, axis=axis)]


define("sort", _sort_spec, _sort, on_next_axis(_sort), derivative=_sort_derivative)
define("argsort", lambda x, *, axis: Spec(INT64, _sort_spec(x, axis=axis).shape), _argsort, on_next_axis(_argsort))


def _unique_batched(x: Array) -> Array | None:
    ordered = _sort(x.reshape(len(x), x[:1].size), axis=1)
    first = np.ones(ordered.shape, bool)
    first[:, 1:] = (ordered[:, 1:] != ordered[:, :-1]) & (ordered[:, :-1] == ordered[:, :-1])
    counts = first.sum(1)
    return ordered[first].reshape(len(x), counts[0]) if len(x) and (counts == counts[0]).all() else None


def _unique_derivative(b: Builder, g: Symbol, y: Symbol, x: Symbol) -> list[Symbol]:
    """Elements that tie share equally."""
    places = b.searchsorted(y, x, side="left")
    return [b.take(g / b.scatter_add(b.zeros_like(y), places, b.constant(1, y.dtype), axis=0), places, axis=0)]


define(
    "unique",
    lambda x: Spec(x.dtype, (None,)),
    for_one(_unique_batched),
    None,
    batched_if_uniform=_unique_batched,
    derivative=_unique_derivative,
)


def _searchsorted_spec(table: Spec, values: Spec, *, side: str) -> Spec:
    common_dtype(REAL, table, values)
    check_rank("a", table, 1)
    if side not in ("left", "right"):
        raise TypeError(f"`side` must be 'left' or 'right', not {side!r}")
    return Spec(INT64, values.shape)


def _searchsorted(table: Array, values: Array, *, side: Any) -> Any:
    """Counts the entries below each value (or not above it), so a table out of order has a meaning too."""
    return np.searchsorted(np.sort(table), values, side)


def _searchsorted_batched(tables: Array, values: Array, *, side: str) -> Any:
    if len(tables) == 1:
        return _searchsorted(tables[0], values, side=side)
    if tables[:1].size * values[:1].size > _FEW_COMPARISONS:
        return np.stack([_searchsorted(*pair, side=side) for pair in zip(tables, spread(values, len(tables)))])
    entries, values = lift(tables, values.ndim + 1), values[..., None]
    if side == "left":
        return (~(entries >= values) & ~np.isnan(entries)).sum(-1)
    return ((entries <= values) | np.isnan(values)).sum(-1)


define("searchsorted", _searchsorted_spec, _searchsorted, _searchsorted_batched)


def _bincount_spec(x: Spec, weights: Spec | None = None, *, minlength: int) -> Spec:
    check_kind("x", x, INTEGER)
    check_rank("x", x, 1)
    check_integer("minlength", minlength, 0)
    if weights is None:
        return Spec(INT64, (None,))
    check_kind("weights", weights, REAL)
    check_rank("weights", weights, 1)
    same_size("the lengths of `x` and `weights`", x.shape[0], weights.shape[0])
    return Spec(np.dtype(np.float64), (None,))


def _bincount_batched(x: Array, weights: Array | None = None, *, minlength: int) -> Array | None:
    low, high = (int(x.min()), int(x.max())) if x.size else (0, -1)
    if low < 0 or high > np.iinfo(np.int32).max:
        raise ValueError(f"bincount counts integers from 0 to 2**31 - 1, not {low if low < 0 else high}")
    if high >= minlength and (x.max(1) != high).any():
        return None
    size, length = len(x) if weights is None else batch_size(x, weights), max(minlength, high + 1)
    bins = (x.astype(np.intp, copy=False) + np.arange(size)[:, None] * length).ravel()
    if weights is None:
        return np.bincount(bins, minlength=size * length).reshape(size, length)
    totals = np.bincount(bins, spread(weights, size).ravel(), size * length)
    return totals.astype(np.float64, copy=False).reshape(size, length)


define(
    "bincount",
    _bincount_spec,
    for_one(_bincount_batched),
    None,
    batched_if_uniform=_bincount_batched,
    can_fail=True,
    derivative=lambda b, g, y, x, weights, minlength: [None, b.take(g, x, axis=0).astype(weights.dtype)],
)
