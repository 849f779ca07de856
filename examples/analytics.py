"""Federated analytics in one exchange: moments, a histogram, quantiles, a top five and a distinct count.

    python examples/analytics.py

Each aircraft is a client. The table holds the flights that left New York in January 2013, from the nycflights13 data
set (CC0; US Bureau of Transportation Statistics).
"""

from pathlib import Path

import numpy as np

import rewriter as rw

TABLE = Path(__file__).with_name("flights_january.csv.gz")
FLIGHTS = {
    "day": rw.TensorType(np.uint64, [None]),
    "dest": rw.TensorType(np.str_, [None]),
    "arr_delay": rw.TensorType(np.float64, [None]),
}

# Quantiles are read off the histogram. Between its ends, each is within half a bin (2.5 minutes) of the true one.
EDGES = np.arange(-90.0, 365.0, 5.0)
QUANTILES = np.array([0.1, 0.5, 0.9, 0.99])

# A HyperLogLog sketch (Flajolet et al., 2007) has a relative standard error of 1.04 / sqrt(REGISTERS), here 4.6%.
REGISTERS = 512


def scramble(x):
    """A hash of uint64: the last steps of the SplitMix64 generator."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def sketch(items):
    """Each item picks a register, which keeps the longest run of leading zeros that it has seen in a hash."""
    hashes = scramble(items)
    runs = (32 - np.floor(np.log2((hashes >> 32) + 0.5))).astype(np.int8)
    return np.max((hashes[:, None] % REGISTERS == np.arange(REGISTERS, dtype=np.uint64)) * runs[:, None], 0, initial=0)


def count_distinct(registers):
    estimate = 0.7213 / (1 + 1.079 / REGISTERS) * REGISTERS**2 / np.sum(0.5 ** registers.astype(np.float64))
    empty = np.sum(registers == 0)
    is_sparse = (estimate < 2.5 * REGISTERS) & (empty > 0)
    return rw.cond(is_sparse, lambda: REGISTERS * np.log(REGISTERS / empty), lambda: estimate)


def build_analysis(airports):
    """`airports` is the public list of destinations."""

    def summarise(flights):
        delay, goes_to = flights["arr_delay"], flights["dest"][:, None] == airports
        sums = {
            "count": np.sum(~np.isnan(delay)),
            "total": np.nansum(delay),
            "squares": np.nansum(delay**2),
            "histogram": np.histogram(np.clip(delay, EDGES[0], EDGES[-1]), EDGES)[0],
            "visits": goes_to.sum(axis=0),
        }
        return sums, sketch(flights["day"] * len(airports) + goes_to.argmax(axis=1).astype(np.uint64))

    def report(sums, registers):
        mean = sums["total"] / sums["count"]
        bins = np.searchsorted(np.cumsum(sums["histogram"]), QUANTILES * sums["count"])
        top = np.argsort(-sums["visits"])[:5]
        return {
            "mean_delay": mean,
            "variance": sums["squares"] / sums["count"] - mean**2,
            "histogram": sums["histogram"],
            "quantiles": np.asarray((EDGES[:-1] + EDGES[1:]) / 2, like=bins)[bins],
            "top_destinations": np.asarray(airports, like=top)[top],
            "top_visits": sums["visits"][top],
            "distinct_day_and_destination": count_distinct(registers),
        }

    @rw.federated_computation(rw.FederatedType(FLIGHTS, rw.CLIENTS))
    def analysis(flights):
        sums, registers = rw.federated_map(summarise, flights)
        return rw.federated_map(report, (rw.federated_sum(sums), rw.federated_max(registers)))

    return analysis


def main(table=TABLE):
    clients = rw.clients_from_table(table, "tailnum", rw.to_type(FLIGHTS))
    airports = np.unique(np.concatenate([client["dest"] for client in clients]))
    result = build_analysis(airports)(clients)
    for name, value in result.items():
        print(f"{name}: {value}")
    return result


if __name__ == "__main__":
    main()
