"""The operators' schedules as tuning templates.

A template's arguments are the fields of a problem. Its knobs are fields of the plan, and each
schedule lists its own in `choices`. The first value of each is the untuned one. Tuning logs hold
the knobs' names, so none may change.
"""

import dataclasses
import importlib
import inspect
import math
import operator
from typing import Any

from treadle import tune
from treadle.errors import TuningError, warn
from treadle.ops import automatic
from treadle.ops.problems import ACTIVATIONS, DTYPES, Conv2d, Matmul, Program, wide_dtype
from treadle.target import Target
from treadle.tune.plain import serialize_args

_KNOWN: dict[str, Any] = {
    "dtype": DTYPES,
    "index_dtype": ("int32", "int64"),
    "activation": ACTIVATIONS,
}
_BY_HAND = "softmax", "layer_norm", "spmm", "sddmm"


def schedules_of(name: str, problem: Any, target: Target) -> Any:
    """On the CPU, four operators have hand schedules that the automatic ones do not yet match."""
    if name in _BY_HAND and target.kind.is_cpu and problem.dtype == wide_dtype(problem.dtype):
        return by_hand(name)
    return automatic.Schedules(name)


def by_hand(name: str) -> Any:
    return importlib.import_module(f"treadle.ops.cpu.{name}") if name in _BY_HAND else None


def arguments_of(problem: Any) -> tuple[Any, ...]:
    """Its fields, without the last ones that have their defaults."""
    fields = list(dataclasses.fields(problem))
    while getattr(problem, fields[-1].name) == fields[-1].default:
        fields.pop()
    return tuple(getattr(problem, each.name) for each in fields)


def _changed(plan: Any, path: str, value: Any) -> Any:
    field, _, rest = path.partition(".")
    value = _changed(getattr(plan, field), rest, value) if rest else value
    return dataclasses.replace(plan, **{field: value})


def _knobs(schedules: Any, problem: Any, target: Target) -> tuple[Any, dict[str, list[Any]]]:
    plan, knobs = schedules.plan(problem, target), {}
    for knob, values in schedules.choices(problem, target).items():
        knobs[knob] = list(dict.fromkeys([operator.attrgetter(knob)(plan), *values]))
    return plan, knobs


def planned(name: str, problem: Any, target: Target) -> Any:
    """The plan for a problem: the tuned one, if the dispatch context has it."""
    schedules, fields = schedules_of(name, problem, target), dataclasses.astuple(problem)
    # A task may have been given any number of the defaults.
    counts = range(len(arguments_of(problem)), len(fields) + 1)
    found = (tune.best_config(target, (f"treadle.ops.{name}", *fields[:n])) for n in counts)
    config = next((each for each in found if each is not None), None)
    if config is None:
        return schedules.plan(problem, target)
    plan, knobs = _knobs(schedules, problem, target)
    if not any(knob in config for knob in knobs):
        warn(f"{name} was tuned for a schedule that it no longer has", hint="tune it again")
    for knob, values in knobs.items():
        value = getattr(config[knob], "val", None) if knob in config else values[0]
        if value in values:
            plan = _changed(plan, knob, values[values.index(value)])
        else:
            warn(
                f"the tuned {knob} of {name} is {value!r}, which is no choice here, so it is "
                f"{values[0]!r}",
                hint="tune it again on this machine",
            )
    return plan


def _is_whole(value: Any, least: int) -> bool:
    return type(value) is int and value >= least


def _check_stack(problem: Matmul) -> None:
    stack, holders = problem.stack, problem.holders
    if not (
        isinstance(stack, tuple)
        and isinstance(holders, tuple)
        and all(_is_whole(each, 1) for each in stack)
        and all(each in ("a", "b", "ab", "") for each in holders)
        and (len(stack), math.prod(stack)) == (len(holders), problem.batch)
    ):
        raise TuningError(
            'stack must be sizes whose product is the batch, and holders "a", "b", "ab" or "" for '
            f"each, not {stack!r} and {holders!r}"
        )


def _checked_problem(kind: Any, args: tuple[Any, ...]) -> Any:
    problem = kind(*serialize_args(args))
    for field in dataclasses.fields(problem):
        name, value = field.name, getattr(problem, field.name)
        least = int(name != "padding")
        if field.type is int and not _is_whole(value, least):
            raise TuningError(f"{name} must be a whole number of at least 1, not {value!r}")
        is_pair = isinstance(value, tuple) and [_is_whole(e, least) for e in value] == [True] * 2
        if field.type == tuple[int, int] and not is_pair:
            raise TuningError(f"{name} must be two whole numbers from {least} up, not {value!r}")
        if name in _KNOWN and value not in _KNOWN[name]:
            raise TuningError(
                f"{name} must be one of {', '.join(map(str, _KNOWN[name]))}, not {value!r}"
            )
    if isinstance(problem, Matmul) and (problem.stack, problem.holders) != ((), ()):
        _check_stack(problem)
    elif isinstance(problem, Matmul) and (problem.batch > 1) != bool(problem.dimensions):
        raise TuningError("a batch above 1 goes with a_is_batched=True, b_is_batched=True or both")
    if isinstance(problem, Conv2d) and min(problem.output_size) < 1:
        raise TuningError("the window is larger than the padded image")
    return problem


def template_of(name: str, kind: Any) -> tune.Template:
    """`kind` is the class of the operator's problems."""

    def schedule(*args: Any) -> Program:
        target, config = Target.current() or Target("llvm"), tune.get_config()
        schedules = schedules_of(name, problem := _checked_problem(kind, args), target)
        plan, knobs = _knobs(schedules, problem, target)
        for knob, values in knobs.items():
            config.define_knob(knob, values)
            plan = _changed(plan, knob, config[knob].val)
        config.add_flop(problem.flop)
        program: Program = schedules.program(plan)
        return program

    def inputs(*args: Any) -> Any:
        from treadle.ops import samples  # SciPy is slow to load.

        return samples.inputs(name, _checked_problem(kind, args))

    def reference(given: Any, *args: Any) -> Any:
        from treadle.ops import samples

        return samples.answer(_checked_problem(kind, args), given)

    vars(schedule)["__signature__"] = inspect.signature(kind).replace(return_annotation=Program)
    return tune.template(f"treadle.ops.{name}", schedule, inputs=inputs, reference=reference)
