"""The contents of an explanation, which `text` and `markup` render."""

from collections.abc import Iterator
from dataclasses import dataclass

from treadle.analysis.cycles import operation_count
from treadle.explanation.budget import LEAST_SHARE, Budget, budget_of, worst
from treadle.explanation.buffers import BufferReporter
from treadle.explanation.cores import idle_cores
from treadle.explanation.gathers import calls_by_lane, gathers
from treadle.explanation.inner_loops import inner_loops
from treadle.explanation.kernels import KernelReporter
from treadle.explanation.reports import KernelReport, Loss, StageReport
from treadle.explanation.safety import summary
from treadle.explanation.stages import stage_reports
from treadle.explanation.study import Study
from treadle.explanation.temporaries import needless_temporaries
from treadle.explanation.words import listed
from treadle.forking import cached_property
from treadle.lowering.stages import LoweredStage

# In operations. An inlined stage that repeats fewer is better left so.
_COST_OF_STORING = 16


@dataclass(frozen=True)
class Findings:
    study: Study
    # What the reader should know first.
    caveats: list[str]
    stages: dict[LoweredStage | None, StageReport]
    kernels: list[KernelReport]
    # The largest shares of the time first, and then the largest factors.
    losses: list[Loss]

    @cached_property
    def proof(self) -> dict[str, list[str]]:
        """What the verifier finds, under headings. It runs only if the explanation is shown."""
        return summary(self.study)

    @property
    def choices(self) -> list[StageReport]:
        """The stages for which `autoschedule` gave reasons."""
        return [each for each in self.stages.values() if each.reasons]

    @property
    def no_losses(self) -> str:
        return "none found" + (" before the refusal" if self.study.trace.refusal else "")


def _caveats(study: Study) -> Iterator[str]:
    if (refusal := study.trace.refusal) is not None:
        missing = (
            "barriers, shared bytes and the cost of accesses"
            if study.on_gpu
            else "vector loops and the fate of guards"
        )
        hint = f" (hint: {refusal.hint})" if refusal.hint else ""
        yield (
            f"It cannot be built for {study.target}, so {missing} may be missing below. "
            f"{refusal.source}: {refusal.message}{hint}"
        )
    for step in study.later_calls[:1]:
        yield (
            f"It is the schedule as it was lowered at {study.source}, without the later "
            f"{step.primitive} on {step.stage} at {step.source}."
        )
    if study.sizes:
        values = listed([f"{study.words.name(var)} = {n}" for var, n in study.sizes.items()], 20)
        yield f"Costs are counted at {values}. Give explain sizes= to count them at others."


def _is_felt(loss: Loss, study: Study, budget: Budget) -> bool:
    """A gather or a halo in a stage that takes little of the time is often the price of packing."""
    if loss.kind not in ("gather", "recomputation"):
        return True
    stage = next(each for each in study.stages if study.words.stage(each) == loss.stage)
    if stage is None or not stage.tensors:
        return True
    readers = [reader for each in stage.tensors for reader, _ in study.inlined_uses.get(each, ())]
    if readers and operation_count(stage.op.body) * ((loss.factor or 1) - 1) < _COST_OF_STORING:
        return False
    wasted = 1 - 1 / loss.factor if loss.factor else 1
    return budget.share([stage, *readers]) * wasted >= LEAST_SHARE


def find(study: Study) -> Findings:
    buffers = BufferReporter(study)
    stages, of_stages = stage_reports(study, buffers)
    launches = KernelReporter(study, buffers)
    kernels = launches.kernels()
    losses = [*launches.losses, *of_stages, *buffers.losses, *gathers(study)]
    losses += calls_by_lane(study)
    if (budget := budget_of(study)) is not None:
        losses = [each for each in losses if _is_felt(each, study, budget)]
        losses += worst([*inner_loops(budget), *idle_cores(budget), *needless_temporaries(budget)])
    ranked = sorted(dict.fromkeys(losses), key=lambda e: (-(e.share or 0), -(e.factor or 0)))
    return Findings(study, list(_caveats(study)), stages, kernels, ranked)
