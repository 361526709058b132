"""The CPU's rules, in order: inline, factor, find contractions, fuse, and vectorize."""

import math
from collections.abc import Mapping

from treadle.autoscheduler import contraction, vectorization
from treadle.autoscheduler.attention import schedule_attention
from treadle.autoscheduler.contraction import Contraction, ranked_contractions
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.factoring import factor
from treadle.autoscheduler.fusion import Fuser, Group
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.narrow import pair_terms, unpack_words
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.scatter import factor_scatter, schedule_scatter
from treadle.autoscheduler.vectorization import Pricer, Vectorization, reorder
from treadle.forking import cached_property
from treadle.ir.expr import Var
from treadle.lowering.coverage import valid_everywhere
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import Operation, Tensor, producers_first

Home = tuple[Stage, IterVar] | None


class CpuScheduler:
    def __init__(
        self,
        schedule: Schedule,
        machine: Machine,
        unit_strides: Mapping[Tensor, int],
        sizes: Mapping[Var, int] | None,
        chooser: Chooser,
    ) -> None:
        self._sizes, self._chooser = sizes, chooser
        self._schedule, self._machine, self._unit_strides = schedule, machine, unit_strides
        self._done = schedule_attention(schedule, machine, sizes or {}, chooser)
        self._analyse(set())
        for step in (pair_terms, unpack_words):
            reasons = [(node, step(node, self._graph, machine)) for node in self._graph.nodes]
            for node, reason in (each for each in reasons if each[1]):
                self._note(node.stage, str(reason))
            if any(reason for _, reason in reasons):
                self._analyse(set())
        rewritten = [(node, self._rewrite(node)) for node in self._graph.nodes]
        rewritten += [(node, factor_scatter(node, self._graph)) for node in self._graph.scatters]
        for node, reason in rewritten:
            if reason:
                self._note(node.stage, reason)
        forced = self._packed_producers()
        if forced or any(reason for _, reason in rewritten):
            self._analyse(forced)
        graph = self._graph
        self._copiers: dict[Node, Pricer] = {}
        for node, chosen in self._contractions.items():
            unit = chosen.column_axes[-1]
            self._copiers[node] = Pricer(graph.copy_of(node, unit), graph, machine)
            if unit != node.rank - 1 and not node.is_pinned:
                # Its readers are likely to read its tiles, which have another layout.
                graph.unit_strides |= dict.fromkeys(node.stage.origin_op.outputs, unit)
                for reader in node.readers:
                    graph.describe(reader)
                    self._pricers[reader] = Pricer(reader, graph, machine)
        self.groups = Fuser(
            graph, machine, self._pricers, self._contractions, self._copiers
        ).groups(chooser)

    @cached_property
    def _valid(self) -> set[Operation]:
        outputs = self._schedule.outputs
        return valid_everywhere(producers_first(outputs), outputs)

    def _rewrite(self, node: Node) -> str | None:
        """Give the stage a new producer if that pays, and say why."""
        best = self._pricers[node].best(node.extents[: node.rank])
        return (
            None if node in self._contractions else factor(node, best, self._graph, self._machine)
        )

    def _note(self, stage: Stage, reason: str) -> None:
        self._schedule.reasons.append((stage.origin_op, reason))

    def _analyse(self, forced: set[Stage]) -> None:
        schedule, machine = self._schedule, self._machine
        self._graph = graph = Graph(schedule, self._unit_strides, forced, self._sizes, self._done)
        self._pricers = {node: Pricer(node, graph, machine) for node in graph.nodes}
        self._contractions: dict[Node, Contraction] = {}
        for node in graph.nodes:
            best = self._pricers[node].best(node.extents[: node.rank])
            plain = best.cycles + _refetching(node, best, machine)
            options = ranked_contractions(node, machine, plain)
            # Padded tiles may compute elements that no reader asks for.
            if len(options) > 1 and node.stage.origin_op in self._valid:
                chosen = self._chooser.pick("contraction", node.stage, options)
                self._contractions |= {node: chosen} if chosen else {}

    def _packed_producers(self) -> set[Stage]:
        """The stages that only a packed operand reads, once for each of their elements."""
        found = set()
        for node, chosen in self._contractions.items():
            for access in chosen.packed:
                producer = self._graph.node_of.get(access.tensor.op)
                reads = [each for each in node.accesses if each.tensor.op is access.tensor.op]
                if producer is not None and producer.readers == [node] and len(reads) == 1:
                    packed = chosen.packed_elements(node, node.extents[: node.rank])
                    if packed <= 1.5 * math.prod(producer.extents):
                        found.add(producer.stage)
        return found

    def apply(self) -> None:
        for stage, reason in reversed(self._graph.inlined.items()):
            stage.compute_inline()
            self._note(stage, f"it is inlined: {reason}")
        for node in reversed(self._graph.scatters):
            self._note(node.stage, schedule_scatter(node, self._machine))
        for group in reversed(self.groups):
            self._apply(group)
        for node in self._graph.nodes:
            if node.op.tag == RAGGED:
                self._vectorize(node, (1,) * node.rank, {})

    def _vectorize(self, node: Node, region: tuple[int, ...], loops: Mapping[int, IterVar]) -> None:
        times = math.prod(node.extents[: node.rank]) / math.prod(region)
        options = [(each.cycles * times, each) for each in self._pricers[node].ranked(region)]
        option = self._chooser.pick("vectors", node.stage, options)
        vectorization.apply(node, option, loops, region, self._machine)
        self._note(node.stage, vectorization.describe(node, option))

    def _apply(self, group: Group) -> None:
        graph, machine, root = self._graph, self._machine, group.root
        rewritten = {}
        for node, *_ in reversed(group.members):
            if chosen := self._contractions.get(node):
                rewritten[node] = contraction.rewrite(node, chosen, graph)
                self._note(node.stage, contraction.describe(node, chosen))
        loops, tile_home, block_home = self._tile(group)
        if root in rewritten:
            copier = self._copiers[root]
            vectorization.apply(copier.node, copier.best(group.tile), loops, group.tile, machine)
        else:
            self._vectorize(root, group.tile, loops)
        for node, tile, _, slides in group.members:
            if node in rewritten:
                if node is not root:
                    node.stage.compute_inline()
                homes = tile_home, block_home
                contraction.apply(
                    node, self._contractions[node], rewritten[node], graph, machine, homes
                )
                continue
            if tile_home is not None:
                node.stage.compute_at(*tile_home, write_through=node.is_pinned)
                if slides:
                    node.stage.rolling_buffer()
                    self._note(node.stage, "it keeps the rows that the next tile shares")
                self._note(
                    node.stage,
                    f"it is computed for each tile of {root.name}, {_by(tile)} at a time, "
                    "and stays in the cache",
                )
            self._vectorize(node, tile, dict(enumerate(node.stage.op.axis)))

    def _tile(self, group: Group) -> tuple[dict[int, IterVar], Home, Home]:
        """Make the loops over blocks and tiles. Gives the loops in a tile, and where members go."""
        root, stage = group.root, group.root.stage
        blocks, tiles, inner = list[IterVar](), list[IterVar](), dict[int, IterVar]()
        for at, axis in enumerate(stage.op.axis):
            extent, tile, block, loop = root.extents[at], group.tile[at], group.block[at], axis
            if tile >= extent:
                inner[at] = axis
                continue
            if tile > 1:
                loop, inner[at] = stage.split(axis, tile)
            if tile < block < extent:
                outer, loop = stage.split(loop, -(-block // tile))
                blocks.append(outer)
            (tiles if block > tile else blocks).append(loop)
        reorder(stage, [*blocks, *tiles, *inner.values()])
        block_loop = (
            stage.fuse(*blocks)
            if len(blocks) > 1 and group.is_parallel
            else blocks[-1]
            if blocks
            else None
        )
        if group.is_parallel and block_loop is not None:
            stage.parallel(block_loop)
            self._note(stage, f"threads share its blocks of {_by(group.block)}")
        else:
            self._note(stage, "it has too little work to pay for threads")
        block_home = None if block_loop is None else (stage, block_loop)
        return inner, (stage, tiles[-1]) if tiles else block_home, block_home


def _by(sizes: tuple[int, ...]) -> str:
    return " x ".join(map(str, sizes)) or "1"


def _refetching(node: Node, option: Vectorization, machine: Machine) -> float:
    """Without packing, a large operand comes from afar again for every few rows."""
    # Along an axis that every operand uses, nothing is read twice.
    shared = frozenset(range(node.rank)).intersection(*(each.axes for each in node.accesses))
    extents = {at: 1 if at in shared else n for at, n in enumerate(node.extents)}
    loaded = math.prod(node.extents) / math.prod(size for _, size in option.rows)
    cycles = 0.0
    for access in (e for e in node.accesses if not e.axes.isdisjoint(option.axes)):
        again = loaded - access.distinct(dict(enumerate(node.extents)))
        cycles += machine.transfer(
            max(again, 0) * node.value_bytes, access.distinct(extents) * node.value_bytes
        )
    return cycles
