"""The mock driver's stream capture, graphs and timed events, by the rules in cuda.h."""

import contextlib
import ctypes
from ctypes import POINTER, c_float, c_int, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

from support.mock_status import LEGACY_STREAM, Code, Status, need

# On the mock GPU's clock a kernel takes the first. It idles for the second before each command that
# the host sends, as it does when Python is slow.
KERNEL_SECONDS, GAP_SECONDS = 2e-6, 50e-6
_GLOBAL, _RELAXED = 0, 2
_INT, _WORD = POINTER(c_int), POINTER(c_uint64)
PROTOTYPES = {
    "cuStreamCreate": [_WORD, c_uint],
    "cuStreamDestroy": [c_uint64],
    "cuStreamIsCapturing": [c_uint64, _INT],
    "cuStreamGetCaptureInfo": [c_uint64, _INT, _WORD, _WORD, c_void_p, c_void_p],
    "cuStreamBeginCapture": [c_uint64, c_int],
    "cuStreamEndCapture": [c_uint64, _WORD],
    "cuThreadExchangeStreamCaptureMode": [_INT],
    "cuGraphInstantiateWithFlags": [_WORD, c_uint64, c_uint64],
    "cuGraphUpload": [c_uint64, c_uint64],
    "cuGraphLaunch": [c_uint64, c_uint64],
    "cuGraphDestroy": [c_uint64],
    "cuGraphExecDestroy": [c_uint64],
    "cuDeviceGraphMemTrim": [c_int],
    "cuUserObjectCreate": [_WORD, c_void_p, c_void_p, c_uint, c_uint],
    "cuGraphRetainUserObject": [c_uint64, c_uint64, c_uint, c_uint],
    "cuEventRecordWithFlags": [c_uint64, c_uint64, c_uint],
    "cuEventElapsedTime": [POINTER(c_float), c_uint64, c_uint64],
}
# No graph records these, so they ruin a capture unless the thread's mode is relaxed.
UNSAFE = {
    *("cuMemAlloc", "cuMemFree", "cuMemAllocHost", "cuMemFreeHost", "cuMemPoolCreate"),
    *("cuModuleLoadData", "cuModuleUnload", "cuModuleGetFunction", "cuStreamSynchronize"),
}


@dataclass(eq=False)
class Graph:
    handle: int
    mode: int
    # The spans and the function of each command.
    commands: list = field(default_factory=list)
    allocations: set = field(default_factory=set)
    modules: set = field(default_factory=set)
    destructors: list = field(default_factory=list)
    is_ruined: bool = False


