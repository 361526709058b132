"""Prints types, literals, and conversions between dtypes.

An integer or a bool narrower than 32 bits may be held in an `int`, since C promotes it anyway.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from treadle.codegen.c.dialect import Dialect, Feature, GpuDialect
from treadle.codegen.c.helpers import Helpers
from treadle.codegen.c.syntax import Binding, Code, call, infix, prefix
from treadle.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INDEX,
    INT32,
    INT64,
    UINT8,
    DType,
    Kind,
    as_dtype,
)


def is_half(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits == 16


def promoted(dtype: DType) -> DType:
    """The type that C computes an integer or a bool in."""
    return INT32 if dtype.bits < 32 else dtype


def as_value(dtype: DType) -> DType:
    return INT64 if dtype is INDEX else dtype


class Casts:
    def __init__(self, dialect: Dialect, callees: Collection[str]) -> None:
        self.dialect, self.helpers = dialect, Helpers(dialect, callees)
        # These decide which headers and extensions the source needs.
        self.dtypes_used: set[DType] = set()
        self.features: set[Feature] = set()

    @property
    def gpu(self) -> GpuDialect:
        """The dialect, when printing a construct that only GPU kernels have."""
        assert isinstance(self.dialect, GpuDialect)
        return self.dialect

    def type(self, dtype: DType) -> str:
        self.dtypes_used.add(dtype)
        return self.dialect.types[as_value(dtype)]

    def stored_type(self, dtype: DType) -> str:
        """In memory a bool is a byte, and any byte but zero is true."""
        return self.type(UINT8 if dtype is BOOL else dtype)

    def literal(self, value: float, dtype: DType) -> Code:
        if is_half(dtype):
            return replace(self.narrow(self.literal(value, FLOAT32), dtype), constant=value)
        if dtype is BOOL:
            return Code("true" if value else "false", BOOL)
        if dtype.is_float:
            text = self._float_text(float(value), dtype)
        else:
            dtype = promoted(dtype)
            suffix = "U" * (dtype.kind is Kind.UINT) + self.dialect.long_suffix * (dtype.bits == 64)
            # C reads a negative literal as the negation of a positive one, which must fit too.
            is_least = value < 0 and value == dtype.limits[0]
            text = f"({value + 1}{suffix} - 1)" if is_least else f"{value}{suffix}"
        return Code(text, dtype, Binding.PREFIX if text[0] == "-" else Binding.ATOM, value)

    def _float_text(self, value: float, dtype: DType) -> str:
        self.dtypes_used.add(dtype)
        if math.isfinite(value):
            if not (value.is_integer() and abs(value) < 1e16):
                value = float(np.format_float_scientific(dtype.numpy.type(value), unique=True))
            return repr(value) + "f" * (dtype is FLOAT32)
        # NVRTC has neither INFINITY nor NAN.
        name = "nan" if math.isnan(value) else "inf"
        bits = int(np.array(float(name), dtype.numpy).view(f"uint{dtype.bits}"))
        suffix = "U" if dtype is FLOAT32 else self.dialect.long_suffix
        made = f"{self.dialect.from_bits[dtype]}({bits:#x}{suffix})"
        helper = self.helpers.use("constant", dtype, f"{name}_{dtype}", value=made)
        return f"{'-' * (math.copysign(1, value) < 0)}{helper}()"

    def retype(self, code: Code, dtype: DType) -> Code:
        """A plain C cast."""
        if code.dtype is dtype:
            return code
        if code.constant is not None and code.dtype.is_integer and dtype.is_integer:
            return self.literal(dtype.wrap(int(code.constant)), dtype)
        return prefix(f"({self.type(dtype)})", code, dtype)

    def settled(self, code: Code) -> Code:
        """`code` cast back to its own dtype, if it was computed unsigned in order to wrap."""
        return code if code.wraps_to is None else self.retype(code, code.wraps_to)

    def convert(self, code: Code, source: DType, wanted: DType) -> Code:
        if source is wanted:
            return code
        if is_half(source):
            return self.convert(self.widen(code), FLOAT32, wanted)
        if is_half(wanted):
            is_direct = source is FLOAT64
            return self.narrow(code if is_direct else self.convert(code, source, FLOAT32), wanted)
        if wanted is BOOL:
            return infix("!=", code, self.literal(0, INT32), BOOL)
        if source.is_float and not wanted.is_float:
            return self._saturate(code, wanted)
        return self.retype(code, wanted)

    def _saturate(self, code: Code, wanted: DType) -> Code:
        least, greatest = wanted.limits
        helper = self.helpers.use(
            "saturate",
            wanted,
            f"{code.dtype}_to_{wanted}",
            source=self.type(code.dtype),
            too_small=self.literal(float(least), code.dtype).text,
            too_large=self.literal(float(greatest + 1), code.dtype).text,
            least=self.literal(least, wanted).text,
            greatest=self.literal(greatest, wanted).text,
        )
        return call(helper, wanted, code)

    def widen(self, code: Code) -> Code:
        """A 16-bit float as a float32, and anything else as it is."""
        if not is_half(code.dtype):
            return code
        if code.constant is not None:
            return self.literal(code.constant, FLOAT32)
        return self._half_conversion(code, FLOAT32)

    def narrow(self, code: Code, dtype: DType) -> Code:
        """A wider float rounded once to `dtype`, if that is a 16-bit float."""
        if not is_half(dtype):
            return code
        if code.dtype is FLOAT64 and (FLOAT64, dtype) not in self.dialect.conversions:
            code = call(self.helpers.use("round_to_odd", FLOAT64), FLOAT32, code)
        return self._half_conversion(code, dtype)

    def _half_conversion(self, code: Code, wanted: DType) -> Code:
        self.dtypes_used |= {code.dtype, wanted}
        name = f"{code.dtype}_to_{wanted}"
        built_in = self.dialect.conversions.get((code.dtype, wanted))
        return call(built_in or self.helpers.use(name, wanted, name), wanted, code)

    def reinterpret(self, code: Code, source: DType, wanted: DType) -> Code:
        if source is wanted:
            return code
        self.dtypes_used |= {source, wanted}
        bits = as_dtype(f"uint{source.bits}")
        if source in self.dialect.to_bits:
            code = call(self.dialect.to_bits[source], bits, code)
        elif source.is_float:
            code = replace(code, dtype=bits, constant=None)
        if not wanted.is_float:
            return prefix(f"({self.type(wanted)})", code, wanted)
        code = self.retype(code, bits)
        if wanted in self.dialect.from_bits:
            return call(self.dialect.from_bits[wanted], wanted, code)
        return replace(code, dtype=wanted, constant=None)
