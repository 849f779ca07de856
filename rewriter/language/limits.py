"""The limits of size and nesting, past which a program is refused."""

MAX_TYPE_DEPTH = 64
MAX_TYPE_SIZE = 1_000_000
MAX_RANK = 32
MAX_TERMS = 5_000_000

# Functions that use functions that use functions, and so on.
MAX_CALL_DEPTH = 10_000

# The e-graph: its rows, and its rounds of rules. A level of calls within calls takes one round.
MAX_NODES = 4_000_000
MAX_ROUNDS = 12_000


class LimitError(ValueError):
    """A program, type or file is larger or deeper than a stated limit."""
