"""The driver: saturate, answer the rules, put each crossing in its earliest exchange, and offer each for fusion."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from rewriter.compiler.answers import answers
from rewriter.compiler.config import Config
from rewriter.compiler.encode import Source
from rewriter.compiler.engine import Engine, Statistics, engine_for
from rewriter.compiler.extract import STATES, Extraction, Node
from rewriter.compiler.snapshot import EClass, Sorted
from rewriter.compiler.spelling import balanced
from rewriter.language.terms import Call, Reference, Selection, Struct, Term
from rewriter.language.traversal import postorder
from rewriter.language.types import CLIENTS, FederatedType, FunctionType, Placement, StructType, Type

SECURE_SUMS = ("federated_secure_sum_bitwidth", "federated_secure_sum", "federated_secure_modular_sum")


@dataclass
class Exchange:
    """What crosses in one exchange: by route, the fields of its one crossing; the selects; and its one fold."""

    crossings: dict[str, list[Node]] = field(default_factory=lambda: defaultdict(list))
    selects: list[Node] = field(default_factory=list)
    fold: EClass | None = None


class Plan:
    """A function of data, saturated and extracted.

    Its parameter and its result are taken apart into pieces, each placed or wholly unplaced. `inputs` has the path and
    type of each piece of the parameter. `outputs` has, for each piece of the result, its type and its leaves.
    """

    def __init__(self, function: Term, config: Config, statistics: Statistics) -> None:
        assert isinstance(function.type_signature, FunctionType)
        self.signature = function.type_signature
        parameter = self.signature.parameter
        self.inputs = list(pieces(parameter)) if parameter else []
        references = [Reference(f"input{i}", type_) for i, (_, type_) in enumerate(self.inputs)]
        result = Call(function, join_pieces(parameter, iter(references)) if parameter else None)
        leaves = [_leaves(result, path) for path, _ in pieces(self.signature.result)]
        source = Source([leaf for piece in leaves for leaf in piece], references)
        self._names = 0
        with engine_for(config, statistics) as engine:
            engine.load(source.facts)
            self._settle(engine, source)
            nodes = iter(self.extraction.results)
            self.outputs = [
                (type_, [next(nodes) for _ in piece])
                for (_, type_), piece in zip(pieces(self.signature.result), leaves)
            ]
            self.stages = self._stages()
            self.exchanges = self._fuse(engine, source)
        # Rules make the step of a built-in fold, and its shape matters to other rules only beside a broadcast constant.
        folds_constant = any(x.kind == "BroadcastTo" for node in self.live if node.binders for x in node.children)
        self.lacks_shapes = source.lacks_shapes or folds_constant
        statistics.classes = len(self.extraction.nodes)

    def _settle(self, engine: Engine, source: Source) -> None:
        given = set()
        while True:
            engine.saturate()
            self.extraction = Extraction(engine.snapshot(), source.objects)
            self.live = self.extraction.reach(self.extraction.results)
            equalities = [pair for pair in answers(self.extraction, self.live, source) if pair not in given]
            if not equalities:
                return
            given.update(equalities)
            texts, actions = self._spell([x for pair in equalities for x in pair if not isinstance(x, str)])
            unions = [f"(union {texts[a]} {b if isinstance(b, str) else texts[b]})" for a, b in equalities]
            engine.perform(actions + unions)

    def _stages(self) -> dict[Node, int]:
        """For each node, the last exchange that it needs, or 0."""
        if not any(node.kind in ("Cross", "Select") for node in self.live):
            return dict.fromkeys(self.live, 0)
        equations = defaultdict(list)
        for node in self.live:
            if node.kind in STATES:
                equations[node.data[0]].append(self.extraction.recurrence(node.data[0], node).step)
        # A fold's fields share their stage, so each depends on one stand-in that depends on all their items.
        folds = {fold: Node("Fold", (), steps, fold, 0, 0) for fold, steps in equations.items()}

        def operands(node: Node) -> Sequence[Node]:
            return [folds[node.data[0]]] if node.kind == "State" else node.children

        stages: dict[Node, int] = {}
        order = postorder(self.live, operands)
        for node in order:
            stage = max([stages[operand] for operand in operands(node)], default=0)
            if node.kind == "Select" or (node.kind == "Cross" and node.data[0] == "down"):
                stage += 1
            stages[node] = max(stage, int(node.kind in ("Cross", "Fold")))
        # A broadcast waits for the first exchange that reads it.
        needed = dict.fromkeys(order, len(order))
        for type_, nodes in self.outputs:
            last = max([1, *map(stages.__getitem__, nodes)])
            needed.update({node: min(last, needed[node]) for node in nodes if homes(type_) == {CLIENTS}})
        for node in reversed(order):
            if node.kind == "Cross" and node.data[0] == "down":
                stages[node] = needed[node]
            by = stages[node] - 1 if node.kind == "Select" else stages[node] if node.kind == "Fold" else needed[node]
            by = stages[node] if node.kind == "Cross" and node.data[0] in SECURE_SUMS else by
            for operand in operands(node):
                needed[operand] = min(needed[operand], by)
        return stages

    def _fuse(self, engine: Engine, source: Source) -> list[Exchange]:
        exchanges = [Exchange() for _ in range(max(self.stages.values(), default=0))]
        for node in self.live:
            if node.kind == "Select":
                exchanges[self.stages[node] - 1].selects.append(node)
            elif node.kind == "Cross" and node.data[0] != "up":
                exchanges[self.stages[node] - 1].crossings[node.data[0]].append(node)
        groups: list[tuple[Exchange, str, list[EClass]]] = []
        for exchange in exchanges:
            for route, crossings in exchange.crossings.items():
                members = [node.eclass for node in crossings]
                if route == "report":
                    reported = postorder(crossings, lambda node: node.children)
                    members = list({node.data[0]: None for node in reported if node.kind == "State"})
                    exchange.fold = members[0]
                if len(members) > 1:
                    groups.append((exchange, route, members))
        if groups:
            self._offer(engine, source, groups)
        return exchanges

    def _offer(self, engine: Engine, source: Source, groups: list[tuple[Exchange, str, list[EClass]]]) -> None:
        """Offers each group as a balanced tree, and takes up what the rules make of it."""
        texts, actions = self._spell([Sorted("Value", eclass) for *_, members in groups for eclass in members])

        def name(text: str) -> str:
            self._names += 1
            actions.append(f"(union (ValueNamed {self._names}) {text})")
            return f"(ValueNamed {self._names})"

        def together(first: str, second: str) -> str:
            text = f"(Together {first} {second})"
            return name(text) if len(text) > 400 else text

        roots = []
        for *_, members in groups:
            actions.append(f"(Open {name(balanced([texts[Sorted('Value', each)] for each in members], together))})")
            roots.append(self._names)
        engine.perform(actions)
        engine.saturate()
        snapshot = engine.snapshot()
        self.extraction = Extraction(snapshot, source.objects, self.extraction)
        named = snapshot.mapping("ValueNamed")
        carried = {tuple(inputs) for inputs, _ in snapshot.rows("Carries")}
        for (exchange, route, members), root in zip(groups, roots):
            if route == "report":
                exchange.fold = named[root]
            elif not all((named[root], member) in carried for member in members):
                raise AssertionError(f"the rules did not fuse the crossings by {route}")

    def _spell(self, classes: list[Sorted]) -> tuple[dict[Sorted, str], list[str]]:
        texts, actions = self.extraction.snapshot.spell(classes, self._names + 1)
        self._names += len(actions)
        return texts, actions


def pieces(type_: Type, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Type]]:
    """The placed values in a type and its largest unplaced parts, each with its path."""
    if isinstance(type_, StructType) and type_.has_placement:
        for index, part in enumerate(type_):
            yield from pieces(part, (*path, index))
    else:
        yield path, type_


def members(type_: Type) -> Type:
    """What one participant holds of a value of this type."""
    if isinstance(type_, StructType):
        return type_.with_parts(map(members, type_))
    return type_.member if isinstance(type_, FederatedType) else type_


def homes(type_: Type) -> set[Placement | None]:
    return {piece.placement if isinstance(piece, FederatedType) else None for _, piece in pieces(type_)}


def join_pieces(type_: Type, terms: Iterator[Term]) -> Term:
    if isinstance(type_, StructType) and type_.has_placement:
        return Struct([(name, join_pieces(part, terms)) for name, part in type_.items()])
    return next(terms)


def _leaves(term: Term, path: tuple[int, ...] = ()) -> list[Term]:
    for index in path:
        term = Selection(term, index=index)
    type_ = term.type_signature
    struct = type_.member if isinstance(type_, FederatedType) else type_
    if isinstance(struct, StructType):
        return [leaf for index in range(len(struct)) for leaf in _leaves(term, (index,))]
    return [term]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes many objects and few cycles, and each full collection would walk them all."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
