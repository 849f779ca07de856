"""Running terms: the interpreter, the vectorised runtime and Dask."""

from rewriter.runtime.executable import Executable
from rewriter.runtime.interpreting import interpret
from rewriter.runtime.settings import local_runtime
from rewriter.runtime.sources import Shards, Stacked

__all__ = ["Executable", "Shards", "Stacked", "interpret", "local_runtime"]
