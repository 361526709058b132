"""One launch on the simulator: builds its tables of words, and runs the scheduler on them."""

import ctypes
import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from treadle.arith.evaluate import evaluate
from treadle.codegen.llvm.machine import NativeCode
from treadle.codegen.simulated import races
from treadle.codegen.simulated.fragments import define_products
from treadle.codegen.simulated.layout import WORD_BYTES, BufferWord, LaunchWord, Stop
from treadle.codegen.simulated.scheduler import RUN_SYMBOL, define_scheduler
from treadle.codegen.simulated.threads import ThreadCode
from treadle.errors import DeviceError
from treadle.ir.expr import Expr, IntImm
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import Buffer
from treadle.runtime.backend import LaunchShape, Memory
from treadle.runtime.execution_engine import LoadedCode
from treadle.runtime.simulator.memory import WRITTEN, SimulatedMemory, zeros
from treadle.target.cpu import host_processor

REPORT_IT = "no schedule should cause this, so please report it with your program"
_RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


@functools.cache
def _library() -> tuple[LoadedCode, list[str]]:
    """The code that all kernels share."""
    module = ir.Module("simulator", ir.Context())
    define_scheduler(module)
    checks = [*races.define_checks(module), *define_products(module)]
    code = NativeCode(str(module), host_processor())
    return LoadedCode(code.object_file, [RUN_SYMBOL, *checks]), checks


def check_addresses() -> dict[str, int]:
    """What a kernel's code is linked against."""
    library, checks = _library()
    return {symbol: library.address(symbol) for symbol in checks}


def kernel_error(kernel: DeviceKernel, message: str, hint: str = REPORT_IT) -> DeviceError:
    return DeviceError(
        f"in the kernel of {kernel.stage}, {message}", source=kernel.source, hint=hint
    )


