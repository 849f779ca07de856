"""`debug_print(x, *others, label)` is `x`. It shows `x` unless the label is empty, and keeps the others' work alive."""

import contextlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar

from rewriter.ops import mapping
from rewriter.ops.record import Array, Spec, define

_is_silent = ContextVar("is_silent", default=False)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """For work that is done again only to find a fault."""
    token = _is_silent.set(True)
    try:
        yield
    finally:
        _is_silent.reset(token)


def _spec(x: Spec, *others: Spec, label: str) -> Spec:
    if not isinstance(label, str):
        raise TypeError(f"`label` must be a string, not {label!r}")
    return x


def _print_batched(x: Array, *others: Array, label: str) -> Array:
    if label and not _is_silent.get():
        # One write, so that threads do not cut into each other's lines.
        sys.stdout.write("".join(f"{label}: {row!s}\n" for row in x))
    return x


define(
    "debug_print",
    _spec,
    lambda x, *others, label: _print_batched(x[None], label=label)[0, ...],
    _print_batched,
    # So it runs only where the program reaches it.
    can_fail=True,
    is_noticed=True,
    # A gradient may have no use for the value, which would then never be shown.
    derivative=lambda b, g, y, *xs, label: [b.debug_print(g, y, label="")],
    mapped=mapping.passing,
    export=lambda b, y, x, *others, label: x,
)
