"""The operators under the automatic scheduler: their plans, and the sizes that those are for."""

from dataclasses import dataclass, replace
from typing import Any

from treadle.autoscheduler import autoschedule, plan_count
from treadle.ops.kernel_formulas import FORMULAS, Formula
from treadle.ops.problems import Choices, Conv2d, Matmul, Program, Sparse
from treadle.ops.sizes import ceil_divide, ceil_pow2
from treadle.target import Target

# Beyond this, a size no longer changes the best schedule.
_LARGE = 4096
_TYPICAL_BATCH = 8
_LEAST_EXACT_FLOP = 1 << 21
# The sizes that a kernel takes at run time, and those of them that a first call compiles in.
_SIZES = {
    "matmul": (("batch",), ("rows", "depth", "columns")),
    "softmax": (("rows",), ("length", "inner")),
    "layer_norm": (("rows",), ("length",)),
}


@dataclass(frozen=True)
class Plan:
    name: str
    # With typical sizes. A size of 1 is compiled in.
    problem: Any
    target: str
    # Among the scheduler's plans.
    rank: int = 0
    # Whether the sizes of one matrix, or of one row, are compiled in.
    is_exact: bool = False


# The first problem that a call has had under each plan.
_firsts: dict[Plan, Any] = {}


def _typical(size: int) -> int:
    """The size that a kernel is planned for. Rounding lets shapes share kernels."""
    return min(ceil_pow2(size), _LARGE)


def _formula(plan: Plan) -> Formula:
    return FORMULAS[plan.name](plan.problem, plan.is_exact)


@dataclass(frozen=True)
class Schedules:
    """It has the functions of a module in `ops.cpu`."""

    name: str

    def plan(self, problem: Any, target: Target) -> Plan:
        sizes: dict[str, Any]
        if isinstance(problem, Conv2d):
            sizes = {"batch": 1 if problem.batch == 1 else _TYPICAL_BATCH}
        elif isinstance(problem, Sparse):
            # This many rows bound the steps of a binary search.
            bits = min(8 * ceil_divide(max(problem.rows.bit_length(), 16), 8), 31)
            sizes = {"rows": 1 << bits, "count": _LARGE, "entries": _LARGE**2}
        else:
            sizes = {e: _typical(getattr(problem, e)) for each in _SIZES[self.name] for e in each}
        if isinstance(problem, Matmul):
            sizes["stack"] = tuple(map(_typical, problem.stack))
        return Plan(self.name, replace(problem, **sizes), str(target))

    def for_call(self, plan: Plan, problem: Any) -> Plan:
        """As in `jit`, sizes start as constants, and become symbolic when they change."""
        is_large = self.name in _SIZES and problem.flop >= _LEAST_EXACT_FLOP
        if plan.rank or not is_large or _firsts.setdefault(plan, problem) != problem:
            return plan
        sizes = {each: getattr(problem, each) for each in _SIZES[self.name][1]}
        return replace(plan, problem=replace(plan.problem, **sizes), is_exact=True)

    def choices(self, problem: Any, target: Target) -> Choices:
        args, sizes = _formula(self.plan(problem, target))
        return {"rank": range(plan_count(args, target, sizes=sizes))}

    @staticmethod
    def program(plan: Plan) -> Program:
        args, sizes = _formula(plan)
        return Program(*autoschedule(args, plan.target, sizes=sizes, plan=plan.rank))
