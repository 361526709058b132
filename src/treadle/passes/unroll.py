"""Unroll loops, and estimate the code size that limits unrolling."""

from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.simplify import linear
from treadle.errors import LimitError
from treadle.ir.expr import ZERO, Binary, IntImm, Op, index_constant
from treadle.ir.stmt import For, If, LoopKind, Stmt, Store, block
from treadle.ir.walk import bodies, expressions, map_bodies, post_order, statements, substitute_in

MAX_UNROLLED_OPERATIONS = 100_000
# The limit for loops that a hint unrolls, as opposed to `unroll`.
_MOST_HINTED_OPERATIONS = 4096
_LANES_PER_COPY = 16
# LLVM spends about as long on a loop as on this many operations.
_OPERATIONS_PER_LOOP = 50


def copies_of(stmt: Stmt) -> int:
    """How many times the body of `stmt` will appear in the generated code."""
    if not isinstance(stmt, For) or not isinstance(stmt.extent, IntImm):
        return 1
    if stmt.kind is LoopKind.VECTORIZED:
        return -(-stmt.extent.value // _LANES_PER_COPY)
    return stmt.extent.value if stmt.kind is LoopKind.UNROLLED else 1


def own_size(stmt: Stmt) -> int:
    """About how many operations `stmt` has, without its bodies."""
    size = 1 + len([node for node in post_order(expressions(stmt)) if node.operands])
    if isinstance(stmt, For) and stmt.kind in (LoopKind.SERIAL, LoopKind.PARALLEL):
        size += _OPERATIONS_PER_LOOP
    return size


def code_size(stmt: Stmt, unrolled: bool = True) -> int:
    """About how many operations `stmt` has, after its loops are unrolled or as it stands."""
    size = own_size(stmt)
    for body in bodies(stmt):
        size += code_size(body, unrolled) * (copies_of(stmt) if unrolled else 1)
    return size


def check_unrolled_size(stmt: Stmt) -> Stmt:
    loops = [s for s in statements(stmt) if isinstance(s, For) and s.kind is LoopKind.UNROLLED]
    if loops and (added := code_size(stmt) - code_size(stmt, False)) > MAX_UNROLLED_OPERATIONS:
        largest = max(loops, key=code_size)
        raise LimitError(
            f"unrolling {largest.var.name} ({largest.extent} iterations) brings the unrolled code "
            f"to {added:,} operations, and the limit is {MAX_UNROLLED_OPERATIONS:,}",
            source=largest.source,
            hint=f"split {largest.var.name}, and unroll only the inner loop",
        )
    return stmt


def unroll_loops(stmt: Stmt) -> Stmt:
    stmt = map_bodies(stmt, unroll_loops)
    if not isinstance(stmt, For) or stmt.kind is not LoopKind.UNROLLED:
        return stmt
    values = map(index_constant, range(copies_of(stmt)))
    return block([substitute_in(stmt.body, {stmt.var: value}) for value in values])


def unroll_single_iterations(stmt: Stmt, facts: Facts) -> Stmt:
    """Turn a loop of at most one iteration into a guard, or else LLVM would unroll it."""
    stmt = map_bodies(stmt, lambda body: unroll_single_iterations(body, facts))
    if not isinstance(stmt, For) or stmt.kind is not LoopKind.SERIAL:
        return stmt
    if isinstance(stmt.extent, IntImm) or not facts.proves(-linear(stmt.extent, facts) + 1):
        return stmt
    why = f"{stmt.var.name} may have no iteration left"
    body = substitute_in(stmt.body, {stmt.var: ZERO})
    return If(Binary(Op.LT, ZERO, stmt.extent), body, reason=why)


def _stores(stmt: Stmt) -> int | None:
    """How many stores `stmt` makes, if all its loops are unrolled or vectorized."""
    if isinstance(stmt, For) and stmt.kind not in (LoopKind.UNROLLED, LoopKind.VECTORIZED):
        return None
    inner = [_stores(body) for body in bodies(stmt)]
    if None in inner:
        return None
    return isinstance(stmt, Store) + copies_of(stmt) * sum(filter(None, inner))


def mark_short_loops(stmt: Stmt, most_stores: int) -> Stmt:
    """Mark innermost loops for unrolling while they make at most `most_stores` stores together."""
    stmt = map_bodies(stmt, lambda body: mark_short_loops(body, most_stores))
    if isinstance(stmt, For) and stmt.kind is LoopKind.SERIAL and isinstance(stmt.extent, IntImm):
        marked = replace(stmt, kind=LoopKind.UNROLLED)
        is_short = (stores := _stores(marked)) is not None and stores <= most_stores
        if is_short and code_size(marked) <= _MOST_HINTED_OPERATIONS:
            return marked
    return stmt
