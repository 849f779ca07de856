"""A published benchmark: a small convolutional network on Fashion-MNIST, whose labels are skewed among ten clients.

    sudo apt install dataset-fashion-mnist
    python examples/fashion_mnist.py [fed_avg | fed_prox | scaffold]     # stop it, and run it again, at any time

The set-up is that of Li, Diao, Chen and He, "Federated Learning on Non-IID Data Silos" (ICDE 2022). Flower's
reproduction reports 88.4% for FedAvg, 88.6% for FedProx and 88.4% for SCAFFOLD.
The images are by Zalando Research (MIT licence).
"""

import argparse
import gzip
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import rewriter as rw
from rewriter import learning

CLIENTS, DATA = 10, Path("/usr/share/datasets/fashion-mnist")
ALGORITHMS = {
    "fed_avg": learning.fed_avg,
    "fed_prox": partial(learning.fed_prox, proximal_strength=0.01),
    "scaffold": partial(learning.scaffold, population=CLIENTS),
}


def load(folder, part):
    def read(name, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return {"x": read("images-idx3", 16).reshape(-1, 1, 28, 28), "y": read("labels-idx1", 8).astype(np.int64)}


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Conv2d(1, 6, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
        ),
        *(nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def main(algorithm="fed_avg", rounds=50, epochs=10, data=DATA, checkpoint=None):
    training, test = load(data, "train"), load(data, "t10k")
    clients = rw.split_among_clients(training, CLIENTS, labels=training["y"], alpha=0.5)
    model = rw.from_torch(network(), torch.zeros(64, 1, 28, 28))

    def logits(weights, batch):
        return model(weights, batch["x"].astype(np.float32) / 255)

    def loss(weights, batch):
        return rw.nn.cross_entropy(logits(weights, batch), batch["y"])

    def accuracy(weights, batch):
        return {"accuracy": np.mean(logits(weights, batch).argmax(axis=1) == batch["y"])}

    process = ALGORITHMS[algorithm](
        loss, model.weights, test, client_optimizer=learning.sgd(0.01, momentum=0.9), epochs=epochs, batch_size=64
    )
    evaluate = learning.evaluation(accuracy, model.weights, test, batch_size=500)
    folder = Path(checkpoint or f"fashion_mnist_{algorithm}")
    run = learning.train(
        process, clients, rounds, evaluate=lambda weights: evaluate(weights, [test]), checkpoint=folder
    )
    run.plot(folder / "metrics.png")
    print(f"{run.metrics['eval_accuracy'][-1].as_py():.1%} of {len(test['y'])} test images after {rounds} rounds")
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("algorithm", nargs="?", default="fed_avg", choices=ALGORITHMS)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of the four .gz files")
    parser.add_argument("--checkpoint", help="the folder to save to and resume from")
    main(**vars(parser.parse_args()))
