"""Trials: a candidate (`MeasureInput`), and the result of measuring it (`MeasureResult`)."""

import enum
import math
import statistics
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from treadle.target import Target
from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.task import Task

# What AutoTVM logs as the cost of a failure.
FAILED_COST = 1e9


class MeasureErrorNo(enum.IntEnum):
    NO_ERROR = 0
    INSTANTIATION_ERROR = 1
    COMPILE_HOST = 2
    COMPILE_DEVICE = 3
    RUNTIME_DEVICE = 4
    WRONG_ANSWER = 5
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN_ERROR = 8


class MeasureInput(NamedTuple):
    # A log may name a target that Treadle lacks, and that stays a string.
    target: Target | str
    task: Task
    config: ConfigEntity


class _Figures(NamedTuple):
    costs: tuple[Any, ...]
    error_no: int
    all_cost: float
    timestamp: float


class MeasureResult(_Figures):
    """Seconds per call in each repeat, the error, the seconds that the trial took, and its date.

    `machine` names the processor or the GPU, and `message` says what went wrong. `fingerprint`
    is that of the program that was tried, where it is known.
    """

    machine: str | None = None
    message: str = ""
    fingerprint: Fingerprint | None = None

    def __new__(
        cls,
        costs: Iterable[Any],
        error_no: int,
        all_cost: float,
        timestamp: float,
        machine: str | None = None,
        message: str = "",
        fingerprint: Fingerprint | None = None,
    ) -> Self:
        result = super().__new__(cls, tuple(costs), error_no, all_cost, timestamp)
        result.machine, result.message, result.fingerprint = machine, message, fingerprint
        return result

    @property
    def seconds(self) -> float:
        """The mean time of a call. It is infinite for a failure."""
        return math.inf if self.error_no or not self.costs else statistics.fmean(self.costs)

    def __repr__(self) -> str:
        message = f", message={self.message!r}" if self.message else ""
        return f"{super().__repr__()[:-1]}{message})"


Record = tuple[MeasureInput, MeasureResult]


# A template's arguments, or None for the task's own, and a configuration.
Candidate = tuple[Any, ConfigEntity]
