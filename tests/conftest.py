import numpy as np
import pytest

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
