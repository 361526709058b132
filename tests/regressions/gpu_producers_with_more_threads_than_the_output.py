"""Producers bind a thread axis that the output lacks, and the output has a store predicate on it.

A stencil is read both directly and through a gather, and the tile size is symbolic.
"""

import numpy as np

import treadle
from treadle import te, tir

x = te.placeholder((17, 31), "int32", name="x")
picks = te.placeholder((13,), "int32", name="picks")


def stencil_at(i, j):
    return (
        (x[i, j] - tir.Select(te.all((i + 1) >= 0, (i + 1) < 17), x[i + 1, j], -2))
        + te.if_then_else(te.all((i + 1) >= 0, (i + 1) < 17), x[i + 1, j], -2)
    ) + te.if_then_else(te.all((i - 1) >= 0, (j - 1) > -1), x[i - 1, j - 1], 0)


stencil = te.compute((17, 31), stencil_at, name="stencil")
picked = te.compute((13, 31), lambda i, j: stencil[picks[i], j], name="picked")
added = te.compute((13, 31), lambda i, j: picked[i, j] + stencil[i, j], name="added")
out = te.compute((13, 31), lambda i, j: added[i, j] % picked[i, j], name="out")

s = te.create_schedule([out.op])
tile_size = te.var("tile_size")
out_i, out_j = s[out].op.axis
out_jo, _, _, out_ii = s[out].tile(out_j, out_i, tile_size, 3)
thread_x = te.thread_axis("threadIdx.x")
s[out].bind(out_ii, thread_x)
thread_z = te.thread_axis("threadIdx.z")
s[out].bind(out_jo, thread_z)

added_global = s.cache_read(added, "global", [out])
thread_y = te.thread_axis("threadIdx.y")
s[out].set_store_predicate(thread_y.var.equal(0))
s[added_global].compute_at(s[out], out_jo)
added_global_i, added_global_j = s[added_global].op.axis
s[added_global].reorder(added_global_i, added_global_j)
added_global_io, added_global_ii = s[added_global].split(added_global_i, factor=2)
added_global_f = s[added_global].fuse(added_global_io, added_global_ii, added_global_j)
added_global_fo, added_global_fi = s[added_global].split(added_global_f, factor=16)
s[added_global].bind(added_global_fi, thread_z)
added_global_foo, added_global_foi = s[added_global].split(added_global_fo, factor=1)
thread_y = te.thread_axis("threadIdx.y")
s[added_global].bind(added_global_foi, thread_y)
added_global_fooo, added_global_fooi = s[added_global].split(added_global_foo, factor=3)
s[added_global].bind(added_global_fooi, thread_x)
s[added_global].reorder(added_global_fi, added_global_fooo, added_global_foi, added_global_fooi)

s[added].set_scope("local")
s[added].compute_at(s[added_global], added_global_fi)
s[picked].compute_at(s[out], out_jo)
picked_i, picked_j = s[picked].op.axis
s[picked].unroll(picked_i)
s[picked].split(picked_j, nparts=7)

s[stencil].compute_at(s[out], out_jo)
stencil_i, stencil_j = s[stencil].op.axis
stencil_jo, stencil_io, stencil_ji, stencil_ii = s[stencil].tile(stencil_j, stencil_i, 3, 8)
s[stencil].reorder(stencil_jo, stencil_ii, stencil_io, stencil_ji)
s[stencil].bind(stencil_ji, te.thread_axis("vthread"))
stencil_ioo, stencil_ioi = s[stencil].split(stencil_io, factor=1)
s[stencil].bind(stencil_ioi, thread_y)
s[stencil].unroll(stencil_jo)
s[stencil].vectorize(stencil_ioo)
s[stencil].vectorize(stencil_ii)

x_shared = s.cache_read(x, "shared", [stencil])
s[stencil].storage_align(stencil_j, 2, 0)
s[x_shared].compute_at(s[out], out_jo)
x_shared_i, x_shared_j = s[x_shared].op.axis
_, x_shared_ji = s[x_shared].split(x_shared_j, factor=3)
s[x_shared].bind(x_shared_ji, thread_x)
s[x_shared].storage_align(x_shared_i, 16, 13)

args = [x, picks, out, tile_size]
kernel, gpu = treadle.build(s, args, "cuda"), treadle.simulator()

rng = np.random.default_rng(0)
for tile in (3, 4):
    x_in, picks_in = rng.integers(-9, 10, (17, 31), "int32"), rng.integers(0, 17, 13, "int32")
    sums = x_in + np.pad(x_in, 1)[:17, :31]
    with np.errstate(divide="ignore"):  # x % 0 is 0, in NumPy as in Treadle.
        expected = (sums[picks_in] + sums[:13]) % sums[picks_in]

    *inputs, output = (treadle.nd.array(each, gpu) for each in (x_in, picks_in, ~expected))
    kernel(*inputs, output, tile)
    np.testing.assert_array_equal(output.numpy(), expected)
