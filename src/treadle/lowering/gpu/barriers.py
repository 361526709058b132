"""Placing a barrier wherever one thread's access to a shared buffer depends on another's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.ir.expr import Binary, Expr, IntImm, Op, Var
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import Barrier, Block, For, If, Stmt, Store, block
from treadle.ir.walk import bodies, expressions, loads, map_bodies
from treadle.lowering.gpu.accesses import Deal, deals, facts_in_bodies
from treadle.lowering.gpu.team import Team


@dataclass(frozen=True)
class _Access:
    buffer: Buffer
    writes: bool
    # For each thread axis, the rules that say which thread makes it: a deal, or one index.
    makers: tuple[frozenset[Deal | int], ...]
    # Which half of a double buffer: a sum of loop variables, and whether one is added.
    half: tuple[frozenset[tuple[Expr, int]], int] | None

    def depends_on(self, other: "_Access") -> bool:
        if self.buffer is not other.buffer or not (self.writes or other.writes):
            return False
        if self.half and other.half and self.half[0] == other.half[0] and self.half != other.half:
            return False
        return not all(map(frozenset.intersection, self.makers, other.makers))


Accesses = frozenset[_Access]


@dataclass(frozen=True)
class _Exposed:
    """The accesses of a statement that no barrier of its own parts from its start or its end."""

    first: Accesses = frozenset()
    last: Accesses = frozenset()
    always_waits: bool = False

    def then(self, later: "_Exposed") -> "_Exposed":
        return _Exposed(
            self.first if self.always_waits else self.first | later.first,
            later.last if later.always_waits else self.last | later.last,
            self.always_waits or later.always_waits,
        )


_BARRIER = _Exposed(always_waits=True)


def _conflict(earlier: Accesses, later: Accesses) -> bool:
    return any(second.depends_on(first) for first in earlier for second in later)


def place_barriers(body: Stmt, team: Team) -> Stmt:
    """A barrier may be left under a guard that only some threads pass."""
    return _Placer(team).visit(body, team.facts)[0] if team.threads else body


class _Placer:
    def __init__(self, team: Team) -> None:
        self._threads = list(team.threads)

    def _access(
        self, buffer: Buffer, indices: Sequence[Expr], writes: bool, facts: Facts
    ) -> _Access:
        makers: list[frozenset[Deal | int]] = []
        for thread in self._threads:
            least, greatest = facts.range_of(Linear.of(thread))
            only = {least} if least == greatest else deals(buffer, indices, thread, facts)
            makers.append(frozenset(only))
        half = None
        match indices[0] if buffer.double_buffered and indices else None:
            case Binary(Op.FLOORMOD, step, IntImm(value=2)):
                form = Linear.of(step)
                if form.variables.isdisjoint(self._threads) and not step.has_loads:
                    half = form.key, form.constant % 2
            case IntImm(value=which):
                half = frozenset(), which
        return _Access(buffer, writes, tuple(makers), half)

    def _own(self, stmt: Stmt, facts: Facts) -> _Exposed:
        places = [(load.source, load.indices, False) for load in loads(expressions(stmt))]
        places += [(stmt.buffer, stmt.indices, True)] if isinstance(stmt, Store) else []
        found = frozenset(
            self._access(buffer, indices, writes, facts)
            for buffer, indices, writes in places
            if isinstance(buffer, Buffer) and buffer.scope.sharing is Sharing.BLOCK
        )
        return _Exposed(found, found)

    def _sequence(self, parts: Sequence[tuple[Stmt, _Exposed]]) -> tuple[list[Stmt], _Exposed]:
        stmts: list[Stmt] = []
        total = _Exposed()
        for stmt, exposed in parts:
            if _conflict(total.last, exposed.first):
                stmts.append(Barrier())
                total = total.then(_BARRIER)
            stmts.append(stmt)
            total = total.then(exposed)
        return stmts, total

    def visit(self, stmt: Stmt, facts: Facts) -> tuple[Stmt, _Exposed]:
        if isinstance(stmt, Barrier):
            return stmt, _BARRIER
        if isinstance(stmt, Block):
            stmts, exposed = self._sequence([self.visit(each, facts) for each in stmt.stmts])
            return block(stmts, stmt.buffers), exposed
        own, arms = self._own(stmt, facts), []
        first, last = own.first, own.last
        for arm, inner in zip(bodies(stmt), facts_in_bodies(stmt, facts), strict=True):
            body, exposed = self.visit(arm, inner)
            if isinstance(stmt, For):
                body, exposed = _around_the_loop(stmt.var, body, exposed)
            stmts, exposed = self._sequence([(block([]), own), (body, exposed)])
            arms.append(block(stmts))
            first, last = first | exposed.first, last | exposed.last
        if arms:
            is_entered = isinstance(stmt, For) and facts.proves(Linear.of(stmt.extent) - 1)
            if is_entered or not isinstance(stmt, For | If):
                return map_bodies(stmt, lambda _: arms[0]), exposed
        if isinstance(stmt, If):
            return If(stmt.condition, *arms), _Exposed(first, last)
        return map_bodies(stmt, lambda _: arms[0]), _Exposed(first, last)


def _around_the_loop(var: Var, body: Stmt, exposed: _Exposed) -> tuple[Stmt, _Exposed]:
    """Each step against the later ones."""

    def at_any_step(access: _Access) -> _Access:
        alternates = access.half and any(var in atom.variables for atom, _ in access.half[0])
        return replace(access, half=None) if alternates else access

    first, last = (frozenset(map(at_any_step, side)) for side in (exposed.first, exposed.last))
    exposed = _Exposed(first, last, exposed.always_waits)
    if _conflict(last, first):
        return block([body, Barrier()]), exposed.then(_BARRIER)
    return body, exposed
