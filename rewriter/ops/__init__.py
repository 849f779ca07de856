"""Tensor operations, by family."""

from rewriter.ops.record import OPS, Array, Attribute, Op, Shape, Spec

__all__ = ["OPS", "Array", "Attribute", "Op", "Shape", "Spec"]
