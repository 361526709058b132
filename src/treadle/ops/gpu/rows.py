"""Reducing each row with a team of threads, for softmax and layer_norm.

A short row gets a warp or part of one, and a long row a block. If the team's registers can hold
the row, it is read once.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.gpu.threads import WARP, bind, ceil_pow2, cut, lanes_of, pieces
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
    vectors = ceil_pow2(pieces(length, widest))
    threads = max(min(vectors, WARP), vectors // _MOST_HELD_VECTORS)
    if threads > (most := min(target.max_num_threads, _LARGEST_BLOCK)):
        return RowGroup(most, lanes, None)
    return RowGroup(threads, lanes, vectors // threads * (widest // lanes))


def row_groups_for(
    dtype: str, length: int, target: Target
) -> Iterator[tuple[int, int, int | None]]:
    """The fields of each team that can take such a row."""
    lanes = row_group_for(dtype, length, target).lanes
    for threads in (WARP << power for power in range(5)):
        if threads <= target.max_num_threads:
            yield threads, lanes, None
            held = ceil_pow2(pieces(length, threads * lanes))
            if held * lanes <= 2 * _MOST_HELD_VECTORS * lanes_of(dtype):
                yield threads, lanes, held


class Rows:
    """Declares stages whose elements are [row, thread, step, lane], and then schedules them."""

    def __init__(self, row_group: RowGroup, rows: Any, length: Any) -> None:
        self._row_group, self._rows, self._length = row_group, rows, length
        self._steps = row_group.held or pieces(length, row_group.threads * row_group.lanes)
        # As the result's shape, this refuses a row that is too long to hold, or not whole vectors.
        taken = (
            te.min(length, row_group.threads * row_group.lanes * row_group.held)
            if row_group.held
            else length
        )
        self.shape = rows, taken // row_group.lanes * row_group.lanes
        self._dealt: list[Any] = []
        self._totals: list[Any] = []

    def _column(self, thread: Any, step: Any, lane: Any) -> Any:
        return (step * self._row_group.threads + thread) * self._row_group.lanes + lane

    def is_inside(self, place: tuple[Any, ...]) -> Any:
        return self._column(place[1], place[2], self._row_group.lanes - 1) < self._length

    def each(self, name: str, formula: Callable[[tuple[Any, ...]], Any]) -> Any:
        shape = self._rows, self._row_group.threads, self._steps, self._row_group.lanes
        stage = te.compute(shape, lambda i, t, step, lane: formula((i, t, step, lane)), name=name)
        self._dealt.append(stage)
        return stage

    def read(self, x: Any, filler: float) -> Any:
        def element(place: tuple[Any, ...]) -> Any:
            value = x[place[0], self._column(*place[1:])]
            return te.if_then_else(self.is_inside(place), value, te.const(filler, x.dtype))

        return self.each("held", element)

    def reduce(self, name: str, reducer: Any, term: Callable[[tuple[Any, ...]], Any]) -> Any:
        extents = {
            "thread": self._row_group.threads,
            "step": self._steps,
            "lane": self._row_group.lanes,
        }
        axes = [te.reduce_axis((0, extent), name=axis) for axis, extent in extents.items()]
        total = te.compute((self._rows,), lambda i: reducer(term((i, *axes)), axis=axes), name=name)
        self._totals.append(total[0] if isinstance(total, tuple) else total)
        return total

    def place(self, i: Any, j: Any) -> tuple[Any, ...]:
        threads, lanes, held = self._row_group.threads, self._row_group.lanes, self._row_group.held
        step = j // (threads * lanes)
        return i, j // lanes % threads, step % held if held else step, j % lanes

    def schedule(self, out: Any, *per_row: Any) -> te.Schedule:
        row_group, s = self._row_group, te.create_schedule(out.op)
        i, j = out.op.axis
        block, row = s[out].split(i, max(_SMALLEST_BLOCK // row_group.threads, 1))
        if row_group.held:
            whole, step, thread, lane = cut(
                s[out], j, row_group.held, row_group.threads, row_group.lanes
            )
            s[out].reorder(block, whole, row, thread, step, lane)
            bind(s[out], block_y=whole)
            s[out].unroll(step)
        else:
            step, thread, lane = cut(s[out], j, row_group.threads, row_group.lanes)
            s[out].reorder(thread, step, lane)
        bind(s[out], block_x=block, thread_y=row, thread_x=thread)
        s[out].vectorize(lane)
        # Outside the loop over threads, a private stage holds only what its own thread reads.
        for stage in (*per_row, *self._totals):
            s[stage].compute_at(s[out], row)
        for total in self._totals:
            across, steps, lanes = total.op.reduce_axis
            bind(s[total], thread_x=across)
            s[total].unroll(lanes)
            s[total].unroll(steps)
        for stage in self._dealt:
            if row_group.held:
                s[stage].compute_at(s[out], row)
                s[stage].set_scope("local")
                s[stage].unroll(stage.op.axis[2])
                s[stage].vectorize(stage.op.axis[3])
            else:
                s[stage].compute_inline()
        return s
