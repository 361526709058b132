"""A disk cache of the output of LLVM and NVRTC, so that a repeated build skips them.

An entry is one file, named after the hash of its key. It starts with a checksum of that name and of
its contents, so a reader needs no lock and detects a partial write. Writers lock a ledger file,
which holds the total size of the entries, so that they seldom have to list the folder.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import marshal
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from treadle.errors import TreadleError

__all__ = ["Status", "clear", "status"]

Value = TypeVar("Value")

_DEFAULT_LIMIT = 512 << 20
_SWITCH = {
    **dict.fromkeys(["", "1", "on", "yes", "true"], True),
    **dict.fromkeys(["0", "off", "no", "false"], False),
}
_ENTRY_NAME = re.compile("[0-9a-f]{64}")
_LEDGER, _DRAFT = "ledger", "draft"
_CHECKSUM_BYTES = 32
# A file takes whole blocks of the disk.
_BLOCK = 4096
# Trimming leaves room for many more entries.
_KEPT_SHARE = 0.8
# A writer that is suspended while it holds the lock must not stall other builds for long.
_LOCK_ATTEMPTS, _LOCK_PAUSE_SECONDS = 50, 0.004


@dataclass(frozen=True)
class Status:
    """The cache as it is now. Sizes are in bytes."""

    # None if there is no home folder, and TREADLE_CACHE_DIR is not set.
    folder: Path | None
    enabled: bool
    entries: int
    size: int
    limit: int
    # Why nothing can be stored there, if that is so.
    problem: str | None


def _is_enabled() -> bool:
    given = os.environ.get("TREADLE_CACHE", "")
    if (choice := _SWITCH.get(given.strip().lower())) is None:
        raise TreadleError(
            f"TREADLE_CACHE must be 1 or 0, not {given!r}",
            hint="0 turns the cache off, and TREADLE_CACHE_DIR chooses its folder",
        )
    return choice


def _limit() -> int:
    given = os.environ.get("TREADLE_CACHE_SIZE", "")
    if not given.strip():
        return _DEFAULT_LIMIT
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", given.strip().upper())
    if match is None:
        raise TreadleError(
            f"TREADLE_CACHE_SIZE must be a size, not {given!r}",
            hint="write a number of bytes, or one such as 200M or 1.5G",
        )
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _location() -> Path | None:
    """A per-user subfolder, since the chosen folder may hold other files or be shared by users."""
    try:
        if chosen := os.environ.get("TREADLE_CACHE_DIR"):
            base = Path(chosen).expanduser().absolute()
        else:
            import platformdirs  # Programs that build nothing need not load it.

            base = platformdirs.user_cache_path("treadle")
    except (OSError, RuntimeError):
        return None
    return base / f"code-{os.geteuid()}" if base.is_absolute() else None


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


class _Entry(NamedTuple):
    last_use: int
    name: str
    size: int


class _Folder:
    """The cache folder. Files are opened through the checked descriptor, never through a path."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._descriptor)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)

    def read(self, name: str) -> bytes | None:
        with open(name, "rb", opener=self._open) as file:
            facts = os.fstat(file.fileno())
            # An entry is code that will run, so no other user may be able to write it.
            if facts.st_uid != os.geteuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return file.read()

    def entries(self) -> list[_Entry]:
        found = []
        with os.scandir(self._descriptor) as listing:
            for each in listing:
                with contextlib.suppress(FileNotFoundError):
                    if _ENTRY_NAME.fullmatch(each.name) and not each.is_dir(follow_symlinks=False):
                        facts = each.stat(follow_symlinks=False)
                        found.append(_Entry(facts.st_mtime_ns, each.name, _on_disk(facts.st_size)))
        return found

    def write(self, name: str, data: bytes, limit: int) -> None:
        needed = _on_disk(len(data))
        with self._ledger() as ledger:
            size = _checked(_LEDGER, os.pread(ledger, _BLOCK, 0))
            if size is None or size + needed > limit:
                room = limit * _KEPT_SHARE - needed if needed <= limit else limit
                size = self._trim(room)
            is_kept = needed <= limit
            # The ledger is written first, so that a killed process can only make it count too much.
            record = _with_checksum(_LEDGER, size + needed * is_kept)
            os.ftruncate(ledger, os.pwrite(ledger, record, 0))
            if is_kept:
                self._put(name, data)

    def _put(self, name: str, data: bytes) -> None:
        self._remove(_DRAFT)
        try:
            with open(_DRAFT, "xb", opener=self._open) as file:
                file.write(data)
            os.replace(_DRAFT, name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
        finally:
            self._remove(_DRAFT)

    def _trim(self, room: float) -> int:
        """Remove the least recently used entries, and return the size of the rest."""
        entries = sorted(self.entries(), reverse=True)
        size = sum(each.size for each in entries)
        while entries and size > room:
            oldest = entries.pop()
            self._remove(oldest.name)
            size -= oldest.size
        return size

    def clear(self) -> int:
        """Remove all entries. The ledger may be locked, so it stays, too high until a trim."""
        entries = self.entries()
        for name in [*(each.name for each in entries), _DRAFT]:
            self._remove(name)
        return len(entries)

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        ledger = self._open(_LEDGER, os.O_RDWR | os.O_CREAT)
        try:
            _lock(ledger)
            yield ledger
        finally:
            # Closing is not enough if another thread has forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(ledger, fcntl.LOCK_UN)
            os.close(ledger)


def _lock(descriptor: int) -> None:
    for _ in range(_LOCK_ATTEMPTS):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_LOCK_PAUSE_SECONDS)
            continue
        except OSError:
            pass  # Some file systems have no locks. The checksums catch what writers then mix up.
        return
    raise BlockingIOError(errno.EAGAIN, "another process is writing")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[_Folder]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        facts = os.fstat(descriptor)
        if facts.st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it belongs to another user")
        if facts.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, facts.st_mode & stat.S_IRWXU)
        yield _Folder(descriptor)
    finally:
        os.close(descriptor)


