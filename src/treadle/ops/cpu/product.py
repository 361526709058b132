"""Register-tiled GEMM with the right operand packed into panels, for matmul and conv2d.

A task packs a few panels of the right operand, each one tile wide and the whole depth long, into
its core's cache. It then multiplies each panel by a few rows at a time of the left operand, which
is not packed. A tile's accumulators stay in registers to the end, so an activation is free.

A task with few rows may instead keep its accumulators in the cache, and pack the depth in pieces.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.ops.problems import Choices
from treadle.ops.sizes import ceil_divide, floor_pow2
from treadle.target.cpu import Capacities

# With fewer tasks for each core, one that finishes early has none to take over.
_TASKS_PER_CORE = 4
_FEW_PANELS, _MOST_PANELS = 4, 32
# Waking a thread takes about as long as this many multiplications.
_LEAST_PARALLEL_WORK = 1 << 17


@dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    # How many panels a task packs, and among how many tasks the rows are divided.
    panels: int
    row_parts: int
    is_parallel: bool
    # How much of the depth is packed at a time. Zero is all of it.
    depth: int = 0
    # If not, the right operand is read in place, which is enough for one band of rows.
    is_packed: bool = True


def choose_tiles(machine: Capacities, batch: int, rows: int, depth: int, columns: int) -> Tiles:
    vectors = 2 if columns > machine.lanes else 1
    width = vectors * machine.lanes
    # The accumulators, a row of the panel, and one value of the left operand fill the registers.
    height = min((machine.registers - 4) // 2, 12, floor_pow2(2 * rows - 1))
    is_parallel = batch * rows * depth * columns >= _LEAST_PARALLEL_WORK
    cores, across = machine.cores if is_parallel else 1, ceil_divide(columns, width)
    panel = max(depth * width, 1)
    fitting = machine.cache // 2 // panel
    if rows * depth > 4 * machine.cache and fitting in (1, 2) and across >= 16 * cores:
        # One wider panel fits, which the left operand streams past more slowly.
        return Tiles(height * 2 // 3, 3 * machine.lanes, 1, 1, is_parallel)
    if rows * depth > machine.cache:
        # The left operand comes from further away for each task, which costs more than a panel
        # that has spilled to the next cache.
        fitting = max(fitting, min(_FEW_PANELS, 4 * machine.cache // panel))
    spare = batch * across // (_TASKS_PER_CORE * cores)
    # Each part of the rows packs the panels again, which only many rows can pay for.
    most_parts = rows // (16 * height)
    panels = min(fitting, _MOST_PANELS, 2 * across - 1, max(spare, _FEW_PANELS * (most_parts > 1)))
    tasks = batch * ceil_divide(across, floor_pow2(panels))
    parts = 1 if tasks >= _TASKS_PER_CORE * cores else min(cores, most_parts)
    return Tiles(height, width, floor_pow2(panels), floor_pow2(parts), is_parallel)


def tile_choices(machine: Capacities) -> Choices:
    return {
        "tiles.rows": range(1, machine.registers - 1),
        "tiles.columns": [machine.lanes * vectors for vectors in range(1, 7)],
        "tiles.panels": [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128],
        "tiles.row_parts": [2**power for power in range(7)],
        "tiles.is_parallel": [True, False],
    }


class Product:
    """`self[n, i, j]` is the sum of `left(n, i, *k) * right(n, j, *k)` over the indices `k`.

    `right` is also asked for columns past the last, where it may give any number.
    """

    def __init__(
        self,
        sizes: tuple[Any, Any, Any],
        depths: dict[str, Any],
        left: Callable[..., Any],
        right: Callable[..., Any],
        tiles: Tiles,
    ) -> None:
        batch, rows, columns = sizes
        height, width = tiles.rows, tiles.columns
        down, across = (rows + height - 1) // height, (columns + width - 1) // width
        self._tiles = tiles
        # The loop over pieces of the depth, if `schedule` makes one.
        self.piece: Any = None
        self.packed = te.compute(
            (batch, across, *depths.values(), width),
            lambda n, panel, *at: right(n, panel * width + at[-1], *at[:-1]),
            name="packed",
            varargs_names=[*depths, "lane"],
        )
        k = [te.reduce_axis((0, size), name) for name, size in depths.items()]

        def element(n: Any, band: Any, panel: Any, row: Any, lane: Any) -> Any:
            # A band past the last row repeats it, so that every tile is full.
            value = left(n, te.min(band * height + row, rows - 1), *k)
            return te.sum(value * self.packed[n, panel, *k, lane], axis=k)

        self.tile = te.compute((batch, down, across, height, width), element, name="tile")

    def __getitem__(self, place: tuple[Any, Any, Any]) -> Any:
        (n, i, j), height, width = place, self._tiles.rows, self._tiles.columns
        return self.tile[n, i // height, j // width, i % height, j % width]

    def schedule(self, s: te.Schedule, out: te.Tensor, axes: Sequence[Any]) -> None:
        """`axes` are the loops of `out` over n, i and j. The packing is left to the caller."""
        tiles, stage, (n, i, j) = self._tiles, s[out], axes
        band, panel, row, lane = stage.tile(i, j, tiles.rows, tiles.columns)
        group, panel = stage.split(panel, tiles.panels)
        part, band = stage.split(band, nparts=tiles.row_parts)
        stage.reorder(n, group, part, band, panel, row, lane)
        task = stage.fuse(n, group, part)
        if tiles.is_parallel:
            stage.parallel(task)
        stage.vectorize(lane)

        sums, home = s[self.tile], (stage, task)
        sums.compute_at(stage, task if tiles.depth else panel)
        if tiles.depth:
            # Each piece is summed from zero, so a long sum keeps its small terms.
            piece = s.rfactor(self.tile, sums.split(sums.op.reduce_axis[0], tiles.depth)[0])
            (self.piece,), (*_, band, panel, row, lane) = sums.op.reduce_axis, sums.op.axis
            sums.reorder(self.piece, band, panel, row, lane)
            sums.unroll(row)
            sums.vectorize(lane)
            s[piece].compute_at(sums, panel)
            sums, home = s[piece], (sums, self.piece)
        *_, row, lane = sums.op.axis
        sums.reorder(*sums.op.reduce_axis, row, lane)
        sums.unroll(row)
        sums.vectorize(lane)
        if tiles.is_packed:
            s[self.packed].compute_at(*home)
        else:
            s[self.packed].compute_inline()
