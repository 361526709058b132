import numpy as np
import pytest

import treadle
from treadle.lowering import pipeline
from treadle.target import Caches

pipeline.check_every_pass = True


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture
def tiny_caches(monkeypatch):
    """Makes the compiler treat small arrays as it treats those that overflow the caches."""
    monkeypatch.setattr(pipeline, "host_caches", lambda: Caches(private=256, shared=2048))


@pytest.fixture(params=["simulator", "opencl", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    """A target, and a device that runs it."""
    if request.param == "opencl":
        return "opencl", treadle.opencl(0)
    if request.param == "simulator":
        return "cuda", treadle.simulator()
    if not treadle.cuda(0).exist:
        pytest.skip("there is no CUDA card")
    return "cuda", treadle.cuda(0)
