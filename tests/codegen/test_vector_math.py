"""The vector math, compiled into bare loops and compared with higher-precision references."""

import ctypes
import functools
import platform
import re
from collections.abc import Callable

import mpmath
import numpy as np
import pytest
import scipy.special
from llvmlite import ir
from support.common import elementwise

from treadle import te
from treadle.codegen.llvm import vector_math
from treadle.codegen.llvm.builder import Builder
from treadle.codegen.llvm.machine import NativeCode
from treadle.errors import InternalError
from treadle.runtime.execution_engine import LoadedCode
from treadle.target import Target

MAX_ULP = 4
HOST, BASELINE = "llvm", "llvm -mcpu=x86-64"

needs_x86 = pytest.mark.skipif(
    platform.machine().lower() not in ("x86_64", "amd64"), reason="needs an x86 machine"
)
each_target = pytest.mark.parametrize("target", [HOST, pytest.param(BASELINE, marks=needs_x86)])
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])
each_function = pytest.mark.parametrize("name", sorted(vector_math.FUNCTIONS))

SINUSOIDS = ("cos", "sin")
IN_FLOAT64 = {
    "cos": np.cos,
    "erf": scipy.special.erf,
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sigmoid": scipy.special.expit,
    "sin": np.sin,
    "tanh": np.tanh,
}
IN_MPMATH = {
    "cos": mpmath.cos,
    "erf": mpmath.erf,
    "exp": mpmath.exp,
    "log": mpmath.log,
    "log2": lambda x: mpmath.log(x, 2),
    "log10": mpmath.log10,
    "sigmoid": mpmath.sigmoid,
    "sin": mpmath.sin,
    "tanh": mpmath.tanh,
}


def loop_module(name: str, dtype: str, lanes: int | None) -> ir.Module:
    """`apply(data, count)` maps the function over `count` scalars or vectors, in place."""
    element = ir.FloatType() if dtype == "float32" else ir.DoubleType()
    value_type = ir.VectorType(element, lanes) if lanes else element
    index_type = ir.IntType(64)
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), index_type])
    function = ir.Function(module, signature, "apply")
    data, count = function.args
    entry, loop, done = (function.append_basic_block() for _ in range(3))
    Builder(entry).branch(loop)
    builder = Builder(loop)
    index = builder.phi(index_type)
    address = builder.gep(data, [builder.mul(index, index_type(lanes or 1))], source_etype=element)
    result = vector_math.emit(builder, name, builder.load(address, typ=value_type, align=1))
    builder.store(result, address, align=1)
    following = builder.add(index, index_type(1))
    index.add_incoming(index_type(0), entry)
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, count), loop, done)
    Builder(done).ret_void()
    return module


