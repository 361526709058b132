"""Runs a GPU module's host code against a Python backend, through `host_call.ll`.

On CUDA that is only for a function that calls Python, or a GPU without memory pools.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from treadle.codegen.python_calls import PythonCall
from treadle.errors import AllocationError
from treadle.runtime.execution_engine import python_extension
from treadle.runtime.gpu_arguments import GpuArguments
from treadle.runtime.launches import LoadedKernel
from treadle.runtime.ndarray import DeviceArray, NDArray
from treadle.runtime.python_calls import BufferView, call_registered
from treadle.runtime.reports import Report
from treadle.runtime.strided import compact_strides

Outcome = tuple[int, bytes] | None


@functools.cache
def _native() -> Callable[[int, bytes, object], Outcome]:
    source = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    types = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    return ctypes.PYFUNCTYPE(*types)(*python_extension(source, "treadle_host_call"))


class _Context:
    """What the device table's functions call, during one call of the host code."""

    __slots__ = ("backend", "calls", "device", "failures", "kernels", "lent", "memories")

    def __init__(
        self,
        arguments: GpuArguments,
        kernels: Sequence[LoadedKernel],
        calls: Sequence[PythonCall],
        failures: Report | None,
    ) -> None:
        self.failures = failures
        self.backend, self.device = arguments.backend, arguments.device
        self.kernels, self.calls, self.memories = kernels, calls, arguments.memories.copy()
        # The addresses that a Python function was given, and may have kept.
        self.lent: set[int] = set()

    def allocate(self, size: int) -> int:
        try:
            memory = self.backend.allocate(size)
        except AllocationError:
            return 0  # The host code knows which temporary to blame.
        self.memories[memory.address] = memory
        return memory.address

    def free(self, address: int) -> None:
        memory = self.memories.pop(address)
        if address not in self.lent:
            memory.release()

    def launch(self, number: int, words: bytes) -> None:
        launcher, _, decode = self.kernels[number]
        shape, addresses, scalars = decode(words)
        memories = self.memories
        launcher(shape, [memories[address] for address in addresses], scalars)

    def call(self, request: int, words: int) -> None:
        call_registered(self.calls[request], words, self._array)

    def read(self, address: int, into: int) -> None:
        memory = self.memories[address]
        memory.download(np.ctypeslib.as_array((ctypes.c_uint8 * memory.size).from_address(into)))

    def report(self, first_status: int) -> int:
        assert self.failures is not None
        self.failures.first_status.value, memory = first_status, self.failures.memory
        self.memories[memory.address] = memory
        return memory.address

    def _array(self, view: BufferView) -> NDArray:
        memory = self.memories[view.buffer_address]
        dtype, shape = view.operand.dtype, view.shape
        compact = zip(shape, view.strides, compact_strides(shape, 1), strict=True)
        is_compact = all(size == 1 or stride == wanted for size, stride, wanted in compact)
        is_whole = math.prod(shape) * dtype.bytes == memory.size and min(shape, default=0) >= 0
        if not is_whole or (memory.size and not is_compact):
            raise view.refusal("it is on a device", "pass the whole buffer")
        self.lent.add(memory.address)
        array = DeviceArray(shape + view.lanes, dtype, self.device, memory)
        array.is_writeable = view.operand.writes
        return array


def call_host(
    address: int,
    arguments: GpuArguments,
    kernels: Sequence[LoadedKernel],
    calls: Sequence[PythonCall],
    report: Report | None,
) -> Outcome:
    """Run the host code at `address`.

    Returns None or (status, detail). What the backend or a function raises comes through.
    """
    context = _Context(arguments, kernels, calls, report)
    try:
        return _native()(address, arguments.tensors, context)
    finally:
        # A traceback would otherwise keep the temporaries.
        context.memories.clear()
