"""Bound inference: the region of each stage, worked out from consumers to producers."""

from collections import defaultdict
from collections.abc import Sequence

from treadle.arith.facts import Facts
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.errors import ScheduleError
from treadle.ir.expr import Binary, Expr, Indexable, Load, Op, Select, Var
from treadle.ir.memory import Sharing
from treadle.ir.ops import conjunction, const
from treadle.ir.walk import load_rewriter, loads, substitution
from treadle.lowering.boxes import Box, Interval, Reach, union, whole_box
from treadle.lowering.inline import Inliner
from treadle.lowering.nest import Nest, Placement, Read, RegionRange
from treadle.lowering.placement import Placer, enclosing, is_inside, thread_loops
from treadle.lowering.stages import AttachPoint, LoweredStage, Program
from treadle.tensor.extern import ExternOp
from treadle.tensor.indexed import root_ranges
from treadle.tensor.operation import Operation
from treadle.tensor.scan import ScanOp

# A constant bound of a symbolic extent is not worth allocating beyond this.
_LARGEST_FIXED_EXTENT = 1 << 16


class Regions:
    """The nest of every stage that is computed, in `nests`, consumers first."""

    def __init__(self, program: Program, required: dict[Operation, Box], facts: Facts) -> None:
        self.nests: dict[LoweredStage, Nest] = {}
        self.reads: dict[Indexable, list[Read]] = defaultdict(list)
        # For each stage whose region is inferred from its readers: the index range of each read.
        self.causes: dict[LoweredStage, dict[Read, Reach]] = {}
        self._required, self._facts = required, facts
        self._stage_of: dict[Indexable, LoweredStage] = {
            tensor: stage for stage in program.stages for tensor in stage.tensors
        }
        self._placer = Placer(program.stages, facts)
        self.inliner = inliner = Inliner(program.stages, facts)
        for stage in reversed(program.stages):
            reads = [read for tensor in stage.tensors for read in self.reads[tensor]]
            if stage.inlined or not (reads or stage.whole or stage.home):
                continue
            nest = self.nests[stage] = self._nest(stage, inliner.body_of(stage), reads)
            for read in nest.reads():
                self.reads[read.load.source].append(read)

    def _box(self, op: Operation) -> Box:
        return self._required[op] if op in self._required else whole_box(op.shape, self._facts)

    def _nest(self, stage: LoweredStage, body: list[Expr], reads: list[Read]) -> Nest:
        host = None
        if stage.home is not None:
            # A scan's init or update computes the rows that the scan asks for, whoever reads them.
            host = None if stage.attach_point is None else self.nests[stage.attach_point.host]
            reads = [read for read in reads if read.nest is host]
        elif stage.attach_point is not None:
            host = self._checked_host(stage, stage.attach_point, reads)
        place, box = self._placer.place(stage, host, reads), self._box(stage.declared)
        if isinstance(stage.declared, ScanOp | ExternOp):
            region = [RegionRange(each.min, each.extent) for each in root_ranges(stage.op).values()]
        elif not reads or (host is None and (stage.whole or stage.declared in self._required)):
            region = [RegionRange(each.low.expr(), each.extent.expr()) for each in box]
        else:
            # An intrinsic needs a whole tile, even of a tensor that is smaller.
            users = [stage, *(read.nest.stage for read in reads)]
            is_tile = host is not None and any(each.is_tensorized for each in users)
            self.causes[stage] = self._reaches(reads, place)
            reach = zip(union(self.causes[stage].values(), place.facts), box, strict=True)
            region = [_region_range(*ends, each, place.facts, is_tile) for ends, each in reach]
            # The threads of a GPU share the rows of a block.
            is_shared_out = stage.plan.reads_whole and place.scope.sharing is Sharing.THREAD
            for at in () if is_shared_out else stage.plan.whole_dimensions:
                region[at] = RegionRange(box[at].low.expr(), box[at].extent.expr())
            if stage.home is not None:
                region[1:] = [RegionRange(each.low.expr(), each.extent.expr()) for each in box[1:]]
        if stage.written_through and stage.attach_point is not None:
            _check_disjoint_tiles(stage.name, stage.attach_point, region, place.facts)
        origin_box, origin = [], stage.op.origin
        if origin is not None:
            shape = origin.op.output(origin.output).shape
            origin_box = self._required.get(origin.op) or whole_box(shape, self._facts)
        return Nest(stage, body, region, origin_box, place)

    def _checked_host(
        self, stage: LoweredStage, attach_point: AttachPoint, reads: list[Read]
    ) -> Nest:
        host = self.nests.get(attach_point.host)
        outside = [read for read in reads if not is_inside(read, host, attach_point.position + 1)]
        if host is not None and not outside:
            return host
        choices = [
            f"compute_at {loop.axis.name} of {nest.stage.name}"
            for nest, depth in enclosing(reads[0].nest, reads[0].level)
            for level, loop in reversed(list(enumerate(nest.loops[:depth], 1)))
            if all(is_inside(read, nest, level) for read in reads)
        ]
        reader = outside[0].nest.stage.name
        if outside[0].nest is host:
            reader = f"the bounds or the initial value of {reader}"
        place = attach_point.host.plan.leaves[max(attach_point.position, 0)].name
        raise ScheduleError(
            f"{stage.name} cannot be computed at {place} of "
            f"{attach_point.host.name}: it is also read outside that loop, by {reader}",
            source=attach_point.source,
            hint=f"use {' or '.join([*choices[:4], 'compute_root'])}",
        )

    def reach(self, reads: Sequence[Read], place: Placement) -> Reach:
        """What `reads` touch in one iteration at `place`, over all the threads that share it."""
        return union(self._reaches(reads, place).values(), place.facts)

    def _reaches(self, reads: Sequence[Read], place: Placement) -> dict[Read, Reach]:
        host, level = place.host, place.level
        around = thread_loops(host, level) if place.common_along else []
        spanned = [loop for loop in around if loop.thread in place.common_along]
        reaches: dict[Read, Reach] = {}
        as_owners = substitution({twin.var: owner.var for twin, owner in place.twins.items()})
        by_place: dict[Nest, list[Read]] = defaultdict(list)
        for read in reads:
            by_place[read.nest].append(read)
        for nest, group in by_place.items():
            extents = {loop.var: loop.extent for loop in spanned}
            fixed = level if nest is host else 0
            inside = [loop for loop in nest.loops[fixed:] if loop not in place.twins]
            expand, running = nest.running([e.axis for e in inside + spanned if e in nest.loops])
            facts = place.facts if nest is host else nest.facts_at(0)
            for loop in place.twins:
                if loop in nest.loops and not facts.depth(loop.var):
                    facts = facts.within(loop.var, simplify(loop.extent, facts), is_entered=False)
            spans = zip(nest.roots, nest.windows, strict=False)
            needed = {axis: e.needed for axis, e in spans if e.needed is not None}
            for loop in running:
                extents[loop.var] = simplify(needed.get(loop.axis, loop.extent), facts)
                facts = facts.within(loop.var, extents[loop.var], is_entered=False)
            if nest is not host:
                extents |= _extents_between(nest, place)
            for guard in map(
                expand, nest.domain_guards if nest.stage.plan.whole_dimensions else ()
            ):
                # A padded tile starts inside its tensor, so only its end is ever clamped.
                if not guard.has_loads:
                    facts = facts.assuming(simplify(guard, facts))
            for read in group:
                reaches[read] = []
                for index in read.load.indices:
                    position, ends = linear(expand(index), facts), []
                    for upper in (False, True):
                        bound = extreme(position, extents, facts, upper)
                        if bound is not None and place.twins:
                            bound = Linear.of(as_owners(bound.expr()))
                        ends.append(self._hoisted(bound, host))
                    reaches[read].append((ends[0], ends[1]))
        return reaches

    def _hoisted(self, bound: Linear | None, host: Nest | None) -> Linear | None:
        """A bound that is safe to evaluate before the reads, and outside their guards."""
        if bound is None or not any(atom.has_loads for atom in bound.terms):
            return bound
        stages = [self._stage_of.get(load.source) for load in loads(bound.terms)]
        # A scalar has no region to get wrong.
        ready = all(
            e is None or (e.at_root and (e.declared in self._required or not e.op.axis))
            for e in stages
        )
        if host is None or not ready:
            return None
        return Linear.of(load_rewriter(self.clipped_load)(bound.expr()))

    def clipped_load(self, load: Load) -> Expr:
        """The load where it is within its tensor's required region, and zero elsewhere."""
        stage = self._stage_of.get(load.source)
        box = (
            whole_box(load.source.shape, self._facts)
            if stage is None
            else self._box(stage.declared)
        )
        inside = conjunction(
            Binary(op, index, bound.expr())
            for index, interval in zip(load.indices, box, strict=True)
            for op, bound in ((Op.GE, interval.low), (Op.LE, interval.high))
        )
        return Select(inside, load, const(0, load.dtype))


