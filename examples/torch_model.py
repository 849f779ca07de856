"""Federated averaging of a convolutional network that is written in PyTorch.

    python examples/torch_model.py

The digits are the 1,797 that scikit-learn carries (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import rewriter as rw
from rewriter import learning


def main(rounds=40, num_clients=10):
    x, y = load_digits(return_X_y=True)
    x, test_x, y, test_y = train_test_split(np.float32(x / 16), y, test_size=0.2, stratify=y, random_state=0)
    clients = rw.split_among_clients({"x": x, "y": y}, num_clients, labels=y, alpha=1.0)

    torch.manual_seed(0)
    layers = nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)
    model = rw.from_torch(nn.Sequential(*layers), torch.zeros(8, 64))

    def loss(weights, batch):
        return rw.nn.cross_entropy(model(weights, batch["x"]), batch["y"])

    process = learning.fed_avg(loss, model.weights, clients[0], client_optimizer=learning.sgd(0.2), epochs=5)
    trained = model.to_torch(learning.train(process, clients, rounds).state.weights)

    accuracy = np.mean(trained(torch.from_numpy(test_x)).argmax(dim=1).numpy() == test_y)
    print(f"{accuracy:.1%} of {len(test_y)} held-out digits after {rounds} rounds")
    return accuracy


if __name__ == "__main__":
    main()
