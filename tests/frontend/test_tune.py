"""`jitted.tune`, and the plans that it chooses among."""

import subprocess
import sys

import numpy as np
import pytest

import treadle
from treadle import te
from treadle.errors import ArgumentError, TuningError
from treadle.frontend import tuning


def layer(x, w, gain):
    return te.max(x @ w * gain, 0)


@pytest.fixture
def arrays(rng):
    return rng.standard_normal((45, 70), "float32"), rng.standard_normal((70, 53), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_plans_are_timed_and_the_answer_stays(arrays, dynamic, capsys):
    (x, w), jitted = arrays, treadle.jit(layer, dynamic=dynamic)
    tuned = jitted.tune(x, w, 0.5, trials=3)
    assert tuned.plan in range(3) and 0 < tuned.seconds <= tuned.untuned_seconds < np.inf
    assert "3/3" in "".join(capsys.readouterr())
    np.testing.assert_allclose(jitted(x, w, 2.0), np.maximum(x @ w * 2, 0), atol=1e-4)
    assert jitted.compilations == 1


@pytest.mark.slow
def test_a_later_process_uses_the_winner(arrays, monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "fastest_plan", lambda *_: tuning.Tuned(2, 1.0, 2.0))
    jitted = treadle.jit(layer)
    before = jitted.schedule(*arrays, 0.5)
    jitted(*arrays, 0.5)
    jitted.tune(*arrays, 0.5)
    assert (after := jitted.schedule(*arrays, 0.5)) != before
    code = """
import numpy as np, sys, treadle
from treadle import te
def layer(x, w, gain):
    return te.max(x @ w * gain, 0)
arrays = np.ones((45, 70), "float32"), np.ones((70, 53), "float32"), 0.5
assert (treadle.jit(layer)(*arrays) == 35).all() and "treadle.autoscheduler" not in sys.modules
print(treadle.jit(layer).schedule(*arrays), end="")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == after


def test_bad_requests(arrays):
    x, w = arrays
    with pytest.raises(ArgumentError, match="w of layer is not contiguous"):
        treadle.jit(layer).tune(x, np.asfortranarray(w), 0.5)
    with pytest.raises(TuningError, match="trials"):
        treadle.jit(layer).tune(x, w, 0.5, trials=0)
