"""Federated averaging with Adam at the server, on handwritten digits that are split unevenly among clients.

    python examples/fedavg.py

The digits are the 1,797 that scikit-learn carries (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import rewriter as rw

SHAPES = {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}
STEPS, BATCH, CLIENT_RATE, SERVER_RATE = 5, 16, 0.1, 0.02

MODEL = {name: rw.TensorType(np.float32, shape) for name, shape in SHAPES.items()}
STATE = {"model": MODEL, "momentum": MODEL, "scale": MODEL, "key": rw.random.KEY}
DATA = {"x": rw.TensorType(np.float32, [None, 64]), "y": rw.TensorType(np.int64, [None])}


def predict(model, x):
    return np.maximum(x @ model["w1"] + model["b1"], 0) @ model["w2"] + model["b2"]


def loss(model, batch):
    logits = predict(model, batch["x"])
    return np.mean(rw.logsumexp(logits, axis=1) - np.take_along_axis(logits, batch["y"][:, None], axis=1)[:, 0])


def sample_batches(data, key):
    rows = rw.random.integers(key, (STEPS, BATCH), 0, data["y"].shape[0])
    return {"x": data["x"][rows], "y": data["y"][rows]}


def descend(model, batch):
    value, slopes = rw.value_and_grad(loss)(model, batch)
    return {name: model[name] - CLIENT_RATE * slopes[name] for name in model}, value


def adam(state, change):
    momentum = {name: 0.9 * state["momentum"][name] + 0.1 * change[name] for name in change}
    scale = {name: 0.99 * state["scale"][name] + 0.01 * change[name] ** 2 for name in change}
    model = {
        name: w + SERVER_RATE * momentum[name] / (np.sqrt(scale[name]) + 1e-3) for name, w in state["model"].items()
    }
    return {"model": model, "momentum": momentum, "scale": scale, "key": rw.random.split(state["key"])[0]}


def build_round(make_batches=sample_batches, update_server=adam):
    def train_locally(model, data, key):
        trained, losses = rw.scan(descend, model, make_batches(data, key))
        change = {name: trained[name] - model[name] for name in model}
        return {"change": change, "loss": losses.mean(), "examples": data["y"].shape[0]}

    @rw.federated_computation(rw.FederatedType(STATE, rw.SERVER), rw.FederatedType(DATA, rw.CLIENTS))
    def one_round(state, data):
        keys = rw.random.client_keys(state.key)
        work = rw.federated_map(train_locally, (rw.federated_broadcast(state.model), data, keys))
        change = rw.federated_mean(work.change, weight=work.examples)
        return rw.federated_map(update_server, (state, change)), rw.federated_mean(work.loss, weight=work.examples)

    return one_round


def initial_state(seed=0):
    key, *others = rw.random.split(rw.random.key(seed), 1 + len(SHAPES))
    model = {name: 0.1 * rw.random.normal(own, shape) for (name, shape), own in zip(SHAPES.items(), others)}
    zeros = {name: np.zeros_like(w) for name, w in model.items()}
    return {"model": model, "momentum": zeros, "scale": zeros, "key": key}


def load(num_clients):
    """Each client's own digits, most of them of a few classes, and a fifth of all digits held out."""
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(x / 16), y, test_size=0.2, stratify=y, random_state=0)
    return rw.split_among_clients({"x": x, "y": y}, num_clients, labels=y, alpha=0.3), test_x, test_y


def main(rounds=100, num_clients=20, plot="fedavg.png"):
    clients, test_x, test_y = load(num_clients)
    one_round, state, accuracies = build_round(), initial_state(), []
    for _ in (bar := trange(rounds, unit="round")):
        state, training_loss = one_round(state, clients)
        accuracies.append(np.mean(predict(state["model"], test_x).argmax(axis=1) == test_y))
        bar.set_postfix(loss=f"{training_loss:.3f}", accuracy=f"{accuracies[-1]:.1%}", refresh=False)

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, rounds + 1), 100 * np.array(accuracies))
    axes.set(title=f"FedAvg on digits, {num_clients} clients", xlabel="round", ylabel="held-out accuracy (%)")
    axes.set(ylim=(0, 100))
    axes.grid(alpha=0.3)
    figure.savefig(plot, dpi=150)
    print(f"{accuracies[-1]:.1%} of {len(test_y)} held-out digits after {rounds} rounds; the plot is in {plot}")
    return accuracies


if __name__ == "__main__":
    main()
