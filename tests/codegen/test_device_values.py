"""Every operator, cast and function gives NumPy's answer in device code, on edge values."""

import functools
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from support.common import poisoned
from support.device_kernels import (
    BLOCK,
    RUNNERS,
    Program,
    X,
    backend_named,
    buffer,
    kernel,
    load,
    source_of,
    store,
)
from support.values import FLOATS, INTEGERS, common_operators, edge_values, pairs

from treadle import te, tir
from treadle.codegen.nvrtc import compile_cuda
from treadle.ir.expr import Var
from treadle.ir.stmt import If, Let, block

DTYPES = ["bool", *INTEGERS, *FLOATS]
HALVES = ["float16", "bfloat16"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# A case is its inputs, a formula with several results, what they should be, and a tolerance.


def logic():
    def formula(a, b):
        return a & b, a | b, a ^ b, ~a, a + b, a * b, a < b, a == b, (a | b) & ~b, ~(a ^ b) | a & b

    # Any byte but zero is true.
    x, y = pairs(np.uint8([0, 1, 2]))
    return (x.view(bool), y.view(bool)), formula, formula(x != 0, y != 0), 0


def integer_operators(dtype):
    def shared(a, b, number):
        divisors = [number(each) for each in (0, 7, 8, -1, -3) if each >= np.iinfo(dtype).min]
        counts = [number(each) for each in (0, 3, 7, np.iinfo(dtype).bits)]
        return (
            *common_operators(a, b),
            *(a // b, a % b, a & b, a | b, a ^ b, ~a, a << b, a >> b),
            *(result for d in divisors for result in (a // d, a % d)),
            *(result for count in counts for result in (a << count, a >> count)),
            # What has wrapped stays wrapped.
            *((a * b - a) // number(3), a + b < a, (a << number(5)) >> number(2), a - (b - a)),
            *(a * number(np.iinfo(dtype).max) + number(np.iinfo(dtype).min), number(1) << b),
        )

    def formula(a, b):
        seven = tir.const(7, dtype)
        return (
            *shared(a, b, lambda value: tir.const(value, dtype)),
            *(te.min(a, b), te.max(a + b, seven), te.abs(a), tir.Select(a < b, a * b, seven)),
            *(te.truncmod(a, b), te.truncdiv(a, b), te.truncmod(a, seven), te.popcount(a)),
        )

    x, y = pairs(edge_values(dtype))
    expected = (
        *shared(x, y, x.dtype.type),
        *(np.minimum(x, y), np.maximum(x + y, 7), np.abs(x), np.where(x < y, x * y, 7)),
        *(np.fmod(x, y), (x - np.fmod(x, y)) // y, np.fmod(x, 7)),
        np.bitwise_count(x.view(f"u{x.itemsize}")).astype(dtype),
    )
    return (x, y), formula, expected, 0


def float_operators(dtype):
    names = "abs", "floor", "ceil", "trunc", "sqrt", "isnan", "isinf", "isfinite"

    def shared(a, b):
        # Only the wider floats may be contracted.
        rounded_twice = [a * b + b] if dtype in HALVES else []
        return *common_operators(a, b), a / b, a - (b - a), (a + b) + b, -(-a), *rounded_twice  # noqa: B002

    def formula(a, b):
        named = te.min(a, b), te.max(a, b), te.fmod(a, b), te.nearbyint(a), te.round(a)
        return *shared(a, b), *named, *(getattr(te, name)(a) for name in names)

    x, y = pairs(edge_values(dtype))
    wide = x.astype("float64")
    away = np.where(abs(wide) % 1 == 0.5, wide + np.copysign(0.5, wide), np.rint(wide))
    # Of two zeros, the first is kept.
    extremes = (np.where(x == y, x, each(x, y)) for each in (np.minimum, np.maximum))
    named = *extremes, np.fmod(x, y), np.rint(x), away.astype(dtype)
    return (x, y), formula, (*shared(x, y), *named, *(getattr(np, n)(x) for n in names)), 0


def math_functions(dtype):
    plain = "exp log log2 log10 tanh sin cos tan sinh cosh asin acos atan asinh acosh atanh"
    references = {name: getattr(np, name) for name in plain.split()}
    references |= {"sigmoid": scipy.special.expit, "erf": scipy.special.erf}

    def formula(a):
        return *(getattr(te, name)(a) for name in references), te.rsqrt(a), te.power(a, a)

    drawn = np.random.default_rng(7).uniform(-3, 3, 40)
    x = np.array([*drawn, 0, 1, -1, 80, -80, np.inf, -np.inf, np.nan]).astype(dtype)
    wide = x.astype("float64")
    exact = *(each(wide) for each in references.values()), 1 / np.sqrt(wide), wide**wide
    # OpenCL allows 16 ulp for some.
    tolerance = float(ml_dtypes.finfo(dtype).eps) * (1.5 if dtype in HALVES else 16)
    return (x,), formula, [each.astype(dtype) for each in exact], tolerance


def casts(source):
    x = edge_values(source)
    if source in FLOATS:
        limits = [sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]
        x = np.concatenate([x, np.array([*limits, *np.multiply(limits, 0.99)]).astype(source)])

    def converted(dtype):
        if source not in FLOATS or dtype not in INTEGERS:
            return x.astype(dtype)
        limits, finite = np.iinfo(dtype), np.nan_to_num(x.astype("float64"))
        return np.array([min(max(int(each), limits.min), limits.max) for each in finite], dtype)

    alike = [t for t in DTYPES[1:] if source != "bool" and np.dtype(t).itemsize == x.itemsize]

    def formula(a):
        return *(a.astype(each) for each in DTYPES), *(tir.reinterpret(each, a) for each in alike)

    return (x,), formula, [*map(converted, DTYPES), *map(x.view, alike)], 0


def literals():
    values = [each for dtype in DTYPES for each in edge_values(dtype)]
    values += [np.float32(1 / 3), np.float32(2**24 - 1), np.float32(1e22), np.float64(1 / 3)]
    constants = [tir.const(each.item(), each.dtype) for each in values]
    return (np.zeros(1, "int8"),), lambda _: constants, [np.array([each]) for each in values], 0


def halves_and_ties(dtype):
    halves = np.arange(2**16, dtype="uint16").view(dtype)
    exact = halves.astype("float64")
    ties = (exact + np.roll(exact, -1)) / 2
    singles = ties.astype("float32")
    near = np.nextafter(singles, -np.inf), singles, np.nextafter(singles, np.inf)
    # A float32 cannot tell these from the ties, so going through one would round them twice.
    inside, outside = ties * (1 - 2.0**-40), ties * (1 + 2.0**-40)
    neighbours = [
        np.where(np.isfinite(ties), np.roll(halves, -by), near[1].astype(dtype)) for by in (0, 1)
    ]

    def formula(half, *wider):
        return half.astype("float32"), *(each.astype(dtype) for each in wider)

    expected = halves.astype("float32"), *(each.astype(dtype) for each in near), *neighbours
    return (halves, *near, inside, outside), formula, expected, 0


CASES = {
    "logic": logic,
    "literals": literals,
    **{
        f"{case.__name__}_{dtype}": functools.partial(case, dtype)
        for case, dtypes in [
            (integer_operators, INTEGERS),
            (float_operators, FLOATS),
            (math_functions, FLOATS),
            (casts, DTYPES),
            (halves_and_ties, HALVES),
        ]
        for dtype in dtypes
    },
}


class Table:
    """Arrays laid end to end, in one buffer for each dtype."""

    def __init__(self, name, arrays):
        groups, self._starts = defaultdict(list), {}
        for array in arrays:
            self._starts[id(array)] = sum(map(len, groups[array.dtype]))
            groups[array.dtype].append(array)
        self.data = {dtype: np.concatenate(group) for dtype, group in groups.items()}
        self.buffers = {dtype: buffer(name, len(each), dtype) for dtype, each in self.data.items()}

    def place(self, array, i):
        return self.buffers[array.dtype], i + self._starts[id(array)]

    def part(self, data, array):
        return data[array.dtype][self._starts[id(array)] :][: len(array)]


class AllCases:
    """One kernel for them all, since a device compiler spends much of its time on each kernel."""

    def __init__(self):
        self.cases = {name: case() for name, case in CASES.items()}
        self.inputs = Table("given", [each for case in self.cases.values() for each in case[0]])
        self.outputs = Table("out", [each for case in self.cases.values() for each in case[2]])
        self.formulas, i, steps = {}, BLOCK * 64 + X, []
        for name, (arrays, formula, expected, _) in self.cases.items():
            operands = [Var("abcdef"[at], each.dtype) for at, each in enumerate(arrays)]
            self.formulas[name] = [each.as_expr() for each in formula(*operands)]
            pairing = list(zip(expected, self.formulas[name], strict=True))
            assert all(want.dtype == value.dtype.numpy for want, value in pairing)
            step = block(store(*self.outputs.place(want, i), value) for want, value in pairing)
            for operand, array in zip(operands, arrays, strict=True):
                step = Let(operand, load(*self.inputs.place(array, i)), step)
            steps.append(If(i < len(arrays[0]), step))
        buffers = [*self.inputs.buffers.values(), *self.outputs.buffers.values()]
        self.kernel = kernel(buffers, *steps, blocks=2**16 // 64, threads=64)


@pytest.fixture(scope="module")
def everything():
    return AllCases()


@pytest.fixture(scope="module", params=RUNNERS)
def results(request, everything):
    program = Program([everything.kernel], backend_named(request.param))
    data = {dtype: poisoned(each) for dtype, each in everything.outputs.data.items()}
    program["main_kernel"](*everything.inputs.data.values(), *data.values())
    return data


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_values_are_numpys(everything, results, name):
    _, _, expected, tolerance = everything.cases[name]
    for formula, want in zip(everything.formulas[name], expected, strict=True):
        got = everything.outputs.part(results, want)
        if want.dtype.name not in FLOATS:
            np.testing.assert_array_equal(got, want, str(formula))
            continue
        actual, desired = got.astype("float64"), want.astype("float64")
        np.testing.assert_allclose(actual, desired, tolerance, err_msg=str(formula))
        is_zero = (desired == 0) & (tolerance == 0)
        assert (np.signbit(actual) == np.signbit(desired))[is_zero].all(), formula


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_nvrtc_takes_all_of_it(everything, arch):
    assert ".entry main_kernel" in compile_cuda(source_of(everything.kernel), arch).ptx
