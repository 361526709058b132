"""The code as lines, each with its stage and the reason for its guard or barrier."""

from collections.abc import Iterable
from dataclasses import dataclass

from treadle.explanation.owners import Owners, Site
from treadle.ir.expr import Indexable, Var
from treadle.ir.printer import Printer
from treadle.ir.stmt import Barrier, Block, Function, If, Stmt
from treadle.lowering.stages import LoweredStage


@dataclass(frozen=True)
class Line:
    text: str
    owner: LoweredStage | None
    comment: str


class Listing(Printer):
    """`first_names` has the name that each variable and buffer was first printed under."""

    def __init__(self, function: Function, sites: Iterable[Site], owners: Owners) -> None:
        super().__init__()
        self.first_names: dict[int, str] = {}
        self.rows: list[Line] = []
        self._owners, self._owner_of = owners, {site.stmt: site.owner for site in sites}
        self._open: list[Stmt] = []
        params = ", ".join(f"{self.name(each)}: {self.type_of(each)}" for each in function.params)
        self.signature = f"{function.name}({params})"
        self.statement(function.body, 0)

    def name(self, thing: Var | Indexable) -> str:
        name = super().name(thing)
        self.first_names.setdefault(id(thing), name)
        return name

    def statement(self, stmt: Stmt, depth: int) -> None:
        self._claim()
        self._open.append(stmt)
        super().statement(stmt, depth)
        self._claim()
        self._open.pop()

    def _claim(self) -> None:
        """The lines that were printed last are those of the innermost open statement."""
        for position, text in enumerate(self.lines[len(self.rows) :]):
            stmt = self._open[-1]
            owner, comment = self._owner_of.get(stmt), ""
            if isinstance(stmt, Block) and position < len(stmt.buffers):
                owner = self._owners.of(stmt.buffers[position]) or owner
            elif isinstance(stmt, If | Barrier) and text.lstrip().startswith(("if ", "barrier(")):
                comment = str(stmt.reason)
            self.rows.append(Line(text, owner, comment))
