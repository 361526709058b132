"""Errors and hints for an expression that is passed to a Python, NumPy or PyTorch function."""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType
from typing import Any, NoReturn

import numpy as np

import treadle.ir.equality as equality
import treadle.ir.expr as ir
from treadle.errors import ExpressionError
from treadle.ir import callers
from treadle.ir.dtypes import numpy_dtype

_SAME_NAMES = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf exp floor isfinite isinf isnan log log2
    log10 rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
_OTHER_NAMES = {
    "te.abs(x)": "absolute fabs",
    "te.all(a, b)": "all logical_and",
    "te.any(a, b)": "any logical_or",
    "a reducer from te.comm_reducer": "prod",
    "te.argmax(x[k], axis=k) with k = te.reduce_axis((0, n))": "argmax",
    "te.argmin(x[k], axis=k) with k = te.reduce_axis((0, n))": "argmin",
    "te.einsum, or the @ operator": "dot inner matmul einsum",
    "te.exp(x) - 1": "expm1",
    "te.fmod(x, y)": "fmod",
    "te.if_then_else(condition, a, b)": "where select heaviside",
    "te.if_then_else(x > 0, 1, te.if_then_else(x < 0, -1, 0))": "sign",
    "te.log(1 + x)": "log1p",
    "te.max(a, b), or te.max(x[k], axis=k) with k = te.reduce_axis((0, n))": "max amax",
    "te.max(a, b)": "maximum fmax",
    "te.max(x, 0)": "relu",
    "te.min(a, b), or te.min(x[k], axis=k) with k = te.reduce_axis((0, n))": "min amin",
    "te.min(a, b)": "minimum fmin",
    "te.min(te.max(x, low), high)": "clip clamp",
    "te.nearbyint(x), or te.round(x) to take halves away from zero": "rint round around",
    "te.power(x, y)": "pow power float_power exp2",
    "te.sigmoid(x)": "expit",
    "te.sum(x[k], axis=k) with k = te.reduce_axis((0, n))": "sum mean",
    "the expression as it is, with te's own functions": "tensor as_tensor",
    "-x": "negative neg",
    "~x": "logical_not invert",
    "1 / x": "reciprocal",
    "x * x": "square",
}
_SPELLINGS = {
    **{name: f"te.{name}(x)" for name in _SAME_NAMES.split()},
    **{f"arc{f}{h}": f"te.a{f}{h}(x)" for f in ("sin", "cos", "tan") for h in ("", "h")},
    **{name: spelling for spelling, names in _OTHER_NAMES.items() for name in names.split()},
}
_INDEXING = ("[]", "item", "take")
_ALLOCATING = ("empty", "eye", "full", "linspace", "ones", "zeros")
_STATISTICS = ("average", "mean", "std", "var")
# On a list of expressions, these would fail deep inside NumPy. Sums and products work.
_NOT_FOR_LISTS = {
    *(name for name in _SPELLINGS if name.startswith("arc")),
    *_SAME_NAMES.split(),
    *_STATISTICS,
    *("expm1", "fabs", "log1p", "rint"),
} - {"abs", "ceil", "floor", "trunc"}
_ANY_FUNCTION = "te's own functions, such as te.exp, te.max, te.if_then_else and te.sum"
TABLE_HINT = "declare a te.placeholder, index that, and pass the array to the kernel"

# NumPy calls a ufunc for `scalar * x`. For each: our method, and the one for swapped operands.
_ARITHMETIC = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "left_shift": "lshift",
    "right_shift": "rshift",
}
_METHODS = {
    **{ufunc: (name, f"r{name}") for ufunc, name in _ARITHMETIC.items()},
    "less": ("lt", "gt"),
    "less_equal": ("le", "ge"),
    "greater": ("gt", "lt"),
    "greater_equal": ("ge", "le"),
    "equal": ("eq", "eq"),
    "not_equal": ("ne", "ne"),
}


class NotANumberError(ExpressionError, TypeError):
    """Also a TypeError, which is what code that probes for a number expects."""


class NoMethodError(ExpressionError, AttributeError):
    """Also an AttributeError, so that `hasattr` is false."""


