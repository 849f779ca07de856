"""A whole program as one routine for the server, some of whose steps are passes over the clients."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import compress
from typing import Any

import numpy as np

from rewriter.backends.choice import Choice
from rewriter.backends.numpy.machine import code_of
from rewriter.backends.torch.backend import Torch
from rewriter.graph.costs import Cost, estimate, shared_matrices, size_in_bytes, uses_blas
from rewriter.graph.federated import FederatedLowering
from rewriter.graph.nodes import Node, Value
from rewriter.graph.products import sum_factors
from rewriter.graph.routines import Routine, schedule
from rewriter.graph.stages import held_inputs, item_inputs, keep_results, reach, stages_of
from rewriter.language.terms import Term
from rewriter.language.types import FunctionType, StructType, TensorType


class Plan:
    """`server` takes the call, which it hands to each pass, and then the leaves of `parameters`.

    A plan that `keeps` holds what is costly to redo for the passes after, `kept_bytes` for each client.
    """

    def __init__(self, term: Term, signature: FunctionType, fast_math: bool = False, keeps: bool = False) -> None:
        self.term, self.signature, self.fast_math = term, signature, fast_math
        graph = FederatedLowering(term, signature.parameter, signature.result)
        self.parameters = [value.type_ for value in graph.parameters]
        self.weights = _weights_of_means(graph.results)
        if fast_math:
            sum_factors(graph.results)
        stages = stages_of(graph.results) or [[]] * bool(graph.client_arguments)
        kept = keep_results(graph, stages, keeps)
        self.kept_bytes = sum(size_in_bytes(value.type_, 0) for value, sink in kept.items() if sink.kind == "keep")
        self.passes = [Pass(self, graph, index, sinks, kept) for index, sinks in enumerate(stages)]
        # A value that each pass hands to the next keeps them in order.
        first = call = Value(StructType([]))
        for each in self.passes:
            node = Node(
                "pass", [call, *each.held, *(kept[value].outputs[0] for value in each.kept)], [call.type_], each
            )
            call = node.outputs[0]
            for sink in each.sinks:
                node.outputs += sink.outputs
                for value in sink.outputs:
                    value.node = node
        server = schedule([first, *graph.parameters], [call, *graph.results])
        self.server_uses_blas = any(map(uses_blas, server.nodes()))
        # It runs once in a call, which would never repay machine code.
        self.server, self.server_cost = Choice(server, (), among=[Torch]), cache(partial(estimate, server))


class Pass:
    """The clients' work up to some sinks, none of which needs another.

    `held` are the server's values that it needs. `prelude` does the work that depends on those alone, and gives what
    `routine` captures, and then what each body of each sink does. `routine` takes the leaves of the client arguments
    numbered in `arguments`, the `kept` results of earlier passes, and the client's position if it is `positioned`.
    """

    def __init__(
        self, plan: Plan, graph: FederatedLowering, index: int, sinks: list[Node], kept: dict[Value, Node]
    ) -> None:
        self.plan, self.index, self.sinks = plan, index, sinks
        items = [value for sink in sinks for value in item_inputs(sink)]
        bodies = [body for sink in sinks for body in sink.bodies]
        earlier = {value for value, sink in kept.items() if sink.detail < index}
        stops = graph.held | earlier
        reached = dict.fromkeys(reach([*items, *(value for body in bodies for value in body.results)], stops))
        shared = [value for value in reached if value in graph.held and value.constant is None]
        self.held = [*shared, *(value for sink in sinks for value in held_inputs(sink))]
        self.shared = len(shared)
        self.kept = [value for value in reached if value in earlier]
        self.arguments = [i for i, values in enumerate(graph.client_arguments) if any(x in reached for x in values)]
        self.positioned = graph.position in reached
        columns = [value for i in self.arguments for value in graph.client_arguments[i]]
        graph.clients.parameters = [*columns, *self.kept, *[graph.position] * self.positioned]
        graph.clients.results = items
        closures = [Node("close", [], [StructType([])], None, [body]) for body in (graph.clients, *bodies)]
        prelude = schedule(shared, [node.outputs[0] for node in closures], self.kept)
        routines = {step.node: step.routines[0] for step in prelude.steps if step.node.kind == "close"}
        self.routine, *self._bodies = [routines[node] for node in closures]
        captures = [value for node in closures for value in routines[node].captures]
        self.prelude = code_of(Routine(shared, captures, [step for step in prelude.steps if step.node not in routines]))
        self.bodies = list(map(code_of, self._bodies))
        self.backends = Choice(self.routine, [_sums_floats(sink) for sink in sinks for _ in item_inputs(sink)])
        nodes = prelude.nodes()
        self.has_foreign = any(node.kind == "foreign" for node in nodes)
        self.uses_blas = any(map(uses_blas, [*nodes, *sinks]))
        self.retained = sum(
            size_in_bytes(x.type_, 0) for sink in sinks if sink.kind == "fold" for x in item_inputs(sink)
        )
        self.cost = cache(self._cost)

    def _cost(self, unknown: int) -> Cost:
        own = estimate(self.routine, unknown)
        sizes = [size_in_bytes(value.type_, unknown) for value in self.routine.results]
        summed = sum(compress(sizes, self.backends.numpy.summed))
        products = sum(size_in_bytes(sink.outputs[0].type_, 0) for sink in self.sinks if sink.kind == "product")
        return own._replace(
            # A lane of a fold serves many clients.
            memory=own.memory + sum(estimate(body, unknown).memory for body in self._bodies) // 16,
            shared=shared_matrices(self.routine),
            summed=summed + products,
            kept=sum(sizes) - summed,
        )

    def __call__(self, batches: list[Any]) -> list[Any]:
        (call,), held, kept = batches[0], batches[1 : 1 + len(self.held)], batches[1 + len(self.held) :]
        return [batches[0], *call.run_pass(self, held, kept)]


def _weights_of_means(results: Sequence[Value]) -> set[Value]:
    """The totals that means divide by, known by what the rules make of them.

    That is `where(equal(total, 0), nan, total)` for weights, and `divide(x, cast(total))` for a count of the clients.
    """

    def made_by(name: str, value: Value) -> Sequence[Value]:
        node = value.node
        return node.inputs if node and node.kind == "operation" and node.detail.op.name == name else ()

    def is_count(total: Value) -> bool:
        return bool(total.node and total.node.kind == "reduction" and total.node.inputs[-1].constant is not None)

    weights = set()
    for value in reach(results, set()):
        match made_by("where", value), made_by("divide", value):
            case [test, Value(constant=nan), total], _ if nan is not None and total in made_by("equal", test):
                weights.update([total] if nan.dtype == np.float64 and np.isnan(nan).all() else [])
            case _, [_, divisor]:
                weights.update(filter(is_count, made_by("cast", divisor)))
    return weights


def _sums_floats(sink: Node) -> bool:
    type_ = sink.outputs[0].type_
    return (
        sink.kind == "reduction"
        and sink.detail.name == "add"
        and isinstance(type_, TensorType)
        and type_.dtype.kind == "f"
    )
