"""How many blocks and threads a kernel launches."""

from treadle.arith.facts import Facts
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import maximum, simplify
from treadle.ir.expr import Expr, Var
from treadle.ir.memory import Thread
from treadle.ir.stmt import For, Stmt
from treadle.ir.walk import bodies

# A length that is read from memory, but cannot exceed this, is launched at its greatest.
_LONGEST_AXIS = 1024


def launch_shape(body: Stmt, facts: Facts) -> dict[Thread, Expr]:
    """The largest extent bound to each axis. One that only the device knows is left out."""
    found: dict[Thread, Linear | None] = {}
    pending: list[tuple[Stmt, Facts, dict[Var, Expr]]] = [(body, facts, {})]
    while pending:
        stmt, inner, extents = pending.pop()
        if isinstance(stmt, For):
            extent = simplify(stmt.extent, inner)
            if stmt.thread is not None and stmt.thread is not Thread.VIRTUAL:
                # A reduction with no terms still needs a thread to store its total.
                most = found.get(stmt.thread, Linear.of(0 if stmt.thread.is_block else 1))
                bound = _greatest(Linear.of(extent), extents, inner)
                found[stmt.thread] = most and bound and maximum(most, bound, facts)
            inner = inner.within(stmt.var, extent, is_entered=False)
            extents = {**extents, stmt.var: extent}
        pending += [(each, inner, extents) for each in bodies(stmt)]
    return {axis: most.expr() for axis in Thread if (most := found.get(axis)) is not None}


def _greatest(extent: Linear, loops: dict[Var, Expr], facts: Facts) -> Linear | None:
    bound = extreme(extent, loops, facts, upper=True)
    if bound is not None and not bound.expr().has_loads:
        return bound
    most = facts.greatest(extent)
    return Linear.of(most) if most <= _LONGEST_AXIS else None
