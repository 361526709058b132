"""From a schedule to its units: where each is attached, and how each argument is delivered."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Indexable, Load, Op, Select
from treadle.ir.walk import load_rewriter, redirection
from treadle.lowering.coverage import wholly_read
from treadle.lowering.externs import binds_threads
from treadle.lowering.limits import check_nesting
from treadle.lowering.scans import ScanPlacer, timeline
from treadle.lowering.stages import Program, Site, Unit
from treadle.schedule.plan import Attachment, Plan
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage, check_inlinable
from treadle.tensor.extern import ExternOp
from treadle.tensor.indexed import indexed
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.scan import ScanOp


def _attachments(schedule: Schedule) -> dict[Stage, Attachment]:
    """Each stage's own, or its smallest group's. A scan or hand-written code stays at the root."""
    found: dict[Stage, Attachment] = {}
    groups = [(each.stages, each.attachment) for each in schedule.groups if each.attachment]
    for members, attachment in sorted(groups, key=lambda group: len(group[0])):
        for stage in members:
            if stage.plan.inlined_at is None:
                found.setdefault(stage, attachment)
    found |= {each: each.plan.attachment for each in schedule.stages if each.plan.attachment}
    for fixed in schedule.stages:
        if found and isinstance(fixed.op, ScanOp | ExternOp):
            later = schedule.graph.downstream([fixed]) - {fixed}
            for stage in schedule.graph.upstream([fixed]) & found.keys():
                if schedule[found[stage].host] in later:
                    del found[stage]
    return found


def _site(
    schedule: Schedule,
    stage: Stage,
    attachment: Attachment | None,
    readers: list[Stage],
    units: dict[Stage, Unit],
) -> Site | None:
    plan = stage.plan
    if plan.inlined_at is not None and stage.op.reduction is not None:
        # To inline a reduction into a copy is to compute it in the copy's innermost loop.
        check_inlinable(stage, readers, plan.inlined_at)
        loops = len(readers[0].plan.leaves)
        return Site(units[readers[0]], loops - 1, plan.inlined_at) if loops else None
    if attachment is None:
        return None
    host, axis, source = schedule[attachment.host], attachment.axis, attachment.source
    start = f"{stage.name} cannot be computed at {axis.name} of {host.name}"
    if units[host].inlined:
        raise ScheduleError(
            f"{start}, which has no loops: it was inlined at {host.plan.inlined_at}",
            source=source,
            hint=f"attach {stage.name} to a stage that reads {host.name}",
        )
    if any(axis is each for each in host.plan.env_threads):
        return Site(units[host], -1, source)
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


def _write_through(
    unit: Unit, units: list[Unit], complete: Mapping[Operation, list[Linear]]
) -> None:
    """Deliver an attached or inlined argument from inside its consumer's kernel."""
    source = unit.plan.inlined_at if unit.site is None else unit.site.source
    how = "inlined" if unit.site is None else f"computed inside {unit.site.host.name}"
    start = f"the argument {unit.name} is {how}, so a GPU writes it tile by tile"
    hint = f"use compute_root and bind the loops of {unit.name}, or leave it out of the arguments"
    if unit.declared not in complete:
        raise ScheduleError(
            f"{start}, and those tiles do not partition it: some of it may never be read",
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
    unit.written_through, unit.read_when = True, tuple(complete[unit.declared])


def _broadcasting(op: ComputeOp, stretched: Collection[Tensor]) -> ComputeOp:
    """`op` reading element 0 of each dimension of these, or of their caches, that has only one."""

    def stretch(load: Load) -> Expr:
        source = load.source
        assert isinstance(source, Tensor)
        origin = source.op.origin if isinstance(source.op, ComputeOp) else None
        if (source if origin is None else origin.op.output(origin.output)) not in stretched:
            return load
        pairs = zip(load.indices, source.shape, strict=True)
        return Load(source, [Select(Binary(Op.EQ, to_index(n), ONE), ZERO, at) for at, n in pairs])

    return op.with_body(list(map(load_rewriter(stretch), op.body))) if stretched else op


def _snapshot(plan: Plan) -> Plan:
    """A plan that later primitives leave alone."""
    tables: dict[str, Any] = {
        name: value.copy() for name, value in vars(plan).items() if isinstance(value, list | dict)
    }
    return replace(plan, **tables)


def _unit(stage: Stage, is_read: bool, stretched: Collection[Tensor]) -> Unit:
    op, declared, plan = stage.op, stage.origin_op, _snapshot(stage.plan)
    if isinstance(op, ScanOp):
        return Unit(timeline(op, op.update), plan, (), op, whole=True)
    if isinstance(op, ExternOp):
        stand_in = ComputeOp(op.name, [], [ZERO], source=op.source, has_typed_indices=True)
        return Unit(stand_in, plan, (), op, whole=True)
    inlined = bool(stage.plan.inlined_at and is_read) and op.reduction is None
    formula = _broadcasting(indexed(op), stretched)
    return Unit(formula, plan, declared.outputs, declared, None, inlined)


def program_of(
    schedule: Schedule, arguments: Collection[Tensor], stretched: Collection[Tensor]
) -> Program:
    """`arguments` are computed in full. `stretched` inputs broadcast their dimensions of size 1."""
    stages = [stage for stage in schedule.stages if not isinstance(stage.op, PlaceholderOp)]
    readers: dict[Stage, list[Stage]] = {stage: [] for stage in schedule.stages}
    for stage in stages:
        for producer in dict.fromkeys(schedule.graph.producers(stage)):
            readers[producer].append(stage)
    units = {stage: _unit(stage, bool(readers[stage]), stretched) for stage in stages}
    attachments = _attachments(schedule)
    for stage, unit in units.items():
        if readers[stage]:
            unit.site = _site(schedule, stage, attachments.get(stage), readers[stage], units)
    check_nesting(list(units.values()))
    on_gpu = any(
        binds_threads(stage.op.body) if isinstance(stage.op, ExternOp) else stage.plan.launched
        for stage in stages
    )
    scans, ordered = ScanPlacer(schedule, units, readers, arguments, on_gpu), []
    for stage, unit in units.items():
        ordered += [*(scans.place(stage) if isinstance(stage.op, ScanOp) else ()), unit]
    for unit in ordered:
        unit.whole = unit.whole or (unit.at_root and unit.declared in schedule.outputs)
    inner = [u for u in ordered if not u.at_root and any(t in arguments for t in u.tensors)]
    if on_gpu and inner:
        complete = wholly_read(producers_first(schedule.outputs), schedule.outputs)
        for stage, unit in reversed(units.items()):
            if unit in inner:
                _check_not_handed_over(unit, readers[stage])
                _write_through(unit, ordered, complete)
    return _with_root_copies(ordered, arguments)


def _check_not_handed_over(unit: Unit, readers: list[Stage]) -> None:
    for reader in readers:
        if isinstance(reader.op, ExternOp):
            raise ScheduleError(
                f"{unit.name} must be a kernel of its own: {reader.name} is written by hand, and "
                "reads it whole",
                source=unit.plan.inlined_at if unit.site is None else unit.site.source,
                hint=f"use compute_root, and bind the loops of {unit.name}",
            )
