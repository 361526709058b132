"""Attention on a GPU: a block takes some rows, and sweeps the other side's in tiles.

A tile's scores live in shared memory. The forward formula is one kernel, with the online softmax.
Each other reduction of the scores is a kernel too, and computes them again.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.autoscheduler.copies import bound_variables, is_pack, shared_axis, stored_copies
from treadle.autoscheduler.gpu.threads import bind, fused, split_into
from treadle.autoscheduler.graph import Sizes
from treadle.autoscheduler.scores import Pass, Scores
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.expr import IntImm, Var
from treadle.ir.kernel import WARP_SIZE
from treadle.ir.walk import loads
from treadle.schedule.gathering import own_axes
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.target.gpu import Gpu
from treadle.tensor.axis import IterVar, thread_axis
from treadle.tensor.indexed import root_ranges
from treadle.tensor.operation import ComputeOp, PlaceholderOp

_SIDE = 16
# The rows of a block and the keys of a tile, the largest first.
_SHAPES = (64, 64), (64, 32), (32, 32), (32, 16), (16, 16)
# Each thread holds a sixteenth of the result's width in registers, for each of its rows.
_WIDEST = 128
# What OpenCL promises of every device.
_OPENCL_SHARED_BYTES = 32 << 10
# Computing a score again is cheaper than a barrier and a buffer.
_SPARE_OPERATIONS = 12


def schedule_attention(schedule: Schedule, gpu: Gpu, given: Mapping[Var, int]) -> set[Stage]:
    """Gives the stages that need nothing more."""
    inputs = [e.op.output(0) for e in schedule.stages if isinstance(e.op, PlaceholderOp)]
    scores, done = Scores(schedule.outputs, Sizes(inputs, given), by_tiles=True), set[Stage]()
    shapes = [_shape(each, gpu) for each in scores.passes]
    # If one pass cannot run so, the scores are stored anyway.
    for found, shape in zip(scores.passes, shapes, strict=True) if all(shapes) else ():
        assert shape is not None
        done |= _schedule(schedule, found, scores, *shape)
    return done


def _shape(found: Pass, gpu: Gpu) -> tuple[int, int] | None:
    """The largest whose buffers leave room for a second block."""
    ((sink, row),) = found.results.items()
    assert isinstance(sink, ComputeOp)
    own = [sink.shape[at] for at in own_axes(sink, row, found.members)]
    products = [e for e in found.products if isinstance(e, ComputeOp)]
    depths = [[e.extent for a, e in root_ranges(op).items() if a.reduces] for op in products]
    sizes = [*own, *(size for each in depths for size in each)]
    if len(own) > 1 or sink.num_outputs > 1 or not all(isinstance(e, IntImm) for e in sizes):
        return None
    width, depth = sum(map(int, own)), sum(math.prod(map(int, each)) for each in depths)
    room = gpu.shared_bytes // 2 if gpu.capability else _OPENCL_SHARED_BYTES
    element = max(4, *(each.dtype.bytes for op in found.members for each in op.outputs))
    for rows, keys in _SHAPES if width <= _WIDEST else ():
        count = (rows + keys) * depth + keys * width + (len(products) + 2) * (rows | _SIDE) * keys
        if count * element <= room and rows * width * element <= 64 * 64 * 4:
            return rows, keys
    return None


def _schedule(schedule: Schedule, found: Pass, scores: Scores, rows: int, keys: int) -> set[Stage]:
    ((sink, row),) = found.results.items()
    host, is_online = schedule[sink], scores.is_online(sink)
    own = own_axes(host.op, row, found.members)
    others = [op.output(0) for op in found.members if op is not sink]
    made = schedule.cache_rows(sink.output(0), row, rows, others, keys if is_online else None)
    copies = [schedule[each] for each in made if schedule[each].plan.whole_dimensions]
    block, thread = _schedule_host(host, row, own, rows)
    main, *stored = stored_copies(schedule, copies, host, _SPARE_OPERATIONS)
    main.compute_at(host, thread)
    if is_online:
        key = sweep = main.op.reduce_axis[0]
    else:
        outer = [each for each in main.op.reduce_axis if each is not scores.keys[sink]]
        sweep, inner = main.split(key := scores.keys[sink], keys)
        reorder(main, [*outer, sweep, inner])
    key_axes, done = _key_axes(main, key, copies), {host, *copies}
    for stage in (main, *stored):
        along, columns = key_axes[stage], shared_axis(stage)
        is_private = stage is main or (columns is not None and columns.var not in along)
        if stage is not main:
            stage.compute_at(*((main, sweep) if along else (host, block)))
            stage.set_scope("local" if is_private else "shared")
        if is_private:
            tile = [each for each in stage.op.axis if each.var not in bound_variables(stage)]
            fixed = [each for each in stage.op.axis if each.var in bound_variables(stage)]
            reorder(stage, [*fixed, *(e for e in stage.leaf_iter_vars if e.reduces), *tile])
        elif is_pack(stage, copies):
            _fetch_rows(stage)
        else:
            _share(stage, [each for each in stage.op.axis if each.var in along])
        for tensor in _streamed(stage, along, copies) if columns is not None else ():
            staged = schedule[schedule.cache_read(tensor, "shared", [stage.origin_op])]
            staged.compute_at(main, sweep)
            _fetch(staged)
            done.add(staged)
    how = "with the online softmax" if is_online else "and computes the scores afresh"
    reason = f"a block takes {rows} rows, and sweeps tiles of {keys} keys {how}"
    schedule.reasons.append((sink, reason))
    return done


def _schedule_host(host: Stage, row: int, own: Sequence[int], rows: int) -> tuple[IterVar, IterVar]:
    """Gives the loop over blocks, and the innermost over threads."""
    axes = host.op.axis
    batch = [axis for at, axis in enumerate(axes) if at != row and at not in own]
    if own:
        blocks, band, y = split_into(host, axes[row], rows // _SIDE, _SIDE)
        strip, x = host.split(axes[own[0]], _SIDE)
        host.reorder(*batch, blocks, band, strip, y, x)
        for each in band, strip:
            host.bind(each, thread_axis("vthread"))
    else:
        blocks, y, x = split_into(host, axes[row], rows // _SIDE, _SIDE)
        reorder(host, [*batch, blocks, y, x])
    bind(host, block_x=(block := fused(host, [*batch, blocks])), thread_y=y, thread_x=x)
    return block, x


def _key_axes(main: Stage, key: IterVar, copies: Sequence[Stage]) -> dict[Stage, set[Var]]:
    """The axes of each copy that move from one tile of keys to the next."""
    found, stage_of = {each: set[Var]() for each in copies}, {e.origin_op: e for e in copies}
    found[main].add(key.var)
    for stage in reversed(copies):
        along = found[stage]
        spans = root_ranges(stage.op).items()
        along |= {axis.var for axis, span in spans if not along.isdisjoint(span.min.variables)}
        for load in loads(stage.op.body):
            if (producer := stage_of.get(load.source.op)) is not None:  # type: ignore[attr-defined]
                pairs = zip(producer.op.axis, load.indices, strict=True)
                found[producer] |= {e.var for e, index in pairs if along & index.variables}
    return found


def _streamed(stage: Stage, along: set[Var], copies: Sequence[Stage]) -> list[Any]:
    """The other side's operands of a product."""
    inner = {each.origin_op for each in copies}
    reads = [e for e in loads(stage.op.reduction.source) if e.source.op not in inner]  # type: ignore[attr-defined]
    tensors = [each.source for each in reads]
    return [
        each.source
        for each in reads
        if tensors.count(each.source) == 1
        and len(each.indices) > 1
        and along & each.variables
        and all(
            len(index.variables) == 1 or along.isdisjoint(index.variables) for index in each.indices
        )
        and not any(index.has_loads for index in each.indices)
        and sum(not along.isdisjoint(index.variables) for index in each.indices) == 1
    ]


