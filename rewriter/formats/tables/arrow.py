"""Parquet files and data frames, through Arrow."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rewriter.formats.tables.columns import Column, NumberColumn, Table, TextColumn, find_columns


def read_parquet(path: Path, client_column: str, wanted: Sequence[str] | None) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            header = file.schema_arrow.names
            positions = find_columns(header, client_column, wanted)
            table = file.read([header[position] for position in set(positions.values())])
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"it cannot be read as Parquet: {error}") from None
    return _table({name: table[header[position]] for name, position in positions.items()})


def read_frame(frame: Any, client_column: str, wanted: Sequence[str] | None) -> Table:
    """Reads a dict of columns, a pandas frame, or any table that Arrow can take."""
    if isinstance(frame, Mapping) or hasattr(frame, "reset_index"):
        if not isinstance(frame, Mapping) and client_column in frame.index.names and client_column not in frame:
            frame = frame.reset_index(client_column)
        stored = list(frame.items())
    elif hasattr(frame, "__arrow_c_stream__"):
        table = pa.table(frame)
        stored = list(zip(table.column_names, table.columns))
    else:
        raise TypeError(f"a table is a file's path, a data frame or a dict of columns, not {type(frame).__name__}")
    positions = find_columns([str(name) for name, _ in stored], client_column, wanted)
    return _table({name: stored[position][1] for name, position in positions.items()})


def _table(stored: Mapping[str, Any]) -> Table:
    columns = {}
    for name, cells in stored.items():
        try:
            columns[name] = _column(cells)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"column {name!r} does not hold numbers, text or equally long lists: {error}") from None
    lengths = {name: len(cells) for name, cells in stored.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"its columns differ in length: {lengths}")
    return Table(columns, np.arange(1, max(lengths.values()) + 1))


def _column(cells: Any) -> Column:
    if isinstance(cells, np.ndarray) and cells.ndim > 1 and cells.dtype.kind in "biuf":
        return NumberColumn(np.ma.getdata(cells), np.ma.getmaskarray(cells))
    if not isinstance(cells, pa.Array | pa.ChunkedArray):
        cells = pa.array(cells, from_pandas=True)
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    kind = cells.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        filled = cells.fill_null(False if pa.types.is_boolean(kind) else 0) if cells.null_count else cells
        return NumberColumn(filled.to_numpy(zero_copy_only=False), cells.is_null().to_numpy(zero_copy_only=False))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lengths, inner = cells.value_lengths().unique().to_pylist() or [0], _column(cells.flatten())
        if len(lengths) > 1 or None in lengths or not isinstance(inner, NumberColumn):
            raise ValueError(f"its type is {kind}, and its lengths are {lengths[:10]}")
        shape = (len(cells), lengths[0], *inner.values.shape[1:])
        return NumberColumn(inner.values.reshape(shape), inner.is_null.reshape(shape))
    return TextColumn(cells.cast(pa.large_string()))
