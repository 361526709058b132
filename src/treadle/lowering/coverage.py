"""Which tensors the unscheduled program is sure to read in full."""

from collections.abc import Collection, Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, Binary, Expr, Op, Var
from treadle.ir.walk import certain_loads
from treadle.tensor.indexed import axis_binding, indexed, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Tensor


def wholly_read(declared: Sequence[Operation], results: Collection[Operation]) -> set[Operation]:
    """Any schedule computes all of these for their readers. `declared` lists producers first."""
    found: set[Operation] = set()
    for op in reversed(declared):
        if isinstance(op, ComputeOp) and (op in results or op in found):
            found |= _covered_by(indexed(op))
    return found


def _covered_by(op: ComputeOp) -> set[Operation]:
    ranges, reduction = root_ranges(op), op.reduction
    offsets = {axis: Var(axis.name, INDEX) for axis in ranges}
    bind = axis_binding({a: Binary(Op.ADD, ranges[a].min, var) for a, var in offsets.items()})
    extents: dict[Expr, Linear] = {
        var: linear(bind(ranges[axis].extent), Facts()) for axis, var in offsets.items()
    }
    is_ragged = any(
        extent.expr().has_loads or not extent.variables.isdisjoint(extents)
        for extent in extents.values()
    )
    if is_ragged or (reduction is not None and reduction.condition is not TRUE):
        return set()
    covered = set()
    for load in certain_loads(op.body if reduction is None else reduction.source):
        if not isinstance(load.source, Tensor):
            continue
        unused = dict(extents)
        sizes = [Linear.of(simplify(to_index(size), Facts())) for size in load.source.shape]
        # Only a tensor that has elements needs covering.
        facts = Facts().given(size - 1 for size in sizes)
        for index, size in zip(load.indices, sizes, strict=True):
            position = linear(bind(index), Facts())
            if not _sweeps(position, size, unused, facts):
                break
            unused = {var: extent for var, extent in unused.items() if var not in position.terms}
        else:
            if all(facts.proves(extent - 1) for extent in unused.values()):
                covered.add(load.source.op)
    return covered


def _sweeps(position: Linear, size: Linear, extents: Mapping[Expr, Linear], facts: Facts) -> bool:
    """Whether `position` takes every value below `size` as the axes run over `extents`."""
    running = sorted(
        (a for a in position.terms if a in extents), key=lambda a: abs(position.terms[a])
    )
    low, count = position, Linear.of(1)
    for var in running:
        scale, last = position.terms[var], extents[var] - 1
        if not facts.proves(count - abs(scale)):
            return False
        low, count = low.without(var) + last * min(scale, 0), count + last * abs(scale)
    return not low.terms and low.constant <= 0 and facts.proves(low + count - size)
