"""Fusion: choose a stage's tiles, and which of its producers are computed inside each tile.

A group has one stage at the root. Threads share its blocks, and a block holds one or more tiles. A
packed operand is packed once for each block, and every other member is computed for each tile.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from treadle.autoscheduler import costs
from treadle.autoscheduler.accesses import Access, Index
from treadle.autoscheduler.contraction import Contraction
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.plans import Chooser
from treadle.autoscheduler.regions import Reads, Region, Sizes, partitions, sizes_of
from treadle.autoscheduler.vectorization import Pricer, lanes_of
from treadle.target.cpu import CACHE_LINE
from treadle.tensor.nesting import RAGGED
from treadle.tensor.operation import Tensor

# Lowering and proving take more than linear time in the size of a group.
_MOST_MEMBERS = 16
_LONG_ROW_BYTES = 2048


class Member(NamedTuple):
    node: Node
    # Its region for one tile, and for one block.
    tile: Sizes
    block: Sizes
    # Whether it keeps the rows that the next tile needs too.
    slides: bool = False


@dataclass(frozen=True)
class Group:
    root: Node
    tile: Sizes
    block: Sizes
    # Consumers first. The root is among them if it is a contraction, whose tiles it then copies.
    members: list[Member]
    is_parallel: bool
    cycles: float


def _slides(region: Region, tile: Sizes, block: Sizes) -> bool:
    """Whether the region overlaps the next tile's, and moves towards it in one dimension."""
    axes = [at for at, size in enumerate(tile) if size < block[at]]
    moves = [(span, step) for span in region for key, step in span.steps if key in axes]
    if len(axes) != 1 or len(moves) != 1:
        return False
    ((span, step),) = moves
    return (step * tile[axes[0]]) % 1 == 0 and 0 < step * tile[axes[0]] <= span.high - span.low


def _is_permuted(access: Access) -> bool:
    strides = [abs(step) for _, step in sorted(access.offset.steps.items())]
    return strides != sorted(strides, reverse=True)


