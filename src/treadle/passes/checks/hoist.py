"""Hoist bounds checks out of loops, and to the start of the call if they involve only sizes.

Ahead of a loop, a cheap condition on the ends of its range shows that every iteration passes. Only
if that fails does a copy of the loop run, which holds nothing but the check. So the cheap condition
may be too strict, and the error still names an access that the kernel would really have made.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from treadle.arith.facts import Facts, inequalities, negation
from treadle.arith.linear import Linear
from treadle.arith.simplify import at_least_zero, simplify
from treadle.forking import cached_property
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Binary,
    Expr,
    Indexable,
    IntImm,
    Load,
    Op,
    Select,
    Shuffle,
    Var,
)
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES
from treadle.ir.ops import conjunction, const, fold
from treadle.ir.stmt import NOTHING, Block, For, Function, If, Let, LoopKind, OnDevice, Stmt, block
from treadle.ir.walk import (
    all_expressions,
    calls,
    declared_buffers,
    expressions,
    load_rewriter,
    loads,
    map_all_expressions,
    map_bodies,
    post_order,
    statements,
    substitution,
    written_buffers,
)
from treadle.passes.checks.accesses import Access
from treadle.passes.checks.overflow import Magnitudes, lengths_at, lengths_of
from treadle.passes.checks.plan import Site
from treadle.passes.checks.sufficient import Clause, in_every_iteration
from treadle.passes.simplify import facts_of_arguments
from treadle.passes.traversal import map_with_facts

_SLOW_PATH = "only a loop over the accesses can tell whether one is out of bounds"


@dataclass(frozen=True, eq=False)
class BoundsCheck:
    """The check of one access, with the guards and loops that it has been taken out of."""

    site: Site
    stmt: Stmt
    # It passes if all of these hold. None if only running it can tell.
    clauses: tuple[Clause, ...] | None
    # Forms that are >= 0 wherever the access is made.
    guards: tuple[Linear, ...] = ()
    # The clauses are sound only if these do not overflow, in the loops of `extents`.
    indices: tuple[Expr, ...] = ()
    extents: Mapping[Var, Expr] = field(default_factory=dict)
    # Whether the access is sure to be made, and with it the loads in the clauses.
    is_certain: bool = True

    @staticmethod
    def of(site: Site, stmt: Stmt, pairs: list[tuple[Expr, Expr]]) -> "BoundsCheck":
        """`stmt` checks that 0 <= index < size for each of `pairs`."""
        if any(index.dtype is not INDEX for index, _ in pairs):
            return BoundsCheck(site, stmt, None)
        ends = [(Linear.of(index), Linear.of(size) - 1 - Linear.of(index)) for index, size in pairs]
        clauses = tuple((form,) for both in ends for form in both)
        return BoundsCheck(site, stmt, clauses, indices=tuple(index for index, _ in pairs))

    @cached_property
    def expressions(self) -> list[Expr]:
        return all_expressions(self.stmt)

    @cached_property
    def sources(self) -> set[Indexable]:
        return {load.source for load in loads(self.expressions)}

    def mentions(self, var: Var) -> bool:
        return any(var in each.variables for each in self.expressions)

    def depends_on(self, var: Var) -> bool:
        """Whether `var` matters to more than the message."""
        own = (expressions(each)[:1] for each in statements(self.stmt))
        return any(var in each.variables for first in own for each in first)

    def under(self, condition: Expr) -> "BoundsCheck":
        guards = (*self.guards, *inequalities(condition))
        return replace(self, stmt=If(condition, self.stmt), guards=guards, is_certain=False)

    def where(self, var: Var, value: Expr) -> "BoundsCheck":
        change = substitution({var: value})

        def changed(forms: tuple[Linear, ...]) -> tuple[Linear, ...]:
            return tuple(Linear.of(change(each.expr())) for each in forms)

        return BoundsCheck(
            self.site,
            map_all_expressions(self.stmt, change),
            self.clauses and tuple(map(changed, self.clauses)),
            changed(self.guards),
            tuple(map(change, self.indices)),
            {each: change(extent) for each, extent in self.extents.items()},
            self.is_certain,
        )


def _is_repeatable(expr: Expr) -> bool:
    return not isinstance(expr, Shuffle) and all(each.is_pure for each in calls([expr]))


def _is_about_sizes(check: BoundsCheck) -> bool:
    return not any(each.has_loads or each.has_calls for each in check.expressions)


def _suits_the_host(check: BoundsCheck) -> bool:
    """The host may round a float in another way than the device does."""
    exprs = [*check.indices, *(form.expr() for form in check.guards), *check.extents.values()]
    exprs += [e.condition for e in statements(check.stmt) if type(e) is If and not e.reason]
    is_exact = not any(each.dtype.is_float for each in post_order(exprs))
    return _is_about_sizes(check) and check.clauses is not None and is_exact


# Gives the checks that replace one further out, or None if it cannot be hoisted.
Lift = Callable[[BoundsCheck], list[BoundsCheck] | None]


class Hoister:
    """`checks` has the bounds checks of the function, by their statements."""

    def __init__(
        self, function: Function, checks: Mapping[Stmt, BoundsCheck], on_gpu: bool
    ) -> None:
        self._checks, self._on_gpu, self._lengths = dict(checks), on_gpu, lengths_of(function)
        self._params = set(function.params)
        body = self._visit(function.body, facts_of_arguments(function.params))
        first, rest = self._split(body, lambda check: [check] if _is_about_sizes(check) else None)
        # The temporaries of the outermost block are freed as early as they can be.
        whole = rest if isinstance(rest, Block) else Block((rest,))
        self.body = block([*first, *whole.stmts], whole.buffers)

    def sites_in_kernels(self) -> set[Site]:
        """The accesses that a GPU thread still checks for itself."""
        kernels = [each for each in statements(self.body) if isinstance(each, OnDevice)]
        inside = {stmt for kernel in kernels for stmt in statements(kernel)}
        return {check.site for stmt, check in self._checks.items() if stmt in inside}

    def _visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        if stmt in self._checks:
            return stmt
        if isinstance(stmt, OnDevice):
            return self._kernel(stmt, facts)
        done = map_with_facts(stmt, facts, self._visit)
        return self._loop(cast(For, done), facts) if isinstance(stmt, For) else done

    def _loop(self, loop: For, facts: Facts) -> Stmt:
        changing = functools.cache(lambda: written_buffers(loop) | declared_buffers(loop))

        def lift(check: BoundsCheck) -> list[BoundsCheck] | None:
            if not _is_repeatable(loop.extent) or not all(map(_is_repeatable, check.expressions)):
                return None
            read = check.sources.union(load.source for load in loads([loop.extent]))
            if read and not read.isdisjoint(changing()):
                return None
            # The slow path would read on one core what the loop reads on all.
            if check.sources and loop.kind is LoopKind.PARALLEL and check.depends_on(loop.var):
                return None
            return self._hoisted(check, loop, facts)

        first, rest = self._split(loop.body, lift)
        return block([*first, replace(loop, body=rest)])

    def _kernel(self, kernel: OnDevice, facts: Facts) -> Stmt:
        indices, extents = dict(kernel.indices), dict(kernel.extents)
        loops = []
        for axis in (*BLOCK_AXES[::-1], *THREAD_AXES[::-1]):
            if axis in extents:
                loop = For(indices.get(axis, Var(str(axis), INDEX)), extents[axis], NOTHING)
                loops.append((loop, facts))
                facts = facts.within(loop.var, loop.extent)

        def lift(check: BoundsCheck) -> list[BoundsCheck] | None:
            checks = [check] if _suits_the_host(check) else None
            for loop, outer in reversed(loops):
                checks = checks and self._hoisted(checks[0], loop, outer)
            return checks

        first, rest = self._split(self._visit(kernel.body, facts), lift)
        return block([*first, replace(kernel, body=rest)])

    def _split(self, stmt: Stmt, lift: Lift) -> tuple[list[Stmt], Stmt]:
        """The checks that `lift` takes out of `stmt`, and the rest. It does not enter loops."""
        lifted: list[BoundsCheck] = []
        # A check must not move ahead of the check of a load that it makes itself.
        unchecked: set[Indexable] = set()

        def without_checks(part: Stmt, path: tuple[Expr | Let, ...]) -> Stmt:
            if (check := self._checks.get(part)) is not None:
                moved = _out_of(path, check)
                taken = None if moved is None or moved.sources & unchecked else lift(moved)
                if taken is None:
                    unchecked.add(check.site[1].source)
                lifted.extend(taken or ())
                return part if taken is None else NOTHING
            match part:
                case If(condition, body, otherwise):
                    body = without_checks(body, (*path, condition))
                    if otherwise is not None:
                        otherwise = without_checks(otherwise, (*path, negation(condition)))
                    is_empty = body is NOTHING and otherwise is None and _is_repeatable(condition)
                    return NOTHING if is_empty else replace(part, body=body, otherwise=otherwise)
                case Let():
                    return replace(part, body=without_checks(part.body, (*path, part)))
                case Block():
                    return map_bodies(part, lambda body: without_checks(body, path))
            return part

        rest = without_checks(stmt, ())
        self._checks |= {each.stmt: each for each in lifted}
        return [each.stmt for each in lifted], rest

    def _hoisted(self, check: BoundsCheck, loop: For, facts: Facts) -> list[BoundsCheck] | None:
        """`check`, hoisted out of `loop`. The list is empty if it is sure to pass."""
        var, extent = loop.var, loop.extent
        has_work = simplify(Binary(Op.GT, extent, ZERO), facts)
        if not check.depends_on(var):
            check = check.where(var, ZERO)
            return [check if has_work is TRUE else check.under(has_work)]
        if check.clauses is None or extent.dtype is not INDEX:
            return None
        clauses = in_every_iteration(check.clauses, check.guards, var, extent, facts)
        if clauses is None:
            return None
        extents = {**check.extents, var: extent}
        magnitudes = Magnitudes(extents, lengths_at(self._lengths, facts))
        forms = [form.expr() for clause in clauses for form in clause]
        fits = magnitudes.fit([*check.indices, *extents.values(), *forms])
        passes = conjunction([fits, *(_any_of(clause, facts) for clause in clauses)])
        if passes is TRUE:
            return []
        is_certain = check.is_certain and has_work is TRUE
        fails = negation(passes if is_certain else _with_safe_loads(passes, facts))
        if not is_certain and any(each.source not in self._params for each in loads([passes])):
            # Where the access is not made, the temporary may hold no value.
            if not check.is_certain:
                return None
            fails = Binary(Op.AND, has_work, fails)
        # The prefetching pass recognises a loop over rows by the vector loops in it.
        is_kept = check.sources and not self._on_gpu and loop.kind is not LoopKind.PARALLEL
        slow = For(var, extent, check.stmt, loop.kind if is_kept else LoopKind.SERIAL)
        guards = tuple(each for each in check.guards if not each.mentions(var))
        if self._on_gpu and not isinstance(extent, IntImm):
            # A thread that makes no access would search all of a wild range, and never fail.
            made = [at_least_zero(each, facts) for each in guards if not each.expr().has_loads]
            fails = conjunction([*made, fails])
        stmt = If(fails, slow, reason=_SLOW_PATH)
        hoisted = replace(check, stmt=stmt, clauses=tuple(clauses), guards=guards, extents=extents)
        return [replace(hoisted, is_certain=is_certain)]


def _out_of(path: tuple[Expr | Let, ...], check: BoundsCheck) -> BoundsCheck | None:
    """`check`, hoisted out of these conditions and definitions."""
    for each in reversed(path):
        if isinstance(each, Let) and not check.mentions(each.var):
            continue
        if not _is_repeatable(each.value if isinstance(each, Let) else each):
            return None
        check = check.where(each.var, each.value) if isinstance(each, Let) else check.under(each)
    return check


def _any_of(clause: Clause, facts: Facts) -> Expr:
    checks = [FALSE, *(at_least_zero(form, facts) for form in clause)]
    return functools.reduce(functools.partial(fold, Op.OR), checks)


def _with_safe_loads(condition: Expr, facts: Facts) -> Expr:
    """Guard the loads of a condition that has left the guards which kept them in bounds."""

    def clipped(load: Load) -> Expr:
        if facts.in_bounds(load):
            return load
        access = Access(load, TRUE, True, False)
        dimensions = range(len(load.indices)) if access.has_dimensions else None
        return Select(access.inside(dimensions), load, const(0, load.dtype))

    return load_rewriter(clipped)(condition)
