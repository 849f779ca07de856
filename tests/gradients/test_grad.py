"""`rw.grad` as users call it: containers, closures, control flow, models, and refusals."""

import collections

import numpy as np
import pytest

import rewriter as rw
from rewriter.language.terms import Operation, subterms

RANDOM = np.random.default_rng(0)
MATRIX, ROWS = RANDOM.normal(size=(3, 3)), RANDOM.normal(size=(4, 3))
VECTOR, UNKNOWN = (np.float64, [3]), (np.float64, [None])
STEP = 1e-6


def differences(function, x):
    units = np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(function(x + STEP * u) - function(x - STEP * u)) / (2 * STEP) for u in units], x.shape)


def assert_differentiates(loss, x, *others, types=None):
    """First and second derivatives, from the interpreter and from the compiled program."""
    types = types or [(each.dtype, each.shape) for each in (x, *others)]
    for f in (loss, lambda x, *others: np.sum(np.sin(rw.grad(loss)(x, *others)))):
        value, gradient = (rw.local_computation(g, *types) for g in (f, rw.grad(f)))
        wanted = differences(lambda x, value=value: rw.interpret(value, x, *others), x)
        for got in (rw.interpret(gradient, x, *others), gradient(x, *others)):
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7, strict=True)


def test_gradient_comes_in_the_arguments_containers():
    Layer = collections.namedtuple("Layer", "w b")
    model = {"layer": Layer(np.float32([1, 2]), np.float32(3)), "unused": [np.float64([4])]}
    got = rw.grad(lambda m, x: m["layer"].w @ x * m["layer"].b)(model, np.float32([5, 6]))
    assert type(got["layer"]) is Layer and type(got["unused"]) is list
    assert (got["layer"].w.tolist(), got["layer"].b, got["unused"][0].tolist()) == ([15, 18], 17, [0])
    assert (got["layer"].w.dtype, got["unused"][0].dtype) == (np.float32, np.float64)


def test_argnums_aux_and_keywords():
    def f(x, y, scale=1.0):
        return scale * x * y**2, {"count": np.int32(7), "x": x}

    assert rw.grad(f, 1, has_aux=True)(2.0, 3.0) == (12, {"count": 7, "x": 2})
    assert rw.value_and_grad(f, (-1, 0), has_aux=True)(2.0, y=3.0) == ((18, {"count": 7, "x": 2}), (12, 9))
    assert rw.value_and_grad(lambda x, *, scale: scale * x * x)(3.0, scale=2.0) == (18, 12)


def test_each_use_of_one_value_is_its_own_variable():
    @rw.local_computation(np.float32)
    def slopes(x):
        return rw.grad(lambda a, b: a * b * x)(x, x), rw.grad(lambda a: a * rw.grad(lambda b: a + b)(a))(x)

    assert slopes(3.0) == (9, 1)


def test_third_derivative():
    assert rw.grad(rw.grad(rw.grad(lambda x: x**4)))(2.0) == 48


def test_maps_over_clients_by_field_name():
    def loss(w, x):
        return w * w * x

    @rw.federated_computation(rw.FederatedType({"x": np.float32, "w": np.float32}, rw.CLIENTS))
    def total(data):
        return rw.federated_sum(rw.federated_map(rw.grad(loss), data))

    assert total([{"x": 1.0, "w": 2.0}, {"x": 3.0, "w": 4.0}]) == 28


def test_through_computations_closures_and_function_arguments():
    @rw.local_computation(rw.FunctionType(VECTOR, VECTOR), VECTOR)
    def twice(f, x):
        return f(f(x))

    layer = rw.local_computation(lambda v: np.tanh(MATRIX @ v), VECTOR)

    def loss(x):
        scaled = rw.local_computation(lambda v: layer(v) * x, VECTOR)
        return np.sum(twice(scaled, layer(x)))

    assert_differentiates(loss, ROWS[0])


def test_beside_a_function_whose_body_is_not_known():
    scalar = rw.FunctionType(np.float64, np.float64)

    @rw.local_computation(rw.FunctionType((scalar, np.float64), np.float64), np.float64)
    def slope(apply, x):
        return rw.grad(lambda w: w * rw.stop_gradient(apply(lambda v: v * w, w)))(x)

    assert slope(lambda f, v: f(f(v)), 2.0) == 8
    with pytest.raises(TypeError, match="a function whose body is not known"):
        rw.local_computation(lambda f, x: rw.grad(lambda w: f(w))(x), scalar, np.float64)


def test_through_generic_calls():
    text = "(x:float64 -> generic_multiply(generic_plus(<x,sin(x)>,<x,x>),x)[1])"
    program = rw.Computation(rw.parse(text))
    assert_differentiates(lambda x: program(x), np.array(0.7))


