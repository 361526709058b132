"""Binds host code to a CUDA GPU, so that a call reaches the driver through native code alone."""

import contextlib
import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from treadle.codegen.library.writer import Record
from treadle.codegen.llvm.builder import I32, I64, POINTER, Type
from treadle.codegen.llvm.host import SHAPE_WORDS
from treadle.errors import DeviceError, TreadleError
from treadle.ir.kernel import DeviceKernel
from treadle.ir.stmt import DETAIL_WORDS
from treadle.runtime import cuda_launch_code as code
from treadle.runtime.backend import LaunchShape, Memory, describe_launch
from treadle.runtime.cuda_context import Context
from treadle.runtime.execution_engine import python_extension
from treadle.runtime.libraries import is_on_default_stream
from treadle.runtime.reports import Report

_Detail = ctypes.c_int64 * DETAIL_WORDS
_Run = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, ctypes.c_int32)


class NativeCode(NamedTuple):
    call: int
    run: Callable[..., int]
    launch_one: int
    set_flag: int


@functools.cache
def native() -> NativeCode:
    call, run, launch_one, set_flag = python_extension(code.source(), *code.EXPORTS)
    return NativeCode(call, _Run(run), launch_one, set_flag)


def _c_type(of_type: Type) -> Any:
    if isinstance(of_type, ir.ArrayType):
        return _c_type(of_type.element) * of_type.count
    return {POINTER: ctypes.c_void_p, I64: ctypes.c_int64, I32: ctypes.c_int32}[of_type]


def _structure(record: Record) -> Any:
    fields = list(zip(record.names, map(_c_type, record.type.elements), strict=True))
    return type("Record", (ctypes.Structure,), {"_fields_": fields})


_Gpu, _Kernel, _Binding, _Caller, _Failure = map(
    _structure, (code.GPU, code.KERNEL, code.BINDING, code.CALLER, code.FAILURE)
)


class NativeGpu:
    """What the native code knows of a GPU. `make_room` is called when an allocation fails."""

    def __init__(self, context: Context, pool: int, make_room: Callable[[], None]) -> None:
        self.driver = driver = context.driver
        self._make_room, self._counting = ctypes.CFUNCTYPE(None)(make_room), threading.Lock()
        self.record = _Gpu(
            context=int(context.handle),
            pool=pool,
            make_room=ctypes.cast(self._make_room, ctypes.c_void_p),
            is_forked=ctypes.addressof(driver.guard.flag),
            **{name: driver.address(name) for name in code.FUNCTIONS},
        )

    @contextlib.contextmanager
    def calling_python(self) -> Iterator[None]:
        """A call that such a function makes must join its stream, so none takes the fast path."""
        with self._counting:
            self.record.callbacks += 1
        try:
            yield
        finally:
            with self._counting:
                self.record.callbacks -= 1


class DriverFailure(NamedTuple):
    error: TreadleError
    # For a launch: the kernel's number, and its grid, block and bytes of shared memory.
    launch: tuple[int, Sequence[int]] | None


class Binding:
    """The host code at `entry`, with the kernels that it launches on one GPU."""

    def __init__(
        self,
        gpu: NativeGpu,
        entry: int,
        launchers: Sequence["CudaLauncher"],
        report: Report | None = None,
    ) -> None:
        self._gpu, self._kernels = gpu, [each.kernel for each in launchers]
        self._table = (_Kernel * len(launchers))(*(each.row for each in launchers))
        self._record = _Binding(entry, ctypes.addressof(gpu.record), ctypes.addressof(self._table))
        if report is not None:
            self._record.report = report.memory.address
            self._record.first_status = ctypes.addressof(report.first_status)
        self.address = ctypes.addressof(self._record)

    @property
    def waits(self) -> bool:
        """Whether a call has waited for the GPU, as those of a checked build do."""
        return bool(self._record.waits)

    def run(self, arguments: bytes, stream: int) -> tuple[int, bytes] | None:
        """None, or a status and its detail."""
        self._gpu.driver.guard.check()
        detail = _Detail()
        status = native().run(self.address, arguments, stream, detail, False)
        return (status, bytes(detail)) if status else None

    def failure(self, detail: bytes) -> DriverFailure:
        """What the detail of `DRIVER_FAILED` says."""
        found = _Failure.from_buffer_copy(detail)
        name = code.FUNCTIONS[found.function]
        error = self._gpu.driver.failure(name, found.status)
        if name != "cuLaunchKernel":
            return DriverFailure(error, None)
        words = tuple(found.shape)
        what = describe_launch(self._kernels[found.kernel], LaunchShape(words[:3], words[3:6], 0))
        error = DeviceError(f"cannot launch {what}: {error.message}", hint=error.hint)
        return DriverFailure(error, (found.kernel, words))


class CudaLauncher:
    """One loaded kernel, whose function lasts as long as `module`."""

    def __init__(
        self,
        gpu: NativeGpu,
        module: object,
        function: int,
        kernel: DeviceKernel,
        stream: Callable[[], int],
    ) -> None:
        self._module, self.kernel, self._stream = module, kernel, stream
        self.row = _Kernel(function, kernel.dynamic_offsets is not None)
        self._alone = Binding(gpu, native().launch_one, [self])

    def __call__(
        self, shape: LaunchShape, buffers: Sequence[Memory], scalars: Sequence[np.generic]
    ) -> None:
        """A launch that no host code makes, such as that of a strided copy."""
        words = struct.pack(
            f"{1 + SHAPE_WORDS}q{len(buffers)}Q{'8s' * len(scalars)}",
            SHAPE_WORDS + len(buffers) + len(scalars),
            *(*shape.grid, *shape.block, shape.dynamic_shared_bytes),
            *(each.address for each in buffers),
            *(each.tobytes() for each in scalars),
        )
        if failure := self._alone.run(words, self._stream()):
            raise self._alone.failure(failure[1]).error


class Caller:
    """The bindings of one function, as `fast_call.ll` finds them by a GPU's number."""

    def __init__(self, work_stream: int) -> None:
        objects = id(sys.modules), id(is_on_default_stream)
        self._record = _Caller(native().call, work_stream, *objects)
        self.address = ctypes.addressof(self._record)

    def add(self, gpu: int, binding: Binding) -> None:
        if gpu < code.MOST_GPUS:
            self._record.bindings[gpu] = binding.address
