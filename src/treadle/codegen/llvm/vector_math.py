"""Emits exp, log and other elementary functions inline, for scalars and vectors alike.

Results are within 4 ulp for every float32 and float64, whether or not `llvm.fmuladd` is fused.
The only branch is in sin and cos, which leave huge arguments to the C library.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import partial

from llvmlite import ir

from treadle.codegen.llvm import polynomials
from treadle.codegen.llvm.builder import F64, Builder, Type, Value
from treadle.errors import InternalError

# More digits than a double holds, because `_Floats.split` keeps the excess.
_LN_2 = Decimal("0.6931471805599453094172321214581765680755")
_LOG10_2 = Decimal("0.3010299956639811952137388947244930267682")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
# Up to 2^20, an angle has so few quarter turns that their product with 33 bits of pi is exact.
_ANGLE_BITS = 20


class _Floats:
    """Emits operations on one float or float vector type. Python numbers stand for constants."""

    def __init__(self, builder: Builder, float_type: Type, may_fuse: bool) -> None:
        lanes = float_type.count if isinstance(float_type, ir.VectorType) else None
        element = float_type.element if lanes else float_type
        if isinstance(element, ir.FloatType):
            self.width, self.fraction_bits, self.bias = 32, 23, 127
        elif isinstance(element, ir.DoubleType):
            self.width, self.fraction_bits, self.bias = 64, 52, 1023
        else:
            raise InternalError(f"vector math takes float or double, not {float_type}")
        self.builder = builder
        self._type, self._may_fuse = float_type, may_fuse
        integer = ir.IntType(self.width)
        self._integer_type = ir.VectorType(integer, lanes) if lanes else integer

    def doubles(self) -> "_Floats":
        """The operations on as many doubles."""
        is_vector = isinstance(self._type, ir.VectorType)
        wide = ir.VectorType(F64, self._type.count) if is_vector else F64
        return _Floats(self.builder, wide, self._may_fuse)

    # llvmlite emits no conversion between equal types.
    def widen(self, x: Value) -> Value:
        return self.builder.fpext(x, self._type)

    def narrow(self, x: Value) -> Value:
        return self.builder.fptrunc(x, self._type)

    def low_bits(self, bits: Value) -> Value:
        return self.builder.trunc(bits, self._integer_type)

    def with_sign_flipped(self, x: Value, bits: Value) -> Value:
        """-x where the highest of `bits` is set, and x elsewhere."""
        sign = self.builder.and_(bits, self.integer(1 << self.width - 1))
        return self.from_bits(self.builder.xor(self.to_bits(x), sign))

    def value(self, x: Value | float) -> Value:
        return x if isinstance(x, ir.Value) else ir.Constant(self._type, float(x))

    def integer(self, number: int) -> Value:
        return ir.Constant(self._integer_type, number)

    def to_bits(self, x: Value | float) -> Value:
        return self.builder.bitcast(self.value(x), self._integer_type)

    def from_bits(self, bits: Value) -> Value:
        return self.builder.bitcast(bits, self._type)

    def add(self, a: Value | float, b: Value | float) -> Value:
        return self.builder.fadd(self.value(a), self.value(b))

    def subtract(self, a: Value | float, b: Value | float) -> Value:
        return self.builder.fsub(self.value(a), self.value(b))

    def multiply(self, a: Value | float, b: Value | float) -> Value:
        return self.builder.fmul(self.value(a), self.value(b))

    def divide(self, a: Value | float, b: Value | float) -> Value:
        return self.builder.fdiv(self.value(a), self.value(b))

    def multiply_add(self, a: Value | float, b: Value | float, c: Value | float) -> Value:
        if self._may_fuse:
            return self.intrinsic("fmuladd", a, b, c)
        return self.add(self.multiply(a, b), c)

    def intrinsic(self, name: str, *operands: Value | float) -> Value:
        return self.builder.intrinsic(name, self._type, *map(self.value, operands))

    def compare(self, a: Value, relation: str, b: float) -> Value:
        """False where `a` is NaN."""
        return self.builder.fcmp_ordered(relation, a, self.value(b))

    def select(self, condition: Value, then: Value | float, otherwise: Value | float) -> Value:
        return self.builder.select(condition, self.value(then), self.value(otherwise))

    # In this form each bound keeps NaN, and is a single minps or maxps.
    def at_most(self, x: Value, limit: float) -> Value:
        return self.select(self.compare(x, ">", limit), limit, x)

    def at_least(self, x: Value, limit: float) -> Value:
        return self.select(self.compare(x, "<", limit), limit, x)

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        result = self.value(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, coefficient)
        return result

    def split(self, constant: Decimal) -> tuple[float, float]:
        """A constant below 1 as head + tail, where the head times any exponent is exact."""
        unit = 1 << (self.fraction_bits - self.bias.bit_length())
        head = round(constant * unit) / unit
        return head, float(constant - Decimal(head))


def _reduce(floats: _Floats, x: Value, rate: float, shift: int = 0) -> tuple[Value, Value]:
    """Give 2^(n + shift) and r, where exp(rate x) = 2^n exp(rate r) and |rate r| <= log(2) / 2.

    The rate is plus or minus a power of two, so it folds into the constants exactly. The caller
    bounds x so that |n + shift| <= bias. At n + shift = -bias the power comes out as zero.
    """
    # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
    rounder = 1.5 * 2.0**floats.fraction_bits + floats.bias + shift
    rounded = floats.multiply_add(x, rate / math.log(2), rounder)
    n = floats.subtract(rounded, rounder)
    remainder = x
    for part in floats.split(_LN_2):
        remainder = floats.multiply_add(n, -part / rate, remainder)
    power = floats.builder.shl(floats.to_bits(rounded), floats.integer(floats.fraction_bits))
    return floats.from_bits(power), remainder


def _reduced_exp(floats: _Floats, remainder: Value, rate: float) -> Value:
    """exp(rate * remainder), for a remainder from `_reduce`."""
    series = (1.0, 1.0, *polynomials.EXP[floats.width])
    return floats.polynomial(remainder, [term * rate**k for k, term in enumerate(series)])


def _exp(floats: _Floats, x: Value) -> Value:
    # Squaring exp(x / 2) overflows and underflows correctly, with no special cases. At the lower
    # limit the power is zero, so a masked input such as -inf meets no slow subnormal arithmetic.
    limit = 2 * floats.bias * math.log(2)
    x = floats.at_least(floats.at_most(x, limit), -limit)
    power, remainder = _reduce(floats, x, rate=0.5)
    root = floats.multiply(power, _reduced_exp(floats, remainder, rate=0.5))
    return floats.multiply(root, root)


def _sigmoid(floats: _Floats, x: Value) -> Value:
    # Both sides of 1 / (1 + exp(-x)) are scaled down, or exp(-x) would overflow while the result
    # is still a subnormal. Beyond the limits the result rounds to 1 or 0.
    shift = -64
    x = floats.at_least(floats.at_most(x, 40.0), (shift - floats.bias) * math.log(2))
    power, remainder = _reduce(floats, x, rate=-1.0, shift=shift)
    one = 2.0**shift
    denominator = floats.multiply_add(power, _reduced_exp(floats, remainder, rate=-1.0), one)
    return floats.divide(one, denominator)


def _tanh(floats: _Floats, x: Value) -> Value:
    # tanh(a) = m / (m + 2) with m = exp(2 a) - 1. Beyond the limit it rounds to 1.
    magnitude = floats.at_most(floats.intrinsic("fabs", x), 20.0)
    power, remainder = _reduce(floats, floats.add(magnitude, magnitude), rate=1.0)
    # The series leaves out its leading 1, which would swamp a small argument.
    curve = floats.polynomial(remainder, polynomials.EXP[floats.width])
    series = floats.multiply_add(floats.multiply(remainder, remainder), curve, remainder)
    exp_minus_one = floats.multiply_add(power, series, floats.subtract(power, 1.0))
    ratio = floats.divide(exp_minus_one, floats.add(exp_minus_one, 2.0))
    return floats.intrinsic("copysign", ratio, x)


def _erf(floats: _Floats, x: Value) -> Value:
    saturation = polynomials.ERF_SATURATION[floats.width]
    magnitude = floats.at_most(floats.intrinsic("fabs", x), saturation)

    square = floats.multiply(magnitude, magnitude)
    excess = floats.polynomial(square, polynomials.ERF_NEAR[floats.width])
    near = floats.multiply_add(magnitude, excess, magnitude)

    log_erfc = floats.polynomial(floats.subtract(magnitude, 1.0), polynomials.ERF_FAR[floats.width])
    power, remainder = _reduce(floats, log_erfc, rate=1.0)
    far = floats.multiply_add(
        floats.builder.fneg(power), _reduced_exp(floats, remainder, rate=1.0), 1.0
    )

    chosen = floats.select(floats.compare(magnitude, "<", 1.0), near, far)
    return floats.intrinsic("copysign", chosen, x)


def _decompose(floats: _Floats, x: Value) -> tuple[Value, Value]:
    """Give n and m, where a positive, finite x is 2^n m and sqrt(1/2) <= m < sqrt(2)."""
    builder, fraction_bits = floats.builder, floats.fraction_bits
    is_subnormal = floats.compare(x, "<", 2.0 ** (1 - floats.bias))
    normal = floats.select(is_subnormal, floats.multiply(x, 2.0**fraction_bits), x)
    # This offset carries into the exponent exactly when the significand reaches sqrt(2).
    offset = round((2 - math.sqrt(2)) * 2**fraction_bits)
    bits = builder.add(floats.to_bits(normal), floats.integer(offset))
    fraction = builder.and_(bits, floats.integer((1 << fraction_bits) - 1))
    significand = builder.add(fraction, floats.integer((floats.bias << fraction_bits) - offset))
    # The exponent goes into a float's lowest bits: vectors of int64 convert only with AVX-512.
    carrier = 2.0**fraction_bits
    biased = builder.lshr(bits, floats.integer(fraction_bits))
    carried = floats.from_bits(builder.or_(biased, floats.to_bits(carrier)))
    zero = carrier + floats.bias
    exponent = floats.subtract(carried, floats.select(is_subnormal, zero + fraction_bits, zero))
    return exponent, floats.from_bits(significand)


def _log(floats: _Floats, x: Value, log_of_two: Decimal) -> Value:
    """The logarithm in the base where that of 2 is `log_of_two`."""
    exponent, significand = _decompose(floats, x)
    # With s = f / (2 + f), log(1 + f) = 2 s + s^3 p(s^2), and 2 s = f - s f. Leading with the
    # exact f keeps the rounding of s out of the largest term.
    f = floats.subtract(significand, 1.0)
    s = floats.divide(f, floats.add(significand, 1.0))
    square = floats.multiply(s, s)
    curve = floats.polynomial(square, polynomials.LOG[floats.width])
    natural = floats.multiply_add(s, floats.multiply_add(square, curve, floats.builder.fneg(f)), f)

    result = floats.multiply(natural, float(log_of_two / _LN_2))
    for part in filter(None, reversed(floats.split(log_of_two))):
        result = floats.multiply_add(exponent, part, result)

    result = floats.select(floats.compare(x, "<", math.inf), result, x)
    outside = floats.select(floats.compare(x, "==", 0.0), -math.inf, math.nan)
    return floats.select(floats.compare(x, ">", 0.0), result, outside)


def _parts_of_half_pi(count: int) -> list[float]:
    """Doubles that add up to pi / 2. All but the last leave room for a number of quarter turns."""
    parts, rest = [], _HALF_PI
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - (53 - _ANGLE_BITS))
        parts.append(float(rest // unit * unit))
        rest %= unit
    return [*parts, float(rest)]


def _quarter_turns(floats: _Floats, angle: Value) -> tuple[Value, Value]:
    """Give the low bits of n, and r, where angle = n pi / 2 + r and |r| <= pi / 4.

    This is Cody and Waite's reduction, in doubles. Near a multiple of pi / 2, up to 30 bits of a
    float cancel and 61 of a double, so it takes pi to 86 or 152 bits.
    """
    doubles, rounder = floats.doubles(), 1.5 * 2.0**52
    remainder = doubles.widen(angle)
    rounded = doubles.multiply_add(remainder, 2 / math.pi, rounder)
    n = doubles.subtract(rounded, rounder)
    for part in _parts_of_half_pi(floats.width // 16):
        remainder = doubles.multiply_add(n, -part, remainder)
    return floats.low_bits(doubles.to_bits(rounded)), floats.narrow(remainder)


def _sinusoid(floats: _Floats, x: Value, name: str) -> Value:
    builder, magnitude = floats.builder, floats.intrinsic("fabs", x)
    turns, r = _quarter_turns(floats, magnitude)
    if name == "cos":
        turns = builder.add(turns, floats.integer(1))
    square = floats.multiply(r, r)
    curve = floats.polynomial(square, polynomials.SIN[floats.width])
    sine = floats.multiply_add(floats.multiply(r, square), curve, r)
    cosine = floats.polynomial(square, (1.0, -0.5, *polynomials.COS[floats.width]))
    is_odd = builder.icmp_unsigned("!=", builder.and_(turns, floats.integer(1)), floats.integer(0))
    # Each half turn changes the sign, and the sine also takes that of x.
    sign = builder.shl(turns, floats.integer(floats.width - 2))
    if name == "sin":
        sign = builder.xor(sign, floats.to_bits(x))
    near = floats.with_sign_flipped(floats.select(is_odd, cosine, sine), sign)

    is_far, before = floats.compare(magnitude, ">", 2.0**_ANGLE_BITS), builder.block
    is_any_far = builder.any_lane(is_far) if isinstance(x.type, ir.VectorType) else is_far
    with builder.when(is_any_far, is_rare=True):
        # The other lanes keep their own bits, which must not depend on their neighbours.
        mixed, inside = floats.select(is_far, builder.c_math(name, x), near), builder.block
    result = builder.phi(x.type)
    result.add_incoming(near, before)
    result.add_incoming(mixed, inside)
    return result


def float_power(builder: Builder, x: Value, y: Value, may_fuse: bool = True) -> Value:
    """C's `powf`, for floats or vectors of them. It is exp(y log |x|) in doubles."""
    floats = _Floats(builder, x.type, may_fuse)
    doubles, size = floats.doubles(), floats.intrinsic("fabs", y)
    logarithm = _log(doubles, doubles.widen(floats.intrinsic("fabs", x)), _LN_2)
    result = floats.narrow(_exp(doubles, doubles.multiply(doubles.widen(y), logarithm)))

    # From 2^24 on, every float is an even integer.
    capped = floats.select(floats.compare(size, "<", 2.0**24), size, 2.0**24)
    whole = builder.fptosi(capped, floats.integer(0).type)
    sign = builder.and_(builder.shl(whole, floats.integer(31)), floats.to_bits(x))
    has_no_root = builder.and_(floats.compare(x, "<", 0.0), floats.compare(x, ">", -math.inf))
    result = floats.select(
        builder.fcmp_ordered("==", builder.sitofp(whole, x.type), capped),
        floats.with_sign_flipped(result, sign),
        floats.select(has_no_root, math.nan, result),
    )

    # Here the product above may be of zero and infinity, or of NaN.
    is_one = builder.or_(floats.compare(x, "==", 1.0), floats.compare(y, "==", 0.0))
    is_endless = builder.and_(floats.compare(x, "==", -1.0), floats.compare(size, "==", math.inf))
    return floats.select(builder.or_(is_one, is_endless), 1.0, result)


_EMITTERS: dict[str, Callable[[_Floats, Value], Value]] = {
    "cos": partial(_sinusoid, name="cos"),
    "erf": _erf,
    "exp": _exp,
    "log": partial(_log, log_of_two=_LN_2),
    "log2": partial(_log, log_of_two=Decimal(1)),
    "log10": partial(_log, log_of_two=_LOG10_2),
    "sigmoid": _sigmoid,
    "sin": partial(_sinusoid, name="sin"),
    "tanh": _tanh,
}

FUNCTIONS: frozenset[str] = frozenset(_EMITTERS)


def emit(builder: Builder, name: str, x: Value, may_fuse: bool = True) -> Value:
    """Emit one of `FUNCTIONS` for a float, a double, or a vector of either.

    LLVM fuses constants even for a processor that cannot, unless `may_fuse` is false.
    """
    if name not in _EMITTERS:
        raise InternalError(f"there is no vector math for {name!r}")
    return _EMITTERS[name](_Floats(builder, x.type, may_fuse), x)
