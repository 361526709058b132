"""Find CPU work that leaves cores idle: no parallel loop, or one that divides it badly."""

import math
from collections import defaultdict
from collections.abc import Iterator

from treadle.analysis.cycles import Estimate, Level
from treadle.explanation.budget import LEAST_SHARE, Budget, is_legal, parallel_level
from treadle.explanation.remedies import Remedy
from treadle.explanation.reports import Loss
from treadle.explanation.words import amount
from treadle.ir.stmt import LoopKind
from treadle.lowering.nest import Nest
from treadle.lowering.placement import enclosing
from treadle.schedule.legality import check_lanes, misplaced_loop
from treadle.schedule.relations import Split

# The cycles to hand a loop to the thread pool and wait for it, and the work that repays them well.
_LAUNCH, _LEAST_WORK = 4000, 200_000
# With this many iterations for each core, all finish at about the same time.
_TASKS_PER_CORE = 4


def idle_cores(budget: Budget) -> Iterator[Loss]:
    if budget.cores == 1:
        return
    # By parallel loop, and else by the outermost stage that could have one.
    groups: dict[Level | Nest, float] = defaultdict(float)
    for nest, estimate in budget.estimates.items():
        outermost = [each for each, _ in enclosing(nest, 0) if each in budget.estimates][-1]
        groups[parallel_level(estimate) or outermost] += estimate.cycles
    for key, cycles in groups.items():
        if isinstance(key, Nest):
            yield from _serial(budget, budget.estimates[key], cycles)
        elif key.nest in budget.estimates:
            yield from _uneven(budget, budget.estimates[key.nest], key, cycles)


def _serial(budget: Budget, estimate: Estimate, cycles: float) -> Iterator[Loss]:
    runs = math.prod(each.extent for each in estimate.around)
    saving = cycles * (1 - 1 / budget.cores) - runs * _LAUNCH
    if cycles < runs * _LEAST_WORK:
        return
    # The outer loops of a stage that has a parallel one further in are judged with that one.
    if parallel_level(estimate) is None and (remedy := _spreading(budget, estimate)):
        message = f"no loop around it is parallel, so it runs on one of {budget.cores} cores"
        yield from budget.loss("idle cores", estimate.nest, message, remedy, saving)


