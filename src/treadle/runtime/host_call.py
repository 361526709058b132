"""Running host code with a backend as its device, through `host_call.ll`."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle.errors import AllocationError
from treadle.runtime.backend import Backend, Memory
from treadle.runtime.jit import python_extension
from treadle.runtime.launches import LoadedKernel

Outcome = tuple[int, int] | None


@functools.cache
def _native() -> Callable[[int, bytes, object], Outcome]:
    source = Path(__file__).with_suffix(".ll").read_text(encoding="utf-8")
    types = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    return ctypes.PYFUNCTYPE(*types)(python_extension(source, "treadle_host_call"))


class _Context:
    """What the device table's functions call, during one call of the host code."""

    __slots__ = ("backend", "kernels", "memories")

    def __init__(
        self, backend: Backend, kernels: Sequence[LoadedKernel], memories: dict[int, Memory]
    ) -> None:
        self.backend, self.kernels, self.memories = backend, kernels, memories

    def allocate(self, size: int) -> int:
        try:
            memory = self.backend.allocate(size)
        except AllocationError:
            return 0  # The host code knows which temporary to blame.
        self.memories[memory.address] = memory
        return memory.address

    def free(self, address: int) -> None:
        self.memories.pop(address).release()

    def launch(self, number: int, words: bytes) -> None:
        launcher, decode = self.kernels[number]
        shape, addresses, scalars = decode(words)
        memories = self.memories
        launcher(shape, [memories[address] for address in addresses], scalars)


def call_host(
    address: int,
    tensors: bytes,
    memories: dict[int, Memory],
    backend: Backend,
    kernels: Sequence[LoadedKernel],
) -> Outcome:
    """Run the host code at `address` on DLTensors, whose memory is given by its address.

    Returns None or (status, detail). What the backend raises comes through.
    """
    context = _Context(backend, kernels, memories.copy())
    try:
        return _native()(address, tensors, context)
    finally:
        # A traceback would otherwise keep the temporaries.
        context.memories.clear()
