"""Accumulators for a part of a reduction's terms: for each lane, or for one run of a tile."""

from collections.abc import Sequence

from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ZERO, Binary, Expr, Load, Op, Var, index_constant
from treadle.ir.memory import LOCAL, Buffer
from treadle.ir.stmt import For, LoopKind, Stmt, block
from treadle.lowering.accumulators import Accumulators, assign
from treadle.lowering.nest import Nest
from treadle.lowering.storage import at_least_empty


class Runs:
    def __init__(self, nest: Nest, level: int, accumulators: Accumulators) -> None:
        """They live inside `level` loops, with a set for each element of the loops further in."""
        self._accumulators = accumulators
        tile = [loop for loop in nest.loops[level:] if not loop.axis.reduces]
        shape = tuple(at_least_empty(loop.extent, nest.placement.facts).expr() for loop in tile)
        self.places = [
            Load(
                Buffer(f"{tensor.name}.run", shape, identity.dtype, nest.stage.op.source, LOCAL),
                [loop.var for loop in tile],
            )
            for tensor, identity in zip(nest.stage.tensors, accumulators.identity, strict=True)
        ]

    def start(self) -> Stmt:
        return assign(self.places, self._accumulators.identity)

    def finish(self, totals: Sequence[Load]) -> Stmt:
        return self._accumulators.merge(totals, self.places)


class Lanes:
    """One accumulator for each lane of a vectorized reduction, combined pairwise at the end."""

    def __init__(self, nest: Nest, level: int, accumulators: Accumulators) -> None:
        """They live inside `level` loops, with a set for each element of the loops further in."""
        assert nest.lane_loop is not None
        self._accumulators, self._name = accumulators, nest.lane_loop.var.name
        self._count = int(nest.lane_loop.extent)
        tile = [loop for loop in nest.loops[level:] if not loop.axis.reduces]
        self._element = [loop.var for loop in tile]
        sizes = [at_least_empty(loop.extent, nest.placement.facts).expr() for loop in tile]
        shape, source = (*sizes, nest.lane_loop.extent), nest.stage.op.source
        self._buffers = [
            Buffer(f"{tensor.name}.lanes", shape, identity.dtype, source, LOCAL)
            for tensor, identity in zip(nest.stage.tensors, accumulators.identity, strict=True)
        ]
        # As the update indexes them.
        self.places = self._at(nest.lane_loop.var)

    def _at(self, lane: Expr) -> list[Load]:
        return [Load(each, [*self._element, lane]) for each in self._buffers]

    def start(self) -> Stmt:
        lane = Var(self._name, INDEX)
        body = assign(self._at(lane), self._accumulators.identity)
        return For(lane, index_constant(self._count), body, LoopKind.VECTORIZED)

    def finish(self, totals: Sequence[Load]) -> Stmt:
        stmts, count = [], self._count
        while count > 1:
            lane, pairs, count = Var(self._name, INDEX), count // 2, count - count // 2
            upper = self._at(Binary(Op.ADD, lane, index_constant(count)))
            body = self._accumulators.merge(self._at(lane), upper)
            stmts.append(For(lane, index_constant(pairs), body, LoopKind.VECTORIZED))
        return block([*stmts, self._accumulators.add_lanes(totals, self._at(ZERO))])
