"""A queue of requests for machines that may join and leave. Each request is answered once."""

import contextlib
import itertools
import queue
import threading
from abc import ABC, abstractmethod
from collections import Counter
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Self

from treadle.errors import TreadleError, user_source
from treadle.tune.job import Outcome
from treadle.tune.trials import MeasureErrorNo
from treadle.tune.worker_pool import WorkerPool
from treadle.version import __version__

# A candidate that this many workers were lost with may be what kills them.
_MOST_LOSSES = 5


class NodeLost(Exception):
    """The request was not answered, and no later one will be."""


class Node(ABC):
    """A machine that takes requests. `slots` is how many it can work on at once."""

    slots: int
    machine: str | None = None
    # It can be lost without having died, as when the scheduler stops.
    is_lost = has_died = False

    @abstractmethod
    def call(self, method: str, *args: Any) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...


class LocalNode(Node):
    def __init__(self, job: bytes, slots: int) -> None:
        self._pool, self.slots = WorkerPool(job, [], __version__), slots

    def call(self, method: str, *args: Any) -> Any:
        return self._pool.call(method, *args)

    def close(self) -> None:
        self._pool.close()


@dataclass(order=True)
class _Request:
    rank: tuple[int, int]
    call: tuple[Any, ...] = field(compare=False)
    answer: Future[Any] = field(compare=False, default_factory=Future)
    losses: int = field(compare=False, default=0)


class JobQueue:
    """A thread for each slot of each node takes the requests for that node's kind of machine."""

    # Whether results are passed on in the order of their requests.
    keeps_order = True

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._queues: dict[str | None, queue.PriorityQueue[_Request]] = {}
        self._serials, self._lock = itertools.count(), threading.Lock()
        self._closed = threading.Event()
        # For errors in the threads, which have no user code on their stacks.
        self._source = user_source()
        # Raised later, by the thread that runs the search.
        self.warnings: queue.SimpleQueue[str] = queue.SimpleQueue()

    @property
    def machines(self) -> list[str | None]:
        """The kinds of machine, those with the most slots first."""
        return sorted(self._queues, key=lambda each: (-self.slots[each], each))

    @property
    def slots(self) -> Counter[str | None]:
        with self._lock:
            present = [each for each in self._nodes if not each.is_lost]
        return Counter(each.machine for each in present for _ in range(each.slots))

    def add(self, node: Node) -> None:
        with self._lock:
            self._nodes.append(node)
            requests = self._queues.setdefault(node.machine, queue.PriorityQueue())
        for _ in range(node.slots):
            threading.Thread(target=self._serve, args=(node, requests), daemon=True).start()

    def submit(self, machine: str | None, method: str, *args: Any) -> Future[Any]:
        # The tuner cannot propose candidates until it has their features, so those go first.
        request = _Request((method != "features", next(self._serials)), (method, *args))
        self._queues[machine].put(request)
        return request.answer

    def _answer(self, node: Node, request: _Request) -> bool:
        """Whether the request is settled."""
        try:
            if not request.answer.cancelled():
                request.answer.set_result(node.call(*request.call))
        except NodeLost:
            node.is_lost, request.losses = True, request.losses + node.has_died
            if request.losses < _MOST_LOSSES:
                return False
            message = f"{request.losses} workers died while measuring it"
            request.answer.set_result(Outcome(MeasureErrorNo.UNKNOWN_ERROR, message))
        except Exception as error:
            if isinstance(error, TreadleError):
                error.source = self._source
            request.answer.set_exception(error)
        return True

    def _serve(self, node: Node, requests: queue.PriorityQueue[_Request]) -> None:
        while not (self._closed.is_set() or node.is_lost):
            # A request may be cancelled while it is being answered.
            with contextlib.suppress(queue.Empty, InvalidStateError):
                request = requests.get(timeout=0.5)
                if node.is_lost or not self._answer(node, request):
                    requests.put(request)

    def _fail(self, machine: str | None, error: Exception) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                with contextlib.suppress(InvalidStateError):
                    self._queues[machine].get_nowait().answer.set_exception(error)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            nodes = list(self._nodes)
        for node in nodes:
            node.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
