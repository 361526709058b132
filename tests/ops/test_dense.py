"""The dense operators, on every device, against NumPy in float64."""

import dataclasses
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from scipy import signal, special
from support.operators import ACTIVATIONS, agrees, close, normal, wide

import treadle
from treadle import nd, ops
from treadle.errors import ArgumentError
from treadle.ops import kernels


@pytest.mark.slow
def test_matmul_at_awkward_sizes(device, rng):
    for rows, depth, columns in [(1, 1, 1), (67, 19, 71), (64, 32, 68), (3, 0, 5), (0, 3, 5)]:
        a, b, bias = normal(rng, (rows, depth), (depth, columns), columns)
        expected = ACTIVATIONS["gelu"](np.matmul(*wide(a, b)) + bias)
        agrees(ops.matmul, device, [a, b, bias], expected, activation="gelu")


@pytest.mark.slow
@pytest.mark.parametrize("place", [treadle.cpu(), treadle.simulator()], ids=str)
def test_matmul_follows_numpys_rules_for_vectors_and_stacks(place, rng):
    for shapes in [
        [(5,), (5,)],
        [(5,), (5, 3)],
        [(4, 5), (5,)],
        [(2, 3, 4, 5), (5, 3)],
        [(2, 4, 5), (2, 5, 3)],
        [(2, 3, 4, 5), (2, 1, 5, 3)],
        [(2, 1, 4, 5), (3, 5, 3)],
        [(3, 1, 2, 4, 5), (2, 1, 5, 3)],
        [(2, 4, 0), (2, 0, 3)],
        [(0, 4, 5), (5, 3)],
    ]:
        a, b = normal(rng, *shapes)
        agrees(ops.matmul, place, [a, b], np.matmul(*wide(a, b)))


@pytest.mark.slow
def test_matmul_takes_transposed_views_without_a_copy(rng):
    a, b = (each.mT for each in normal(rng, (2, 301, 131), (2, 127, 301), dtype="float64"))
    out = np.full((2, 131, 127), np.nan)
    ops.matmul(a, b, out=out)
    tracemalloc.start()
    ops.matmul(a, b, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    close(out, a @ b)
    assert peak < b.nbytes / 20


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["silu", "sigmoid", "tanh"])
def test_activations(activation, rng):
    a, b = normal(rng, (3, 2), (2, 5))
    close(ops.matmul(a, b, None, activation), ACTIVATIONS[activation](np.matmul(*wide(a, b))))


def convolved(x, weight, stride, padding, dilation):
    x = np.pad(x.astype("float64"), [(0, 0), (0, 0), *((each, each) for each in padding)])
    sides = [(taps - 1) * gap + 1 for taps, gap in zip(weight.shape[2:], dilation, strict=True)]
    spread = np.zeros((*weight.shape[:2], *sides))
    spread[:, :, :: dilation[0], :: dilation[1]] = weight
    full = np.array([[signal.correlate(image, w, "valid")[0] for w in spread] for image in x])
    return full[:, :, :: stride[0], :: stride[1]]


@pytest.mark.slow
def test_conv2d(device, rng):
    x, weight, bias = normal(rng, (2, 5, 13, 17), (7, 5, 3, 2), 7)
    geometry = {"stride": (2, 1), "padding": [1, 2], "dilation": (1, 3)}
    expected = np.maximum(convolved(x, weight, **geometry) + bias[:, None, None], 0)
    agrees(ops.conv2d, device, [x, weight, bias], expected, **geometry, activation="relu")


def test_conv2d_of_no_channels_is_its_bias(rng):
    x, weight, bias = normal(rng, (2, 0, 4, 5), (3, 0, 3, 3), 3)
    close(ops.conv2d(x, weight, bias), np.broadcast_to(bias[:, None, None], (2, 3, 2, 3)))
    assert ops.conv2d(*normal(rng, (0, 2, 4, 5), (3, 2, 3, 3))).shape == (0, 3, 2, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 1), -1), ((7, 131), 1), ((2, 17004), -1), ((3, 37, 5), 1), ((0, 3), 0)]
)
def test_softmax(device, rng, shape, axis):
    x = normal(rng, shape)[0] * 5 + 500
    x[..., 1:2] = -np.inf if axis == -1 else 0
    expected = special.softmax(*wide(x), axis) if x.size else x
    out = ops.softmax(nd.array(x, device), axis)
    assert out.device == device
    np.testing.assert_allclose(out.numpy(), expected, rtol=1e-4, atol=1e-30)


