"""Emits statements as LLVM functions for the CPU.

Each top-level nest, and the body of each parallel loop, is a function of its own. That tells LLVM
that its buffers do not overlap, and keeps the time to compile linear in the number of stages.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from treadle.codegen.llvm.builder import (
    I32,
    I64,
    POINTER,
    Builder,
    Value,
    constant,
    like,
    plain_name,
    register_type,
)
from treadle.codegen.llvm.frame import Frame
from treadle.codegen.llvm.outlining import Outliner, lifetimes, mentioned_buffers
from treadle.codegen.llvm.python_frame import CONTEXT, calls_python, frame_for
from treadle.codegen.llvm.state import ModuleState
from treadle.errors import InternalError
from treadle.ir.dtypes import HANDLE
from treadle.ir.expr import Expr, IntImm, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import (
    Block,
    Check,
    Evaluate,
    For,
    If,
    Let,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    While,
    block,
)
from treadle.ir.walk import all_expressions, declared_buffers, statements

_TASK = ir.FunctionType(I32, [POINTER, I64, I64])
# LLVM takes more than linear time over a long function.
_LONGEST_RUN = 128


def new_function(state: ModuleState, name: str, types: Sequence[Value]) -> Value:
    function = ir.Function(
        state.module, ir.FunctionType(I32, types), state.module.get_unique_name(name)
    )
    function.attributes.add("nounwind")
    # Without this, LLVM splits 512-bit vectors in two on processors that have them.
    set.add(function.attributes, '"min-legal-vector-width"="512"')
    return function


@dataclass(frozen=True)
class _Captures:
    """The free buffers and variables of a statement, which its outlined function takes."""

    buffers: list[Buffer]
    variables: list[Var]

    @staticmethod
    def of(stmt: Stmt) -> "_Captures":
        own, used = declared_buffers(stmt), mentioned_buffers(stmt)
        sizes = [size for each in (*used, *own) for size in (*each.shape, *(each.strides or ()))]
        variables = {var for expr in all_expressions(stmt) + sizes for var in expr.variables}
        variables -= {each.var for each in statements(stmt) if isinstance(each, For | Let)}
        if calls_python(stmt):
            variables.add(CONTEXT)
        ordered = sorted(variables, key=lambda var: var.serial)
        return _Captures([each for each in used if each not in own], ordered)

    @property
    def types(self) -> list[Value]:
        return [POINTER] * len(self.buffers) + [register_type(var.dtype) for var in self.variables]


class Statements:
    """Emits statements into a frame."""

    def __init__(self, frame: Frame) -> None:
        self._frame, self._b, self._expressions = frame, frame.builder, frame.expressions
        self._outliner = Outliner()

    def emit_program(self, body: Stmt) -> None:
        """The top level, where a temporary lives from the first nest that uses it to the last."""
        temporaries = body.buffers if isinstance(body, Block) else ()
        for nest, starting, ending in lifetimes(_nests(body), temporaries):
            for buffer in starting:
                self._frame.allocate(buffer, once=True)
            if isinstance(nest, For) and nest.kind is LoopKind.PARALLEL:
                self._parallel(nest)
            else:
                self._call_outlined(nest)
            for buffer in ending:
                self._frame.release(buffer)

    def emit(self, stmt: Stmt) -> None:
        expressions = self._expressions
        match stmt:
            case Store(buffer, (offset,), value):
                expressions.store(buffer, offset, value)
            case Prefetch(buffer, (offset,)):
                expressions.prefetch(buffer, offset, stmt.is_transient)
            case Block() if expressions.mask is None and (cut := self._outliner.pieces(stmt)):
                for buffer in cut.buffers:
                    self._frame.allocate(buffer, once=False)
                for piece in cut.stmts:
                    self._call_outlined(piece)
            case Block(stmts, buffers):
                for buffer in buffers:
                    self._frame.allocate(buffer, once=False)
                for each in stmts:
                    self.emit(each)
            case Let(var, value, body):
                expressions.variables[var] = expressions.value(value)
                self.emit(body)
            case If(condition, body, otherwise):
                holds = expressions.value(condition)
                self._guarded(holds, condition, body)
                if otherwise is not None:
                    self._guarded(self._b.xor(holds, like(holds, 1)), condition, otherwise)
            case Evaluate(value):
                expressions.evaluate(value)
            case Check():
                self._frame.check(stmt)
            case While(condition, body):
                with self._b.repeating(lambda: expressions.value(condition)):
                    self.emit(body)
            case For(kind=LoopKind.PARALLEL):
                self._parallel(stmt)
            case For(kind=LoopKind.SERIAL) if stmt.extent.dtype.lanes > 1:
                self._ragged_loop(stmt)
            case For(kind=LoopKind.SERIAL):
                self._loop(stmt, constant(I64, 0), expressions.value(stmt.extent))
            case _:
                raise InternalError(f"no CPU code for {type(stmt).__name__}")

    def _guarded(self, holds: Value, condition: Expr, body: Stmt) -> None:
        outer = self._expressions.mask
        if condition.dtype.lanes > 1:
            # The body may load what all lanes share, which is only safe if some lane is active.
            self._expressions.mask = self._expressions.masked(holds)
            holds = self._b.any_lane(self._expressions.mask)
        with self._b.when(holds):
            self.emit(body)
        self._expressions.mask = outer

    def _loop(self, loop: For, begin: Value, end: Value) -> None:
        # With a data-dependent extent, unrolling adds remainder loops whose branches mispredict.
        unrolls = not (loop.extent.has_loads or _is_short_tile_loop(loop))
        with self._b.counting(begin, end, plain_name(loop.var.name), unrolls) as index:
            self._expressions.variables[loop.var] = index
            if self._expressions.mask is None and self._outliner.is_too_deep(loop):
                self._call_outlined(loop.body)
            else:
                self.emit(loop.body)

    def _ragged_loop(self, loop: For) -> None:
        """A loop whose extent differs between lanes. Those that have finished are masked off."""
        b, expressions = self._b, self._expressions
        extents = expressions.value(loop.extent)
        if expressions.mask is not None:
            extents = b.select(expressions.mask, extents, like(extents, 0))
        longest = b.intrinsic("vector.reduce.smax", I64, extents, overloads=[extents.type])
        outer = expressions.mask
        with b.counting(constant(I64, 0), longest, plain_name(loop.var.name)) as index:
            expressions.variables[loop.var] = index
            expressions.mask = b.icmp_signed("<", b.splat(index, loop.extent.dtype.lanes), extents)
            self.emit(loop.body)
        expressions.mask = outer

    def _outline(self, stmt: Stmt, captures: _Captures, name: str, more: list[Value]) -> Frame:
        """An empty function that takes the captures, then `more`, then the failure's detail."""
        function = new_function(self._frame.state, name, [*captures.types, *more, POINTER])
        function.linkage = "internal"
        function.attributes.add("noinline")
        frame = frame_for(self._frame.kernel, function, stmt)
        # A handle may point into any of the buffers.
        are_apart = all(var.dtype is not HANDLE for var in captures.variables)
        things: list[Buffer | Var] = [*captures.buffers, *captures.variables]
        for argument, thing in zip(function.args, things, strict=False):
            argument.name = plain_name(thing.name)
            if isinstance(thing, Var):
                frame.expressions.variables[thing] = argument
            else:
                if are_apart:
                    argument.add_attribute("noalias")
                frame.expressions.addresses[thing] = argument
        return frame

    def _captured(self, captures: _Captures) -> list[Value]:
        addresses = [self._expressions.addresses[buffer] for buffer in captures.buffers]
        return addresses + [self._expressions.variables[var] for var in captures.variables]

    def _call_outlined(self, nest: Stmt) -> None:
        captures = _Captures.of(nest)
        frame = self._outline(nest, captures, f"compute.{_label(nest)}", [])
        Statements(frame).emit(nest)
        frame.finish()
        arguments = [*self._captured(captures), self._frame.detail]
        status = self._b.call(frame.builder.function, arguments)
        self._frame.leave_if(self._b.is_nonzero(status), status)

    def _parallel(self, loop: For) -> None:
        b, captures = self._b, _Captures.of(loop)
        frame = self._outline(loop, captures, f"steps.{_label(loop)}", [I64, I64])
        chunk = frame.builder.function
        Statements(frame)._loop(loop, *chunk.args[-3:-1])
        frame.finish()

        record = ir.LiteralStructType([*captures.types, POINTER])
        closure = self._frame.stack_slot(record, name="closure")
        for position, value in enumerate([*self._captured(captures), self._frame.detail]):
            b.store(value, b.field(closure, record, position))

        task = new_function(self._frame.state, f"task.{_label(loop)}", _TASK.args)
        task.linkage = "internal"
        unpacker = Builder(task.append_basic_block("entry"))
        fields = [
            unpacker.load(unpacker.field(task.args[0], record, position), typ=field)
            for position, field in enumerate(record.elements)
        ]
        unpacker.ret(unpacker.call(chunk, [*fields[:-1], *task.args[1:], fields[-1]]))
        count = self._expressions.value(loop.extent)
        status = b.external("treadle_parallel_for", I32, task, closure, count)
        self._frame.leave_if(b.is_nonzero(status), status)