def test_work_that_two_branches_share_adds_no_nan_where_neither_is_taken():
    def loss(x):
        root = np.log(x) * np.sqrt(x)
        return rw.cond(x > 0, lambda: root, lambda: x) + rw.cond(x > 1, lambda: 2 * root, lambda: x)

    assert rw.grad(loss)(-1.0) == 2
    assert_differentiates(loss, np.array(3.0))


def test_through_a_parsed_program_with_blocks_and_shadowing():
    text = "(x:float64 -> (let y=multiply(x,x),f=(x:float64 -> multiply(x,y)),x=sin(y) in f(x)))"
    program = rw.Computation(rw.parse(text))
    assert_differentiates(lambda x: program(x), np.array(0.7))


def recurrent(w, rows):
    def step(state, row):
        hidden = np.tanh(np.exp(w / 4) @ state["hidden"] + row * w[0])
        return {"hidden": hidden, "older": state["hidden"], "n": state["n"] + 1}, (hidden * state["older"], state["n"])

    last, (outputs, _) = rw.scan(step, {"hidden": w[1], "older": w[2], "n": 0}, rows * w[0, 0])
    return np.sum(outputs**2) + last["older"][0] * last["n"]


@pytest.mark.parametrize(("length", "declared"), [(4, 4), (4, None), (0, None), (0, 0)])
def test_scan(length, declared):
    assert_differentiates(recurrent, MATRIX, ROWS[:length], types=[(np.float64, [3, 3]), (np.float64, [declared, 3])])


@pytest.mark.parametrize("length", [3, 0])
def test_scan_with_no_size_known(length):
    def loss(rows):
        last, products = rw.scan(lambda c, row: (np.sin(c) * row, c * row), np.sum(rows, 0), rows)
        return np.sum(last) + np.sum(products)

    assert_differentiates(loss, ROWS[:length], types=[(np.float64, [None, None])])


@pytest.mark.parametrize("start", [0, 1])
def test_loops_and_branches_inside_each_other(start):
    def loss(x):
        def inner(c, row):
            return rw.cond(row[0] > 0, lambda: np.sin(c * x), lambda: c + row * x[0]), ()

        def outer(c, _):
            return rw.cond(x[0] > 0, lambda: rw.scan(inner, c, ROWS)[0], lambda: c * c), ()

        return np.sum(rw.scan(outer, x, length=2)[0])

    assert_differentiates(loss, ROWS[start])


def test_a_branch_not_taken_adds_no_nan_and_no_failure():
    def loss(x, i):
        return rw.cond(x[0] > 0, lambda: np.sqrt(x[0]) * x[i], lambda: 2 * x[1])

    assert rw.grad(loss)(np.float32([-1, 1]), 9).tolist() == [0, 2]
    assert rw.grad(loss)(np.float32([4, 1]), 1).tolist() == [0.25, 2]


def test_a_loop_with_no_steps_adds_no_nan():
    gradient = rw.grad(lambda w, xs: rw.scan(lambda c, x: (c + x * np.sqrt(w), ()), w, xs)[0])
    assert rw.local_computation(gradient, np.float64, UNKNOWN)(-1.0, np.zeros(0)) == 1


def test_a_carry_that_the_loss_ignores_adds_no_nan():
    def loss(w):
        return rw.scan(lambda c, _: ((c[0] * w, c[1] + np.sqrt(w - w)), ()), (w, w), length=2)[0][0]

    assert rw.grad(loss)(2.0) == 12


@pytest.mark.parametrize("sizes", [(2, 1, 3), ()])
def test_folds_over_a_clients_batches(sizes):
    def loss(w, batches):
        losses = rw.sequence_map(lambda batch: np.mean((batch @ w) ** 2), batches)
        folded = rw.sequence_reduce(batches, w, lambda state, batch: np.tanh(state + batch.sum(0) * w))
        return rw.sequence_sum(losses) + rw.sequence_reduce(losses, w[0], lambda s, x: s * x) + np.sum(folded)

    types = [VECTOR, rw.SequenceType((np.float64, [None, 3]))]
    assert_differentiates(loss, MATRIX[0], [ROWS[:size] for size in sizes], types=types)