def _extents_between(nest: Nest, place: Placement) -> dict[Var, Expr]:
    """The loops around `nest` that run within one iteration at `place`."""
    extents, host, level = {}, place.host, place.level
    for outer, depth in enclosing(nest, 0):
        for position in range(level if outer is host else 0, depth):
            loop = outer.loops[position]
            extents[loop.var] = simplify(loop.extent, outer.facts_at(position))
        if outer is host:
            break
        for loop in outer.placement.owners:
            extents[loop.var] = simplify(loop.extent, outer.placement.facts)
    for loop in place.twins:
        extents.pop(loop.var, None)
    return extents


def _check_disjoint_tiles(
    name: str, attach_point: AttachPoint, region: Sequence[RegionRange], facts: Facts
) -> None:
    for dimension, span in enumerate(region):
        for atom, stride in linear(span.start, facts).terms.items():
            overlaps = facts.proves(Linear.of(span.extent) - abs(stride) - 1)
            if overlaps and isinstance(atom, Var) and facts.depth(atom):
                raise ScheduleError(
                    f"the argument {name} is computed inside {attach_point.host.name}, so it is "
                    "written tile by tile, and those tiles do not partition it: in "
                    f"dimension {dimension} they are {span.extent} long and {abs(stride)} apart",
                    source=attach_point.source,
                    hint=f"use compute_root and bind the loops of {name}, or leave it out of the "
                    "arguments",
                )


