"""A maximum whose range starts at a spatial index, and is empty in the last column, under tiles.

Its parallel loop is moved inside an unrolled one. A second output is cached after it was
vectorized.
"""

import numpy as np

import treadle
from treadle import te

n = te.var("n")
x = te.placeholder((n, 33), "float32", name="x")
shifted = te.compute((n, 33), lambda i, j: x[i, j] - j.astype("float32"), name="shifted")


def peak_at(i, j):
    k = te.reduce_axis((j + 1, 33), name="k")
    p = te.reduce_axis((0, 3), name="p")
    return te.max(x[i, k].astype("int64"), axis=[k, p], init=x[i, j].astype("int64"))


peak = te.compute((n, 33), peak_at, name="peak")

s = te.create_schedule([shifted.op, peak.op])
shifted_i, shifted_j = s[shifted].op.axis
s[shifted].vectorize(shifted_j)
peak_local = s.cache_write(peak, "local")

peak_i, peak_j = s[peak].op.axis
peak_io, peak_jo, peak_ii, peak_ji = s[peak].tile(peak_i, peak_j, 4, 16)
s[peak].parallel(peak_io)
s[peak].vectorize(peak_ji)
s[peak].unroll(peak_ii)

s[peak_local].compute_at(s[peak], peak_jo)
peak_local_i, peak_local_j = s[peak_local].op.axis
peak_local_k, peak_local_p = s[peak_local].op.reduce_axis
s[peak_local].reorder(peak_local_j, peak_local_k, peak_local_p, peak_local_i)

shifted_io, shifted_ii = s[shifted].split(shifted_i, factor=2)
s[shifted].parallel(shifted_io)
shifted_iio, shifted_iii = s[shifted].split(shifted_ii, factor=16)
s[shifted].reorder(shifted_io, shifted_iio, shifted_j, shifted_iii)
s[shifted].vectorize(shifted_iii)

shifted_local = s.cache_write(shifted, "local")
_, shifted_j = s[shifted].op.axis
s[shifted].split(shifted_j, factor=16)
s[peak].reorder(peak_ii, peak_jo, peak_io, peak_ji)

s[peak_local].reorder(peak_local_j, peak_local_k, peak_local_i, peak_local_p)

args = [x, shifted, peak]
kernel = treadle.build(s, args, "llvm")

rng = np.random.default_rng(0)
for rows in (16, 1):
    x_in = rng.integers(-9, 10, (rows, 33)).astype("float32")
    shifted_out, peak_out = np.full_like(x_in, np.nan), np.full(x_in.shape, 91, "int64")
    kernel(x_in, shifted_out, peak_out)
    np.testing.assert_array_equal(shifted_out, x_in - np.arange(33))
    np.testing.assert_array_equal(peak_out, np.maximum.accumulate(x_in[:, ::-1], 1)[:, ::-1])
