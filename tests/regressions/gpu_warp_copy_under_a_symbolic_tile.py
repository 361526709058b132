"""A concatenation is read through warp memory and a shared copy with a symbolic tile size.

Producers bind other thread axes than their consumers do. A scalar reduction over a tuple has a
kernel of its own, and the last call has an empty input.
"""

import numpy as np

import treadle
from treadle import te, tir

n = te.var("n")
m = te.var("m")
columns = te.var("columns")
rows = te.var("rows")
tail = te.placeholder((n,), "int32", name="tail")
head = te.placeholder((m,), "int32", name="head")
offsets = te.placeholder((rows, columns), "int32", name="offsets")
compose_affine = te.comm_reducer(
    lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]),
    lambda slope, offset: (tir.const(1, slope), tir.const(0, offset)),
)
joined = te.compute((m + n,), lambda i: tir.Select(i < m, head[i], tail[i - m]), name="joined")


def chain_at():
    k = te.reduce_axis((0, m + n), name="k")
    return compose_affine(((joined[k] * 2) + 1, joined[k] + k), axis=[k])


slope, offset = te.compute((), chain_at, name="chain")
picks = te.compute((rows, columns), lambda i, j: ((m + n) - 1) - offsets[i, j], name="picks")


def picked_at(i, j):
    return te.if_then_else(
        te.any(picks[i, j] <= -1, ((m + n) - 1) < picks[i, j]), 0, joined[picks[i, j]]
    )


picked = te.compute((rows, columns), picked_at, name="picked")

s = te.create_schedule([slope.op, picked.op])
picked_i, picked_j = s[picked].op.axis
picked_io, picked_ii = s[picked].split(picked_i, factor=16)
picked_iio, picked_iii = s[picked].split(picked_ii, nparts=4)
picked_jo, picked_ji = s[picked].split(picked_j, factor=32)
picked_jio, picked_jii = s[picked].split(picked_ji, nparts=8)
s[picked].reorder(picked_io, picked_jo, picked_iio, picked_jio, picked_iii, picked_jii)
block_x = te.thread_axis("blockIdx.x")
s[picked].bind(picked_jo, block_x)
thread_y = te.thread_axis("threadIdx.y")
s[picked].bind(picked_iio, thread_y)
thread_x = te.thread_axis("threadIdx.x")
s[picked].bind(picked_jio, thread_x)
s[picked].pragma(picked_jii, "unroll")

s[picks].set_scope("shared")
s[picks].compute_at(s[picked], picked_iii)
_, picks_j = s[picks].op.axis
picks_jo, picks_ji = s[picks].split(picks_j, factor=3)
s[picks].vectorize(picks_ji)
s[picks].bind(picks_jo, thread_y)

slope_f = s[slope].fuse()
slope_fo, slope_fi = s[slope].split(slope_f, factor=4)
s[slope].vectorize(slope_fi)
slope_foo, slope_foi = s[slope].split(slope_fo, factor=4)
s[slope].bind(slope_foi, thread_x)
s[slope].bind(slope_foo, block_x)

joined_i = s[joined].op.axis[0]
joined_io, joined_ii = s[joined].split(joined_i, factor=6)
joined_iio, joined_iii = s[joined].split(joined_ii, nparts=1)
joined_iiio, joined_iiii = s[joined].split(joined_iii, nparts=2)
s[joined].reorder(joined_io, joined_iio, joined_iiio, joined_iiii)
s[joined].bind(joined_io, block_x)
vthread = te.thread_axis("vthread")
s[joined].bind(joined_iio, vthread)
s[joined].bind(joined_iiio, thread_x)
s[joined].unroll(joined_iiii)

head_shared = s.cache_read(head, "shared", [joined])
s[head_shared].compute_at(s[joined], joined_iiio)
head_shared_i = s[head_shared].op.axis[0]
head_shared_io, head_shared_ii = s[head_shared].split(head_shared_i, factor=4)
tile_size = te.var("tile_size")
head_shared_iio, head_shared_ioo, head_shared_iii, head_shared_ioi = s[head_shared].tile(
    head_shared_ii, head_shared_io, tile_size, 4
)
s[head_shared].reorder(head_shared_iio, head_shared_iii, head_shared_ioo, head_shared_ioi)
head_shared_iiio, _ = s[head_shared].split(head_shared_iii, factor=7)
s[head_shared].bind(head_shared_ioo, vthread)
s[head_shared].bind(head_shared_iio, thread_x)
s[head_shared].vectorize(head_shared_iiio)

head_warp = s.cache_read(head, "warp", [head_shared])
tail_shared = s.cache_read(tail, "shared", [joined])
s[tail_shared].compute_at(s[joined], joined_iiio)
tail_local = s.cache_write(tail_shared, "local")

tail_shared_i = s[tail_shared].op.axis[0]
s[tail_shared].bind(tail_shared_i, te.thread_axis("threadIdx.z"))
s[tail_local].compute_at(s[joined], joined_iio)
s[head_warp].compute_at(s[joined], joined_iiio)
head_warp_i = s[head_warp].op.axis[0]
_, head_warp_ii = s[head_warp].split(head_warp_i, factor=16)
s[head_warp].bind(head_warp_ii, thread_x)

args = [columns, tail, head, offsets, slope, offset, picked, tile_size]
kernel, gpu = treadle.build(s, args, "cuda"), treadle.simulator()

rng = np.random.default_rng(0)
for tail_size, head_size, shape, tile in [
    (33, 16, (6, 5), 4),
    (33, 7, (5, 12), 16),
    (0, 7, (8, 11), 16),
]:
    tail_in, head_in = (rng.integers(-9, 10, each, "int32") for each in (tail_size, head_size))
    values = np.concatenate([head_in, tail_in]).tolist()
    offsets_in = rng.choice([-2_000_000_000, *range(-1, len(values) + 1), 2_000_000_000], shape)
    affine = 1, 0
    for k, value in enumerate(values):
        affine = affine[0] * (2 * value + 1), affine[1] * (2 * value + 1) + value + k
    gathered = [[values[-1 - i] if 0 <= i < len(values) else 0 for i in row] for row in offsets_in]
    expected = [*(np.array(each % 2**32).astype("int32") for each in affine), np.int32(gathered)]

    inputs = [
        treadle.nd.array(each.astype("int32"), gpu) for each in (tail_in, head_in, offsets_in)
    ]
    outputs = [treadle.nd.array(np.asarray(~each), gpu) for each in expected]
    kernel(shape[1], *inputs, *outputs, tile)
    for output, answer in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output.numpy(), answer)
