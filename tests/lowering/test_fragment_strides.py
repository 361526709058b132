"""The strides that an intrinsic may declare for a wmma fragment."""

import numpy as np
import pytest

import treadle
from treadle import te, tir


def two_fragments_side_by_side(row_stride):
    """A 16 x 16 by 16 x 32 product. `row_stride()` is declared for the 16 x 32 accumulator."""

    def buffer(tensor, scope):
        stride = row_stride() if scope == "wmma.accumulator" else te.var("stride")
        return tir.decl_buffer(
            tensor.shape, tensor.dtype, scope=scope, strides=[stride, 1], offset_factor=8
        )

    def fragment(tile):
        """Right whether the offset counts a row of fragments by elements or by whole tiles."""
        return tile.data, tile.elem_offset // 256 + tile.elem_offset % 256 // 16

    def call(name, *args):
        return tir.call_intrin("handle", f"tir.tvm_{name}", *args)

    def described(tile):
        data, index = fragment(tile)
        return data, 16, 16, 16, index

    def mover(dtype, source, destination):
        x = te.placeholder((16, 16), dtype)
        y = te.compute(x.shape, lambda i, j: x[i, j])

        def body(ins, outs):
            loading = destination.startswith("wmma")
            tile, memory = (outs[0], ins[0]) if loading else (ins[0], outs[0])
            rows = memory.access_ptr("r" if loading else "w"), memory.strides[0], "row_major"
            name = "load_matrix_sync" if loading else "store_matrix_sync"
            return call(name, *described(tile), *rows)

        binds = {x: buffer(x, source), y: buffer(y, destination)}
        return te.decl_tensor_intrin(y.op, body, binds=binds)

    def product(columns):
        x, y = te.placeholder((16, 16), "float16"), te.placeholder((16, columns), "float16")
        k = te.reduce_axis((0, 16))

        def element(i, j):
            return te.sum(x[i, k].astype("float32") * y[k, j].astype("float32"), axis=k)

        return x, y, te.compute((16, columns), element)

    def multiply(ins, outs):
        tiles = outs[0], ins[0], ins[1], outs[0]
        step = call("mma_sync", *(part for tile in tiles for part in fragment(tile)))
        return tir.stmt_seq(call("fill_fragment", *described(outs[0]), 0.0), step)

    scopes = "wmma.matrix_a", "wmma.matrix_b", "wmma.accumulator"
    unit = product(16)
    binds = {tensor: buffer(tensor, scope) for tensor, scope in zip(unit, scopes, strict=True)}
    mma = te.decl_tensor_intrin(unit[2].op, multiply, binds=binds)

    a, b, c = product(32)
    s = te.create_schedule(c.op)
    total = s.cache_write(c, scopes[2])
    left, right = (s.cache_read(x, at, [total]) for x, at in zip((a, b), scopes, strict=False))
    block, row = s[c].split(c.op.axis[0], 16)
    tile, column = s[c].split(c.op.axis[1], 16)
    s[c].reorder(block, tile, row, column)
    s[c].bind(block, te.thread_axis("blockIdx.x"))
    s[c].tensorize(row, mover("float32", scopes[2], "global"))
    s[total].compute_at(s[c], block)
    tile, column = s[total].split(s[total].op.axis[1], 16)
    s[total].reorder(tile, s[total].op.axis[0], column)
    s[total].tensorize(s[total].op.axis[0], mma)
    for operand, scope in zip((left, right), scopes, strict=False):
        s[operand].compute_at(s[total], tile)
        s[operand].tensorize(operand.op.axis[0], mover("float16", "global", scope))

    rng, device = np.random.default_rng(0), treadle.simulator()
    x, y = (rng.integers(-3, 4, shape).astype("float16") for shape in [(16, 16), (16, 32)])
    out = treadle.nd.empty((16, 32), "float32", device)
    kernel = treadle.build(s, [a, b, c], "cuda -arch=sm_80")
    kernel(treadle.nd.array(x, device), treadle.nd.array(y, device), out)
    np.testing.assert_array_equal(out.numpy(), x.astype("float32") @ y.astype("float32"))


@pytest.mark.slow
@pytest.mark.parametrize("stride", [lambda: te.var("stride"), lambda: 16, lambda: 32])
def test_a_fragment_has_its_own_stride_or_that_of_its_cache(stride):
    two_fragments_side_by_side(stride)


def test_any_other_stride_is_refused():
    with pytest.raises(treadle.errors.ScheduleError, match="asks for the strides"):
        two_fragments_side_by_side(lambda: 48)
