"""Producers inside the rfactor of a sparse product, with nested parallel and vector loops.

The product gathers rows that its own loop computes, so they must not be prefetched. The second
call makes every producer empty.
"""

from itertools import pairwise

import numpy as np

import treadle
from treadle import te, tir

n = te.var("n")
entries = te.var("entries")
x = te.placeholder((n,), "float16", name="x")
picks = te.placeholder((6, 5), "int32", name="picks")
starts = te.placeholder((72,), "int32", name="starts")
columns = te.placeholder((entries,), "int32", name="columns")
weights = te.placeholder((entries,), "float16", name="weights")
stencil = te.compute((n - 1,), lambda i: (x[i] - x[i + 1]) - x[i], name="stencil")


def suffix_at(i):
    k = te.reduce_axis((i, n - 1), name="k")
    return te.sum(stencil[k], axis=[k], init=stencil[i])


suffix = te.compute((n - 1,), suffix_at, name="suffix")
mixed = te.compute((n - 1,), lambda i: tir.Select(~((i % 2) != 1), suffix[i], x[i]), name="mixed")


def picked_at(i, j):
    return te.if_then_else(
        (picks[i, j] > -1) & (picks[i, j] < (n - 1)), mixed[picks[i, j]], tir.const(5.0, "float16")
    )


picked = te.compute((6, 5), picked_at, name="picked")


def product_at(i, j):
    k = te.reduce_axis((0, starts[i + 1] - starts[i]), name="k")
    return te.sum(weights[starts[i] + k] * picked[columns[starts[i] + k], j], axis=[k])


product = te.compute((71, 5), product_at, name="product")

s = te.create_schedule([product.op])
product_k = s[product].op.reduce_axis[0]
product_ko, _ = s[product].split(product_k, nparts=3)
product_partial = s.rfactor(product, product_ko, factor_axis=0)
product_partial_h, product_partial_i, product_partial_j = s[product_partial].op.axis
s[product_partial].parallel(product_partial_h)
product_partial_jo, product_partial_ji = s[product_partial].split(product_partial_j, factor=16)
product_partial_k = s[product_partial].op.reduce_axis[0]
product_partial_ko, product_partial_ki = s[product_partial].split(product_partial_k, factor=2)
s[product_partial].reorder(
    product_partial_h,
    product_partial_i,
    product_partial_jo,
    product_partial_ko,
    product_partial_ki,
    product_partial_ji,
)
s[product_partial].vectorize(product_partial_ji)

s[picked].compute_at(s[product_partial], product_partial_ki)
picked_local = s.cache_write(picked, "local")
picked_i, picked_j = s[picked].op.axis
picked_io, picked_jo, _, picked_ji = s[picked].tile(picked_i, picked_j, 2, 16)
s[picked].reorder(picked_jo, picked_io)
s[picked].parallel(picked_jo)
s[picked].vectorize(picked_ji)

s[picked_local].compute_at(s[picked], picked_io)
picked_local_i, picked_local_j = s[picked_local].op.axis
s[picked_local].vectorize(picked_local_j)
s[picked_local].unroll(picked_local_i)

s[mixed].compute_at(s[product_partial], product_partial_jo)
mixed_i = s[mixed].op.axis[0]
s[mixed].vectorize(mixed_i)
s[suffix].compute_at(s[mixed], mixed_i)
suffix_i = s[suffix].op.axis[0]
suffix_io, suffix_ii = s[suffix].split(suffix_i, factor=8)
s[suffix].parallel(suffix_io)
suffix_iio, suffix_iii = s[suffix].split(suffix_ii, factor=32)
s[suffix].vectorize(suffix_iii)

s[stencil].compute_at(s[suffix], suffix_iio)
stencil_local = s.cache_write(stencil, "local")
stencil_i = s[stencil].op.axis[0]
stencil_io, stencil_ii = s[stencil].split(stencil_i, factor=3)
s[stencil].parallel(stencil_io)
s[stencil].vectorize(stencil_ii)

s[stencil_local].compute_at(s[stencil], stencil_io)
stencil_local_i = s[stencil_local].op.axis[0]
s[stencil_local].vectorize(stencil_local_i)
x_local = s.cache_read(x, "local", [stencil_local])
s[x_local].compute_at(s[product_partial], product_partial_i)

args = [x, picks, starts, columns, weights, product]
# No array fits in caches this small, so the compiler adds prefetches.
kernel = treadle.build(s, args, "llvm -l2-cache-bytes=1 -l3-cache-bytes=1")

rng = np.random.default_rng(0)
for size, count in [(16, 418), (1, 594)]:
    x_in, weights_in = (rng.integers(-3, 4, each).astype("float16") for each in (size, count))
    picks_in = rng.choice([-2_000_000_000, *range(-1, size), 2_000_000_000], (6, 5)).astype("int32")
    starts_in = np.sort(rng.integers(0, count + 1, 72, "int32"))
    columns_in = rng.integers(0, 6, count, "int32")

    values = [
        x_in[i] if i % 2 == 0 else -x_in[i + 1 :].sum() - x_in[i + 1] for i in range(size - 1)
    ]
    table = np.array([[values[i] if 0 <= i < size - 1 else 5 for i in row] for row in picks_in])
    terms = weights_in[:, None] * table[columns_in].astype("float64")
    expected = [terms[begin:end].sum(0) for begin, end in pairwise(starts_in)]

    output = np.full((71, 5), np.nan, "float16")
    kernel(x_in, picks_in, starts_in, columns_in, weights_in, output)
    np.testing.assert_array_equal(output, expected)
