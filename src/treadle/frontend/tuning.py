"""Time the scheduler's best plans for one call of a `jit` function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from treadle import tune
from treadle.autoscheduler import plan_count
from treadle.errors import ArgumentError, TuningError
from treadle.frontend import tracing
from treadle.frontend.arguments import Call
from treadle.frontend.kernels import Layouts, Program
from treadle.ir.expr import Var
from treadle.target import Target
from treadle.tune.machines import machine_of, model_of
from treadle.tune.settings import checked_count


class Tuned(NamedTuple):
    """The fastest plan, its time, and the time of the plan that would be used untuned."""

    plan: int
    seconds: float
    untuned_seconds: float


def _template(function: Callable[..., Any], call: Call, program: Program, count: int) -> Any:
    """Tensors cannot be pickled, so a worker traces the function again."""
    slots = program.trace.slots
    sizes = [e for e, var in slots.items() if e[0] != tracing.SCALAR and isinstance(var, Var)]
    estimates = {e: program.estimates[slots[e]] for e in sizes if slots[e] in program.estimates}
    light, layouts = call.without_arrays(), Layouts(program.layouts.inputs, (), ())

    def schedule() -> Any:
        config, trace = tune.get_config(), tracing.trace(function, light, sizes)
        config.define_knob("plan", list(range(count)))
        own = {trace.slots[slot]: size for slot, size in estimates.items()}
        traced = Program(trace, layouts, Target.current() or Target("llvm"), own)
        return replace(traced, plan=config["plan"].val).scheduled()

    return tune.Template(f"treadle.jit.{call.function}", schedule)


def fastest_plan(
    function: Callable[..., Any],
    call: Call,
    program: Program,
    trials: int,
    client: Any,
    shows_progress: bool,
) -> Tuned:
    for each, unit in zip(call.arrays, program.layouts.inputs, strict=True):
        if unit not in (None, len(each.spec.shape) - 1):
            raise ArgumentError(
                f"{each.name} of {call.function} is not contiguous along its last dimension, but "
                "candidates are timed on compact copies",
                hint="pass the compact array, and transpose or slice it in the formula",
            )
    count = plan_count(program.args, program.target, binds=program.binds, sizes=program.estimates)
    inputs = [
        *(np.asarray(each.array) for each in call.arrays),
        *(call.scalars[at].value for at in program.trace.scalars),
    ]
    template = _template(function, call, program, count)
    tuner = tune.GridSearchTuner(tune.create(template, (), program.target, inputs=inputs))
    trials = min(checked_count(trials, "trials", 1), count)
    # A cluster may have other processors, whose best plan is not this one's.
    device = call.device([])
    machine = None if client is None else model_of(machine_of(device))
    bars = [tune.callback.progress_bar(trials, call.function)] * shows_progress
    tuner.tune(trials, tune.measure_option(client=client, machine=machine), callbacks=bars)
    if tuner.best_config is None:
        raise TuningError(f"no plan of {call.function} could be timed, so it is unchanged")
    return Tuned(tuner.best_config["plan"].val, tuner.best_seconds, tuner.times.get(0, np.inf))
