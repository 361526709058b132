"""One tensorized case: the answer must be right, and full tiles must call the intrinsic."""

import random
from contextlib import suppress

from .cases import Outcome, check_on_cpu, recording, scheduled_program
from .evaluator import Unsuitable
from .gpu_cases import PRELUDE, check_on_gpu, gpu_flags
from .intrinsics import CPU_PRELUDE, TICK, TRAP, IntrinsicText
from .language import Choice, Var, loaded_tensors, walk
from .patterns import Pattern
from .tile_schedules import TilePlan
from .tiles import draw_tiled_program

SPRING_TRAP = """\
given[{position}] = 1
# A verified kernel would refuse that value before it ran.
kernel = treadle.build(s, args, "cuda", verify=False)
with np.testing.assert_raises_regex(treadle.errors.DeviceError, "tripwire"):
    kernel(*given)"""


def run_tile_case(seed, log=None):
    with recording(seed, log, ["--tensorize"]) as script:
        rng = random.Random(seed)
        case, least_calls = _scheduled(rng, script, on_gpu=False)
        refusal = check_on_cpu(rng, script, *case)
        if refusal is None:
            least = sum(least_calls)
            script.run(f'assert len(ticks) >= {least}, f"{{len(ticks)}} calls for {least} tiles"')
        return Outcome(refusal, script.text)


def run_gpu_tile_case(seed, log=None, *, opencl=False, nvrtc=False):
    with recording(seed, log, ["--tensorize", *gpu_flags(opencl, nvrtc)]) as script:
        script.run(PRELUDE)
        (plan, arguments, calls), least_calls = _scheduled(random.Random(seed), script, on_gpu=True)
        # The first call has ordinary sizes, so it goes last and leaves its arguments for the trap.
        refusal = check_on_gpu(script, plan, arguments, calls[::-1], opencl, nvrtc)
        if refusal is None and least_calls[0] and not opencl:
            script.run(SPRING_TRAP.format(position=arguments.index(Var("trap"))))
        return Outcome(refusal, script.text)


def _draw(rng):
    while True:
        with suppress(Unsuitable):
            program, tiling = draw_tiled_program(rng)
            return program, tiling, Pattern(rng, tiling)


def _scheduled(rng, script, on_gpu):
    """What `scheduled_program` gives, and for each call how often the intrinsic must run."""
    program, tiling, pattern = _draw(rng)

    def draw_schedule(*_):
        script.run('trap = te.var("trap")' if on_gpu else CPU_PRELUDE)
        # A region can fit a temporary and hold gaps, which the simulator lets nothing read.
        may_copy = not on_gpu or _reads_only_inputs(program, tiling.stage)
        intrinsic = IntrinsicText(rng, tiling, pattern, TRAP if on_gpu else TICK, may_copy)
        for text in intrinsic.statements():
            script.run(text)
        plan = TilePlan(rng, program, script, on_gpu, tiling)
        plan.doubts += pattern.doubts
        plan.factors |= {"trap": [0 for _ in program.calls]} if on_gpu else {}
        plan.write(may_cache=not (on_gpu and intrinsic.reads_whole_regions))
        return plan

    case = scheduled_program(rng, script, program, draw_schedule)
    if _may_keep_less_than_a_region(case[0], tiling.stage):
        return case, [0 for _ in program.calls]
    return case, [tiling.least_calls(values, pattern.cut_by) for values in program.calls]


def _may_keep_less_than_a_region(plan, stage):
    """A computed operand that is read under a condition is kept only where that can hold."""
    has_choice = any(isinstance(node, Choice) for node in walk(*stage.expressions))
    is_conditional = has_choice or (stage.reduction and stage.reduction.where)
    return is_conditional and (plan.copied or not _reads_only_inputs(plan.program, stage))


def _reads_only_inputs(program, stage):
    return set(loaded_tensors(*stage.expressions)) <= set(program.inputs)
