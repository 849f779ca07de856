"""Exponentials, logarithms, and circular and hyperbolic functions of floats."""

import math
from functools import partial

import numpy as np

from rewriter.ops.checks import FLOAT
from rewriter.ops.elementwise import define_elementwise
from rewriter.ops.record import Tolerance

_LN2, _LN10 = math.log(2), math.log(10)
_function = partial(define_elementwise, kinds=FLOAT, tolerance=Tolerance.FUNCTION)

_function(np.exp, derivative=lambda b, g, y, x: g * y)
_function(np.exp2, derivative=lambda b, g, y, x: g * _LN2 * y)
_function(np.expm1, derivative=lambda b, g, y, x: g * b.exp(x))
_function(np.log, derivative=lambda b, g, y, x: g / x)
_function(np.log2, derivative=lambda b, g, y, x: g / _LN2 / x)
_function(np.log10, derivative=lambda b, g, y, x: g / _LN10 / x)
_function(np.log1p, derivative=lambda b, g, y, x: g / (1 + x))
_function(np.logaddexp, derivative=lambda b, g, y, p, q: (g * b.exp(p - y), g * b.exp(q - y)))
_function(np.cbrt, derivative=lambda b, g, y, x: g / 3 / (y * y))
_function(np.hypot, derivative=lambda b, g, y, p, q: (g * (p / y), g * (q / y)))

_function(np.sin, derivative=lambda b, g, y, x: g * b.cos(x))
_function(np.cos, derivative=lambda b, g, y, x: -g * b.sin(x))
_function(np.tan, derivative=lambda b, g, y, x: g * (1 + y * y))
_function(np.arcsin, derivative=lambda b, g, y, x: g / b.sqrt((1 - x) * (1 + x)))
_function(np.arccos, derivative=lambda b, g, y, x: -g / b.sqrt((1 - x) * (1 + x)))
_function(np.arctan, derivative=lambda b, g, y, x: g / (1 + x * x))
_function(np.arctan2, derivative=lambda b, g, y, p, q: (g * q / (p * p + q * q), -g * p / (p * p + q * q)))

_function(np.sinh, derivative=lambda b, g, y, x: g * b.cosh(x))
_function(np.cosh, derivative=lambda b, g, y, x: g * b.sinh(x))
_function(np.tanh, derivative=lambda b, g, y, x: g * (1 - y * y))
_function(np.arcsinh, derivative=lambda b, g, y, x: g / b.hypot(x, 1))
_function(np.arccosh, derivative=lambda b, g, y, x: g / (b.sqrt(x - 1) * b.sqrt(x + 1)))
_function(np.arctanh, derivative=lambda b, g, y, x: g / ((1 - x) * (1 + x)))
