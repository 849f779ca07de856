"""Running terms: the interpreter, the vectorised runtime and Dask."""

from rewriter.runtime.interpreting import interpret
from rewriter.runtime.sources import Shards, Stacked

__all__ = ["Shards", "Stacked", "interpret"]
