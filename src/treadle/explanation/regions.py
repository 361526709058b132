"""Report where a stage is computed, its region, and the reads that determine that region."""

from collections.abc import Iterator, Sequence

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.explanation.study import Study
from treadle.explanation.words import amount, listed
from treadle.ir.memory import Thread
from treadle.lowering.boxes import Reach
from treadle.lowering.nest import Nest, Read
from treadle.lowering.placement import thread_loops
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage
from treadle.lowering.windows import slide_of
from treadle.tensor.extern import ExternOp
from treadle.tensor.scan import ScanOp

# With more reads than this, only those that set an end of the region are shown.
_MOST_READS = 6


class RegionReporter:
    def __init__(self, study: Study, layout: Layout) -> None:
        self._uses, self._layout, self._words = study.inlined_uses, layout, study.words
        self._nests = layout.regions.nests
        self._arguments = set(study.function.params)
        self._root_copies = {u.declared: u for u in layout.program.stages if u.whole and u.at_root}

    def place(self, stage: LoweredStage) -> str:
        words, nest = self._words, self._nests.get(stage)
        if stage.inlined:
            hosts = [words.stage(u) for t in stage.tensors for u, _ in self._uses.get(t, ())]
            place = f"inlined into {listed(hosts) or 'nothing'} ({stage.plan.inlined_at})"
        elif nest is None:
            return "nowhere: nothing reads it"
        elif nest.host is None or stage.attach_point is None:
            place = "at the root" + (", as one kernel" if stage.is_persistent else "")
        else:
            place = f"{self._inside(nest, nest.host)} ({stage.attach_point.source})"
        if nest is not None and (slide := slide_of(nest)) is not None:
            place += f"; its window slides by {amount(slide.step, 'row')}, and keeps the rest"
        if stage.written_through:
            return f"{place}; each tile is also copied to the caller's array"
        if self._root_copies.get(stage.declared, stage) is not stage:
            return f"{place}; the caller's array is computed separately, at the root"
        return place

    def _inside(self, nest: Nest, host: Nest) -> str:
        name, level = self._words.stage(host.stage), nest.placement.level
        if not level:
            return f"inside {name}, ahead of its loops"
        loop = host.loops[level - 1]
        bound = f", which is {loop.thread}" if loop.thread else ""
        return f"in each iteration of {self._words.loop(loop.var)} of {name}{bound}"

    def region(self, stage: LoweredStage) -> str:
        nest, name = self._nests.get(stage), self._words.stage(stage)
        if nest is None:
            return ""
        if not stage.tensors:
            return f"all of {listed(map(self._words.name, stage.declared.outputs))}"
        facts, count = nest.placement.facts, Linear.of(1)
        for interval in nest.windows:
            count *= linear(interval.extent, facts)
        size = amount(self._words.size(count.expr()), "element")
        return f"{self._box(name, _region(nest), facts)}, {size}"

    def _box(self, name: str, reach: Reach, facts: Facts) -> str:
        """In Python's slices, or as `start : +length`. An end that is not known is left out."""

        def text(end: Linear | None) -> str:
            return "" if end is None else self._words.text(simplify(end.expr(), facts))

        spans = []
        for low, high in reach:
            first, after = text(low), text(high and high + 1)
            if low and high and low.terms and not (length := high - low + 1).terms:
                after = f"+{length.constant}"
            gap = " : " if " " in first + after else ":"
            spans.append(first if first and first == text(high) else first + gap + after)
        return f"{name}[{', '.join(spans) or '()'}]"

    def causes(self, stage: LoweredStage) -> list[str]:
        nest = self._nests.get(stage)
        if nest is None:
            return []
        if isinstance(stage.declared, ScanOp | ExternOp):
            kind = "a scan" if isinstance(stage.declared, ScanOp) else "hand-written code"
            return [f"{kind} is always computed in full"]
        if stage.home is not None:
            rows = "the first rows" if stage.home.is_init else "one row at each time step"
            return [f"it fills {rows} of {stage.home.scan.name}"]
        if (reaches := self._layout.regions.causes.get(stage)) is not None:
            reads = [(self._read(read), reach) for read, reach in reaches.items()]
            return [*self._reads(nest, reads), *self._sharing(nest), *self._widening(nest)]
        if stage.whole:
            buffers = self._layout.storage.buffers
            is_given = any(buffers[tensor] in self._arguments for tensor in stage.tensors)
            why = "an argument" if is_given else "a result, or a scan or hand-written code takes it"
            return [f"all of it, because it is {why}"]
        reads = []
        for read in reversed(self._layout.required.reads.get(stage.declared, [])):
            where = f" where {' and '.join(map(self._words.text, read.conditions))}"
            text = f"{read.reader.name} reads {self._words.text(simplify(read.load, Facts()))}"
            reads.append((text + where * bool(read.conditions), read.reach))
        return self._reads(nest, reads) or ["no element of it is ever read"]

    def _read(self, read: Read) -> str:
        nest, words = read.nest, self._words
        facts = nest.facts_at(len(nest.loops))
        indices = [simplify(nest.expand(index), facts) for index in read.load.indices]
        loaded = words.element(words.name(read.load.source), indices)
        text = f"{words.stage(nest.stage)} reads {loaded}"
        through = [
            words.name(element.source)
            for element in self._layout.regions.inliner.elements[nest.stage]
            if read.load.source in self._layout.regions.inliner.inputs_of(element.source)
        ]
        is_direct = read.load.source in nest.stage.op.input_tensors
        return text if is_direct or not through else f"{text} through the inlined {listed(through)}"

    def _reads(self, nest: Nest, reads: Sequence[tuple[str, Reach]]) -> list[str]:
        facts, name = nest.placement.facts, self._words.stage(nest.stage)
        roles: list[list[str]] = [[] for _ in reads]
        for dimension, axis in enumerate(nest.stage.op.axis if len(reads) > 1 else ()):
            for side, end in enumerate(("start", "end")):
                bounds = [reach[dimension][side] for _, reach in reads]
                deciding = _deciding(bounds, bool(side), facts)
                for at in deciding if len(deciding) < len(reads) else ():
                    roles[at].append(f"the {end} of {axis.name}")
        shown = range(len(reads)) if len(reads) <= _MOST_READS else _firsts(roles)
        lines, whole = [], self._box(name, _region(nest), facts)
        for at in shown:
            text, reach = reads[at]
            role = f", and so sets {listed(roles[at])}" if roles[at] else ""
            span = self._box(name, reach, facts)
            lines.append(f"{text}, which spans {'all of it' if span == whole else span}{role}")
        if rest := len(reads) - len(lines):
            lines.append(f"and {amount(rest, 'more read')}")
        return lines

    def _sharing(self, nest: Nest) -> Iterator[str]:
        place, words = nest.placement, self._words
        reads = self._layout.regions.causes[nest.stage] if place.common_along else {}
        readers = {read.nest for read in reads}
        bound = {loop.thread for each in readers for loop in thread_loops(each, len(each.loops))}
        if common := [axis for axis in Thread if axis in place.common_along & bound]:
            yield f"all the threads along {listed(common)} share one region"
        if place.owners:
            axes = listed(words.name(loop.var) for loop in place.owners)
            yield f"each thread along {axes} computes only what it will read"

    def _widening(self, nest: Nest) -> Iterator[str]:
        facts, reaches = nest.placement.facts, self._layout.regions.causes[nest.stage].values()
        for at, (axis, interval) in enumerate(zip(nest.stage.op.axis, nest.windows, strict=True)):
            if not interval.clips:
                yield f"along {axis.name} it is padded, and so is computed whole"
                continue
            read, extent = interval.clips[0].extent, self._words.text(interval.extent)
            if any(end is None for reach in reaches for end in reach[at]):
                why = "have no bound that is known in advance, so the region has all that is needed"
            elif simplify(read.expr(), facts) is simplify(interval.extent, facts):
                continue
            elif facts.proves(read - Linear.of(interval.extent) - 1):
                why = f"span more than the {extent} that are needed in all"
            else:
                span = self._words.text(read.expr())
                why = f"span {span}, and the region has one length in every iteration, {extent}"
            yield f"along {axis.name} the reads {why}"


def _region(nest: Nest) -> Reach:
    facts = nest.placement.facts
    spans = [(linear(each.start, facts), linear(each.extent, facts)) for each in nest.windows]
    return [(start, start + extent - 1) for start, extent in spans]


def _deciding(bounds: Sequence[Linear | None], upper: bool, facts: Facts) -> list[int]:
    """The positions of the bounds that no other bound is sure to exceed."""
    known = [bound * (1 if upper else -1) for bound in bounds if bound is not None]
    if len(known) < len(bounds):
        return [at for at, bound in enumerate(bounds) if bound is None]
    best = {form.key: form for form in sorted(known, key=lambda form: form.constant)}
    others = list(best.values())[: 2 * _MOST_READS]
    return [
        at
        for at, form in enumerate(known)
        if form.constant == best[form.key].constant
        and not any(each.key != form.key and facts.proves(each - form) for each in others)
    ]


def _firsts(roles: Sequence[Sequence[str]]) -> list[int]:
    """The first read to have each role."""
    firsts: dict[str, int] = {}
    for at, own in enumerate(roles):
        firsts = dict.fromkeys(own, at) | firsts
    return sorted({*firsts.values()}) or [0]
