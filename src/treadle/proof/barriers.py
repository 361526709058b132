"""Prove that all threads of a block reach each barrier, and all of a warp each warp-wide call."""

from treadle.ir.kernel import WARP_SIZE
from treadle.ir.memory import THREAD_AXES
from treadle.ir.stmt import Barrier, Evaluate
from treadle.proof.algebra import Renaming
from treadle.proof.model import Sync
from treadle.proof.prover import Doubt, Fault, Prover
from treadle.proof.report import Kind, Obligation, Witness
from treadle.proof.results import Failure, Result
from treadle.proof.terms import Fidelity, Form, Point, fidelity_of, is_zero, negated, some
from treadle.proof.witness import Run


def prove_uniform(sync: Sync, prover: Prover) -> Result:
    kernel, model = sync.kernel, prover.model
    assert kernel is not None
    what, group = ("barrier", "block") if isinstance(sync.stmt, Barrier) else ("shuffle", "warp")
    if isinstance(sync.stmt, Evaluate):
        what = "wmma call"
    claim = f"the threads of a {group} reach a {what} of {kernel.stage} together"
    result = Result(Obligation(Kind.BARRIERS, kernel.source, lambda: claim), [])
    result.obligation.depends_on_data = fidelity_of(sync.facts) is Fidelity.DATA
    threads = {loop.thread: loop for loop in sync.loops if loop.is_within_block}
    twins = prover.twins(threads.values())
    renamed = Renaming(prover.algebra, twins)
    guards = [each for each in sync.facts if each not in kernel.facts]
    missed = [negated(other) for each in guards if (other := renamed.formula(each)) != each]
    facts = [*sync.facts, *map(renamed.formula, kernel.facts), some(missed)]
    if group == "warp":
        number = Form()
        for axis in (each for each in reversed(THREAD_AXES) if each in threads):
            number = prover.algebra.product(number, kernel.extents[axis])
            number += Form.of(threads[axis].var)
        warp = prover.algebra.quotient(number, Form.of(WARP_SIZE))
        facts.append(is_zero(warp - renamed.form(warp)))

    def witness(point: Point) -> Witness:
        run = Run(model, point)
        own, other = run.loop_values(sync.loops), run.loop_values(sync.loops, twins)
        return Witness(run.sizes, own, other_loops=other)

    finding = prover.within_budget(lambda: prover.find(facts), facts)
    if isinstance(finding, Doubt):
        result.doubt(finding)
    elif isinstance(finding, Fault):
        reason = f"one thread of a {group} reaches a {what} of {kernel.stage}, and another does not"
        result.failures.append(Failure(finding, reason, witness))
    return result
