"""Giving each buffer of a vector dtype a last dimension of lanes, so that all values are scalar."""

from dataclasses import replace

from treadle.errors import TargetError
from treadle.ir.calls import Extern, Pointer
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import (
    ONE,
    ZERO,
    Binary,
    Broadcast,
    Call,
    Expr,
    Indexable,
    Load,
    Op,
    Ramp,
    Var,
    index_constant,
)
from treadle.ir.memory import LOCAL, Buffer
from treadle.ir.ops import cast, fold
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
    loads,
    map_bodies,
    map_expressions,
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


def _mixes_lanes(call: Extern | Call) -> bool:
    lanes = {each.dtype.lanes for each in (call, *call.operands)}
    return len(lanes) > 1 or (isinstance(call, Extern) and lanes != {1})


def _refusal(call: Extern | Call) -> TargetError:
    return TargetError(
        f"a GPU cannot pass whole vectors to {call.name}",
        source=call.source if isinstance(call, Extern) else None,
        hint="work on one element at a time, or pass a pointer",
    )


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
                return self._scalars_of(node)
            match node:
                case Load(source, indices) if source.dtype.lanes == 1:
                    return Load(source, [self._lane(index, lane) for index in indices])
                case Load(source, indices):
                    return Load(self.buffer(source), [*map(self._scalars_of, indices), lane])
                case Ramp(base, stride):
                    step = Binary(Op.MUL, cast(lane, base.dtype), self._scalars_of(stride))
                    return Binary(Op.ADD, self._scalars_of(base), step)
                case Extern() | Call("reinterpret") if _mixes_lanes(node):
                    raise _refusal(node)
                case Broadcast(value):
                    return self._scalars_of(value)
            return self.scalar(node) if isinstance(node, Var) else None

        return rewrite(expr, before=scalar)

    def _scalars_of(self, expr: Expr) -> Expr:
        """A scalar expression, whose pointers may be to vectors."""

        def scalar(node: Expr) -> Expr | None:
            if isinstance(node, Pointer):
                return node.with_operands([self._lane(node.element, ZERO)])
            if isinstance(node, Extern | Call) and _mixes_lanes(node):
                raise _refusal(node)
            return None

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
                own, lane = Load(buffer, indices), Var("lane", INDEX)
                if any(each.source is buffer and each is not own for each in loads([value])):
                    # No lane may see what another has stored.
                    whole = Var(f"{buffer.name}.next", value.dtype, buffer.source)
                    return self.statement(Let(whole, value, Store(buffer, indices, whole)))
                place = self._lane(own, lane)
                store = Store(self.buffer(buffer), place.operands, self._lane(value, lane))
                return For(lane, index_constant(value.dtype.lanes), store, LoopKind.VECTORIZED)
            case Let(var, value, body) if value.dtype.lanes > 1:
                held = Buffer(var.name, (), var.dtype, var.source, LOCAL)
                stmts = [Store(held, (), value), substitute_in(body, {var: Load(held, ())})]
                return block(map(self.statement, stmts), [held])
            case AllReduce():
                stmt = replace(stmt, totals=self._lanes(stmt.totals), terms=self._lanes(stmt.terms))
            case Prefetch():
                return NOTHING
            case _:
                stmt = map_expressions(stmt, self._scalars_of)
        return map_bodies(stmt, self.statement)
