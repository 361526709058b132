"""What a pass decided, where the code that it leaves does not show why."""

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
    # Of a virtual thread's variable and a buffer: one computation serves all the steps.
    COMMON = auto()
    # Of a unit and an axis: one thread along it does all the work.
    IDLE = auto()


@dataclass(frozen=True, eq=False)
class Note:
    topic: Topic
    subject: object
    text: str = ""
    hint: str = ""
    count: int = 0


_open: ContextVar[list[Note] | None] = ContextVar("notes", default=None)


def note(topic: Topic, subject: object, text: str = "", hint: str = "", count: int = 0) -> None:
    """Does nothing unless someone is taking notes."""
    if (notes := _open.get()) is not None:
        notes.append(Note(topic, subject, text, hint, count))


@contextlib.contextmanager
def taking_notes() -> Iterator[list[Note]]:
    notes: list[Note] = []
    token = _open.set(notes)
    try:
        yield notes
    finally:
        _open.reset(token)
