"""Scalarise vector dtypes: each such buffer gets a last dimension of lanes."""

from dataclasses import replace

from treadle.errors import TargetError
from treadle.ir.calls import Extern, Pointer
from treadle.ir.dtypes import INDEX, DType, as_dtype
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
from treadle.ir.ops import cast, const, fold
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


def _unsigned(bits: int) -> DType:
    return as_dtype(f"uint{bits}")


def _refusal(call: Extern | Call) -> TargetError:
    return TargetError(
        f"a GPU cannot pass these vectors to or from {call.name}",
        source=call.source if isinstance(call, Extern) else None,
        hint="pass a pointer, single elements, or a vector of integers that fills 16 to 64 bits",
    )


class _Splitter:
    def __init__(self) -> None:
        self._buffers: dict[Indexable, Buffer] = {}
        self._scalars: dict[Var, Var] = {}

    def buffer(self, old: Indexable) -> Buffer:
        assert isinstance(old, Buffer)
        if old.dtype.lanes > 1 and old not in self._buffers:
            lanes = index_constant(old.dtype.lanes)
            strides = old.strides and (*(fold(Op.MUL, each, lanes) for each in old.strides), ONE)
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
                    distance = Binary(Op.MUL, cast(lane, base.dtype), self._scalars_of(stride))
                    return Binary(Op.ADD, self._scalars_of(base), distance)
                case Call("reinterpret", (value,)) if value.dtype.lanes != node.dtype.lanes:
                    word, part = self._packed(value, node), _unsigned(node.dtype.bits)
                    shift = Binary(Op.MUL, cast(lane, word.dtype), const(part.bits, word.dtype))
                    bits = cast(Binary(Op.SHR, word, shift), part)
                    return Call(node.dtype.scalar, "reinterpret", [bits])
                case Extern():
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
            if all(each.dtype.lanes == 1 for each in node.operands):
                return None
            if isinstance(node, Call):
                return Call(node.dtype, "reinterpret", [self._packed(node.operands[0], node)])
            assert isinstance(node, Extern)
            return node.with_operands([self._argument(each, node) for each in node.operands])

        return rewrite(expr, before=scalar)

    def _argument(self, value: Expr, call: Extern) -> Expr:
        """A short vector of integers is passed as one word, as __dp4a takes it."""
        if value.dtype.lanes == 1:
            return self._scalars_of(value)
        if not value.dtype.is_integer:
            raise _refusal(call)
        word = self._packed(value, call)
        return cast(word, as_dtype(f"{value.dtype.kind}{word.dtype.bits}"))

    def _packed(self, value: Expr, user: Extern | Call) -> Expr:
        """The bits of all the lanes in one unsigned word, the first lane lowest."""
        bits, count = value.dtype.bits, value.dtype.lanes
        if bits < 8 or bits * count not in (16, 32, 64):
            raise _refusal(user)
        whole = _unsigned(bits * count)
        word = const(0, whole)
        for lane in range(count):
            part = Call(_unsigned(bits), "reinterpret", [self._lane(value, index_constant(lane))])
            word = fold(Op.OR, word, Binary(Op.SHL, cast(part, whole), const(lane * bits, whole)))
        return word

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
