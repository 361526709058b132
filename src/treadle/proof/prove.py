"""Prove all the obligations of a function. Those that fail are refuted, or get a size check."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from treadle.ir.dtypes import INDEX, UINT64
from treadle.ir.expr import TRUE, Binary, Expr, Op, Var
from treadle.ir.memory import Buffer
from treadle.ir.ops import cast, const
from treadle.ir.printer import format_expr
from treadle.ir.stmt import DETAIL_WORDS, FIRST_VALUE, Check, Complaint, Function
from treadle.proof.barriers import prove_uniform
from treadle.proof.bounds import prove_bounds
from treadle.proof.budget import OutOfBudget
from treadle.proof.layout import places_of
from treadle.proof.meaning import Loop
from treadle.proof.model import Access, Declaration, Model
from treadle.proof.prover import OVER_BUDGET, Prover
from treadle.proof.races import prove_race_free
from treadle.proof.report import HINTS, Report, Verdict
from treadle.proof.results import Result
from treadle.proof.written import Allocation


@dataclass(frozen=True)
class Proof:
    report: Report
    # What a call must check of its sizes before it does anything.
    size_checks: list[Check]
    results: list[Result]

    @property
    def unknown(self) -> list[Result]:
        return [each for each in self.results if each.obligation.verdict is Verdict.UNKNOWN]

    @property
    def refuted(self) -> list[Result]:
        return [each for each in self.results if each.obligation.verdict is Verdict.REFUTED]

    def __add__(self, other: "Proof") -> "Proof":
        report = Report(self.report.name, [*self.report.obligations, *other.report.obligations])
        return Proof(report, self.size_checks + other.size_checks, self.results + other.results)


def prove(function: Function, tries: bool = True, only: Collection[str] | None = None) -> Proof:
    """`function` has its barriers, and accesses that are not flattened.

    Unless it `tries`, it only lists the obligations, as unknown. `only` names buffers, and
    leaves out all but their bounds and initialisation.
    """
    model = Model(function)
    prover = Prover(model, tries)
    if only is not None:
        model.accesses, model.syncs = [e for e in model.accesses if e.buffer.name in only], []
    results = [prove_bounds(access, prover) for access in model.accesses]
    by_offset = {each.accesses[0] for each in results if each.dimensions is None}
    shared: dict[tuple[Buffer, tuple[Loop, ...]], list[Access]] = defaultdict(list)
    allocated: dict[tuple[Buffer, Declaration], list[Access]] = defaultdict(list)
    for access in model.accesses:
        if only is None and (concurrent := access.concurrent):
            shared[access.buffer, concurrent].append(access)
        if access.home is not None:
            allocated[access.buffer, access.home].append(access)
    for (_, concurrent), accesses in shared.items():
        if any(each.writes for each in accesses):
            places = places_of(accesses, by_offset, model)
            results.append(prove_race_free(places, concurrent, prover))
    results += [prove_uniform(sync, prover) for sync in model.syncs]
    for accesses in allocated.values():
        results += Allocation(places_of(accesses, by_offset, model), prover).prove()
    checks = _settle([each for each in results if each.failures], prover)
    report = Report(function.name, [each.obligation for each in results])
    return Proof(report, checks, results)


def _settle(failing: Sequence[Result], prover: Prover) -> list[Check]:
    """Refute what fails at all sizes. For the rest, give the checks that keep those sizes out."""
    if not failing:
        return []
    from treadle.proof.sizes import Sizes  # It loads isl, as the prover has by now.

    sizes, checks = Sizes(prover), []
    exact = [e.fault.region for result in failing for e in result.failures if e.fault.is_exact]
    try:
        prover.budget.renew()
        always_fails = bool(exact) and (not prover.model.sizes or sizes.always_fail(exact))
    except OutOfBudget:
        always_fails = False
    # Partitioning copies an access, and one condition for all the copies is the plainer.
    groups: dict[object, list[Result]] = defaultdict(list)
    for result in failing:
        buffer = result.accesses[0].buffer if result.accesses else None
        groups[result.obligation.kind, buffer].append(result)
    for group in groups.values():
        try:
            prover.budget.renew()
            for result in group:
                _describe(result, prover, always_fails)
            if left := [each for each in group if each.obligation.verdict is not Verdict.REFUTED]:
                condition = sizes.avoiding(e.fault.region for each in left for e in each.failures)
                checks += _required(condition, left, prover.model)
        except OutOfBudget:
            for result in group:
                if result.obligation.verdict is not Verdict.REFUTED:
                    result.obligation.reason, result.dimensions = "", None
                    result.doubt(OVER_BUDGET)
    return checks


def _describe(result: Result, prover: Prover, always_fails: bool) -> None:
    obligation = result.obligation
    failure = max(result.failures, key=lambda each: each.fault.is_exact)
    if failure.fault.is_exact:
        point = failure.fault.region.least_point(prover.model.nonempty)
        obligation.witness = failure.witness_at(point)
    if failure.fault.is_exact and always_fails:
        obligation.verdict, obligation.assumptions = Verdict.REFUTED, ()
    if obligation.verdict is not Verdict.UNKNOWN:
        obligation.reason = failure.reason


def _required(condition: Expr, results: Sequence[Result], model: Model) -> list[Check]:
    if condition is TRUE:
        for result in results:
            result.obligation.witness = None
        return []
    text, first = format_expr(condition), results[0]
    for result in results:
        result.obligation.check = text
    named = sorted(condition.variables, key=lambda var: var.serial)[: DETAIL_WORDS - FIRST_VALUE]
    parts = [f"{model.function.name} needs {text}, but "] if named else ["at these sizes "]
    for position, var in enumerate(named):
        parts[-1] += f"{' and ' * bool(position)}{var.name} is "
        parts.append("")
    parts[-1] += f"{', so ' * bool(named)}{first.failures[0].reason} ({first.obligation.source})"
    hint = f"pass other sizes, or {HINTS[first.obligation.kind]}"
    complaint = Complaint(tuple(parts), first.obligation.source, hint, is_about_sizes=True)
    values = tuple(cast(var, INDEX) for var in named)
    unsigned = [_is_signed_too(var, model) for var in named if var.dtype is UINT64]
    return [*unsigned, Check(condition, complaint, values)]


def _is_signed_too(var: Var, model: Model) -> Check:
    """Conditions on sizes are derived, and computed, in signed 64-bit integers."""
    message = f"{model.function.name} uses {var.name} in an index, so it must be below 2**63"
    complaint = Complaint((message,), var.source, "pass a smaller value", is_about_sizes=True)
    return Check(Binary(Op.LE, var, const(INDEX.limits[1], UINT64)), complaint, ())
