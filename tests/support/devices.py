"""The devices that tests run on, as parameters with their marks."""

import pytest

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# Both of these run a C compiler on every kernel.
OPENCL = pytest.param("opencl", marks=pytest.mark.slow)
HOST_CPP = pytest.param("host", marks=pytest.mark.slow)

GPUS = ["simulator", OPENCL, CUDA]
