"""Times on the GPU's own clock."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from treadle.errors import TreadleError
from treadle.runtime.cuda_context import Context

# Making a graph takes time for each launch in it, so a longer run replays one.
_MOST_CALLS_IN_A_GRAPH = 256


class Stopwatch:
    """Two events on `stream`. Its driver objects last until `cleanup` is closed."""

    def __init__(self, context: Context, stream: int, cleanup: contextlib.ExitStack) -> None:
        self._context, self._stream, self._cleanup = context, stream, cleanup
        self._start, self._end = (self._new("cuEventCreate", "cuEventDestroy", 0) for _ in "ab")

    def _new(self, create: str, destroy: str, *args: Any) -> Any:
        made = self._context.call(create, *args)
        self._cleanup.callback(self._quietly, destroy, made)
        return made

    def _quietly(self, name: str, *args: Any) -> None:
        """After a fault every call fails, and only the first failure says why."""
        with contextlib.suppress(TreadleError):
            self._context.call(name, *args)

    def _elapsed(self) -> float:
        self._context.call("cuStreamSynchronize", self._stream)
        milliseconds = ctypes.c_float()
        events = (ctypes.c_void_p(int(each)) for each in (self._start, self._end))
        self._context.call_in_c("cuEventElapsedTime", ctypes.byref(milliseconds), *events)
        return milliseconds.value / 1e3

    def around(self, work: Callable[[], None]) -> float:
        """The seconds of `work`, with any in which the GPU waits for the host."""
        self._context.call("cuEventRecord", self._start, self._stream)
        work()
        self._context.call("cuEventRecord", self._end, self._stream)
        return self._elapsed()


class GraphStopwatch(Stopwatch):
    """Replays calls from a graph that also holds the events, so no time of the host's counts.

    `enqueue` makes one call on the stream that it is given.
    """

    def __init__(
        self,
        context: Context,
        stream: int,
        cleanup: contextlib.ExitStack,
        enqueue: Callable[[int], None],
    ) -> None:
        # Otherwise the driver would keep the temporaries' memory for later graphs.
        cleanup.callback(self._quietly, "cuDeviceGraphMemTrim", context.device)
        super().__init__(context, stream, cleanup)
        # The default stream cannot be captured.
        is_apart = int(context.api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._recording = int(self._new("cuStreamCreate", "cuStreamDestroy", is_apart))
        self._enqueue, self._graphs = enqueue, dict[int, Any]()

    @contextlib.contextmanager
    def _capturing(self) -> Iterator[list[Any]]:
        call, api, graph = self._context.call, self._context.api, list[Any]()
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call("cuStreamBeginCapture", self._recording, relaxed)
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(TreadleError):
                self._new("cuStreamEndCapture", "cuGraphDestroy", self._recording)
            raise
        graph.append(self._new("cuStreamEndCapture", "cuGraphDestroy", self._recording))

    def _graph(self, count: int) -> Any:
        if count not in self._graphs:
            call = self._context.call
            as_a_node = int(self._context.api.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
            with self._capturing() as captured:
                call("cuEventRecordWithFlags", self._start, self._recording, as_a_node)
                for _ in range(count):
                    self._enqueue(self._recording)
                call("cuEventRecordWithFlags", self._end, self._recording, as_a_node)
            made = self._new("cuGraphInstantiate", "cuGraphExecDestroy", captured[0], 0)
            # A first launch would do this while its kernels run.
            call("cuGraphUpload", made, self._stream)
            self._graphs[count] = made
        return self._graphs[count]

    def seconds(self, number: int) -> float:
        """The time of that many calls."""
        whole, rest = divmod(number, _MOST_CALLS_IN_A_GRAPH)
        total = 0.0
        for count in [_MOST_CALLS_IN_A_GRAPH] * whole + [rest] * bool(rest):
            self._context.call("cuGraphLaunch", self._graph(count), self._stream)
            total += self._elapsed()
        return total
