"""The programs whose compilation is measured, each of a given size."""

import numpy as np

import rewriter as rw
from benchmarks.running_cases import CLASSES, EXAMPLES, FEATURES, local_update

SCALARS = rw.FederatedType(np.float32, rw.CLIENTS)


def chain(size):
    """`size` maps of x + 1."""
    step = rw.local_computation(lambda x: x + 1.0, np.float32)

    @rw.federated_computation(SCALARS)
    def program(x):
        for _ in range(size):
            x = rw.federated_map(step, x)
        return x

    return program


def rungs(size):
    """`size` times over: zip a value with itself, and map the mean of the halves."""
    middle = rw.local_computation(lambda a, b: (a + b) * 0.5, np.float32, np.float32)

    @rw.federated_computation(SCALARS)
    def program(x):
        for _ in range(size):
            left, right = rw.federated_zip((x, x))
            x = rw.federated_map(middle, (left, right))
        return x

    return program


def operations(size):
    """One map of `size` operations."""

    def work(x):
        y = x
        for _ in range(size // 2):
            y = np.sin(y) + x
        return y

    return rw.federated_computation(lambda x: rw.federated_map(work, x), SCALARS)


def aggregations(size):
    """One broadcast, then `size` independent sums and means."""

    @rw.federated_computation(rw.FederatedType(np.float32, rw.SERVER), SCALARS)
    def program(state, data):
        values = rw.federated_map(
            lambda s, x: [s + x * (i + 1.0) for i in range(size)], (rw.federated_broadcast(state), data)
        )
        totals = [rw.federated_mean(value) if i % 2 else rw.federated_sum(value) for i, value in enumerate(values)]
        return state, rw.federated_zip(totals)

    return program


def fedavg(_size):
    """One round of softmax regression, with five unrolled steps at each client."""
    model = (np.float32, [FEATURES, CLASSES]), (np.float32, [CLASSES])
    data = (np.float32, [EXAMPLES, FEATURES]), (np.float32, [EXAMPLES, CLASSES])

    @rw.federated_computation(rw.FederatedType(model, rw.SERVER), rw.FederatedType(data, rw.CLIENTS))
    def program(model, data):
        change, count = rw.federated_map(local_update, (rw.federated_broadcast(model), data))
        updated = rw.federated_map(lambda m, d: (m[0] + d[0], m[1] + d[1]), (model, rw.federated_mean(change, count)))
        return updated, rw.federated_sum(count)

    return program
