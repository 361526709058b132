"""Expression nodes.

Nodes are interned: building the same expression twice gives the same object, so `is` compares
structure. `==` builds a comparison instead. Key a table of arbitrary nodes by `serial`,
because constants of different dtypes hash and compare alike.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import numbers
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from enum import StrEnum
from typing import Any, ClassVar, NoReturn, Self, TypeAlias

import numpy as np

import treadle.ir.callers as callers
import treadle.ir.equality as equality
import treadle.ir.misuse as misuse
import treadle.ir.ops as ops
import treadle.ir.powers as powers
import treadle.ir.tracing as tracing
from treadle.errors import ExpressionError, LimitError, Source, user_source
from treadle.forking import safe_lock
from treadle.ir.dtypes import BOOL, FLOAT32, HANDLE, INDEX, DType, as_dtype, numpy_dtype

MAX_DEPTH = 20_000


class Op(StrEnum):
    ADD = "+"
    SUB = "-"
    MUL = "*"
    DIV = "/"
    FLOORDIV = "//"
    FLOORMOD = "%"
    TRUNCDIV = "truncdiv"
    TRUNCMOD = "truncmod"
    MIN = "min"
    MAX = "max"
    AND = "&"
    OR = "|"
    XOR = "^"
    SHL = "<<"
    SHR = ">>"
    LT = "<"
    LE = "<="
    GT = ">"
    GE = ">="
    EQ = "=="
    NE = "!="


COMPARISONS = frozenset({Op.LT, Op.LE, Op.GT, Op.GE, Op.EQ, Op.NE})


def _is_operand(value: object) -> bool:
    return isinstance(value, Operand | Indexable | numbers.Real | np.ndarray) or (
        numpy_dtype(value) is not None
    )


def _operator(op: Op, reflected: bool = False) -> Any:
    def method(self: Operand, other: Any) -> Any:
        if isinstance(other, Indexable):
            return NotImplemented
        return ops.binary(op, other, self) if reflected else ops.binary(op, self, other)

    return method


class Immutable:
    """An object that is compared by identity, and that a deep copy of a schedule shares."""

    __slots__ = ()

    def same_as(self, other: object) -> bool:
        return self is other

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Symbolic:
    """A base class for what has no value yet. NumPy and PyTorch calls on it get a clear error."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return misuse.numpy_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return misuse.numpy_function(function, args, options)

    @property
    def __array__(self) -> NoReturn:
        raise misuse.no_array(self, sys._getframe(1))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return misuse.torch_function(func, args, kwargs)


class Operand(Symbolic):
    """Anything that takes part in scalar arithmetic."""

    __slots__ = ()

    def as_expr(self) -> Expr:
        raise NotImplementedError

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, True)
    __floordiv__, __rfloordiv__ = _operator(Op.FLOORDIV), _operator(Op.FLOORDIV, True)
    __mod__, __rmod__ = _operator(Op.FLOORMOD), _operator(Op.FLOORMOD, True)
    __and__, __rand__ = _operator(Op.AND), _operator(Op.AND, True)
    __or__, __ror__ = _operator(Op.OR), _operator(Op.OR, True)
    __xor__, __rxor__ = _operator(Op.XOR), _operator(Op.XOR, True)
    __lshift__, __rlshift__ = _operator(Op.SHL), _operator(Op.SHL, True)
    __rshift__, __rrshift__ = _operator(Op.SHR), _operator(Op.SHR, True)

    def __lt__(self, other: ExprLike) -> Expr:
        return ops.binary(Op.LT, self, other)

    def __le__(self, other: ExprLike) -> Expr:
        return ops.binary(Op.LE, self, other)

    def __gt__(self, other: ExprLike) -> Expr:
        return ops.binary(Op.GT, self, other)

    def __ge__(self, other: ExprLike) -> Expr:
        return ops.binary(Op.GE, self, other)

    def __eq__(self, other: Any) -> Any:
        return Equality(Op.EQ, self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return Equality(Op.NE, self, other) if _is_operand(other) else NotImplemented

    def __hash__(self) -> int:
        if equality.in_formula.get() or tracing.current.get():
            equality.check_key(self, sys._getframe(1))
        return id(self) >> 4

    def __neg__(self) -> Expr:
        return ops.negative(self)

    def __pos__(self) -> Expr:
        return self.as_expr()

    def __invert__(self) -> Expr:
        return ops.invert(self)

    def __pow__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, Indexable) else powers.power(self, other)

    def __rpow__(self, other: Any) -> Expr:
        return powers.power(other, self)

    def __abs__(self) -> Expr:
        return ops.absolute(self)

    def __round__(self, digits: object = None) -> NoReturn:
        raise ExpressionError(
            "the builtin round() does not take expressions", hint="use te.round(x)"
        )

    def __bool__(self) -> bool:
        if tracer := tracing.tracer_for(expr := self.as_expr()):
            return tracer.holds(expr if expr.dtype.is_bool else ops.binary(Op.NE, expr, 0))
        raise misuse.no_truth(self, sys._getframe(1))

    def __index__(self) -> int:
        expr = self.as_expr()
        if not expr.dtype.is_float and (tracer := tracing.tracer_for(expr)):
            return int(tracer.value_of(expr))
        raise misuse.no_number(self, sys._getframe(1))

    __trunc__ = __index__

    def __float__(self) -> float:
        if tracer := tracing.tracer_for(expr := self.as_expr()):
            return float(tracer.value_of(expr))
        raise misuse.no_number(self, sys._getframe(1))

    def equal(self, other: ExprLike) -> Expr:
        """The comparison `self == other`, always as an expression."""
        return ops.binary(Op.EQ, self, other)

    def astype(self, dtype: object) -> Expr:
        return ops.cast(self, as_dtype(dtype))


