"""Strip-mine vector loops and unrolled loops, so that each has a short, constant extent."""

from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, IntImm, Op, Var, index_constant
from treadle.ir.stmt import For, If, LoopKind, Stmt
from treadle.ir.walk import map_bodies, substitute_in
from treadle.passes.reasons import Reason
from treadle.passes.vectorize import natural_lanes

_PARTIAL_UNROLL = 4
# A loop of more strips than this becomes a loop over strips.
_MOST_STRIPS = 8


def strip_mine(stmt: Stmt, facts: Facts, vector_bytes: int) -> Stmt:
    if not isinstance(stmt, For):
        return map_bodies(stmt, lambda body: strip_mine(body, facts, vector_bytes))
    body = strip_mine(stmt.body, facts.within(stmt.var, stmt.extent), vector_bytes)
    loop = replace(stmt, body=body)
    if loop.kind is LoopKind.VECTORIZED:
        width = natural_lanes(loop, vector_bytes)
    elif loop.kind is LoopKind.UNROLLED and not isinstance(loop.extent, IntImm):
        width = _PARTIAL_UNROLL
    else:
        return loop
    most = facts.greatest(Linear.of(loop.extent))
    why = Reason(f"{loop.var.name} runs in strips, and the last one can be partial", loop.var)
    if most <= width * _MOST_STRIPS:
        if isinstance(loop.extent, IntImm):
            return loop
        guarded_body = If(Binary(Op.LT, loop.var, loop.extent), body, reason=why)
        return replace(loop, extent=index_constant(most), body=guarded_body)
    outer, inner = (Var(f"{loop.var.name}.{part}", INDEX) for part in ("outer", "inner"))
    index = (Linear.of(outer) * width + Linear.of(inner)).expr()
    body = substitute_in(body, {loop.var: index})
    guarded_body = If(Binary(Op.LT, index, loop.extent), body, reason=why)
    strip = replace(loop, var=inner, extent=index_constant(width), body=guarded_body)
    return For(outer, ceil_divide(Linear.of(loop.extent), Linear.of(width), facts).expr(), strip)
