"""Sorts a graph's sinks into stages. Each stage is one pass over the clients."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rewriter.graph.federated import FederatedLowering
from rewriter.graph.nodes import SINKS, Node, Value, nodes_of
from rewriter.language.traversal import postorder
from rewriter.language.types import CLIENTS, FederatedType


def held_inputs(sink: Node) -> Sequence[Value]:
    return sink.inputs[: 0 if sink.kind == "gather" else len(sink.outputs)]


def item_inputs(sink: Node) -> Sequence[Value]:
    return sink.inputs[len(held_inputs(sink)) :]


def reach(values: Iterable[Value], stops: set[Value], enter_bodies: bool = True) -> list[Value]:
    def sources(value: Value) -> Sequence[Value]:
        if value.node is None or value in stops:
            return ()
        return value.node.reads() if enter_bodies else value.node.inputs

    return postorder(values, sources)


def stages_of(results: Sequence[Value]) -> list[list[Node]]:
    """The sinks that the results need, each in the first pass that can have it."""
    passes_before: dict[Node, int] = {}
    stages = defaultdict(list)
    for node in postorder(nodes_of(results), lambda node: nodes_of(node.reads())):
        passes_before[node] = max(map(passes_before.__getitem__, nodes_of(node.reads())), default=0)
        if node.kind in SINKS:
            stages[passes_before[node]].append(node)
            passes_before[node] += 1
    return [stages[index] for index in range(len(stages))]


def keep_foreign_results(graph: FederatedLowering, stages: list[list[Node]]) -> dict[Value, Node]:
    """Adds a sink for each foreign result that a later pass needs again. Other client work is simply done again."""
    first_made: dict[Node, int] = {}
    kept: dict[Value, Node] = {}
    for index, sinks in enumerate(stages if len(stages) > 1 else ()):
        items = [value for sink in sinks for value in item_inputs(sink)]
        for value in reach(items, graph.held | {x for node in first_made for x in node.outputs}):
            if value.node in first_made and value not in kept:
                type_ = FederatedType(value.type_, CLIENTS)
                kept[value] = Node("gather", [value], [type_], first_made[value.node])
                stages[first_made[value.node]].append(kept[value])
        for value in reach(items, graph.held, enter_bodies=False):
            if value.node and value.node.kind == "foreign" and graph.clients in value.binders:
                first_made.setdefault(value.node, index)
    return kept
