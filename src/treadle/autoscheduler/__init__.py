"""`autoschedule`: a schedule for a program that has none."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.cpu import CpuScheduler
from treadle.autoscheduler.gpu import GpuScheduler
from treadle.autoscheduler.plans import Chooser, Departure
from treadle.driver.lower import unit_strides
from treadle.driver.pipeline import resolve_target
from treadle.errors import ArgumentError
from treadle.ir.dtypes import FLOAT32, INT32
from treadle.ir.expr import Var
from treadle.ir.walk import deep_recursion
from treadle.runtime.thread_pool import usable_cpus
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.target.cpu import Processor
from treadle.target.gpu import Gpu, opencl_gpu
from treadle.tensor.operation import PlaceholderOp, Tensor

__all__ = ["autoschedule", "plan_count"]

_DOT_PRODUCTS = {"sse2": INT32, "avx512bf16": FLOAT32}


def autoschedule(
    args: Iterable[Tensor | Var],
    target: str | Target | None = None,
    *,
    binds: Mapping[Tensor, Any] | None = None,
    sizes: Mapping[Var, int] | None = None,
    plan: int = 0,
) -> tuple[Schedule, list[Tensor | Var]]:
    """A schedule that computes the tensors among `args`, and those arguments in the order given.

    `binds` is what `build` will be given, and tells which arrays are strided. `sizes` has typical
    values of symbolic sizes; the schedule is right at any. `plan` counts from the best.
    """
    checked = _checked(args, sizes)
    schedule, chooser = _scheduled(checked, target, binds, sizes)
    if plan != 0:
        others = chooser.departures()
        if not isinstance(plan, int) or not 0 < plan <= len(others):
            raise ArgumentError(f"plan must be a whole number up to {len(others)}, not {plan!r}")
        schedule, _ = _scheduled(checked, target, binds, sizes, others[plan - 1])
    return schedule, checked


def plan_count(
    args: Iterable[Tensor | Var],
    target: str | Target | None = None,
    *,
    binds: Mapping[Tensor, Any] | None = None,
    sizes: Mapping[Var, int] | None = None,
) -> int:
    """How many plans `autoschedule` has for these arguments."""
    return 1 + len(_scheduled(_checked(args, sizes), target, binds, sizes)[1].departures())


def _checked(args: object, sizes: object) -> list[Tensor | Var]:
    given = list(args) if isinstance(args, Iterable) and not isinstance(args, Tensor) else [None]
    checked = [each for each in given if isinstance(each, Tensor | Var)]
    if len(checked) != len(given):
        raise ArgumentError(
            f"autoschedule takes a list of tensors and variables, not {args!r}",
            hint="write autoschedule([inputs..., outputs...])",
        )
    if not _results(checked):
        raise ArgumentError(
            "autoschedule was given no computed tensor", hint="list the outputs after the inputs"
        )
    pairs = sizes.items() if isinstance(sizes, Mapping) else [(None, None)] * (sizes is not None)
    if not all(isinstance(var, Var) and isinstance(n, int) and n > 0 for var, n in pairs):
        raise ArgumentError(
            f"sizes must give positive integers for variables, not {sizes!r}",
            hint="write sizes={n: 1000}",
        )
    return checked


def _results(args: Sequence[Tensor | Var]) -> list[Tensor]:
    return [e for e in args if isinstance(e, Tensor) and not isinstance(e.op, PlaceholderOp)]


def _scheduled(
    args: Sequence[Tensor | Var],
    target: str | Target | None,
    binds: Mapping[Tensor, Any] | None,
    sizes: Mapping[Var, int] | None,
    departure: Departure | None = None,
) -> tuple[Schedule, Chooser]:
    schedule = Schedule([each.op for each in _results(args)])
    machine, chooser = resolve_target(target).machine, Chooser(schedule.stages, departure)
    with deep_recursion():
        if isinstance(machine, Processor):
            cores = machine.cores or usable_cpus()
            dots = tuple(e for feature, e in _DOT_PRODUCTS.items() if feature in machine.features)
            described = Machine(
                machine.vector_bytes, machine.registers, *machine.caches, cores, dots
            )
            CpuScheduler(schedule, described, unit_strides(binds or {}), sizes, chooser).apply()
        else:
            gpu = machine if isinstance(machine, Gpu) else opencl_gpu()
            GpuScheduler(schedule, gpu, unit_strides(binds or {}), sizes, chooser).apply()
    return schedule, chooser
