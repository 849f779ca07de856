"""Text that breaks into indented lines where it does not fit on one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

LINE_WIDTH = 100
_INDENT = 2
# Without a cap, the text of a deep term would grow with the square of its depth.
_MAX_INDENT = 40
_SHORT_ITEM = 26
_MANY_ITEMS = 9


class Break(NamedTuple):
    """`flat` on one line; otherwise a new line, `indent` steps in. A `lazy` one waits until the line is full."""

    flat: str = ""
    indent: int = 1
    lazy: bool = False


class Label:
    """An invented name. Labels are numbered as they first appear."""


class Group:
    """Parts whose breaks are all taken, or none."""

    __slots__ = ("parts", "width")

    def __init__(self, *parts: Text | Break) -> None:
        self.parts = parts
        self.width: int = sum(map(width, parts))


Text: TypeAlias = str | Label | Group


def width(part: Text | Break) -> int:
    """The length on one line."""
    if isinstance(part, str):
        return len(part)
    if isinstance(part, Group):
        return part.width
    return len(part.flat) if isinstance(part, Break) else len("%10")


def listing(opening: Text, items: Sequence[Text], closing: str) -> Group:
    """Items between commas. Broken, each has a line of its own, unless they are many and short."""
    if not items:
        return Group(opening, closing)
    between = Break(lazy=len(items) >= _MANY_ITEMS and all(width(item) <= _SHORT_ITEM for item in items))
    parts: list[Text | Break] = [opening, Break(), items[0]]
    for item in items[1:]:
        parts += (",", between, item)
    return Group(*parts, Break(indent=0), closing)


def render(text: Text) -> str:
    pieces: list[str] = []
    labels: dict[Label, str] = {}
    column = indent = 0
    # Each open group: what is left of it, the indent of its first line, and whether it is broken.
    groups: list[tuple[Iterator[Text | Break], int, bool]] = [(iter([text]), 0, False)]
    while groups:
        parts, margin, broken = groups[-1]
        for part in parts:
            if isinstance(part, Group):
                may_break = broken or len(groups) == 1
                groups.append((iter(part.parts), indent, may_break and column + part.width > LINE_WIDTH))
                break
            if isinstance(part, Label):
                piece = labels.setdefault(part, f"%{len(labels) + 1}")
            elif isinstance(part, str):
                piece = part
            elif broken and not (part.lazy and column + _SHORT_ITEM < LINE_WIDTH):
                indent = min(margin + part.indent * _INDENT, _MAX_INDENT)
                piece, column = "\n" + " " * indent, -1
            else:
                piece = part.flat
            pieces.append(piece)
            column += len(piece)
        else:
            groups.pop()
    return "".join(pieces)
