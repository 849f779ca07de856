"""What later exchanges need is computed once, if it fits the budget."""

import numpy as np
import pytest

import rewriter as rw

ROWS = [np.random.default_rng(n).integers(-4, 5, (n, 3)).astype(np.float64) for n in (4, 1, 0, 6, 4)]


@rw.federated_computation(rw.FederatedType((np.float64, [None, 3]), rw.CLIENTS))
def geometric_median(data):
    points = rw.federated_map(lambda x: rw.debug.print(x.T @ x, "trained")[0], data)
    centre = rw.federated_mean(points)
    for _ in range(3):
        pulls = rw.federated_map(lambda p, c: 1 / np.linalg.norm(p - c), (points, rw.federated_broadcast(centre)))
        centre = rw.federated_mean(points, pulls)
    return centre, pulls


@pytest.mark.parametrize(("budget", "times"), [(None, 1), (5 * 24, 1), (5 * 24 - 1, 4), (0, 4)])
@pytest.mark.parametrize("block_size", [None, 2])
def test_clients_train_once_within_the_budget(budget, times, block_size, capsys):
    wanted = rw.interpret(geometric_median, ROWS)
    capsys.readouterr()
    with rw.local_runtime(keep_bytes=budget, block_size=block_size):
        found = geometric_median(ROWS)
    assert capsys.readouterr().out.count("trained") == 5 * times
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(wanted), rtol=1e-14)


def test_shards_keep_nothing(capsys):
    found = geometric_median(rw.Shards([lambda: ROWS[:2], lambda: ROWS[2:]]))
    assert capsys.readouterr().out.count("trained") == 20
    np.testing.assert_allclose(found[0], geometric_median(ROWS)[0], rtol=1e-14)
