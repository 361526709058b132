"""Schedule each pass of attention: threads share blocks of rows, which lie along the vectors.

A block's scores stay in the cache, its softmax needs no step across lanes, and the other side's
rows are broadcast from where they lie, with no packing.
"""

import math
from collections.abc import Mapping, Sequence

from treadle.autoscheduler import costs
from treadle.autoscheduler.copies import bound_variables, is_pack, shared_axis, stored_copies
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Sizes
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.scores import Pass, Scores
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.dtypes import FLOAT32
from treadle.ir.expr import IntImm, Var
from treadle.schedule.gathering import own_axes
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import root_ranges
from treadle.tensor.operation import PlaceholderOp

_MOST_TILE_ROWS = 8
# The terms of a row's statistic that are summed from zero.
_RUN = 64


def schedule_attention(
    schedule: Schedule, machine: Machine, given: Mapping[Var, int], chooser: Chooser
) -> set[Stage]:
    """Gives the stages that need nothing more."""
    inputs = [e.op.output(0) for e in schedule.stages if isinstance(e.op, PlaceholderOp)]
    sizes, done = Sizes(inputs, given), set[Stage]()
    # Later passes come first, while the stages that they copy still have their formulas.
    for each in Scores(schedule.outputs, sizes).passes:
        done |= _Pass(schedule, machine, sizes, each, chooser).apply()
    return done