def test_softmax_is_accurate_down_to_the_least_normal_number():
    gaps = np.linspace(-87, 0, 20_001, dtype="float32")
    x = np.stack([gaps, np.zeros_like(gaps)], 1)
    np.testing.assert_allclose(ops.softmax(x), special.softmax(*wide(x), 1), rtol=6e-7)


def test_softmax_of_what_is_not_finite(rng):
    x = normal(rng, (5, 131))[0]
    x[0, 3], x[1, 130], x[2, 64], x[3], x[4, 1:] = np.nan, np.nan, np.inf, -np.inf, -3e38
    out = ops.softmax(x)
    assert np.isnan(out[:4]).all()
    np.testing.assert_array_equal(out[4], np.arange(131) == 0)


def normalised(x, eps=1e-5):
    x = x.astype("float64")
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 131), "float32"), ((3, 1500), "float64")])
def test_layer_norm_with_a_large_mean(device, rng, shape, dtype):
    x, weight, bias = normal(rng, shape, shape[-1], shape[-1], dtype=dtype)
    for eps in (1e-5, 2):
        expected = normalised(x + 50, eps) * weight + bias
        agrees(ops.layer_norm, device, [x + 50, weight, bias], expected, eps=eps)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 35])
def test_layer_norm_of_long_rows_whose_start_is_not_typical(rng, rows):
    x, weight, bias = normal(rng, (rows, 140_003), 140_003, 140_003)
    x[::3, 0], x[1::3, : 140_003 // 8] = 1e5, 1e4
    x[2::3] += np.linspace(1e3, 2e3, 140_003)
    expected = normalised(x) * weight + bias
    np.testing.assert_allclose(ops.layer_norm(x, weight, bias), expected, rtol=2e-5, atol=1e-4)
    np.testing.assert_array_equal(ops.layer_norm(np.full_like(x, 1e30), weight, bias)[0], bias)


@pytest.mark.slow
def test_a_very_long_product_keeps_its_small_terms(rng):
    a, b = rng.random((3, 2_000_003), "float32"), rng.random((2_000_003, 2), "float32")
    np.testing.assert_allclose(ops.matmul(a, b), np.matmul(*wide(a, b)), rtol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_rounded_only_at_the_end(dtype, device, rng):
    a, b, bias = (each.astype(dtype) for each in normal(rng, (37, 300), (300, 40), 40))
    x, weight = (each.astype(dtype) for each in normal(rng, (1, 4, 9, 9), (8, 4, 3, 3)))
    left, right, shift, image, filters = (
        each.astype("float64") for each in (a, b, bias, x, weight)
    )
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3))
    centred = right - right.mean(1, keepdims=True)
    for operator, arrays, expected in [
        (ops.matmul, [a, b, bias], left @ right + shift),
        (ops.conv2d, [x, weight], np.einsum("nchwyx,fcyx->nfhw", windows, filters)),
        (ops.softmax, [a], special.softmax(left, 1)),
        (ops.layer_norm, [b, bias], centred / np.sqrt(right.var(1, keepdims=True) + 1e-5) * shift),
    ]:
        found = operator(*(nd.array(each, device) for each in arrays)).numpy()
        assert found.dtype == dtype
        tolerance = float(ml_dtypes.finfo(dtype).eps)
        np.testing.assert_allclose(found.astype("float64"), expected, tolerance, 2e-5)


@pytest.mark.slow
def test_strided_and_overlapping_arrays(rng):
    (x,) = normal(rng, (6, 4, 10))
    expected, room = special.softmax(*wide(x[::-1, :, ::2]), -1), np.full((5, 4, 12), np.nan, "f4")
    ops.softmax(x[::-1, :, ::2], out=room.T[::2])
    close(room.T[::2], expected)
    assert np.isnan(room.T[1::2]).all()
    (square,) = normal(rng, (9, 9))
    expected = np.matmul(*wide(square, square))
    close(ops.matmul(square, square, out=square), expected)


