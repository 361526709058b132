"""The stages of a schedule as lowering sees them, with a root copy of each argument."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from treadle.errors import ScheduleError, Source
from treadle.ir.expr import Indexable
from treadle.ir.walk import redirection
from treadle.lowering.coverage import wholly_read
from treadle.schedule.plan import Plan
from treadle.schedule.schedule import Schedule, producers_first
from treadle.schedule.stage import Stage, check_inlinable
from treadle.tensor.indexed import indexed
from treadle.tensor.operation import ComputeOp, Operation, Tensor


@dataclass(frozen=True, eq=False)
class Site:
    """The top of the loop at `position` in `host`."""

    host: Unit
    position: int
    source: Source


@dataclass(eq=False)
class Unit:
    """One computation of one operation."""

    op: ComputeOp
    plan: Plan
    # What the other units' formulas read.
    tensors: tuple[Tensor, ...]
    # The operation as it first entered the schedule.
    declared: Operation
    site: Site | None = None
    inlined: bool = False
    # Whether all of it is computed, because it is an argument or a result.
    whole: bool = False
    # Whether it is an attached argument, each of whose windows is also copied to the caller.
    written_through: bool = False

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def at_root(self) -> bool:
        return self.site is None and not self.inlined


@dataclass(frozen=True)
class Program:
    # Producers first.
    units: list[Unit]
    # For each computed argument, the tensor that is written to it.
    delivered: dict[Tensor, Tensor]


def _site(
    schedule: Schedule, stage: Stage, readers: list[Stage], units: dict[Stage, Unit]
) -> Site | None:
    plan = stage.plan
    if plan.inlined_at is not None and stage.op.reduction is not None:
        # To inline a reduction into a copy is to compute it in the copy's innermost loop.
        check_inlinable(stage, readers, plan.inlined_at)
        loops = len(readers[0].plan.leaves)
        return Site(units[readers[0]], loops - 1, plan.inlined_at) if loops else None
    if plan.attachment is None:
        return None
    host, axis, source = (
        schedule[plan.attachment.host],
        plan.attachment.axis,
        plan.attachment.source,
    )
    start = f"{stage.name} cannot be computed at {axis.name} of {host.name}"
    if units[host].inlined:
        raise ScheduleError(
            f"{start}, which has no loops: it was inlined at {host.plan.inlined_at}",
            source=source,
            hint=f"attach {stage.name} to a stage that reads {host.name}",
        )
    position = host.plan.innermost_piece(axis)
    if position is None:
        raise ScheduleError(
            f"{start}: that loop {host.plan.fates[axis]}",
            source=source,
            hint="call compute_at afterwards, with one of the new loops",
        )
    return Site(units[host], position, source)


def _with_root_copies(units: list[Unit], arguments: Collection[Tensor]) -> Program:
    """Compute at the root each argument that is inlined or attached, and all it needs that is."""
    unit_of = {tensor: unit for unit in units for tensor in unit.tensors}
    given = {unit_of[tensor] for tensor in arguments if tensor in unit_of}
    given = {unit for unit in given if not unit.written_through}
    copied = {unit for unit in given if not unit.at_root}
    for unit in reversed(units):
        if unit in copied:
            producers = [unit_of[each] for each in unit.op.input_tensors if each in unit_of]
            copied.update(each for each in producers if not each.at_root)
    copies: dict[Indexable, Indexable] = {}
    ordered = []
    for unit in units:
        if unit in copied:
            redirect = redirection(copies)
            op = unit.op.with_body([redirect(each) for each in unit.op.body])
            plan = replace(unit.plan, scope=None, prefetches=[])
            inlined = unit.inlined and unit not in given
            ordered.append(Unit(op, plan, op.outputs, unit.declared, None, inlined, unit in given))
            copies.update(zip(unit.tensors, op.outputs, strict=True))
        elif unit in given:
            unit.whole = True
        ordered.append(unit)
    written = {tensor: copies.get(tensor, tensor) for tensor in arguments if tensor in unit_of}
    return Program(ordered, {k: v for k, v in written.items() if isinstance(v, Tensor)})


def _write_through(unit: Unit, units: list[Unit], complete: Collection[Operation]) -> None:
    """Deliver an attached or inlined argument from inside its consumer's kernel."""
    source = unit.plan.inlined_at if unit.site is None else unit.site.source
    how = "inlined" if unit.site is None else f"computed inside {unit.site.host.name}"
    start = f"the argument {unit.name} is {how}, so a GPU writes it tile by tile"
    hint = f"use compute_root and bind the loops of {unit.name}, or leave it out of the arguments"
    if unit.declared not in complete:
        raise ScheduleError(
            f"{start}, and those tiles do not partition it: no one read covers all of it",
            source=source,
            hint=hint,
        )
    if unit.inlined:
        assert source is not None
        carried, hosts = set(unit.tensors), []
        for other in units:
            if not carried.isdisjoint(other.op.input_tensors):
                carried.update(other.tensors if other.inlined else ())
                hosts += [] if other.inlined else [other]
        if len(hosts) != 1 or not hosts[0].plan.leaves:
            names = " and ".join(host.name for host in hosts)
            raise ScheduleError(
                f"{start}, which needs one reader with loops, but it is read by {names}",
                source=source,
                hint=hint,
            )
        unit.inlined, unit.site = False, Site(hosts[0], len(hosts[0].plan.leaves) - 1, source)
    unit.written_through = True


def program_of(schedule: Schedule, arguments: Collection[Tensor]) -> Program:
    stages = [stage for stage in schedule.stages if isinstance(stage.op, ComputeOp)]
    readers: dict[Stage, list[Stage]] = {stage: [] for stage in schedule.stages}
    for stage in stages:
        for producer in dict.fromkeys(schedule.graph.producers(stage)):
            readers[producer].append(stage)
    units = {}
    for stage in stages:
        declared = stage.origin_op
        inlined = bool(stage.plan.inlined_at and readers[stage]) and stage.op.reduction is None
        units[stage] = Unit(
            indexed(stage.op), stage.plan, declared.outputs, declared, None, inlined
        )
    for stage, unit in units.items():
        unit.site = _site(schedule, stage, readers[stage], units) if readers[stage] else None
        unit.whole = unit.at_root and stage.origin_op in schedule.outputs
    ordered = list(units.values())
    if any(unit.plan.launched for unit in ordered):
        inner = [u for u in ordered if not u.at_root and any(t in arguments for t in u.tensors)]
        complete = wholly_read(producers_first(schedule.outputs), schedule.outputs) if inner else ()
        for unit in reversed(inner):
            _write_through(unit, ordered, complete)
    return _with_root_copies(ordered, arguments)
