"""Python and NumPy to terms."""
