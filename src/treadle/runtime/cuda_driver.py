"""Initialises the CUDA driver through cuda-bindings, and checks the status of every call."""

import functools
import importlib
from typing import Any

from treadle.errors import AllocationError, DeviceError, TreadleError
from treadle.runtime.backend import FEWER_RESOURCES, Unavailable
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
}


class Driver:
    """`api` is the module `cuda.bindings.driver`."""

    def __init__(self, api: Any) -> None:
        self.api = api
        try:
            (status,) = api.cuInit(0)
        except (OSError, RuntimeError) as error:
            raise Unavailable("no NVIDIA driver was found (libcuda.so.1)") from error
        if status:
            raise self._failure("cuInit", status)
        self.guard = ForkGuard("CUDA")
        present, needed = self.call("cuDriverGetVersion"), api.CUDA_VERSION // 1000
        if present // 1000 < needed:
            raise Unavailable(
                f"the NVIDIA driver is for CUDA {present // 1000}.{present % 1000 // 10}, and "
                f"cuda-bindings is for CUDA {needed}",
                "update the driver",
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
            raise self._failure(name, results[0])
        return results[-1]

    def _failure(self, function: str, status: Any) -> TreadleError:
        name = self._words(self.api.cuGetErrorName, status) or status.name
        text = self._words(self.api.cuGetErrorString, status) or f"status {int(status)}"
        message = f"the CUDA driver's {function} failed with {name} ({text})"
        if function.startswith("cuMemAlloc") and name == "CUDA_ERROR_OUT_OF_MEMORY":
            return AllocationError(message)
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
        raise Unavailable(
            f"cuda-bindings cannot be imported ({error})",
            'run pip install ".[cuda]" in a clone of Treadle',
        ) from error
    return Driver(api)
