"""Code generation for the GPU simulator: CPU code that runs and checks one thread at a time."""
