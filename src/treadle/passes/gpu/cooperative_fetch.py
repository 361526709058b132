"""Hoist cooperative loads out of thread-dependent guards.

When the threads along an axis share a producer's region, all of them must help to compute it. So
it leaves each guard, bound loop and thread-dependent loop of its consumers that would switch some
of them off. Its own guards keep it in bounds.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.errors import ScheduleError, Source
from treadle.ir.dtypes import INDEX, INT64
from treadle.ir.expr import ONE, ZERO, Binary, Cast, Expr, Indexable, Load, Op, Select, Var
from treadle.ir.memory import LOCAL, THREAD_AXES, Buffer, Sharing, Thread
from treadle.ir.ops import conjunction
from treadle.ir.stmt import AllReduce, Block, For, If, OnDevice, Stmt, Store, block
from treadle.ir.walk import declared_buffers, loads, map_bodies, statements, written_buffers
from treadle.passes.gpu.launch_shape import launch_shape
from treadle.passes.reasons import Axes, Guard, Reason, under

NO_AXES: Axes = frozenset()


def bound_loop_reason(loop: For) -> Reason:
    """Why a loop that is bound to an axis does not run on all the threads along it."""
    if loop.source is None and loop.var.name == loop.thread:
        return Reason(f"only some threads along {loop.thread} have this work", loop.var)
    return Reason(f"the launch is longer along {loop.thread} than {loop.var.name}", loop.var)


def uneven_loop_reason(loop: For, because: str) -> Reason:
    return Reason(f"{loop.var.name} runs to its largest extent in the block, {because}", loop.var)


def largest_across(
    extent: Expr, axes: frozenset[Thread], name: str, source: Source
) -> tuple[Block, Expr]:
    """A block that finds the greatest `extent` among the threads, and how to read it there."""
    most, other = (
        Buffer(f"{name}.{part}", (), INT64, source, LOCAL) for part in ("steps", "other")
    )
    largest, term = Load(most, ()), Load(other, ())
    merge = AllReduce((largest,), (term,), axes, Store(most, (), Binary(Op.MAX, largest, term)))
    return Block((Store(most, (), Cast(INT64, extent)), merge), (most, other)), Cast(INDEX, largest)


def hoist_cooperative_fetches(
    stmt: Stmt, facts: Facts, common: Mapping[Indexable, Axes], deliveries: Mapping[Buffer, Buffer]
) -> Stmt:
    """`common` has the axes that share each producer. Also gives each kernel its launch shape."""
    if not any(isinstance(each, OnDevice) for each in statements(stmt)):
        return stmt

    def visit(stmt: Stmt, facts: Facts) -> Stmt:
        if isinstance(stmt, OnDevice):
            shape = launch_shape(stmt.body, facts)
            loops = [each for each in statements(stmt) if isinstance(each, For)]
            virtual = [loop.var for loop in loops if loop.thread is Thread.VIRTUAL]
            body = _Hoister(common, deliveries, shape, stmt.source, virtual).visit(stmt.body, [])
            return replace(stmt, body=body, extents=tuple(shape.items()))
        if isinstance(stmt, For):
            facts = facts.within(stmt.var, simplify(stmt.extent, facts))
        return map_bodies(stmt, lambda body: visit(body, facts))

    return visit(stmt, facts)


class _Hoister:
    def __init__(
        self,
        common: Mapping[Indexable, Axes],
        deliveries: Mapping[Buffer, Buffer],
        shape: Mapping[Thread, Expr],
        source: Source,
        virtual: Collection[Var],
    ) -> None:
        self._common, self._deliveries, self._shape = common, deliveries, shape
        self._source = source
        self._virtual: Axes = frozenset({Thread.VIRTUAL, *virtual})
        self._axes = self._virtual.union(a for a in THREAD_AXES if shape.get(a, ONE) is not ONE)
        self._varies: dict[Var, Axes] = {}

    def _axes_of(self, expr: Expr) -> Axes:
        axes = NO_AXES.union(*(self._varies.get(var, NO_AXES) for var in expr.variables))
        for buffer in (load.source for load in loads([expr]) if load.source in self._common):
            assert isinstance(buffer, Buffer)
            if buffer.scope.sharing < Sharing.BLOCK:
                axes |= {a for a in self._axes if isinstance(a, Var) or not buffer.scope.spans(a)}
        return axes

    def _cooperating(self, stmt: Stmt) -> Axes:
        """The axes along which some producer in `stmt` needs every thread."""
        return self._axes & NO_AXES.union(
            *(self._common.get(b, NO_AXES) for b in declared_buffers(stmt))
        )

    def visit(self, stmt: Stmt, guards: Sequence[Guard]) -> Stmt:
        """`stmt` under `guards`, each of which the producers inside may leave."""
        needed = self._cooperating(stmt)
        if not needed:
            return under(guards, stmt)
        if guards and all(needed.isdisjoint(each.axes) for each in guards):
            return under(guards, self.visit(stmt, []))
        match stmt:
            case Block(stmts, buffers):
                kept = [self._kept(guards, each, buffers) for each in stmts]
                return block(map(self.visit, stmts, kept), buffers)
            case If(condition, body, None) if needed & (axes := self._axes_of(condition)):
                return self.visit(body, [*guards, Guard(condition, axes, stmt.reason)])
            case For():
                return self._loop(stmt, guards, needed)
        return map_bodies(stmt, lambda body: self.visit(body, guards))

    def _kept(self, guards: Sequence[Guard], stmt: Stmt, own: Sequence[Buffer]) -> list[Guard]:
        """The guards that `stmt` stays under, if it computes one of the buffers `own`."""
        written = written_buffers(stmt)
        computed = [b for b in own if b in written or self._deliveries.get(b) in written]
        common = NO_AXES.union(*(self._common.get(buffer, NO_AXES) for buffer in computed))
        return [each for each in guards if common.isdisjoint(each.axes)]

    def _loop(self, loop: For, guards: Sequence[Guard], needed: Axes) -> Stmt:
        varies, own = self._axes_of(loop.extent), self._axes & {loop.thread, loop.var}
        # Virtual threads run one after another, so they need not agree on a loop's extent.
        uneven, launched = (frozenset(a for a in THREAD_AXES if a in e) for e in (varies, own))
        extent = loop.extent
        if protecting := [each.condition for each in guards if each.axes <= varies]:
            extent = Select(conjunction(protecting), extent, ZERO)
        if not needed & (uneven | launched):
            self._varies[loop.var] = own
            return replace(loop, extent=extent, body=self.visit(loop.body, guards))
        self._check_even(loop, uneven, launched)
        self._varies[loop.var] = own or varies
        is_inside = Binary(Op.LT, loop.var, extent if extent.has_loads else loop.extent)
        why = (
            bound_loop_reason(loop)
            if launched
            else uneven_loop_reason(loop, "because the threads compute a stage inside it together")
        )
        body = self.visit(loop.body, [*guards, Guard(is_inside, uneven | launched, why)])
        if launched:
            return replace(loop, extent=self._shape[min(launched)], body=body)
        # The exact maximum: a producer may rely on some thread being in this iteration.
        search, most = largest_across(extent, uneven, loop.var.name, self._source)
        return block([*search.stmts, replace(loop, extent=most, body=body)], search.buffers)

    def _check_even(self, loop: For, uneven: frozenset[Thread], own: frozenset[Thread]) -> None:
        for buffer in sorted(declared_buffers(loop), key=lambda buffer: buffer.name):
            common = self._common.get(buffer, NO_AXES)
            if common & uneven and not common >= uneven | own:
                needed, other = min(uneven & common), min((uneven | own) - common)
                raise ScheduleError(
                    f"{buffer.name} cannot be computed inside {loop.var.name}: the threads along "
                    f"{needed} compute it together, but that loop's extent differs along both "
                    f"{needed} and {other}",
                    source=buffer.source,
                    hint=f'give {buffer.name} the scope "shared", or compute it outside that loop',
                )
