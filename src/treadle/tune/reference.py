"""Computing the reference outputs that a program's candidates are checked against."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treadle import te
from treadle.errors import TreadleError, TuningError
from treadle.ir.expr import Var
from treadle.ir.walk import deep_recursion
from treadle.runtime.device import Device, cpu
from treadle.runtime.module import Module
from treadle.tensor.operation import Tensor
from treadle.tune import samples
from treadle.tune.inputs import is_output
from treadle.tune.job import Job
from treadle.tune.samples import Comparator, DeviceArguments, Outputs, Sample
from treadle.tune.task import Program
from treadle.tune.timing import one_call
from treadle.tune.variants import Variant, variant_of

Arguments = Sequence[Tensor | Var]


class UserReference:
    """The template's own `reference=`."""

    def __init__(self, job: Job, program: Program) -> None:
        self._task, self._args = job.task, program[1]
        self.tolerance = samples.tolerance_with_sums(self._args)

    def expected(self, values: Sequence[Any]) -> Outputs:
        return self._answer(values, lambda array: array.copy())

    def _answer(self, values: Sequence[Any], copied: Callable[[Any], Any]) -> Outputs:
        task, reference = self._task, self._task.template.reference
        inputs = [x for arg, x in zip(self._args, values, strict=True) if not is_output(arg)]
        assert reference is not None
        try:
            made = reference([copied(x) if hasattr(x, "shape") else x for x in inputs], *task.args)
            return samples.as_outputs(made, self._args, values)
        except Exception as error:
            reason = error.message if isinstance(error, TreadleError) else repr(error)
            raise TuningError(f"the reference of {task.name} failed: {reason}") from None

    def lenient_comparator(self, sample: Sample) -> Comparator:
        """On narrow floats the reference may round worse than a kernel, so it is given float64."""

        def widened(array: Any) -> Any:
            return array.astype(np.float64 if samples.is_float(array) else array.dtype)

        with contextlib.suppress(TuningError):
            exact = self._answer(sample.arguments, widened)
            return Comparator(replace(sample, expected=exact), [sample.expected])
        return Comparator(sample)


class CompiledReference:
    """The unscheduled program in float64. `on_device` builds one that has no form for the CPU."""

    def __init__(self, job: Job, program: Program, on_device: Callable[[], Module]) -> None:
        self._job, self._program, self._on_device = job, program, on_device
        schedule, args = program
        self._declared = [schedule.graph.canonical(x) if is_output(x) else x for x in args]
        self.tolerance = samples.tolerance_of(args)

    def _built(self, args: Arguments) -> Module:
        outputs = [x.op for x in args if isinstance(x, Tensor) and is_output(x)]
        schedule = te.create_schedule(outputs or self._program[0].outputs)
        # Only the outermost loops run in parallel, which reorders no arithmetic.
        for stage in schedule.stages if samples.always_terminates(args) else ():
            for axis in [x for x in getattr(stage.op, "axis", ()) if x.dom.extent != 1][:1]:
                stage.parallel(axis)
        # Even if candidates are built without checks, this run must show that the inputs are valid.
        builder = copy.copy(self._job.builder)
        builder.build_kwargs = builder.build_kwargs | {"verify": True}
        return builder.build((schedule, list(args)), "llvm")

    def _run(
        self, module: Module, args: Arguments, values: Sequence[Any], device: Device
    ) -> Outputs:
        """The outputs, rounded to their declared dtypes."""
        pairs = zip(args, values, strict=True)
        placed = DeviceArguments(
            [x.astype(arg.dtype.numpy) if is_output(arg) else x for arg, x in pairs], device
        )
        one_call(module, device, placed.arrays)
        places = [at for at, arg in enumerate(args) if is_output(arg)]
        with np.errstate(over="ignore"):
            return {at: placed.arrays[at].numpy().astype(values[at].dtype) for at in places}

    def _variant(self, variant: Variant, values: Sequence[Any]) -> Outputs | None:
        with contextlib.suppress(TreadleError):
            with deep_recursion():
                args = variant_of(self._declared, variant)
            return self._run(self._built(args), args, values, cpu())
        return None

    def _as_declared(self, values: Sequence[Any]) -> Outputs:
        try:
            module, device = self._built(self._declared), cpu()
        except TreadleError:
            # Such as a kernel that is written by hand for a GPU.
            module, device = self._on_device(), self._job.device or cpu()
        return self._run(module, self._declared, values, device)

    def expected(self, values: Sequence[Any]) -> Outputs:
        # If the float64 copy fails, the declared program either works or gives a clearer error.
        return self._variant(Variant.EXACT, values) or self._as_declared(values)

    def lenient_comparator(self, sample: Sample) -> Comparator:
        """Also accepts any answer that is within the measured rounding error of the exact one."""
        values, others = sample.arguments, []
        with contextlib.suppress(TreadleError):
            others.append(self._as_declared(values))
        # A tolerance that the user has set is all that is allowed for sums.
        runner = self._job.runner
        if (runner is None or runner.rtol is None) and samples.reductions(self._declared):
            others += filter(
                None, (self._variant(x, values) for x in (Variant.ABOVE, Variant.BELOW))
            )
            if in_order := self._variant(Variant.IN_ORDER, values):
                others.append({at: _drifted(sample.expected[at], x) for at, x in in_order.items()})
        return Comparator(sample, others)


def _drifted(exact: Any, in_order: Any) -> Any:
    """Twice the error of the sequential sum, since other orders are biased the same way."""
    if not samples.is_float(exact):
        return in_order
    exact, in_order = samples.wide(exact), samples.wide(in_order)
    with np.errstate(all="ignore"):
        most = samples.MOST_DRIFT * np.abs(exact)
        return exact + np.clip(2 * (in_order - exact), -most, most)
