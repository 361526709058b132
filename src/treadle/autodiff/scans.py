"""The adjoints of a scan's states are a scan too, which runs backwards in time."""

from collections.abc import Callable, Collection, Sequence

from treadle.arith.linear import Linear
from treadle.autodiff.custom import backward_of
from treadle.autodiff.derivatives import Flow
from treadle.autodiff.ledger import Ledger
from treadle.autodiff.loops import Loops, loops_over, size_of, stage
from treadle.errors import ExpressionError
from treadle.ir.expr import TRUE, Binary, Expr, Indexable, Load, Op
from treadle.ir.ops import const
from treadle.ir.walk import redirection
from treadle.tensor.operation import ComputeOp, Operation, PlaceholderOp, Tensor, producers_first
from treadle.tensor.scan import ScanOp


def _unrolled_cell(op: ScanOp) -> tuple[list[Operation], list[Tensor]]:
    """Copies of the stages of a step, which read the finished states, and the updates in them."""
    copies: dict[Indexable, Tensor] = dict(zip(op.state_placeholder, op.outputs, strict=True))
    cell = list[Operation]()
    for each in producers_first([tensor.op for tensor in op.update]):
        if any(tensor in copies for tensor in each.input_tensors):
            given = backward_of(each)
            if not isinstance(each, ComputeOp) or (given and given.inputs):
                raise ExpressionError(
                    f"{op.name} has no known gradient, since its step {each.name} is no plain "
                    "formula",
                    source=each.source,
                )
            cell.append(each.with_body([*map(redirection(copies), each.body)]))
            copies.update(zip(each.outputs, cell[-1].outputs, strict=True))
    return cell, [copies.get(each, each) for each in op.update]


def through_scan(ledger: Ledger, op: ScanOp, sweep: Callable[[Ledger], None]) -> None:
    (cell, updates), prefix = _unrolled_cell(op), ledger.prefix
    floats = [at for at, each in enumerate(op.outputs) if each.dtype.is_float]
    time, first, last = len(prefix), size_of(op.init[0].shape[0]), size_of(op.shape[0])

    def mirrored(row: Expr) -> Expr:
        return (Linear.of(last) - 1 - Linear.of(row)).expr()

    def backwards(loops: Loops) -> list[Expr]:
        """Where the element at `loops` is in a state of the backward scan."""
        indices = list[Expr](loops)
        return [mirrored(indices.pop(time)), *indices]

    def through_cell(sources: Collection[Tensor], states: Sequence[Tensor]) -> Ledger:
        inner = Ledger(cell, sources, prefix)
        for at, state in zip(floats, states, strict=True):
            loops = inner.loops(updates[at])
            is_updated = Binary(Op.GE, list(loops)[time], first)
            inner.add(updates[at], Flow(is_updated, Load(state, backwards(loops))))
            if updates[at].op in cell:
                inner.validity.start_at(updates[at].op, first)
        sweep(inner)
        return inner

    outputs = [op.outputs[at] for at in floats]
    shapes = [(each.shape[0], *prefix, *each.shape[1:]) for each in outputs]
    states = [
        PlaceholderOp(f"grad_{each.name}.state", shape, [each.dtype]).output(0)
        for each, shape in zip(outputs, shapes, strict=True)
    ]
    inner, starts, steps = through_cell(outputs, states), [], []
    for output, shape in zip(outputs, shapes, strict=True):
        step, *rest = loops = loops_over(shape)
        place = [*rest[:time], mirrored(step), *rest[time:]]
        head, later = (Load(each.result(output), place) for each in (ledger, inner))
        name, once = f"grad_{output.name}", loops | {step: size_of(const(1))}
        starts.append(stage(f"{name}.start", once, head, (const(1), *shape[1:])))
        steps.append(stage(f"{name}.step", loops, head + later, shape))
    totals = ScanOp(f"grad_{op.name}.steps", (starts, steps, states), [], "", None).outputs
    read = dict.fromkeys([*(e for each in cell for e in each.input_tensors), *updates])
    sources = [each for each in read if each in ledger.active and each.op not in (op, *cell)]
    ledger.absorb(through_cell(sources, totals), sources)
    for at, total in zip(floats, totals, strict=True):
        ledger.add(op.init[at], Flow(TRUE, Load(total, backwards(ledger.loops(op.init[at])))))
