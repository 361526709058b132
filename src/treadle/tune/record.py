"""Reading and writing tuning logs, which have one trial on each line, as JSON.

docs/tuning.md gives the format. Every later release must read what an earlier one wrote.
"""

import contextlib
import fcntl
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any

from treadle.errors import LogError, TargetError, TreadleError
from treadle.runtime import files
from treadle.target import Target
from treadle.tune.choosing import Chooser, TrialGroup
from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.plain import kind_of, model_option
from treadle.tune.task import Task
from treadle.tune.trials import FAILED_COST, MeasureInput, MeasureResult, Record

__all__ = [
    "LOG_VERSION",
    "decode",
    "encode",
    "load_from_buffer",
    "load_from_file",
    "measure_str_key",
    "pick_best",
]

# AutoTVM's are 0.1 and 0.2.
LOG_VERSION = 1
_OPENINGS = b'{"input": [', b'{"i": ['
_BYTE_ORDER_MARK = "\ufeff"


class MissingLogError(LogError, FileNotFoundError):
    """There is no such file."""


def measure_str_key(inp: MeasureInput, include_config: bool = True) -> str:
    return f"{inp.target} {inp.task.workload} {inp.config if include_config else ''}"


def check_protocol(protocol: str) -> None:
    if protocol not in ("json", "pickle"):
        raise LogError(f"unknown protocol {protocol!r}", hint='use "json"')


def encode(inp: MeasureInput, result: MeasureResult, protocol: str = "json") -> str:
    """One line, with no newline. Either protocol gives JSON, since loading a pickle runs code."""
    check_protocol(protocol)
    costs = [FAILED_COST] if result.error_no else [float(each) for each in result.costs]
    figures = [costs, int(result.error_no), float(result.all_cost), float(result.timestamp)]
    try:
        _result(figures, {})
    except LogError as error:
        # One such line would make the whole log unreadable.
        hint = "times are finite and not negative; give a failure an error_no"
        raise LogError(f"cannot log a trial: {error.message}", hint=hint) from None
    name, *args = inp.task.workload
    row = {
        "input": [str(inp.target), name, args, {}],
        "config": inp.config.to_json_dict(),
        "result": figures,
        "version": LOG_VERSION,
        "machine": result.machine,
    }
    # Earlier releases ignore the keys that they do not know.
    optional = {"error": result.message, "edition": inp.task.edition}
    if fingerprint := _fingerprint(inp, result):
        optional |= {"formula": fingerprint.formula, "schedule": fingerprint.schedule}
    return json.dumps(row | {key: value for key, value in optional.items() if value})


def _fingerprint(inp: MeasureInput, result: MeasureResult) -> Fingerprint | None:
    """A result that the user measured has no fingerprint, so the template is run for one."""
    if result.fingerprint or result.error_no or inp.task.edition is None:
        return result.fingerprint
    return inp.task.fingerprint(ConfigEntity.from_json_dict(inp.config.to_json_dict()))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _result(figures: Any, row: dict[str, Any]) -> MeasureResult:
    machine, message = row.get("machine"), row.get("error", "")
    if not isinstance(machine, str | None) or not isinstance(message, str):
        raise LogError("its machine and its error must be strings")
    formula, schedule, edition = (row.get(key, "") for key in ("formula", "schedule", "edition"))
    if not all(isinstance(each, str) for each in (formula, schedule, edition)):
        raise LogError("its edition, its formula and its schedule must be strings")
    fingerprint = Fingerprint(formula, schedule) if formula else None
    match figures:
        case [[_, *_] as costs, int(error), total, date] if all(
            _is_number(each) and each >= 0 for each in (*costs, error, total, date)
        ):
            return MeasureResult(costs, error, total, date, machine, message, fingerprint)
    raise LogError(f"its result {figures!r:.80} is not [[seconds, ...], error, seconds, date]")


def _record(row: Any) -> Record:
    match row:
        case {"version": int() | float() as version} if version > LOG_VERSION:
            raise LogError(
                f"it has the version {version}, and this release reads up to {LOG_VERSION}",
                hint="upgrade Treadle",
            )
        case {
            "input": [str(target), str(name), list(args), dict()],
            "config": config,
            "result": figures,
            "version": int() | float(),
        }:
            pass
        case {"i": [str(target), str(name), list(args), dict(), _, dict(old)], "r": figures}:
            config = {"index": old.get("i"), "code_hash": old.get("c"), "entity": old.get("e")}
        case _:
            raise LogError("it is JSON, but lacks the input, config, result or version of a trial")
    task = Task(name, args)
    task.edition = row.get("edition")
    chosen: Target | str = target
    with contextlib.suppress(TargetError):
        chosen = task.target = Target(target)
    trial = MeasureInput(chosen, task, ConfigEntity.from_json_dict(config))
    return trial, _result(figures, row)


def decode(row: str, protocol: str = "json") -> Record:
    """The trial on a line of Treadle's, or of AutoTVM 0.6 to 0.19. Nothing in it is run."""
    check_protocol(protocol)
    try:
        return _record(json.loads(row))
    except json.JSONDecodeError as error:
        raise LogError(f"it is not JSON ({error.msg}, at column {error.colno})") from None
    except TreadleError as error:
        raise LogError(error.message, hint=error.hint) from None
    except (RecursionError, OverflowError, ValueError) as error:
        raise LogError(f"it is not a valid trial ({error})") from None


