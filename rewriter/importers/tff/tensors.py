"""Tensors under construction: terms with arithmetic, which is done at once where its operands are known.

TensorFlow computes shapes with tensors, and our types want them static. So a short vector that is known in part, such
as `[dimension(x), 3]`, is kept as its entries, and arithmetic on it goes entry by entry.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from rewriter.importers.tff.limits import Unsupported, check_elements
from rewriter.language.terms import Literal, Operation, Term
from rewriter.language.types import TensorType
from rewriter.ops import OPS, Array, Attribute
from rewriter.ops.builders import Builder, Symbol, operator_for

_FOLDED_ELEMENTS, _SPELLED_ENTRIES = 1024, 64
_REARRANGING = {"concatenate", "reshape", "slice", "squeeze", "take"}
_COMBINING = {"sum": "add", "prod": "multiply", "all": "logical_and", "any": "logical_or"}


class _Folding(Builder):
    def _operation(self, name: str, operands: list[Any], attributes: dict[str, Attribute]) -> Tensor:
        return apply(name, *operands, **attributes)

    def _literal(self, value: Array) -> Tensor:
        return Tensor(Literal(value))


class Tensor(Symbol):
    """A symbol whose handle is a term. Two are equal if their terms are, and `&`, `|` and `~` are logical."""

    __match_args__ = ("term",)
    term: Term

    def __init__(self, term: Term) -> None:
        self.term = term
        super().__init__(_Folding(), term, *self.type.spec)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.term is other.term

    def __hash__(self) -> int:
        return hash(self.term)

    @property
    def type(self) -> TensorType:
        assert isinstance(self.term.type_signature, TensorType)
        return self.term.type_signature

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def value(self) -> Array | None:
        return self.term.value if isinstance(self.term, Literal) else None

    @property
    def sizes(self) -> list[Size]:
        return [apply("dimension", self, axis=i) if size is None else size for i, size in enumerate(self.shape)]

    def known(self, what: str) -> Any:
        """The value, in Python's numbers and lists, of an operand that our types need at load."""
        if self.value is None:
            raise Unsupported(f"{what} that is not known until run time")
        return self.value.tolist()

    def axis(self, axis: Tensor | int, extra: int = 0) -> int:
        """An axis, counted from the front, of this tensor with `extra` more."""
        (index,) = np.ravel(axis.known("an axis") if isinstance(axis, Tensor) else axis).tolist()
        if not -self.rank - extra <= index < self.rank + extra:
            raise ValueError(f"{self.type} has no axis {index}")
        return int(index) % (self.rank + extra)

    def cast(self, dtype: Any) -> Tensor:
        # A size that went through int32 is still that size.
        inner = self.operand_of("cast") if self.dtype == np.int32 and dtype == np.int64 else None
        if inner and inner.operand_of("dimension"):
            return inner
        return self if self.dtype == dtype else apply("cast", self, dtype=np.dtype(dtype).name)

    def operand_of(self, name: str) -> Tensor | None:
        """The first operand, if this is the result of the operation `name`."""
        return Tensor(self.term.children[0]) if isinstance(self.term, Operation) and self.term.op.name == name else None

    def equals(self, other: Tensor | float) -> Tensor:
        return apply("equal", self, other)

    def __neg__(self) -> Tensor:
        return apply("negative", self)

    def __invert__(self) -> Tensor:
        return apply("logical_not", self)

    __and__, __or__ = operator_for("logical_and"), operator_for("logical_or")


# A whole number: Python's where it is known, and otherwise an int64 scalar.
Size: TypeAlias = int | Tensor


def constant(value: Any, dtype: Any) -> Tensor:
    return Tensor(Literal(np.array(value, dtype)))


def index(size: Size) -> Tensor:
    return size.cast(np.int64) if isinstance(size, Tensor) else constant(size, np.int64)


def to_size(scalar: Size) -> Size:
    if not isinstance(scalar, Tensor):
        return scalar
    if scalar.rank or scalar.dtype.kind not in "iu":
        raise TypeError(f"a whole number is wanted, not {scalar.type}")
    return index(scalar) if scalar.value is None else int(scalar.value)


