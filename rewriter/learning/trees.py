"""Structs of arrays: dicts, tuples, lists, namedtuples and dataclasses, nested."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def _fields(tree: Any) -> Mapping[Any, Any] | None:
    if isinstance(tree, Mapping):
        return tree
    if isinstance(tree, tuple | list):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`function` of each array of `tree`, and of those in the same place in `others`, in the containers of `tree`."""
    if (fields := _fields(tree)) is None:
        return function(tree, *others)
    columns = [_fields(other) or {} for other in others]
    for column in columns:
        if column.keys() != fields.keys():
            raise TypeError(f"the structs must have the same fields, not {list(fields)} and {list(column)}")
    mapped = {name: tree_map(function, part, *(column[name] for column in columns)) for name, part in fields.items()}
    if isinstance(tree, Mapping):
        return mapped
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(mapped.values())
    return dataclasses.replace(tree, **mapped)


def paths(tree: Any) -> dict[tuple[Any, ...], Any]:
    """Each array, under the names and positions that lead to it."""
    if (fields := _fields(tree)) is None:
        return {(): tree}
    return {(name, *path): leaf for name, part in fields.items() for path, leaf in paths(part).items()}


def leaves(tree: Any) -> list[Any]:
    return list(paths(tree).values())


def zeros_like(tree: Any) -> Any:
    return tree_map(np.zeros_like, tree)


def scaled(tree: Any, scale: Any) -> Any:
    """Each array times a scalar, in its own dtype."""
    return tree_map(lambda x: x * in_dtype_of(x, scale), tree)


def in_dtype_of(x: Any, scalar: Any) -> Any:
    return scalar.astype(x.dtype) if hasattr(scalar, "astype") else scalar


def kept_if(ok: Any, tree: Any) -> Any:
    """The arrays, or else zeros. Multiplying by 0 would keep a NaN."""
    return tree_map(lambda x: np.where(ok, x, 0), tree)


def squared_norm(tree: Any) -> Any:
    return sum(np.sum(np.square(x.astype(np.promote_types(x.dtype, np.float32)))) for x in leaves(tree))
