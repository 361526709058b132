"""Row reductions on a GPU, for softmax and layer_norm. A group of threads shares each row.

A short row gets a warp or part of one, and a long row a block. If the group's registers can hold
the row, it is read once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.threads import WARP, bind, lanes_of, split_into
from treadle.ops.sizes import ceil_divide, ceil_pow2
from treadle.target import Target

# With more threads than the largest, each has too few registers.
_SMALLEST_BLOCK, _LARGEST_BLOCK = 128, 512
_MOST_HELD_VECTORS = 8


@dataclass(frozen=True)
class RowGroup:
    threads: int
    lanes: int
    # The vectors that each thread holds, or None if each pass reads the row again.
    held: int | None


def row_group_for(dtype: str, length: int, target: Target) -> RowGroup:
    widest = lanes_of(dtype)
    # Rows that are not aligned are best read one element to a thread.
    lanes = widest if length % widest == 0 else 1
    vectors = ceil_pow2(ceil_divide(length, widest))
    threads = max(min(vectors, WARP), vectors // _MOST_HELD_VECTORS)
    if threads > (most := min(target.max_num_threads, _LARGEST_BLOCK)):
        return RowGroup(most, lanes, None)
    return RowGroup(threads, lanes, vectors // threads * (widest // lanes))


def row_groups_for(
    dtype: str, length: int, target: Target
) -> Iterator[tuple[int, int, int | None]]:
    """The fields of each `RowGroup` that can take such a row."""
    lanes = row_group_for(dtype, length, target).lanes
    for threads in (WARP << power for power in range(5)):
        if threads <= target.max_num_threads:
            yield threads, lanes, None
            held = ceil_pow2(ceil_divide(length, threads * lanes))
            if held * lanes <= 2 * _MOST_HELD_VECTORS * lanes_of(dtype):
                yield threads, lanes, held


class Rows:
    """Declares stages whose elements are [row, thread, vector, lane], and then schedules them."""

    def __init__(self, group: RowGroup, rows: Any, length: Any) -> None:
        self._group, self._rows, self._length = group, rows, length
        width = group.threads * group.lanes
        self._vectors = group.held or ceil_divide(length, width)
        # As the result's shape, this refuses a row that is too long to hold, or not whole vectors.
        taken = te.min(length, width * group.held) if group.held else length
        self.shape = rows, taken // group.lanes * group.lanes
        self._distributed: list[Any] = []
        self._reductions: list[Any] = []

    def _column(self, thread: Any, vector: Any, lane: Any) -> Any:
        return (vector * self._group.threads + thread) * self._group.lanes + lane

    def is_inside(self, place: tuple[Any, ...]) -> Any:
        return self._column(place[1], place[2], self._group.lanes - 1) < self._length

    def each(self, name: str, formula: Callable[[tuple[Any, ...]], Any]) -> Any:
        shape = self._rows, self._group.threads, self._vectors, self._group.lanes
        stage = te.compute(shape, lambda i, t, step, lane: formula((i, t, step, lane)), name=name)
        self._distributed.append(stage)
        return stage

    def read(self, x: Any, filler: float) -> Any:
        def element(place: tuple[Any, ...]) -> Any:
            value = x[place[0], self._column(*place[1:])]
            return te.if_then_else(self.is_inside(place), value, te.const(filler, x.dtype))

        return self.each("held", element)

    def reduce(self, name: str, reducer: Any, term: Callable[[tuple[Any, ...]], Any]) -> Any:
        extents = {"thread": self._group.threads, "step": self._vectors, "lane": self._group.lanes}
        axes = [te.reduce_axis((0, extent), name=axis) for axis, extent in extents.items()]
        result = te.compute(
            (self._rows,), lambda i: reducer(term((i, *axes)), axis=axes), name=name
        )
        self._reductions.append(result[0] if isinstance(result, tuple) else result)
        return result

    def place(self, i: Any, j: Any) -> tuple[Any, ...]:
        threads, lanes, held = self._group.threads, self._group.lanes, self._group.held
        vector = j // (threads * lanes)
        return i, j // lanes % threads, vector % held if held else vector, j % lanes

    def schedule(self, out: Any, *per_row: Any) -> te.Schedule:
        group, s = self._group, te.create_schedule(out.op)
        i, j = out.op.axis
        block, row = s[out].split(i, max(_SMALLEST_BLOCK // group.threads, 1))
        if group.held:
            whole, vector, thread, lane = split_into(
                s[out], j, group.held, group.threads, group.lanes
            )
            s[out].reorder(block, whole, row, thread, vector, lane)
            bind(s[out], block_y=whole)
            s[out].unroll(vector)
        else:
            vector, thread, lane = split_into(s[out], j, group.threads, group.lanes)
            s[out].reorder(thread, vector, lane)
        bind(s[out], block_x=block, thread_y=row, thread_x=thread)
        s[out].vectorize(lane)
        # Outside the loop over threads, a private stage holds only what its own thread reads.
        for stage in (*per_row, *self._reductions):
            s[stage].compute_at(s[out], row)
        for reduction in self._reductions:
            across, vectors, lanes = reduction.op.reduce_axis
            bind(s[reduction], thread_x=across)
            s[reduction].unroll(lanes)
            s[reduction].unroll(vectors)
        for stage in self._distributed:
            if group.held:
                s[stage].compute_at(s[out], row)
                s[stage].set_scope("local")
                s[stage].unroll(stage.op.axis[2])
                s[stage].vectorize(stage.op.axis[3])
            else:
                s[stage].compute_inline()
        return s
