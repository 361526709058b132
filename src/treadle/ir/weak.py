"""Weak floats: expressions of Python floats and integers, whose float dtype is not known yet.

A weak expression has the dtype float32, but its leaves are `WeakFloat` and `WeakCast`, which keep
full precision. It is rebuilt in the dtype of the first float that it is combined with, so a tensor
or a statement never holds one.
"""

from __future__ import annotations

import math

import numpy as np

import treadle.ir.expr as ir
import treadle.ir.ops as ops
from treadle.ir.dtypes import FLOAT32, FLOAT64, DType

# The smallest normal float16, and the largest finite one.
_FLOAT16_RANGE = 2.0**-14, 65504.0


def weaken(value: ir.Expr | int) -> ir.Expr:
    """`value` as a weak float."""
    if isinstance(value, int):
        return ir.WeakFloat(value)
    if isinstance(value, ir.IntImm | ir.FloatImm):
        return ir.WeakFloat(value.value)
    return value if value.is_weak else ir.WeakCast(value)


def settle(value: ir.Expr, dtype: DType) -> ir.Expr:
    """A weak expression in a scalar float dtype. For 16 bits it is rounded once, at the end."""
    if dtype.bits == 16 and isinstance(value, ir.FloatImm):
        with np.errstate(over="ignore"):
            return ir.FloatImm(dtype, float(dtype.numpy.type(value.value)))
    working = FLOAT64 if dtype is FLOAT64 else FLOAT32
    done: dict[int, ir.Expr] = {}
    pending = [value]
    while pending:
        node = pending[-1]
        if waiting := [e for e in node.operands if e.is_weak and e.serial not in done]:
            pending += waiting
            continue
        operands = [done.get(each.serial, each) for each in node.operands]
        done[pending.pop().serial] = _rebuilt(node, operands, working.with_lanes(node.dtype.lanes))
    return ops.cast(done[value.serial], dtype.with_lanes(value.dtype.lanes))


def _rebuilt(node: ir.Expr, operands: list[ir.Expr], dtype: DType) -> ir.Expr:
    match node:
        case ir.FloatImm():
            return ir.FloatImm(dtype, node.value)
        case ir.Cast(value):
            return ops.cast(value, dtype)
        case ir.Call(name):
            return ir.Call(dtype, name, operands)
    return node.with_operands(operands)


def may_exceed(value: ir.Expr, dtype: DType) -> bool:
    """Whether a weak float or a count could overflow or underflow in a 16-bit float dtype."""
    if not (value.is_weak or (value.dtype.is_integer and not value.has_loads)):
        return False
    if not isinstance(value, ir.IntImm | ir.FloatImm):
        return True
    least, greatest = _FLOAT16_RANGE
    size = abs(value.value)
    return dtype.scalar == "float16" and (0 < size < least or greatest < size < math.inf)
