"""Format expressions and numbers for an explanation, with one name for each thing throughout."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from treadle.explanation.reports import Size
from treadle.ir.expr import Expr, Indexable, IntImm, Var
from treadle.ir.printer import Printer
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage

_LONGEST_FORMULA = 240


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would obey or an encoder refuse."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def listed(names: Iterable[str], most: int = 6) -> str:
    words = list(dict.fromkeys(names))
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def amount(size: Size, noun: str) -> str:
    number = f"{size:,}" if isinstance(size, int) else size
    return f"{number} {noun}{'' if size == 1 else 's'}"


def counted(value: float, noun: str) -> str:
    """A rounded figure, with its noun in the number that agrees with it."""
    return f"{figure(value)} {noun}{'' if figure(value) == '1' else 's'}"


def times(value: float) -> str:
    return "once" if figure(value) == "1" else f"{figure(value)} times"


class _Enough(Exception):
    """The text is as long as will be shown."""


class _NamingPrinter(Printer):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._given = names

    def name(self, thing: Var | Indexable) -> str:
        return self._given.get(id(thing), thing.name)

    def beginning(self, expr: Expr) -> str:
        """It stops early, since shared subexpressions can make the whole text exponential."""
        pieces: list[str] = []
        with contextlib.suppress(_Enough):
            self._write(expr, 0, pieces)
        text = "".join(pieces)
        return text if len(text) <= _LONGEST_FORMULA else f"{text[:_LONGEST_FORMULA]} ..."

    def _write(self, node: Expr, binding: int, out: list[str]) -> None:
        if sum(map(len, out)) > _LONGEST_FORMULA:
            raise _Enough
        super()._write(node, binding, out)


class Words:
    """Names are those of the listing. A loop that is bound to an axis goes by that axis."""

    def __init__(self, listed_names: Mapping[int, str], layout: Layout | None, whole: str) -> None:
        self._listed, self._names = listed_names, dict(listed_names)
        self._stages: dict[LoweredStage | None, str] = {None: whole}
        if layout is None:
            return
        for tensor, buffer in layout.storage.buffers.items():
            self._names[id(tensor)] = listed_names.get(id(buffer), buffer.name)
        taken = set(listed_names.values())
        for stage in layout.program.stages:
            self._stages[stage] = self._stage_name(stage, layout, taken)
            if len(stage.tensors) == 1:
                self._names[id(stage.tensors[0])] = self._stages[stage]
        for nest in layout.regions.nests.values():
            bound = [loop for loop in nest.loops if loop.options.launched]
            self._names |= {id(loop.var): str(loop.thread) for loop in bound}

    def _stage_name(self, stage: LoweredStage, layout: Layout, taken: set[str]) -> str:
        tensors = stage.tensors or stage.declared.outputs
        if len(tensors) == 1 and stage.home is None and not stage.inlined:
            buffer = layout.storage.buffers.get(tensors[0])
            if id(buffer) in self._listed:
                return self._listed[id(buffer)]
        name, number = stage.name, 0
        while name in taken:
            number = max(number + 1, len(self._stages) if number > 8 else 0)
            name = f"{stage.name}_{number}"
        taken.add(name)
        return name

    def stage(self, stage: LoweredStage | None) -> str:
        return self._stages[stage]

    def loop(self, var: Var) -> str:
        return self._listed.get(id(var), var.name)

    def name(self, thing: Var | Indexable) -> str:
        return self._names.get(id(thing), thing.name)

    def text(self, expr: Expr) -> str:
        """A formula that is too long ends in dots."""
        return _NamingPrinter(self._names).beginning(expr)

    def size(self, expr: Expr) -> Size:
        return expr.value if isinstance(expr, IntImm) else self.text(expr)

    def element(self, name: str, indices: Sequence[Expr]) -> str:
        return f"{name}[{', '.join(map(self.text, indices)) or '()'}]"
