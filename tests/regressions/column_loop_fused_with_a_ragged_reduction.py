"""A spatial loop is fused with a reduction loop whose bounds are loaded, and may be empty.

The int8 sum wraps, has a `where`, and takes its `init` from a cached copy.
"""

from itertools import pairwise

import numpy as np

import treadle
from treadle import te, tir

n = te.var("n")
m = te.var("m")
count = te.var("count")
x = te.placeholder((n, m), "int8", name="x")
starts = te.placeholder((count + 1,), "int32", name="starts")
bias = te.placeholder((m,), "int32", name="bias")


def sums_at(i, j):
    k = te.reduce_axis((starts[i], starts[i + 1]), name="k")
    return te.sum(
        x[k, j], axis=[k], where=~(x[k, j] < tir.const(5, "int8")), init=bias[j].astype("int8")
    )


sums = te.compute((count, m), sums_at, name="sums")

s = te.create_schedule([sums.op])
sums_global = s.cache_write(sums, "global")
sums_i, sums_j = s[sums].op.axis
sums_jo, sums_ji = s[sums].split(sums_j, factor=17)

sums_global_i, sums_global_j = s[sums_global].op.axis
sums_global_k = s[sums_global].op.reduce_axis[0]
sums_global_f = s[sums_global].fuse(sums_global_j, sums_global_k)
s[sums].reorder(sums_i, sums_jo, sums_ji)
s[sums].reorder(sums_jo, sums_ji, sums_i)

s[sums_global].reorder(sums_global_i, sums_global_f)
bias_local = s.cache_read(bias, "local", [sums_global])
s[bias_local].compute_at(s[sums_global], sums_global_i)
bias_local_i = s[bias_local].op.axis[0]
s[bias_local].vectorize(bias_local_i)

args = [starts, sums, bias, x, count]
kernel = treadle.build(s, args, "llvm")

rng = np.random.default_rng(0)
for rows, width, segments in [(17, 17, 31), (12, 1, 97), (17, 13, 1)]:
    x_in = rng.integers(-128, 128, (rows, width), "int8")
    starts_in = np.sort(rng.integers(0, rows + 1, segments + 1, "int32"))
    bias_in = rng.integers(-9, 10, width, "int32")
    kept = np.where(x_in >= 5, x_in, 0)
    expected = np.array([bias_in + kept[a:b].sum(0) for a, b in pairwise(starts_in)]).astype("int8")

    output = ~expected
    kernel(starts_in, output, bias_in, x_in, segments)
    np.testing.assert_array_equal(output, expected)
