"""Weak typing: an expression of Python floats and integers takes the float dtype that it meets."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from support.common import run

import treadle
from treadle import te, tir
from treadle.compat import expression_nodes, pickling, scalars
from treadle.compat.topi import elementwise as topi
from treadle.compat.topi.windows import global_pool

SIZE = 1001
STEPS = np.arange(SIZE)

# Each as a formula of (i, n), and as NumPy computes it in float64.
WEAK = {
    "reciprocal": (lambda i, n: 1.0 / n, 1 / SIZE),
    "sine": (lambda i, n: te.sin(np.pi * i / n), np.sin(np.pi * STEPS / SIZE)),
    "root of a float": (lambda i, n: te.sqrt(2.0), np.sqrt(2)),
    "root of an integer": (lambda i, n: te.rsqrt(n), SIZE**-0.5),
    "choice": (lambda i, n: te.if_then_else(i % 2 == 0, 0.1, n), np.where(STEPS % 2, SIZE, 0.1)),
    "power": (lambda i, n: te.power(1.001, -i), 1.001**-STEPS),
    "magnitude": (lambda i, n: -te.abs(0.3 - i), -abs(0.3 - STEPS)),
    "fraction": (lambda i, n: i * 0.37 - te.floor(i * 0.37), STEPS * 0.37 % 1),
    "remainder": (lambda i, n: te.fmod(i, 0.7), np.fmod(STEPS, 0.7)),
    "constant": (lambda i, n: tir.const(0.1) * 3 + te.ceil(1e-50), 1.3),
    "huge": (lambda i, n: 1e300 * i / 1e299, STEPS * 10.0),
    "c library": (lambda i, n: scalars.log1p(scalars.multiply(0.1, i)), np.log1p(0.1 * STEPS)),
}


def computed(formula, x):
    """What `formula(element, i, n)` gives over `x`, whose length is symbolic."""
    n = te.var("n")
    data = te.placeholder((n,), x.dtype, name="data")
    out = te.compute((n,), lambda i: formula(data[i], i, n), name="out")
    kernel = treadle.build(te.create_schedule(out.op), [data, out])
    return run(kernel, [x], np.zeros(x.shape, out.dtype.numpy))


def assert_double(actual, expected):
    assert actual.dtype == "float64"
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", WEAK)
def test_a_float64_kernel_keeps_its_digits(rng, name):
    (ours, theirs), x = WEAK[name], rng.uniform(1, 2, SIZE)
    assert_double(computed(lambda v, i, n: v * ours(i, n), x), x * theirs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda v, w: w - v, lambda v, w: w - v),
        (te.max, np.maximum),
        (lambda v, w: v * te.min(w, 0.3), lambda v, w: v * np.minimum(w, 0.3)),
        (lambda v, w: te.if_then_else(v > 0.5, w, v), lambda v, w: np.where(v > 0.5, w, v)),
        (te.power, np.power),
        (lambda v, w: w.astype("float64"), lambda v, w: w),
        (lambda v, w: w * np.float64(3), lambda v, w: w * 3),
        (lambda v, w: np.float64(3) * w, lambda v, w: w * 3),
        (lambda v, w: tir.call_intrin("float64", "tir.exp", w), lambda v, w: np.exp(w)),
        (topi.add, np.add),
    ],
)
def test_each_way_of_meeting_float64(rng, ours, theirs):
    x = rng.random(SIZE)
    assert_double(computed(lambda v, i, n: ours(v, 0.9 * i / n), x), theirs(x, 0.9 * STEPS / SIZE))


def test_a_comparison_with_float64_is_made_in_float64():
    x = STEPS * 0.1
    x[::2] = np.nextafter(x[::2], np.inf)
    np.testing.assert_array_equal(computed(lambda v, i, n: v == i * 0.1, x), STEPS % 2 == 1)


def test_loaded_integers_are_weak_too(rng):
    counts = rng.integers(0, 2**31, 9, "int32")
    assert_double(computed(lambda v, i, n: (v * 0.1).astype("float64"), counts), counts * 0.1)


def test_the_parts_of_a_reduction_meet_each_other(rng):
    data, k, x = te.placeholder((3,), "float64"), te.reduce_axis((1, 9)), rng.random(3)
    damped = te.comm_reducer(lambda a, b: a + b * te.sqrt(2.0), lambda _: te.sqrt(3.0))
    outs = [
        te.compute((3,), lambda i: te.sum(1.0 / k, axis=k, init=data[i])),
        te.compute((3,), lambda i: te.sum(data[i], axis=k, init=i / 3.0)),
        te.compute((3,), lambda i: damped(data[i], axis=k)),
    ]
    kernel = treadle.build(te.create_schedule([each.op for each in outs]), [data, *outs])
    expected = x + np.sum(1 / np.arange(1, 9)), 8 * x + np.arange(3) / 3, 8 * x * 2**0.5 + 3**0.5
    assert_double(np.array(run(kernel, [x], *expected)), expected)


def test_whole_tensors_meet_weak_floats(rng):
    n = te.var("n")
    data, x = te.placeholder((n,), "float64"), rng.random(7)
    out = topi.where(data > 0.5, data * (1.0 / n), te.sqrt(n))
    kernel = treadle.build(te.create_schedule(out.op), [data, out])
    assert_double(run(kernel, [x], x), np.where(x > 0.5, x / 7, np.sqrt(7)))


def test_what_meets_no_float_is_float32():
    result = computed(lambda v, i, n: i * 0.1, np.zeros(SIZE))
    np.testing.assert_array_equal(result, STEPS.astype("float32") * np.float32(0.1), strict=True)
    assert (te.placeholder(3, "int32") * 0.5).dtype == "float32"
    with pytest.raises(treadle.TreadleError, match="does not fit float32"):
        te.compute(3, lambda i: i * 1e300)


@pytest.mark.parametrize(
    "fixed",
    [
        lambda i: (i * 0.1).astype("float32"),
        lambda i: i * np.float32(0.1),
        lambda i: i * tir.const(0.1, "float32"),
    ],
)
def test_a_dtype_that_was_named_is_kept(fixed):
    expected = STEPS.astype("float32") * np.float32(0.1)
    np.testing.assert_array_equal(computed(lambda v, i, n: v * fixed(i), np.ones(SIZE)), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda v, i, n: v * (1.0 / n),
        lambda v, i, n: v / n,
        lambda v, i, n: v / 200_003 * 1e5 * 2,
        lambda v, i, n: v * 1e-7,
        lambda v, i, n: v + (i * 100.0) / n,
    ],
)
def test_16_bit_floats_lose_nothing_to_large_or_small_factors(rng, dtype, formula):
    x = rng.uniform(15000, 30000, 200_003).astype(dtype)
    result = computed(formula, x)
    expected = formula(x.astype("float64"), np.arange(len(x)), len(x))
    assert result.dtype == dtype
    np.testing.assert_allclose(
        result.astype("float64"), expected, float(ml_dtypes.finfo(dtype).eps)
    )


def test_a_weak_float_is_rounded_to_16_bits_once():
    x = np.zeros(100_003, "float16")
    result = computed(lambda v, i, n: te.max(v, te.sin(np.pi * i / n)), x)
    np.testing.assert_allclose(result, np.sin(np.pi * np.arange(len(x)) / len(x)), 5e-4, 5e-7)


def test_a_literal_meets_float16_as_in_numpy(rng):
    x = np.float16([0.1, *rng.standard_normal(50)])
    np.testing.assert_array_equal(computed(lambda v, i, n: v * 0.1, x), x * 0.1, strict=True)
    np.testing.assert_array_equal(computed(lambda v, i, n: v == 0.1, x), x == 0.1)
    masked = computed(lambda v, i, n: te.if_then_else(v > 0, v, -1e9), x)
    np.testing.assert_array_equal(masked, np.where(x > 0, x, -np.inf))


def test_the_mean_of_a_large_float16_image(rng):
    x = rng.uniform(0, 2, (1, 1, 300, 300)).astype("float16")
    data = te.placeholder(x.shape, "float16")
    out = global_pool(data, "avg")
    expected = x.mean(axis=(2, 3), keepdims=True)
    kernel = treadle.build(te.create_schedule(out.op), [data, out])
    np.testing.assert_allclose(run(kernel, [x], expected), expected, rtol=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-15), ("float16", 1e-3)])
def test_a_store_gives_a_weak_float_the_dtype_of_its_buffer(dtype, tolerance):
    def write(ins, outs):
        ib = tir.ir_builder.create()
        out = ib.buffer_ptr(outs[0])
        with ib.for_range(0, 9) as i:
            out[i, 0] = ib.let("share", 1.0 / (i + 3))
            ib.emit(outs[0].vstore((i, 1), tir.Ramp(i, 1, 2) * 0.1))
        return ib.get()

    out, i = te.extern((9, 3), [], write, dtype=dtype), np.arange(9)
    expected = np.stack([1 / (i + 3), i * 0.1, (i + 1) * 0.1], axis=1)
    result = run(treadle.build(te.create_schedule(out.op), [out]), [], expected.astype(dtype))
    np.testing.assert_allclose(result, expected, rtol=tolerance)


def test_an_atomic_add_takes_a_weak_float():
    def write(ins, outs):
        ib = tir.ir_builder.create()
        out = ib.buffer_ptr(outs[0])
        out[0] = 0.0
        with ib.for_range(1, 4) as i:
            ib.emit(tir.atomic_add(out[0], 0.1 * i))
        return ib.get()

    out = te.extern((1,), [], write, dtype="float64")
    assert_double(run(treadle.build(te.create_schedule(out.op), [out]), [], [0.0]), 0.6)


def test_a_numpy_integer_as_a_bound_leaves_the_axis_int32():
    assert te.reduce_axis((0, np.prod((2, 3)))).dtype == "int32"
    assert tir.const(ml_dtypes.bfloat16(2)).dtype == "bfloat16"


def test_a_weak_float_is_an_expression_like_any_other():
    share = te.var("n") * 0.1
    assert (
        isinstance(share, expression_nodes.Mul)
        and share.dtype == "float32"
        and share.b.value == 0.1
    )
    pickling.register()
    copy = pickle.loads(pickle.dumps(share))
    assert str(copy * te.var("x", "float64")) == "float64(n) * float64(0.1) * x"


@pytest.mark.slow
def test_a_long_weak_formula_needs_no_deep_stack():
    total = te.var("n") * 1.0
    for _ in range(5000):
        total = total * 0.5 + total
    assert (total * te.var("x", "float64")).dtype == "float64"
