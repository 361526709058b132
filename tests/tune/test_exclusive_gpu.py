"""Tuning on a GPU that admits one process at a time."""

import fcntl

import pytest
from support.gpu import spread
from support.mock_graphs import KERNEL_SECONDS
from support.mock_scenarios import ExclusiveGpu
from support.tuning import grid, increment, knob

from treadle import tune
from treadle.errors import TuningError

pytestmark = pytest.mark.usefixtures("own_locks")


@pytest.fixture
def task(driver_stub, tmp_path):
    def on_gpu(_=ExclusiveGpu(driver_stub, tmp_path / "gpu")):  # noqa: B008
        s, (x, y) = increment()
        spread(s[y], y.op.axis[0], knob("threads", [1, 2, 4, 8]))
        return s, [x, y]

    return tune.create(tune.template("on_gpu")(on_gpu), (), "cuda -arch=sm_86")


def test_the_workers_take_turns_and_get_the_gpus_own_times(task):
    results = grid(task, jobs=3, min_repeat_ms=0)
    assert [each.error_no for each in results] == [0] * 4
    assert [each.seconds for each in results] == pytest.approx([KERNEL_SECONDS] * 4, 1e-3)


def test_a_gpu_that_another_process_has_ends_the_search_with_no_trial(task, tmp_path):
    with open(tmp_path / "gpu", "w") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        with pytest.raises(TuningError, match=r"(?s)DEVICE_UNAVAILABLE.*compute mode"):
            tune.GridSearchTuner(task).tune(4, log=tmp_path / "log")
    assert not (tmp_path / "log").exists() or not (tmp_path / "log").read_text()
