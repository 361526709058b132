"""How one stage uses vectors and registers: the options, their prices, and their loops."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from treadle.autoscheduler import costs
from treadle.autoscheduler.accesses import Access
from treadle.autoscheduler.costs import Machine
from treadle.autoscheduler.graph import Graph, Node
from treadle.schedule.stage import Stage
from treadle.tensor.axis import IterVar
from treadle.tensor.nesting import RAGGED

# The reduction loops that are unrolled have at most this many iterations in all.
_MOST_UNROLLED_TERMS = 9
# A longer unrolled body takes long to compile, and overflows the cache of decoded instructions.
_MOST_UNROLLED_OPERATIONS = 400
# What one more operation in the code must save of a stage's whole time.
_CYCLES_PER_COPY = 50
# How many rows a sum down the columns reads side by side.
_STREAMED_ROWS = 8
# A register tile adds its terms one by one, so a longer float32 sum would lose digits. That of
# products may be longer, as it is in a BLAS.
LONGEST_PLAIN_SUM, LONGEST_SUM_OF_PRODUCTS = 256, 2048


@dataclass(frozen=True)
class Vectorization:
    # The axes that are fused into the vector loop, outermost first. There are none in scalar code.
    axes: tuple[int, ...] = ()
    # The elements along it that one iteration takes. Zero leaves that to the compiler.
    width: int = 0
    # The spatial axes that are tiled and unrolled, with the tile's size along each.
    rows: tuple[tuple[int, int], ...] = ()
    unrolled_terms: tuple[int, ...] = ()
    # The axes along which the vector's operands are contiguous, if tiles of them are transposed.
    transposed: tuple[int, ...] = ()
    cycles: float = 0


def lanes_of(node: Node, machine: Machine) -> int:
    return machine.vector_bytes // node.value_bytes


def is_too_long_for_a_tile(node: Node) -> bool:
    """Whether it is a sum that must be taken in parts to stay accurate."""
    has_reuse = any(len(each.axes) < len(node.extents) for each in node.accesses)
    is_product = has_reuse and len(node.accesses) > 1
    limit = LONGEST_SUM_OF_PRODUCTS if is_product else LONGEST_PLAIN_SUM
    return node.is_float32_sum and node.terms > limit


class Pricer:
    """Prices the ways to vectorize one stage, for regions of any size."""

    def __init__(self, node: Node, graph: Graph, machine: Machine) -> None:
        self.node, self._machine = node, machine
        self._lanes = lanes_of(node, machine)
        self._strides = graph.strides(node.stage.origin_op.output(0))
        self._ranked: dict[tuple[int, ...], list[Vectorization]] = {}
        self._iterations: dict[tuple[Vectorization, int], float] = {}
        ragged = [e for e in node.accesses if e.tensor.op.tag == RAGGED]
        # A range that varies, and a stage that is computed inside this one, need scalar loops.
        self._fixed = frozenset[int]().union(*node.needs, *(each.axes for each in ragged))
        self._has_ragged_parts = bool(ragged)

    def best(self, region: Sequence[int]) -> Vectorization:
        return self.ranked(region)[0]

    def ranked(self, region: Sequence[int]) -> list[Vectorization]:
        if (key := tuple(region)) not in self._ranked:
            extents = [*region, *self.node.extents[len(region) :]]
            share = math.prod(region) / math.prod(self.node.extents[: len(region)])
            priced = (
                replace(e, cycles=self._price(e, extents) + self._bulk(e) * share)
                for e in self._options(extents)
            )
            self._ranked[key] = sorted(priced, key=lambda each: each.cycles)
        return self._ranked[key]

    def _bulk(self, option: Vectorization) -> float:
        """A charge for unrolled code, so that a stage with little work compiles quickly."""
        node, counts = self.node, [size for _, size in option.rows]
        counts += [node.extents[each] for each in option.unrolled_terms]
        copies = math.prod(counts) * max(option.width / self._lanes, 1)
        return copies * (node.operations + len(node.accesses)) * _CYCLES_PER_COPY

    def _run(
        self, axis: int, extents: Sequence[int], accesses: Sequence[Access]
    ) -> tuple[int, ...]:
        """`axis`, after the axes before it that continue its short rows in memory."""
        node, run = self.node, [axis]
        first = 0 if axis < node.rank else node.rank
        while (before := run[0] - 1) >= first and math.prod(
            extents[e] for e in run
        ) < 8 * self._lanes:
            count = node.extents[run[0]]
            is_whole = node.is_exact[run[0]] and extents[run[0]] == count
            is_free = node.valued_axes.isdisjoint((before, *run)) and before not in self._fixed
            strides = [(e.stride(before), e.stride(run[0])) for e in accesses]
            if axis < node.rank:
                strides.append((self._strides[before], self._strides[run[0]]))
            follows = all(a is not None and b is not None and a == b * count for a, b in strides)
            if (
                not (is_whole and is_free and follows and not node.needs[before])
                or extents[before] == 1
            ):
                break
            run.insert(0, before)
        return tuple(run)

    def _options(self, extents: Sequence[int]) -> Iterator[Vectorization]:
        node, lanes = self.node, self._lanes
        small = [
            e
            for e in node.reduce_axes
            if node.is_exact[e] and 1 < extents[e] <= _MOST_UNROLLED_TERMS and e not in self._fixed
        ]
        yield Vectorization()
        if (
            node.has_calls
            or any(e.tensor.dtype.lanes > 1 for e in node.accesses)
            or node.op.outputs[0].dtype.lanes > 1
        ):
            return
        free = [e for e in range(node.rank) if extents[e] > 1 and e not in self._fixed]
        term_sets = [(), *[(e,) for e in small if node.may_reorder or e == len(extents) - 1]]
        if len(small) > 1 and small[-2:] == list(node.reduce_axes[-2:]):
            term_sets += [tuple(small[-2:])] * (extents[-2] * extents[-1] <= _MOST_UNROLLED_TERMS)
        for axis in reversed(free):
            for axes in dict.fromkeys([(axis,), self._run(axis, extents, node.accesses)]):
                if node.op.reduction is None:
                    yield Vectorization(axes)
                    yield from self._transposing(axes, free, extents)
                elif axis == free[-1] or any(e.stride(axis) == 1 for e in node.accesses):
                    yield from self._tiles(axes, free, term_sets, extents)
        if (
            not node.may_reorder
            or self._has_ragged_parts
            or not self._fixed.isdisjoint(node.reduce_axes)
        ):
            return
        for axis in node.reduce_axes:
            if axis == len(extents) - 1 or any(e.stride(axis) == 1 for e in node.accesses):
                for axes in dict.fromkeys([(axis,), self._run(axis, extents, node.accesses)]):
                    for vectors, rows in itertools.product(
                        (4, 2, 1, 0.5), self._row_sets(free, extents, (2, 4), 2)
                    ):
                        if (width := int(vectors * lanes)) > 1:
                            yield Vectorization(axes, width, rows)

    def _row_sets(
        self, axes: Sequence[int], extents: Sequence[int], sizes: Sequence[int], most: int
    ) -> list[tuple[tuple[int, int], ...]]:
        """Ways to unroll up to `most` axes, along each of which some loads are shared."""

        def shares(axis: int) -> bool:
            pair = {**{e: extents[e] for e in self.node.reduce_axes}, axis: 2}
            return any(
                e.distinct(pair) < 2 * e.distinct(pair | {axis: 1}) for e in self.node.accesses
            )

        choices = [
            [(axis, size) for size in dict.fromkeys(min(each, extents[axis]) for each in sizes)]
            for axis in axes
            # The blocks of a factored reduction lie far apart.
            if shares(axis) and self.node.op.origin is None
        ]
        pairs = itertools.combinations(choices, 2) if most > 1 else ()
        return [
            (),
            *((e,) for each in choices for e in each),
            *(e for two in pairs for e in itertools.product(*two)),
        ]

    def _tiles(
        self,
        axes: tuple[int, ...],
        free: list[int],
        term_sets: list[tuple[int, ...]],
        extents: Sequence[int],
    ) -> Iterator[Vectorization]:
        """Register tiles of accumulators, with the reduction loops around them."""
        most = -(-math.prod(extents[each] for each in axes) // self._lanes)
        if is_too_long_for_a_tile(self.node):
            yield Vectorization(axes, min(most, 4) * self._lanes)
            return
        row_sets = self._row_sets([e for e in free if e not in axes], extents, (2, 3, 4, 6, 8), 1)
        counts = dict.fromkeys(min(each, most) for each in (8, 12, 6, 4, 3, 2, 1))
        for vectors, rows, terms in itertools.product(counts, row_sets, term_sets):
            held = vectors * math.prod(size for _, size in rows) * self.node.op.num_outputs
            body = held * math.prod(extents[each] for each in terms) * self.node.operations
            # A symbolic axis has a tail with its own copy of the body, which is masked.
            tails = sum(not self.node.is_exact[at] for at in (axes[0], *dict(rows)))
            is_short = body * 3**tails <= _MOST_UNROLLED_OPERATIONS and (vectors <= 4 or not tails)
            # Nor can the verifier relate tails of unlike lengths quickly.
            is_short = is_short and (vectors != 3 or self.node.is_exact[axes[0]])
            if held <= self._machine.registers - 2 and (is_short or held == 1):
                yield Vectorization(axes, vectors * self._lanes, rows, terms)

    def _transposing(
        self, axes: tuple[int, ...], free: list[int], extents: Sequence[int]
    ) -> Iterator[Vectorization]:
        far = [
            e for e in self.node.accesses if abs(e.stride(axes[-1]) or 0) > 4 and not e.is_guarded
        ]
        for other in (each for each in free if each not in axes):
            if turned := [each for each in far if each.stride(other) == 1]:
                run = (
                    self._run(other, extents, turned) if extents[other] % self._lanes else (other,)
                )
                run = (
                    run
                    if len(turned) == len(self.node.accesses) and not set(run) & set(axes)
                    else (other,)
                )
                for side in dict.fromkeys((min(self._lanes, 8), 4)):
                    if min(math.prod(extents[e] for e in each) for each in (axes, run)) >= side:
                        yield Vectorization(axes, side, transposed=run)

    def _load_slots(self, access: Access, option: Vectorization) -> float:
        """For one vector of it."""
        stride = access.stride(option.axes[-1])
        if stride == 1:
            return 2 if access.is_guarded else 1
        if option.transposed and access.stride(option.transposed[-1]) == 1:
            return 1 + math.log2(option.width)
        if stride is not None and -1 <= stride <= 4:
            return 1 + abs(stride) + access.is_guarded
        return self._lanes * costs.GATHERED_LANE

    def _iteration(self, option: Vectorization, vectors: int, extents: Sequence[int]) -> float:
        """The cycles for one pass over the unrolled body, with this many vectors along the tile."""
        if (key := (option, vectors)) not in self._iterations:
            self._iterations[key] = self._count_iteration(option, vectors, extents)
        return self._iterations[key]

    def _count_iteration(
        self, option: Vectorization, vectors: int, extents: Sequence[int]
    ) -> float:
        node, axis = self.node, option.axes[-1]
        unrolled = dict(option.rows) | {each: extents[each] for each in option.unrolled_terms}
        rows, terms = (
            math.prod(size for _, size in option.rows),
            math.prod(extents[e] for e in option.unrolled_terms),
        )
        slots, live = 0.0, float(rows * vectors * node.op.num_outputs)
        for access in node.accesses:
            count = access.distinct(unrolled)
            if axis not in access.axes:
                slots, live = slots + count, live + 1
                continue
            slots += count * vectors * self._load_slots(access, option)
            if count < rows * terms:
                # A vector that is used again stays in a register meanwhile.
                live += vectors * max(access.distinct(dict(option.rows)) - 1, 1)
        work = node.operations * rows * vectors * terms
        for used, weight in node.operations_by_axes.items():
            # What ignores an unrolled axis is computed once for all its values.
            own = math.prod(size for at, size in option.rows if at in used)
            work -= weight * (rows - own) * vectors * terms
        # A long formula also needs registers for its constants.
        live += (
            (node.operations > 1) + (node.operations > 4) * vectors + min(node.operations // 4, 3)
        )
        spills = max(live - self._machine.registers, 0) * terms
        chain = costs.LATENCY * terms if node.op.reduction is not None else 0
        busy = work / costs.ISSUE_WIDTH, (slots + spills) / costs.LOAD_WIDTH
        return max(*busy, chain) + 0.15 * min(busy) + 0.5 * spills + 0.25

    def _price(self, option: Vectorization, extents: Sequence[int]) -> float:
        node, lanes = self.node, min(self._lanes, option.width or self._lanes)
        outputs, steps = math.prod(extents[: node.rank]), math.prod(extents)
        if not option.axes:
            busy = max(
                node.operations / costs.ISSUE_WIDTH, len(node.accesses) / costs.LOAD_WIDTH, 1
            )
            chain = costs.LATENCY / 2 if node.op.reduction is not None else 0
            return steps * max(busy, chain) + outputs + costs.NEST_CYCLES
        length, width = math.prod(extents[e] for e in option.axes), option.width or 2 * lanes
        full, rest = divmod(length, width)
        # A tail of known length is cut into narrower vectors, and any other is masked.
        pieces = rest // lanes + (rest % lanes).bit_count()
        if not all(node.is_exact[each] for each in option.axes):
            pieces = width // lanes + 1
        sweep = full * self._iteration(option, width // lanes, extents)
        sweep += pieces and self._iteration(option, pieces, extents)
        sweeps = steps / length / math.prod(extents[e] for e in option.unrolled_terms)
        for axis, size in option.rows:
            sweeps *= -(-extents[axis] // size) / extents[axis]
        if option.axes[-1] >= node.rank:
            ending = 2 * math.log2(width) + width / lanes
            return sweeps * (sweep + 1) + outputs * ending * node.op.num_outputs + costs.NEST_CYCLES
        is_scattered = self._strides[option.axes[-1]] != 1
        stores = (
            outputs
            / length
            * (full * width // lanes + pieces)
            * (lanes * costs.GATHERED_LANE / 2 if is_scattered else 0.5)
        )
        # The last rows and columns of a transposition are gathered.
        edge: float = (
            outputs * (math.prod(extents[e] for e in option.transposed) % lanes)
            if option.transposed
            else 0
        )
        edge /= math.prod(extents[each] for each in option.transposed)
        return sweeps * (sweep + 1) + stores + edge + costs.NEST_CYCLES


def _streams_rows(
    node: Node, option: Vectorization, extents: Sequence[int], machine: Machine
) -> bool:
    """Whether one tile's terms lie in so many rows that it is better to finish a few rows first."""
    axis, width = node.rank, math.prod(extents[each] for each in option.axes)
    if len(extents) != axis + 1 or node.needs[axis] or option.rows or width < 2 * option.width:
        return False
    streams = [e for e in node.accesses if e.stride(option.axes[-1]) and e.stride(axis)]
    is_far = any(
        e.distinct(dict(enumerate(node.extents))) * node.value_bytes > machine.l2_bytes
        for e in streams
    )
    fits = node.op.outputs[0].dtype.bytes >= 4
    return (
        is_far and fits and extents[axis] > 2 * _STREAMED_ROWS and not is_too_long_for_a_tile(node)
    )


