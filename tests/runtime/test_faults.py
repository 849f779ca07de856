"""A fault names its client, its operation and the user's line; and prints show what is used."""

import numpy as np
import pytest

import rewriter as rw

VECTORS = rw.FederatedType((np.float32, [None]), rw.CLIENTS)


def summed(work):
    return rw.federated_computation(lambda xs: rw.federated_sum(rw.federated_map(work, xs)), VECTORS)


def lines_of(error):
    return [line.split(": ", 1)[1] for line in str(error).splitlines()[1:]]


def two_lookups(x):
    first = x[x[0].astype(np.int32)]
    second = x[x[1].astype(np.int32)]
    return first + second


@pytest.mark.parametrize(
    "given", [list, iter, lambda rows: rw.Stacked(np.array(rows)), lambda rows: rw.Shards([lambda: rows])]
)
@pytest.mark.parametrize("native", [None, False])
def test_a_failure_names_the_line_among_others_like_it(given, native):
    with pytest.raises(IndexError) as caught, rw.local_runtime(native=native):
        rw.compile(summed(two_lookups))(given([[0, 1]] * 20_000 + [[0, 7]]))
    assert lines_of(caught.value) == ["second = x[x[1].astype(np.int32)]"]
    assert caught.value.__notes__[0].endswith("client 20000")
    assert "culprit" not in vars(caught.value)


def test_a_failure_after_an_exchange_in_a_cached_trace_and_in_the_interpreter():
    @rw.local_computation
    def look(x, place):
        return x[place]

    for _ in range(2):

        @rw.federated_computation(VECTORS)
        def at_count(xs):
            count = rw.federated_sum(rw.federated_map(lambda x: 1, xs))
            return rw.federated_map(look, (xs, rw.federated_broadcast(count)))

        for run in (at_count, lambda xs, at_count=at_count: rw.interpret(at_count, xs)):
            with pytest.raises(IndexError) as caught:
                run([[1, 2, 3], [1, 2]])
            assert lines_of(caught.value) == ["return x[place]"]


def test_equal_operations_of_another_program_do_not_lend_their_lines():
    def first(x):
        return x[5]

    def second(x):
        return x[5]  # the same term

    programs = summed(first), summed(second)
    with pytest.raises(IndexError) as caught:
        programs[0]([[1]])
    assert lines_of(caught.value) == ["return x[5]"]


def masked(x):
    safe = np.where(x > 0, np.log(x), 0)
    bad = np.sqrt(x[1])
    return np.where(x > 0, safe, bad).sum()


def in_gradient(x):
    def loss(x):
        root = np.sqrt(x * x)
        return root.sum()

    return rw.grad(loss)(x).sum()


def in_loop(x):
    def step(total, e):
        inverse = 1 / e
        return total + e, inverse

    return rw.scan(step, np.float32(0), x)[1].sum() * 0


def in_vmap(x):
    return rw.vmap(
        lambda e: np.log(e),
    )(x).sum()


@pytest.mark.parametrize(
    ("work", "third", "story", "line"),
    [
        (masked, [1, -1], "sqrt gives NaN at client 2", "bad = np.sqrt(x[1])"),
        (in_gradient, [1, 0], "gives an infinity at client 2", "root = np.sqrt(x * x)"),
        (in_loop, [1, 0], "divide gives an infinity at client 2", "inverse = 1 / e"),
        (in_vmap, [1, 0], "log gives an infinity at client 2", "lambda e: np.log(e),"),
        (in_loop, [np.nan, 1], "an argument holds NaN at client 2, divide uses it", "inverse = 1 / e"),
    ],
)
def test_check_finite_finds_what_reaches_the_result(work, third, story, line):
    computation, harmless = summed(work), [[2, 1], [-1, 1] if work is masked else [3, 1]]
    assert not np.isfinite(computation([*harmless, third]))
    with rw.local_runtime(check_finite=True):
        assert np.isfinite(computation(iter(harmless)))
        with pytest.raises(FloatingPointError, match=story) as caught:
            computation(iter([*harmless, third, third]))
    assert lines_of(caught.value) == [line]


def test_check_finite_in_an_aggregate_and_in_training():
    def loss(w, x):
        return np.mean(np.log(x @ w))

    process = rw.learning.fed_avg(
        loss, np.ones(2), np.ones((1, 2)), client_optimizer=rw.learning.sgd(0.1), batch_size=2
    )
    with rw.local_runtime(check_finite=True):
        with pytest.raises(FloatingPointError, match="federated_sum gives an infinity outside the clients"):
            summed(np.sum)([[3e38], [3e38]])
        with pytest.raises(FloatingPointError, match="log gives NaN at client 1") as caught:
            process.next(process.initialize(), [np.ones((3, 2)), -np.ones((3, 2))])
    assert lines_of(caught.value) == ["return np.mean(np.log(x @ w))"]


def test_print_shows_what_is_used_for_each_client_and_step(capsys):
    def work(x):
        rw.debug.print(x, "unused")
        start = rw.debug.print({"n": 0}, "start")["n"]
        total, _ = rw.scan(lambda total, e: (rw.debug.print(total + e, "total"), None), start, x)
        return rw.cond(total > 5, lambda: rw.debug.print(total, "large"), lambda: total)

    computation = summed(work)
    for _ in range(2):
        assert computation([[1, 2], [4, 5]]) == 12
        shown = sorted(capsys.readouterr().out.splitlines())
        assert shown == ["large: 9.0", "start['n']: 0", "total: 1.0", "total: 3.0", "total: 4.0", "total: 9.0"]


def test_print_under_a_gradient_that_has_no_use_for_the_value(capsys):
    assert rw.grad(lambda x: rw.debug.print(np.sum(3 * x), "loss"))(np.ones(2)).tolist() == [3, 3]
    assert capsys.readouterr().out == "loss: 6.0\n"


def test_finding_a_fault_prints_nothing_again(capsys):
    with pytest.raises(IndexError):
        summed(lambda x: rw.debug.print(x)[3])([[1], [2]])
    shown = capsys.readouterr().out.splitlines()
    assert [line.split(": ")[1] for line in shown] == ["[1.]", "[2.]"]
    assert shown[0].startswith("test_faults.py:")