def test_convolution_pooling_embedding_and_cross_entropy():
    tokens, labels = RANDOM.integers(0, 4, (2, 6)), np.array([2, 0])

    def loss(table, tokens, labels):
        padded = np.pad(table[tokens], ((0, 0), (1, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, 3, axis=1)
        features = np.maximum(np.einsum("ntcw,cw,co->nto", windows, table[:3], MATRIX), 0)
        logits = features.max(1) + features.mean(1)
        return np.mean(rw.logsumexp(logits, 1) - np.take_along_axis(logits, labels[:, None], 1)[:, 0])

    types = [(np.float64, [4, 3]), (np.int64, [None, 6]), (np.int64, [None])]
    assert_differentiates(loss, ROWS, tokens, labels, types=types)


@pytest.mark.parametrize(
    ("loss", "x", "wanted"),
    [
        (lambda x: np.sum(np.maximum(x, 0)), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))), [0], [0.5]),
        (np.max, [1, 2, 2], [0, 0.5, 0.5]),
        (np.prod, [2, 0, 3], [0, 6, 0]),
        (lambda x: np.sum(x ** np.float32([0, 1, 2, 3])), [0, 0, 0, -2], [0, 1, 0, 12]),
        (rw.logsumexp, [1000, 1000, -np.inf], [0.5, 0.5, 0]),
        (lambda x: np.sum(x * rw.stop_gradient(x) + np.floor(x) + x.astype(np.int32)), [1.5], [1.5]),
        (lambda x: np.sum(x.astype(np.float64) ** 2), [3], [6]),
        (lambda x: 1.0, [3], [0]),
    ],
)
def test_values_at_kinks_and_edges(loss, x, wanted):
    np.testing.assert_array_equal(rw.grad(loss)(np.float32(x)), np.float32(wanted), strict=True)


def test_cross_entropy_costs_one_exp_and_no_log():
    def loss(w, x, y):
        return np.mean(rw.logsumexp(x @ w, 1) - np.sum(x @ w * y, 1))

    compiled = rw.compile(rw.local_computation(rw.grad(loss), *[(np.float32, s) for s in ([6, 3], [5, 6], [5, 3])]))
    counts = collections.Counter(term.op.name for term in subterms(compiled.term) if isinstance(term, Operation))
    assert (counts["matmul"], counts["exp"], counts["log"], counts["equal"]) == (2, 1, 0, 0)


def test_a_deep_shared_program_takes_no_recursion():
    def loss(x):
        for _ in range(1500):
            x = (x + x) / 2
        return x

    assert rw.interpret(rw.local_computation(rw.grad(loss), np.float32), 3.0) == 1


def test_a_chain_of_branches_does_not_double_at_each_link():
    def loss(x, n):
        for i in range(40):
            x = rw.cond(n > i, lambda x: x * 2, lambda x: x + 1, x)
        return x

    gradient = rw.local_computation(rw.grad(loss), np.float32, np.int32)
    assert len(subterms(gradient.term)) < 2000
    assert gradient(1.0, 5) == 32


def doubling(x):
    return rw.while_loop(lambda s: s < 10, lambda s: 2 * s, x)


def opaque(x):
    return 2 * x


@pytest.mark.parametrize(("block", "name"), [(doubling, "while_loop"), (rw.foreign(opaque, float, float), "opaque")])
def test_refuses_only_what_the_gradient_must_pass_through(block, name):
    with pytest.raises(TypeError, match=f"cannot differentiate through .*{name}"):
        rw.grad(lambda x: block(x))(6.0)
    assert rw.grad(lambda x: x * rw.stop_gradient(block(x)))(6.0) == 12
    assert rw.grad(lambda x, y: x * block(y))(1.0, 6.0) == 12
    assert rw.grad(lambda x: (x, block(x)), has_aux=True)(6.0) == (1, 12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rw.grad(lambda x: x)(np.ones(2)), r"needs a float scalar, but <lambda> returns float64\[2\]"),
        (lambda: rw.grad(lambda x: (x, x))(1.0), "pass has_aux=True"),
        (lambda: rw.grad(lambda x: x, has_aux=True)(1.0), "needs a pair"),
        (lambda: rw.grad(lambda x: x > 0)(1.0), "returns bool"),
        (lambda: rw.grad(lambda x: None)(1.0), "returns None"),
        (lambda: rw.grad(lambda x: x * 1.0)(1), "argument 0 is int32"),
        (lambda: rw.grad(lambda x: x, 1)(1.0), "number of positional arguments is 1"),
        (lambda: rw.grad(lambda x: x, (0, -1))(1.0), "twice"),
        (lambda: rw.grad(lambda x: x, "x"), "`argnums` must be"),
        (lambda: rw.grad(3), "must be a function"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_compiling_keeps_stop_gradient():
    f = rw.local_computation(lambda x: x * rw.stop_gradient(x), np.float32)
    assert rw.grad(rw.compile(f))(3.0) == rw.grad(f)(3.0) == 3
