"""Loop partitioning: the steps in which every tile is full get a body without guards.

A wish is a form that, when it is >= 0, settles a guard, a choice or a clamp in a whole step of
a loop. The steps that grant every wish are split off, and the rest keep the general body.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from treadle.arith.facts import MOST_TERMS, Facts, inequalities, is_index_comparison, negation
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, maximum, minimum
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Expr, IntImm, Op, Select, Var
from treadle.ir.ops import conjunction
from treadle.ir.stmt import Block, For, If, Let, LoopKind, Stmt, block
from treadle.ir.walk import (
    bodies,
    certain_loads,
    expressions,
    loads,
    map_bodies,
    post_order,
    statements,
)
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.registers import unroll_only_over_registers
from treadle.passes.simplify import (
    can_hoist,
    is_solvable,
    part_of,
    simplify_statement,
    steps_where,
)
from treadle.passes.unroll import code_size, copies_of

# Each top-level nest may grow by this many times its size, and by no more than this in all.
_GROWTH = 10
_MOST_ADDED_OPERATIONS = 10_000
# Each wish is weighed against all those before it.
_MOST_WISHES = 64

# Ways to settle one condition, the likeliest first.
Wish = list[Linear]
# Variables that run within one step of a loop, with the extents that are constant.
Inside = Mapping[Var, Expr | None]
_FLAT = (LoopKind.UNROLLED, LoopKind.VECTORIZED)
_VERSIONS = "steps with full tiles run a copy with fewer guards"


def partition_loops(stmt: Stmt, facts: Facts) -> Stmt:
    if isinstance(stmt, Block):
        return map_bodies(stmt, lambda nest: partition_loops(nest, facts))
    return _Partitioner(min(_GROWTH * code_size(stmt), _MOST_ADDED_OPERATIONS)).visit(stmt, facts)


def partition_kernel(body: Stmt, config: LaunchConfig) -> Stmt:
    """Partition a GPU kernel, where all the threads of a block must take the same version."""
    facts, blocks, threads = config.facts, config.blocks, config.threads
    # The device's compiler does the unrolling, so the code is measured as it stands.
    size = code_size(body, unrolled=False)
    budget = min(_GROWTH * size, _MOST_ADDED_OPERATIONS)
    inside = {var: n if isinstance(n, IntImm) else None for var, n in threads.items()}
    partitioner = _Partitioner(budget, inside)
    # Without a loop, a guard is tested once in either version.
    loops = [] if _is_innermost(body) else [For(var, n, body) for var, n in blocks.items()]
    wishes = [wish for loop in loops for wish in _granted_wishes(loop, facts, facts, inside)]
    if not wishes or size > budget:
        return partitioner.visit(body, facts)
    full = facts.given(wishes)
    test = conjunction(at_least_zero(wish, facts) for wish in wishes)
    steady = partitioner.visit(simplify_statement(body, full), full)
    why = "blocks with full tiles run a copy with fewer guards"
    return If(test, steady, unroll_only_over_registers(body), why)


class _Partitioner:
    def __init__(self, budget: int, threads: Inside | None = None) -> None:
        self._budget, self._threads = budget, threads
        # How many times unrolling will repeat the statement in hand.
        self._repeats = 1

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        if isinstance(stmt, If) and stmt.otherwise is None:
            return replace(stmt, body=self.visit(stmt.body, facts.assuming(stmt.condition)))
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda body: self.visit(body, facts))
        inner = facts.within(stmt.var, stmt.extent)
        may_copy = stmt.kind not in _FLAT and self._cost(stmt) <= self._budget
        wishes = _granted_wishes(stmt, facts, inner, self._threads or {}) if may_copy else []
        if wishes:
            solvable = all(is_solvable(wish, stmt, facts) for wish in wishes)
            if stmt.kind is LoopKind.SERIAL and solvable:
                if self._spend(len({wish.terms[stmt.var] > 0 for wish in wishes}), stmt):
                    return self._split(stmt, wishes, facts)
            elif self._spend(1, stmt):
                return replace(stmt, body=self._branch(stmt.body, wishes, inner))
        outer_repeats, self._repeats = self._repeats, self._repeats * copies_of(stmt)
        body = self.visit(stmt.body, inner)
        self._repeats = outer_repeats
        return replace(stmt, body=body)

    def _cost(self, stmt: Stmt) -> int:
        """The operations that one more copy of `stmt` adds."""
        is_unrolled = self._threads is None
        return (self._repeats if is_unrolled else 1) * code_size(stmt, is_unrolled)

    def _spend(self, copies: int, stmt: Stmt) -> bool:
        cost = copies * self._cost(stmt)
        if cost > self._budget:
            return False
        self._budget -= cost
        return True

    def _version(self, body: Stmt, facts: Facts) -> Stmt:
        # On a GPU, a loop that ends at a different step in each thread is slower than its guard.
        return self.visit(simplify_statement(body, facts, trim=self._threads is None), facts)

    def _split(self, loop: For, wishes: list[Linear], facts: Facts) -> Stmt:
        """Three loops in a row: before, during and after the steady state."""
        zero, count = Linear.of(0), Linear.of(loop.extent)
        begin, end = steps_where(wishes, loop, facts)
        begin = minimum(begin, maximum(count, zero, facts), facts)
        end = maximum(end, begin, facts)
        shifted = [wish + begin * wish.terms[loop.var] for wish in wishes]
        # The steady state goes first, so that it has first call on the budget.
        steady = self._part(part_of(loop, begin, end), shifted, facts)
        head = self._part(part_of(loop, zero, begin), [], facts)
        tail = self._part(part_of(loop, end, count), [], facts)
        if self._threads is not None:
            head, tail = map(unroll_only_over_registers, (head, tail))
        return block([head, steady, tail])

    def _part(self, loop: For, granted: list[Linear], facts: Facts) -> Stmt:
        if facts.proves(-Linear.of(loop.extent)):
            return block([])
        inner = facts.within(loop.var, loop.extent).given(granted)
        return replace(loop, body=self._version(loop.body, inner))

    def _branch(self, body: Stmt, wishes: list[Linear], facts: Facts) -> Stmt:
        """A test in each step, for a parallel loop or a wish that no range of steps grants."""
        if len(wishes) > 1 and self._spend(len(wishes) - 1, body):
            # One test at a time tells each tail which wish failed, and so how long it is.
            first, rest = wishes[0], wishes[1:]
            self._spend(1 - len(rest), body)
            steady = self._branch(body, rest, facts.given([first]))
            tail = self._version(body, facts.given([-first - 1]))
            return If(at_least_zero(first, facts), steady, tail, _VERSIONS)
        test = conjunction(at_least_zero(wish, facts) for wish in wishes)
        steady = self._version(body, facts.given(wishes))
        return If(test, steady, self._version(body, facts.assuming(negation(test))), _VERSIONS)


def _granted_wishes(loop: For, facts: Facts, inner: Facts, inside: Inside) -> list[Linear]:
    """The wishes of the body that a good part of the loop's steps can grant together."""
    strongest: dict[frozenset[tuple[Expr, int]], Linear] = {}
    for choices in _wishes(loop.body, loop.var, inner, inside, False):
        if len(strongest) == _MOST_WISHES:
            break
        for wish in map(Linear.reduced, choices):
            if not wish.mentions(loop.var) or inner.proves(wish):
                break
            # A thread that a guard switches off may never have written what the wish reads.
            if inside and not set(loads(wish.terms)) <= set(certain_loads([loop.extent])):
                continue
            if can_hoist(wish, loop, inner) and _is_common([wish], loop, facts, inner):
                if wish.constant <= strongest.setdefault(wish.key, wish).constant:
                    strongest[wish.key] = wish
                break
    chosen: list[Linear] = []
    for wish in strongest.values():
        if _is_common([*chosen, wish], loop, facts, inner):
            chosen.append(wish)
            inner = inner.given([wish])
    return chosen


