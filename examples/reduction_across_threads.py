"""Row sums on a GPU, where a warp shares each row. Without one, the simulator runs them."""

import numpy as np

import treadle
from treadle import te

rows, columns = te.var("rows"), te.var("columns")
matrix = te.placeholder((rows, columns), name="matrix")
k = te.reduce_axis((0, columns), name="k")
sums = te.compute((rows,), lambda i: te.sum(matrix[i, k], axis=k), name="sums")

s = te.create_schedule(sums.op)
# Each of 32 threads sums every 32nd element, and then they add up their 32 parts.
parts = s.rfactor(sums, s[sums].split(k, factor=32)[1])
block, row = s[sums].split(s[sums].op.axis[0], factor=4)
(lane,) = s[sums].op.reduce_axis
s[sums].bind(block, te.thread_axis("blockIdx.x"))
s[sums].bind(row, te.thread_axis("threadIdx.y"))
s[sums].bind(lane, te.thread_axis("threadIdx.x"))
s[parts].compute_at(s[sums], lane)
row_sums = treadle.build(s, [matrix, sums], "cuda", name="row_sums")
print(row_sums.imported_modules[0].get_source())

device = treadle.cuda() if treadle.cuda().exist else treadle.simulator()
values = np.random.default_rng(0).random((37, 1009), "float32")
result = treadle.nd.array(np.full(37, np.nan, "float32"), device)
row_sums(treadle.nd.array(values, device), result)
np.testing.assert_allclose(result.numpy(), values.sum(1), rtol=1e-5)
print(f"The row sums on {device} match NumPy's.")
