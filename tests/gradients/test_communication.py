"""Gradients of federated functions, against central differences, and the exchanges that they take."""

import numpy as np
import pytest

import rewriter as rw

RANDOM = np.random.default_rng(0)
DATA = [RANDOM.normal(size=(n, 2)) for n in (3, 1, 4)]
POINT = {"w": np.array([0.3, -0.7]), "rate": np.float64(0.2)}
TYPES = (
    rw.FederatedType({"w": (np.float64, [2]), "rate": np.float64}, rw.SERVER),
    rw.FederatedType((np.float64, [None, 2]), rw.CLIENTS),
)


def loss(w, x):
    return np.mean(np.sin(x @ w) ** 2)


def at_clients(work, shared, data):
    return rw.federated_map(work, (rw.federated_broadcast(shared), data))


def step(p, x):
    return p["w"] - p["rate"] * rw.grad(loss)(p["w"], x)


def mean_loss(p, data):
    losses, sizes = at_clients(lambda w, x: (loss(w, x), x.shape[0]), p.w, data)
    return rw.federated_mean(losses, sizes)


def personalised(p, data):
    return rw.federated_mean(at_clients(lambda p, x: loss(step(p, x), x), p, data))


def of_two_scalars(p, data):
    both = rw.federated_sum(at_clients(lambda w, x: (loss(w, x), np.sum(x @ w)), p.w, data))
    return rw.federated_map(lambda both, rate: np.log(both[0]) * both[1] * rate, (both, p.rate)) + mean_loss(p, data)


def learned_weights(p, data):
    return rw.federated_mean(*at_clients(lambda p, x: (loss(p["w"], x), np.exp(p["rate"] * x.sum())), p, data))


def linear_in_a_vector(p, data):
    weights = at_clients(lambda rate, x: np.exp(rate * x.sum()), p.rate, data)
    return rw.federated_map(np.dot, (rw.federated_mean(at_clients(step, p, data), weights), p.w))


def after_a_round(p, data):
    trained = rw.federated_mean(at_clients(step, p, data))
    return rw.federated_mean(at_clients(loss, trained, data))


def shared_work(p, data):
    doubled = rw.federated_map(lambda w: 2 * w, rw.federated_broadcast(p.w))
    count = rw.federated_max(rw.federated_map(np.sum, data))
    return rw.federated_sum(rw.federated_map(np.prod, doubled)) + count


def second_derivative(p, data):
    return rw.federated_map(lambda slopes: np.sum(slopes["w"] ** 2), rw.grad(mean_loss)(p, data))


@pytest.mark.parametrize(
    ("f", "exchanges"),
    [
        (mean_loss, 1),
        (personalised, 1),
        (of_two_scalars, 1),
        (learned_weights, 1),
        (linear_in_a_vector, 1),
        (after_a_round, 3),
        (shared_work, 1),
        (second_derivative, 2),
    ],
)
def test_gradients_match_central_differences_in_the_fewest_exchanges(f, exchanges):
    computation = rw.federated_computation(f, *TYPES)
    both = rw.compile(rw.value_and_grad(computation))
    value, slopes = both(POINT, DATA)
    assert value == pytest.approx(rw.interpret(computation, POINT, DATA))
    for name, x in POINT.items():
        direction = np.random.default_rng(1).normal(size=x.shape)
        ends = [rw.interpret(computation, POINT | {name: x + s * direction}, DATA) for s in (1e-6, -1e-6)]
        assert np.sum(slopes[name] * direction) == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6, abs=1e-8)
    assert len(both.stages) == exchanges


def test_inside_a_computation_with_aux_sequences_and_unplaced_values():
    scalar, batches = rw.FederatedType(np.float32, rw.SERVER), rw.FederatedType(rw.SequenceType(np.float32), rw.CLIENTS)

    @rw.federated_computation(scalar, scalar, batches, np.float32)
    def slopes(a, b, data, scale):
        def f(pair):
            def work(pair, xs):
                return rw.sequence_reduce(xs, 0.0, lambda total, x: total + scale * pair["a"] * x), pair["b"]

            total, echo = at_clients(work, pair, data)
            return rw.federated_sum(total) + rw.stop_gradient(rw.federated_max(total)), echo

        return rw.grad(f, has_aux=True)({"a": a, "b": b})

    assert slopes(2, 5, [[1, 2], [], [4]], 10) == ({"a": 70, "b": 0}, [5, 5, 5])


@pytest.mark.parametrize(
    ("f", "argnums", "message"),
    [
        (
            lambda p, data: rw.federated_max(at_clients(loss, p.w, data)),
            0,
            "cannot differentiate through federated_max",
        ),
        (lambda p, data: at_clients(loss, p.w, data), 0, "needs a float scalar at the server"),
        (mean_loss, 1, "floats at the server, but argument 1"),
    ],
)
def test_misuse_is_explained(f, argnums, message):
    with pytest.raises(TypeError, match=message):
        rw.grad(rw.federated_computation(f, *TYPES), argnums)