class SimulatedLaunch:
    def __init__(
        self,
        kernel: DeviceKernel,
        code: ThreadCode,
        shape: LaunchShape,
        memories: Sequence[Memory],
        scalars: Sequence[np.generic],
    ) -> None:
        self.kernel, self.code, self.shape = kernel, code, shape
        self._scalars = {
            var.serial: np.array([value], var.dtype.numpy)
            for var, value in zip(kernel.scalars, scalars, strict=True)
        }
        # Whatever the tables point to.
        self._kept: list[NDArray[Any]] = []
        self._outputs: list[SimulatedMemory] = []
        self.records: dict[Buffer, NDArray[np.int64]] = {}
        self.shared_starts = self._place_shared()
        threads, blocks = math.prod(shape.block), math.prod(shape.grid)
        assert threads <= races.MOST_THREADS
        frames = zeros(threads * code.frame_bytes // WORD_BYTES, np.int64, "private buffers")
        self.frames = frames.reshape(threads, -1)
        self.block_starts = zeros(blocks, np.int64, f"{blocks:,} blocks")

        buffers = [self._global(*each) for each in zip(kernel.buffers, memories, strict=True)]
        buffers += [self._shared(each) for each in kernel.shared]
        scalar_words = b"".join(x.tobytes().ljust(WORD_BYTES) for x in self._scalars.values())
        indices = np.indices(shape.block[::-1], np.int64).reshape(3, -1)[::-1].T
        rows = [[words.get(each, 0) for each in BufferWord] for words in buffers]
        given = {
            LaunchWord.GRID_X: shape.grid[0],
            LaunchWord.GRID_Y: shape.grid[1],
            LaunchWord.BLOCK_COUNT: blocks,
            LaunchWord.THREAD_COUNT: threads,
            LaunchWord.THREAD_INDICES: self._keep(np.ascontiguousarray(indices)),
            LaunchWord.FRAMES: self._keep(frames),
            LaunchWord.FRAME_BYTES: code.frame_bytes,
            LaunchWord.POSITION_WORDS: code.position_words,
            LaunchWord.BUFFERS: self._keep(np.array(rows, np.int64)),
            LaunchWord.SCALARS: self._keep(np.frombuffer(scalar_words, np.int64).copy()),
            LaunchWord.BLOCK_STARTS: self._keep(self.block_starts),
        }
        self.words = np.array([given.get(each, 0) for each in LaunchWord], np.int64)

    def value_of(self, size: Expr) -> int:
        if isinstance(size, IntImm):
            return size.value
        return int(evaluate([size], lambda var: self._scalars[var.serial])[0][0])

    def count_of(self, buffer: Buffer) -> int:
        return max(self.value_of(buffer.element_count), 0)

    def _keep(self, array: NDArray[Any]) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _new_records(self, buffer: Buffer, count: int) -> dict[BufferWord, int]:
        purpose = f"finding races on {buffer.name}"
        records = zeros(count * races.RECORDS_PER_ELEMENT, np.int64, purpose)
        self.records[buffer] = records.reshape(count, races.RECORDS_PER_ELEMENT)
        words = {BufferWord.RECORDS: records.ctypes.data}
        if buffer in self.code.atomic:
            words[BufferWord.ATOMICS] = self._keep(zeros(count, np.int64, purpose))
        return words

    def _global(self, buffer: Buffer, memory: Memory) -> dict[BufferWord, int]:
        assert isinstance(memory, SimulatedMemory)
        count, size, marks = self.count_of(buffer), buffer.dtype.bytes, memory.marks
        if count * size > memory.size:
            raise kernel_error(
                self.kernel, f"{buffer.name} needs {count * size:,} bytes, but has {memory.size:,}"
            )
        # One element that is marked as written stands for all, and is also safe to peek at.
        ones = np.full(size, WRITTEN, np.uint8)
        words = {
            BufferWord.DATA: self._keep(memory.data if count else ones),
            BufferWord.COUNT: count,
            BufferWord.MARKS: self._keep(ones if marks is None else marks),
            BufferWord.MARK_STRIDE: 0 if marks is None else size,
        }
        if buffer in self.code.stored:
            words |= self._new_records(buffer, count)
            self._outputs.append(memory)
        return words

    @functools.cached_property
    def _dynamic_memory(self) -> Any:
        return zeros(self.shape.dynamic_shared_bytes, np.uint8, "shared memory")

    def _shared(self, buffer: Buffer) -> dict[BufferWord, int]:
        count = self.count_of(buffer)
        if buffer in self.shared_starts and count:
            # Buffers that reuse bytes really share them, so a missing barrier spoils the result.
            data = self._dynamic_memory[self.shared_starts[buffer] :]
        else:
            data = zeros(max(count, 1) * buffer.dtype.bytes, np.uint8, buffer.name)
        return {
            BufferWord.DATA: self._keep(data),
            BufferWord.COUNT: count,
            BufferWord.START: self.shared_starts.get(buffer, 0),
            **self._new_records(buffer, count),
        }

    def _place_shared(self) -> dict[Buffer, int]:
        """Where each buffer starts in dynamic shared memory."""
        kernel, asked = self.kernel, self.shape.dynamic_shared_bytes
        if kernel.dynamic_offsets is None:
            return {}
        starts = dict(zip(kernel.shared, map(self.value_of, kernel.dynamic_offsets), strict=True))
        spans = sorted(
            (start, start + size, buffer.name)
            for buffer, start in starts.items()
            if (size := self.count_of(buffer) * buffer.dtype.bytes)
        )
        for start, end, name in spans:
            if start < 0 or end > asked:
                raise kernel_error(
                    self.kernel,
                    f"{name} is out of bounds: it lies at bytes {start:,} to {end:,} of shared "
                    f"memory, and the launch asks for {asked:,}",
                )
        return starts

    def run(self, thread_function: int) -> bool:
        """Whether every block ran without a fault. If not, the frames hold the faulty block."""
        self.words[LaunchWord.THREAD_FUNCTION] = thread_function
        is_sound = self._run_from(0)
        for memory in self._outputs:
            memory.drop_full_marks()
        return is_sound

    def run_later_blocks(self) -> None:
        """After a fault, let each remaining block go as far as it can."""
        self.words[LaunchWord.KEEPS_GOING] = 1
        self._run_from(int(self.words[LaunchWord.BLOCK]) + 1)

    def _run_from(self, block: int) -> bool:
        run = _RUN(_library()[0].address(RUN_SYMBOL))
        # Python cannot handle Ctrl-C while in machine code, so another thread does the work.
        with ThreadPoolExecutor(1, "treadle simulator") as worker:
            try:
                stop = worker.submit(lambda: run(self.words.ctypes.data, block)).result()
            except BaseException:
                self.words[LaunchWord.IS_CANCELLED] = 1
                raise
        return bool(stop == Stop.FINISHED)
