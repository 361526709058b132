"""A matrix product whose innermost loops are a hand-written intrinsic, at sizes that are prime."""

import numpy as np

import treadle
from treadle import te, tir

LANES, DEPTH = 8, 4
VECTOR = f"float32x{LANES}"


def row_times_tile():
    """The formula that the intrinsic computes, and the code that does so."""
    row = te.placeholder((DEPTH,), name="row")
    tile = te.placeholder((DEPTH, LANES), name="tile")
    k = te.reduce_axis((0, DEPTH), name="k")
    sums = te.compute((LANES,), lambda j: te.sum(row[k] * tile[k, j], axis=k), name="totals")

    def code(ins, outs):
        (row, tile), (sums,) = ins, outs
        vector = sums.vload([0], VECTOR)
        for at in range(DEPTH):
            vector += row.vload([at]) * tile.vload([at, 0], VECTOR)
        reset, update = sums.vstore([0], tir.const(0, VECTOR)), sums.vstore([0], vector)
        return tir.stmt_seq(reset, update), reset, update

    # The tile is a region of a wider matrix, so its rows are some stride apart.
    strided = tir.decl_buffer(tile.shape, strides=[te.var("stride"), 1], offset_factor=1)
    anywhere = {"offset_factor": 1}
    return te.decl_tensor_intrin(sums.op, code, "row_times_tile", {tile: strided}, None, anywhere)


a = te.placeholder((31, 43), name="a")
b = te.placeholder((43, 53), name="b")
k = te.reduce_axis((0, 43), name="k")
c = te.compute((31, 53), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")

s = te.create_schedule(c.op)
j_outer, j_inner = s[c].split(c.op.axis[1], LANES)
k_outer, k_inner = s[c].split(k, DEPTH)
s[c].reorder(j_outer, k_outer, j_inner, k_inner)
s[c].tensorize(j_inner, row_times_tile())
print(treadle.lower(s, [a, b, c]))
multiply = treadle.build(s, [a, b, c], name="multiply")

rng = np.random.default_rng(0)
x, y = rng.random((31, 43), "float32"), rng.random((43, 53), "float32")
result = np.full((31, 53), np.nan, "float32")
multiply(x, y, result)
np.testing.assert_allclose(result, x @ y, rtol=1e-5)
print("The tensorized product matches NumPy's.")
