"""Two nested reductions across threads, with partial results in warp memory, and an empty output.

The other output is inlined, and must be written all the same.
"""

import numpy as np

import treadle
from treadle import te

n = te.var("n")
scale = te.var("scale", "float64")
x = te.placeholder((9, n), "float32", name="x")
shift = te.placeholder((n,), "float32", name="shift")
weights = te.placeholder((2, 5), "int32", name="weights")
scaled = te.compute(
    (n, 9), lambda i, j: ((x[j, i] * scale.astype("float32")) - shift[i]) + 3.0, name="scaled"
)
sampled = te.compute(
    (n, 3), lambda i, j: scaled[(n - 1) - i, (j * 3) + 1].astype("int32"), name="sampled"
)


def conv_at(i, j):
    k = te.reduce_axis((0, 2), name="k")
    p = te.reduce_axis((0, 5), name="p")
    return te.sum(sampled[i + k, j + p] * weights[k, p], axis=[k, p])


conv = te.compute((n - 1, 0), conv_at, name="conv")

s = te.create_schedule([conv.op])
conv_k, _ = s[conv].op.reduce_axis
conv_ko, _ = s[conv].split(conv_k, factor=1)
conv_partial = s.rfactor(conv, conv_ko, factor_axis=0)

conv_i, conv_j = s[conv].op.axis
conv_io, conv_ii = s[conv].split(conv_i, nparts=16)
conv_k = s[conv].op.reduce_axis[0]
conv_ko, conv_ki = s[conv].split(conv_k, nparts=3)
s[conv].reorder(conv_j, conv_io, conv_ko, conv_ki, conv_ii)
conv_koo, conv_koi = s[conv].split(conv_ko, factor=64)
s[conv].bind(conv_koi, te.thread_axis("threadIdx.z"))
s[conv].vectorize(conv_j)
s[conv].unroll(conv_ki)
s[conv].pragma(conv_koo, "unroll")

s[conv_partial].set_scope("warp")
s[conv_partial].compute_at(s[conv], conv_koi)
_, conv_partial_p = s[conv_partial].op.reduce_axis
_, conv_partial_pi = s[conv_partial].split(conv_partial_p, factor=3)
s[conv_partial].bind(conv_partial_pi, te.thread_axis("threadIdx.x"))
_, conv_partial_i, conv_partial_j = s[conv_partial].op.axis
_, conv_partial_ji = s[conv_partial].split(conv_partial_j, factor=1)
s[conv_partial].bind(conv_partial_ji, te.thread_axis("threadIdx.y"))
s[conv_partial].storage_align(conv_partial_i, 2, 0)

s[sampled].compute_inline()
s[scaled].compute_inline()

args = [scale, x, shift, weights, sampled, conv]
kernel, gpu = treadle.build(s, args, "cuda"), treadle.simulator()

rng = np.random.default_rng(0)
for size, factor in [(16, 4.0), (23, -3.0)]:
    x_in = rng.integers(-9, 10, (9, size)).astype("float32")
    shift_in = rng.integers(-9, 10, size).astype("float32")
    weights_in = rng.integers(-9, 10, (2, 5), "int32")
    expected = (x_in * factor - shift_in + 3).T[::-1, 1::3].astype("int32", order="C")

    arrays = x_in, shift_in, weights_in, ~expected, np.empty((size - 1, 0), "int32")
    *inputs, output, empty = (treadle.nd.array(each, gpu) for each in arrays)
    kernel(factor, *inputs, output, empty)
    np.testing.assert_array_equal(output.numpy(), expected)
