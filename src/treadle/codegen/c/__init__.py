"""CUDA, OpenCL and C source: one printer, and a thin dialect for each language."""