def describe(node: Node, option: Vectorization) -> str:
    if not option.axes:
        return "no loop of it is worth vectorizing"
    names = " and ".join(map(node.axis_name, option.axes)) + " fused" * (len(option.axes) > 1)
    rows = "".join(
        f", for {size} values of {node.axis_name(axis)} at once" for axis, size in option.rows
    )
    if option.transposed:
        tile = f"{option.width} x {option.width}"
        return f"an operand runs across {names}, so {tile} tiles are transposed in registers"
    if option.axes[-1] >= node.rank:
        return (
            f"its terms are adjacent along {names}, which is reduced in {option.width} lanes{rows}"
        )
    if node.op.reduction is not None:
        return f"it keeps {option.width} accumulators along {names} in registers{rows}"
    return f"it is vectorized along {names}"


def apply(
    node: Node,
    option: Vectorization,
    loops: Mapping[int, IterVar],
    region: Sequence[int],
    machine: Machine,
) -> None:
    """Schedule `loops`, the stage's innermost. An axis that has none is left out of them."""
    stage, extents = node.stage, [*region, *node.extents[len(region) :]]
    if not option.axes:
        return
    own = dict(loops) | {at: stage.op.reduce_axis[at - node.rank] for at in node.reduce_axes}

    def fused(axes: Sequence[int]) -> IterVar:
        run = [own.pop(each) for each in axes]
        return run[0] if len(run) == 1 else stage.fuse(*run)

    def cut(loop: IterVar, size: int, axes: Sequence[int]) -> tuple[list[IterVar], IterVar]:
        if all(node.is_exact[e] for e in axes) and math.prod(node.extents[e] for e in axes) <= size:
            return [], loop
        outer, inner = stage.split(loop, size)
        return [outer], inner

    vector = fused(option.axes)
    if option.transposed:
        across = fused(option.transposed)
        (row_blocks, row), (blocks, lane) = (
            cut(across, option.width, option.transposed),
            cut(vector, option.width, option.axes),
        )
        reorder(stage, [*own.values(), *row_blocks, *blocks, row, lane])
        stage.unroll(row)
        stage.vectorize(lane)
        return
    if node.op.reduction is None:
        reorder(stage, [*own.values(), vector])
        stage.vectorize(vector)
        return
    tiles = [cut(own.pop(axis), size, [axis]) for axis, size in option.rows]
    bands, rows = [e for outer, _ in tiles for e in outer], [inner for _, inner in tiles]
    unrolled = [own.pop(each) for each in option.unrolled_terms]
    spatial, terms = ([e for e in own.values() if e.reduces == kind] for kind in (False, True))
    if vector.reduces:
        strips, lane = stage.vectorize_reduction(vector, option.width)
        reorder(stage, [*spatial, *bands, *terms, strips, *rows, lane])
    else:
        blocks, lane = cut(vector, option.width, option.axes)
        if is_too_long_for_a_tile(node):
            # With the reduction innermost, each lane is summed in runs.
            reorder(stage, [*spatial, *blocks, lane, *terms])
        elif (runs := _runs(node, own)) is not None:
            axis, size = runs
            stage.reduce_apart(stage.split(axis, size)[1])
            terms = [
                e for e in stage.leaf_iter_vars if e.reduces and all(e is not u for u in unrolled)
            ]
            reorder(stage, [*spatial, *bands, *blocks, *terms, *unrolled, *rows, lane])
        elif terms and _streams_rows(node, option, extents, machine):
            group, term = stage.split(terms[0], _STREAMED_ROWS)
            reorder(stage, [*spatial, group, *bands, *blocks, term, *rows, lane])
        else:
            reorder(stage, [*spatial, *bands, *blocks, *terms, *unrolled, *rows, lane])
        stage.vectorize(lane)
    for loop in (*unrolled, *rows):
        stage.unroll(loop)


def _runs(node: Node, loops: Mapping[int, IterVar]) -> tuple[IterVar, int] | None:
    """For a float32 sum of unknown length: the loop to cut into runs, and their size."""
    unknown = [at for at in node.reduce_axes if not node.is_exact[at] and at in loops]
    if not (unknown and node.is_float32_sum and node.may_reorder):
        return None
    inner = math.prod(node.extents[unknown[-1] + 1 :])
    return loops[unknown[-1]], max(LONGEST_PLAIN_SUM // inner, 1)


def reorder(stage: Stage, loops: Sequence[IterVar]) -> None:
    """Call `reorder` only if it changes something, so that the printed schedule stays short."""
    present = [leaf for leaf in stage.leaf_iter_vars if any(leaf is each for each in loops)]
    if any(a is not b for a, b in zip(present, loops, strict=True)):
        stage.reorder(*loops)
