"""One GPU case. Its script holds the calls and the comparisons too, so it runs alone."""

import random

from treadle.errors import LimitError, ScheduleError

from .cases import Outcome, recording, scheduled_program
from .gpu_schedules import draw_gpu_schedule
from .guarded import poison_for
from .language import Var
from .programs import draw_program

PRELUDE = """\
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from treadle.passes import pipeline

pipeline.check_every_pass = True
"""
SAVE_PTX = """\
with TemporaryDirectory() as folder:
    kernel.imported_modules[0].save(f"{folder}/kernel.ptx")"""


def gpu_flags(opencl, nvrtc):
    return ["--gpu", *["--opencl"] * opencl, *["--nvrtc"] * nvrtc]


def run_gpu_case(seed, log=None, *, opencl=False, nvrtc=False):
    """Check one case on the simulator or on OpenCL. With `nvrtc`, compile its CUDA text too."""
    with recording(seed, log, gpu_flags(opencl, nvrtc)) as script:
        rng = random.Random(seed)
        script.run(PRELUDE)
        case = scheduled_program(rng, script, draw_program(rng), draw_gpu_schedule)
        return Outcome(check_on_gpu(script, *case, opencl, nvrtc), script.text)


def check_on_gpu(script, plan, arguments, calls, opencl, nvrtc):
    """Gives the message of a refusal that the schedule may have earned, or None."""
    target, device = ("opencl", "opencl(0)") if opencl else ("cuda", "simulator()")
    if refusal := _refusal_of(f'kernel = treadle.build(s, args, "{target}")', plan):
        return refusal
    if nvrtc:
        script.run(SAVE_PTX)
    script.run(f"device = treadle.{device}")
    tensors = [argument for argument in arguments if not isinstance(argument, Var)]
    script.provide("data", _data(tensors, plan.program.inputs, calls))
    for number, values in enumerate(calls):
        passed = [
            repr(values[argument.name])
            if isinstance(argument, Var)
            else f'treadle.nd.array(data["{argument.name} before {number}"], device)'
            for argument in arguments
        ]
        script.run("given = [\n" + "".join(f"    {each},\n" for each in passed) + "]")
        # Sizes that are symbolic meet the limits only at the launch.
        if refusal := _refusal_of("kernel(*given)", plan):
            return refusal
        for tensor in tensors:
            # NumPy takes any other byte for True, but not in every function.
            view = '.view("uint8")' if tensor.dtype == "bool" else ""
            actual = f"given[{arguments.index(tensor)}].numpy(){view}"
            expected = f'data["{tensor.name} after {number}"]{view}'
            script.run(f"np.testing.assert_array_equal({actual}, {expected})")
    return None


def _data(tensors, inputs, calls):
    data = {}
    for number, values in enumerate(calls):
        for tensor in tensors:
            value = values[tensor.name]
            data[f"{tensor.name} before {number}"] = (
                value if tensor in inputs else poison_for(value)
            )
            data[f"{tensor.name} after {number}"] = value
    return data


def _refusal_of(statement, plan):
    """Run a statement. Gives the message of a refusal that the schedule may have earned."""
    try:
        plan.script.run(statement)
    except (ScheduleError, LimitError) as refusal:
        if not plan.doubts and not _is_beyond(plan.limits_at_risk(), refusal):
            raise AssertionError("a legal schedule was refused") from refusal
        plan.script.strike_last_line(refusal.message)
        return refusal.message
    return None


def _is_beyond(limits, refusal):
    return isinstance(refusal, LimitError) and any(limit in refusal.message for limit in limits)