def _is_torn(line: bytes) -> bool:
    """Whether it is the start of a trial, left by a writer that died. A power cut adds zeros."""
    if line.endswith(b"\n"):
        return False
    start = line.removeprefix(_BYTE_ORDER_MARK.encode()).rstrip(b"\0")
    if not any(start[: len(each)] == each[: len(start)] for each in _OPENINGS):
        return False
    try:
        json.JSONDecoder().raw_decode(start.decode())
    except (ValueError, RecursionError):
        return True
    return b"\0" in line


def load_from_buffer(file: Iterable[str | bytes], name: str = "the log") -> Iterator[Record]:
    """The trials in an open file. Blank lines, comments and a torn last line are skipped."""
    name = getattr(file, "name", name)
    for number, given in enumerate(file, 1):
        line = given.encode(errors="surrogatepass") if isinstance(given, str) else given
        try:
            text = "" if _is_torn(line) else line.decode().lstrip(_BYTE_ORDER_MARK).strip()
            if text and not text.startswith("#"):
                yield decode(text)
        except UnicodeDecodeError:
            message = f"line {number} of {name} is not UTF-8 text"
            raise LogError(message, hint="save the log as UTF-8") from None
        except LogError as error:
            raise LogError(
                f"cannot read line {number} of {name}: {error.message}",
                hint=error.hint or "fix or delete that line",
            ) from None


@contextlib.contextmanager
def opened(path: files.Path, mode: str) -> Iterator[IO[bytes]]:
    name = files.name_of(path)
    try:
        with open(name, mode) as stream:
            yield stream
    except OSError as error:
        kind = MissingLogError if isinstance(error, FileNotFoundError) else LogError
        verb = "read" if mode == "rb" else "write"
        raise kind(f"cannot {verb} the log {name!r}: {error.strerror or error}") from None


def load_from_file(filepath: files.Path) -> Iterator[Record]:
    """The trials in a log, as pairs of a `MeasureInput` and a `MeasureResult`."""
    with opened(filepath, "rb") as stream:
        yield from load_from_buffer(stream)


def _end_last_line(stream: IO[bytes]) -> None:
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(size - 1, 0))
    if stream.read(1) in (b"", b"\n"):
        return
    stream.seek(0)
    *_, last = stream
    if _is_torn(last):
        stream.truncate(size - len(last))
    else:
        stream.write(b"\n")


def _lines(records: Iterable[Record]) -> str:
    return "".join(f"{encode(*record)}\n" for record in records)


def append(path: files.Path, records: Iterable[Record]) -> None:
    """Add trials to a log, in the place of a torn last line. Several processes may do so."""
    data = _lines(records).encode()
    is_plain = os.path.isfile(files.name_of(path))
    with opened(path, "a+b" if is_plain else "ab") as stream:
        if is_plain:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(stream, fcntl.LOCK_EX)
            _end_last_line(stream)
        stream.write(data)
        stream.flush()


def is_stream(given: Any) -> bool:
    """Some kinds of path have a `write` too, which replaces the file."""
    return hasattr(given, "write") and not isinstance(given, os.PathLike)


def write(stream: Any, records: Iterable[Record]) -> None:
    """Add trials to an open file, of text or of bytes."""
    text = _lines(records)
    try:
        stream.write(text)
    except TypeError:
        stream.write(text.encode())


def records_in(source: Any) -> Iterator[Record]:
    """The trials of a path, an open file, an iterable of trials, or an iterable of any of those."""
    match source:
        case None:
            return
        case str() | bytes() | os.PathLike():
            yield from load_from_file(os.fsdecode(source))
        case [MeasureInput() as trial, MeasureResult() as result]:
            yield trial, result
        case _ if hasattr(source, "readline"):
            yield from load_from_buffer(source)
        case Iterable():
            for each in source:
                yield from records_in(each)
        case _:
            raise LogError(f"expected a log's path, an open log or its trials, not {source!r:.80}")


def _worth_keeping(group: TrialGroup) -> list[Record]:
    """The fastest of each edition, and the one that the template would use now, if it is loaded."""
    editions: dict[str | None, TrialGroup] = defaultdict(TrialGroup)
    for record in group.records:
        editions[record[0].task.edition].add(record)
    kept = {id(each.fastest) for each in editions.values()}
    trial = group.fastest[0]
    if choice := Chooser(trial.target, trial.task.workload).choose(group):
        kept.add(id(choice.record))
    return [record for record in group.records if id(record) in kept]


def pick_best(in_file: Any, out_file: Any) -> None:
    """Write the fastest trial of each workload on each machine and `-model=`.

    Those in `out_file` compete too. Trials of different editions of a template do not, so an old
    time displaces no new one.
    """
    is_path = not is_stream(out_file)
    groups: dict[Any, TrialGroup] = defaultdict(TrialGroup)
    earlier = out_file if is_path and os.path.isfile(files.name_of(out_file)) else None
    for trial, result in records_in([in_file, earlier]):
        if result.seconds < math.inf:
            place = kind_of(trial.target), model_option(trial.target), result.machine
            groups[place, trial.task.workload].add((trial, result))
    best = [record for group in groups.values() for record in _worth_keeping(group)]
    if is_path:
        files.write(out_file, _lines(best))
    else:
        write(out_file, best)
