"""Rearranging tensors by sizes that may be unknown, each time with the most static operation that serves."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from rewriter.importers.tff.limits import check_elements
from rewriter.importers.tff.tensors import Size, Tensor, apply, checked, constant, index, to_size
from rewriter.ops import Shape

_LISTED = 1024


def static(sizes: Sequence[Size]) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in sizes)


def product(sizes: Sequence[Size]) -> Size:
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if isinstance(size, Tensor)]
    if not (unknown and known):
        return known
    return reduce(lambda a, b: a * b, unknown if known == 1 else [*unknown, index(known)])


def smaller(a: Size, b: Size) -> Size:
    return to_size(apply("minimum", index(a), index(b)))


def larger(a: Size, b: Size) -> Size:
    return to_size(apply("maximum", index(a), index(b)))


def with_size(x: Tensor, axis: int, *sizes: Size) -> list[Size]:
    """The sizes of `x`, with these in place of the one at `axis`."""
    own = x.sizes
    return [*own[:axis], *sizes, *own[axis + 1 :]]


def refine(x: Tensor, shape: Shape) -> Tensor:
    """`x`, whose type now has each size that `shape` knows."""
    if len(shape) != x.rank or any(a != b and None not in (a, b) for a, b in zip(x.shape, shape)):
        raise TypeError(f"{x.type} cannot have the shape {list(shape)}")
    merged = tuple(own if size is None else size for own, size in zip(x.shape, shape))
    return x if merged == x.shape else apply("ensure_shape", x, shape=merged)


def reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    sizes = _without_wildcard(x, list(sizes))
    if sizes == x.sizes:
        return x
    shape = tuple(size if isinstance(size, int) else -1 for size in sizes)
    if -1 not in shape or (shape.count(-1) == 1 and 0 not in shape):
        return x if x.shape == static(sizes) else apply("reshape", x, shape=shape)
    if like := measured(sizes):
        return apply("reshape_like", x, like)
    return refine(apply("reshape_to", x, *map(index, sizes)), tuple(None if size == -1 else size for size in shape))


def broadcast(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    if list(sizes) == x.sizes:
        return x
    if None not in static(sizes):
        return apply("broadcast_to", x, shape=static(sizes))
    if like := measured(sizes):
        return apply("broadcast_like", x, like)
    return refine(apply("broadcast_to_sizes", x, *map(index, sizes)), static(sizes))


def zeros(sizes: Sequence[Size], dtype: Any) -> Tensor:
    return broadcast(constant(np.zeros((), dtype), dtype), sizes)


def arange(count: Size) -> Tensor:
    if isinstance(count, int) and count <= _LISTED:
        return constant(range(count), np.int64)
    check_elements(static([count]))
    return refine(apply("arange", index(count)), static([count]))


def expand(x: Tensor, before: int = 0, after: int = 0) -> Tensor:
    """`x` with new axes of size 1 at either end."""
    for axis in [0] * before + list(range(before + x.rank, before + x.rank + after)):
        x = apply("expand_dims", x, axis=axis)
    return x


def transpose(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x if list(axes) == list(range(x.rank)) else apply("transpose", x, axes=tuple(axes))


def move_axis(x: Tensor, source: int, target: int) -> Tensor:
    axes = [axis for axis in range(x.rank) if axis != x.axis(source)]
    axes.insert(x.axis(target), x.axis(source))
    return transpose(x, axes)


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    filled = [x for x in tensors if x.shape[axis] != 0] or tensors[:1]
    return filled[0] if len(filled) == 1 else apply("concatenate", *filled, axis=axis)


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate([apply("expand_dims", x, axis=axis) for x in tensors], axis)


def cut(x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
    """Python's slice on one axis."""
    if (size := x.shape[axis]) is not None and step > 0:
        start, stop, _ = slice(start, stop).indices(size)
        stop = max(start, stop)
    if not start and stop in (None, size) and step == 1:
        return x
    return apply("slice", x, axis=axis, start=start, stop=stop, step=step)


def take(x: Tensor, indices: Size, axis: int = 0) -> Tensor:
    return apply("take", x, indices if isinstance(indices, Tensor) else index(indices), axis=axis)


def compress(x: Tensor, mask: Tensor) -> Tensor:
    """The rows of `x` that `mask` marks."""
    if mask.value is None:
        return apply("compress", x, mask, axis=0)
    return take(x, constant(np.flatnonzero(mask.value), np.int64))


def from_front(indices: Tensor) -> Tensor:
    """Indices as TensorFlow takes them: a negative one fails, where ours counts from the end."""
    return checked(indices, indices >= 0, "an index is negative")


def _without_wildcard(x: Tensor, sizes: list[Size]) -> list[Size]:
    """`sizes` with its -1 worked out, if the unknown sizes cancel."""
    if sizes.count(-1) != 1:
        return sizes
    own, others = x.sizes, []
    for size in sizes:
        if isinstance(size, Tensor) and size in own:
            own.remove(size)
        elif size != -1:
            others.append(size)
    whole, part = product(own), product(others)
    if isinstance(whole, int) and isinstance(part, int) and part > 0 and whole % part == 0:
        return [whole // part if size == -1 else size for size in sizes]
    return sizes


def measured(sizes: Sequence[Size]) -> Tensor | None:
    """The tensor whose sizes these are, if there is one."""
    sources = (size.operand_of("dimension") for size in sizes if isinstance(size, Tensor))
    return next((x for x in sources if x and x.sizes == list(sizes)), None)
