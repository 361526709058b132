"""Find large intermediates that a CPU stores whole, and need not."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from treadle.analysis.cycles import STREAMED_BYTE, Level
from treadle.explanation.budget import Budget, parallel_level
from treadle.explanation.remedies import Remedy
from treadle.explanation.reports import Loss
from treadle.explanation.words import amount, listed
from treadle.ir.expr import Binary, Op
from treadle.ir.stmt import LoopKind
from treadle.lowering.nest import Nest, Read
from treadle.lowering.placement import enclosing
from treadle.tensor.axis import IterVar

# A strip has this many rows for each that it computes twice, and at least this many bytes.
_ROWS_PER_HALO, _LEAST_STRIP = 16, 4096
# An element that is used at most this often on average is used about once.
_ONCE = 1.1


def _root(nest: Nest) -> Nest:
    return list(enclosing(nest, 0))[-1][0]


class _Finder:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._words, self._estimator = budget, budget.words, budget.estimator
        self._reads: dict[Nest, list[Read]] = defaultdict(list)
        # A scan and hand-written code take whole buffers.
        self._whole = {tensor.op for tensor in budget.layout.whole}
        for nest in budget.estimates:
            for read in nest.reads():
                if (producer := budget.layout.storage.nest_of.get(read.load.source)) is not None:
                    self._reads[producer].append(read)

    def _is_movable(self, nest: Nest) -> bool:
        stage = nest.stage
        is_kept = stage.whole or stage.home is not None or stage.declared in self._whole
        return nest in self._budget.estimates and bool(self._reads[nest]) and not is_kept

    def _bytes(self, nest: Nest) -> float:
        buffers = self._budget.layout.storage.buffers
        return sum(self._estimator.bytes_of(buffers[each]) for each in nest.stage.tensors)

    def losses(self) -> Iterator[Loss]:
        budget = self._budget
        for nest in filter(self._is_movable, budget.guests[None]):
            size = self._bytes(nest)
            if size <= budget.machine.caches.private:
                continue
            if remedy := self._inlining(nest) or self._attaching(nest):
                saving = 2 * size * STREAMED_BYTE / budget.threads(budget.estimates[nest])
                readers = listed(self._words.stage(each.nest.stage) for each in self._reads[nest])
                whole = amount(int(size), "byte")
                message = f"all {whole} of it leave the cache, and come back for {readers}"
                yield from budget.loss("needless temporary", nest, message, remedy, saving)

    def _inlining(self, nest: Nest) -> Remedy | None:
        budget, reads = self._budget, self._reads[nest]
        if nest.reduction is not None or budget.guests[nest] or nest.stage.is_tensorized:
            return None
        estimate = budget.estimates[nest]
        if sum(budget.estimates[each.nest].steps for each in reads) > _ONCE * estimate.steps:
            return None
        if any(each.nest.stage.is_tensorized for each in reads):
            return None
        remedy = Remedy(self._words, nest, "inline it: each element is used about once")
        remedy.call("compute_inline")
        return remedy

    def _extent(self, nest: Nest, axis: IterVar) -> int:
        return self._estimator.number(nest.expand(nest.extents[axis]))

    def _rows(self, nest: Nest) -> int | None:
        """The first of its dimensions that is longer than 1."""
        shape = map(self._estimator.number, nest.stage.op.shape)
        return next((at for at, size in enumerate(shape) if size > 1), None)

    def _between(self, nest: Nest) -> tuple[list[Nest], Nest] | None:
        """The first stage at the root through which all its uses pass, and those up to there."""
        order = {each: at for at, each in enumerate(self._budget.nests)}
        members, pending = list[Nest](), {nest}
        while True:
            first = min(pending, key=order.__getitem__)
            pending.remove(first)
            if members and not pending and first.host is None:
                return members, first
            if not self._is_movable(first):
                return None
            members.append(first)
            pending |= {each.nest for each in self._reads[first]}

    def _halo(self, members: list[Nest], last: Nest) -> int | None:
        """The most rows that one row of `last` needs beyond one. None unless rows follow rows."""
        spans = {last: (0, 0)}
        for nest in reversed(members):
            ends = []
            for read in self._reads[nest]:
                reader, own = read.nest, self._rows(nest)
                if own is None or (row := self._rows(reader)) is None:
                    return None
                index, axis = read.load.indices[own], reader.stage.op.axis[row]
                if index.has_loads or reader.offsets[axis] not in index.variables:
                    return None
                gap = Binary(Op.SUB, index, reader.positions[axis])
                # Where each reduction starts and where it ends.
                corners = {
                    reader.offsets[e]: np.array([[0], [max(self._extent(reader, e) - 1, 0)]])
                    for e in reader.stage.op.reduce_axis
                    if reader.offsets[e] in gap.variables
                }
                rest = reader.expansion(
                    {leaf: reader.offsets[leaf] for leaf in reader.stage.plan.leaves}
                    | {e: reader.offsets[e] for e in reader.stage.op.reduce_axis}
                )
                (gaps,) = self._estimator.values([rest(gap)], corners)
                ends += [spans[reader][0] + int(gaps.min()), spans[reader][1] + int(gaps.max())]
            spans[nest] = min(ends), max(ends)
        return max(high - low for low, high in spans.values())

    def _row_level(self, last: Nest) -> Level | None:
        """Its outermost loop, if that runs over rows and nothing else."""
        estimate, row = self._budget.estimates.get(last), self._rows(last)
        if estimate is None or not estimate.own or row is None or last.stage.is_tensorized:
            return None
        level = estimate.own[0]
        roots = [each for each in last.roots if level.loop.axis in last.leaves_under[each]]
        is_rows = len(roots) == 1 and roots[0] is last.stage.op.axis[row]
        return level if is_rows else None

    def _follows_rows(self, nest: Nest, roots: set[Nest]) -> bool:
        """Whether it is one of `roots`, or is attached to the loop over the rows of one."""
        if nest.host not in roots or (level := self._row_level(nest.host)) is None:
            return nest in roots
        return nest.placement.level <= nest.host.loops.index(level.loop) + 1

    def _attaching(self, nest: Nest) -> Remedy | None:
        budget, words = self._budget, self._words
        if (found := self._between(nest)) is None:
            return None
        members, last = found
        roots = {each for each in members if each.host is None}
        members = [e for e in budget.nests if e in members or _root(e) in roots]
        if not all(map(self._is_movable, members)):
            return None
        level, halo = self._row_level(last), self._halo(members, last)
        if level is None or halo is None or (row := self._rows(last)) is None:
            return None
        height = self._extent(last, last.stage.op.axis[row])
        wanted = max(_ROWS_PER_HALO * halo, _LEAST_STRIP * height / self._bytes(nest))
        count = math.ceil(wanted / math.ceil(height / level.extent))
        is_cut = count > 1 or level.kind is LoopKind.VECTORIZED
        at = last.loops.index(level.loop)
        chains = [dict(enclosing(each, 0)) for each in members]
        if 4 * count > level.extent or any(each.get(last, at + 1) <= at for each in chains):
            return None
        # Strips within strips would be computed many times, so those stages move as well.
        moved = [nest, *(e for e in members if e is not nest and self._follows_rows(e, roots))]
        name, reader = words.loop(level.loop.var), words.stage(last.stage)
        what = listed(["it", *(words.stage(each.stage) for each in moved[1:])])
        if is_cut and budget.is_pinned(last, level.loop):
            return Remedy(
                self._words,
                last,
                f"split {name} of {reader} first, and compute {what} in each strip",
            )
        place = f"each strip of {count} along {name}" if is_cut else f"each iteration of {name}"
        hint = f"compute {what} in {place} of {reader}"
        if any(parallel_level(budget.estimates[each]) for each in members if _root(each) in roots):
            return Remedy(self._words, last, f"{hint}, and let only that loop be parallel")
        remedy = Remedy(self._words, last, hint, moved)
        loop = remedy.split(level.loop, count)[0] if is_cut else remedy.loop(level.loop)
        remedy.lines += [
            f"s[{remedy.tensors[e]}].compute_at({remedy.stage}, {loop})" for e in moved
        ]
        return remedy


def needless_temporaries(budget: Budget) -> Iterator[Loss]:
    return _Finder(budget).losses()
