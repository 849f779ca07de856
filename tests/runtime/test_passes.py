"""Aggregates, control flow, failures and threads on the fast path."""

import _thread
import itertools
import pickle
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import rewriter as rw
from rewriter.language.program import Program
from rewriter.language.terms import Lambda, Literal, Operation, Reference, Section, call_intrinsic
from rewriter.runtime import Executable, progress, settings
from rewriter.runtime.vectorised import blocks, job
from rewriter.runtime.vectorised.merging import Tree

pytestmark = pytest.mark.filterwarnings("error")

VECTOR = rw.TensorType(np.int32, [None])


def over_clients(*members):
    return rw.federated_computation(*(rw.FederatedType(member, rw.CLIENTS) for member in members))


def mapping(member, function):
    return over_clients(member)(lambda values: rw.federated_map(function, values))


def aggregate(member, zero, accumulate, merge):
    return over_clients(member)(lambda values: rw.federated_aggregate(values, zero, accumulate, merge, lambda s: s))


def training(examples):
    def train(weights, data):
        def step(w, _):
            return w - 0.1 * rw.grad(lambda w: np.sum(np.tanh(data @ w) ** 2))(w), ()

        return rw.scan(step, weights, np.arange(3))[0]

    model, data = rw.TensorType(np.float32, [8, 3]), rw.TensorType(np.float32, [examples, 8])

    @rw.federated_computation(rw.FederatedType(model, rw.SERVER), rw.FederatedType(data, rw.CLIENTS))
    def one_round(weights, data):
        return rw.federated_mean(rw.federated_map(train, (rw.federated_broadcast(weights), data)))

    return one_round


@pytest.fixture(params=[False, True], ids=["numpy", "native"])
def back_end(request):
    with rw.local_runtime(native=request.param):
        yield


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(job, "BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(blocks, "WINDOW_BYTES", 1 << 15)


@pytest.mark.parametrize("member", [np.float32, rw.TensorType(np.float32, [2])])
def test_a_users_float32_sum_keeps_its_digits(member):
    shape = rw.to_type(member).shape
    total = aggregate(member, np.zeros(shape, np.float32), lambda s, x: s + x, lambda a, b: a + b)
    tenths = np.broadcast_to(np.float32(0.1), (10_000_000, *shape))
    assert np.abs(total(rw.Stacked(tenths)) / (1e7 * np.float64(np.float32(0.1))) - 1).max() < 1e-7


def test_extremes_order_zeros_and_spread_nan():
    both = over_clients(np.float32)(lambda x: (rw.federated_min(x), rw.federated_max(x)))
    for values in [0.0, -0.0, 0.0], [-0.0, 0.0, -0.0]:
        assert np.signbit(both(values)).tolist() == [True, False]
    assert np.isnan(both([1.0, np.nan, 2.0])).all()
    assert both([]) == (np.inf, -np.inf)


@pytest.mark.parametrize("block_size", [None, 7, 100])
def test_concatenation_keeps_the_order_of_ragged_clients(block_size, small_blocks):
    def join(a, b):
        return np.concatenate([a, b])

    random = np.random.default_rng(0)
    data = [random.integers(99, size=size, dtype=np.int32) for size in random.integers(40, size=700)]
    with rw.local_runtime(block_size=block_size):
        assert np.array_equal(aggregate(VECTOR, np.zeros(0, np.int32), join, join)(data), np.concatenate(data))
        assert mapping(VECTOR, lambda x: x[x > 50].sum())(data) == [x[x > 50].sum() for x in data]


@pytest.mark.parametrize("size", [None, 100])
def test_shapes_may_depend_on_values(size, back_end):
    def work(x):
        chosen = x[x > 50]
        return (chosen[1:] * chosen[:-1]).sum() + (chosen[:, None] - chosen[-3:]).sum() + x[2:-1].sum()

    random = np.random.default_rng(0)
    data = [random.integers(99, size=size or i % 4 * 3, dtype=np.int32) for i in range(200)]
    assert mapping(rw.TensorType(np.int32, [size]), work)(data) == list(map(work, data))


def test_a_general_leaf_may_read_a_summed_one():
    def merge(a, b):
        count = a[0] + b[0]
        share, gap = b[0] / np.maximum(count, 1), b[1] - a[1]
        return count, a[1] + gap * share, a[2] + b[2] + gap * gap * a[0] * share

    moments = aggregate(np.float32, (0.0, 0.0, 0.0), lambda s, x: merge(s, (1.0, x, 0.0)), merge)
    # So large a mean makes the variance round badly, which must raise no alarm.
    for mean in 0, 1e5:
        x = np.random.default_rng(0).normal(mean, size=5000).astype(np.float32)
        np.testing.assert_allclose(moments(x), (5000, x.mean(dtype=float), 5000 * x.var(dtype=float)), rtol=1e-2)


@pytest.mark.parametrize(
    ("zero", "accumulate", "merge", "message"),
    [
        (1.0, np.add, np.add, "zero, 1.0, is not an identity"),
        (2.0, np.multiply, np.multiply, "zero, 2.0, is not an identity"),
        (0.0, np.add, np.maximum, "merge does not agree with its accumulate"),
        (0.0, lambda s, x: s / 2 + x, np.add, "merge does not agree with its accumulate"),
    ],
)
def test_a_broken_law_warns_at_the_callers_line(zero, accumulate, merge, message):
    broken = aggregate(np.float32, zero, lambda s, x: accumulate(s, x), lambda a, b: merge(a, b))
    with pytest.warns(RuntimeWarning, match=message) as caught:
        assert broken([1.0, 2.0, 3.0]) == rw.interpret(broken, [1.0, 2.0, 3.0])
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize("examples", [5, None])
def test_bits_do_not_depend_on_threads_or_container(examples, back_end, small_blocks, tmp_path):
    random, one_round = np.random.default_rng(0), training(examples)
    weights, data = random.normal(size=(8, 3)) / 9, random.standard_normal((300, 5, 8), np.float32)
    np.save(tmp_path / "data.npy", data)
    sources = list(data), iter(data), np.asfortranarray(data), rw.Stacked(np.load(tmp_path / "data.npy", mmap_mode="r"))
    results = []
    for threads, source in zip((1, 2, 3, 4), sources):
        with rw.local_runtime(threads=threads):
            results.append(one_round(weights, source))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], rw.interpret(one_round, weights, data), atol=1e-6)


