"""The CUDA device functions that the simulator knows. The fast-math ones get full precision."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from llvmlite import ir

from treadle.codegen.llvm import arithmetic
from treadle.codegen.llvm.builder import (
    F32,
    I1,
    I8,
    I32,
    Builder,
    Value,
    constant,
    like,
    register_type,
)
from treadle.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, Kind, as_dtype
from treadle.ir.expr import Op

UINT32, FLOAT16 = as_dtype("uint32"), as_dtype("float16")
# Takes the builder, and then the arguments.
Emitter = Callable[..., Value]


@dataclass(frozen=True)
class Overload:
    """After its `parameters`, it takes a pointer for each of its `outputs`.

    A function of float16 is emitted in float32, and its result is then rounded.
    """

    result: DType | None
    parameters: tuple[DType, ...]
    emit: Emitter
    outputs: tuple[DType, ...] = ()


# The C library's functions, by their result, parameters and outputs. F is either precision.
_C_LIBRARY = {
    "F:F:": """acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp10 exp2 expm1
        fabs floor lgamma log log10 log1p log2 logb nearbyint rint round sin sinh sqrt tan tanh
        tgamma trunc j0 j1 y0 y1""",
    "F:FF:": "atan2 copysign fdim fmax fmin fmod hypot nextafter pow remainder",
    "F:FFF:": "fma",
    "F:Fi:": "ldexp scalbn",
    "F:Fl:": "scalbln",
    "F:iF:": "jn yn",
    "i:F:": "ilogb",
    "l:F:": "llrint llround lrint lround",
    "F:F:i": "frexp",
    "F:F:F": "modf",
    "F:FF:i": "remquo",
    ":F:FF": "sincos",
}
_FAST = "cosf exp10f expf log10f log2f logf powf sincosf sinf tanf tanhf"
_ON_HALVES = "ceil cos exp exp10 exp2 floor log log10 log2 rint rsqrt sin sqrt trunc"


def _in_c_library(symbol: str, result: DType | None) -> Emitter:
    returned = ir.VoidType() if result is None else register_type(result)
    return lambda b, *arguments: b.external(symbol, returned, *arguments)


def _reciprocal(b: Builder, x: Value) -> Value:
    return b.fdiv(like(x, 1.0), x)


def _intrinsic(name: str) -> Emitter:
    return lambda b, *arguments: b.intrinsic(name, arguments[0].type, *arguments)


def _math(real: DType) -> Iterator[tuple[str, Overload]]:
    """As in C++, a name without the suffix has both precisions."""
    suffix, codes = "f" * (real is FLOAT32), {"F": real, "i": INT32, "l": INT64}
    one, two, prefix = (real,), (real, real), "__f" if real is FLOAT32 else "__d"
    found = {"rsqrt": Overload(real, one, lambda b, x: _reciprocal(b, _intrinsic("sqrt")(b, x)))}
    for signature, names in _C_LIBRARY.items():
        result, parameters, outputs = (
            tuple(map(codes.__getitem__, x)) for x in signature.split(":")
        )
        for name in names.split():
            returned = result[0] if result else None
            emit = _in_c_library(name + suffix, returned)
            found[name] = Overload(returned, parameters, emit, outputs)
    for name, overload in found.items():
        yield from dict.fromkeys([name, name + suffix], overload).items()
        if suffix and name + suffix in _FAST.split():
            yield f"__{name}f", overload
    yield from (("abs", found["fabs"]), ("min", found["fmin"]), ("max", found["fmax"]))
    yield "__fma" + "f" * (real is FLOAT32) + "_rn", found["fma"]
    yield f"{prefix}sqrt_rn", found["sqrt"]
    yield f"{prefix}rcp_rn", Overload(real, one, _reciprocal)
    for name in ("add", "sub", "mul", "div"):
        yield f"{prefix}{name}_rn", Overload(real, two, getattr(Builder, f"f{name}"))
    for name in ("isnan", "isinf", "isfinite"):
        yield name, Overload(as_dtype("bool"), one, _float_function(name))


def _float_function(name: str) -> Emitter:
    return lambda b, x: arithmetic.float_function(b, name, [x])


def _saturate(b: Builder, x: Value) -> Value:
    return b.intrinsic("minnum", F32, b.intrinsic("maxnum", F32, x, like(x, 0.0)), like(x, 1.0))


def _first_set(b: Builder, x: Value) -> Value:
    position = b.add(b.intrinsic("cttz", x.type, x, constant(I1, 0)), like(x, 1))
    return b.trunc(b.select(b.icmp_unsigned("==", x, like(x, 0)), x, position), I32)


def _high_half(dtype: DType) -> Emitter:
    def emit(b: Builder, x: Value, y: Value) -> Value:
        extend, wide = b.sext if dtype.kind is Kind.INT else b.zext, ir.IntType(2 * dtype.bits)
        product = b.mul(extend(x, wide), extend(y, wide))
        return b.trunc(b.lshr(product, like(product, dtype.bits)), x.type)

    return emit


def _dot_of_bytes(dtype: DType) -> Emitter:
    def emit(b: Builder, x: Value, y: Value, accumulator: Value) -> Value:
        extend = b.sext if dtype.kind is Kind.INT else b.zext
        for shift in range(0, 32, 8):
            left, right = (extend(b.trunc(b.lshr(v, like(v, shift)), I8), I32) for v in (x, y))
            accumulator = b.add(accumulator, b.mul(left, right))
        return accumulator

    return emit


def _integers() -> Iterator[tuple[str, Overload]]:
    for dtype, suffix in ((UINT32, ""), (UINT64, "ll")):
        counts: dict[str, Emitter] = {
            "__popc": lambda b, x: b.trunc(b.intrinsic("ctpop", x.type, x), I32),
            "__clz": lambda b, x: b.trunc(b.intrinsic("ctlz", x.type, x, constant(I1, 0)), I32),
            "__ffs": _first_set,
        }
        yield from ((name + suffix, Overload(INT32, (dtype,), f)) for name, f in counts.items())
        yield f"__brev{suffix}", Overload(dtype, (dtype,), _intrinsic("bitreverse"))
    highs = {"__mulhi": INT32, "__umulhi": UINT32, "__mul64hi": INT64, "__umul64hi": UINT64}
    for name, dtype in highs.items():
        yield name, Overload(dtype, (dtype, dtype), _high_half(dtype))
        sign = "s" if dtype.kind is Kind.INT else "u"
        for extreme in ("min", "max"):
            yield extreme, Overload(dtype, (dtype, dtype), _intrinsic(sign + extreme))
    for dtype in (INT32, UINT32):
        yield "__dp4a", Overload(dtype, (dtype,) * 3, _dot_of_bytes(dtype))
    for name, dtype in (("abs", INT32), ("abs", INT64), ("labs", INT64), ("llabs", INT64)):
        yield name, Overload(dtype, (dtype,), lambda b, x: arithmetic.integer_function(b, "abs", x))


def _halves() -> Iterator[tuple[str, Overload]]:
    singles = dict(_math(FLOAT32))
    alike = {f"h{name}": name for name in _ON_HALVES.split()} | {"__habs": "fabs"}
    alike |= {f"__h{name}": f"__f{name}_rn" for name in ("add", "sub", "mul", "div")}
    for name, single in alike.items():
        count = len(singles[single].parameters)
        yield name, Overload(FLOAT16, (FLOAT16,) * count, singles[single].emit)
    yield "__half2float", Overload(FLOAT32, (FLOAT16,), lambda b, x: x)
    for name in ("__float2half", "__float2half_rn"):
        yield name, Overload(FLOAT16, (FLOAT32,), lambda b, x: x)


def _same_bits(result: DType) -> Emitter:
    return lambda b, x: b.bitcast(x, register_type(result))


def _others() -> Iterator[tuple[str, Overload]]:
    yield "__fdividef", Overload(FLOAT32, (FLOAT32, FLOAT32), Builder.fdiv)
    yield "fdividef", Overload(FLOAT32, (FLOAT32, FLOAT32), Builder.fdiv)
    yield "__saturatef", Overload(FLOAT32, (FLOAT32,), _saturate)
    words = {"float": FLOAT32, "int": INT32, "uint": UINT32, "double": FLOAT64, "longlong": INT64}
    for pair in (("float", "int"), ("float", "uint"), ("double", "longlong")):
        for source, result in (pair, pair[::-1]):
            overload = Overload(words[result], (words[source],), _same_bits(words[result]))
            yield f"__{source}_as_{result}", overload
    # Threads run one at a time, so each sees at once what another has stored.
    for name in ("__threadfence", "__threadfence_block"):
        yield name, Overload(None, (), lambda b: None)


_OVERLOADS = [*_integers(), *_math(FLOAT64), *_math(FLOAT32), *_halves(), *_others()]


def _promoted(dtype: DType) -> DType:
    if dtype.is_float:
        return FLOAT32 if dtype.bits < 32 else dtype
    return INT32 if dtype.bits < 32 else INT64 if dtype == "index" else dtype


def _distance(given: DType, wanted: DType) -> int:
    """Roughly C++'s ranking, in which mixed arguments go to their common type."""
    ranks = [INT32, UINT32, INT64, UINT64, FLOAT32, FLOAT64]
    rise = ranks.index(_promoted(wanted)) - ranks.index(_promoted(given))
    if wanted is FLOAT32 and not given.is_float:
        return 2 * len(ranks)
    return rise if rise >= 0 else 4 * len(ranks) - rise


