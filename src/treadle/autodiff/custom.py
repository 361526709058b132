"""Tensors whose gradient is given by the user, or is none."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle.errors import ExpressionError
from treadle.ir.printer import format_shape
from treadle.tensor.declare import compute
from treadle.tensor.operation import Operation, Tensor
from treadle.tensor.sizes import is_same_size

_KEY = "backward"
HINT = "give its jit function a formula with .backward, or use te.stop_gradient"


class Backward(NamedTuple):
    inputs: Sequence[Tensor]
    # From the tensor's adjoint to that of each input, or None where there is none.
    rule: Callable[[Tensor], Sequence[Tensor | None]]

    def adjoints(self, name: str, head: Tensor) -> list[tuple[Tensor, Tensor]]:
        given = self.rule(head)
        if len(given) != len(self.inputs):
            raise ExpressionError(
                f"the backward formula of {name} returns {len(given)} gradients, for "
                f"{len(self.inputs)} arrays",
                hint="return a tensor or None for each array argument, in order",
            )
        pairs = [(a, b) for a, b in zip(self.inputs, given, strict=True) if b is not None]
        for tensor, found in pairs:
            is_alike = isinstance(found, Tensor) and found.ndim == tensor.ndim
            if not (is_alike and all(map(is_same_size, found.shape, tensor.shape))):
                raise ExpressionError(
                    f"the backward formula of {name} gives {found!r} for {tensor.name}, which has "
                    f"the shape {format_shape(tensor.shape)}"
                )
        return pairs


def _no_gradients(_: Tensor) -> tuple[()]:
    return ()


_CONSTANT = Backward((), _no_gradients)


def with_backward(tensor: Tensor, backward: Backward, name: str) -> Tensor:
    """A copy of `tensor`, through which gradients go as `backward` says."""
    made: Tensor = compute(tensor.shape, tensor, name, "elemwise", {_KEY: backward})
    return made


def backward_of(op: Operation) -> Backward | None:
    found = op.attrs.get(_KEY)
    return found if isinstance(found, Backward) else None


def hold_constant(tensor: Tensor) -> Tensor:
    """Stop gradients at a stage that was just declared, with no copy."""
    tensor.op.attrs[_KEY] = _CONSTANT
    return tensor


def stop_gradient(tensor: Any) -> Tensor:
    """The same values, which gradients treat as constants."""
    if not isinstance(tensor, Tensor):
        raise ExpressionError(
            f"stop_gradient takes a whole tensor, not {tensor!r}",
            hint="apply it to the tensor, and index the result",
        )
    return with_backward(tensor, _CONSTANT, f"{tensor.name}.constant")
