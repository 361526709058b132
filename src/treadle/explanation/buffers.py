"""Report each stage's buffers: their scopes and sizes, and where the target put them."""

from collections import defaultdict

from treadle.arith.facts import Facts
from treadle.arith.simplify import linear
from treadle.explanation.reports import Loss
from treadle.explanation.study import Study
from treadle.explanation.words import amount
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import Block
from treadle.lowering.stages import LoweredStage
from treadle.passes.remarks import Topic

_COPIES = {Sharing.THREAD: "thread", Sharing.WARP: "row of threads", Sharing.BLOCK: "block"}


class BufferReporter:
    def __init__(self, study: Study) -> None:
        self._study, self._words = study, study.words
        self._declared: dict[LoweredStage | None, list[Buffer]] = defaultdict(list)
        for site in study.sites:
            for buffer in site.stmt.buffers if isinstance(site.stmt, Block) else ():
                self._declared[study.owners.of(buffer) or site.owner].append(buffer)
        self._remarks: dict[LoweredStage | None, dict[str, None]] = defaultdict(dict)
        self.losses: list[Loss] = []
        for each in (*study.remarks[Topic.STORAGE], *study.remarks[Topic.SLOW_STORAGE]):
            assert isinstance(each.subject, Buffer)
            owner, text = study.owners.of(each.subject), f"{each.subject.name} {each.text}"
            # An intrinsic's scratch is meant to end up in shared memory.
            is_asked = not (owner and owner.is_tensorized) or each.subject.name == owner.name
            if each.topic is Topic.SLOW_STORAGE and is_asked:
                self.losses.append(Loss("slow storage", self._words.stage(owner), text, each.hint))
            self._remarks[owner][text] = None

    def buffers(self, stage: LoweredStage | None) -> list[str]:
        study = self._study
        written = [each for each in study.function.params if each in study.function.outputs]
        given = [each for each in written if study.owners.of(each) is stage]
        lines = [
            f"{self.sized(each)}, which the caller provides"
            for each in given
            if isinstance(each, Buffer)
        ]
        lines += [self._temporary(each) for each in dict.fromkeys(self._declared[stage])]
        if stage is not None and stage.home is not None:
            lines.append(f"it is stored straight in {stage.home.scan.name}")
        return [*lines, *self._remarks[stage]]

    def sized(self, buffer: Buffer) -> str:
        words = self._words
        size = words.size((linear(buffer.element_count, Facts()) * buffer.dtype.bytes).expr())
        text = f"{words.name(buffer)}: {words.element(buffer.dtype, buffer.shape)}"
        if buffer.strides:
            text += f" with {words.element('strides ', buffer.strides)}"
        return f"{text}, {amount(size, 'byte')}"

    def _temporary(self, buffer: Buffer) -> str:
        text, scope = f"{self.sized(buffer)}, in {buffer.scope.name} memory", buffer.scope
        if scope.sharing is Sharing.GRID:
            return text
        if not self._study.on_gpu:
            return f"{text}, which on a CPU is ordinary memory"
        return f"{text}, one for each {_COPIES[scope.sharing]}"
