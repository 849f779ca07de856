"""Federated averaging with differential privacy for each client: clients clip, and the server adds Gaussian noise.

    python examples/private_fedavg.py
    rewriter compile examples/private_fedavg.py:one_round     # the clipping is in the clients' section

This is a simulation. A deployment must draw its noise and its cohorts from a secure source, with no known seed.
The digits are the 1,797 that scikit-learn carries (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import dp_accounting
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import rewriter as rw

CLIENTS, COHORT, CLIP, NOISE_MULTIPLIER, DELTA = 400, 100, 0.5, 1.5, 1e-4
STEPS, CLIENT_RATE, SERVER_RATE, MOMENTUM = 3, 0.2, 1.0, 0.8

MODEL = rw.TensorType(np.float32, [65, 10])  # The last row is the bias.
STATE = {"model": MODEL, "velocity": MODEL, "key": rw.random.KEY}
DATA = {"x": rw.TensorType(np.float32, [None, 64]), "y": rw.TensorType(np.int64, [None])}


def predict(model, x):
    return x @ model[:-1] + model[-1]


def loss(model, x, y):
    logits = predict(model, x)
    return np.mean(rw.logsumexp(logits, axis=1) - np.take_along_axis(logits, y[:, None], axis=1)[:, 0])


def clipped_change(model, data):
    trained, _ = rw.scan(lambda w, _: (w - CLIENT_RATE * rw.grad(loss)(w, **data), None), model, length=STEPS)
    change = trained - model
    return change * (CLIP / np.maximum(np.linalg.norm(change), CLIP))


def noisy_step(state, total):
    key, noise_key = rw.random.split(state["key"])
    noise = NOISE_MULTIPLIER * CLIP * rw.random.normal(noise_key, total.shape)
    # The divisor is the expected size of the cohort, as the true size is private too.
    velocity = MOMENTUM * state["velocity"] + (total + noise) / COHORT
    return {"model": state["model"] + SERVER_RATE * velocity, "velocity": velocity, "key": key}


@rw.federated_computation(rw.FederatedType(STATE, rw.SERVER), rw.FederatedType(DATA, rw.CLIENTS))
def one_round(state, data):
    changes = rw.federated_map(clipped_change, (rw.federated_broadcast(state.model), data))
    return rw.federated_map(noisy_step, (state, rw.federated_sum(changes)))


def epsilon(rounds):
    """For adding or removing one client, when each joins each round with probability COHORT / CLIENTS."""
    event = dp_accounting.PoissonSampledDpEvent(COHORT / CLIENTS, dp_accounting.GaussianDpEvent(NOISE_MULTIPLIER))
    return dp_accounting.rdp.RdpAccountant(range(2, 65)).compose(event, rounds).get_epsilon(DELTA)


def main(rounds=40):
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(x / 16), y, test_size=0.2, stratify=y, random_state=0)
    clients = rw.split_among_clients({"x": x, "y": y}, CLIENTS, labels=y, alpha=0.3)

    zeros, sampler = np.zeros(MODEL.shape, np.float32), np.random.default_rng(0)
    state = {"model": zeros, "velocity": zeros, "key": rw.random.key(0)}
    for _ in trange(rounds, unit="round"):
        state = one_round(state, [client for client in clients if sampler.random() < COHORT / CLIENTS])

    accuracy = np.mean(predict(state["model"], test_x).argmax(axis=1) == test_y)
    print(f"{accuracy:.1%} of {len(test_y)} held-out digits, at epsilon {epsilon(rounds):.2f} and delta {DELTA}")
    return accuracy


if __name__ == "__main__":
    main()
