"""Arrays dealt among clients."""

from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rewriter as rw

ROWS = np.arange(1000)
LABELS = ROWS % 10


@pytest.mark.parametrize("options", [{}, {"labels": LABELS, "alpha": 0.01, "min_rows": 5}], ids=["even", "dirichlet"])
def test_each_row_goes_to_one_client_as_the_seed_says(options):
    clients = rw.split_among_clients({"x": ROWS, "y": LABELS}, 30, **options)
    assert sorted(np.concatenate([client["x"] for client in clients])) == list(ROWS)
    assert all(np.array_equal(client["x"] % 10, client["y"]) for client in clients)
    assert min(len(client["x"]) for client in clients) == options.get("min_rows", 33)
    np.testing.assert_equal(rw.split_among_clients({"x": ROWS, "y": LABELS}, 30, **options), clients)
    assert not np.array_equal(rw.split_among_clients(ROWS, 30, seed=1, **options)[0], clients[0]["x"])


def test_a_smaller_alpha_gives_each_client_fewer_labels():
    def share_of_commonest_label(alpha):
        clients = rw.split_among_clients(LABELS, 10, labels=LABELS, alpha=alpha)
        return np.mean([np.bincount(client).max() / len(client) for client in clients])

    assert share_of_commonest_label(0.05) > 0.5 > 0.2 > share_of_commonest_label(100)


def test_containers_are_kept():
    pair = namedtuple("Pair", "x y")
    (client,) = rw.split_among_clients(pair([ROWS, ROWS], (list(ROWS),)), 1)
    assert (type(client), type(client.x), type(client.y), client.y[0].shape) == (pair, list, tuple, (1000,))


@pytest.mark.parametrize(
    ("arrays", "num_clients", "options", "message"),
    [
        ((ROWS, ROWS[1:]), 2, {}, "one length"),
        (ROWS, 0, {}, "num_clients"),
        (ROWS, 1001, {}, "too few"),
        (ROWS, 2, {"labels": LABELS}, "both labels= and alpha="),
        (ROWS, 2, {"labels": LABELS, "alpha": 0}, "alpha is a positive number"),
        (ROWS, 2, {"labels": np.eye(10)[LABELS], "alpha": 1}, "one label for each row"),
        ((ROWS, 3), 2, {}, "only an array"),
    ],
)
def test_refusals(arrays, num_clients, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rw.split_among_clients(arrays, num_clients, **options)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_data_frame_is_split_as_a_dict_of_its_columns(frame):
    columns = {"age": np.arange(6), "site": np.array(list("aabbcc"))}
    table = frame(columns)
    clients = rw.split_among_clients(table, 2, labels=table["site"], alpha=1.0)
    np.testing.assert_equal(clients, rw.split_among_clients(columns, 2, labels=columns["site"], alpha=1.0))


def test_masks_are_dealt_with_their_rows():
    clients = rw.split_among_clients(np.ma.masked_greater(np.arange(6), 3), 2)
    assert sum(client.sum() for client in clients if client.count()) == 6
