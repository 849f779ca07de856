"""Brings local work into the first-order shape that reverse mode needs.

What depends on the parameter comes out as operations and calls of intrinsics, with no block and no call of a lambda.
Folds over sequences become scans, and every parameter has a name of its own. All else is left as it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rewriter.autodiff.builder import TermBuilder
from rewriter.language.intrinsics import arity
from rewriter.language.terms import (
    Block,
    Call,
    Intrinsic,
    Lambda,
    Literal,
    Operation,
    Reference,
    Section,
    Selection,
    Struct,
    Term,
    call_intrinsic,
    intrinsic_operands,
)
from rewriter.language.traversal import Recursion, trampoline
from rewriter.language.types import FunctionType, StructType, TensorType, Type, leaves

_GENERIC = {"generic_plus": "add", "generic_multiply": "multiply", "generic_divide": "divide"}
_INDEX = TensorType(np.int64)


@dataclass(eq=False)
class _Binding:
    """One name with its value, and the value of each term for which this is the innermost binding that matters."""

    name: str | None
    value: Any
    outer: _Binding | None
    values: dict[Term, Any] = field(default_factory=dict)


class _Closure(NamedTuple):
    function: Lambda
    scope: _Binding


def uri_of(term: Any) -> str | None:
    """The intrinsic that a term calls, if any."""
    return term.function.uri if isinstance(term, Call) and isinstance(term.function, Intrinsic) else None


def select(whole: Any, index: int) -> Any:
    if isinstance(whole, Term):
        return whole.children[index] if isinstance(whole, Struct) else Selection(whole, index=index)
    return whole[index]


def flatten(term: Term) -> list[Term]:
    """The parts of a term that are not structs, left to right."""
    if not isinstance(term.type_signature, StructType):
        return [term]
    return [leaf for i in range(len(term.type_signature)) for leaf in flatten(select(term, i))]


def unflatten(type_: Type, parts: Iterator[Term]) -> Term:
    return Struct([unflatten(each, parts) for each in type_]) if isinstance(type_, StructType) else next(parts)


class Inliner:
    """Inlines the body of one function. A value is a term, a list for a struct, or a `_Closure`."""

    def __init__(self, function: Lambda) -> None:
        self.captured = function.free
        taken = {reference.name for reference in function.free}
        self._names = (name for i in itertools.count() if (name := f"v{i}") not in taken)
        self.b = TermBuilder()
        self._top = _Binding(None, None, None)
        self._recording: set[Term] = set()
        self.parameter = self.fresh(function.parameter_type)
        self.body: Term = trampoline(self._inlined(function))

    def fresh(self, type_: Type | None) -> Reference:
        return Reference(next(self._names), type_)

    def recording(self, scan: Call) -> Call:
        """The same scan, whose outputs are pairs: its own, and the carry that each step was given."""
        if scan in self._recording:
            return scan
        xs, init, step = intrinsic_operands(scan)
        assert isinstance(step, Lambda) and step.parameter_name is not None
        carry = select(Reference(step.parameter_name, step.parameter_type), 0)
        body = Struct([select(step.result, 0), Struct([select(step.result, 1), carry])])
        scan = call_intrinsic("scan", xs, init, Lambda(step.parameter_name, step.parameter_type, body))
        self._recording.add(scan)
        return scan

    def _inlined(self, function: Lambda) -> Recursion[Term]:
        result = yield self._call(_Closure(function, self._top), self.parameter)
        return (yield self._term(result, function.result.type_signature))  # type: ignore[no-any-return]

    def _value(self, term: Term, scope: _Binding) -> Recursion[Any]:
        names = {reference.name for reference in term.free}
        while scope.outer is not None and scope.name not in names:
            scope = scope.outer
        if scope is self._top and term.type_signature.is_local_data:
            return term
        if term in scope.values:
            return scope.values[term]
        operands = []
        for child in () if isinstance(term, Lambda | Block) else term.children:
            operands.append((yield self._value(child, scope)))
        match term:
            case Reference() if scope is not self._top:
                value = scope.value
            case Lambda():
                value = _Closure(term, scope)
            case Block():
                inner = scope
                for name, bound in term.locals:
                    inner = _Binding(name, (yield self._value(bound, inner)), inner)
                value = yield self._value(term.result, inner)
            case Section():
                value = operands[0]
            case Struct():
                value = operands
            case Selection():
                value = select(operands[0], term.index)
            case Operation(attributes=[("axis", int(axis))]) if term.op.name == "dimension":
                value = self.b.size(self.b.symbol(operands[0]), axis).handle
            case Operation():
                value = term.with_children(operands)
            case Call():
                value = yield self._call(*operands)
            case _:
                value = term
        scope.values[term] = value
        return value

    def _call(self, function: Any, argument: Any = None) -> Recursion[Any]:
        if isinstance(function, _Closure):
            name, scope = function.function.parameter_name, function.scope
            return (yield self._value(function.function.result, _Binding(name, argument, scope)))
        parameter, result = function.type_signature.parameter, function.type_signature.result
        uri = function.uri if isinstance(function, Intrinsic) else ""
        operands = [select(argument, i) for i in range(arity(uri))] if uri and arity(uri) > 1 else [argument]
        if uri in _GENERIC and result.is_local_data:
            return _leafwise(lambda p, q: Operation(_GENERIC[uri], p, q), result, *operands)
        if uri == "sequence_length":
            return _length(argument)
        if uri == "sequence_at":
            return (yield self._element(*operands))
        if uri == "sequence_reduce":
            sequence, zero, step = operands
            zero = yield self._term(zero, result)
            return (yield self._fold(sequence, zero, result, lambda pair: self._call(step, pair)))
        if uri == "sequence_sum":
            return (yield self._sum(argument, result))
        call = Call(function, parameter and (yield self._term(argument, parameter)))
        return self._scan(call) if uri == "scan" else call

    def _term(self, value: Any, type_: Any) -> Recursion[Term]:
        """A value as a term. A function becomes a lambda, and a struct that is no reference or call a `Struct`."""
        if isinstance(type_, FunctionType):
            parameter = type_.parameter and self.fresh(type_.parameter)
            body = yield self._term((yield self._call(value, parameter)), type_.result)
            return Lambda(parameter.name if parameter else None, type_.parameter, body)
        if not isinstance(type_, StructType):
            return value  # type: ignore[no-any-return]
        fields = []
        for i, part in enumerate(type_):
            fields.append((yield self._term(select(value, i), part)))
        return Struct(fields)

    def _scan(self, scan: Call) -> Any:
        """Records the carries on the way forward, unless they might not stack."""
        carries = leaves(scan.type_signature.parts[0])
        if not all(isinstance(carry, TensorType) and None not in carry.shape for carry in carries):
            return scan
        scan = self.recording(scan)
        return [select(scan, 0), select(select(scan, 1), 0)]

    def _element(self, sequence: Term, index: Term) -> Recursion[Any]:
        if isinstance(sequence, Call) and uri_of(sequence) == "sequence_map":
            function, source = intrinsic_operands(sequence)
            element = yield self._element(source, index)
            return (yield self._call((yield self._value(function, self._top)), element))
        return call_intrinsic("sequence_at", sequence, index)

    def _fold(self, sequence: Term, zero: Term, state: Type, step: Callable[[Any], Recursion[Any]]) -> Recursion[Any]:
        pair = self.fresh(StructType([state, _INDEX]))
        following = yield step([select(pair, 0), (yield self._element(sequence, select(pair, 1)))])
        body = Struct([(yield self._term(following, state)), Struct([])])
        indices = Operation("arange", _length(sequence))
        return select(
            self._scan(call_intrinsic("scan", indices, zero, Lambda(pair.name, pair.type_signature, body))), 0
        )

    def _sum(self, sequence: Term, result: Type) -> Recursion[Any]:
        tensors = [leaf for leaf in leaves(result) if isinstance(leaf, TensorType)]
        zeros = (Literal(np.zeros(x.shape, np.float64 if x.dtype.kind == "f" else x.dtype)) for x in tensors)
        zero = unflatten(result, zeros)

        def add(pair: Any) -> Recursion[Any]:
            totals, items = flatten(pair[0]), flatten((yield self._term(pair[1], result)))
            return unflatten(result, (Operation("add", x, _cast(y, x.type_signature)) for x, y in zip(totals, items)))

        total = yield self._fold(sequence, zero, zero.type_signature, add)
        return unflatten(result, map(_cast, flatten(total), tensors))


def _cast(term: Term, like: Any) -> Term:
    return Operation("cast", term, dtype=like.dtype.name)


def _length(sequence: Term) -> Term:
    while isinstance(sequence, Call) and uri_of(sequence) == "sequence_map":
        sequence = intrinsic_operands(sequence)[1]
    return call_intrinsic("sequence_length", sequence)


def _leafwise(function: Callable[..., Term], type_: Type, *values: Any) -> Any:
    """Where a value has a tensor for a struct, that serves for each field."""
    if not isinstance(type_, StructType):
        return function(*values)
    whole = [isinstance(value, Term) and isinstance(value.type_signature, TensorType) for value in values]
    return [
        _leafwise(function, part, *(value if kept else select(value, i) for value, kept in zip(values, whole)))
        for i, part in enumerate(type_)
    ]
