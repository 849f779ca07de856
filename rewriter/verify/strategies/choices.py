"""Cheap draws from Hypothesis. The first of any choices is the simplest, and is what a failure shrinks to."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from hypothesis import strategies as st

_Item = TypeVar("_Item")


@cache
def _below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


@cache
def _bytes(count: int) -> st.SearchStrategy[bytes]:
    return st.binary(min_size=count, max_size=count)


@st.composite
def _result_of(draw: st.DrawFn, make: Callable[[], Any]) -> Any:
    draw(_below(1))
    return make()


class Choices:
    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw

    def below(self, count: int) -> int:
        return self.draw(_below(count)) if count > 1 else 0

    def one_in(self, count: int) -> bool:
        return self.below(count) == count - 1

    def pick(self, items: Sequence[_Item]) -> _Item:
        return items[self.below(len(items))]

    def recent(self, items: Sequence[_Item]) -> _Item:
        """One of the items, and the last one about half of the time."""
        return items[-1 - max(0, self.below(2 * len(items) - 1) + 1 - len(items))]

    def bytes(self, count: int) -> bytes:
        return self.draw(_bytes(count)) if count else b""

    def together(self, make: Callable[[], _Item]) -> _Item:
        """Calls `make`, marking its draws as one unit that the shrinker may delete."""
        made: _Item = self.draw(_result_of(make))
        return made
