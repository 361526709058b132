"""A pool of worker processes on one machine. They talk through pipes, and are replaced on death."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import TuningError
from treadle.tune.job import Outcome, Phase
from treadle.tune.trials import MeasureErrorNo
from treadle.version import __version__

# A worker is replaced after this many, since LLVM never frees all the memory of a module.
_REQUESTS_PER_PROCESS = 1000
_STDERR_TAIL_BYTES = 400


class _Process:
    def __init__(self, path: Sequence[str]) -> None:
        (theirs_in, ours_out), (ours_in, theirs_out) = os.pipe(), os.pipe()
        self._requests, self._replies = os.fdopen(ours_out, "wb"), os.fdopen(ours_in, "rb")
        self._errors = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        program = Path(__file__).with_name("worker.py")
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", program, json.dumps([theirs_in, theirs_out, path])],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=(theirs_in, theirs_out),
                # Ctrl-C is for the tuner, which then ends its workers.
                start_new_session=True,
            )
        finally:
            os.close(theirs_in)
            os.close(theirs_out)
        self.requests_left, self.has_sample = _REQUESTS_PER_PROCESS, False
        self._is_killed = False

    @property
    def is_usable(self) -> bool:
        return self.requests_left > 0 and self._child.poll() is None

    def ask(self, method: str, *args: Any) -> Any:
        """The answer, or an `Outcome` that says how the process died."""
        phase, start, fingerprint = Phase.STARTING, time.perf_counter(), None
        self.requests_left -= 1
        try:
            pickle.dump(pickle.dumps((method, args)), self._requests)
            self._requests.flush()
            while (reply := pickle.load(self._replies))[0] in ("phase", "fingerprint"):
                if reply[0] == "phase":
                    phase, start = reply[1], time.perf_counter()
                else:
                    fingerprint = reply[1]
            # What this request printed must not be quoted as the cause of a later crash.
            self._errors.truncate(self._errors.seek(0))
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            reply = "done", self._death(phase, time.perf_counter() - start)
        kind, value = reply
        if kind == "error":
            raise TuningError(value[0], hint=value[1])
        if kind == "last":
            self.requests_left = 0
        return value._replace(fingerprint=fingerprint) if isinstance(value, Outcome) else value

    def _death(self, phase: Phase, seconds: float) -> Outcome:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(1)
        self.kill()
        status, is_running = self._child.returncode, phase is Phase.RUNNING
        if status == -signal.SIGALRM:
            error_no = MeasureErrorNo.RUN_TIMEOUT if is_running else MeasureErrorNo.BUILD_TIMEOUT
            return Outcome(error_no, f"it passed its time limit while {phase}", seconds=seconds)
        printed = ""
        with contextlib.suppress(OSError, ValueError):
            self._errors.seek(max(self._errors.seek(0, os.SEEK_END) - _STDERR_TAIL_BYTES, 0))
            printed = self._errors.read().decode(errors="replace").strip()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        message = f"its process died while {phase} ({cause})" + (f": {printed}" if printed else "")
        error_no = MeasureErrorNo.RUNTIME_DEVICE if is_running else MeasureErrorNo.COMPILE_HOST
        return Outcome(error_no, message, seconds=seconds)

    def kill(self) -> None:
        """Kill it and its children, such as a compiler that hangs."""
        if not self._is_killed:  # Its pid may since have been reused.
            self._is_killed = True
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def close(self) -> None:
        self.kill()
        for each in (self._requests, self._replies, self._errors):
            with contextlib.suppress(OSError):
                each.close()


def _close_all(processes: set[_Process], owner: int) -> None:
    for each in list(processes) if os.getpid() == owner else ():
        each.close()


class WorkerPool:
    """Each thread that calls it gets a process. They end when it is closed or collected.

    If the device admits only one process, the threads take turns with one.
    """

    def __init__(self, job: bytes, path: Sequence[str], version: str) -> None:
        if version != __version__:
            raise TuningError(f"it has Treadle {__version__}, and the tuner has {version}")
        self._recipe = job, path, version
        self._job, self._path = job, list(dict.fromkeys([*map(str, sys.path), *path]))
        self._processes: set[_Process] = set()
        self._idle: list[_Process] = []
        self._lock, self._sampling = threading.Lock(), threading.Lock()
        self._sample: Any = None
        self._machine: str | None = None
        # None until the first process has said.
        self._is_exclusive: bool | None = None
        self._turn = threading.Lock()
        self.close = weakref.finalize(self, _close_all, self._processes, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        """Dask may spill it to disk."""
        return WorkerPool, self._recipe

    def _release(self, process: _Process) -> None:
        with self._lock:
            if process.is_usable and self.close.alive:
                self._idle.append(process)
                return
            self._processes.discard(process)
        process.close()

    def _take(self) -> _Process:
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).is_usable:
                    return process
                self._processes.discard(process)
                process.close()
            if not self.close.alive:
                raise TuningError("the search has ended")
            self._processes.add(process := _Process(self._path))
        try:
            answer = process.ask("start", self._job)
            if isinstance(answer, Outcome):
                raise TuningError(f"a worker cannot start: {answer.message}")
            if self._is_exclusive is None:
                self._is_exclusive = process.ask("is_exclusive") is True
        except TuningError:
            process.kill()
            self._release(process)
            raise
        self._machine = answer
        return process

    @contextlib.contextmanager
    def _process(self) -> Iterator[_Process]:
        with self._turn:
            if self._is_exclusive is None:
                self._release(self._take())
        with self._turn if self._is_exclusive else contextlib.nullcontext():
            process = self._take()
            try:
                yield process
            finally:
                self._release(process)

    def _ask(self, method: str, *args: Any) -> Any:
        with self._process() as process:
            if method == "trial" and not process.has_sample:
                # If the first configuration fails, each process makes its own sample.
                if not isinstance(self._sample, Outcome):
                    process.ask("adopt", self._sample)
                process.has_sample = True
            return process.ask(method, *args)

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of `Evaluator` in a worker. "machine" returns the machine's name."""
        if method == "machine":
            with self._process():
                return self._machine
        if method == "trial":
            with self._sampling:
                self._sample = self._sample or self._ask("first_sample")
        return self._ask(method, *args)
