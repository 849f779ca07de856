"""One section as one ONNX model.

A tensor is one wire, and a sequence is a column for each tensor in its element.
`cond` becomes If, and every loop becomes Loop.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rewriter.backends.onnx.graphs import Column, GraphBuilder, Wire
from rewriter.graph.lowering import Lowering
from rewriter.graph.nodes import Node, Value
from rewriter.graph.routines import Routine, schedule
from rewriter.language.terms import Lambda
from rewriter.language.traversal import postorder
from rewriter.language.types import SequenceType, StructType, TensorType, Type, format_name
from rewriter.ops.builders import NotExportable, Symbol

_Wires: TypeAlias = list[Any]
# The values that the ONNX graph being built can see.
_Known: TypeAlias = ChainMap[Value, _Wires]


class Port(NamedTuple):
    """An input or output of a model: the tensor at `path` in a value, or a sequence of those."""

    path: str
    type: TensorType
    is_sequence: bool


def ports(type_: Type | None, path: str = "", in_sequence: bool = False) -> Iterator[Port]:
    if isinstance(type_, TensorType):
        yield Port(path, type_, in_sequence)
    elif isinstance(type_, StructType):
        for i, (name, part) in enumerate(type_.items()):
            yield from ports(part, f"{path}.{i if name is None else format_name(name)}", in_sequence)
    elif isinstance(type_, SequenceType):
        if in_sequence:
            raise ValueError("ONNX has no sequences of sequences")
        # Elements that hold no tensor still have a number.
        yield from list(ports(type_.element, path, True)) or [Port(path, TensorType(bool), True)]


def to_model(name: str, function: Lambda) -> bytes | None:
    """The model of a section's function, or None if it returns no tensor: a model must have an output."""
    body = Lowering(function).body()
    routine = schedule(body.parameters, body.results)
    for node in routine.nodes():
        if node.kind == "foreign":
            raise ValueError(f"it calls the foreign section {node.detail.name}, which is Python code")
    translation = _Translation(routine)
    inputs, outputs = (
        [translation.wire(port, port.path) for port in ports(type_, prefix)]
        for type_, prefix in ((function.parameter_type, "input"), (function.result.type_signature, "output"))
    )
    if not outputs:
        return None
    b = translation.b
    return b.model(name, b.graph(inputs, outputs, lambda: translation.call(routine, inputs, ChainMap())))


