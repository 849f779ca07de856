"""NumPy's functions on traced tensors, by family. Importing a family registers it."""

from rewriter.tracing.numpy_api import elementwise

__all__ = ["elementwise"]
