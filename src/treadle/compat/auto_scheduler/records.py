"""The log. Its lines are those of the tuner, and those that TVM wrote are read too."""

import json
import numbers
import os
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.compat.auto_scheduler.tasks import (
    KNOB,
    TEMPLATE,
    MeasureInput,
    MeasureResult,
    Record,
    Task,
    as_record,
    is_of,
)
from treadle.compat.auto_scheduler.workloads import State
from treadle.errors import warn
from treadle.runtime import files
from treadle.tune import record

__all__ = [
    "PythonBasedMeasureCallback",
    "RecordReader",
    "RecordToFile",
    "load_best_record",
    "load_records",
    "save_records",
]


def _foreign(line: bytes) -> Record | None:
    """The record on a line that TVM's auto_scheduler wrote."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match row:
        case {"i": [[str(key), str(target), *_], list()], "r": [[*costs], int(error), total, date]}:
            if target.strip() and all(isinstance(e, numbers.Real) for e in (*costs, total, date)):
                task = Task(key, target)
                trial = MeasureInput(task, State(0, task.target, is_foreign=True))
                return trial, MeasureResult(costs, error, "", total, date)
    return None


def load_records(filename: files.Path) -> Iterator[Record]:
    """Those that TVM wrote, and then Treadle's. Trials of autotvm's templates are passed over."""
    with record.opened(filename, "rb") as stream:
        lines = [(line, _foreign(line)) for line in stream]
    yield from (found for _, found in lines if found)
    ours = (b"\n" if found else line for line, found in lines)
    for trial, result in record.load_from_buffer(ours, files.name_of(filename)):
        if trial.task.name == TEMPLATE and len(trial.task.args) == 1 and KNOB in trial.config:
            yield as_record(Task(trial.task.args[0], trial.target), trial, result)


def records_if_any(filename: files.Path) -> list[Record]:
    return list(load_records(filename)) if os.path.isfile(files.name_of(filename)) else []


def load_best_record(
    filename: files.Path,
    workload_key: str | None = None,
    target: Any = None,
    include_compatible: bool = False,
) -> Record | tuple[None, None]:
    """The record with the least mean cost. One that TVM wrote counts only if Treadle has none."""
    if not os.path.exists(files.name_of(filename)):
        warn(f"there is no log {files.name_of(filename)!r}, so it has no best record")
        return None, None
    found = [e for e in load_records(filename) if is_of(e[0].task, workload_key, target)]
    good = [each for each in found if not each[1].error_no]
    best = min(good, key=lambda e: (e[0].state.is_foreign, e[1].measured.seconds), default=None)
    return best or (None, None)


def save_records(
    filename: files.Path, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
) -> None:
    """Append to a log."""
    pairs = zip(inputs, results, strict=True)
    record.append(filename, [(trial.for_the_tuner(), result.measured) for trial, result in pairs])


class RecordReader:
    def __init__(self, filename: files.Path) -> None:
        self.filename = filename

    def read_lines(self, max_lines: int | None = None, skip_lines: int = 0) -> tuple[Any, Any]:
        """A list of inputs, and one of their results."""
        chosen = list(self)[skip_lines:][: max_lines if max_lines and max_lines > 0 else None]
        return [trial for trial, _ in chosen], [result for _, result in chosen]

    def __iter__(self) -> Iterator[Record]:
        return load_records(self.filename)


class PythonBasedMeasureCallback:
    def callback(
        self, policy: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        """Called as results arrive."""
        raise NotImplementedError


class RecordToFile(PythonBasedMeasureCallback):
    """Appends each trial to a log. A search repeats none of the trials that the log holds."""

    def __init__(self, filename: files.Path = "auto_scheduler_tuning.json") -> None:
        self.filename = os.path.abspath(files.name_of(filename))

    def open(self) -> list[Record]:
        """The trials so far. A file that is no log, or cannot be written, is refused untouched."""
        found = records_if_any(self.filename)
        save_records(self.filename, [], [])
        return found

    def callback(
        self, policy: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]
    ) -> None:
        save_records(self.filename, inputs, results)
