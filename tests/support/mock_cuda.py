"""A CUDA driver for machines without a GPU, which sits below the real cuda-bindings.

It is stricter than NVIDIA's. It reads each kernel's architecture and parameter sizes from the
cubin, runs a launch (on the simulator) only when somebody waits for it, and notes as a violation
whatever the documentation leaves undefined. That includes any two commands that conflict over
memory, unless a stream, an event or the host orders them. No stream waits for the default one by
itself, as PyTorch's do not. It is the oldest driver that the installed cuda-bindings admits, and
lacks every later version of a function. Once loaded it stays, so it needs a process of its own.
"""

import copy
import ctypes
import fcntl
import importlib.metadata
import itertools
import math
import struct
import subprocess
import threading
import traceback
from collections import Counter
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

import numpy as np

from support import mock_graphs
from support.mock_graphs import GAP_SECONDS, KERNEL_SECONDS, GraphCalls
from support.mock_status import LEGACY_STREAM, Code, Status, need
from treadle.arith.evaluate import evaluate
from treadle.runtime import cuda_backend, cuda_driver
from treadle.runtime.backend import LaunchShape
from treadle.runtime.simulator import Simulator

# cuda-bindings finds every function of the driver through this one.
_STUB = """
void *(*lookup)(const char *name, int version);
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *found) {
    *function = lookup(name, version);
    return *function ? 0 : 500;
}
"""


_WORDS = {
    code: (f"CUDA_ERROR_{code.name}".encode(), f"mock {code.name.lower()}".encode())
    for code in Code
}
_INT, _WORD = POINTER(c_int), POINTER(c_uint64)
_PROTOTYPES = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDriverGetVersion": [_INT],
    "cuDeviceGetCount": [_INT],
    "cuDeviceGet": [_INT, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetAttribute": [_INT, c_int, c_int],
    "cuDeviceTotalMem": [_WORD, c_int],
    "cuDevicePrimaryCtxRetain": [_WORD, c_int],
    "cuCtxPushCurrent": [c_uint64],
    "cuCtxPopCurrent": [_WORD],
    "cuCtxSynchronize": [],
    "cuStreamSynchronize": [c_uint64],
    "cuMemAlloc": [_WORD, c_size_t],
    "cuMemFree": [c_uint64],
    "cuMemAllocHost": [_WORD, c_size_t],
    "cuMemFreeHost": [c_uint64],
    "cuMemPoolCreate": [_WORD, _INT],
    "cuMemPoolSetAttribute": [c_uint64, c_int, _WORD],
    "cuMemAllocFromPoolAsync": [_WORD, c_size_t, c_uint64, c_uint64],
    "cuMemAllocAsync": [_WORD, c_size_t, c_uint64],
    "cuMemFreeAsync": [c_uint64, c_uint64],
    "cuMemcpyDtoH": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyHtoDAsync": [c_uint64, c_void_p, c_size_t, c_uint64],
    "cuMemcpyDtoHAsync": [c_void_p, c_uint64, c_size_t, c_uint64],
    "cuMemcpyDtoDAsync": [c_uint64, c_uint64, c_size_t, c_uint64],
    "cuEventCreate": [_WORD, c_uint],
    "cuEventRecord": [c_uint64, c_uint64],
    "cuEventDestroy": [c_uint64],
    "cuStreamWaitEvent": [c_uint64, c_uint64, c_uint],
    "cuModuleLoadData": [_WORD, c_void_p],
    "cuModuleUnload": [c_uint64],
    "cuModuleGetFunction": [_WORD, c_uint64, c_char_p],
    "cuFuncGetAttribute": [_INT, c_int, c_uint64],
    "cuFuncSetAttribute": [c_uint64, c_int, c_int],
    "cuLaunchKernel": [c_uint64, *[c_uint] * 7, c_uint64, POINTER(c_void_p), c_void_p],
    **mock_graphs.PROTOTYPES,
}
_FIRST_CONTEXT = 0x1000
TOOLKIT = int(importlib.metadata.version("cuda-bindings").partition(".")[0])
_LAUNCH_LIMITS = 2**31 - 1, 65535, 65535, 1024, 1024, 64


