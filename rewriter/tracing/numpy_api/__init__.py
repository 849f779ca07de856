"""NumPy's functions on traced tensors, by family. Importing a family registers it."""

from rewriter.tracing.numpy_api import (
    decompositions,
    elementwise,
    indexing,
    joining,
    linear_algebra,
    reductions,
    sets,
    shapes,
    sorting,
    special,
    updating,
)

__all__ = [
    "decompositions",
    "elementwise",
    "indexing",
    "joining",
    "linear_algebra",
    "reductions",
    "sets",
    "shapes",
    "sorting",
    "special",
    "updating",
]
