"""A GPU's primary context, which PyTorch and the CUDA runtime use too."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

from treadle.errors import TreadleError
from treadle.runtime.cuda_driver import Driver


class Context:
    """Each call leaves the calling thread's own context as it was."""

    def __init__(self, driver: Driver, device: Any) -> None:
        self.driver, self.api, self.device = driver, driver.api, device
        self._handle: Any = None
        self._starting = threading.Lock()

    @property
    def handle(self) -> Any:
        """Made on first use, since a context takes hundreds of megabytes. It is never released."""
        if self._handle is None:
            self.driver.guard.check()
            with self._starting:
                if self._handle is None:
                    self._handle = self.driver.call("cuDevicePrimaryCtxRetain", self.device)
        return self._handle

    def _inside(self, call: Callable[..., Any], name: str, *args: Any) -> Any:
        self.driver.call("cuCtxPushCurrent", self.handle)
        try:
            result = call(name, *args)
        except BaseException:
            # The first error says more than any that follows from it.
            self.api.cuCtxPopCurrent()
            raise
        self.driver.call("cuCtxPopCurrent")
        return result

    def call(self, name: str, *args: Any) -> Any:
        return self._inside(self.driver.call, name, *args)

    def call_in_c(self, name: str, *args: "ctypes._CArgObject | ctypes.c_void_p | None") -> None:
        self._inside(self.driver.call_in_c, name, *args)

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Allow calls that no graph records, such as loading a module, while one is captured."""
        exchange = "cuThreadExchangeStreamCaptureMode"
        before = self.call(exchange, self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        except BaseException:
            with contextlib.suppress(TreadleError):
                self.call(exchange, before)
            raise
        self.call(exchange, before)
