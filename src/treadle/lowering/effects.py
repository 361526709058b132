"""Giving each call that has effects a statement of its own, which no pass copies or drops."""

from treadle.arith.facts import negation
from treadle.ir.calls import Extern
from treadle.ir.dtypes import HANDLE
from treadle.ir.expr import Binary, Expr, Op, Select, Var
from treadle.ir.ops import conjunction, const
from treadle.ir.stmt import Evaluate, Let, Stmt
from treadle.ir.walk import expressions, map_expressions


def with_effects_first(stmt: Stmt) -> Stmt:
    """`stmt`, with each call that has effects made once, ahead of it, under its conditions."""
    if not any(expr.has_calls for expr in expressions(stmt)):
        return stmt
    lets: dict[Extern, tuple[Var, Expr]] = {}

    def visit(node: Expr, conditions: list[Expr], is_whole: bool = False) -> Expr:
        if not node.has_calls:
            return node
        if isinstance(node, Extern) and node in lets:
            return lets[node][0]
        operands: list[Expr] = []
        for position, operand in enumerate(node.operands):
            is_logic = isinstance(node, Binary) and node.op in (Op.AND, Op.OR)
            is_lazy = (
                position and (isinstance(node, Select) or is_logic) and operands[0].dtype == "bool"
            )
            is_else = position == 2 or (isinstance(node, Binary) and node.op is Op.OR)
            more = [negation(operands[0]) if is_else else operands[0]] if is_lazy else []
            operands.append(visit(operand, conditions + more))
        result = node.with_operands(operands)
        if not isinstance(node, Extern) or node.is_pure or is_whole:
            return result
        if conditions and node.dtype is not HANDLE:
            result = Select(conjunction(conditions), result, const(0, node.dtype))
        lets[node] = Var(node.name, node.dtype, node.source), result
        return lets[node][0]

    if isinstance(stmt, Let) and _is_guarded_call(stmt.value):
        return stmt
    changed = map_expressions(stmt, lambda e: visit(e, [], isinstance(stmt, Let | Evaluate)))
    for var, value in reversed(lets.values()):
        changed = Let(var, value, changed)
    return changed if lets else stmt


def _is_guarded_call(value: Expr) -> bool:
    return isinstance(value, Select) and isinstance(value.true_value, Extern)
