import numpy as np
import pytest

from treadle.lowering import pipeline

pipeline.check_every_pass = True


@pytest.fixture
def rng():
    return np.random.default_rng(7)
