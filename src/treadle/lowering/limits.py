"""Limits on a loop nest's depth and splits, past which lowering would take too long."""

from collections.abc import Sequence

from treadle.errors import LimitError
from treadle.ir.expr import ONE, Expr
from treadle.lowering.stages import LoweredStage
from treadle.schedule.relations import Fuse, Split, ends
from treadle.tensor.axis import IterVar

MAX_NESTED_LOOPS = 2048
MAX_LOOPS_PER_AXIS = 48
MAX_RESPLITS = 12


def check_nesting(stages: Sequence[LoweredStage]) -> None:
    """`stages` lists producers first."""
    around: dict[LoweredStage, int] = {}
    for stage in reversed(stages):
        if (attach_point := stage.attach_point) is None:
            continue
        around[stage] = around.get(attach_point.host, 0) + attach_point.position + 1
        if around[stage] + len(stage.plan.leaves) > MAX_NESTED_LOOPS:
            raise LimitError(
                f"computing {stage.name} inside {attach_point.host.name} nests more than "
                f"{MAX_NESTED_LOOPS:,} loops",
                source=attach_point.source,
                hint="attach the stages to one loop of their last consumer, or use compute_inline "
                "or compute_root for some",
            )


def check_pieces(stage: LoweredStage, axis: IterVar, extents: Sequence[Expr]) -> None:
    """`extents` are those of the loops that `axis` was split into. An extent of 1 is free."""
    count = sum(extent is not ONE for extent in extents)
    if count > MAX_LOOPS_PER_AXIS:
        raise LimitError(
            f"{axis.name} of {stage.name} is split into {count} loops, and the limit is "
            f"{MAX_LOOPS_PER_AXIS}",
            source=stage.plan.last_split,
            hint="split it fewer times, by larger factors",
        )


def check_resplits(stage: LoweredStage) -> None:
    """Each split of a fused loop nests the indices in one more division."""
    # For each axis: how often it comes from a split of a fused loop, and whether it is one.
    history: dict[IterVar, tuple[int, bool]] = {}
    parents: dict[tuple[IterVar, ...], IterVar] = {}
    for relation in stage.plan.relations:
        consumed, made = ends(relation)
        count, is_fused = max([history.get(e, (0, False)) for e in consumed], default=(0, False))
        if isinstance(relation, Split):
            parents[made] = relation.parent
            count, is_fused = count + is_fused, False
        elif consumed in parents:
            # Fusing the two loops of a split, in their order, undoes it.
            count, is_fused = history.get(parents[consumed], (0, False))
        elif isinstance(relation, Fuse):
            is_fused = True
        if count > MAX_RESPLITS:
            raise LimitError(
                f"a loop of {stage.name} is fused and split again more than {MAX_RESPLITS} times",
                source=stage.plan.last_split,
                hint="split and reorder the loops first, and fuse them last",
            )
        history |= dict.fromkeys(made, (count, is_fused))
