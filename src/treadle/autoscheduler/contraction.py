"""Contractions: reductions whose operands each ignore some output axis, as in a matrix product.

One operand is packed into panels as wide as a register tile. The other is broadcast, a few rows at
a time. The tiles are padded, so the inner loop has no tails at any size.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from treadle.autoscheduler import costs, vectorization
from treadle.autoscheduler.accesses import Access
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Graph, Node
from treadle.autoscheduler.vectorization import lanes_of, reorder
from treadle.ir.expr import TRUE
from treadle.ir.walk import loads
from treadle.schedule.packing import operands_along
from treadle.schedule.stage import Stage
from treadle.tensor.arguments import as_list
from treadle.tensor.axis import IterVar
from treadle.tensor.operation import PlaceholderOp, Tensor

# Rows a power of two apart fall in one set of the first cache, which has eight ways.
_MOST_ROWS = 8
# The terms in one piece of a long reduction, and in one for few rows, whose operand streams past.
_LONG_PIECE, _SHORT_PIECE = 384, 64
# How many bands of rows are packed at a time, and the cycles for each element of them.
_PACKED_BANDS, _ROW_PACKING, _ROW_WIDENING = 8, 0.5, 0.3
_ROWS_AHEAD = 8


@dataclass(frozen=True)
class Contraction:
    """The axes of a tile's rows and of its columns, which are fused if there are two."""

    row_axes: tuple[int, ...]
    column_axes: tuple[int, ...]
    rows: int
    columns: int
    # The accesses that are packed, and the axes that they use.
    packed: tuple[Access, ...]
    packed_axes: frozenset[int]
    # For one term of a tile, and for packing one element.
    step_cycles: float
    packing_cycles: float
    # How many iterations of `cut_axis` are packed at a time. Zero is all of them.
    piece: int = 0
    # The same for a sum that is taken in pieces only to stay accurate, and is packed whole.
    run: int = 0
    cut_axis: int = 0
    # Whether the other operand is packed too, since a row's terms lie far apart or are narrow.
    packs_rows: bool = False
    # How many panels there are side by side, one for each part of the formula that is packed.
    operands: int = 1

    def tiles(self, region: Sequence[int]) -> float:
        count = math.prod(
            e for at, e in enumerate(region) if at not in self.row_axes + self.column_axes
        )
        for axes, size in (self.row_axes, self.rows), (self.column_axes, self.columns):
            count *= -(-math.prod(region[each] for each in axes) // size)
        return count

    def _pieces(self, node: Node) -> int:
        outer = math.prod(node.extents[node.rank : self.cut_axis])
        return outer * -(-node.extents[self.cut_axis] // self.piece) if self.piece else 1

    def cycles(self, node: Node, region: Sequence[int], machine: Machine) -> float:
        """Without the packing."""
        pieces = self._pieces(node)
        ends = self.rows * self.columns / lanes_of(node, machine) * (1 + bool(self.piece)) + 20
        cycles = self.tiles(region) * (node.terms * self.step_cycles + ends * pieces)
        if self.packs_rows:
            rows = math.prod(e for at, e in enumerate(region) if at not in self.column_axes)
            each = _ROW_WIDENING if _is_dense(node, self) else _ROW_PACKING
            if _widens_whole(node, self):
                each *= math.prod(region[at] / node.extents[at] for at in self.column_axes)
            cycles += rows * node.terms * each
        return cycles

    def packed_elements(self, node: Node, region: Sequence[int]) -> int:
        extents = [*region, *node.extents[node.rank :]]
        others = math.prod(extents[e] for e in self.packed_axes if e not in self.column_axes)
        columns = math.prod(extents[each] for each in self.column_axes)
        return self.operands * others * -(-columns // self.columns) * self.columns

    def resident_bytes(self, node: Node, region: Sequence[int]) -> float:
        """What must stay in the cache of the packed operand."""
        return self.packed_elements(node, region) * node.value_bytes / self._pieces(node)


def _column_stride(node: Node, access: Access, axes: Sequence[int]) -> float | None:
    """None if the columns are not evenly spaced, as the pixels of a strided window are not."""
    stride = access.stride(axes[-1])
    follows = len(axes) == 1 or access.stride(axes[0]) == node.extents[axes[-1]] * (stride or 0)
    return stride if follows else None


def _packing_cycles(node: Node, access: Access, axes: Sequence[int], lanes: int) -> float:
    stride = _column_stride(node, access, axes)
    if stride is not None and abs(stride) <= 4 and not access.is_guarded:
        return (1.5 + abs(stride)) / lanes
    terms = [each for each in node.reduce_axes if node.extents[each] > 1]
    turns = (
        stride is not None
        and not access.is_guarded
        and not {1, 2}.isdisjoint(map(access.stride, terms))
    )
    return 0.5 if turns else 1.2


def _runs(node: Node, axis: int, size: int) -> list[tuple[int, ...]]:
    """`axis`, and the same fused with the axis before it if its own tiles would be part empty."""
    before, count = axis - 1, node.extents[axis]
    if before < 0 or not node.is_exact[axis] or count % size == 0 or count > 16 * size:
        return [(axis,)]
    is_alike = all((before in e.axes) == (axis in e.axes) for e in node.accesses)
    return [(axis,), *[(before, axis)] * (is_alike and node.extents[before] > 1)]


def _axes_of(node: Node, accesses: Sequence[Access]) -> frozenset[int]:
    """With the axes of one iteration, which an index may name though it never moves."""
    units = frozenset(at for at, n in enumerate(node.extents) if n == 1 and node.is_exact[at])
    return units.union(*(each.axes for each in accesses))


def _options(node: Node, machine: Machine) -> Iterator[Contraction]:
    lanes, axes = lanes_of(node, machine), node.op.axis + node.op.reduce_axis
    spatial = [each for each in range(node.rank) if node.extents[each] > 1]
    sources = node.op.body[0].source  # type: ignore[attr-defined]
    for column, row in itertools.permutations(spatial, 2):
        packed = tuple(each for each in node.accesses if column in each.axes)
        used = _axes_of(node, packed)
        if not packed or row in used:
            continue
        operands = operands_along(node.op, axes[column].var, [axes[each].var for each in used])
        along = {each for each in loads(sources) if axes[column].var in each.variables}
        if not along <= set(loads(operands)):
            continue
        others = len([e for e in node.accesses if row in e.axes])
        hoisted = sum(each for own, each in node.operations_by_axes.items() if own <= used)
        inner = max(node.operations - hoisted, 1)
        for vectors, rows in itertools.product((2, 3, 4, 1), range(_MOST_ROWS, 1, -1)):
            held = rows * vectors * node.op.num_outputs
            needed = held + vectors * len(operands) * (vectors > 1 or rows > 1) + 1 + (inner > 1)
            # With one vector to a row, LLVM gives each broadcast a register too.
            needed += rows // 2 * (vectors == 1)
            if needed > machine.registers or rows > node.extents[row] * 2 or rows * inner > 64:
                continue
            slots = rows * others + vectors * len(operands)
            busy = max(
                inner * rows * vectors / costs.ISSUE_WIDTH,
                slots / costs.LOAD_WIDTH,
                costs.LATENCY + 0.5,
            )
            # The panels come from the second cache, and no load is quite free.
            step = (
                busy + 0.06 * slots + 0.5 * (vectors == 1) + 0.004 * vectors * machine.vector_bytes
            )
            for row_axes in _runs(node, row, rows):
                for column_axes in _runs(node, column, vectors * lanes):
                    packing = max(_packing_cycles(node, e, column_axes, lanes) for e in packed)
                    packing += hoisted / len(operands) / lanes
                    shape = row_axes, column_axes, rows, vectors * lanes
                    packs_rows = _wants_packed_rows(node, row) and (
                        math.prod(node.extents[e] for e in column_axes) >= 4 * vectors * lanes
                    )
                    made = Contraction(*shape, packed, used, step, packing, packs_rows=packs_rows)
                    yield replace(made, operands=len(operands))


def _is_dense(node: Node, chosen: Contraction) -> bool:
    """Whether the terms of a broadcast row lie side by side, singly or in pairs."""
    last = len(node.extents) - 1
    own = [e for e in node.accesses if chosen.row_axes[-1] in e.axes and last in e.axes]
    return node.extents[last] > 1 and bool(own) and all(e.stride(last) in (1, 2) for e in own)


def _widens_whole(node: Node, chosen: Contraction) -> bool:
    """Whether the broadcast operand is widened once, and not again for each block of columns."""
    own = [each for each in node.accesses if chosen.row_axes[-1] in each.axes]
    is_wide = math.prod(node.extents[at] for at in chosen.column_axes) > 16 * chosen.columns
    are_given = all(isinstance(each.tensor.op, PlaceholderOp) for each in own)
    return is_wide and are_given and _is_dense(node, chosen)


def _wants_packed_rows(node: Node, row: int) -> bool:
    broadcast = [each for each in node.accesses if row in each.axes]
    terms = [at for at in node.reduce_axes if node.extents[at] > 1]
    is_spread = not any(abs(e.stride(at) or 0) == 1 for e in broadcast for at in terms)
    is_narrow = any(each.tensor.dtype.bytes < node.value_bytes for each in broadcast)
    # A window's elements would be copied once for each tap.
    is_plain = all(len(index.steps) <= 1 for each in broadcast for index in each.indices)
    return (is_spread or is_narrow) and is_plain and bool(broadcast)


def ranked_contractions(
    node: Node, machine: Machine, plain_cycles: float
) -> list[tuple[float, Contraction | None]]:
    """The ways to run the stage as a contraction, with their cycles. None is the plain way."""
    reduction = node.op.reduction
    is_plain = not (any(node.needs) or node.has_calls or node.is_in_scan or node.op.origin)
    if reduction is None or reduction.condition is not TRUE or not is_plain or not node.reduce_axes:
        return []
    if any(
        e.min.has_loads
        or e.extent.has_loads
        or not node.positions.keys().isdisjoint(e.min.variables)
        for e in reduction.ranges
    ):
        return []
    if any(each.dtype.lanes > 1 for each in (*node.op.outputs, *node.op.input_tensors)):
        return []
    whole, outputs = node.extents[: node.rank], math.prod(node.extents[: node.rank])

    def price(option: Contraction) -> float:
        cycles = option.cycles(node, whole, machine) + outputs / 8 + 500
        packed = option.packed_elements(node, whole)
        if option.column_axes[-1] != node.rank - 1:
            # The tiles are transposed on their way out.
            cycles += outputs * (0.8 if option.row_axes[-1] == node.rank - 1 else 2)
        # The other operand streams past each cacheful of panels.
        panels = math.prod(whole[e] for e in option.column_axes) * node.terms * node.value_bytes
        sweeps = max(panels / (machine.l2_bytes / 2), 1)
        for access in (each for each in node.accesses if option.row_axes[-1] in each.axes):
            size = access.distinct(dict(enumerate(node.extents))) * node.value_bytes
            is_dense = any(access.stride(e) == 1 and node.extents[e] > 1 for e in node.reduce_axes)
            run = option.rows * node.value_bytes * (_PACKED_BANDS if option.packs_rows else 1)
            cycles += machine.transfer(size * sweeps, size, None if is_dense else run) / 2
        return cycles + packed * option.packing_cycles

    options: list[tuple[float, Contraction | None]] = [
        (price(e), _in_pieces(node, e, machine) if node.may_reorder else e)
        for e in _options(node, machine)
    ]
    return sorted([*options, (plain_cycles, None)], key=lambda each: each[0])


def _in_pieces(node: Node, chosen: Contraction, machine: Machine) -> Contraction:
    spatial = node.extents[: node.rank]
    rows = math.prod(e for at, e in enumerate(spatial) if at not in chosen.packed_axes)

    def cut(most: int, is_even: bool = True) -> tuple[int, int]:
        """The outermost axis with over this many terms in it, and the values that make them."""
        inner, axis = 1, node.rank
        for axis in reversed(node.reduce_axes):
            if inner * node.extents[axis] > most or axis == node.rank:
                break
            inner *= node.extents[axis]
        size = max(most // inner, 1)
        if is_even and node.is_exact[axis]:
            size = -(-node.extents[axis] // -(-node.extents[axis] // size))
        return axis, size

    is_far = chosen.packed_elements(node, spatial) * node.value_bytes > 4 * machine.l2_bytes
    runs_across = all(_column_stride(node, e, chosen.column_axes) == 1 for e in chosen.packed)
    # The other operand streams past once for each cacheful of panels, which should be several.
    is_streamed = rows * node.terms * node.value_bytes > machine.l3_bytes // 4
    largest_panel = machine.l2_bytes // (8 if is_streamed else 4)
    is_short = node.has_given_sizes and 16 * node.terms <= vectorization.LONGEST_SUM_OF_PRODUCTS
    is_unknown = not (all(node.is_exact[node.rank :]) or is_short) and node.is_float32_sum
    if is_far and runs_across and rows <= 16 * chosen.rows and node.terms > 2 * _SHORT_PIECE:
        # Reading the operand takes much of the time, and long pieces of its rows go fastest.
        axis, size = cut(_SHORT_PIECE, False)
    elif node.terms * chosen.columns * node.value_bytes > largest_panel:
        axis, size = cut(_LONG_PIECE)
    elif is_unknown or vectorization.is_too_long_for_a_tile(node):
        axis, size = cut(vectorization.LONGEST_SUM_OF_PRODUCTS)
        return replace(chosen, run=size, cut_axis=axis)
    else:
        return chosen
    return replace(chosen, piece=size, cut_axis=axis)


def describe(node: Node, chosen: Contraction) -> str:
    rows, columns = (
        " and ".join(map(node.axis_name, e)) for e in (chosen.row_axes, chosen.column_axes)
    )
    operands = ", ".join(dict.fromkeys(each.tensor.name for each in chosen.packed))
    pieces = f", {chosen.piece} values of {node.axis_name(chosen.cut_axis)} at a time" * bool(
        chosen.piece
    )
    return (
        f"it is a contraction: a tile of {chosen.rows} along {rows} by {chosen.columns} along "
        f"{columns} stays in registers, and {operands} is packed into panels of that width{pieces}"
    )


@dataclass(frozen=True)
class Rewritten:
    """The stages that a contraction has become. The declared one only copies `tiles`."""

    tiles: Tensor
    packs: list[Tensor]
    row_packs: list[Tensor]


def rewrite(node: Node, chosen: Contraction, graph: Graph) -> Rewritten:
    """Give the stage a padded cache of tiles, and pack its operands."""
    schedule, stage = graph.schedule, node.stage
    axes, tiled = stage.op.axis, chosen.row_axes + chosen.column_axes
    others = [at for at in range(node.rank) if at not in tiled]

    def cut(run: Sequence[int], size: int) -> tuple[IterVar, IterVar]:
        return stage.split(
            stage.fuse(*[axes[e] for e in run]) if len(run) > 1 else axes[run[0]], size
        )

    loops = *cut(chosen.row_axes, chosen.rows), *cut(chosen.column_axes, chosen.columns)
    reorder(stage, [*(axes[each] for each in others), *loops])
    outputs = list(stage.origin_op.outputs)
    tiles = as_list(
        schedule.cache_write(outputs if len(outputs) > 1 else outputs[0], "local", padded=True)
    )[0]
    own = schedule[tiles].op
    *outer, band, row, panel, lane = own.axis

    def using(used: frozenset[int], blocks: IterVar, last: IterVar) -> list[IterVar]:
        terms = [e for at, e in zip(node.reduce_axes, own.reduce_axis, strict=True) if at in used]
        return [
            *(e for at, e in zip(others, outer, strict=True) if at in used),
            blocks,
            *terms,
            last,
        ]

    packs = as_list(schedule.pack(tiles, using(chosen.packed_axes, panel, lane)))
    broadcast = [each for each in node.accesses if chosen.row_axes[-1] in each.axes]
    wanted = using(_axes_of(node, broadcast), band, row)
    if _is_dense(node, chosen):
        # Its rows keep their order, and are only widened.
        wanted.insert(next(at for at, e in enumerate(wanted) if e is band) + 1, wanted.pop())
    row_packs = []
    if chosen.packs_rows and operands_along(
        schedule[tiles].op, wanted[-1].var, [e.var for e in wanted]
    ):
        row_packs = as_list(schedule.pack(tiles, wanted))
    return Rewritten(tiles, packs, row_packs)


def apply(
    node: Node,
    chosen: Contraction,
    made: Rewritten,
    graph: Graph,
    machine: Machine,
    homes: tuple[tuple[Stage, IterVar] | None, tuple[Stage, IterVar] | None],
) -> None:
    """`homes` are where the tiles and the packed operand are computed."""
    schedule, (tile_home, pack_home) = graph.schedule, homes
    sums = inner = schedule[made.tiles]
    if tile_home is not None:
        sums.compute_at(*tile_home)
    *outer, band, row, panel, lane = sums.op.axis
    size = chosen.piece or chosen.run
    if size:
        # Each piece is summed from zero, so a long sum keeps its small terms.
        *before, loop = sums.op.reduce_axis[: chosen.cut_axis - node.rank + 1]
        pieces = sums.split(loop, size)[0]
        pieces = sums.fuse(*before, pieces) if before else pieces
        inner = schedule[as_list(schedule.rfactor(made.tiles, pieces))[0]]
        *outer, band, row, panel, lane = sums.op.axis
    bands = sums.split(band, _PACKED_BANDS) if made.row_packs else (band,)
    if size:
        (piece,) = sums.op.reduce_axis
        order = [piece, *outer, *bands, panel] if chosen.piece else [*outer, *bands, panel, piece]
        sums.reorder(*order, row, lane)
        sums.unroll(row)
        sums.vectorize(lane)
        inner.compute_at(sums, order[-1])
        pack_home = (sums, piece) if chosen.piece else pack_home
    *_, row, panel, lane = inner.op.axis
    terms = [each for each in inner.leaf_iter_vars if each.reduces]
    terms = [terms[-1], *terms[:-1]] if size else terms
    inner.reorder(panel, *terms, row, lane)
    inner.unroll(row)
    inner.vectorize(lane)
    for tensor in made.packs:
        if pack_home is not None:
            schedule[tensor].compute_at(*pack_home)
        _schedule_packing(schedule[tensor], graph, machine, node, chosen)
    for tensor in made.row_packs:
        stage = schedule[tensor]
        *loops, row = stage.op.axis
        own_band = next(each for each in loops if each.name == band.name)
        if not _widens_whole(node, chosen):
            stage.compute_at(sums, bands[0])
        elif math.prod(graph.shape(tensor)) * _ROW_WIDENING > 2 * costs.LAUNCH_CYCLES:
            stage.parallel(own_band)
        if _is_dense(node, chosen):
            stage.vectorize(row)
        elif all(e.stride(chosen.row_axes[-1]) in (0, 1) for e in node.accesses):
            reorder(stage, [*loops[loops.index(own_band) + 1 :], own_band])
            stage.vectorize(row)
        else:
            stage.unroll(row)


def _schedule_packing(
    stage: Stage,
    graph: Graph,
    machine: Machine,
    node: Node,
    chosen: Contraction,
) -> None:
    """Read the operand along its rows, and transpose it in registers if those cross the panels."""
    axes, lanes = stage.op.axis, lanes_of(node, machine)
    terms = [each for each in node.reduce_axes if each in chosen.packed_axes]
    *_, panel = axes[: len(axes) - len(terms) - 1]
    loops, lane, access = axes[len(axes) - len(terms) - 1 : -1], axes[-1], chosen.packed[0]
    stride = _column_stride(node, access, chosen.column_axes)
    # An axis of one iteration says nothing of the layout.
    kept = [(at, loop) for at, loop in zip(terms, loops, strict=True) if node.extents[at] > 1]
    reorder(
        stage, [*(e for e in loops if all(e is not own for _, own in kept)), *(e for _, e in kept)]
    )
    terms, loops = [at for at, _ in kept], [loop for _, loop in kept]
    if stride is None:
        # The lanes' offsets are the same all along the first axis, so that goes inside.
        reorder(stage, [*loops[1:], *loops[:1]])
    elif abs(stride) <= 4:
        reorder(stage, [*loops, panel])
        is_far = math.prod(graph.shape(access.tensor)) * node.value_bytes > machine.l2_bytes
        if len(loops) == 1 and is_far and access.tensor in stage.op.input_tensors:
            # Each row is in another page, and the hardware prefetcher does not cross pages.
            stage.prefetch(access.tensor, loops[0], _ROWS_AHEAD)
    elif terms and access.stride(terms[-1]) in (1, 2):
        first = len(terms) - 1
        while (
            first
            and node.is_exact[terms[first]]
            and access.stride(terms[first - 1]) == math.prod(node.extents[e] for e in terms[first:])
        ):
            first -= 1
        side = min(lanes, 8)
        blocks, row = stage.split(
            stage.fuse(*loops[first:]) if len(loops) > first + 1 else loops[-1], side
        )
        part, lane = stage.split(lane, side)
        stage.reorder(part, blocks, row, lane)
        stage.unroll(row)
    stage.vectorize(lane)
