"""The simulator's scheduler, which runs a launch by block, then phase, warp and thread.

A thread runs on until it must wait. A phase that goes wrong is still run to its end, so that the
frames and the records show what every thread of the block did in it.
"""

from llvmlite import ir

from treadle.codegen.llvm.builder import I8, I64, POINTER, Builder, Value
from treadle.codegen.simulated import races
from treadle.codegen.simulated.layout import (
    THREAD_FUNCTION,
    Fault,
    FrameWord,
    LaunchWord,
    Stop,
    Words,
    define,
    word,
)
from treadle.ir.kernel import WARP_SIZE

# Takes the launch and the first block to run. Returns a `Stop`: finished, or an error.
RUN_SYMBOL = "treadle_simulate"


class _Function:
    """A function of the launch and one number, which gathers `Stop`s."""

    def __init__(self, module: ir.Module, name: str) -> None:
        b = self.b = define(module, name, ir.FunctionType(I64, [POINTER, I64]))
        self.launch, self.number = Words(b, b.function.args[0]), b.function.args[1]
        self.thread_count = self.launch.get(LaunchWord.THREAD_COUNT)
        self._frames = self.launch.get(LaunchWord.FRAMES, POINTER)
        self._frame_bytes = self.launch.get(LaunchWord.FRAME_BYTES)
        position_words = self.launch.get(LaunchWord.POSITION_WORDS)
        self.position_end = b.add(position_words, word(FrameWord.SYNC_POINT))
        self._stops = Words(b, b.stack_slot(I64, 1, "stops"))

    def frame(self, thread: Value) -> Words:
        return Words(
            self.b, self.b.element(self._frames, I8, self.b.mul(thread, self._frame_bytes))
        )

    def begin_round(self) -> Value:
        """The head of a loop, at which no stop has been seen yet."""
        head = self.b.append_basic_block("round")
        self.b.branch(head)
        self.b.position_at_end(head)
        self._stops.set(0, word(0))
        return head

    @property
    def stops(self) -> Value:
        return self._stops.get(0)

    def add_stop(self, stop: Value) -> None:
        self._stops.set(0, self.b.or_(self.stops, stop))

    def stopped_only_at(self, stop: Stop) -> Value:
        return self.b.icmp_unsigned("==", self.stops, word(stop))

    def require_same_position(self, one: Words, other: Words) -> None:
        b = self.b
        with b.counting(word(FrameWord.SYNC_POINT), self.position_end, "word") as at:
            differs = b.icmp_unsigned("!=", one.get(at), other.get(at))
            self.add_stop(b.select(differs, word(Stop.ERROR), word(0)))


def _exchange(f: _Function, first: Value, end: Value) -> None:
    b = f.b
    with b.counting(first, end, "thread") as thread:
        frame = f.frame(thread)
        lane = frame.get(FrameWord.LANE)
        with b.when(b.icmp_unsigned(">=", lane, b.sub(end, first))):
            frame.set(FrameWord.VERDICT, word(Fault.NO_SUCH_LANE))
            b.ret(word(Stop.ERROR))
        frame.set(FrameWord.RECEIVED, f.frame(b.add(first, lane)).get(FrameWord.OFFERED))


def _define_warp(module: ir.Module) -> Value:
    """Runs the warp that starts at a given thread up to a barrier or the end."""
    f = _Function(module, "run_warp")
    b, launch, first = f.b, f.launch, f.number
    b.function.linkage = "internal"
    end = b.intrinsic("smin", I64, b.add(first, word(WARP_SIZE)), f.thread_count)
    resume = launch.get(LaunchWord.THREAD_FUNCTION, POINTER)
    resume.type = THREAD_FUNCTION.as_pointer()
    again = f.begin_round()
    with b.counting(first, end, "thread") as thread:
        launch.set(
            LaunchWord.RUNNING, races.record_of(b, launch.get(LaunchWord.PHASE_START), thread)
        )
        f.add_stop(b.call(resume, [launch.base, f.frame(thread).base, thread]))
        f.require_same_position(f.frame(thread), f.frame(first))
    with b.when(f.stopped_only_at(Stop.SHUFFLE)):
        _exchange(f, first, end)
        b.branch(again)
    with b.when(f.stopped_only_at(Stop.WARP_CALL)):
        b.branch(again)
    f.require_same_position(f.frame(first), f.frame(word(0)))
    b.ret(f.stops)
    return b.function


def _next_phase(b: Builder, launch: Words) -> Value:
    start = b.add(launch.get(LaunchWord.PHASE_START), word(races.ONE_PHASE))
    launch.set(LaunchWord.PHASE_START, start)
    return start


def _enter_block(f: _Function, block: Value) -> None:
    b, launch = f.b, f.launch
    launch.set(LaunchWord.BLOCK, block)
    width, height = launch.get(LaunchWord.GRID_X), launch.get(LaunchWord.GRID_Y)
    row = b.udiv(block, width)
    launch.set(LaunchWord.BLOCK_X, b.urem(block, width))
    launch.set(LaunchWord.BLOCK_Y, b.urem(row, height))
    launch.set(LaunchWord.BLOCK_Z, b.udiv(row, height))
    start = _next_phase(b, launch)
    launch.set(LaunchWord.BLOCK_START, start)
    launch.table(LaunchWord.BLOCK_STARTS).set(block, start)


def _abandon_block(f: _Function) -> None:
    """Send every thread back to the start, where finishing would have left it."""
    with (
        f.b.counting(word(0), f.thread_count, "thread") as thread,
        f.b.counting(word(0), f.position_end, "word") as at,
    ):
        f.frame(thread).set(at, word(0))


def define_scheduler(module: ir.Module) -> None:
    run_warp = _define_warp(module)
    f = _Function(module, RUN_SYMBOL)
    b, launch = f.b, f.launch
    warp_count = b.udiv(b.add(f.thread_count, word(WARP_SIZE - 1)), word(WARP_SIZE))
    _abandon_block(f)
    with b.counting(f.number, launch.get(LaunchWord.BLOCK_COUNT), "block") as block:
        with b.when(launch.is_raised(LaunchWord.IS_CANCELLED)):
            b.ret(word(Stop.ERROR))
        _enter_block(f, block)
        again = f.begin_round()
        with b.counting(word(0), warp_count, "warp") as warp:
            f.add_stop(b.call(run_warp, [launch.base, b.mul(warp, word(WARP_SIZE))]))
        with b.when(f.stopped_only_at(Stop.BARRIER)):
            _next_phase(b, launch)
            b.branch(again)
        with b.when(b.not_(f.stopped_only_at(Stop.FINISHED))):
            with b.when(b.not_(launch.is_raised(LaunchWord.KEEPS_GOING))):
                b.ret(word(Stop.ERROR))
            _abandon_block(f)
    b.ret(word(Stop.FINISHED))
