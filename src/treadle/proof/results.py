"""The state of an obligation while it is being decided, and descriptions of its accesses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from treadle.ir.calls import Pointer
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, Binary, Expr, IntImm, Load, Op, Var
from treadle.ir.ops import fold
from treadle.ir.printer import format_expr
from treadle.ir.stmt import Store
from treadle.ir.walk import loads, rewrite
from treadle.proof.meaning import Loop
from treadle.proof.model import Access
from treadle.proof.prover import Doubt, Fault
from treadle.proof.report import Obligation, Verdict, Witness
from treadle.proof.terms import Point

_DEEPEST = 16


@dataclass(frozen=True)
class Failure:
    fault: Fault
    reason: str
    witness_at: Callable[[Point], Witness]


@dataclass(eq=False)
class Result:
    obligation: Obligation
    # What it is about, so that a build can check it at run time.
    accesses: list[Access]
    # Whether these refute it depends on the failures of the whole function.
    failures: list[Failure] = field(default_factory=list)
    # For bounds: the dimensions that are unknown, or None if it is the flat offset.
    dimensions: list[int] | None = None
    # For races: the loops whose iterations run concurrently.
    concurrent: Sequence[Loop] = ()

    def doubt(self, doubt: Doubt) -> None:
        obligation = self.obligation
        obligation.verdict, obligation.reason = Verdict.UNKNOWN, obligation.reason or doubt.reason
        obligation.depends_on_data |= doubt.is_about_data


def abridged(expr: Expr) -> str:
    """Its text, without the indices of its loads, or the inner parts of a long formula."""
    names = {each.source: Var(f"{each.source.name}[...]", each.dtype) for each in loads([expr])}

    def named(node: Expr) -> Expr | None:
        if isinstance(node, Pointer):
            return Var(f"address({names[node.element.source].name})", node.dtype)
        return names[node.source] if type(node) is Load else None

    def outer(node: Expr, levels: int) -> Expr:
        if not (levels and node.operands):
            return Var("...", node.dtype) if node.operands else node
        return node.with_operands([outer(each, levels - 1) for each in node.operands])

    short = rewrite(expr, before=named)
    return format_expr(outer(short, 2) if short.depth > _DEEPEST else short)


def describe(access: Access) -> str:
    """Such as "the read of A[i + 1] by B"."""
    noun = "update" if access.reads and access.writes else "read" if access.reads else "store"
    preposition = "to" if noun == "store" else "of"
    if access.call is not None and not access.is_atomic:
        return f"the {noun} {preposition} {access.buffer.name} by {access.call.name}"
    stmt = access.stmt
    is_for_other = isinstance(stmt, Store) and stmt.buffer is not access.buffer
    maker = f" for {stmt.buffer.name}" if isinstance(stmt, Store) and is_for_other else ""
    # The index into a region is shifted, so it is not one that the user wrote.
    element = access.buffer.name if access.buffer.region else format_expr(access.element)
    return f"the {noun} {preposition} {element}{maker}"


def escapes(access: Access) -> Doubt:
    callee = "a call" if access.call is None else access.call.name
    return Doubt(f"{callee} is given a pointer into {access.buffer.name}")


def lies_in(index: Expr, size: Expr) -> str:
    return f"{abridged(index)} lies in 0..{format_expr(_last(size))}"


def _last(size: Expr) -> Expr:
    match size:
        case Binary(Op.ADD, rest, IntImm(value=more)):
            return fold(Op.ADD, rest, IntImm(INDEX, more - 1))
    return fold(Op.SUB, size, ONE)