class GraphCalls:
    """A part of `MockDriver`."""

    def ruin(self, graphs, status=Code.STREAM_CAPTURE_UNSUPPORTED):
        for graph in graphs:
            graph.is_ruined = True
        need(not graphs, status)

    def check_is_safe(self, name):
        if name in UNSAFE and getattr(self._thread, "mode", _GLOBAL) != _RELAXED:
            self.ruin([e for gpu in self.gpus for e in gpu.captures.values() if e.mode != _RELAXED])

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self._thread.mode, mode[0] = mode[0], getattr(self._thread, "mode", _GLOBAL)

    def cuStreamCreate(self, out, flags):
        assert flags == 1, "a blocking stream's capture rules out the default stream"
        out[0] = self.new_stream()

    def cuStreamDestroy(self, stream):
        self.streams.remove(stream)

    def cuStreamIsCapturing(self, stream, out):
        graph = self.gpu.captures.get(self._stream(stream))
        out[0] = 0 if graph is None else 1 + graph.is_ruined

    def cuStreamGetCaptureInfo(self, stream, status, serial, out, dependencies, count):
        self.cuStreamIsCapturing(stream, status)
        if status[0] == 1:
            serial[0] = out[0] = self.gpu.captures[stream].handle

    def cuStreamBeginCapture(self, stream, mode):
        need(self._stream(stream) != LEGACY_STREAM, Code.STREAM_CAPTURE_UNSUPPORTED)
        graph = self.gpu.captures[stream] = Graph(next(self._handles), mode)
        self.gpu.graphs[graph.handle] = graph

    def cuStreamEndCapture(self, stream, out):
        graph = self.gpu.captures.pop(stream)
        if graph.is_ruined:
            self.cuGraphDestroy(graph.handle)
            raise Status(Code.STREAM_CAPTURE_INVALIDATED)
        assert graph not in self.gpu.captures.values(), "a stream is not joined"
        assert not graph.allocations, "a graph that keeps an allocation can be launched only once"
        out[0] = graph.handle

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        out[0] = handle = next(self._handles)
        self.gpu.graphs[handle] = self.gpu.graphs[graph]

    def cuGraphUpload(self, graph, stream):
        need(graph in self.gpu.graphs, Code.INVALID_VALUE)

    def cuGraphLaunch(self, handle, stream):
        gpu, graph = self.gpu, self.gpu.graphs[handle]
        assert graph.modules <= set(gpu.modules), "the graph's module has been unloaded"
        for at, (spans, run) in enumerate(graph.commands):
            gpu.enqueue(self._stream(stream), spans, run, gap=0 if at else GAP_SECONDS)

    def cuGraphDestroy(self, handle):
        graph = self.gpu.graphs.pop(handle)
        if graph not in self.gpu.graphs.values():
            self.gpu.queue += graph.destructors

    cuGraphExecDestroy = cuGraphDestroy

    def cuDeviceGraphMemTrim(self, device):
        """The mock keeps nothing."""

    def cuUserObjectCreate(self, out, data, destroy, count, flags):
        need(count > 0 and flags == 1, Code.INVALID_VALUE)
        out[0] = handle = next(self._handles)
        self.gpu.user_objects[handle] = lambda: ctypes.CFUNCTYPE(None, c_void_p)(destroy)(data)

    def cuGraphRetainUserObject(self, graph, handle, count, flags):
        assert (count, flags) == (1, 1), "the caller keeps a reference, so it is never destroyed"
        self.gpu.graphs[graph].destructors.append(self.gpu.user_objects.pop(handle))

    def cuEventRecordWithFlags(self, event, stream, flags):
        gpu, is_node = self.gpu, bool(flags)
        need(event in gpu.events, Code.INVALID_HANDLE)
        graph = gpu.captures.get(stream := self._stream(stream))
        need(graph or not is_node, Code.INVALID_VALUE)
        if event in gpu.times and (is_node or not graph):
            gpu.enqueue(stream, [], lambda: gpu.times.update({event: gpu.time}))
        gpu.events[event] = graph if graph and not is_node else gpu.clock(stream)

    def cuEventRecord(self, event, stream):
        self.cuEventRecordWithFlags(event, stream, 0)

    def cuStreamWaitEvent(self, stream, event, flags):
        gpu, recorded = self.gpu, self.gpu.events[event]
        graph = gpu.captures.get(stream := self._stream(stream))
        if isinstance(recorded, Graph):
            if stream == LEGACY_STREAM:
                self.ruin([recorded])
            gpu.captures[stream] = recorded
        elif graph:
            self.ruin([graph], Code.STREAM_CAPTURE_ISOLATION)
        else:
            gpu.learn(stream, recorded)

    def cuEventElapsedTime(self, out, start, end):
        times = [self.gpu.times.get(each) for each in (start, end)]
        need(None not in times, Code.INVALID_HANDLE)
        assert not self.gpu.queue, "the events may not have happened yet"
        out[0] = (times[1] - times[0]) * 1e3

    @contextlib.contextmanager
    def in_context(self):
        self.contexts.append(self.context_of(0))
        try:
            yield
        finally:
            self.contexts.pop()

    @contextlib.contextmanager
    def capturing(self, stream):
        """As `torch.cuda.graph` does on GPU 0, it waits first. It gives the graph's handle."""
        with self.in_context():
            self.cuCtxSynchronize()
            self.cuStreamBeginCapture(stream, _GLOBAL)
        try:
            yield self.gpus[0].captures[stream].handle
        finally:
            with self.in_context():
                self.cuStreamEndCapture(stream, [0])

    def replay(self, graph, stream):
        with self.in_context():
            self.cuGraphLaunch(graph, stream)