misuse.explain_methods(Operand, "an expression", misuse.EXPRESSION_METHODS)
ExprLike: TypeAlias = "Operand | int | float"


class Equality(Operand):
    """`a == b` or `a != b`. As an operand it is a comparison; for `bool`, see ir/equality.py."""

    __slots__ = ("left", "op", "right")

    def __init__(self, op: Op, left: Operand, right: ExprLike) -> None:
        self.op, self.left, self.right = op, left, right

    def as_expr(self) -> Expr:
        return ops.binary(self.op, self.left, self.right)

    @property
    def dtype(self) -> DType:
        return self.as_expr().dtype

    def __bool__(self) -> bool:
        return equality.decide(self, sys._getframe(1))

    def __repr__(self) -> str:
        return repr(self.as_expr())


class Indexable:
    """What a load reads: a tensor before lowering, a buffer after it."""

    name: str
    shape: tuple[Expr, ...]
    dtype: DType


_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_interning = safe_lock()
_NO_VARIABLES: frozenset[Var] = frozenset()


class Expr(Operand, Immutable):
    """An immutable expression."""

    __slots__ = (
        "__weakref__",
        "depth",
        "dtype",
        "form",
        "has_calls",
        "has_loads",
        "has_reductions",
        "is_weak",
        "operands",
        "serial",
        "variables",
    )
    is_reduction: ClassVar[bool] = False
    is_foreign: ClassVar[bool] = False

    dtype: DType
    operands: tuple[Expr, ...]
    serial: int
    depth: int
    variables: frozenset[Var]
    has_loads: bool
    # Whether it holds a call to foreign code, or a pointer for one.
    has_calls: bool
    # In a tensor's formula a reduction is the whole body: `te.compute` lifts out any other.
    has_reductions: bool
    # Whether it is a weak float, which adopts the dtype of the other float operand. See weak.py.
    is_weak: bool
    # The cached result of `Linear.of`.
    form: Any

    @classmethod
    def _create(cls, dtype: DType, operands: tuple[Expr, ...]) -> Self:
        depth, variables, has_loads = 0, _NO_VARIABLES, cls is Load
        has_calls, has_reductions = cls.is_foreign, cls.is_reduction
        for operand in operands:
            has_reductions = has_reductions or operand.has_reductions
            depth = max(depth, operand.depth)
            has_loads = has_loads or operand.has_loads
            has_calls = has_calls or operand.has_calls
            if not operand.variables <= variables:
                variables = variables | operand.variables if variables else operand.variables
        if depth >= MAX_DEPTH:
            raise LimitError(
                f"an expression is nested more than {MAX_DEPTH:,} operations deep",
                hint="use te.sum for a long sum, or keep some stages out of line",
            )
        node = object.__new__(cls)
        node.dtype, node.operands, node.serial = dtype, operands, next(_serials)
        node.depth, node.variables, node.has_loads = depth + 1, variables, has_loads
        node.has_calls, node.has_reductions, node.form = has_calls, has_reductions, None
        # The float operands of one operation are all weak or all strong.
        node.is_weak = bool(operands) and operands[-1].is_weak and dtype.is_float
        return node

    @classmethod
    def _intern(
        cls, dtype: DType, operands: tuple[Expr, ...], key: Hashable, **fields: Any
    ) -> Self:
        identity: Hashable = (cls.__name__, dtype, key, *[operand.serial for operand in operands])
        node: Self | None = _interned.get(identity)
        if node is not None:
            return node
        node = cls._create(dtype, operands)
        for name, value in fields.items():
            setattr(node, name, value)
        with _interning:
            first: Self = _interned.setdefault(identity, node)
        return first

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        """The same operation on other operands."""
        return self

    def as_expr(self) -> Expr:
        return self

    def __copy__(self) -> Self:
        return self

    def __repr__(self) -> str:
        from treadle.ir.printer import format_expr  # The printer is built on this module.

        if (tracer := tracing.tracer_for(self)) and callers.user_frame(sys._getframe(1)):
            return repr(tracer.value_of(self))  # A formula may depend on the text.
        return format_expr(self)


