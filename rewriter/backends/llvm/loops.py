"""The one loop nest that maps, reductions and matrix products share. It runs vectors along the axis that suits best."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewriter.backends.llvm.ir import Function, Size, Vector, scalar_type
from rewriter.backends.llvm.memory import View, counting

# What an unknown dimension is taken to be, in choosing an axis.
_TYPICAL = 48


class Processor(NamedTuple):
    vector_bytes: int
    accumulators: int


class Fold(NamedTuple):
    """Folds over axes of these `sizes`. `across` names the LLVM reduction of one vector to one number.

    The totals may have a `dtype` of their own, from which `finish` gives the results.
    """

    sizes: Sequence[Size]
    start: Any
    across: str
    dtype: np.dtype[Any] | None = None
    finish: Callable[[Vector], Vector] = lambda total: total


def each_index(function: Function, sizes: Sequence[Size], body: Callable[..., Any]) -> None:
    _nest(function, sizes, [1] * len(sizes), lambda indices, _: body(*indices) and None, [])


def _nest(
    function: Function,
    sizes: Sequence[Size],
    steps: Sequence[int],
    body: Callable[[list[Size], list[Vector]], Any],
    carried: list[Vector],
    indices: Sequence[Size] = (),
) -> Any:
    if len(indices) == len(sizes):
        return body(list(indices), carried)
    size, step = sizes[len(indices)], steps[len(indices)]
    return function.loop(
        size, step, lambda i, inner: _nest(function, sizes, steps, body, inner, [*indices, i]), carried
    )


def fill(
    processor: Processor, out: View, operands: Sequence[View], compute: Callable[..., Vector], fold: Fold | None = None
) -> None:
    """Sets each element of `out` to `compute(*elements)`, or to the fold of `compute(total, *elements)`.

    Each operand has the axes of `out`, and then those of the fold.
    """
    function, rank = out.function, len(out.sizes)
    sizes = [*out.sizes, *(fold.sizes if fold else ())]
    widest = processor.vector_bytes // max(view.dtype.itemsize for view in (out, *operands))
    axis = _best_axis(out, operands, sizes, widest)
    length = 1 if axis is None else sizes[axis]
    width = min(widest, 1 << (_guess(length) - 1).bit_length()) if isinstance(length, int) else widest
    # A tile of `rows` by `columns` vectors stays in registers, so that a product loads each operand once for several.
    is_product = fold is not None and len(operands) > 1
    needed = -(-length // width) if isinstance(length, int) else 4
    columns = 1 if axis is None or axis >= rank else _even(needed, 4) if is_product else needed if needed <= 2 else 1
    across = [i for i in range(rank) if i != axis and sizes[i] != 1 and is_product]
    rows = _even(_guess(sizes[across[-1]]), min(8, processor.accumulators // columns)) if across else 1
    steps = [width * columns if i == axis else rows if across and i == across[-1] else 1 for i in range(len(sizes))]

    def mask_at(index: Size) -> Vector | None:
        if isinstance(length, int) and (
            index + width <= length if isinstance(index, int) else not length % (width * columns)
        ):
            return None
        lanes = Vector(function, np.dtype(np.int32), width)
        left = function.least(function.subtract(length, index), width)
        return counting(lanes).compare("lt", lanes.filled(function.emit(f"trunc i64 {left} to i32")))

    def tile(outer: list[Size], _: list[Vector]) -> None:
        places = [outer]
        if rows > 1:
            size, row = sizes[across[-1]], outer[across[-1]]
            # Past the end, the last row is done again.
            ends = [function.add(row, i) for i in range(rows)]
            ends = (
                ends
                if isinstance(size, int) and not size % rows
                else [function.least(x, function.add(size, -1)) for x in ends]
            )
            places = [_changed(outer, across[-1], index) for index in ends]
        masks: dict[Size, Vector | None] = {}
        if axis is not None and axis < rank:
            masks = {index: mask_at(index) for index in [function.add(outer[axis], i * width) for i in range(columns)]}
            places = [_changed(place, axis, index) for place in places for index in masks]
        own_masks = [masks[place[axis]] if masks and axis is not None else None for place in places]
        # Places that differ only along axes that an operand ignores share its load.
        keys = [
            [(i, tuple((a, x) for a, x in enumerate(place) if view.strides[a])) for i, view in enumerate(operands)]
            for place in places
        ]
        starts = {key: operands[key[0]].moved(key[1]) for key in dict.fromkeys(key for own in keys for key in own)}

        def step(inner: list[Size], totals: list[Vector]) -> list[Vector]:
            inner_mask = mask_at(inner[axis - rank]) if axis is not None and axis >= rank else None
            loaded, results = {}, []
            for number, (own, mask) in enumerate(zip(keys, own_masks)):
                for key in own:
                    if key not in loaded:
                        view = starts[key].moved(enumerate(inner, rank))
                        loaded[key] = view.load(width, 0 if axis is None else view.strides[axis], mask or inner_mask)
                result = compute(*totals[number : number + 1], *(loaded[key] for key in own))
                results.append(inner_mask.choose(result, totals[number]) if inner_mask else result)
            return results

        totals = [Vector(function, fold.dtype or out.dtype, width).like(fold.start)] * len(places) if fold else []
        for place, mask, result in zip(places, own_masks, _nest(function, sizes[rank:], steps[rank:], step, totals)):
            if fold and axis is not None and axis >= rank:
                out.moved(enumerate(place)).store(fold.finish(_across(fold, result)))
            else:
                result = fold.finish(result) if fold else result
                out.moved(enumerate(place)).store(result, 0 if axis is None else out.strides[axis], mask)

    _nest(function, sizes[:rank], steps[:rank], tile, [])


def _guess(size: Size) -> int:
    return size if isinstance(size, int) else _TYPICAL


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover `count`."""
    return -(-count // -(-count // most))


def _changed(place: list[Size], axis: int, index: Size) -> list[Size]:
    return [*place[:axis], index, *place[axis + 1 :]]


def _best_axis(out: View, operands: Sequence[View], sizes: Sequence[Size], width: int) -> int | None:
    def cost(axis: int) -> float:
        size, folded = _guess(sizes[axis]), axis >= len(out.sizes)
        views = operands if folded else (out, *operands)
        scattered = sum(view.strides[axis] not in (0, view.dtype.itemsize) for view in views)
        return (-(-size // width) * (1 + scattered * min(size, width)) + 4 * folded) / size

    return min((axis for axis in reversed(range(len(sizes))) if sizes[axis] != 1), key=cost, default=None)


def _across(fold: Fold, vector: Vector) -> Vector:
    single = Vector(vector.function, vector.dtype, 1)
    scalar = scalar_type(vector.dtype)
    first, flags = ([f"{scalar} 0.0"], "reassoc") if fold.across == "fadd" else ([], "")
    name = f"vector.reduce.{fold.across}.{vector.suffix}"
    return single.filled(vector.function.call(name, scalar, *first, str(vector), flags=flags))
