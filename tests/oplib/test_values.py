"""Each operator under `jit`, against NumPy or PyTorch, with constant and with symbolic sizes."""

import os

import numpy as np
import pytest
import scipy.special

import treadle
from treadle import oplib

torch = pytest.importorskip("torch")
F = torch.nn.functional

INF, NAN = np.inf, np.nan
SEEDS = int(os.environ.get("TREADLE_RANDOM_OPERATORS", "4"))
RNG = np.random.default_rng(3)
EDGES = np.float32([NAN, INF, -INF, 0, 1e-6, -1e-6, 0.7, -0.7, 4, -4, 30, -30, 200, -200])
X, BYTES = RNG.normal(size=(2, 4, 3)).astype("float32"), np.int8([[100, 100, -7], [0, -128, 5]])
ROWS = np.float32([[1, NAN, 3, NAN], [-INF] * 4, [INF, 2, INF, 0], [-INF, 900, 901, 901]])
EMPTY = np.zeros((0, 3), "float32")


def normal(*shape, rng=RNG):
    return rng.normal(size=shape).astype("float32")


def answer(name, args, options):
    """NumPy's, or SciPy's, or for a layer PyTorch's."""
    if hasattr(np, name):
        with np.errstate(all="ignore"):
            return getattr(np, name)(*args, **options)
    if name == "logsumexp":
        return scipy.special.logsumexp(*args, **options)
    tensors = [torch.from_numpy(e) if isinstance(e, np.ndarray) else e for e in args]
    return getattr(F, name)(*tensors, **options).numpy()


def compare(name, args, options, dynamic=False, atol=1e-5):
    expected = answer(name, args, options)
    found = treadle.jit(getattr(oplib, name), dynamic=dynamic)(*args, **options)
    pairs = zip(found, expected, strict=True) if name == "split" else [(found, expected)]
    for ours, theirs in pairs:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        rtol = 2e-3 if ours.dtype == "float16" else 2e-5
        np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=str(options))


def case(name, *args, **options):
    return pytest.param(name, args, options, id=name)


ACTIVATIONS = "relu relu6 hardtanh leaky_relu elu selu celu sigmoid tanh silu softplus logsigmoid"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*ACTIVATIONS.split(), "mish", "softsign", "hardsigmoid", "hardswish", "sign"]
)
def test_activations_keep_their_relative_precision(name):
    compare(name, [EDGES], {}, atol=1e-30)


CASES = [
    case("gelu", EDGES[3:]),
    case("gelu", np.float16(X), approximate="tanh"),
    case("softplus", X, 2.0, 1.0),
    case("leaky_relu", np.float64(X), 0.3),
    case("relu", BYTES),
    case("prelu", X, normal(4)),
    case("softmax", ROWS, dim=1),
    case("softmax", np.float16(X), dim=0),
    case("softmax", EMPTY, dim=0),
    case("log_softmax", ROWS, dim=-1),
    case("logsumexp", ROWS, 1),
    case("sum", BYTES, 1),
    case("sum", EMPTY, 0, keepdims=True),
    case("sum", np.ones(3000, "float16")),
    case("prod", BYTES, 1),
    case("mean", BYTES),
    case("mean", np.full((2, 300), 900, "float16"), -1),
    case("max", ROWS, 1),
    case("amin", BYTES, (0, 1), keepdims=True),
    case("var", X + 100, (0, 2), ddof=1),
    case("std", BYTES, 0),
    case("argmax", ROWS, 1),
    case("argmin", X),
    case("argmin", BYTES, 0, keepdims=True),
    case("all", BYTES, 1),
    case("any", EMPTY, 0),
    case("matmul", X, normal(3)),
    case("linear", X, normal(5, 3), normal(5)),
    case("linear", np.float16(X[0, 0]), np.float16(X[1])),
    case("outer", X[0], X[1, 0]),
    case("dot", X, normal(2, 3, 2)),
    case("tensordot", X, normal(3, 5, 2), ((0, 2), (2, 0))),
    case("layer_norm", X + 10, (4, 3), normal(4, 3), normal(4, 3), 0.1),
    case("layer_norm", np.float16(X * 500), (3,)),
    case("rms_norm", X, (3,), normal(3)),
    case("rms_norm", np.float16(X / 100), (3,)),
    case("batch_norm", X, normal(4), normal(4) ** 2, normal(4), normal(4)),
    case("batch_norm", X, None, None, training=True),
    case("instance_norm", X, None, None, normal(4)),
    case("group_norm", X, 2, normal(4), normal(4)),
    case("reshape", X, (-1, 1, 6)),
    case("reshape", X, (2, 2, 2, 3)),
    case("reshape", EMPTY, (3, -1, 5)),
    case("transpose", X, (1, -1, 0)),
    case("swapaxes", X, 0, -1),
    case("squeeze", X[:1, :, :1]),
    case("expand_dims", X, (0, -2)),
    case("broadcast_to", X[:, :1], (2, 2, 5, 3)),
    case("concatenate", [X[0], EMPTY, BYTES, X[1]]),
    case("concatenate", [X, BYTES], None),
    case("stack", [X[0], X[1], X[0] * 2], -1),
    case("split", X, 2, 1),
    case("split", X, (1, -1, 9), 1),
    case("flip", X, (0, 2)),
    case("pad", BYTES, ((1, 0), (0, 2)), constant_values=-3),
    case("pad", EMPTY, 1, constant_values=2.5),
    case("take", X, np.int8([[-1, 0], [3, -4]]), 1),
    case("take", X, np.uint64([23, 0])),
    case("take", X, np.int64([-9, 2**40]), 2, mode="clip"),
    case("take", X, (-9, 7), 2, mode="wrap"),
    case("take", X, -1, 0),
    case("take_along_axis", X, np.int8([[[-1], [0]]]), 1),
    case("tile", BYTES, (2, 1, 2)),
    case("repeat", BYTES, 2),
    case("triu", X, -1),
    case("cumsum", BYTES, 1),
    case("cumsum", EMPTY),
    case("cumprod", np.float16(X), -1),
    case("one_hot", np.int64([[0, 3]]), 4),
    case("pixel_shuffle", X.reshape(4, 3, 2), 2),
    case("pixel_unshuffle", X.reshape(1, 1, 1, 4, 6), 2),
    case("local_response_norm", X, 2, 0.5),
    case("interpolate", X, scale_factor=1.7),
    case("interpolate", np.ones((1, 1, 5000), "float32"), None, 1.9545454978, "linear"),
    case("interpolate", X, scale_factor=2.5, mode="linear"),
    case("interpolate", X[None], (3, 5), mode="bicubic", align_corners=True),
    case("where", X[0, :2] > 0, BYTES, 3),
    case("where", ROWS, -INF, ROWS[3]),
    case("clip", ROWS, 1.5, None),
    case("clip", BYTES, -1000, 50),
    case("floor_divide", EDGES[:, None], EDGES[[0, 1, 2, 3, 6, 9]]),
    case("remainder", EDGES[:, None], EDGES),
    case("remainder", BYTES, -3),
    case("logical_xor", BYTES, X[0, :2]),
    case("logical_not", EDGES),
    case("conv1d", np.float16(X), np.float16(normal(2, 4, 2)), np.float16([1, 2]), padding="same"),
    case("conv2d", X[:0, :, None], normal(2, 4, 1, 2), padding="valid"),
    case("max_pool2d", ROWS[None], 2, 1, 1),
    case("max_pool1d", np.float16(X), 2, ceil_mode=True),
    case("avg_pool2d", np.int64(BYTES)[None], 2, 1, 1),
    case("avg_pool2d", X, 2, divisor_override=3),
    case("adaptive_avg_pool2d", X, 1),
    case("adaptive_max_pool2d", ROWS[None], (3, None)),
]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "args", "options"), CASES)
def test_chosen_cases(name, args, options, dynamic):
    compare(name, args, options, dynamic)


