"""File locks on a machine's cores and GPUs: shared for a build, and exclusive for a timing.

Each core and each GPU is a byte of one file, locked by every process of this user that tunes. The
system releases the locks of a process that dies. A worker runs this before it imports Treadle.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import tempfile
import time
import zlib
from collections.abc import Iterator

_GPUS, _GATES = 1 << 20, 1 << 40


def _cores() -> list[int]:
    """The cores that this process may run on. A CPU quota limits time, and not the set."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _spans(gpu: str | None) -> list[tuple[int, int]]:
    """The byte ranges to lock. They are in rising order, which rules out deadlock."""
    runs = itertools.groupby(enumerate(_cores()), lambda pair: pair[1] - pair[0])
    spans = [(run[0][1], len(run)) for run in (list(each) for _, each in runs)]
    return spans if gpu is None else [*spans, (_GPUS + zlib.crc32(gpu.encode()), 1)]


def _lock(file: int, kind: int, spans: list[tuple[int, int]], offset: int = 0) -> None:
    for start, length in spans:
        while True:
            try:
                fcntl.lockf(file, kind, length, start + offset)
                break
            except OSError as error:
                # Locks belong to processes, not threads, so a reported deadlock may be false.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.01)


@contextlib.contextmanager
def machine_lock(is_exclusive: bool, gpu: str | None = None) -> Iterator[None]:
    """Lock this process's cores, and a GPU. It is not re-entrant."""
    path = os.path.join(tempfile.gettempdir(), f"treadle-tune-{os.geteuid()}.lock")
    file, spans = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), _spans(gpu)
    try:
        # A waiting timing holds the gate, so that a stream of builds cannot starve it.
        _lock(file, fcntl.LOCK_SH if is_exclusive else fcntl.LOCK_EX, spans, _GATES)
        _lock(file, fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH, spans)
        if not is_exclusive:
            _lock(file, fcntl.LOCK_UN, spans, _GATES)
        yield
    finally:
        os.close(file)
