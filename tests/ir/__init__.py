"""Tests of expressions, dtypes and the walkers of the IR."""
