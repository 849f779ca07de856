"""`rw.nn` against `torch.nn.functional`, on plain arrays and under `rw.grad`."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import rewriter as rw

LABELS = np.array([[2, 0, 4], [1, 4, 4]])
RECURRENT = [(5, 2, 3), (4, 3), (4, 4), (4,), (4,), (2, 4)]


def torch_layer(function):
    def run(x, w_ih, w_hh, b_ih, b_hh, *state):
        state = [part[None] for part in state]
        weights = [w_ih, w_hh, b_ih, b_hh]
        outputs, *last = function(x, state if state[1:] else state[0], weights, True, 1, 0, False, False, False)
        return outputs + last[-1]

    return run


def own_layer(function):
    def run(x, w_ih, w_hh, b_ih, b_hh, *state):
        outputs, last = function(x, w_ih, w_hh, b_ih, b_hh, state if state[1:] else state[0])
        return outputs + (last[1] if state[1:] else last)

    return run


def with_gates(count):
    return [RECURRENT[0], *[(count * shape[0], *shape[1:]) for shape in RECURRENT[1:5]], RECURRENT[5]]


CASES = {
    "relu": (rw.nn.relu, F.relu, [(4,)]),
    "gelu": (rw.nn.gelu, F.gelu, [(4,)]),
    "sigmoid": (rw.nn.sigmoid, F.sigmoid, [(4,)]),
    "softmax": (lambda x: rw.nn.softmax(x, 0), lambda x: x.softmax(0), [(3, 4)]),
    "log_softmax": (lambda x: rw.nn.log_softmax(x * 1e3), lambda x: (x * 1e3).log_softmax(1), [(3, 4)]),
    "cross_entropy": (
        lambda x: rw.nn.cross_entropy(x, LABELS, ignore_index=4, label_smoothing=0.2),
        lambda x: F.cross_entropy(x.mT, torch.tensor(LABELS), ignore_index=4, label_smoothing=0.2),
        [(2, 3, 5)],
    ),
    "embedding": (lambda w: rw.nn.embedding(LABELS, w), lambda w: w[LABELS], [(5, 2)]),
    "conv": (
        lambda *xs: rw.nn.conv(*xs, 2, (1, 0), 1, 2),
        lambda *xs: F.conv2d(*xs, 2, (1, 0), 1, 2),
        [(2, 4, 5, 6), (6, 2, 3, 2), (6,)],
    ),
    "conv_transpose": (rw.nn.conv_transpose, F.conv_transpose1d, [(2, 4, 5), (4, 2, 3), (2,)]),
    "max_pool": (lambda x: rw.nn.max_pool(x, 2), lambda x: F.max_pool2d(x, 2), [(2, 1, 5, 4)]),
    "avg_pool": (lambda x: rw.nn.avg_pool(x, 3, 2, 1), lambda x: F.avg_pool1d(x, 3, 2, 1), [(2, 1, 6)]),
    "layer_norm": (rw.nn.layer_norm, lambda x, *others: F.layer_norm(x, [4], *others), [(3, 4), (4,), (4,)]),
    "group_norm": (lambda x: rw.nn.group_norm(x, 2), lambda x: F.group_norm(x, 2), [(3, 4, 2)]),
    "batch_norm": (rw.nn.batch_norm, lambda x, *ys: F.batch_norm(x, None, None, *ys, True), [(3, 4, 2), (4,), (4,)]),
    "attention": (rw.nn.attention, F.scaled_dot_product_attention, [(2, 3, 4), (2, 5, 4), (2, 5, 2), (3, 5)]),
    "rnn": (own_layer(rw.nn.rnn), torch_layer(torch.rnn_tanh), with_gates(1)),
    "gru": (own_layer(rw.nn.gru), torch_layer(torch.gru), with_gates(3)),
    "lstm": (own_layer(rw.nn.lstm), torch_layer(torch.lstm), [*with_gates(4), (2, 4)]),
}


@pytest.mark.parametrize("name", sorted(set(rw.nn.__all__) - {"dropout"}))
def test_values_and_gradients_are_pytorchs(name):
    ours, theirs, shapes = CASES[name]
    arrays = [np.random.default_rng(i).normal(size=shape) for i, shape in enumerate(shapes)]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = theirs(*tensors)
    np.testing.assert_allclose(ours(*arrays), wanted.detach(), 1e-10, 1e-12)
    slopes = rw.grad(lambda xs: np.sin(ours(*xs)).sum())(tuple(arrays))
    for got, each in zip(slopes, torch.autograd.grad(wanted.sin().sum(), tensors), strict=True):
        np.testing.assert_allclose(got, each, 1e-8, 1e-10)


def test_relu_has_no_slope_at_zero_and_keeps_nan():
    x = np.float32([-1, 0, 2, np.nan])
    np.testing.assert_array_equal(rw.nn.relu(x), [0, 0, 2, np.nan])
    assert rw.grad(lambda x: rw.nn.relu(x).sum())(x).tolist() == [0, 0, 1, 1]


def test_dropout_keeps_the_mean():
    kept = rw.nn.dropout(rw.random.key(0), np.ones(4000, np.float32), 0.75)
    assert set(kept) == {0, 4} and kept.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rw.nn.cross_entropy(np.ones((2, 3)), np.array([0, -1])), ValueError, "not the number of a class"),
        (lambda: rw.nn.cross_entropy(np.ones((2, 3)), np.array([0, 3])), ValueError, "not the number of a class"),
        (lambda: rw.nn.cross_entropy(np.ones((2, 3)), np.array([0])), TypeError, "must agree"),
        (lambda: rw.nn.cross_entropy(np.ones((2, 3)), np.ones(2)), TypeError, "last axis"),
        (lambda: rw.nn.embedding(np.array([-1]), np.ones((2, 3))), ValueError, "negative"),
        (lambda: rw.nn.conv(np.ones((1, 3, 4)), np.ones((2, 2, 2))), TypeError, "channels"),
        (lambda: rw.nn.max_pool(np.ones((1, 3, 4)), 5), TypeError, "does not fit"),
        (lambda: rw.nn.lstm(np.ones((2, 1, 3)), np.ones((6, 3)), np.ones((6, 2))), TypeError, r"4 \* width"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
