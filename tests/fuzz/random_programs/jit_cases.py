"""One `jit` case. Its script runs alone from `tests/`."""

import random

from .cases import Outcome, recording
from .formulas import draw_formula
from .gpu_cases import gpu_flags

SHARE_PRINTED = 0.15
PRELUDE = """\
import treadle
from fuzz.random_programs.formula_checks import array, check, check_on, check_script
from treadle import te
"""


def _run(seed, log, flags, opening):
    with recording(seed, log, ["--jit", *flags]) as script:
        source, calls = draw_formula(rng := random.Random(seed))
        script.run(PRELUDE)
        script.run(source + "\n")
        for arguments in calls:
            script.run(f"{opening}f, {', '.join(arguments)})")
        if not flags and rng.random() < SHARE_PRINTED:
            given = [each for each in calls[-1] if not each.startswith("out=")]
            script.run(f"check_script(f, {', '.join(given)})")
        return Outcome(None, script.text)


def run_jit_case(seed, log=None):
    return _run(seed, log, [], "check(")


def run_gpu_jit_case(seed, log=None, *, opencl=False, nvrtc=False):
    device = "treadle.opencl(0)" if opencl else "treadle.simulator()"
    return _run(seed, log, gpu_flags(opencl, nvrtc), f"check_on({device}, ")
