"""Keeps what Python has dropped for as long as queued work, or a captured graph, may use it."""

import collections
import ctypes
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from treadle.runtime.cuda_context import Context
from treadle.runtime.cuda_launch import native
from treadle.runtime.execution_engine import keep_forever

_MOST_WAITING = 64


class _Free(NamedTuple):
    size: int
    action: Callable[..., None]
    args: tuple[object, ...]


class Backlog:
    """Frees that must follow all the GPU's work.

    A finaliser cannot wait for that: it may run at any time, and the wait would ruin a capture.
    """

    def __init__(self, context: Context, most_bytes: int) -> None:
        self._context, self._most_bytes = context, most_bytes
        self._frees: collections.deque[_Free] = collections.deque()
        # What the frees hold must not be released at exit, when kernels may still be running.
        keep_forever(self._frees)

    def __len__(self) -> int:
        return len(self._frees)

    def add(self, size: int, action: Callable[..., None], *args: object) -> None:
        self._frees.append(_Free(size, action, args))

    @property
    def is_long(self) -> bool:
        sizes = [each.size for each in self._frees.copy()]
        return len(sizes) > _MOST_WAITING or sum(sizes) > self._most_bytes

    def settle(self) -> None:
        """Wait for the GPU, and then do the frees that were here before."""
        taken = []
        try:
            while True:
                taken.append(self._frees.popleft())
        except IndexError:
            taken.reverse()
        try:
            self._context.call("cuCtxSynchronize")
            while taken:
                _, action, args = taken.pop()
                action(*args)
        finally:
            self._frees.extendleft(taken)


class _Held(NamedTuple):
    # The driver sets it once the graph, its copies and their launches have all gone.
    is_released: ctypes.c_bool
    things: dict[int, object]


class Graphs:
    """A graph has only the addresses of modules and arrays, so we hold them on its behalf."""

    def __init__(self, context: Context) -> None:
        self._context, self._lock = context, threading.RLock()
        self._held: dict[int, _Held] = {}
        # The driver may set a flag as late as the process's exit.
        keep_forever(self._held)

    def hold(self, stream: int, things: Iterable[object]) -> None:
        """Keep `things` as long as the graph that `stream` is being captured into."""
        status, capture, graph = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_void_p()
        results = map(ctypes.byref, (status, capture, graph))
        self._context.call_in_c(
            "cuStreamGetCaptureInfo", ctypes.c_void_p(stream), *results, None, None
        )
        if not graph.value:
            return  # The capture has failed.
        self.drop_released()
        with self._lock:
            if capture.value not in self._held:
                self._held[capture.value] = _Held(flag := ctypes.c_bool(), {})
                self._watch(graph.value, flag)
            self._held[capture.value].things.update({id(each): each for each in things})

    def _watch(self, graph: int, flag: ctypes.c_bool) -> None:
        call, api = self._context.call, self._context.api
        no_sync = int(api.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        move = int(api.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        with self._context.beside_captures():
            token = call(
                "cuUserObjectCreate", ctypes.addressof(flag), native().set_flag, 1, no_sync
            )
            call("cuGraphRetainUserObject", graph, token, 1, move)

    def drop_released(self) -> None:
        with self._lock:
            for capture in [key for key, each in self._held.items() if each.is_released]:
                del self._held[capture]
