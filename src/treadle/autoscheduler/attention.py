"""Schedule each pass of attention: threads share blocks of rows, which lie along the vectors.

A block's scores stay in the cache, its softmax needs no step across lanes, and the other side's
rows are broadcast from where they lie, with no packing.
"""

import math
from collections.abc import Mapping, Sequence

from treadle.autoscheduler import costs
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Sizes
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.scores import Pass, Scores
from treadle.autoscheduler.vectorization import reorder
from treadle.ir.expr import IntImm, Load, Var
from treadle.ir.walk import loads
from treadle.schedule.row_blocks import own_axes
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import root_ranges
from treadle.tensor.operation import PlaceholderOp, Tensor

_MOST_TILE_ROWS = 8
# Storing a score and loading it again costs about this many operations.
_STORING = 6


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
        step = max(rows * vectors / costs.ISSUE_WIDTH, slots / costs.LOAD_WIDTH, costs.LATENCY + 0.5)
        terms = 0
        for op in self._found.members:
            spans = root_ranges(op).values()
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
        host = schedule[made[-1] if len(results) > 1 else self._lead]
        row = len(host.op.axis) - 2 if len(results) > 1 else self._row
        home = self._schedule_host(host, row, copies)
        stored = self._inline(copies, host)
        for stage in reversed(stored):
            stage.compute_at(host, home)
            self._schedule_copy(stage)
        return {host, *copies}

    def _schedule_host(self, host: Stage, row: int, copies: Sequence[Stage]) -> IterVar:
        axes = host.op.axis
        shared = [e for at, e in enumerate(axes) if at != row and not self._is_own(host, at)]
        own = [e for at, e in enumerate(axes) if at != row and self._is_own(host, at)]
        blocks, rows = host.split(axes[row], self._factor)
        reorder(host, [*shared, blocks, *own, rows])
        home = host.fuse(*shared, blocks) if shared else blocks
        if self._cycles(self._vectors) > 2 * costs.LAUNCH_CYCLES:
            host.parallel(home)
        if own and own[-1] is axes[-1]:
            self._transpose(host, rows, own[-1])
        else:
            host.vectorize(rows)
        self._note(
            host,
            f"it weighs by scores, which are computed for {self._factor} values of "
            f"{axes[row].name} at a time, and never stored whole",
        )
        return home

    def _is_own(self, host: Stage, at: int) -> bool:
        if len(self._found.results) > 1:
            return at == len(host.op.axis) - 1
        return at in self._own

    def _transpose(self, stage: Stage, across: IterVar, along: IterVar) -> None:
        """The stage is stored along one axis, and read along the other."""
        side = min(self._lanes, 8)
        (bands, row), (blocks, lane) = stage.split(across, side), stage.split(along, side)
        reorder(stage, [bands, blocks, row, lane])
        stage.unroll(row)
        stage.vectorize(lane)

    def _inline(self, copies: Sequence[Stage], host: Stage) -> list[Stage]:
        """Gives the copies that are stored."""
        graph, stored = self._schedule.graph, []
        # The stored stages that compute each copy.
        users: dict[Stage, set[Stage]] = {host: {host}}
        for stage in reversed(copies):
            readers = {user for each in graph.readers(stage) for user in users[each]}
            repeats = any(self._is_repeated(stage, each) for each in readers)
            cost = costs.operation_count(stage.op.body) + len(loads(stage.op.body)) - 1
            is_pack = isinstance(stage.op.body[0], Load) and stage.op.input_tensors[0].op not in {
                each.origin_op for each in copies
            }
            if (
                stage.op.reduction is None
                and not is_pack
                and (not cost or (not repeats and cost * (len(readers) - 1) <= _STORING))
            ):
                stage.compute_inline()
                users[stage] = readers
            else:
                users[stage] = {stage}
                stored.append(stage)
        return stored[::-1]

    def _is_repeated(self, stage: Stage, reader: Stage) -> bool:
        """Whether the reader has more loops, and so would compute each element many times."""

        def count(each: Stage) -> int:
            return sum(not _is_one(e.extent) for e in root_ranges(each.op).values())

        return count(reader) > count(stage)

    def _schedule_copy(self, stage: Stage) -> None:
        *axes, lane = stage.op.axis
        reads = loads(stage.op.body if stage.op.reduction is None else stage.op.reduction.source)
        terms = stage.op.reduce_axis
        if not terms:
            (first, *_) = reads or [None]
            is_pack = isinstance(stage.op.body[0], Load) and isinstance(first.source, Tensor)
            if is_pack and axes[-1].var in first.indices[-1].variables and lane.var not in first.indices[-1].variables:
                self._transpose(stage, axes[-1], lane)
            else:
                stage.vectorize(lane)
            return
        # An axis along which the vector operand is used again.
        vectors = [each for each in reads if lane.var in each.variables]
        ranges = {var for e in root_ranges(stage.op).values() for var in e.min.variables | e.extent.variables}
        shared = [
            e
            for e in axes
            if not _is_one(e.dom.extent)
            and e.var not in ranges
            and any(e.var in each.variables for each in reads)
            and not any(e.var in each.variables for each in vectors)
        ]
        if not shared or stage.op.num_outputs > 1:
            reorder(stage, [*terms, lane])
            stage.vectorize(lane)
            return
        bands, row = stage.split(shared[-1], self._tile_rows(self._vectors))
        rest = [each for each in axes if each is not shared[-1]]
        longest = max(terms, key=lambda e: self._sizes.of(e.dom.extent))
        piece = costs.L1_BYTES // 2 // (self._vectors * self._machine.vector_bytes)
        piece = 1 << piece.bit_length() - 1
        if stage.op.reduction.combiner.is_built_in and self._sizes.of(longest.dom.extent) > 2 * piece:
            pieces, inner = stage.split(longest, piece)
            outer = [each for each in terms if each is not longest]
            reorder(stage, [*rest, *outer, pieces, bands, inner, row, lane])
        else:
            reorder(stage, [*rest, bands, *terms, row, lane])
        stage.unroll(row)
        stage.vectorize(lane)


def _is_one(size: object) -> bool:
    return isinstance(size, IntImm) and size.value == 1
