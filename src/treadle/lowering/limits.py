"""Limits on the shape of a loop nest, past which the time to lower it would grow too fast."""

from collections.abc import Mapping, Sequence

from treadle.errors import LimitError
from treadle.ir.expr import ONE, Expr
from treadle.lowering.units import Unit
from treadle.tensor.axis import IterVar

MAX_NESTED_LOOPS = 2048
MAX_LOOPS_PER_AXIS = 48


def check_nesting(units: Sequence[Unit]) -> None:
    """`units` lists producers first."""
    around: dict[Unit, int] = {}
    for unit in reversed(units):
        site = unit.site
        around[unit] = 0 if site is None else around.get(site.host, 0) + site.position + 1
        if site is not None and around[unit] + len(unit.plan.leaves) > MAX_NESTED_LOOPS:
            raise LimitError(
                f"computing {unit.name} inside {site.host.name} nests more than "
                f"{MAX_NESTED_LOOPS:,} loops",
                source=site.source,
                hint="attach the stages to one loop of their last consumer, or use compute_inline "
                "or compute_root for some",
            )


def check_pieces(unit: Unit, axis: IterVar, extents: Mapping[IterVar, Expr]) -> None:
    """`extents` has the loops that `axis` was split into. Those of one step cost nothing."""
    count = sum(extent is not ONE for extent in extents.values())
    if count > MAX_LOOPS_PER_AXIS:
        raise LimitError(
            f"{axis.name} of {unit.name} is split into {count} loops, and the limit is "
            f"{MAX_LOOPS_PER_AXIS}",
            source=unit.plan.last_split,
            hint="split it fewer times, by larger factors",
        )