def _spelled(names: str) -> dict[str, str]:
    return {name: _SPELLINGS[name] for name in names.split()}


_CASTS = {"bool": "bool", "double": "float64", "float": "float32", "half": "float16"}
_CASTS |= {"int": "int32", "long": "int64"}
_ELEMENTWISE_METHODS = {
    **_spelled(f"{_SAME_NAMES} clamp clip expm1 log1p neg pow reciprocal relu round sign square"),
    **{name: f'x.astype("{dtype}")' for name, dtype in _CASTS.items()},
    "to": "x.astype(dtype)",
}
# The methods of NumPy's and PyTorch's arrays that people reach for, and what to write instead.
EXPRESSION_METHODS = {
    **_ELEMENTWISE_METHODS,
    **_spelled("argmax argmin max mean min prod sum"),
    "item": "the expression as it is",
}
TENSOR_METHODS = {
    **_ELEMENTWISE_METHODS,
    **{name: f"te.{name}(x, axis=...)" for name in ("argmax", "argmin", "max", "min", "sum")},
    **{
        name: f"treadle.oplib.{name}(x, ...)"
        for names in (
            "all amax amin any logsumexp mean prod std var log_softmax softmax dot matmul",
            "flatten flip reshape split squeeze swapaxes take transpose",
        )
        for name in names.split()
    },
    "expand": "treadle.oplib.broadcast_to(x, shape)",
    "permute": "treadle.oplib.transpose(x, axes)",
    "unsqueeze": "treadle.oplib.expand_dims(x, axis)",
    "view": "treadle.oplib.reshape(x, shape)",
    **dict.fromkeys(("item", "numpy", "tolist"), "it on the arrays that a kernel writes"),
}


def explain_methods(owner: type, noun: str, spellings: dict[str, str]) -> None:
    """Make each of these missing methods say what to write.

    A `__getattr__` would slow down every access to an attribute that does exist.
    """

    def missing(name: str) -> property:
        def refuse(self: object) -> NoReturn:
            raise NoMethodError(f"{noun} has no method {name}()", hint=f"use {spellings[name]}")

        return property(refuse)

    for name in spellings:
        if not hasattr(owner, name):
            setattr(owner, name, missing(name))


def no_truth(value: object, caller: FrameType) -> ExpressionError:
    """The error for `bool(value)`."""
    name = callers.operation(callers.user_frame(caller))
    message = f"{value} has no truth value until the kernel runs"
    if name in _SPELLINGS:
        return ExpressionError(
            f"{message}, so {name}() cannot use it", hint=f"use {_SPELLINGS[name]}"
        )
    return ExpressionError(
        f"{message}, so Python's if, and, or, not, min, max and a < b < c cannot use it",
        hint="use te.if_then_else, te.all, te.any, te.min, te.max or the operators & | ~",
    )


def no_number(value: object, caller: FrameType) -> ExpressionError:
    """The error for `value.__index__()`, which `float`, `int` and `math` fall back on."""
    name = callers.operation(callers.user_frame(caller))
    message = f"{value} has no value until the kernel runs"
    if name in _INDEXING:
        return NotANumberError(
            f"{message}, so it cannot index a list or an array",
            hint=f"{TABLE_HINT}; or choose among a few values with te.if_then_else",
        )
    if name in _ALLOCATING:
        # Not a TypeError, which NumPy would replace with its own.
        return ExpressionError(
            f"{message}, so {name}() cannot use it",
            hint="declare a tensor with te.compute, as in te.compute((n,), lambda i: 0.0)",
        )
    hint = "use te's math functions and .astype(dtype); loop with te.reduce_axis"
    if name in _SPELLINGS:
        hint = f"use {_SPELLINGS[name]}"
    elif name in ("range", "arange"):
        hint = "loop with te.compute, te.reduce_axis((0, n)), or for_range in the IR builder"
    elif name in np.sctypeDict:
        hint = f'convert it with .astype("{name + "32" * (name in ("float", "int"))}")'
    return NotANumberError(f"{message}, so Python cannot use it as a number", hint=hint)