def test_the_result_is_the_kind_of_array_that_was_given(rng):
    (x,) = normal(rng, (3, 5))

    class Foreign:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

    for given, kind in [(x, np.ndarray), (nd.array(x), nd.NDArray), (Foreign(), nd.NDArray)]:
        result = ops.layer_norm(given)
        assert type(result) is kind
        close(result, normalised(x))
    torch = pytest.importorskip("torch")
    result = ops.layer_norm(torch.from_numpy(x))
    assert type(result) is torch.Tensor
    close(result.numpy(), normalised(x))
    with pytest.raises(ArgumentError, match="x of layer_norm requires grad"):
        ops.layer_norm(torch.ones(3, requires_grad=True), out=torch.ones(3))


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.matmul(ones(2, 3), ones(4, 2)), "a has 3 columns, and b has 4 rows"),
        (lambda: ops.matmul(ones(2, 1, 1), ones(3, 1, 1)), "do not broadcast"),
        (lambda: ops.matmul(ones(), ones(1)), "at least one dimension"),
        (lambda: ops.matmul(ones(2), None), "b of matmul must be an array, not None"),
        (lambda: ops.matmul(ones(2), [1, 2]), "b of matmul must be an array, not list"),
        (lambda: ops.matmul(ones(2), np.ones(2)), "b of matmul is float64, but a is float32"),
        (lambda: ops.matmul(ones(2), ones(2, 3), ones(2)), r"bias of matmul must .* \(3,\)"),
        (lambda: ops.matmul(ones(2), ones(2), activation="elu"), "unknown activation 'elu'"),
        (lambda: ops.matmul(ones(2), nd.array(ones(2), treadle.simulator())), "is on simulator"),
        (
            lambda: ops.softmax(np.ones(2, "int32")),
            "must be floats of 16, 32 or 64 bits, not int32",
        ),
        (lambda: ops.softmax(ones(2), 1), "has no axis 1"),
        (lambda: ops.softmax(ones(0), out=ones(3)), r"must have the shape \(0,\)"),
        (lambda: ops.softmax(ones(0), out=np.ones(0)), "out of softmax is float64"),
        (lambda: ops.softmax(ones(0), out=np.broadcast_to(ones(1), 0)), "read-only"),
        (lambda: ops.layer_norm(ones(2), eps=-1), "eps of layer_norm"),
        (lambda: ops.conv2d(ones(1, 2, 3, 3), ones(1, 3, 1, 1)), "conv2d takes x as"),
        (lambda: ops.conv2d(ones(1, 1, 2, 2), ones(1, 1, 3, 3)), "cannot place a window"),
        (lambda: ops.conv2d(ones(1, 1, 2, 2), ones(1, 1, 1, 1), stride=0), "stride of conv2d"),
        (lambda: ops.softmax.plan(target="llvm"), "not the arguments of softmax"),
        (lambda: ops.matmul.program(ops.softmax.plan(ones(2))), "no plan of matmul"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()


def test_threads_and_other_shapes_share_one_build(rng, monkeypatch):
    builds = []
    monkeypatch.setattr(kernels, "_launches", {})
    monkeypatch.setattr(
        kernels, "build", lambda *a, **k: builds.append(a) or treadle.build(*a, **k)
    )
    inputs = normal(rng, *((rows, 263) for rows in range(401, 409)))
    with ThreadPoolExecutor(4) as pool:
        for x, result in zip(inputs, pool.map(ops.softmax, inputs), strict=True):
            close(result, special.softmax(*wide(x), -1))
    assert len(builds) == 1


@pytest.mark.slow
def test_a_changed_plan_builds_and_runs(rng):
    target, place = "cuda", treadle.simulator()
    a, b = normal(rng, (1, 20, 132), (1, 136, 20))
    plan = ops.matmul.plan(a[0].T, b[0].T, target=target)
    kernel = treadle.build(*ops.matmul.program(dataclasses.replace(plan, rank=2)), target)
    out = nd.array(np.full((1, 132, 136), np.nan, "float32"), place)
    kernel(nd.array(a, place), nd.array(b, place), out)
    close(out.numpy(), np.matmul(*wide(a.mT, b.mT)))


@pytest.mark.slow
def test_a_large_product_is_right_at_its_first_sizes_and_at_others(rng):
    for rows, depth in (131, 150), (140, 199), (131, 150):
        a, b = normal(rng, (2, rows, depth), (2, depth, 77))
        close(ops.matmul(a, b), np.matmul(*wide(a, b)))