def _spreading(budget: Budget, estimate: Estimate) -> Remedy | None:
    """None if its iterations must run in order."""
    nest, enough = estimate.nest, _TASKS_PER_CORE * budget.cores
    spatial = [each for each in estimate.own if not each.loop.axis.reduces]
    is_narrow = math.prod(each.extent for each in spatial) < enough * estimate.lanes
    if is_narrow and (remedy := _factoring(budget, estimate)):
        return remedy
    if not spatial:
        return None
    level = next((each for each in spatial if each.extent >= enough), spatial[0])
    loop, name = level.loop, budget.words.loop(level.loop.var)
    at, outside = nest.loops.index(loop), estimate.own[: estimate.own.index(level)]
    is_cut = level.kind is not LoopKind.SERIAL or (level is estimate.own[-1] and bool(outside))
    leaves = [loop.axis, *(each.axis for each in nest.loops if each is not loop)]
    stays = outside and (
        not budget.is_free(nest, outside[0].loop)
        or misplaced_loop(nest.stage.op, nest.stage.plan.relations, leaves)
    )
    slides = any(e.stage.plan.rolling and e.placement.level == at + 1 for e in budget.guests[nest])
    if stays or slides or (is_cut and budget.is_pinned(nest, loop)):
        hint = f"make {name}, or a piece of it, the outermost loop, and call parallel on it"
        return Remedy(budget.words, nest, f"{hint}; then attach the other stages inside it")
    remedy = Remedy(budget.words, nest, f"share {'pieces of ' * is_cut}{name} among threads")
    size = -(-level.extent // (enough * estimate.lanes)) * estimate.lanes
    shared = remedy.split(loop, size)[0] if is_cut else remedy.loop(loop)
    if outside:
        remedy.call("reorder", shared, *nest.loops[:at])
    remedy.call("parallel", shared)
    return remedy


def _factoring(budget: Budget, estimate: Estimate) -> Remedy | None:
    nest, enough = estimate.nest, _TASKS_PER_CORE * budget.cores
    level = next((e for e in estimate.own if e.loop.axis.reduces and e.extent >= enough), None)
    if level is None or level.loop.extent.has_loads or nest.mixes_axes:
        return None
    if budget.guests[nest] or any(budget.is_pinned(nest, each) for each in nest.loops):
        return None
    if not is_legal(lambda: check_lanes(nest.stage.op, level.loop.axis, 1)):
        return None
    name = budget.words.loop(level.loop.var)
    remedy = Remedy(
        budget.words, nest, f"reduce pieces of {name} on threads, and then merge their results"
    )
    outer, partial = remedy.split(level.loop, f"nparts={enough}")[0], remedy.fresh("partial")
    first = "[0]" * (nest.stage.op.num_outputs > 1)
    remedy.lines.append(f"{partial} = s.rfactor({remedy.tensors[nest]}, {outer}){first}")
    remedy.lines.append(f"s[{partial}].parallel(s[{partial}].op.axis[0])")
    return remedy


def _full_iterations(budget: Budget, level: Level) -> float:
    """The last iteration of a split's outer piece counts for the part of it that is in range."""
    nest, number = level.nest, budget.estimator.number
    for each in nest.stage.plan.relations:
        if isinstance(each, Split) and each.outer is level.loop.axis:
            whole, piece = (number(nest.expand(nest.extents[e])) for e in (each.parent, each.inner))
            return whole / max(piece, 1)
    return level.extent


def _uneven(budget: Budget, estimate: Estimate, level: Level, cycles: float) -> Iterator[Loss]:
    nest, cores, name = level.nest, budget.cores, budget.words.loop(level.loop.var)
    outside = estimate.levels[: estimate.levels.index(level)]
    runs = math.prod(each.extent for each in outside)
    free = [e for e in outside if e.nest in budget.estimates and not e.loop.axis.reduces]
    if free and runs * _LAUNCH >= LEAST_SHARE * cycles:
        outer = f"{budget.words.loop(free[0].loop.var)} of {budget.words.stage(free[0].nest.stage)}"
        message = f"they wait while {name} is handed to them, {amount(runs, 'time')} in a call"
        remedy = Remedy(budget.words, nest, f"call parallel on {outer}, in place of {name}")
        yield from budget.loss("idle cores", nest, message, remedy, runs * _LAUNCH)
        return
    if not (tasks := _full_iterations(budget, level)):
        return
    rounds, left = divmod(tasks, cores)
    saving = cycles * (rounds + min(left, 1)) / tasks - cycles / cores
    if saving < LEAST_SHARE * cycles / cores:
        return
    count = amount(level.extent, "iteration")
    fault = "of which the last is short" if tasks < level.extent else f"for {cores} cores"
    message = f"the parallel loop {name} has {count}, {fault}"
    yield from budget.loss("idle cores", nest, message, _refining(budget, estimate, level), saving)


def _refining(budget: Budget, estimate: Estimate, level: Level) -> Remedy:
    nest, enough = level.nest, _TASKS_PER_CORE * budget.cores
    name, at = budget.words.loop(level.loop.var), nest.loops.index(level.loop)
    for inner in estimate.own[estimate.own.index(level) + 1 :][:1]:
        run = nest.loops[at : nest.loops.index(inner.loop) + 1]
        is_blocked = any(e.axis.reduces or budget.is_pinned(nest, e) for e in run)
        is_ragged = any(each.extent.has_loads for each in nest.loops)
        if not is_blocked and not is_ragged and level.extent * inner.extent >= enough:
            remedy = Remedy(
                budget.words,
                nest,
                f"fuse {name} with a piece of {budget.words.loop(inner.loop.var)}",
            )
            piece = remedy.split(inner.loop, f"nparts={min(enough, inner.extent)}")[0]
            remedy.call("fuse", *run[:-1], piece)
            return remedy
    return Remedy(
        budget.words, nest, f"give {name} at least {enough} equal iterations, with smaller tiles"
    )
