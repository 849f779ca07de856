"""The record that holds all that is known of one tensor operation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int | None, ...]
Attribute: TypeAlias = bool | int | str | tuple["Attribute", ...] | None


class Spec(NamedTuple):
    """A tensor's dtype and shape. `None` is a dimension that is unknown until run time."""

    dtype: np.dtype[Any]
    shape: Shape


@dataclass(frozen=True, eq=False)
class Op:
    """A pure function from tensors to one tensor. Each callable takes the attributes as keywords.

    infer(*specs)      the result's Spec, or a TypeError that says what is wrong
    kernel(*arrays)    the meaning, for one participant; it never writes to an operand
    batched(*arrays)   the same for many: every operand has one more leading axis, of their number or of 1 where they
                       share it, and so has the result. None where the result's shape depends on the operands' values.
    """

    name: str
    infer: Callable[..., Spec]
    kernel: Callable[..., Any]
    batched: Callable[..., Any] | None
    attributes: tuple[str, ...] = ()
    elementwise: bool = False
    # Whether `kernel` can raise on operands of known shape, as an index out of range does.
    can_fail: bool = False


OPS: dict[str, Op] = {}


def define(op: Op) -> Op:
    if OPS.setdefault(op.name, op) is not op:
        raise ValueError(f"the operation {op.name} is defined twice")
    return op
