"""Local epochs over clients of different sizes, in order and shuffled, against the plain loop. Prints JSON."""

import importlib
import json
import sys
import timeit

import numpy as np

import rewriter as rw
from benchmarks.measuring import PEERS, in_turns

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
    def timed(run):
        return {"wall_s": min(timeit.repeat(run, number=1, repeat=15))}

    def our_turn(native):
        with rw.local_runtime(native=native):
            np.testing.assert_allclose(ours(), plain(START), atol=1e-5)
            return timed(ours)

    best = in_turns(
        {
            "plain": lambda: timed(lambda: plain(START)),
            "default": lambda: our_turn(native=None),
            "no native": lambda: our_turn(native=False),
        }
    )
    return {style: record["wall_s"] for style, record in best.items()}


if __name__ == "__main__":
    in_order = seconds(peer.plain_loop, lambda: peer.one_round(START, peer.CLIENTS))
    at_random = seconds(plain_shuffled, lambda: round_shuffled(START, peer.CLIENTS, KEYS))
    print(json.dumps({"in order": in_order, "shuffled": at_random}))
