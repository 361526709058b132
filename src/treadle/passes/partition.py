"""Loop partitioning: split off a steady state, in which every tile is full and needs no guards.

A premise is a linear form that, when it is >= 0, decides a guard, a select or a clamp throughout an
iteration. The steady state is where all premises hold. The other iterations keep the general body.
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
    iterations_where,
    part_of,
    simplify_statement,
)
from treadle.passes.unroll import code_size, copies_of

# Each top-level nest may grow by this many times its size, and by no more than this in all.
_GROWTH = 10
_MOST_ADDED_OPERATIONS = 10_000
# Each premise is tested against all those before it.
_MOST_PREMISES = 64

# The premises that would each decide one condition, the likeliest first.
Alternatives = list[Linear]
# The variables that vary within one iteration of a loop, with the extents that are constant.
Inside = Mapping[Var, Expr | None]
_FLAT = (LoopKind.UNROLLED, LoopKind.VECTORIZED)
_VERSIONS = "iterations with full tiles run a copy with fewer guards"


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
    premises = [each for loop in loops for each in _steady_premises(loop, facts, facts, inside)]
    if not premises or size > budget:
        return partitioner.visit(body, facts)
    full = facts.given(premises)
    test = conjunction(at_least_zero(premise, facts) for premise in premises)
    steady = partitioner.visit(simplify_statement(body, full), full)
    why = "blocks with full tiles run a copy with fewer guards"
    return If(test, steady, unroll_only_over_registers(body), why)


class _Partitioner:
    def __init__(self, budget: int, threads: Inside | None = None) -> None:
        self._budget, self._threads = budget, threads
        # How many times unrolling will repeat the current statement.
        self._repeats = 1

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        if isinstance(stmt, If) and stmt.otherwise is None:
            return replace(stmt, body=self.visit(stmt.body, facts.assuming(stmt.condition)))
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda body: self.visit(body, facts))
        inner = facts.within(stmt.var, stmt.extent)
        may_copy = stmt.kind not in _FLAT and not stmt.is_padded
        may_copy = may_copy and self._cost(stmt) <= self._budget
        premises = _steady_premises(stmt, facts, inner, self._threads or {}) if may_copy else []
        if premises:
            solvable = all(is_solvable(premise, stmt, facts) for premise in premises)
            if stmt.kind is LoopKind.SERIAL and solvable:
                if self._spend(len({premise.terms[stmt.var] > 0 for premise in premises}), stmt):
                    return self._split(stmt, premises, facts)
            elif self._spend(1, stmt):
                return replace(stmt, body=self._branch(stmt.body, premises, inner))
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
        # On a GPU, a loop whose trip count differs between threads is slower than its guard.
        return self.visit(simplify_statement(body, facts, trim=self._threads is None), facts)

    def _split(self, loop: For, premises: list[Linear], facts: Facts) -> Stmt:
        """Split `loop` into a prologue, the steady state and an epilogue."""
        zero, count = Linear.of(0), Linear.of(loop.extent)
        begin, end = iterations_where(premises, loop, facts)
        begin = minimum(begin, maximum(count, zero, facts), facts)
        end = maximum(end, begin, facts)
        shifted = [premise + begin * premise.terms[loop.var] for premise in premises]
        # The steady state goes first, so that it has first call on the budget.
        steady = self._part(part_of(loop, begin, end), shifted, facts)
        head = self._part(part_of(loop, zero, begin), [], facts)
        tail = self._part(part_of(loop, end, count), [], facts)
        if self._threads is not None:
            head, tail = map(unroll_only_over_registers, (head, tail))
        return block([head, steady, tail])

    def _part(self, loop: For, assumed: list[Linear], facts: Facts) -> Stmt:
        if facts.proves(-Linear.of(loop.extent)):
            return block([])
        inner = facts.within(loop.var, loop.extent).given(assumed)
        return replace(loop, body=self._version(loop.body, inner))

    def _branch(self, body: Stmt, premises: list[Linear], facts: Facts) -> Stmt:
        """Branch in each iteration: for a parallel loop, or a premise that no range satisfies."""
        if len(premises) > 1 and self._spend(len(premises) - 1, body):
            # One test at a time tells each tail which premise failed, and so how long it is.
            first, rest = premises[0], premises[1:]
            self._spend(1 - len(rest), body)
            steady = self._branch(body, rest, facts.given([first]))
            tail = self._version(body, facts.given([-first - 1]))
            return If(at_least_zero(first, facts), steady, tail, _VERSIONS)
        test = conjunction(at_least_zero(premise, facts) for premise in premises)
        steady = self._version(body, facts.given(premises))
        return If(test, steady, self._version(body, facts.assuming(negation(test))), _VERSIONS)


def _steady_premises(loop: For, facts: Facts, inner: Facts, inside: Inside) -> list[Linear]:
    """The premises of the body that hold together in a good share of the loop's iterations."""
    strongest: dict[frozenset[tuple[Expr, int]], Linear] = {}
    for choices in _candidates(loop.body, loop.var, inner, inside, False):
        if len(strongest) == _MOST_PREMISES:
            break
        for premise in map(Linear.reduced, choices):
            if not premise.mentions(loop.var) or inner.proves(premise):
                break
            # A thread that a guard switches off may never have written what the premise reads.
            if inside and not set(loads(premise.terms)) <= set(certain_loads([loop.extent])):
                continue
            if can_hoist(premise, loop, inner) and _is_common([premise], loop, facts, inner):
                if premise.constant <= strongest.setdefault(premise.key, premise).constant:
                    strongest[premise.key] = premise
                break
    chosen: list[Linear] = []
    for premise in strongest.values():
        if _is_common([*chosen, premise], loop, facts, inner):
            chosen.append(premise)
            inner = inner.given([premise])
    return chosen


