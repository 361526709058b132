"""`treadle.jit`: from a Python function and a call's arrays to a kernel, through its caches."""
