"""The `**` operator, and the reciprocal root."""

from __future__ import annotations

import functools
from typing import Any

import treadle.ir.expr as ir
import treadle.ir.ops as ops
import treadle.ir.weak as weak
from treadle.ir.dtypes import FLOAT32, INT32, Kind

# Each multiplication rounds, so a higher power of a float is left to the function `power`.
_MOST_MULTIPLIED = 32


def _by_squaring(base: ir.Expr, exponent: int) -> ir.Expr:
    factors = []
    for bit in range(exponent.bit_length()):
        factors += [base] * (exponent >> bit & 1)
        base = base * base
    return functools.reduce(lambda a, b: a * b, factors)


def _integer_power(base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    """It wraps. As in PyTorch, a negative exponent gives 0 unless the base is 1 or -1."""
    one = result = ops.const(1, base.dtype)
    if isinstance(exponent, ir.IntImm):
        return _by_squaring(base, exponent.value) if exponent.value else one
    square, is_signed = base, base.dtype.kind is Kind.INT
    for bit in range(base.dtype.bits - is_signed):
        is_set = (exponent >> ops.const(bit, base.dtype) & one).equal(one)
        result, square = result * ir.Select(is_set, square, one), square * square
    if not is_signed:
        return result
    is_fraction = (exponent < 0) & ((base > 1) | (base < -1))
    return ir.Select(is_fraction, ops.const(0, base.dtype), result)


def _float_power(base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    number = exponent.value if isinstance(exponent, ir.FloatImm) else 0.0
    is_whole = number.is_integer() and 0 < abs(number) <= _MOST_MULTIPLIED
    if not is_whole and abs(number) != 0.5:
        return ir.Call(base.dtype, "power", [base, exponent])
    wide = ops.cast(base, FLOAT32.with_lanes(base.dtype.lanes)) if base.dtype.bits == 16 else base
    result = (
        _by_squaring(wide, int(abs(number))) if is_whole else ir.Call(wide.dtype, "sqrt", [wide])
    )
    result = result if number > 0 else 1.0 / result
    return result if wide is base else ops.cast(result, base.dtype)


def power(left: Any, right: Any) -> ir.Expr:
    """Integers give an integer, unless the exponent is a negative constant."""
    base, exponent = ops.unify(left, right)
    if base.dtype.is_bool:
        base, exponent = (ops.cast(e, INT32.with_lanes(e.dtype.lanes)) for e in (base, exponent))
    if isinstance(exponent, ir.IntImm) and exponent.value < 0:
        base, exponent = weak.weaken(base), weak.weaken(exponent)
    return (_float_power if base.dtype.is_float else _integer_power)(base, exponent)


def without_rsqrt(node: ir.Expr) -> ir.Expr:
    """1 / sqrt(x) for a call of `rsqrt`. Any other node stays."""
    if not isinstance(node, ir.Call) or node.name != "rsqrt":
        return node
    return ops.binary(ir.Op.DIV, 1, ir.Call(node.dtype, "sqrt", node.operands))
