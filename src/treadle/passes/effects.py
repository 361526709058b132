"""Hoist each call with side effects into its own statement, which no pass copies or drops."""

from treadle.arith.facts import negation
from treadle.ir.calls import Extern
from treadle.ir.dtypes import BOOL, HANDLE
from treadle.ir.expr import TRUE, Binary, Expr, Op, Select, Var
from treadle.ir.ops import const, fold
from treadle.ir.stmt import Evaluate, Let, Stmt
from treadle.ir.walk import expressions, map_expressions


class _Result(Var):
    """The result of a hoisted call. Its `Let` is not hoisted again."""

    __slots__ = ()


def with_effects_first(stmt: Stmt) -> Stmt:
    """`stmt`, with each call that has effects made ahead of it: once, and only if it is needed."""
    is_done = isinstance(stmt, Let) and isinstance(stmt.var, _Result)
    if is_done or not any(expr.has_calls for expr in expressions(stmt)):
        return stmt
    hoister = _Hoister()
    is_whole = isinstance(stmt, Let | Evaluate)
    changed = map_expressions(stmt, lambda expr: hoister.visit(expr, TRUE, is_whole))
    for var, value in reversed(hoister.lets):
        changed = Let(var, value, changed)
    return changed if hoister.lets else stmt


class _Hoister:
    def __init__(self) -> None:
        self.lets: list[tuple[Var, Expr]] = []
        # For each call so far, its result and the condition under which it was made.
        self._made: dict[Extern, tuple[Var, Expr]] = {}

    def visit(self, node: Expr, needed: Expr, is_whole: bool = False) -> Expr:
        if not node.has_calls:
            return node
        operands: list[Expr] = []
        for position, operand in enumerate(node.operands):
            chosen = _chosen_when(node, position, operands)
            operands.append(self.visit(operand, fold(Op.AND, needed, chosen)))
        value = node.with_operands(operands)
        if not isinstance(node, Extern) or node.is_pure or is_whole:
            return value
        if needed is not TRUE and node.dtype is not HANDLE:
            value = Select(needed, value, const(0, node.dtype))
        if node in self._made:
            earlier, was_needed = self._made[node]
            if was_needed is TRUE or was_needed is needed or node.dtype is HANDLE:
                return earlier
            value, needed = Select(was_needed, earlier, value), fold(Op.OR, was_needed, needed)
        result = _Result(node.name, node.dtype, node.source)
        self._made[node] = result, needed
        self.lets.append((result, value))
        return result


def _chosen_when(node: Expr, position: int, earlier: list[Expr]) -> Expr:
    """The condition under which an operand is evaluated, given the operands before it."""
    if not position or earlier[0].dtype is not BOOL:
        return TRUE
    if isinstance(node, Select):
        return earlier[0] if position == 1 else negation(earlier[0])
    if isinstance(node, Binary) and node.op in (Op.AND, Op.OR):
        return earlier[0] if node.op is Op.AND else negation(earlier[0])
    return TRUE
