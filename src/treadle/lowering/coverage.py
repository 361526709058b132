"""Find the tensors of which the unscheduled program certainly reads every element."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from treadle.arith.facts import Facts, negation
from treadle.arith.indexing import to_index
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear, simplify
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, Binary, Expr, Load, Op, Var
from treadle.ir.walk import certain_loads, evaluated_operands
from treadle.lowering.boxes import whole_box
from treadle.lowering.required_regions import RequiredRegions
from treadle.tensor.axis import IterVar
from treadle.tensor.indexed import axis_binding, indexed, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Tensor

Extents = dict[Expr, Linear]


def wholly_read(
    declared: Sequence[Operation], results: Collection[Operation]
) -> dict[Operation, list[Linear]]:
    """The operations that any schedule computes in full, each with forms that must be >= 0.

    The forms say that no reader is empty. `declared` lists producers first.
    """
    found: dict[Operation, list[Linear]] = {}
    for op in reversed(declared):
        if isinstance(op, ComputeOp) and (op in results or op in found):
            for producer, forms in _covered_by(indexed(op)):
                found.setdefault(producer, forms + ([] if op in results else found[op]))
    return found


def _covered_by(op: ComputeOp) -> Iterator[tuple[Operation, list[Linear]]]:
    ranges, reduction = root_ranges(op), op.reduction
    offsets = {axis: Var(axis.name, INDEX) for axis in ranges}
    bind = axis_binding({a: Binary(Op.ADD, ranges[a].min, var) for a, var in offsets.items()})
    extents: Extents = {
        v: linear(bind(ranges[axis].extent), Facts()) for axis, v in offsets.items()
    }
    is_ragged = any(
        extent.expr().has_loads or not extent.variables.isdisjoint(extents)
        for extent in extents.values()
    )
    if is_ragged or (reduction is not None and reduction.condition is not TRUE):
        return
    # Loads that differ only by constants cover a box together.
    groups: dict[tuple[Tensor, tuple[Expr, ...]], set[tuple[int, ...]]] = defaultdict(set)
    for load in certain_loads(op.body if reduction is None else reduction.source):
        if isinstance(load.source, Tensor):
            forms = [linear(bind(index), Facts()) for index in load.indices]
            moving = tuple(Linear(form.terms).expr() for form in forms)
            groups[load.source, moving].add(tuple(form.constant for form in forms))
    running = [extent - 1 for extent in extents.values()]
    for (tensor, moving), shifts in groups.items():
        spans = [range(min(each), max(each) + 1) for each in zip(*shifts, strict=True)]
        boxes = [[range(at, at + 1) for at in shift] for shift in shifts]
        boxes += [spans] if math.prod(map(len, spans)) == len(shifts) else []
        if any(_covers(tensor, moving, each, extents, Facts().given(running)) for each in boxes):
            # Only a tensor that has elements needs covering.
            facts = Facts().given(each.high for each in whole_box(tensor.shape, Facts()))
            yield tensor.op, [form for form in running if not facts.proves(form)]


def _covers(
    tensor: Tensor, moving: Sequence[Expr], box: Sequence[range], extents: Extents, facts: Facts
) -> bool:
    unused = dict(extents)
    for index, span, whole in zip(moving, box, whole_box(tensor.shape, facts), strict=True):
        position = Linear.of(index) + span.start
        if not _sweeps(position, len(span), whole.extent, unused, facts):
            return False
        unused = {var: extent for var, extent in unused.items() if var not in position.terms}
    return True


def _sweeps(
    position: Linear, width: int, size: Linear, extents: Mapping[Expr, Linear], facts: Facts
) -> bool:
    """Whether `width` elements from `position` cover [0, size) as the axes run."""
    running = [atom for atom in position.terms if atom in extents]
    low, count = position, Linear.of(width)
    for var in sorted(running, key=lambda atom: abs(position.terms[atom])):
        scale, last = position.terms[var], extents[var] - 1
        if not facts.proves(count - abs(scale)):
            return False
        low, count = low.without(var) + last * min(scale, 0), count + last * abs(scale)
    return not low.terms and low.constant <= 0 and facts.proves(low + count - size)


def valid_everywhere(
    declared: Sequence[Operation], results: Collection[Operation]
) -> set[Operation]:
    """The operations that are safe to compute in full, even where nothing reads them."""
    found = {*results, *wholly_read(declared, results)}
    for op in declared:
        if not isinstance(op, ComputeOp) or (
            op not in found and all(e.op in found for e in op.input_tensors) and _in_bounds(op)
        ):
            found.add(op)
    return found


def safe_in_full(declared: Sequence[Operation], results: Collection[Operation]) -> set[Operation]:
    """The same, and those that the unscheduled program computes in full, though it reads less."""
    shapes = (size for op in declared for size in op.outputs[0].shape)
    facts = Facts().given(linear(to_index(each), Facts()) - 1 for each in shapes)
    return valid_everywhere(declared, results).union(
        op
        for op, box in RequiredRegions(declared, results, {}, facts).boxes.items()
        if all(
            facts.proves(own.extent - whole.extent)
            for own, whole in zip(box, whole_box(op.shape, facts), strict=True)
        )
    )


def _in_bounds(op: ComputeOp) -> bool:
    """Whether each load is proved to be within its tensor."""
    values, facts, typed = dict[IterVar, Expr](), Facts(), indexed(op)
    for axis, span in root_ranges(op).items():
        if span.min.has_loads or span.extent.has_loads:
            return False
        bind, var = axis_binding(values), Var(axis.name, INDEX)
        values[axis], facts = (
            Binary(Op.ADD, bind(span.min), var),
            facts.within(var, bind(span.extent)),
        )
    bind, reduction = axis_binding(values), typed.reduction
    pending = [
        (bind(each), facts) for each in (typed.body if reduction is None else reduction.init)
    ]
    if reduction is not None:
        test = simplify(bind(reduction.condition), facts)
        pending += [(test, facts), *((bind(e), facts.assuming(test)) for e in reduction.source)]
    seen = set()
    while pending:
        node, known = pending.pop()
        if (key := (node.serial, known)) in seen or not (node.has_loads or node.has_calls):
            continue
        seen.add(key)
        if node.has_calls:
            return False
        if isinstance(node, Load):
            for index, size in zip(node.indices, node.source.shape, strict=True):
                position, count = linear(index, known), linear(to_index(size), known)
                if not (known.proves(position) and known.proves(count - 1 - position)):
                    return False
        for operand, needs in evaluated_operands(node):
            test = TRUE if needs is None else simplify(needs[0], known)
            holds = needs is None or needs[1]
            pending.append((operand, known.assuming(test if holds else negation(test))))
    return True
