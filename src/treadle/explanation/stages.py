"""Gathering what the tellers say of each stage."""

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.explanation.buffers import BufferTeller
from treadle.explanation.guards import GuardTeller
from treadle.explanation.loops import LoopTeller
from treadle.explanation.recomputation import WorkTeller
from treadle.explanation.regions import RegionTeller
from treadle.explanation.reports import Loss, StageReport
from treadle.explanation.study import Study
from treadle.explanation.words import listed
from treadle.ir.expr import TRUE
from treadle.lowering.stages import Unit
from treadle.tensor.extern import ExternOp
from treadle.tensor.reduction import Reduce
from treadle.tensor.scan import ScanOp


class StageTeller:
    def __init__(self, study: Study, buffers: BufferTeller) -> None:
        self._study, self._buffers = study, buffers
        self._loops, self._guards = LoopTeller(study), GuardTeller(study)
        self._regions = study.layout and RegionTeller(study, study.layout)
        self._work = study.layout and WorkTeller(study, study.layout)

    @property
    def losses(self) -> list[Loss]:
        """Those of the stages that have been told of."""
        return self._loops.losses + (self._work.losses if self._work else [])

    def stage(self, unit: Unit | None) -> StageReport:
        study, regions = self._study, self._regions
        repeats, work = self._work.tell(unit) if self._work and unit else (None, "")
        return StageReport(
            name=study.words.stage(unit),
            source=unit.op.source if unit else study.source,
            formula=self._formula(unit),
            place=regions.place(unit) if regions and unit else "as it is written",
            region=regions.region(unit) if regions and unit else "",
            causes=tuple(regions.causes(unit) if regions and unit else ()),
            buffers=tuple(self._buffers.buffers(unit)),
            element=self._loops.element(unit),
            loops=tuple(self._loops.loops(unit)),
            guards=tuple(self._guards.guards[unit].values()),
            barriers=tuple(self._guards.barriers[unit]),
            repeats=repeats,
            work=work,
        )

    def _formula(self, unit: Unit | None) -> str:
        words = self._study.words
        if unit is None or isinstance(unit.declared, ExternOp):
            return "hand-written code"
        if isinstance(scan := unit.declared, ScanOp):
            init, update = (listed(map(words.name, each)) for each in (scan.init, scan.update))
            return f"a scan from {init}, in steps of {update}"
        op, first = unit.op, unit.op.body[0]
        values = first.source if isinstance(first, Reduce) else op.body
        text = ", ".join(words.text(simplify(each, Facts())) for each in values)
        if isinstance(first, Reduce):
            where = "" if first.condition is TRUE else f", where {words.text(first.condition)}"
            text = f"{first.combiner.name}({text}) over {listed(e.name for e in first.axis)}{where}"
        return f"{words.element(words.stage(unit), [axis.var for axis in op.axis])} = {text}"
