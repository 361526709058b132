"""`te.var`, `te.placeholder` and `te.compute`."""

import inspect
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.simplify import simplify
from treadle.errors import ExpressionError
from treadle.ir import callers, tracing
from treadle.ir.dtypes import HANDLE, as_dtype
from treadle.ir.equality import declaring_formula
from treadle.ir.expr import Expr, FloatImm, IntImm, SizeVar, Var, note_sizes
from treadle.ir.ops import as_expr, const
from treadle.ir.walk import deep_recursion
from treadle.tensor.arguments import as_list
from treadle.tensor.axis import AxisKind, AxisVar, axis_over
from treadle.tensor.operation import PlaceholderOp, Tensor, declared_op
from treadle.tensor.tags import resolved_tag

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def var(name: str = "tindex", dtype: object = "int32") -> Var:
    """A symbolic size or a scalar argument."""
    return Var(name, dtype)


def size_var(name: str = "size", dtype: object = "int32") -> Var:
    """A variable that is known not to be negative."""
    if not as_dtype(dtype).is_integer:
        raise ExpressionError(f"the size {name} must be an integer, not {dtype}")
    return SizeVar(name, dtype)


def _size(given: Any, name: str) -> Expr:
    if isinstance(given, FloatImm):
        given = given.value
    if isinstance(given, numbers.Real) and math.isfinite(given):
        given = int(given) if isinstance(given, numbers.Integral) else int(float(given))
    size = as_expr(given)
    if not size.dtype.is_integer or size.dtype.lanes > 1:
        raise ExpressionError(f"a size of {name} must be an integer, but {size} is {size.dtype}")
    if size.has_loads or any(isinstance(each, AxisVar) for each in size.variables):
        raise ExpressionError(
            f"the size {size} of {name} is not known when the kernel is called",
            hint="a shape may use numbers and te.var sizes, but no tensor element or axis",
        )
    if size.operands and not size.variables:
        with deep_recursion():
            size = const(int(simplify(to_index(size), Facts())))
    if isinstance(size, IntImm) and not 0 <= size.value < 2**63:
        raise ExpressionError(f"{name} cannot have a dimension of size {size.value}")
    note_sizes([size])
    return size


def as_shape(given: Any, name: str) -> tuple[Expr, ...]:
    given = given.tolist() if isinstance(given, np.ndarray) else given
    is_sequence = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(_size(size, name) for size in (given if is_sequence else [given]))


def placeholder(shape: Any, dtype: object = None, name: str = "placeholder") -> Tensor:
    """An input tensor, float32 unless `dtype` says otherwise."""
    element = as_dtype("float32" if dtype is None else dtype)
    return PlaceholderOp(name, as_shape(shape, name), [element]).output(0)


def axis_names(
    fcompute: Callable[..., Any], rank: int, name: str, varargs_names: Sequence[str] | None
) -> list[str]:
    if not callable(fcompute):
        raise ExpressionError(
            f"the formula of {name} must be a function of its indices, such as lambda i, j: ..."
        )
    parameters = inspect.signature(fcompute).parameters.values()
    named = [each for each in parameters if each.kind in _POSITIONAL]
    required = sum(each.default is each.empty for each in named)
    takes_more = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    if required > rank or (len(named) < rank and not takes_more):
        raise ExpressionError(
            f"{name} has {rank} dimensions, but its formula takes {required} indices",
            hint="give the function one parameter for each dimension",
        )
    names = [each.name for each in named[:rank]]
    rest = [f"i{position}" for position in range(rank - len(names))]
    if varargs_names is not None and len(varargs_names) != len(rest):
        raise ExpressionError(f"{name} needs {len(rest)} varargs_names, not {len(varargs_names)}")
    return names + list(varargs_names or rest)


def compute(
    shape: Any,
    fcompute: Callable[..., Any],
    name: str = "compute",
    tag: str = "",
    attrs: Mapping[str, Any] | None = None,
    varargs_names: Sequence[str] | None = None,
) -> Any:
    """Declare a tensor whose element at (i, j, ...) is `fcompute(i, j, ...)`.

    If `fcompute` returns several values, the result is a tuple of tensors.
    """
    if name == "compute" and tracing.current.get():
        name = callers.assigned_name(callers.user_frame(sys._getframe(1))) or name
    sizes = as_shape(shape, name)
    names = axis_names(fcompute, len(sizes), name, varargs_names)
    axes = [axis_over(n, AxisKind.SPATIAL, size) for n, size in zip(names, sizes, strict=True)]
    with declaring_formula():
        result = fcompute(*[axis.var for axis in axes])
    results = as_list(result)
    if not results or any(each is None for each in results):
        raise ExpressionError(f"the formula of {name} returns nothing")
    body: Sequence[Expr] = [as_expr(each) for each in results]
    if any(each.dtype is HANDLE for each in body):
        raise ExpressionError(
            f"the formula of {name} gives a pointer or nothing, and a tensor holds numbers",
            hint='give the call the dtype of its result, such as "float32"',
        )
    op = declared_op(name, axes, body, resolved_tag(tag), attrs)
    return op.results[0] if len(op.results) == 1 else op.results
