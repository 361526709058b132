"""TVM's statement classes, such as `tir.For`, as constructors and for `isinstance`."""

from enum import IntEnum
from typing import Any

import treadle.ir.stmt as ir
from treadle import tir
from treadle.compat.expression_nodes import buffer_of
from treadle.compat.kinds import kind
from treadle.errors import ExpressionError, user_source
from treadle.ir.expr import IntImm, Var
from treadle.ir.ops import as_condition, as_expr, cast
from treadle.ir.stmt import LoopKind, Stmt

__all__ = [
    "BufferStore",
    "Evaluate",
    "For",
    "ForKind",
    "IfThenElse",
    "LetStmt",
    "SeqStmt",
    "Store",
    "While",
]


class ForKind(IntEnum):
    SERIAL = 0
    PARALLEL = 1
    VECTORIZED = 2
    UNROLLED = 3


def _variable(given: Any) -> Var:
    if not isinstance(given, Var):
        raise ExpressionError(f"expected a variable, not {given!r}", hint="make one with te.var")
    return given


def _for(loop_var: Any, min: Any, extent: Any, kind: int, *rest: Any, body: Any = None) -> Stmt:
    """Before 0.8 a `device_api` came ahead of the body."""
    var, inside = _variable(loop_var), tir.stmt_seq(rest[-1] if body is None else body)
    start, counter = cast(min, var.dtype), var
    if not isinstance(start, IntImm) or start.value != 0:
        counter = Var(f"{var.name}.step", var.dtype)
        inside = ir.Let(var, start + counter, inside)
    loop_kind = LoopKind[ForKind(kind).name]
    return ir.For(counter, cast(extent, var.dtype), inside, loop_kind, None, user_source())


def _if(condition: Any, then_case: Any, else_case: Any = None) -> Stmt:
    otherwise = None if else_case is None else tir.stmt_seq(else_case)
    return ir.If(as_condition(condition), tir.stmt_seq(then_case), otherwise)


def _let(var: Any, value: Any, body: Any) -> Stmt:
    return ir.Let(_variable(var), cast(value, var.dtype), tir.stmt_seq(body))


def _while(condition: Any, body: Any) -> Stmt:
    return ir.While(as_condition(condition), tir.stmt_seq(body))


def _store(buffer: Any, value: Any, indices: Any) -> Stmt:
    return buffer_of(buffer).vstore(indices, value)


For = kind("For", _for, ir.For, Serial=0, Parallel=1, Vectorized=2, Unrolled=3)
IfThenElse = kind("IfThenElse", _if, ir.If)
LetStmt = kind("LetStmt", _let, ir.Let)
While = kind("While", _while, ir.While)
Store, BufferStore = kind("Store", _store, ir.Store), kind("BufferStore", _store, ir.Store)
SeqStmt = kind("SeqStmt", lambda seq: tir.stmt_seq(*seq), ir.Block)
Evaluate = kind("Evaluate", lambda value: tir.stmt_seq(as_expr(value)), ir.Evaluate)
