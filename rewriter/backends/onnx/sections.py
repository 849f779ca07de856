"""One section as one ONNX model.

A value is the list of its wires, left to right: one for each tensor, and a column for each tensor in the element of a
sequence. `cond` becomes If, and every loop becomes Loop.
"""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rewriter.backends.onnx.graphs import Column, GraphBuilder, Wire
from rewriter.language.scopes import Scope, Site, resolve
from rewriter.language.terms import Call, Foreign, Intrinsic, Lambda, Literal, Operation, Reference, Selection, Struct
from rewriter.language.traversal import postorder
from rewriter.language.types import SequenceType, StructType, TensorType, Type, format_name
from rewriter.ops.builders import NotExportable, Symbol

_Value: TypeAlias = list[Any]
# The value of each site, and the argument of each function, that the graph being built can see.
_Known: TypeAlias = ChainMap[Site | Scope, _Value]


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
    """The model of a compiled section's function, or None if it returns no tensor: a model must have an output."""
    sites = resolve(function)
    for site in sites:
        if isinstance(site.term, Foreign):
            raise ValueError(f"it calls the foreign section {site.term.name}, which is Python code")
    translation = _Translation(sites)
    inputs, outputs = (
        [translation.wire(port, port.path) for port in ports(type_, prefix)]
        for type_, prefix in ((function.parameter_type, "input"), (function.result.type_signature, "output"))
    )
    if not outputs:
        return None
    return translation.b.model(
        name, translation.b.graph(inputs, outputs, lambda: translation.call(sites[-1], inputs, ChainMap()))
    )


