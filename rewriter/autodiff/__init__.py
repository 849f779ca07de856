"""Transformations of functions: reverse mode, and `vmap`."""