def test_ragged_training_agrees_and_may_be_called_from_many_threads(back_end, small_blocks):
    random, one_round = np.random.default_rng(0), training(None)
    weights, data = random.normal(size=(8, 3)) / 9, [random.normal(size=(n % 23, 8)) / 3 for n in range(100)]
    native, before = settings.current_settings().native, threadpoolctl.threadpool_info()

    def run(_):
        with rw.local_runtime(native=native):
            return one_round(weights, data)

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, range(6)))
    assert len({result.tobytes() for result in results}) == 1
    np.testing.assert_allclose(results[0], rw.interpret(one_round, weights, data), atol=1e-6)
    assert all(library in threadpoolctl.threadpool_info() for library in before)


def test_the_servers_bits_do_not_depend_on_the_threads_of_blas():
    x = np.random.default_rng(0).standard_normal((301, 1777), np.float32)
    products = rw.local_computation(lambda x: x @ x[:97].T, (x.dtype, x.shape))
    results = []
    for threads in 1, 2:
        with threadpoolctl.threadpool_limits(threads), rw.local_runtime(torch=False):
            results.append(products(x))
    np.testing.assert_array_equal(*results)


def test_machine_code_is_chosen_by_the_size_of_the_call_alone(monkeypatch):
    from rewriter.backends.llvm.kernel import Kernel

    calls, run, one_round = [], Kernel.run, training(50)
    monkeypatch.setattr(Kernel, "run", lambda *args: calls.append(run(*args)) or calls[-1])
    for count, native in (10, False), (10_000, True), (10, False):
        calls.clear()
        one_round(np.ones((8, 3)), itertools.repeat(np.ones((50, 8), np.float32), count))
        assert bool(calls) == native and None not in calls


