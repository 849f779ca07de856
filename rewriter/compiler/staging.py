"""Which exchange each crossing belongs to. An aggregate takes the earliest that it can, a broadcast the latest."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rewriter.compiler.extract import Extraction
from rewriter.compiler.nodes import STATES, Node
from rewriter.compiler.pieces import homes
from rewriter.compiler.snapshot import EClass
from rewriter.language.traversal import postorder
from rewriter.language.types import CLIENTS, Type

SECURE_SUMS = ("federated_secure_sum_bitwidth", "federated_secure_sum", "federated_secure_modular_sum")

# A node, or a fold: its fields share their stage, so each depends on the fold, and that on all their steps.
_Step = Node | EClass


@dataclass
class Exchange:
    """What crosses in one exchange: by route, the fields of its one message; the selects; and its one fold."""

    crossings: dict[str, list[Node]] = field(default_factory=lambda: defaultdict(list))
    selects: list[Node] = field(default_factory=list)
    fold: EClass | None = None

    def folds(self) -> list[EClass]:
        """Those that its reports read, before they are fused."""
        reported = postorder(self.crossings["report"], lambda node: node.children)
        return list({node.data[0]: None for node in reported if node.kind == "State"})


class Staging:
    """`stages` has, for each node, the last exchange that it needs, or 0."""

    def __init__(self, extraction: Extraction, outputs: Sequence[tuple[Type, list[Node]]]) -> None:
        self.stages: dict[_Step, int] = defaultdict(int)
        self._steps: dict[EClass, list[Node]] = defaultdict(list)
        crossings = [node for node in extraction.live if node.kind in ("Cross", "Select")]
        if crossings:
            for node in extraction.live:
                if node.kind in STATES:
                    self._steps[node.data[0]].append(extraction.recurrence(node.data[0], node).step)
            order = postorder(extraction.live, self._operands)
            for step in order:
                self.stages[step] = self._earliest(step)
            self._delay_broadcasts(order, outputs)
        self.exchanges = [Exchange() for _ in range(max(self.stages.values(), default=0))]
        for node in crossings:
            if node.kind == "Select":
                self.exchanges[self.stages[node] - 1].selects.append(node)
            elif _route(node) != "up":
                self.exchanges[self.stages[node] - 1].crossings[node.data[0]].append(node)

    def _operands(self, step: _Step) -> Sequence[_Step]:
        if not isinstance(step, Node):
            return self._steps[step]
        return step.data[:1] if step.kind == "State" else step.children

    def _earliest(self, step: _Step) -> int:
        ready = max([self.stages[operand] for operand in self._operands(step)], default=0)
        match _route(step):
            case "down" | "select":
                return ready + 1
            case None:
                return ready
        return max(ready, 1)

    def _delay_broadcasts(self, order: list[_Step], outputs: Sequence[tuple[Type, list[Node]]]) -> None:
        """Each waits for the first exchange that reads it."""
        deadlines = dict.fromkeys(order, len(order))
        for type_, nodes in outputs:
            if homes(type_) == {CLIENTS}:
                last = max([1, *(self.stages[node] for node in nodes)])
                deadlines.update({node: min(last, deadlines[node]) for node in nodes})
        for step in reversed(order):
            route, deadline = _route(step), deadlines[step]
            if route == "down":
                self.stages[step] = deadline
            elif route == "select":
                deadline = self.stages[step] - 1
            elif route in ("fold", *SECURE_SUMS):
                deadline = self.stages[step]
            for operand in self._operands(step):
                deadlines[operand] = min(deadlines[operand], deadline)


def _route(step: _Step) -> str | None:
    """How the step communicates, if it does."""
    if not isinstance(step, Node):
        return "fold"
    return step.data[0] if step.kind == "Cross" else "select" if step.kind == "Select" else None
