"""`verify`, and what `build` does with a proof."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.ir.expr import Var
from treadle.ir.stmt import Block, Function, block
from treadle.ir.walk import deep_recursion
from treadle.lowered import LoweredFunction, lower
from treadle.lowering import pipeline
from treadle.lowering.checks.insert import insert_checks
from treadle.lowering.externs import binds_threads
from treadle.proof.prove import Proof, prove
from treadle.proof.report import Report
from treadle.runtime.device import default_arch
from treadle.schedule.schedule import Schedule
from treadle.target import Gpu, Target, gpu_of, processor_of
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
        if not chosen.kind.is_cpu:
            return prove(pipeline.arrange_for_gpu(function, gpu_for(chosen))).report
        arranged = pipeline.arrange_for_cpu(function, processor_of(chosen).vector_bytes)
        return _proof(arranged, function).report


def _proof(arranged: Function, plain: Function | None) -> Proof:
    proof = prove(arranged)
    # Partitioning shifts loops, so a witness reads better in those of the schedule.
    if proof.report.refuted and plain is not None and (plainer := prove(plain)).report.refuted:
        return plainer
    return proof


def secured(arranged: Function, plain: Function | None, verifies: bool, checked: bool) -> Function:
    """`arranged` with the checks that it needs. On a CPU, `plain` is what it was arranged from."""
    if not (verifies or checked):
        return arranged
    proof = _proof(arranged, plain) if verifies else prove(arranged, tries=False)
    if (error := proof.report.error()) is not None:
        raise error
    if checked and proof.unknown:
        arranged = insert_checks(arranged, proof.unknown, on_gpu=plain is None)
    if not proof.size_checks:
        return arranged
    body = arranged.body if isinstance(arranged.body, Block) else Block((arranged.body,))
    return replace(arranged, body=block([*proof.size_checks, *body.stmts], body.buffers))
