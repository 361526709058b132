"""Compiles a kernel for the simulator as a coroutine, which runs a thread to its next sync point.

A sync point is a barrier, a shuffle or a warp-level call. Each is a return, and a case of the
switch at the function's start. Values that are live across one are kept in the thread's frame.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llvmlite import ir

from treadle.codegen.llvm import memory
from treadle.codegen.llvm.builder import (
    I8,
    I64,
    POINTER,
    Value,
    plain_name,
    register_type,
)
from treadle.codegen.llvm.machine import NativeCode
from treadle.codegen.simulated.accesses import Access, Accesses, Marks, Storage
from treadle.codegen.simulated.calls import atomic_buffers
from treadle.codegen.simulated.expressions import CheckedExpressions
from treadle.codegen.simulated.fragments import HELD_BYTES, WarpCalls
from treadle.codegen.simulated.layout import (
    THREAD_FUNCTION,
    WORD_BYTES,
    BufferWord,
    FrameWord,
    LaunchWord,
    Stop,
    Words,
    define,
    word,
)
from treadle.errors import InternalError
from treadle.ir.calls import Extern
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Expr, Indexable, IntImm, Load, Ramp, Shuffle, Var
from treadle.ir.kernel import WARP_SIZE, DeviceKernel, Fragments, is_warp_call, numbers_in
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Buffer
from treadle.ir.stmt import Barrier, Block, Evaluate, For, If, Let, LoopKind, Stmt, Store, While
from treadle.ir.walk import bodies, deep_recursion, statements, written_buffers
from treadle.target.cpu import Processor

THREAD_SYMBOL = "treadle_thread"
# An innermost loop with no more iterations than this need not poll for Ctrl-C.
_LONGEST_UNPOLLED_LOOP = 1 << 16


@dataclass(frozen=True)
class SyncPoint:
    """Where a thread waits, and the variables of the loops around it."""

    stop: Stop
    loops: tuple[Var, ...]
    call: Extern | None = None


@dataclass(frozen=True)
class ThreadCode:
    native: NativeCode
    frame_bytes: int
    position_words: int
    # What `FrameWord.SYNC_POINT`, less one, and `FrameWord.ACCESS` refer to.
    sync_points: tuple[SyncPoint, ...]
    accesses: tuple[Access, ...]
    stored: frozenset[Indexable]
    atomic: frozenset[Indexable]


def _waiting_depths(body: Stmt) -> dict[Stmt, int]:
    """The statements in which a thread may wait, and how many words its position there takes."""
    depths: dict[Stmt, int] = {}
    for stmt in reversed(list(statements(body))):
        inner = [depths[each] for each in bodies(stmt) if each in depths]
        waits = isinstance(stmt, Barrier) or (type(stmt) is Let and type(stmt.value) is Shuffle)
        if inner or waits:
            depths[stmt] = max(inner, default=0) + isinstance(stmt, For | While)
        elif isinstance(stmt, Evaluate) and is_warp_call(stmt.value):
            depths[stmt] = len(stmt.value.operands)
    return depths


class _Thread:
    def __init__(self, kernel: DeviceKernel, processor: Processor) -> None:
        self._kernel, self._processor = kernel, processor
        b = self._b = define(ir.Module("thread", ir.Context()), THREAD_SYMBOL, THREAD_FUNCTION)
        launch, frame, thread = b.function.args
        frame.add_attribute("noalias")
        self._launch, self._frame = Words(b, launch), Words(b, frame)
        self._accesses = Accesses(b, launch, frame)
        self._expressions = CheckedExpressions(b, processor, self._accesses)
        self._warp_calls = WarpCalls(b, self._expressions.casts, self._accesses)
        self._waiting = _waiting_depths(kernel.body)
        self._position_words = 1 + self._waiting.get(kernel.body, 0)
        self._frame_bytes = (FrameWord.SYNC_POINT + self._position_words) * WORD_BYTES
        self._frame_end = self._frame_bytes
        self._stored = frozenset(written_buffers(kernel.body))
        self._atomic = atomic_buffers(kernel.body)
        self._loops: tuple[Var, ...] = ()
        self._sync_points: list[SyncPoint] = []
        self._read_variables(thread)
        self._read_buffers()
        start = b.append_basic_block("start")
        self._resume = b.switch(self._frame.get(FrameWord.SYNC_POINT), start)
        b.position_at_end(start)

    def _read_variables(self, thread: Value) -> None:
        b, launch, variables = self._b, self._launch, self._expressions.variables
        scalars, indices = launch.table(LaunchWord.SCALARS), launch.table(LaunchWord.THREAD_INDICES)
        for position, var in enumerate(self._kernel.scalars):
            variables[var] = memory.load(
                b, memory.Access(scalars.address(position), var.dtype, word(0))
            )
        for axis, var in self._kernel.indices.items():
            if axis.is_block:
                variables[var] = launch.get(LaunchWord.BLOCK_X + BLOCK_AXES.index(axis))
            else:
                row = b.mul(thread, word(len(THREAD_AXES)))
                variables[var] = indices.get(b.add(row, word(THREAD_AXES.index(axis))))

    def _read_buffers(self) -> None:
        kernel, table = self._kernel, self._launch.table(LaunchWord.BUFFERS)
        for position, buffer in enumerate([*kernel.buffers, *kernel.shared]):
            words = Words(self._b, table.address(position * len(BufferWord)))
            count, is_shared = buffer.element_count, position >= len(kernel.buffers)
            can_race = is_shared or buffer in self._stored
            marks = words.get(BufferWord.MARKS, POINTER), words.get(BufferWord.MARK_STRIDE)
            self._accesses.storage[buffer] = Storage(
                words.get(BufferWord.DATA, POINTER),
                word(max(count.value, 0)) if type(count) is IntImm else words.get(BufferWord.COUNT),
                None if is_shared else Marks(*marks, buffer.dtype.bytes),
                words.get(BufferWord.RECORDS, POINTER) if can_race else None,
                words.get(BufferWord.START) if is_shared else None,
                words.get(BufferWord.ATOMICS, POINTER) if buffer in self._atomic else None,
            )

    def compile(self, optimise: bool) -> ThreadCode:
        if not optimise:
            self._b.function.attributes.add("noinline")
            self._b.function.attributes.add("optnone")
        self._emit(self._kernel.body)
        self._frame.set(FrameWord.SYNC_POINT, word(0))
        self._b.ret(word(Stop.FINISHED))
        return ThreadCode(
            NativeCode(str(self._b.module), self._processor),
            self._frame_bytes,
            self._position_words,
            tuple(self._sync_points),
            tuple(self._accesses.numbers),
            self._stored,
            self._atomic,
        )

    def _emit(self, stmt: Stmt) -> None:
        b, value_of = self._b, self._expressions.value
        # A statement's space in the frame is free again after it.
        frame_end = self._frame_end
        match stmt:
            case Store(_, (Ramp(),), Load(_, (Ramp(),))):
                self._copy_vector(stmt)
            case Store(buffer, (offset,), value) if offset.dtype.lanes == 1:
                result = value_of(value)
                self._accesses.store(buffer, value_of(offset), result)
            case Block(stmts, buffers):
                for buffer in buffers:
                    self._declare(buffer)
                for each in stmts:
                    self._emit(each)
            case Let(var, value, body):
                result = self._bound_value(value)
                slot = self._save(result, var.dtype.bytes) if body in self._waiting else None
                self._emit_with(var, result, slot, body)
            case If(condition, body, None):
                with b.when(value_of(condition)):
                    self._emit(body)
            case If(condition, body, Stmt() as otherwise):
                self._choose(value_of(condition), body, otherwise)
            case For(kind=LoopKind.SERIAL | LoopKind.UNROLLED):
                self._loop(stmt)
            case While():
                self._while(stmt)
            case Evaluate(Extern() as call) if is_warp_call(call):
                self._warp_call(call)
            case Evaluate(Extern() as call):
                self._expressions.statement_call(call, is_used=False)
            case Barrier():
                self._wait(Stop.BARRIER)
            case _:
                raise InternalError(f"the simulator cannot run this {type(stmt).__name__}")
        self._frame_end = frame_end

    def _bound_value(self, value: Expr) -> Value:
        if isinstance(value, Extern):
            return self._expressions.statement_call(value, is_used=True)
        return self._shuffle(value) if type(value) is Shuffle else self._expressions.value(value)

    def _emit_with(self, var: Var, value: Value, slot: Value | None, body: Stmt) -> None:
        """`body`, in which `var` is read from `slot` if there is one."""
        self._expressions.variables[var] = value
        if slot is not None:
            self._expressions.saved[var] = slot
        self._emit(body)
        self._expressions.saved.pop(var, None)

    def _choose(self, holds: Value, body: Stmt, otherwise: Stmt) -> None:
        b = self._b
        yes, no, after = (b.append_basic_block(name) for name in ("then", "else", "after"))
        b.cbranch(holds, yes, no)
        for start, arm in ((yes, body), (no, otherwise)):
            b.position_at_end(start)
            self._emit(arm)
            b.branch(after)
        b.position_at_end(after)

    def _reserve(self, size: int) -> Value:
        """The address of `size` more bytes of the frame."""
        offset = self._frame_end
        self._frame_end += -(-size // WORD_BYTES) * WORD_BYTES
        self._frame_bytes = max(self._frame_bytes, self._frame_end)
        return self._address(offset)

    def _address(self, offset: int) -> Value:
        """A place in the frame, computed at the entry so that it holds wherever threads resume."""
        with self._b.goto_entry_block():
            return self._b.element(self._frame.base, I8, offset)

    def _save(self, value: Value, size: int) -> Value:
        slot = self._reserve(size)
        self._b.store(value, slot, align=1)
        return slot

    def _declare(self, buffer: Buffer) -> None:
        if not isinstance(buffer.element_count, IntImm):
            raise InternalError(f"the private buffer {buffer.name} has no constant size")
        count = max(buffer.element_count.value, 0)
        size = (
            math.prod(buffer.tile) * HELD_BYTES if type(buffer) is Fragments else buffer.dtype.bytes
        )
        data, marks = self._reserve(max(count, 1) * size), self._reserve(count)
        self._b.zero_fill(marks, count)
        self._accesses.storage[buffer] = Storage(data, word(count), Marks(marks, word(1), 1))

    def _copy_vector(self, copy: Store) -> None:
        b, accesses, load = self._b, self._accesses, copy.value
        assert isinstance(load, Load) and isinstance(load.source, Buffer)
        source = self._vector_start(Access(load.source, False, load.dtype.lanes), *load.indices)
        target = self._vector_start(Access(copy.buffer, True, load.dtype.lanes), *copy.indices)
        # Two aligned vectors coincide or lie apart, so no lane overwrites what a later one reads.
        with b.counting(word(0), word(load.dtype.lanes), "lane") as lane:
            value = accesses.load(load.source, b.add(source, lane))
            accesses.store(copy.buffer, b.add(target, lane), value)

    def _vector_start(self, access: Access, lanes: Expr) -> Value:
        match lanes:
            case Ramp(base, IntImm(value=1)):
                offset = self._expressions.value(base)
                self._accesses.check_alignment(access, offset)
                return offset
        raise InternalError(f"the vector {access.buffer.name}[{lanes}] is not contiguous")

    def _loop(self, loop: For) -> None:
        b, extent = self._b, self._expressions.value(loop.extent)
        if loop in self._waiting:
            end = self._save(extent, WORD_BYTES)

            def goes_on(index: Value) -> Value:
                return b.icmp_signed("<", index, b.load(end, typ=I64))

            with self._counting_in_frame(loop.var, goes_on) as slot:
                self._emit_with(loop.var, None, slot, loop.body)
            return
        is_short = type(loop.extent) is IntImm and loop.extent.value <= _LONGEST_UNPOLLED_LOOP
        with b.counting(word(0), extent, plain_name(loop.var.name)) as index:
            if not is_short or any(type(each) is For for each in statements(loop.body)):
                self._poll()
            self._emit_with(loop.var, index, None, loop.body)

    def _while(self, loop: While) -> None:
        value_of = self._expressions.value
        if loop in self._waiting:
            counter = Var("the while loop's step", INDEX)
            with self._counting_in_frame(counter, lambda _: value_of(loop.condition)):
                self._emit(loop.body)
            return
        with self._repeating(lambda: value_of(loop.condition)):
            self._emit(loop.body)

    @contextlib.contextmanager
    def _repeating(self, goes_on: Callable[[], Value]) -> Iterator[None]:
        with self._b.repeating(goes_on):
            self._poll()
            yield

    def _poll(self) -> None:
        self._accesses.give_up_if(self._launch.is_raised(LaunchWord.IS_CANCELLED))

    @contextlib.contextmanager
    def _counting_in_frame(self, var: Var, goes_on: Callable[[Value], Value]) -> Iterator[Value]:
        """A loop whose counter is part of the thread's position, and is zero outside it."""
        b, outer = self._b, self._loops
        index = self._address((FrameWord.ITERATIONS + len(outer)) * WORD_BYTES)
        with self._repeating(lambda: goes_on(b.load(index, typ=I64))):
            self._loops = (*outer, var)
            yield index
            self._loops = outer
            b.store(b.add(b.load(index, typ=I64), word(1)), index)
        b.store(word(0), index)

    def _wait(self, stop: Stop, call: Extern | None = None) -> None:
        b = self._b
        self._sync_points.append(SyncPoint(stop, self._loops, call))
        self._frame.set(FrameWord.SYNC_POINT, word(len(self._sync_points)))
        b.ret(word(stop))
        b.position_at_end(b.append_basic_block("resume"))
        self._resume.add_case(word(len(self._sync_points)), b.block)

    def _warp_call(self, call: Extern) -> None:
        """Its numeric operands join the thread's position, which must be uniform across a warp."""
        b, frame = self._b, self._frame
        numbers = dict(enumerate(numbers_in(call), FrameWord.ITERATIONS + len(self._loops)))
        for position, number in numbers.items():
            frame.set(position, self._expressions.value(number))
        self._wait(Stop.WARP_CALL, call)
        with b.when(b.icmp_unsigned("==", b.urem(b.function.args[2], word(WARP_SIZE)), word(0))):
            values = [frame.get(at, register_type(each.dtype)) for at, each in numbers.items()]
            self._warp_calls.emit(call, values)
        for position in numbers:
            frame.set(position, word(0))

    def _shuffle(self, shuffle: Shuffle) -> Value:
        frame, expressions, lane = self._frame, self._expressions, shuffle.lane
        frame.set(FrameWord.OFFERED, expressions.value(shuffle.value))
        index = expressions.casts.convert(expressions.value(lane), lane.dtype, INDEX)
        frame.set(FrameWord.LANE, index)
        self._wait(Stop.SHUFFLE)
        return frame.get(FrameWord.RECEIVED, register_type(shuffle.dtype))


def compile_thread(kernel: DeviceKernel, processor: Processor, optimise: bool) -> ThreadCode:
    """Optimising takes about four times as long, and the code runs two or three times as fast."""
    with deep_recursion():
        return _Thread(kernel, processor).compile(optimise)
