"""Iteration variables: spatial, reduction and thread axes."""

from dataclasses import dataclass
from enum import Flag, auto

from treadle.arith.indexing import is_long
from treadle.errors import ExpressionError, ScheduleError
from treadle.ir.dtypes import INT32, INT64, DType
from treadle.ir.expr import Expr, ExprLike, Immutable, IntImm, LoopVar, Op, Operand, note_sizes
from treadle.ir.memory import Thread
from treadle.ir.ops import as_count, binary, cast, const


class AxisKind(Flag):
    """A fused axis has the kinds of both its parts."""

    SPATIAL = auto()
    REDUCE = auto()
    THREAD = auto()


class AxisVar(LoopVar):
    """The variable of an axis, which only that axis's computation may use."""

    __slots__ = ()
    is_axis = True


class ThreadVar(AxisVar):
    """The variable of a thread axis."""

    __slots__ = ("thread",)
    thread: Thread


@dataclass(frozen=True, eq=False)
class Range:
    min: Expr
    extent: Expr


class IterVar(Operand, Immutable):
    """An axis. It holds no schedule state, so many stages and schedules can share it."""

    __slots__ = ("dom", "kind", "thread", "var")

    def __init__(
        self,
        name: str,
        kind: AxisKind,
        dom: Range | None = None,
        dtype: DType = INT32,
        thread: Thread | None = None,
    ) -> None:
        self.var = AxisVar(name, dtype) if thread is None else ThreadVar(name, dtype)
        self.kind, self.dom, self.thread = kind, dom, thread
        self.var.is_spatial = kind is AxisKind.SPATIAL
        self.var.is_long = dom is not None and is_long(dom.extent)
        if isinstance(self.var, ThreadVar) and thread is not None:
            self.var.thread = thread

    @property
    def name(self) -> str:
        return self.var.name

    @property
    def dtype(self) -> DType:
        return self.var.dtype

    @property
    def reduces(self) -> bool:
        return AxisKind.REDUCE in self.kind

    @property
    def is_mixed(self) -> bool:
        """Whether it fuses a spatial axis with a reduction axis."""
        return self.reduces and AxisKind.SPATIAL in self.kind

    def as_expr(self) -> Expr:
        return self.var

    def __repr__(self) -> str:
        return self.name


def counting_dtype(*bounds: Expr) -> DType:
    """The dtype of an axis with these bounds."""
    return INT64 if any(bound.dtype.limits[1] >= 2**31 for bound in bounds) else INT32


def axis_over(name: str, kind: AxisKind, extent: Expr) -> IterVar:
    dtype = counting_dtype(extent)
    return IterVar(name, kind, Range(const(0, dtype), extent), dtype)


def new_axis(name: str, kind: AxisKind, extent: Expr) -> IterVar:
    """An axis for a stage that a schedule makes, whose `extent` is an index."""
    return axis_over(name, kind, const(extent.value) if isinstance(extent, IntImm) else extent)


def _range(dom: object, name: str) -> Range:
    if isinstance(dom, Range):
        return dom
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise ExpressionError(
            f"the range of {name} must be a pair (begin, end), not {dom!r}",
            hint="write (0, n) for the first n values",
        )
    bounds = [as_count(bound) for bound in dom]
    for bound in bounds:
        if not bound.dtype.is_integer or bound.dtype.lanes > 1:
            raise ExpressionError(
                f"the bounds of {name} must be integers, but {bound} is {bound.dtype}",
                hint='use // for division, or convert with .astype("int32")',
            )
    note_sizes(bounds)
    begin, end = (cast(bound, counting_dtype(*bounds)) for bound in bounds)
    extent = binary(Op.SUB, end, begin)
    if isinstance(extent, IntImm) and extent.value < 0:
        extent = const(0, extent.dtype)
    return Range(begin, extent)


def reduce_axis(dom: tuple[ExprLike, ExprLike] | list[ExprLike], name: str = "rv") -> IterVar:
    """A reduction axis from `dom[0]` up to, but not including, `dom[1]`. Both may read tensors."""
    span = _range(dom, name)
    return IterVar(name, AxisKind.REDUCE, span, span.min.dtype)


def thread_axis(dom: object = None, tag: str = "", name: str = "") -> IterVar:
    """A GPU axis for `bind`: thread_axis("threadIdx.x"), or thread_axis((0, n), "threadIdx.x")."""
    if isinstance(dom, str):
        return thread_axis(None, dom, name)
    try:
        thread = Thread.VIRTUAL if tag == "cthread" else Thread(tag)
    except ValueError:
        raise ScheduleError(
            f"unknown thread tag {tag!r}", hint=f"use one of {', '.join(Thread)}"
        ) from None
    span = None if dom is None else _range(dom, tag)
    return IterVar(name or tag, AxisKind.THREAD, span, thread=thread)
