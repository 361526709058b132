"""Reverse-mode differentiation of tensor expressions."""

from collections.abc import Sequence
from typing import Any

from treadle.autodiff.custom import backward_of, stop_gradient
from treadle.autodiff.derivatives import Flow
from treadle.autodiff.ledger import Adjoint, Ledger
from treadle.autodiff.sweep import sweep
from treadle.errors import ExpressionError
from treadle.ir.expr import Binary, Expr, Op
from treadle.ir.ops import conjunction, const
from treadle.ir.printer import format_shape
from treadle.ir.walk import deep_recursion
from treadle.tensor.arguments import as_list
from treadle.tensor.operation import Operation, Tensor, producers_first
from treadle.tensor.sizes import is_same_size

__all__ = ["gradient", "stop_gradient", "vector_jacobian_product"]


def gradient(output: Tensor, inputs: Any, head: Tensor | None = None) -> list[Tensor]:
    """The gradient of `output` with respect to each of `inputs`, as a list of tensors.

    `head` has the shape `prefix + output.shape`, and each result `prefix + input.shape`. With no
    head, each result is the whole Jacobian, `output.shape + input.shape`.
    """
    sources = as_list(inputs)
    for role, each in [("output", output), *(("inputs", e) for e in sources), ("head", head)]:
        if not isinstance(each, Tensor) and (role, each) != ("head", None):
            raise ExpressionError(
                f"gradient takes whole tensors, but was given {each!r} as its {role}",
                hint="write te.gradient(y, [x, weight], head=grad_y)",
            )
        if each is not None and each.dtype.lanes > 1:
            raise ExpressionError(f"gradient cannot take {each.name}, whose dtype is a vector")
    prefix = output.shape if head is None else head.shape[: head.ndim - output.ndim]
    if head is not None and not (
        head.ndim >= output.ndim and all(map(is_same_size, head.shape[len(prefix) :], output.shape))
    ):
        raise ExpressionError(
            f"the head {head.name} has the shape {format_shape(head.shape)}, which does not end "
            f"with that of {output.name}, {format_shape(output.shape)}"
        )
    return [each for each in _swept([output], [head], sources, prefix, True) if each is not None]


def vector_jacobian_product(
    outputs: Sequence[Tensor], heads: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """The sum of the outputs' gradients. It is None for an input that none of them depends on."""
    return _swept(outputs, heads, inputs, (), False)


def _operations(outputs: Sequence[Tensor]) -> list[Operation]:
    """Producers first. What a backward formula names may be no producer of its tensor."""
    found: dict[Operation, None] = {}
    for op in producers_first([each.op for each in outputs]):
        if op not in found and (given := backward_of(op)):
            found |= dict.fromkeys(_operations(given.inputs))
        found[op] = None
    return list(found)


def _swept(
    outputs: Sequence[Tensor],
    heads: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    prefix: Sequence[Expr],
    gives_zeros: bool,
) -> list[Tensor | None]:
    with deep_recursion():
        ledger = Ledger(_operations(outputs), inputs, prefix)
        for output, head in zip(outputs, heads, strict=True):
            if head is not None:
                ledger.seed(output, Adjoint(head))
                continue
            indices, ledger.identity = list(ledger.loops(output)), output
            pairs = zip(indices, indices[output.ndim :], strict=False)
            diagonal = conjunction(Binary(Op.EQ, *each) for each in pairs)
            ledger.add(output, Flow(diagonal, const(1, output.dtype)))
        sweep(ledger)
        return [ledger.result(e) if gives_zeros or ledger.adjoint(e) else None for e in inputs]
