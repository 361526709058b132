"""Checks of an operator's arguments. `what` names one, as in "stride of conv2d"."""

import numbers
from collections.abc import Collection, Iterable
from typing import Any

from treadle.errors import ExpressionError
from treadle.ir.expr import Expr, IntImm, Operand
from treadle.ir.printer import format_shape
from treadle.ir.tracing import known
from treadle.tensor.operation import Tensor
from treadle.tensor.sizes import is_same_size
from treadle.tensor.whole import described, dimensions


def require(condition: Any, message: str, hint: str | None = None) -> None:
    """Refuse a condition that is known to be false."""
    if known(condition) is False:
        raise ExpressionError(message, hint=hint)


def check_tensor(given: object, what: str, least: int = 0, most: int | None = None) -> None:
    """A tensor with `least` to `most` dimensions."""
    if not isinstance(given, Tensor):
        raise ExpressionError(
            f"{what} must be a tensor, not {type(given).__name__}",
            hint="to pass arrays, call the operator through treadle.jit",
        )
    if given.ndim < least or (most is not None and given.ndim > most):
        ranks = f"at least {least}"
        if most is not None:
            ranks = f"{least} {'or' if most == least + 1 else 'to'} {most}".removesuffix(
                f" to {least}"
            )
        raise ExpressionError(f"{what} must have {ranks} dimensions, but is {described(given)}")


def check_shape(given: Any, what: str, shape: Collection[Any]) -> None:
    """A tensor of this shape, or None."""
    if given is None:
        return
    check_tensor(given, what)
    if given.ndim != len(shape) or not all(map(is_same_size, given.shape, shape)):
        raise ExpressionError(
            f"{what} must have the shape {format_shape(shape)}, but is {described(given)}"
        )


def check_choice(given: object, what: str, *choices: str) -> None:
    if not isinstance(given, str) or given not in choices:
        listed = ", ".join(map(repr, choices))
        raise ExpressionError(f"{what} must be one of {listed}, not {given!r}")


def check_number(given: object, what: str) -> None:
    """A Python number, an expression or a tensor of rank 0."""
    is_scalar_tensor = isinstance(given, Tensor) and not given.shape
    if not (isinstance(given, numbers.Real | Operand) or is_scalar_tensor):
        raise ExpressionError(f"{what} must be a number, not {given!r}")


def integer(given: Any, what: str, least: int | None = None) -> Any:
    """A Python int, or an expression of sizes."""
    if isinstance(given, numbers.Integral | IntImm):
        given = int(given)
    elif not isinstance(given, Expr) or not given.dtype.is_integer or given.has_loads:
        raise ExpressionError(f"{what} must be an integer, not {given!r}")
    if least is not None:
        require(given >= least, f"{what} must be at least {least}, not {given}")
    return given


def is_several(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | Tensor | Operand)


def listed(given: Any) -> list[Any]:
    """The items of a sequence, or else the one value."""
    return list(given) if is_several(given) else [given]


def integers(given: Any, what: str, count: int, least: int | None = None) -> list[Any]:
    """One integer for all of `count` dimensions, or one for each."""
    values = listed(given)
    if len(values) not in (1, count):
        raise ExpressionError(f"{what} must be one integer or {count}, not {given!r}")
    return [integer(each, what, least) for each in values] * (count if len(values) == 1 else 1)


def dimension(tensor: Tensor, axis: Any, function: str, added: int = 0) -> int:
    """One axis, which may count from the end, of the tensor with `added` more dimensions."""
    if not isinstance(axis, numbers.Integral | IntImm):
        raise ExpressionError(f"axis of {function} must be one integer, not {axis!r}")
    if not added:
        return dimensions(tensor, axis, function)[0]
    rank = tensor.ndim + added
    if not -rank <= int(axis) < rank:
        raise ExpressionError(f"axis of {function} must be from {-rank} to {rank - 1}, not {axis}")
    return int(axis) % rank


def axis_or_dim(function: str, axis: Any, dim: Any, default: Any = None) -> Any:
    """NumPy's `axis`, or PyTorch's `dim`."""
    if dim is not None and axis != default:
        raise ExpressionError(f"{function} is given both axis={axis} and dim={dim}")
    return axis if dim is None else dim
