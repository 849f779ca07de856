"""Keyed randomness: its distributions, its independence, and that it never depends on how a program runs."""

import numpy as np
import pytest

import rewriter as rw

stats = pytest.importorskip("scipy.stats")

KEY, N, LEVEL = rw.random.key(7), 50_000, 1e-3
DRAWS = {
    "split": lambda key: rw.random.split(key, 3),
    "normal": lambda key: rw.random.normal(key, (2, 3)),
    "scalar": lambda key: rw.random.normal(key, dtype=np.float64),
    "uniform": lambda key: rw.random.uniform(key, 2000, -1, 3),
    "integers": lambda key: rw.random.integers(key, (), -5, 5),
    "permutation": lambda key: rw.random.permutation(key, np.arange(12).reshape(6, 2)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_normal_and_uniform_have_their_distributions(dtype):
    normal, uniform = rw.random.normal(KEY, N, dtype), rw.random.uniform(KEY, N, 2, 5, dtype)
    assert normal.dtype == uniform.dtype == dtype
    assert stats.kstest(normal, "norm").pvalue > LEVEL
    assert stats.binomtest(int((abs(normal) > 3).sum()), N, 2 * stats.norm.sf(3)).pvalue > LEVEL
    assert stats.kstest(uniform, "uniform", (2, 3)).pvalue > LEVEL


def test_uniform_stays_below_one_in_half_precision():
    draws = rw.random.uniform(KEY, N, dtype=np.float16)
    assert (draws.min(), draws.max()) == (0, 1 - 2**-11)


def test_integers_are_even():
    counts = np.bincount(rw.random.integers(KEY, N, -128, 128, np.int8).astype(int) + 128)
    assert len(counts) == 256
    assert stats.chisquare(counts).pvalue > LEVEL


def test_permutations_are_even():
    drawn = np.array([rw.random.permutation(key, 4) for key in rw.random.split(KEY, 1200)])
    orders, counts = np.unique(drawn, axis=0, return_counts=True)
    assert len(orders) == 24
    assert (np.sort(orders) == np.arange(4)).all()
    assert stats.chisquare(counts).pvalue > LEVEL


def independent(a, b):
    return stats.chisquare(np.histogram2d(a, b, 8, [(0, 1), (0, 1)])[0].ravel()).pvalue > LEVEL


def test_streams_are_independent():
    keys = [KEY, rw.random.key(8), *rw.random.split(KEY)]
    streams = [rw.random.uniform(key, N) for key in keys]
    assert all(independent(a, b) for i, a in enumerate(streams) for b in streams[:i])
    assert independent(streams[0][::2], streams[0][1::2])
    assert independent(streams[0], rw.random.split(KEY, N)[:, 0] / 2**32)


@pytest.mark.parametrize("name", DRAWS)
def test_traced_draws_equal_plain_ones(name):
    comp = rw.local_computation(lambda seed: DRAWS[name](rw.random.key(seed)), np.int64)
    for seed in (7, -1, 2**40):
        for result in (comp(seed), rw.interpret(comp, seed)):
            np.testing.assert_allclose(result, DRAWS[name](rw.random.key(seed)), rtol=1e-6, strict=True)


def test_sizes_and_bounds_may_be_traced():
    def draw(x):
        return rw.random.normal(KEY, x.shape), rw.random.integers(KEY, 4, 0, x.shape[0]), rw.random.permutation(KEY, x)

    x, comp = np.arange(6.0).reshape(3, 2), rw.local_computation(draw, (np.float64, [None, 2]))
    for got, wanted in zip(comp(x), draw(x)):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, strict=True)
    with pytest.raises(ValueError, match="low < high"):
        comp(x[:0])


@pytest.mark.parametrize("shape", [lambda n: n, lambda n: (n, 3), lambda n: (2, n, 1, n), lambda n: (1, n, 70)])
def test_traced_sizes_give_the_plain_draws_and_may_not_be_negative(shape):
    comp = rw.local_computation(lambda n: rw.random.integers(KEY, shape(n), 0, 1000), np.int8)
    for n in 0, 1, 20:
        np.testing.assert_array_equal(comp(n), rw.random.integers(KEY, shape(n), 0, 1000), strict=True)
    with pytest.raises(ValueError, match="negative"):
        comp(-1)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: rw.random.key(0.5), TypeError),
        (lambda: rw.random.key(2**64), TypeError),
        (lambda: rw.random.normal(rw.random.split(KEY)), TypeError),
        (lambda: rw.random.normal(KEY, -1), TypeError),
        (lambda: rw.random.normal(KEY, 2, np.int32), TypeError),
        (lambda: rw.random.integers(KEY, 2, 0, 2.5), TypeError),
        (lambda: rw.random.integers(KEY, 2, 3, 3), ValueError),
        (lambda: rw.random.integers(KEY, 2, 0, 2**40), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error, match=r"must|needs"):
        call()


@rw.federated_computation(rw.FederatedType(rw.random.KEY, rw.SERVER), rw.FederatedType(np.int32, rw.CLIENTS))
def each_draws(key, _):
    return rw.federated_map(rw.random.uniform, rw.random.client_keys(key))


def test_clients_draw_independently():
    first, second = (np.array(each_draws(key, [0] * 20_000)) for key in (KEY, rw.random.key(8)))
    assert independent(first[::2], first[1::2])
    assert independent(first, second)
    assert independent(first, rw.random.uniform(KEY, len(first)))


def test_a_clients_key_depends_on_its_position_and_shard_alone():
    few = rw.interpret(each_draws, KEY, [0] * 5, topology=rw.Topology(2, 2))
    assert few == list(each_draws(KEY, [0] * 20_000)[:5])
    sharded = list(each_draws(KEY, rw.Shards([lambda: [0] * 5, lambda: [0] * 5])))
    assert sharded[:5] == few
    assert len(set(sharded)) == 10


def test_integers_takes_its_bounds_by_keyword_and_names_one_that_is_wrong():
    key = rw.random.key(0)
    assert rw.random.integers(key, high=1) == 0
    for arguments in [(0, 10), (0, 10, (3,))]:
        with pytest.raises(TypeError, match="`high` must be an integer"):
            rw.random.integers(key, *arguments)
