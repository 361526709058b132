"""A reduction's `init` passes through warp, shared and local copies, under a symbolic split.

The reduction's range depends on the row, so it differs between threads and virtual threads.
"""

import numpy as np

import treadle
from treadle import te, tir

n = te.var("n")
depth = te.var("depth")
m = te.var("m")
a = te.placeholder((n, depth), "float32", name="a")
b = te.placeholder((depth, m), "float32", name="b")
bias = te.placeholder((m,), "int32", name="bias")


def product_at(i, j):
    k = te.reduce_axis((0, depth), name="k")
    return te.sum(
        a[i, k] * b[k, j], axis=[k], init=tir.Select(te.any(i < 0, i >= depth), 2.0, b[i, j])
    )


product = te.compute((n, m), product_at, name="product")


def sums_at(i, j):
    k = te.reduce_axis((i // 2, i + 1), name="k")
    return te.sum(product[k, j].astype("int32"), axis=[k], init=bias[j])


sums = te.compute((n, m), sums_at, name="sums")

s = te.create_schedule([sums.op])
sums_local = s.cache_write(sums, "local")
sums_i, sums_j = s[sums].op.axis
sums_io, sums_ii = s[sums].split(sums_i, factor=36)
sums_iio, sums_iii = s[sums].split(sums_ii, nparts=3)
sums_iiio, sums_iiii = s[sums].split(sums_iii, nparts=4)
sums_jo, sums_ji = s[sums].split(sums_j, factor=12)
sums_jio, sums_jii = s[sums].split(sums_ji, nparts=1)
sums_jiio, sums_jiii = s[sums].split(sums_jii, nparts=3)
s[sums].reorder(sums_io, sums_jo, sums_iio, sums_jio, sums_iiio, sums_jiio, sums_iiii, sums_jiii)
block_x = te.thread_axis("blockIdx.x")
s[sums].bind(sums_jo, block_x)
s[sums].bind(sums_iio, te.thread_axis((0, 3), "vthread"))
s[sums].bind(sums_jio, te.thread_axis((0, 1), "vthread"))
thread_y = te.thread_axis((0, 4), "threadIdx.y")
s[sums].bind(sums_iiio, thread_y)
thread_x = te.thread_axis((0, 3), "threadIdx.x")
s[sums].bind(sums_jiio, thread_x)
s[sums].vectorize(sums_jiii)

s[sums_local].compute_at(s[sums], sums_jiio)
sums_local_k = s[sums_local].op.reduce_axis[0]
sums_local_ko, sums_local_ki = s[sums_local].split(sums_local_k, factor=32)
sums_local_i, sums_local_j = s[sums_local].op.axis
s[sums_local].reorder(sums_local_i, sums_local_ko, sums_local_ki, sums_local_j)
s[sums_local].vectorize(sums_local_j)

product_shared = s.cache_read(product, "shared", [sums_local])
product_local = s.cache_read(product_shared, "local", [sums_local])
s[product_local].compute_at(s[sums_local], sums_local_ki)
s[product_shared].compute_at(s[sums_local], sums_local_ko)
_, product_shared_j = s[product_shared].op.axis
product_shared_jo, product_shared_ji = s[product_shared].split(product_shared_j, factor=4)
s[product_shared].vectorize(product_shared_ji)
s[product_shared].bind(product_shared_jo, thread_x)

bias_shared = s.cache_read(bias, "shared", [sums_local])
bias_local = s.cache_read(bias_shared, "local", [sums_local])
s[bias_local].compute_at(s[sums], sums_jiio)
tile_size = te.var("tile_size")
bias_local_i = s[bias_local].op.axis[0]
bias_local_io, _ = s[bias_local].split(bias_local_i, factor=tile_size)

s[bias_shared].compute_at(s[bias_local], bias_local_io)
bias_shared_i = s[bias_shared].op.axis[0]
bias_shared_io, bias_shared_ii = s[bias_shared].split(bias_shared_i, nparts=4)
s[bias_shared].bind(bias_shared_io, te.thread_axis((0, 4), "threadIdx.z"))
s[bias_shared].bind(bias_shared_ii, thread_y)
s[bias_shared].pragma(bias_shared_io, "auto_unroll_max_step", 16)

bias_warp = s.cache_read(bias, "warp", [bias_shared])
s[bias_warp].compute_at(s[bias_local], bias_local_io)
bias_warp_i = s[bias_warp].op.axis[0]
bias_warp_io, _ = s[bias_warp].split(bias_warp_i, nparts=5)
s[bias_warp].bind(bias_warp_io, thread_x)

product_i, product_j = s[product].op.axis
product_jo, product_ji = s[product].split(product_j, nparts=13)
s[product].bind(product_jo, thread_x)
s[product].bind(product_ji, block_x)
s[product].bind(product_i, te.thread_axis("blockIdx.y"))
product_k = s[product].op.reduce_axis[0]
product_ko, _ = s[product].split(product_k, factor=13)

a_warp = s.cache_read(a, "warp", [product])
s[a_warp].compute_at(s[product], product_ko)
a_warp_i, a_warp_j = s[a_warp].op.axis
a_warp_f = s[a_warp].fuse(a_warp_j, a_warp_i)
_, a_warp_fi = s[a_warp].split(a_warp_f, factor=13)
s[a_warp].bind(a_warp_fi, thread_x)

b_warp = s.cache_read(b, "warp", [product])
s[b_warp].compute_at(s[product], product_i)
_, b_warp_j = s[b_warp].op.axis
_, b_warp_ji = s[b_warp].split(b_warp_j, factor=13)
s[b_warp].bind(b_warp_ji, thread_x)

args = [a, sums, bias, b, n, tile_size]
kernel, gpu = treadle.build(s, args, "cuda"), treadle.simulator()

rng = np.random.default_rng(0)
for rows, inner, columns, tile in [(12, 8, 17, 1), (12, 11, 8, 4), (24, 13, 11, 16)]:
    a_in = rng.integers(-9, 10, (rows, inner)).astype("float32")
    b_in = rng.integers(-9, 10, (inner, columns)).astype("float32")
    bias_in = rng.integers(-9, 10, columns, "int32")
    terms = a_in @ b_in + np.pad(b_in, [(0, rows - inner), (0, 0)], constant_values=2)
    expected = np.int32([bias_in + terms[i // 2 : i + 1].sum(0) for i in range(rows)])

    output = treadle.nd.array(~expected, gpu)
    a_gpu, b_gpu, bias_gpu = (treadle.nd.array(each, gpu) for each in (a_in, b_in, bias_in))
    kernel(a_gpu, output, bias_gpu, b_gpu, rows, tile)
    np.testing.assert_array_equal(output.numpy(), expected)