class _Pass:
    def __init__(
        self, schedule: Schedule, machine: Machine, sizes: Sizes, found: Pass, chooser: Chooser
    ) -> None:
        self._schedule, self._machine, self._sizes, self._found = schedule, machine, sizes, found
        (self._lead, self._row), *_ = found.results.items()
        self._own = own_axes(schedule[self._lead].op, self._row, found.members)
        floats = [e.dtype for op in found.members for e in op.outputs if e.dtype.is_float]
        self._lanes = machine.vector_bytes // max([4, *(each.bytes for each in floats)])
        options = sorted((self._cycles(each), each) for each in (3, 2, 4, 1))
        self._vectors = chooser.pick("rows", schedule[self._lead], options)
        self._factor = self._vectors * self._lanes

    def _tile_rows(self, vectors: int) -> int:
        return min((self._machine.registers - vectors - 1) // vectors, _MOST_TILE_ROWS)

    def _cycles(self, vectors: int) -> float:
        """Of the products, with the rows that pad the last block."""
        rows, count = self._tile_rows(vectors), self._sizes.of(self._lead.shape[self._row])
        slots = rows + vectors
        step = max(
            rows * vectors / costs.ISSUE_WIDTH, slots / costs.LOAD_WIDTH, costs.LATENCY + 0.5
        )
        terms = 0
        for op in self._found.members:
            spans = root_ranges(self._schedule[op].plan.formula or self._schedule[op].op).values()
            terms += math.prod(self._sizes.of(each.extent) for each in spans)
        return terms / count * -(-count // (vectors * self._lanes)) * (step + 0.1 * slots) / rows

    def _note(self, stage: Stage, reason: str) -> None:
        self._schedule.reasons.append((stage.origin_op, reason))

    def apply(self) -> set[Stage]:
        schedule, found = self._schedule, self._found
        results = [op.output(0) for op in found.results]
        others = [op.output(0) for op in found.members if op not in found.results]
        made = schedule.cache_rows(results, list(found.results.values()), self._factor, others)
        copies = [schedule[each] for each in made if schedule[each].plan.whole_dimensions]
        if len(results) > 1:
            host = schedule[made[-1]]
            home = self._schedule_host(host, len(host.op.axis) - 2, [len(host.op.axis) - 1])
        else:
            host = schedule[self._lead]
            home = self._schedule_host(host, self._row, self._own)
        users = stored_copies(schedule, copies, host, 0)
        homes: dict[Stage, tuple[Stage, IterVar]] = {}
        for stage in users:
            stage.compute_at(*homes.get(stage, (host, home)))
            own = [e for e, readers in users.items() if readers == [stage]]
            products = [each for each in own if _is_read_in_place(each, stage)]
            if products and stage.op.reduction is None:
                homes |= dict.fromkeys(products, self._finish_tiles(stage, products[0]))
            elif stage.op.reduction is not None:
                self._schedule_reduction(stage, stage in homes)
            elif (across := _turned_axis(stage, copies)) is not None:
                self._transpose(stage, across, stage.op.axis[-1])
            else:
                stage.vectorize(stage.op.axis[-1])
        return {host, *copies}

    def _finish_tiles(self, stage: Stage, product: Stage) -> tuple[Stage, IterVar]:
        """Have an elementwise stage take each tile of a product from its registers."""
        *axes, lane = stage.op.axis
        shared = shared_axis(product)
        key = next(own for own, e in zip(axes, product.op.axis, strict=False) if e is shared)
        bands, row = stage.split(key, self._tile_rows(self._vectors))
        reorder(stage, [*(e for e in axes if e is not key), bands, row])
        stage.unroll(row)
        stage.vectorize(lane)
        return stage, bands

    def _extent(self, axis: IterVar) -> int:
        assert axis.dom is not None
        return self._sizes.of(axis.dom.extent)

    def _schedule_host(self, host: Stage, row: int, own: Sequence[int]) -> IterVar:
        """Gives the loop over blocks. The scores ignore the axes that are the host's `own`."""
        axes = host.op.axis
        batch = [axis for at, axis in enumerate(axes) if at != row and at not in own]
        blocks, rows = host.split(axes[row], self._factor)
        reorder(host, [*batch, blocks, *(axes[at] for at in own), rows])
        home = host.fuse(*batch, blocks) if batch else blocks
        if self._cycles(self._vectors) > 2 * costs.LAUNCH_CYCLES:
            host.parallel(home)
        if len(axes) - 1 in own:
            self._transpose(host, rows, axes[-1])
        else:
            host.vectorize(rows)
        self._note(
            host,
            f"it reduces scores, which are computed for {self._factor} values of "
            f"{axes[row].name} at a time, and never stored whole",
        )
        return home

    def _transpose(self, stage: Stage, across: IterVar, along: IterVar) -> None:
        """The stage is stored along one axis, and reads along the other."""
        side = min(self._lanes, 8)
        (bands, row), (blocks, lane) = stage.split(across, side), stage.split(along, side)
        reorder(stage, [bands, blocks, row, lane])
        stage.unroll(row)
        stage.vectorize(lane)

    def _schedule_reduction(self, stage: Stage, is_one_tile: bool) -> None:
        (*axes, lane), terms = stage.op.axis, stage.op.reduce_axis
        if (shared := shared_axis(stage)) is None:
            longest = max(terms, key=self._extent)
            if _is_float32_sum(stage) and _are_free(stage):
                _keep_small_terms(stage, stage.split(longest, _RUN)[1])
            reorder(stage, [*(e for e in stage.leaf_iter_vars if e.reduces), lane])
            stage.vectorize(lane)
            return
        bands, row = stage.split(shared, self._tile_rows(self._vectors))
        rest, longest = [e for e in axes if e is not shared], max(terms, key=self._extent)
        # A piece of the vector operand stays in the first cache while all the bands use it.
        piece = costs.L1_BYTES // 2 // (self._vectors * self._machine.vector_bytes)
        piece = 1 << piece.bit_length() - 1
        is_long = self._extent(longest) > 2 * piece or not isinstance(longest.dom.extent, IntImm)
        is_free = _are_free(stage) and stage.op.reduction.combiner.is_built_in
        if is_long and is_free and not is_one_tile:
            pieces, inner = stage.split(longest, piece)
            outer = [each for each in terms if each is not longest]
            reorder(stage, [*rest, *outer, pieces, bands, inner, row, lane])
            _keep_small_terms(stage, inner)
        else:
            reorder(stage, [*rest, bands, *terms, row, lane])
        stage.unroll(row)
        stage.vectorize(lane)


def _are_free(stage: Stage) -> bool:
    """Whether no range depends on a reduction axis."""
    return bound_variables(stage).isdisjoint(each.var for each in stage.op.reduce_axis)


def _is_float32_sum(stage: Stage) -> bool:
    combiner = stage.op.reduction.combiner.accumulating
    return (
        combiner.is_built_in and bool(combiner.plain_sums) and combiner.totals[0].dtype is FLOAT32
    )


def _keep_small_terms(stage: Stage, loop: IterVar) -> None:
    if _is_float32_sum(stage):
        stage.reduce_apart(loop)


def _is_read_in_place(product: Stage, reader: Stage) -> bool:
    sizes = ([*root_ranges(e.op).values()][: len(e.op.axis)] for e in (product, reader))
    shapes = {tuple(each.extent.serial for each in spans) for spans in sizes}
    return len(shapes) == 1 and shared_axis(product) is not None


def _turned_axis(stage: Stage, copies: Sequence[Stage]) -> IterVar | None:
    """The axis along which a pack's input is contiguous, if that is not the rows."""
    if not is_pack(stage, copies) or not stage.op.body[0].indices:
        return None
    used, (*_, last, lane) = stage.op.body[0].indices[-1].variables, stage.op.axis
    return last if last.var in used and lane.var not in used else None
