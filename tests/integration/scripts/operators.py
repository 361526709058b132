"""The small topi, against NumPy and SciPy."""

import numpy as np
import scipy.signal
import scipy.special
import tvm
import tvm.topi.testing
from common import check, raises, whole
from tvm import te, topi
from tvm.topi.nn.pad import pad
from tvm.topi.nn.utils import get_pad_tuple


def check_all(inputs, arrays, pairs):
    tensors, expected = zip(*pairs, strict=True)
    kernel = tvm.build(te.create_schedule([each.op for each in tensors]), [*inputs, *tensors])
    check(kernel, arrays, *expected, rtol=1e-5)


a, b, w = whole(3, 1, 4), np.abs(whole(5, 4)) + 1, whole(2, 4)
A, B, W = (te.placeholder(x.shape, name=name) for x, name in zip((a, b, w), "ABW", strict=True))
check_all(
    [A, B, W],
    [a, b, w],
    [
        (topi.add(A, B) - topi.multiply(A, 2) / topi.sqrt(B), a + b - a * 2 / np.sqrt(b)),
        (topi.subtract(topi.maximum(A, B), topi.divide(1, B)), np.maximum(a, b) - 1 / b),
        (
            topi.floor_divide(A, B) + topi.floor_mod(A, B) + topi.mod(A, B),
            a // b + a % b + np.fmod(a, b),
        ),
        (
            topi.where(topi.less(A, B), topi.negative(A), topi.clip(B, 2, 5)),
            np.where(a < b, -a, b.clip(2, 5)),
        ),
        (
            topi.cast(topi.elemwise_sum([B, B, topi.full_like(B, 3)]), "int8"),
            (2 * b + 3).astype("int8"),
        ),
        (topi.sum(A), a.sum()),
        (topi.sum(A, axis=(0, -1), keepdims=True), a.sum((0, 2), keepdims=True)),
        (topi.max(B, axis=1) + topi.min(B, 1) * topi.prod(B, 1), b.max(1) + b.min(1) * b.prod(1)),
        (topi.argmax(B, 0), b.argmax(0).astype("int32")),
        (topi.argmin(A), np.int32(a.argmin())),
        (topi.broadcast_to(A, (2, 3, 5, 4)), np.broadcast_to(a, (2, 3, 5, 4))),
        (topi.reshape(B, (2, -1, 5)), b.reshape(2, 2, 5)),
        (topi.concatenate([B, W, topi.squeeze(A)], axis=0), np.concatenate([b, w, a[:, 0]])),
        (topi.transpose(topi.expand_dims(B, 1), (2, 0, 1)), b[:, None].transpose(2, 0, 1)),
        (topi.matmul(B, W, transp_b=True), b @ w.T),
        (
            topi.nn.pad(B, [1, 0], [2, 3], pad_value=7),
            np.pad(b, [(1, 2), (0, 3)], constant_values=7),
        ),
        (topi.nn.dilate(W, [1, 3]), tvm.topi.testing.dilate_python(w, [1, 3])),
        (topi.nn.relu(A) + topi.nn.leaky_relu(A, 0.5), a.clip(0) + np.maximum(a, a / 2)),
        (topi.nn.softmax(A, axis=0), scipy.special.softmax(a, 0)),
        (topi.nn.log_softmax(B), scipy.special.log_softmax(b, 1)),
        (topi.nn.dense(topi.nn.flatten(A), W, topi.sum(W, 1)), a[:, 0] @ w.T + w.sum(1)),
    ],
)

assert pad is topi.nn.pad
assert get_pad_tuple(1, (3, 3)) == (1, 1, 1, 1) and topi.nn.get_pad_tuple((1, 2), (3, 3)) == (
    1,
    2,
    1,
    2,
)
assert get_pad_tuple("SAME", (4, 3)) == (2, 1, 1, 1) and get_pad_tuple("VALID", (3, 3)) == (0,) * 4
x, f = whole(2, 3, 7, 6), whole(4, 3, 3, 2)
padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)])
y = np.float32(
    [[scipy.signal.correlate(i, k, "valid", "direct")[0, ::2] for k in f] for i in padded]
)
np.testing.assert_array_equal(topi.testing.conv2d_nchw_python(x, f, (2, 1), (1, 2)), y)
X, F = te.placeholder(x.shape, name="X"), te.placeholder(f.shape, name="F")
Y = topi.nn.conv2d_nchw(X, F, stride=(2, 1), padding=(1, 2), dilation=1)
assert [each.name for each in Y.op.input_tensors] == ["pad_temp", "F"] and Y.op.tag == "conv2d_nchw"
assert [each.var.name for each in Y.op.reduce_axis] == ["rc", "ry", "rx"]
last = topi.transpose(X, (0, 2, 3, 1)), topi.transpose(F, (2, 3, 1, 0))
spread = topi.testing.dilate_python(f, (1, 1, 2, 2))
check_all(
    [X, F],
    [x, f],
    [
        (Y, y),
        (topi.nn.conv2d(*last, (2, 1), (1, 2), 1, data_layout="NHWC"), y.transpose(0, 2, 3, 1)),
        (
            topi.nn.conv2d(X, F, strides=1, padding="SAME", dilation=2),
            topi.testing.conv2d_nchw_python(x, spread, 1, "SAME"),
        ),
    ],
)

