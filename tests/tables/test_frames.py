"""Parquet files and data frames, whose cells have types of their own."""

import decimal

import numpy as np
import pandas as pd
import polars as pl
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


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["b", "a"])])
@pytest.mark.parametrize("form", [lambda x: x, pl.DataFrame.to_dict, pl.DataFrame.to_arrow, pl.DataFrame.lazy])
def test_polars_columns(kind, form):
    part = pl.DataFrame({"id": ["a", "b"], "note": [None, "a"], "x": [[1], [2]]}).cast({"id": kind, "note": kind})
    clients = rw.clients_from_table(form(pl.concat([part, part], rechunk=False)), "id")
    assert clients.ids == ["a", "b"]
    np.testing.assert_equal(list(clients), [{"note": ["", ""], "x": [[1], [1]]}, {"note": ["a", "a"], "x": [[2], [2]]}])


@pytest.mark.parametrize("users", [["007", "7"], [10, 2], ["a b", "c/d"]])
def test_a_folder_of_parquet_files(tmp_path, users):
    frame = pd.DataFrame({"user": users * 2, "year": [2020, 2020, 2021, 2021], "x": [1.0, 2.0, 3.0, 4.0]})
    frame.to_parquet(tmp_path, partition_cols=["user", "year"])
    (tmp_path / "_SUCCESS").touch()
    clients = rw.clients_from_table(tmp_path, "user")
    assert clients.ids == users
    np.testing.assert_equal(list(clients), [{"x": [1, 3], "year": [2020, 2021]}, {"x": [2, 4], "year": [2020, 2021]}])


def test_the_files_of_a_folder_may_differ_in_their_columns(tmp_path):
    with pytest.raises(ValueError, match="holds no Parquet file"):
        rw.clients_from_table(tmp_path, "id")
    pq.write_table(pa.table({"id": [1], "x": [1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": [1.5], "id": [1], "y": [2.0]}), tmp_path / "1.parquet")
    np.testing.assert_equal(list(rw.clients_from_table(tmp_path, "id")), [{"x": [1, 1.5], "y": [np.nan, 2]}])
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake"):
        rw.clients_from_table(tmp_path, "id")


def test_a_masked_cell_is_missing_and_a_frame_of_columns_is_a_matrix():
    masked = np.ma.array([1.0, 9.0], mask=[0, 1])
    table = {"id": [1, 1], "x": masked, "rows": [masked, masked], "frame": pd.DataFrame([[5, 6], [7, 8]])}
    expected = {"x": [1, np.nan], "rows": [[1, np.nan]] * 2, "frame": [[5, 6], [7, 8]]}
    np.testing.assert_equal(rw.clients_from_table(table, "id")[0], expected)


def test_one_long_text_does_not_widen_the_others():
    clients = rw.clients_from_table({"id": [0] * 9_999 + [1], "note": ["a" * 2_000] + ["b"] * 9_999}, "id")
    assert clients[0]["note"].nbytes < 200_000
    notes = rw.FederatedType({"note": rw.TensorType(str, [None])}, rw.CLIENTS)
    assert rw.federated_computation(notes)(lambda x: x)(clients[1:])[0]["note"].tolist() == ["b"]
    assert clients[0]["note"][:2].tolist() == ["a" * 2_000, "b"]
