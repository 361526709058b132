"""Every dtype behaves as it does in NumPy, in scalar and in vector code."""

import itertools
import platform

import numpy as np
import pytest
import scipy.special
from support.common import check, elementwise
from support.values import FLOATS, INTEGERS, common_operators, edge_values, pairs

import treadle
from treadle import te, tir

# The oldest x86 has no instruction for float16, masks or rounding.
TARGETS = ["llvm"] + ["llvm -mcpu=x86-64"] * (platform.machine() == "x86_64")
both_widths = pytest.mark.parametrize("lanes", [None, 8])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    wide = "float64" if actual.dtype.name in FLOATS else actual.dtype
    np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(dtype, lanes):
    def shared(a, b):
        return *common_operators(a, b), a // b, a % b, a & b, a | b, a ^ b, ~a, a << b, a >> b

    def formula(a, b):
        seven, eight = tir.const(7, dtype), tir.const(8, dtype)
        by_constants = a // seven, a % seven, a // eight, a % eight
        named = te.min(a, b), te.max(a, b), te.abs(a), te.truncmod(a, b), te.truncdiv(a, b)
        return *shared(a, b), *by_constants, *named, te.popcount(a)

    x, y = pairs(edge_values(dtype))
    bits = np.bitwise_count(x.view(f"u{x.itemsize}")).astype(dtype)
    named = np.minimum(x, y), np.maximum(x, y), np.abs(x), np.fmod(x, y), (x - np.fmod(x, y)) // y
    expected = *shared(x, y), x // 7, x % 7, x // 8, x % 8, *named, bits
    for got, want in zip(elementwise(formula, x, y, lanes=lanes), expected, strict=True):
        assert_same(got, want)


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators(dtype, target, lanes):
    names = "abs", "floor", "ceil", "trunc", "sqrt", "isnan", "isinf", "isfinite"

    def formula(a, b):
        named = te.min(a, b), te.max(a, b), te.fmod(a, b), te.nearbyint(a)
        return *common_operators(a, b), a / b, *named, *(getattr(te, name)(a) for name in names)

    x, y = pairs(edge_values(dtype))
    named = np.minimum(x, y), np.maximum(x, y), np.fmod(x, y), np.rint(x)
    expected = *common_operators(x, y), x / y, *named, *(getattr(np, name)(x) for name in names)
    actual = elementwise(formula, x, y, lanes=lanes, target=target)
    for got, want in zip(actual, expected, strict=True):
        assert_same(got, want)


@both_widths
def test_logic(lanes):
    def formula(a, b):
        return a & b, a | b, a ^ b, ~a, a + b, a * b, a < b

    x, y = pairs(np.array([False, True, True]))
    for got, want in zip(elementwise(formula, x, y, lanes=lanes), formula(x, y), strict=True):
        assert_same(got, want)


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("source", ["bool", *INTEGERS, *FLOATS])
def test_casts(source, lanes):
    x, dtypes = edge_values(source), ["bool", *INTEGERS, *FLOATS]
    results = elementwise(lambda a: tuple(a.astype(each) for each in dtypes), x, lanes=lanes)
    for got, dtype in zip(results, dtypes, strict=True):
        expected = x.astype(dtype)
        if source in FLOATS and dtype in INTEGERS:
            # NumPy leaves what does not fit undefined. Here it saturates, and NaN is zero.
            limits, finite = np.iinfo(dtype), np.nan_to_num(x.astype("float64"))
            expected = np.array([min(max(int(v), limits.min), limits.max) for v in finite], dtype)
        assert_same(got, expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_float_and_every_tie_between_two(dtype, target):
    halves = np.arange(2**16, dtype="uint16").view(dtype)
    singles = halves.astype("float32")
    assert_same(elementwise(lambda a: a.astype("float32"), halves, lanes=8, target=target), singles)
    ties = singles[:-1] / 2 + singles[1:] / 2
    near = np.concatenate([singles, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    assert_same(
        elementwise(lambda a: a.astype(dtype), near, lanes=8, target=target), near.astype(dtype)
    )


def test_float64_is_rounded_to_float16_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 2.0**-25 * (1 + 2.0**-40)])
    assert_same(elementwise(lambda a: a.astype("float16"), x), x.astype("float16"))


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 2e-3), ("float32", 1e-6), ("float64", 2e-15)]
)
def test_math_functions(rng, dtype, tolerance, lanes):
    plain = [
        "exp",
        "log",
        "log2",
        "log10",
        "tanh",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "asin",
        "acos",
        "atan",
        "asinh",
        "atanh",
    ]
    references = {name: getattr(np, name) for name in plain}
    references |= {"sigmoid": scipy.special.expit, "erf": scipy.special.erf}
    references |= {"rsqrt": lambda v: v**-0.5}

    def formula(a, b):
        return *(getattr(te, name)(a) for name in references), te.acosh(b), te.power(a, b)

    x, y = rng.uniform(0.05, 0.95, 37).astype(dtype), rng.uniform(1.1, 3, 37).astype(dtype)
    wide = x.astype("float64")
    expected = [
        *(each(wide) for each in references.values()),
        np.acosh(y.astype("float64")),
        wide**y,
    ]
    for got, want in zip(elementwise(formula, x, y, lanes=lanes), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance)


