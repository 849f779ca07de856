"""Client work as machine code, through llvmlite, Numba's LLVM. One client runs at a time, in the cache."""
