"""Flatten multi-dimensional accesses into offsets, and mark the loads that are speculative."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import recombine
from treadle.ir.expr import ZERO, Binary, Broadcast, Expr, Load, Op, Ramp
from treadle.ir.memory import Buffer, StridedArgument
from treadle.ir.stmt import Prefetch, Stmt, Store
from treadle.ir.walk import certain_loads, expressions, map_expressions, rewrite
from treadle.passes.traversal import bodies_with_facts, with_bodies


def flat_offset(buffer: Buffer, indices: Sequence[Expr], facts: Facts) -> Expr:
    if len(indices) != len(buffer.shape):
        return indices[0]
    if indices and indices[-1].dtype.lanes > 1:
        # The lanes of a vector index are already offsets in memory.
        *outer, lanes = indices
        if isinstance(lanes, Ramp):
            first = flat_offset(buffer, [*outer, lanes.base], facts)
            return Ramp(first, lanes.stride, lanes.dtype.lanes)
        row = flat_offset(buffer, [*outer, ZERO], facts)
        return Binary(Op.ADD, Broadcast(row, lanes.dtype.lanes), lanes)
    offset = Linear.of(buffer.origin if isinstance(buffer, StridedArgument) else 0)
    if buffer.strides is not None:
        for index, stride in zip(indices, buffer.strides, strict=True):
            offset += Linear.of(index) * Linear.of(stride)
        return offset.expr()
    for index, size in zip(indices, buffer.shape, strict=True):
        match index:
            # A fused loop over whole rows walks straight through memory.
            case Binary(Op.FLOORMOD, fused, divisor) if divisor is size:
                quotient = Binary(Op.FLOORDIV, fused, size)
                if offset.terms.get(quotient) == 1:
                    offset = offset.without(quotient) * Linear.of(size) + Linear.of(fused)
                    continue
        offset = recombine(offset * Linear.of(size) + Linear.of(index), facts)
    return offset.expr()


def _flatten_own(stmt: Stmt, facts: Facts) -> Stmt:
    certain = set(certain_loads(expressions(stmt)))
    memo: dict[int, Expr] = {}

    def flat_load(node: Expr) -> Expr | None:
        if not isinstance(node, Load):
            return None if node.has_loads else node
        assert isinstance(node.source, Buffer)
        # Both arms of a select are evaluated, so a load in one must guard itself.
        speculative = node not in certain and not facts.in_bounds(node)
        return Load(node.source, [flat(flat_offset(node.source, node.indices, facts))], speculative)

    def flat(expr: Expr) -> Expr:
        return rewrite(expr, before=flat_load, memo=memo)

    if isinstance(stmt, Store | Prefetch):
        stmt = replace(stmt, indices=(flat_offset(stmt.buffer, stmt.indices, facts),))
    return map_expressions(stmt, flat)


def flatten_accesses(stmt: Stmt, facts: Facts) -> Stmt:
    flat, pairs = _flatten_own(stmt, facts), bodies_with_facts(stmt, facts)
    return with_bodies(flat, [flatten_accesses(body, inner) for body, inner in pairs])
