"""Expands the call `rsqrt`, which old scripts inspect and write rules for, into 1 / sqrt(x)."""

from treadle.ir.expr import Expr
from treadle.ir.powers import without_rsqrt
from treadle.ir.stmt import Stmt
from treadle.ir.walk import all_expressions, map_all_expressions, post_order, rewrite


def expand_reciprocal_roots(body: Stmt) -> Stmt:
    if all(without_rsqrt(node) is node for node in post_order(all_expressions(body))):
        return body
    memo: dict[int, Expr] = {}
    return map_all_expressions(body, lambda root: rewrite(root, without_rsqrt, memo=memo))