def _label(nest: Stmt) -> str:
    """The name of the last tensor that a nest writes."""
    stores = [each for each in statements(nest) if isinstance(each, Store)]
    return plain_name(stores[-1].buffer.name) if stores else "nothing"


def _nests(body: Stmt) -> list[Stmt]:
    """The top-level loops, and the runs of straight code between them."""
    nests: list[Stmt] = []
    stmts = body.stmts if isinstance(body, Block) else (body,)
    for has_loops, group in itertools.groupby(stmts, _has_loops):
        run, length = list(group), 1 if has_loops else _LONGEST_RUN
        nests += [block(run[at : at + length]) for at in range(0, len(run), length)]
    return nests


def _has_loops(stmt: Stmt) -> bool:
    return any(isinstance(each, For | While) for each in statements(stmt))


def _is_short_tile_loop(loop: For) -> bool:
    """Whether it updates a register tile a few times. Unrolled, LLVM mixes the steps and spills."""
    if not isinstance(loop.extent, IntImm) or loop.extent.value > 16:
        return False
    parts = loop.body.stmts if isinstance(loop.body, Block) else ()
    stores = [each for each in parts if isinstance(each, Store) and each.value.dtype.lanes > 1]
    held = [e for e in stores if all(loop.var not in index.variables for index in e.indices)]
    return len(held) >= 4 and sum(e.value.dtype.lanes * e.value.dtype.bits for e in held) >= 8 * 256
