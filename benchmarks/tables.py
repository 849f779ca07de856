"""Reading a million rows into clients, against `pandas.read_csv`, which only parses them."""

import csv
import functools
import tempfile
import timeit
from pathlib import Path

import numpy as np
import pandas as pd

import rewriter as rw
from benchmarks.measuring import show

ROWS, CLIENTS = 1_000_000, 10_000
STYLES = {"plain": {}, "quoted": {"quoting": csv.QUOTE_ALL}, "decimal commas": {"sep": ";", "decimal": ","}}


def seconds(read, *args, **options):
    return min(timeit.repeat(functools.partial(read, *args, **options), number=1, repeat=3))


def main():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "user": np.char.add("u", random.integers(CLIENTS, size=ROWS).astype(str)),
            "item": random.integers(10**6, size=ROWS),
            "x": random.normal(size=ROWS).round(6),
            "y": np.where(random.random(ROWS) < 0.05, np.nan, random.random(ROWS)),
            "kind": random.choice(["view", "click", "buy"], ROWS),
        }
    )
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for style, options in STYLES.items():
            frame.to_csv(path, index=False, **options)
            ours, theirs = seconds(rw.clients_from_table, path, "user"), seconds(pd.read_csv, path, **options)
            print(f"  {style}: {ours:.2f} s, and pandas {theirs:.2f} s", flush=True)
            ratios[style] = ours / theirs
    show("time, over pandas.read_csv", ratios, at_most=3)
