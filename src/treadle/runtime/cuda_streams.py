"""Tracks the CUDA stream that this thread's work goes to, and orders streams with events.

Memory that outlives a call belongs to the default stream. Another stream that uses it waits for
the default one first, and the default one waits for it afterwards. So the caching allocator still
sees one queue. Memory that a call takes on another stream belongs to that one until the call ends.
A stream that is being captured into a graph can be ordered only with others that are.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from treadle.runtime.backend import Memory
from treadle.runtime.cuda_context import Context
from treadle.runtime.libraries import LEGACY_STREAM


@dataclass
class Owner:
    """The stream that a block must be freed on."""

    stream: int


class Streams(threading.local):
    def __init__(self, context: Context) -> None:
        self._call = context.call
        self._event_flags = int(context.api.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.current = LEGACY_STREAM
        # What was allocated in the innermost `on`. None outside all.
        self._held: list[tuple[Memory, Owner]] | None = None

    def is_capturing(self, stream: int) -> bool:
        return stream != LEGACY_STREAM and bool(self._call("cuStreamIsCapturing", stream))

    def order(self, first: int, then: int) -> None:
        """Make what is queued on `then` from now on wait for what `first` has now."""
        # Captured work runs only when its graph is launched, and whoever does that orders it.
        if first == then or self.is_capturing(first) != self.is_capturing(then):
            return
        event = self._call("cuEventCreate", self._event_flags)
        try:
            self._call("cuEventRecord", event, first)
            self._call("cuStreamWaitEvent", then, event, 0)
        finally:
            self._call("cuEventDestroy", event)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self.current)

    def hold(self, memory: Memory, owner: Owner) -> None:
        assert self._held is not None
        self._held.append((memory, owner))

    @contextlib.contextmanager
    def on(self, stream: int, others: Sequence[int], waits: bool) -> Iterator[None]:
        """Work on `stream`, after what `others` have queued and before what they queue next."""
        outer = self.current, self._held
        # A kernel may call Python, which may call another kernel.
        enclosing = [] if self._held is None else [self.current]
        joined = dict.fromkeys([*others, *enclosing])
        for other in joined:
            self.order(other, stream)
        held: list[tuple[Memory, Owner]] = []
        self.current, self._held = stream, held
        try:
            yield
        finally:
            self.current, self._held = outer
            taken = [(weakref.ref(memory), owner) for memory, owner in held]
            held.clear()
            # Whatever a Python function has kept is now an array like any other.
            if kept := [owner for memory, owner in taken if memory() is not None]:
                joined[LEGACY_STREAM] = None
            for other in joined:
                self.order(stream, other)
            for owner in kept:
                owner.stream = LEGACY_STREAM
            if waits:
                self._call("cuStreamSynchronize", stream)
