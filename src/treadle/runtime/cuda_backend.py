"""CUDA cards.

All work goes to the legacy default stream of a card's primary context, which is the context that
PyTorch and the CUDA runtime use too.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import threading
import weakref
from collections.abc import Sequence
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
from treadle.runtime.cuda_driver import Driver, driver
from treadle.runtime.recycling import RecycledMemory, Recycler

# NVRTC 13 compiles for nothing older.
_OLDEST_CAPABILITY = (7, 5)
_LONGEST_NAME = 256


def open_card(index: int) -> Backend:
    driver().guard.check()
    return _card(index)


@functools.cache
def _card(index: int) -> Card:
    count = driver().call("cuDeviceGetCount")
    if not 0 <= index < count:
        raise Unavailable(
            f"there is no such card, as the driver sees {count}",
            "cards are numbered from 0, among those in CUDA_VISIBLE_DEVICES",
        )
    return Card(driver(), index)


def arch_for(wanted: str | None, major: int, minor: int) -> str:
    """`wanted`, if a card of this compute capability runs its cubins, or else the card's own."""
    if match := re.fullmatch(r"sm_([0-9]+)([0-9])([af]?)", wanted or ""):
        # Cubins move only between desktop cards, and those with an "a" not at all.
        is_embedded = (8, 7) in ((major, minor), (int(match[1]), int(match[2])))
        is_portable = match[3] != "a" and not is_embedded
        fits = int(match[2]) <= minor if is_portable else int(match[2]) == minor
        if int(match[1]) == major and fits:
            return match[0]
    return f"sm_{major}{minor}"


class Card(Backend):
    target_kind = "cuda"

    def __init__(self, driver: Driver, index: int) -> None:
        self.driver, self._device = driver, driver.call("cuDeviceGet", index)
        raw_name = driver.call("cuDeviceGetName", _LONGEST_NAME, self._device)
        name = raw_name.partition(b"\0")[0].decode(errors="replace")
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        if (major, minor) < _OLDEST_CAPABILITY:
            raise Unavailable(
                f"{name} has compute capability {major}.{minor}, which NVRTC no longer supports",
                "treadle.opencl() can use this card",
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
        self.recycler = Recycler(capacity, self._obtain, self._discard, driver.guard)
        self.stream = driver.api.CUstream(driver.api.CU_STREAM_LEGACY)
        self._context: Any = None
        self._starting = threading.RLock()

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.driver.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.driver.call("cuDeviceGetAttribute", attribute, self._device))

    def call(self, name: str, *args: Any) -> Any:
        """Call the driver in the card's context, and leave this thread's context as it was."""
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
        self.call("cuStreamSynchronize", self.stream)
        for address in addresses:
            self.call("cuMemFree", address)

    def allocate(self, size: int) -> Memory:
        return _Memory(self, size)

    def load(self, code: DeviceCode) -> Sequence[Launcher]:
        arch = arch_for(code.target.attrs.get("arch"), *self._capability)
        module = _Module(self, nvrtc.compile_cuda(code.source, arch).cubin)
        return [
            _Launcher(self, module, kernel, symbol)
            for kernel, symbol in zip(code.kernels, code.symbols, strict=True)
        ]

    def unload(self, module: Any) -> None:
        self.call("cuStreamSynchronize", self.stream)
        self.call("cuModuleUnload", module)

    def sync(self) -> None:
        self.call("cuCtxSynchronize")
        self.recycler.report()


class _Memory(RecycledMemory[int]):
    def __init__(self, card: Card, size: int) -> None:
        super().__init__(card.recycler, size)
        self._card, self.address = card, self.block

    def upload(self, data: Bytes) -> None:
        if self.size:
            self._card.call("cuMemcpyHtoD", self.address, data.ctypes.data, self.size)

    def download(self, into: Bytes) -> None:
        if self.size:
            self._card.call("cuMemcpyDtoH", into.ctypes.data, self.address, self.size)

    def copy_from(self, other: _Memory) -> None:
        if self.size:
            self._card.call("cuMemcpyDtoD", self.address, other.address, self.size)


class _Module:
    """A cubin on a card, which is unloaded with this object."""

    def __init__(self, card: Card, cubin: bytes) -> None:
        self.handle = card.call("cuModuleLoadData", cubin)
        weakref.finalize(self, card.recycler.finalise, card.unload, self.handle).atexit = False


class _Launcher:
    def __init__(self, card: Card, module: _Module, kernel: DeviceKernel, symbol: str) -> None:
        self._card, self._module, self._kernel = card, module, kernel
        self._function = card.call("cuModuleGetFunction", module.handle, symbol.encode())
        if kernel.dynamic_offsets is not None:
            self._allow_all_shared_memory()
        # A word for each parameter, and then the pointers to those words that the driver takes.
        self._count = len(kernel.buffers) + len(kernel.scalars)
        layout = f"{len(kernel.buffers)}Q{'8s' * len(kernel.scalars)}{self._count}Q"
        self._pack, self._words = (
            struct.Struct(layout).pack_into,
            ctypes.c_uint64 * (2 * self._count),
        )

    def _allow_all_shared_memory(self) -> None:
        """A launch gets more than 48 KB only if its function has opted in."""
        card, names = self._card, self._card.driver.api.CUfunction_attribute
        static = card.call(
            "cuFuncGetAttribute", names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self._function
        )
        most = card.properties.max_shared_memory_per_block - static
        limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        card.call("cuFuncSetAttribute", self._function, limit, most)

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
            self._card.call(
                "cuLaunchKernel", self._function, *sizes, self._card.stream, pointers, 0
            )
        except DeviceError as error:
            raise DeviceError(
                f"cannot launch {describe_launch(self._kernel, shape)}: {error.message}",
                hint=error.hint,
            ) from None
