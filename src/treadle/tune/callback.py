"""Tuning callbacks. Each is called with (tuner, inputs, results) as results arrive."""

import datetime
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.errors import TuningError
from treadle.runtime import files
from treadle.tune import record
from treadle.tune.strategy import Strategy
from treadle.tune.trials import MeasureInput, MeasureResult, Record

__all__ = ["Monitor", "log_to_file", "progress_bar"]

Callback = Callable[[Any, Sequence[MeasureInput], Sequence[MeasureResult]], object]
_PREFIXES = {"": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15}


def in_units(amount: float, si_prefix: str) -> float:
    if si_prefix not in _PREFIXES:
        raise TuningError(f"unknown si_prefix {si_prefix!r}", hint='use "k", "M", "G", "T" or "P"')
    return amount / 10.0 ** _PREFIXES[si_prefix]


def duration(seconds: float) -> str:
    """A time in a readable unit."""
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.4g} {unit}"
    return f"{seconds * 1e6:.4g} us"


@dataclass(frozen=True)
class LogWriter:
    """Appends to a log. A search repeats none of the trials that the log holds."""

    _stream: Any = field(hash=False)
    _path: str | None

    def open(self) -> list[Record]:
        """The trials so far. A file that is no log, or cannot be written, is refused untouched."""
        if self._path is None:
            return []
        found = list(record.load_from_file(self._path)) if os.path.isfile(self._path) else []
        record.append(self._path, [])
        return found

    def __call__(
        self, tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        records = list(zip(inputs, results, strict=True))
        if self._path is not None:
            record.append(self._path, records)
        elif self._stream is not None:
            record.write(self._stream, records)
            self._stream.flush()


def log_to_file(file_out: Any, protocol: str = "json") -> LogWriter:
    """Append each result to a path or an open file. Trials that a path holds are not repeated."""
    record.check_protocol(protocol)
    if record.is_stream(file_out):
        return LogWriter(file_out, None)
    return LogWriter(None, os.path.abspath(files.name_of(file_out)))


class Listener:
    """A callback that is also told when a search begins and ends, and counts its trials."""

    def __init__(self) -> None:
        self.tuners: Sequence[Strategy] = ()
        self.total = self.done = self._resumed = 0
        self._start = time.monotonic()

    def begin(self, tuners: Sequence[Strategy]) -> None:
        """There is one tuner for each kind of machine."""
        self.tuners, self._start = tuners, time.monotonic()
        self.done = self._resumed = sum(each.n_trial - each.ttl for each in tuners)
        self.total = sum(min(each.n_trial, len(each.space)) for each in tuners)

    def __call__(
        self, tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        self.done += len(results)

    def end(self) -> None:
        """Called however the search ends."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def time_left(self) -> str:
        if self.done == self._resumed:
            return "-:--:--"
        pace = self.elapsed / (self.done - self._resumed)
        return str(datetime.timedelta(seconds=round(max(self.total - self.done, 0) * pace)))


class _ProgressLine(Listener):
    """One line that is rewritten in place, which works in notebooks and in terminals."""

    def __init__(self, total: int | None, prefix: str, si_prefix: str) -> None:
        super().__init__()
        self._stated, self._prefix, self._si_prefix = total, prefix, si_prefix
        self.total, self._width = total or 0, 0
        in_units(0, si_prefix)

    def begin(self, tuners: Sequence[Strategy]) -> None:
        super().begin(tuners)
        self.total = self.total if self._stated is None else self._stated * len(tuners)

    def __call__(
        self, tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        super().__call__(tuner, inputs, results)
        times = results[-1].seconds, tuner.best_seconds
        if flop := in_units(tuner.task.flop, self._si_prefix):
            speeds = "/".join(f"{flop / max(each, 1e-12):7.2f}" for each in times)
            speeds += f" {self._si_prefix}FLOPS"
        else:
            speeds = "/".join(duration(each) if np.isfinite(each) else "-" for each in times)
        line = (
            f"{self._prefix} Current/Best: {speeds} | Progress: ({self.done}/{self.total}) | "
            f"{self.elapsed:.2f} s | {self.time_left} left"
        )
        self._width = max(self._width, len(line))
        print(f"\r{line:{self._width}}", end="", file=sys.stdout, flush=True)

    def end(self) -> None:
        if self._width:
            print(" Done." if sys.exception() is None else "", flush=True)
        self._width = 0


def progress_bar(total: int | None = None, prefix: str = "", si_prefix: str = "G") -> Listener:
    """Show the latest and the best speed, the count of trials, and the time left."""
    return _ProgressLine(total, prefix, si_prefix)


class Monitor:
    """Keeps the speed, in operations per second, and the date of each trial."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.scores: list[float] = []
        self.timestamps: list[float] = []

    def __call__(
        self, tuner: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        for trial, result in zip(inputs, results, strict=True):
            self.scores.append(trial.task.flop / max(result.seconds, 1e-12))
            self.timestamps.append(result.timestamp)

    def trial_scores(self) -> np.ndarray[Any, Any]:
        return np.array(self.scores)

    def trial_timestamps(self) -> np.ndarray[Any, Any]:
        return np.array(self.timestamps)