def no_array(value: object, caller: FrameType) -> Exception:
    """The error for `value.__array__`, where an AttributeError makes `value` a plain object.

    NumPy hides the error of `__index__` in `table[i]`, and looks for this next. An array of
    expressions, as in `np.prod(A.shape)`, is no mistake.
    """
    if not _is_constant(value):
        name = callers.operation(callers.user_frame(caller))
        if name in _INDEXING or name in np.sctypeDict or name == "arange":
            return no_number(value, caller)
        if name in _NOT_FOR_LISTS:
            return ExpressionError(
                f"NumPy's {name} cannot take {value}, which has no value until the kernel runs",
                hint="write it out, as in (a + b) / 2, or reduce a tensor with treadle.oplib"
                if name in _STATISTICS
                else f"use {_SPELLINGS[name]} on each value",
            )
    return AttributeError("__array__")


def _is_constant(value: object) -> bool:
    return isinstance(value, ir.IntImm | ir.FloatImm)


def _symbols(given: Any) -> Iterator[ir.Operand | ir.Indexable]:
    """The expressions and tensors in a call's arguments, other than constants."""
    if isinstance(given, tuple | list | dict):
        for each in given.values() if isinstance(given, dict) else given:
            yield from _symbols(each)
    elif isinstance(given, ir.Operand | ir.Indexable) and not _is_constant(given):
        yield given


def _with_numbers(given: Any) -> Any:
    if isinstance(given, dict):
        return {key: _with_numbers(each) for key, each in given.items()}
    if isinstance(given, tuple | list):
        return (list if isinstance(given, list) else tuple)(map(_with_numbers, given))
    return given.value if _is_constant(given) else given


def _call(function: Any, name: str, library: str, args: Any, options: Any) -> Any:
    """Call a library function if all our arguments are constants, such as sizes; else raise."""
    symbol = next(_symbols([args, options]), None)
    if symbol is None:
        return function(*_with_numbers(args), **_with_numbers(options))
    spelling = _SPELLINGS.get(name, _ANY_FUNCTION)
    is_operator = (
        name in (*_METHODS, "take", *_ARITHMETIC.values(), "div") and name not in _SPELLINGS
    )
    if name.startswith("__") or is_operator:
        message, hint = f"a formula cannot use a {library} array", TABLE_HINT
    elif isinstance(symbol, ir.Indexable):
        message = f"{library}'s {name} cannot take the tensor {symbol.name}, which holds no data"
        hint = f"use {spelling}"
    else:
        message = (
            f"{library}'s {name} cannot take {symbol}, which has no value until the kernel runs"
        )
        hint = f"use {spelling}"
    raise ExpressionError(message, hint=hint)


def numpy_ufunc(ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: Any) -> Any:
    name = ufunc.__name__
    if name in _METHODS and method == "__call__" and not options:
        is_swapped = not isinstance(inputs[0], ir.Operand | ir.Indexable)
        ours, other = inputs[::-1] if is_swapped else inputs
        is_array = isinstance(other, np.ndarray) and not numpy_dtype(other)
        own = getattr(ours, f"__{_METHODS[name][is_swapped]}__", None)
        if own and not is_array and (result := own(other)) is not NotImplemented:
            return result
        if isinstance(ours, ir.Indexable) and name in ("equal", "not_equal"):
            return name == "not_equal"  # A tensor is equal only to itself.
    name = "sum" if (name, method) == ("add", "reduce") else name
    return _call(getattr(ufunc, method), name, "NumPy", inputs, options)


def numpy_function(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = function.__name__
    are_fixed = all(map(_is_fixed, _symbols([args, options])))
    if name in ("ndim", "shape", "size") or (are_fixed and name not in _SPELLINGS):
        # NumPy's own code, which sees a symbolic size as a plain object.
        return np.empty(0).__array_function__(function, (), args, options)
    return _call(function, name, "NumPy", args, options)


def _is_fixed(symbol: ir.Operand | ir.Indexable) -> bool:
    return isinstance(symbol, ir.Expr) and not equality.varies(symbol)


def torch_function(function: Any, args: tuple[Any, ...], options: dict[str, Any] | None) -> Any:
    name = function.__name__.removeprefix("special_")
    return _call(function, name, "PyTorch", args, options or {})
