"""Emits operators and math functions on scalars and vectors. None can trap or give poison."""

import math

from treadle.codegen.llvm import vector_math
from treadle.codegen.llvm.builder import F32, I1, Builder, Value, constant, element_of, like
from treadle.ir.dtypes import DType, Kind
from treadle.ir.expr import COMPARISONS, Op
from treadle.target.cpu import Processor

_FLOAT_INTRINSICS = {
    "abs": "fabs",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "round", "nearbyint")},
}
_C_NAMES = {"power": "pow"}
_FLOAT_PREDICATES = {"isinf": "==", "isfinite": "<"}


def float_binary(b: Builder, op: Op, x: Value, y: Value) -> Value:
    """Each result is rounded: no flag lets LLVM fuse operations that lowering did not."""
    if op in COMPARISONS:
        return (b.fcmp_unordered if op is Op.NE else b.fcmp_ordered)(str(op), x, y)
    if op is Op.MIN or op is Op.MAX:
        # This order keeps the check for NaN off a reduction's critical path, which runs through x.
        winner = b.select(b.fcmp_ordered("<" if op is Op.MIN else ">", y, x), y, x)
        return b.select(b.fcmp_unordered("uno", y, y), y, winner)
    return {Op.ADD: b.fadd, Op.SUB: b.fsub, Op.MUL: b.fmul, Op.DIV: b.fdiv}[op](x, y)


def has_fma(processor: Processor) -> bool:
    """Only some x86 processors lack it."""
    return "fma" in processor.features or "sse2" not in processor.features


def multiply_add(b: Builder, processor: Processor, x: Value, y: Value, z: Value) -> Value:
    """Fused if the processor can. `llvm.fmuladd` would leave each use to round in its own way."""
    return b.intrinsic("fma", x.type, x, y, z) if has_fma(processor) else b.fadd(b.fmul(x, y), z)


def integer_binary(b: Builder, op: Op, x: Value, y: Value, dtype: DType) -> Value:
    signed = dtype.kind is Kind.INT
    if op in COMPARISONS:
        return (b.icmp_signed if signed else b.icmp_unsigned)(str(op), x, y)
    match op:
        case Op.ADD | Op.SUB | Op.MUL:
            return {Op.ADD: b.add, Op.SUB: b.sub, Op.MUL: b.mul}[op](x, y)
        case Op.AND | Op.OR | Op.XOR:
            return {Op.AND: b.and_, Op.OR: b.or_, Op.XOR: b.xor}[op](x, y)
        case Op.MIN | Op.MAX:
            return b.intrinsic(f"{'s' if signed else 'u'}{op}", x.type, x, y)
        case Op.SHL | Op.SHR:
            return _shift(b, op, x, y, dtype)
    return _divide(b, op, x, b.freeze(y), signed)


def _shift(b: Builder, op: Op, x: Value, amount: Value, dtype: DType) -> Value:
    """As in NumPy, a shift by the width or more moves every bit out."""
    most = like(x, dtype.bits - 1)
    if op is Op.SHR and dtype.kind is Kind.INT:
        return b.ashr(x, b.intrinsic("umin", x.type, amount, most))
    shifted = (b.shl if op is Op.SHL else b.lshr)(x, amount)
    return b.select(b.icmp_unsigned(">", amount, most), like(x, 0), shifted)


def divide_by_constant(b: Builder, op: Op, x: Value, divisor: int, dtype: DType) -> Value:
    """Signed `//` or `%` by a positive constant."""
    if divisor & divisor - 1 == 0:
        if op is Op.FLOORMOD:
            return b.and_(x, like(x, divisor - 1))
        return b.ashr(x, like(x, divisor.bit_length() - 1))
    # For negative x, the floor of x / d is ~(~x / d).
    flip = b.ashr(x, like(x, dtype.bits - 1))
    quotient = b.xor(b.udiv(b.xor(x, flip), like(x, divisor)), flip)
    return quotient if op is Op.FLOORDIV else b.sub(x, b.mul(quotient, like(x, divisor)))


def _divide(b: Builder, op: Op, x: Value, y: Value, signed: bool) -> Value:
    """Division by zero gives zero, and the least integer over -1 wraps."""
    zero, wants_quotient = like(x, 0), op in (Op.FLOORDIV, Op.TRUNCDIV)
    is_special = b.icmp_unsigned("==", y, zero)
    if signed:
        is_special = b.or_(is_special, b.icmp_signed("==", y, like(y, -1)))
    safe = b.select(is_special, like(y, 1), y)
    quotient = (b.sdiv if signed else b.udiv)(x, safe)
    remainder = b.sub(x, b.mul(quotient, safe))
    if signed and op in (Op.FLOORDIV, Op.FLOORMOD):
        signs_differ = b.icmp_signed("<", b.xor(remainder, safe), zero)
        rounded_up = b.and_(b.icmp_signed("!=", remainder, zero), signs_differ)
        quotient = b.add(quotient, b.sext(rounded_up, x.type))
        remainder = b.add(remainder, b.select(rounded_up, safe, zero))
    return b.select(is_special, b.mul(x, y), quotient) if wants_quotient else remainder


def integer_function(b: Builder, name: str, x: Value) -> Value:
    if name == "abs":
        return b.intrinsic("abs", x.type, x, constant(I1, 0))
    return b.intrinsic({"popcount": "ctpop"}[name], x.type, x)


def is_in_the_c_library(name: str, dtype: DType) -> bool:
    """Whether this function of floats is called once for each lane."""
    if name == "power":
        return dtype.bits == 64
    own = *vector_math.FUNCTIONS, *_FLOAT_INTRINSICS, *_FLOAT_PREDICATES
    return name not in (*own, "fma", "isnan", "negative", "reinterpret")


def simple_power(b: Builder, x: Value, exponent: float | None) -> Value | None:
    """The power, if it takes at most one instruction."""
    if exponent == 2:
        return b.fmul(x, x)
    if exponent == -1:
        return b.fdiv(like(x, 1), x)
    if exponent == 0:
        return like(x, 1)
    return x if exponent == 1 else None


def float_function(b: Builder, name: str, operands: list[Value], may_fuse: bool = True) -> Value:
    x = operands[0]
    if name in vector_math.FUNCTIONS:
        return vector_math.emit(b, name, x, may_fuse)
    if name in _FLOAT_INTRINSICS:
        return b.intrinsic(_FLOAT_INTRINSICS[name], x.type, x)
    if name in _FLOAT_PREDICATES:
        magnitude = b.intrinsic("fabs", x.type, x)
        return b.fcmp_ordered(_FLOAT_PREDICATES[name], magnitude, like(x, math.inf))
    if name == "isnan":
        return b.fcmp_unordered("uno", x, x)
    if name == "negative":
        return b.fneg(x)
    if name == "power" and element_of(x) == F32:
        return vector_math.float_power(b, x, operands[1], may_fuse)
    return b.c_math(_C_NAMES.get(name, name), *operands)