def apply(name: str, *operands: Tensor | float, **attributes: Attribute) -> Tensor:
    """One of our operations. A Python number takes the dtype of the last tensor among the operands."""
    dtype = next((x.dtype for x in reversed(operands) if isinstance(x, Tensor)), np.dtype(np.int64))
    tensors = [x if isinstance(x, Tensor) else constant(x, dtype) for x in operands]
    result = Tensor(Operation(name, *(x.term for x in tensors), **attributes))
    check_elements(result.shape)
    if all(x.value is not None for x in tensors):
        return _folded(name, tensors, attributes, result)
    return (result.rank <= 1 and _entry_by_entry(name, tensors, attributes, result)) or result


def where(condition: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
    return apply("where", condition, if_true, if_false)


def checked(x: Tensor, condition: Tensor, message: str) -> Tensor:
    if condition.value is not None and condition.value.all():
        return x
    return apply("check", x, condition, message=message)


def vector(scalars: Sequence[Size], dtype: Any) -> Tensor:
    tensors = [x.cast(dtype) if isinstance(x, Tensor) else constant(x, dtype) for x in scalars]
    if all(x.value is not None for x in tensors):
        return constant([x.value for x in tensors], dtype)
    parts = [apply("expand_dims", x, axis=0) for x in tensors]
    return parts[0] if len(parts) == 1 else Tensor(Operation("concatenate", *(x.term for x in parts), axis=0))


def entries(x: Tensor) -> list[Tensor]:
    """The scalars of a short vector."""
    if x.rank > 1:
        raise TypeError(f"a vector is wanted, not {x.type}")
    if (spelled := _spelled(x)) is not None:
        return spelled
    if x.shape[0] is None or x.shape[0] > _SPELLED_ENTRIES:
        raise Unsupported("a tensor of unknown rank")
    return [apply("take", x, index(i), axis=0) for i in range(x.shape[0])]


def to_sizes(x: Tensor) -> list[Size]:
    return [to_size(entry) for entry in entries(x)]


def _is_small(x: Tensor, limit: int) -> bool:
    return None not in x.shape and math.prod(size or 1 for size in x.shape) <= limit


def _folded(name: str, tensors: list[Tensor], attributes: dict[str, Attribute], result: Tensor) -> Tensor:
    if all(_is_small(x, _FOLDED_ELEMENTS) for x in (*tensors, result)):
        # What fails is left to fail at run time, if it is ever reached.
        with np.errstate(all="ignore"), contextlib.suppress(ValueError, IndexError, ArithmeticError):
            return constant(OPS[name].kernel(*(x.value for x in tensors), **attributes), result.dtype)
    return result


def _spelled(x: Tensor) -> list[Tensor] | None:
    """The entries of a scalar, or of a vector that `vector` could have made."""
    if not x.rank:
        return [x]
    if x.rank > 1 or not _is_small(x, _SPELLED_ENTRIES):
        return None
    scalars = []
    for part in map(Tensor, x.term.children) if x.operand_of("concatenate") else [x]:
        if part.value is not None:
            scalars += [constant(entry, x.dtype) for entry in part.value]
        elif scalar := part.operand_of("expand_dims"):
            scalars.append(scalar)
        else:
            return None
    return scalars


def _entry_by_entry(name: str, tensors: list[Tensor], attributes: dict[str, Any], result: Tensor) -> Tensor | None:
    if not any(x.rank for x in tensors) or any(x.dtype.kind not in "bi" for x in tensors):
        return None
    spelled = [each for x in tensors if (each := _spelled(x))]
    if len(spelled) < len(tensors) or not _is_small(result, _SPELLED_ENTRIES):
        return None
    if OPS[name].elementwise:
        rows = ([each[i % len(each)] for each in spelled] for i in range(max(map(len, spelled))))
        scalars = [apply(name, *row, **attributes) for row in rows]
    elif name in _COMBINING and attributes["axes"]:
        scalars = [reduce(operator_for(_COMBINING[name]), spelled[0])]
    elif name in _REARRANGING:
        # The operation moves the entries as it would move their places.
        pool: list[Tensor] = []
        places = []
        for x, each in zip(tensors[:1] if name == "take" else tensors, spelled):
            places.append(constant(np.arange(len(each)).reshape((-1,) * x.rank) + len(pool), np.int64))
            pool += each
        operands = [*places, *tensors[len(places) :]]
        moved = apply(name, *operands, **attributes).value if operands[-1].value is not None else None
        if moved is None:
            return None
        scalars = [pool[place] for place in moved.flat]
    else:
        return None
    return vector(scalars, result.dtype) if result.rank else scalars[0]
