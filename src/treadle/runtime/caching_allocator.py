"""A caching allocator for device memory, so that a call's temporaries need no device sync.

A device has one queue, which runs in order. So whoever gets a block next touches it only after the
kernels that are using it now. `cuda_streams.py` keeps that true of a GPU with several streams.
"""

import atexit
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from treadle.errors import AllocationError, TreadleError
from treadle.runtime.backend import Memory
from treadle.runtime.execution_engine import keep_forever
from treadle.runtime.forks import ForkGuard

Block = TypeVar("Block")

_GRANULE = 256
_MOST_SPARE_BLOCKS = 64
# Spare blocks take at most one part in this many of the device's memory.
_SHARE = 16
_is_exiting: list[bool] = []
atexit.register(_is_exiting.append, True)


class CachingAllocator(Generic[Block]):
    """`obtain` raises `AllocationError`, and `discard` must allow for kernels that are queued."""

    def __init__(
        self,
        capacity: int,
        obtain: Callable[[int], Block],
        discard: Callable[[Sequence[Block]], None],
        guard: ForkGuard,
    ) -> None:
        self._capacity, self.budget, self._guard = capacity, capacity // _SHARE, guard
        self._obtain, self._discard = obtain, discard
        # Sizes and blocks, oldest first.
        self._spare: list[tuple[int, Block]] = []
        self._spare_bytes = 0
        # Never waited for, because a finaliser may run in the thread that holds it.
        self._lock = threading.Lock()
        self._unreported: TreadleError | None = None

    def take(self, size: int) -> Block:
        self._guard.check()
        if size > self._capacity:
            raise AllocationError(f"the device has only {self._capacity:,} bytes")
        if self._lock.acquire(blocking=False):
            try:
                for position in reversed(range(len(self._spare))):
                    if self._spare[position][0] == size:
                        self._spare_bytes -= size
                        return self._spare.pop(position)[1]
            finally:
                self._lock.release()
        return self.retrying(lambda: self._obtain(size))

    def retrying(self, allocate: Callable[[], Block]) -> Block:
        """If the device is full, discard the spare blocks and try once more."""
        try:
            return allocate()
        except AllocationError:
            if not self.trim():
                raise
        return allocate()

    def give_back(self, size: int, block: Block) -> None:
        if size > self.budget or not self._lock.acquire(blocking=False):
            self._discard([block])
            return
        try:
            self._spare.append((size, block))
            self._spare_bytes += size
        finally:
            self._lock.release()
        if len(self._spare) > _MOST_SPARE_BLOCKS or self._spare_bytes > self.budget:
            # Discarding may wait for the device, so it is done seldom, and for many blocks.
            self.trim(_MOST_SPARE_BLOCKS // 2)

    def trim(self, most_blocks: int = 0) -> bool:
        """Discard the oldest blocks, and say whether there were any."""
        oldest = []
        if self._lock.acquire(blocking=False):
            try:
                while self._spare and (
                    len(self._spare) > most_blocks or self._spare_bytes > self.budget
                ):
                    size, block = self._spare.pop(0)
                    self._spare_bytes -= size
                    oldest.append(block)
            finally:
                self._lock.release()
        if oldest:
            self._discard(oldest)
        return bool(oldest)

    def finalise(self, action: Callable[..., None], *args: object) -> None:
        """Run `action` from a finaliser. That cannot raise, so `report` raises a failure later."""
        if self._guard.is_inherited:
            keep_forever(args)
            return
        try:
            action(*args)
        except TreadleError as error:
            self._unreported = self._unreported or error.with_traceback(None)

    def report(self) -> None:
        error, self._unreported = self._unreported, None
        if error is not None:
            raise error


class FinalisedMemory(Memory):
    """Memory that is freed at `release`, or else when the object is collected."""

    # The action that frees it and that action's arguments, until they have been used.
    _ending: tuple[Any, ...] = ()

    def _end_with(
        self, allocator: CachingAllocator[Any], action: Callable[..., None], *args: Any
    ) -> None:
        self._allocator, self._ending = allocator, (action, *args)

    def release(self) -> None:
        if ending := vars(self).pop("_ending", None):
            ending[0](*ending[1:])

    def __del__(self, is_exiting: list[bool] = _is_exiting) -> None:
        # At exit the driver may be gone already, and it frees everything itself.
        if self._ending and not is_exiting:
            self._allocator.finalise(*self._ending)


class CachedMemory(FinalisedMemory, Generic[Block]):
    def __init__(self, allocator: CachingAllocator[Block], size: int) -> None:
        # Drivers refuse to allocate nothing.
        padded = max(-(-size // _GRANULE), 1) * _GRANULE
        self.size, self.block = size, allocator.take(padded)
        self._end_with(allocator, allocator.give_back, padded, self.block)
