"""Tensor operations as loops over views. Each gives a view that is held once for its caller."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from rewriter.backends.llvm import arithmetic
from rewriter.backends.llvm.ir import BOOL, INT64, Function, Size, Uncovered, Vector
from rewriter.backends.llvm.loops import Fold, Processor, each_index, fill
from rewriter.backends.llvm.memory import View, Workspace
from rewriter.graph.nodes import Node


class Operations:
    """Writes operations into one function, with buffers from its workspace."""

    def __init__(self, function: Function, workspace: Workspace, processor: Processor) -> None:
        self.function, self.workspace, self.processor = function, workspace, processor

    def apply(self, node: Node, operands: Sequence[View]) -> View:
        name, attributes, dtype = node.detail.op.name, dict(node.detail.attributes), node.detail.type_signature.dtype
        if name in arithmetic.ELEMENTWISE:
            return self._map(partial(arithmetic.ELEMENTWISE[name], **attributes), dtype, *operands)
        exponent = node.inputs[-1].constant
        if name == "power" and exponent is not None and exponent.ndim == 1 and exponent[0] in arithmetic.POWERS:
            return self._map(arithmetic.POWERS[exponent[0]], dtype, operands[0])
        if name in ("sum", "max", "min", "any", "all"):
            return self._reduce(name, operands[0], **attributes)
        if name in ("argmax", "argmin"):
            return self._position("gt" if name == "argmax" else "lt", operands[0], **attributes)
        if name in _VIEWS:
            return self.workspace.hold(_VIEWS[name](*operands, **attributes))  # type: ignore[no-any-return]
        if name not in _COMPUTED:
            raise Uncovered(name)
        return _COMPUTED[name](self, *operands, **attributes)

    def copy(self, source: View, target: View) -> View:
        fill(self.processor, target, [source], lambda x: x)
        return target

    def copied(self, source: View, padded: bool = True) -> View:
        return self.copy(source, self.workspace.allocate(source.dtype, source.sizes, padded))

    def integer(self, size: Size) -> View:
        out = self.workspace.allocate(INT64, ())
        out.store(Vector(self.function, INT64, 1).filled(size))
        return out

    def _map(self, compute: Callable[..., Vector], dtype: np.dtype[Any], *operands: View) -> View:
        out = self.workspace.allocate(dtype, _broadcast(*(x.sizes for x in operands)))
        fill(self.processor, out, [x.stretched(out.sizes) for x in operands], compute)
        return out

    def _reduce(self, name: str, x: View, axes: Sequence[int], keepdims: bool) -> View:
        kept, folded = [i for i in range(len(x.sizes)) if i not in axes], [x.sizes[i] for i in axes]
        out, model = self.workspace.allocate(x.dtype, [x.sizes[i] for i in kept]), Vector(self.function, x.dtype, 1)
        combine: Callable[..., Vector]
        if name == "sum":
            combine, fold = arithmetic.add, Fold(folded, 0, "fadd" if model.is_float else "add")
        else:
            which = "max" if name in ("max", "any") else "min"
            combine, total = (
                partial(_more_extreme, which),
                model.of(f"i{x.dtype.itemsize}") if model.is_float else model,
            )
            finish = partial(arithmetic.unranked, x.dtype) if model.is_float else lambda each: each
            start = _limits(total.dtype)[which == "min"]
            fold = Fold(folded, start, arithmetic.extreme_name(which, total), total.dtype, finish)
        for size in folded if name in ("max", "min") else ():
            self.function.require(size, "sgt", 0)
        fill(self.processor, out, [_transpose(x, [*kept, *axes])], combine, fold)
        for axis in axes if keepdims else ():
            out = _expand_dims(out, axis)
        return out

    def sum_like(self, x: View, like: View) -> View:
        added = len(x.sizes) - len(like.sizes)
        wanted = (*[1] * added, *like.sizes)
        for own, size in zip(x.sizes, wanted):
            if size != 1:
                self.function.require(own, "eq", size)
        axes = [i for i, size in enumerate(wanted) if size == 1]
        return self._reduce("sum", x, axes, keepdims=True).at(0, *[0] * added)

    def _position(self, relation: str, x: View, axis: int) -> View:
        """The first NaN, or else the first extreme."""
        self.function.require(x.sizes[axis], "sgt", 0)
        rows = _transpose(x, [*(i for i in range(len(x.sizes)) if i != axis), axis])
        out, integer = self.workspace.allocate(INT64, rows.sizes[:-1]), Vector(self.function, INT64, 1)

        def search(*place: Size) -> None:
            def step(index: Size, best: list[Vector]) -> list[Vector]:
                item = rows.at(0, *place, index).load()
                better = (item.compare(relation, best[0]) | item.compare("ne", item)) & best[0].compare("eq", best[0])
                return [better.choose(item, best[0]), better.choose(integer.filled(index), best[1])]

            start = [rows.at(0, *place).load(), integer.like(0)]
            out.at(0, *place).store(self.function.loop(x.sizes[axis], 1, step, start)[1])

        each_index(self.function, out.sizes, search)
        return out

    def matmul(self, p: View, q: View) -> View:
        batch = _broadcast(p.sizes[:-2], q.sizes[:-2])
        left, right = "mk"[len(p.sizes) < 2 :], "kn"[: min(len(q.sizes), 2)]
        labels = "".join(chr(ord("A") + i) for i in range(len(batch)))
        p, q = p.stretched([*batch, *p.sizes[-2:]]), q.stretched([*batch, *q.sizes[-2:]])
        return self.einsum(p, q, subscripts=f"{labels}{left},{labels}{right}->{labels}{left[:-1]}{right[1:]}")

    def einsum(self, *operands: View, subscripts: str) -> View:
        inputs, output = subscripts.split("->")
        words, views, copies = inputs.split(","), list(operands), []
        if len(words) != 2 or any(len(set(word)) < len(word) for word in words):
            raise Uncovered("an einsum that is not a plain product of two")
        sizes: dict[str, Size] = {}
        for word, view in zip(words, views):
            for label, size in zip(word, view.sizes):
                self.function.require(sizes.setdefault(label, size), "eq", size)
        folded = [label for label in sizes if label not in output]
        # An operand that is read many times is worth laying out along the result's rows.
        for i, word in enumerate(words):
            along = output[-1:] and output[-1] in word and not set(output) <= set(word)
            if along and views[i].strides[word.index(output[-1])] != views[i].dtype.itemsize and sizes[output[-1]] != 1:
                words[i] = word.replace(output[-1], "") + output[-1]
                views[i] = self.copied(_transpose(views[i], [word.index(label) for label in words[i]]))
                copies.append(views[i])
        out = self.workspace.allocate(views[0].dtype, [sizes[label] for label in output])
        aligned = [
            view.with_axes((sizes[x], view.strides[word.index(x)] if x in word else 0) for x in (*output, *folded))
            for word, view in zip(words, views)
        ]
        across = {"f": "fadd", "b": "or"}.get(out.dtype.kind, "add")
        fill(self.processor, out, aligned, arithmetic.multiply_add, Fold([sizes[x] for x in folded], 0, across))
        self.workspace.release(*copies)
        return out

    def reshape(self, x: View, shape: Sequence[Size]) -> View:
        own, wanted = ([size for size in sizes if size != -1] for sizes in (x.sizes, shape))
        if -1 in shape:
            known, unknown = [n for n in own if isinstance(n, int)], [n for n in own if not isinstance(n, int)]
            ratio, rest = divmod(math.prod(known), math.prod(map(int, wanted)) or 1)
            # An unknown dimension may not grow, as buffers are sized by the largest that the inputs have.
            if rest or 0 in wanted or (unknown and (len(unknown), ratio) != (1, 1)):
                raise Uncovered("a reshape that changes an unknown dimension")
            shape = [(unknown[0] if unknown else ratio) if size == -1 else size for size in shape]
        self.function.require(self._count(x.sizes), "eq", self._count(shape))
        if [size for size in x.sizes if size != 1] == [size for size in shape if size != 1]:
            strides = (stride for size, stride in x.axes if size != 1)
            return self.workspace.hold(x.with_axes((n, 0 if n == 1 else next(strides)) for n in shape))  # type: ignore[no-any-return]
        packed = self.copied(x, padded=False)
        return replace(View.packed(self.function, packed.pointer, x.dtype, shape), buffer=packed.buffer)

    def _count(self, sizes: Sequence[Size]) -> Size:
        return self.function.multiply(sizes[0], self._count(sizes[1:])) if sizes else 1

    def concatenate(self, *parts: View, axis: int) -> View:
        lengths = [_known(part.sizes[axis]) for part in parts]
        out = self.workspace.allocate(parts[0].dtype, _put(parts[0].sizes, axis, sum(lengths)))
        for i, part in enumerate(parts):
            target = _slice(out, axis, sum(lengths[:i]), sum(lengths[: i + 1]), 1)
            self.copy(_ensure_shape(part, target.sizes), target)
        return out

    def pad(self, x: View, widths: Sequence[tuple[int, int]]) -> View:
        sizes = [_known(size) + sum(ends) if any(ends) else size for size, ends in zip(x.sizes, widths)]
        out = self.workspace.allocate(x.dtype, sizes)
        fill(self.processor, out, [out], lambda each: each.like(0))
        self.copy(x, replace(out.moved(enumerate(before for before, _ in widths)), sizes=x.sizes))
        return out

    def check(self, x: View, condition: View, message: str) -> View:
        holds = self._reduce("all", condition, range(len(condition.sizes)), keepdims=False)
        self.function.branch(holds.load().first(), "failed")
        self.workspace.release(holds)
        return self.workspace.hold(x)  # type: ignore[no-any-return]

    def _index(self, view: View, size: Size) -> Size:
        index = arithmetic.cast(view.load(), INT64)
        if view.dtype.kind == "i":
            index = index.compare("lt", 0).choose(index + index.filled(size), index)
        self.function.require(checked := index.first(), "ult", size)
        return checked

    def take(self, x: View, indices: View, axis: int) -> View:
        out = self.workspace.allocate(x.dtype, _put(x.sizes, axis, *indices.sizes))

        def move(*place: Size) -> None:
            self.copy(x.at(axis, self._index(indices.at(0, *place), x.sizes[axis])), out.at(axis, *place))

        each_index(self.function, indices.sizes, move)
        return out

    def compress(self, x: View, mask: View, axis: int) -> View:
        self.function.require(mask.sizes[0], "eq", x.sizes[axis])
        out = self.workspace.allocate(x.dtype, x.sizes)
        self.workspace.cover(x.sizes[axis])

        def move(index: Size, kept: list[Vector]) -> list[Vector]:
            # What is not chosen is written over, which is quicker than a branch.
            self.copy(x.at(axis, index), out.at(axis, kept[0].first()))
            return [kept[0] + arithmetic.cast(mask.at(0, index).load(), INT64)]

        (count,) = self.function.loop(x.sizes[axis], 1, move, [Vector(self.function, INT64, 1).like(0)])
        return replace(out, sizes=tuple(_put(x.sizes, axis, count.first())))

    def scatter_add(self, x: View, indices: View, updates: View, axis: int) -> View:
        out, updates = self.copied(x), updates.stretched(_put(x.sizes, axis, *indices.sizes))

        def move(*place: Size) -> None:
            target = out.at(axis, self._index(indices.at(0, *place), x.sizes[axis]))
            fill(self.processor, target, [target, updates.at(axis, *place)], arithmetic.add)

        each_index(self.function, indices.sizes, move)
        return out

    def _along(self, x: View, indices: View, axis: int, move: Callable[[View, Sequence[Size]], None]) -> None:
        """Hands `move` each element of `x` that is chosen, and the place of its index."""
        for own, size in zip(_put(x.sizes, axis), _put(indices.sizes, axis)):
            self.function.require(own, "eq", size)

        def chosen(*place: Size) -> None:
            move(x.at(0, *_put(place, axis, self._index(indices.at(0, *place), x.sizes[axis]))), place)

        each_index(self.function, indices.sizes, chosen)

    def take_along_axis(self, x: View, indices: View, axis: int) -> View:
        out = self.workspace.allocate(x.dtype, indices.sizes)
        self._along(x, indices, axis, lambda element, place: out.at(0, *place).store(element.load()))
        return out

    def scatter_add_along_axis(self, x: View, indices: View, updates: View, axis: int) -> View:
        out, updates = self.copied(x), updates.stretched(indices.sizes)

        def move(element: View, place: Sequence[Size]) -> None:
            element.store(arithmetic.add(element.load(), updates.at(0, *place).load()))

        self._along(out, indices, axis, move)
        return out


def _more_extreme(which: str, total: Vector, x: Vector) -> Vector:
    return arithmetic.extreme(which, total, arithmetic.ranked(which, x) if x.is_float else x)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _broadcast(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    columns = zip(*([*[1] * (rank - len(shape)), *shape] for shape in shapes))
    return [max(sizes, key=lambda size: (size != 1, isinstance(size, int))) for sizes in columns]


def _put(sizes: Sequence[Size], axis: int, *new: Size) -> list[Size]:
    return [*sizes[:axis], *new, *sizes[axis + 1 :]]


def _known(size: Size) -> int:
    if not isinstance(size, int):
        raise Uncovered("a change to an unknown dimension")
    return size


def _transpose(x: View, axes: Sequence[int]) -> View:
    return x.with_axes(x.axes[axis] for axis in axes)


def _expand_dims(x: View, axis: int) -> View:
    return x.with_axes([*x.axes[:axis], (1, 0), *x.axes[axis:]])


def _ensure_shape(x: View, shape: Sequence[Size | None]) -> View:
    sizes = [own if size is None else size for own, size in zip(x.sizes, shape)]
    for own, size in zip(x.sizes, sizes):
        x.function.require(own, "eq", size)
    return replace(x, sizes=tuple(sizes))


def _squeeze(x: View, axis: int) -> View:
    x.function.require(x.sizes[axis], "eq", 1)
    return x.at(axis, 0)


def _slice(x: View, axis: int, start: int | None, stop: int | None, step: int) -> View:
    function, size = x.function, x.sizes[axis]
    if step == 1 and not isinstance(size, int):

        def place(index: int) -> Size:
            return function.least(index, size) if index >= 0 else function.subtract(size, function.least(-index, size))

        end = size if stop is None else place(stop)
        first = function.least(place(start or 0), end)
        return replace(x.moved([(axis, first)]), sizes=tuple(_put(x.sizes, axis, function.subtract(end, first))))
    chosen = range(_known(size))[start:stop:step]
    if not chosen:
        raise Uncovered("a tensor with no elements")
    own = (len(chosen), x.function.multiply(x.strides[axis], step if len(chosen) > 1 else 0))
    return x.moved([(axis, chosen.start)]).with_axes([*x.axes[:axis], own, *x.axes[axis + 1 :]])


def _windows(x: View, axis: int, size: int) -> View:
    own = (_known(x.sizes[axis]) - size + 1, x.strides[axis])
    x.function.require(own[0], "sgt", 0)
    return x.with_axes([*x.axes[:axis], own, *x.axes[axis + 1 :], (size, x.strides[axis])])


_VIEWS: dict[str, Callable[..., View]] = {
    "stop_gradient": lambda x: x,
    "transpose": _transpose,
    "expand_dims": _expand_dims,
    "squeeze": _squeeze,
    "ensure_shape": _ensure_shape,
    "slice": _slice,
    "windows": _windows,
    "broadcast_to": lambda x, shape: x.stretched(shape),
    "broadcast_like": lambda x, like: x.stretched(like.sizes),
}
_COMPUTED: dict[str, Callable[..., View]] = {
    "dimension": lambda self, x, axis: self.integer(x.sizes[axis]),
    "reshape": Operations.reshape,
    "reshape_like": lambda self, x, like: self.reshape(x, like.sizes),
    "sum_like": Operations.sum_like,
    "matmul": Operations.matmul,
    "einsum": Operations.einsum,
    "concatenate": Operations.concatenate,
    "pad": Operations.pad,
    "check": Operations.check,
    "compress": Operations.compress,
    "take": Operations.take,
    "take_along_axis": Operations.take_along_axis,
    "scatter_add": Operations.scatter_add,
    "scatter_add_along_axis": Operations.scatter_add_along_axis,
}
