"""The stages that `cache_rows` makes: which of them are stored, and what kind each is."""

from collections.abc import Sequence

from treadle.autoscheduler import costs
from treadle.ir.expr import Expr, IntImm, Load, Var
from treadle.ir.walk import loads
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import root_ranges


def stored_copies(
    schedule: Schedule, copies: Sequence[Stage], host: Stage, spare: float
) -> dict[Stage, list[Stage]]:
    """Inline those that are used once, or take at most `spare` operations.

    Gives the others, consumers first, each with the stored stages that read it.
    """
    stored: dict[Stage, list[Stage]] = {}
    computing = {host: [host]}
    for stage in reversed(copies):
        readers = schedule.graph.readers(stage)
        users = list(dict.fromkeys(user for each in readers for user in computing[each]))
        cost = costs.operation_count(stage.op.body) + len(loads(stage.op.body)) - 1
        # A product would compute each element once for each of its columns.
        is_repeated = any(_loop_count(each) > _loop_count(stage) for each in users)
        is_cheap = cost <= 0 or (not is_repeated and (len(users) == 1 or cost <= spare))
        if stage.op.reduction is None and is_cheap and not is_pack(stage, copies):
            stage.compute_inline()
            computing[stage] = users
        else:
            computing[stage], stored[stage] = [stage], users
    return stored


def _is_one(size: Expr) -> bool:
    return isinstance(size, IntImm) and size.value == 1


def _loop_count(stage: Stage) -> int:
    return sum(not _is_one(each.extent) for each in root_ranges(stage.op).values())


def is_pack(stage: Stage, copies: Sequence[Stage]) -> bool:
    """Whether it only puts a block of an input along the lanes."""
    inner = {each.origin_op for each in copies}
    return isinstance(stage.op.body[0], Load) and stage.op.input_tensors[0].op not in inner


def bound_variables(stage: Stage) -> set[Var]:
    spans = root_ranges(stage.op).values()
    return {var for each in spans for var in each.min.variables | each.extent.variables}


def shared_axis(stage: Stage) -> IterVar | None:
    """Of a product: an axis that only the broadcast operand uses, so that a tile shares vectors."""
    if stage.op.reduction is None or stage.op.num_outputs > 1:
        return None
    (*axes, lane), reads = stage.op.axis, loads(stage.op.reduction.source)
    vectors = {var for each in reads if lane.var in each.variables for var in each.variables}
    scalars = {var for each in reads for var in each.variables} - vectors - bound_variables(stage)
    found = [
        e for e, n in zip(axes, stage.op.shape, strict=False) if e.var in scalars and not _is_one(n)
    ]
    return found[-1] if found else None
