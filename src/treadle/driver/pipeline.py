"""From a lowered function to the input of a code generator: passes, proof and checks."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

from treadle.driver.safety import verify_and_instrument, without_warp_registers
from treadle.errors import TreadleError, TreadleWarning
from treadle.ir.stmt import Function
from treadle.lowering.externs import binds_threads
from treadle.passes.pipeline import Machine, Observer, PortableC, arrange, finish
from treadle.passes.remarks import Remark, collecting_remarks
from treadle.passes.strided_arguments import with_strides
from treadle.runtime.device import default_arch
from treadle.target import Target
from treadle.target.gpu import Gpu

_VERIFYING = "verifying"


class ResolvedTarget(NamedTuple):
    target: Target
    machine: Machine


def resolve_target(
    given: str | Target | None, function: Function | None = None, host: str | Target | None = None
) -> ResolvedTarget:
    """The given target, or the current one, or else "cuda" if `function` binds threads, or "llvm".

    A CUDA target that names no architecture describes the first GPU of this machine.
    """
    default = "cuda" if function is not None and binds_threads(function.body) else "llvm"
    target = Target(given or Target.current() or default, host)
    if target.kind.name == "cuda" and "arch" not in target.attrs:
        return ResolvedTarget(target, Target(f"{target} -arch={default_arch()}").machine)
    return ResolvedTarget(target, target.machine)


def run_pipeline(
    lowered: Function,
    machine: Machine,
    verifies: bool = True,
    checked: bool = False,
    observe: Observer | None = None,
) -> Function:
    # An access can be checked only while its buffer is in memory.
    checkable = without_warp_registers(lowered, machine) if checked else machine
    arranged = arrange(lowered, checkable, observe)
    instrumented = verify_and_instrument(arranged, lowered, checkable, verifies, checked)
    if observe is not None:
        observe(_VERIFYING, instrumented)
    # The tables of a checked build, and C text, are laid out for compact arguments.
    if not checked and not isinstance(machine, PortableC):
        instrumented = with_strides(instrumented, isinstance(machine, Gpu))
    return finish(instrumented, machine, observe)


@dataclass(frozen=True)
class PassTrace:
    # The title of each pass that finished, and the function that it left.
    steps: list[tuple[str, Function]]
    remarks: list[Remark]
    # What stopped the next pass.
    refusal: TreadleError | None = None

    @property
    def arranged(self) -> Function | None:
        """The function with its barriers, while its accesses still have dimensions."""
        return dict(self.steps)[_VERIFYING] if self.refusal is None else None

    @property
    def final(self) -> Function | None:
        return self.steps[-1][1] if self.refusal is None else None


def trace_passes(lowered: Function, machine: Machine) -> PassTrace:
    """Run the pipeline only to watch it, and so with no proof, checks or warnings."""
    steps: list[tuple[str, Function]] = []
    quietly = warnings.catch_warnings(action="ignore", category=TreadleWarning)
    with quietly, collecting_remarks() as remarks:
        try:
            run_pipeline(
                lowered, machine, verifies=False, observe=lambda title, e: steps.append((title, e))
            )
        except TreadleError as refusal:
            return PassTrace(steps, remarks, refusal)
    return PassTrace(steps, remarks)
