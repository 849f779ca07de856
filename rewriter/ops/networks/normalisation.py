"""What layer, batch, group and instance normalisation share: `(x - mean) / sqrt(variance + epsilon)` over axes."""

import math

from rewriter.ops import mapping
from rewriter.ops.builders import Builder, Symbol
from rewriter.ops.checks import check_rank, same_shape, wide_float
from rewriter.ops.formulas import define_formula
from rewriter.ops.record import OPS, Spec

_Axes = tuple[int, ...]


def _spec(x: Spec, epsilon: Spec, *, axes: _Axes) -> Spec:
    check_rank("epsilon", epsilon, 0)
    OPS["sum"].infer(Spec(wide_float(x, epsilon), x.shape), axes=axes, keepdims=True)
    return x


def _mean(b: Builder, x: Symbol, axes: _Axes) -> Symbol:
    known = math.prod(size for axis in axes if (size := x.shape[axis]) is not None)
    unknown = (b.size(x, axis).astype(x.dtype) for axis in axes if x.shape[axis] is None)
    return b.sum(x, axes=axes, keepdims=True) / math.prod(unknown, start=b.constant(known, x.dtype))


def _parts(b: Builder, x: Symbol, epsilon: Symbol, axes: _Axes) -> tuple[Symbol, Symbol]:
    """The result, and the reciprocal of the deviation."""
    centred = x - _mean(b, x, axes)
    scale = 1 / b.sqrt(_mean(b, centred * centred, axes) + epsilon)
    return centred * scale, scale


def _derivative(b: Builder, g: Symbol, y: Symbol, x: Symbol, epsilon: Symbol, *, axes: _Axes) -> list[Symbol]:
    by_epsilon = b.sum_as(g * y * b.square(_parts(b, x, epsilon, axes)[1]), epsilon) * -0.5
    return [b.standardize_gradient(g, x, epsilon, axes=axes), by_epsilon]


def _gradient(b: Builder, g: Symbol, x: Symbol, epsilon: Symbol, *, axes: _Axes) -> Symbol:
    y, scale = _parts(b, x, epsilon, axes)
    return (g - _mean(b, g, axes) - y * _mean(b, g * y, axes)) * scale


define_formula(
    "standardize",
    _spec,
    lambda b, x, epsilon, axes: _parts(b, x, epsilon, axes)[0],
    derivative=_derivative,
    cost=lambda y, *operands, axes: 5 * math.prod(y),
    fresh=True,
    mapped=mapping.stacking(1),
)
define_formula(
    "standardize_gradient",
    lambda g, x, epsilon, *, axes: _spec(Spec(wide_float(g, x), same_shape(g, x)), epsilon, axes=axes),
    _gradient,
    cost=lambda y, *operands, axes: 12 * math.prod(y),
    fresh=True,
    mapped=mapping.stacking(2),
)
