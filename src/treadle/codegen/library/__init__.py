"""What turns compiled kernels into a C library that needs no Python."""
