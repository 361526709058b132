"""Taking turns at a machine: builds share its cores and cards, and a timing has its own alone.

Each core and each card is a byte of one file, locked by every process of this user that tunes. The
system releases the locks of a process that dies. A worker reads this before it imports Treadle.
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

_CARDS, _GATES = 1 << 20, 1 << 40


def _cores() -> list[int]:
    """Those that this process may run on. A CPU quota limits its time on them, and not which."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _spans(card: str | None) -> list[tuple[int, int]]:
    """In rising order, so that no two processes wait for each other."""
    runs = itertools.groupby(enumerate(_cores()), lambda pair: pair[1] - pair[0])
    spans = [(run[0][1], len(run)) for run in (list(each) for _, each in runs)]
    return spans if card is None else [*spans, (_CARDS + zlib.crc32(card.encode()), 1)]


def _lock(file: int, kind: int, spans: list[tuple[int, int]], offset: int = 0) -> None:
    for start, length in spans:
        while True:
            try:
                fcntl.lockf(file, kind, length, start + offset)
                break
            except OSError as error:
                # The system takes two threads of one process for one, and may see a false cycle.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.01)


@contextlib.contextmanager
def turn(is_alone: bool, card: str | None = None) -> Iterator[None]:
    """Wait for this process's cores, and for a card. Turns do not nest."""
    path = os.path.join(tempfile.gettempdir(), f"treadle-tune-{os.geteuid()}.lock")
    file, spans = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), _spans(card)
    try:
        # A timing that waits keeps the gate shut, or a stream of builds could put it off for ever.
        _lock(file, fcntl.LOCK_SH if is_alone else fcntl.LOCK_EX, spans, _GATES)
        _lock(file, fcntl.LOCK_EX if is_alone else fcntl.LOCK_SH, spans)
        if not is_alone:
            _lock(file, fcntl.LOCK_UN, spans, _GATES)
        yield
    finally:
        os.close(file)