def read_cubin(address):
    """The compute capability, and for each kernel the sizes of its parameters."""
    header = ctypes.string_at(address, 64)
    need(header[:4] == b"\x7fELF", Code.INVALID_VALUE)
    table, flags = struct.unpack_from("QI", header, 40)
    count, names_at = struct.unpack_from("HH", header, 60)
    sections = list(struct.iter_unpack("I20xQQ24x", ctypes.string_at(address + table, 64 * count)))
    kernels = {}
    for name_at, start, size in sections:
        name = ctypes.string_at(address + sections[names_at][1] + name_at).decode()
        if name.startswith(".nv.info."):
            kernels[name.removeprefix(".nv.info.")] = _sizes(
                ctypes.string_at(address + start, size)
            )
    # Version 8 of NVIDIA's ELF format moved the architecture up by a byte.
    return divmod(flags >> 8 * (header[8] >= 8) & 0xFF, 10), kernels


def _sizes(attributes):
    has_payload, parameter_info = 4, 0x17
    sizes, at = {}, 0
    while at < len(attributes):
        form, kind, length = struct.unpack_from("BBH", attributes, at)
        if kind == parameter_info:
            position, bits = struct.unpack_from("H2xI", attributes, at + 8)
            sizes[position] = bits >> 18
        at += 4 + (length if form == has_payload else 0)
    return [sizes[position] for position in range(len(sizes))]


@dataclass
class MockGpu:
    capability: tuple[int, int]
    shared_bytes: int = 99 << 10
    capacity: int = 64 << 20
    memories: dict = field(default_factory=dict)
    modules: dict = field(default_factory=dict)
    functions: dict = field(default_factory=dict)
    fault: int = 0
    has_pools: bool = True
    pools: set = field(default_factory=set)
    # The addresses that came from a pool.
    pooled: set = field(default_factory=set)
    events: dict = field(default_factory=dict)
    # For each stream, how many commands of each stream come before its next one.
    clocks: dict = field(default_factory=dict)
    # The same for the host.
    finished: Counter = field(default_factory=Counter)
    # Start, end, whether it writes, stream and number, of what the host has not waited for.
    accesses: list = field(default_factory=list)
    queue: list = field(default_factory=list)
    races: list = field(default_factory=list)
    # The graph of each stream that is being captured, and each graph by its handles.
    captures: dict = field(default_factory=dict)
    graphs: dict = field(default_factory=dict)
    user_objects: dict = field(default_factory=dict)
    # Its clock, and when each timed event happened.
    time: float = 0.0
    times: dict = field(default_factory=dict)
    # If it is in the exclusive-process mode, the open file that its process locks.
    lock: object = None
    # Whether it reaches all the host's memory, and runs each command at once.
    is_the_host: bool = False

    def clock(self, stream):
        return self.clocks.get(stream, Counter()) | self.finished

    def learn(self, stream, clock):
        self.clocks[stream] = self.clock(stream) | clock

    def check_order(self, clock, spans, what):
        for start, end, writes in spans:
            for other_start, other_end, other_writes, stream, number in self.accesses:
                conflicts = (writes or other_writes) and start < other_end and other_start < end
                if conflicts and clock[stream] < number:
                    stack = "".join(traceback.format_stack())
                    self.races.append(f"{stack}{what} races with stream {stream:#x}")

    def elapse(self, seconds):
        self.time += seconds

    def enqueue(self, stream, spans, run=lambda: None, gap=GAP_SECONDS):
        """Each span is a start, an end, and whether the command writes there."""
        if graph := self.captures.get(stream):
            need(not graph.is_ruined, Code.STREAM_CAPTURE_INVALIDATED)
            graph.commands.append((spans, run))
            return
        self.clocks[stream] = clock = self.clock(stream) + Counter([stream])
        self.check_order(clock, spans, f"a command on stream {stream:#x}")
        self.accesses += [(*span, stream, clock[stream]) for span in spans]
        self.queue += lambda: self.elapse(gap), run
        if self.is_the_host:
            self.wait_for(stream)

    def wait_for(self, *streams):
        while self.queue:
            self.queue.pop(0)()
        for stream in streams:
            self.finished = self.clock(stream)
        self.accesses = [each for each in self.accesses if self.finished[each[3]] < each[4]]
        need(not self.fault, self.fault)

    def allocate(self, size):
        need(size, Code.INVALID_VALUE)
        used = sum(each.size for each in self.memories.values())
        need(size + used <= self.capacity, Code.OUT_OF_MEMORY)
        memory = Simulator().allocate(size)
        memory.upload(np.full(size, 0xEE, np.uint8))
        self.memories[memory.address] = memory
        return memory

    def view(self, address, size=None):
        """The memory from here on, for `size` bytes or to the end of its block."""
        blocks = [m for m in self.memories.values() if 0 <= address - m.address < m.size]
        if not blocks and self.is_the_host:
            blocks = [host := Simulator().allocate(0)]
            host.data = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
            host.address = address
        need(blocks, Code.INVALID_VALUE)
        part, data = copy.copy(blocks[0]), blocks[0].data[address - blocks[0].address :]
        need(size is None or 0 < size <= data.size, Code.INVALID_VALUE)
        part.data, part.address, part.size = data[:size], address, data[:size].size
        return part


