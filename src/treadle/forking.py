"""Fork safety: a fork waits until no other thread holds one of our locks or is importing.

A child has only the thread that forked. A lock that any other thread held stays held there for
ever, and that includes the lock of a module that was being imported.
"""

import _imp
import contextlib
import functools
import logging  # noqa: F401  So that a fork takes its lock after ours: imports may need it.
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any, TypeVar

Value = TypeVar("Value")

_PACKAGE = os.path.dirname(__file__) + os.sep
_FIRST_WAIT_SECONDS, _PAUSE_SECONDS = 0.01, 0.002
# An import runs arbitrary code, which might even be waiting for this fork.
_LONGEST_IMPORT_SECONDS = 30

_locks = weakref.WeakSet[Any]()
_registering = threading.RLock()
_this_thread = threading.local()


def safe_lock() -> AbstractContextManager[Any]:
    """A new re-entrant lock that a fork waits for, and that is free in the child.

    `with safe_lock():` holds off forks and nothing else, as around a library with locks of its own.
    """
    with _registering:
        _locks.add(lock := threading.RLock())
    return lock


class cached_property(functools.cached_property[Value]):
    """Like functools', without the class-wide lock of Python 3.11, which 3.12 removed."""

    def __init__(self, function: Callable[[Any], Value]) -> None:
        super().__init__(function)
        self.lock = contextlib.nullcontext()


def _all_locks() -> Iterator[Any]:
    yield _registering
    yield from list(_locks)
    # llvmlite holds this during each call into LLVM, and has no public name for it.
    with contextlib.suppress(AttributeError, KeyError):
        yield sys.modules["llvmlite.binding.ffi"].lib._lock._lock


def _is_importing_for_us(frame: FrameType) -> bool:
    is_in_import = False
    for each, _ in traceback.walk_stack(frame):
        code = each.f_code
        is_in_import |= code.co_filename.startswith("<frozen importlib.")
        if code.co_filename.startswith(_PACKAGE) and (is_in_import or code.co_name == "<module>"):
            return True
    return False


def _others_are_importing() -> bool:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return any(map(_is_importing_for_us, frames.values()))


def _take_locks(held: ExitStack, patience: float) -> bool:
    for lock in _all_locks():
        if not lock.acquire(timeout=patience):
            return False
        held.callback(lock.release)
    # No import can start while the import lock is held.
    _imp.acquire_lock()
    held.callback(_imp.release_lock)
    return True


def _before_fork() -> None:
    """Take all the locks or none, since other threads may take them in any order."""
    held = _this_thread.held = ExitStack()
    patience, deadline = _FIRST_WAIT_SECONDS, time.monotonic() + _LONGEST_IMPORT_SECONDS
    while True:
        if not _take_locks(held, patience):
            patience *= 2
        elif time.monotonic() > deadline or not _others_are_importing():
            return
        held.close()
        time.sleep(_PAUSE_SECONDS)


def _after_fork() -> None:
    # There is nothing to release if this module was loaded while the fork was under way.
    getattr(_this_thread, "held", ExitStack()).close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
