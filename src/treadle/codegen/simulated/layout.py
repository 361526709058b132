"""The simulator's data layout: tables of words that Python, the scheduler and threads share."""

from enum import IntEnum, IntFlag

from llvmlite import ir

from treadle.codegen.llvm.builder import I64, POINTER, Builder, Type, Value, constant

WORD_BYTES = 8


class LaunchWord(IntEnum):
    """One launch. A phase is what a block does between two barriers."""

    # Set by Python.
    THREAD_FUNCTION = 0
    GRID_X = 1
    GRID_Y = 2
    BLOCK_COUNT = 3
    THREAD_COUNT = 4
    # Points to threadIdx.x, y and z of each thread.
    THREAD_INDICES = 5
    FRAMES = 6
    FRAME_BYTES = 7
    # How many words of a frame, from `FrameWord.SYNC_POINT` on, say where its thread waits.
    POSITION_WORDS = 8
    # Points to the `BufferWord`s of each global buffer, and then of each shared one.
    BUFFERS = 9
    # Points to a word for each scalar.
    SCALARS = 10
    # Points to where the scheduler notes the first phase of each block.
    BLOCK_STARTS = 11
    IS_CANCELLED = 12
    # If set, a block that goes wrong is abandoned and the next one runs.
    KEEPS_GOING = 13
    # Kept by the scheduler. The last three are in the format of `races`.
    BLOCK = 14
    BLOCK_X = 15
    BLOCK_Y = 16
    BLOCK_Z = 17
    BLOCK_START = 18
    PHASE_START = 19
    RUNNING = 20


class BufferWord(IntEnum):
    # Points to at least one element, even if the buffer has none.
    DATA = 0
    COUNT = 1
    # Where the buffer starts in dynamic shared memory.
    START = 2
    # Points to the two `races` records of each element, if the kernel writes the buffer.
    RECORDS = 3
    # Points to bytes that are all ones where the data is written. Global buffers only.
    MARKS = 4
    # The stride between the marks of two elements. Zero if they are all written.
    MARK_STRIDE = 5
    # Points to one more record for each element, if the kernel updates the buffer atomically.
    ATOMICS = 6


class FrameWord(IntEnum):
    """The start of a thread's frame. Its variables and private buffers follow."""

    # A `Fault`, and above it the record of the other threads in a race.
    VERDICT = 0
    # Which of the kernel's accesses was at fault, and at what offset.
    ACCESS = 1
    OFFSET = 2
    # The value that the thread gives to a shuffle, the lane it asks for, and what it gets.
    OFFERED = 3
    LANE = 4
    RECEIVED = 5
    # The barrier, shuffle or warp-level call where it waits, from one. Zero at the start and end.
    SYNC_POINT = 6
    # The iteration of each loop around that point, outermost first; then the numeric operands of a
    # warp-level call; and then zeros.
    ITERATIONS = 7


class Stop(IntFlag):
    """Why a thread's function returned."""

    FINISHED = 0
    BARRIER = 1
    SHUFFLE = 2
    ERROR = 4
    WARP_CALL = 8


class Fault(IntEnum):
    NONE = 0
    OUT_OF_BOUNDS = 1
    MISALIGNED = 2
    UNWRITTEN = 3
    RACE_WITH_STORE = 4
    RACE_WITH_LOAD = 5
    NO_SUCH_LANE = 6
    RACE_WITH_ATOMIC = 7


# Takes the launch, the thread's frame and its number in the block. Returns a `Stop`.
THREAD_FUNCTION = ir.FunctionType(I64, [POINTER, POINTER, I64])


def word(number: int) -> Value:
    return constant(I64, int(number))


class Words:
    """A table of words, as generated code sees it."""

    def __init__(self, builder: Builder, base: Value) -> None:
        self._b, self.base = builder, base

    def address(self, position: int | Value) -> Value:
        at = word(position) if isinstance(position, int) else position
        return self._b.element(self.base, I64, at)

    def get(self, position: int | Value, of_type: Type = I64) -> Value:
        return self._b.load(self.address(position), typ=of_type)

    def table(self, position: int) -> "Words":
        """The table that a word points to."""
        return Words(self._b, self.get(position, POINTER))

    def set(self, position: int | Value, value: Value) -> None:
        self._b.store(value, self.address(position))

    def is_raised(self, position: int) -> Value:
        """Whether a flag is set, which another thread of the process may do at any time."""
        flag = self._b.load_atomic(self.address(position), "monotonic", WORD_BYTES, typ=I64)
        return self._b.is_nonzero(flag)


def define(module: ir.Module, name: str, signature: Type) -> Builder:
    """A builder at the start of a new function."""
    function = ir.Function(module, signature, name)
    function.attributes.add("nounwind")
    return Builder(function.append_basic_block("entry"))