def _is_common(premises: list[Linear], loop: For, facts: Facts, inner: Facts) -> bool:
    if inner.proves(-premises[-1] - 1):
        return False
    constant = [each for each in premises if len(each.terms) == 1 and loop.var in each.terms]
    if not isinstance(loop.extent, IntImm):
        # A premise that holds only in the first few iterations leaves out most of a long loop.
        return not any(premise.terms[loop.var] < 0 for premise in constant)
    begin, end = iterations_where(constant, loop, facts)
    return (end - begin).constant * 3 >= loop.extent.value


def _candidates(
    stmt: Stmt, var: Var, facts: Facts, inside: Inside, hot: bool
) -> Iterator[Alternatives]:
    pending = [(stmt, facts, inside, hot)]
    while pending:
        stmt, facts, inside, hot = pending.pop()
        if any(var in expr.variables for expr in expressions(stmt)):
            extents = {each: extent for each, extent in inside.items() if extent is not None}
            for choices in _own_candidates(stmt, var, hot):
                # Assuming a longer form would prove nothing.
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


def _own_candidates(stmt: Stmt, var: Var, hot: bool) -> Iterator[Alternatives]:
    if isinstance(stmt, If):
        # A test that runs once for a whole inner loop costs nothing worth saving.
        if stmt.otherwise is None and (hot or _is_innermost(stmt.body)):
            yield from _making_true(stmt.condition)
    elif isinstance(stmt, For):
        match stmt.extent:
            case Binary(Op.MIN, rest, IntImm(value=full)) if _is_innermost(stmt.body):
                yield [Linear.of(rest) - full]
    else:
        nodes = post_order(expressions(stmt), lambda n: n.operands if var in n.variables else ())
        for node in nodes:
            yield from _expression_candidates(node, var)


def _making_true(condition: Expr) -> Iterator[Alternatives]:
    if not (isinstance(condition, Binary) and condition.op is Op.EQ):
        yield from ([form] for form in inequalities(condition))


def _expression_candidates(node: Expr, var: Var) -> Iterator[Alternatives]:
    match node:
        case Select(Binary(op) as condition, yes, no) if is_index_comparison(condition):
            if op is not Op.EQ and op is not Op.NE:
                sides = inequalities(condition) + inequalities(negation(condition))
                yield sides if yes.has_loads or not no.has_loads else sides[::-1]
        case Select(condition):
            # Padding tests that all its bounds hold, or that any of them fails.
            yield from _making_true(condition)
            yield from _making_true(negation(condition))
        case Binary(Op.MIN | Op.MAX as op, a, b) if node.dtype is INDEX:
            if (var in a.variables) != (var in b.variables):
                moving, limit = map(Linear.of, (a, b) if var in a.variables else (b, a))
                yield [limit - moving if op is Op.MIN else moving - limit]
