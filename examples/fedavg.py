"""Federated averaging with Adam at the server, on handwritten digits that are split unevenly among clients.

    python examples/fedavg.py

The digits are the 1,797 that scikit-learn carries (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import rewriter as rw
from rewriter import learning

SHAPES = {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}


def predict(model, x):
    return np.maximum(x @ model["w1"] + model["b1"], 0) @ model["w2"] + model["b2"]


def loss(model, batch):
    return rw.nn.cross_entropy(predict(model, batch["x"]), batch["y"])


def build_process():
    keys = rw.random.split(rw.random.key(0), len(SHAPES))
    model = {name: 0.1 * rw.random.normal(key, shape) for (name, shape), key in zip(SHAPES.items(), keys)}
    example = {"x": np.zeros((1, 64), np.float32), "y": np.zeros(1, np.int64)}
    adam = learning.adam(0.02, beta2=0.99, epsilon=1e-3)
    return learning.fed_avg(
        loss, model, example, client_optimizer=learning.sgd(0.1), server_optimizer=adam, batch_size=16
    )


def main(rounds=100, num_clients=20, plot="fedavg.png"):
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(x / 16), y, test_size=0.2, stratify=y, random_state=0)
    clients = rw.split_among_clients({"x": x, "y": y}, num_clients, labels=y, alpha=0.3)

    def evaluate(model):
        return {"accuracy": np.mean(predict(model, test_x).argmax(axis=1) == test_y)}

    run = learning.train(build_process(), clients, rounds, evaluate=evaluate)
    run.plot(plot)
    accuracies = run.metrics["eval_accuracy"].to_pylist()
    print(f"{accuracies[-1]:.1%} of {len(test_y)} held-out digits after {rounds} rounds; the plot is in {plot}")
    return accuracies


if __name__ == "__main__":
    main()
