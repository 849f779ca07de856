"""Which line of the user's code made each operation.

Equal terms are one object, whoever made them, so a term cannot hold its line. Each traced program has a table.
"""

import contextlib
import linecache
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from rewriter.language.terms import Term


class Line(NamedTuple):
    file: str
    number: int
    in_gradient: bool = False

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return (
            f"{'in the gradient of' if self.in_gradient else 'at'} {self.file}:{self.number}{source and ': '}{source}"
        )


Lines: TypeAlias = dict[Term, tuple[Line, ...]]

# A term that many lines make says little by any of them.
_MOST_LINES = 3


class _Recording(threading.local):
    table: Lines | None = None
    derived: tuple[Line, ...] = ()


_now = _Recording()


@contextlib.contextmanager
def recording() -> Iterator[Lines]:
    """Gives a new table, which fills during the block."""
    outer, table = _now.table, Lines()
    _now.table = table
    try:
        yield table
    finally:
        _now.table = outer


def include(table: Lines) -> None:
    for term, lines in table.items():
        _add(term, lines)


def note(term: Term, find: Callable[[], Line | None]) -> None:
    if _now.table is not None and (line := find()):
        _add(term, (line,))


@contextlib.contextmanager
def deriving(original: object, in_gradient: bool = False) -> Iterator[None]:
    """What `note_derived` is told of in the block has the lines of `original`."""
    outer, lines = _now.derived, (_now.table or {}).get(original, ()) if isinstance(original, Term) else ()
    _now.derived = tuple(line._replace(in_gradient=in_gradient or line.in_gradient) for line in lines)
    try:
        yield
    finally:
        _now.derived = outer


def note_derived(term: Term) -> Term:
    _add(term, _now.derived)
    return term


def _add(term: Term, lines: tuple[Line, ...]) -> None:
    if lines and _now.table is not None:
        known = _now.table.get(term)
        _now.table[term] = tuple(dict.fromkeys(known + lines))[:_MOST_LINES] if known else lines


def describe(lines: tuple[Line, ...]) -> str:
    """For the end of a message."""
    return "".join(f"\n  {'or ' * bool(i)}{line}" for i, line in enumerate(lines))
