"""Walks that visit a shared node once and keep their stack on the heap."""

from collections.abc import Callable, Generator, Hashable, Iterable
from typing import Any, TypeAlias, TypeVar

_Node = TypeVar("_Node", bound=Hashable)
_Result = TypeVar("_Result")

# A recursive function, written as a generator: `value = yield call(...)` stands for a recursive call.
Recursion: TypeAlias = Generator[Any, Any, _Result]


def postorder(roots: Iterable[_Node], children: Callable[[_Node], Iterable[_Node]]) -> list[_Node]:
    """Lists what the roots reach, each node once and after its children, left to right."""
    order: list[_Node] = []
    seen: set[_Node] = set()
    path: list[_Node] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(children(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def trampoline(call: Recursion[_Result]) -> _Result:
    """Runs a `Recursion` to any depth. An exception ends it at once; outer calls cannot catch it."""
    stack: list[Recursion[Any]] = [call]
    value: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(value))
            value = None
        except StopIteration as done:
            stack.pop()
            value = done.value
    return value  # type: ignore[no-any-return]
