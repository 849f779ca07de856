"""Ten million clients of FedAvg through Dask: memory, two workers against one, and the cost against a local run.

python -m benchmarks.dask_scaling [CLIENTS]
"""

import functools
import os
import sys
import threading
import time

import numpy as np
import psutil

import rewriter as rw

FEATURES, EXAMPLES, STEPS, RATE = 16, 8, 3, 0.1
SHARD, REPEATS, BILLION = 100_000, 2, 10**9

MODEL = rw.TensorType(np.float32, [FEATURES])
DATA = (rw.TensorType(np.float32, [EXAMPLES, FEATURES]), rw.TensorType(np.float32, [EXAMPLES]))


def train(model, data):
    def step(w, _):
        return w - RATE * rw.grad(lambda w: np.mean((data[0] @ w - data[1]) ** 2))(w), None

    return rw.scan(step, model, length=STEPS)[0]


@rw.federated_computation(rw.FederatedType(MODEL, rw.SERVER), rw.FederatedType(DATA, rw.CLIENTS))
def fedavg(model, data):
    return rw.federated_mean(rw.federated_map(train, (rw.federated_broadcast(model), data)))


def make_clients(seed, count):
    x = np.random.default_rng(seed).random((count, EXAMPLES, FEATURES), np.float32)
    return rw.Stacked((x, x[..., 0] - x[..., 1]))


def one_round(shards, size=SHARD):
    """The round's seconds, and its result."""
    loaders = [functools.partial(make_clients, seed, size) for seed in range(shards)]
    start = time.perf_counter()
    result = fedavg(np.zeros(FEATURES, np.float32), rw.Shards(loaders))
    return time.perf_counter() - start, result.tobytes()


def megabytes(processes):
    return np.array([process.memory_info().rss / 1e6 for process in processes])


def peaks(processes, work):
    """The most memory that each process holds during `work`, sampled every 50 ms, and what `work` returns."""
    samples, done = [megabytes(processes)], threading.Event()

    def sample():
        while not done.wait(0.05):
            samples.append(megabytes(processes))

    threading.Thread(target=sample, daemon=True).start()
    result = work()
    done.set()
    return np.max(samples, axis=0), result


def on_dask(workers, shards):
    start = time.perf_counter()
    with rw.dask_runtime(workers=workers) as client:
        print(f"{workers} worker(s): started in {time.perf_counter() - start:.1f} s")
        pids = [os.getpid(), client.run_on_scheduler(os.getpid), *client.run(os.getpid).values()]
        processes = [psutil.Process(pid) for pid in pids]
        one_round(2 * workers)
        memory = {"before": megabytes(processes)}
        tenth = max(1, shards // 10)
        memory[f"peak, {tenth * SHARD:,} clients"], _ = peaks(processes, lambda: one_round(tenth))
        memory[f"peak, {shards * SHARD:,} clients"], best = peaks(
            processes, lambda: min(one_round(shards) for _ in range(REPEATS))
        )
        time.sleep(0.5)
        memory["after"] = megabytes(processes)
        print(f"  {'resident MB':26}{'driver':>10}{'scheduler':>10}{'a worker':>10}")
        for moment, (driver, scheduler, *others) in memory.items():
            print(f"  {moment:26}{driver:10.0f}{scheduler:10.0f}{max(others):10.0f}")
        per_shard = one_round(500, size=1)[0] / 500
    return *best, per_shard


def main(clients=10_000_000):
    shards = max(1, clients // SHARD)
    clients = shards * SHARD
    print(f"{clients:,} clients in {shards} shards, each with {EXAMPLES} x {FEATURES} floats and {STEPS} steps of SGD;")
    print(f"making the data is part of a round. Best of {REPEATS} rounds, by the wall clock.\n")
    # Dask goes first, so that the driver's memory has never held a shard.
    one, first, _ = on_dask(1, shards)
    two, second, per_shard = on_dask(2, shards)
    with rw.local_runtime(threads=1):
        one_round(2)
        local, expected = min(one_round(shards) for _ in range(REPEATS))
    if not first == second == expected:
        raise SystemExit("the results differ")

    print(f"\nlocal, one thread {local:.2f} s; one worker {one:.2f} s; two workers {two:.2f} s; all with the same bits")
    print(f"one worker takes {one / local:.2f}x the local time; two workers are {one / two:.2f}x as fast as one")
    print(f"a shard of one client takes {1000 * per_shard:.1f} ms on two workers, which bounds the scheduling of one")

    work, floor = 2 * two * BILLION / clients, per_shard * BILLION / SHARD
    print("\nA billion clients, extrapolated and not measured, with no cost for a network or for storage:")
    print(f"  work        2 workers x {two:.2f} s x {BILLION / clients:,.0f} = {work:,.0f} worker-seconds")
    print(f"  scheduling  {BILLION // SHARD:,} shards x {1000 * per_shard:.1f} ms = {floor:,.0f} s, in one process")
    for workers in (2, 16, 128):
        print(f"  {workers:3} workers max({work:,.0f} / {workers}, {floor:,.0f}) = {max(work / workers, floor):,.0f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
