"""Buffers, memory scopes, and which GPU threads share a buffer of each scope."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, StrEnum

from treadle.errors import ScheduleError, Source
from treadle.ir.dtypes import DType
from treadle.ir.expr import ONE, ZERO, Expr, Indexable, Op, Select, SizeVar, Var
from treadle.ir.ops import conjunction, fold


class Thread(StrEnum):
    """A dimension of a GPU launch that a loop can be bound to."""

    BLOCK_X = "blockIdx.x"
    BLOCK_Y = "blockIdx.y"
    BLOCK_Z = "blockIdx.z"
    THREAD_X = "threadIdx.x"
    THREAD_Y = "threadIdx.y"
    THREAD_Z = "threadIdx.z"
    VIRTUAL = "vthread"

    @property
    def is_block(self) -> bool:
        return self in BLOCK_AXES


BLOCK_AXES = (Thread.BLOCK_X, Thread.BLOCK_Y, Thread.BLOCK_Z)
THREAD_AXES = (Thread.THREAD_X, Thread.THREAD_Y, Thread.THREAD_Z)


class Sharing(IntEnum):
    """The group of threads that shares one copy of a buffer."""

    THREAD = 0
    WARP = 1
    BLOCK = 2
    GRID = 3


_SHARING = {
    "global": Sharing.GRID,
    "shared": Sharing.BLOCK,
    "warp": Sharing.WARP,
    "wmma": Sharing.WARP,
    "local": Sharing.THREAD,
}


@dataclass(frozen=True)
class Scope:
    """A memory scope. A name such as "local.UB" behaves as the part before the dot."""

    name: str
    sharing: Sharing

    @staticmethod
    def named(name: object) -> Scope:
        if not isinstance(name, str) or name.partition(".")[0] not in _SHARING:
            raise ScheduleError(
                f"unknown memory scope {name!r}", hint='use "global", "shared", "warp" or "local"'
            )
        return Scope(name, _SHARING[name.partition(".")[0]])

    @property
    def is_device_memory(self) -> bool:
        """Whether it is global memory, even if each block or thread has a slice of its own."""
        return self.name.partition(".")[0] == "global"

    @property
    def holds_fragments(self) -> bool:
        return self.name.partition(".")[0] == "wmma"

    def spans(self, thread: Thread) -> bool:
        """Whether all the threads along `thread` see one copy of a buffer in this scope."""
        if thread.is_block:
            return self.sharing is Sharing.GRID
        return self.sharing >= (Sharing.WARP if thread is Thread.THREAD_X else Sharing.BLOCK)


GLOBAL = Scope.named("global")
SHARED = Scope.named("shared")
LOCAL = Scope.named("local")


@dataclass(frozen=True, eq=False)
class Region:
    """The part of a tensor that a temporary holds. Passes move loops, and do not update it."""

    # The tensor, as the user declared it.
    name: str
    shape: tuple[Expr, ...]
    # The indices of the buffer's first element, in the loops of the lowered function.
    starts: tuple[Expr, ...]
    # Bound loops that a start may mention, each with the other loops along its thread axis.
    aliases: Mapping[Var, Sequence[Var]]


@dataclass(frozen=True, eq=False)
class Slide:
    """In each iteration of the loop of `var`, a region moves on by `step` along one dimension."""

    var: Var
    dimension: int
    step: int


@dataclass(eq=False, repr=False)
class Buffer(Indexable):
    """Storage for a tensor, or for a region of one. Its shape depends only on arguments."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType
    source: Source
    scope: Scope = GLOBAL
    # In elements. None means compact rows.
    strides: tuple[Expr, ...] | None = None
    double_buffered: bool = False
    # Whether each element is only ever stored by one thread, as in a schedule.
    has_fixed_writers: bool = False
    # Whether hand-written code uses pointer offsets, so that a last index may overrun its row.
    rows_may_be_overrun: bool = False
    # None if it holds a whole tensor, or no tensor at all.
    region: Region | None = None
    # On a CPU: set if its rows are kept from one iteration to the next, and not computed again.
    slide: Slide | None = None
    # On a CPU: if not zero, only this many of the latest rows are ever read, and need room.
    kept_rows: int = 0
    # In a GPU kernel that declares it: if not zero, it starts at a multiple of this many bytes.
    base_alignment: int = 0

    @property
    def element_count(self) -> Expr:
        if self.strides:
            return fold(Op.MUL, self.shape[0], self.strides[0])
        count: Expr = ONE
        for size in self.shape:
            count = fold(Op.MUL, count, size)
        return count

    def stacked(self, counts: Sequence[Expr]) -> Buffer:
        """A new buffer that holds several copies of this one, with `counts` as leading sizes."""
        stack = replace(self)
        for count in reversed(counts):
            strides = stack.strides and (stack.element_count, *stack.strides)
            stack = replace(stack, shape=(count, *stack.shape), strides=strides)
        return stack

    def __repr__(self) -> str:
        return f"Buffer({self.name!r})"


class StridedArgument(Buffer):
    """An argument whose strides are read at the call, except for one that may be known to be 1.

    Offsets count from its lowest element, which a negative stride puts before the first.
    """

    strides: tuple[Expr, ...]

    @property
    def unit_stride(self) -> int:
        """The dimension whose stride is 1, or -1."""
        return next((at for at, stride in enumerate(self.strides) if stride is ONE), -1)

    def _reach(self, op: Op) -> Expr:
        total: Expr = ZERO
        for size, stride in zip(self.shape, self.strides, strict=True):
            length = fold(Op.MUL, fold(Op.SUB, size, ONE), stride)
            if not all(isinstance(var, SizeVar) for var in stride.variables):
                total = fold(Op.ADD, total, fold(op, length, ZERO))
            elif op is Op.MAX:
                total = fold(Op.ADD, total, length)
        return total

    @property
    def origin(self) -> Expr:
        """The offset of the element whose indices are all zero."""
        return fold(Op.SUB, ZERO, self._reach(Op.MIN))

    @property
    def element_count(self) -> Expr:
        """From its lowest element to its highest, with the gaps."""
        count = fold(Op.ADD, fold(Op.ADD, self.origin, self._reach(Op.MAX)), ONE)
        return Select(conjunction(fold(Op.LT, ZERO, size) for size in self.shape), count, ZERO)
