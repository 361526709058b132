"""spmm on a GPU. A group of threads reads whole rows of `x`, and keeps its sums in registers."""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.groups import BLOCK, group_for, halvings
from treadle.ops.gpu.threads import bind, sizes, split_into
from treadle.ops.problems import Choices, Program, Sparse, csr_placeholders
from treadle.ops.sizes import ceil_divide, ceil_pow2
from treadle.target import Target

# The entries that a thread takes in one iteration of `turn`. Their loads are in flight together.
_UNROLLED = 4


@dataclass(frozen=True)
class Plan:
    dtype: str
    index_dtype: str
    width: int
    threads: int
    lanes: int
    # The groups that share the entries of one row.
    groups: int


def plan(problem: Sparse, target: Target) -> Plan:
    threads, lanes = group_for(problem)
    batches = problem.entries // (problem.rows * _UNROLLED)
    groups = min(ceil_pow2(batches + 1) // 2 or 1, BLOCK // threads)
    return Plan(problem.dtype, problem.index_dtype, problem.width, threads, lanes, groups)


def choices(problem: Sparse, target: Target) -> Choices:
    most = group_for(problem)[0]
    return {"threads": halvings(most), "groups": halvings(BLOCK // most)}


def program(plan: Plan) -> Program:
    (rows, count), width = sizes("rows count"), plan.width
    entries, groups = te.size_var("entries", plan.index_dtype), plan.groups
    starts, columns, values = csr_placeholders(plan, rows, entries)
    x = te.placeholder((count, width), plan.dtype, name="x")

    def length(i: Any) -> Any:
        return starts[i + 1] - starts[i]

    def offset(group: Any, turn: Any, slot: Any) -> Any:
        return (turn * _UNROLLED + slot) * groups + group

    def gather(i: Any, group: Any, turn: Any, slot: Any, j: Any) -> Any:
        # A branch between these loads would make each wait for the one before.
        return x[columns[starts[i] + te.min(offset(group, turn, slot), length(i) - 1)], j]

    def share(i: Any, group: Any, j: Any) -> Any:
        turn = te.reduce_axis((0, ceil_divide(length(i), _UNROLLED * groups)), "turn")
        slot = te.reduce_axis((0, _UNROLLED), "slot")
        k = offset(group, turn, slot)
        term = values[starts[i] + k] * gathered[i, group, turn, slot, j]
        return te.sum(term, axis=[turn, slot], where=k < length(i))

    gathered: Any = te.compute((rows, groups, entries, _UNROLLED, width), gather, name="gathered")
    partial: Any = te.compute((rows, groups, width), share, name="partial")
    across = te.reduce_axis((0, groups), "group")
    total: Any = te.compute(
        (rows, width), lambda i, j: te.sum(partial[i, across, j], axis=across), name="total"
    )
    out: Any = te.compute((rows, width), lambda i, j: total[i, j], name="out")

    s = te.create_schedule(out.op)
    block, row = s[out].split(out.op.axis[0], min(BLOCK // (plan.threads * groups), 64))
    strip, thread, lane = split_into(s[out], out.op.axis[1], plan.threads, plan.lanes)
    s[out].reorder(block, strip, row, thread, lane)
    bind(s[out], block_x=block, block_y=strip, thread_z=row, thread_x=thread)
    s[out].vectorize(lane)

    s[total].compute_at(s[out], thread)
    s[total].reorder(across, total.op.axis[1])
    if groups > 1:
        bind(s[total], thread_y=across)
    turn, slot = partial.op.reduce_axis
    s[partial].compute_at(s[total], across)
    s[partial].reorder(turn, slot, partial.op.axis[-1])
    s[partial].unroll(slot)
    s[gathered].compute_at(s[partial], turn)
    s[gathered].unroll(gathered.op.axis[-2])
    s[gathered].vectorize(gathered.op.axis[-1])
    return Program(s, [starts, columns, values, x, out])
