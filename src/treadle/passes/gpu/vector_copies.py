"""Vectorize loops on a GPU, where only loads and stores use vectors.

A loop's adjacent loads are copied to registers ahead of it, and its stores from registers after it.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from treadle.arith.facts import Facts, inequalities, is_index_comparison
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear, factors
from treadle.arith.simplify import at_least_zero
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import (
    FALSE,
    ONE,
    ZERO,
    Address,
    Binary,
    Expr,
    IntImm,
    Load,
    Op,
    Ramp,
    Select,
    Var,
    index_constant,
)
from treadle.ir.kernel import VECTOR_BYTES
from treadle.ir.memory import LOCAL, Buffer, Sharing
from treadle.ir.ops import conjunction, conjuncts
from treadle.ir.stmt import Block, For, If, Let, LoopKind, Stmt, Store, block
from treadle.ir.walk import (
    all_expressions,
    certain_loads,
    load_rewriter,
    loads,
    map_all_expressions,
    map_bodies,
    statements,
    used_buffers,
)
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.reasons import Reason, under
from treadle.passes.remarks import Topic, remark
from treadle.passes.strip_mine import strip_mine
from treadle.passes.traversal import map_with_facts

_NARROWEST_BYTES = 4


def strip_vectors(body: Stmt, facts: Facts) -> Stmt:
    """Give vector loops short, constant extents. Device compilers unroll the others in part."""
    if isinstance(body, For) and body.kind is LoopKind.VECTORIZED:
        return strip_mine(body, facts, VECTOR_BYTES // 2)
    return map_with_facts(body, facts, strip_vectors)


class Vectorizer:
    """With `may_assume`, it relies on the conditions that it leaves in `assumptions`."""

    def __init__(self, config: LaunchConfig, aligned: Collection[Buffer], may_assume: bool) -> None:
        self._config, self._aligned, self._may_assume = config, aligned, may_assume
        # What must be a multiple of what. The host can evaluate each.
        self._multiples: dict[Expr, int] = {}
        # What keeps each access of the current loop from being a vector, and what would help.
        self._obstacles: dict[str, str] = {}

    @property
    def assumptions(self) -> Expr:
        return conjunction(
            Binary(Op.EQ, Binary(Op.FLOORMOD, value, index_constant(divisor)), ZERO)
            for value, divisor in self._multiples.items()
        )

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        stmt = map_with_facts(stmt, facts, self.visit)
        if not isinstance(stmt, For) or stmt.kind is not LoopKind.VECTORIZED:
            return stmt
        return self._loop(_shortened(stmt), facts)

    def _loop(self, stmt: For, facts: Facts) -> Stmt:
        scalar = replace(stmt, kind=LoopKind.UNROLLED)
        guards, body = [], stmt.body
        reasons: list[str] = []
        while isinstance(body, If) and body.otherwise is None:
            guards += conjuncts(body.condition)
            reasons += [body.reason] * (len(guards) - len(reasons))
            body = body.body
        is_straight = all(
            isinstance(each, Store | Let) or (isinstance(each, Block) and not each.buffers)
            for each in statements(body)
        )
        is_straight = is_straight and not any(expr.has_calls for expr in all_expressions(stmt))
        full = [_in_every_lane(guard, stmt, facts) for guard in guards]
        tests = [test for test in full if test is not None]
        if not is_straight or not isinstance(stmt.extent, IntImm):
            remark(Topic.SCALAR, stmt, "it holds a loop, a branch, a buffer or a call")
            return scalar
        if len(tests) < len(guards) or any(test is FALSE for test in tests):
            remark(Topic.SCALAR, stmt, "a guard inside it may differ between its iterations")
            return scalar
        self._obstacles.clear()
        if (copied := self._by_arms(replace(scalar, body=body), stmt.extent.value)) is None:
            why = "; ".join(self._obstacles) or "its other accesses may depend on those in memory"
            touches_memory = any(e.scope.sharing is not Sharing.THREAD for e in used_buffers(stmt))
            hint = next(iter(self._obstacles.values()), "")
            remark(Topic.SCALAR, stmt, why if touches_memory else "", hint)
            return scalar
        if all(test is guard for test, guard in zip(tests, guards, strict=True)):
            pairs = zip(tests, reasons, strict=True)
            return under([If(test, copied, reason=reason) for test, reason in pairs], copied)
        why = Reason(f"{stmt.var.name} moves vectors where all its iterations run", stmt.var)
        return If(conjunction(tests), copied, scalar, why)

    def _width(self, access: Load, loop: For, count: int) -> int:
        """How many elements of this access can move at once."""
        buffer, form = access.source, Linear.of(access.indices[0])
        start = form.without(loop.var)
        if form.terms.get(loop.var) != 1 or start.mentions(loop.var):
            if form.mentions(loop.var):
                why = f"its iterations do not reach adjacent elements of {buffer.name}"
                self._blame(access, why, f"vectorize along the last dimension of {buffer.name}")
            return 1
        assert isinstance(buffer, Buffer)
        named = {each.var for each in statements(loop) if isinstance(each, Let)}
        width = math.gcd(count, VECTOR_BYTES // buffer.dtype.bytes)
        why = f"its {count} iterations make no vector of 4, 8 or 16 bytes of {buffer.name}"
        hint = f"give it a multiple of {max(VECTOR_BYTES // buffer.dtype.bytes, 1)} iterations"
        while width > 1 and width * buffer.dtype.bytes >= _NARROWEST_BYTES:
            if start.variables.isdisjoint(named) and self._needs(buffer, start, width) is not None:
                return width
            width //= 2
            why = f"its first element of {buffer.name} is not sure to be aligned"
            hint = f"start it, and each row of {buffer.name}, at a multiple of the vector's length"
        self._blame(access, why, hint)
        return 1

    def _blame(self, access: Load, why: str, hint: str) -> None:
        if not _is_private(access):
            self._obstacles[why] = hint

    def _needs(self, buffer: Buffer, start: Linear, width: int) -> list[tuple[Expr, int]] | None:
        """What the host must check for `start` to be aligned, or None if that cannot be had."""
        if not self._config.gpu.aligns_vectors:
            return []
        needs: list[tuple[Expr, int]] = []
        if buffer.scope.sharing is Sharing.GRID and buffer not in self._aligned:
            needs.append((Address(buffer), width * buffer.dtype.bytes))
        for atom, scale in start.terms.items():
            if scale % width:
                known = [each for each in factors(atom) if self._host_knows(each)]
                if not known:
                    return None
                needs.append((known[-1], width // math.gcd(scale, width)))
        return None if start.constant % width or (needs and not self._may_assume) else needs

    def _host_knows(self, expr: Expr) -> bool:
        return not expr.has_loads and expr.variables <= set(self._config.host_variables)

    def _copy(self, target: Load, source: Load, loop: For, width: int) -> Stmt:
        piece = Var(f"{loop.var.name}.piece", INDEX)
        assert isinstance(loop.extent, IntImm)
        pieces = loop.extent.value // width
        remark(Topic.VECTOR, loop, count=width)
        first = Linear.of(piece) * width if pieces > 1 else Linear.of(0)

        def vector(access: Load) -> Load:
            assert isinstance(access.source, Buffer)
            start = Linear.of(access.indices[0]).without(loop.var)
            for value, divisor in self._needs(access.source, start, width) or ():
                self._multiples[value] = max(self._multiples.get(value, 1), divisor)
            return Load(access.source, [Ramp((start + first).expr(), ONE, width)])

        assert isinstance(target.source, Buffer)
        stmt = Store(target.source, vector(target).indices, vector(source))
        return For(piece, index_constant(pieces), stmt, LoopKind.UNROLLED) if pieces > 1 else stmt

    def _by_arms(self, loop: For, count: int) -> Stmt | None:
        """Unswitch a select whose condition is the same in all lanes, as with padding."""
        store = loop.body
        if not isinstance(store, Store) or not isinstance(choice := store.value, Select):
            return self._with_copies(loop, count)
        if loop.var in choice.condition.variables:
            return self._with_copies(loop, count)
        arms = [replace(loop, body=replace(store, value=each)) for each in choice.operands[1:]]
        copied = [self._by_arms(arm, count) for arm in arms]
        if not any(copied):
            return None
        yes, no = (new or old for new, old in zip(copied, arms, strict=True))
        why = Reason(f"all iterations of {loop.var.name} make this choice alike", loop.var)
        return If(choice.condition, yes, no, why)

    def _with_copies(self, loop: For, count: int) -> Stmt | None:
        body = loop.body
        if isinstance(body, Store) and isinstance(body.value, Load):
            ends = Load(body.buffer, body.indices), body.value
            widths = {self._width(end, loop, count) for end in ends}
            if len(widths) == 1 and widths != {1} and not all(map(_is_private, ends)):
                return self._copy(*ends, loop, *widths)
        stores = [each for each in statements(body) if isinstance(each, Store)]
        written, values = [each.buffer for each in stores], all_expressions(body)
        read = loads(values)
        # A lone store reads its own buffer only at the element that it writes.
        is_update = len(stores) == 1 and all(
            load is Load(stores[0].buffer, stores[0].indices)
            for load in read
            if load.source in written
        )
        before: dict[Load, Load] = {}
        for load in certain_loads(values):
            is_early = is_update or all(each.source not in written for each in loads([load]))
            if is_early and not _is_private(load) and self._width(load, loop, count) > 1:
                before[load] = _staging(load, loop, "in")
        after: dict[Stmt, tuple[Load, Load]] = {}
        for store in stores:
            place = Load(store.buffer, store.indices)
            is_late = is_update or all(each.source is not store.buffer for each in read)
            is_late = is_late and written.count(store.buffer) == 1
            if is_late and not _is_private(place) and self._width(place, loop, count) > 1:
                after[store] = place, _staging(place, loop, "out")
        if not before and not after:
            return None
        staged = load_rewriter(lambda load: before.get(load, load))
        stmts = [
            *(self._copy(held, e, loop, self._width(e, loop, count)) for e, held in before.items()),
            replace(loop, body=map_all_expressions(_redirected(body, after), staged)),
            *(self._copy(e, held, loop, self._width(e, loop, count)) for e, held in after.values()),
        ]
        staging = [e.source for e in (*before.values(), *(held for _, held in after.values()))]
        return block(stmts, [each for each in staging if isinstance(each, Buffer)])


def _shortened(loop: For) -> For:
    """Without the last lanes, if a guard always switches them off."""
    match loop.body, loop.extent:
        case If(Binary(Op.LT, var, IntImm(value=end)), body, None), IntImm(value=count):
            if var is loop.var:
                return replace(loop, extent=index_constant(min(end, count)), body=body)
    return loop


def _is_private(access: Load) -> bool:
    return isinstance(access.source, Buffer) and access.source.scope.sharing is Sharing.THREAD


def _staging(access: Load, loop: For, role: str) -> Load:
    assert isinstance(access.source, Buffer)
    name, source = f"{access.source.name}.{role}", access.source.source
    return Load(Buffer(name, (loop.extent,), access.dtype, source, LOCAL), [loop.var])


def _redirected(stmt: Stmt, places: dict[Stmt, tuple[Load, Load]]) -> Stmt:
    if isinstance(stmt, Store) and stmt in places:
        held = places[stmt][1]
        assert isinstance(held.source, Buffer)
        return Store(held.source, held.indices, stmt.value)
    return map_bodies(stmt, lambda body: _redirected(body, places))


def _in_every_lane(guard: Expr, loop: For, facts: Facts) -> Expr | None:
    """A simple condition under which `guard` holds in every iteration of `loop`, if any."""
    if loop.var not in guard.variables:
        return guard
    forms = inequalities(guard) if is_index_comparison(guard) else []
    if len(forms) != 1 or any(loop.var in load.variables for load in loads([guard])):
        return None
    worst = extreme(forms[0], {loop.var: loop.extent}, facts.within(loop.var, loop.extent), False)
    return None if worst is None else at_least_zero(worst, facts)
