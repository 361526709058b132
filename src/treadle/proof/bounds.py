"""Prove that every access lies inside its buffer."""

from collections.abc import Sequence

from treadle.proof.layout import is_flat, offset_of, shape_of
from treadle.proof.model import Access
from treadle.proof.prover import Doubt, Fault, Finding, Prover, data_behind
from treadle.proof.report import Kind, Obligation
from treadle.proof.results import Failure, Result, describe, escapes, lies_in
from treadle.proof.terms import Fidelity, Form, Known, fidelity_of, negated, some
from treadle.proof.witness import Run


def prove_bounds(access: Access, prover: Prover) -> Result:
    model, buffer = prover.model, access.buffer
    obligation = Obligation(Kind.BOUNDS, access.source, lambda: f"{describe(access)} is in bounds")
    obligation.depends_on_data = fidelity_of([*access.facts, *access.index]) is Fidelity.DATA
    result = Result(obligation, [access], dimensions=[])
    if access.is_opaque:
        result.doubt(escapes(access))
        return result
    findings: list[Finding] = []
    if not is_flat(access):
        pairs = zip(access.index, shape_of(access, model), strict=True)
        findings = [_outside(access, index, size, prover) for index, size in pairs]
    if is_flat(access) or (buffer.rows_may_be_overrun and any(findings)):
        count = model.outside.number(buffer.element_count)
        findings = [_outside(access, offset_of(access, model), count, prover)]
        result.dimensions = None
    for dimension, finding in enumerate(findings):
        if isinstance(finding, Fault):
            reason = f"{describe(access)} is out of bounds"
            result.failures.append(
                Failure(finding, reason, lambda at: Run(model, at).witness(access))
            )
        elif isinstance(finding, Doubt):
            result.doubt(finding)
            if finding.is_about_data:
                obligation.assumptions += (_assumption(access, dimension, result.dimensions),)
            if result.dimensions is not None:
                result.dimensions.append(dimension)
    return result


def _outside(access: Access, index: Form, size: Form, prover: Prover) -> Finding:
    ends = [prover.algebra.at_least(index), prover.algebra.at_least(size - 1, index)]
    known = Known(access.facts)
    if not (open_ends := [e for e in ends if not (prover.tries and known.implies(e))]):
        return None
    facts = [*access.facts, some(map(negated, open_ends))]
    return prover.within_budget(lambda: prover.find(facts, shown=[index, size]), facts)


def _assumption(access: Access, dimension: int, dimensions: Sequence[int] | None) -> str:
    buffer, element = access.buffer, access.element
    is_foreign = access.call is not None and not access.is_atomic
    if is_foreign or (dimensions is None and not is_flat(access)):
        return f"{describe(access)} is in bounds"
    size = buffer.element_count if dimensions is None else buffer.shape[dimension]
    text = lies_in(element.indices[dimension], size)
    if access.index[dimension].lone_symbol is None or not data_behind([access.index[dimension]]):
        text += f", as an index of {buffer.name}"
    return text
