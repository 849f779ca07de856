"""A TensorFlow graph and its library of functions, each as a list of the nodes that matter, in an order to run them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rewriter.importers.tff.decoding import decode_tensor, dtype_name
from rewriter.importers.tff.limits import MAX_CALL_DEPTH, Budget, Damaged
from rewriter.importers.tff.tensors import Tensor
from rewriter.language.limits import LimitError
from rewriter.language.traversal import postorder

# A loop's body is translated at least twice: the first time finds what changes.
_LOOPS = {"While", "StatelessWhile", "ReduceDataset"}


class Output(NamedTuple):
    """`node`, `node:place`, or in a function `node:group:place`."""

    node: str
    group: str | None
    place: int

    @classmethod
    def parse(cls, text: str) -> Output:
        node, *rest = text.split(":")
        if len(rest) > 2 or (rest and not rest[-1].isdecimal()):
            raise Damaged(f"{text!r} names no tensor")
        return cls(node, rest[0] if len(rest) == 2 else None, int(rest[-1]) if rest else 0)


class Node:
    def __init__(self, message: Any, budget: Budget) -> None:
        budget.spend((len(message.inputs) + len(message.attributes)) // 8)
        self.name: str = message.name
        self.op: str = message.op
        self.inputs = [Output.parse(text) for text in message.inputs if not text.startswith("^")]
        self.after: list[str] = [text[1:] for text in message.inputs if text.startswith("^")]
        self._attributes = {each.key: each.value for each in message.attributes if not each.key.startswith("_")}
        self._decoded: dict[str, Any] = {}
        self._budget = budget
        if self.op == "Assert":
            # What an assertion would print need not be computed, but its constant text makes our message.
            self.inputs, self.details = self.inputs[:1], self.inputs[1:]

    def attribute(self, name: str, default: Any = ...) -> Any:
        """Text as `str`, a dtype or a function as its name, and a shape as a tuple, or None for an unknown rank."""
        if name not in self._attributes:
            if default is ...:
                raise ValueError(f"the attribute {name!r} is missing")
            return default
        if name not in self._decoded:
            message = self._attributes[name]
            if (kind := message.WhichOneof("kind")) is None:
                raise ValueError(f"the attribute {name!r} is empty")
            self._decoded[name] = self._decode(kind, getattr(message, kind))
        return self._decoded[name]

    def functions(self) -> Iterator[str]:
        for message in self._attributes.values():
            named = [message.function] if message.HasField("function") else message.list.function
            self._budget.spend(len(named) // 8)
            yield from (each.name for each in named)

    def _decode(self, kind: str, value: Any) -> Any:
        match kind:
            case "list":
                self._budget.spend(sum(len(items) for _, items in value.ListFields()) // 8)
                return [self._decode(field.name, item) for field, items in value.ListFields() for item in items]
            case "text":
                return value.decode(errors="replace")
            case "dtype":
                return dtype_name(value)
            case "shape":
                self._budget.spend(len(value.dimensions) // 8)
                sizes = tuple(None if each.size < 0 else each.size for each in value.dimensions)
                return None if value.unknown_rank else sizes
            case "tensor":
                return Tensor(decode_tensor(value, self._budget))
            case "function":
                return value.name
        return value


@dataclass(frozen=True)
class Function:
    """`nodes` are those that the results and the effects need. `result_names` is empty for the graph itself."""

    parameters: list[str]
    nodes: list[Node]
    results: list[Output]
    result_names: list[str]


class Library:
    """The functions that a graph reaches. Building it refuses recursion, and inlining past the limits."""

    def __init__(self, graph: Any, inputs: list[str], results: list[str], effects: list[str], budget: Budget) -> None:
        budget.spend(len(graph.library.functions))
        self.budget = budget
        self._messages = {each.signature.name: each for each in graph.library.functions}
        self.functions: dict[str, Function] = {}
        self.main = self._function(graph.nodes, inputs, results, effects, [])
        cost: dict[str, int] = {}
        depth: dict[str, int] = {}
        for name in postorder(self._callees(self.main), lambda name: self._callees(self._load(name))):
            callees = self._callees(self.functions[name])
            if any(callee not in cost for callee in callees):
                raise Damaged(f"the function {name!r} is recursive")
            cost[name] = self._cost(self.functions[name], cost)
            depth[name] = 1 + max((depth[callee] for callee in callees), default=0)
            if depth[name] > MAX_CALL_DEPTH:
                raise LimitError(f"its TensorFlow functions nest more than {MAX_CALL_DEPTH} deep")
        self._cost(self.main, cost)

    def operations(self) -> set[str]:
        used = {node.op for function in (self.main, *self.functions.values()) for node in function.nodes}
        return used - self.functions.keys()

    def _called(self, node: Node) -> list[str]:
        return [node.op] if node.op in self._messages else list(node.functions())

    def _callees(self, function: Function) -> list[str]:
        return [name for node in function.nodes for name in self._called(node)]

    def _cost(self, function: Function, costs: dict[str, int]) -> int:
        inlined = (costs[name] * (1 + (node.op in _LOOPS)) for node in function.nodes for name in self._called(node))
        cost = 1 + len(function.nodes) + sum(inlined)
        self.budget.foresee(cost)
        return cost

    def _load(self, name: str) -> Function:
        if name not in self._messages:
            raise Damaged(f"the function {name!r} is called but not defined")
        message = self._messages[name]
        lists = message.signature.inputs, message.signature.outputs, message.returns, message.control_returns
        self.budget.spend(sum(map(len, lists)) // 8)
        returns = {each.key: each.value for each in message.returns}
        names = [each.name for each in message.signature.outputs]
        if not returns.keys() >= set(names):
            raise Damaged(f"the function {name!r} lacks one of its results")
        parameters = [each.name for each in message.signature.inputs]
        effects = [each.value for each in message.control_returns]
        self.functions[name] = self._function(
            message.nodes, parameters, map(returns.__getitem__, names), effects, names
        )
        return self.functions[name]

    def _function(
        self,
        messages: Sequence[Any],
        parameters: list[str],
        results: Iterable[str],
        effects: list[str],
        names: list[str],
    ) -> Function:
        self.budget.spend(len(messages) // 8)
        self.budget.foresee(len(messages))
        by_name, given = {message.name: message for message in messages}, set(parameters)
        nodes: dict[str, Node] = {}

        def needs(name: str) -> list[str]:
            if name in given:
                return []
            if name not in by_name:
                raise Damaged(f"the node {name!r} is used but not defined")
            node = nodes[name] = Node(by_name[name], self.budget)
            if node.op == "Assert":
                texts = (by_name.get(detail.node) for detail in node.details)
                node.inputs += [d for d, text in zip(node.details, texts) if text is not None and text.op == "Const"]
            return [*node.after, *(each.node for each in node.inputs)]

        outputs = [Output.parse(text) for text in results]
        order = postorder([*effects, *(each.node for each in outputs)], needs)
        return Function(parameters, [nodes[name] for name in order if name in nodes], outputs, names)
