"""The bounds of sparse rows are computed inside the kernel, by the threads of each block.

The operands pass through dynamic shared memory, and a reduction across threads reads the result.
Two of the calls have no entries.
"""

from itertools import pairwise

import numpy as np

import treadle
from treadle import te

n = te.var("n")
width = te.var("width")
m = te.var("m")
entries = te.var("entries")
p = te.var("p")
x = te.placeholder((n, width), "int32", name="x")
starts = te.placeholder((m + 1,), "int32", name="starts")
columns = te.placeholder((entries,), "int32", name="columns")
weights = te.placeholder((entries,), "int32", name="weights")
right = te.placeholder((p, width), "int32", name="right")
bounds = te.compute((m + 1,), lambda i: te.max(starts[i], 0), name="bounds")


def peak_at(i, j):
    k = te.reduce_axis((bounds[i], bounds[i + 1]), name="k")
    return te.max(weights[k] * x[columns[k], j], axis=[k], where=i != k)


peak = te.compute((m, width), peak_at, name="peak")


def product_at(i, j):
    k = te.reduce_axis((0, width), name="k")
    return te.sum(peak[i, k] * right[j, k], axis=[k])


product = te.compute((m, p), product_at, name="product")

s = te.create_schedule([product.op])
product_k = s[product].op.reduce_axis[0]
product_k = s[product].rebase(product_k)
product_ko, product_ki = s[product].split(product_k, factor=67)
product_kio, product_kii = s[product].split(product_ki, factor=13)
thread_z = te.thread_axis("threadIdx.z")
s[product].bind(product_kii, thread_z)
product_i, _ = s[product].op.axis
product_io, product_ii = s[product].split(product_i, factor=64)
s[product].bind(product_ii, te.thread_axis((0, 64), "threadIdx.x"))
thread_y = te.thread_axis("threadIdx.y")
s[product].bind(product_io, thread_y)
s[product].unroll(product_ko)

peak_global = s.cache_read(peak, "global", [product])
s[product].set_store_predicate(thread_z.var.equal(0))
s[peak_global].compute_at(s[product], product_kio)
peak_global_i, peak_global_j = s[peak_global].op.axis
s[peak_global].tile(peak_global_i, peak_global_j, 7, 2)

peak_local = s.cache_write(peak, "local")
peak_i, peak_j = s[peak].op.axis
peak_io, peak_ii = s[peak].split(peak_i, factor=36)
peak_iio, peak_iii = s[peak].split(peak_ii, nparts=3)
peak_iiio, peak_iiii = s[peak].split(peak_iii, nparts=3)
peak_jo, peak_ji = s[peak].split(peak_j, factor=12)
peak_jio, peak_jii = s[peak].split(peak_ji, nparts=3)
peak_jiio, peak_jiii = s[peak].split(peak_jii, nparts=2)
s[peak].reorder(peak_io, peak_jo, peak_iio, peak_jio, peak_iiio, peak_jiio, peak_iiii, peak_jiii)
s[peak].bind(peak_jo, te.thread_axis("blockIdx.x"))
s[peak].bind(peak_io, te.thread_axis("blockIdx.y"))
s[peak].bind(peak_iio, te.thread_axis("vthread"))
s[peak].bind(peak_jio, te.thread_axis((0, 3), "vthread"))
s[peak].bind(peak_iiio, thread_y)
s[peak].bind(peak_jiio, te.thread_axis("threadIdx.x"))

s[peak_local].compute_at(s[peak], peak_jiio)
peak_local_k = s[peak_local].op.reduce_axis[0]
peak_local_ko, peak_local_ki = s[peak_local].split(peak_local_k, factor=3)
peak_local_i, peak_local_j = s[peak_local].op.axis
s[peak_local].reorder(peak_local_i, peak_local_ko, peak_local_ki, peak_local_j)

weights_shared = s.cache_read(weights, "shared.dyn", [peak_local])
weights_local = s.cache_read(weights_shared, "local", [peak_local])
s[weights_local].compute_at(s[peak_local], peak_local_ki)
weights_local_i = s[weights_local].op.axis[0]
s[weights_local].vectorize(weights_local_i)

s[weights_shared].compute_at(s[peak_local], peak_local_ko)
weights_local = s.cache_write(weights_shared, "local")
weights_shared_i = s[weights_shared].op.axis[0]
weights_shared_i = s[weights_shared].rebase(weights_shared_i)
weights_shared_io, weights_shared_ii = s[weights_shared].split(weights_shared_i, nparts=3)
s[weights_shared].bind(weights_shared_io, thread_y)
s[weights_shared].bind(weights_shared_ii, te.thread_axis("blockIdx.x"))
s[weights_shared].double_buffer()

