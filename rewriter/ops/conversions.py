"""The same numbers, or the same bits, under another dtype."""

from typing import Any

import numpy as np

from rewriter.ops.checks import NUMBER, REAL, common_dtype, named_dtype
from rewriter.ops.record import Array, Spec, define


def _cast_spec(x: Spec, *, dtype: str) -> Spec:
    common_dtype(REAL, x)
    return Spec(named_dtype(dtype), x.shape)


def _cast(x: Array, *, dtype: str) -> Any:
    """Where C leaves a float's conversion to an integer undefined, this saturates, and takes NaN to 0."""
    if x.dtype.kind != "f" or np.dtype(dtype).kind not in "iu":
        return x.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    low, high = np.float64(limits.min), np.float64(limits.max + 1)
    if not x.size or (low <= x.min() and x.max() < high):
        return x.astype(dtype)
    result = np.where((low <= x) & (x < high), x, 0).astype(dtype)
    result[x < low], result[x >= high] = limits.min, limits.max
    return result


define("cast", _cast_spec, _cast, _cast, elementwise=True, derivative=lambda b, g, y, x, dtype: [g.astype(x.dtype)])


def _bitcast_spec(x: Spec, *, dtype: str) -> Spec:
    target = named_dtype(dtype)
    if common_dtype(NUMBER, x).itemsize != target.itemsize or target.kind == "b":
        raise TypeError(f"`dtype` must be a number as wide as {x.dtype.name}, not {dtype}")
    return Spec(target, x.shape)


def _bitcast(x: Array, *, dtype: str) -> Any:
    """Every NaN gives the same bits, as no result may depend on a payload."""
    return (np.where(np.isnan(x), x.dtype.type("nan"), x) if x.dtype.kind == "f" else x).view(dtype)


define(
    "bitcast",
    _bitcast_spec,
    _bitcast,
    _bitcast,
    elementwise=True,
    derivative=lambda b, g, y, x, dtype: [g if x.dtype == dtype else None],
)

define("stop_gradient", lambda x: x, lambda x: x, lambda x: x, elementwise=True)