@both_widths
def test_round_takes_halves_away_from_zero(lanes):
    x = np.float32([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 2.4, 8388609])
    assert elementwise(te.round, x, lanes=lanes).tolist() == [-3, -1, 0, 1, 2, 3, 2, 8388609]


def test_a_literal_keeps_its_digits_in_float64(rng):
    x = rng.random(9)
    assert_same(elementwise(lambda a: a * 0.1, x), x * 0.1)


def test_reinterpret(rng):
    x = rng.random(9, "float32")
    assert_same(elementwise(lambda a: tir.reinterpret("int32", a), x), x.view("int32"))


@pytest.mark.parametrize(("inline", "loaded"), list(itertools.product([False, True], repeat=2)))
def test_a_value_wraps_even_when_inlined_into_an_index(rng, inline, loaded):
    seeds, table = te.placeholder(50, "int32", name="seeds"), te.placeholder(13, name="table")
    slot = te.compute(50, lambda i: (seeds[i] if loaded else i) * 1103515245 % 13, name="slot")
    out = te.compute(50, lambda i: table[slot[i]], name="out")
    s = te.create_schedule(out.op)
    if inline:
        s[slot].compute_inline()
    steps, x = np.arange(50, dtype="int32"), rng.random(13, "float32")
    check(s, [seeds, table, out], [steps, x], x[steps * np.int32(1103515245) % 13])


def test_a_comparison_of_values_that_overflow_wraps():
    n = te.var("n")
    out = te.compute((n,), lambda i: i * 1103515245 + 12345 < 0, name="out")
    steps = np.arange(40, dtype="int32")
    check(te.create_schedule(out.op), [out], [], steps * np.int32(1103515245) + 12345 < 0)


def test_offsets_beyond_32_bits():
    """Only the pages that are touched take memory."""
    side = 70_000
    data = te.placeholder((te.var("n", "int64"),), "uint8", name="data")
    out = te.compute((2,), lambda i: data[(i * (side - 1)) * side + side - 1], name="out")
    x, result = np.zeros(side * side, "uint8"), np.zeros(2, "uint8")
    x[[side - 1, -1]] = 5, 6
    treadle.build(te.create_schedule(out.op), [data, out])(x, result)
    assert result.tolist() == [5, 6]


def mixed(x, rounds):
    for _ in range(rounds):
        x = x * 1103515245 + 12345
    return x


@pytest.mark.parametrize("unrolled", [False, True])
@pytest.mark.parametrize("slot", [lambda i: mixed(i, 3) % 251, lambda i: (mixed(i, 1) >> 24) + 128])
def test_a_hash_of_an_axis_wraps(rng, slot, unrolled):
    table = te.placeholder(256, name="table")
    out = te.compute(20, lambda i: table[slot(i)], name="out")
    s, x = te.create_schedule(out.op), rng.random(256, "float32")
    if unrolled:
        s[out].unroll(out.op.axis[0])
    check(s, [table, out], [x], x[slot(np.arange(20, dtype="int32"))])


def test_a_comparison_that_is_known_to_overflow_wraps():
    out = te.compute((2_200_000,), lambda i: i * 1000 < 0, name="out")
    check(te.create_schedule(out.op), [out], [], np.arange(2_200_000, dtype="int32") * 1000 < 0)
