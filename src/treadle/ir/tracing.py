"""The hook through which `jit` answers Python's questions about symbolic arguments.

While a function is traced, `if n > 4` or `range(n)` gets its answer from the present call. The
tracer records it as a guard, and the kernel serves only calls that would get the same answer.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Protocol

import treadle.ir.expr as ir


class Tracer(Protocol):
    def knows(self, expr: ir.Expr) -> bool:
        """Whether `expr` has variables, and the present call gives a value to each."""

    def holds(self, condition: ir.Expr) -> bool:
        """The condition's value, which becomes a guard."""

    def value_of(self, expr: ir.Expr) -> int | float:
        """The expression's value. Its variables become constants of the kernel."""


current = ContextVar[Tracer | None]("tracer", default=None)


def tracer_for(expr: ir.Expr) -> Tracer | None:
    tracer = current.get()
    return tracer if tracer is not None and tracer.knows(expr) else None


def known(condition: ir.Operand | bool) -> bool | None:
    """The truth of a condition on sizes, or None if only the kernel will know it."""
    if not isinstance(condition, ir.Operand):
        return bool(condition)
    expr = condition.as_expr()
    if isinstance(expr, ir.IntImm):
        return bool(expr.value)
    return tracer.holds(expr) if (tracer := tracer_for(expr)) else None
