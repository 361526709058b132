"""`tvm.contrib.utils`: temporary folders, and other small helpers."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from treadle.errors import ArgumentError

__all__ = ["TempDirectory", "tempdir", "which"]

which = shutil.which


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave its parent's folder.
        shutil.rmtree(folder, ignore_errors=True)


class TempDirectory:
    """A new folder, which is removed when this object is collected."""

    def __init__(self, custom_path: Any = None, keep_for_debug: bool | None = None) -> None:
        try:
            if custom_path:
                # It will be removed with all that it holds, so it must not exist yet.
                os.mkdir(custom_path)
            self.temp_dir = os.path.abspath(custom_path or tempfile.mkdtemp(prefix="treadle-"))
        except OSError as error:
            raise ArgumentError(
                f"cannot make the temporary folder {error.filename!r}: {error.strerror}",
                hint="name a folder that does not exist yet, inside one that does",
            ) from None
        self._finalizer = weakref.finalize(self, _remove, self.temp_dir, os.getpid())
        if keep_for_debug:
            self._finalizer.detach()

    @property
    def path(self) -> Path:
        return Path(self.temp_dir)

    def relpath(self, name: str) -> str:
        return os.path.join(self.temp_dir, name)

    def listdir(self) -> list[str]:
        return os.listdir(self.temp_dir)

    def remove(self) -> None:
        self._finalizer()

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


tempdir = TempDirectory


def memoize(key: str, save_at_exit: bool = False) -> Callable[[Any], Any]:
    """Accepts TVM's decorator, but caches nothing."""
    return lambda function: function
