"""Extraction: one node for each class, chosen greedily and never by its number.

The cheapest node is the shallowest, so a shared operand costs nothing more. Ties go to the smaller sum of the
operands' depths, and then to a fingerprint of the structure. A node that a rule has subsumed is the last resort.
"""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from rewriter.compiler.snapshot import EClass, Snapshot
from rewriter.compiler.spelling import read_scalar, read_shape
from rewriter.language.terms import Foreign, Intrinsic, Literal
from rewriter.language.traversal import postorder
from rewriter.language.types import TensorType, Type

OPERATIONS = frozenset(
    ["Unary", "Binary", "Where", "Cast", "BroadcastTo", "Reshape", "Transpose", "Slice", "Concatenate", "Other"]
)
STATES = ("State", "Held")
_LITERALS = ("Number", "Special", "Constant")
_STRUCTURE = ("Nothing", "Pair", "First", "Second", "Input", "Position", "Primitive", "Cross", "Bounded", "Select")

# The column of a constructor that holds an object's number.
_NUMBERED = {"Constant": 0, "Other": 1, "Primitive": 1}

# A row that can be written as a term: kind, data, a hash of the data, operands, class, and whether it is subsumed.
_Candidate: TypeAlias = tuple[str, Any, int, list[EClass], EClass, bool]

_NO_BINDERS: frozenset[EClass] = frozenset()


class Node:
    """A constructor of the schema with its leading columns in `data`, or one of these:

    Literal (literal)   Kept (type)   Parameter (kept function)   State (fold, type)   Held (fold)

    `binders` are the kept functions and the folds whose parameters it reads from within.
    """

    __slots__ = ("binders", "children", "data", "depth", "eclass", "fingerprint", "kind")

    def __init__(self, kind: str, data: Any, children: list["Node"], eclass: EClass, depth: int, mark: int) -> None:
        self.kind, self.data, self.children, self.eclass = kind, data, children, eclass
        self.depth, self.fingerprint = depth, mark
        self.binders: frozenset[EClass] = frozenset(data[:1]) if kind in ("Parameter", "Held") else _NO_BINDERS
        for child in children:
            if child.binders:
                self.binders = child.binders if self.binders <= child.binders else self.binders | child.binders
        if kind == "Kept":
            self.binders -= {eclass}

    def fields(self) -> list["Node"]:
        """The nodes that a tree of pairs holds."""
        if self.kind == "Pair":
            return [field for child in self.children for field in child.fields()]
        return [] if self.kind == "Nothing" else [self]


class Recurrence(NamedTuple):
    """One field of a fold's state: its three roles, and how it starts, accumulates and merges."""

    type: Type
    state: Node
    left: Node
    right: Node
    zero: Node
    step: Node
    merged: Node


