"""Checks on a run's first clients that an aggregate's result does not depend on how they are grouped."""

from typing import Any

import numpy as np

from rewriter.ops import Array

SAMPLE = 5

_CONSEQUENCE = "so the result depends on how clients are grouped"


def not_an_identity(zero: Any) -> str:
    return f"federated_aggregate's zero, {_show(zero)}, is not an identity of merge, {_CONSEQUENCE}"


def check(whole: Any, first: Any, second: Any, zero: Any, zero_before: Any, zero_after: Any, halves: Any) -> str | None:
    """Takes the states of some clients, of their two halves and of none; then the merges that should give `whole`."""
    states = [tensor for state in (whole, first, second) for tensor in _tensors(state)]
    scale = max((_magnitude(tensor) for tensor in states if tensor.dtype.kind == "f"), default=0.0)
    if not (_close(whole, zero_before, scale) and _close(whole, zero_after, scale)):
        return not_an_identity(zero)
    if not _close(whole, halves, scale):
        return f"federated_aggregate's merge does not agree with its accumulate on the first clients, {_CONSEQUENCE}"
    return None


def _tensors(value: Any) -> list[Array]:
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, tuple | list) else [value]


def _magnitude(tensor: Array) -> float:
    return float(np.abs(tensor[np.isfinite(tensor)]).max(initial=0))


def _close(wanted: Any, given: Any, scale: float) -> bool:
    """Allows for rounding, also where a small leaf is made of large ones, as a variance is of a mean."""
    if isinstance(wanted, tuple | list):
        return len(wanted) == len(given) and all(_close(a, b, scale) for a, b in zip(wanted, given))
    if wanted.shape != given.shape or wanted.dtype.kind != "f":
        return np.array_equal(wanted, given)
    epsilon, own = float(np.finfo(wanted.dtype).eps), _magnitude(wanted)
    allowed = own * epsilon**0.5 + 4 * SAMPLE * epsilon * scale * max(1.0, own**0.5)
    difference = np.abs(wanted.astype(np.float64) - given)
    # What overflows in one order need not in another.
    return not (np.isfinite(difference) & (difference > allowed)).any()


def _show(value: Any) -> str:
    with np.printoptions(threshold=6, edgeitems=2):
        return ", ".join(" ".join(str(tensor).split()) for tensor in _tensors(value)[:6]) or "empty"
