"""What the operators that the automatic scheduler serves have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.autoscheduler import autoschedule, plan_count
from treadle.ops.problems import Choices, Program
from treadle.ops.sizes import ceil_pow2

# Beyond this, a size no longer changes the best schedule.
_LARGE = 4096
# The arguments of a formula, and typical values of its symbolic sizes.
Formula = tuple[Sequence[Any], Mapping[Any, int]]


def typical(size: int) -> int:
    """The size that a kernel is planned for. Rounding lets shapes share kernels."""
    return min(ceil_pow2(size), _LARGE)


def scheduled(formula: Formula, target: str, rank: int) -> Program:
    return Program(*autoschedule(formula[0], target, sizes=formula[1], plan=rank))


def ranks(formula: Formula, target: str) -> Choices:
    return {"rank": range(plan_count(formula[0], target, sizes=formula[1]))}
