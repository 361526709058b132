"""Emits exp, log and other elementary functions without branches, for scalars and vectors alike.

Results are within 4 ulp for every float32 and float64, whether or not `llvm.fmuladd` is fused.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial

from llvmlite import ir

from treadle.codegen.llvm import polynomials
from treadle.codegen.llvm.builder import Builder, Type, Value
from treadle.errors import InternalError

# More digits than a double holds, because `_Floats.split` keeps the excess.
_LN_2 = Decimal("0.6931471805599453094172321214581765680755")
_LOG10_2 = Decimal("0.3010299956639811952137388947244930267682")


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


_EMITTERS: dict[str, Callable[[_Floats, Value], Value]] = {
    "erf": _erf,
    "exp": _exp,
    "log": partial(_log, log_of_two=_LN_2),
    "log2": partial(_log, log_of_two=Decimal(1)),
    "log10": partial(_log, log_of_two=_LOG10_2),
    "sigmoid": _sigmoid,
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
