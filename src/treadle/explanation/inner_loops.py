"""Find CPU stages whose inner loop is scalar, or strides badly through memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.analysis.cycles import Estimate, Jump, Level, is_adjacent
from treadle.explanation.budget import LEAST_CYCLES, Budget, is_legal
from treadle.explanation.remedies import Remedy
from treadle.explanation.reports import Loss
from treadle.explanation.words import amount
from treadle.ir.expr import IntImm
from treadle.ir.stmt import LoopKind
from treadle.lowering.nest import Loop, Nest
from treadle.schedule.legality import check_lanes, check_reduction_order, misplaced_loop
from treadle.schedule.packing import packed_operands
from treadle.target.cpu import CACHE_LINE

# A shorter loop is not worth vectorizing.
_FEWEST_LANES = 4
# The vectors in a strip of accumulators, and the side of a tile whose lines stay in the cache.
_STRIP_VECTORS, _TILE = 4, 16


def inner_loops(budget: Budget) -> Iterator[Loss]:
    for estimate in budget.estimates.values():
        stage = estimate.nest.stage
        if estimate.cycles >= LEAST_CYCLES and not stage.is_tensorized:
            yield from _Adviser(budget, estimate).losses()


def _may_follow(nest: Nest, order: Sequence[Loop]) -> bool:
    op, plan, leaves = nest.stage.op, nest.stage.plan, [each.axis for each in order]
    is_ordered = is_legal(lambda: check_reduction_order(op, plan.leaves, leaves))
    return is_ordered and misplaced_loop(op, plan.relations, leaves) is None


class _Adviser:
    def __init__(self, budget: Budget, estimate: Estimate) -> None:
        self._budget, self._words, self._estimate = budget, budget.words, estimate
        self._nest, self._threads = estimate.nest, budget.threads(estimate)
        self._strip = _STRIP_VECTORS * estimate.lanes

    def losses(self) -> Iterator[Loss]:
        budget, estimate, nest = self._budget, self._estimate, self._nest
        options = [(self._vectorized(e), e) for e in estimate.own[::-1] if self._may_vectorize(e)]
        clean = [pair for pair in options if not pair[0].missing]
        better, level = min(clean or options, key=lambda e: e[0].cycles, default=(None, None))
        if better and level and estimate.vector_level is None:
            saving = (estimate.computing - better.computing) / self._threads
            remedy = self._vectorizing(level)
            yield from budget.loss("scalar loop", nest, self._why_scalar(), remedy, saving)
        if saving := estimate.missing / self._threads:
            jump = max(estimate.jumps(), key=lambda each: each.access.buffer_bytes)
            mended = self._vectorizing(level) if clean and level else None
            if found := mended or self._packing(jump) or self._tiling(jump):
                yield from budget.loss("bad stride", nest, self._why_far(jump), found, saving)

    def _name(self, level: Level) -> str:
        name = self._words.loop(level.loop.var)
        is_own = level.nest is self._nest
        return name if is_own else f"{name} of {self._words.stage(level.nest.stage)}"

    def _why_scalar(self) -> str:
        estimate = self._estimate
        level = estimate.innermost or estimate.levels[-1]
        apart = [each for each in estimate.accesses if not is_adjacent(each.stride(level))]
        why = "no loop is vectorized"
        if estimate.is_chained(level):
            why = "it reduces, and terms are regrouped only where the schedule says so"
        elif apart:
            why = f"the elements of {self._words.name(apart[0].tensor)} are not adjacent along it"
        return f"{self._name(level)} stays scalar: {why}"

    def _why_far(self, jump: Jump) -> str:
        access, step = jump.access, abs(jump.access.stride(jump.far) or 0)
        return (
            f"{self._name(jump.far)} {'writes' if access.writes else 'reads'} "
            f"{self._words.name(access.tensor)} {amount(step, 'element')} apart, so each cache "
            f"line is gone before {self._name(jump.near)} comes back for the rest of it"
        )

    def _is_movable(self, level: Level) -> bool:
        budget, nest = self._budget, self._nest
        if level.nest is not nest or nest.mixes_axes:
            return False
        return budget.is_free(nest, level.loop) and not budget.is_pinned(nest, level.loop)

    def _may_vectorize(self, level: Level) -> bool:
        estimate, nest, loop = self._estimate, self._nest, level.loop
        if level.extent < _FEWEST_LANES or not self._is_movable(level):
            return False
        # A request cannot be taken back, and there is one vector loop.
        if any(e.kind is LoopKind.VECTORIZED and e is not level for e in estimate.levels):
            return False
        is_plain = not any(each.has_calls or each.dtype.lanes > 1 for each in nest.body)
        if not is_plain or not all(is_adjacent(each.stride(level)) for each in estimate.accesses):
            return False
        if loop.axis.reduces:
            return is_legal(lambda: check_lanes(nest.stage.op, loop.axis, self._strip))
        return _may_follow(nest, [*(each for each in nest.loops if each is not loop), loop])

    def _vectorized(self, level: Level) -> Estimate:
        extent = min(level.extent, self._strip)
        return self._estimate.with_innermost(level, extent, LoopKind.VECTORIZED)

    def _vectorizing(self, level: Level) -> Remedy:
        nest, loop, name = self._nest, level.loop, self._name(level)
        if loop.axis.reduces:
            remedy = Remedy(self._words, nest, f"reduce {name} in the lanes of a vector")
            lanes = min(self._strip, 1 << level.extent.bit_length() - 1, 64)
            remedy.call("vectorize_reduction", loop, f"lanes={lanes}")
            return remedy
        inside = nest.loops[nest.loops.index(loop) + 1 :]
        is_long = level.extent > self._strip or not isinstance(loop.extent, IntImm)
        is_cut = level.kind is LoopKind.PARALLEL or (is_long and nest.reduction is not None)
        what = f"a strip of {name}" if is_cut else name
        hint = f"move {what} innermost, and vectorize it" if inside else f"vectorize {what}"
        remedy = Remedy(self._words, nest, hint)
        vector = remedy.split(loop, self._strip)[1] if is_cut else remedy.loop(loop)
        if inside:
            remedy.call("reorder", *inside, vector)
        remedy.call("vectorize", vector)
        return remedy

    def _packing(self, jump: Jump) -> Remedy | None:
        """A copy pays if each of its elements is read many times."""
        nest, access = self._nest, jump.access
        is_reused = self._estimate.steps * access.element_bytes >= 8 * access.buffer_bytes
        if access.writes or not is_reused or jump.far.nest is not nest:
            return None
        if access.tensor not in nest.stage.op.input_tensors:
            return None
        read = next(each.load for each in nest.reads() if each.load.source is access.tensor)
        axes = [each for each in nest.roots if nest.offsets[each] in read.variables]
        axes.sort(key=lambda axis: jump.far.loop.axis in nest.leaves_under[axis])
        if not is_legal(lambda: packed_operands(nest.stage.op, axes, "")):
            return None
        copied, along = self._words.name(access.tensor), axes[-1].name
        remedy = Remedy(
            self._words,
            nest,
            f"pack {copied} so that it is contiguous along {along}",
        )
        op, rank = f"{remedy.stage}.op", len(nest.stage.op.axis)
        places = [next(at for at, own in enumerate(nest.roots) if own is each) for each in axes]
        given = [f"{op}.axis[{e}]" if e < rank else f"{op}.reduce_axis[{e - rank}]" for e in places]
        remedy.lines.append(f"s.pack({remedy.tensors[nest]}, [{', '.join(given)}])")
        return remedy

    def _tiling(self, jump: Jump) -> Remedy | None:
        """The far loop is cut short, and its outer piece goes outside the near one."""
        nest, far, near = self._nest, jump.far, jump.near
        names = self._name(near), self._name(far)
        if not (self._is_movable(far) and self._is_movable(near)):
            return Remedy(
                self._words, nest, f"arrange for a piece of {names[0]} to run inside {names[1]}"
            )
        start, end = nest.loops.index(near.loop), nest.loops.index(far.loop)
        between = nest.loops[start + 1 : end]
        order = [*nest.loops[:start], far.loop, near.loop, *between, *nest.loops[end + 1 :]]
        tiled = [
            replace(e, extent=min(e.extent, _TILE)) if e is far else e for e in self._estimate.own
        ]
        if not _may_follow(nest, order) or replace(self._estimate, own=tuple(tiled)).missing:
            return None
        side = None if between else self._register_tile(jump)
        why = "and transpose each tile in registers" if side else "so that its lines stay cached"
        remedy = Remedy(self._words, nest, f"tile {names[0]} and {names[1]}, {why}")
        near_outer, near_inner = remedy.split(near.loop, side or _TILE)
        far_outer, far_inner = remedy.split(far.loop, side or _TILE)
        remedy.call("reorder", near_outer, far_outer, near_inner, *between, far_inner)
        if side:
            remedy.call("unroll", near_inner)
            remedy.call("vectorize", far_inner)
        return remedy

    def _register_tile(self, jump: Jump) -> int | None:
        """The side of a square of vectors whose rows use half a cache line, if there is one."""
        nest, side = self._nest, CACHE_LINE // 2 // jump.access.element_bytes
        is_plain = nest.reduction is None and not any(each.has_calls for each in nest.body)
        is_square = jump.far.loop is nest.loops[-1] and jump.access.stride(jump.near) == 1
        is_free = all(
            e.kind is not LoopKind.VECTORIZED or e is jump.far for e in self._estimate.levels
        )
        fits = _FEWEST_LANES <= side <= min(self._estimate.lanes, _TILE)
        return (
            side if is_plain and is_square and is_free and fits and not jump.access.writes else None
        )
