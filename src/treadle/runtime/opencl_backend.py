"""The OpenCL backend, through pyopencl."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import itertools
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from treadle.codegen.c.pocl import for_pocl
from treadle.codegen.device_code import DeviceCode
from treadle.errors import AllocationError, DeviceError, TreadleError
from treadle.ir.kernel import MOST_ALIGNMENT, VECTOR_BYTES, DeviceKernel
from treadle.runtime.backend import (
    FEWER_RESOURCES,
    Backend,
    Bytes,
    Launcher,
    LaunchShape,
    Memory,
    Properties,
    Unavailable,
    describe_launch,
)
from treadle.runtime.caching_allocator import CachedMemory, CachingAllocator
from treadle.runtime.execution_engine import keep_forever
from treadle.runtime.forks import ForkGuard
from treadle.target import Target

_INSTALL_DRIVER = (
    'install your GPU\'s OpenCL driver, or one for the CPU: pip install "pyopencl[pocl]"'
)
# A buffer has no address, so the host code gets a number in its place.
# Its storage is aligned for the widest type, long16.
_handles = itertools.count(MOST_ALIGNMENT, MOST_ALIGNMENT)
# Warning filters belong to the whole process.
_building = threading.Lock()


@functools.cache
def _all_devices() -> tuple[ForkGuard, list[OpenCLDevice]]:
    try:
        cl: Any = importlib.import_module("pyopencl")
    except ImportError as error:
        raise Unavailable(
            f"pyopencl cannot be imported ({error})",
            'run pip install ".[opencl]" in a clone of Treadle',
        ) from error
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise Unavailable(f"there is no OpenCL platform ({error})", _INSTALL_DRIVER) from error
    guard = ForkGuard("OpenCL")
    devices = []
    for platform in platforms:
        # One broken or empty platform must not hide the others.
        with contextlib.suppress(cl.Error):
            usable = [d for d in platform.get_devices() if d.available and d.compiler_available]
            devices += [OpenCLDevice(cl, each, guard) for each in usable]
    return guard, sorted(devices, key=lambda each: not each.is_gpu)


def open_device(index: int) -> Backend:
    guard, devices = _all_devices()
    guard.check()
    if not devices:
        raise Unavailable("no OpenCL platform has a device", _INSTALL_DRIVER)
    if not 0 <= index < len(devices):
        names = (f"opencl({at}) is {each.properties.name}" for at, each in enumerate(devices))
        raise Unavailable("there is no such OpenCL device", ", ".join(names))
    return devices[index]


class OpenCLDevice(Backend):
    """A device with one queue, which runs in order."""

    target_kind = "opencl"

    def __init__(self, cl: Any, device: Any, guard: ForkGuard) -> None:
        self.cl, self._device, self._guard = cl, device, guard
        self.is_gpu = bool(device.type & cl.device_type.GPU)
        self._is_pocl = device.platform.name == "Portable Computing Language"
        # A CPU's driver may allow more threads than a build assumes when it sizes shared memory.
        assumed = Target("opencl").gpu
        x, y, z = map(min, device.max_work_item_sizes, assumed.block_limits)
        version = re.search(r"[0-9]+\.[0-9]+", device.version)
        self.properties = Properties(
            name=device.name.strip(),
            max_threads_per_block=min(device.max_work_group_size, assumed.threads_per_block),
            max_thread_dimensions=(x, y, z),
            max_shared_memory_per_block=device.local_mem_size,
            warp_size=1,
            compute_version=version[0] if version else "",
        )
        self._largest_buffer = device.max_mem_alloc_size
        # OpenCL itself keeps a buffer until the commands that use it have finished.
        self.allocator = CachingAllocator(
            device.global_mem_size, self._obtain, lambda _: None, guard
        )
        self._queue: Any = None
        self._starting = threading.Lock()
        # While this thread is timing, `events` has one for each of its launches.
        self.timing = threading.local()

    @property
    def queue(self) -> Any:
        """Made on first use, since asking whether a device exists should cost it no memory."""
        self._guard.check()
        if self._queue is None:
            with self._starting:
                if self._queue is None:
                    timed = self.cl.command_queue_properties.PROFILING_ENABLE
                    context = self.cl.Context([self._device])
                    self._queue = self.cl.CommandQueue(context, properties=timed)
                    atexit.register(self._drain)
                    # Releasing it in a forked child would wait for threads that are not there.
                    keep_forever(self._queue)
        return self._queue

    def _drain(self) -> None:
        """A driver's threads may crash if the process is taken down around a running kernel."""
        with contextlib.suppress(TreadleError):
            self.sync()

    @contextlib.contextmanager
    def _doing(self, action: str) -> Iterator[None]:
        try:
            yield
        except self.cl.Error as error:
            raise self.failure(action, error) from None

    def failure(self, doing: str, error: Any, hint: str | None = None) -> TreadleError:
        """What to raise for one of pyopencl's errors."""
        codes = self.cl.status_code
        is_full = error.code in (codes.MEM_OBJECT_ALLOCATION_FAILURE, codes.OUT_OF_HOST_MEMORY)
        message = f"OpenCL could not {doing} on {self.properties.name}: {error}"
        return AllocationError(message) if is_full else DeviceError(message, hint=hint)

    def _obtain(self, size: int) -> tuple[int, Any]:
        """A handle and its buffer."""
        if size > self._largest_buffer:
            raise AllocationError(
                f"a buffer on {self.properties.name} holds at most {self._largest_buffer:,} bytes"
            )
        with self._doing(f"allocate {size:,} bytes"):
            flags = self.cl.mem_flags.READ_WRITE
            return next(_handles), self.cl.Buffer(self.queue.context, flags, size)

    def allocate(self, size: int) -> Memory:
        return _Memory(self, size)

    def allocate_report(self, size: int) -> Memory:
        memory = _Memory(self, size)
        with self._doing("clear an array"):
            self.cl.enqueue_fill_buffer(self.queue, memory.buffer, np.uint8(0), 0, size)
        return memory

    def copy(self, target: Any, source: Any, **options: Any) -> None:
        with self._doing("copy an array"):
            self.cl.enqueue_copy(self.queue, target, source, **options)

    def load(self, code: DeviceCode) -> Sequence[Launcher]:
        cl, options = self.cl, ["-w"]
        if self._is_pocl and not self.is_gpu:
            code = for_pocl(code)
        try:
            context = self.queue.context
            if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
                options.append("-cl-fp32-correctly-rounded-divide-sqrt")
            with _building, warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program = cl.Program(context, code.source).build(options)
            return [
                _Launcher(self, kernel, cl.Kernel(program, symbol))
                for kernel, symbol in zip(code.kernels, code.symbols, strict=True)
            ]
        except cl.Error as error:
            lacks_doubles = "cl_khr_fp64" not in self._device.extensions and "double" in code.source
            hint = "this device has no float64, so use float32" if lacks_doubles else None
            raise self.failure("build the kernels", error, hint) from None

    def sync(self) -> None:
        with self._doing("finish its kernels"):
            self.queue.finish()

    def seconds_of(self, work: Callable[[], None]) -> float:
        """The sum of the kernels' own times, without the gaps in which Python launches them."""
        self.timing.events = events = list[Any]()
        try:
            work()
        finally:
            self.timing.events = None
        self.sync()
        with self._doing("read its clock"):
            return float(sum(each.profile.end - each.profile.start for each in events)) / 1e9


