"""Infer how many blocks and threads a kernel launches, from its bound loops."""

from treadle.arith.facts import Facts
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, maximum, simplify
from treadle.ir.expr import Expr, Var, index_constant
from treadle.ir.kernel import WARP_SIZE, is_warp_call
from treadle.ir.memory import Thread
from treadle.ir.stmt import For, Let, Stmt
from treadle.ir.walk import all_expressions, bodies, calls, statements

# An extent that is loaded from memory is launched at its upper bound, if that is at most this.
_LONGEST_AXIS = 1024


def launch_shape(body: Stmt, facts: Facts) -> dict[Thread, Expr]:
    """The largest extent bound to each axis. One that only the device knows is left out."""
    found: dict[Thread, Linear | None] = {}
    # The variables of `Let`s, whose values the host does not know.
    named: set[Var] = set()
    pending: list[tuple[Stmt, Facts, dict[Var, Expr]]] = [(body, facts, {})]
    while pending:
        stmt, inner, extents = pending.pop()
        if isinstance(stmt, For):
            extent = simplify(stmt.extent, inner)
            if stmt.thread is not None and stmt.thread is not Thread.VIRTUAL:
                # A reduction with no terms still needs a thread to store its result.
                most = found.get(stmt.thread, Linear.of(0 if stmt.thread.is_block else 1))
                bound = _greatest(Linear.of(extent), extents, named, inner)
                found[stmt.thread] = most and bound and maximum(most, bound, facts)
            inner = inner.within(stmt.var, extent, is_entered=False)
            extents = {**extents, stmt.var: extent}
        elif isinstance(stmt, Let):
            named.add(stmt.var)
        pending += [(each, inner, extents) for each in bodies(stmt)]
    if (width := found.get(Thread.THREAD_X)) is not None and _has_calls_for_one_warp(body):
        found[Thread.THREAD_X] = ceil_divide(width, Linear.of(WARP_SIZE), facts) * WARP_SIZE
    return {axis: most.expr() for axis in Thread if (most := found.get(axis)) is not None}


def _has_calls_for_one_warp(body: Stmt) -> bool:
    """Then each row of threads must start a warp, however many another stage binds."""
    loops = [each for each in statements(body) if isinstance(each, For)]
    warps = [
        e for e in loops if e.thread is Thread.THREAD_X and e.extent is index_constant(WARP_SIZE)
    ]
    return any(map(is_warp_call, calls(expr for loop in warps for expr in all_expressions(loop))))


def _greatest(
    extent: Linear, loops: dict[Var, Expr], named: set[Var], facts: Facts
) -> Linear | None:
    bound = extreme(extent, loops, facts, upper=True)
    if bound is not None and not bound.expr().has_loads and named.isdisjoint(bound.variables):
        return bound
    most = facts.greatest(extent)
    return Linear.of(most) if most <= _LONGEST_AXIS else None