class MockDriver(GraphCalls):
    def __init__(self, library):
        self._callbacks = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *types)(self._entry(name))
            for name, types in _PROTOTYPES.items()
        }
        self._lookup = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._find)
        slot = c_void_p.in_dll(ctypes.CDLL(library), "lookup")
        slot.value = ctypes.cast(self._lookup, c_void_p).value
        self._lock, self._handles = threading.RLock(), iter(range(0x10000, 1 << 60, 16))
        self._thread, load = threading.local(), cuda_backend.CudaBackend.load

        def load_and_tell(gpu, code):
            self._thread.code = code  # The simulator runs this, since it cannot run a cubin.
            return load(gpu, code)

        cuda_backend.CudaBackend.load = load_and_tell
        self.reset()

    def _find(self, name, version):
        found = self._callbacks.get(name) if version <= 1000 * TOOLKIT else None
        return ctypes.cast(found, c_void_p).value

    def reset(self):
        """Be a driver that nothing has started, and make Treadle forget the last one."""
        self.gpus = [MockGpu((8, 6)), MockGpu((9, 0), 227 << 10), MockGpu((7, 0))]
        self.version, self.is_started = 1000 * TOOLKIT, False
        self.calls, self.violations, self.loaded = [], [], []
        for gpu in self.gpus:
            gpu.races = self.violations
        # Each launch's stream, kernel and buffers.
        self.streams, self.launches = {LEGACY_STREAM}, []
        # The status that a call with this number or name returns, instead of doing anything.
        self.failures = {}
        self.contexts.clear()
        if cuda_driver.driver.cache_info().currsize:
            cuda_driver.driver().guard.flag.value = True  # As a fork would.
        cuda_driver.driver.cache_clear()
        cuda_backend._gpu.cache_clear()

    @property
    def contexts(self):
        """This thread's stack."""
        return self._thread.__dict__.setdefault("contexts", [])

    @property
    def gpu(self):
        need(self.contexts, Code.INVALID_CONTEXT)
        return self.gpus[self.contexts[-1] - _FIRST_CONTEXT]

    def context_of(self, index):
        return _FIRST_CONTEXT + index

    def new_stream(self):
        self.streams.add(handle := next(self._handles))
        return handle

    def _stream(self, handle):
        need(not handle or handle in self.streams, Code.INVALID_HANDLE)
        return handle or LEGACY_STREAM

    def _entry(self, name):
        def entry(*args):
            with self._lock:
                try:
                    if not name.startswith("cuGetError"):
                        self.calls.append(name)
                        status = self.failures.get(len(self.calls) - 1) or self.failures.get(name)
                        need(not status, status)
                        need(self.is_started or name == "cuInit", Code.NOT_INITIALIZED)
                        self.check_is_safe(name)
                    getattr(self, name)(*args)
                except Status as error:
                    return error.args[0]
                except Exception:
                    self.violations.append(traceback.format_exc())
                    return Code.UNKNOWN
                return 0

        return entry

    def cuInit(self, flags):
        need(self.gpus, Code.NO_DEVICE)
        self.is_started = True

    def cuGetErrorName(self, status, out):
        need(status in _WORDS, Code.INVALID_VALUE)
        out[0] = _WORDS[status][0]

    def cuGetErrorString(self, status, out):
        need(status in _WORDS, Code.INVALID_VALUE)
        out[0] = _WORDS[status][1]

    def cuDriverGetVersion(self, out):
        out[0] = self.version

    def cuDeviceGetCount(self, out):
        out[0] = len(self.gpus)

    def cuDeviceGet(self, out, index):
        need(0 <= index < len(self.gpus), Code.INVALID_DEVICE)
        out[0] = index

    def cuDeviceGetName(self, out, length, index):
        name = f"Mock GPU {index}\0".encode()
        ctypes.memmove(out, name.ljust(length, b"?"), length)

    def cuDeviceGetAttribute(self, out, attribute, index):
        gpu = self.gpus[index]
        # The numbers of CUdevice_attribute in cuda.h.
        limits = {1: 1024, 2: 1024, 3: 1024, 4: 64, 8: 48 << 10, 10: 32, 97: gpu.shared_bytes}
        own = {20: 3 * bool(gpu.lock), 75: gpu.capability[0], 76: gpu.capability[1]}
        out[0] = (limits | own | {115: gpu.has_pools})[attribute]

    def cuDeviceTotalMem(self, out, index):
        out[0] = self.gpus[index].capacity

    def cuDevicePrimaryCtxRetain(self, out, index):
        try:
            if lock := self.gpus[index].lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Status(Code.DEVICE_UNAVAILABLE) from None
        out[0] = self.context_of(index)

    def cuCtxPushCurrent(self, context):
        need(0 <= context - _FIRST_CONTEXT < len(self.gpus), Code.INVALID_CONTEXT)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out):
        need(self.contexts, Code.INVALID_CONTEXT)
        out[0] = self.contexts.pop()

    def cuCtxSynchronize(self):
        self.ruin(list(self.gpu.captures.values()))
        self.gpu.wait_for(*self.streams)

    def cuStreamSynchronize(self, stream):
        self.ruin([graph for each, graph in self.gpu.captures.items() if each == stream])
        self.gpu.wait_for(self._stream(stream))

    def cuEventCreate(self, out, flags):
        out[0] = handle = next(self._handles)
        self.gpu.events[handle] = Counter()
        if not flags:
            self.gpu.times[handle] = None

    def cuEventDestroy(self, event):
        del self.gpu.events[event]

    def cuMemAlloc(self, out, size):
        out[0] = self.gpu.allocate(size).address

    def cuMemFree(self, address):
        gpu = self.gpu
        span = address, address + gpu.memories.pop(address).size, True
        gpu.check_order(gpu.finished, [span], "freeing")

    def cuMemAllocHost(self, out, size):
        self.cuMemAlloc(out, size)  # The host can reach all the memory of a mock.

    def cuMemFreeHost(self, address):
        self.cuMemFree(address)

    def cuMemPoolCreate(self, out, properties):
        pinned, no_handles, on_a_device = 1, 0, 1
        wanted = [pinned, no_handles, on_a_device, self.contexts[-1] - _FIRST_CONTEXT]
        need(self.gpu.has_pools and properties[:4] == wanted, Code.INVALID_VALUE)
        out[0] = handle = next(self._handles)
        self.gpu.pools.add(handle)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        release_threshold = 4
        need(pool in self.gpu.pools and attribute == release_threshold, Code.INVALID_VALUE)
        assert value[0], "the pool keeps nothing"

    def cuMemAllocFromPoolAsync(self, out, size, pool, stream):
        need(pool in self.gpu.pools, Code.INVALID_VALUE)
        self.cuMemAllocAsync(out, size, stream)

    def cuMemAllocAsync(self, out, size, stream):
        gpu = self.gpu
        need(gpu.has_pools, Code.INVALID_VALUE)
        out[0] = address = gpu.allocate(size).address
        gpu.pooled.add(address)
        if graph := gpu.captures.get(stream):
            graph.allocations.add(address)
        gpu.enqueue(self._stream(stream), [(address, address + size, True)])

    def cuMemFreeAsync(self, address, stream):
        gpu = self.gpu
        gpu.pooled.remove(address)
        if graph := gpu.captures.get(stream):
            graph.allocations.remove(address)
        end = address + (memory := gpu.memories.pop(address)).size
        gpu.enqueue(self._stream(stream), [(address, end, True)], lambda: memory.data.fill(0xEE))
        gpu.accesses = [each for each in gpu.accesses if not address <= each[0] < end]

    def _copy(self, target, source, size, stream, *spans):
        kept = [self.gpu.view(start, size) for start, _ in spans]
        spans = [(start, start + size, writes) for start, writes in spans]
        self.gpu.enqueue(
            self._stream(stream), spans, lambda: kept and ctypes.memmove(target, source, size)
        )

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, (target, True))

    def cuMemcpyDtoH(self, target, source, size):
        self.cuMemcpyDtoHAsync(target, source, size, LEGACY_STREAM)
        self.gpu.wait_for(LEGACY_STREAM)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, (source, False))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        assert abs(target - source) >= size, "copy overlaps"
        self._copy(target, source, size, stream, (target, True), (source, False))

    def cuModuleLoadData(self, out, image):
        gpu, code = self.gpu, self._thread.code
        (major, minor), sizes = read_cubin(image)
        need(major == gpu.capability[0] and minor <= gpu.capability[1], Code.NO_BINARY_FOR_GPU)
        self.loaded.append(f"sm_{major}{minor}")
        parts = zip(code.symbols, code.kernels, Simulator().load(code), strict=True)
        out[0] = handle = next(self._handles)
        gpu.modules[handle] = {name: (kernel, run, sizes[name]) for name, kernel, run in parts}

    def cuModuleUnload(self, module):
        self.gpu.check_order(self.gpu.finished, [(module, module + 1, True)], "unloading")
        del self.gpu.modules[module]

    def cuModuleGetFunction(self, out, module, name):
        need(module in self.gpu.modules, Code.INVALID_HANDLE)
        need(name.decode() in self.gpu.modules[module], Code.NOT_FOUND)
        out[0] = handle = next(self._handles)
        self.gpu.functions[handle] = {"module": module, "name": name.decode(), "most": 48 << 10}

    def cuFuncGetAttribute(self, out, attribute, function):
        need(function in self.gpu.functions, Code.INVALID_HANDLE)
        static_shared_bytes = 1
        out[0] = {static_shared_bytes: 0}[attribute]

    def cuFuncSetAttribute(self, function, attribute, value):
        max_dynamic_shared_bytes = 8
        need(attribute == max_dynamic_shared_bytes, Code.INVALID_VALUE)
        need(0 <= value <= self.gpu.shared_bytes, Code.INVALID_VALUE)
        self.gpu.functions[function]["most"] = value

    def cuLaunchKernel(self, handle, *args):
        gpu, (*extents, shared_bytes, stream, pointers, extra) = self.gpu, args
        need(handle in gpu.functions, Code.INVALID_HANDLE)
        function = gpu.functions[handle]
        need(
            min(extents) > 0 and shared_bytes <= function["most"] and not extra, Code.INVALID_VALUE
        )
        is_within = all(map(int.__le__, extents, _LAUNCH_LIMITS))
        need(is_within and math.prod(extents[3:]) <= 1024, Code.INVALID_VALUE)
        kernel, run, sizes = gpu.modules[function["module"]][function["name"]]
        types = [np.dtype(np.uint64)] * len(kernel.buffers) + [
            v.dtype.numpy for v in kernel.scalars
        ]
        values = [
            np.frombuffer(ctypes.string_at(pointers[at], size), dtype).reshape(())[()]
            for at, (size, dtype) in enumerate(zip(sizes, types, strict=True))
        ]
        addresses = [int(each) for each in values[: len(kernel.buffers)]]
        shape = LaunchShape(tuple(extents[:3]), tuple(extents[3:]), shared_bytes)
        scalars = values[len(addresses) :]
        known = {
            v.serial: np.array([each]) for v, each in zip(kernel.scalars, scalars, strict=True)
        }
        spans, memories = [(function["module"], function["module"] + 1, False)], []
        for address, buffer in zip(addresses, kernel.buffers, strict=True):
            assert address % buffer.dtype.bytes == 0, f"{buffer.name} is misaligned"
            (count,) = evaluate([buffer.element_count], lambda var: known[var.serial])
            size = int(np.ravel(count)[0]) * buffer.dtype.bytes
            memories.append(gpu.view(address, size) if size else Simulator().allocate(0))
            spans.append((address, address + size, buffer in kernel.written))
        for (start, end, writes), (other, other_end, also) in itertools.combinations(spans, 2):
            assert not ((writes or also) and start < other_end and other < end), "buffers overlap"

        def execute():
            run(shape, memories, scalars)
            gpu.elapse(KERNEL_SECONDS)

        gpu.enqueue(self._stream(stream), spans, execute)
        if graph := gpu.captures.get(stream):
            graph.modules.add(function["module"])
        self.launches.append((stream, kernel.name, addresses))


def compile_stub(folder):
    library = str(folder / "libcuda.so.1")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", library]
    subprocess.run(["gcc", *options], input=_STUB, text=True, check=True)
    return library