# Symbolic sizes.
n = te.var("n")
V = te.placeholder((n, 4), name="V")
assert topi.utils.get_const_tuple(V.shape) == (n, 4)
joined = topi.reshape(topi.concatenate([V, topi.nn.softmax(V)], 1), (n * 2, 4))
wanted = np.concatenate([b, scipy.special.softmax(b, 1)], 1).reshape(10, 4)
check_all([V], [b], [(joined, wanted)])

result, met = topi.nn.relu(Y) + 1, []
s = te.create_schedule(result.op)
topi.utils.traverse_inline(s, result.op, met.append)
assert [op.name for op in met] == ["conv2d_nchw", "compute", "T_add"]
assert "compute" not in str(tvm.lower(s, [X, F, result]))

for mistake, words in [
    (lambda: topi.reshape(B, (3, 7)), "cannot reshape B from (5, 4) to (3, 7)"),
    (lambda: topi.broadcast_to(B, (5, 8)), "cannot broadcast B"),
    (lambda: topi.concatenate([B, W], 1), "cannot join B"),
    (lambda: topi.sum(B, axis=2), "the axis 2 of B"),
    (lambda: topi.nn.conv2d(X, last[1], 1, 0, 1), "channels"),
    (lambda: topi.nn.relu(b), "takes a tensor"),
]:
    with raises(tvm.TVMError, words):
        mistake()

image, taps, picks = whole(2, 3, 6, 7), whole(3, 2, 3, 3), np.int32([[4, -2], [0, 30]])
X, T = te.placeholder(image.shape, name="X"), te.placeholder(taps.shape, name="T")
P = te.placeholder(picks.shape, "int32", name="P")
# 3 by 3 windows, 2 apart, on an image with a margin of 1. The last row's hang over the margin.
framed = np.pad(image, [(0, 0), (0, 0), (1, 2), (1, 1)], constant_values=np.nan)
windows = np.lib.stride_tricks.sliding_window_view(framed, (3, 3), (2, 3))[:, :, ::2, ::2]
with_margin = np.float32([9, 9, 9, 6])[:, None]
depthwise = np.einsum("nchwyx,cmyx->ncmhw", np.nan_to_num(windows[:, :, :3]), taps)
depthwise = depthwise.reshape(2, 6, 3, 4)
assert np.array_equal(topi.testing.depthwise_conv2d_python_nchw(image, taps, 2, 1), depthwise)
pooling = (3, 3), (2, 2), (1, 1, 1, 1)
planes = topi.reshape(X, (6, 6, 7))
check_all(
    [X, T, P],
    [image, taps, picks],
    [
        (topi.nn.depthwise_conv2d_nchw(X, T, 2, 1, 1), depthwise),
        (topi.nn.pool(X, *pooling, "max"), np.nanmax(windows[:, :, :3], (4, 5))),
        (topi.nn.pool(X, *pooling, "avg", True), np.nansum(windows, (4, 5)) / with_margin),
        (topi.nn.pool(X, *pooling, "avg", True, "NCHW", False), np.nanmean(windows, (4, 5))),
        (topi.nn.global_pool(X, "avg", "NHWC"), image.mean((1, 2), keepdims=True)),
        (
            topi.nn.batch_matmul(planes, planes),
            np.einsum("ncik,ncjk->ncij", image, image).reshape(6, 6, 6),
        ),
        (
            topi.nn.bias_add(X, topi.sum(T, (1, 2, 3))),
            image + taps.sum((1, 2, 3))[:, None, None],
        ),
        (topi.take(X, P, axis=2), np.take(image, picks, 2, mode="clip")),
        (topi.take(T, P, mode="wrap"), np.take(taps, picks, mode="wrap")),
        (topi.split(X, [2, 5], axis=-1)[1], image[..., 2:5]),
        (topi.split(X, 3, axis=2)[2], image[:, :, 4:]),
    ],
)
with raises(tvm.TVMError, "cannot split 7"):
    topi.split(X, 2, axis=3)
