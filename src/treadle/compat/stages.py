"""TVM's attributes for inspecting axes and stages, such as `iter_type` and `all_iter_vars`."""

from dataclasses import dataclass
from typing import Any

from treadle import te
from treadle.compat.kinds import kind
from treadle.errors import ExpressionError
from treadle.ir.stmt import LoopKind
from treadle.schedule.plan import LoopOptions
from treadle.schedule.relations import Fuse, Split
from treadle.schedule.relations import UnitLoop as Singleton
from treadle.tensor import axis

__all__ = ["Fuse", "IterVar", "Singleton", "Split"]

_TYPES = {
    "DataPar": 0,
    "ThreadIndex": 1,
    "CommReduce": 2,
    "Unrolled": 5,
    "Vectorized": 6,
    "Parallelized": 7,
    "Tensorized": 8,
}
_MARKED = {
    LoopKind.UNROLLED: "Unrolled",
    LoopKind.VECTORIZED: "Vectorized",
    LoopKind.PARALLEL: "Parallelized",
}


def _iter_var(dom: Any, var: Any, iter_type: int, thread_tag: str = "") -> axis.IterVar:
    if not isinstance(var, str) or iter_type not in (_TYPES["ThreadIndex"], _TYPES["CommReduce"]):
        raise ExpressionError(
            "an IterVar can be made only from a name, and only for a thread or a reduction",
            hint="use te.thread_axis or te.reduce_axis; te.compute makes the other axes",
        )
    is_thread = iter_type == _TYPES["ThreadIndex"]
    return te.thread_axis(dom, thread_tag, var) if is_thread else te.reduce_axis(dom, var)


IterVar = kind("IterVar", _iter_var, axis.IterVar, **_TYPES)


def iter_type(loop: axis.IterVar) -> int:
    is_thread = axis.AxisKind.THREAD in loop.kind
    return _TYPES["CommReduce" if loop.reduces else "ThreadIndex" if is_thread else "DataPar"]


@dataclass(frozen=True, eq=False)
class IterVarAttr:
    iter_type: int
    bind_thread: axis.IterVar | None


def _attributes(options: LoopOptions) -> IterVarAttr:
    name = "Tensorized" if options.tensorization else _MARKED.get(options.kind, "DataPar")
    return IterVarAttr(_TYPES[name], options.thread)


def iter_var_attrs(stage: te.Stage) -> dict[axis.IterVar, IterVarAttr]:
    return {loop: _attributes(options) for loop, options in stage.plan.options.items()}


def all_iter_vars(stage: te.Stage) -> list[axis.IterVar]:
    """The operation's own axes, and all that have been made from them."""
    found = [*stage.op.axis, *stage.op.reduce_axis] if isinstance(stage.op, te.ComputeOp) else []
    for relation in stage.plan.relations:
        found += [each for each in vars(relation).values() if isinstance(each, axis.IterVar)]
    return list(dict.fromkeys([*found, *stage.plan.leaves]))


def is_output(stage: te.Stage) -> bool:
    return stage.origin_op in stage._graph.outputs


def attach_type(stage: te.Stage) -> int:
    """TVM's numbers for a stage at the root, an inlined one, and one inside a loop."""
    return 2 if stage.plan.inlined_at else 4 if stage.plan.attachment else 1


def attach_ivar(stage: te.Stage) -> axis.IterVar | None:
    return stage.plan.attachment.axis if stage.plan.attachment else None