class IntImm(Expr):
    """An integer or bool constant. It stands in for a Python int."""

    __slots__ = ("value",)
    value: int

    def __new__(cls, dtype: object, value: int) -> Self:
        dtype, value = as_dtype(dtype), int(value)
        if dtype.is_float or dtype.lanes > 1:
            raise ExpressionError(f"an IntImm cannot have the dtype {dtype}", hint="use tir.const")
        if dtype is not INDEX and dtype.wrap(value) != value:
            least, greatest = dtype.limits
            raise ExpressionError(
                f"{value} does not fit {dtype}, which holds {least} to {greatest}"
            )
        return cls._intern(dtype, (), value, value=value)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return self.value != 0

    def __index__(self) -> int:
        return self.value

    __trunc__ = __index__

    def __float__(self) -> float:
        return float(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)


class FloatImm(Expr):
    """A float constant, rounded to its dtype."""

    __slots__ = ("value",)
    value: float

    def __new__(cls, dtype: object, value: float) -> Self:
        dtype = as_dtype(dtype)
        if not dtype.is_float or dtype.lanes > 1:
            raise ExpressionError(f"a FloatImm cannot have the dtype {dtype}", hint="use tir.const")
        rounded = math.inf
        with np.errstate(over="ignore"), contextlib.suppress(OverflowError):
            rounded = float(dtype.numpy.type(float(value)))
        if math.isinf(rounded) and abs(value) != math.inf:
            raise ExpressionError(f"{value} does not fit {dtype}")
        # The text tells 0.0 from -0.0, and makes NaN equal to itself.
        return cls._intern(dtype, (), rounded.hex(), value=rounded)

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return self.value != 0

    def __float__(self) -> float:
        return self.value

    def __int__(self) -> int:
        return int(self.value)

    __trunc__ = __int__


class WeakFloat(FloatImm):
    """A Python float constant, kept at full precision until its dtype is known."""

    __slots__ = ()

    def __new__(cls, value: float) -> Self:
        exact = FloatImm("float64", value).value
        return cls._intern(FLOAT32, (), exact.hex(), value=exact, is_weak=True)


class Var(Expr):
    """A variable. Its identity is the object: the name is only for people."""

    __slots__ = ("is_size", "name", "source")
    name: str
    source: Source
    # Whether it is a size or a stride, rather than a scalar argument. See `note_sizes`.
    is_size: bool

    def __new__(cls, name: str, dtype: object = "int32", source: Source | None = None) -> Self:
        var = cls._create(HANDLE if str(dtype) == HANDLE else as_dtype(dtype), ())
        var.name, var.source, var.variables = str(name), source or user_source(), frozenset({var})
        var.is_size = cls is SizeVar
        return var


class SizeVar(Var):
    """A variable that is never negative."""

    __slots__ = ()


class LoopVar(Var):
    """A variable of the user's that can differ from one iteration to the next."""

    __slots__ = ("is_long", "is_spatial")
    # Whether it belongs to an axis, rather than to hand-written code.
    is_axis: ClassVar[bool] = False
    # Whether it belongs to a spatial axis.
    is_spatial: bool
    # Whether its loop runs over a product of sizes, and so may count past what its dtype holds.
    is_long: bool

    def __new__(cls, name: str, dtype: object = "int32", source: Source | None = None) -> Self:
        var = super().__new__(cls, name, dtype, source)
        var.is_spatial = var.is_long = False
        return var


def note_sizes(sizes: Iterable[Expr]) -> None:
    """Mark the variables in `sizes` as sizes: `te.var` also makes scalar arguments."""
    for size in sizes:
        for var in size.variables:
            var.is_size = not isinstance(var, LoopVar)


class Cast(Expr):
    __slots__ = ("value",)
    __match_args__ = ("value",)
    value: Expr

    def __new__(cls, dtype: DType, value: Expr) -> Self:
        return cls._intern(dtype, (value,), None, value=value)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Cast(self.dtype.with_lanes(operands[0].dtype.lanes), operands[0])


class WeakCast(Cast):
    """A cast to a float dtype that is not known yet."""

    __slots__ = ()

    def __new__(cls, value: Expr) -> Self:
        dtype = FLOAT32.with_lanes(value.dtype.lanes)
        return cls._intern(dtype, (value,), None, value=value, is_weak=True)


