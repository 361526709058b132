"""Initialises the CUDA driver through cuda-bindings, and checks the status of every call."""

import ctypes
import functools
import importlib
from typing import Any

from treadle.codegen.library.cuda import API_VERSION, LEGACY_STREAMS
from treadle.codegen.nvrtc import INSTALL
from treadle.errors import AllocationError, DeviceError, TreadleError
from treadle.runtime.backend import FEWER_RESOURCES, DeviceTaken, Unavailable
from treadle.runtime.forks import ForkGuard

_AFTER_A_FAULT = (
    "a kernel that was launched earlier went wrong, and this process cannot use the GPU again; "
    "treadle.simulator() shows which access is at fault"
)
_HINTS = {
    "CUDA_ERROR_ILLEGAL_ADDRESS": _AFTER_A_FAULT,
    "CUDA_ERROR_MISALIGNED_ADDRESS": _AFTER_A_FAULT,
    "CUDA_ERROR_LAUNCH_FAILED": _AFTER_A_FAULT,
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": FEWER_RESOURCES,
    "CUDA_ERROR_LAUNCH_TIMEOUT": "a GPU that drives a display stops long kernels; do less in each",
    "CUDA_ERROR_NO_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED": "a CUDA graph is being captured, and cannot hold a "
    "wait: .sync(), checked=True and JAX's arrays all need one",
}
_TAKEN = (
    "its compute mode admits one process, or none: end the one that has it, which may be this "
    "one's parent, or run nvidia-smi --compute-mode=DEFAULT"
)


class Driver:
    """`api` is the module `cuda.bindings.driver`."""

    def __init__(self, api: Any) -> None:
        self.api = api
        try:
            (status,) = api.cuInit(0)
            # cuda-bindings has loaded it by now.
            self._find = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
        except (AttributeError, OSError, RuntimeError) as error:
            raise Unavailable(
                "no NVIDIA driver for CUDA 12 or later was found (libcuda.so.1)"
            ) from error
        if status:
            raise self.failure("cuInit", status)
        self.guard = ForkGuard("CUDA")
        present, self.toolkit = self.call("cuDriverGetVersion"), api.CUDA_VERSION // 1000
        self.version = f"{present // 1000}.{present % 1000 // 10}"
        # A driver runs the cubins of any NVRTC whose major version is at most its own.
        if present // 1000 < self.toolkit:
            raise Unavailable(
                f"the NVIDIA driver is for CUDA {self.version}, and cuda-bindings is for CUDA "
                f"{self.toolkit}",
                'run pip install ".[cuda12]" in a clone of Treadle, or update the driver',
            )

    def call(self, name: str, *args: Any) -> Any:
        """What a function of the driver gives besides its status, if anything."""
        self.guard.check()
        try:
            results = getattr(self.api, name)(*args)
        except (RuntimeError, ValueError) as error:
            # The driver lacks the function, or gave a status that cuda-bindings does not know.
            raise DeviceError(f"the CUDA driver's {name} failed: {error}") from error
        if results[0]:
            raise self.failure(name, results[0])
        return results[-1]

    def address(self, name: str) -> int:
        """That of a function, with the signature that it has in CUDA 12.0."""
        found, flags = ctypes.c_void_p(), ctypes.c_uint64(LEGACY_STREAMS)
        self._find(name.encode(), ctypes.byref(found), API_VERSION, flags, None)
        if not found.value:
            raise DeviceError(f"the CUDA driver lacks {name}", hint="update the driver")
        return found.value

    def call_in_c(self, name: str, *args: Any) -> None:
        """For a function of which cuda-bindings asks for a version that early drivers lack."""
        self.guard.check()
        function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(args))
        if status := function(self.address(name))(*args):
            raise self.failure(name, status)

    def failure(self, function: str, number: int) -> TreadleError:
        try:
            status = self.api.CUresult(number)
        except ValueError:
            return DeviceError(f"the CUDA driver's {function} failed with the status {number}")
        name = self._words(self.api.cuGetErrorName, status) or status.name
        text = self._words(self.api.cuGetErrorString, status) or f"status {int(status)}"
        message = f"the CUDA driver's {function} failed with {name} ({text})"
        if function.startswith("cuMemAlloc") and name == "CUDA_ERROR_OUT_OF_MEMORY":
            return AllocationError(message)
        if name == "CUDA_ERROR_DEVICE_UNAVAILABLE":
            return DeviceTaken(message, hint=_TAKEN)
        return DeviceError(message, hint=_HINTS.get(name))

    @staticmethod
    def _words(function: Any, status: Any) -> str:
        failed, words = function(status)
        return "" if failed or not words else str(words.decode(errors="replace"))


@functools.cache
def driver() -> Driver:
    try:
        api = importlib.import_module("cuda.bindings.driver")
    except ImportError as error:
        raise Unavailable(f"cuda-bindings cannot be imported ({error})", INSTALL) from error
    return Driver(api)
