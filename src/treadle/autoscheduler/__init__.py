"""`autoschedule`: a schedule for a program that has none."""

from collections.abc import Iterable, Mapping
from typing import Any

from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.cpu import CpuScheduler
from treadle.autoscheduler.gpu import schedule_for_gpu
from treadle.driver.lower import unit_strides
from treadle.driver.pipeline import resolve_target
from treadle.errors import ArgumentError
from treadle.ir.expr import Var
from treadle.ir.walk import deep_recursion
from treadle.runtime.thread_pool import usable_cpus
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.target.cpu import Processor
from treadle.tensor.operation import PlaceholderOp, Tensor

__all__ = ["autoschedule"]


def autoschedule(
    args: Iterable[Tensor | Var],
    target: str | Target | None = None,
    *,
    binds: Mapping[Tensor, Any] | None = None,
) -> tuple[Schedule, list[Tensor | Var]]:
    """A schedule that computes the tensors among `args`, and those arguments in the order given.

    `binds` is what `build` will be given, and tells which arrays are strided.
    """
    given = list(args) if isinstance(args, Iterable) and not isinstance(args, Tensor) else [None]
    if not all(isinstance(each, Tensor | Var) for each in given):
        raise ArgumentError(
            f"autoschedule takes a list of tensors and variables, not {args!r}",
            hint="write autoschedule([inputs..., outputs...])",
        )
    checked = [each for each in given if each is not None]
    results = [e for e in checked if isinstance(e, Tensor) and not isinstance(e.op, PlaceholderOp)]
    if not results:
        raise ArgumentError(
            "autoschedule was given no computed tensor", hint="list the outputs after the inputs"
        )
    schedule = Schedule([each.op for each in results])
    machine = resolve_target(target).machine
    with deep_recursion():
        if isinstance(machine, Processor):
            cores = machine.cores or usable_cpus()
            described = Machine(machine.vector_bytes, machine.registers, *machine.caches, cores)
            CpuScheduler(schedule, described, unit_strides(binds or {})).apply()
        else:
            schedule_for_gpu(schedule)
    return schedule, checked
