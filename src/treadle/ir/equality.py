"""`bool(a == b)` on expressions: a structural comparison, or an error.

Programs compare shapes and look axes up in lists, and there `==` asks whether two expressions are
the same. In `9.0 if i == 0 else x[i]` that answer would silently drop a branch, so it is refused.
The compiler's own code always gets the structural comparison.
"""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import treadle.ir.expr as ir
import treadle.ir.tracing as tracing
from treadle.errors import ExpressionError
from treadle.ir import callers
from treadle.ir.dtypes import INDEX

# Whether the user's formula, or the body of a hand-written loop, is being declared.
in_formula = ContextVar("in_formula", default=False)

_SEARCHES = ("count", "index", "remove")
_HINT = (
    "use te.if_then_else, or if_scope in the IR builder, and join conditions with te.any, te.all "
    "or the operators | & ~. To ask whether two formulas are the same one, use a.same_as(b)"
)


@contextlib.contextmanager
def declaring_formula() -> Iterator[None]:
    before = in_formula.get()
    in_formula.set(True)
    try:
        yield
    finally:
        in_formula.set(before)


def _plain(side: Any) -> Any:
    # The sizes of the tensors that a schedule makes are in the index dtype.
    side = side.value if isinstance(side, ir.Cast) and side.dtype is INDEX else side
    return side.value if isinstance(side, ir.IntImm | ir.FloatImm) else side


def decide(test: ir.Equality, caller: FrameType) -> bool:
    """The truth of `test` for the code in `caller`."""
    frame = callers.user_frame(caller)
    if frame and tracing.current.get() and (answer := _traced(test)) is not None:
        return answer
    if frame and _is_unknown(test, frame):
        raise ExpressionError(
            f"{test} has no truth value until the kernel runs, so Python's if, and, or, not and in "
            "cannot use it",
            hint=_HINT,
        )
    left, right = _plain(test.left), _plain(test.right)
    is_symbolic = isinstance(left, ir.Operand) or isinstance(right, ir.Operand)
    return bool(left is right if is_symbolic else left == right) == (test.op is ir.Op.EQ)


def _traced(test: ir.Equality) -> bool | None:
    """The answer for the call that `jit` is tracing, if the sides are its sizes or scalars."""
    if isinstance(test.right, ir.Indexable):
        return None
    return tracer.holds(expr) if (tracer := tracing.tracer_for(expr := test.as_expr())) else None


def _is_unknown(test: ir.Equality, frame: FrameType) -> bool:
    """Whether the user means the values of the two sides, and only the kernel knows them."""
    given = test.left, test.right
    sides = [_element(each) for each in given]
    exprs = [each for each in sides if isinstance(each, ir.Expr)]
    # A float may be NaN, which differs from itself.
    if sides[0] is sides[1] and not exprs[0].dtype.is_float:
        return False
    are_axes = all(isinstance(each, ir.LoopVar) and each.is_axis for each in sides)
    if not in_formula.get():
        # An output's axis has no value outside its formula, so this only inspects a program.
        variables = [var for each in exprs for var in each.variables]
        is_finished = any(isinstance(var, ir.LoopVar) and var.is_spatial for var in variables)
        return not (are_axes or is_finished) and any(map(varies, exprs))
    if are_axes:
        # A formula's indices are variables, whereas lists of axes hold IterVars.
        are_listed = not any(isinstance(each, ir.Var) for each in given)
        operation = callers.operation(frame)
        if operation in _SEARCHES or (are_listed and operation not in ("", "bool")):
            return False
    return any(map(is_not_a_size, exprs))


def _element(side: Any) -> Any:
    if isinstance(side, ir.Indexable) and not side.shape:
        return ir.Load(side, ())
    return side.as_expr() if isinstance(side, ir.Operand) else side


def varies(expr: ir.Expr) -> bool:
    """Whether `expr` depends on an index or on data."""
    is_indexed = any(isinstance(var, ir.LoopVar) for var in expr.variables)
    return is_indexed or expr.has_loads or expr.has_calls


def is_not_a_size(expr: ir.Expr) -> bool:
    return varies(expr) or not all(var.is_size for var in expr.variables)


def check_key(key: ir.Operand, caller: FrameType) -> None:
    """Refuse a formula's look-up of `key` among numbers in a set or a dict, which never finds it.

    A table that is keyed by expressions, such as a memo, is left alone.
    """
    frame = callers.user_frame(caller)
    if frame is None or (operation := callers.operation(frame)) not in ("in", "[]", "get"):
        return
    if tracer := tracing.tracer_for(key.as_expr()):
        tracer.value_of(key.as_expr())  # The function is traced again with a constant here.
        return
    if not in_formula.get():
        return
    # A literal is not a memo. Indexing one raises KeyError, so that may be left to fail.
    is_numeric = callers.has_literal_table(frame, with_constant_keys=operation == "[]")
    is_numeric = is_numeric or any(map(_holds_numbers, callers.named_values(frame)))
    if is_numeric and is_not_a_size(key.as_expr()):
        raise ExpressionError(
            f"{key} has no value until the kernel runs, so Python cannot look it up in a set or a "
            "dict",
            hint=f"use te.if_then_else with te.any({key} == a, {key} == b), or pass the table to "
            "the kernel as a te.placeholder",
        )


def _holds_numbers(table: object) -> bool:
    if not isinstance(table, set | frozenset | dict) or not table:
        return False
    parts = (part for key in table for part in (key if isinstance(key, tuple) else [key]))
    return all(isinstance(part, numbers.Real) for part in parts)
