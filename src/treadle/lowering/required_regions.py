"""The required region of each tensor: the part that the unscheduled program reads.

A schedule may widen a region past this, but computes nothing outside it. So a formula that is
only valid where it is read never runs elsewhere.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts, inequalities, negation
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, maximum, minimum, simplify
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import FALSE, Binary, Expr, Load, Op, Select, Var
from treadle.lowering.boxes import Box, Interval, Reach, union, whole_box
from treadle.schedule.relations import AxisMap
from treadle.tensor.indexed import axis_binding, indexed, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Tensor
from treadle.tensor.reduction import Reduce

Conditions = tuple[Expr, ...]
# A shared subexpression is visited under this many sets of conditions, and then under none.
_MOST_CONTEXTS = 4
_MOST_CONDITIONS = 16
# A larger bound comes from the width of a dtype, not from a condition.
_LARGEST_STATED_BOUND = 1 << 30


def guarded_operands(node: Expr) -> Iterator[tuple[Expr, Expr | None]]:
    """Each operand, with the condition under which it is evaluated."""
    match node:
        case Select(condition, yes, no):
            yield from ((condition, None), (yes, condition), (no, negation(condition)))
        case Binary(Op.AND | Op.OR as op, a, b) if node.dtype.is_bool:
            yield from ((a, None), (b, a if op is Op.AND else negation(a)))
        case Reduce():
            bounds = node.operands[: 2 * len(node.axis)]
            yield from ((each, None) for each in (*bounds, *node.init, node.condition))
            yield from ((each, node.condition) for each in node.source)
        case _:
            yield from ((each, None) for each in node.operands)


def _conditional_loads(roots: Sequence[Expr]) -> Iterator[tuple[Load, Conditions]]:
    pending: list[tuple[Expr, Conditions]] = [(root, ()) for root in roots]
    seen: set[tuple[int, ...]] = set()
    visits: Counter[int] = Counter()
    while pending:
        node, conditions = pending.pop()
        if visits[node.serial] >= _MOST_CONTEXTS:
            conditions = ()
        key = (node.serial, *(each.serial for each in conditions))
        if not node.has_loads or key in seen:
            continue
        seen.add(key)
        visits[node.serial] += 1
        if isinstance(node, Load):
            yield node, conditions
        for operand, condition in guarded_operands(node):
            if condition is not None and (condition is FALSE or inequalities(condition)):
                pending.append((operand, (*conditions, condition)[-_MOST_CONDITIONS:]))
            else:
                pending.append((operand, conditions))


def _bound(
    index: Linear, known: list[Linear], extents: Mapping[Var, Expr], facts: Facts, upper: bool
) -> Linear | None:
    """A bound of `index` over the loops, where each of `known` is >= 0."""
    forms, sign = [index], 1 if upper else -1
    for fact in known:
        for atom, scale in index.terms.items():
            weight = fact.terms.get(atom, 0) * sign
            if weight * scale < 0 and scale % weight == 0 and atom.variables & extents.keys():
                forms.append(index + fact * (sign * -scale // weight))
    found = [extreme(form, extents, facts, upper) for form in forms]
    bounds = [each for each in found if each is not None and not each.expr().has_loads]
    if known and abs(limit := sign * facts.greatest(index * sign)) < _LARGEST_STATED_BOUND:
        bounds.append(Linear.of(limit))
    tightest = functools.partial(minimum if upper else maximum, facts=facts)
    return functools.reduce(tightest, bounds) if bounds else None


@dataclass(frozen=True, eq=False)
class RequiredRead:
    """One load of the unscheduled program, in terms of its reader's axes."""

    reader: ComputeOp
    load: Load
    conditions: Conditions
    reach: Reach


class RequiredRegions:
    """Each computed tensor's required region, in `boxes`. `declared` lists producers first."""

    def __init__(
        self,
        declared: Sequence[Operation],
        whole: Collection[Operation],
        fixed: Mapping[Operation, Box],
        facts: Facts,
    ) -> None:
        self._facts = facts
        self.boxes: dict[Operation, Box] = {}
        self.reads: dict[Operation, list[RequiredRead]] = {}
        for op in reversed(declared):
            if isinstance(op, ComputeOp):
                self.boxes[op] = fixed.get(op) or (
                    whole_box(op.shape, facts) if op in whole else self._box(op)
                )
                if any(isinstance(tensor.op, ComputeOp) for tensor in op.input_tensors):
                    self._note_reads(indexed(op), self.boxes[op])

    def _box(self, op: Operation) -> Box:
        """The bounding box of what the operations visited so far read of `op`."""
        if op not in self.reads:
            return [Interval(Linear.of(0), Linear.of(-1)) for _ in op.shape]
        box, facts = [], self._facts
        reach = union([read.reach for read in self.reads[op]], facts)
        for (least, most), full in zip(reach, whole_box(op.shape, facts), strict=True):
            low = maximum(least or full.low, full.low, facts)
            box.append(Interval(low, minimum(most or full.high, full.high, facts)))
        return box

    def _note_reads(self, op: ComputeOp, box: Box) -> None:
        facts, extents = self._facts, {}
        values: AxisMap = {}
        for position, (axis, span) in enumerate(root_ranges(op).items()):
            bind = axis_binding(values)
            start, extent = bind(span.min), simplify(bind(span.extent), facts)
            if position < len(box):
                start, extent = box[position].low.expr(), box[position].extent.expr()
            var = Var(axis.name, INDEX)
            values[axis], extents[var] = Binary(Op.ADD, start, var), extent
            facts = facts.within(var, extent, is_entered=False)
        if any(self._facts.proves(-interval.extent) for interval in box):
            return
        bind = axis_binding(values)
        for load, conditions in _conditional_loads(op.body):
            if not isinstance(load.source, Tensor) or not isinstance(load.source.op, ComputeOp):
                continue
            simplified = [simplify(bind(each), facts) for each in conditions]
            if any(each is FALSE for each in simplified):
                continue
            known = [form for each in simplified for form in inequalities(each)]
            inner = facts.given(known) if known else facts
            reach: Reach = []
            for index in load.indices:
                form = linear(bind(index), facts)
                low, high = (_bound(form, known, extents, inner, up) for up in (False, True))
                reach.append((low, high))
            self.reads.setdefault(load.source.op, []).append(
                RequiredRead(op, load, conditions, reach)
            )
