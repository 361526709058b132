"""TVM's containers and small value types, mapped to Python's own."""

import numbers
from typing import Any

import numpy as np

from treadle.compat.kinds import kind
from treadle.errors import ExpressionError
from treadle.ir.dtypes import DType, as_dtype
from treadle.ir.expr import IntImm, Operand
from treadle.ir.ops import as_count, as_expr, const
from treadle.tensor import axis

float32, int32, handle = "float32", "int32", "handle"
numeric_types, string_types = (float, int, np.float32, np.int32), (str,)


def convert(value: Any) -> Any:
    """A number as a constant, also inside lists and dictionaries. Anything else stays as it is."""
    if isinstance(value, list | tuple):
        return [convert(each) for each in value]
    if isinstance(value, dict):
        return {key: convert(each) for key, each in value.items()}
    if isinstance(value, Operand) and not isinstance(value, axis.IterVar):
        return value.as_expr()
    return const(value) if isinstance(value, numbers.Real | np.bool_) else value


def wrapping_const(value: Any, dtype: object = None) -> Any:
    """`tvm.const` of 0.6, in which an integer that does not fit its dtype wraps."""
    wanted = None if dtype is None else as_dtype(dtype).scalar
    if wanted is not None and wanted.is_integer and isinstance(value, numbers.Integral | IntImm):
        value = wanted.wrap(int(value))
    return const(value, dtype)


def structural_equal(lhs: Any, rhs: Any) -> bool:
    """Whether two expressions, or lists of them, are the same formulas of the same variables."""
    lhs, rhs = convert(lhs), convert(rhs)
    if isinstance(lhs, list) and isinstance(rhs, list):
        return len(lhs) == len(rhs) and all(map(structural_equal, lhs, rhs))
    if isinstance(lhs, Operand) and isinstance(rhs, Operand):
        return as_expr(lhs) is as_expr(rhs)
    return lhs is rhs or (isinstance(lhs, str) and lhs == rhs)


def assert_structural_equal(lhs: Any, rhs: Any) -> None:
    if not structural_equal(lhs, rhs):
        raise ExpressionError(f"{lhs} is not the same as {rhs}")


def _range(begin: Any, end: Any = None) -> Any:
    return axis.reduce_axis((0, begin) if end is None else (begin, end)).dom


def _from_min_extent(min_value: Any, extent: Any) -> Any:
    return axis.Range(*_typed_alike(min_value, extent))


def _typed_alike(*bounds: Any) -> list[Any]:
    exprs = [as_count(each) for each in bounds]
    return [each.astype(axis.counting_dtype(*exprs)) for each in exprs]


Array = kind("Array", convert, list | tuple)
Map = kind("Map", convert, dict)
PackedFunc = kind("PackedFunc", convert, callable)
DataType = kind("DataType", as_dtype, DType)
Range = kind("Range", _range, axis.Range, from_min_extent=staticmethod(_from_min_extent))
