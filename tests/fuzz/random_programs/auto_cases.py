"""The random programs and scans, scheduled by `treadle.autoschedule`."""

import random

from .cases import Outcome, check_on_cpu, recording
from .declaration import declare
from .gpu_cases import PRELUDE, check_on_gpu, gpu_flags
from .programs import draw_program
from .scans import draw_scan
from .scripted import ScriptedPlan

SHARE_OF_SCANS = 0.15


class AutomaticPlan(ScriptedPlan):
    """No refusal is excused."""

    def limits_at_risk(self):
        return []


def _scheduled(rng, script, target):
    if rng.random() < SHARE_OF_SCANS:
        scan = draw_scan(rng)
        program, statements = scan.program, scan.statements()
    else:
        program = draw_program(rng)
        statements = declare(program)
    script.run("import treadle\nfrom treadle import te, tir\n")
    *declarations, _create_schedule = statements
    for statement in declarations:
        script.run(statement)
    names = ", ".join(argument.name for argument in program.arguments)
    script.run(f's, args = treadle.autoschedule([{names}], "{target}")')
    return AutomaticPlan(rng, program, script, target != "llvm"), program.arguments, program.calls


def run_auto_case(seed, log=None):
    with recording(seed, log, ["--auto"]) as script:
        rng = random.Random(seed)
        return Outcome(check_on_cpu(rng, script, *_scheduled(rng, script, "llvm")), script.text)


def run_gpu_auto_case(seed, log=None, *, opencl=False, nvrtc=False):
    with recording(seed, log, ["--auto", *gpu_flags(opencl, nvrtc)]) as script:
        script.run(PRELUDE)
        case = _scheduled(random.Random(seed), script, "opencl" if opencl else "cuda")
        return Outcome(check_on_gpu(script, *case, opencl, nvrtc), script.text)
