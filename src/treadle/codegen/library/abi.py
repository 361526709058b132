"""The C interface of a saved module, which no release may change."""

import re
from collections.abc import Sequence
from enum import IntEnum

from treadle.codegen.llvm.entry import EntryPoint
from treadle.codegen.llvm.python_frame import ASK_PYTHON

MESSAGE_BYTES = 1024
POOL_CONFIGURE, PARALLEL_FOR = "treadle_pool_configure", "treadle_parallel_for"


class Status(IntEnum):
    OK = 0
    NULL_POINTER = 1
    WRONG_DTYPE = 2
    WRONG_DEVICE = 3
    WRONG_SHAPE = 4
    WRONG_LAYOUT = 5
    OVERLAP = 6
    WRONG_PROCESSOR = 7
    BAD_ENVIRONMENT = 8
    NEEDS_PYTHON = 9
    NO_DRIVER = 10
    DRIVER_ERROR = 11
    OUT_OF_MEMORY = 12
    CHECK_FAILED = 13


MEANINGS = {
    Status.OK: "Done, or on a GPU queued.",
    Status.NULL_POINTER: "A tensor, its shape, its data or a needed queue is null.",
    Status.WRONG_DTYPE: "A tensor has another dtype than was declared.",
    Status.WRONG_DEVICE: "A tensor is on the wrong kind of device, or not with the others.",
    Status.WRONG_SHAPE: "A rank or a size does not fit the declaration.",
    Status.WRONG_LAYOUT: "A tensor is strided, or misplaced in a GPU's memory.",
    Status.OVERLAP: "An output shares memory with another argument.",
    Status.WRONG_PROCESSOR: "This processor lacks a feature that the code uses.",
    Status.BAD_ENVIRONMENT: "TREADLE_NUM_THREADS is malformed.",
    Status.NEEDS_PYTHON: "The function calls Python, so only Python can call it.",
    Status.NO_DRIVER: "There is no usable GPU driver, or no GPU.",
    Status.DRIVER_ERROR: "The GPU's driver reports a failure.",
    Status.OUT_OF_MEMORY: "There is no room for a temporary.",
    Status.CHECK_FAILED: "A run-time check stopped ahead of a bad access.",
}


def identifiers(names: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """Distinct C identifiers. Names that are already valid have the first choice."""
    chosen: dict[int, str] = {}
    used = set(taken)
    plain = [re.sub(r"[^A-Za-z0-9_]", "_", name) for name in names]
    for position in sorted(range(len(names)), key=lambda at: plain[at] != names[at]):
        name, count = plain[position], 1
        while name in used:
            count += 1
            name = f"{plain[position]}_{count}"
        chosen[position] = name
        used.add(name)
    return [chosen[position] for position in range(len(names))]


def c_names(entries: Sequence[EntryPoint]) -> list[str]:
    """The C name of each function, and then of each `_wait` function for deferred checks.

    The prefix keeps a function called "main" or "exp" from replacing the program's own.
    """
    taken = [POOL_CONFIGURE, PARALLEL_FOR, ASK_PYTHON, *(each.symbol for each in entries)]
    names = identifiers([f"treadle_{each.name}" for each in entries], taken)
    waits = [f"{name}_wait" for name, e in zip(names, entries, strict=True) if e.defers_checks]
    return names + identifiers(waits, [*taken, *names])
