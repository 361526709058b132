"""A course assignment in the spelling of 0.4: the operators of a small network."""

import numpy as np
import topi
import topi.testing
import tvm
from common import check, whole

tgt = tgt_host = "llvm"
ctx = tvm.context(tgt, 0)


def make(inputs, output, name):
    s = tvm.create_schedule(output.op)
    return tvm.build(s, [*inputs, output], tgt, target_host=tgt_host, name=name)


x, y = whole(5, 7), whole(5, 7)
A = tvm.placeholder((5, 7), dtype=tvm.float32, name="A")
B = tvm.placeholder((5, 7), dtype="float", name="B")
zero = tvm.const(0, A.dtype)

relu = tvm.compute(A.shape, lambda *i: tvm.max(A(*i), zero))
check(make([A], relu, "relu"), [x], np.maximum(x, 0))
gradient = tvm.compute(A.shape, lambda *i: tvm.select(A(*i) > zero, B(*i), zero))
check(make([A, B], gradient, "relu_gradient"), [x, y], np.where(x > 0, y, 0))
check(make([A, B], topi.broadcast_add(A, B), "add"), [x, y], x + y)

k1, k2 = tvm.reduce_axis((0, 7), name="k1"), tvm.reduce_axis([0, 7], name="k2")
top = tvm.compute((5,), lambda i: tvm.max(A[i, k1], axis=k1))
shifted = tvm.compute(A.shape, lambda i, j: tvm.exp(A[i][j] - top[i]))
total = tvm.compute((5,), lambda i: tvm.sum(shifted[i, k2], axis=k2))
logs = tvm.compute(A.shape, lambda i, j: B[i, j] * tvm.log(shifted[i, j] / total[i]))
loss = topi.reshape(-topi.sum(logs) / 5, (1,))
wanted = -(y * topi.testing.log_softmax_python(x)).sum(keepdims=True)[0] / 5
check(make([A, B], loss, "cross_entropy"), [x, y], wanted, rtol=1e-4)

# Before 0.5 a convolution had no dilation, and build took its name fifth and its schedule as sch.
images, filters = whole(2, 3, 6, 6), whole(4, 3, 3, 3)
X, F = tvm.placeholder(images.shape, name="X"), tvm.placeholder(filters.shape, name="F")
Y = topi.nn.conv2d(X, F, 1, 0, "NCHW", "float32")
conv = tvm.build(tvm.create_schedule(Y.op), [X, F, Y], tgt, tgt_host, "conv")
check(conv["conv"], [images, filters], topi.testing.conv2d_nchw_python(images, filters, 1, 0))
assert "conv2d_nchw" in str(tvm.lower(sch=tvm.create_schedule(Y.op), args=[X, F, Y]))

array = tvm.ndarray.empty((5, 7), dtype="float32", ctx=ctx)
assert isinstance(array, tvm.ndarray.NDArray) and array.ctx == array.context == ctx
tvm.nd.array(x, ctx=ctx).copyto(array)
np.testing.assert_array_equal(array.asnumpy(), x)

# Nodes are made and tested by class.
n = tvm.var("n", dtype=tvm.int32)
assert isinstance(n + 1, tvm.expr.Add) and not isinstance(n + 1, tvm.expr.Mul)
assert isinstance(n, tvm.expr.Var) and isinstance(A.shape[0], tvm.expr.IntImm)
assert isinstance(A.op, tvm.tensor.PlaceholderOp) and isinstance(relu, tvm.tensor.Tensor)
assert isinstance(tvm.create_schedule(relu.op), tvm.schedule.Schedule)
assert [each.value for each in tvm.convert([2, 3])] == [2, 3]
clamped = tvm.compute(
    A.shape, lambda i, j: tvm.make.Cast("int32", tvm.make.Min(A[i, j], tvm.make.Sub(B[i, j], 1.0)))
)
check(make([A, B], clamped, "clamp"), [x, y], np.minimum(x, y - 1).astype("int32"))


def shift(ins, outs):
    i = tvm.var("i")
    first = tvm.make.Store(outs[0].data, zero, 0)
    moved = tvm.make.Store(outs[0].data, tvm.make.Load("float32", ins[0].data, i - 1), i)
    loop = tvm.make.For(i, 1, 34, tvm.stmt.For.Serial, 0, moved)
    assert isinstance(loop, tvm.stmt.For) and not isinstance(first, tvm.stmt.For)
    return tvm.tir.stmt_seq(first, loop)


wanted = np.concatenate([np.zeros(1, "float32"), x.ravel()[:-1]]).reshape(5, 7)
check(make([A], tvm.extern(A.shape, [A], shift), "shift"), [x], wanted)
