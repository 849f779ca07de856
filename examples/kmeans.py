"""k-means on handwritten digits. Each step needs the one before, so one computation holds several exchanges.

    python examples/kmeans.py
    rewriter explain examples/kmeans.py:cluster

The digits are the 1,797 that scikit-learn carries (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import numpy as np
from sklearn.datasets import load_digits

import rewriter as rw

K, STEPS = 10, 5

CENTRES = rw.FederatedType(rw.TensorType(np.float64, [K, 64]), rw.SERVER)
POINTS = rw.FederatedType(rw.TensorType(np.float64, [None, 64]), rw.CLIENTS)


def assign(centres, points):
    distances = np.sum((points[:, None] - centres) ** 2, axis=2)
    members = distances.argmin(axis=1) == np.arange(K)[:, None]
    return {"sums": members @ points, "counts": members.sum(axis=1), "inertia": distances.min(axis=1).sum()}


def move(centres, totals):
    """A centre that no point chose stays where it is."""
    counts = totals["counts"][:, None]
    return np.where(counts > 0, totals["sums"] / counts, centres)


@rw.federated_computation(CENTRES, POINTS)
def cluster(centres, points):
    """Gives the new centres, and the inertia before each step."""
    inertias = []
    for _ in range(STEPS):
        totals = rw.federated_sum(rw.federated_map(assign, (rw.federated_broadcast(centres), points)))
        centres = rw.federated_map(move, (centres, totals))
        inertias.append(totals.inertia)
    return centres, rw.federated_map(np.stack, inertias)


def main(num_clients=30):
    points, labels = load_digits(return_X_y=True)
    clients = rw.split_among_clients(points, num_clients, labels=labels, alpha=0.3)
    centres, inertias = cluster(points[:K], clients)
    print(f"{len(rw.compile(cluster).stages)} exchanges; the inertia before each: {inertias.round()}")
    return centres, inertias


if __name__ == "__main__":
    main()
