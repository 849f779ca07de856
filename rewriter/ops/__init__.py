"""Tensor operations, by family. Importing a family adds its records to `OPS`."""

from rewriter.ops import arithmetic, conversions, logic, shapes, transcendental  # noqa: F401
from rewriter.ops.record import OPS, Array, Attribute, Op, Shape, Spec, Tolerance

__all__ = ["OPS", "Array", "Attribute", "Op", "Shape", "Spec", "Tolerance"]
