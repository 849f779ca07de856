"""Federated averaging of a PyTorch model, whose training is a foreign section that runs once for each client.

    python examples/torch_model.py

The digits are the 1,797 that scikit-learn carries (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import rewriter as rw

STEPS, RATE = 5, 0.2


def network():
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))


def with_weights(weights):
    model = network()
    model.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()})
    return model


def weights_of(model):
    return {name: w.numpy() for name, w in model.state_dict().items()}


def train(weights, data):
    """A foreign function must be pure, so it keeps no model between calls, and nothing in its result is random."""
    model = with_weights(weights)
    optimiser = torch.optim.SGD(model.parameters(), lr=RATE)
    for _ in range(STEPS):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(torch.from_numpy(data["x"])), torch.from_numpy(data["y"])).backward()
        optimiser.step()
    return weights_of(model)


WEIGHTS = {name: rw.TensorType(w.dtype, w.shape) for name, w in weights_of(network()).items()}
DATA = {"x": rw.TensorType(np.float32, [None, 64]), "y": rw.TensorType(np.int64, [None])}

train_locally = rw.foreign(train, (WEIGHTS, DATA), WEIGHTS)


@rw.federated_computation(rw.FederatedType(WEIGHTS, rw.SERVER), rw.FederatedType(DATA, rw.CLIENTS))
def one_round(weights, data):
    trained = rw.federated_map(train_locally, (rw.federated_broadcast(weights), data))
    return rw.federated_mean(trained, weight=rw.federated_map(lambda y: y.shape[0], data.y))


def main(rounds=40, num_clients=10):
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(x / 16), y, test_size=0.2, stratify=y, random_state=0)
    clients = rw.split_among_clients({"x": x, "y": y}, num_clients, labels=y, alpha=1.0)

    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    weights = weights_of(network())
    for _ in trange(rounds, unit="round"):
        weights = one_round(weights, clients)

    accuracy = np.mean(with_weights(weights)(torch.from_numpy(test_x)).argmax(dim=1).numpy() == test_y)
    print(f"{accuracy:.1%} of {len(test_y)} held-out digits after {rounds} rounds")
    return accuracy


if __name__ == "__main__":
    main()
