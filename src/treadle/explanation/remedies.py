"""Write the schedule calls that mend a loss, as Python."""

from collections.abc import Sequence

from treadle.explanation.words import Words
from treadle.lowering.nest import Loop, Nest
from treadle.schedule.script import identifier


class Remedy:
    """A hint, and the Python that follows it. That starts by naming the loops of one stage."""

    def __init__(self, words: Words, nest: Nest, hint: str, others: Sequence[Nest] = ()) -> None:
        self.hint, self.lines, self._taken = hint, list[str](), {"s"}
        self.tensors = {each: self.fresh(words.stage(each.stage)) for each in (nest, *others)}
        self.stage = f"s[{self.tensors[nest]}]"
        self._names = {loop: self.fresh(words.loop(loop.var)) for loop in nest.loops}

    def fresh(self, wanted: str) -> str:
        name = identifier(wanted)
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def loop(self, loop: Loop) -> str:
        if not self.lines:
            names = list(self._names.values())
            targets = ", ".join(names) if len(names) > 1 else f"({names[0]},)"
            self.lines.append(f"{targets} = {self.stage}.leaf_iter_vars")
        return self._names[loop]

    def call(self, primitive: str, *arguments: object, result: Sequence[str] = ()) -> None:
        given = ", ".join(self.loop(e) if isinstance(e, Loop) else str(e) for e in arguments)
        target = f"{', '.join(result)} = " if result else ""
        self.lines.append(f"{target}{self.stage}.{primitive}({given})")

    def split(self, loop: Loop, size: int | str) -> tuple[str, str]:
        outer, inner = (self.fresh(f"{self._names[loop]}_{each}") for each in ("outer", "inner"))
        self.call("split", loop, size, result=(outer, inner))
        return outer, inner
