"""Where a CPU schedule's time goes, and which savings are worth a word."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from treadle.analysis.cycles import Estimate, Estimator, Level
from treadle.errors import TreadleError
from treadle.explanation.remedies import Remedy
from treadle.explanation.reports import Loss, LossKind
from treadle.explanation.study import Study
from treadle.ir.stmt import LoopKind
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage
from treadle.runtime.thread_pool import usable_cpus
from treadle.target.cpu import Processor
from treadle.tensor.operation import ComputeOp

# A smaller saving is not reported: as a share of the time, and in cycles.
LEAST_SHARE, LEAST_CYCLES = 0.1, 100_000
_MOST_OF_A_KIND = 4


class Budget:
    def __init__(self, study: Study, layout: Layout, machine: Processor) -> None:
        self.words, self.layout, self.machine = study.words, layout, machine
        self.cores = machine.cores or usable_cpus()
        self.estimator = Estimator(layout, study.sizes, machine)
        nests = [layout.regions.nests.get(stage) for stage in layout.program.stages]
        # Producers first.
        self.nests = [each for each in nests if each is not None]
        self.estimates = {
            nest: self.estimator.estimate(nest)
            for nest in self.nests
            if nest.stage.tensors and isinstance(nest.stage.declared, ComputeOp)
        }
        # The stages that are attached to each.
        self.guests: dict[Nest | None, list[Nest]] = defaultdict(list)
        for nest in self.nests:
            self.guests[nest.host].append(nest)
        self._times = {e.nest.stage: e.cycles / self.threads(e) for e in self.estimates.values()}
        self.total = sum(self._times.values())

    def threads(self, estimate: Estimate) -> float:
        """How many times faster than on one core it runs."""
        level = parallel_level(estimate)
        return 1 if level is None else level.extent / -(-level.extent // self.cores) or 1

    def share(self, stages: Iterable[LoweredStage | None]) -> float:
        own = sum(self._times.get(each, 0) for each in set(stages) if each is not None)
        return own / self.total if self.total else 1

    def loss(
        self, kind: LossKind, nest: Nest, message: str, remedy: Remedy, saving: float
    ) -> Iterator[Loss]:
        """The loss of `saving` cycles, unless that is too few to notice."""
        if saving >= LEAST_CYCLES:
            stage, share = self.words.stage(nest.stage), min(saving / self.total, 1)
            yield Loss(kind, stage, message, remedy.hint, share=share, code=tuple(remedy.lines))

    def is_free(self, nest: Nest, loop: Loop) -> bool:
        """Whether no stage is attached to this loop or to one inside it, so that it can move."""
        at = nest.loops.index(loop)
        return all(each.placement.level <= at for each in self.guests[nest])

    def is_pinned(self, nest: Nest, loop: Loop) -> bool:
        """Whether a stage names this loop, so that it cannot be split or fused."""
        plans = [each.plan for each in self.layout.program.stages]
        points = [each.attachment for each in plans]
        points += [each.rolling.stored_at for each in plans if each.rolling]
        named = [e.axis for e in (*points, *nest.stage.plan.prefetches) if e is not None]
        return any(each is loop.axis for each in named)


def budget_of(study: Study) -> Budget | None:
    """None unless a CPU runs a schedule."""
    machine, layout = study.machine, study.layout
    if layout is None or study.trace.refusal is not None or not isinstance(machine, Processor):
        return None
    return Budget(study, layout, machine)


def parallel_level(estimate: Estimate) -> Level | None:
    found = (e for e in estimate.levels if e.kind is LoopKind.PARALLEL and e.extent)
    return next(found, None)


def is_legal(check: Callable[[], object]) -> bool:
    try:
        check()
    except TreadleError:
        return False
    return True


def worst(losses: Iterable[Loss]) -> Iterator[Loss]:
    """The largest of each kind that matters. In a long chain, small losses add up to one."""
    kinds: dict[LossKind, list[Loss]] = defaultdict(list)
    for each in sorted(losses, key=lambda loss: -(loss.share or 0)):
        kinds[each.kind].append(each)
    for found in kinds.values():
        shares = [each.share or 0 for each in found]
        if sum(shares) >= LEAST_SHARE:
            count = sum(each >= LEAST_SHARE * shares[0] for each in shares)
            yield from found[: min(count, _MOST_OF_A_KIND)]
