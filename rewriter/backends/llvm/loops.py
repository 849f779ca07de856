"""The one loop nest that maps, reductions and matrix products share. It runs vectors along the axis that suits best."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rewriter.backends.llvm.ir import Function, Size, Vector, scalar_type
from rewriter.backends.llvm.memory import View, counting

# What an unknown dimension is taken to be, in choosing an axis.
_TYPICAL = 48
_MOST_ROWS, _MOST_COLUMNS = 8, 4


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
    _Nest(processor, out, operands, compute, fold).write()


class _Load(NamedTuple):
    """An operand, at some indices along the axes that it does not ignore. Places that agree on those share a load."""

    operand: int
    indices: tuple[tuple[int, Size], ...]


class _Nest:
    """Vectors of `width` run along `axis`, which is one of the result's, one of the fold's, or None for scalars.

    A tile of `rows` by `columns` vectors stays in registers, so that a product loads each operand once for several.
    """

    def __init__(
        self,
        processor: Processor,
        out: View,
        operands: Sequence[View],
        compute: Callable[..., Vector],
        fold: Fold | None,
    ) -> None:
        self.function, self.out, self.operands, self.compute, self.fold = out.function, out, operands, compute, fold
        self.rank, self.sizes = len(out.sizes), [*out.sizes, *(fold.sizes if fold else ())]
        widest = processor.vector_bytes // max(view.dtype.itemsize for view in (out, *operands))
        self.axis = _best_axis(out, operands, self.sizes, widest)
        self.length = 1 if self.axis is None else self.sizes[self.axis]
        self.width = min(widest, 1 << (self.length - 1).bit_length()) if isinstance(self.length, int) else widest
        is_product = fold is not None and len(operands) > 1
        self.columns = self._columns(is_product)
        others = [axis for axis, size in enumerate(out.sizes) if axis != self.axis and size != 1]
        self.row_axis, self.rows = None, 1
        if is_product and others:
            self.row_axis = others[-1]
            self.rows = _even(
                _guess(self.sizes[self.row_axis]), min(_MOST_ROWS, processor.accumulators // self.columns)
            )
        steps = {self.row_axis: self.rows, self.axis: self.width * self.columns}
        self.steps = [steps.get(axis, 1) for axis in range(len(self.sizes))]

    def write(self) -> None:
        _nest(self.function, self.sizes[: self.rank], self.steps[: self.rank], lambda first, _: self._tile(first), [])

    def _columns(self, is_product: bool) -> int:
        if self.axis is None or self.axis >= self.rank:
            return 1
        vectors = -(-self.length // self.width) if isinstance(self.length, int) else _MOST_COLUMNS
        if is_product:
            return _even(vectors, _MOST_COLUMNS)
        # Two vectors are written out rather than looped over.
        return vectors if vectors <= 2 else 1

    def _mask(self, index: Size) -> Vector | None:
        """Which numbers of the vector that starts here lie inside the axis, unless all surely do."""
        function, length, width = self.function, self.length, self.width
        if isinstance(length, int):
            is_whole = index + width <= length if isinstance(index, int) else length % (width * self.columns) == 0
            if is_whole:
                return None
        lanes = Vector(function, np.dtype(np.int32), width)
        left = function.least(function.subtract(length, index), width)
        return counting(lanes).compare("lt", lanes.filled(function.emit(f"trunc i64 {left} to i32")))

    def _places(self, first: list[Size]) -> list[tuple[list[Size], Vector | None]]:
        """Where each vector of a tile starts, with its mask."""
        function, rows = self.function, [first]
        if self.row_axis is not None and self.rows > 1:
            size = self.sizes[self.row_axis]
            indices = [function.add(first[self.row_axis], i) for i in range(self.rows)]
            if not isinstance(size, int) or size % self.rows:
                # Past the end, the last row is done again.
                indices = [function.least(index, function.add(size, -1)) for index in indices]
            rows = [_changed(first, self.row_axis, index) for index in indices]
        if self.axis is None or self.axis >= self.rank:
            return [(row, None) for row in rows]
        starts = [function.add(first[self.axis], i * self.width) for i in range(self.columns)]
        masks = list(map(self._mask, starts))
        return [(_changed(row, self.axis, start), mask) for row in rows for start, mask in zip(starts, masks)]

    def _stride(self, view: View) -> Size:
        return 0 if self.axis is None else view.strides[self.axis]

    def _tile(self, first: list[Size]) -> None:
        fold, rank, places = self.fold, self.rank, self._places(first)
        folded_axis = self.axis - rank if self.axis is not None and self.axis >= rank else None
        loads = [
            [
                _Load(number, tuple((axis, index) for axis, index in enumerate(place) if view.strides[axis]))
                for number, view in enumerate(self.operands)
            ]
            for place, _ in places
        ]
        starts = {load: self.operands[load.operand].moved(load.indices) for load in dict.fromkeys(chain(*loads))}

        def step(inner: list[Size], totals: list[Vector]) -> list[Vector]:
            inner_mask = None if folded_axis is None else self._mask(inner[folded_axis])
            loaded, results = {}, []
            for number, (own, (_, mask)) in enumerate(zip(loads, places)):
                for load in own:
                    if load not in loaded:
                        view = starts[load].moved(enumerate(inner, rank))
                        loaded[load] = view.load(self.width, self._stride(view), mask or inner_mask)
                result = self.compute(*totals[number : number + 1], *(loaded[load] for load in own))
                results.append(inner_mask.choose(result, totals[number]) if inner_mask else result)
            return results

        zero = fold and Vector(self.function, fold.dtype or self.out.dtype, self.width).like(fold.start)
        results = _nest(self.function, self.sizes[rank:], self.steps[rank:], step, [zero] * len(places) if zero else [])
        for (place, mask), result in zip(places, results):
            if fold and folded_axis is not None:
                self.out.moved(enumerate(place)).store(fold.finish(_across(fold, result)))
            else:
                finished = fold.finish(result) if fold else result
                self.out.moved(enumerate(place)).store(finished, self._stride(self.out), mask)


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