class Binary(Expr):
    """An operation on two operands of one dtype. A bool `&` or `|` short-circuits `b`'s loads."""

    __slots__ = ("a", "b", "op")
    __match_args__ = ("op", "a", "b")
    op: Op
    a: Expr
    b: Expr

    def __new__(cls, op: Op, a: Expr, b: Expr) -> Self:
        dtype = BOOL.with_lanes(a.dtype.lanes) if op in COMPARISONS else a.dtype
        return cls._intern(dtype, (a, b), op, op=op, a=a, b=b)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Binary(self.op, operands[0], operands[1])


class Select(Expr):
    """A conditional expression. Loads in the arm that is not chosen may be out of bounds."""

    __slots__ = ("condition", "false_value", "true_value")
    __match_args__ = ("condition", "true_value", "false_value")
    condition: Expr
    true_value: Expr
    false_value: Expr

    def __new__(cls, condition: ExprLike, true_value: ExprLike, false_value: ExprLike) -> Self:
        test, yes, no = ops.select_operands(condition, true_value, false_value)
        return cls._intern(
            yes.dtype, (test, yes, no), None, condition=test, true_value=yes, false_value=no
        )

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Select(operands[0], operands[1], operands[2])


class Call(Expr):
    """A pure built-in function, such as "exp", applied to each lane."""

    __slots__ = ("name",)
    __match_args__ = ("name", "operands")
    name: str

    def __new__(cls, dtype: DType, name: str, operands: Sequence[Expr]) -> Self:
        return cls._intern(dtype, tuple(operands), name, name=name)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        # Only `reinterpret` can have a different lane count from its operand.
        lanes = operands[0].dtype.lanes * self.dtype.lanes // self.operands[0].dtype.lanes
        return Call(self.dtype.with_lanes(lanes), self.name, operands)


class Load(Expr):
    """An element of a tensor or a buffer. A single index into a buffer of any rank is flat.

    A `speculative` load may be out of bounds, where it reads nothing.
    """

    __slots__ = ("source", "speculative")
    __match_args__ = ("source", "operands")
    source: Indexable
    speculative: bool

    def __new__(cls, source: Indexable, indices: Sequence[Expr], speculative: bool = False) -> Self:
        lanes = source.dtype.lanes * (indices[-1].dtype.lanes if indices else 1)
        return cls._intern(
            source.dtype.with_lanes(lanes),
            tuple(indices),
            (id(source), speculative),
            source=source,
            speculative=speculative,
        )

    @property
    def indices(self) -> tuple[Expr, ...]:
        return self.operands

    def __getitem__(self, more: object) -> NoReturn:
        raise ExpressionError(f"{self.source.name} takes {len(self.indices)} indices, and got more")

    def __len__(self) -> int:
        # `__getitem__` makes PyTorch take an element for a sequence.
        raise misuse.no_number(self, sys._getframe(1))

    __iter__ = None

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Load(self.source, operands, self.speculative)


class Ramp(Expr):
    """The vector base, base + stride, base + 2 * stride, ..."""

    __slots__ = ("base", "stride")
    __match_args__ = ("base", "stride")
    base: Expr
    stride: Expr

    def __new__(cls, base: Expr, stride: Expr, lanes: int) -> Self:
        dtype = base.dtype.with_lanes(lanes)
        return cls._intern(dtype, (base, stride), None, base=base, stride=stride)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Ramp(operands[0], operands[1], self.dtype.lanes)


class Broadcast(Expr):
    """A scalar in every lane."""

    __slots__ = ("value",)
    __match_args__ = ("value",)
    value: Expr

    def __new__(cls, value: Expr, lanes: int) -> Self:
        return cls._intern(value.dtype.with_lanes(lanes), (value,), None, value=value)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Broadcast(operands[0], self.dtype.lanes)


class Shuffle(Expr):
    """`value` as the thread in lane `lane` of this warp computes it.

    It is always the whole value of a `Let`, which all the threads of the warp must reach together.
    """

    __slots__ = ("lane", "value")
    __match_args__ = ("value", "lane")
    value: Expr
    lane: Expr

    def __new__(cls, value: Expr, lane: Expr) -> Self:
        return cls._intern(value.dtype, (value, lane), None, value=value, lane=lane)

    def with_operands(self, operands: Sequence[Expr]) -> Expr:
        return Shuffle(operands[0], operands[1])


class Address(Expr):
    """A buffer's base address, as an index, for an alignment check. Never in a GPU kernel."""

    __slots__ = ("source",)
    __match_args__ = ("source",)
    source: Indexable

    def __new__(cls, source: Indexable) -> Self:
        return cls._intern(INDEX, (), id(source), source=source)


def index_constant(value: int) -> IntImm:
    return IntImm._intern(INDEX, (), value, value=value)


TRUE = IntImm(BOOL, 1)
FALSE = IntImm(BOOL, 0)
ZERO = index_constant(0)
ONE = index_constant(1)
