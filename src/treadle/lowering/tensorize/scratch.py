"""Copy a partial tile to and from scratch buffers that have the intrinsic's full shape."""

from collections.abc import Callable, Iterator, Sequence

from treadle.arith.linear import Linear
from treadle.arith.simplify import divide
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, Var, index_constant
from treadle.ir.kernel import WARP_SIZE
from treadle.ir.memory import LOCAL, Buffer, Scope, Thread
from treadle.ir.stmt import For, If, LoopKind, Stmt, Store, block, guarded
from treadle.ir.walk import substitute_in
from treadle.lowering.required_regions import guarded_operands
from treadle.lowering.tensorize.tile import Tile
from treadle.lowering.views import BufferView


def across_a_warp(body: Callable[[Var], Stmt]) -> Stmt:
    lane = Var("lane", INDEX)
    return For(lane, index_constant(WARP_SIZE), body(lane), LoopKind.BOUND, Thread.THREAD_X)


class Scratch:
    """The copies for one call. If a warp makes the call, they are distributed over its threads."""

    def __init__(self, tile: Tile, guards: Sequence[Expr]) -> None:
        self._tile, self._guards = tile, guards
        self._formula = [tile.lowered(each) for each in tile.nest.body]
        self._takes_a_warp = tile.request.intrinsic.needs_a_warp
        self._buffers: list[Buffer] = []
        self._before: list[Stmt] = []
        self._after: list[Stmt] = []

    def around(self, call: Stmt) -> Stmt:
        return block([*self._before, call, *self._after], self._buffers)

    def stand_in(self, view: BufferView, strides: tuple[Expr, ...] | None) -> BufferView:
        real, shape = view.buffer, tuple(size.expr() for size in view.shape)
        scope = Scope.named("warp") if self._takes_a_warp else LOCAL
        buffer = Buffer(f"{real.name}.padded", shape, real.dtype, real.source, scope, strides)
        self._buffers.append(buffer)
        return BufferView.whole(buffer, view.is_writable)

    def fill(self, scratch: Buffer, pairs: Sequence[tuple[Load, Load]], padding: Expr) -> None:
        """Copy in what the tile's real points read. `pairs` are the pattern's and stage's loads."""
        indices = [Var(f"pad{at}", INDEX) for at in range(len(scratch.shape))]
        everything = dict(zip(indices, scratch.shape, strict=True))
        self._before.append(self._loops(everything, Store(scratch, tuple(indices), padding)))
        for wanted, actual in pairs:
            for conditions in list(_conditions_of(actual, self._formula)) or [[]]:
                self._before.append(self._copy(Load(scratch, wanted.indices), actual, conditions))

    def drain(self, scratch: Buffer, wanted: Load, actual: Load) -> None:
        self._after.append(self._copy(actual, Load(scratch, wanted.indices), []))

    def _copy(self, target: Load, source: Load, conditions: Sequence[Expr]) -> Stmt:
        """Loops only over the axes that matter. The tile is known to have a real point."""
        points = self._tile.extents
        used = {
            var for expr in (target, source, *conditions) for var in expr.variables
        } & points.keys()
        guards: list[Expr] = []
        for _ in points:
            guards = [guard for guard in self._guards if guard.variables & used]
            used |= {var for guard in guards for var in guard.variables if var in points}
        assert isinstance(target.source, Buffer)
        reason = "only the elements that the tile really has are copied"
        copy = Store(target.source, target.indices, source)
        store = guarded([*guards, *conditions], copy, reason)
        # The last index runs fastest.
        rank = {var: at for at, index in enumerate(target.indices) for var in index.variables}
        order = sorted((var for var in points if var in used), key=lambda var: rank.get(var, -1))
        return self._loops({var: points[var] for var in order}, store)

    def _loops(self, extents: dict[Var, Expr], body: Stmt) -> Stmt:
        if self._takes_a_warp:
            return self._distributed(extents, body)
        for position, (var, extent) in enumerate(reversed(extents.items())):
            is_vector = not position and isinstance(extent, IntImm)
            body = For(var, extent, body, LoopKind.VECTORIZED if is_vector else LoopKind.SERIAL)
        return body

    def _distributed(self, extents: dict[Var, Expr], body: Stmt) -> Stmt:
        iteration, facts, count = Var("turn", INDEX), self._tile.outer_facts, Linear.of(1)
        for extent in extents.values():
            count *= Linear.of(extent)

        def on_lane(lane: Var) -> Stmt:
            number = rest = Linear.of(iteration) * WARP_SIZE + Linear.of(lane)
            place: dict[Var, Expr] = {}
            for var, extent in reversed(extents.items()):
                place[var] = Binary(Op.FLOORMOD, rest.expr(), extent)
                rest = Linear.of(Binary(Op.FLOORDIV, rest.expr(), extent))
            is_busy = Binary(Op.LT, number.expr(), count.expr())
            reason = "the copy's last iteration does not fill the warp"
            return If(is_busy, substitute_in(body, place), None, reason)

        iterations = divide(count + WARP_SIZE - 1, Linear.of(WARP_SIZE), facts)[0]
        return For(iteration, iterations.expr(), across_a_warp(on_lane))


def _conditions_of(load: Load, roots: Sequence[Expr]) -> Iterator[list[Expr]]:
    """Each list of conditions under which the formula makes `load`."""
    pending: list[tuple[Expr, list[Expr]]] = [(root, []) for root in roots]
    seen: set[tuple[int, ...]] = set()
    while pending:
        node, conditions = pending.pop()
        key = (node.serial, *(each.serial for each in conditions))
        if node.has_loads and key not in seen:
            seen.add(key)
            if node is load:
                yield conditions
            for operand, condition in guarded_operands(node):
                pending.append(
                    (operand, conditions if condition is None else [*conditions, condition])
                )
