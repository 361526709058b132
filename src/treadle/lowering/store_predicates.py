"""Store predicates: choose the one thread that stores an element that several threads hold."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from treadle.arith.evaluate import evaluate
from treadle.arith.facts import Facts
from treadle.arith.indexing import with_indices
from treadle.arith.simplify import simplify
from treadle.errors import ScheduleError, warn
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, ZERO, Binary, Expr, IntImm, Op, Var, index_constant
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Thread
from treadle.ir.ops import conjunction, conjuncts
from treadle.ir.stmt import For, LoopKind, Stmt, guarded
from treadle.lowering.nest import Nest
from treadle.lowering.placement import enclosing, thread_loops
from treadle.schedule.plan import StorePredicate
from treadle.tensor.axis import AxisVar, IterVar, ThreadVar
from treadle.tensor.indexed import axis_binding, variable_binding

# No block is longer along any axis.
_LONGEST_AXIS = 1024


def on_one_thread(stmt: Stmt, axes: Collection[Thread], chosen: Mapping[Thread, int]) -> Stmt:
    """`stmt`, run by one thread along each of `axes`: the chosen one, or else the first."""
    for axis in (*THREAD_AXES, *BLOCK_AXES):
        if axis in axes:
            var, index = Var(str(axis), INDEX), chosen.get(axis, 0)
            is_chosen = [Binary(Op.GE, var, index_constant(index))] if index else []
            body = guarded(is_chosen, stmt, f"the store predicate chooses this thread along {axis}")
            stmt = For(var, index_constant(index + 1), body, LoopKind.BOUND, axis)
    return stmt


def storing_thread(nest: Nest, lengths: Mapping[Thread, int]) -> dict[Thread, int]:
    """The first thread that the stage's store predicate admits. `lengths` are the block's."""
    predicate = nest.stage.plan.store_predicate
    if predicate is None:
        return {}
    own: dict[Var, Thread | None] = {loop.axis.var: loop.thread for loop in nest.loops}
    spare = set(THREAD_AXES) - nest.launched(reduces=False)

    def axis_of(var: Var) -> Thread | None:
        return var.thread if isinstance(var, ThreadVar) else own.get(var)

    choices = []
    for part in conjuncts(predicate.condition):
        axes = [axis_of(var) for var in part.variables if isinstance(var, AxisVar)]
        if not part.has_loads and axes and spare.issuperset(axes):
            # With a symbolic size it still only picks among threads that agree.
            choices += [part] if len(axes) == len(part.variables) else []
        else:
            _check_holds(part, nest, predicate)
    shape = [min(lengths.get(axis, 1), _LONGEST_AXIS) for axis in THREAD_AXES]
    if math.prod(shape) > _LONGEST_AXIS:
        return {}  # The launch is refused.
    grid = dict(zip(THREAD_AXES, np.indices(shape), strict=True))
    indices = {var.serial: grid[a] for e in choices for var in e.variables if (a := axis_of(var))}
    (holds,) = evaluate([conjunction(choices)], lambda var: indices[var.serial])
    admitted = np.argwhere(np.broadcast_to(holds, shape))
    if len(admitted):
        return dict(zip(THREAD_AXES, map(int, admitted[0]), strict=True))
    if any(e.thread in spare and not isinstance(e.extent, IntImm) for e in nest.loops):
        return {}
    raise _refusal(nest, predicate, "no thread meets it")


def _check_holds(part: Expr, nest: Nest, predicate: StorePredicate) -> None:
    """A part that mentions the element must only repeat the stage's own guards."""
    values: dict[IterVar, Expr] = {}
    for outer, depth in reversed(list(enclosing(nest, len(nest.loops)))):
        values |= outer.fixed_axes(depth)
    bound = {loop.thread: loop.var for loop in reversed(thread_loops(nest, len(nest.loops)))}
    threads: dict[Var, Expr] = {
        var: bound.get(var.thread, ZERO) for var in part.variables if isinstance(var, ThreadVar)
    }
    facts = nest.facts_at(len(nest.loops))
    tails = [guard for axis, guard in nest.tail_guards() if not axis.reduces]
    for guard in (*tails, *map(nest.expand, nest.domain_guards)):
        facts = facts.assuming(simplify(guard, facts))
    typed = with_indices(part, set(part.variables), Facts())
    left = simplify(axis_binding(values)(variable_binding(threads)(typed)), facts)
    if left is TRUE:
        return
    if not left.has_loads and all(map(facts.depth, left.variables)):
        raise _refusal(nest, predicate, f"{part} is false for some")
    warn(
        f"{part} is ignored in the store predicate: every element of {nest.stage.name} is written",
        source=predicate.source,
        hint="to write a value only under a condition, use te.if_then_else in the formula",
    )


def _refusal(nest: Nest, predicate: StorePredicate, reason: str) -> ScheduleError:
    return ScheduleError(
        f"the store predicate {predicate.condition} would leave elements of {nest.stage.name} "
        f"unwritten: {reason}",
        source=predicate.source,
        hint="name a thread along an axis that no spatial loop is bound to, as in tx.var.equal(0)",
    )
