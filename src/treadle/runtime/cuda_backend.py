"""The CUDA backend: a GPU's memory, modules and launches.

All work goes to a GPU's primary context, which is the context that PyTorch and the CUDA runtime
use too, and to the stream that the caller is using there.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from treadle.codegen import nvrtc
from treadle.codegen.device_code import DeviceCode
from treadle.errors import AllocationError, DeviceError
from treadle.runtime.backend import Backend, Bytes, Memory, Properties, Unavailable
from treadle.runtime.caching_allocator import CachedMemory, CachingAllocator, FinalisedMemory
from treadle.runtime.cuda_context import Context
from treadle.runtime.cuda_driver import Driver, driver
from treadle.runtime.cuda_launch import CudaLauncher, NativeGpu
from treadle.runtime.cuda_lifetimes import Backlog, Graphs
from treadle.runtime.cuda_streams import Owner, Streams
from treadle.runtime.cuda_timing import Stopwatch
from treadle.runtime.execution_engine import keep_forever
from treadle.runtime.libraries import LEGACY_STREAM, current_streams

# The kernels need Volta's shuffles and atomics, and NVRTC 13 compiles for nothing before Turing.
_OLDEST_CAPABILITY, _OLDEST_IN_CUDA_13 = (7, 0), (7, 5)
_EXCLUSIVE_PROCESS = 3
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
        if (major, minor) < (_OLDEST_CAPABILITY if driver.toolkit < 13 else _OLDEST_IN_CUDA_13):
            older = 'pip install ".[cuda12]" does, and ' * ((major, minor) >= _OLDEST_CAPABILITY)
            raise Unavailable(
                f"{name} has compute capability {major}.{minor}, which Treadle does not support "
                f"with CUDA {driver.toolkit}",
                f"{older}treadle.opencl() can use this GPU",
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
            is_exclusive=self._attribute("COMPUTE_MODE") == _EXCLUSIVE_PROCESS,
        )
        capacity = driver.call("cuDeviceTotalMem", self._device)
        self.allocator = CachingAllocator(capacity, self._obtain, self._discard, driver.guard)
        self._index, self.context = index, Context(driver, self._device)
        self.call, self.streams = self.context.call, Streams(self.context)
        self.backlog = Backlog(self.context, self.allocator.budget)
        self._graphs = Graphs(self.context)
        self.has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        self._native: NativeGpu | None = None
        self._starting = threading.RLock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.call("cuDeviceGetAttribute", attribute, self._device))

    @property
    def native(self) -> NativeGpu:
        with self._starting:
            if self._native is None:
                with self.context.beside_captures():
                    pool = int(self._new_pool()) if self.has_pools else 0
                make_room = functools.partial(self.allocator.finalise, self._make_room)
                self._native = NativeGpu(self.context, pool, make_room)
            return self._native

    def _is_capturing(self) -> bool:
        """Whether this thread is capturing a graph, or any capture rules out the default stream."""
        try:
            self.call("cuStreamIsCapturing", LEGACY_STREAM)
        except DeviceError as error:
            if "STREAM_CAPTURE_IMPLICIT" in error.message:
                return True
            raise
        ours = self.streams.current, *current_streams(self._index)
        return any(map(self.streams.is_capturing, ours))

    def _settle(self) -> bool:
        """Do the frees that are waiting, if there are any and that ruins no capture."""
        self._graphs.drop_released()
        if is_done := bool(self.backlog) and not self._is_capturing():
            self.backlog.settle()
        return is_done

    def limit_backlog(self) -> None:
        """A program may never wait, so each new array or module bounds what has been dropped."""
        if self.backlog and self.backlog.is_long:
            self._settle()

    def _make_room(self) -> None:
        self._settle()
        self.allocator.trim()

    def _allocated(self, name: str, *args: Any) -> int:
        with self.context.beside_captures():
            try:
                return int(self.call(name, *args))
            except AllocationError:
                if not self._settle():
                    raise
            return int(self.call(name, *args))

    def _obtain(self, size: int) -> int:
        return self._allocated("cuMemAlloc", size)

    def after_default_stream(self, size: int, action: Callable[..., None], *args: object) -> None:
        """Free `size` bytes once the default stream has done its work."""
        if self._is_capturing():
            self.backlog.add(size, action, *args)
            return
        with self.context.beside_captures():
            self.call("cuStreamSynchronize", LEGACY_STREAM)
            action(*args)

    def _discard(self, addresses: Sequence[int]) -> None:
        def free() -> None:
            for address in addresses:
                self.call("cuMemFree", address)

        # The driver does not promise that freeing waits for the kernels that use the memory. The
        # allocator discards only when it holds too much, so this counts as more than its budget.
        self.after_default_stream(self.allocator.budget + 1, free)

    def allocate(self, size: int) -> Memory:
        self.limit_backlog()
        is_default = self.streams.current == LEGACY_STREAM
        return _DefaultStreamMemory(self, size) if is_default else _StreamMemory(self, size)

    def allocate_report(self, size: int) -> Memory:
        return _Mapped(self, self._allocated("cuMemAllocHost", size), size)

    def obtain_on_stream(self, size: int) -> int:
        """The driver itself reuses such memory safely between streams, and in captured graphs."""
        request = max(size, 1), self.native.record.pool, self.streams.current
        return self.allocator.retrying(lambda: self._allocated("cuMemAllocFromPoolAsync", *request))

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
        captured = list(filter(self.streams.is_capturing, dict.fromkeys(streams)))
        if self.has_pools:
            return self.streams.on([*captured, *streams][0], streams, waits)
        # Without pools, only the default stream can have temporaries.
        if captured:
            raise DeviceError(
                f"{self.properties.name} has no stream-ordered memory pools, so a CUDA graph "
                "cannot capture Treadle's work on it",
                hint="make the call outside the capture",
            )
        return self.streams.on(LEGACY_STREAM, streams, waits)

    def keep_for_graph(self, things: Iterable[object]) -> None:
        if self.streams.is_capturing(self.streams.current):
            self._graphs.hold(self.streams.current, things)

    def seconds_of(self, work: Callable[[], None]) -> float:
        with contextlib.ExitStack() as cleanup:
            return Stopwatch(self.context, self.streams.current, cleanup).around(work)

    def hand_over(self, stream: int | None) -> None:
        """Make a stream wait for all work on Treadle's arrays. None means the caller's own."""
        ours = [self.streams.current, *current_streams(self._index)]
        for receiver in dict.fromkeys(ours if stream is None else [stream]):
            for each in dict.fromkeys(ours):
                self.streams.order(each, receiver)

    def load(self, code: DeviceCode) -> Sequence[CudaLauncher]:
        arch = arch_for(code.target.attrs.get("arch"), *self._capability)
        # A module from a file brings cubins, and with one that suits the GPU it needs no NVRTC.
        suitable = [each for each in code.cubins if arch_for(each, *self._capability) == each]
        saved = code.cubins.get(arch) or (code.cubins[max(suitable)] if suitable else None)
        cubin = saved or nvrtc.compile_cuda(code.source, arch).cubin
        self.limit_backlog()
        launchers = []
        with self.context.beside_captures():
            module = _Module(self, cubin)
            for kernel, symbol in zip(code.kernels, code.symbols, strict=True):
                function = self.call("cuModuleGetFunction", module.handle, symbol.encode())
                if kernel.dynamic_offsets is not None:
                    self._allow_all_shared_memory(function)
                parts = module, int(function), kernel, lambda: self.streams.current
                launchers.append(CudaLauncher(self.native, *parts))
        return launchers

    def _allow_all_shared_memory(self, function: Any) -> None:
        """A launch gets more than 48 KB only if its function has opted in."""
        names = self.driver.api.CUfunction_attribute
        static = self.call(
            "cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        most = self.properties.max_shared_memory_per_block - static
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, limit, most)

    def sync(self) -> None:
        self._graphs.drop_released()
        self.backlog.settle()
        self.allocator.report()


class CudaMemory(FinalisedMemory):
    _gpu: CudaBackend
    _is_lent = False

    def _queue(self, copy: str, target: int, source: int) -> None:
        self._gpu.call(copy, target, source, self.size, self._gpu.streams.current)

    def _refuse_capture(self) -> None:
        if self._gpu.streams.is_capturing(self._gpu.streams.current):
            raise DeviceError(
                "a CUDA graph is being captured, and cannot hold a copy to or from the host",
                hint="copy before the capture, or after a replay",
            )

    def upload(self, data: Bytes) -> None:
        if self.size:
            self._refuse_capture()
            self._queue("cuMemcpyHtoDAsync", self.address, data.ctypes.data)
            self._gpu.streams.wait()

    def download(self, into: Bytes) -> None:
        if self.size:
            self._refuse_capture()
            self._queue("cuMemcpyDtoHAsync", into.ctypes.data, self.address)
            self._gpu.streams.wait()

    def copy_from(self, other: CudaMemory) -> None:
        if self.size:
            self._queue("cuMemcpyDtoDAsync", self.address, other.address)

    def lend(self) -> None:
        """Mark it as exported. Any stream may use it now, so freeing must wait for the GPU."""
        if not self._is_lent and self._ending:
            self._is_lent = True
            self._end_with(self._gpu.allocator, self._gpu.backlog.add, self.size, *self._ending)


class _DefaultStreamMemory(CudaMemory, CachedMemory[int]):
    def __init__(self, gpu: CudaBackend, size: int) -> None:
        super().__init__(gpu.allocator, size)
        self._gpu, self.address = gpu, self.block


def _free_on_stream(gpu: CudaBackend, address: int, owner: Owner) -> None:
    gpu.call("cuMemFreeAsync", address, owner.stream)


class _StreamMemory(CudaMemory):
    is_lasting = False

    def __init__(self, gpu: CudaBackend, size: int) -> None:
        self._gpu, self.size, self.address = gpu, size, gpu.obtain_on_stream(size)
        self._owner = owner = Owner(gpu.streams.current)
        self._end_with(gpu.allocator, _free_on_stream, gpu, self.address, owner)
        gpu.streams.hold(self, owner)

    def lend(self) -> None:
        # Its stream may be gone by the time that it is freed.
        self._owner.stream = LEGACY_STREAM
        super().lend()


class _Mapped(FinalisedMemory):
    """Page-locked host memory, which kernels on any stream reach at the same address."""

    host_view: Bytes

    def __init__(self, gpu: CudaBackend, address: int, size: int) -> None:
        self._gpu, self.size, self.address = gpu, size, address
        self._end_with(gpu.allocator, gpu.backlog.add, size, gpu.call, "cuMemFreeHost", address)
        self.host_view = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))
        self.host_view[:] = 0

    def upload(self, data: Bytes) -> None:
        self._gpu.call("cuCtxSynchronize")
        self.host_view[:] = data

    def download(self, into: Bytes) -> None:
        self._gpu.call("cuCtxSynchronize")
        into[:] = self.host_view

    def copy_from(self, other: Memory) -> None:
        other.download(self.host_view)


# Held here, since the cycle collector would finalise an owner along with the memory that holds it.
_owners: dict[int, object] = {}
keep_forever(_owners)


def _return_to_owner(key: int) -> None:
    """Once the owner is dropped, its library may use the memory for anything, on any stream."""
    del _owners[key]


class BorrowedMemory(CudaMemory):
    """Another library's memory, which is valid for as long as `owner` lives."""

    is_borrowed = True

    def __init__(self, gpu: CudaBackend, span: range, owner: object, outlives_call: bool) -> None:
        self._gpu, self.size, self.address = gpu, len(span), span.start if span else _NOWHERE
        if outlives_call:
            gpu.limit_backlog()
        wait = (gpu.after_default_stream, self.size) if outlives_call else ()
        _owners[id(owner)] = owner
        self._end_with(gpu.allocator, *wait, _return_to_owner, id(owner))


class _Module:
    """A cubin on a GPU, which is unloaded at the first wait after this object has gone."""

    def __init__(self, gpu: CudaBackend, cubin: bytes) -> None:
        self.handle = gpu.call("cuModuleLoadData", cubin)
        unload = gpu.backlog.add, len(cubin), gpu.call, "cuModuleUnload", self.handle
        weakref.finalize(self, gpu.allocator.finalise, *unload).atexit = False
