"""Solve the loops of a scatter's scattered axes, so that it visits each term once.

Those loops sink to the inside of the nest. There `for r: if index == r: update` becomes
`if index is in the range of r: update`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import UINT64
from treadle.ir.expr import TRUE, ZERO, Binary, Cast, Expr, Op, Var, index_constant
from treadle.ir.ops import conjuncts, const
from treadle.ir.stmt import NOTHING, Check, Complaint, For, If, LoopKind, Stmt, block
from treadle.ir.walk import substitute_in, substitution
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.stages import LoweredStage
from treadle.passes.checks.accesses import in_range
from treadle.passes.checks.overflow import Magnitudes
from treadle.passes.reasons import Reason
from treadle.schedule.relations import leaves_under
from treadle.tensor.axis import IterVar
from treadle.tensor.scatter import Equality, Scatter, as_scatter, can_be_atomic, marked_equality

Rewrite = Callable[[Expr], Expr]

_SOLVED = "the index must be among the elements that this loop computes"
# Beyond any tensor's size.
_FARTHEST = 1 << 60


def arrange_scatters(stages: Sequence[LoweredStage], on_gpu: bool) -> None:
    """Give each scatter its final formula and loop order."""
    for stage in stages:
        if (found := as_scatter(stage.op)) is not None:
            guests = [e for e in stages if e.attach_point and e.attach_point.host is stage]
            _arrange(stage, found, guests, on_gpu)


def _arrange(stage: LoweredStage, found: Scatter, guests: list[LoweredStage], on_gpu: bool) -> None:
    plan = stage.plan
    if stage.is_tensorized and found.is_checked:
        raise ScheduleError(
            f"{stage.name} cannot be tensorized: it is a scatter",
            source=stage.op.source,
            hint="vectorize an axis that it keeps",
        )
    across = [e for loop in plan.leaves if loop.reduces and (e := plan.options_of(loop).launched)]
    # Threads within a block can also merge their own totals, as for any reduction.
    is_own_kernel = found.is_checked and stage.at_root and can_be_atomic(stage.op)
    is_mixed = any(loop.is_mixed and plan.options_of(loop).launched for loop in plan.leaves)
    stage.is_atomic = is_mixed or any(thread.is_block or is_own_kernel for thread in across)
    is_plain = stage.is_tensorized or bool(across) or (on_gpu and not found.is_checked)
    hosts = {e: plan.leaves[e.attach_point.position] for e in guests if e.attach_point}
    pinned = [*hosts.values(), *(each.axis for each in plan.prefetches)]
    sunk = {} if is_plain and not stage.is_atomic else _sinking(stage, found, pinned)
    if sunk or found.is_checked or stage.is_atomic:
        stage.op = stage.op.with_body(found.reduction.outputs())
    plan.leaves = [*(loop for loop in plan.leaves if loop not in sunk), *sunk]
    stage.solved_loops = len(sunk)
    for guest, loop in hosts.items():
        assert guest.attach_point is not None
        position = next(at for at, each in enumerate(plan.leaves) if each is loop)
        guest.attach_point = replace(guest.attach_point, position=position)


def _sinking(stage: LoweredStage, found: Scatter, pinned: list[IterVar]) -> dict[IterVar, None]:
    """The loops to solve. Once a piece of an axis is inside the reduction, the outer ones stay."""
    plan, op = stage.plan, stage.op
    under = leaves_under(plan.relations, plan.leaves)
    fixed = {loop for axis in pinned for loop in under.get(axis, ())}
    fixed |= {
        e for axis in op.axis + op.reduce_axis if axis not in found.solved for e in under[axis]
    }
    first = next(at for at, loop in enumerate(plan.leaves) if loop.reduces)
    inside, chosen = set(plan.leaves[first:]), set()
    for axis in found.solved:
        free = {e for e in under[axis] - fixed if plan.options_of(e).thread is None}
        serial = {e for e in free if plan.options_of(e).kind is not LoopKind.PARALLEL}
        chosen |= free & inside or serial
    return dict.fromkeys(loop for loop in plan.leaves if loop in chosen)


def solver_of(
    nest: Nest, attached: Mapping[tuple[Nest | None, int], Collection[object]], in_buffers: Rewrite
) -> "Solver | None":
    if nest.reduction is None or not any(map(marked_equality, conjuncts(nest.reduction.condition))):
        return None
    levels = [at for at in range(len(nest.loops) + 1) if attached.get((nest, at))]
    return Solver(nest, max(levels, default=0), in_buffers)


class Solver:
    """A scatter's conditions and checks, by loop level, and the values of its solved loops."""

    def __init__(self, nest: Nest, producers_level: int, in_buffers: Rewrite) -> None:
        assert nest.reduction is not None
        self._nest, self._in_buffers = nest, in_buffers
        self.depth = len(nest.loops) - nest.stage.solved_loops
        leaves = [loop.axis for loop in nest.loops[self.depth :]]
        self.expand, self.loops = nest.running(leaves)
        self._levels = {loop.var: at for at, loop in enumerate(nest.loops[: self.depth], 1)}
        self._levels |= {loop.var: self.depth + 1 for loop in self.loops}
        self._values: dict[Var, Expr] = {}
        self._steps: dict[int, list[If | Check]] = defaultdict(list)
        self._level = nest.init_level
        own = {loop.var for loop in self.loops}
        ends = [test for _, test in nest.tail_guards(leaves)]
        ends += [self.expand(test) for test, _ in nest.edges]
        self._ends = [test for test in ends if not own.isdisjoint(test.variables)]
        # An index is read only where there is a term, and after the stages that compute it.
        innermost = max(at for at, loop in enumerate(nest.loops, 1) if loop.axis.reduces)
        for test in conjuncts(nest.reduction.condition):
            found = marked_equality(self.expand(test))
            if found or test.has_loads:
                self._level = max(self._level, innermost, producers_level)
            if found:
                self._solve(found)
                continue
            if not own.isdisjoint(self.expand(test).variables):
                self._place_ends()
            self._require(self.expand(test), "the reduction has no term here")
        self._place_ends()

    def _place_ends(self) -> None:
        for test in self._ends:
            self._require(test, _SOLVED)
        self._ends = []

    def _placed(self, expr: Expr) -> Expr:
        """`expr` without solved loops. The next step goes where it can be evaluated."""
        expr = substitution(self._values)(expr)
        self._level = max([self._level, *(self._levels.get(var, 0) for var in expr.variables)])
        return expr

    def _require(self, test: Expr, why: str) -> None:
        test = self._in_buffers(self._placed(test))
        self._steps[self._level].append(If(test, NOTHING, reason=Reason(why, self._nest.stage)))

    def _solve(self, found: Equality) -> None:
        index, facts = self._placed(found.index), self._nest.facts_at(self.depth)
        if found.size is not None and simplify(in_range(index, found.size), facts) is not TRUE:
            self._steps[self._level].append(self._check(index, found.size))
        if Magnitudes({}, lambda node: isinstance(node, Var)).may_overflow(index):
            # The passes rearrange the tests below as if they could not wrap.
            shifted = Cast(UINT64, Binary(Op.ADD, index, index_constant(_FARTHEST)))
            self._require(Binary(Op.LT, shifted, const(2 * _FARTHEST, UINT64)), _SOLVED)
        position = linear(substitution(self._values)(found.position), facts)
        digits = list(self._digits(position, index))
        for loop, _ in digits:
            position = position.without(loop.var)
        rest = Binary(Op.SUB, index, position.expr())
        for loop, scale in reversed(digits):
            step = index_constant(scale)
            value = rest if scale == 1 else Binary(Op.FLOORDIV, rest, step)
            self._require(Binary(Op.GE, value, ZERO), _SOLVED)
            self._require(Binary(Op.LT, value, loop.extent), _SOLVED)
            self._values[loop.var], rest = value, Binary(Op.FLOORMOD, rest, step)
        if not digits or digits[0][1] != 1:
            self._require(Binary(Op.EQ, rest, ZERO), _SOLVED)

    def _digits(self, position: Linear, index: Expr) -> Iterator[tuple[Loop, int]]:
        """Loops that are digits of the position, lowest first, each with its place value."""
        used = {var for e in self._steps[self.depth + 1] for var in e.condition.variables}
        used |= index.variables.union(*(value.variables for value in self._values.values()))
        loops = [e for e in self.loops if position.terms.get(e.var, 0) > 0 and e.var not in used]
        span, facts = Linear.of(0), self._nest.facts_at(self.depth)
        for loop in sorted(loops, key=lambda loop: position.terms[loop.var]):
            scale = position.terms[loop.var]
            if not position.without(loop.var).mentions(loop.var) and facts.proves(
                -span + scale - 1
            ):
                span += (linear(loop.extent, facts) - 1) * scale
                yield loop, scale

    def _check(self, index: Expr, size: Expr) -> Check:
        op = self._nest.stage.op
        declared = op if op.origin is None else op.origin.op
        parts = (
            f"{declared.name} would be written at the index ",
            f" at {declared.source}, but that dimension has the size ",
            "",
        )
        hint = "fix the data that the index comes from, or clamp the index"
        test = self._in_buffers(in_range(index, size))
        values = self._in_buffers(index), size
        return Check(test, Complaint(parts, declared.source, hint), values)

    def _under(self, level: int, stmt: Stmt) -> Stmt:
        for step in reversed(self._steps[level]):
            stmt = replace(step, body=stmt) if isinstance(step, If) else block([step, stmt])
        return stmt

    def at(self, level: int, stmt: Stmt) -> Stmt:
        """`stmt` after what is tested inside `level` loops. At `depth`, it is the update."""
        if level == self.depth:
            values = {var: self._in_buffers(value) for var, value in self._values.items()}
            stmt = self._under(level + 1, substitute_in(stmt, values))
            for loop in reversed(self.loops):
                if loop.var not in values:
                    stmt = For(loop.var, self._in_buffers(loop.extent), stmt)
        return self._under(level, stmt)
