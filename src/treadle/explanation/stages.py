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
from treadle.lowering.stages import LoweredStage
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

    def stage(self, stage: LoweredStage | None) -> StageReport:
        study, regions = self._study, self._regions
        repeats, work = self._work.tell(stage) if self._work and stage else (None, "")
        return StageReport(
            name=study.words.stage(stage),
            source=stage.op.source if stage else study.source,
            formula=self._formula(stage),
            place=regions.place(stage) if regions and stage else "as it is written",
            region=regions.region(stage) if regions and stage else "",
            causes=tuple(regions.causes(stage) if regions and stage else ()),
            buffers=tuple(self._buffers.buffers(stage)),
            element=self._loops.element(stage),
            loops=tuple(self._loops.loops(stage)),
            guards=tuple(self._guards.guards[stage].values()),
            barriers=tuple(self._guards.barriers[stage]),
            repeats=repeats,
            work=work,
        )

    def _formula(self, stage: LoweredStage | None) -> str:
        words = self._study.words
        if stage is None or isinstance(stage.declared, ExternOp):
            return "hand-written code"
        if isinstance(scan := stage.declared, ScanOp):
            init, update = (listed(map(words.name, each)) for each in (scan.init, scan.update))
            return f"a scan from {init}, in steps of {update}"
        op, first = stage.op, stage.op.body[0]
        values = first.source if isinstance(first, Reduce) else op.body
        text = ", ".join(words.text(simplify(each, Facts())) for each in values)
        if isinstance(first, Reduce):
            where = "" if first.condition is TRUE else f", where {words.text(first.condition)}"
            text = f"{first.combiner.name}({text}) over {listed(e.name for e in first.axis)}{where}"
        return f"{words.element(words.stage(stage), [axis.var for axis in op.axis])} = {text}"
