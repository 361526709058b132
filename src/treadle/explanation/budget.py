"""Where a CPU schedule's time goes, and which savings are worth a word."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from treadle.analysis.cycles import Estimate, Estimator, Level
from treadle.errors import TreadleError
from treadle.explanation.reports import Loss, LossKind
from treadle.explanation.study import Study
from treadle.ir.stmt import LoopKind
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage
from treadle.runtime.thread_pool import usable_cpus
from treadle.schedule.script import identifier
from treadle.target.cpu import Processor
from treadle.tensor.operation import ComputeOp

# A smaller saving is not reported: as a share of the time, and in cycles.
LEAST_SHARE, _LEAST_CYCLES = 0.1, 100_000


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

    def matters(self, saving: float) -> bool:
        return saving >= max(LEAST_SHARE * self.total, _LEAST_CYCLES)

    def loss(
        self, kind: LossKind, nest: Nest, message: str, remedy: "Remedy", saving: float
    ) -> Loss:
        stage, share = self.words.stage(nest.stage), min(saving / self.total, 1)
        return Loss(kind, stage, message, remedy.hint, share=share, code=tuple(remedy.lines))

    def is_free(self, nest: Nest, loop: Loop) -> bool:
        """Whether no stage is attached to this loop or to one inside it, so that it can move."""
        at = nest.loops.index(loop)
        return all(each.placement.level <= at for each in self.guests[nest])

    def is_pinned(self, nest: Nest, loop: Loop) -> bool:
        """Whether a stage names this loop, so that it cannot be split or fused."""
        plans = [each.stage.plan for each in self.nests]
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


class Remedy:
    """A hint, and the Python that follows it. That starts by naming the loops of one stage."""

    def __init__(self, nest: Nest, hint: str, others: Sequence[Nest] = ()) -> None:
        self.hint, self.lines = hint, list[str]()
        self._nest, self._taken = nest, {"s", "te", *(variable(e) for e in (nest, *others))}
        self.stage = f"s[{variable(nest)}]"
        self._names = {loop: self.fresh(loop.axis.name) for loop in nest.loops}

    def fresh(self, wanted: str) -> str:
        name = identifier(wanted)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def loop(self, loop: Loop) -> str:
        if not self.lines:
            names = list(self._names.values())
            targets = ", ".join(names) if len(names) > 1 else f"({names[0]},)"
            self.lines.append(f"{targets} = {self.stage}.leaf_iter_vars")
        return self._names[loop]

    def call(self, primitive: str, *arguments: object, result: Sequence[str] = ()) -> None:
        given = ", ".join(self.loop(e) if isinstance(e, Loop) else str(e) for e in arguments)
        target = f"{', '.join(result)} = " if result else ""
        self.lines.append(f"{target}{self.stage}.{primitive}({given})")

    def split(self, loop: Loop, size: int | str) -> tuple[str, str]:
        outer, inner = (self.fresh(f"{loop.axis.name}.{each}") for each in ("outer", "inner"))
        self.call("split", loop, size, result=(outer, inner))
        return outer, inner


def variable(nest: Nest) -> str:
    """The Python name of a stage's tensor, as `s.script()` would choose it."""
    name = identifier(nest.stage.name)
    return f"{name}_" if name in ("s", "te") else name
