"""Types, terms and their notation."""

from rewriter.language.printing import format_term
from rewriter.language.terms import Term

Term.printer = format_term
