"""Every other file in this folder is a script that compares its kernel with NumPy."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPTS = sorted(set(Path(__file__).parent.glob("[a-z]*.py")) - {Path(__file__)})


# The schedules ask for much that the compiler declines with a warning.
@pytest.mark.filterwarnings("ignore::treadle.errors.TreadleWarning")
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_rare_schedule_keeps_its_answer(script):
    runpy.run_path(str(script))
