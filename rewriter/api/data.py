"""Client values from a table."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rewriter.language.containers import pack
from rewriter.language.limits import LimitError
from rewriter.language.types import FederatedType, SequenceType, StructType, TensorType, Type, to_dtype
from rewriter.ops import Array


class TableClients(list[Any]):
    """One value for each client. `ids` names them, and `rows_without_client` counts the rows that were left out."""

    def __init__(self, values: Iterable[Any], ids: list[Any], rows_without_client: int) -> None:
        super().__init__(values)
        self.ids, self.rows_without_client = ids, rows_without_client


def clients_from_table(
    table: Any,
    client_column: str,
    columns: Sequence[str] | Mapping[str, Any] | Type | None = None,
    *,
    decimal: str | None = None,
    names: Sequence[str] | None = None,
) -> TableClients:
    """Gives each client its own rows, as a dict of vectors. Clients and rows keep the table's order.

    `table` is the path of a CSV file, a Parquet file or a folder of them, a data frame, or a dict of columns. `columns`
    lists the names to read, or maps them to dtypes, or is the type of the client parameter, whose fields then bind to
    columns by name. A missing cell is NaN in a float column, "" in a text column, and an error in any other. Rows with
    no client are left out, with a warning. `decimal` is "." or ",", for a file whose numbers could be read both ways.
    `names` names every column of a CSV file that has no header.
    """
    # Importing Arrow is slow, so it waits for a table.
    from rewriter.formats.tables.cells import client_ids, lookalikes, totals
    from rewriter.formats.tables.clients import grouped, read_table

    if not isinstance(client_column, str):
        raise TypeError(f"client_column is a column's name, not {client_column!r}")
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal is "." or ",", not {decimal!r}')
    if names is not None and (isinstance(names, str) or not all(isinstance(name, str) for name in names)):
        raise TypeError(f"names is a list with a name for each column, not {names!r}")
    member = columns.member if isinstance(columns, FederatedType) else columns if isinstance(columns, Type) else None
    dtypes = _wanted_dtypes(member or columns)
    source = os.fspath(table) if isinstance(table, str | os.PathLike) else "the table"
    try:
        stored = read_table(table, client_column, None if dtypes is None else list(dtypes), names)
        if dtypes is None:
            dtypes = {name: None for name in stored.columns if name != client_column}
        ids, owners = client_ids(stored.columns[client_column])
        # This comes first, as such a row often has cells that cannot be read.
        if found := totals(ids):
            advice = "if its row sums up other rows, delete it, or they count twice"
            warnings.warn(f"{found[0]!r} is read as a client; {advice}", stacklevel=2)
        clients = grouped(stored, owners, dtypes, decimal)
        if member is not None:
            clients = [_arranged(client, member, "", id_) for client, id_ in zip(clients, ids)]
    except ValueError as error:
        raise (LimitError if isinstance(error, LimitError) else ValueError)(f"{source}: {error}") from None
    if left_out := int((owners < 0).sum()):
        rows = "1 row has" if left_out == 1 else f"{left_out:,} rows have"
        warnings.warn(f"{rows} no {client_column} and {'is' if left_out == 1 else 'are'} left out", stacklevel=2)
    if pair := lookalikes(ids):
        warnings.warn(f"the ids {pair[0]!r} and {pair[1]!r} look alike, but are two clients", stacklevel=2)
    return TableClients(clients, ids, left_out)


def _wanted_dtypes(columns: Any) -> dict[str, np.dtype[Any] | None] | None:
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


def _arranged(client: Mapping[str, Array], type_: Type, name: str, id_: Any) -> Any:
    """A client's rows at `type_`: a sequence has an element for each row, and a scalar needs there to be just one."""
    if isinstance(type_, StructType):
        return pack(type_, [_arranged(client, part, field or "", id_) for field, part in type_.items()])
    if isinstance(type_, SequenceType):
        count = min(map(len, client.values()), default=0)
        rows = ({column: vector[i : i + 1] for column, vector in client.items()} for i in range(count))
        return [_arranged(row, type_.element, name, id_) for row in rows]
    assert isinstance(type_, TensorType)
    cells = client[name]
    if len(type_.shape) >= cells.ndim:
        return cells
    if len(cells) != 1:
        vector = TensorType(type_.dtype, (None, *type_.shape))
        raise ValueError(f"client {id_!r} has {len(cells)} rows, but {name!r} is one {type_}; make it {vector}")
    return cells[0]