columns_shared = s.cache_read(columns, "shared.dyn", [peak_local])
columns_local = s.cache_read(columns_shared, "local", [peak_local])
s[columns_local].compute_at(s[peak_local], peak_local_ki)
columns_local_i = s[columns_local].op.axis[0]
s[columns_local].vectorize(columns_local_i)

s[columns_shared].compute_at(s[peak_local], peak_local_ko)
x_shared = s.cache_read(x, "shared.dyn", [peak_local])
s[x_shared].compute_at(s[peak_local], peak_local_ko)
x_shared_i, x_shared_j = s[x_shared].op.axis
s[x_shared].reorder(x_shared_i, x_shared_j)
x_shared_jo, x_shared_ji = s[x_shared].split(x_shared_j, factor=4)
x_shared_joo, _ = s[x_shared].split(x_shared_jo, factor=3)
x_shared_jooo, x_shared_jooi = s[x_shared].split(x_shared_joo, factor=2)
s[x_shared].bind(x_shared_jooi, te.thread_axis("threadIdx.x"))
thread_y = te.thread_axis("threadIdx.y")
s[x_shared].bind(x_shared_i, thread_y)
thread_z = te.thread_axis("threadIdx.z")
s[x_shared].bind(x_shared_ji, thread_z)
s[x_shared].bind(x_shared_jooo, te.thread_axis("vthread"))
s[x_shared].double_buffer()

s[weights_local].compute_at(s[peak], peak_jiio)
weights_local_i = s[weights_local].op.axis[0]
s[weights_local].vectorize(weights_local_i)
s[weights_local].double_buffer()

s[bounds].compute_at(s[peak], peak_io)
bounds_i = s[bounds].op.axis[0]
bounds_io, bounds_ii = s[bounds].split(bounds_i, factor=3)
s[bounds].reorder(bounds_ii, bounds_io)
bounds_ioo, bounds_ioi = s[bounds].split(bounds_io, factor=4)
s[bounds].bind(bounds_ioi, thread_y)
bounds_iio, bounds_iii = s[bounds].split(bounds_ii, factor=4)
s[bounds].bind(bounds_iii, thread_z)
s[bounds].unroll(bounds_ioo)
s[bounds].unroll(bounds_iio)

starts_global = s.cache_read(starts, "global", [bounds])
s[starts_global].compute_at(s[bounds], bounds_iio)
starts_global_i = s[starts_global].op.axis[0]
starts_global_io, starts_global_ii = s[starts_global].split(starts_global_i, nparts=3)
starts_global_ioo, starts_global_ioi = s[starts_global].split(starts_global_io, nparts=3)
s[starts_global].reorder(starts_global_ioi, starts_global_ioo, starts_global_ii)
s[starts_global].bind(starts_global_ioi, te.thread_axis("vthread"))
starts_global_iio, starts_global_iii = s[starts_global].split(starts_global_ii, factor=2)
s[starts_global].bind(starts_global_iii, te.thread_axis((0, 2), "threadIdx.x"))
s[starts_global].reorder(starts_global_iii, starts_global_ioo, starts_global_iio)

args = [x, columns, product, peak, starts, right, weights]
kernel, gpu = treadle.build(s, args, "cuda"), treadle.simulator()

rng = np.random.default_rng(0)
for height, depth, rows, count, outs in [
    (5, 15, 64, 441, 23),
    (0, 37, 53, 0, 9),
    (23, 67, 1, 0, 1),
]:
    x_in, right_in = (rng.integers(-9, 10, (each, depth), "int32") for each in (height, outs))
    starts_in = np.sort(rng.integers(0, count + 1, rows + 1, "int32"))
    columns_in = rng.integers(0, max(height, 1), count, "int32")
    weights_in = rng.integers(-9, 10, count, "int32")
    terms, peaks = weights_in[:, None] * x_in[columns_in], np.full((rows, depth), -(2**31), "int32")
    for i, (begin, end) in enumerate(pairwise(starts_in)):
        for k in set(range(begin, end)) - {i}:
            peaks[i] = np.maximum(peaks[i], terms[k])
    products = peaks @ right_in.T

    arrays = x_in, columns_in, ~products, ~peaks, starts_in, right_in, weights_in
    given = [treadle.nd.array(each, gpu) for each in arrays]
    kernel(*given)
    np.testing.assert_array_equal(given[2].numpy(), products)
    np.testing.assert_array_equal(given[3].numpy(), peaks)