def _share(stage: Stage, keys: Sequence[IterVar]) -> None:
    """Neighbouring threads take neighbouring rows, and each has a few rows and keys."""
    *axes, lane = stage.op.axis
    terms = stage.op.reduce_axis
    is_statistic = bool(terms) and shared_axis(stage) is None
    if is_statistic or not keys:
        outer, y, x = split_into(stage, lane, _SIDE, _SIDE)
        reorder(stage, [*axes, outer, y, x, *terms])
    else:
        (bands, y), (strips, x) = stage.split(keys[-1], _SIDE), stage.split(lane, _SIDE)
        reorder(stage, [*(e for e in axes if e is not keys[-1]), y, x, *terms, bands, strips])
        # A warp spans two keys, whose scores then lie in different banks.
        stage.storage_align(keys[-1], 2 * _SIDE, _SIDE)
        stage.unroll(bands)
        stage.unroll(strips)
    bind(stage, thread_y=y, thread_x=x)


def _fetch_rows(stage: Stage) -> None:
    """Read along the input's rows. The stores are transposed, into different banks."""
    *axes, lane = stage.op.axis
    if lane.var in stage.op.body[0].indices[-1].variables:
        loop = fused(stage, stage.op.axis)
    else:
        stage.storage_align(axes[-1], 4, 2)
        runs, run = stage.split(axes[-1], _SIDE)
        stage.reorder(runs, lane, run)
        loop = fused(stage, [*axes[:-1], runs, lane, run])
    _, y, x = split_into(stage, loop, _SIDE, _SIDE)
    bind(stage, thread_y=y, thread_x=x)


def _fetch(stage: Stage) -> None:
    if isinstance(width := stage.op.shape[-1], IntImm) and width.value % WARP_SIZE == 0:
        # The two keys that a warp reads at once then lie in different banks.
        stage.storage_align(stage.op.axis[-2], 2, 1)
    _, y, x = split_into(stage, fused(stage, stage.op.axis), _SIDE, _SIDE)
    bind(stage, thread_y=y, thread_x=x)
