"""Data as the interpreter holds it: a tensor is an array, a struct a tuple, and a sequence a list."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rewriter.language.types import FederatedType, StructType, TensorType, Type


def zeros(type_: Type) -> Any:
    """Zeros of a type, with no elements along an unknown dimension."""
    if isinstance(type_, FederatedType):
        return zeros(type_.member)
    if isinstance(type_, StructType):
        return tuple(map(zeros, type_))
    assert isinstance(type_, TensorType)
    return np.zeros([size or 0 for size in type_.shape], type_.dtype)


def copied(value: Any) -> Any:
    """A copy of one of the interpreter's unplaced values."""
    return type(value)(map(copied, value)) if isinstance(value, tuple | list) else np.array(value, order="C")


def leafwise(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Maps over the leaves of `first`. Where another value has a leaf for a struct, it serves for each field."""
    if not isinstance(first, tuple):
        return function(first, *others)
    columns = [other if isinstance(other, tuple) else [other] * len(first) for other in others]
    return tuple(leafwise(function, *fields) for fields in zip(first, *columns))


def flatten(tree: Any) -> list[Any]:
    """The leaves of nested tuples."""
    return [leaf for part in tree for leaf in flatten(part)] if isinstance(tree, tuple) else [tree]


def nest(type_: Type, flat: Iterable[Any]) -> Any:
    """Nested tuples in the form of a type, from its leaves."""
    return _nest(type_, iter(flat))


def _nest(type_: Type, flat: Iterator[Any]) -> Any:
    return tuple([_nest(part, flat) for part in type_.parts]) if isinstance(type_, StructType) else next(flat)
