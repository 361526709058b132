"""A sparse matrix in CSR form times a dense one. One kernel handles every graph."""

import numpy as np
import scipy.sparse

import treadle
from treadle import te

rows, nodes, entries, width = te.var("rows"), te.var("nodes"), te.var("entries"), 40
starts = te.placeholder((rows + 1,), "int32", name="starts")
columns = te.placeholder((entries,), "int32", name="columns")
weights = te.placeholder((entries,), name="weights")
features = te.placeholder((nodes, width), name="features")


def gather(row, f):
    # The length of this reduction is read from the data.
    k = te.reduce_axis((starts[row], starts[row + 1]), name="k")
    return te.sum(weights[k] * features[columns[k], f], axis=k)


product = te.compute((rows, width), gather, name="product")

s = te.create_schedule(product.op)
row, f = product.op.axis
s[product].reorder(row, product.op.reduce_axis[0], f)
s[product].parallel(row)
s[product].vectorize(f)
spmm = treadle.build(s, [starts, columns, weights, features, product], name="spmm")

rng = np.random.default_rng(0)
graph = scipy.sparse.random_array((503, 307), density=0.01, format="csr", dtype="float32", rng=rng)
dense = rng.random((307, width), "float32")
result = np.full((503, width), np.nan, "float32")
spmm(graph.indptr, graph.indices, graph.data, dense, result)
np.testing.assert_allclose(result, graph @ dense, rtol=1e-5)
print("The sparse product matches SciPy's.")
