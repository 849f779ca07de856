"""The coarse operations of neural networks. Each has its derivative as further operations, for a library to run."""

from rewriter.ops.networks import activations, normalisation, recurrence, windows  # noqa: F401
