"""The CUDA backend: a GPU's memory, modules and launches.

All work goes to a GPU's primary context, which is the context that PyTorch and the CUDA runtime
use too, and to the stream that the caller is using there.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.codegen import nvrtc
from treadle.codegen.device_code import DeviceCode
from treadle.errors import DeviceError
from treadle.ir.kernel import DeviceKernel
from treadle.runtime.backend import (
    Backend,
    Bytes,
    Launcher,
    LaunchShape,
    Memory,
    Properties,
    Unavailable,
    describe_launch,
)
from treadle.runtime.caching_allocator import CachedMemory, CachingAllocator, FinalisedMemory
from treadle.runtime.cuda_driver import Driver, driver
from treadle.runtime.cuda_streams import Owner, Streams
from treadle.runtime.libraries import LEGACY_STREAM, current_streams

# NVRTC 13 compiles for nothing older.
_OLDEST_CAPABILITY = (7, 5)
_LONGEST_NAME = 256
# Libraries give an empty array no address, and a `Memory` must have one.
_NOWHERE = 256


def open_device(index: int) -> Backend:
    driver().guard.check()
    return _gpu(index)


@functools.cache
def _gpu(index: int) -> CudaBackend:
    count = driver().call("cuDeviceGetCount")
    if not 0 <= index < count:
        raise Unavailable(
            f"there is no such GPU, as the driver sees {count}",
            "GPUs are numbered from 0, among those in CUDA_VISIBLE_DEVICES",
        )
    return CudaBackend(driver(), index)


def arch_for(wanted: str | None, major: int, minor: int) -> str:
    """`wanted`, if a GPU of this compute capability runs its cubins, or else the GPU's own."""
    if match := re.fullmatch(r"sm_([0-9]+)([0-9])([af]?)", wanted or ""):
        # Cubins are portable only between desktop GPUs, and those with an "a" not at all.
        is_embedded = (8, 7) in ((major, minor), (int(match[1]), int(match[2])))
        is_portable = match[3] != "a" and not is_embedded
        fits = int(match[2]) <= minor if is_portable else int(match[2]) == minor
        if int(match[1]) == major and fits:
            return match[0]
    return f"sm_{major}{minor}"


