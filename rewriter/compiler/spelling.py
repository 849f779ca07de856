"""How structs, shapes and constants are spelled in the e-graph, both ways."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from rewriter.language.terms import Literal
from rewriter.language.types import DTYPES, StructType, Type
from rewriter.ops import Shape

_Tree = TypeVar("_Tree")


def balanced(items: Sequence[_Tree], pair: Callable[[_Tree, _Tree], _Tree]) -> _Tree:
    """Joins one or more items into a balanced tree of pairs."""
    half = len(items) // 2
    return pair(balanced(items[:half], pair), balanced(items[half:], pair)) if half else items[0]


def path_to(index: int, length: int) -> list[str]:
    """The steps from the root of such a tree to one item."""
    steps = []
    while half := length // 2:
        steps.append("First" if index < half else "Second")
        index, length = (index, half) if index < half else (index - half, length - half)
    return steps


def is_empty(type_: Type) -> bool:
    return type(type_) is StructType and all(map(is_empty, type_.parts))


@lru_cache(maxsize=4096)
def spell_shape(shape: Shape) -> str:
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def read_shape(text: str) -> tuple[Any, ...]:
    return tuple(None if size == "?" else int(size) for size in text[1:-1].split(",") if size)


def spell_scalar(literal: Literal) -> tuple[str, str, int | str] | None:
    """The `Number` or `Special` that a literal is, if any."""
    value, dtype = literal.value, literal.type_signature.dtype
    if value.ndim or dtype.kind == "U":
        return None
    number = value.item()
    special = {"nan": "nan", "-0.0": "-0", "inf": "highest", "-inf": "lowest"}.get(repr(number))
    if special:
        return "Special", dtype.name, special
    return ("Number", dtype.name, int(number)) if number == int(number) and -(2**63) <= number < 2**63 else None


def read_scalar(dtype_name: str, value: int | str) -> Literal:
    dtype = DTYPES[dtype_name]
    if isinstance(value, int):
        with np.errstate(all="ignore"):
            return Literal(np.int64(value).astype(dtype))
    if dtype.kind == "f":
        return Literal(dtype.type({"nan": np.nan, "-0": -0.0, "highest": np.inf, "lowest": -np.inf}[value]))
    return Literal(dtype.type({"highest": np.iinfo(dtype).max, "lowest": np.iinfo(dtype).min}[value]))


def filler(literal: Literal) -> Literal | None:
    """The scalar that fills a tensor of one value."""
    value = literal.value
    if not value.ndim or not value.size or value.dtype.kind == "U":
        return None
    bits = value.view(f"u{value.itemsize}")
    return Literal(value.flat[0]) if (bits == bits.flat[0]).all() else None