class _Translation:
    """Recurses only where graphs nest, and ONNX limits that."""

    def __init__(self, sites: list[Site]) -> None:
        self.b = GraphBuilder()
        self._early: dict[Site, list[Site]] = {}
        for site in sites:
            if _uri(site) == "cond":
                # What both branches need comes before them, or a chain of conds would double at each link.
                first, second = (postorder(branch.children, self._needs) for branch in _operands(site)[1:])
                both = set(second)
                self._early[site] = [each for each in first if each in both]
            elif _uri(site) == "while_loop":
                self._early[site] = self._invariants(_operands(site)[1])

    def wire(self, port: Port, name: str | None = None) -> Wire:
        name = name or self.b.name()
        return Column(name, *port.type.spec) if port.is_sequence else Symbol(self.b, name, *port.type.spec)

    def call(self, function: Site, argument: _Value, known: _Known) -> _Value:
        parameter = function.term.type_signature.parts[0] if argument else None
        inside = known.new_child({function.opens[0]: self._typed(argument, parameter)})
        return self._values(function.children, inside)

    def _wires(self, type_: Type) -> _Value:
        return [self.wire(port) for port in ports(type_)]

    def _typed(self, value: _Value, type_: Type | None) -> _Value:
        return [self.wire(port, x.handle) for x, port in zip(value, ports(type_), strict=True)]

    def _needs(self, site: Site) -> Sequence[Site]:
        """What computing a site computes in any case."""
        operands = _operands(site) if _uri(site) else site.children
        return [*self._early.get(site, ()), *(each for each in operands if not isinstance(each.term, Lambda))]

    def _invariants(self, function: Site) -> list[Site]:
        """What every call of the function computes, whatever its argument."""
        own = function.opens[0]
        reached = postorder(function.children, lambda site: self._needs(site) if site.scope is own else ())
        return [site for site in reached if site.scope is not own]

    def _values(self, roots: Sequence[Site], known: _Known) -> _Value:
        for site in postorder(roots, lambda site: () if site in known else self._needs(site)):
            if site not in known:
                known[site] = self._value(site, known)
        return [wire for root in roots for wire in known[root]]

    def _value(self, site: Site, known: _Known) -> _Value:
        match term := site.term:
            case Reference():
                return known[site.scope]
            case Literal():
                return [self.b.constant(term.value, term.value.dtype)]
            case Struct():
                return [wire for child in site.children for wire in known[child]]
            case Selection():
                start = _width(*term.source.type_signature.parts[: term.index])
                return known[site.children[0]][start : start + _width(term.type_signature)]
            case Operation():
                try:
                    return [self.b.apply(term.op.name, *(known[x][0] for x in site.children), **dict(term.attributes))]
                except NotExportable:
                    operands = ", ".join(str(x.type_signature) for x in term.children)
                    raise ValueError(f"ONNX cannot express the operation {term.op.name}({operands})") from None
        operands_or_functions = [x if isinstance(x.term, Lambda) else known[x] for x in _operands(site)]
        translate = getattr(self, f"_{_uri(site)}")
        return self._typed(translate(term.type_signature, known, *operands_or_functions), term.type_signature)

    def _if(
        self, condition: Symbol, result: _Value, if_true: Callable[[], _Value], if_false: Callable[[], _Value]
    ) -> _Value:
        yes, no = (self.b.graph([], list(map(self.b.like, result)), branch) for branch in (if_true, if_false))
        return list(self.b.emit("If", [condition], result, then_branch=yes, else_branch=no))

    def _before_loop(self, body: Site, runs: Symbol | None, known: _Known) -> _Known:
        """Computes once what is the same in every step, but only if the loop `runs`; None says that it surely does."""
        sites = [site for site in self._invariants(body) if site not in known]
        if runs is None:
            self._values(sites, known)
            return known
        sites = [site for site in sites if not isinstance(site.term, Literal | Reference)]
        values: dict[Site | Scope, _Value] = {site: self._wires(site.term.type_signature) for site in sites}
        wires = [wire for value in values.values() for wire in value]
        self._if(runs, wires, lambda: self._values(sites, known.new_child()), lambda: list(map(self._blank, wires)))
        return known.new_child(values)

    def _blank(self, wire: Wire) -> Wire:
        if isinstance(wire, Column):
            return self.b.emit("SequenceEmpty", [], [self.b.like(wire)], dtype=wire.dtype)[0]  # type: ignore[no-any-return]
        zero = self.b.constant(wire.dtype.type(), wire.dtype)
        return self.b.broadcast_to(zero, shape=tuple(size or 0 for size in wire.shape))

    def _cond(self, result: Type, known: _Known, predicate: _Value, yes: Site, no: Site) -> _Value:
        return self._if(
            predicate[0], self._wires(result), lambda: self.call(yes, [], known), lambda: self.call(no, [], known)
        )

    def _while_loop(self, result: Type, known: _Known, state: _Value, test: Site, body: Site) -> _Value:
        [going] = self.call(test, state, known)
        known = self._before_loop(body, going, known)

        def step(_: Symbol, before: _Value) -> tuple[Symbol, _Value, _Value]:
            after = self.call(body, before, known)
            return self.call(test, after, known)[0], after, []

        return self.b.loop(None, going, self._typed(state, result), step)

    def _scan(self, result: Type, known: _Known, xs: _Value, carry: _Value, body: Site) -> _Value:
        b, count = self.b, self.b.size(xs[0], 0)
        for x in xs[1:] if any(x.shape[0] is None for x in xs) else ():
            count = b.check(count, b.equal(count, b.size(x, 0)), message="scan takes tensors of one length")
        known = self._before_loop(body, None if any(x.shape[0] for x in xs) else count > 0, known)

        def step(i: Symbol, before: _Value) -> tuple[None, _Value, _Value]:
            after = self.call(body, [*before, *(b.take(x, i, axis=0) for x in xs)], known)
            return None, after[: len(carry)], after[len(carry) :]

        return b.loop(count, None, self._typed(carry, result.parts[0]), step)

    def _sequence_length(self, _: Type | None, __: _Known | None, sequence: _Value) -> _Value:
        return list(self.b.emit("SequenceLength", sequence[:1], [self.b.tensor(np.int64)]))

    def _sequence_at(self, element: Type, _: _Known, sequence: _Value, index: _Value) -> _Value:
        [length], [i] = self._sequence_length(None, None, sequence), index
        return self._element(
            element, sequence, self.b.check(i, (i >= 0) & (i < length), message="a sequence has no such element")
        )

    def _element(self, element: Type, sequence: _Value, index: Symbol) -> _Value:
        return [self.b.emit("SequenceAt", [column, index], [x])[0] for column, x in zip(sequence, self._wires(element))]

    def _fold(self, element: Type, sequence: _Value, state: _Value, step: Callable[[_Value, _Value], _Value]) -> _Value:
        [count] = self._sequence_length(None, None, sequence)
        return self.b.loop(
            count, None, state, lambda i, before: (None, step(before, self._element(element, sequence, i)), [])
        )

    def _sequence_reduce(self, result: Type, known: _Known, sequence: _Value, zero: _Value, body: Site) -> _Value:
        known = self._before_loop(body, self._sequence_length(None, None, sequence)[0] > 0, known)
        element = body.term.type_signature.parts[0].parts[1]
        return self._fold(
            element, sequence, self._typed(zero, result), lambda state, x: self.call(body, state + x, known)
        )

    def _sequence_map(self, result: Type, known: _Known, body: Site, sequence: _Value) -> _Value:
        known = self._before_loop(body, self._sequence_length(None, None, sequence)[0] > 0, known)

        def step(columns: _Value, element: _Value) -> _Value:
            mapped = self.call(body, element, known) or [self.b.constant(False, bool)]
            return [self.b.emit("SequenceInsert", pair, [self.b.like(pair[0])])[0] for pair in zip(columns, mapped)]

        return self._fold(
            body.term.type_signature.parts[0], sequence, list(map(self._blank, self._wires(result))), step
        )

    def _sequence_sum(self, result: Type, _: _Known, sequence: _Value) -> _Value:
        wires = self._wires(result)
        wide = [dataclasses.replace(x, dtype=np.dtype(np.float64)) if x.dtype.kind == "f" else x for x in wires]
        totals = self._fold(
            result,
            sequence,
            list(map(self._blank, wide)),
            lambda sums, xs: [s + x.astype(s.dtype) for s, x in zip(sums, xs)],
        )
        return [total.astype(x.dtype) for total, x in zip(totals, wires)]


def _width(*types: Type) -> int:
    return sum(1 for type_ in types for _ in ports(type_))


def _uri(site: Site) -> str | None:
    term = site.term
    return term.function.uri if isinstance(term, Call) and isinstance(term.function, Intrinsic) else None


def _operands(call: Site) -> list[Site]:
    argument = call.children[1]
    return argument.children if isinstance(argument.term, Struct) else [argument]
