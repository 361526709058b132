"""Resolve a schedule's stages: the attach point of each, and which one writes each argument."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Indexable, Load, Op, Select
from treadle.ir.walk import load_rewriter, loads, redirection
from treadle.lowering.coverage import wholly_read
from treadle.lowering.externs import binds_threads
from treadle.lowering.limits import check_nesting
from treadle.lowering.scans import ScanPlacer, time_loop
from treadle.lowering.scatters import arrange_scatters
from treadle.lowering.stages import AttachPoint, LoweredStage, Program
from treadle.schedule.plan import Attachment
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage, check_inlinable
from treadle.tensor.extern import ExternOp
from treadle.tensor.indexed import indexed
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.scan import ScanOp


def _attachments(schedule: Schedule) -> dict[Stage, Attachment]:
    """Each stage's own attachment, or its smallest group's. Scans and externs stay at the root."""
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


def _innermost_reading(stage: Stage, host: LoweredStage) -> AttachPoint:
    """The innermost loop of `host` on which the element that it reads of `stage` depends."""
    reads = [e for e in loads(host.op.body) if e.source in stage.origin_op.outputs]
    used = {var for load in reads for var in load.variables}
    axes = [axis for axis in host.op.axis + host.op.reduce_axis if axis.var in used]
    last = len(host.plan.leaves) - 1
    position = max((host.plan.innermost_piece(axis) or 0 for axis in axes), default=last)
    return AttachPoint(host, position, stage.op.source)


def _attach_point(
    schedule: Schedule,
    stage: Stage,
    attachment: Attachment | None,
    readers: list[Stage],
    stages: dict[Stage, LoweredStage],
) -> AttachPoint | None:
    plan = stage.plan
    if plan.inlined_at is not None and stage.op.reduction is not None:
        # To inline a reduction into a copy is to compute it in the copy's innermost loop.
        check_inlinable(stage, readers, plan.inlined_at)
        loops = len(readers[0].plan.leaves)
        return AttachPoint(stages[readers[0]], loops - 1, plan.inlined_at) if loops else None
    if attachment is None:
        is_ragged = stage.op.tag == RAGGED
        return _innermost_reading(stage, stages[readers[-1]]) if is_ragged else None
    host, axis, source = schedule[attachment.host], attachment.axis, attachment.source
    start = f"{stage.name} cannot be computed at {axis.name} of {host.name}"
    if stages[host].inlined:
        raise ScheduleError(
            f"{start}, which has no loops: it was inlined at {host.plan.inlined_at}",
            source=source,
            hint=f"attach {stage.name} to a stage that reads {host.name}",
        )
    if any(axis is each for each in host.plan.env_threads):
        return AttachPoint(stages[host], -1, source)
    position = host.plan.innermost_piece(axis)
    if position is None:
        raise ScheduleError(
            f"{start}: that loop {host.plan.fates[axis]}",
            source=source,
            hint="call compute_at afterwards, with one of the new loops",
        )
    return AttachPoint(stages[host], position, source)


def _with_root_copies(stages: list[LoweredStage], arguments: Collection[Tensor]) -> Program:
    """Add a root copy of each inlined or attached argument, and of its non-root producers."""
    stage_of = {tensor: stage for stage in stages for tensor in stage.tensors}
    given = {stage_of[tensor] for tensor in arguments if tensor in stage_of}
    given = {stage for stage in given if not stage.written_through}
    copied = {stage for stage in given if not stage.at_root}
    for stage in reversed(stages):
        if stage in copied:
            producers = [stage_of[each] for each in stage.op.input_tensors if each in stage_of]
            copied.update(each for each in producers if not each.at_root)
    copies: dict[Indexable, Indexable] = {}
    ordered = []
    for stage in stages:
        if stage in copied:
            redirect = redirection(copies)
            op = stage.op.with_body([redirect(each) for each in stage.op.body])
            plan = replace(stage.plan, scope=None, prefetches=[])
            inlined = stage.inlined and stage not in given
            ordered.append(
                LoweredStage(op, plan, op.outputs, stage.declared, None, inlined, stage in given)
            )
            copies.update(zip(stage.tensors, op.outputs, strict=True))
        elif stage in given:
            stage.whole = True
        ordered.append(stage)
    written = {tensor: copies.get(tensor, tensor) for tensor in arguments if tensor in stage_of}
    return Program(ordered, {k: v for k, v in written.items() if isinstance(v, Tensor)})


def _write_through(
    stage: LoweredStage, stages: list[LoweredStage], complete: Mapping[Operation, list[Linear]]
) -> None:
    """Have the consumer's kernel write an attached or inlined argument to the caller's buffer."""
    source, point = stage.placed_at, stage.attach_point
    how = "inlined" if point is None else f"computed inside {point.host.name}"
    start = f"the argument {stage.name} is {how}, so it is written tile by tile"
    hint = f"use compute_root and bind the loops of {stage.name}, or leave it out of the arguments"
    if stage.declared not in complete:
        raise ScheduleError(
            f"{start}, and those tiles do not partition it: some of it may never be read",
            source=source,
            hint=hint,
        )
    if stage.inlined:
        assert source is not None
        carried, hosts = set(stage.tensors), []
        for other in stages:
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
        stage.inlined = False
        stage.attach_point = AttachPoint(hosts[0], len(hosts[0].plan.leaves) - 1, source)
    stage.written_through, stage.read_when = True, tuple(complete[stage.declared])


def _broadcasting(op: ComputeOp, stretched: Collection[Tensor]) -> ComputeOp:
    """`op` with reads of `stretched` tensors, and of their caches, broadcast where a size is 1."""

    def stretch(load: Load) -> Expr:
        source = load.source
        assert isinstance(source, Tensor)
        origin = source.op.origin if isinstance(source.op, ComputeOp) else None
        if (source if origin is None else origin.op.output(origin.output)) not in stretched:
            return load
        pairs = zip(load.indices, source.shape, strict=True)
        return Load(source, [Select(Binary(Op.EQ, to_index(n), ONE), ZERO, at) for at, n in pairs])

    return op.with_body(list(map(load_rewriter(stretch), op.body))) if stretched else op


def _lowered_stage(stage: Stage, is_read: bool, stretched: Collection[Tensor]) -> LoweredStage:
    op, declared, plan = stage.op, stage.origin_op, stage.plan.copy()
    if isinstance(op, ScanOp):
        return LoweredStage(time_loop(op, op.update), plan, (), op, whole=True)
    if isinstance(op, ExternOp):
        stand_in = ComputeOp(op.name, [], [ZERO], source=op.source, has_typed_indices=True)
        return LoweredStage(stand_in, plan, (), op, whole=True)
    inlined = bool(stage.plan.inlined_at and is_read) and op.reduction is None
    formula = _broadcasting(indexed(op), stretched)
    return LoweredStage(formula, plan, declared.outputs, declared, None, inlined)


def program_of(
    schedule: Schedule, arguments: Collection[Tensor], stretched: Collection[Tensor]
) -> Program:
    """`arguments` are computed in full. `stretched` inputs broadcast their dimensions of size 1."""
    stages = [stage for stage in schedule.stages if not isinstance(stage.op, PlaceholderOp)]
    readers: dict[Stage, list[Stage]] = {stage: [] for stage in schedule.stages}
    for stage in stages:
        for producer in dict.fromkeys(schedule.graph.producers(stage)):
            readers[producer].append(stage)
    lowered_of = {stage: _lowered_stage(stage, bool(readers[stage]), stretched) for stage in stages}
    attachments = _attachments(schedule)
    for stage, lowered in lowered_of.items():
        if readers[stage]:
            lowered.attach_point = _attach_point(
                schedule, stage, attachments.get(stage), readers[stage], lowered_of
            )
    check_nesting(list(lowered_of.values()))
    on_gpu = any(
        binds_threads(stage.op.body) if isinstance(stage.op, ExternOp) else stage.plan.launched
        for stage in stages
    )
    scans, ordered = ScanPlacer(schedule, lowered_of, readers, arguments, on_gpu), []
    for stage, lowered in lowered_of.items():
        ordered += [*(scans.place(stage) if isinstance(stage.op, ScanOp) else ()), lowered]
    for lowered in ordered:
        lowered.whole = lowered.whole or (lowered.at_root and lowered.declared in schedule.outputs)
    inner = [e for e in ordered if not e.at_root and any(t in arguments for t in e.tensors)]
    inner = [e for e in inner if on_gpu or (e.plan.writes_through and not e.inlined)]
    if inner:
        complete = wholly_read(producers_first(schedule.outputs), schedule.outputs)
        for stage, lowered in reversed(lowered_of.items()):
            if lowered in inner:
                _check_no_extern_reader(lowered, readers[stage])
                _write_through(lowered, ordered, complete)
    program = _with_root_copies(ordered, arguments)
    arrange_scatters(program.stages, on_gpu)
    return program


def _check_no_extern_reader(stage: LoweredStage, readers: list[Stage]) -> None:
    for reader in readers:
        if isinstance(reader.op, ExternOp):
            raise ScheduleError(
                f"{stage.name} must be a kernel of its own: {reader.name} is written by hand, and "
                "reads it whole",
                source=stage.placed_at,
                hint=f"use compute_root, and bind the loops of {stage.name}",
            )
