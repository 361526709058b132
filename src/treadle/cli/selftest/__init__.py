"""`treadle selftest`: checks each device against NumPy, and prints a report for a bug report.

The checks run in other processes, so that a fault, a crash or a hang costs only its own check.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, Any, NamedTuple

from treadle.errors import TargetError

# The whole run, and one check, in seconds.
_TIME_LIMIT, _CHECK_LIMIT = 110.0, 45.0
_WORKER = "-m", "treadle.cli.selftest.worker"
_QUOTED_LINES = 30
PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "FAILED", "skipped", "NOT RUN"


class Result(NamedTuple):
    check: str
    verdict: str
    seconds: float = 0
    # Why it was skipped, or how it failed.
    details: str = ""


class _Ended(Exception):
    """A worker has stopped before it answered."""


class _Worker:
    """A process that answers each line with a line of JSON."""

    def __init__(self, folder: str, deadline: float) -> None:
        self._deadline, self._errors = deadline, tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [sys.executable, "-P", *_WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            # An empty cache makes the compilers run.
            env=os.environ | {"TREADLE_CACHE_DIR": folder},
            bufsize=0,
        )
        self._answers: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=[self._child.stdout], daemon=True).start()

    def _listen(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                self._answers.put(line)
        self._answers.put(b"")

    def ask(self, *request: str) -> Any:
        limit = max(min(_CHECK_LIMIT, self._deadline - time.monotonic()), 0)
        assert self._child.stdin is not None
        try:
            self._child.stdin.write(json.dumps(request).encode() + b"\n")
            line = self._answers.get(timeout=limit)
        except queue.Empty:
            # It prints where each of its threads is.
            self._child.send_signal(signal.SIGABRT)
            raise self._ended(f"it gave no answer in {limit:.0f} s") from None
        except OSError:
            line = b""
        if not line.endswith(b"\n"):
            raise self._ended("its process ended")
        return json.loads(line)

    def _ended(self, how: str) -> _Ended:
        try:
            status = self._child.wait(timeout=1)
            how += f" ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
        except subprocess.TimeoutExpired:
            pass
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").splitlines()
        kept = [each for each in lines if each and not each.startswith("Extension modules")]
        return _Ended("\n".join([how, *kept[:_QUOTED_LINES]]))

    def close(self) -> None:
        assert self._child.stdin is not None
        self._child.kill()
        self._child.stdin.close()
        self._errors.close()
        self._child.wait()


def _run_checks(
    device: str, checks: Sequence[str], folder: str, deadline: float, stop: threading.Event
) -> Iterator[Result]:
    worker = None
    try:
        for check in checks:
            if (start := time.monotonic()) >= deadline or stop.is_set():
                yield Result(check, NOT_RUN, details="the time ran out")
                continue
            worker = worker or _Worker(folder, deadline)
            try:
                verdict, details = worker.ask(device, check)
            except _Ended as ended:
                verdict, details = FAILED, str(ended)
            if verdict == FAILED:
                # A GPU that has faulted refuses all further work of that process.
                worker.close()
                worker = None
            yield Result(check, verdict, time.monotonic() - start, details)
    finally:
        if worker is not None:
            worker.close()


def _survey(kind: str, folder: str, deadline: float) -> Any:
    """The devices of one kind and the checks, from a process that a broken driver may crash."""
    worker = _Worker(folder, deadline)
    try:
        return worker.ask(kind)
    except _Ended as ended:
        return {"failure": str(ended), "present": {}}
    finally:
        worker.close()


def _say(text: str = "") -> None:
    home = str(Path.home())
    print(text.replace(f"{home}{os.sep}", f"~{os.sep}") if len(home) > 1 else text, flush=True)


def _chosen(names: Sequence[str]) -> dict[str, set[str]]:
    """The devices that are named of each kind. An empty set stands for all of that kind."""
    kinds = "cuda", "opencl", "cpu", "simulator"
    chosen: dict[str, set[str]] = {} if names else {kind: set() for kind in kinds}
    for name in names:
        kind, has_number, number = name.partition(":")
        if kind not in kinds or (has_number and not number.isdecimal()):
            raise TargetError(
                f"unknown device {name!r}: use cpu, cuda, opencl or simulator, or one as in cuda:1"
            )
        chosen.setdefault(kind, set()).update([f"{kind}:{int(number)}"] if has_number else [])
    return {kind: set() if kind in names else chosen[kind] for kind in kinds if kind in chosen}


def _find_devices(
    names: Sequence[str], surveys: dict[str, Any], failures: list[tuple[str, Result]]
) -> dict[str, Any]:
    """The description and the checks of each device to test. One that was asked for must exist."""
    devices = {}
    for kind, wanted in _chosen(names).items():
        found = surveys[kind]
        if "failure" in found:
            failures.append((kind, Result("finding the devices", FAILED, details=found["failure"])))
            continue
        for name, description in found["present"].items():
            if name in wanted or not wanted:
                devices[name] = description, found["checks"]
        for name in sorted(wanted - set(found["present"])) or [kind] * (not found["present"]):
            _say(f"{name} is absent: {found['absence']}")
            if names:
                failures.append((name, Result("being present", FAILED, details=found["absence"])))
    return devices


def run(names: Sequence[str]) -> int:
    """Test the named devices, or all that are present, and give the exit status."""
    from treadle.cli.selftest import versions
    from treadle.runtime.thread_pool import usable_cpus

    start, kinds, stop = time.monotonic(), _chosen(names), threading.Event()
    deadline, failures, counts = start + _TIME_LIMIT, list[tuple[str, Result]](), Counter[str]()
    _say("\n".join(versions.lines()))
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        ThreadPoolExecutor(max(usable_cpus(), 2)) as pool,
    ):
        found = pool.map(lambda kind: _survey(kind, folder, deadline), kinds)
        surveys = dict(zip(kinds, found, strict=True))
        devices = _find_devices(names, surveys, failures)
        counts[FAILED] += len(failures)
        results = {name: queue.SimpleQueue[Result]() for name in devices}

        def test(name: str, earlier: Sequence[Future[None]]) -> None:
            wait(earlier)
            left = list(devices[name][1])
            try:
                for each in _run_checks(name, devices[name][1], folder, deadline, stop):
                    results[name].put(each)
                    left.pop(0)
            except OSError as error:
                for check in left:
                    results[name].put(Result(check, FAILED, details=f"no process for it: {error}"))

        try:
            # OpenCL may reach the same GPUs, and one of them may admit only one process.
            on_cuda = list[Future[None]]()
            is_exclusive = surveys.get("cuda", {}).get("is_exclusive")
            for name in devices:
                earlier = on_cuda if is_exclusive and name.startswith("opencl") else ()
                on_cuda += [pool.submit(test, name, earlier)] * name.startswith("cuda")
            for name, (description, checks) in devices.items():
                _say(f"\n{name}: {description}")
                for result in (results[name].get() for _ in checks):
                    has_run = result.verdict in (PASSED, FAILED)
                    note = f"{result.seconds:4.1f} s" if has_run else result.details
                    _say(f"  {result.check:<20}{result.verdict:<9}{note}")
                    counts[result.verdict] += 1
                    failures += [(name, result)] * (result.verdict == FAILED)
        finally:
            stop.set()
    for name, result in failures:
        _say(f"\n{name}, {result.check}:\n{textwrap.indent(result.details.rstrip(), '    ')}")
    tally = ", ".join(f"{count} {verdict.lower()}" for verdict, count in counts.items() if count)
    _say(f"\n{tally}, in {time.monotonic() - start:.0f} s")
    return int(bool(counts[FAILED] or counts[NOT_RUN]))
