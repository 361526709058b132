"""Atomic file writes and temporary folders, which leave nothing even if the process is killed."""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from typing import BinaryIO

from treadle.forking import safe_lock

# The cleaner's input reaches its end only if this process has died.
_CLEANER = 'read -r line || command -p rm -rf -- "$1"'


@contextlib.contextmanager
def _temporary_name(folder: str, prefix: str) -> Iterator[str]:
    """A new path. A small process waits to remove what is there, in case this one cannot."""
    path, cleaner = os.path.join(os.path.abspath(folder), prefix + uuid.uuid4().hex), None
    # There may be no shell, or no room for a process. A fork meanwhile would hold up Popen.
    with contextlib.suppress(OSError), safe_lock():
        # A session of its own spares it the signals that are sent to this process's group.
        cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, "sh", path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.remove(path)
        if cleaner is not None:
            cleaner.kill()
            cleaner.communicate()


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    with safe_lock():  # tempfile holds a lock while it first looks for a place.
        parent = tempfile.gettempdir()
    with _temporary_name(parent, "treadle-") as folder:
        os.mkdir(folder, 0o700)
        yield folder


def _fill(stream: BinaryIO, data: bytes, name: str) -> None:
    if os.path.exists(name):
        os.fchmod(stream.fileno(), stat.S_IMODE(os.stat(name).st_mode))
    stream.write(data)
    stream.flush()
    os.fsync(stream.fileno())  # Or a power cut could leave the name on an empty file.


def _unnamed(folder: str, mode: int) -> BinaryIO | None:
    """A file that vanishes unless it is given a name, where the system has such a thing."""
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    except (AttributeError, OSError):
        return None


def _give_name(stream: BinaryIO, name: str) -> bool:
    try:
        # Python follows the link in /proc only if it is given a descriptor, which goes unused.
        os.link(f"/proc/self/fd/{stream.fileno()}", name, src_dir_fd=stream.fileno())
    except OSError:
        return False
    return True


def replace(name: str, data: bytes, mode: int) -> None:
    """Put a whole file at `name` atomically. It has the old file's mode, if there was one."""
    folder = os.path.dirname(name)
    with _unnamed(folder, mode) or contextlib.nullcontext() as unnamed:
        if unnamed is not None:
            _fill(unnamed, data, name)
            if _give_name(unnamed, name):
                return
        # Only a file that has a name can take the place of another.
        with _temporary_name(folder, ".treadle-") as draft:
            if unnamed is None or not _give_name(unnamed, draft):
                with open(draft, "xb", opener=lambda at, flags: os.open(at, flags, mode)) as stream:
                    _fill(stream, data, name)
            os.replace(draft, name)
