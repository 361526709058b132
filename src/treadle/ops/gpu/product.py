"""Shared-memory and register-tiled GEMM on a GPU, for matmul and conv2d.

A block of 16 x 16 threads computes a tile. A thread's share is a few squares of one vector's side,
16 vectors apart, so that neighbouring threads read neighbouring vectors of shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from treadle import te
from treadle.ops.gpu.threads import bind, lanes_of, split_into
from treadle.ops.problems import Choices
from treadle.ops.sizes import ceil_divide
from treadle.target.gpu import Gpu

_SIDE = 16
# The float32 values in a 32-byte sector: what a warp reads of each row when it fetches along k.
_RUN = 8
# A depth above _DEEP is summed in pieces of _PIECE, so that rounding loses no small term.
_DEEP, _PIECE = 1 << 13, 1 << 10


@dataclass(frozen=True)
class Tiles:
    """What a block computes, and the depth that it takes in one iteration."""

    rows: int
    columns: int
    depth: int
    is_double_buffered: bool
    is_in_pieces: bool = False


def tiles_for(gpu: Gpu, dtype: str, batch: int, rows: int, columns: int, depth: int) -> Tiles:
    """Large tiles need fewer loads for each product, and small ones fill a GPU with less work."""
    small = _SIDE * lanes_of(dtype)
    large = 2 * small
    blocks = batch * ceil_divide(rows, large) * ceil_divide(columns, large)
    if min(rows, columns) > small and blocks >= gpu.multiprocessors:
        # Double buffering would need over 128 registers, and leave room for only one block.
        return Tiles(large, large, 16, is_double_buffered=False)
    return Tiles(small, small, 16, is_double_buffered=True, is_in_pieces=depth > _DEEP)


def tile_choices(dtype: str) -> Choices:
    sides = [_SIDE * lanes_of(dtype) * count for count in (1, 2)]
    return {
        "tiles.rows": sides,
        "tiles.columns": sides,
        "tiles.depth": [_RUN, 2 * _RUN, 4 * _RUN],
        "tiles.is_double_buffered": [True, False],
    }


class Factor(NamedTuple):
    """`element(batch, position, k)` has a row of the left factor, or a column of the right."""

    name: str
    extent: Any
    element: Callable[[Any, Any, Any], Any]
    is_adjacent_in_depth: bool


class Product:
    """Its factors are padded with zeros to whole tiles, so the inner loop has no guards."""

    def __init__(self, tiles: Tiles, batch: Any, depth: Any, left: Factor, right: Factor) -> None:
        self._tiles, self._factors = tiles, (left, right)
        steps = ceil_divide(depth, tiles.depth)

        def padded(factor: Factor, side: int) -> Any:
            def element(n: Any, tile: Any, step: Any, k: Any, i: Any) -> Any:
                position, level = tile * side + i, step * tiles.depth + k
                value = factor.element(n, position, level)
                is_inside = te.all(position < factor.extent, level < depth)
                return te.if_then_else(is_inside, value, te.const(0, value.dtype))

            shape = batch, ceil_divide(factor.extent, side), steps, tiles.depth, side
            return te.compute(shape, element, name=f"{factor.name}_tile")

        a, b = self._shared = padded(left, tiles.rows), padded(right, tiles.columns)
        step, k = te.reduce_axis((0, steps), "step"), te.reduce_axis((0, tiles.depth), "k")
        self._sum: Any = te.compute(
            (batch, a.shape[1], b.shape[1], tiles.rows, tiles.columns),
            lambda n, p, q, i, j: te.sum(a[n, p, step, k, i] * b[n, q, step, k, j], axis=[step, k]),
            name="total",
        )

    def __call__(self, n: Any, i: Any, j: Any) -> Any:
        rows, columns = self._tiles.rows, self._tiles.columns
        return self._sum[n, i // rows, j // columns, i % rows, j % columns]

    def schedule(self, s: te.Schedule, out: Any, batch: Any, rows: Any, columns: Any) -> None:
        """`out` reads one element of the product in each iteration of these three loops."""
        tiles, accumulator, lanes = self._tiles, self._sum, lanes_of(out.dtype)
        i = split_into(s[out], rows, tiles.rows // (_SIDE * lanes), _SIDE, lanes)
        j = split_into(s[out], columns, tiles.columns // (_SIDE * lanes), _SIDE, lanes)
        s[out].reorder(batch, *(loop for pair in zip(i, j, strict=True) for loop in pair))
        bind(s[out], block_z=batch, block_y=i[0], block_x=j[0], thread_y=i[2], thread_x=j[2])
        for square in (i[1], j[1]):
            s[out].bind(square, te.thread_axis("vthread"))
        s[out].unroll(i[3])
        s[out].vectorize(j[3])

        step, k = accumulator.op.reduce_axis
        s[accumulator].compute_at(s[out], j[2])
        if tiles.is_in_pieces:
            piece = s.rfactor(accumulator, s[accumulator].split(step, _PIECE // tiles.depth)[0])
            (across,) = s[accumulator].op.reduce_axis
            s[accumulator].reorder(across, *s[accumulator].op.axis)
            s[piece].compute_at(s[accumulator], across)
            accumulator, (k, step) = piece, piece.op.reduce_axis
        s[accumulator].reorder(step, k, *accumulator.op.axis)
        s[accumulator].unroll(k)
        for shared, factor in zip(self._shared, self._factors, strict=True):
            private: Any = s.cache_read(shared, "local", [accumulator])
            s[private].compute_at(s[accumulator], k)
            s[private].vectorize(private.op.axis[-1])
            s[shared].compute_at(s[accumulator], step)
            _fetch(s[shared], lanes, factor.is_adjacent_in_depth)
            if tiles.is_double_buffered:
                s[shared].double_buffer()


def _fetch(stage: Any, lanes: int, is_adjacent_in_depth: bool) -> None:
    """Fetch a tile cooperatively, in vectors along the dimension that is contiguous."""
    k, i = stage.op.axis[-2:]
    stage.set_scope("shared")
    if is_adjacent_in_depth:
        run, vector, lane = split_into(stage, k, _RUN // lanes, lanes)
        stage.reorder(run, i, vector, lane)
        vectors = stage.fuse(run, i, vector)
        # The stores are transposed. This puts those of a warp in different banks.
        stage.storage_align(k, 2 * lanes, lanes)
    else:
        vector, lane = stage.split(i, lanes)
        vectors = stage.fuse(k, vector)
    outer, y, x = split_into(stage, vectors, _SIDE, _SIDE)
    bind(stage, thread_y=y, thread_x=x)
    stage.unroll(outer)
    stage.vectorize(lane)
