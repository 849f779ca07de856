"""A whole program as one routine for the server, some of whose steps are passes over the clients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from rewriter import extras
from rewriter.backends.numpy.machine import assemble_code
from rewriter.graph.costs import Cost, estimate, native_threshold, size_in_bytes
from rewriter.graph.lowering import Lowering
from rewriter.graph.nodes import SINKS, Node, Value
from rewriter.graph.routines import schedule
from rewriter.language.terms import Term
from rewriter.language.traversal import postorder
from rewriter.language.types import CLIENTS, FederatedType, FunctionType, StructType, TensorType


class Plan:
    """`server` takes the call, which it hands to each pass, and then the leaves of `parameters`."""

    def __init__(self, term: Term, signature: FunctionType) -> None:
        self.term, self.signature = term, signature
        graph = Lowering(term, signature.parameter, signature.result)
        self.parameters = [value.type_ for value in graph.parameters]
        stages = _stages(graph.results) or [[]] * bool(graph.client_arguments)
        kept = _keep_foreign_results(graph, stages)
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
        routine = schedule([first, *graph.parameters], [call, *graph.results])
        self.server = assemble_code(routine)[routine]


class Pass:
    """The clients' work up to some sinks, none of which needs another.

    `held` are the server's values that it needs. `prelude` does the work that depends on those alone, and gives what
    `work` captures, and then what each body of each sink does. `work` takes the leaves of the client arguments
    numbered in `arguments`, the `kept` results of earlier passes, and the client's position if it is `positioned`.
    """

    def __init__(self, plan: Plan, graph: Lowering, index: int, sinks: list[Node], kept: dict[Value, Node]) -> None:
        self.plan, self.index, self.sinks = plan, index, sinks
        items = [value for sink in sinks for value in item_inputs(sink)]
        bodies = [body for sink in sinks for body in sink.bodies]
        earlier = {value for value, sink in kept.items() if sink.detail < index}
        stops = graph.held | earlier
        reached = dict.fromkeys(_reach([*items, *(value for body in bodies for value in body.results)], stops))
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
        codes = assemble_code(prelude)
        self.routine, *self._bodies = [routines[node] for node in closures]
        self.prelude, self.work, self.bodies = codes[prelude], codes[self.routine], [codes[x] for x in self._bodies]
        nodes = [step.node for routine in codes for step in routine.steps]
        self.has_foreign = any(node.kind == "foreign" for node in nodes)
        self.uses_blas = any(x.kind == "operation" and x.detail.op.uses_blas for x in nodes)
        self.retained = sum(
            size_in_bytes(x.type_, 0) for sink in sinks if sink.kind == "fold" for x in item_inputs(sink)
        )
        self.cost = cache(self._cost)
        self.native_threshold = native_threshold(self.routine)

    def _cost(self, unknown: int) -> Cost:
        own = estimate(self.routine, unknown)
        # A lane of a fold serves many clients.
        return Cost(own.memory + sum(estimate(body, unknown).memory for body in self._bodies) // 16, own.work)

    @cached_property
    def native(self) -> Any:
        """The `Hybrid` for `work`, if it can have one."""
        if self.has_foreign or not extras.installed("llvmlite"):
            return None
        from rewriter.backends.llvm.hybrid import Hybrid

        return Hybrid.of(self.routine, [_sums_floats(sink) for sink in self.sinks for _ in item_inputs(sink)])

    def __call__(self, batches: list[Any]) -> list[Any]:
        (call,), held, kept = batches[0], batches[1 : 1 + len(self.held)], batches[1 + len(self.held) :]
        return [batches[0], *call.run_pass(self, held, kept)]


def _sums_floats(sink: Node) -> bool:
    type_ = sink.outputs[0].type_
    return (
        sink.kind == "reduction"
        and sink.detail.name == "add"
        and isinstance(type_, TensorType)
        and type_.dtype.kind == "f"
    )


def held_inputs(sink: Node) -> Sequence[Value]:
    return sink.inputs[: 0 if sink.kind == "gather" else len(sink.outputs)]


def item_inputs(sink: Node) -> Sequence[Value]:
    return sink.inputs[len(held_inputs(sink)) :]


def _reach(values: Iterable[Value], stops: set[Value], enter_bodies: bool = True) -> list[Value]:
    def sources(value: Value) -> Sequence[Value]:
        if value.node is None or value in stops:
            return ()
        return value.node.reads() if enter_bodies else value.node.inputs

    return postorder(values, sources)


def _stages(results: Sequence[Value]) -> list[list[Node]]:
    """The sinks that the results need, each in the first pass that can have it."""

    def nodes(values: Sequence[Value]) -> Iterator[Node]:
        return (value.node for value in values if value.node)

    passes_before: dict[Node, int] = {}
    stages = defaultdict(list)
    for node in postorder(nodes(results), lambda node: nodes(node.reads())):
        passes_before[node] = max(map(passes_before.__getitem__, nodes(node.reads())), default=0)
        if node.kind in SINKS:
            stages[passes_before[node]].append(node)
            passes_before[node] += 1
    return [stages[index] for index in range(len(stages))]


def _keep_foreign_results(graph: Lowering, stages: list[list[Node]]) -> dict[Value, Node]:
    """Adds a sink for each foreign result that a later pass needs again. Other client work is simply done again."""
    first_made: dict[Node, int] = {}
    kept: dict[Value, Node] = {}
    for index, sinks in enumerate(stages if len(stages) > 1 else ()):
        items = [value for sink in sinks for value in item_inputs(sink)]
        for value in _reach(items, graph.held | {x for node in first_made for x in node.outputs}):
            if value.node in first_made and value not in kept:
                type_ = FederatedType(value.type_, CLIENTS)
                kept[value] = Node("gather", [value], [type_], first_made[value.node])
                stages[first_made[value.node]].append(kept[value])
        for value in _reach(items, graph.held, enter_bodies=False):
            if value.node and value.node.kind == "foreign" and graph.clients in value.binders:
                first_made.setdefault(value.node, index)
    return kept
