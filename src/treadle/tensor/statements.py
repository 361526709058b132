"""Convert what hand-written code returns or emits to IR statements."""

from typing import Any

from treadle.errors import ExpressionError
from treadle.ir.calls import Callee, Extern
from treadle.ir.expr import Expr
from treadle.ir.stmt import Barrier, Evaluate, Stmt, block

# The name of the call that stands for a barrier, until it is made a statement.
SYNC = "storage_sync"


def as_statement(given: Any, what: str) -> Stmt:
    if isinstance(given, Stmt):
        return given
    if isinstance(given, Extern) and given.callee is Callee.BUILTIN and given.name == SYNC:
        return Barrier()
    if isinstance(given, Expr):
        return Evaluate(given) if given.has_calls else block([])
    raise ExpressionError(
        f"{what} must be a statement or a call, not {given!r}",
        hint="use ib.get(), buffer.vstore(...) or tir.call_extern(...)",
    )


def stmt_seq(*stmts: Any) -> Stmt:
    """One statement that runs these in order."""
    return block(as_statement(each, "each part of stmt_seq") for each in stmts)
