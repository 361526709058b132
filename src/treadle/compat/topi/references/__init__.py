"""`topi.testing`: reference implementations in NumPy, which share no formula with `oplib`."""
