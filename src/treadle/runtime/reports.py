"""Failed checks of GPU kernels, raised at the next synchronisation so that calls stay async."""

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np

from treadle.codegen.signature import Failure
from treadle.errors import CheckError
from treadle.forking import safe_lock
from treadle.ir.stmt import CHECK_STATUS, DETAIL_WORDS, FIRST_VALUE
from treadle.runtime.backend import Backend

_BYTES = 8 * DETAIL_WORDS
# For each device, the reports of the functions that were called since the last wait.
_pending: dict[Backend, dict["Report", None]] = {}
# Those that the host sees without a wait, each with its function. Neither the fast path nor a
# replayed CUDA graph says that it has written one, so each is read until its function has gone.
_visible: dict["Report", weakref.ref[object]] = {}
_lock = safe_lock()


class Report:
    """Where the kernels of one function leave their first failure on one device."""

    def __init__(
        self, backend: Backend, function: object, name: str, failures: Sequence[Failure]
    ) -> None:
        self._backend, self._name, self._failures = backend, name, failures
        self.memory = backend.allocate_report(_BYTES)
        # The status of check number 1, which the host code gives before any check runs.
        self.first_status = ctypes.c_int32()
        if self.memory.host_view is not None:
            with _lock:
                _visible[self] = weakref.ref(function)

    def expect(self) -> None:
        """Have the next wait read this report. Call it only once the kernels are queued."""
        with _lock:
            _pending.setdefault(self._backend, {})[self] = None

    def raise_if_known(self) -> None:
        """Raise a failure that the host can already see. It waits only if there is one."""
        if self.memory.host_view is not None and self.memory.host_view.any():
            self.raise_if_failed()

    def raise_if_failed(self) -> None:
        words = np.zeros(DETAIL_WORDS, np.int64)
        self.memory.download(words.view(np.uint8))
        if number := int(words[CHECK_STATUS]):
            self.memory.upload(np.zeros(_BYTES, np.uint8))
            failure = self._failures[self.first_status.value + number - 2]
            message = failure.message(words[FIRST_VALUE:].tolist())
            raise CheckError(f"in an earlier call of {self._name}, {message}", hint=failure.hint)


def raise_failures(backend: Backend) -> None:
    """After a wait. It raises one failure, and leaves any others to the waits that follow."""
    if not _pending.get(backend) and not _visible:
        return
    with _lock:
        queued = list(_pending.get(backend, ()))
        visible = [each for each in _visible if each._backend is backend]
    for report in dict.fromkeys([*queued, *visible]):
        with _lock:
            _pending.get(backend, {}).pop(report, None)
            if report in _visible and _visible[report]() is None:
                del _visible[report]
        if report.memory.host_view is None:
            report.raise_if_failed()
        else:
            report.raise_if_known()
