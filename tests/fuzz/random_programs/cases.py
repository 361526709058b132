"""One case: a program, a schedule and data, all drawn from one seed, then built and checked."""

import os
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np

from treadle.errors import ScheduleError, TreadleWarning
from treadle.target import cpu
from treadle.target.cpu import Caches, host_caches

from .declaration import declare
from .guarded import guarded_input, guarded_output
from .language import Var
from .programs import draw_program
from .schedules import draw_schedule
from .script import Script

# Refusing is safe, so without this floor a compiler that refused too much would pass.
LEAST_SHARE_RUN = 0.8


@dataclass(frozen=True)
class Outcome:
    refusal: str | None  # The message, if a doubtful schedule was refused.
    script: str

    @property
    def ran(self):
        return self.refusal is None


@contextmanager
def recording(seed, log, flags=()):
    """A case's script. Whatever the block raises carries that reproduction as a note.

    The file `log`, by default $TREADLE_RANDOM_LOG, gets each line before it runs, so it survives
    a crash.
    """
    script = Script(f"random_case_{seed}.py", log or os.environ.get("TREADLE_RANDOM_LOG"))
    script.write(
        f"# To rerun, from tests/: python -m fuzz.random_programs {' '.join([str(seed), *flags])}"
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", TreadleWarning)
            yield script
    except Exception as failure:
        failure.add_note("\n" + script.text)
        raise
    script.close()


def scheduled_program(rng, script, program, draw):
    """Write a program, the schedule that `draw` gives it, and its `args`.

    Gives the plan, the arguments, and for each call the value of everything by name.
    """
    script.run("import treadle\nfrom treadle import te, tir\n")
    for statement in declare(program):
        script.run(statement)
    plan = draw(rng, program, script)
    arguments = [*program.arguments, *map(Var, plan.factors)]
    script.run(f"args = [{', '.join(argument.name for argument in arguments)}]")
    calls = [
        call | {name: values[number] for name, values in plan.factors.items()}
        for number, call in enumerate(program.calls)
    ]
    return plan, arguments, calls


def run_case(seed, log=None):
    """Check one case on the CPU."""
    # Every other case pretends that nothing fits the caches, which brings in prefetches.
    caches = Caches(private=0, shared=0) if seed % 2 else host_caches()
    with recording(seed, log) as script, mock.patch.object(cpu, "host_caches", lambda: caches):
        rng = random.Random(seed)
        case = scheduled_program(rng, script, draw_program(rng), draw_schedule)
        return Outcome(check_on_cpu(rng, script, *case), script.text)


def check_on_cpu(rng, script, plan, arguments, calls):
    """Gives the message of a refusal that the schedule may have earned, or None."""
    try:
        script.run('kernel = treadle.build(s, args, target="llvm")')
    except ScheduleError as refusal:
        if not plan.doubts:
            raise AssertionError("a legal schedule was refused") from refusal
        script.strike_last_line(refusal.message)
        return refusal.message
    for values in calls:
        _check_call(rng, script, plan.program, arguments, values)
    return None


def _check_call(rng, script, program, arguments, values):
    inputs, outputs, passed, described = {}, {}, [], []
    for argument in arguments:
        name, value = argument.name, values[argument.name]
        if isinstance(argument, Var):
            passed.append(value)
            described.append(f"{name}={value}")
            continue
        if argument in program.inputs:
            guarded = inputs[name] = guarded_input(value, rng)
        else:
            guarded = outputs[name] = guarded_output(value, rng)
        passed.append(guarded.array)
        described.append(f"{name}={value.dtype}{list(value.shape)}")
    script.write(f"# kernel({', '.join(described)})")
    script.call("kernel", passed)

    for name, guarded in inputs.items():
        changed = guarded.changed_offsets()
        assert not changed.size, f"the input {name} was written, at bytes {changed[:16]}"
    for name, guarded in outputs.items():
        stray = guarded.stray_offsets()
        assert not stray.size, f"{name} was written out of bounds, at bytes {stray[:16]}"
        _compare(name, guarded.array, values[name])


def _compare(name, actual, expected):
    if expected.dtype == bool:  # NumPy takes any other byte for True, but not in every function.
        actual, expected = actual.view("uint8"), expected.view("uint8")
    wrong = np.argwhere((actual != expected) & ~(np.isnan(actual) & np.isnan(expected)))
    examples = [f"{at.tolist()} is {actual[*at]}, not {expected[*at]}" for at in wrong[:6]]
    assert not len(wrong), (
        f"{name} is wrong at {len(wrong)} of {expected.size} points: {'; '.join(examples)}"
    )
