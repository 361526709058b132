"""The result that every candidate must match, and how nearly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import te
from treadle.errors import TuningError
from treadle.ir.expr import Binary, IntImm, Var
from treadle.ir.walk import post_order
from treadle.schedule.schedule import Schedule
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tune.inputs import is_output

# For each float: the spacing at 1, and the least tolerance.
_PRECISIONS = {
    "float64": (2.0**-52, 1e-10),
    "float32": (2.0**-23, 1e-4),
    "float16": (2.0**-10, 1e-2),
    "bfloat16": (2.0**-7, 5e-2),
}
_MOST_TOLERANCE = 0.25


def signature(args: Sequence[Tensor | Var]) -> str:
    """Candidates of one signature run on the same arguments."""
    return str([(each.dtype, getattr(each, "shape", None), is_output(each)) for each in args])


def _operations(args: Sequence[Tensor | Var]) -> list[Operation]:
    return producers_first([each.op for each in args if isinstance(each, Tensor)])


def unscheduled(schedule: Schedule, args: Sequence[Tensor | Var]) -> Schedule:
    """The declared program. Only its outermost loops are shared out, which moves no operation."""
    declared = [schedule[x].origin_op for x in args if isinstance(x, Tensor) and is_output(x)]
    plain = te.create_schedule(declared or schedule.outputs)
    if always_ends(args):
        for stage in plain.stages:
            axes = [x for x in getattr(stage.op, "axis", ()) if x.dom.extent != 1]
            for axis in axes[:1]:
                stage.parallel(axis)
    return plain


def always_ends(args: Sequence[Tensor | Var]) -> bool:
    """Whether the program is formulas alone, with no code by hand and no calls."""
    return all(
        isinstance(op, PlaceholderOp)
        or (isinstance(op, ComputeOp) and not any(each.has_calls for each in op.body))
        for op in _operations(args)
    )


def tolerance_of(args: Sequence[Tensor | Var]) -> float:
    """A schedule may add in another order, so it grows with the length of the sums."""
    terms, dtypes = 1, set()
    for op in _operations(args):
        if isinstance(op, ComputeOp):
            extents = [each.dom.extent for each in op.reduce_axis if each.dom]
            terms = max(terms, math.prod(x.value for x in extents if isinstance(x, IntImm)))
            nodes = [x for x in post_order(op.body) if isinstance(x, Binary)]
            dtypes |= {str(each.dtype.scalar) for each in nodes}
        if not isinstance(op, PlaceholderOp):
            dtypes |= {str(each.dtype.scalar) for each in op.outputs}
    spacing, least = max((_PRECISIONS[x] for x in dtypes & _PRECISIONS.keys()), default=(0, 0))
    # Once a total dwarfs its terms, the errors of a plain sum all lean one way.
    return min(max(least, spacing * max(2 * math.sqrt(terms), terms / 32)), _MOST_TOLERANCE)


def as_outputs(made: Any, args: Sequence[Tensor | Var], values: Sequence[Any]) -> dict[int, Any]:
    """What the user's reference gave, by the position of each output."""
    places = [at for at, arg in enumerate(args) if is_output(arg)]
    is_listed = isinstance(made, tuple | list)
    arrays = [np.asarray(each) for each in (made if is_listed else [made])]
    wanted = [values[at].shape for at in places]
    if [each.shape for each in arrays] != wanted:
        raise TuningError(
            f"the reference gave the shapes {[each.shape for each in arrays]}, but the outputs "
            f"{', '.join(args[at].name for at in places)} have {wanted}"
        )
    return {at: x.astype(values[at].dtype) for at, x in zip(places, arrays, strict=True)}


def _wide(array: Any) -> Any:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def is_finite(array: Any) -> bool:
    return array.dtype.kind in "biu" or bool(np.isfinite(_wide(array)).all())


@dataclass(frozen=True)
class Sample:
    signature: str
    arguments: list[Any]
    # By position among the arguments.
    expected: dict[int, Any]
    rtol: float
    # Without one, it is `rtol` times an output's mean magnitude.
    atol: float | None


class Judge:
    def __init__(self, sample: Sample) -> None:
        self._expected, self._margins = sample.expected, {}
        for at, array in sample.expected.items():
            if array.dtype.kind not in "biu":
                sizes = np.nan_to_num(np.abs(_wide(array)), nan=0, posinf=0)
                typical = sample.rtol * float(sizes.mean(dtype=np.float64)) if sizes.size else 0
                atol = typical if sample.atol is None else sample.atol
                self._margins[at] = sizes * sample.rtol + atol

    def fault(self, at: int, name: str, actual: Any) -> str | None:
        """How an output differs from what is expected, if it does."""
        expected = self._expected[at]
        with np.errstate(all="ignore"):
            if at in self._margins:
                actual, expected = _wide(actual), _wide(expected)
                if (is_right := np.abs(actual - expected) <= self._margins[at]).all():
                    return None
                is_right |= (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            else:
                is_right = np.asarray(actual == expected)
        if is_right.all():
            return None
        first = np.unravel_index(np.argmin(is_right), is_right.shape)
        return (
            f"{name}{list(map(int, first))} is {actual[first]}, and should be {expected[first]}; "
            f"{is_right.size - np.count_nonzero(is_right):,} of {is_right.size:,} elements differ"
        )
