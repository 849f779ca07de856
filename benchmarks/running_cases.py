"""The run-time workloads. Each case runs in a process of its own, for its peak memory, and prints one line of JSON.

python -m benchmarks.running_cases CASE STYLE CLIENTS
"""

import json
import sys
import time
import tracemalloc

import numpy as np

from benchmarks.measuring import resident_mb

FEATURES, CLASSES, EXAMPLES, STEPS, RATE = 64, 10, 20, 5, 0.1
MOST_EXAMPLES, NUMPY_BLOCK = 200, 128


def measure(call, seconds=4.0):
    """The best of at least two calls after the first. `round_mb` is what one more call allocates."""
    start = time.perf_counter()
    result = call()
    first, times = time.perf_counter() - start, []
    while len(times) < 2 or (sum(times) < seconds and len(times) < 30):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    record = {"wall_s": min(times), "first_s": first, "rss_mb": resident_mb(), "checksum": checksum(result)}
    tracemalloc.start()
    call()
    return {**record, "round_mb": tracemalloc.get_traced_memory()[1] / 2**20}


def checksum(result):
    return sum(float(np.abs(part).sum(dtype=np.float64)) for part in result)


def softmax_data(shape):
    """A model, features of this leading shape, and one-hot labels."""
    random = np.random.default_rng(0)
    model = 0.01 * random.standard_normal((FEATURES, CLASSES), np.float32), np.zeros(CLASSES, np.float32)
    x = random.standard_normal((*shape, FEATURES), np.float32)
    return model, x, np.eye(CLASSES, dtype=np.float32)[x[..., :CLASSES].argmax(axis=-1)]


def ragged_data(clients):
    sizes = np.random.default_rng(1).integers(1, MOST_EXAMPLES + 1, clients)
    model, x, y = softmax_data([sizes.sum()])
    ends = np.cumsum(sizes)[:-1]
    return model, list(zip(np.split(x, ends), np.split(y, ends)))


def local_update(model, data):
    """Gradient descent at one client, or at many on a leading axis. It gives the model's change, and its weight."""
    (weights, bias), (x, y) = model, data
    count = y.sum(axis=(-2, -1))
    size = count[..., None, None]
    for _ in range(STEPS):
        logits = x @ weights + bias[..., None, :]
        odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
        error = (odds / odds.sum(axis=-1, keepdims=True) - y) / size
        weights, bias = weights - RATE * (x.swapaxes(-1, -2) @ error), bias - RATE * error.sum(axis=-2)
    return (weights - model[0], bias - model[1]), count


def numpy_round(model, groups):
    """Each group is one client's data, or that of many on a leading axis."""
    totals, examples = [np.zeros_like(part) for part in model], 0.0
    for group in groups:
        changes, count = local_update(model, group)
        for total, change in zip(totals, changes):
            total += np.tensordot(count, change, 1) if count.ndim else count * change
        examples += float(count.sum() if count.ndim else count)
    return [part + total / examples for part, total in zip(model, totals)]


def our_round(rw, examples):
    model = rw.TensorType(np.float32, [FEATURES, CLASSES]), rw.TensorType(np.float32, [CLASSES])
    data = rw.TensorType(np.float32, [examples, FEATURES]), rw.TensorType(np.float32, [examples, CLASSES])

    @rw.federated_computation(rw.FederatedType(model, rw.SERVER), rw.FederatedType(data, rw.CLIENTS))
    def one_round(model, data):
        change, count = rw.federated_map(local_update, (rw.federated_broadcast(model), data))
        return model + rw.federated_mean(change, count)

    return one_round


def our_moments(rw):
    @rw.federated_computation(rw.FederatedType(np.float32, rw.CLIENTS))
    def moments(values):
        return rw.federated_aggregate(
            values,
            zero=(0, 0.0, 0.0),
            accumulate=lambda s, x: (s[0] + 1, s[1] + x, s[2] + x * x),
            merge=lambda a, b: (a[0] + b[0], a[1] + b[1], a[2] + b[2]),
            report=lambda s: (s[1] / s[0], s[2] / s[0] - (s[1] / s[0]) ** 2),
        )

    return moments


def fedavg(rw, clients, block=NUMPY_BLOCK):
    model, x, y = softmax_data([clients, EXAMPLES])
    if rw is None:
        cuts = [slice(start, start + block) for start in range(0, clients, block)]
        return measure(lambda: numpy_round(model, ((x[cut], y[cut]) for cut in cuts)))
    one_round = our_round(rw, EXAMPLES)
    return measure(lambda: one_round(model, rw.Stacked((x, y))))


def vectorised(rw, clients):
    return fedavg(rw, clients, block=clients)


def ragged(rw, clients):
    model, data = ragged_data(clients)
    one_round = numpy_round if rw is None else our_round(rw, None)
    return measure(lambda: one_round(model, data))


def moments(rw, clients):
    x = np.random.default_rng(0).standard_normal(clients, np.float32) + 1
    if rw is None:
        return measure(lambda: (mean := x.sum() / clients, (x * x).sum() / clients - mean**2))
    program = our_moments(rw)
    return measure(lambda: program(rw.Stacked(x)))


def streamed(rw, clients):
    mean, variance = our_moments(rw)(float(i % 10) for i in range(clients))
    np.testing.assert_allclose((mean, variance), (4.5, 8.25), rtol=1e-5)
    return {"rss_mb": resident_mb()}


def rounds(rw, most):
    """200 rounds, each with another number of clients."""
    from rewriter.runtime.executable import Executable

    built, build = [], Executable.__init__
    Executable.__init__ = lambda *args: built.append(build(*args))
    (model, x, y), one_round, sizes = softmax_data([most, EXAMPLES]), our_round(rw, EXAMPLES), []
    for clients in np.random.default_rng(2).choice(np.arange(1, most), 200, replace=False):
        model = one_round(model, rw.Stacked((x[:clients], y[:clients])))
        sizes.append(resident_mb("VmRSS"))
    return {"compilations": len(built), "early_mb": sizes[19], "last_mb": sizes[-1]}


def run(case, style, clients):
    """The style is "by hand" for plain NumPy, "default" for rewriter as installed, or "no native" for it without."""
    function = {each.__name__: each for each in (fedavg, vectorised, ragged, moments, streamed, rounds)}[case]
    if style == "by hand":
        return function(None, clients)
    import rewriter as rw

    with rw.local_runtime(native=None if style == "default" else False):
        return function(rw, clients)


if __name__ == "__main__":
    print(json.dumps(run(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
