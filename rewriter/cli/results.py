"""A computation's result, as JSON or as text for people."""

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rewriter.language.types import FederatedType, SequenceType, StructType, Type
from rewriter.runtime.conversion import fields_of


def as_json(result: Any, type_: Type, client_ids: Sequence[Any] | None) -> str:
    """Strict JSON, in which NaN is `null` and an infinity is a string."""
    return json.dumps(_plain(result, type_, client_ids), default=_json_tensor, allow_nan=False)


def as_text(result: Any, type_: Type, client_ids: Sequence[Any] | None) -> str:
    return _text(_plain(result, type_, client_ids))


def _plain(value: Any, type_: Type, client_ids: Sequence[Any] | None) -> Any:
    """Dicts and lists of arrays. A struct is a dict if it names all its fields, and so are clients that have ids."""
    if isinstance(type_, StructType):
        fields = [_plain(field, part, client_ids) for field, part in zip(fields_of(value, type_), type_)]
        return dict(zip(type_.names, fields)) if fields and None not in type_.names else fields
    if isinstance(type_, FederatedType):
        if type_.all_equal:
            return _plain(value, type_.member, None)
        members = [_plain(member, type_.member, None) for member in value]
        return members if client_ids is None else dict(zip(map(str, client_ids), members))
    if isinstance(type_, SequenceType):
        return [_plain(element, type_.element, None) for element in value]
    if type_.has_function:
        raise TypeError(f"the result holds a function, {type_}, which cannot be printed")
    return np.asarray(value)


def _json_tensor(array: Any) -> Any:
    if array.dtype.kind != "f":
        return array.tolist()
    if array.ndim:
        return [_json_tensor(row) for row in array]
    # The shortest decimal that gives the same float: 1.8, and not 1.7999999523162842.
    number = float(str(array))
    return number if math.isfinite(number) else None if math.isnan(number) else json.dumps(number)


def _text(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return np.array2string(value, 100, separator=", ", formatter={"all": _cell})
    if not value:
        return "[]"
    fields = value if isinstance(value, Mapping) else {f"[{i}]": item for i, item in enumerate(value)}
    if isinstance(value, Mapping) and _are_columns(list(value.values())):
        columns = [[_cell(name), *map(_cell, vector)] for name, vector in fields.items()]
        widths = [max(map(len, column)) for column in columns]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in zip(*columns))
    labels = list(map(_cell, fields))
    width = max(map(len, labels))
    lines = []
    for label, field in zip(labels, fields.values()):
        text = _text(field)
        is_nested = "\n" in text or (not isinstance(field, np.ndarray) and field)
        lines.append(f"{label}\n{textwrap.indent(text, '  ')}" if is_nested else f"{label:{width}}  {text}")
    return "\n".join(lines)


def _are_columns(fields: list[Any]) -> bool:
    shapes = {getattr(field, "shape", ()) for field in fields}
    return len(fields) > 1 and len(shapes) == 1 and len(shapes.pop()) == 1


def _cell(value: Any) -> str:
    """Text that could steer a terminal is shown escaped."""
    text = str(value)
    return text if text.isprintable() and text else repr(text)
