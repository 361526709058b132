"""What the operators refuse, and the form of their stages."""

import inspect

import numpy as np
import pytest

import treadle
from treadle import oplib, te
from treadle.errors import ExpressionError
from treadle.tensor.operation import producers_first

X, W = te.placeholder((2, 4, 6, 6), name="X"), te.placeholder((6, 4, 3, 3), name="W")
V, EMPTY = te.placeholder((5,), name="V"), te.placeholder((0, 3), name="E")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: oplib.softmax(np.ones(3)), "input of softmax must be a tensor"),
        (lambda: oplib.relu(np.ones(3)), "input of relu"),
        (lambda: oplib.softmax(X, 4), "axis 4 of X"),
        (lambda: oplib.softmax(X, 0, dim=1), "both axis=0 and dim=1"),
        (lambda: oplib.gelu(X, "fast"), "approximate of gelu"),
        (lambda: oplib.elu(X, "1"), "alpha of elu"),
        (lambda: oplib.conv2d(X, W, stride=0), "stride of conv2d must be at least 1"),
        (lambda: oplib.conv2d(X, W, stride=1.5), "stride of conv2d must be an integer"),
        (lambda: oplib.conv2d(X, W, padding=(1, 1, 1)), "padding of conv2d"),
        (lambda: oplib.conv2d(X, W, stride=2, padding="same"), "only at stride 1"),
        (lambda: oplib.conv2d(X, W, dilation=3), "spans 7 elements"),
        (lambda: oplib.conv2d(X, W, V), "bias of conv2d"),
        (lambda: oplib.conv2d(X, W, groups=2), "has 4 channels"),
        (lambda: oplib.conv2d(X, W[:, :1], groups=4), "groups of conv2d"),
        (lambda: oplib.conv1d(X, W), "input of conv1d must have 2 or 3 dimensions"),
        (lambda: oplib.conv_transpose2d(X, W[:4], output_padding=1), "output_padding"),
        (lambda: oplib.conv_transpose2d(X, W[:4], padding=4), "leaves no output"),
        (lambda: oplib.max_pool2d(X, 3, padding=2), "padding of max_pool2d"),
        (lambda: oplib.avg_pool2d(X, 2, divisor_override=0), "divisor_override"),
        (lambda: oplib.adaptive_avg_pool2d(X, (1, 2, 3)), "output_size"),
        (lambda: oplib.layer_norm(X, (5,)), "normalized_shape"),
        (lambda: oplib.layer_norm(X, 6, V), "weight of layer_norm"),
        (lambda: oplib.batch_norm(X), "running_mean of batch_norm"),
        (lambda: oplib.batch_norm(X, V[:4], V[:4], training=True), "cannot update"),
        (lambda: oplib.group_norm(X, 3), "num_groups"),
        (lambda: oplib.linear(X, EMPTY), "sizes 6 and 3 differ"),
        (lambda: oplib.max(EMPTY, 0), "is empty"),
        (lambda: oplib.argmin(EMPTY), "is empty"),
        (lambda: oplib.var(X, dim=1), "needs correction"),
        (lambda: oplib.reshape(X, (-1, 7)), "cannot reshape X"),
        (lambda: oplib.reshape(X, (-1, -1)), "only one size"),
        (lambda: oplib.reshape(EMPTY, (0, -1)), "cannot reshape E"),
        (lambda: oplib.transpose(X, (0, 1)), "axes of transpose"),
        (lambda: oplib.squeeze(X, 0), "cannot squeeze"),
        (lambda: oplib.concatenate([X, W], 1), "cannot join X"),
        (lambda: oplib.stack([X, W]), r"arrays\[1\] of stack"),
        (lambda: oplib.split(V, 2), "cannot split 5"),
        (lambda: oplib.pad(V, -1), "pad_width"),
        (lambda: oplib.pad(EMPTY, 1, "wrap"), "empty axis 0"),
        (lambda: oplib.pad(V.astype("int8"), 1, constant_values=300), "does not fit int8"),
        (lambda: oplib.gather(X, 1, W.astype("int32")), "is larger than X"),
        (lambda: oplib.gather(EMPTY, 0, V[None, :3].astype("int8")), "empty axis"),
        (lambda: oplib.take_along_axis(X, W.astype("int32"), 1), "cannot broadcast"),
        (lambda: oplib.take(X, V.astype("int32"), 1, batch_dims=1), "do not share"),
        (lambda: oplib.one_hot(V, 3), "must be integers"),
        (lambda: oplib.arange(0, 5, 0), "step of arange"),
        (lambda: oplib.arange(np.inf), "finite numbers"),
        (lambda: oplib.full((2,), 300, "int8"), "does not fit int8"),
        (lambda: oplib.tile(V, -1), "reps of tile"),
        (lambda: oplib.tril(X, 0.5), "k of tril"),
        (lambda: oplib.pixel_shuffle(X, 3), "cannot divide axis 1"),
        (lambda: oplib.interpolate(X), "either size or scale_factor"),
        (lambda: oplib.interpolate(X, 4, mode="linear"), "does not fit X"),
        (lambda: oplib.interpolate(X, scale_factor=0.1), "leave nothing"),
        (lambda: oplib.interpolate(X, scale_factor=np.nan), "positive number"),
        (lambda: oplib.take(X, V), "indices of take must be integers"),
        (lambda: oplib.take(V, [0, -6]), "outside a size of 5"),
    ],
)
def test_bad_input_is_refused(mistake, words):
    with pytest.raises(ExpressionError, match=words):
        mistake()


