"""Operations on whole tensors: elementwise operators, slices, transposes and reductions.

Each declares a new stage, with NumPy's meaning.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from treadle.errors import ExpressionError
from treadle.ir import tracing
from treadle.ir.dtypes import as_dtype
from treadle.ir.equality import in_formula, varies
from treadle.ir.expr import ZERO, Expr, Indexable, IntImm, Op, Operand, Symbolic
from treadle.ir.ops import absolute, as_count, binary, cast, const, invert, negative
from treadle.ir.powers import power
from treadle.ir.printer import format_shape
from treadle.tensor.arguments import as_list, not_an_integer
from treadle.tensor.axis import reduce_axis
from treadle.tensor.sizes import broadcast_shape

Formula = Callable[..., Any]
Result = TypeVar("Result")


def _operators(formula: Op | Formula, name: str) -> tuple[Any, Any]:
    """A binary operator's method, and its reflected one."""
    combine = functools.partial(binary, formula) if isinstance(formula, Op) else formula

    def apply(*operands: Any) -> Any:
        has_scalar = any(isinstance(each, Operand) for each in operands)
        if has_scalar and not any(map(is_whole, operands)):
            return combine(*operands)
        return elementwise(name, combine, *operands)

    return apply, lambda self, other: apply(other, self)


class WholeTensor(Indexable, Symbolic):
    """The operators of a tensor."""

    @staticmethod
    def declare(name: str, shape: Sequence[Expr], formula: Formula, tag: str) -> Any:
        """A new tensor, whose element at (i, j, ...) is `formula(i, j, ...)`."""
        raise NotImplementedError

    def __call__(self, *indices: Any) -> Expr:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _operators(Op.ADD, "T_add")
    __sub__, __rsub__ = _operators(Op.SUB, "T_subtract")
    __mul__, __rmul__ = _operators(Op.MUL, "T_multiply")
    __truediv__, __rtruediv__ = _operators(Op.DIV, "T_divide")
    __floordiv__, __rfloordiv__ = _operators(Op.FLOORDIV, "T_floor_divide")
    __mod__, __rmod__ = _operators(Op.FLOORMOD, "T_mod")
    __pow__, __rpow__ = _operators(power, "T_power")
    __and__, __rand__ = _operators(Op.AND, "T_bitwise_and")
    __or__, __ror__ = _operators(Op.OR, "T_bitwise_or")
    __xor__, __rxor__ = _operators(Op.XOR, "T_bitwise_xor")
    __lshift__, __rlshift__ = _operators(Op.SHL, "T_left_shift")
    __rshift__, __rrshift__ = _operators(Op.SHR, "T_right_shift")
    __lt__, __le__ = _operators(Op.LT, "T_less")[0], _operators(Op.LE, "T_less_equal")[0]
    __gt__, __ge__ = _operators(Op.GT, "T_greater")[0], _operators(Op.GE, "T_greater_equal")[0]
    equal = _operators(Op.EQ, "T_equal")[0]

    def __neg__(self) -> Any:
        return elementwise("T_negative", negative, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return elementwise("T_abs", absolute, self)

    def __invert__(self) -> Any:
        return elementwise("T_invert", invert, self)

    def astype(self, dtype: object) -> Any:
        return elementwise("T_cast", lambda value: cast(value, as_dtype(dtype)), self)

    @property
    def T(self) -> Any:
        """The tensor with its dimensions reversed."""
        return transposed(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> Any:
        """The tensor with its last two dimensions swapped."""
        if self.ndim < 2:
            raise ExpressionError(f"{described(self)} has no two dimensions to swap")
        return transposed(self, [*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])


def described(tensor: Indexable) -> str:
    return f"{tensor.name} {format_shape(tensor.shape)}"


def is_whole(operand: object) -> bool:
    """Whether a function of `operand` is a tensor. One of rank 0 mostly acts as its element."""
    if not isinstance(operand, WholeTensor):
        return False
    return bool(operand.shape) or (tracing.current.get() is not None and not in_formula.get())


def elementwise(name: str, formula: Formula, *operands: Any, tag: str = "broadcast") -> Any:
    """Apply `formula` to each element of tensors and scalars, which broadcast as in NumPy."""
    tensors = [each for each in operands if isinstance(each, WholeTensor)]
    shape, stretched = broadcast_shape(tensors)

    def element(*axes: Any) -> Any:
        loads = (
            tensor(*[ZERO if e else axes[at - len(ones)] for at, e in enumerate(ones)])
            for tensor, ones in zip(tensors, stretched, strict=True)
        )
        return formula(*[next(loads) if isinstance(e, WholeTensor) else e for e in operands])

    return tensors[0].declare(name, shape, element, tag)


def on_tensors(function: Callable[..., Result], name: str | None = None) -> Callable[..., Result]:
    """Let a function of scalars take whole tensors too."""

    @functools.wraps(function)
    def lifted(*args: Any, **keywords: Any) -> Any:
        if not any(map(is_whole, (*args, *keywords.values()))):
            return function(*args, **keywords)

        def formula(*elements: Any) -> Any:
            named = dict(zip(keywords, elements[len(args) :], strict=True))
            return function(*elements[: len(args)], **named)

        return elementwise(f"T_{name or function.__name__}", formula, *args, *keywords.values())

    return lifted


def dimensions(tensor: Indexable, given: Any, what: str) -> list[int]:
    """The dimensions that an `axis=` names: one, several, or all if it is None."""
    rank = len(tensor.shape)
    found = []
    for each in range(rank) if given is None else as_list(given):
        if not isinstance(each, numbers.Integral | IntImm) or not -rank <= int(each) < rank:
            raise ExpressionError(
                f"{what} cannot use the axis {each!r} of {described(tensor)}",
                hint=f"give a number from {-rank} to {rank - 1}" if rank else "leave the axis out",
            )
        found.append(int(each) % rank)
    if len(set(found)) < len(found):
        raise ExpressionError(f"{what} is given an axis of {tensor.name} twice, in {given}")
    return found


def transposed(tensor: WholeTensor, order: Sequence[int]) -> Any:
    """Dimension `at` of the result is dimension `order[at]` of the tensor."""
    return tensor.declare(
        "T_transpose",
        [tensor.shape[each] for each in order],
        lambda *axes: tensor(*[axes[order.index(at)] for at in range(tensor.ndim)]),
        "injective",
    )


def reduced(
    name: str, reducer: Formula, tensor: WholeTensor, axis: Any = None, keepdims: bool = False
) -> Any:
    """`reducer(element, reduce axes)` over the dimensions that `axis` names."""
    over = sorted(dimensions(tensor, axis, name))
    running = {at: reduce_axis((0, tensor.shape[at]), f"k{at}") for at in over}
    kept = [at for at in range(tensor.ndim) if keepdims or at not in running]

    def element(*axes: Any) -> Any:
        indices = dict(zip(kept, axes, strict=True)) | running
        return reducer(tensor(*[indices[at] for at in range(tensor.ndim)]), [*running.values()])

    shape = [const(1) if at in running else tensor.shape[at] for at in kept]
    return tensor.declare(f"T_{name}", shape, element, "comm_reduce")


def _position(tensor: Indexable, given: Any) -> Expr:
    position = as_count(given)
    if not position.dtype.is_integer or position.dtype.lanes > 1:
        raise not_an_integer(f"an index of {tensor.name}", position)
    if any(varies(var) for var in position.variables):
        raise ExpressionError(
            f"{tensor.name} cannot be sliced at {position}, which differs from element to element",
            hint="inside a formula give every dimension an index, such as a te.reduce_axis",
        )
    return position


def _slice_bound(tensor: Indexable, given: Any, size: Expr, low: Expr, high: Expr) -> Expr:
    """Python's rule. A bound that cannot be compared with the size is taken to be in range."""
    bound = _position(tensor, given)
    if bound.has_loads:
        raise ExpressionError(
            f"a slice of {tensor.name} cannot end at {bound}: a shape cannot depend on data",
            hint="use te.reduce_axis for such a range",
        )
    if tracing.known(bound < 0):
        bound = size + bound
        return low if tracing.known(bound < low) else bound
    return high if bound is not low and tracing.known(bound > high) else bound


def _slice_range(tensor: Indexable, part: slice, size: Expr) -> tuple[Expr, int, Expr]:
    """The first index, the step and the count."""
    try:
        step = 1 if part.step is None else operator.index(part.step)
    except TypeError:
        step = 0
    if step == 0:
        raise ExpressionError(
            f"the step of a slice of {tensor.name} must be a whole number other than 0, not "
            f"{part.step!r}"
        )
    low, high = (const(0), size) if step > 0 else (const(-1), size - 1)
    start, stop = (
        default if given is None else _slice_bound(tensor, given, size, low, high)
        for given, default in zip(
            (part.start, part.stop), (low, high)[:: step // abs(step)], strict=True
        )
    )
    if part.start is None and part.stop is None:
        span = size
    else:
        span = stop - start if step > 0 else start - stop
        if part.start is not None and part.stop is not None and tracing.known(span < 0):
            span = const(0)
    return start, step, (span + (abs(step) - 1)) // abs(step)


def sliced(tensor: WholeTensor, indices: Sequence[Any]) -> Any:
    """NumPy's basic indexing: integers, slices, None and one `...`."""
    ellipses = [at for at, each in enumerate(indices) if each is Ellipsis]
    given = sum(each is not None and each is not Ellipsis for each in indices)
    if given > tensor.ndim or len(ellipses) > 1:
        fault = f"{tensor.ndim} indices, not {given}" if given > tensor.ndim else "only one ..."
        raise ExpressionError(
            f"{tensor.name} has the shape {format_shape(tensor.shape)}, so it takes {fault}"
        )
    at = ellipses[0] if ellipses else len(indices)
    parts = [*indices[:at], *[slice(None)] * (tensor.ndim - given), *indices[at + 1 :]]
    shape: list[Expr] = []
    # For each dimension of the tensor: its first index, its step, and the axis that it follows.
    walks: list[tuple[Expr, int, int | None]] = []
    for part in parts:
        if part is None:
            shape.append(const(1))
        elif isinstance(part, slice):
            start, step, count = _slice_range(tensor, part, tensor.shape[len(walks)])
            walks.append((start, step, len(shape)))
            shape.append(count)
        else:
            walks.append((wrapped(tensor, len(walks), _position(tensor, part)), 0, None))

    def element(*axes: Any) -> Expr:
        return tensor(*[e if at is None else e + step * axes[at] for e, step, at in walks])

    return tensor.declare("T_slice", shape, element, "injective")


def wrapped(tensor: Indexable, dimension: int, index: Expr) -> Expr:
    """A constant index, counted from the end if it is negative."""
    if not isinstance(index, IntImm):
        return index
    size = tensor.shape[dimension]
    if isinstance(size, IntImm) and not -size.value <= index.value < size.value:
        raise ExpressionError(
            f"the index {index} is outside dimension {dimension} of {described(tensor)}"
        )
    return size + index if index.value < 0 else index
