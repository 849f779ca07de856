"""Runs any routine, on NumPy, for a block of clients at a time."""
