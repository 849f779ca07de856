"""What a run needs of its process: memory in proportion to the job, forks, and leave to execute."""

import errno
import multiprocessing
import os
import threading
import tracemalloc
import warnings

import numpy as np
import pytest

import rewriter as rw
from rewriter import locks
from rewriter.backends.numpy.backend import NumPy
from rewriter.compiler import engine
from rewriter.language.limits import MAX_RANK


def total_of(work, member):
    return rw.federated_computation(rw.FederatedType(member, rw.CLIENTS))(
        lambda x: rw.federated_sum(rw.federated_map(work, x))
    )


def peak_mb(function, *args):
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_a_constant_is_not_copied_to_be_hashed():
    assert peak_mb(rw.parse, "float32[5000000](0.0)")[1] < 30


def doubled(k):
    start = np.ones(2, np.int64) * k
    return rw.while_loop(lambda x: x.shape[0] < k, lambda x: np.concatenate([x, x]), start).sum()


@pytest.mark.parametrize(
    ("work", "sizes"),
    [
        (lambda k: (np.arange(k, like=k) * k).sum(), [100_000] * 150),
        (lambda k: (np.arange(k, like=k) * k).sum(), [3] * 50 + [100_000, 100_001] * 75),
        (lambda k: np.outer(np.arange(k, like=k), np.arange(k, like=k) + k).sum(), [300, 301] * 75),
        (doubled, [100_000] * 150),
    ],
    ids=["equal", "small first", "squared", "grown in a loop"],
)
def test_memory_is_bounded_where_values_set_the_size_of_the_work(work, sizes):
    total = total_of(work, np.int64)
    with rw.local_runtime(threads=1):
        result, peak = peak_mb(total, sizes)
    assert result == rw.interpret(total, sizes)
    assert peak < 50


def test_memory_is_bounded_where_the_server_sets_the_size_of_the_work():
    @rw.federated_computation(rw.FederatedType(np.int64, rw.SERVER), rw.FederatedType(np.int64, rw.CLIENTS))
    def total(size, x):
        size = rw.federated_broadcast(size)
        return rw.federated_sum(rw.federated_map(lambda n, x: (np.arange(n, like=n) ^ x).sum(), (size, x)))

    result, peak = peak_mb(total, 100_000, range(150))
    assert result == rw.interpret(total, 100_000, range(150))
    assert peak < 50


def test_a_long_history_does_not_shrink_a_block_to_one_client(monkeypatch):
    counts, run = [], NumPy.run
    monkeypatch.setattr(NumPy, "run", lambda self, count, inputs: counts.append(count) or run(self, count, inputs))
    total = total_of(lambda xs: rw.scan(lambda h, x: (h + x, h), xs[0], xs)[1].sum(), (np.float64, [None, 64]))
    with rw.local_runtime(native=False):
        assert total([np.zeros((3000, 64))] * 2 + [np.zeros((2999, 64))]) == 0
    assert counts == [1, 3]  # The server, and one block.


def test_an_egraph_is_retired_after_some_uses(monkeypatch):
    made, install = [], engine._installed
    monkeypatch.setattr(engine, "_installed", lambda optimize: made.append(1) or install(optimize))
    monkeypatch.setattr(engine, "_USES", 4)
    for i in range(9):
        assert rw.parse(f"(x:int32 -> add(x,{i}))")(1) == 1 + i
    assert 2 <= len(made) < 9


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("lock", [locks.compiling, locks.preparing], ids=["compiling", "preparing"])
def test_a_child_forked_while_another_thread_compiles_can_compile(lock):
    held = threading.Event()

    def hold():
        with lock:
            held.set()
            threading.Event().wait(0.3)

    thread = threading.Thread(target=hold)
    child = multiprocessing.get_context("fork").Process(target=total_of(np.tanh, np.float32), args=([1.0],))
    thread.start()
    held.wait()
    child.start()
    child.join(60)
    status = child.exitcode
    child.kill()
    thread.join()
    assert status == 0


def test_numpy_runs_where_memory_may_not_be_made_executable(monkeypatch):
    def refuse():
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr("llvmlite.binding.check_jit_execution", refuse)
    total = total_of(lambda x: x * x, (np.float32, [8]))
    with rw.local_runtime(native=True):
        assert total([np.ones(8)] * 3).tolist() == [3] * 8
        assert "may not make memory executable" in str(rw.explain(total))


HIGHEST_RANK = {
    "product": lambda x: x * x,
    "choice": lambda x: np.where(x > 1, x, -x),
    "extreme": lambda x: x - x.max(-1, keepdims=True) + x.sum(),
    "indices": lambda x: np.take(x, np.argsort(x.ravel()), axis=-1),
    "along": lambda x: np.take_along_axis(x, np.argsort(x, -1), -1),
    "matmul": lambda x: np.swapaxes(x, -1, -2) @ x,
    "joined": lambda x: np.concatenate([x, np.cumsum(x, -1)], -1),
    "scan": lambda x: rw.scan(lambda c, row: (c + row, c), x[0], x)[1],
}


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("work", HIGHEST_RANK.values(), ids=HIGHEST_RANK)
def test_the_fast_path_takes_the_highest_rank(work, native):
    shape = [1] * (MAX_RANK - 1) + [2]
    total, clients = total_of(work, (np.float32, shape)), np.arange(6.0).reshape(3, *shape)
    wanted = rw.interpret(total, list(clients))
    with rw.local_runtime(native=native):
        for given in list(clients), clients.tolist(), iter(clients), rw.Stacked(clients):
            assert total(given).tolist() == wanted.tolist()


FLOATS = rw.FederatedType(np.float32, rw.CLIENTS)


@pytest.mark.parametrize("run", [rw.interpret, lambda comp, *args: comp(*args)], ids=["interpreter", "fast path"])
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_a_mean_of_no_weight_warns(run, dtype):
    weighted = rw.federated_computation(rw.federated_mean, FLOATS, rw.FederatedType(dtype, rw.CLIENTS))
    plain = rw.federated_computation(lambda x: rw.federated_mean(x), FLOATS)
    for comp, *args in (weighted, [1, 2], [0, 0]), (weighted, [1, 2], [1, -1]), (weighted, [], []), (plain, []):
        with pytest.warns(RuntimeWarning, match="weights add up to 0") as caught:
            assert np.isnan(run(comp, *args))
        assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert run(weighted, [0, 2], [1, 0]) == run(plain, [1, -1]) == 0
        assert np.isnan(run(plain, [np.nan]))
