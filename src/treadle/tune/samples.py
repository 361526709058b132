"""Samples: the inputs and expected outputs that candidates are checked on, and the tolerances."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import nd
from treadle.errors import TuningError
from treadle.ir.expr import Binary, IntImm, Var
from treadle.ir.walk import post_order
from treadle.runtime.device import Device
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.reduction import Reduce
from treadle.tune.inputs import is_output

_TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# A sum that is added in order can lose most of its terms. Beyond this fraction of the exact answer,
# the candidate is of no use, however legal its schedule.
MOST_DRIFT = 0.1

# Arrays, by their positions among the arguments.
Outputs = dict[int, Any]


def signature(args: Sequence[Tensor | Var]) -> str:
    """Candidates of one signature run on the same arguments."""
    return str([(each.dtype, getattr(each, "shape", None), is_output(each)) for each in args])


def _operations(args: Sequence[Tensor | Var]) -> list[Operation]:
    return producers_first([each.op for each in args if isinstance(each, Tensor)])


def reductions(args: Sequence[Tensor | Var]) -> list[Reduce]:
    found = (op.reduction for op in _operations(args) if isinstance(op, ComputeOp))
    return [each for each in found if each is not None]


def always_terminates(args: Sequence[Tensor | Var]) -> bool:
    """Whether the program is only formulas, with no hand-written code and no external calls."""
    return all(
        isinstance(op, PlaceholderOp)
        or (isinstance(op, ComputeOp) and not any(each.has_calls for each in op.body))
        for op in _operations(args)
    )


def _narrowest(args: Sequence[Tensor | Var]) -> str | None:
    """The least precise float that the program computes in."""
    dtypes = set()
    for op in _operations(args):
        if isinstance(op, ComputeOp):
            dtypes |= {x.dtype.scalar for x in post_order(op.body) if isinstance(x, Binary)}
        if not isinstance(op, PlaceholderOp):
            dtypes |= {each.dtype.scalar for each in op.outputs}
    return max(dtypes & _TOLERANCES.keys(), key=_TOLERANCES.__getitem__, default=None)


def tolerance_of(args: Sequence[Tensor | Var]) -> float:
    return _TOLERANCES.get(_narrowest(args) or "", 0)


def tolerance_with_sums(args: Sequence[Tensor | Var]) -> float:
    """A tolerance that grows with the length of the sums, for when their error is not measured."""
    spacing = 2.0**-52 if _narrowest(args) == "float64" else 2.0**-23
    extents = ([span.extent for span in each.ranges] for each in reductions(args))
    counts = (math.prod(x.value for x in each if isinstance(x, IntImm)) for each in extents)
    terms = max(counts, default=1)
    # Once the accumulator dwarfs the terms, the errors of a plain sum all have one sign.
    drift = spacing * max(2 * math.sqrt(terms), terms / 32)
    return max(tolerance_of(args), min(drift, MOST_DRIFT))


def as_outputs(made: Any, args: Sequence[Tensor | Var], values: Sequence[Any]) -> Outputs:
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
    with np.errstate(over="ignore"):
        return {at: x.astype(values[at].dtype) for at, x in zip(places, arrays, strict=True)}


def wide(array: Any) -> Any:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def is_float(array: Any) -> bool:
    # NumPy does not count bfloat16 among its floats.
    return array.dtype.kind not in "biu"


def is_finite(array: Any) -> bool:
    return not is_float(array) or bool(np.isfinite(wide(array)).all())


@dataclass(frozen=True)
class Sample:
    signature: str
    arguments: list[Any]
    expected: Outputs
    rtol: float
    # Without one, it is `rtol` times an output's mean magnitude.
    atol: float | None


class DeviceArguments:
    """A sample's arguments, with its arrays on a device."""

    def __init__(self, values: Sequence[Any], device: Device) -> None:
        self._values, self.device = values, device
        self.arrays: list[Any] = [nd.array(x, device) if hasattr(x, "shape") else x for x in values]

    def reset(self) -> None:
        for array, value in zip(self.arrays, self._values, strict=True):
            if hasattr(value, "shape"):
                array.copyfrom(value)


def _magnitudes(array: Any) -> Any:
    return np.nan_to_num(np.abs(array), nan=0, posinf=0)


class Comparator:
    """Compares outputs with a sample's. `others` are answers that are right too.

    A float may be as far off as any of those, plus the tolerance. An integer must lie among them.
    """

    def __init__(self, sample: Sample, others: Sequence[Outputs] = ()) -> None:
        self._answers = {at: [x[at] for x in (sample.expected, *others)] for at in sample.expected}
        self._margins = {}
        for at, (array, *rest) in self._answers.items():
            if is_float(array):
                sizes = _magnitudes(wide(array))
                typical = sample.rtol * float(sizes.mean(dtype=np.float64)) if sizes.size else 0
                atol = typical if sample.atol is None else sample.atol
                with np.errstate(all="ignore"):
                    errors = [_magnitudes(wide(each) - wide(array)) for each in rest]
                self._margins[at] = sizes * sample.rtol + atol + np.max(errors or [0], axis=0)

    def _is_right(self, at: int, actual: Any) -> Any:
        answers = self._answers[at]
        if at not in self._margins:
            return (np.min(answers, axis=0) <= actual) & (actual <= np.max(answers, axis=0))
        actual = wide(actual)
        with np.errstate(all="ignore"):
            is_right = np.abs(actual - wide(answers[0])) <= self._margins[at]
        for answer in () if is_right.all() else map(wide, answers):
            is_right |= (actual == answer) | (np.isnan(actual) & np.isnan(answer))
        return is_right

    def fault(self, at: int, name: str, actual: Any) -> str | None:
        """How an output differs from what is expected, if it does."""
        if (is_right := np.asarray(self._is_right(at, actual))).all():
            return None
        first = np.unravel_index(np.argmin(is_right), is_right.shape)
        return (
            f"{name}{list(map(int, first))} is {actual[first]}, and should be "
            f"{self._answers[at][0][first]}; "
            f"{is_right.size - np.count_nonzero(is_right):,} of {is_right.size:,} elements differ"
        )
