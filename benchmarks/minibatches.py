"""Local epochs over clients of different sizes, in order and shuffled, against the plain loop. Prints JSON."""

import importlib
import json
import sys
import timeit

import numpy as np

import rewriter as rw
from benchmarks.measuring import PEERS

sys.path.insert(0, str(PEERS))
peer = importlib.import_module("minibatches")
START, KEYS = np.zeros((60, 10), np.float32), list(rw.random.split(rw.random.key(0), len(peer.CLIENTS)))


def shuffled(key, data):
    order = rw.random.permutation(key, data["y"].shape[0])
    return data["x"][order], data["y"][order]


def plain_shuffled(w):
    trained = []
    for key, data in zip(KEYS, peer.CLIENTS):
        own = w
        for epoch_key in rw.random.split(key, peer.EPOCHS):
            x, y = shuffled(epoch_key, data)
            for i in range(0, len(y), peer.BATCH):
                own = peer.step(own, x[i : i + peer.BATCH], y[i : i + peer.BATCH])
        trained.append(own)
    return np.mean(trained, 0)


def train_shuffled(w, key, data):
    def epoch(w, epoch_key):
        x, y = shuffled(epoch_key, data)

        def batch(i, w):
            return i + peer.BATCH, peer.step(w, x[i : i + peer.BATCH], y[i : i + peer.BATCH])

        return rw.while_loop(lambda i, _: i < y.shape[0], batch, (np.int64(0), w))[1], ()

    return rw.scan(epoch, w, rw.random.split(key, peer.EPOCHS))[0]


@rw.federated_computation(*peer.one_round.type_signature.parameter.parts, rw.FederatedType(rw.random.KEY, rw.CLIENTS))
def round_shuffled(w, data, keys):
    return rw.federated_mean(rw.federated_map(train_shuffled, (rw.federated_broadcast(w), keys, data)))


def seconds(plain, ours):
    times = {"plain": [], "default": [], "no native": []}
    for _ in range(3):
        times["plain"] += timeit.repeat(lambda: plain(START), number=1, repeat=15)
        for style, native in ("default", None), ("no native", False):
            with rw.local_runtime(native=native):
                np.testing.assert_allclose(ours(), plain(START), atol=1e-5)
                times[style] += timeit.repeat(ours, number=1, repeat=15)
    return {style: min(each) for style, each in times.items()}


if __name__ == "__main__":
    in_order = seconds(peer.plain_loop, lambda: peer.one_round(START, peer.CLIENTS))
    at_random = seconds(plain_shuffled, lambda: round_shuffled(START, peer.CLIENTS, KEYS))
    print(json.dumps({"in order": in_order, "shuffled": at_random}))
