"""Prove a function safe, and insert run-time checks for what is not proved."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle.errors import TreadleWarning
from treadle.ir.memory import Sharing
from treadle.ir.stmt import Block, Function, block
from treadle.ir.walk import declared_buffers, statements
from treadle.passes.checks.counts import count_checks
from treadle.passes.checks.device import report_to_host
from treadle.passes.checks.insert import insert_checks, with_plain_indices
from treadle.passes.checks.overflow import scalar_checks
from treadle.passes.checks.plan import Plan
from treadle.passes.checks.proxies import with_proxies, without_proxies
from treadle.passes.pipeline import Machine, arrange
from treadle.proof.prove import Proof, prove
from treadle.proof.report import Kind, Report
from treadle.proof.results import Result
from treadle.target.gpu import Gpu


class Analysis(NamedTuple):
    # The function before and after `arrange`. Both may have gained proxies.
    lowered: Function
    arranged: Function
    proof: Proof


def verify_and_instrument(
    arranged: Function, lowered: Function, machine: Machine, verifies: bool, checked: bool
) -> Function:
    """`arranged`, which was made from `lowered`, with its checks. Raises if it is refuted."""
    if not (verifies or checked):
        return arranged
    if verifies:
        exposed, arranged, proof = analyse(arranged, lowered, machine)
        _refuse_in_the_schedules_loops(exposed, proof)
    else:
        arranged = with_plain_indices(arranged, prove(arranged, tries=False).unknown)
        proof = prove(arranged, tries=False)
    if (error := proof.report.error()) is not None:
        raise error
    on_gpu = isinstance(machine, Gpu)
    if unproved := proof.unknown if checked else _bounds(proof.unknown):
        plan = Plan(arranged, unproved)
        if checked:
            plan.warn_of_unchecked(on_gpu)
        arranged = insert_checks(arranged, plan, on_gpu, hoists=verifies)
    arranged = without_proxies(arranged, arranged.params[len(lowered.params) :])
    body = report_to_host(arranged.body, waits=checked) if on_gpu else arranged.body
    overflows = [*scalar_checks(lowered, proof.size_checks), *count_checks(lowered)]
    if first := [*overflows, *proof.size_checks]:
        whole = body if isinstance(body, Block) else Block((body,))
        body = block([*first, *whole.stmts], whole.buffers)
    return replace(arranged, body=body)


def analyse(arranged: Function, lowered: Function, machine: Machine) -> Analysis:
    """Where the proof fails, retry it on a version that is fit to report on or to check."""

    def again(function: Function, machine: Machine) -> Analysis:
        rearranged = _arranged_again(function, machine)
        return Analysis(function, rearranged, _proof(rearranged, function, machine))

    first = found = Analysis(lowered, arranged, _proof(arranged, lowered, machine))
    is_refuted = bool(first.proof.refuted)
    regions = {
        access.buffer.region
        for result in first.proof.refuted or first.proof.unknown
        for access in result.accesses
        if result.obligation.kind is not Kind.RACES and access.buffer.region is not None
    }
    if regions and (exposed := with_proxies(lowered, regions, not is_refuted)) is not lowered:
        found = again(exposed, machine)
    if is_refuted:
        return found if found.proof.refuted else first
    # An access to a warp buffer can be checked only while the buffer is in shared memory.
    present = set(statements(found.arranged.body))
    if any(each.accesses[0].stmt not in present for each in _bounds(found.proof.unknown)):
        machine = without_warp_registers(lowered, machine)
        found = again(found.lowered, machine)
    named = with_plain_indices(found.arranged, found.proof.unknown)
    if named is found.arranged:
        return found
    return Analysis(found.lowered, named, _proof(named, found.lowered, machine))


def _bounds(results: Sequence[Result]) -> list[Result]:
    return [each for each in results if each.obligation.kind is Kind.BOUNDS]


def _refuse_in_the_schedules_loops(lowered: Function, proof: Proof) -> None:
    """Raise a bounds error in the schedule's own loops, since the GPU passes shift indices.

    Only bounds can be proved before those passes.
    """
    if names := {each.accesses[0].buffer.name for each in _bounds(proof.refuted)}:
        refuted = [each.obligation for each in _bounds(prove(lowered, only=names).refuted)]
        if (error := Report(lowered.name, refuted).error()) is not None:
            raise error


def without_warp_registers(function: Function, machine: Machine) -> Machine:
    """A machine on which the function's warp buffers stay in shared memory."""
    if isinstance(machine, Gpu) and _warp_buffers(function, machine):
        return replace(machine, has_shuffles=False)
    return machine


def _warp_buffers(function: Function, machine: Machine) -> set[str]:
    """Those that may become registers, which are cleared and clamped, and so hide any fault."""
    if not isinstance(machine, Gpu) or not machine.has_shuffles:
        return set()
    scopes = {each.name: each.scope for each in declared_buffers(function.body)}
    return {
        name for name, e in scopes.items() if e.sharing is Sharing.WARP and not e.holds_fragments
    }


def _arranged_again(function: Function, machine: Machine) -> Function:
    """`arrange`, without the warnings that its first run has given."""
    with warnings.catch_warnings(action="ignore", category=TreadleWarning):
        return arrange(function, machine)


def _proof(arranged: Function, lowered: Function, machine: Machine) -> Proof:
    proof = prove(arranged)
    if not isinstance(machine, Gpu):
        # Partitioning shifts loops, so a witness reads better in those of the schedule.
        plainer = prove(lowered) if proof.report.refuted else proof
        return plainer if plainer.report.refuted else proof
    if names := _warp_buffers(lowered, machine):
        in_memory = _arranged_again(lowered, without_warp_registers(lowered, machine))
        proof += prove(in_memory, only=names)
    return proof