def convolution(rng, rank, pick, transposed=False):
    groups, inputs, outputs = rng.integers(1, 3, 3).tolist()
    options = {
        "stride": pick(1, 3),
        "padding": pick(0, 2),
        "dilation": pick(1, 2),
        "groups": groups,
    }
    if transposed:
        options["output_padding"] = tuple(int(rng.integers(each)) for each in options["stride"])
    channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    x = normal(*[2] * rng.integers(2), groups * inputs, *pick(5, 6), rng=rng)
    bias = normal(groups * outputs, rng=rng) if rng.integers(2) else None
    name = f"conv{'_transpose' * transposed}{rank}d"
    return name, [x, normal(*channels, *pick(1, 3), rng=rng), bias], options


def transposed_convolution(rng, rank, pick):
    return convolution(rng, rank, pick, transposed=True)


def pooling(rng, rank, pick, kind="max"):
    kernel = pick(1, 3)
    options = {
        "stride": pick(1, 3),
        "padding": tuple(int(rng.integers(e // 2 + 1)) for e in kernel),
    }
    options["ceil_mode"] = bool(rng.integers(3))
    options |= (
        {"dilation": pick(1, 2)} if kind == "max" else {"count_include_pad": bool(rng.integers(2))}
    )
    return f"{kind}_pool{rank}d", [normal(1, 2, *pick(5, 7), rng=rng), kernel], options


def averaging(rng, rank, pick):
    return pooling(rng, rank, pick, "avg")


def adaptive(rng, rank, pick):
    name = f"adaptive_{rng.choice(['max', 'avg'])}_pool{rank}d"
    return name, [normal(2, *pick(1, 7), rng=rng), pick(1, 4)], {}


def padding(rng, rank, pick):
    widths = tuple(zip(pick(0, 2), pick(0, int(rng.choice([1, 9]))), strict=True))
    mode = str(rng.choice(["edge", "reflect", "symmetric", "wrap"]))
    return "pad", [normal(*pick(1, 4), rng=rng), widths, mode], {}


def reshaping(rng, rank, pick):
    factors = [*pick(1, 3), *pick(1, 4)]
    old, new = (
        [int(e.prod()) for e in np.split(each, np.sort(pick(0, len(factors))))]
        for each in (np.array(factors), rng.permutation(factors))
    )
    new[rng.integers(len(new))] = -1
    return "reshape", [normal(*old, rng=rng), tuple(new)], {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(
    "draw", [convolution, transposed_convolution, pooling, averaging, adaptive, padding, reshaping]
)
def test_random_options(draw, seed):
    rng, rank = np.random.default_rng(seed), seed % 3 + 1

    def pick(least, most):
        return tuple(rng.integers(least, most + 1, rank).tolist())

    compare(*draw(rng, rank, pick), dynamic=seed % 2 == 1)


@pytest.mark.slow
def test_a_symbolic_kernel_serves_other_sizes():
    pool = treadle.jit(oplib.adaptive_avg_pool1d, dynamic=True)
    pad = treadle.jit(oplib.pad, dynamic=True)
    for length in (6, 7, 2, 1):
        x = normal(2, length)
        np.testing.assert_allclose(pool(x, 3), answer("adaptive_avg_pool1d", [x, 3], {}), atol=1e-6)
        np.testing.assert_array_equal(pad(x[0], 3, "reflect"), np.pad(x[0], 3, "reflect"))
