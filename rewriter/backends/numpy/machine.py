"""Runs routines on batches with NumPy: each becomes a list of calls on registers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rewriter.backends.batches import (
    Batch,
    assemble,
    group_by_shape,
    is_ragged,
    stack,
    stacked,
    take,
    tensors,
    uniform_groups,
)
from rewriter.backends.numpy.control import CONTROL
from rewriter.backends.numpy.room import check_room, room
from rewriter.graph.nodes import Node, Value, shape_of
from rewriter.graph.routines import Routine, reads
from rewriter.language.limits import MAX_RANK
from rewriter.language.traversal import Recursion, trampoline
from rewriter.ops import Array, Op


class Code:
    """A routine, ready to run. Calling it gives a `Recursion`, so that routines nest to any depth."""

    def __init__(self, routine: Routine, inner: dict[Routine, "Code"]) -> None:
        self.captured = len(routine.captures)
        inputs = [*routine.parameters, *routine.captures]
        self._may_be_ragged = not all(value.is_static for value in inputs)
        self._registers: list[Batch] = []
        register = {value: i for i, value in enumerate(inputs)}

        def find(value: Value) -> int:
            if value not in register:
                register[value] = len(inputs) + len(self._registers)
                self._registers.append(value.constant)
            return register[value]

        last_use = {value: step for step in routine.steps for value in reads(step)}
        scratch = _scratch(routine)
        for value in routine.results:
            last_use.pop(value, None)
        self._steps: list[tuple[Callable[..., Any], list[int], Any, list[int]]] = []
        self._operations: dict[int, Node] = {}
        # Inputs are grouped by shape first, so only these can be ragged.
        uneven: set[Value] = set()
        for step in routine.steps:
            node, operands = step.node, reads(step)
            if node.kind != "operation" or node.detail.op.shape_from_values or not uneven.isdisjoint(operands):
                uneven.update(value for value in node.outputs if not value.is_static)
            dying = [value for value in operands if last_use.get(value) is step]
            function: Callable[..., Any]
            if node.kind == "operation":
                function = _operation(node, [x for x in dying if x in scratch], uneven.isdisjoint(operands))
                output = find(node.outputs[0])
                self._operations[output] = node
                self._steps.append((function, list(map(find, operands)), output, list(map(find, dying))))
            else:
                function = partial(CONTROL[node.kind], node, *[inner[each] for each in step.routines])
                outputs = list(map(find, node.outputs))
                self._steps.append((function, list(map(find, operands)), outputs, list(map(find, dying))))
        self._results = list(map(find, routine.results))

    def __call__(self, count: int, inputs: Sequence[Batch]) -> Recursion[list[Batch]]:
        if self._may_be_ragged and self._steps and any(map(is_ragged, inputs)):
            return self._by_shape(count, inputs)
        return self._uniform(count, inputs)

    def run(self, count: int, inputs: Sequence[Batch]) -> list[Batch]:
        return trampoline(self(count, inputs))

    def _by_shape(self, count: int, inputs: Sequence[Batch]) -> Recursion[list[Batch]]:
        parts = []
        for lanes, group in uniform_groups(inputs, count):
            parts.append((lanes, (yield self._uniform(len(lanes), group))))
        return assemble(parts)

    def _uniform(self, count: int, inputs: Sequence[Batch]) -> Recursion[list[Batch]]:
        registers = [*inputs, *self._registers]
        read = registers.__getitem__
        for function, operands, output, dying in self._steps:
            if type(output) is int:
                try:
                    registers[output] = function(*map(read, operands))
                except (ValueError, IndexError) as error:
                    raise _own_error(self._operations[output], list(map(read, operands))) or error from None
            else:
                batches = list(map(read, operands))
                results = function(count if any(len(batch) > 1 for batch in batches) else 1, batches)
                for index, result in zip(output, results if type(results) is list else (yield results)):
                    registers[index] = result
            for index in dying:
                registers[index] = None
        return list(map(read, self._results))


def code_of(routine: Routine) -> Code:
    codes: dict[Routine, Code] = {}
    for each in routine.nested():
        codes[each] = Code(each, codes)
    return codes[routine]


def _scratch(routine: Routine) -> set[Value]:
    """The values whose buffers may be overwritten at their last use: made here, and seen through no view."""
    made: set[Value] = set()
    viewed: set[Value] = set()
    for step in routine.steps:
        op = step.node.detail.op if step.node.kind == "operation" else None
        if op and (op.takes_out or op.fresh):
            made.update(step.node.outputs)
        else:
            viewed.update(reads(step))
    return made.difference(viewed)


def _operation(node: Node, spare: list[Value], even: bool) -> Callable[..., Array]:
    op: Op = node.detail.op
    attributes = dict(node.detail.attributes)
    batched = op.batched or op.batched_if_uniform
    if any(len(shape_of(value)) == MAX_RANK for value in node.inputs):
        batched = None  # Some of NumPy's functions have no room for one more axis.
    if batched and attributes:
        batched = partial(batched, **attributes)
    spare = [value for value in spare if value.type_ is node.outputs[0].type_]
    if batched and spare and op.takes_out and op.elementwise:
        batched = partial(_in_place, batched, node.inputs.index(spare[0]))
    if batched and op.batched and even:
        return batched
    kernel = partial(op.kernel, **attributes)
    if op.shape_from_values and not node.outputs[0].is_static:
        return partial(_within_room, node.outputs[0], batched, kernel)
    return partial(_any_shapes, batched, kernel)


def _own_error(node: Node, operands: list[Array]) -> Exception | None:
    """What the interpreter would raise for the first lane, in terms of one client's shapes."""
    try:
        node.detail.op.kernel(*[tensors(operand[:1], 1)[0] for operand in operands], **dict(node.detail.attributes))
    except Exception as error:
        return error
    return None


def _in_place(batched: Callable[..., Array], target: int, *operands: Array) -> Array:
    out = operands[target]
    if len(out) >= len(operands[0]) and len(out) >= len(operands[-1]):
        try:
            return batched(*operands, out=out)
        except ValueError:
            pass  # An unknown dimension turned out to be 1, and is stretched.
    return batched(*operands)


def _any_shapes(batched: Callable[..., Array | None] | None, kernel: Callable[..., Any], *operands: Array) -> Array:
    """Runs an operation for all lanes at once if it can, or else for each shape, or else for each lane."""
    count = max(map(len, operands))
    if batched and count > 1 and not any(operand.dtype.hasobject for operand in operands):
        result = batched(*operands)
        if result is not None:
            return result
    elif batched and count > 1 and 4 * len(groups := group_by_shape(operands, count)) <= count:
        parts = [(lanes, [_any_shapes(batched, kernel, *stacked(take(operands, lanes)))]) for lanes in groups]
        return assemble(parts)[0]  # type: ignore[no-any-return]
    return stack([np.asarray(kernel(*row)) for row in zip(*[tensors(operand, count) for operand in operands])])


def _within_room(
    output: Value, batched: Callable[..., Array | None] | None, kernel: Callable[..., Any], *operands: Array
) -> Array:
    """As `_any_shapes`, where values decide the result's size. Each size is checked before there are many of it."""
    check, largest = room.get(), 0

    def checked(*own: Array) -> Array:
        nonlocal largest
        result = np.asarray(kernel(*own))
        if result.size > largest:
            largest = result.size
            check_room([output], [result[np.newaxis]])
        return result

    if check and batched:
        checked(*[tensors(operand[:1], 1)[0] for operand in operands])
    return _any_shapes(batched, checked if check else kernel, *operands)
