"""Report each loop's range, origin and binding, and the loops that run slower than they might."""

from collections import defaultdict

from treadle.arith.simplify import simplify
from treadle.explanation.owners import Site
from treadle.explanation.reports import LoopReport, Loss, LossKind
from treadle.explanation.study import Study
from treadle.explanation.words import amount, listed
from treadle.ir.expr import ONE, ZERO, Binary, Expr, IntImm, Op, Var
from treadle.ir.memory import Thread
from treadle.ir.stmt import For, LoopKind, OnDevice
from treadle.lowering.nest import Loop, Nest
from treadle.lowering.placement import enclosing
from treadle.lowering.stages import LoweredStage
from treadle.passes.remarks import Remark, Topic
from treadle.schedule.relations import Fuse, Rebase, Relation, Split, ends
from treadle.tensor.axis import IterVar
from treadle.tensor.extern import ExternOp
from treadle.tensor.scan import ScanOp

# A shorter loop is not worth vectorizing.
_FEWEST_LANES = 4
_IN_LANES = "call vectorize_reduction on it, or vectorize a spatial loop inside it"
_SIMPLER = "vectorize an innermost loop, along the last dimension, with only arithmetic inside"


def _binding(kind: LoopKind, thread: Thread | None) -> str:
    return str(thread or ("serial" if kind is LoopKind.SERIAL else kind))


def _is_short(extent: Expr) -> bool:
    return isinstance(extent, IntImm) and extent.value < _FEWEST_LANES