@pytest.mark.parametrize("index", [6, -7])
@pytest.mark.parametrize("axis", [0, None])
def test_an_index_out_of_range_is_an_error_at_the_call(index, axis):
    with pytest.raises(treadle.TreadleError):
        treadle.jit(oplib.take)(np.ones((6, 1), "float32"), np.int32([0, index]), axis)


def test_no_parameter_collides_with_the_out_of_jit():
    for name in oplib.__all__:
        assert "out" not in inspect.signature(getattr(oplib, name)).parameters


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        (lambda: oplib.conv2d(X, W, padding=1, stride=2), "conv2d_pad conv2d"),
        (lambda: oplib.conv2d(X, te.placeholder((4, 1, 3, 3)), groups=4), "conv2d"),
        (lambda: oplib.softmax(X), "softmax_max softmax_exp softmax_sum softmax"),
        (lambda: oplib.adaptive_max_pool2d(X, (2, 1)), "adaptive_max_pool2d"),
        (lambda: oplib.reshape(X, (2, 2, 2, 1, 6, 2, -1)), "reshape"),
        (lambda: oplib.pad(X, 1, "reflect"), "pad"),
    ],
)
def test_indices_need_no_division(formula, names):
    stages = [op for op in producers_first([formula().op]) if op.input_tensors]
    assert " ".join(op.name for op in stages) == names
    assert not any(sign in str(op.body) for op in stages for sign in ("//", "%"))


def test_a_position_beyond_int32_is_found_in_64_bits():
    out = oplib.argmax(te.placeholder((2**16, 2**15 + 1), "uint8"))
    assert out.op.input_tensors[0].dtype == "int64"


def test_sizes_that_only_the_call_knows(rng):
    n, h = te.var("n"), te.var("h")
    image, weight = te.placeholder((n, 2, h)), te.placeholder((3, 2, 1))
    pooled = oplib.max_pool1d(oplib.conv1d(image, weight), 2)
    out = oplib.mean(oplib.reshape(pooled, (n, -1)), dim=1)
    x, w, found = (
        rng.random((2, 2, 5), "float32"),
        rng.random((3, 2, 1), "float32"),
        np.zeros(2, "float32"),
    )
    treadle.build(te.create_schedule(out.op), [image, weight, out])(x, w, found)
    expected = (w[..., 0] @ x)[..., :4].reshape(2, 6, 2).max(2).mean(1)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "expected"),
    [(lambda x: oplib.reshape(x, (-1, 4)), 12), (lambda x: oplib.split(x, 2)[0], 6)],
)
def test_a_call_checks_that_a_size_divides_evenly(formula, expected):
    data, found = te.placeholder((te.var("n"),), name="data"), np.zeros((), "float32")
    out = oplib.sum(formula(data))
    kernel = treadle.build(te.create_schedule(out.op), [data, out])
    kernel(np.ones(12, "float32"), found)
    assert found == expected
    with pytest.raises(treadle.errors.ArgumentError, match="n is 11"):
        kernel(np.ones(11, "float32"), found)
