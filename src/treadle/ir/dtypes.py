"""Element types and their promotion."""

from __future__ import annotations

import functools
import importlib
import re
from enum import StrEnum
from typing import Any

import numpy as np

from treadle.errors import ExpressionError


class Kind(StrEnum):
    BOOL = "bool"
    INT = "int"
    UINT = "uint"
    FLOAT = "float"
    HANDLE = "handle"


_SCALARS = {
    "bool": (Kind.BOOL, 1),
    **{f"int{bits}": (Kind.INT, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (Kind.UINT, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (Kind.FLOAT, bits) for bits in (16, 32, 64)},
    "bfloat16": (Kind.FLOAT, 16),
}
_INTERNAL = {"index": (Kind.INT, 64), "handle": (Kind.HANDLE, 64)}
_ALIASES = {"int": "int32", "uint": "uint32", "float": "float32", "uint1": "bool"}
_ABSTRACT = np.generic, np.number, np.integer, np.signedinteger, np.unsignedinteger, np.floating
MAX_LANES = 1024


class DType(str):
    """A string such as "float32x4", with its kind, bits and lanes as attributes."""

    kind: Kind
    bits: int
    lanes: int
    scalar: DType

    def __eq__(self, other: object) -> bool:
        """It also equals NumPy's and PyTorch's dtype of the same name."""
        return str.__eq__(self, other if isinstance(other, str) else _name_of(other)) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def with_lanes(self, lanes: int) -> DType:
        return _dtype(str(self.scalar), lanes)

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind is Kind.INT or self.kind is Kind.UINT

    @property
    def is_bool(self) -> bool:
        return self.kind is Kind.BOOL

    @property
    def bytes(self) -> int:
        return max(self.bits // 8, 1) * self.lanes

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or bool dtype."""
        if self.kind is Kind.INT:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy dtype of one lane."""
        return np.dtype("int64" if self.scalar is INDEX else str(self.scalar))

    def wrap(self, value: int) -> int:
        least, greatest = self.limits
        return (value - least) % (greatest - least + 1) + least

    def __reduce__(self) -> tuple[Any, ...]:
        return _dtype, (str(self.scalar), self.lanes)


@functools.cache
def _dtype(scalar: str, lanes: int) -> DType:
    if scalar == "bfloat16":
        # ml_dtypes registers the type with NumPy. It can be slower to import than all of Treadle.
        importlib.import_module("ml_dtypes")
    dtype = DType(scalar if lanes == 1 else f"{scalar}x{lanes}")
    dtype.kind, dtype.bits = _INTERNAL.get(scalar) or _SCALARS[scalar]
    dtype.lanes = lanes
    dtype.scalar = dtype if lanes == 1 else _dtype(scalar, 1)
    return dtype


BOOL = _dtype("bool", 1)
UINT8 = _dtype("uint8", 1)
INT32 = _dtype("int32", 1)
INT64 = _dtype("int64", 1)
UINT64 = _dtype("uint64", 1)
FLOAT32 = _dtype("float32", 1)
FLOAT64 = _dtype("float64", 1)
# Indices and sizes. They are treated as unbounded integers, whereas every other dtype wraps.
INDEX = _dtype("index", 1)
# A pointer, or the type of a call that returns nothing. It has no arithmetic.
HANDLE = _dtype("handle", 1)


def _name_of(given: object) -> object:
    if isinstance(given, np.dtype):
        return str(given)
    if isinstance(given, type):
        is_concrete = issubclass(given, np.generic) and given not in _ABSTRACT
        return str(np.dtype(given)) if is_concrete else given.__name__
    is_torch = (type(given).__module__, type(given).__name__) == ("torch", "dtype")
    return str(given).removeprefix("torch.") if is_torch else given


def as_dtype(given: object) -> DType:
    """The dtype that a string names, or a dtype of NumPy, PyTorch or JAX."""
    if isinstance(given, DType):
        return given
    name = _name_of(given)
    if isinstance(name, str) and (match := re.fullmatch(r"(.+?)(?:x([1-9][0-9]{0,3}))?", name)):
        scalar, lanes = _ALIASES.get(match[1], match[1]), int(match[2] or 1)
        if scalar in _SCALARS and lanes <= MAX_LANES:
            return _dtype(scalar, lanes)
    raise ExpressionError(
        f"unknown dtype {given!r}",
        hint=f'use one of {", ".join(_SCALARS)}, or a vector such as "float32x4"',
    )


def numpy_dtype(value: object) -> DType | None:
    """The dtype of a NumPy scalar, if it is one that a tensor can hold."""
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        return _dtype(value.dtype.name, 1) if value.dtype.name in _SCALARS else None
    return None


def promote(left: DType, right: DType) -> DType:
    """Float beats integer, then the wider wins, then unsigned wins."""
    if left is right:
        return left
    if left.lanes != right.lanes and 1 not in (left.lanes, right.lanes):
        raise ExpressionError(f"cannot combine {left} with {right}: their lane counts differ")
    lanes = max(left.lanes, right.lanes)
    if {left.scalar, right.scalar} == {"float16", "bfloat16"}:
        return FLOAT32.with_lanes(lanes)
    winner = max(
        left, right, key=lambda t: (t.is_float, t.bits, t.scalar is INDEX, t.kind is Kind.UINT)
    )
    return winner.with_lanes(lanes)
