"""check_aggregate: what it proves, what it only tests, and what it refutes."""

import operator

import numpy as np
import pytest

import rewriter as rw

LAWS = ["identity", "associativity", "commutativity", "agreement"]


def statuses(report):
    return {law: verdict.status for law, verdict in report.laws.items()}


def refuted(report):
    return [law for law, status in statuses(report).items() if status == "refuted"]


def welford(state, x):
    count, mean, squares = state
    moved = mean + (x - mean) / (count + 1)
    return count + 1, moved, squares + (x - mean) * (x - moved)


def pairwise(a, b):
    count, delta = a[0] + b[0], b[1] - a[1]
    return count, a[1] + delta * b[0] / count, a[2] + b[2] + delta * delta * a[0] * b[0] / count


def test_a_maximum_is_proved_exactly():
    report = rw.check_aggregate(np.float32, -np.inf, np.maximum, np.maximum)
    assert report
    assert str(report).splitlines() == [f"{law}: proved exactly" for law in LAWS]


def test_the_pairwise_update_of_mean_and_variance_is_proved_over_the_reals():
    report = rw.check_aggregate(np.float32, (0, 0.0, 0.0), welford, pairwise)
    assert report
    assert str(report.laws["identity"]) == "proved without rounding or overflow"
    # It divides by the count, which is 0 only for groups that no topology has.
    assert "merge(zero, zero) gives (0, nan, nan)" in report.notes[0]


def test_a_mean_of_means_is_refuted():
    report = rw.check_aggregate(
        np.float32,
        {"mean": 0.0, "count": 0},
        lambda s, x: {"mean": (s["mean"] * s["count"] + x) / (s["count"] + 1), "count": s["count"] + 1},
        lambda a, b: {"mean": (a["mean"] + b["mean"]) / 2, "count": a["count"] + b["count"]},
    )
    assert not report
    assert refuted(report) == ["identity", "associativity", "agreement"]
    assert report.laws["identity"].groups == [[1.0]]
    assert "merge(zero, a) gives (mean=0.5, count=1)" in str(report)


def test_a_sum_that_starts_from_one_is_refuted():
    report = rw.check_aggregate(np.int32, 1, operator.add, operator.add)
    assert refuted(report) == ["identity", "agreement"]
    assert report.laws["identity"].groups == [[0]]
    assert report.laws["agreement"].groups == [[0], [0]]


def test_subtraction_is_refuted_by_the_smallest_values():
    report = rw.check_aggregate(np.int32, 0, operator.add, operator.sub)
    assert refuted(report) == LAWS
    assert str(report.laws["commutativity"]).splitlines() == [
        "refuted by these client values",
        "    a accumulates [0]",
        "    b accumulates [1]",
        "    merge(a, b) gives -1",
        "    merge(b, a) gives 1",
    ]


def test_only_reachable_states_count():
    """0 is no identity of the maximum for a negative state, but there is no such state."""
    report = rw.check_aggregate(np.int8, 0, np.maximum, np.maximum)
    assert set(statuses(report).values()) == {"proved"}


def test_the_solver_finds_what_drawing_would_not():
    report = rw.check_aggregate(np.int32, 0, lambda s, x: np.where(x == 123456, 2 * s, s + x), operator.add)
    assert refuted(report) == ["agreement"]
    assert report.laws["agreement"].groups[1] == [123456]


def test_cancellation_and_overflow_are_not_refutations():
    report = rw.check_aggregate((np.float32, [3]), 0.0, lambda s, x: s + x.sum(), operator.add)
    assert set(statuses(report).values()) == {"proved"}


def test_a_small_error_in_a_small_state_is_not_taken_for_rounding():
    report = rw.check_aggregate(np.float32, 0.0, lambda s, x: s + x * 1e-12, lambda a, b: (a + b) * 1.001)
    assert refuted(report) == ["identity", "associativity", "agreement"]


def test_a_proof_over_the_reals_does_not_hide_integers_that_wrap():
    report = rw.check_aggregate(np.int8, 0, operator.add, lambda a, b: (2 * a + 2 * b) // 2)
    assert "identity" in refuted(report)


def test_what_the_solver_cannot_read_is_tested():
    report = rw.check_aggregate(np.float32, -np.inf, np.logaddexp, np.logaddexp)
    assert report
    assert set(statuses(report).values()) == {"tested"}


def test_a_growing_state_is_tested_and_its_order_matters():
    def joined(a, b):
        return np.concatenate([a, b])

    report = rw.check_aggregate((np.int32, [None]), np.zeros(0, np.int32), joined, joined)
    assert list(statuses(report).values()) == ["tested", "tested", "refuted", "tested"]


def test_computations_on_long_vectors():
    vector = rw.TensorType(np.int32, [1000])
    add = rw.local_computation(lambda a, b: a + b, vector, vector)
    report = rw.check_aggregate(rw.FederatedType(vector, rw.CLIENTS), np.zeros(1000, np.int32), add, add)
    assert set(statuses(report).values()) == {"proved"}


def test_trouble_with_nan_is_a_note():
    def larger(a, b):
        return rw.cond(a > b, lambda: a, lambda: b)

    report = rw.check_aggregate(np.float32, -np.inf, larger, larger)
    assert set(statuses(report).values()) == {"proved"}
    assert report.notes[0].startswith("with NaN at a client")


def test_an_aggregate_that_never_runs_is_not_passed():
    with pytest.raises(ValueError, match="fails on all client values tried"):
        rw.check_aggregate(np.int32, 0, lambda s, x: s + x ** (x * 0 - 1), operator.add)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((rw.FederatedType(np.int32, rw.SERVER), 0, operator.add, operator.add), "one client's value"),
        ((np.int32, 0, operator.add, 3), "merge"),
        ((np.int32, 0, operator.add, lambda a, b: (a, b)), "merge's result"),
    ],
)
def test_wrong_types_are_refused(arguments, message):
    with pytest.raises(TypeError, match=message):
        rw.check_aggregate(*arguments)


def test_a_large_integer_power_is_not_written_out():
    report = rw.check_aggregate(np.uint64, np.uint64(0), lambda s, x: s + x**x, lambda a, b: a + b)
    assert report
    assert {law.status for law in report.laws.values()} <= {"proved", "tested"}
