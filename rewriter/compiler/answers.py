"""The equalities that rules cannot work out and the driver supplies. They are trusted: proofs/README.md lists them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rewriter.compiler.encode import Source
from rewriter.compiler.extract import Extraction, Recurrence
from rewriter.compiler.nodes import STATES, Node
from rewriter.compiler.readback import operation
from rewriter.compiler.snapshot import Action, EClass, Sorted, union, value
from rewriter.compiler.spelling import filler, spell_columns, spell_scalar, spell_shape
from rewriter.language.terms import Literal
from rewriter.language.traversal import postorder

# A constant is folded if it, and each operand, has at most this many elements.
MAX_FOLDED = 65_536


def answers(extraction: Extraction, source: Source, fold_all: bool) -> Iterator[Action]:
    """With `fold_all`, constants are folded in forms that were not chosen too, as that may get them chosen."""
    live = extraction.live
    for eclass, text in _folded(extraction, list(extraction.nodes.values()) if fold_all else live, source):
        yield union(eclass, text)
    for eclass, other in (*_twins(extraction, live), *_twin_fields(extraction, live), *_idle_reports(live)):
        yield union(eclass, value(other))
    for axes, text in _orders(extraction):
        yield "(union ", Sorted("Axes", axes), f" {text})"


def _folded(extraction: Extraction, live: list[Node], source: Source) -> list[tuple[EClass, str]]:
    """Runs the kernel of each operation that a rule asks for, and of each that the answers would have it ask for."""
    wanted = {inputs[0] for inputs, _ in extraction.snapshot.rows("Wanted")}
    if not wanted:
        return []
    constants: dict[Node, Literal] = {}
    new: dict[Node, Literal] = {}
    # Only a constant that something unfolded reads needs an answer.
    needed = set(extraction.results)
    for node in live:
        operands = [field for child in node.children for field in child.fields()] if node.kind != "Pair" else []
        asked = node.eclass in wanted or (new and any(operand in new for operand in operands))
        if node.kind == "Literal":
            constants[node] = node.data[0]
        elif node.kind in STATES:
            needed.update(extraction.recurrence(node.data[0], node)[1:])
        elif asked and (result := _evaluate(node, [constants.get(operand) for operand in operands])):
            constants[node] = result
            if not (node.kind == "BroadcastTo" and operands[0].kind == "Literal" and filler(result)):
                new[node] = result
        else:
            needed.update(operands)
    return [(node.eclass, _spell(literal, source)) for node, literal in new.items() if node in needed]


def _evaluate(node: Node, constants: list[Literal | None]) -> Literal | None:
    operands = [each for each in constants if each is not None]
    if node.outcome is None or len(operands) < len(constants):
        return None
    term = operation(node, operands)
    shapes: list[Any] = [term.type_signature.shape, *(operand.value.shape for operand in operands)]
    if term.op.is_noticed or any(None in shape or math.prod(shape) > MAX_FOLDED for shape in shapes):
        return None
    try:
        with np.errstate(all="ignore"):
            return Literal(np.asarray(term.op.kernel(*(x.value for x in operands), **dict(term.attributes))))
    except (ArithmeticError, LookupError, ValueError):
        return None


def _spell(literal: Literal, source: Source) -> str:
    if scalar := filler(literal):
        return f'(BroadcastTo "{source.shapes.describe(literal.value.shape)}" {_spell(scalar, source)})'
    match spell_scalar(literal):
        case kind, *columns:
            return f"({kind} {spell_columns(columns)})"
    return f"(Constant {source.number(literal)})"


def _orders(extraction: Extraction) -> Iterator[tuple[EClass, str]]:
    """Composes permutations."""
    orders, pending = dict(extraction.orders), extraction.snapshot.read("Then")
    while ready := [row for row in pending if row[2] not in orders and row[0] in orders and row[1] in orders]:
        for first, second, eclass in ready:
            before, after = orders[first], orders[second]
            axes = tuple(before[axis] for axis in after) if before and after else before or after
            orders[eclass] = () if list(axes) == sorted(axes) else axes
            yield eclass, f'(Order "{spell_shape(axes)}")' if orders[eclass] else "(Unchanged)"


def _twins(extraction: Extraction, live: list[Node]) -> Iterator[tuple[EClass, EClass]]:
    """Kept functions, and folds, that differ only in what stands for their parameters."""
    first: dict[Any, EClass] = {}
    for eclass, (outer, header, roots) in _binders(extraction, live).items():
        numbers: dict[Any, int] = {eclass: 0}
        outline = [header]
        for node in postorder(roots, lambda node, outer=outer: node.children if node.binders - outer else ()):  # type: ignore[misc]
            numbers[node] = len(numbers)
            if not node.binders - outer:
                outline.append(node)
            elif node.kind == "Parameter":
                outline.append(numbers.setdefault(node.data[0], len(numbers)))
            elif node.kind != "Held":
                binds = numbers.get(node.eclass) if node.kind == "Kept" else None
                outline.append((node.kind, node.data, binds, *(numbers[child] for child in node.children)))
        twin = first.setdefault((*outline, *(numbers[root] for root in roots)), eclass)
        if twin != eclass:
            yield eclass, twin


def _binders(extraction: Extraction, live: list[Node]) -> dict[EClass, tuple[frozenset[EClass], Any, list[Node]]]:
    """For each kept function and fold: the binders around it, its types, and the nodes that define it."""
    binders: dict[EClass, tuple[frozenset[EClass], Any, list[Node]]] = {}
    for node in live:
        if node.kind == "Kept":
            binders[node.eclass] = node.binders, node.data, node.children
        elif node.kind == "State" and (fold := node.data[0]) not in binders:
            types, _, *columns = zip(*extraction.fields(fold))
            # The states as operands come first, so that they are numbered by position.
            binders[fold] = frozenset(), types, [x for column in columns for x in column]
    return binders


def _twin_fields(extraction: Extraction, live: list[Node]) -> Iterator[tuple[EClass, EClass]]:
    """Fields of one fold that start equal, and stay so under both steps if they are so before."""
    folds: dict[EClass, dict[Recurrence, None]] = defaultdict(dict)
    for node in live:
        if node.kind in STATES:
            folds[node.data[0]][extraction.recurrence(node.data[0], node)] = None
    for fold, fields in folds.items():
        # Each field has a leader: the first that it is not yet known to differ from.
        leaders, earlier = _first_alike({field: (field.type, field.zero) for field in fields}), None
        while leaders != earlier and len(set(leaders.values())) < len(fields):
            leaders, earlier = _first_alike(_step_outlines(fold, leaders)), leaders
        for field, leader in leaders.items():
            for role in ("state", "left", "right") if field is not leader else ():
                yield getattr(field, role).eclass, getattr(leader, role).eclass


def _first_alike(outlines: dict[Recurrence, Any]) -> dict[Recurrence, Recurrence]:
    first: dict[Any, Recurrence] = {}
    return {field: first.setdefault(outline, field) for field, outline in outlines.items()}


def _step_outlines(fold: EClass, leaders: dict[Recurrence, Recurrence]) -> dict[Recurrence, Any]:
    """How each field accumulates and merges, if every field is its leader."""
    numbers: dict[Node, Any] = {field.left: leader.left for field, leader in leaders.items()}
    numbers |= {field.right: leader.right for field, leader in leaders.items()}
    outlines: dict[Any, int] = {}
    steps = [node for field in leaders for node in (field.step, field.merged)]
    for node in postorder(steps, lambda node: node.children if fold in node.binders else ()):
        if node not in numbers:
            outline = (node.kind, node.data, *map(numbers.get, node.children)) if fold in node.binders else node
            numbers[node] = outlines.setdefault(outline, len(outlines))
    return {field: (leader, numbers[field.step], numbers[field.merged]) for field, leader in leaders.items()}


def _idle_reports(live: list[Node]) -> Iterator[tuple[EClass, EClass]]:
    """What a report computes from no state at all, the server can compute itself."""
    aggregated: set[Node] = set()
    for node in live:
        if node.kind == "Cross":
            if node.data[0] == "report" and node.children[0] not in aggregated:
                yield node.eclass, node.children[0].eclass
        elif node.kind == "State" or (aggregated and not aggregated.isdisjoint(node.children)):
            aggregated.add(node)
