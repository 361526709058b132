"""Choosing the one thread that stores an element, among those that could."""

import math
from collections.abc import Collection, Mapping

import numpy as np

from treadle.arith.evaluate import evaluate
from treadle.errors import ScheduleError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Op, Var, index_constant
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Thread
from treadle.ir.stmt import For, If, LoopKind, Stmt
from treadle.lowering.nest import Nest
from treadle.tensor.axis import ThreadVar

# No block is longer along any axis.
_LONGEST_AXIS = 1024


def on_one_thread(stmt: Stmt, axes: Collection[Thread], chosen: Mapping[Thread, int]) -> Stmt:
    """`stmt`, run by one thread along each of `axes`: the chosen one, or else the first."""
    for axis in (*THREAD_AXES, *BLOCK_AXES):
        if axis in axes:
            var, index = Var(str(axis), INDEX), chosen.get(axis, 0)
            body = If(Binary(Op.GE, var, index_constant(index)), stmt) if index else stmt
            stmt = For(var, index_constant(index + 1), body, LoopKind.BOUND, axis)
    return stmt


def chosen_writer(nest: Nest, lengths: Mapping[Thread, int]) -> dict[Thread, int]:
    """The first thread that the stage's store predicate admits. `lengths` are the block's."""
    predicate = nest.unit.plan.store_predicate
    if predicate is None:
        return {}
    condition = predicate.condition
    own: dict[Var, Thread | None] = {loop.axis.var: loop.thread for loop in nest.loops}
    start = f"the store predicate {condition} would leave elements of {nest.unit.name} unwritten"
    hint = "name a thread along an axis that shares out no elements, as in tx.var.equal(0)"
    axes: dict[int, Thread] = {}
    for var in sorted(condition.variables, key=lambda var: var.serial):
        axis = var.thread if isinstance(var, ThreadVar) else own.get(var)
        if axis not in THREAD_AXES:
            reason = f"{var.name} is not a threadIdx axis"
            raise ScheduleError(f"{start}: {reason}", source=predicate.source, hint=hint)
        axes[var.serial] = axis
    if condition.has_loads:
        raise ScheduleError(f"{start}: it reads memory", source=predicate.source, hint=hint)
    shape = [min(lengths.get(axis, 1), _LONGEST_AXIS) for axis in THREAD_AXES]
    if math.prod(shape) > _LONGEST_AXIS:
        return {}  # The launch is refused.
    grid = dict(zip(THREAD_AXES, np.indices(shape), strict=True))
    (holds,) = evaluate([condition], lambda var: grid[axes[var.serial]])
    sharing = tuple(at for at, axis in enumerate(THREAD_AXES) if axis in nest.launched(False))
    admitted = np.argwhere(np.broadcast_to(holds, shape).all(sharing, keepdims=True))
    if not len(admitted):
        reason = "some have no thread that meets it"
        raise ScheduleError(f"{start}: {reason}", source=predicate.source, hint=hint)
    return dict(zip(THREAD_AXES, map(int, admitted[0]), strict=True))
