"""Lets a CPU kernel call back into Python, through `ask_python.ll`."""

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.codegen.llvm.entry import EntryPoint
from treadle.codegen.llvm.python_frame import ASK_PYTHON, CONTEXT
from treadle.codegen.python_calls import ALLOCATE, FREE, PythonCall
from treadle.codegen.signature import Parameter
from treadle.runtime import host_memory
from treadle.runtime.backend import Bytes
from treadle.runtime.device import CPU, Device
from treadle.runtime.execution_engine import python_extension
from treadle.runtime.fast_call import NativeCall
from treadle.runtime.libraries import mark_written
from treadle.runtime.ndarray import NDArray, shared_view
from treadle.runtime.python_calls import BufferView, call_registered

CONTEXT_PARAMETER = Parameter(CONTEXT.name, CONTEXT.dtype, None, False)


@functools.cache
def symbols() -> dict[str, int]:
    source = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    return {ASK_PYTHON: python_extension(source, ASK_PYTHON)[0]}


class _RequestHandler:
    """Handles the callbacks and allocations of one call of a kernel."""

    def __init__(self, calls: Sequence[PythonCall], arguments: Sequence[Any]) -> None:
        self._calls, self._arguments = calls, arguments
        self.temporaries: dict[int, Bytes] = {}

    def handle(self, request: int, words: int) -> None:
        if request == ALLOCATE:
            word = ctypes.c_uint64.from_address(words)
            word.value = self._allocate(word.value)
        elif request == FREE:
            del self.temporaries[ctypes.c_uint64.from_address(words).value]
        else:
            call_registered(self._calls[request], words, self._array)

    def _allocate(self, size: int) -> int:
        try:
            # Even an empty temporary needs an address of its own.
            memory = host_memory.allocate(max(size, 1))
        except (MemoryError, OSError):
            return 0  # The kernel knows which temporary to blame.
        address = memory.ctypes.data
        self.temporaries[address] = memory
        return address

    def _array(self, view: BufferView) -> NDArray:
        operand, dtype = view.operand, view.operand.dtype
        if operand.argument is None:
            owner = self.temporaries[view.buffer_address]
        else:
            given = shared_view(self._arguments[operand.argument], operand.buffer)
            assert given is not None
            owner = given.reshape(-1).view(np.uint8)
        strides = [each * dtype.bytes for each in view.strides]
        strides += [dtype.scalar.bytes] * len(view.lanes)
        shape = view.shape + view.lanes
        data: Any = None
        if 0 in shape and min(shape) == 0:
            data = np.empty(shape, dtype.numpy)
        elif owner.size and min(shape, default=0) >= 0:
            with contextlib.suppress(TypeError, ValueError):
                data = np.ndarray(shape, dtype.numpy, owner, view.byte_offset, strides)
        if data is None:
            raise view.refusal("it does not fit", "declare a buffer that lies inside the tensor")
        if not operand.writes:
            data.flags.writeable = False
        return NDArray(data, dtype, Device(CPU))


def with_callbacks(native: NativeCall, entry: EntryPoint) -> NativeCall:
    """Wrap `native` to supply its last parameter, the context, and to re-raise exceptions."""

    def call(*arguments: Any) -> tuple[int, bytes] | None:
        handler, exceptions = _RequestHandler(entry.python_calls, arguments), list[BaseException]()
        context = handler.handle, exceptions
        try:
            failure = native(*arguments, np.array(id(context), np.uint64))
            if exceptions:
                for array, parameter in zip(arguments, entry.parameters, strict=True):
                    if parameter.is_output:
                        mark_written(shared_view(array, parameter.name))
                raise exceptions[0]
            return failure
        finally:
            # A traceback would otherwise keep the temporaries, and its own exception.
            handler.temporaries.clear()
            exceptions.clear()

    return call
