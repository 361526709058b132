"""Vectorize loops: replace each vector loop by operations on vectors.

A loop is cut into pieces whose widths are powers of two, so a tail of known length needs no mask.
A guard or an inner loop that differs between lanes gets a vector condition, which masks them.
"""

from collections.abc import Iterator
from dataclasses import replace

from treadle.ir.dtypes import INDEX
from treadle.ir.expr import (
    ONE,
    ZERO,
    Binary,
    Expr,
    Indexable,
    IntImm,
    Load,
    Op,
    Ramp,
    Select,
    Var,
    index_constant,
)
from treadle.ir.memory import Buffer
from treadle.ir.ops import broadcast, fold
from treadle.ir.stmt import Block, For, Let, LoopKind, Prefetch, Stmt, Store, block
from treadle.ir.walk import map_bodies, map_expressions, post_order, statements, substitute_in
from treadle.passes.remarks import Topic, remark

# Lanes that share an inner loop have independent accumulators, which hide each other's latency.
_WIDEST_WITH_LOOPS = 64


def natural_lanes(loop: For, vector_bytes: int) -> int:
    """Two registers' worth of the narrowest values that `loop` stores."""
    stores = [each for each in statements(loop.body) if isinstance(each, Store)]
    narrowest = min([each.buffer.dtype.bytes for each in stores], default=4)
    return min(2 * vector_bytes // narrowest, 64)


def _pieces(count: int, width: int) -> Iterator[tuple[int, int]]:
    start = 0
    while start < count:
        while width > count - start:
            width //= 2
        yield start, width
        start += width


def vectorize_loops(stmt: Stmt, vector_bytes: int) -> Stmt:
    if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTORIZED:
        return map_bodies(stmt, lambda body: vectorize_loops(body, vector_bytes))
    assert isinstance(stmt.extent, IntImm)
    has_loops = any(isinstance(each, For) for each in statements(stmt.body))
    width = _WIDEST_WITH_LOOPS if has_loops else natural_lanes(stmt, vector_bytes)
    remark(Topic.VECTOR, stmt, count=next(_pieces(stmt.extent.value, width), (0, 0))[1])
    return block(
        substitute_in(stmt.body, {stmt.var: index_constant(start)})
        if lanes == 1
        else _Widener(stmt.var, start, lanes).statement(stmt.body)
        for start, lanes in _pieces(stmt.extent.value, width)
    )


def _as_ramp(value: Expr) -> tuple[Expr, Expr] | None:
    """The first lane and the stride, if the lanes are evenly spaced."""
    if isinstance(value, Ramp):
        return value.base, value.stride
    return (value, ZERO) if value.dtype.lanes == 1 else None


class _Widener:
    """Rewrites a loop body to run `lanes` iterations at once, from iteration `start`."""

    def __init__(self, var: Var, start: int, lanes: int) -> None:
        self._var, self._start, self._lanes = var, index_constant(start), lanes
        self._wide: dict[int, Expr] = {var.serial: Ramp(self._start, ONE, lanes)}
        # A buffer inside the loop becomes one copy per lane, interleaved.
        self._per_lane: dict[Indexable, Buffer] = {}

    def statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Block(stmts, buffers):
                self._per_lane |= {b: self._spread(b) for b in buffers if b not in self._per_lane}
                wide = [self._per_lane[buffer] for buffer in buffers]
                return block([self.statement(each) for each in stmts], wide)
            case Store(buffer, (offset,), value):
                buffer, offset = self._place(buffer, self._expression(offset))
                return Store(buffer, (self._all(offset),), self._all(self._expression(value)))
            case Prefetch():
                return substitute_in(stmt, {self._var: self._start})
            case Let(var, value, body):
                value = self._expression(value)
                wide_var = Var(var.name, value.dtype)
                self._wide = {self._var.serial: self._wide[self._var.serial]} | {
                    serial: each for serial, each in self._wide.items() if isinstance(each, Var)
                }
                self._wide[var.serial] = wide_var
                return Let(wide_var, value, self.statement(body))
        return map_bodies(map_expressions(stmt, self._expression), self.statement)

    def _spread(self, buffer: Buffer) -> Buffer:
        count = index_constant(self._lanes)
        if buffer.strides is None:
            return replace(buffer, shape=(*buffer.shape, count))
        return replace(buffer, shape=(buffer.element_count, count), strides=None)

    def _all(self, value: Expr) -> Expr:
        return broadcast(value, self._lanes)

    def _place(self, buffer: Buffer, offset: Expr) -> tuple[Buffer, Expr]:
        if buffer not in self._per_lane:
            return buffer, offset
        first = self._arithmetic(Op.MUL, offset, index_constant(self._lanes))
        return self._per_lane[buffer], self._arithmetic(Op.ADD, first, Ramp(ZERO, ONE, self._lanes))

    def _expression(self, expr: Expr) -> Expr:
        wide = self._wide
        for node in post_order([expr], lambda node: () if node.serial in wide else node.operands):
            if node.serial not in wide:
                wide[node.serial] = self._node(node, [wide[each.serial] for each in node.operands])
        return wide[expr.serial]

    def _node(self, node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, Load):
            assert isinstance(node.source, Buffer)
            buffer, offset = self._place(node.source, operands[0])
            return Load(buffer, [offset], node.speculative)
        if all(each.dtype.lanes == 1 for each in operands):
            return node.with_operands(operands)
        if isinstance(node, Binary) and node.dtype is INDEX:
            return self._arithmetic(node.op, *operands)
        if isinstance(node, Select):
            return Select(operands[0], self._all(operands[1]), self._all(operands[2]))
        return node.with_operands([self._all(each) for each in operands])

    def _arithmetic(self, op: Op, a: Expr, b: Expr) -> Expr:
        """Index arithmetic, which keeps evenly spaced lanes recognisable."""
        if a.dtype.lanes == b.dtype.lanes == 1:
            return fold(op, a, b)
        left, right = _as_ramp(a), _as_ramp(b)
        if left is not None and right is not None:
            if op is Op.ADD or op is Op.SUB:
                return Ramp(fold(op, left[0], right[0]), fold(op, left[1], right[1]), self._lanes)
            if op is Op.MUL and 1 in (a.dtype.lanes, b.dtype.lanes):
                (base, stride), scale = (left, b) if b.dtype.lanes == 1 else (right, a)
                return Ramp(fold(op, base, scale), fold(op, stride, scale), self._lanes)
        return Binary(op, self._all(a), self._all(b))
