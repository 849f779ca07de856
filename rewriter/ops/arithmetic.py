"""Arithmetic, signs, rounding, and the smaller or larger of two. Integers wrap, and dividing one by 0 gives 0."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rewriter.ops.builders import Builder, Symbol
from rewriter.ops.checks import FLOAT, NUMBER, REAL
from rewriter.ops.elementwise import define_elementwise
from rewriter.ops.record import Array, Tolerance

define_elementwise(np.add, REAL, lambda b, g, y, p, q: (g, g))
define_elementwise(np.subtract, NUMBER, lambda b, g, y, p, q: (g, -g))
define_elementwise(np.multiply, REAL, lambda b, g, y, p, q: (g * q, g * p))
define_elementwise(np.divide, FLOAT, lambda b, g, y, p, q: (g / q, -(g / q * y)))
define_elementwise(np.negative, NUMBER, lambda b, g, y, x: -g)
define_elementwise(np.square, NUMBER, lambda b, g, y, x: g * 2 * x)
define_elementwise(np.sqrt, FLOAT, lambda b, g, y, x: g * 0.5 / y)
define_elementwise(np.floor_divide, NUMBER)
define_elementwise(np.remainder, NUMBER, lambda b, g, y, p, q: (g, -g * b.floor_divide(p, q)))
define_elementwise(np.fmod, NUMBER, lambda b, g, y, p, q: (g, -g * b.rint((p - y) / q)))


def _reciprocal(x: Array) -> Any:
    return np.reciprocal(x) if x.dtype.kind == "f" else x * (np.abs(x) == 1)


define_elementwise(np.reciprocal, NUMBER, lambda b, g, y, x: -g * y * y, kernel=_reciprocal)

# NumPy takes these shortcuts only when the exponent is a scalar. We always do, with the special values of C's pow.
_POWERS: dict[float, Callable[[Array], Any]] = {
    2.0: np.square,
    -1.0: np.reciprocal,
    0.5: lambda x: np.where(x == -np.inf, -x, np.sqrt(x) + 0),
}


def _power(x: Array, exponent: Array) -> Any:
    if x.dtype.kind != "f":
        return np.power(x, exponent)
    if exponent.size == 1 and exponent.ndim <= x.ndim and exponent.item() in _POWERS:
        return _POWERS[exponent.item()](x)
    result = np.power(x, exponent)
    for value, shortcut in _POWERS.items():
        if (chosen := exponent == value).any():
            result = np.where(chosen, shortcut(x), result)
    return result


def _power_derivative(b: Builder, g: Symbol, y: Symbol, x: Symbol, n: Symbol) -> tuple[Symbol, Symbol]:
    # The guards keep 0 * inf out of the slopes of x ** 0 and 0 ** n.
    lowered = b.where(b.equal(n, 0) & b.equal(x, 0), 1, n - 1)
    return g * n * b.power(x, lowered), g * y * b.log(b.where(b.equal(x, 0), 1, x))


define_elementwise(np.power, NUMBER, _power_derivative, kernel=_power, can_fail=True, tolerance=Tolerance.FUNCTION)

define_elementwise(np.absolute, REAL, lambda b, g, y, x: g * b.sign(x))
define_elementwise(np.sign, NUMBER)
define_elementwise(
    np.copysign,
    FLOAT,
    lambda b, g, y, p, q: (g * b.sign(p) * b.sign(y), None),
    # As in `signbit`, a NaN counts as positive.
    kernel=lambda p, q: np.copysign(p, np.where(np.isnan(q), 1, q)),
)


def _rounding(ufunc: np.ufunc, x: Array) -> Any:
    return ufunc(x) if x.dtype.kind == "f" else x


define_elementwise(np.floor, REAL, kernel=partial(_rounding, np.floor))
define_elementwise(np.ceil, REAL, kernel=partial(_rounding, np.ceil))
define_elementwise(np.trunc, REAL, kernel=partial(_rounding, np.trunc))
define_elementwise(np.rint, FLOAT)


def _choice_derivative(b: Builder, g: Symbol, y: Symbol, p: Symbol, q: Symbol) -> tuple[Symbol, Symbol]:
    """All to the operand that was chosen, and half to each in a tie."""

    def share(own: Symbol, other: Symbol) -> Symbol:
        halves = b.equal(own, y).astype(np.uint8) + b.not_equal(other, y).astype(np.uint8)
        return g * 0.5 * halves.astype(g.dtype)

    return share(p, q), share(q, p)


def _ordering_zeros(choose: np.ufunc, join_signs: np.ufunc, p: Array, q: Array) -> Any:
    """A tie of 0.0 with -0.0 goes by position, so choose both ways round and join the bits."""
    if p.dtype.kind != "f":
        return choose(p, q)
    bits = f"u{p.dtype.itemsize}"
    return join_signs(choose(p, q).view(bits), choose(q, p).view(bits)).view(p.dtype)


def _skipping_nan(choose: np.ufunc, p: Array, q: Array) -> Any:
    return np.where(np.isnan(p), q, np.where(np.isnan(q), p, choose(p, q)))


_choice = partial(define_elementwise, kinds=REAL, derivative=_choice_derivative)
_choice(np.minimum)
_choice(np.maximum)
_choice(np.minimum, name="least", kernel=partial(_ordering_zeros, np.minimum, np.bitwise_or))
_choice(np.maximum, name="greatest", kernel=partial(_ordering_zeros, np.maximum, np.bitwise_and))
_choice(np.fmin, kernel=partial(_skipping_nan, np.minimum))
_choice(np.fmax, kernel=partial(_skipping_nan, np.maximum))
