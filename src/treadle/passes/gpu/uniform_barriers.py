"""Make barriers and shuffles uniform, so that every thread reaches each of them.

A divergent guard sinks below them. A loop whose extent differs between threads runs to the largest,
with a guard of its own. A guard that sinks has no loads, so it means the same wherever it is put.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from treadle.arith.facts import Facts, negation
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.ir.dtypes import BOOL, INDEX
from treadle.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Binary,
    Cast,
    Expr,
    Indexable,
    Load,
    Op,
    Select,
    Shuffle,
    Var,
)
from treadle.ir.memory import LOCAL, THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.ops import conjunction, const, fold
from treadle.ir.stmt import Barrier, Block, For, If, Let, LoopKind, Stmt, Store, While, block
from treadle.ir.walk import bodies, loads, statements
from treadle.passes.gpu.all_reduce import expand_all_reduces
from treadle.passes.gpu.barriers import place_barriers
from treadle.passes.gpu.cooperative_fetch import NO_AXES, largest_across, uneven_loop_reason
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.reasons import Axes, Guard, under
from treadle.passes.remarks import Topic, remark
from treadle.passes.traversal import with_bodies

_BECAUSE = "because every thread must reach the barriers and shuffles inside it"


def zero_filled(buffer: Buffer) -> Stmt:
    indices = [Var("register", INDEX, buffer.source) for _ in buffer.shape]
    stmt: Stmt = Store(buffer, tuple(indices), const(0, buffer.dtype))
    for var, size in reversed(list(zip(indices, buffer.shape, strict=True))):
        stmt = For(var, size, stmt, LoopKind.UNROLLED)
    return stmt


def clamped(load: Load) -> Load:
    """The same element if it exists, and else one that does."""
    pairs = zip(load.indices, load.source.shape, strict=True)
    return Load(
        load.source,
        [Binary(Op.MAX, Binary(Op.MIN, at, fold(Op.SUB, size, ONE)), ZERO) for at, size in pairs],
    )


def make_barriers_uniform(body: Stmt, config: LaunchConfig) -> Stmt:
    if not config.threads:
        return body
    everyone = frozenset(axis for axis in THREAD_AXES if axis in config.indices)
    if config.rows_are_whole_warps:
        # Rows may diverge from each other, unless the block has to agree on a loop's extent.
        by_rows = _UniformBarriers(config, everyone, frozenset({Thread.THREAD_X}))
        uniform_body = by_rows.visit(body, [], config.facts)
        if not by_rows.has_searched:
            return uniform_body
    return _UniformBarriers(config, everyone, everyone).visit(body, [], config.facts)


def _protected(value: Expr, guards: Sequence[Guard]) -> Expr:
    test = conjunction(each.condition for each in guards)
    return value if test is TRUE else Select(test, value, const(0, value.dtype))


class _UniformBarriers:
    def __init__(self, config: LaunchConfig, everyone: frozenset[Thread], in_a_warp: Axes) -> None:
        self._config, self._everyone, self._in_a_warp = config, everyone, in_a_warp
        self._varies: dict[Var, Axes] = {
            config.indices[axis]: frozenset({axis}) for axis in everyone
        }
        self._needs: dict[Stmt, Axes] = {}
        # What a thread may pass to a shuffle without ever having written it.
        self._offered_by_idle: set[Indexable] = set()
        self.has_searched = False

    def _axes_of(self, expr: Expr, guards: Sequence[Guard] = ()) -> Axes:
        """The axes along which `expr` may differ, once `guards` protect its loads."""
        held = [load.source for load in loads([expr]) if isinstance(load.source, Buffer)]
        if (
            isinstance(expr, Shuffle)
            or expr.has_calls
            or any(e.scope.sharing is Sharing.THREAD for e in held)
        ):
            return self._everyone
        axes = [self._varies.get(var, NO_AXES) for var in expr.variables]
        return NO_AXES.union(*axes, *(each.axes for each in guards if held))

    def _needed(self, stmt: Stmt) -> Axes:
        """The axes along which all the threads must run `stmt` together."""
        if stmt not in self._needs:
            axes: Axes = self._everyone if isinstance(stmt, Barrier) else NO_AXES
            if isinstance(stmt, Let) and isinstance(stmt.value, Shuffle):
                axes = self._in_a_warp
            for body in bodies(stmt):
                axes |= self._needed(body)
            self._needs[stmt] = axes
        return self._needs[stmt]

    def visit(self, stmt: Stmt, guards: Sequence[Guard], facts: Facts) -> Stmt:
        """`stmt` as run by the threads that pass `guards`. `facts` hold in the others too."""
        needed = self._needed(stmt)
        if not needed:
            return under(guards, stmt)
        if guards and all(needed.isdisjoint(each.axes) for each in guards):
            return under(guards, self.visit(stmt, [], facts))
        match stmt:
            case Block():
                return self._block(stmt, guards, facts)
            case Let():
                return self._let(stmt, guards, facts)
            case If():
                return self._branch(stmt, guards, facts)
            case For():
                return self._loop(stmt, guards, facts)
            case While():
                return self._while(stmt, guards, facts)
        return stmt

    def _block(self, stmt: Block, guards: Sequence[Guard], facts: Facts) -> Stmt:
        stmts = []
        for waits, run in itertools.groupby(stmt.stmts, lambda each: bool(self._needed(each))):
            parts = list(run)
            stmts += [self.visit(e, guards, facts) for e in (parts if waits else [block(parts)])]
        fills = [zero_filled(buffer) for buffer in stmt.buffers if buffer in self._offered_by_idle]
        return block([*fills, *stmts], stmt.buffers)

    def _let(self, stmt: Let, guards: Sequence[Guard], facts: Facts) -> Stmt:
        value = stmt.value
        self._varies[stmt.var] = self._axes_of(value, guards)
        if isinstance(value, Shuffle) and guards:
            offered = clamped(value.value) if isinstance(value.value, Load) else value.value
            self._offered_by_idle.update(load.source for load in loads([offered]))
            value = Shuffle(offered, _protected(value.lane, guards))
        elif value.has_loads or value.has_calls:
            value = _protected(value, guards)
        return Let(stmt.var, value, self.visit(stmt.body, guards, facts))

    def _branch(self, stmt: If, guards: Sequence[Guard], facts: Facts) -> Stmt:
        condition, axes = stmt.condition, self._axes_of(stmt.condition, guards)
        arms = list(zip(bodies(stmt), (condition, negation(condition)), strict=False))
        if self._needed(stmt).isdisjoint(axes):
            test = _protected(condition, guards) if condition.has_loads else condition
            done = [self.visit(arm, guards, facts.assuming(c)) for arm, c in arms]
            return with_bodies(replace(stmt, condition=test), done)
        if condition.has_loads:
            active = Var("active", BOOL, self._config.source)
            return self.visit(
                Let(active, condition, replace(stmt, condition=active)), guards, facts
            )
        return block(
            [self.visit(arm, [*guards, Guard(c, axes, stmt.reason)], facts) for arm, c in arms]
        )

    def _loop(self, loop: For, guards: Sequence[Guard], facts: Facts) -> Stmt:
        extent = loop.extent
        protecting = [] if self._is_safe(extent, facts) else guards
        axes = self._axes_of(extent, protecting)
        if loop.kind is LoopKind.VECTORIZED:
            remark(Topic.SCALAR, loop, "it holds a barrier or a shuffle")
            loop = replace(loop, kind=LoopKind.UNROLLED)
        if self._needed(loop).isdisjoint(axes):
            extent = _protected(extent, protecting)
            body = self.visit(loop.body, guards, facts.within(loop.var, extent))
            return replace(loop, extent=extent, body=body)
        most = None if extent.has_loads else self._bound(extent, facts)
        why = uneven_loop_reason(loop, _BECAUSE)
        if most is not None:
            inner = [*guards, Guard(Binary(Op.LT, loop.var, extent), axes, why)]
            body = self.visit(loop.body, inner, facts.within(loop.var, most))
            return replace(loop, extent=most, body=body)
        own, longest = (Var(f"{loop.var.name}.{part}", INDEX) for part in ("count", "most"))
        search, found = self._search(own, loop.var.name, facts)
        inner = [*guards, Guard(Binary(Op.LT, loop.var, own), self._everyone, why)]
        body = self.visit(loop.body, inner, facts.within(loop.var, longest))
        uniform = Let(longest, found, For(loop.var, longest, body))
        return Let(own, _protected(extent, guards), block([*search.stmts, uniform], search.buffers))

    def _search(self, own: Expr, name: str, facts: Facts) -> tuple[Block, Expr]:
        """How the block finds the greatest `own` of its threads, and where that is left."""
        self.has_searched = True
        search, found = largest_across(own, self._everyone, name, self._config.source)
        merging = expand_all_reduces(block(search.stmts), self._config)
        merging = self.visit(place_barriers(merging, self._config), [], facts)
        # The last barrier keeps a later search from overwriting what this one still reads.
        last = Barrier(f"threads still read the largest extent of {name}, which is computed again")
        closing = [last] if any(isinstance(e, Barrier) for e in statements(merging)) else []
        return Block((merging, *closing), search.buffers), found

    def _while(self, loop: While, guards: Sequence[Guard], facts: Facts) -> Stmt:
        if self._needed(loop).isdisjoint(self._axes_of(loop.condition, guards)) and not guards:
            return While(loop.condition, self.visit(loop.body, guards, facts))
        # It goes on while any thread does, and a thread that has left stays out.
        flags = [Buffer(name, (), BOOL, self._config.source, LOCAL) for name in ("going", "anyone")]
        going, anyone = flags
        active = Var("active", BOOL, self._config.source)
        search, found = self._search(Cast(INDEX, active), "while", facts)
        why = f"the while loop runs until the last thread leaves it, {_BECAUSE}"
        iteration = [
            Store(going, (), active),
            *search.stmts,
            Store(anyone, (), Binary(Op.GT, found, ZERO)),
            self.visit(loop.body, [Guard(active, self._everyone, why)], facts),
        ]
        goes_on = Binary(Op.AND, Load(going, ()), loop.condition)
        start = [
            Store(going, (), conjunction(e.condition for e in guards)),
            Store(anyone, (), TRUE),
        ]
        uniform = While(Load(anyone, ()), Let(active, goes_on, block(iteration, search.buffers)))
        return block([*start, uniform], flags)

    def _is_safe(self, expr: Expr, facts: Facts) -> bool:
        """Whether it means the same without its guards: it reads only inputs, within bounds."""
        return all(
            isinstance(load.source, Buffer)
            and load.source.scope.sharing is Sharing.GRID
            and facts.in_bounds(load)
            for load in loads([expr])
        )

    def _bound(self, extent: Expr, facts: Facts) -> Expr | None:
        bound = extreme(Linear.of(extent), self._config.threads, facts, upper=True)
        return None if bound is None or self._axes_of(bound.expr()) else bound.expr()
