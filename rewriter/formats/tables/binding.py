"""How a table's columns bind to the fields of a client's type."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rewriter.language.containers import pack
from rewriter.language.types import SequenceType, StructType, TensorType, Type, to_dtype
from rewriter.ops import Array


def whole_table(table: Any, type_: Type) -> Any:
    """All the rows of a table, as one client's member."""
    # Importing Arrow is slow, so it waits for a table.
    from rewriter.formats.tables.clients import grouped, read_table

    dtypes = wanted_dtypes(type_)
    if not dtypes:
        return arranged({}, type_, "", "here")
    stored = read_table(table, next(iter(dtypes)), list(dtypes), None)
    clients = grouped(stored, np.zeros(len(stored.rows), np.int64), dtypes, None)
    empty = {name: np.zeros(0, dtype) for name, dtype in dtypes.items()}
    return arranged(clients[0] if clients else empty, type_, "", "here")


def wanted_dtypes(columns: Any) -> dict[str, np.dtype[Any] | None] | None:
    if columns is None:
        return None
    if isinstance(columns, Mapping):
        return {name: spec.dtype if isinstance(spec, TensorType) else to_dtype(spec) for name, spec in columns.items()}
    if not isinstance(columns, Type):
        return dict.fromkeys([columns] if isinstance(columns, str) else columns)
    dtypes: dict[str, np.dtype[Any] | None] = {}
    for name, tensor in _named_tensors(columns, None):
        if name is None:
            raise TypeError(f"columns bind to fields by name, and a {tensor} in {columns} has none")
        if dtypes.setdefault(name, tensor.dtype) is not tensor.dtype:
            raise TypeError(f"the column {name!r} is wanted at two dtypes in {columns}")
    return dtypes


def _named_tensors(type_: Type, name: str | None) -> Iterator[tuple[str | None, TensorType]]:
    if isinstance(type_, TensorType):
        yield name, type_
    for part_name, part in type_.items() if isinstance(type_, StructType) else ((name, part) for part in type_.parts):
        yield from _named_tensors(part, part_name)


def arranged(client: Mapping[str, Array], type_: Type, name: str, id_: Any) -> Any:
    """A client's rows at `type_`: a sequence has an element for each row, and a scalar needs there to be just one."""
    if isinstance(type_, StructType):
        return pack(type_, [arranged(client, part, field or "", id_) for field, part in type_.items()])
    if isinstance(type_, SequenceType):
        count = min(map(len, client.values()), default=0)
        rows = ({column: vector[i : i + 1] for column, vector in client.items()} for i in range(count))
        return [arranged(row, type_.element, name, id_) for row in rows]
    assert isinstance(type_, TensorType)
    cells = client[name]
    if len(type_.shape) >= cells.ndim:
        return cells
    if len(cells) != 1:
        vector = TensorType(type_.dtype, (None, *type_.shape))
        raise ValueError(f"client {id_!r} has {len(cells)} rows, but {name!r} is one {type_}; make it {vector}")
    return cells[0]