def _count(extents: Sequence[int], sizes: Sizes) -> int:
    return math.prod(-(-extent // size) for extent, size in zip(extents, sizes, strict=False))


class Fuser:
    def __init__(
        self,
        graph: Graph,
        machine: Machine,
        pricers: Mapping[Node, Pricer],
        contractions: Mapping[Node, Contraction],
        copiers: Mapping[Node, Pricer],
    ) -> None:
        self._graph, self._machine = graph, machine
        self._pricers, self._contractions = pricers, contractions
        self._apart_times: dict[Node, float] = {}
        # For a contraction at the root, which copies its tiles out.
        self._copiers = copiers

    def groups(self, chooser: Chooser) -> list[Group]:
        found, placed = [], set[Node]()
        for node in self._graph.nodes:
            if node not in placed and node.op.tag != RAGGED:
                options = [(each.cycles, each) for each in self.plans(node, placed)]
                chosen = chooser.pick("tiles", node.stage, options)
                found.append(self._row_by_row(self._in_registers(chosen)))
                placed.update(each.node for each in found[-1].members)
                placed.add(node)
        return found

    def plans(self, root: Node, placed: set[Node]) -> list[Group]:
        """The best first."""
        inside, candidates = {root}, list[Node]()
        for node in self._graph.nodes if not (root.is_in_scan or root.has_calls) else ():
            may_move = not node.is_pinned or (
                node.may_write_through and node not in self._contractions
            )
            is_free = may_move and not (node.is_in_scan or node.has_calls or node.op.tag == RAGGED)
            is_used_inside = bool(node.readers) and inside.issuperset(node.readers)
            if (
                is_free
                and is_used_inside
                and node not in placed
                and len(candidates) < _MOST_MEMBERS
            ):
                inside.add(node)
                candidates.append(node)
        shapes = dict.fromkeys(
            [
                *self._blockings(root, candidates),
                *((e, e) for e in self._tiles(root, candidates)),
                *self._strips(root, candidates),
            ]
        )
        return sorted(
            (self._price(root, candidates, *each) for each in shapes), key=lambda e: e.cycles
        )

    def _tiles(self, root: Node, candidates: Sequence[Node]) -> Iterator[Sizes]:
        """Runs of whole rows, rectangles, and strips of whole columns."""
        extents, lanes = root.extents[: root.rank], lanes_of(root, self._machine)
        yield tuple(extents)
        if root.has_calls:
            return
        for axis, extent in enumerate(extents):
            is_last = axis == root.rank - 1
            sizes = (
                [1, 4, 16, 64, 256, 1024, 4096, 16384]
                if is_last
                else [1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096]
            )
            for size in (each for each in sizes if each < extent):
                yield (*[1] * axis, size, *extents[axis + 1 :])
                if axis >= root.rank - 3 and not is_last and size <= 64:
                    widths = [e for e in (4 * lanes, 128, 256, 512, 1024, 4096) if e < extents[-1]]
                    yield from ((*[1] * axis, size, *extents[axis + 1 : -1], e) for e in widths)
        ignores = any(e.axes and 0 not in e.axes for e in root.accesses)
        is_across = bool(candidates) or ignores or any(map(_is_permuted, root.accesses))
        for axis in range(1, root.rank) if is_across else ():
            # A reduction or a permutation across the outer axes needs those whole.
            for size in (1, 4, 16, 4 * lanes, 128, 512):
                for kept in {0, axis - 1} if size < extents[axis] else ():
                    yield (*[1] * kept, *extents[kept:axis], size, *extents[axis + 1 :])

    def _strips(self, root: Node, candidates: Sequence[Node]) -> Iterator[tuple[Sizes, Sizes]]:
        """A few rows at a time down a strip, along which a producer's rows overlap."""
        extents, reads = root.extents[: root.rank], Reads(root, (1,) * root.rank)
        overlapping = set[object]()
        for node in candidates:
            reads.add(node, region := reads.of(node))
            overlapping |= {key for e in region for key, step in e.steps if e.high - e.low >= step}
        for axis in (each for each in range(root.rank - 1) if each in overlapping):
            ones, rest = [1] * axis, extents[axis + 1 :]
            narrower = [[-(-rest[0] // parts), *rest[1:]] for parts in (1, 2, 4, 16)]
            for rows, step, inner in itertools.product((16, 32, 64, 128), (1, 2, 8), narrower):
                if rows < 2 * extents[axis]:
                    yield (*ones, step, *inner), (*ones, min(rows, extents[axis]), *inner)

    def _blockings(self, root: Node, candidates: Sequence[Node]) -> Iterator[tuple[Sizes, Sizes]]:
        """Tiles and blocks that suit the contractions nearest to the root."""
        reads, extents, tried = Reads(root, (1,) * root.rank), root.extents[: root.rank], 0
        for node in (root, *candidates):
            if node is root:
                follows: list[int | None] = list(range(root.rank))
            else:
                region = reads.of(node)
                reads.add(node, region)
                steps = [[key for key, _ in each.steps if isinstance(key, int)] for each in region]
                follows = [each[0] if len(each) == 1 else None for each in steps]
            if (chosen := self._contractions.get(node)) is not None and (tried := tried + 1) <= 2:
                yield from self._blockings_for(node, chosen, follows, extents)

    def _blockings_for(
        self, node: Node, chosen: Contraction, follows: Sequence[int | None], extents: Sequence[int]
    ) -> Iterator[tuple[Sizes, Sizes]]:
        """`follows` has the root's axis that each of the contraction's follows."""

        def sized(axes: Sequence[int], size: int, counts: Sequence[int]) -> list[dict[int, int]]:
            """Sizes for the root's axes that hold about these many whole register tiles."""
            inner = node.extents[axes[-1]] if len(axes) > 1 else 1
            unit, first = size // math.gcd(size, inner), follows[axes[0]]
            fixed = {e: extents[e] for each in axes[1:] if (e := follows[each]) is not None}
            if first is None:
                return [fixed]
            wanted = (max(round(count * size / inner / unit), 1) * unit for count in counts)
            return [
                fixed | {first: each}
                for each in dict.fromkeys(min(e, extents[first]) for e in wanted)
            ]

        machine, whole = self._machine, node.extents[: node.rank]
        panel = chosen.resident_bytes(node, [1] * node.rank)
        most = max(int(machine.l2_bytes / 2 / panel), 1)
        panels = -(-math.prod(whole[each] for each in chosen.column_axes) // chosen.columns)
        fewest = -(-panels // most)
        parts = [-(-fewest // machine.cores) * machine.cores * e for e in (1, 2, 4)]
        widths = sized(
            chosen.column_axes,
            chosen.columns,
            [panels, most, *(-(-panels // e) for e in (fewest, *parts))],
        )
        # The axes along which the packed operand is used again, innermost first.
        shared = [follows[e] for e in reversed(range(node.rank)) if e not in chosen.packed_axes]
        shared_axes = [each for each in dict.fromkeys(shared) if each is not None]
        heights = sized(chosen.row_axes, chosen.rows, (1, 4, 8))
        for width, height in itertools.product(widths, heights):
            tile = tuple((width | height).get(at, 1) for at in range(len(extents)))
            blocks = [tile]
            for axis in shared_axes:
                steps, base = -(-extents[axis] // tile[axis]), blocks[-1]
                for count in dict.fromkeys(-(-steps // e) for e in (64, 16, 8, 4, 2, 1)):
                    blocks.append(
                        (*base[:axis], min(count * tile[axis], extents[axis]), *base[axis + 1 :])
                    )
            yield from ((each if chosen.piece else tile, each) for each in blocks)

    def _row_by_row(self, group: Group) -> Group:
        """Long rows go one at a time, so each is prefetched during the passes over the last."""
        root, members = group.root, group.members
        axis = next((at for at, size in enumerate(group.tile) if size > 1), root.rank)
        if axis == root.rank or not members or group.tile != group.block:
            return group
        count, parts = group.tile[axis], [(root, group.tile), *(e[:2] for e in members)]
        if any(e in self._contractions or self._pricers[e].best(own).rows for e, own in parts):
            return group
        longest = max(math.prod(own) * e.terms * e.value_bytes for e, own in parts) / count
        tile = (*group.tile[:axis], 1, *group.tile[axis + 1 :])
        single = self._price(root, [each.node for each in members], tile, tile)
        pairs = list(zip(single.members, members, strict=False))
        is_by_rows = len(single.members) == len(members) and all(
            math.prod(one.tile) * count == math.prod(many.tile) for one, many in pairs
        )
        if not is_by_rows or longest < _LONG_ROW_BYTES:
            return group
        return replace(group, tile=tile, members=[e._replace(tile=one.tile) for one, e in pairs])

    def _in_registers(self, group: Group) -> Group:
        """A contraction whose consumer is elementwise stores each tile straight from registers."""
        (root, tile), members = (group.root, list(group.tile)), group.members
        chosen = self._contractions.get(members[0].node) if len(members) == 1 else None
        if chosen is None or chosen.piece or chosen.packs_rows:
            return group
        node, axes = members[0].node, (*chosen.row_axes, *chosen.column_axes)
        own = [e for e in root.accesses if e.tensor.op is node.stage.origin_op]
        indices = [pair for access in own for pair in enumerate(access.indices)]
        is_elementwise = root is node or (
            not root.reduce_axes
            and root.extents == node.extents[: node.rank]
            and all(e == Index({at: 1}) or root.extents[at] == 1 for at, e in indices)
        )
        if not is_elementwise or axes[1:] != (node.rank - 1,):
            return group
        if not root.is_exact[-1] and root.extents[-1] < 8 * chosen.columns:
            return group  # Too many of the stores would be masked.
        for axis, size in zip(axes, (chosen.rows, chosen.columns), strict=True):
            tile[axis] = min(tile[axis], size)
        return replace(group, tile=tuple(tile), members=[members[0]._replace(tile=tuple(tile))])

    def _alone(self, node: Node, sizes: Sequence[int]) -> float:
        if chosen := self._contractions.get(node):
            return chosen.cycles(node, sizes, self._machine)
        return self._pricers[node].best(sizes).cycles

    def _bytes(self, tensor: Tensor) -> int:
        return math.prod(self._graph.shape(tensor)) * tensor.dtype.bytes

    def _traffic(self, tensor: Tensor, sizes: Sizes, times: float, most: float = math.inf) -> float:
        """The time to move a region of a tensor, or `most` elements of it, this many times."""
        shape, run = self._graph.shape(tensor), tensor.dtype.bytes
        for at in sorted(range(len(shape)), key=self._graph.strides(tensor).__getitem__):
            run *= sizes[at]
            if sizes[at] < shape[at]:
                break
        size, whole = min(math.prod(sizes), most) * tensor.dtype.bytes, self._bytes(tensor)
        # Runs side by side are separate streams, which the hardware must find one by one.
        return self._machine.transfer(size * times, whole, run if run < size else None)

    def _apart(self, node: Node) -> float:
        """The time for a stage that is stored whole, on all cores, with its reader's loads."""
        size = math.prod(node.extents[: node.rank]) * node.element_bytes
        is_fresh = size > self._machine.l3_bytes and not node.is_pinned
        return self._stored(node) + is_fresh * size * costs.FRESH_BYTE / self._machine.cores

    def _stored(self, node: Node) -> float:
        if node not in self._apart_times and node in self._contractions:
            reloading = sum(
                self._machine.transfer(e := self._bytes(t), 4 * e)
                for t in node.stage.origin_op.outputs
            )
            alone = self.plans(node, set(self._graph.nodes))[0].cycles
            self._apart_times[node] = alone + self._machine.in_parallel(reloading, 64)
        if node not in self._apart_times:
            machine, whole = self._machine, node.extents[: node.rank]
            outputs = node.stage.origin_op.outputs
            tensors = dict.fromkeys([*outputs, *(each.tensor for each in node.accesses)])
            cycles = self._alone(node, whole) + sum(
                machine.transfer(e := self._bytes(t), e) for t in tensors
            )
            # It is allocated, and written to memory that no cache holds.
            cycles += sum(machine.transfer(self._bytes(e), 4 * self._bytes(e)) for e in outputs)
            self._apart_times[node] = machine.in_parallel(cycles * 1.05, math.prod(whole))
        return self._apart_times[node]

    def _member_cycles(self, member: Member, times: tuple[float, float], held: float) -> float:
        """`times` counts the tiles and the blocks. Other members already hold `held` bytes."""
        (node, sizes, block, slides), (tiles, blocks), machine = member, times, self._machine
        size = math.prod(sizes) * node.element_bytes
        if slides:
            moved = machine.transfer(2 * math.prod(block) * node.element_bytes, held + size)
            return blocks * (self._alone(node, block) + moved) + tiles * 3 * costs.NEST_CYCLES
        cycles = tiles * (self._alone(node, sizes) + machine.transfer(2 * size, held + size))
        if (chosen := self._contractions.get(node)) is None:
            return cycles
        cycles += blocks * chosen.packed_elements(node, block) * chosen.packing_cycles
        if (resident := chosen.resident_bytes(node, block) + size) > machine.l2_bytes * 0.75:
            passes = chosen.tiles(sizes) * node.terms * chosen.columns * node.value_bytes
            missed = 1 - machine.l2_bytes * 0.5 / resident
            cycles += tiles * machine.transfer(passes, resident) * missed
        return cycles

    def _input_cycles(
        self,
        reads: tuple[Reads, Reads],
        tensors: Iterable[Tensor],
        times: tuple[float, float],
        packed: Collection[Tensor],
    ) -> float:
        cycles = 0.0
        for tensor in tensors:
            own, count = (reads[1], times[1]) if tensor in packed else (reads[0], times[0])
            sizes = sizes_of(own.regions[tensor], self._graph.shape(tensor))
            again = max(own.counts[tensor] / math.prod(sizes), 1) if tensor in own.gathered else 1
            cycles += self._traffic(tensor, sizes, count * again, own.counts[tensor])
        return cycles

    def _out_of_order(self, root: Node, tile: Sizes) -> float:
        """A permuted operand is read in short runs, unless its part of a tile fits the cache."""
        cycles, sizes = 0.0, dict(enumerate(tile))
        for access in filter(_is_permuted, () if root.reduce_axes else root.accesses):
            size = access.distinct(sizes) * access.tensor.dtype.bytes
            run = tile[-1] * access.tensor.dtype.bytes if access.stride(root.rank - 1) == 1 else 0
            if size > 2 * costs.L1_BYTES and run < 4 * CACHE_LINE:
                whole = self._bytes(access.tensor)
                cycles += self._machine.transfer(size, whole, max(run, 8 * CACHE_LINE))
                cycles -= self._machine.transfer(size, whole)
        return cycles

    def _price(self, root: Node, candidates: Sequence[Node], tile: Sizes, block: Sizes) -> Group:
        machine, extents = self._machine, root.extents[: root.rank]
        blocks = _count(extents, block)
        reads = Reads(root, tile), Reads(root, block)
        # The last tile along an axis is smaller, and costs about half of what it lacks.
        tile_count, block_count = (
            (math.prod(extents) / math.prod(e) + _count(extents, e)) / 2 for e in (tile, block)
        )
        times = tile_count, block_count
        members, inside, held, outside = list[Member](), {root}, 0.0, 0.0
        cycles, packed = blocks * 3.0 * costs.NEST_CYCLES, set[Tensor]()
        if chosen := self._contractions.get(root):
            members.append(Member(root, tile, block))
            cycles += self._member_cycles(members[0], times, 0)
            cycles += tile_count * self._copiers[root].best(tile).cycles
            packed.update(each.tensor for each in chosen.packed)
        else:
            cycles += tile_count * self._pricers[root].best(tile).cycles
        speedup = blocks / (-(-blocks // machine.cores) + 0.2 * (blocks > 1))
        for node in candidates:
            if not inside.issuperset(node.readers):
                outside += self._apart(node)
                continue
            regions = reads[0].of(node), reads[1].of(node)
            if node.is_pinned and not partitions(regions[0], node, root, tile):
                outside += self._apart(node)
                continue
            small, large = (sizes_of(each, node.extents[: node.rank]) for each in regions)
            slides = node not in self._contractions and _slides(regions[0], tile, block)
            member = Member(node, small, large, slides)
            after = reads[0].plus(node, regions[0]), reads[1].plus(node, regions[1])
            chosen = self._contractions.get(node)
            # These are read once for each block.
            once = chosen.packed if chosen else node.accesses if slides else ()
            own = packed.union(each.tensor for each in once)
            fused = self._member_cycles(member, times, held)
            inputs = {e.tensor for e in node.accesses if e.tensor.op not in self._graph.node_of}
            more = self._input_cycles(after, inputs, times, own)
            more -= self._input_cycles(reads, inputs & reads[0].regions.keys(), times, packed)
            if (fused + more) / speedup > self._apart(node):
                outside += self._apart(node)
                continue
            cycles, held = cycles + fused, held + math.prod(member.tile) * node.element_bytes
            reads, packed = after, own
            members.append(member)
            inside.add(node)
        external = [e for e in reads[0].regions if self._graph.node_of.get(e.op) not in inside]
        cycles += self._input_cycles(reads, external, times, packed)
        cycles += sum(self._traffic(e, block, block_count) for e in root.stage.origin_op.outputs)
        cycles += self._out_of_order(root, tile) * tile_count
        if root.is_in_scan and not any(map(_is_permuted, root.accesses)):
            # One step's rows stay in the cache for the next.
            cycles = tile_count * self._pricers[root].best(tile).cycles + blocks * costs.NEST_CYCLES
        # Each symbolic axis that is tiled has a tail, with its own copy of the code.
        cycles *= 1.05 ** sum(
            1 < tile[at] < extents[at] and not root.is_exact[at] for at in range(root.rank)
        )
        parallel = machine.in_parallel(cycles, blocks)
        return Group(root, tile, block, members, parallel < cycles, parallel + outside)
