"""The fast path: a canonical form, run for a block of clients at a time."""