class LoopReporter:
    """Reporting a stage's loops also adds to `losses`."""

    def __init__(self, study: Study) -> None:
        self._study, self._words = study, study.words
        self.losses: list[Loss] = []
        # A pass that cuts a loop into pieces gives them new variables, and the same source.
        self._remarks: dict[int, list[Remark]] = defaultdict(list)
        for topic in (Topic.VECTOR, Topic.SCALAR, Topic.SERIAL):
            for each in study.remarks[topic]:
                loop = each.subject
                self._remarks[id(loop.var if isinstance(loop, For) else loop)].append(each)
                if isinstance(loop, For) and study.owners.of(loop.var) is None:
                    self._remarks[id(loop.source)].append(each)
        self._vectorize_calls = {e.source for e in study.history if e.primitive == "vectorize"}
        self._code: dict[LoweredStage | None, list[For]] = defaultdict(list)
        self._launches: dict[LoweredStage | None, dict[Thread, Expr]] = {}
        kernels: dict[Site | None, dict[Thread, Expr]] = {None: {}}
        for site in study.sites:
            stmt = site.stmt
            kernels[site] = dict(stmt.extents) if type(stmt) is OnDevice else kernels[site.parent]
            if type(stmt) is OnDevice or kernels[site]:
                self._launches.setdefault(site.owner, kernels[site])
            if isinstance(site.stmt, For):
                self._code[site.owner].append(site.stmt)
        self._idle: dict[object, list[Thread]] = defaultdict(list)
        for each in study.remarks[Topic.IDLE]:
            assert isinstance(each.subject, tuple)
            stage, axis = each.subject
            if self._launches.get(stage, {}).get(axis, ONE) is not ONE:
                self._idle[stage].append(axis)

    def _lose(self, kind: LossKind, stage: LoweredStage | None, message: str, hint: str) -> None:
        self.losses.append(Loss(kind, self._words.stage(stage), message, hint))

    def loops(self, stage: LoweredStage | None) -> list[LoopReport]:
        layout = self._study.layout
        if stage is None or layout is None or isinstance(stage.declared, ExternOp):
            return [self._handwritten(stage, loop) for loop in self._code[stage] if loop.source]
        if (nest := layout.regions.nests.get(stage)) is None:
            return []
        made_by = {axis: each for each in stage.plan.relations for axis in ends(each)[1]}
        reports = []
        for level, loop in enumerate(nest.loops):
            extent, options = simplify(loop.extent, nest.facts_at(level)), loop.options
            binding = _binding(options.kind, loop.thread)
            if nest.tensorization is not None and level >= nest.tensorization[0]:
                binding, remark = "tensorized", f"inside {nest.tensorization[1].intrinsic.name}"
            else:
                remark = self._remark(nest, loop, extent)
            origin = self._origin(nest, loop.axis, made_by.get(loop.axis))
            name, size = self._words.loop(loop.var), self._words.size(extent)
            reports.append(LoopReport(name, size, origin, binding, remark))
        self._check_idle(nest, reports)
        return reports

    def _handwritten(self, stage: LoweredStage | None, loop: For) -> LoopReport:
        return LoopReport(
            self._words.loop(loop.var),
            self._words.size(loop.extent),
            f"written at {loop.source}",
            _binding(loop.kind, loop.thread),
            self._outcome(stage, loop.var, loop.source),
        )

    def element(self, stage: LoweredStage | None) -> str:
        layout = self._study.layout
        nest = layout.regions.nests.get(stage) if layout and stage and stage.tensors else None
        if nest is None or not nest.loops:
            return ""
        facts = nest.facts_at(len(nest.loops))
        values = [simplify(nest.expand(nest.positions[axis]), facts) for axis in nest.roots]
        rank, words = len(nest.windows), self._words
        terms = [
            f"{axis.name} = {words.text(value)}"
            for axis, value in zip(nest.roots[rank:], values[rank:], strict=True)
            if value is not nest.offsets[axis]
        ]
        element = words.element(words.stage(stage), values[:rank])
        return element + (f", with {listed(terms)}" if terms else "")

    def _origin(self, nest: Nest, axis: IterVar, relation: Relation | None) -> str:
        match relation:
            case Split(parent, outer, _, size, sizes_inner):
                count = self._words.size(size)
                how = f"by {count}" if sizes_inner else f"into {amount(count, 'part')}"
                piece = "outer" if axis is outer else "inner"
                return f"{piece} piece of {parent.name}, split {how}"
            case Fuse(outer, inner):
                return f"{outer.name} fused with {inner.name}"
            case Rebase(parent):
                return f"{parent.name}, rebased"
            case None:
                position = nest.positions[axis]
                assert isinstance(position, Binary) and position.op is Op.ADD
                start = simplify(nest.expand(position.a), nest.facts_at(len(nest.loops)))
                what = f"reduction axis {axis.name}" if axis.reduces else f"axis {axis.name}"
                what = "the scan's time" if isinstance(nest.stage.declared, ScanOp) else what
                return what + ("" if start is ZERO else f", counted from {self._words.text(start)}")
        return "added by fuse()"

    def _remark(self, nest: Nest, loop: Loop, extent: Expr) -> str:
        stage, name = nest.stage, self._words.loop(loop.var)
        asked = stage.plan.options_of(loop.axis)
        if asked.thread is not None and loop.thread is None:
            why = (
                f"the threads along {asked.thread.thread} do not share its {nest.scope.name} buffer"
            )
            if extent is not ONE:
                hint = f'give {stage.name} a scope that they share, such as "shared"'
                self._lose("serial loop", stage, f"{name} is bound, but runs serially: {why}", hint)
            return f"its binding has no effect: {why}"
        if extent is ONE and loop.thread is None:
            return "it has one iteration, so the code has no loop"
        if loop.axis.reduces and loop.options.launched:
            return "the threads then merge their partial results"
        is_refused = loop.axis.reduces and asked.source in self._vectorize_calls
        if is_refused and asked.kind is LoopKind.SERIAL:
            return self._scalar(
                stage, name, "it reduces, so its iterations depend on each other", _IN_LANES
            )
        if asked.kind is LoopKind.SERIAL:
            return self._unasked(nest, loop, extent) if loop is nest.loops[-1] else ""
        return self._outcome(stage, loop.var, asked.source)

    def _scalar(self, stage: LoweredStage | None, name: str, why: str, hint: str) -> str:
        self._lose("scalar loop", stage, f"{name} stays scalar: {why}", hint)
        return f"stays scalar: {why}"

    def _outcome(self, stage: LoweredStage | None, var: Var, source: object) -> str:
        """What the passes made of a request for vectors or threads."""
        name = self._words.loop(var)
        remarks = self._remarks[id(var)] + (self._remarks[id(source)] if source else [])
        if (lanes := max([each.count for each in remarks], default=0)) > 1:
            return (
                f"moves {lanes} elements at a time" if self._study.on_gpu else f"on {lanes} lanes"
            )
        for each in remarks:
            if each.topic is Topic.SERIAL:
                self._lose("serial loop", stage, f"{name} runs serially: {each.text}", each.hint)
                return f"runs serially: {each.text}"
            if each.topic is Topic.SCALAR and each.text:
                return self._scalar(stage, name, each.text, each.hint or _SIMPLER)
        return "unrolled, since it touches only registers" if remarks and not lanes else ""

    def _unasked(self, nest: Nest, loop: Loop, extent: Expr) -> str:
        """The innermost loop of a stage on a CPU, which the schedule left as it was."""
        if self._study.on_gpu or _is_short(extent) or not nest.stage.tensors:
            return ""
        for outer, depth in enclosing(nest, len(nest.loops)):
            if any(each.options.kind is LoopKind.VECTORIZED for each in outer.loops[:depth]):
                return ""
        if loop.axis.reduces and nest.body[0].dtype.is_float:
            return "stays scalar: it reduces, and only the schedule may regroup floats"
        return "not vectorized by the schedule, so left to LLVM"

    def _check_idle(self, nest: Nest, reports: list[LoopReport]) -> None:
        axes, layout = self._idle.get(nest.stage), self._study.layout
        if not axes or layout is None:
            return
        # All threads run the loops around a stage that needs them.
        shared = [
            depth
            for inner in layout.regions.nests.values()
            if any(each.thread in axes for each in inner.loops)
            for outer, depth in enclosing(inner, len(inner.loops))
            if outer is nest and inner is not nest
        ]
        own = reports[max(shared, default=0) :]
        serial = [e.name for e in own if e.binding in ("serial", "unrolled") and e.extent != 1]
        if serial and nest.stage.tensors:
            self._lose(
                "idle threads",
                nest.stage,
                f"one thread along {listed(axes)} runs {listed(serial)}, while the others wait",
                f"bind a loop of {nest.stage.name} to {listed(axes)}",
            )
