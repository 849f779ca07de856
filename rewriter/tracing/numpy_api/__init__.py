"""NumPy's functions on traced tensors, by family. Importing a family registers it."""

from rewriter.tracing.numpy_api import (
    elementwise,
    indexing,
    joining,
    linear_algebra,
    reductions,
    sets,
    shapes,
    sorting,
    updating,
)

__all__ = [
    "elementwise",
    "indexing",
    "joining",
    "linear_algebra",
    "reductions",
    "sets",
    "shapes",
    "sorting",
    "updating",
]