class CudaBackend(Backend):
    target_kind = "cuda"

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self._device = driver, driver.call("cuDeviceGet", index)
        raw_name = driver.call("cuDeviceGetName", _LONGEST_NAME, self._device)
        name = raw_name.partition(b"\0")[0].decode(errors="replace")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        if (major, minor) < _OLDEST_CAPABILITY:
            raise Unavailable(
                f"{name} has compute capability {major}.{minor}, which NVRTC no longer supports",
                "treadle.opencl() can use this GPU",
            )
        self._capability = major, minor
        x, y, z = (self._attribute(f"MAX_BLOCK_DIM_{axis}") for axis in "XYZ")
        self.properties = Properties(
            name=name,
            max_threads_per_block=self._attribute("MAX_THREADS_PER_BLOCK"),
            max_thread_dimensions=(x, y, z),
            max_shared_memory_per_block=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            warp_size=self._attribute("WARP_SIZE"),
            compute_version=f"{major}.{minor}",
        )
        capacity = driver.call("cuDeviceTotalMem", self._device)
        self.allocator = CachingAllocator(capacity, self._obtain, self._discard, driver.guard)
        self._index, self.streams = index, Streams(self.call, driver.api)
        self._has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self._context: Any = None
        self._pool: Any = None
        self._starting = threading.RLock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.call("cuDeviceGetAttribute", attribute, self._device))

    def call(self, name: str, *args: Any) -> Any:
        """Call the driver in the GPU's context, and leave this thread's context as it was."""
        call = self.driver.call
        if self._context is None:
            # On first use, since a context takes hundreds of megabytes. It is never released.
            with self._starting:
                if self._context is None:
                    self._context = call("cuDevicePrimaryCtxRetain", self._device)
        call("cuCtxPushCurrent", self._context)
        try:
            result = call(name, *args)
        except BaseException:
            # The first error says more than any that follows from it.
            self.driver.api.cuCtxPopCurrent()
            raise
        call("cuCtxPopCurrent")
        return result

    def _obtain(self, size: int) -> int:
        return int(self.call("cuMemAlloc", size))

    def _discard(self, addresses: Sequence[int]) -> None:
        # The driver does not promise that freeing waits for the kernels that use the memory.
        self.call("cuStreamSynchronize", LEGACY_STREAM)
        for address in addresses:
            self.call("cuMemFree", address)

    def allocate(self, size: int) -> Memory:
        is_default = self.streams.current == LEGACY_STREAM
        return _DefaultStreamMemory(self, size) if is_default else _StreamMemory(self, size)

    def allocate_report(self, size: int) -> Memory:
        return _Mapped(self, size)

    def obtain_on_stream(self, size: int) -> int:
        """The driver itself reuses such memory safely between streams, and in captured graphs."""
        with self._starting:
            self._pool = self._pool or self._new_pool()
        request = "cuMemAllocFromPoolAsync", max(size, 1), self._pool, self.streams.current
        return self.allocator.retrying(lambda: int(self.call(*request)))

    def _new_pool(self) -> Any:
        """The GPU's default pool would release all its spare memory at every synchronisation."""
        api = self.driver.api
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self._index
        pool = self.call("cuMemPoolCreate", properties)
        kept = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self.call("cuMemPoolSetAttribute", pool, kept, api.cuuint64_t(self.allocator.budget))
        return pool

    def ordered(
        self, streams: Sequence[int] = (), uses_own: bool = True, waits: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        streams = [*streams, *(current_streams(self._index) if uses_own else ())]
        # Without pools, only the default stream can have temporaries.
        return self.streams.on(streams[0] if self._has_pools else LEGACY_STREAM, streams, waits)

    def hand_over(self, stream: int | None) -> None:
        """Make a stream wait for all work on Treadle's arrays. None means the caller's own."""
        ours = [self.streams.current, *current_streams(self._index)]
        for receiver in dict.fromkeys(ours if stream is None else [stream]):
            for each in dict.fromkeys(ours):
                self.streams.order(each, receiver)

    def after_all_work(self, action: Callable[..., None], *args: object) -> None:
        self.call("cuCtxSynchronize")
        action(*args)

    def load(self, code: DeviceCode) -> Sequence[Launcher]:
        arch = arch_for(code.target.attrs.get("arch"), *self._capability)
        # A module from a file brings cubins, and with one that suits the GPU it needs no NVRTC.
        suitable = [each for each in code.cubins if arch_for(each, *self._capability) == each]
        saved = code.cubins.get(arch) or (code.cubins[max(suitable)] if suitable else None)
        module = _Module(self, saved or nvrtc.compile_cuda(code.source, arch).cubin)
        return [
            _Launcher(self, module, kernel, symbol)
            for kernel, symbol in zip(code.kernels, code.symbols, strict=True)
        ]

    def sync(self) -> None:
        self.call("cuCtxSynchronize")
        self.allocator.report()


class CudaMemory(FinalisedMemory):
    _gpu: CudaBackend
    _is_lent = False

    def _queue(self, copy: str, target: int, source: int) -> None:
        self._gpu.call(copy, target, source, self.size, self._gpu.streams.current)

    def upload(self, data: Bytes) -> None:
        if self.size:
            self._queue("cuMemcpyHtoDAsync", self.address, data.ctypes.data)
            self._gpu.streams.wait()

    def download(self, into: Bytes) -> None:
        if self.size:
            self._queue("cuMemcpyDtoHAsync", into.ctypes.data, self.address)
            self._gpu.streams.wait()

    def copy_from(self, other: CudaMemory) -> None:
        if self.size:
            self._queue("cuMemcpyDtoDAsync", self.address, other.address)

    def lend(self) -> None:
        """Mark it as exported. Any stream may use it now, so freeing must wait for the GPU."""
        if not self._is_lent and self._finaliser.detach():
            self._is_lent = True
            self._end_with(self._gpu.allocator, self._gpu.after_all_work, *self._ending)


class _DefaultStreamMemory(CudaMemory, CachedMemory[int]):
    def __init__(self, gpu: CudaBackend, size: int) -> None:
        super().__init__(gpu.allocator, size)
        self._gpu, self.address = gpu, self.block


def _free_on_stream(gpu: CudaBackend, address: int, owner: Owner) -> None:
    gpu.call("cuMemFreeAsync", address, owner.stream)


class _StreamMemory(CudaMemory):
    def __init__(self, gpu: CudaBackend, size: int) -> None:
        self._gpu, self.size, self.address = gpu, size, gpu.obtain_on_stream(size)
        owner = Owner(gpu.streams.current)
        self._end_with(gpu.allocator, _free_on_stream, gpu, self.address, owner)
        gpu.streams.hold(self, owner)


class _Mapped(FinalisedMemory):
    """Page-locked host memory, which kernels on any stream reach at the same address."""

    host_view: Bytes

    def __init__(self, gpu: CudaBackend, size: int) -> None:
        self._gpu, self.size, self.address = gpu, size, int(gpu.call("cuMemAllocHost", size))
        self._end_with(gpu.allocator, gpu.after_all_work, gpu.call, "cuMemFreeHost", self.address)
        self.host_view = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.host_view[:] = 0

    def upload(self, data: Bytes) -> None:
        self._gpu.after_all_work(np.copyto, self.host_view, data)

    def download(self, into: Bytes) -> None:
        self._gpu.after_all_work(np.copyto, into, self.host_view)

    def copy_from(self, other: Memory) -> None:
        other.download(self.host_view)


def _return_to_owner(gpu: CudaBackend, owner: object, waits: bool) -> None:
    """Once `owner` is dropped, its library may use the memory for something else, on any stream."""
    if waits:
        gpu.call("cuStreamSynchronize", LEGACY_STREAM)


class BorrowedMemory(CudaMemory):
    """Another library's memory, which is valid for as long as `owner` lives."""

    is_borrowed = True

    def __init__(self, gpu: CudaBackend, span: range, owner: object, outlives_call: bool) -> None:
        self._gpu, self.size, self.address = gpu, len(span), span.start if span else _NOWHERE
        self._end_with(gpu.allocator, _return_to_owner, gpu, owner, outlives_call)


class _Module:
    """A cubin on a GPU, which is unloaded with this object."""

    def __init__(self, gpu: CudaBackend, cubin: bytes) -> None:
        self.handle = gpu.call("cuModuleLoadData", cubin)
        unload = gpu.after_all_work, gpu.call, "cuModuleUnload", self.handle
        weakref.finalize(self, gpu.allocator.finalise, *unload).atexit = False


class _Launcher:
    def __init__(
        self, gpu: CudaBackend, module: _Module, kernel: DeviceKernel, symbol: str
    ) -> None:
        self._gpu, self._module, self._kernel = gpu, module, kernel
        self._function = gpu.call("cuModuleGetFunction", module.handle, symbol.encode())
        if kernel.dynamic_offsets is not None:
            self._allow_all_shared_memory()
        # A word for each parameter, and then the pointers to those words that the driver takes.
        self._count = len(kernel.buffers) + len(kernel.scalars)
        layout = f"{len(kernel.buffers)}Q{'8s' * len(kernel.scalars)}{self._count}Q"
        self._pack = struct.Struct(layout).pack_into
        self._words = ctypes.c_uint64 * (2 * self._count)

    def _allow_all_shared_memory(self) -> None:
        """A launch gets more than 48 KB only if its function has opted in."""
        gpu, names = self._gpu, self._gpu.driver.api.CUfunction_attribute
        static = gpu.call(
            "cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function
        )
        most = gpu.properties.max_shared_memory_per_block - static
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        gpu.call("cuFuncSetAttribute", self._function, limit, most)

    def __call__(
        self, shape: LaunchShape, buffers: Sequence[Memory], scalars: Sequence[np.generic]
    ) -> None:
        words = self._words()
        start = ctypes.addressof(words)
        pointers = start + 8 * self._count
        values = [each.address for each in buffers], [each.tobytes() for each in scalars]
        self._pack(words, 0, *values[0], *values[1], *range(start, pointers, 8))
        sizes = *shape.grid, *shape.block, shape.dynamic_shared_bytes
        try:
            stream = self._gpu.streams.current
            self._gpu.call("cuLaunchKernel", self._function, *sizes, stream, pointers, 0)
        except DeviceError as error:
            raise DeviceError(
                f"cannot launch {describe_launch(self._kernel, shape)}: {error.message}",
                hint=error.hint,
            ) from None
