"""Client work as machine code, through the LLVM that comes with Numba. One client runs at a time, in the cache."""
