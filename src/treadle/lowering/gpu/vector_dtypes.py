"""Giving each buffer of a vector dtype a last dimension of lanes, so that all values are scalar."""

from dataclasses import replace

from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ONE, Broadcast, Expr, Indexable, Load, Op, Var, index_constant
from treadle.ir.memory import LOCAL, Buffer
from treadle.ir.ops import fold
from treadle.ir.stmt import (
    NOTHING,
    AllReduce,
    For,
    Function,
    Let,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    block,
)
from treadle.ir.walk import (
    all_expressions,
    declared_buffers,
    map_bodies,
    post_order,
    redeclare,
    rewrite,
    substitute_in,
)


def split_vector_dtypes(function: Function) -> Function:
    things = [*function.params, *declared_buffers(function.body)]
    nodes = post_order(all_expressions(function.body))
    if all(each.dtype.lanes == 1 for each in [*things, *nodes]):
        return function
    splitter = _Splitter()
    body = splitter.statement(function.body)
    params = tuple(
        splitter.buffer(each) if isinstance(each, Buffer) else splitter.scalar(each)
        for each in function.params
    )
    body = redeclare(body, {each: splitter.buffer(each) for each in declared_buffers(body)})
    outputs = frozenset(map(splitter.buffer, function.outputs))
    return replace(function, params=params, outputs=outputs, body=body)


class _Splitter:
    def __init__(self) -> None:
        self._buffers: dict[Indexable, Buffer] = {}
        self._scalars: dict[Var, Var] = {}

    def buffer(self, old: Indexable) -> Buffer:
        assert isinstance(old, Buffer)
        if old.dtype.lanes > 1 and old not in self._buffers:
            lanes = index_constant(old.dtype.lanes)
            strides = old.strides and (*(fold(Op.MUL, step, lanes) for step in old.strides), ONE)
            shape = (*old.shape, lanes)
            self._buffers[old] = replace(old, shape=shape, dtype=old.dtype.scalar, strides=strides)
        return self._buffers.get(old, old)

    def scalar(self, var: Var) -> Var:
        """An argument has the same value in every lane."""
        if var.dtype.lanes > 1 and var not in self._scalars:
            self._scalars[var] = Var(var.name, var.dtype.scalar, var.source)
        return self._scalars.get(var, var)

    def _lane(self, expr: Expr, lane: Expr) -> Expr:
        def scalar(node: Expr) -> Expr | None:
            if node.dtype.lanes == 1:
                return node
            match node:
                case Load(source, indices):
                    return Load(self.buffer(source), [*indices, lane])
                case Broadcast(value):
                    return value
            return self.scalar(node) if isinstance(node, Var) else None

        return rewrite(expr, before=scalar)

    def _lanes(self, elements: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(
            self._lane(each, index_constant(lane))
            for each in elements
            for lane in range(each.dtype.lanes)
        )

    def statement(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Store(buffer, indices, value) if value.dtype.lanes > 1:
                lane = Var("lane", INDEX)
                store = Store(self.buffer(buffer), (*indices, lane), self._lane(value, lane))
                return For(lane, index_constant(value.dtype.lanes), store, LoopKind.VECTORIZED)
            case Let(var, value, body) if value.dtype.lanes > 1:
                held = Buffer(var.name, (), var.dtype, var.source, LOCAL)
                stmts = [Store(held, (), value), substitute_in(body, {var: Load(held, ())})]
                return block(map(self.statement, stmts), [held])
            case AllReduce():
                stmt = replace(stmt, totals=self._lanes(stmt.totals), terms=self._lanes(stmt.terms))
            case Prefetch():
                return NOTHING
        return map_bodies(stmt, self.statement)
