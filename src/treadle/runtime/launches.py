"""Loading a module's kernels on a device, and checking each launch against that device."""

import functools
import math
import os
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.llvm.host import SHAPE_WORDS
from treadle.errors import LimitError
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES
from treadle.runtime.backend import Backend, Launcher, LaunchShape
from treadle.runtime.device import SIMULATOR, Device, backend_of
from treadle.target import Target

# The shape, the addresses of the buffers, and the scalars.
Decoded = tuple[LaunchShape, tuple[int, ...], tuple[np.generic, ...]]

_REMEMBERED_LAUNCHES = 16


class LoadedKernel(NamedTuple):
    launcher: Launcher
    # Refuses the first `SHAPE_WORDS` words of a launch that is too large.
    check: Callable[[Sequence[int]], None]
    # Reads and checks the words that the host code passes.
    decode: Callable[[bytes], Decoded]


class LoadedKernels:
    """The kernels of one module, loaded on each device when they are first needed there."""

    def __init__(self, code: DeviceCode) -> None:
        self.code = code
        self._loaded: dict[Backend, list[LoadedKernel]] = {}
        # By process, since a forked child may inherit a lock that nobody will release.
        self._locks: dict[int, threading.Lock] = {}

    def on(self, device: Device, backend: Backend) -> Sequence[LoadedKernel]:
        if backend not in self._loaded:
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if backend not in self._loaded:
                    self._loaded[backend] = self._load(device, backend)
        return self._loaded[backend]

    def _load(self, device: Device, backend: Backend) -> list[LoadedKernel]:
        kernels = self.code.kernels
        launchers = backend.load(self.code) if kernels else ()
        remember = functools.lru_cache(_REMEMBERED_LAUNCHES)
        decoders = (_Decoder(kernel, device, self.code.target) for kernel in kernels)
        return [
            LoadedKernel(launcher, decoder.check, remember(decoder.decode))
            for decoder, launcher in zip(decoders, launchers, strict=True)
        ]


class _Decoder:
    def __init__(self, kernel: DeviceKernel, device: Device, target: Target) -> None:
        gpu, limits = target.gpu, backend_of(device).properties
        if device.device_type == SIMULATOR and "arch" in target.attrs:
            # It stands in for the GPU that the module was built for.
            limits = replace(limits, max_shared_memory_per_block=gpu.shared_bytes)
        self._kernel, self._device = kernel, device
        self._properties, self._grid_limits = limits, gpu.grid_limits
        self._head = struct.Struct(f"{SHAPE_WORDS}q{len(kernel.buffers)}Q")

    def decode(self, words: bytes) -> Decoded:
        head = self._head.unpack_from(words)
        grid, block, shared_bytes = head[0:3], head[3:6], max(head[6], 0)
        self.check(head)
        scalars = tuple(
            np.frombuffer(words, var.dtype.numpy, 1, self._head.size + 8 * position)[0]
            for position, var in enumerate(self._kernel.scalars)
        )
        is_dynamic = self._kernel.dynamic_offsets is not None
        return LaunchShape(grid, block, shared_bytes * is_dynamic), head[SHAPE_WORDS:], scalars

    def check(self, words: Sequence[int]) -> None:
        limits, grid, block, shared_bytes = self._properties, words[0:3], words[3:6], words[6]
        fewer = "split the loop by a constant factor, and bind only the inner part to threadIdx"
        if math.prod(block) > limits.max_threads_per_block:
            need = f"{math.prod(block):,} threads in a block ({' x '.join(map(str, block))})"
            raise self._too_large(need, limits.max_threads_per_block, fewer)
        for axis, extent, most in zip(
            THREAD_AXES, block, limits.max_thread_dimensions, strict=True
        ):
            if extent > most:
                raise self._too_large(f"{extent:,} threads along {axis}", most, fewer)
        for axis, extent, most in zip(BLOCK_AXES, grid, self._grid_limits, strict=True):
            if extent > most:
                hint = f"split the loop, and bind only a part to {axis}"
                raise self._too_large(f"{extent:,} blocks along {axis}", most, hint)
        if shared_bytes > limits.max_shared_memory_per_block:
            names = ", ".join(buffer.name for buffer in self._kernel.shared)
            raise self._too_large(
                f"{shared_bytes:,} bytes of shared memory for {names}",
                limits.max_shared_memory_per_block,
                "split a loop by a constant factor, and compute_at the shared stages inside it",
            )

    def _too_large(self, need: str, most: int, hint: str) -> LimitError:
        return LimitError(
            f"{self._kernel.stage} (declared at {self._kernel.source}) needs {need}, but "
            f"{self._device} allows {most:,}",
            hint=hint,
        )
