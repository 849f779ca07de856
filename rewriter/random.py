"""Random numbers from explicit keys, for simulation: the same key always gives the same numbers.

A key is a uint32[2]. Use each once, and `split` it for more. Everything here also works on plain arrays.
"""

from rewriter.tracing.random import KEY, client_keys, integers, key, normal, permutation, split, uniform

__all__ = ["KEY", "client_keys", "integers", "key", "normal", "permutation", "split", "uniform"]
