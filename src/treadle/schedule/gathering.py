"""Lay the rows of several tensors side by side in one, so that one loop computes them all."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide
from treadle.errors import ScheduleError
from treadle.ir.expr import Binary, Expr, IntImm, Load, Op, Select
from treadle.ir.walk import loads
from treadle.tensor.axis import AxisKind, new_axis
from treadle.tensor.indexed import indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Tensor


def own_axes(op: ComputeOp, row: int, producers: Collection[Operation]) -> list[int]:
    """The spatial axes that the reads of `producers` ignore, as the width of a product's result."""
    reads = [e for e in loads(op.body) if isinstance(e.source, Tensor) and e.source.op in producers]
    used = {var for load in reads for var in load.variables}
    return [at for at, axis in enumerate(op.axis) if at != row and axis.var not in used]


@dataclass(frozen=True)
class _Layout:
    """How a result's elements lie in the rows that gather several."""

    op: ComputeOp
    sizes: list[Expr]
    # The dimensions of the batch and then of the rows, and those that are flattened into columns.
    shared: list[int]
    flattened: list[int]

    @staticmethod
    def of(op: ComputeOp, row: int, producers: Collection[Operation]) -> "_Layout":
        sizes = [each.extent for each in root_ranges(op).values()][: len(op.axis)]
        own = own_axes(op, row, producers)
        flattened = [at for at, n in enumerate(sizes) if at in own or (at != row and _is_one(n))]
        batch = [at for at in range(len(sizes)) if at != row and at not in flattened]
        return _Layout(op, sizes, [*batch, row], flattened)

    @property
    def key(self) -> object:
        return [self.sizes[at].serial for at in self.shared], self.op.outputs[0].dtype

    @property
    def width(self) -> Linear:
        return math.prod((Linear.of(self.sizes[at]) for at in self.flattened), start=Linear.of(1))

    def indices(self, shared: Sequence[Expr], column: Linear) -> list[Expr]:
        found = dict(zip(self.shared, shared, strict=True))
        for at in reversed(self.flattened[1:]):
            column, rest = divide(column, Linear.of(self.sizes[at]), Facts())
            found[at] = rest.expr()
        found |= dict.fromkeys(self.flattened[:1], column.expr())
        return [found[at] for at in range(len(self.sizes))]

    def column(self, start: Linear) -> Expr:
        offset = Linear.of(0)
        for at in self.flattened:
            offset = offset * Linear.of(self.sizes[at]) + Linear.of(position_of(self.op.axis[at]))
        return (start + offset).expr()


def _is_one(size: Expr) -> bool:
    return isinstance(size, IntImm) and size.value == 1


def gathering_key(op: ComputeOp, row: int, producers: Collection[Operation]) -> object:
    """Results can share their blocks if this is equal."""
    return _Layout.of(indexed(op), row, producers).key if op.num_outputs == 1 else op


def gather(
    results: Sequence[tuple[Operation, int, ComputeOp]],
    producers: Collection[Operation],
    element: Callable[[Operation, int, Sequence[Expr]], Expr],
) -> tuple[ComputeOp, list[ComputeOp]]:
    """The gathered tensor, and each result as a copy from it.

    A result comes with the dimension of its rows, and its formula. `element` gives its values.
    """
    layouts = [_Layout.of(op, row, producers) for _, row, op in results]
    lead = layouts[0]
    for layout in layouts:
        if layout.key != lead.key or layout.op.num_outputs > 1:
            raise ScheduleError(
                f"{layout.op.name} and {lead.op.name} cannot share blocks of rows",
                hint="each must have one output, of one dtype, with the same rows and batch",
            )
    starts = [Linear.total(e.width for e in layouts[:at]) for at in range(len(layouts) + 1)]
    axes = [new_axis(lead.op.axis[e].name, AxisKind.SPATIAL, lead.sizes[e]) for e in lead.shared]
    column = new_axis("column", AxisKind.SPATIAL, starts[-1].expr())
    shared, place = [*map(position_of, axes)], position_of(column)
    *values, value = (
        element(key, row, layout.indices(shared, Linear.of(place) - start))
        for (key, row, _), layout, start in zip(results, layouts, starts, strict=False)
    )
    for own, end in reversed(list(zip(values, starts[1:], strict=False))):
        value = Select(Binary(Op.LT, place, end.expr()), own, value)
    name, source = f"{lead.op.name}.gathered", lead.op.source
    whole = ComputeOp(name, [*axes, column], [value], source=source, has_typed_indices=True)
    copies = []
    for layout, start in zip(layouts, starts, strict=False):
        at = [*(position_of(layout.op.axis[e]) for e in layout.shared), layout.column(start)]
        copies.append(layout.op.with_body([Load(whole.output(0), at)]))
    return whole, copies
