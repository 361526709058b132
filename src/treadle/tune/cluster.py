"""Measuring on a Dask cluster.

Each Dask worker holds a `WorkerPool` as the result of a task, so its processes end when the tuner's
client goes away. A candidate never runs in the Dask worker itself, so it cannot kill one.
"""

import contextlib
import sys
import time
import uuid
from threading import Event, Thread
from typing import Any

from treadle.errors import TuningError
from treadle.runtime.device import cpu
from treadle.tune.config import ConfigEntity
from treadle.tune.extras import imported
from treadle.tune.fingerprints import Fingerprint
from treadle.tune.job_queue import JobQueue, Node, NodeLost
from treadle.tune.machines import machine_of
from treadle.tune.task import Task
from treadle.tune.worker_pool import WorkerPool
from treadle.version import __version__

_POLL_SECONDS = 0.25
# A search starts without a worker that is busy for longer than this.
_PROBE_SECONDS = 60


class NoWorkersError(TuningError):
    """A kind of machine has had no worker for too long."""


class _DaskNode(Node):
    def __init__(self, client: Any, address: str, slots: int, job: bytes) -> None:
        self._client, self.address, self.slots = client, address, slots
        self._job, self._pool = job, None
        self._closed = False

    def _submit(self, name: str, function: Any, *args: Any) -> Any:
        key = f"treadle-{name}-{uuid.uuid4().hex}"
        return self._client.submit(function, *args, key=key, workers=[self.address])

    def call(self, method: str, *args: Any) -> Any:
        future = None
        try:
            if self._pool is None:
                path = _Opaque([str(each) for each in sys.path])
                self._pool = self._submit("pool", _pool, self._job, path, __version__)
            future, done = self._submit(method, _call, self._pool, method, _Opaque(args)), Event()
            future.add_done_callback(lambda _: done.set())
            while not (self.is_lost or self._closed):
                # A worker may also be lost between finishing and handing over its result.
                with contextlib.suppress(TimeoutError):
                    if done.wait(_POLL_SECONDS):
                        return future.result(timeout=1)
        except Exception as error:
            self.has_died |= isinstance(error, imported("distributed", "a cluster").KilledWorker)
            if future is not None and future.status == "error" and not self.has_died:
                raise
        finally:
            with contextlib.suppress(Exception):
                if future is not None:
                    future.release()
        raise NodeLost

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(Exception):
            if self._pool is not None:
                self._pool.release()


class _Opaque:
    """Keeps Dask from searching a value for tasks and keys."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _pool(job: bytes, path: _Opaque, version: str) -> WorkerPool:
    return WorkerPool(job, path.value, version)


def _call(pool: WorkerPool, method: str, args: _Opaque) -> Any:
    return pool.call(method, *args.value)


def _connected(address: str) -> Any:
    kind = imported("distributed", "a cluster").Client
    # One that fails to start must be closed here, or it holds up the exit for a minute.
    client = kind.__new__(kind)
    try:
        kind.__init__(client, address, set_as_default=False)
        return client
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        with contextlib.suppress(Exception):
            client.close()
        raise TuningError(
            f"cannot connect to the Dask scheduler at {address}: {error}",
            hint="start one with `dask scheduler`, and give the address that it prints",
        ) from None


class Cluster(JobQueue):
    """A job queue that follows the scheduler's list of workers, and probes each new one."""

    keeps_order = False

    def __init__(
        self,
        client: Any,
        task: Task,
        job: bytes,
        most_slots: int,
        wanted: str | None,
        patience: float,
    ) -> None:
        super().__init__()
        self._is_ours = isinstance(client, str)
        self._client = _connected(client) if self._is_ours else client
        self._job, self._wanted, self._patience = job, wanted, patience
        self._most_slots = most_slots
        self._first, self._here = task.first_fingerprint, machine_of(cpu())
        self._known: dict[str, _DaskNode] = {}
        self._refusals: list[TuningError] = []
        self._has_started = False

    def _compare_formulas(self, node: _DaskNode) -> None:
        """A worker imports its own copy of the template's other modules, which may be older."""
        match node.call("fingerprints", [ConfigEntity(0, None, {}).to_json_dict()]):
            case [Fingerprint(formula)] if self._first and formula != self._first.formula:
                fault = "the template declares another formula there than here"
                if node.machine == self._here:
                    raise TuningError(fault, hint="copy what it imports to the worker's machine")
                # On another kind of machine, a template may declare another formula on purpose.
                self.warnings.put(f"the Dask worker {node.address} is used, but {fault}")

    def _probe(self, node: _DaskNode) -> None:
        try:
            node.machine = node.call("machine")
            if (self._wanted or "") in (node.machine or ""):
                self._compare_formulas(node)
        except NodeLost:
            node.is_lost = True
        except Exception as error:
            reason, hint = getattr(error, "message", repr(error)), getattr(error, "hint", None)
            message = f"the Dask worker {node.address} cannot be used: {reason}"
            self._refusals.append(TuningError(message, source=self._source, hint=hint))
            self.warnings.put(message)
        else:
            is_wanted = (self._wanted or "") in (node.machine or "")
            # A kind of machine that joins after the start has no search to work for.
            if is_wanted and (not self._has_started or node.machine in self._queues):
                self.add(node)
                return
            message = f"no Dask worker is a {self._wanted!r}; {node.address} is a {node.machine!r}"
            self._refusals.append(TuningError(message, source=self._source))
        node.close()

    def _refresh(self) -> list[Thread]:
        present, has_scheduler = {}, False
        with contextlib.suppress(Exception):
            present, has_scheduler = self._client.nthreads(), True
        for address in self._known.keys() - present.keys():
            self._known[address].has_died, self._known[address].is_lost = has_scheduler, True
        for node in [each for each in self._known.values() if each.is_lost]:
            self._known.pop(node.address).close()
        probes = []
        for address in present.keys() - self._known.keys():
            node = _DaskNode(
                self._client, address, min(present[address], self._most_slots), self._job
            )
            self._known[address] = node
            probes.append(Thread(target=self._probe, args=(node,), daemon=True))
            probes[-1].start()
        return probes

    def start(self) -> None:
        """Wait for a worker, and probe all that are there by then."""
        start, probes = time.monotonic(), self._refresh()
        while probes or not self._queues:
            waited = time.monotonic() - start
            if self._queues and waited > _PROBE_SECONDS:
                break
            if self._refusals and not probes:
                raise self._refusals[0]
            if waited > self._patience + _PROBE_SECONDS * bool(probes):
                raise NoWorkersError(
                    f"no Dask worker has answered in {waited:.0f} s",
                    hint="start some with `dask worker ADDRESS`",
                )
            if probes:
                probes[0].join(_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)
            probes = [each for each in probes if each.is_alive()] or self._refresh()
        self._has_started = True
        Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        last_seen = dict.fromkeys(self.machines, time.monotonic())
        while not self._closed.wait(_POLL_SECONDS):
            self._refresh()
            now, slots = time.monotonic(), self.slots
            for machine, when in last_seen.items():
                if slots[machine]:
                    last_seen[machine] = now
                elif now - when > self._patience:
                    message = f"there has been no Dask worker of {machine} for {now - when:.0f} s"
                    hint = "start some, and run the search again: it resumes from its log"
                    self._fail(machine, NoWorkersError(message, source=self._source, hint=hint))

    def close(self) -> None:
        super().close()
        for node in list(self._known.values()):
            node.close()
        if self._is_ours:
            with contextlib.suppress(OSError):
                self._client.close()
