"""Makes a kernel's call to a registered Python function, as `codegen/python_calls.py` describes."""

import contextlib
import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.codegen.python_calls import PythonCall, ViewOperand, word_count
from treadle.errors import ArgumentError
from treadle.ir.dtypes import HANDLE, DType
from treadle.runtime.ndarray import NDArray
from treadle.runtime.registry import get_global_func


class BufferView(NamedTuple):
    """A view of a buffer, with the address, shape and strides that it has in one call."""

    call: PythonCall
    operand: ViewOperand
    buffer_address: int
    byte_offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def lanes(self) -> tuple[int, ...]:
        """The trailing dimension that a vector dtype has in NumPy."""
        return (self.operand.dtype.lanes,) if self.operand.dtype.lanes > 1 else ()

    def refusal(self, reason: str, hint: str) -> ArgumentError:
        return ArgumentError(
            f"{self.call.name} cannot be given the part of {self.operand.buffer} that has the "
            f"shape {self.shape}, the strides {self.strides} and the offset "
            f"{self.byte_offset // self.operand.dtype.bytes}: {reason}",
            source=self.call.source,
            hint=hint,
        )


def call_registered(
    call: PythonCall, words: int, array_of: Callable[[BufferView], NDArray]
) -> None:
    """Call the function on the words at this address, and leave its result there."""
    function = get_global_func(call.name, allow_missing=True)
    if function is None:
        raise ArgumentError(
            f"the kernel calls {call.name!r}, but no function of that name is registered",
            source=call.source,
            hint=f"register one with @treadle.register_func({call.name!r})",
        )
    arguments: list[Any] = []
    address = words
    for operand in call.operands:
        data = ctypes.string_at(address, 8 * word_count(operand))
        address += len(data)
        if isinstance(operand, ViewOperand):
            base, first, *sizes = struct.unpack(f"2Q{2 * operand.rank}q", data)
            shape, strides = tuple(sizes[: operand.rank]), tuple(sizes[operand.rank :])
            view = BufferView(call, operand, base, first - base, shape, strides)
            arguments.append(array_of(view))
        else:
            arguments.append(_value(data, operand) if isinstance(operand, DType) else operand)
    result = function(*arguments)
    if call.result is not None:
        ctypes.memmove(words, _converted(call, call.result, result), call.result.bytes)


def _value(data: bytes, dtype: DType) -> Any:
    lanes = np.frombuffer(data, np.uint64 if dtype is HANDLE else dtype.numpy, dtype.lanes)
    return lanes.item() if dtype.lanes == 1 else lanes.copy()


def _converted(call: PythonCall, dtype: DType, result: object) -> bytes:
    with contextlib.suppress(TypeError, ValueError, OverflowError), np.errstate(over="ignore"):
        given = np.asarray(0 if result is None else result, object)
        lanes = np.broadcast_to(given, dtype.lanes).tolist()
        if not any(isinstance(each, str | bytes) for each in lanes):
            number = int if dtype.is_integer else float
            return np.array([number(each) for each in lanes], dtype.numpy).tobytes()
    raise ArgumentError(
        f"{call.name} returned {result!r}, which cannot be converted to {dtype}",
        source=call.source,
        hint="return a number that fits, or None",
    )
