"""Measuring the candidates of one task, on this machine or on a cluster."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from treadle.errors import TuningError, warn
from treadle.runtime.thread_pool import usable_cpus
from treadle.tune.cluster import Cluster
from treadle.tune.config import ConfigEntity
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.job import Outcome, packed_job
from treadle.tune.job_queue import JobQueue, LocalNode
from treadle.tune.settings import (
    BuildResult,
    LocalBuilder,
    LocalRunner,
    MeasureOption,
    Runner,
    measure_option,
)
from treadle.tune.task import Task
from treadle.tune.trials import FAILED_COST, Candidate, MeasureErrorNo, MeasureInput, MeasureResult

__all__ = [
    "BuildResult",
    "LocalBuilder",
    "LocalRunner",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "Runner",
    "create_measure_batch",
    "measure_option",
]

# Each process holds a copy of the arguments, and on a GPU a context too.
_MOST_PROCESSES, _MOST_GPU_PROCESSES = 32, 8
# How many candidates one request lowers. A request on Dask costs about as much as one of them.
_FEWEST_LOWERED, _MOST_LOWERED = 8, 16
# How many candidates one request fingerprints, which is much quicker.
_MOST_DECLARED = 64

Wait = Callable[[list[Future[Any]]], object]


def checked_option(given: Any) -> MeasureOption:
    if not isinstance(given, Mapping | None):
        raise TuningError(f"expected what measure_option gives, not {given!r}")
    return measure_option(**(given or {}))


class Measurer:
    def __init__(self, task: Task, option: MeasureOption, jobs: JobQueue, folder: str) -> None:
        self.jobs, self._task, self._folder = jobs, task, folder
        self._runner = option["runner"]

    def _path(self, trial: MeasureInput) -> str:
        return os.path.join(self._folder, f"{id(trial)}.tar")

    def submit(self, machine: str | None, trial: MeasureInput, best: float) -> Future[Outcome]:
        config = trial.config.to_json_dict()
        if isinstance(self._runner, Runner):
            return self.jobs.submit(machine, "export", config, self._path(trial))
        return self.jobs.submit(machine, "trial", config, best)

    def result(self, machine: str | None, trial: MeasureInput, outcome: Outcome) -> MeasureResult:
        if isinstance(self._runner, Runner) and not outcome.error_no:
            built = BuildResult(self._path(trial), outcome.arg_info, None, outcome.seconds)
            (result,) = self._runner.run([trial], [built])
            with contextlib.suppress(OSError):
                os.remove(self._path(trial))
            # A runner may give one object for many trials.
            return MeasureResult(*result, result.machine, result.message, outcome.fingerprint)
        costs, error_no = outcome.costs or (FAILED_COST,), int(outcome.error_no)
        details = machine, outcome.message, outcome.fingerprint
        return MeasureResult(costs, error_no, outcome.seconds, time.time(), *details)

    def _for_each(
        self, machine: str | None, method: str, items: list[Any], size: int, wait: Wait
    ) -> list[Any]:
        """A worker's answer for each item, or None if it hangs or crashes on that one."""
        groups = [items[at : at + size] for at in range(0, len(items), size)]
        answers = [self.jobs.submit(machine, method, group) for group in groups]
        wait(answers)
        found = []
        for group, answer in zip(groups, answers, strict=True):
            if not isinstance(answer.result(), Outcome):
                found += answer.result()
            elif len(group) > 1:
                found += self._for_each(machine, method, group, 1, wait)
            else:
                found.append(None)
        return found

    def fingerprints(
        self, machine: str | None, configs: Sequence[ConfigEntity]
    ) -> list[Fingerprint | None]:
        """The fingerprints on that machine, where the template may declare another program."""
        items = [each.to_json_dict() for each in configs]
        return self._for_each(machine, "fingerprints", items, _MOST_DECLARED, futures.wait)

    def features(
        self,
        machine: str | None,
        candidates: Sequence[Candidate],
        wait: Wait = futures.wait,
    ) -> list[Any]:
        """The features of each candidate, or None if it is refused, hangs or crashes."""
        share = math.ceil(len(candidates) / max(self.jobs.slots[machine], 1))
        items = [(args, config.to_json_dict()) for args, config in candidates]
        size = min(max(share, _FEWEST_LOWERED), _MOST_LOWERED)
        return self._for_each(machine, "features", items, size, wait)

    def forward_warnings(self) -> None:
        while not self.jobs.warnings.empty():
            warn(self.jobs.warnings.get())


@contextlib.contextmanager
def measuring(task: Task, option: MeasureOption, runs: bool = True) -> Iterator[Measurer]:
    """Workers for a task, which end with the block. Unless it `runs`, no device is needed."""
    if isinstance(option["runner"], Runner):
        option["runner"].set_task(task)
    job, wanted = packed_job(task, option, runs), option["machine"]
    with contextlib.ExitStack() as stack:
        is_exported = isinstance(option["runner"], Runner)
        folder = stack.enter_context(tempfile.TemporaryDirectory()) if is_exported else ""
        most = _MOST_PROCESSES if task.target.kind.is_cpu else _MOST_GPU_PROCESSES
        asked = option["builder"].n_parallel
        if option["client"] is None:
            node = LocalNode(job, asked or min(usable_cpus(), most))
            stack.callback(node.close)
            node.machine, jobs = node.call("machine"), stack.enter_context(JobQueue())
            if (wanted or "") not in (node.machine or ""):
                raise TuningError(f"this machine is a {node.machine!r}, not a {wanted!r}")
            jobs.add(node)
        else:
            cluster = Cluster(
                option["client"], task, job, asked or most, wanted, option["patience"]
            )
            jobs = stack.enter_context(cluster)
            jobs.start()
        yield Measurer(task, option, jobs, folder)


def create_measure_batch(
    task: Task, option: MeasureOption | None = None
) -> Callable[[Sequence[MeasureInput]], list[MeasureResult]]:
    """A function that measures a list of `MeasureInput`, all on one kind of machine."""
    checked = checked_option(option)

    def measure_batch(measure_inputs: Sequence[MeasureInput]) -> list[MeasureResult]:
        with measuring(task, checked) as measurer:
            machine = measurer.jobs.machines[0]
            answers = [(x, measurer.submit(machine, x, math.inf)) for x in measure_inputs]
            return [measurer.result(machine, trial, each.result()) for trial, each in answers]

    vars(measure_batch)["n_parallel"] = checked["builder"].n_parallel or usable_cpus()
    return measure_batch
