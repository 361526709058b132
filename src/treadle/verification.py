"""`verify`, and what `build` does with a proof."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.errors import TreadleWarning
from treadle.ir.expr import Var
from treadle.ir.memory import Sharing
from treadle.ir.stmt import Block, Function, block
from treadle.ir.walk import declared_buffers, deep_recursion, statements
from treadle.lowered import LoweredFunction, lower
from treadle.lowering.externs import binds_threads
from treadle.passes import pipeline
from treadle.passes.checks.counts import count_checks
from treadle.passes.checks.device import report_to_host
from treadle.passes.checks.insert import insert_checks, with_plain_indices
from treadle.passes.checks.overflow import scalar_checks
from treadle.passes.checks.plan import Plan
from treadle.passes.checks.proxies import with_proxies, without_proxies
from treadle.proof.prove import Proof, prove
from treadle.proof.report import Kind, Report
from treadle.proof.results import Result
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
        plain, _, proof = _analyse(arrange(function, machine), function, machine, plainly=False)
        # The passes copy accesses and shift their indices, which blurs the user's terms.
        plainer = prove(plain).report.assumptions if proof.report.assumptions else []
    return replace(proof.report, _assumptions=plainer)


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


def _proof(arranged: Function, plain: Function, machine: Processor | Gpu, plainly: bool) -> Proof:
    proof = prove(arranged)
    if isinstance(machine, Processor):
        # Partitioning shifts loops, so a witness reads better in those of the schedule.
        plainer = prove(plain) if proof.report.refuted else proof
        return plainer if plainer.report.refuted else proof
    if not plainly and (names := _warp_buffers(plain, machine)):
        with warnings.catch_warnings(action="ignore", category=TreadleWarning):
            proof += prove(arrange(plain, machine, plainly=True), only=names)
    return proof


class _Analysis(NamedTuple):
    # As lowering gives it, but with any proxies.
    plain: Function
    arranged: Function
    proof: Proof


def _analyse(
    arranged: Function, plain: Function, machine: Processor | Gpu, plainly: bool
) -> _Analysis:
    """Where the proof fails, it is made again on a function that is fit to report or to test."""

    def again(function: Function, plainly: bool) -> _Analysis:
        with warnings.catch_warnings(action="ignore", category=TreadleWarning):
            rearranged = arrange(function, machine, plainly)
        return _Analysis(function, rearranged, _proof(rearranged, function, machine, plainly))

    first = found = _Analysis(plain, arranged, _proof(arranged, plain, machine, plainly))
    is_refuted = bool(first.proof.refuted)
    regions = {
        access.buffer.region
        for result in first.proof.refuted or first.proof.unknown
        for access in result.accesses
        if result.obligation.kind is not Kind.RACES and access.buffer.region is not None
    }
    if regions and (exposed := with_proxies(plain, regions, not is_refuted)) is not plain:
        found = again(exposed, plainly)
    if is_refuted:
        return found if found.proof.refuted else first
    # An access to a warp buffer can be tested only while the buffer is in shared memory.
    present = set(statements(found.arranged.body))
    if any(each.accesses[0].stmt not in present for each in _bounds(found.proof.unknown)):
        found, plainly = again(found.plain, True), True
    named = with_plain_indices(found.arranged, found.proof.unknown)
    if named is found.arranged:
        return found
    return _Analysis(found.plain, named, _proof(named, found.plain, machine, plainly))


def _bounds(results: Sequence[Result]) -> list[Result]:
    return [each for each in results if each.obligation.kind is Kind.BOUNDS]


def _refuse_in_the_schedules_loops(plain: Function, proof: Proof) -> None:
    """A GPU's passes shift indices too. Only bounds can be proved ahead of them."""
    if names := {each.accesses[0].buffer.name for each in _bounds(proof.refuted)}:
        refuted = [each.obligation for each in _bounds(prove(plain, only=names).refuted)]
        if (error := Report(plain.name, refuted).error()) is not None:
            raise error


def secured(
    arranged: Function, plain: Function, machine: Processor | Gpu, verifies: bool, checked: bool
) -> Function:
    """`arranged`, which was made from `plain`, with the checks that it needs."""
    if not (verifies or checked):
        return arranged
    if verifies:
        exposed, arranged, proof = _analyse(arranged, plain, machine, checked)
        _refuse_in_the_schedules_loops(exposed, proof)
    else:
        arranged = with_plain_indices(arranged, prove(arranged, tries=False).unknown)
        proof = prove(arranged, tries=False)
    if (error := proof.report.error()) is not None:
        raise error
    on_gpu = isinstance(machine, Gpu)
    if tested := proof.unknown if checked else _bounds(proof.unknown):
        plan = Plan(arranged, tested)
        if checked:
            plan.warn_of_untested(on_gpu)
        arranged = insert_checks(arranged, plan, on_gpu, hoists=verifies)
    arranged = without_proxies(arranged, arranged.params[len(plain.params) :])
    body = report_to_host(arranged.body, waits=checked) if on_gpu else arranged.body
    overflows = [*scalar_checks(plain, proof.size_checks), *count_checks(plain)]
    if first := [*overflows, *proof.size_checks]:
        whole = body if isinstance(body, Block) else Block((body,))
        body = block([*first, *whole.stmts], whole.buffers)
    return replace(arranged, body=body)
