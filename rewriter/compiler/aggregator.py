"""The four sections of an exchange's one aggregate."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rewriter.compiler.extract import Extraction
from rewriter.compiler.nodes import STATES, Node
from rewriter.compiler.pieces import Path
from rewriter.compiler.readback import Output, Typed
from rewriter.compiler.staging import Exchange
from rewriter.language.terms import Term
from rewriter.language.types import StructType, Type

_Item = TypeVar("_Item")

# Makes a function of a parameter, in which nodes lie at the given paths, that returns the output.
MakeFunction = Callable[[Type | None, dict[Node, Path], Output], Term]


def packed(items: Sequence[_Item]) -> _Item | list[_Item]:
    """One item travels bare, and any other number as a struct."""
    return items[0] if len(items) == 1 else list(items)


def packed_type(types: Sequence[Type]) -> Type:
    return types[0] if len(types) == 1 else StructType(types)


def paths_in(items: Sequence[_Item], *prefix: int) -> dict[_Item, Path]:
    """Where each item lies, if they are packed at `prefix`."""
    return {item: prefix if len(items) == 1 else (*prefix, i) for i, item in enumerate(items)}


def carried_by(crossings: Sequence[Node]) -> Output:
    """The values that cross, packed."""
    return packed(list[Output](node.children[0] for node in crossings))


class Aggregator:
    """The fields of the fold that the reports need, and the uploads that those need, in order of first use."""

    def __init__(self, extraction: Extraction, exchange: Exchange) -> None:
        self.reports = exchange.crossings["report"]
        needed = extraction.reach([node.children[0] for node in self.reports], exchange.fold)
        self.uploads = [node for node in needed if node.kind == "Cross"]
        self._fields = list({extraction.recurrence(exchange.fold, x): None for x in needed if x.kind in STATES})

    def functions(self, item: Type, make: MakeFunction) -> list[Term]:
        """zero, as a function of no argument, then accumulate, merge and report."""
        types, states, left, right, zero, step, merged = zip(*self._fields) if self._fields else [()] * 7
        state = packed_type(types)
        return [
            make(None, {}, Typed(zero, state)),
            make(StructType([state, item]), paths_in(left, 0) | paths_in(self.uploads, 1), Typed(step, state)),
            make(StructType([state, state]), paths_in(left, 0) | paths_in(right, 1), Typed(merged, state)),
            make(state, paths_in(states), carried_by(self.reports)),
        ]