def test_numpy_finishes_what_machine_code_does_not_cover(monkeypatch):
    from rewriter.backends.llvm.kernel import Kernel

    def work(x):
        product = x.T @ x
        return product, np.sort(product[0]) // 3 + product[1], np.sort(x[:, 0] * 2)

    @over_clients(rw.TensorType(np.float32, [None, 9]))
    def program(data):
        product, row, column = rw.federated_map(work, data)
        return rw.federated_sum(product), rw.federated_sum(row), column

    calls, run = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda *args: calls.append(run(*args)) or calls[-1])
    data = [np.random.default_rng(n).integers(9, size=(n % 4, 9)) for n in range(10)]
    with rw.local_runtime(native=True):
        np.testing.assert_equal(program(data), rw.interpret(program, data))
    assert calls and None not in calls


def test_pickled_shards_and_merges_give_the_local_bits():
    def elsewhere(job, shards):
        def sent(value):
            return pickle.loads(pickle.dumps(value))

        tree = Tree(lambda partials: sent(sent(job).merge(partials)), job.settings.fan_in)
        for shard in shards:
            tree.add(sent(sent(job).run(shard)))
        return tree.root()

    product = aggregate(np.float64, 1.0, lambda s, x: s * x, lambda a, b: a * b)
    parts = np.array_split(np.random.default_rng(0).uniform(0.5, 2, 200), [0, *range(9, 200, 9)])
    shards = rw.Shards([part.copy for part in parts])
    with rw.local_runtime(fan_in=3):
        local = product(shards)
        with settings.using(scheduler=elsewhere):
            assert product(shards) == local
    assert local == pytest.approx(np.prod(np.concatenate(parts)))


def test_shards_beside_a_list_are_loaded_only_by_the_scheduler():
    scheduling = []

    def elsewhere(job, shards):
        scheduling.append(True)
        root = pickle.loads(pickle.dumps(job)).run_all(shards)
        scheduling.clear()
        return root

    added = over_clients(np.int32, np.int32)(lambda a, b: rw.federated_map(lambda x, y: x + y, (a, b)))
    shards = rw.Shards([lambda: [1, 2] * len(scheduling), lambda: [3] * len(scheduling)])
    with settings.using(scheduler=elsewhere):
        assert added([10, 20, 30], shards) == [11, 22, 33]


def test_a_client_runs_only_what_it_would_have_alone(back_end):
    table = np.arange(3, dtype=np.int32)

    def work(x):
        risky = np.asarray(table, like=x)[x]
        first = rw.cond(x < 1, lambda: risky + 10, lambda: x)
        second = rw.cond(x < 3, lambda: risky + 100, lambda: x)
        steps = rw.while_loop(lambda s: (x < 3) & (s < x), lambda s: s + 1 + 0 * np.asarray(table, like=x)[x], 0)
        return first + second + steps

    values = [9, 0, 2, 7, 1]
    assert mapping(np.int32, work)(values) == [18, 110, 106, 14, 103]


def test_sharing_and_nesting_of_branches_cost_no_more_than_their_size():
    def work(x):
        y = x
        for _ in range(400):
            y = np.asarray([1, 2, 0], np.int32, like=y)[y]
            y = rw.cond(x < 2, lambda y=y: y, lambda: 0) + rw.cond(x < 1, lambda y=y: y * 0, lambda: 0)
        return y

    assert mapping(np.int32, work)([0, 1, 7]) == [1, 2, 0]


def test_a_long_section_runs():
    term = Reference("x", np.int32)
    for _ in range(20_000):
        term = Operation("add", term, Literal(1))
    values = Reference("values", rw.FederatedType(np.int32, rw.CLIENTS))
    body = call_intrinsic("federated_map", Section(Lambda("x", np.int32, term)), values)
    assert Executable(Program(Lambda("values", values.type_signature, body))).run([[1, 2]], {}) == [20_001, 20_002]


def test_sequences_of_uneven_batches_fold(back_end, small_blocks):
    def fold(batches):
        return rw.sequence_reduce(batches, np.int64(0), lambda s, batch: s * 3 + batch.sum())

    random, comp = np.random.default_rng(0), mapping(rw.SequenceType(VECTOR), fold)
    data = [[random.integers(9, size=random.integers(4)) for _ in range(random.integers(6))] for _ in range(200)]
    assert comp(data) == rw.interpret(comp, data)


