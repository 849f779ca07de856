"""Types, terms and their notation."""

from rewriter.language import printing  # noqa: F401 (it provides terms with their text)