@functools.cache
def compiled(
    name: str, dtype: str, target: str, lanes: int | None = 8
) -> Callable[[np.ndarray], np.ndarray]:
    native = NativeCode(str(loop_module(name, dtype, lanes)), Target(target).processor)
    loaded = LoadedCode(native.object_file, ["apply"])
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)

    def apply(x: np.ndarray) -> np.ndarray:
        count = -(-len(x) // (lanes or 1))
        data = np.resize(x.astype(dtype), count * (lanes or 1))
        prototype(loaded.address("apply"))(data.ctypes.data, count)
        return data[: len(x)]

    return apply


def sample(dtype: str, count: int) -> np.ndarray:
    """Finite values: about `count` from each range of interest, and those around each threshold."""
    rng = np.random.default_rng(0)
    info, unsigned = np.finfo(dtype), f"uint{np.finfo(dtype).bits}"
    tiniest, normal, largest = map(float, (info.smallest_subnormal, info.tiny, info.max))
    thresholds = [*-np.log([tiniest, normal, largest]), np.log(2) - np.log(tiniest), normal, 1]
    thresholds += [np.sqrt(2), np.sqrt(0.5), np.log(2) / 4, np.log(2) / 2, np.log(2)]
    centres = np.abs(thresholds).astype(dtype).view(unsigned)
    magnitudes = np.concatenate(
        [
            rng.integers(1, info.max.view(unsigned), count, dtype=unsigned).view(dtype),
            (centres[:, None] - 4 + np.arange(9, dtype=unsigned)).ravel().view(dtype),
            np.exp(rng.uniform(np.log(tiniest), np.log(normal), count // 4)),
            rng.uniform(-np.log(normal), 2 - np.log(tiniest), count // 4),
            *(rng.uniform(0, limit, count) for limit in (1.5, 7, 45, -2 * np.log(normal))),
            [tiniest, largest],
        ]
    ).astype(dtype)
    return np.concatenate([magnitudes, -magnitudes])


def reference(name: str, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest value of x's dtype to each true result, and the rest of that result in ulp."""
    info = np.finfo(x.dtype)
    if x.dtype == np.float32:
        with np.errstate(all="ignore"):
            exact = IN_FLOAT64[name](x.astype(np.float64))
            nearest = exact.astype(np.float32)
            return nearest, (exact - nearest) / ulp(nearest)
    with mpmath.workprec(info.nmant + 30):
        # Farther out, the other functions no longer change in a double.
        arguments = x if name.startswith(("log", *SINUSOIDS)) else x.clip(-2000, 2000)
        values = [IN_MPMATH[name](mpmath.mpf(float(argument))) for argument in arguments]
        nearest = np.array([float(value) for value in values])
        units = ulp(nearest).tolist()
        rest = [(v - n) / u for v, n, u in zip(values, nearest.tolist(), units, strict=True)]
        return nearest, np.array(rest, dtype=np.float64)


def ulp(x: np.ndarray) -> np.ndarray:
    """The gap towards zero, which is the stricter one at a power of two."""
    magnitude = np.abs(x).clip(np.finfo(x.dtype).tiny, np.finfo(x.dtype).max)
    return (magnitude - np.nextafter(magnitude, 0)).astype(np.float64)


def ulp_errors(actual: np.ndarray, nearest: np.ndarray, rest: np.ndarray) -> np.ndarray:
    """Infinite wherever just one side overflows, and NaN for a NaN result."""
    with np.errstate(all="ignore"):
        errors = np.abs((actual.astype(np.float64) - nearest) / ulp(nearest) - rest)
    return np.where(np.isinf(nearest), np.where(actual == nearest, 0, np.inf), errors)


def angles(dtype: str, count: int) -> np.ndarray:
    """Those that cancel most against a multiple of pi / 2, and those around the inline range."""
    turns = np.arange(1, 700_000, dtype=np.longdouble)
    with mpmath.workprec(100):
        near = (turns * np.longdouble(mpmath.nstr(mpmath.pi / 2, 30))).astype(dtype)
    wide = near.astype(np.float64)
    closest = near[np.argsort(np.abs(np.sin(wide) * np.cos(wide)))[:count]]
    edge = np.array(2**20, dtype) * (1 + np.finfo(dtype).eps * np.arange(-4, 5))
    spread = np.random.default_rng(1).uniform(0, 2**21, count)
    magnitudes = np.concatenate([near[:64], closest, edge, spread]).astype(dtype)
    return np.concatenate([magnitudes, -magnitudes])


@functools.cache
def cases(name: str, dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x = sample(dtype, 30_000 if dtype == "float32" else 400)
    if name in SINUSOIDS:
        x = np.append(x, angles(dtype, 30_000 if dtype == "float32" else 400))
    x = x[x > 0] if name.startswith("log") else x
    return x, *reference(name, x)


def assert_identical(actual: np.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


@pytest.mark.slow
@each_target
@each_dtype
@each_function
def test_error_is_within_bounds(name: str, dtype: str, target: str) -> None:
    x, nearest, rest = cases(name, dtype)
    errors = ulp_errors(compiled(name, dtype, target)(x), nearest, rest)
    assert errors.max() <= MAX_ULP, f"at {x[errors.argmax()]!r}"


@each_target
@each_dtype
@each_function
def test_special_values_are_exact(name: str, dtype: str, target: str) -> None:
    info = np.finfo(dtype)
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, -info.max, -1e4], dtype=dtype)
    if name.startswith("log"):
        x = np.append(x, np.array([1, -1, -info.smallest_subnormal], dtype=dtype))
    elif name in SINUSOIDS:
        x = np.append(x[:6], np.array([info.smallest_subnormal, -info.tiny], dtype=dtype))
    else:
        x = np.append(x, np.array([1e4, info.max], dtype=dtype))
    # The low bits of a NaN's payload land in the exponent of a power of two.
    payloads = x[4].view(f"uint{info.bits}") + np.arange(4096, dtype=f"uint{info.bits}")
    x = np.append(x, payloads.view(dtype))
    with np.errstate(all="ignore"):
        expected = IN_FLOAT64[name](x)
    assert_identical(compiled(name, dtype, target)(x), expected)


@each_target
@each_dtype
@pytest.mark.parametrize("name", ["erf", "sigmoid", "tanh"])
def test_bounded_functions_stay_within_one(name: str, dtype: str, target: str) -> None:
    assert np.abs(compiled(name, dtype, target)(np.linspace(-50, 50, 200_001))).max() == 1


@each_target
@each_dtype
@pytest.mark.parametrize("name", SINUSOIDS)
def test_sinusoids_reach_one_and_no_more(name: str, dtype: str, target: str) -> None:
    assert np.abs(compiled(name, dtype, target)(np.arange(200_000) * np.pi / 64)).max() == 1


@each_dtype
@pytest.mark.parametrize("name", SINUSOIDS)
def test_a_huge_angle_changes_no_other_lane(name: str, dtype: str) -> None:
    x = np.random.default_rng(0).uniform(-1e5, 1e5, 4001).astype(dtype)
    x[::5] *= 1e9
    expected = compiled(name, dtype, HOST, None)(x)
    assert_identical(compiled(name, dtype, HOST)(x), expected)
    assert_identical(elementwise(getattr(te, name), x, lanes=16), expected)


@each_target
@pytest.mark.parametrize("lanes", [None, 8])
def test_power_is_rounded_well_and_has_the_special_cases_of_c(target: str, lanes: int) -> None:
    rng, info = np.random.default_rng(0), np.finfo("float32")
    special = [0, 0.5, 1, 2, 3, 2.5, 2**23 + 1, 2**24, 2**31, info.max, 1e-45, np.inf, np.nan]
    special = np.float32([*special, *np.negative(special)])
    bases = np.abs(sample("float32", 3000))
    with np.errstate(all="ignore"):
        exponents = rng.uniform(-110, 95, len(bases)) / np.log(bases)
        x = np.concatenate([special.repeat(len(special)), bases, -bases], dtype="float32")
        y = np.concatenate([*[special] * len(special), exponents, exponents.round()], dtype="f4")
        exact = np.power(x.astype(np.float64), y.astype(np.float64))
        nearest = exact.astype(np.float32)
        actual = elementwise(te.power, x, y, lanes=lanes, target=target)
        errors = ulp_errors(actual, nearest, (exact - nearest) / ulp(nearest))
    assert errors[~np.isnan(exact)].max() <= 0.501
    is_exact = np.isnan(exact) | (exact == nearest)
    assert_identical(actual[is_exact], nearest[is_exact])


@each_target
@each_dtype
def test_logarithms_of_powers_of_the_base_are_exact(dtype: str, target: str) -> None:
    info = np.finfo(dtype)
    twos = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(compiled("log2", dtype, target)(np.ldexp(1.0, twos)), twos)
    tens = np.arange(11 if dtype == "float32" else 23)
    powers = np.array([float(10 ** int(exponent)) for exponent in tens])
    np.testing.assert_array_equal(compiled("log10", dtype, target)(powers), tens)


@pytest.mark.slow
@each_dtype
@each_function
def test_every_width_gives_the_same_bits(name: str, dtype: str) -> None:
    x = np.append(sample(dtype, 1000), [0.0, -0.0, np.inf, -np.inf, np.nan])
    expected = compiled(name, dtype, HOST)(x)
    for lanes in (None, 1, 19):
        assert_identical(compiled(name, dtype, HOST, lanes)(x), expected)


@pytest.mark.slow
@needs_x86
@each_dtype
@each_function
def test_baseline_code_calls_nothing_for_ordinary_arguments(name: str, dtype: str) -> None:
    native = NativeCode(str(loop_module(name, dtype, 4)), Target(BASELINE).processor)
    # One call for each lane, in the branch for huge angles.
    assert native.assembly().count("call") == (4 if name in SINUSOIDS else 0)


@needs_x86
@each_dtype
@pytest.mark.parametrize("name", SINUSOIDS)
def test_ordinary_angles_do_not_reach_the_c_library(name: str, dtype: str) -> None:
    symbol = name + "f" * (dtype == "float32")
    text = str(loop_module(name, dtype, 8)).replace(f'@"{symbol}"', f'@"tan{symbol[3:]}"')
    native = NativeCode(text, Target(HOST).processor)
    loaded = LoadedCode(native.object_file, ["apply"])
    x = np.array([0, 1, -7, 1e5, -(2**20), 2**20, 2**20 + 1, -1e9], dtype)
    expected = np.where(np.abs(x) > 2**20, np.tan(x), IN_FLOAT64[name](x))
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    prototype(loaded.address("apply"))(x.ctypes.data, 1)
    np.testing.assert_allclose(x, expected, rtol=1e-6)


@needs_x86
@pytest.mark.parametrize(("processor", "lanes"), [("haswell", 8), ("skylake-avx512", 16)])
def test_exp_clamps_with_min_and_max(processor: str, lanes: int) -> None:
    target = Target(f"llvm -mcpu={processor}")
    assembly = NativeCode(str(loop_module("exp", "float32", lanes)), target.processor).assembly()
    assert "vminps" in assembly
    assert "vmaxps" in assembly
    assert not re.search("vcmp|vblend", assembly)


def test_intrinsics_declared_by_other_code_are_reused() -> None:
    module, vector = ir.Module(), ir.VectorType(ir.FloatType(), 4)
    declared = ir.Function(module, ir.FunctionType(vector, [vector] * 3), "llvm.fmuladd.v4f32")
    function = ir.Function(module, ir.FunctionType(vector, [vector]), "f")
    builder = Builder(function.append_basic_block())
    builder.ret(vector_math.emit(builder, "exp", function.args[0]))
    assert list(module.functions) == [declared, function]


@pytest.mark.parametrize(("name", "x"), [("tan", ir.FloatType()(1)), ("exp", ir.HalfType()(1))])
def test_unsupported_requests_are_internal_errors(name: str, x: ir.Value) -> None:
    with pytest.raises(InternalError):
        vector_math.emit(Builder(), name, x)
