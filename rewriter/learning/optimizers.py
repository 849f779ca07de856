"""Optimisers, for the clients or the server, and schedules for their rates."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rewriter.learning.checks import number, positive, whole
from rewriter.learning.trees import in_dtype_of, tree_map, zeros_like

Schedule: TypeAlias = Callable[[Any], Any]


class Optimizer(NamedTuple):
    """`init(weights)` gives a state, and `update(weights, gradients, state, round)` the next weights and state."""

    init: Callable[[Any], Any]
    update: Callable[[Any, Any, Any, Any], tuple[Any, Any]]


def _descending(rate: float | Schedule, init: Callable[[Any], Any], direct: Callable[[Any, Any], Any]) -> Optimizer:
    """`direct(gradients, state)` gives the direction to step against, and the next state."""
    fixed = None if callable(rate) else number("rate", rate)

    def update(weights: Any, gradients: Any, state: Any, round: Any) -> tuple[Any, Any]:
        now = rate(round) if callable(rate) else fixed
        direction, state = direct(gradients, state)
        return tree_map(lambda w, g: w - in_dtype_of(w, now) * g.astype(w.dtype), weights, direction), state

    return Optimizer(init, update)


def sgd(rate: float | Schedule, momentum: float = 0.0, *, nesterov: bool = False) -> Optimizer:
    """Gradient descent. `rate` is a number, or a function of the round's number, which counts from 0."""
    momentum = number("momentum", momentum, below=1)
    if not momentum:
        return _descending(rate, lambda weights: (), lambda gradients, state: (gradients, state))

    def direct(gradients: Any, velocity: Any) -> tuple[Any, Any]:
        velocity = tree_map(lambda v, g: momentum * v + g, velocity, gradients)
        return tree_map(lambda v, g: momentum * v + g, velocity, gradients) if nesterov else velocity, velocity

    return _descending(rate, zeros_like, direct)


class _Moments(NamedTuple):
    steps: Any
    first: Any
    second: Any


def _filled(weights: Any, value: float) -> Any:
    """In float16, the squares of ordinary gradients would be 0."""
    return tree_map(lambda w: np.full_like(w, value, np.promote_types(w.dtype, np.float32)), weights)


def _with_moments(
    rate: float | Schedule, beta1: float, beta2: float, epsilon: float, initial: float, second: Callable[..., Any]
) -> Optimizer:
    beta1, beta2 = number("beta1", beta1, below=1), number("beta2", beta2, below=1)
    epsilon, initial = positive("epsilon", epsilon), number("initial", initial)

    def direct(gradients: Any, before: _Moments) -> tuple[Any, _Moments]:
        now = _Moments(
            before.steps + 1,
            tree_map(lambda m, g: beta1 * m + (1 - beta1) * g.astype(m.dtype), before.first, gradients),
            tree_map(lambda v, g: second(v, np.square(g.astype(v.dtype)), 1 - beta2), before.second, gradients),
        )
        bias1, bias2 = 1 - beta1**now.steps, 1 - beta2**now.steps

        def direction(m: Any, v: Any) -> Any:
            return m / in_dtype_of(m, bias1) / (np.sqrt(v / in_dtype_of(v, bias2)) + epsilon)

        return tree_map(direction, now.first, now.second), now

    return _descending(rate, lambda w: _Moments(np.int64(0), _filled(w, 0), _filled(w, initial)), direct)


def adam(rate: float | Schedule, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8) -> Optimizer:
    """Adam (Kingma and Ba, 2015), as PyTorch has it."""
    return _with_moments(rate, beta1, beta2, epsilon, 0, lambda v, square, pace: v + pace * (square - v))


def yogi(
    rate: float | Schedule, beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-3, initial: float = 1e-6
) -> Optimizer:
    """Yogi (Zaheer et al., 2018): Adam, with a second moment that starts at `initial` and moves by addition."""
    return _with_moments(
        rate, beta1, beta2, epsilon, initial, lambda v, square, pace: v + pace * np.sign(square - v) * square
    )


def adagrad(rate: float | Schedule, epsilon: float = 1e-10, initial: float = 0.0) -> Optimizer:
    """Adagrad (Duchi et al., 2011), as PyTorch has it. The sum of squares starts at `initial`."""
    epsilon, initial = positive("epsilon", epsilon), number("initial", initial)

    def direct(gradients: Any, squares: Any) -> tuple[Any, Any]:
        squares = tree_map(lambda v, g: v + np.square(g.astype(v.dtype)), squares, gradients)
        return tree_map(lambda v, g: g / (np.sqrt(v) + epsilon), squares, gradients), squares

    return _descending(rate, lambda weights: _filled(weights, initial), direct)


def exponential_decay(rate: float, factor: float, every: int = 1) -> Schedule:
    """`rate`, multiplied by `factor` after each `every` rounds."""
    rate, factor, every = number("rate", rate), positive("factor", factor), whole("every", every)
    return lambda round: rate * factor ** (round // every)


def cosine_decay(rate: float, rounds: int, warm_up: int = 0) -> Schedule:
    """Rises evenly to `rate` over `warm_up` rounds, then falls along a cosine to 0 at round `rounds`."""
    rate, warm_up = number("rate", rate), whole("warm_up", warm_up, 0)
    rounds = whole("rounds", rounds, warm_up + 1)

    def schedule(round: Any) -> Any:
        fallen = np.clip((round - warm_up) / (rounds - warm_up), 0, 1)
        return rate * np.minimum((round + 1) / (warm_up + 1), (1 + np.cos(np.pi * fallen)) / 2)

    return schedule
