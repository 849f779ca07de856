"""How clients are grouped, and how the groups' results are merged."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

_Item = TypeVar("_Item")
_State = TypeVar("_State")


@dataclass(frozen=True)
class Topology:
    """Contiguous groups of `group_size` clients, merged `fan_in` at a time in as many layers as that takes.

    None means all at once. A sequence of sizes, used in turn, makes uneven groups.
    """

    group_size: int | Sequence[int] | None = None
    fan_in: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.group_size, Sequence):
            object.__setattr__(self, "group_size", tuple(self.group_size))
        sizes = self.group_size if isinstance(self.group_size, tuple) else (self.group_size,)
        if self.group_size is not None and not (sizes and all(isinstance(n, int) and n >= 1 for n in sizes)):
            raise ValueError(f"group_size is a whole number from 1, a list of those, or None, not {self.group_size!r}")
        if self.fan_in is not None and not (isinstance(self.fan_in, int) and self.fan_in >= 2):
            raise ValueError(f"fan_in is a whole number from 2, or None, not {self.fan_in!r}")

    def fold(
        self,
        items: Iterable[_Item],
        zero: _State,
        accumulate: Callable[[_State, _Item], _State],
        merge: Callable[[_State, _State], _State],
    ) -> _State:
        """The state at the root. Every fold starts from `zero`; a single group is the root."""
        states = [reduce(accumulate, group, zero) for group in _split(items, self.group_size)]
        while len(states) > 1:
            states = [reduce(merge, group, zero) for group in _split(states, self.fan_in)]
        return states[0] if states else zero


def _split(items: Iterable[_Item], size: int | Sequence[int] | None) -> Iterable[list[_Item]]:
    remaining = iter(items)
    sizes = itertools.cycle(size if isinstance(size, Sequence) else [size])
    return iter(lambda: list(itertools.islice(remaining, next(sizes))), [])
