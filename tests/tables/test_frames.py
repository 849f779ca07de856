"""Parquet files and data frames, whose cells have types of their own."""

import decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rewriter as rw

COLUMNS = {
    "id": ["NA", None, "b", "NA"],
    "n": [1, 2, None, 4],
    "pixels": [[1.0, 2.0], [0.0, 0.0], [3.0, 4.0], [5.0, 6.0]],
}


@pytest.fixture(params=["dict", "arrow", "pandas", "indexed pandas", "categorical pandas", "parquet"])
def table(request, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "table.data", row_group_size=3)
    return {
        "dict": COLUMNS,
        "arrow": pa.table(COLUMNS),
        "pandas": pd.DataFrame({**COLUMNS, "unread": [1, "a", (), object()]}),
        "indexed pandas": pd.DataFrame(COLUMNS).set_index("id"),
        "categorical pandas": pd.DataFrame(COLUMNS).astype({"id": "category", "n": "Int64"}),
        "parquet": tmp_path / "table.data",
    }[request.param]


def test_each_client_gets_its_rows(table):
    with pytest.warns(UserWarning, match="1 row has no id"):
        clients = rw.clients_from_table(table, "id", ["n", "pixels"])
    assert clients.ids == ["NA", "b"]
    expected = [{"n": [1, 4], "pixels": [[1, 2], [5, 6]]}, {"n": [np.nan], "pixels": [[3, 4]]}]
    np.testing.assert_equal(list(clients), expected)


def test_a_null_in_an_integer_column_names_its_row(table):
    with pytest.raises(ValueError, match="row 3, column 'n': the cell is empty or NA"):
        rw.clients_from_table(table, "id", {"n": np.int32})


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1.5, "int32"), (2.0**63, "int64"), (-1, "uint64"), (300, "int8"), (2, "bool"), (1e39, "float32")],
)
def test_a_cast_that_would_change_a_value_is_refused(value, dtype):
    with pytest.raises(ValueError, match=f"row 2, column 'x': .* does not fit {dtype}"):
        rw.clients_from_table({"id": [1, 1], "x": [0, value]}, "id", {"x": dtype})


def test_numbers_as_ids_and_decimals_as_cells():
    clients = rw.clients_from_table({"id": [9, 2**60 + 1, 9], "x": [decimal.Decimal("1.25")] * 3}, "id", {"x": float})
    assert clients.ids == [9, 2**60 + 1]
    assert clients[0]["x"].tolist() == [1.25, 1.25]


def test_what_is_not_a_table(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ValueError, match=r"cut\.parquet: it cannot be read as Parquet"):
        rw.clients_from_table(tmp_path / "cut.parquet", "id")
    with pytest.raises(ValueError, match="columns differ in length"):
        rw.clients_from_table({"id": [1], "x": [1, 2]}, "id")
    with pytest.raises(ValueError, match="column 'x' does not hold numbers, text or equally long lists"):
        rw.clients_from_table({"id": [1, 2], "x": [[1], [1, 2]]}, "id")
    with pytest.raises(TypeError, match="a table is a file's path"):
        rw.clients_from_table([1, 2], "id")
