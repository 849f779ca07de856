"""Sorting, searching, counting and quantiles."""

from typing import Any

import numpy as np

from rewriter.tracing.numpy_api.elementwise import where
from rewriter.tracing.numpy_api.indexing import take
from rewriter.tracing.numpy_api.registry import implements, inexact, promote, static, to_axes
from rewriter.tracing.numpy_api.shapes import along, expand_dims, merge_axes, moveaxis, ravel
from rewriter.tracing.tensors import Tensor, as_tensor, cast, operation


@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    x, axis = along(a, axis)
    return operation("sort", x, axis=axis)


@implements(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    x, axis = along(a, axis)
    return operation("argsort", x, axis=axis)


# What is sorted is also partitioned, at every place.
implements(np.partition)(lambda a, kth, axis=-1: _sort(a, axis))
implements(np.argpartition)(lambda a, kth, axis=-1: _argsort(a, axis))


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Tensor:
    return operation("searchsorted", *promote(as_tensor(a), as_tensor(v)), side=side)


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges = as_tensor(bins)
    below = _searchsorted(edges, x, "left" if right else "right")
    return where((edges[:1] > edges[-1:]).any(), edges.size - below, below)


@implements(np.unique)
def _unique(ar: Any, *, return_inverse: bool = False, return_counts: bool = False) -> Any:
    values = operation("unique", as_tensor(ar))
    if not (return_inverse or return_counts):
        return values
    inverse = _searchsorted(values, ar)
    return values, *[inverse] * return_inverse, *[_bincount(ravel(inverse))] * return_counts


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    x, table = as_tensor(element), ravel(test_elements)
    if x.dtype.kind == "U" or (table.dims[0] is not None and table.dims[0] <= 16):
        found = (expand_dims(x, -1) == table).any(-1)
    else:
        found = (_searchsorted(table, x, "right") > _searchsorted(table, x)) & (x == x)
    return ~found if invert else found


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Tensor:
    bins = as_tensor(x)
    operands = [
        cast(bins, np.int64) if bins.dtype.kind == "b" else bins,
        *([] if weights is None else [as_tensor(weights)]),
    ]
    return operation("bincount", *operands, minlength=static("minlength", minlength))


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Any, Any]:
    x = ravel(a)
    if isinstance(bins, str) or (not np.ndim(bins) and (range is None or isinstance(bins, Tensor))):
        raise TypeError("np.histogram needs fixed bins on traced values: give their edges, or a number and `range`")
    edges: Any = bins if isinstance(bins, Tensor) else np.histogram_bin_edges(np.zeros(0, x.dtype), bins, range)
    count = len(edges) - 1
    # Slots 0 and count + 1 catch what falls outside. The last bin holds its right edge too.
    slots = _searchsorted(edges, x, "right") - (x == edges[-1])
    totals = _bincount(slots, None if weights is None else ravel(weights), count + 2).reshape(count + 2)[1:-1]
    totals = totals if weights is None else cast(totals, as_tensor(weights).dtype)
    return totals / np.diff(edges).astype(np.float64) / totals.sum() if density else totals, edges


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (cast(each, np.float64) for each in (x, xp, fp))
    high = _searchsorted(xp, x, "right")
    (x0, x1), (f0, f1) = ([take(table, index, mode="clip") for index in (high - 1, high)] for table in (xp, fp))
    inside = f0 + (f1 - f0) / where(x1 == x0, 1, x1 - x0) * (x.clip(x0, x1) - x0)
    inside = inside if left is None else where(x < xp[0], left, inside)
    return inside if right is None else where(x > xp[-1], right, inside)


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    if method != "linear":
        raise TypeError(f"`method` must be 'linear' on traced values, but is {method!r}")
    x = inexact(a)
    axes = to_axes(axis, x.ndim)
    ordered = _sort(merge_axes(moveaxis(x, axes, range(len(axes))), 0, len(axes)), 0)
    fraction = cast(q, np.float64)
    fraction = operation("check", fraction, (fraction >= 0) & (fraction <= 1), message="a quantile is from 0 to 1")
    place = fraction * (ordered.shape[0] - 1)
    low, high = (take(ordered, cast(rounded(place), np.int64), 0) for rounded in (np.floor, np.ceil))
    share = expand_dims(cast(place - np.floor(place), promote(x, q)[0].dtype), range(fraction.ndim, low.ndim))
    result = where(np.isnan(ordered[-1]), np.nan, where(low == high, low, low * (1 - share) + high * share))
    return expand_dims(result, [fraction.ndim + each for each in axes]) if keepdims else result


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Any:
    return _quantile(
        a, (as_tensor(q) if isinstance(q, list | tuple) else q) / 100, axis, method=method, keepdims=keepdims
    )


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, 0.5, axis, keepdims=keepdims)
