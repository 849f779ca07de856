"""Comparisons, tests, bit operations, and what a condition decides."""

from functools import partial

import numpy as np

from rewriter.ops.batching import align
from rewriter.ops.checks import ANY, BITS, BOOL, FLOAT, INTEGER, REAL, broadcast, check_kind, common_dtype
from rewriter.ops.elementwise import define_elementwise, unbroadcast
from rewriter.ops.record import Array, Spec, define

_test = partial(define_elementwise, result=BOOL)
_test(np.equal, ANY)
_test(np.not_equal, ANY)
_test(np.less, REAL)
_test(np.less_equal, REAL)
_test(np.greater, REAL)
_test(np.greater_equal, REAL)
_test(np.isnan, REAL)
_test(np.isinf, REAL)
_test(np.isfinite, REAL)
# A NaN's sign is part of its payload, which no result may depend on.
_test(np.signbit, FLOAT, kernel=lambda x: np.signbit(x) & ~np.isnan(x))

define_elementwise(np.logical_and, "b")
define_elementwise(np.logical_or, "b")
define_elementwise(np.logical_xor, "b")
define_elementwise(np.logical_not, "b")
define_elementwise(np.bitwise_and, BITS)
define_elementwise(np.bitwise_or, BITS)
define_elementwise(np.bitwise_xor, BITS)
define_elementwise(np.invert, BITS)
define_elementwise(np.left_shift, INTEGER)
define_elementwise(np.right_shift, INTEGER)


def _where_spec(condition: Spec, p: Spec, q: Spec) -> Spec:
    check_kind("condition", condition, "b")
    return Spec(common_dtype(ANY, p, q), broadcast(condition.shape, p.shape, q.shape))


define(
    "where",
    _where_spec,
    np.where,
    lambda *arrays: np.where(*align(*arrays)),
    elementwise=True,
    derivative=lambda b, g, y, c, p, q: unbroadcast(b, (None, b.where(c, g, 0), b.where(c, 0, g)), (c, p, q)),
)


def _check_spec(x: Spec, condition: Spec, *, message: str) -> Spec:
    check_kind("condition", condition, "b")
    if not isinstance(message, str):
        raise TypeError(f"`message` must be a string, not {message!r}")
    return x


def _check(x: Array, condition: Array, *, message: str) -> Array:
    if not condition.all():
        raise ValueError(message)
    return x


define("check", _check_spec, _check, _check, can_fail=True, derivative=lambda b, g, y, x, condition, message: [g])
