"""Optimisation remarks: what a pass decided, where its output does not show why."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto


class Topic(Enum):
    # Of a loop or its variable: why it does not run on vectors, or on how many lanes it does.
    SCALAR = auto()
    VECTOR = auto()
    # Of a loop: why it does not run in parallel.
    SERIAL = auto()
    # Of a buffer: how it is kept, and why that is slower than the schedule asked for.
    STORAGE = auto()
    SLOW_STORAGE = auto()
    # Of a virtual thread's variable and a buffer: it is computed once for all the threads.
    COMMON = auto()
    # Of a stage and an axis: one thread along it does all the work.
    IDLE = auto()


@dataclass(frozen=True, eq=False)
class Remark:
    topic: Topic
    subject: object
    text: str = ""
    hint: str = ""
    count: int = 0


_collected: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


def remark(topic: Topic, subject: object, text: str = "", hint: str = "", count: int = 0) -> None:
    """Does nothing outside `collecting_remarks`."""
    if (remarks := _collected.get()) is not None:
        remarks.append(Remark(topic, subject, text, hint, count))


@contextlib.contextmanager
def collecting_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _collected.set(remarks)
    try:
        yield remarks
    finally:
        _collected.reset(token)
