"""Test-compiles users' LLVM code in a child process, since LLVM aborts on much bad input."""

import os
import pickle
import re
import subprocess
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite

from treadle import cache
from treadle.codegen.llvm import standalone
from treadle.codegen.llvm.machine import compiler_key, feature_string
from treadle.errors import TargetError
from treadle.target.cpu import Processor

# The name of a job in `standalone.py`, and its arguments.
Job = tuple[Hashable, ...]

_MOST_REMEMBERED = 4096
_LONGEST_DIAGNOSTIC = 600


class Outcome(NamedTuple):
    succeeded: bool
    # The job's result, or else what LLVM said.
    value: Any

    @property
    def lacks_instruction(self) -> bool:
        return not self.succeeded and "LLVM ERROR" in self.value

    @property
    def diagnostic(self) -> str:
        text = re.sub(r"LLVM (IR parsing error|bitcode parsing error|ERROR:)\s*", "", self.value)
        text = re.sub(r"<string>:(\d+):\d+: error:", r"line \1:", text).rstrip()
        text = re.sub(r".*: (Assertion )", r"LLVM stopped: \1", text)
        return (text.partition("\n")[0] if self.lacks_instruction else text)[:_LONGEST_DIAGNOSTIC]


_remembered: dict[tuple[Processor, Job], Outcome] = {}


def attempt(jobs: Sequence[Job], processor: Processor) -> list[Outcome]:
    """The outcome of each job. Those that are new share the cost of starting one Python."""
    outcomes = {job: known for job in jobs if (known := _remembered.get((processor, job)))}
    if new := [job for job in dict.fromkeys(jobs) if job not in outcomes]:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        for job, outcome in zip(new, _stored_or_run(new, processor), strict=True):
            outcomes[job] = _remembered[processor, job] = outcome
    return [outcomes[job] for job in jobs]


def _stored_or_run(jobs: list[Job], processor: Processor) -> list[Outcome]:
    keys = {job: ("trial", compiler_key(processor), job) for job in jobs}
    outcomes = {job: Outcome(*found) for job in jobs if (found := cache.load(keys[job]))}
    if new := [job for job in jobs if job not in outcomes]:
        for job, result in zip(new, _run(new, processor), strict=True):
            outcomes[job] = Outcome(*result)
            # A process that died with no message may have been killed, and may succeed next time.
            if outcomes[job].value != "LLVM crashed":
                cache.store(keys[job], result)
    return [outcomes[job] for job in jobs]


def _run(jobs: list[Job], processor: Processor) -> Any:
    try:
        child = subprocess.run(
            [sys.executable or "", "-P", "-S", standalone.__file__],
            input=pickle.dumps(((processor.name, feature_string(processor)), jobs)),
            capture_output=True,
            env={**os.environ, "PYTHONPATH": str(Path(llvmlite.__file__).parents[1])},
            check=False,
        )
        if child.returncode == 0 and child.stdout:
            return pickle.loads(child.stdout)
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    except OSError as error:
        reason = str(error)
    raise TargetError(
        f"cannot run {sys.executable!r} to check LLVM intrinsics and imports: {reason}",
        hint="set sys.executable to a Python that can import llvmlite",
    )
