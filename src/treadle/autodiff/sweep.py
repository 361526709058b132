"""The reverse sweep over the stages, which gives each tensor its adjoint."""

from collections.abc import Sequence

from treadle.autodiff import reducers
from treadle.autodiff.custom import HINT, Backward, backward_of
from treadle.autodiff.formulas import through_formula
from treadle.autodiff.ledger import Adjoint, Ledger, inputs_of
from treadle.autodiff.scans import through_scan
from treadle.errors import ExpressionError
from treadle.tensor.operation import ComputeOp, Operation, Tensor, producers_first
from treadle.tensor.scan import ScanOp


def sweep(ledger: Ledger) -> None:
    for op in reversed(ledger.operations):
        if not any(each in ledger.active for each in inputs_of(op)):
            continue
        if not any(heads := [ledger.adjoint(each) for each in op.outputs]):
            continue
        if (given := backward_of(op)) is not None:
            _through_custom(ledger, op, given)
        elif isinstance(op, ScanOp):
            through_scan(ledger, op, sweep)
        elif not isinstance(op, ComputeOp):
            raise ExpressionError(
                f"{op.name} is hand-written code, so it has no known gradient",
                source=op.source,
                hint=HINT,
            )
        elif reducers.is_general(op.reduction) and (results := reducers.as_scan(op)):
            _through_equivalent(ledger, op, results, heads)
        else:
            through_formula(ledger, op, heads)


def _through_custom(ledger: Ledger, op: Operation, given: Backward) -> None:
    if ledger.prefix:
        raise ExpressionError(
            f"{op.name} has a backward formula, which takes a head of the output's own shape"
        )
    for tensor, found in given.adjoints(op.name, ledger.result(op.output(0))):
        ledger.seed(tensor, Adjoint(found))


def _through_equivalent(
    ledger: Ledger, op: Operation, results: Sequence[Tensor], heads: Sequence[Adjoint | None]
) -> None:
    """`results` have the values of the operation's outputs, and come from its inputs."""
    known = set(producers_first([op]))
    added = [each for each in producers_first([results[0].op]) if each not in known]
    read = dict.fromkeys(tensor for each in added for tensor in each.input_tensors)
    sources = [each for each in read if each in ledger.active]
    inner = Ledger(added, sources, ledger.prefix)
    for result, head in zip(results, heads, strict=True):
        if head:
            inner.seed(result, head)
    sweep(inner)
    ledger.absorb(inner, sources)
