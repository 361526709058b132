"""Building expressions from what users write: literals, promotion and constant folding."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import treadle.ir.equality as equality
import treadle.ir.expr as ir
import treadle.ir.misuse as misuse
import treadle.ir.tracing as tracing
import treadle.ir.weak as weak
from treadle.errors import ExpressionError
from treadle.ir.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HANDLE,
    INDEX,
    INT32,
    INT64,
    UINT8,
    UINT64,
    DType,
    Kind,
    as_dtype,
    numpy_dtype,
    promote,
)


def _truncdiv(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


# Keyed by the value of `Op`, which does not exist yet when this module loads.
_INTEGER_FOLDS: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b if b else 0,
    "min": min,
    "max": max,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": lambda a, b: a << b if 0 <= b < 64 else 0,
    ">>": lambda a, b: a >> (b if 0 <= b < 64 else 64),
}
_FLOAT_FOLDS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_COMPARISON_FOLDS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")
_AS_LOGIC = {"+": "|", "max": "|", "*": "&", "min": "&", "-": "^"}


def _literal_dtype(value: Any) -> DType:
    if own := numpy_dtype(value):
        return own
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, numbers.Integral):
        return next((t for t in (INT32, INT64) if t.wrap(int(value)) == value), UINT64)
    if isinstance(value, numbers.Real):
        return FLOAT32
    kind, hint = type(value), None
    shown = f"a {kind.__module__}.{kind.__name__}".replace("builtins.", "")
    if isinstance(value, ir.Indexable):
        shown, hint = value.name, "index the tensor, as in A[i]"
    elif isinstance(value, np.ndarray) and value.dtype == object:
        shown = "a NumPy array of Python objects"
        hint = "use an expression as it is, without np.array; for several values, return a tuple"
    elif hasattr(value, "__dlpack__"):
        hint = f"{misuse.TABLE_HINT}; or take a single number with .item()"
    raise ExpressionError(f"expected a number or an expression, not {shown}", hint=hint)


def const(value: Any, dtype: object = None) -> ir.Expr:
    """A constant. Without a dtype, a Python int is int32 if it fits, and a Python float is weak."""
    if isinstance(value, ir.IntImm | ir.FloatImm):
        if not dtype:
            return value
        value = value.value
    elif isinstance(value, ir.Operand):
        raise ExpressionError(f"{value} is not a constant", hint="convert it with .astype(dtype)")
    natural = _literal_dtype(value)
    if numpy_dtype(value):
        value = float(value) if natural.is_float else int(value)
    elif dtype is None and natural.is_float:
        return ir.WeakFloat(value)
    wanted = natural if dtype is None else as_dtype(dtype)
    if wanted.is_float:
        return broadcast(ir.FloatImm(wanted.scalar, value), wanted.lanes)
    if natural.is_float and not math.isfinite(value):
        raise ExpressionError(f"{value} does not fit {wanted}")
    return broadcast(ir.IntImm(wanted.scalar, int(value)), wanted.lanes)


def _unwrap(value: Any) -> Any:
    """`value` as an expression. A Python int stays one, since it may fit no integer dtype."""
    if isinstance(value, ir.Operand):
        return value.as_expr()
    if isinstance(value, ir.Indexable) and not value.shape:
        return ir.Load(value, ())
    return value if isinstance(value, int) else const(value)


def as_operand(value: Any) -> ir.Expr:
    """`value` as an expression, which may be weak."""
    value = _unwrap(value)
    return value if isinstance(value, ir.Expr) else const(value)


def as_expr(value: Any) -> ir.Expr:
    """`value` as a final expression: a weak float becomes float32."""
    expr = as_operand(value)
    return weak.settle(expr, FLOAT32) if expr.is_weak else expr


def as_count(value: Any) -> ir.Expr:
    """A bound, an index or a stride. A NumPy integer is taken as a Python int, with no dtype."""
    return as_expr(int(value) if isinstance(value, np.integer) else value)


def meet(value: Any, dtype: DType) -> ir.Expr:
    """`value` as an expression. A weak float adopts `dtype`, if that is a float dtype."""
    expr = as_operand(value)
    return weak.settle(expr, dtype.scalar) if expr.is_weak and dtype.is_float else as_expr(expr)


def broadcast(value: ir.Expr, lanes: int) -> ir.Expr:
    return value if value.dtype.lanes == lanes else ir.Broadcast(value, lanes)


def cast(value: Any, dtype: DType) -> ir.Expr:
    value = _unwrap(value)
    if not isinstance(value, ir.Expr):
        # A literal that is cast to float64 keeps its full precision.
        value = const(value, dtype if dtype.scalar is FLOAT64 else None)
    elif value.is_weak:
        folded = None if dtype.is_float else _fold_cast(value, dtype.scalar)
        value = meet(value, dtype) if folded is None else folded
    lanes = value.dtype.lanes
    if lanes not in (1, dtype.lanes):
        raise ExpressionError(f"cannot convert {value.dtype} to {dtype}: their lane counts differ")
    if value.dtype.scalar is not dtype.scalar:
        folded = _fold_cast(value, dtype.scalar)
        value = ir.Cast(dtype.with_lanes(lanes), value) if folded is None else folded
    return broadcast(value, dtype.lanes)


def _fold_cast(value: ir.Expr, dtype: DType) -> ir.Expr | None:
    if not isinstance(value, ir.IntImm | ir.FloatImm):
        return None
    number = value.value
    if dtype.is_bool:
        return ir.IntImm(BOOL, number != 0)
    if dtype.is_float:
        # An integer beyond 2**53 would be rounded twice on its way through a Python float.
        exact = isinstance(number, float) or abs(number) <= 2**53
        fits = abs(number) <= _largest_float(dtype) or not math.isfinite(number)
        return ir.FloatImm(dtype, number) if exact and fits else None
    if isinstance(number, int):
        return ir.IntImm(dtype, dtype.wrap(number))
    least, greatest = dtype.limits
    return ir.IntImm(dtype, int(number)) if least <= number <= greatest else None


def _is_weak(value: ir.Expr | int) -> bool:
    return isinstance(value, ir.Expr) and value.is_weak


def unify(left: Any, right: Any) -> tuple[ir.Expr, ir.Expr]:
    """Both operands, promoted to one dtype. They are weak unless one is a strong float."""
    left, right = _unwrap(left), _unwrap(right)
    first, second = (
        x.dtype if isinstance(x, ir.Expr) else _literal_dtype(x) for x in (left, right)
    )
    if HANDLE in (first, second):
        raise ExpressionError(
            f"{left if first is HANDLE else right} is a pointer, which only a call can take",
            hint="to move it, give access_ptr an offset",
        )
    dtype = promote(first, second)
    if _is_weak(left) or _is_weak(right):
        other, own = (right, second) if _is_weak(left) else (left, first)
        if _is_weak(other) or not own.is_float:
            a, b = (broadcast(weak.weaken(each), dtype.lanes) for each in (left, right))
            return a, b
        dtype = own.with_lanes(dtype.lanes)
    return cast(left, dtype), cast(right, dtype)


def _is_true_division(divisor: Any) -> bool:
    """Early TVM scripts wrote `i / 2` to round, so outside `jit` only `x / size` is taken."""
    is_size = isinstance(divisor, ir.Expr) and not equality.is_not_a_size(divisor)
    return is_size or tracing.current.get() is not None


def binary(op: ir.Op, left: Any, right: Any) -> ir.Expr:
    a, b = unify(left, right)
    if op is ir.Op.DIV and not a.dtype.is_float:
        if not _is_true_division(right):
            raise ExpressionError(
                f"/ is ambiguous on the integers {a} and {b}",
                hint="use // to round down, te.truncdiv to round to zero, or a float such as 2.0",
            )
        a, b = weak.weaken(as_operand(left)), weak.weaken(as_operand(right))
        a, b = unify(a, b)
    dtype = a.dtype
    if dtype.is_float and op not in (*_FLOAT_FOLDS, "min", "max", *_COMPARISON_FOLDS):
        hint = "use te.floor(a / b) or te.fmod(a, b)" if op in ("//", "%") else None
        raise ExpressionError(f"{op} needs integers, but its operands are {dtype}", hint=hint)
    if dtype.is_bool and op not in ("&", "|", "^", *_COMPARISON_FOLDS):
        if op not in _AS_LOGIC:
            return cast(binary(op, cast(a, UINT8.with_lanes(dtype.lanes)), b), dtype)
        op = ir.Op(_AS_LOGIC[op])
    # In 16 bits, `x / n` would be 0 for a large n, and `x * 1e-8` for every x.
    is_half = dtype.is_float and dtype.bits == 16 and op in _FLOAT_FOLDS
    if is_half and any(weak.may_exceed(as_operand(each), dtype) for each in (left, right)):
        wide = FLOAT32.with_lanes(dtype.lanes)
        return cast(fold(op, cast(left, wide), cast(right, wide)), dtype)
    if a.is_weak and op in _COMPARISON_FOLDS and (a.operands or b.operands):
        a, b = as_expr(a), as_expr(b)
    folded = fold(op, a, b)
    # A tensor that the user wrote into a formula stays among its inputs, even in `load | True`.
    return ir.Binary(op, a, b) if (a.has_loads or b.has_loads) and not folded.has_loads else folded


def fold(op: ir.Op, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """`a op b` on operands of one dtype, folded where that cannot change the value."""
    if isinstance(a, ir.IntImm | ir.FloatImm) and isinstance(b, ir.IntImm | ir.FloatImm):
        if op in _COMPARISON_FOLDS:
            return ir.IntImm(BOOL, _COMPARISON_FOLDS[op](a.value, b.value))
        if isinstance(a, ir.IntImm) and isinstance(b, ir.IntImm):
            result = _INTEGER_FOLDS[op](a.value, b.value)
            if a.dtype is INDEX:
                return ir.index_constant(result)
            # An int32 that overflows stays unfolded: as a size or an index it must not wrap.
            if a.dtype is not INT32 or INT32.wrap(result) == result:
                return ir.IntImm(a.dtype, a.dtype.wrap(result))
        elif op in _FLOAT_FOLDS:
            number = np.float64 if a.is_weak else a.dtype.numpy.type
            with np.errstate(all="ignore"):
                value = _FLOAT_FOLDS[op](number(a.value), number(b.value))
            return _constant_like(a, float(value))
    for constant, other, on_right in ((b, a, True), (a, b, False)):
        if not isinstance(constant, ir.IntImm):
            continue
        if a.dtype is BOOL and op in ("&", "|"):
            return other if constant.value == (op == "&") else constant
        if constant.value == 0 and (op == "+" or (on_right and op == "-")):
            return other
        if constant.value == 1 and (op == "*" or (on_right and op == "//")):
            return other
    return ir.Binary(op, a, b)


def _constant_like(model: ir.Expr, value: float) -> ir.Expr:
    return ir.WeakFloat(value) if model.is_weak else ir.FloatImm(model.dtype, value)


def negative(value: Any) -> ir.Expr:
    value = as_operand(value)
    if isinstance(value, ir.FloatImm):
        return _constant_like(value, -value.value)
    if value.dtype.is_float:
        return ir.Call(value.dtype, "negative", [value])  # 0 - x would lose the sign of a zero.
    return binary(ir.Op.SUB, const(0, value.dtype), value)


def absolute(value: Any) -> ir.Expr:
    """The magnitude. The least value of a signed integer wraps to itself."""
    value = as_operand(value)
    if isinstance(value, ir.IntImm):
        return ir.IntImm(value.dtype, value.dtype.wrap(abs(value.value)))
    is_signed = value.dtype.kind in (Kind.INT, Kind.FLOAT)
    return ir.Call(value.dtype, "abs", [value]) if is_signed else value


def invert(value: Any) -> ir.Expr:
    value = as_expr(value)
    if value.dtype.is_float:
        raise ExpressionError(
            f"~ needs an integer or a condition, but its operand is {value.dtype}"
        )
    return binary(ir.Op.XOR, value, const(value.dtype.wrap(-1), value.dtype))


def as_condition(value: Any) -> ir.Expr:
    condition = as_expr(value)
    if not condition.dtype.is_bool:
        raise ExpressionError(
            f"a condition must be a bool, but {condition} is {condition.dtype}",
            hint="compare it, as in x != 0",
        )
    return condition


def select_operands(condition: Any, yes: Any, no: Any) -> tuple[ir.Expr, ir.Expr, ir.Expr]:
    test = as_condition(condition)
    yes, no = unify(yes, no)
    lanes = promote(yes.dtype, test.dtype).lanes
    return test, broadcast(yes, lanes), broadcast(no, lanes)


def conjunction(conditions: Iterable[ir.Expr]) -> ir.Expr:
    start: ir.Expr = ir.TRUE
    return functools.reduce(functools.partial(binary, ir.Op.AND), conditions, start)


def conjuncts(condition: ir.Expr) -> list[ir.Expr]:
    """The parts of `a & b & ...`, in order."""
    found = []
    seen, pending = {ir.TRUE.serial}, [condition]
    while pending:
        part = pending.pop()
        if part.serial in seen:
            continue
        seen.add(part.serial)
        if isinstance(part, ir.Binary) and part.op is ir.Op.AND:
            pending += [part.b, part.a]
        else:
            found.append(part)
    return found


def _largest_float(dtype: DType) -> float:
    return _LARGEST_BFLOAT16 if dtype.scalar == "bfloat16" else float(np.finfo(dtype.numpy).max)


def min_value(dtype: object) -> ir.Expr:
    """The least finite value of a dtype."""
    dtype = as_dtype(dtype)
    return const(-_largest_float(dtype) if dtype.is_float else dtype.limits[0], dtype)


def max_value(dtype: object) -> ir.Expr:
    """The greatest finite value of a dtype."""
    dtype = as_dtype(dtype)
    return const(_largest_float(dtype) if dtype.is_float else dtype.limits[1], dtype)
