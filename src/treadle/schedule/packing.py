"""The rewrite behind `pack`: copy an operand into the order in which its reader's loops use it."""

from collections.abc import Collection, Sequence

from treadle.errors import ScheduleError
from treadle.ir.dtypes import INDEX
from treadle.ir.equality import varies
from treadle.ir.expr import TRUE, Binary, Cast, Expr, Load, Op, Var
from treadle.ir.walk import evaluated_operands, rewrite
from treadle.tensor.axis import AxisKind, AxisVar, IterVar, new_axis
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp
from treadle.tensor.reduction import Reduce


def operands_along(
    op: ComputeOp, last: Var, allowed: Collection[Var], narrow: bool = False
) -> list[Expr]:
    """The largest parts of the formula that load along `last`, and use only the `allowed` axes.

    One that is evaluated only under a condition is left alone, since it may be invalid elsewhere.
    """
    reduction = op.reduction
    if reduction is not None and reduction.condition is not TRUE:
        return []
    found: dict[int, Expr] = {}
    seen: set[int] = set()
    # Each with whether it is added to something, so that a product there may be fused.
    roots = op.body if reduction is None else reduction.source
    pending = [(each, reduction is not None) for each in roots]
    while pending:
        node, is_added = pending.pop()
        if node.serial in seen or not node.has_loads or last not in node.variables:
            continue
        seen.add(node.serial)
        axes = {var for var in node.variables if isinstance(var, AxisVar)}
        is_fused = (
            is_added and isinstance(node, Binary) and node.op is Op.MUL and node.dtype.is_float
        )
        widens = narrow and isinstance(node, Cast) and node.dtype.bits > node.value.dtype.bits
        if axes.issubset(allowed) and not (
            is_fused or widens or node.has_calls or node.dtype is INDEX
        ):
            found[node.serial] = node
            continue
        adds = isinstance(node, Binary) and node.op in (Op.ADD, Op.SUB)
        pending += [(e, adds) for e, needs in evaluated_operands(node)[::-1] if needs is None]
    return list(found.values())


def packed_operands(
    declared: ComputeOp, axes: Sequence[IterVar], name: str, narrow: bool = False
) -> tuple[list[ComputeOp], ComputeOp]:
    """The packed copies, and the reader's operation that uses them."""
    op = indexed(declared)
    ranges = root_ranges(op)
    for at, axis in enumerate(axes):
        if all(axis is not own for own in ranges) or any(axis is e for e in axes[:at]):
            raise ScheduleError(
                f"pack needs distinct axes of {op.name}, and was given {axis!r}",
                hint=f"use its op.axis and op.reduce_axis: {', '.join(e.name for e in ranges)}; "
                "to pack by the pieces of a split, call cache_write first",
            )
        if varies(ranges[axis].min) or varies(ranges[axis].extent):
            raise ScheduleError(f"{axis.name} cannot be a dimension: its range in {op.name} varies")
    operands = operands_along(op, axes[-1].var, [e.var for e in axes], narrow) if axes else []
    if not operands:
        raise ScheduleError(
            f"no operand of {op.name} uses only the axes {list(axes)}, the last among them",
            hint="list every axis that the operand uses; one under a condition cannot be packed",
        )
    packs, places = [], [Binary(Op.SUB, position_of(e), ranges[e].min) for e in axes]
    for operand in operands:
        extents = [ranges[each].extent for each in axes]
        new = [
            new_axis(axis.name, AxisKind.SPATIAL, n) for axis, n in zip(axes, extents, strict=True)
        ]
        values = {
            a: Binary(Op.ADD, ranges[a].min, position_of(b)) for a, b in zip(axes, new, strict=True)
        }
        body = [axis_binding(dict(values))(operand)]
        packs.append(ComputeOp(name, new, body, source=op.source, has_typed_indices=True))
    loads = {e.serial: Load(p.output(0), places) for e, p in zip(operands, packs, strict=True)}

    def packed(root: Expr) -> Expr:
        return rewrite(root, before=lambda node: loads.get(node.serial))

    if (old := op.reduction) is None:
        return packs, op.with_body([packed(each) for each in op.body])
    terms = [packed(each) for each in old.source]
    return packs, op.with_body(
        Reduce(old.combiner, old.axis, old.ranges, terms, old.init).outputs()
    )
