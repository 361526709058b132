"""`verify`: the proof that `build` would make, as a report."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.driver.lower import LoweredFunction, lower
from treadle.driver.pipeline import resolve_target
from treadle.driver.safety import analyse
from treadle.ir.expr import Var
from treadle.ir.walk import deep_recursion
from treadle.passes.pipeline import arrange
from treadle.proof.prove import prove
from treadle.proof.report import Report
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.tensor.operation import Tensor
from treadle.tir.prim_func import PrimFunc

__all__ = ["verify"]


def verify(
    inp: LoweredFunction | Schedule | PrimFunc,
    args: Sequence[Tensor | Var] | None = None,
    target: str | Target | None = None,
) -> Report:
    """Prove a function free of bad accesses, races, missed barriers and unwritten reads.

    It is checked as `build` would arrange it for `target`. Without one, a function that binds
    threads is for CUDA, and any other for this machine. What is refuted is reported, not raised.
    """
    function = lower(inp, args)._function
    machine = resolve_target(target, function).machine
    with deep_recursion():
        lowered, _, proof = analyse(arrange(function, machine), function, machine)
        # The passes copy accesses and shift their indices, so they differ from the user's.
        plainer = prove(lowered).report.assumptions if proof.report.assumptions else []
    return replace(proof.report, _assumptions=plainer)
