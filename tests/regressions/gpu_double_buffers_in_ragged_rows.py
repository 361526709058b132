"""Double-buffered shared copies inside a reduction loop whose length differs between threads.

One copy's region depends on loaded indices, some of which lie far outside the tensor.
"""

from itertools import pairwise

import numpy as np

import treadle
from treadle import te, tir

n = te.var("n")
m = te.var("m")
entries = te.var("entries")
flags = te.placeholder((n,), "bool", name="flags")
starts = te.placeholder((m + 1,), "int32", name="starts")
columns = te.placeholder((entries,), "int32", name="columns")
weights = te.placeholder((entries,), "int32", name="weights")


def sums_at(i):
    k = te.reduce_axis((starts[i], starts[i + 1]), name="k")
    return te.sum(
        weights[k]
        * tir.Select(
            te.all(columns[k] >= 0, (n - 1) >= columns[k]),
            flags[columns[k]],
            tir.const(False, "bool"),
        ).astype("int32"),
        axis=[k],
    )


sums = te.compute((m,), sums_at, name="sums")


def out_at(i):
    return te.if_then_else(te.all(i >= (m // 2), sums[i] < 5), sums[i], weights[i])


out = te.compute((m,), out_at, name="out")

s = te.create_schedule([out.op])
out_i = s[out].op.axis[0]
out_io, out_ii = s[out].split(out_i, factor=2)
out_iio, out_iii = s[out].split(out_ii, nparts=1)
out_iiio, out_iiii = s[out].split(out_iii, nparts=1)
s[out].reorder(out_io, out_iio, out_iiio, out_iiii)
block_x = te.thread_axis("blockIdx.x")
s[out].bind(out_io, block_x)
s[out].bind(out_iio, te.thread_axis("vthread"))
thread_x = te.thread_axis("threadIdx.x")
s[out].bind(out_iiio, thread_x)
s[out].unroll(out_iiii)

sums_shared = s.cache_read(sums, "shared", [out])
s[sums_shared].compute_at(s[out], out_iiio)
sums_local = s.cache_write(sums, "local")
sums_i = s[sums].op.axis[0]
sums_io, sums_ii = s[sums].split(sums_i, factor=4)
sums_iio, sums_iii = s[sums].split(sums_ii, nparts=4)
s[sums].reorder(sums_io, sums_iio, sums_iii)
s[sums].bind(sums_io, block_x)
s[sums].bind(sums_iio, thread_x)
s[sums].vectorize(sums_iii)

s[sums_local].compute_at(s[sums], sums_iio)
sums_local_k = s[sums_local].op.reduce_axis[0]
sums_local_ko, sums_local_ki = s[sums_local].split(sums_local_k, factor=4)
starts_shared = s.cache_read(starts, "shared", [sums_local])

weights_shared = s.cache_read(weights, "shared", [sums_local])
weights_local = s.cache_read(weights_shared, "local", [sums_local])
s[weights_local].compute_at(s[sums_local], sums_local_ki)
s[weights_shared].compute_at(s[sums_local], sums_local_ko)
s[weights_shared].double_buffer()

columns_shared = s.cache_read(columns, "shared", [sums_local])
s[columns_shared].compute_at(s[sums_local], sums_local_ko)
columns_shared_i = s[columns_shared].op.axis[0]
columns_shared_io, columns_shared_ii = s[columns_shared].split(columns_shared_i, factor=3)
s[columns_shared].vectorize(columns_shared_ii)
_, columns_shared_ioi = s[columns_shared].split(columns_shared_io, factor=4)
s[columns_shared].bind(columns_shared_ioi, thread_x)
s[columns_shared].double_buffer()

flags_shared = s.cache_read(flags, "shared", [sums_local])
s[flags_shared].compute_at(s[sums_local], sums_local_ko)
flags_shared_i = s[flags_shared].op.axis[0]
flags_shared_io, flags_shared_ii = s[flags_shared].split(flags_shared_i, factor=3)
s[flags_shared].vectorize(flags_shared_ii)
s[flags_shared].bind(flags_shared_io, te.thread_axis("threadIdx.x"))

s[sums].double_buffer()
s[starts_shared].compute_at(s[sums], sums_iio)

args = [n, flags, starts, columns, weights, out]
kernel, gpu = treadle.build(s, args, "cuda"), treadle.simulator()

rng = np.random.default_rng(0)
for size, rows, count in [(17, 23, 162), (8, 13, 95)]:
    flags_in, weights_in = rng.random(size) < 0.5, rng.integers(-9, 10, count, "int32")
    starts_in = np.sort(rng.integers(0, count + 1, rows + 1, "int32"))
    columns_in = rng.choice([-2_000_000_000, *range(-1, size + 1), 2_000_000_000], count)
    terms = weights_in * [0 <= column < size and flags_in[column] for column in columns_in]
    row_sums = np.int32([terms[begin:end].sum() for begin, end in pairwise(starts_in)])
    is_taken = (np.arange(rows) >= rows // 2) & (row_sums < 5)
    expected = np.where(is_taken, row_sums, weights_in[:rows])

    arrays = flags_in, starts_in, columns_in.astype("int32"), weights_in, ~expected
    *inputs, output = (treadle.nd.array(each, gpu) for each in arrays)
    kernel(size, *inputs, output)
    np.testing.assert_array_equal(output.numpy(), expected)
