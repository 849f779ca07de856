"""Programs as text and as files."""

from rewriter.language.parsing import parse

__all__ = ["parse"]