def find_overload(name: str, dtypes: Sequence[DType], outputs: Sequence[DType]) -> Overload | None:
    """The function that takes numbers of these dtypes, and then pointers to those."""
    fitting = [
        each
        for own_name, each in _OVERLOADS
        if own_name == name
        if len(each.parameters) == len(dtypes) and each.outputs == tuple(outputs)
        # CUDA has these for other dtypes too, which must not be rounded as float16.
        if FLOAT16 not in each.parameters or each.parameters == tuple(dtypes)
    ]
    return min(fitting, key=lambda x: sum(map(_distance, dtypes, x.parameters)), default=None)


def _by_operator(op: Op) -> Callable[[Builder, DType, Value, Value], Value]:
    return lambda b, dtype, old, value: arithmetic.integer_binary(b, op, old, value, dtype)


def _swap_if(b: Builder, dtype: DType, old: Value, expected: Value, value: Value) -> Value:
    return b.select(b.icmp_unsigned("==", old, expected), value, old)


# What each leaves in memory, from the dtype, the old value and the operands. Sums are elsewhere.
INTEGER_ATOMICS: dict[str, Emitter] = {
    **{
        f"atomic{op.name.capitalize()}": _by_operator(op)
        for op in (Op.SUB, Op.MIN, Op.MAX, Op.AND, Op.OR, Op.XOR)
    },
    "atomicCAS": _swap_if,
}
