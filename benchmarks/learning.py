"""What the training loop adds to its rounds, and what further exchanges add to a round of local training.

python -m benchmarks.learning
"""

import dataclasses
import tempfile
import time

import numpy as np

import rewriter as rw
from benchmarks.measuring import show
from rewriter import learning

FEATURES, CLASSES, EXAMPLES, POPULATION, COHORT, ROUNDS, MEDIAN_STEPS = 64, 10, 100, 2000, 100, 200, 10
START = np.zeros((FEATURES, CLASSES), np.float32)


def loss(w, batch):
    return rw.nn.cross_entropy(batch["x"] @ w, batch["y"])


def loop_overhead(process, clients, **settings):
    """The loop's time outside `next`, over that inside it."""
    inside = 0

    def timed(*args):
        nonlocal inside
        started = time.perf_counter()
        result = process.next(*args)
        inside += time.perf_counter() - started
        return result

    timed.term = process.next.term
    learning.train(process, clients, 1, sampling=learning.uniform(COHORT))
    started = time.perf_counter()
    learning.train(
        dataclasses.replace(process, next=timed), clients, ROUNDS, sampling=learning.uniform(COHORT), **settings
    )
    print(f"  a round takes {inside / ROUNDS * 1000:.1f} ms")
    return (time.perf_counter() - started) / inside - 1


def median_round(steps):
    def train(w, data):
        return rw.scan(lambda w, _: (w - 0.1 * rw.grad(loss)(w, data), None), w, length=20)[0]

    data_type = {"x": (np.float32, [EXAMPLES, FEATURES]), "y": (np.int64, [EXAMPLES])}

    @rw.federated_computation(
        rw.FederatedType((START.dtype, START.shape), rw.SERVER), rw.FederatedType(data_type, rw.CLIENTS)
    )
    def one_round(w, data):
        trained = rw.federated_map(train, (rw.federated_broadcast(w), data))
        centre = rw.federated_mean(trained)
        for _ in range(steps):
            pulls = rw.federated_map(
                lambda w, c: 1 / (np.linalg.norm(w - c) + 1e-6), (trained, rw.federated_broadcast(centre))
            )
            centre = rw.federated_mean(trained, pulls)
        return centre

    return one_round


def best_time(computation, data, **settings):
    times = []
    with rw.local_runtime(**settings):
        for _ in range(4):
            started = time.perf_counter()
            result = computation(START, data)
            times.append(time.perf_counter() - started)
    return min(times), result


def main():
    x = np.random.default_rng(0).standard_normal((POPULATION, EXAMPLES, FEATURES), np.float32)
    y = x[..., :CLASSES].argmax(-1)
    clients, settings = (
        [{"x": p, "y": q} for p, q in zip(x, y)],
        {"client_optimizer": learning.sgd(0.1), "batch_size": 20},
    )
    fed_avg = learning.fed_avg(loss, START, clients[0], **settings)
    scaffold = learning.scaffold(loss, START, clients[0], population=POPULATION, **settings)
    with tempfile.TemporaryDirectory() as folder:
        overheads = {
            "plain": loop_overhead(fed_avg, clients),
            "with checkpoints": loop_overhead(fed_avg, clients, checkpoint=f"{folder}/fed_avg"),
            "SCAFFOLD": loop_overhead(scaffold, clients),
            "SCAFFOLD with checkpoints": loop_overhead(scaffold, clients, checkpoint=f"{folder}/scaffold"),
        }
    show("the loop's time over its rounds'", overheads, at_most=0.1)

    data, median = rw.Stacked({"x": x, "y": y}), median_round(MEDIAN_STEPS)
    (once, _), (kept, found) = best_time(median_round(0), data), best_time(median, data)
    redone, wanted = best_time(median, data, keep_bytes=0)
    np.testing.assert_allclose(found, wanted, atol=1e-6)
    print(f"  one round takes {once * 1000:.0f} ms")
    show(f"{MEDIAN_STEPS} steps of a geometric median over one round", {"by default": kept / once}, at_most=2)
    show("the same", {"with keep_bytes=0": redone / once})


if __name__ == "__main__":
    main()
