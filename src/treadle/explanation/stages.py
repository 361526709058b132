"""Assemble each stage's report from those of its region, loops, guards and buffers."""

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.explanation.buffers import BufferReporter
from treadle.explanation.guards import GuardReporter
from treadle.explanation.loops import LoopReporter
from treadle.explanation.recomputation import WorkReporter
from treadle.explanation.regions import RegionReporter
from treadle.explanation.reports import Loss, StageReport
from treadle.explanation.study import Study
from treadle.explanation.words import Words, listed
from treadle.ir.expr import TRUE
from treadle.lowering.stages import LoweredStage
from treadle.tensor.extern import ExternOp
from treadle.tensor.reduction import Reduce
from treadle.tensor.scan import ScanOp


def stage_reports(
    study: Study, buffers: BufferReporter
) -> tuple[dict[LoweredStage | None, StageReport], list[Loss]]:
    loops, guards = LoopReporter(study), GuardReporter(study)
    regions = study.layout and RegionReporter(study, study.layout)
    counter = study.layout and WorkReporter(study, study.layout)
    reports = {}
    for stage in study.stages:
        repeats, work = counter.report(stage) if counter and stage else (None, "")
        reports[stage] = StageReport(
            name=study.words.stage(stage),
            source=stage.op.source if stage else study.source,
            formula=_formula(stage, study.words),
            place=regions.place(stage) if regions and stage else "as it is written",
            region=regions.region(stage) if regions and stage else "",
            causes=tuple(regions.causes(stage) if regions and stage else ()),
            buffers=tuple(buffers.buffers(stage)),
            element=loops.element(stage),
            loops=tuple(loops.loops(stage)),
            guards=tuple(guards.guards[stage].values()),
            barriers=tuple(guards.barriers[stage]),
            repeats=repeats,
            work=work,
            reasons=tuple(study.reasons.get(stage.declared, ()) if stage else ()),
        )
    return reports, loops.losses + (counter.losses if counter else [])


def _formula(stage: LoweredStage | None, words: Words) -> str:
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
