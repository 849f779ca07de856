"""From a term to a graph, by evaluating it on values that stand for data. A placed value is its member."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rewriter.graph.nodes import Body, Node, Value, shape_of
from rewriter.language.intrinsics import POSITION, arity, row_type
from rewriter.language.scopes import Frame, Site, resolve
from rewriter.language.terms import (
    Block,
    Call,
    Foreign,
    Intrinsic,
    Lambda,
    Literal,
    Operation,
    Reference,
    Section,
    Selection,
    Struct,
    Term,
)
from rewriter.language.traversal import Recursion, trampoline
from rewriter.language.types import FederatedType, SequenceType, StructType, TensorType, Type, leaves
from rewriter.language.values import flatten, nest, zeros
from rewriter.ops import Op

_SECURE_BOUNDS = {
    "federated_secure_sum": "max_input",
    "federated_secure_sum_bitwidth": "bitwidth",
    "federated_secure_modular_sum": "modulus",
}
_INT32 = TensorType("int32")


class _Function(NamedTuple):
    site: Site
    frame: Frame


class Lowering:
    """The graph of one program.

    `parameters` are its unplaced and all-equal arguments, and `client_arguments` the others, leaf by leaf.
    `held` are the values that the server computes, and that a pass over the clients is handed.
    """

    def __init__(self, term: Term, parameter: Type | None, result: Type) -> None:
        self.clients = Body(certain=True)
        self.parameters: list[Value] = []
        self.client_arguments: list[list[Value]] = []
        self.position = self.client_value(POSITION)
        self.held: set[Value] = set()
        self._known: dict[tuple[Any, ...], Value] = {}
        root = resolve(term)[-1]
        function = trampoline(self._value(root, Frame(root.scope, None, None, {})))
        self.results = self._results(trampoline(self._call(function, parameter and self._argument(parameter))), result)
        self.held.update(self.parameters)

    def client_value(self, type_: Type) -> Value:
        """A new value that each client has its own of."""
        return Value(type_, None, frozenset([self.clients]))

    def _argument(self, type_: Type) -> Any:
        if isinstance(type_, StructType):
            return tuple(map(self._argument, type_))
        if not isinstance(type_, FederatedType):
            self.parameters.append(Value(type_))
            return self.parameters[-1]
        if type_.all_equal:
            return self._argument(type_.member)
        self.client_arguments.append([self.client_value(leaf) for leaf in leaves(type_.member)])
        return nest(type_.member, self.client_arguments[-1])

    def _results(self, value: Any, type_: Type) -> list[Value]:
        if isinstance(type_, StructType):
            return [leaf for field, part in zip(value, type_) for leaf in self._results(field, part)]
        if isinstance(type_, FederatedType) and not type_.all_equal:
            return Node("gather", flatten(value), [type_]).outputs
        return flatten(value)

    def _value(self, site: Site, frame: Frame) -> Recursion[Any]:
        while frame.scope is not site.scope.function:
            assert frame.outer is not None
            frame = frame.outer
        term = site.term
        operands: list[Any] = []
        if site in frame.values:
            return frame.values[site]
        for child in () if isinstance(term, Lambda) else site.children:
            known = frame.values.get(child)
            operands.append((yield self._value(child, frame)) if known is None else known)
        value: Any
        match term:
            case Operation():
                value = self._operation(term, operands)
            case Reference():
                value = (yield self._value(site.scope.value, frame)) if site.scope.value else frame.argument
            case Literal():
                value = self._constant(term)
            case Lambda() | Intrinsic() | Foreign():
                value = _Function(site, frame)
            case Block() | Section():
                value = operands[-1]
            case Struct():
                value = tuple(operands)
            case Selection():
                value = operands[0][term.index]
            case Call():
                value = yield self._call(*operands)
        frame.values[site] = value
        return value

    def _constant(self, term: Literal) -> Value:
        return self._known.setdefault((term,), Value(term.type_signature, constant=term.value[np.newaxis]))

    def _operation(self, term: Operation, operands: Sequence[Value]) -> Value:
        key = (term.op, term.attributes, *operands)
        if key not in self._known:
            (self._known[key],) = Node("operation", operands, [term.type_signature], term).outputs
        return self._known[key]

    def _apply(self, name: str, *operands: Value, **attributes: Any) -> Value:
        return self._operation(Operation(name, *(Reference("x", x.type_) for x in operands), **attributes), operands)

    def _call(self, function: _Function, argument: Any = None) -> Recursion[Any]:
        site, term = function.site, function.site.term
        if isinstance(term, Foreign):
            result = term.type_signature.result
            inputs = [] if argument is None else flatten(argument)
            return nest(result, Node("foreign", inputs, leaves(result), term).outputs)
        if isinstance(term, Intrinsic):
            count = arity(term.uri)
            return (yield self._intrinsic(term, argument if count > 1 else (argument,) * count))
        return (yield self._value(site.children[0], Frame(site.opens[0], function.frame, argument, {})))

    def _body(
        self, function: _Function, type_: Type | None, wrap: Callable[[Any], Any] | None = None
    ) -> Recursion[Body]:
        body = Body(leaves(type_) if type_ else (), repeats=type_ is not None)
        argument = type_ and nest(type_, body.parameters)
        body.results = flatten((yield self._call(function, wrap(argument) if wrap else argument)))
        return body

    def _intrinsic(self, term: Intrinsic, operands: tuple[Any, ...]) -> Recursion[Any]:
        uri, parameter, result = term.uri, term.type_signature.parts[0], term.type_signature.parts[-1]
        types = parameter.parts if len(operands) > 1 else (parameter,)

        def node(kind: str, inputs: Any, *bodies: Body) -> Any:
            type_ = result.member if isinstance(result, FederatedType) else result
            return nest(type_, Node(kind, flatten(inputs), leaves(type_), None, bodies).outputs)

        call: tuple[Any, ...] = (uri, *operands)
        match call:
            case "federated_apply" | "federated_map" | "federated_map_all_equal", function, value:
                return (yield self._call(function, value))
            case "federated_eval_at_server" | "federated_eval_at_clients", function:
                return (yield self._call(function))
            case _, value if uri.startswith(("federated_zip_", "federated_value_at_")):
                return value
            case "federated_broadcast", value:
                return self._hold(value)
            case ("federated_client_position",):
                return self.position
            case "federated_aggregate", value, zero, accumulate, merge, report:
                state, item = types[2].parts[0].parts[0], types[0].parts[0]
                return (yield self._call(report, (yield self._aggregate(state, item, value, zero, accumulate, merge))))
            case _, value, bound if uri in _SECURE_BOUNDS:
                return self._secure_sum(_SECURE_BOUNDS[uri], value, self._hold(bound))
            case "federated_select" | "federated_secure_select", keys, max_key, table, function:
                chosen = Node("keys", [keys, self._hold(max_key)], [SequenceType(_INT32)]).outputs[0]
                return node("map", chosen, (yield self._body(function, _INT32, lambda key: (self._hold(table), key))))
            case "cond", predicate, if_true, if_false:
                return node("cond", predicate, (yield self._body(if_true, None)), (yield self._body(if_false, None)))
            case "while_loop", init, test, step:
                tested = yield self._body(test, result)
                tested.certain = True
                return node("while", init, tested, (yield self._body(step, result)))
            case "scan", xs, init, step:
                body = yield self._body(step, StructType([result.parts[0], row_type(types[0])]))
                body.certain = any(shape_of(x)[0] for x in flatten(xs))
                scan = Node("scan", flatten((init, xs)), leaves(result), len(flatten(init)), [body])
                return nest(result, scan.outputs)
            case "sequence_map", function, sequence:
                return node("map", sequence, (yield self._body(function, types[1].parts[0])))
            case "sequence_reduce", sequence, zero, step:
                return node(
                    "reduce", (sequence, zero), (yield self._body(step, StructType([result, types[0].parts[0]])))
                )
            case "sequence_sum", sequence:
                return self._sequence_sum(sequence, result)
            case "sequence_length", sequence:
                return node("length", sequence)
            case "sequence_at", sequence, index:
                return node("at", (sequence, index))
        raise ValueError(f"{uri} is not part of a canonical form; compile the program first")

    def _hold(self, value: Any) -> Any:
        self.held.update(flatten(value))
        return value

    def _sink(self, kind: str, held: Any, item: Any, types: list[Type], detail: Any, *bodies: Body) -> list[Value]:
        node = Node(kind, flatten((self._hold(held), item)), types, detail, bodies)
        self.held.update(node.outputs)
        return node.outputs

    def _sequence_sum(self, sequence: Value, result: Type) -> Any:
        narrow = [zeros(leaf) for leaf in leaves(result)]
        wide = [self._constant(Literal(x.astype(np.float64) if x.dtype.kind == "f" else x)) for x in narrow]
        types = [zero.type_ for zero in wide]
        body = Body([*types, *leaves(result)])
        for total, item in zip(body.parameters, body.parameters[len(wide) :]):
            body.results.append(self._apply("add", total, self._cast(item, total.type_)))
        totals = Node("reduce", [sequence, *wide], types, None, [body]).outputs
        return nest(result, map(self._cast, totals, leaves(result)))

    def _cast(self, value: Value, like: Type) -> Value:
        assert isinstance(like, TensorType)
        return value if value.type_ == like else self._apply("cast", value, dtype=like.dtype.name)

    def _secure_sum(self, kind: str, value: Any, bound: Any) -> Any:
        if not isinstance(value, tuple):
            return self._sink("secure", bound, value, [value.type_], kind)[0]
        bounds = bound if isinstance(bound, tuple) else [bound] * len(value)
        return tuple([self._secure_sum(kind, field, each) for field, each in zip(value, bounds)])

    def _aggregate(
        self, state: Type, item: Type, value: Any, zero: Any, accumulate: _Function, merge: _Function
    ) -> Recursion[Any]:
        """Makes a reduction of each leaf of the state that is one, and a single fold of the rest."""
        types, starts = leaves(state), flatten(zero)
        step = yield self._body(accumulate, state, lambda previous: (previous, value))
        merged = yield self._body(merge, StructType([state, state]))
        reductions = {i: found for i in range(len(types)) if (found := _reduction(i, step, merged))}
        outputs: dict[int, Value] = {}
        if len(reductions) < len(types):
            # A fold runs all of accumulate itself, since how much of it runs may depend on the state.
            step = yield self._body(accumulate, StructType([state, item]))
            kept = _needed(set(range(len(types))) - set(reductions), len(types), step, merged)
            step.parameters = [step.parameters[i] for i in kept] + step.parameters[len(types) :]
            merged.parameters = [merged.parameters[i + offset] for offset in (0, len(types)) for i in kept]
            step.results, merged.results = [step.results[i] for i in kept], [merged.results[i] for i in kept]
            zero = tuple(starts[i] for i in kept)
            outputs.update(zip(kept, self._sink("fold", zero, value, [types[i] for i in kept], None, step, merged)))
        for i, (op, term) in reductions.items():
            (outputs[i],) = self._sink("reduction", starts[i], _before_widening(op, term), [types[i]], op)
        return nest(state, (outputs[i] for i in range(len(types))))


def _reduction(index: int, step: Body, merge: Body) -> tuple[Op, Value] | None:
    """`OP` and `term` if this leaf of the state is accumulated as `OP(state, term)` and merged with `OP`."""
    state, accumulated, merged = step.parameters[index], step.results[index].node, merge.results[index].node
    if not (accumulated and merged and accumulated.kind == merged.kind == "operation" and state.is_static):
        return None
    op, halves = accumulated.detail.op, {merge.parameters[index], merge.parameters[index + len(step.results)]}
    terms = [value for value in accumulated.inputs if step not in value.binders]
    if op.folds and merged.detail.op is op and set(merged.inputs) == halves:
        assert isinstance(state.type_, TensorType)
        if state in accumulated.inputs and terms and terms[0].is_static and state.type_.dtype.kind != "U":
            return op, terms[0]
    return None


def _before_widening(op: Op, term: Value) -> Value:
    """A sum of floats widens its terms itself, without a copy."""
    node = term.node
    if not (op.folds is np.add and node and node.kind == "operation" and node.detail.op.name == "cast"):
        return term
    source, target = node.detail.children[0].type_signature.dtype, node.detail.type_signature.dtype
    return node.inputs[0] if source.kind == "f" and target == np.float64 and node.inputs[0].is_static else term


def _needed(wanted: set[int], size: int, *bodies: Body) -> list[int]:
    """The leaves of a state that are wanted, with those that they are computed from."""
    step, merge = bodies
    index = {value: i % size for values in (step.parameters[:size], merge.parameters) for i, value in enumerate(values)}
    pending, seen = [body.results[i] for body in bodies for i in wanted], set()
    while pending:
        value = pending.pop()
        if value not in seen and not value.binders.isdisjoint(bodies):
            seen.add(value)
            if value in index:
                wanted.add(index[value])
                pending += [body.results[index[value]] for body in bodies]
            pending += value.node.reads() if value.node else ()
    return sorted(wanted)
