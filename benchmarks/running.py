"""Run-time speed and memory, as ratios against NumPy by hand and against the peers that are installed.

python -m benchmarks.running [--drjax PYTHON] [--tff PYTHON]

Each flag, or REWRITER_DRJAX_PYTHON and REWRITER_TFF_PYTHON, names the interpreter of an environment that has the peer.
The peers' scripts are in ../shared/peers.
"""

import argparse
import math
import os
import subprocess
import sys

from benchmarks.measuring import ISOLATED, PEERS, ROOT, last_record, show
from rewriter import extras


def case(name, style, clients):
    return last_record([sys.executable, "-m", "benchmarks.running_cases", name, style, str(clients)], ROOT)


def peer(name, python, clients):
    """The peer's figures for a FedAvg round, or None, with the reason printed."""
    if not (python and PEERS.is_dir()):
        print(f"  {name}: not measured, for want of {'../shared/peers' if python else 'an interpreter'}")
        return None
    command = [*ISOLATED * (name == "TFF"), os.path.abspath(python), f"{name.lower()}_run.py", f"fedavg:{clients}"]
    try:
        return last_record(command, PEERS)
    except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
        print(f"  {name}: not measured: {error}")
        return None


def ours(name, clients):
    styles = ["default", "no native"] if extras.installed("llvmlite") and name != "moments" else ["default"]
    records = {style: case(name, style, clients) for style in styles}
    for style, record in records.items():
        print(f"  rewriter, {style}: {1000 * record['wall_s']:,.1f} ms; first call {1000 * record['first_s']:,.0f} ms")
    return records


def times_as_fast(records, name, other, target):
    for record in records.values():
        if not math.isclose(record["checksum"], other["checksum"], rel_tol=1e-4):
            raise AssertionError(f"the result's checksum is {record['checksum']}, but {name}'s is {other['checksum']}")
    ratios = {style: other["wall_s"] / record["wall_s"] for style, record in records.items()}
    show(f"times as fast as {name}, which takes {1000 * other['wall_s']:,.1f} ms", ratios, at_least=target)


def fedavg(clients, peers):
    print(f"FedAvg round, {clients:,} clients")
    records, blocked = ours("fedavg", clients), case("fedavg", "by hand", clients)
    times_as_fast(records, "blocked NumPy", blocked, 2)
    times_as_fast(records, "NumPy on all clients at once", case("vectorised", "by hand", clients), 1)
    for name, (python, target) in peers.items():
        if other := peer(name, python, clients):
            times_as_fast(records, name, other, target)
    for field, what in ("rss_mb", "the process's peak memory"), ("round_mb", "the memory that a round allocates"):
        if blocked[field]:
            ratios = {style: record[field] / blocked[field] for style, record in records.items()}
            show(f"{what}, over blocked NumPy's {blocked[field]:,.1f} MB", ratios, at_most=1)


def memory():
    print("Mean and variance from a generator")
    small, large = (case("streamed", "default", clients)["rss_mb"] for clients in (100_000, 1_000_000))
    if small is None:
        print("  not measured: it needs Linux")
        return
    show(f"peak memory at a million clients, over {small:.0f} MB at 100,000", {"default": large / small}, at_most=1.1)
    print("200 FedAvg rounds, each with another number of clients below 4,000")
    record = case("rounds", "default", 4000)
    show("compilations", {"default": record["compilations"]}, at_most=1)
    growth = record["last_mb"] / record["early_mb"]
    show(f"memory at the end, over {record['early_mb']:.0f} MB at round 20", {"default": growth}, at_most=1.1)


def main(drjax=None, tff=None):
    drjax = {"DrJAX": (drjax or os.environ.get("REWRITER_DRJAX_PYTHON"), 3)}
    fedavg(10_000, {**drjax, "TFF": (tff or os.environ.get("REWRITER_TFF_PYTHON"), 100)})
    fedavg(100_000, drjax)
    print("FedAvg round, 10,000 clients with 1 to 200 examples each")
    times_as_fast(ours("ragged", 10_000), "a NumPy loop over clients", case("ragged", "by hand", 10_000), 4)
    print("Mean and variance by federated_aggregate, 10 million Stacked clients")
    times_as_fast(ours("moments", 10**7), "NumPy's two sums", case("moments", "by hand", 10**7), 0.5)
    memory()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--drjax", metavar="PYTHON")
    parser.add_argument("--tff", metavar="PYTHON")
    main(**vars(parser.parse_args()))
