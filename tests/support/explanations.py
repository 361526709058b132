"""Helpers for the tests of explanations."""

from support.gpu import bind
from treadle import te


def losses(explanation, kind):
    return [loss for loss in explanation.losses if loss.kind == kind]


def transposition(size, dtype="float32", padding=0):
    """Through tiles of 32 x 32 in shared memory, on blocks of 32 x 8 threads."""
    x = te.placeholder((size, size), dtype, name="x")
    y = te.compute((size, size), lambda i, j: x[j, i], name="y")
    s = te.create_schedule(y.op)
    tile = s.cache_read(x, "shared", [y])
    i_block, j_block, i, j = s[y].tile(*y.op.axis, 32, 32)
    bind(s[y], (i_block, "blockIdx.y"), (j_block, "blockIdx.x"))
    s[tile].compute_at(s[y], j_block)
    for stage, (row, column) in ((s[y], (i, j)), (s[tile], tile.op.axis)):
        bind(stage, (stage.split(row, 8)[1], "threadIdx.y"), (column, "threadIdx.x"))
    s[tile].storage_align(tile.op.axis[0], 32, padding)
    return s, [x, y]
