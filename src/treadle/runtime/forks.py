"""Detects the use of a GPU driver in a forked child, where it cannot work."""

import ctypes
import os

from treadle.errors import DeviceError


class ForkGuard:
    """Knows whether this process is a forked child of the one that started a driver."""

    def __init__(self, driver: str) -> None:
        # Native code reads the flag too.
        self._driver, self.flag = driver, ctypes.c_bool()
        os.register_at_fork(after_in_child=self._mark)

    def _mark(self) -> None:
        self.flag.value = True

    @property
    def is_inherited(self) -> bool:
        return self.flag.value

    def check(self) -> None:
        if self.is_inherited:
            raise DeviceError(
                f"this process was forked after {self._driver} had started, so it cannot use it",
                hint='start the process with multiprocessing.get_context("spawn")',
            )
