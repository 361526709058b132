"""A target's passes, run only to see what they do."""

import warnings
from dataclasses import dataclass

from treadle.errors import TreadleError, TreadleWarning
from treadle.ir.stmt import Function
from treadle.passes import pipeline
from treadle.passes.remarks import Remark, collecting_remarks
from treadle.target import Gpu, Processor


@dataclass(frozen=True)
class Rehearsal:
    # The title of each pass that finished, and the function that it left.
    steps: list[tuple[str, Function]]
    remarks: list[Remark]
    # What stopped the next pass.
    refusal: TreadleError | None = None
    # The function with its barriers, while its accesses still have dimensions.
    arranged: Function | None = None

    @property
    def final(self) -> Function | None:
        return self.steps[-1][1] if self.refusal is None else None


def rehearse(function: Function, machine: Processor | Gpu) -> Rehearsal:
    steps: list[tuple[str, Function]] = []

    def observe(title: str, result: Function) -> None:
        steps.append((title, result))

    # The warnings are for the build to give.
    with (
        warnings.catch_warnings(action="ignore", category=TreadleWarning),
        collecting_remarks() as remarks,
    ):
        try:
            if isinstance(machine, Gpu):
                arranged = pipeline.arrange_for_gpu(function, machine, observe)
                pipeline.finish_for_gpu(arranged, machine, observe)
            else:
                arranged = pipeline.arrange_for_cpu(function, machine.vector_bytes, observe)
                pipeline.finish_for_cpu(arranged, machine.vector_bytes, observe)
        except TreadleError as refusal:
            return Rehearsal(steps, remarks, refusal)
    return Rehearsal(steps, remarks, arranged=arranged)
