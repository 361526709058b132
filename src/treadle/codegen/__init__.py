"""Code generation: LLVM IR, CUDA, OpenCL and C from lowered functions."""
