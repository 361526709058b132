"""Wraps compiled kernels in a C library that needs no Python."""
