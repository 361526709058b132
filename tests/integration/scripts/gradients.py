"""`te.gradient` of formulas and of topi's operators, checked by finite differences."""

import numpy as np
import tvm
from tvm import te, topi
from tvm.testing import check_numerical_grads
from tvm.topi.utils import get_const_tuple

rng = np.random.default_rng(0)


def kernel_of(outputs, inputs):
    kernel = tvm.build(te.create_schedule([each.op for each in outputs]), [*outputs, *inputs])

    def call(*arrays):
        results = [tvm.nd.empty(get_const_tuple(each.shape), each.dtype) for each in outputs]
        kernel(*results, *map(tvm.nd.array, arrays))
        return [each.numpy() for each in results]

    return call


def check_grad(out, *inputs):
    arrays = [rng.uniform(-3, 3, get_const_tuple(each.shape)).astype(each.dtype) for each in inputs]
    grads = te.gradient(out, list(inputs), head=topi.full_like(out, 1.0))
    forward, found = kernel_of([out], inputs), kernel_of(grads, inputs)(*arrays)
    check_numerical_grads(lambda *values: forward(*values)[0].sum(), arrays, found)


X, W = te.placeholder((1, 2, 4, 4), name="X"), te.placeholder((3, 2, 3, 3), name="W")
conv = topi.nn.relu(topi.nn.conv2d(X, W, 1, 1, 1))
check_grad(topi.nn.pool2d(conv, [2, 2], [2, 2], [1, 1], [0, 0, 0, 0], "max"), X, W)
check_grad(topi.nn.lrn(topi.nn.upsampling(X, 2, 2, method="bilinear"), 3, alpha=0.5), X)
A, B = te.placeholder((3, 4), name="A"), te.placeholder((3, 4), name="B")
check_grad(topi.nn.log_softmax(topi.nn.dense(A, B)), A, B)
check_grad(topi.tile(topi.take(A, topi.argmax(B, 0), 0), (2,)), A, B)
check_grad(A + B, A, B)

(jacobian,) = te.gradient(topi.sum(A * A, axis=1), A)
assert get_const_tuple(jacobian.shape) == (3, 3, 4)
point = {"x": np.float32([1, -2]), "y": np.float64(3)}
check_numerical_grads(lambda x, y: (x * x).sum() * y, point, {"x": [6, -12]}, 15)