def _checksum(name: str, body: bytes) -> bytes:
    return hashlib.sha256(name.encode() + body).digest()


def _with_checksum(name: str, value: Any) -> bytes:
    body = zlib.compress(marshal.dumps(value), 1)
    return _checksum(name, body) + body


def _checked(name: str, data: bytes | None) -> Any:
    """The value in `data`, or None if its checksum is wrong for this name."""
    if not data or data[:_CHECKSUM_BYTES] != _checksum(name, data[_CHECKSUM_BYTES:]):
        return None
    return marshal.loads(zlib.decompress(data[_CHECKSUM_BYTES:]))


@functools.cache
def fingerprint(*files: str) -> str:
    """A hash of source files, for keys: a compiler driver's source covers all its options."""
    return hashlib.sha256(repr([Path(each).read_bytes() for each in files]).encode()).hexdigest()


def _name_of(key: object) -> str:
    whole = fingerprint(__file__), sys.implementation.cache_tag, key
    return hashlib.sha256(ascii(whole).encode()).hexdigest()


def _active_location() -> Path | None:
    return _location() if _is_enabled() and _limit() else None


def load(key: object) -> Any:
    """What was stored under `key`, or None. A key is strings, bytes and numbers, in tuples."""
    if (path := _active_location()) is not None:
        name = _name_of(key)
        with contextlib.suppress(OSError), _opened(path) as folder:
            return _checked(name, folder.read(name))
    return None


def store(key: object, value: object) -> None:
    """Keep a value that is made of Python's built-in types, if that can be done."""
    if (path := _active_location()) is not None:
        name = _name_of(key)
        with contextlib.suppress(OSError):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            path.mkdir(0o700, exist_ok=True)
            with _opened(path) as folder:
                folder.write(name, _with_checksum(name, value), _limit())


def remembered(key: object, make: Callable[[], Value]) -> Value:
    """The cached value for `key`, or else the result of `make`, which is then stored."""
    value: Value | None = load(key)
    if value is None:
        value = make()
        store(key, value)
    return value


def _write_problem(path: Path) -> str | None:
    nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        return f"{nearest} is not a folder"
    may_write = os.access(nearest, os.W_OK | os.X_OK, effective_ids=True)
    return None if may_write else f"{nearest} is read-only"


def status() -> Status:
    """Where the cache is, how full it is, and whether it works. This creates nothing."""
    path, entries, problem = _location(), [], None
    if path is None:
        problem = "there is no home folder, and TREADLE_CACHE_DIR names no other"
    else:
        try:
            with contextlib.suppress(FileNotFoundError), _opened(path) as folder:
                entries = folder.entries()
            problem = _write_problem(path)
        except OSError as error:
            problem = f"cannot use {path}: {error.strerror}"
    size, limit = sum(each.size for each in entries), _limit()
    return Status(path, _is_enabled() and limit > 0, len(entries), size, limit, problem)


def clear() -> int:
    """Remove every entry, and say how many there were. Other files are left alone."""
    if (path := _location()) is None:
        return 0
    try:
        with _opened(path) as folder:
            return folder.clear()
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise TreadleError(
            f"cannot clear the cache in {path}: {error.strerror}",
            hint="fix that folder's permissions, or choose another with TREADLE_CACHE_DIR",
        ) from None