def _is_common(wishes: list[Linear], loop: For, facts: Facts, inner: Facts) -> bool:
    if inner.proves(-wishes[-1] - 1):
        return False
    constant = [wish for wish in wishes if len(wish.terms) == 1 and loop.var in wish.terms]
    if not isinstance(loop.extent, IntImm):
        # A wish for the first few steps of a long loop leaves out most of it.
        return not any(wish.terms[loop.var] < 0 for wish in constant)
    begin, end = steps_where(constant, loop, facts)
    return (end - begin).constant * 3 >= loop.extent.value


def _wishes(stmt: Stmt, var: Var, facts: Facts, inside: Inside, hot: bool) -> Iterator[Wish]:
    pending = [(stmt, facts, inside, hot)]
    while pending:
        stmt, facts, inside, hot = pending.pop()
        if any(var in expr.variables for expr in expressions(stmt)):
            extents = {each: extent for each, extent in inside.items() if extent is not None}
            for choices in _own_wishes(stmt, var, hot):
                # Granting a longer form would prove nothing.
                short = [form for form in choices if len(form.terms) <= MOST_TERMS]
                worst = [extreme(form, extents, facts, upper=False) for form in short]
                yield [f for f in worst if f is not None and f.variables.isdisjoint(inside)]
        if isinstance(stmt, For):
            inside = {**inside, stmt.var: stmt.extent if isinstance(stmt.extent, IntImm) else None}
            facts, hot = facts.within(stmt.var, stmt.extent), hot or stmt.kind in _FLAT
        elif isinstance(stmt, Let):
            inside = {**inside, stmt.var: None}
        pending += [(body, facts, inside, hot) for body in reversed(bodies(stmt))]


def _is_innermost(stmt: Stmt) -> bool:
    return not any(isinstance(each, For) and each.kind not in _FLAT for each in statements(stmt))


def _own_wishes(stmt: Stmt, var: Var, hot: bool) -> Iterator[Wish]:
    if isinstance(stmt, If):
        # A test that runs once for a whole inner loop costs nothing worth saving.
        if stmt.otherwise is None and (hot or _is_innermost(stmt.body)):
            yield from _true(stmt.condition)
    elif isinstance(stmt, For):
        match stmt.extent:
            case Binary(Op.MIN, rest, IntImm(value=full)) if _is_innermost(stmt.body):
                yield [Linear.of(rest) - full]
    else:
        nodes = post_order(expressions(stmt), lambda n: n.operands if var in n.variables else ())
        for node in nodes:
            yield from _expression_wishes(node, var)


def _true(condition: Expr) -> Iterator[Wish]:
    if not (isinstance(condition, Binary) and condition.op is Op.EQ):
        yield from ([form] for form in inequalities(condition))


def _expression_wishes(node: Expr, var: Var) -> Iterator[Wish]:
    match node:
        case Select(Binary(op) as condition, yes, no) if is_index_comparison(condition):
            if op is not Op.EQ and op is not Op.NE:
                sides = inequalities(condition) + inequalities(negation(condition))
                yield sides if yes.has_loads or not no.has_loads else sides[::-1]
        case Select(condition):
            # Padding tests that all its bounds hold, or that any of them fails.
            yield from _true(condition)
            yield from _true(negation(condition))
        case Binary(Op.MIN | Op.MAX as op, a, b) if node.dtype is INDEX:
            if (var in a.variables) != (var in b.variables):
                moving, limit = map(Linear.of, (a, b) if var in a.variables else (b, a))
                yield [limit - moving if op is Op.MIN else moving - limit]
