"""Place a barrier wherever one thread's access to a shared buffer depends on another's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, Var
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import NOTHING, Barrier, Block, For, If, Stmt, Store, While, block
from treadle.ir.walk import calls, expressions, pointers
from treadle.passes.gpu.accesses import CyclicLayout, cyclic_layouts
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.reasons import Reason
from treadle.passes.traversal import accesses_of, bodies_with_facts, with_bodies
from treadle.proof.model import is_atomic_call


@dataclass(frozen=True)
class _Access:
    buffer: Buffer
    writes: bool
    # For each thread axis, the rules that say which thread makes it: a layout, or one index.
    makers: tuple[frozenset[CyclicLayout | int], ...]
    # Which half of a double buffer: a sum of loop variables, and whether one is added.
    half: tuple[frozenset[tuple[Expr, int]], int] | None
    is_atomic: bool = False
    # Whether the thread that makes it is the element's one writer.
    is_by_owner: bool = False

    def depends_on(self, other: "_Access") -> bool:
        if self.buffer is not other.buffer or not (self.writes or other.writes):
            return False
        if (self.is_atomic and other.is_atomic) or (self.is_by_owner and other.is_by_owner):
            return False
        if self.half and other.half and self.half[0] == other.half[0] and self.half != other.half:
            return False
        return not all(map(frozenset.intersection, self.makers, other.makers))


Accesses = frozenset[_Access]


@dataclass(frozen=True)
class _Exposed:
    """A statement's accesses before its first barrier, and those after its last."""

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


# By whether the earlier access writes, and whether the later one does.
_HAZARDS = {
    (True, False): "reads {}, which other threads have written",
    (False, True): "overwrites {}, which other threads may still be reading",
    (True, True): "overwrites {}, which other threads have written",
}


def _barrier_between(earlier: Accesses, later: Accesses, what: str) -> Barrier | None:
    """The barrier that must separate these accesses, if any. `what` makes the later ones."""
    if not any(second.depends_on(first) for first in earlier for second in later):
        return None
    clauses, named = [], set[Buffer]()
    for (wrote, writes), words in _HAZARDS.items():
        before = [each for each in earlier if each.writes == wrote]
        after = [each for each in later if each.writes == writes and each.buffer not in named]
        buffers = {e.buffer for e in after if any(map(e.depends_on, before))}
        if buffers:
            clauses.append(words.format(" and ".join(sorted({each.name for each in buffers}))))
        named |= buffers
    return Barrier(Reason(f"{what} {', and '.join(clauses)}", frozenset(named)))


def place_barriers(body: Stmt, config: LaunchConfig) -> Stmt:
    """A barrier may be left under a guard that only some threads pass."""
    return _Placer(config).visit(body, config.facts)[0] if config.threads else body


def _is_common(element: Load) -> bool:
    return isinstance(element.source, Buffer) and element.source.scope.sharing is Sharing.BLOCK


class _Placer:
    def __init__(self, config: LaunchConfig) -> None:
        self._threads = list(config.threads)

    def _access(self, element: Load, writes: bool, facts: Facts) -> _Access:
        buffer, indices = element.source, element.indices
        assert isinstance(buffer, Buffer)
        makers: list[frozenset[CyclicLayout | int]] = []
        for thread in self._threads:
            least, greatest = facts.range_of(Linear.of(thread))
            only = {least} if least == greatest else cyclic_layouts(buffer, indices, thread, facts)
            makers.append(frozenset(only))
        half = None
        match indices[0] if buffer.double_buffered and indices else None:
            case Binary(Op.FLOORMOD, iteration, IntImm(value=2)):
                form = Linear.of(iteration)
                if form.variables.isdisjoint(self._threads) and not iteration.has_loads:
                    half = form.key, form.constant % 2
            case IntImm(value=which):
                half = frozenset(), which
        return _Access(buffer, writes, tuple(makers), half)

    def _own(self, stmt: Stmt, facts: Facts) -> _Exposed:
        exprs = expressions(stmt)
        places = accesses_of(stmt)
        is_owned = isinstance(stmt, Store) and stmt.buffer.has_fixed_writers
        owned = {load for load, writes in places if writes and is_owned}
        accesses = [
            replace(self._access(load, writes, facts), is_by_owner=load in owned)
            for load, writes in places
            if _is_common(load)
        ]
        atomic = {each.operands[0] for each in calls(exprs) if is_atomic_call(each)}
        # A callee may touch any element.
        anyone = (frozenset[CyclicLayout | int](),) * len(self._threads)
        accesses += [
            replace(self._access(e.element, e.writes, facts), makers=anyone, is_atomic=e in atomic)
            for e in pointers(exprs)
            if _is_common(e.element)
        ]
        found = frozenset(accesses)
        return _Exposed(found, found)

    def _sequence(self, parts: Sequence[tuple[Stmt, _Exposed]]) -> tuple[list[Stmt], _Exposed]:
        stmts: list[Stmt] = []
        so_far = _Exposed()
        for stmt, exposed in parts:
            if barrier := _barrier_between(so_far.last, exposed.first, "what follows"):
                stmts.append(barrier)
                so_far = so_far.then(_BARRIER)
            stmts.append(stmt)
            so_far = so_far.then(exposed)
        return stmts, so_far

    def _while(self, loop: While, facts: Facts) -> tuple[Stmt, _Exposed]:
        test = NOTHING, self._own(loop, facts)
        stmts, exposed = self._sequence([test, self.visit(loop.body, facts)])
        body, exposed = _around_the_loop(None, block(stmts), exposed)
        return While(loop.condition, body), _Exposed(exposed.first, exposed.last | test[1].last)

    def visit(self, stmt: Stmt, facts: Facts) -> tuple[Stmt, _Exposed]:
        if isinstance(stmt, Barrier):
            return stmt, _BARRIER
        if isinstance(stmt, Block):
            stmts, exposed = self._sequence([self.visit(each, facts) for each in stmt.stmts])
            return block(stmts, stmt.buffers), exposed
        if isinstance(stmt, While):
            return self._while(stmt, facts)
        own, arms = self._own(stmt, facts), []
        first, last = own.first, own.last
        for arm, inner in bodies_with_facts(stmt, facts):
            body, exposed = self.visit(arm, inner)
            if isinstance(stmt, For):
                body, exposed = _around_the_loop(stmt.var, body, exposed)
            stmts, exposed = self._sequence([(block([]), own), (body, exposed)])
            arms.append(block(stmts))
            first, last = first | exposed.first, last | exposed.last
        if arms:
            is_entered = isinstance(stmt, For) and facts.proves(Linear.of(stmt.extent) - 1)
            if is_entered or not isinstance(stmt, For | If):
                return with_bodies(stmt, arms), exposed
        return with_bodies(stmt, arms), _Exposed(first, last)


def _around_the_loop(var: Var | None, body: Stmt, exposed: _Exposed) -> tuple[Stmt, _Exposed]:
    """Add a barrier at the end of a loop's body, if a later iteration depends on this one."""

    def in_any_iteration(access: _Access) -> _Access:
        alternates = access.half and any(var in atom.variables for atom, _ in access.half[0])
        return replace(access, half=None) if alternates else access

    first, last = (frozenset(map(in_any_iteration, side)) for side in (exposed.first, exposed.last))
    exposed = _Exposed(first, last, exposed.always_waits)
    iteration = "the next iteration" if var is None else f"the next iteration of {var.name}"
    if barrier := _barrier_between(last, first, iteration):
        return block([body, barrier]), exposed.then(_BARRIER)
    return body, exposed