def _is_invariant(form: Linear, facts: Facts) -> bool:
    loaded = any(atom.has_loads for atom in form.terms)
    return not loaded and not any(facts.depth(var) for var in form.variables)


def _region_range(
    low: Linear | None, high: Linear | None, box: Interval, facts: Facts, is_tile: bool
) -> RegionRange:
    """A range that covers `low` to `high`, and has the same extent in every iteration."""
    read = Interval(*(linear(end.expr(), facts) for end in (low or box.low, high or box.high)))
    extent: Linear | None = linear(read.extent.expr(), facts)
    is_tile = is_tile and extent is not None and not extent.terms
    varies = extent is not None and not _is_invariant(extent, facts)
    if extent is not None and varies:
        most = facts.greatest(extent)
        is_modest = most <= _LARGEST_FIXED_EXTENT or not box.extent.terms
        extent = Linear.of(most) if is_modest else None
    # A symbolic size that is rounded up to whole tiles may equal its box, and is mostly more.
    spare = None if extent is None else extent - box.extent
    is_larger = spare is not None and facts.proves(spare - (not spare.terms))
    start = read.low
    if extent is None or (is_larger and not is_tile):
        start, extent = read.low if facts.proves(read.low - box.low) else box.low, box.extent
    # A small bound, as a clamped stencil has, wastes too little to be worth the longer formulas.
    is_whole = varies and facts.proves(extent - box.extent)
    needed = (read.high - start + 1).expr() if is_whole else None
    return RegionRange(start.expr(), extent.expr(), (read, box), needed)
