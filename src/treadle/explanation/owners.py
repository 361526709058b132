"""Find the stage that each statement, loop and buffer of the code belongs to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from treadle.errors import Source
from treadle.ir.expr import Var
from treadle.ir.kernel import Launch
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, For, If, OnDevice, Stmt
from treadle.ir.walk import bodies
from treadle.lowering.record import Layout
from treadle.lowering.stages import LoweredStage
from treadle.passes.reasons import Reason
from treadle.passes.traversal import written_elements


@dataclass(frozen=True, eq=False)
class Site:
    """A statement and its parent. `owner` is None in a function that is all written by hand."""

    stmt: Stmt
    owner: LoweredStage | None
    parent: Site | None

    def path(self) -> list[Site]:
        """The sites from the outermost to this one."""
        sites = [self]
        while (parent := sites[-1].parent) is not None:
            sites.append(parent)
        return sites[::-1]


class Owners:
    def __init__(self, layout: Layout | None) -> None:
        self._known: dict[object, LoweredStage] = {}
        # Passes name a buffer that they derive after the first, and give it the same source.
        self._by_source: dict[int, list[tuple[str, LoweredStage]]] = defaultdict(list)
        for stage, nest in layout.regions.nests.items() if layout else ():
            assert layout is not None
            self._known |= dict.fromkeys([stage, *nest.offsets.values()], stage)
            buffers = [layout.storage.buffers[tensor] for tensor in stage.tensors if not stage.home]
            buffers += [
                layout.storage.deliveries[b] for b in buffers if b in layout.storage.deliveries
            ]
            if not stage.tensors:
                buffers += [layout.whole[tensor] for tensor in stage.declared.outputs]
            self._known |= dict.fromkeys(buffers, stage)
            self._by_source[id(stage.op.source)].append((stage.name, stage))

    def of(self, thing: object) -> LoweredStage | None:
        """The owner of a variable, a buffer or a reason."""
        if isinstance(thing, Reason):
            thing = thing.subject
        if not isinstance(thing, LoweredStage | Var | Buffer):
            return None
        if thing not in self._known and isinstance(thing, Buffer):
            return self.named(thing.name, thing.source)
        return self._known.get(thing)

    def adopt(self, sites: Iterable[Site]) -> None:
        """Scratch belongs to the stage whose code declares it."""
        for site in sites:
            for buffer in site.stmt.buffers if isinstance(site.stmt, Block) else ():
                if site.owner is not None and self.of(buffer) is None:
                    self._by_source[id(buffer.source)].append((buffer.name, site.owner))

    def named(self, name: str, source: Source) -> LoweredStage | None:
        found = [pair for pair in self._by_source.get(id(source), ()) if name.startswith(pair[0])]
        return max(found, key=lambda pair: len(pair[0]))[1] if found else None

    def _own(self, stmt: Stmt, around: LoweredStage | None) -> LoweredStage | None:
        match stmt:
            case For() if (owner := self.of(stmt.var)) is not None:
                return owner
            case If() if (owner := self.of(stmt.reason)) is not None:
                return owner
            case OnDevice():
                return self.named(stmt.stage, stmt.source)
            case Launch(kernel):
                return self.named(kernel.stage, kernel.source)
            case For() | If():
                return self._last_writer(stmt, around)
        return self._writer(stmt, around)

    def _writer(self, stmt: Stmt, around: LoweredStage | None) -> LoweredStage | None:
        owner = next(filter(None, (self.of(e.source) for e in written_elements(stmt))), None)
        # The steps of a scan write straight into its result.
        is_a_step = around and around.home and owner and owner.declared is around.home.scan
        return around if is_a_step else owner

    def _last_writer(self, root: Stmt, around: LoweredStage | None) -> LoweredStage | None:
        """Consumers come last."""
        pending = [root]
        while pending:
            stmt = pending.pop()
            if (owner := self._writer(stmt, around)) is not None:
                return owner
            pending += bodies(stmt)
        return None

    def sites(self, root: Stmt) -> Iterator[Site]:
        """Every statement, those of launched kernels included, outermost first."""
        pending: list[tuple[Stmt, Site | None]] = [(root, None)]
        while pending:
            stmt, parent = pending.pop()
            around = parent.owner if parent else None
            owner = (self._own(stmt, around) or around) if self._known else None
            if owner is None and self._known and (parent or not isinstance(stmt, Block)):
                owner = self._last_writer(stmt, None)
            site = Site(stmt, owner, parent)
            yield site
            inner = (stmt.kernel.body,) if isinstance(stmt, Launch) else bodies(stmt)
            pending += [(each, site) for each in reversed(inner)]
