"""`topi.utils`: constant shapes, flat indices, `traverse_inline`, and TVM's names for stages."""

import numbers
import re
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import treadle.arith.simplify as algebra
from treadle import te
from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.compat.topi import tags
from treadle.errors import ExpressionError
from treadle.ir.expr import Expr, FloatImm, IntImm, Operand
from treadle.ir.walk import deep_recursion
from treadle.oplib.blocking import layout_axes, relaid
from treadle.oplib.sizes import agreeing, ravel_index, unravel_index
from treadle.oplib.stages import chosen, product, stage
from treadle.tensor.operation import producers_first

__all__ = [
    "const_matrix",
    "equal_const_int",
    "get_const_float",
    "get_const_int",
    "get_const_tuple",
    "get_shape",
    "is_empty_shape",
    "prod",
    "ravel_index",
    "simplify",
    "traverse_inline",
    "unravel_index",
]


def simplify(expr: Any) -> Any:
    """The constant that an integer expression always is, if there is one, or else itself."""
    value = expr.as_expr() if isinstance(expr, Operand) else expr
    if not isinstance(value, Expr) or not value.dtype.is_integer or not value.operands:
        return value
    with deep_recursion():
        simple = algebra.simplify(to_index(value), Facts())
    return te.const(simple.value) if isinstance(simple, IntImm) else value


def _plain(size: Any) -> Any:
    size = simplify(size)
    return int(size) if isinstance(size, IntImm | numbers.Integral) else size


def get_const_int(expr: Any) -> int:
    if not isinstance(value := _plain(expr), int):
        raise ExpressionError(f"{expr} is not a constant integer")
    return value


def get_const_float(expr: Any) -> float:
    if not isinstance(expr, FloatImm | IntImm | numbers.Real):
        raise ExpressionError(f"{expr} is not a constant")
    return float(expr if isinstance(expr, numbers.Real) else expr.value)


def is_empty_shape(shape: Iterable[Any]) -> bool:
    return any(equal_const_int(each, 0) for each in shape)


def get_const_tuple(in_tuple: Iterable[Any]) -> tuple[Any, ...]:
    """Python ints, and any symbolic size as it is."""
    return tuple(map(_plain, in_tuple))


def equal_const_int(expr: Any, value: int) -> bool:
    return isinstance(size := _plain(expr), int) and size == value


def prod(x: Iterable[Any]) -> Any:
    return product(x)


def get_shape(src_shape: Sequence[Any], src_layout: str, dst_layout: str) -> tuple[Any, ...]:
    return get_const_tuple(relaid(te.placeholder(src_shape), src_layout, dst_layout).shape)


def const_matrix(matrix: Any, name: str = "const_matrix", attrs: Any = None) -> Any:
    """A small NumPy matrix as a formula."""
    rows = [[te.const(each, str(matrix.dtype)) for each in row] for row in matrix]
    result = stage(
        name, matrix.shape, lambda i, j: chosen(i, [chosen(j, e) for e in rows]), axes="ij"
    )
    result.op.attrs.update(attrs or {})
    return result


def pinned(operands: Sequence[Any], kept: Callable[[int], bool] | None = None) -> list[Any]:
    """Operands that are `agreeing` in the dimensions that line up from the end, or those `kept`."""
    ranks = [each.ndim if isinstance(each, te.Tensor) else 0 for each in operands]
    labels = [[at if kept is None or kept(at) else None for at in range(-n, 0)] for n in ranks]
    return agreeing(operands, labels)


def traverse_inline(s: te.Schedule, final_op: Any, callback: Callable[[Any], Any]) -> None:
    """Inline the injective stages that lead to `final_op`, and call back on each that is met."""
    reached = {final_op}
    order = producers_first([final_op])
    for op in reversed(order):
        if op in reached and tags.is_injective(op.tag):
            if op not in s.outputs:
                s[op].compute_inline()
            reached.update(
                each.op for each in op.input_tensors if isinstance(each.op, te.ComputeOp)
            )
    for op in order:
        if op in reached:
            callback(op)


def check_tensor(given: object, function: str, rank: int | None = None) -> None:
    if not isinstance(given, te.Tensor):
        raise ExpressionError(f"topi.{function} takes a tensor, not {given!r}")
    if rank is not None and given.ndim != rank:
        raise ExpressionError(
            f"topi.{function} takes {rank} dimensions, but {given.name} has {given.ndim}"
        )


def axis_letters(layout: Any) -> list[str]:
    """The letter of each dimension. Blocks need no sizes here, as in NCHWc and NCHWinic."""
    return list(layout_axes(re.sub(r"(?<!\d)(?=[a-z])", "1", str(layout).replace("inic", "nc"))))


def image_axes(function: str, data: Any, layout: str, rank: int) -> list[int]:
    """The positions of the depth, the height and the width, or of the last `rank` of them."""
    letters, wanted = axis_letters(layout), "DHW"[-rank:]
    check_tensor(data, f"{function} in the layout {layout}", len(letters))
    if any(each not in letters or each.lower() in letters for each in wanted):
        raise ExpressionError(f"topi.{function} needs the whole axes {wanted}, but has {layout}")
    return [letters.index(each) for each in wanted]


def labelled(
    tensor: Any,
    name: str,
    tag: str | None = None,
    axes: Sequence[str] = (),
    reduce_axes: Sequence[str] = (),
) -> Any:
    """Give a stage that `oplib` has just declared the names that TVM programs look it up by."""
    if not isinstance(tensor, te.Tensor):
        return tensor
    op: Any = tensor.op
    for each in op.outputs:
        each.name = name + each.name.removeprefix(op.name)
    op.name, op.tag = name, op.tag if tag is None else tag
    for running, names in ((op.axis, axes), (op.reduce_axis, reduce_axes)):
        for axis, own in zip(running, names, strict=False):
            axis.var.name = own
    return tensor


def as_compute(tensor: Any, name: str = "compute", tag: str | None = None) -> Any:
    """`labelled`, with the axes i0, i1 and so on, which `te.compute` would give it."""
    return labelled(tensor, name, tag, [f"i{at}" for at in range(getattr(tensor, "ndim", 0))])


def is_given(values: Any) -> bool:
    """TVM takes an empty list for a missing one. A NumPy array has no truth value to ask."""
    return values is not None and not (isinstance(values, Sized) and len(values) == 0)
