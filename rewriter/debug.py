"""Looking inside traced work."""

from rewriter.tracing.debugging import print

__all__ = ["print"]
