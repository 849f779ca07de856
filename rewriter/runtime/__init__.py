"""Running terms: the interpreter, the vectorised runtime and Dask."""
