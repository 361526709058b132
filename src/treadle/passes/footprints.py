"""Drop the footprints of tensorized calls, which only the verifier reads."""

from treadle.ir.calls import Pointer
from treadle.ir.expr import Expr
from treadle.ir.stmt import Stmt
from treadle.ir.walk import all_expressions, map_all_expressions, pointers, rewrite


def forget_footprints(body: Stmt) -> Stmt:
    if all(each.footprint is None for each in pointers(all_expressions(body))):
        return body

    def plain(node: Expr) -> Expr:
        return Pointer(node.element, node.reads, node.writes) if isinstance(node, Pointer) else node

    return map_all_expressions(body, lambda expr: rewrite(expr, plain) if expr.has_calls else expr)
