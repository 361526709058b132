"""A matrix product in register tiles, at sizes that no tile divides."""

import numpy as np

import treadle
from treadle import te

rows, depth, columns = 257, 131, 211
a = te.placeholder((rows, depth), name="a")
b = te.placeholder((depth, columns), name="b")
k = te.reduce_axis((0, depth), name="k")
c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")

s = te.create_schedule(c.op)
tile = s.cache_write(c, "local")
i_outer, j_outer, i_inner, j_inner = s[c].tile(*c.op.axis, 6, 16)
s[c].reorder(j_outer, i_outer)
s[c].parallel(j_outer)
s[c].vectorize(j_inner)

# The accumulators of one tile stay in registers while k runs.
s[tile].compute_at(s[c], i_outer)
i, j = s[tile].op.axis
s[tile].reorder(k, i, j)
s[tile].unroll(i)
s[tile].vectorize(j)

# Each strip of b is copied once, so that its rows lie side by side.
panel = s.cache_read(b, "local", [tile])
s[panel].compute_at(s[c], j_outer)
s[panel].vectorize(s[panel].op.axis[1])
multiply = treadle.build(s, [a, b, c], name="multiply")

rng = np.random.default_rng(0)
x, y = rng.random((rows, depth), "float32"), rng.random((depth, columns), "float32")
result = np.full((rows, columns), np.nan, "float32")
seconds = multiply.time_evaluator("multiply", treadle.cpu())(x, y, result).mean
np.testing.assert_allclose(result, x @ y, rtol=1e-5)
print(f"The product matches NumPy's, at {2 * rows * depth * columns / seconds / 1e9:.1f} GFLOP/s.")
