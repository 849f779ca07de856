"""From local work to a graph, by evaluating it on values that stand for data."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rewriter.graph.nodes import Body, Node, Value, shape_of
from rewriter.graph.walk import Function, Walk
from rewriter.language.intrinsics import arity, row_type
from rewriter.language.scopes import Frame, resolve
from rewriter.language.terms import Foreign, Intrinsic, Literal, Operation, Reference, Selection, Struct, Term, fields
from rewriter.language.traversal import Recursion, trampoline
from rewriter.language.types import FunctionType, StructType, TensorType, Type, leaves
from rewriter.language.values import flatten, leafwise, nest, zeros

_GENERIC = {"generic_plus": "add", "generic_multiply": "multiply", "generic_divide": "divide"}


class Lowering(Walk):
    """A value is a `Value`, a `Function`, or a tuple of values for a struct.

    If the term `is_open`, what does not depend on its parameter is left as it is. `outside` has those terms.
    """

    def __init__(self, term: Term, is_open: bool = False) -> None:
        self.outside: dict[Value, Term] = {}
        self._known: dict[tuple[Any, ...], Value] = {}
        sites = resolve(term, is_opaque=_is_opaque if is_open else None)
        top = Frame(sites[-1].scope, None, None, {})
        for site in sites if is_open else ():
            if site.scope is top.scope and _is_opaque(site.term):
                parts = {Value(part.type_signature): part for part in fields(site.term)}
                self.outside.update(parts)
                top.values[site] = nest(site.term.type_signature, parts)
        self.function = trampoline(self._value(sites[-1], top))

    def body(self) -> Body:
        """The whole function."""
        return trampoline(self._body(self.function, self.function.site.term.type_signature.parameter))

    def _data(self, term: Term, operands: list[Any], frame: Frame) -> Any:
        match term:
            case Operation():
                return self._operation(term, operands)
            case Literal():
                return self._constant(term)
            case Struct():
                return tuple(operands)
            case Selection():
                return operands[0][term.index]
        return leafwise(lambda zero: self._constant(Literal(zero)), zeros(term.type_signature))

    def _constant(self, term: Literal) -> Value:
        return self._known.setdefault((term,), Value(term.type_signature, constant=term.value[np.newaxis]))

    def _operation(self, term: Operation, operands: Sequence[Value]) -> Value:
        key = (term.op, term.attributes, *operands)
        if key not in self._known:
            (self._known[key],) = Node("operation", operands, [term.type_signature], term).outputs
        return self._known[key]

    def _apply(self, name: str, *operands: Value, **attributes: Any) -> Value:
        return self._operation(Operation(name, *(Reference("x", x.type_) for x in operands), **attributes), operands)

    def _call(self, function: Function | Value, argument: Any = None, *, caller: Any = None) -> Recursion[Any]:
        if isinstance(function, Value):
            return self._node("call", (function, *(yield self._closed(argument))), function.type_.parts[-1])
        site, term = function.site, function.site.term
        if isinstance(term, Foreign):
            return self._node("foreign", () if argument is None else argument, term.type_signature.result, detail=term)
        if isinstance(term, Intrinsic):
            count, (*types, result) = arity(term.uri), term.type_signature.parts
            if count > 1:
                return (yield self._intrinsic(term.uri, argument, types[0].parts, result))
            return (yield self._intrinsic(term.uri, (argument,) * count, tuple(types), result))
        return (yield self._value(site.children[0], Frame(site.opens[0], function.frame, argument, {})))

    def _closed(self, value: Any) -> Recursion[list[Value]]:
        """The leaves of a value, with each function made into one."""
        closed = [] if value is None else flatten(value)
        for i, leaf in enumerate(closed):
            if isinstance(leaf, Function):
                signature = leaf.site.term.type_signature
                assert isinstance(signature, FunctionType)
                closed[i] = self._node("close", (), signature, (yield self._body(leaf, signature.parameter)))
        return closed

    def _body(self, function: Any, type_: Type | None, wrap: Callable[[Any], Any] = lambda x: x) -> Recursion[Body]:
        body = Body(type_, repeats=type_ is not None)
        body.results = yield self._closed((yield self._call(function, wrap(type_ and nest(type_, body.parameters)))))
        return body

    def _node(self, kind: str, inputs: Any, result: Type, *bodies: Body, detail: Any = None) -> Any:
        return nest(result, Node(kind, flatten(inputs), leaves(result), detail, bodies).outputs)

    def _intrinsic(self, uri: str, operands: tuple[Any, ...], types: tuple[Type, ...], result: Type) -> Recursion[Any]:
        call: tuple[Any, ...] = (uri, *operands)
        match call:
            case "cond", predicate, if_true, if_false:
                branches = (yield self._body(if_true, None)), (yield self._body(if_false, None))
                return self._node("cond", predicate, result, *branches)
            case "while_loop", init, test, step:
                tested = yield self._body(test, result)
                tested.certain = True
                return self._node("while", init, result, tested, (yield self._body(step, result)))
            case "scan", xs, init, step:
                body = yield self._body(step, StructType([result.parts[0], row_type(types[0])]))
                body.certain = any(shape_of(x)[0] for x in flatten(xs))
                return self._node("scan", (init, xs), result, body, detail=len(flatten(init)))
            case "sequence_map", function, sequence:
                return self._node("map", sequence, result, (yield self._body(function, types[1].parts[0])))
            case "sequence_reduce", sequence, zero, step:
                return (yield self._fold(sequence, zero, result, lambda pair: self._call(step, pair)))
            case "sequence_sum", sequence:
                return (yield self._sum(sequence, result))
            case "sequence_length", sequence:
                return self._length(sequence)
            case "sequence_at", sequence, index:
                return (yield self._element(sequence, index))
            case _, left, right if uri in _GENERIC:
                return leafwise(lambda p, q: self._apply(_GENERIC[uri], p, q), left, right)
        raise ValueError(f"{uri} is not part of a canonical form; compile the program first")

    def _length(self, sequence: Value) -> Any:
        return self._node("length", sequence, TensorType("int64"))

    def _element(self, sequence: Value, index: Value) -> Recursion[Any]:
        yield from ()
        return self._node("at", (sequence, index), sequence.type_.parts[0])

    def _fold(self, sequence: Value, zero: Any, state: Type, step: Callable[[Any], Recursion[Any]]) -> Recursion[Any]:
        pair = StructType([state, sequence.type_.parts[0]])
        body = Body(pair)
        body.results = flatten((yield step(nest(pair, body.parameters))))
        return self._node("reduce", (sequence, zero), state, body)

    def _sum(self, sequence: Value, result: Type) -> Recursion[Any]:
        """Floats add up in float64, and round once."""
        wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in flatten(zeros(result))]
        starts = tuple(self._constant(Literal(x)) for x in wide)

        def add(pair: Any) -> Recursion[Any]:
            yield from ()
            return tuple(self._apply("add", x, self._cast(y, x.type_)) for x, y in zip(pair[0], flatten(pair[1])))

        totals = yield self._fold(sequence, starts, StructType([start.type_ for start in starts]), add)
        return nest(result, map(self._cast, totals, leaves(result)))

    def _cast(self, value: Value, like: Type) -> Value:
        assert isinstance(like, TensorType)
        return value if value.type_ == like else self._apply("cast", value, dtype=like.dtype.name)


def _is_opaque(term: Term) -> bool:
    return isinstance(term, Reference) or not term.type_signature.has_function
