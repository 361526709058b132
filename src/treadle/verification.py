"""`verify`, and what `build` does with a proof."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from treadle.errors import TreadleWarning
from treadle.ir.expr import Var
from treadle.ir.memory import Sharing
from treadle.ir.stmt import Block, Function, block
from treadle.ir.walk import declared_buffers, deep_recursion
from treadle.lowered import LoweredFunction, lower
from treadle.lowering import pipeline
from treadle.lowering.checks.insert import insert_checks
from treadle.lowering.externs import binds_threads
from treadle.proof.prove import Proof, prove
from treadle.proof.report import Report
from treadle.runtime.device import default_arch
from treadle.schedule.schedule import Schedule
from treadle.target import Gpu, Processor, Target, gpu_of, processor_of
from treadle.tensor.operation import Tensor
from treadle.tir.prim_func import PrimFunc

__all__ = ["verify"]


def gpu_for(target: Target) -> Gpu:
    return gpu_of(target, default_arch() if target.kind.name == "cuda" else "")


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
    chosen = Target(
        target or Target.current() or ("cuda" if binds_threads(function.body) else "llvm")
    )
    with deep_recursion():
        machine = processor_of(chosen) if chosen.kind.is_cpu else gpu_for(chosen)
        report = _proof(arrange(function, machine), function, machine).report
        # The passes copy accesses and shift their indices, which blurs the user's terms.
        plainer = prove(function).report.assumptions if report.assumptions else []
    return replace(report, _assumptions=plainer)


def _warp_buffers(function: Function, machine: Processor | Gpu) -> set[str]:
    """Those that may become registers, which are cleared and clamped, and so hide any fault."""
    if not isinstance(machine, Gpu) or not machine.has_shuffles:
        return set()
    scopes = {each.name: each.scope for each in declared_buffers(function.body)}
    return {
        name for name, e in scopes.items() if e.sharing is Sharing.WARP and not e.holds_fragments
    }


def arrange(function: Function, machine: Processor | Gpu, plainly: bool = False) -> Function:
    """The function as the verifier reads it. `plainly` keeps warp buffers in shared memory."""
    if isinstance(machine, Processor):
        return pipeline.arrange_for_cpu(function, machine.vector_bytes)
    if plainly and _warp_buffers(function, machine):
        machine = replace(machine, has_shuffles=False)
    return pipeline.arrange_for_gpu(function, machine)


def _proof(arranged: Function, plain: Function, machine: Processor | Gpu) -> Proof:
    proof = prove(arranged)
    if isinstance(machine, Processor):
        # Partitioning shifts loops, so a witness reads better in those of the schedule.
        plainer = prove(plain) if proof.report.refuted else proof
        return plainer if plainer.report.refuted else proof
    if names := _warp_buffers(plain, machine):
        with warnings.catch_warnings(action="ignore", category=TreadleWarning):
            proof += prove(arrange(plain, machine, plainly=True), only=names)
    return proof


def secured(
    arranged: Function, plain: Function, machine: Processor | Gpu, verifies: bool, checked: bool
) -> Function:
    """`arranged`, which was made from `plain`, with the checks that it needs."""
    if not (verifies or checked):
        return arranged
    if not verifies:
        proof = prove(arranged, tries=False)
    elif checked and isinstance(machine, Gpu):
        proof = prove(arranged)  # Its warp buffers are in shared memory already.
    else:
        proof = _proof(arranged, plain, machine)
    if (error := proof.report.error()) is not None:
        raise error
    if checked and proof.unknown:
        arranged = insert_checks(arranged, proof.unknown, on_gpu=isinstance(machine, Gpu))
    if not proof.size_checks:
        return arranged
    body = arranged.body if isinstance(arranged.body, Block) else Block((arranged.body,))
    return replace(arranged, body=block([*proof.size_checks, *body.stmts], body.buffers))
