"""A stage prefetches a copy that is computed inside the same loop.

The copy does not exist yet where the prefetch would stand. Around it are a gather that is computed
per entry of a sparse row, a fused spatial and reduction loop, and a reducer that does not commute.
"""

from itertools import pairwise

import numpy as np

import treadle
from treadle import te, tir

a = te.placeholder((7, 97), "float16", name="a")
b = te.placeholder((7, 97), "float16", name="b")
picks = te.placeholder((13,), "int32", name="picks")
starts = te.placeholder((16,), "int32", name="starts")
columns = te.placeholder((71,), "int32", name="columns")
weights = te.placeholder((71,), "float16", name="weights")
last_nonzero = te.comm_reducer(lambda a, b: tir.Select(b != 0, b, a), lambda t: tir.const(0, t))


def mixed_at(i, j):
    return te.if_then_else(te.any(i < j, (j % 4) == 1), a[i, j], b[i, j])


mixed = te.compute((7, 97), mixed_at, name="mixed")


def sums_at(i):
    k = te.reduce_axis((0, 97), name="k")
    return te.sum(mixed[i, k] + b[i, k], axis=[k], init=mixed[i, 96])


sums = te.compute((7,), sums_at, name="sums")


def picked_at(i):
    return te.if_then_else(
        te.all(picks[i] > -1, picks[i] <= 6), sums[picks[i]], tir.const(-2.0, "float16")
    )


picked = te.compute((13,), picked_at, name="picked")


def product_at(i):
    k = te.reduce_axis((starts[i], starts[i + 1]), name="k")
    return te.sum(weights[k] * picked[columns[k]], axis=[k])


product = te.compute((15,), product_at, name="product")


def last_at(i):
    k = te.reduce_axis((0, 97), name="k")
    return last_nonzero(a[i, k], axis=[k])


last = te.compute((7,), last_at, name="last")

s = te.create_schedule([picked.op, product.op, last.op])
product_i = s[product].op.axis[0]
s[product].prefetch(weights, product_i, 8)
sums_i = s[sums].op.axis[0]
sums_k = s[sums].op.reduce_axis[0]
s[sums].reorder(sums_i, sums_k)

sums_shared = s.cache_write(sums, "shared")
sums_i = s[sums].op.axis[0]
s[sums_shared].compute_at(s[sums], sums_i)
s[sums].storage_align(sums_i, 2, 1)

a_local = s.cache_read(a, "local", [mixed])
_, mixed_j = s[mixed].op.axis
s[a_local].compute_at(s[mixed], mixed_j)
s[last].set_scope("local")

last_global = s.cache_write(last, "global")
last_i = s[last].op.axis[0]
s[last_global].compute_at(s[last], last_i)
sums_shared_i = s[sums_shared].op.axis[0]
sums_shared_k = s[sums_shared].op.reduce_axis[0]
s[sums_shared].fuse(sums_shared_i, sums_shared_k)

product_k = s[product].op.reduce_axis[0]
s[picked].compute_at(s[product], product_k)
s[last].set_scope("global")
picked_i = s[picked].op.axis[0]
s[picked].prefetch(picks, picked_i, 2)

s[mixed].prefetch(a_local, mixed_j, 2)
s[product].split(product_k, factor=4)
s[last_global].compute_at(s[last], last_i)
last_global_i = s[last_global].op.axis[0]
last_global_k = s[last_global].op.reduce_axis[0]
s[last_global].reorder(last_global_i, last_global_k)

a_local_i, a_local_j = s[a_local].op.axis
s[a_local].reorder(a_local_i, a_local_j)

args = [a, b, picks, starts, columns, weights, picked, product, last]
# No array fits in caches this small, so the compiler adds prefetches.
kernel = treadle.build(s, args, "llvm -l2-cache-bytes=1 -l3-cache-bytes=1")

rng = np.random.default_rng(0)
a_in, b_in = rng.integers(-3, 4, (2, 7, 97)).astype("float16")
picks_in, columns_in = rng.integers(-1, 8, 13, "int32"), rng.integers(0, 13, 71, "int32")
starts_in = np.sort(rng.integers(0, 72, 16, "int32"))
weights_in = rng.integers(-3, 4, 71).astype("float16")

i, j = np.indices((7, 97))
chosen = np.where((i < j) | (j % 4 == 1), a_in, b_in).astype("float64")
row_sums = (chosen + b_in).sum(1) + chosen[:, 96]
gathered = np.array([row_sums[row] if 0 <= row < 7 else -2 for row in picks_in])
terms = weights_in * gathered[columns_in]
products = [terms[begin:end].sum() for begin, end in pairwise(starts_in)]
expected = [gathered, products, [row[row != 0][-1] for row in a_in]]

outputs = [np.full(len(each), np.nan, "float16") for each in expected]
kernel(a_in, b_in, picks_in, starts_in, columns_in, weights_in, *outputs)
for output, answer in zip(outputs, expected, strict=True):
    np.testing.assert_array_equal(output, np.float16(answer))
