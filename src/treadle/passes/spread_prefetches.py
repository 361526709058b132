"""Spread a long burst of prefetches over the loops that follow it.

A core has room for a few dozen misses. More at once would stall it just as the loads would have.
"""

import math
from dataclasses import replace

from treadle.arith.linear import Linear
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import IntImm, Op, Var, index_constant
from treadle.ir.ops import fold
from treadle.ir.stmt import Block, For, LoopKind, Prefetch, Stmt, block
from treadle.ir.walk import bodies, map_bodies, substitute_in
from treadle.passes.prefetch_common import is_innermost
from treadle.passes.unroll import code_size

_LONGEST_BURST = 64
_MOST_LINES_AT_ONCE = 16


def _burst(stmt: Stmt) -> tuple[list[For], Prefetch] | None:
    loops = []
    while isinstance(stmt, For) and isinstance(stmt.extent, IntImm):
        loops.append(stmt)
        stmt = stmt.body
    if not isinstance(stmt, Prefetch) or stmt.indices[0].has_loads:
        return None
    return (loops, stmt) if math.prod(int(each.extent) for each in loops) > _LONGEST_BURST else None


def _nests(stmt: Stmt, around: tuple[For, ...] = ()) -> list[tuple[For, ...]]:
    """The loops down to each innermost one, if all are serial and have invariant extents."""
    if not isinstance(stmt, For):
        return [nest for body in bodies(stmt) for nest in _nests(body, around)]
    varies = stmt.extent.has_loads or any(each.var in stmt.extent.variables for each in around)
    if stmt.kind is not LoopKind.SERIAL or varies:
        return []
    return [(*around, stmt)] if is_innermost(stmt) else _nests(stmt.body, (*around, stmt))


def _share(burst: list[For], hint: Prefetch, hosts: tuple[For, ...]) -> Stmt:
    """The prefetches that fall to one iteration of `hosts`."""
    lines = math.prod(int(each.extent) for each in burst)
    iteration, trip_count = Linear.of(0), Linear.of(1)
    for each in hosts:
        iteration = iteration * Linear.of(each.extent) + Linear.of(each.var)
        trip_count *= Linear.of(each.extent)
    even = Linear.of(fold(Op.FLOORDIV, index_constant(lines - 1), trip_count.expr())) + 1
    share = fold(Op.MIN, even.expr(), index_constant(_MOST_LINES_AT_ONCE))
    first, line = fold(Op.MUL, iteration.expr(), share), Var("line", INDEX)
    rest, places = fold(Op.ADD, first, line), {}
    for each in reversed(burst):
        places[each.var] = fold(Op.FLOORMOD, rest, each.extent)
        rest = fold(Op.FLOORDIV, rest, each.extent)
    left = fold(Op.SUB, index_constant(lines), first)
    return For(line, fold(Op.MIN, share, left), substitute_in(hint, places))


def _spread(burst: list[For], hint: Prefetch, work: Stmt) -> Stmt | None:
    nests = [nest for nest in _nests(work) if len(nest) > 1]
    if not nests:
        return None
    hosts = max(nests, key=lambda nest: (len(nest), code_size(nest[-1])))[:-1]

    def visit(each: Stmt) -> Stmt:
        if each is hosts[-1]:
            return replace(each, body=block([_share(burst, hint, hosts), each.body]))
        return map_bodies(each, visit)

    return visit(work)


def spread_prefetches(stmt: Stmt) -> Stmt:
    stmt = map_bodies(stmt, spread_prefetches)
    if isinstance(stmt, Block):
        for at, each in enumerate(stmt.stmts):
            burst = _burst(each)
            if burst and (work := _spread(*burst, block(stmt.stmts[at + 1 :]))) is not None:
                return block([*stmt.stmts[:at], work], stmt.buffers)
    return stmt