def test_a_foreign_function_runs_once_for_each_client_that_reaches_it():
    seen = []

    def double(x):
        seen.append((int(x), threading.current_thread()))
        return 2 * x

    doubled = rw.foreign(double, np.float32, np.float32)

    @over_clients(np.float32)
    def two_exchanges(values):
        mapped = rw.federated_map(doubled, values)
        mean = rw.federated_broadcast(rw.federated_mean(mapped))
        return rw.federated_max(rw.federated_map(lambda x, m: x - m, (mapped, mean)))

    assert two_exchanges(rw.Shards([lambda: range(100), lambda: range(100, 201)])) == 200
    assert seen == [(i, threading.current_thread()) for i in range(201)]
    seen.clear()
    assert mapping(np.float32, lambda x: rw.cond(x > 1, lambda: doubled(x), lambda: x))([1, 2, 0]) == [1, 4, 0]
    assert len(seen) == 1


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failure_names_the_first_client_as_the_interpreter_does(threads, back_end, small_blocks):
    last = mapping(VECTOR, lambda x: np.take(x, x[0]))
    data = [np.zeros(1 + i % 50, np.int32) for i in range(400)]
    data[249][0] = data[250][0] = 77
    with pytest.raises(IndexError) as wanted:
        rw.interpret(last, data)
    with rw.local_runtime(threads=threads), pytest.raises(IndexError) as caught:
        last(rw.Shards([lambda: data[:9], lambda: data]))
    assert (str(caught.value), caught.value.__notes__) == (str(wanted.value), ["at shard 1, client 249"])


def test_secure_sums_are_exact_and_checked():
    most = 2**63 - 1
    assert (
        over_clients(np.int64)(lambda x: rw.federated_secure_modular_sum(x, np.int64(most)))([most - 1] * 3) == most - 3
    )
    bounded = over_clients(np.int8)(lambda x: rw.federated_secure_sum(x, 100))
    with pytest.raises(OverflowError, match="comes to 200"):
        bounded([100, 100])
    with pytest.raises(ValueError, match=r"(?s)from 0 to 100, not -1.*at client 2"):
        bounded([1, 2, -1, 3])


@pytest.mark.parametrize("block_size", [1, 2, None])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_secure_sums_are_exact_around_the_end_of_int64(dtype, block_size):
    modulus = dtype(np.iinfo(dtype).max)
    modular = over_clients(dtype)(lambda x: rw.federated_secure_modular_sum(x, modulus))
    bounded = over_clients(dtype)(lambda x: rw.federated_secure_sum(x, modulus))
    for item, count in itertools.product([2**61, 2**62 - 1, 2**62, 2**63 - 2], [1, 2, 3, 4, 9]):
        with rw.local_runtime(block_size=block_size):
            assert int(modular([item] * count)) == item * count % int(modulus)
            if item * count <= int(modulus):
                assert int(bounded([item] * count)) == item * count
            else:
                with pytest.raises(OverflowError, match=f"comes to {item * count}"):
                    bounded([item] * count)


def test_floating_point_faults_are_silent(back_end):
    with np.errstate(all="raise"), warnings.catch_warnings(action="error"), rw.local_runtime(block_size=1, threads=2):
        total = over_clients(np.float32)(lambda x: rw.federated_sum(rw.federated_map(lambda y: 1 / y, x)))
        assert np.isnan(total([0.0, -0.0, 1e300]))


def test_memory_does_not_grow_with_the_clients():
    total, peaks = over_clients(np.float32)(lambda x: rw.federated_sum(x)), []
    total([])
    for count in 10_000, 100_000:
        tracemalloc.start()
        with rw.local_runtime(block_size=1000, threads=1):
            assert total(itertools.repeat(1.0, count)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_an_interrupt_ends_every_thread():
    endless = mapping(np.int32, lambda x: rw.while_loop(lambda s: s >= 0, lambda s: s * 1, x))

    def interrupted():
        yield from (1, 2)
        _thread.interrupt_main()
        yield from itertools.repeat(1)

    with rw.local_runtime(block_size=1, threads=2), pytest.raises(KeyboardInterrupt):
        endless(interrupted())
    for thread in threading.enumerate():
        if thread.name.startswith("rewriter"):
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_run_shows_progress_on_a_terminal(terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    mapping(np.int32, lambda x: x + 1)([1, 2])
    assert ("clients" in capsys.readouterr().err) == terminal


@pytest.mark.parametrize("setting", [{"threads": 0}, {"block_size": 2.5}, {"fan_in": 1}, {"native": "yes"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))), rw.local_runtime(**setting):
        pass