class _Memory(CachedMemory[tuple[int, Any]]):
    def __init__(self, device: OpenCLDevice, size: int) -> None:
        super().__init__(device.allocator, size)
        self._device = device
        self.address, self.buffer = self.block

    def upload(self, data: Bytes) -> None:
        if self.size:
            self._device.copy(self.buffer, data, is_blocking=True)

    def download(self, into: Bytes) -> None:
        if self.size:
            self._device.copy(into, self.buffer, is_blocking=True)

    def copy_from(self, other: _Memory) -> None:
        if self.size:
            self._device.copy(self.buffer, other.buffer, byte_count=self.size)


class _Launcher:
    def __init__(self, device: OpenCLDevice, kernel: DeviceKernel, compiled: Any) -> None:
        self._device, self._kernel, self._compiled = device, kernel, compiled
        # Scalars pass as their bits. Unless it knows their types, pyopencl takes 40 µs for each.
        scalars = [np.dtype(f"uint{8 * var.dtype.bytes}") for var in kernel.scalars]
        local_memory = [None] * (kernel.dynamic_offsets is not None)
        compiled.set_scalar_arg_dtypes([*[None] * len(kernel.buffers), *scalars, *local_memory])
        # The arguments are state of the compiled kernel, until it is in the queue.
        self._lock = threading.Lock()

    def __call__(
        self, shape: LaunchShape, buffers: Sequence[Any], scalars: Sequence[np.generic]
    ) -> None:
        cl = self._device.cl
        arguments = [each.buffer for each in buffers]
        arguments += [int.from_bytes(each.tobytes(), sys.byteorder) for each in scalars]
        if self._kernel.dynamic_offsets is not None:
            arguments.append(cl.LocalMemory(max(shape.dynamic_shared_bytes, VECTOR_BYTES)))
        (blocks_x, blocks_y, blocks_z), (x, y, z) = shape.grid, shape.block
        threads = blocks_x * x, blocks_y * y, blocks_z * z
        try:
            queue = self._device.queue
            with self._lock:
                event = self._compiled(queue, threads, shape.block, *arguments)
        except cl.Error as error:
            codes = cl.status_code
            is_too_large = error.code in (codes.INVALID_WORK_GROUP_SIZE, codes.OUT_OF_RESOURCES)
            raise self._device.failure(
                f"launch {describe_launch(self._kernel, shape)}",
                error,
                FEWER_RESOURCES if is_too_large else None,
            ) from None
        if (events := getattr(self._device.timing, "events", None)) is not None:
            events.append(event)
