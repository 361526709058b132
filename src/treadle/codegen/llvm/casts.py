"""Emits conversions between dtypes.

The 16-bit floats are converted here rather than by LLVM, which would call a runtime library that
a machine without a C compiler does not have.
"""

from treadle.codegen.llvm.builder import (
    F16,
    F32,
    I16,
    I32,
    Builder,
    Value,
    constant,
    is_half,
    like,
    register_type,
    shaped_like,
)
from treadle.ir.dtypes import FLOAT32, DType, Kind
from treadle.target.cpu import Processor

_SIGN, _MAGNITUDE, _INFINITY = 0x8000_0000, 0x7FFF_FFFF, 0x7F80_0000
# The exponent biases of float32 and float16 differ by this, and their fractions by 13 bits.
_REBIAS, _DROPPED_BITS = 112, 13


class Casts:
    def __init__(self, builder: Builder, processor: Processor) -> None:
        self._b, self._has_float16 = builder, processor.converts_float16

    def convert(self, value: Value, source: DType, wanted: DType) -> Value:
        b, result = self._b, register_type(wanted)
        if source is wanted:
            return value
        single = FLOAT32.with_lanes(source.lanes)
        if is_half(source):
            return self.convert(self.widen(value, source), single, wanted)
        if is_half(wanted):
            if source.is_float and source.bits == 64:
                return self.narrow(self._round_to_odd(value), wanted)
            return self.narrow(self.convert(value, source, single), wanted)
        if wanted.is_bool:
            compare = b.fcmp_unordered if source.is_float else b.icmp_unsigned
            return compare("!=", value, like(value, 0))
        if source.is_float and wanted.is_float:
            return (b.fpext if wanted.bits > source.bits else b.fptrunc)(value, result)
        if source.is_float:
            return self._truncate(value, wanted)
        if wanted.is_float:
            return (b.sitofp if source.kind is Kind.INT else b.uitofp)(value, result)
        if wanted.bits <= source.bits:
            return b.trunc(value, result)
        return (b.sext if source.kind is Kind.INT else b.zext)(value, result)

    def _truncate(self, value: Value, wanted: DType) -> Value:
        """Saturates, and takes NaN to zero. LLVM's own saturating cast goes lane by lane."""
        b, result = self._b, register_type(wanted)
        least, greatest = wanted.limits
        too_large = b.fcmp_ordered(">=", value, like(value, float(greatest + 1)))
        floor = like(value, float(least))
        clamped = b.select(b.fcmp_ordered(">", value, floor), value, floor)
        unusable = b.fcmp_unordered(">=", value, like(value, float(greatest + 1)))
        safe = b.select(unusable, like(value, 0.0), clamped)
        whole = (b.fptosi if wanted.kind is Kind.INT else b.fptoui)(safe, result)
        return b.select(too_large, constant(result, greatest), whole)

    def _round_to_odd(self, double: Value) -> Value:
        """A float32 that rounds to 16 bits just as `double` would have directly."""
        b = self._b
        single = b.fptrunc(double, shaped_like(F32, double))
        back = b.fpext(single, double.type)
        bits = b.bitcast(single, shaped_like(I32, double))
        magnitudes = [b.intrinsic("fabs", double.type, each) for each in (back, double)]
        grew = b.fcmp_ordered(">", *magnitudes)
        inexact = b.fcmp_ordered("!=", back, double)
        towards_zero = b.sub(bits, b.zext(grew, bits.type))
        return b.bitcast(b.or_(towards_zero, b.zext(inexact, bits.type)), single.type)

    def widen(self, half: Value, dtype: DType) -> Value:
        """The float32 of a 16-bit float."""
        b, single = self._b, shaped_like(F32, half)
        if dtype.scalar == "float16" and self._has_float16:
            return b.fpext(b.bitcast(half, shaped_like(F16, half)), single)
        bits = b.zext(half, shaped_like(I32, half))
        if dtype.scalar == "bfloat16":
            return b.bitcast(b.shl(bits, like(bits, 16)), single)
        magnitude = b.and_(bits, like(bits, 0x7FFF))
        aligned = b.shl(magnitude, like(bits, _DROPPED_BITS))
        # Scaling puts the exponent right, and normalises a subnormal.
        scaled = b.fmul(b.bitcast(aligned, single), constant(single, 2.0**_REBIAS))
        is_special = b.icmp_unsigned(">=", magnitude, like(bits, 0x7C00))
        special = b.or_(aligned, like(bits, _INFINITY))
        sign = b.shl(b.xor(bits, magnitude), like(bits, 16))
        unsigned = b.select(is_special, special, b.bitcast(scaled, bits.type))
        return b.bitcast(b.or_(unsigned, sign), single)

    def narrow(self, single: Value, dtype: DType) -> Value:
        """The nearest 16-bit float, ties to even."""
        b, half = self._b, shaped_like(I16, single)
        if dtype.scalar == "float16" and self._has_float16:
            return b.bitcast(b.fptrunc(single, shaped_like(F16, single)), half)
        bits = b.bitcast(single, shaped_like(I32, single))
        is_nan = b.fcmp_unordered("uno", single, single)
        if dtype.scalar == "bfloat16":
            return b.trunc(b.select(is_nan, like(bits, 0x7FC0), self._round_off(bits, 16)), half)
        magnitude = b.and_(bits, like(bits, _MAGNITUDE))
        normal = self._round_off(b.sub(magnitude, like(bits, _REBIAS << 23)), _DROPPED_BITS)
        normal = b.intrinsic("umin", bits.type, normal, like(bits, 0x7C00))
        # Next to 0.5, float32 has the spacing of float16's subnormals, so the sum rounds it.
        nudged = b.fadd(b.bitcast(magnitude, single.type), like(single, 0.5))
        subnormal = b.sub(b.bitcast(nudged, bits.type), like(bits, 0x3F00_0000))
        is_small = b.icmp_unsigned("<", magnitude, like(bits, _REBIAS + 1 << 23))
        unsigned = b.select(is_nan, like(bits, 0x7E00), b.select(is_small, subnormal, normal))
        sign = b.lshr(b.and_(bits, like(bits, _SIGN)), like(bits, 16))
        return b.trunc(b.or_(unsigned, sign), half)

    def _round_off(self, bits: Value, count: int) -> Value:
        b = self._b
        is_odd = b.and_(b.lshr(bits, like(bits, count)), like(bits, 1))
        bumped = b.add(b.add(bits, like(bits, (1 << count - 1) - 1)), is_odd)
        return b.lshr(bumped, like(bits, count))