class Extraction:
    """The chosen nodes. Given an `earlier` extraction it keeps those choices, and makes more for new classes."""

    def __init__(self, snapshot: Snapshot, objects: list[Any], earlier: "Extraction | None" = None) -> None:
        self.snapshot, self._objects = snapshot, objects
        self.nodes: dict[EClass, Node] = earlier.nodes if earlier else {}
        self._leaf_types: dict[EClass, Type] = {
            **{eclass: TensorType(dtype, read_shape(shape)) for dtype, shape, eclass in snapshot.read("Tensor")},
            **{eclass: objects[number] for number, eclass in snapshot.read("Sequence")},
        }
        self.orders = {eclass: read_shape(text) for text, eclass in snapshot.read("Order")}
        # The identities of all ranks are one class.
        self.orders.update({eclass: () for _, eclass in snapshot.rows("Unchanged")})
        self._parameters = snapshot.mapping("Parameter")
        self._folds: dict[EClass, dict[EClass, tuple[Type, list[EClass]]]] = defaultdict(dict)
        self._choose(self._candidates())
        self.results = [self.node(row[1]) for row in sorted(snapshot.read("Result"), key=lambda row: row[0])]

    def node(self, eclass: EClass) -> Node:
        if eclass not in self.nodes:
            raise ValueError("the rules left a value with no form that can be written as a term")
        return self.nodes[eclass]

    def parameter(self, kept: Node) -> Node:
        return self.node(self._parameters[kept.eclass])

    def recurrence(self, fold: EClass, read: Node) -> Recurrence:
        """The field of the fold's state that a State or a Held reads."""
        type_, classes = self._folds[fold][read.eclass]
        return Recurrence(type_, *map(self.node, classes))

    def fields(self, fold: EClass) -> list[Recurrence]:
        """Each field of the fold's state, in order."""
        return [self.recurrence(fold, x) for x in self.node(fold).fields()]

    def reach(self, roots: Iterable[Node], fold: EClass | None = None) -> list[Node]:
        """What the roots need, operands first. A field of a state needs its recurrence.

        Given a `fold`, this stays within that aggregate: it stops at each crossing.
        """
        pending = list(roots)

        def operands(node: Node) -> list[Node]:
            if node.kind in STATES:
                field = self.recurrence(node.data[0] if fold is None else fold, node)
                pending.extend((field.zero, field.step, field.merged))
            return [] if fold is not None and node.kind == "Cross" else node.children

        return postorder(pending, operands)

    def _candidates(self) -> Iterator[_Candidate]:
        snapshot, chosen = self.snapshot, self.nodes
        for table in (*_LITERALS, *sorted(OPERATIONS), *_STRUCTURE):
            sorts = snapshot.tables[table].input_sorts
            width = len(sorts) - sorts.count("Value")
            decoded: dict[tuple[EClass, ...], tuple[str, Any, int] | None] = {}
            for row in snapshot.tables[table].rows:
                if (eclass := row.output) not in chosen:
                    inputs = row.inputs
                    columns = tuple(inputs[:width])
                    if columns not in decoded:
                        decoded[columns] = self._decode(table, sorts, columns)
                    if head := decoded[columns]:
                        yield *head, inputs[width:], eclass, row.subsumed
        kept = {eclass: self._objects[number] for number, _, eclass in snapshot.read("Kept")}
        for function, result, _ in snapshot.read("Returns"):
            yield "Kept", (kept[function],), 1, [result], function, False
        for function, eclass in self._parameters.items():
            yield "Parameter", (function,), 2, [], eclass, False
        for (fold, type_, state, *recurrence), _ in snapshot.rows("Recurrence"):
            if type_ in self._leaf_types:
                # Rules may show two fields equal in one role alone, as they do empty tensors. Either field then serves.
                field = self._leaf_types[type_], [state, *recurrence]
                self._folds[fold].update(dict.fromkeys(field[1][:3], field))
                yield "State", (fold, self._leaf_types[type_]), 3, [], state, False
                for side in (0, 1):
                    yield "Held", (fold,), 4 + side, [], recurrence[side], False

    def _decode(self, table: str, sorts: list[str], columns: tuple[EClass, ...]) -> tuple[str, Any, int] | None:
        readers: dict[str, Any] = {**self.snapshot.readers, "Type": self._leaf_types.get, "Axes": self.orders.get}
        data = [readers[sort](column) for sort, column in zip(sorts, columns)]
        if any(each is None for each in data):
            return None
        if table in _NUMBERED:
            data[_NUMBERED[table]] = self._objects[data[_NUMBERED[table]]]
        if table in _LITERALS:
            literal: Literal = data[0] if table == "Constant" else read_scalar(*data)
            return "Literal", (literal,), zlib.crc32(literal.digest)
        # An input's number is left out, as it varies with the way that the program takes its arguments.
        plain = [each for each in data if table != "Input" and not isinstance(each, Intrinsic | Foreign | Type)]
        return table, tuple(data), zlib.crc32(ascii((table, plain)).encode())

    def _choose(self, candidates: Iterable[_Candidate]) -> None:
        """Knuth's generalisation of Dijkstra's search: a node is offered once its operands are chosen."""
        chosen = self.nodes
        waiting = defaultdict(list)
        offers: list[tuple[bool, int, int, int, int, Any, list[Node]]] = []

        def offer(candidate: _Candidate) -> None:
            children = []
            for operand in candidate[3]:
                if (child := chosen.get(operand)) is None:
                    waiting[operand].append(candidate)
                    return
                children.append(child)
            depths = [child.depth for child in children]
            # A constant, even a broadcast scalar, is cheaper than any input and than any other operation.
            depth = 1 + max(depths) if depths else 0 if candidate[0] in ("Literal", "Nothing") else 2
            is_fill = candidate[0] == "BroadcastTo" and depth == 1 and not children[0].data[0].value.ndim
            mark = hash((candidate[2], *[child.fingerprint for child in children]))
            heapq.heappush(
                offers, (candidate[5], depth, sum(depths) - is_fill, mark, id(candidate), candidate, children)
            )

        for candidate in candidates:
            offer(candidate)
        while offers:
            _, depth, _, mark, _, (kind, data, _, _, eclass, _), children = heapq.heappop(offers)
            if eclass not in chosen:
                chosen[eclass] = Node(kind, data, children, eclass, depth, mark)
                for candidate in waiting.pop(eclass, ()):
                    offer(candidate)