class _Translation:
    """Recurses only where graphs nest, and ONNX limits that."""

    def __init__(self, whole: Routine) -> None:
        self.b, self._deferred = GraphBuilder(), whole.deferred()

    def wire(self, port: Port, name: str | None = None) -> Wire:
        name = name or self.b.name()
        return Column(name, *port.type.spec) if port.is_sequence else Symbol(self.b, name, *port.type.spec)

    def call(self, routine: Routine, argument: _Wires, known: _Known) -> _Wires:
        known = known.new_child()
        self._bind(routine.parameters, argument, known)
        self._steps(routine, known)
        return self._read(routine.results, known)

    def _wires(self, values: Sequence[Value], like: _Wires | None = None) -> _Wires:
        """Wires of these values' types: new ones, or else under the names of others."""
        own = [port for value in values for port in ports(value.type_)]
        names = [None] * len(own) if like is None else [wire.handle for wire in like]
        return [self.wire(port, name) for port, name in zip(own, names, strict=True)]

    def _bind(self, values: Sequence[Value], wires: _Wires, known: _Known) -> None:
        remaining = iter(wires)
        for value in values:
            known[value] = [self.wire(port, next(remaining).handle) for port in ports(value.type_)]

    def _read(self, values: Sequence[Value], known: _Known) -> _Wires:
        def read(value: Value) -> _Wires:
            constant = value.constant
            return known[value] if constant is None else [self.b.constant(constant[0, ...], constant.dtype)]

        return [wire for value in values for wire in read(value)]

    def _forced(self, routine: Routine, known: _Known) -> list[Routine]:
        """The deferred work that every run of a routine needs, and that is not done yet."""
        works = (self._deferred[step.node.inputs[0]] for step in routine.steps if step.node.kind == "force")
        return [work for work in works if work.results[0] not in known]

    def _force(self, works: Sequence[Routine], known: _Known) -> None:
        for work in postorder(works, lambda work: self._forced(work, known)):
            self._steps(work, known)

    def _steps(self, routine: Routine, known: _Known) -> None:
        for node, bodies in routine.steps:
            if node.kind == "force":
                self._force([self._deferred[node.inputs[0]]] if node.outputs[0] not in known else [], known)
            elif node.kind != "defer":
                wires = getattr(self, f"_{node.kind}")(node, known, self._read(node.inputs, known), *bodies)
                self._bind(node.outputs, wires, known)

    def _operation(self, node: Node, _: _Known, operands: _Wires) -> _Wires:
        term = node.detail
        # A call may have been given a narrower type than its function declares.
        declared = [Symbol(self.b, x.handle, *child.type_signature.spec) for x, child in zip(operands, term.children)]
        try:
            return [self.b.apply(term.op.name, *declared, **dict(term.attributes))]
        except NotExportable:
            types = ", ".join(str(x.type_signature) for x in term.children)
            raise ValueError(f"ONNX cannot express the operation {term.op.name}({types})") from None

    def _if(self, condition: Symbol, result: _Wires, *branches: Callable[[], _Wires]) -> _Wires:
        yes, no = (self.b.graph([], list(map(self.b.like, result)), branch) for branch in branches)
        return list(self.b.emit("If", [condition], result, then_branch=yes, else_branch=no))

    def _before_loop(self, step: Routine, runs: Symbol, known: _Known) -> _Known:
        """Does once the deferred work that every step needs, but only if the loop `runs`."""
        works = [work for work in self._forced(step, known) if work not in step.nested()]
        values = [value for work in works for value in work.results]
        wires, inside, after = self._wires(values), known.new_child(), known.new_child()

        def done() -> _Wires:
            self._force(works, inside)
            return self._read(values, inside)

        if works:
            self._bind(values, self._if(runs, wires, done, lambda: list(map(self._blank, wires))), after)
        return after

    def _blank(self, wire: Wire) -> Wire:
        if isinstance(wire, Column):
            return self.b.emit("SequenceEmpty", [], [self.b.like(wire)], dtype=wire.dtype)[0]  # type: ignore[no-any-return]
        zero = self.b.constant(wire.dtype.type(), wire.dtype)
        return self.b.broadcast_to(zero, shape=tuple(size or 0 for size in wire.shape))

    def _cond(self, node: Node, known: _Known, predicate: _Wires, *branches: Routine) -> _Wires:
        return self._if(predicate[0], self._wires(node.outputs), *(partial(self.call, x, [], known) for x in branches))

    def _while(self, node: Node, known: _Known, state: _Wires, test: Routine, body: Routine) -> _Wires:
        [going] = self.call(test, state, known)
        known = self._before_loop(body, going, known)

        def step(_: Symbol, before: _Wires) -> tuple[Symbol, _Wires, _Wires]:
            after = self.call(body, before, known)
            return self.call(test, after, known)[0], after, []

        return self.b.loop(None, going, self._wires(node.outputs, like=state), step)

    def _scan(self, node: Node, known: _Known, inputs: _Wires, body: Routine) -> _Wires:
        size = len(inputs) - len(node.inputs[node.detail :])
        carry, xs = self._wires(node.outputs[: node.detail], like=inputs[:size]), inputs[size:]
        b, count = self.b, self.b.size(xs[0], 0)
        for x in xs[1:] if any(x.shape[0] is None for x in xs) else ():
            count = b.check(count, b.equal(count, b.size(x, 0)), message="scan takes tensors of one length")
        known = self._before_loop(body, count > 0, known)

        def step(i: Symbol, before: _Wires) -> tuple[None, _Wires, _Wires]:
            after = self.call(body, [*before, *(b.take(x, i, axis=0) for x in xs)], known)
            return None, after[:size], after[size:]

        return b.loop(count, None, carry, step)

    def _length(self, node: Node, _: _Known, sequence: _Wires) -> _Wires:
        return list(self.b.emit("SequenceLength", sequence[:1], [self.b.tensor(np.int64)]))

    def _at(self, node: Node, known: _Known, inputs: _Wires) -> _Wires:
        (*sequence, i), [length] = inputs, self._length(node, known, inputs)
        return self._element(
            sequence, self.b.check(i, (i >= 0) & (i < length), message="a sequence has no such element")
        )

    def _element(self, sequence: _Wires, index: Symbol) -> _Wires:
        return [self.b.emit("SequenceAt", [x, index], [self.b.tensor(x.dtype, x.shape)])[0] for x in sequence]

    def _fold(
        self, node: Node, known: _Known, state: _Wires, body: Routine, step: Callable[[_Wires, _Wires, _Known], _Wires]
    ) -> _Wires:
        sequence = known[node.inputs[0]]
        [count] = self._length(node, known, sequence)
        known = self._before_loop(body, count > 0, known)
        return self.b.loop(count, None, state, lambda i, now: (None, step(now, self._element(sequence, i), known), []))

    def _reduce(self, node: Node, known: _Known, _: _Wires, body: Routine) -> _Wires:
        state = self._wires(node.outputs, like=self._read(node.inputs[1:], known))
        return self._fold(node, known, state, body, lambda before, x, inside: self.call(body, before + x, inside))

    def _map(self, node: Node, known: _Known, _: _Wires, body: Routine) -> _Wires:
        def step(columns: _Wires, element: _Wires, inside: _Known) -> _Wires:
            mapped = self.call(body, element, inside) or [self.b.constant(False, bool)]
            return [self.b.emit("SequenceInsert", pair, [self.b.like(pair[0])])[0] for pair in zip(columns, mapped)]

        return self._fold(node, known, list(map(self._blank, self._wires(node.outputs))), body, step)
