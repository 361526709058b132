"""The arguments that candidates run on: the user's, and random ones for the rest."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle.arith.evaluate import evaluate
from treadle.errors import TuningError
from treadle.ir.expr import Expr, Var
from treadle.ir.stmt import For, Function, Let, Store, While
from treadle.ir.walk import all_expressions, loads, statements
from treadle.runtime.ndarray import NDArray
from treadle.tensor.operation import PlaceholderOp, Tensor

Given = Sequence[Any] | Mapping[str, Any]
_HOW = (
    "give inputs= to the template or the task, as a list of arrays and scalars; "
    "auto_scheduler's SearchTask takes task_inputs={name: array}"
)


def portable(given: Any) -> Given:
    """The user's inputs as NumPy's arrays and scalars, which can be sent to a worker."""

    def host(value: Any) -> Any:
        if isinstance(value, NDArray):
            return value.numpy()
        array = np.asarray(value)
        if value is not None and array.dtype.kind in "OUS":
            raise TuningError(
                f"an input must be an array, a number or None, not a {type(value).__name__}",
                hint="give a sparse matrix as its arrays: data, indices and indptr",
            )
        return None if value is None else array

    if isinstance(given, Mapping):
        return {name: host(value) for name, value in given.items()}
    if not isinstance(given, list | tuple | None):
        raise TuningError(
            f"the inputs must be a list or a dictionary, not a {type(given).__name__}", hint=_HOW
        )
    return {} if given is None else [host(value) for value in given]


def is_output(arg: Tensor | Var) -> bool:
    return isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp)


def _by_position(given: Given, args: Sequence[Tensor | Var]) -> list[Any]:
    names = [arg.name for arg in args]
    if isinstance(given, Mapping):
        sizes = {var.name for arg in args for size in _shape(arg) for var in size.variables}
        for name in given:
            if names.count(name) > 1 or name not in {*names, *sizes}:
                raise TuningError(
                    f"the input {name!r} must name exactly one argument or size of the kernel",
                    hint=f"its arguments are {', '.join(names)}",
                )
        return [given.get(name) for name in names]
    if len(given) == len(args):
        return list(given)
    inputs = [arg.name for arg in args if not is_output(arg)]
    if len(given) != len(inputs):
        raise TuningError(
            f"{len(given)} inputs were given, but the kernel takes {', '.join(names)}",
            hint=f"give one for each, or for each of {', '.join(inputs)}; None means random values",
        )
    values = iter(given)
    return [None if is_output(arg) else next(values) for arg in args]


def _shape(arg: Tensor | Var) -> tuple[Expr, ...]:
    return tuple(arg.shape) if isinstance(arg, Tensor) else ()


def _size(size: Expr, known: Mapping[Var, Any]) -> int:
    (value,) = evaluate([size], lambda var: np.array([known[var]]))  # type: ignore[index]
    return int(value[0])


def _solved(given: Given, args: Sequence[Tensor | Var], values: list[Any]) -> dict[Var, Any]:
    """The value of each variable, from a scalar, or from a dimension such as n or n + 1."""
    named = given if isinstance(given, Mapping) else {}
    used = [var for arg in args for size in _shape(arg) for var in size.variables]
    known = {var: named[var.name] for var in used if named.get(var.name) is not None}
    pairs = [(arg, x) for arg, x in zip(args, values, strict=True) if x is not None]
    known |= {arg: value for arg, value in pairs if isinstance(arg, Var) and not value.shape}
    dimensions = [each for arg, x in pairs for each in zip(_shape(arg), x.shape, strict=False)]
    for size, actual in sorted(dimensions, key=lambda each: each[0].depth) * 2:
        if len(unknown := size.variables - known.keys()) == 1:
            (var,) = unknown
            at_zero, at_one = (_size(size, known | {var: each}) for each in (0, 1))
            if at_one != at_zero:
                known[var] = (actual - at_zero) // (at_one - at_zero)
    for var in (*used, *(arg for arg in args if isinstance(arg, Var))):
        if var not in known:
            raise TuningError(
                f"measuring needs a value for {var.name} (declared at {var.source})", hint=_HOW
            )
    return known


def _index_arguments(function: Function) -> set[str]:
    """The names of the arguments that the kernel takes positions or loop bounds from."""
    stmts, roots = list(statements(function.body)), all_expressions(function.body)
    positions = [index for load in loads(roots) for index in load.indices]
    for stmt in stmts:
        match stmt:
            case Store():
                positions += stmt.indices
            case For():
                positions.append(stmt.extent)
            case While():
                positions.append(stmt.condition)
    for let in reversed([each for each in stmts if isinstance(each, Let)]):
        if any(let.var in each.variables for each in positions):
            positions.append(let.value)
    sources = {load.source for load in loads(positions) if load.dtype.is_integer}
    # A byte that picks from a table is data like any other.
    return {each.name for each in sources if each in function.params and each.dtype.bits > 8}


def _random(
    shape: Sequence[int], arg: Tensor, rng: np.random.Generator, least: float, avoids_ties: bool
) -> Any:
    """Mostly positive, so that long sums do not cancel."""
    if arg.dtype.is_float:
        # A bell curve has few values near its ends, so even in 16 bits an argmax seldom ties.
        shares = rng.beta(6, 6, shape) if avoids_ties else rng.random(shape)
        return np.asarray(least + (1 - least) * shares).astype(arg.dtype.numpy)
    low, high = (0, 1) if arg.dtype.is_bool else (max(arg.dtype.limits[0], int(least * 8)), 8)
    return rng.integers(low, high + 1, shape).astype(arg.dtype.numpy)


def _converted(value: Any, shape: tuple[int, ...], arg: Tensor | Var) -> Any:
    if value.shape != shape:
        raise TuningError(f"the input for {arg.name} has the shape {value.shape}, not {shape}")
    with contextlib.suppress(TypeError, ValueError), np.errstate(all="ignore"):
        converted = value.astype(arg.dtype.numpy, order="C")
        if value.dtype.kind != "c" and (arg.dtype.is_float or np.array_equal(converted, value)):
            return converted if isinstance(arg, Tensor) else converted.item()
    raise TuningError(f"the input for {arg.name} has {value.dtype} values that {arg.dtype} lacks")


def generated_inputs(given: Given, args: Sequence[Tensor | Var]) -> list[str]:
    """The names of the inputs that get random values."""
    pairs = zip(args, _by_position(given, args), strict=True)
    return [
        x.name for x, value in pairs if value is None and isinstance(x, Tensor) and not is_output(x)
    ]


def arguments(
    given: Given,
    args: Sequence[Tensor | Var],
    function: Function,
    is_signed: bool,
    avoids_ties: bool = False,
) -> list[Any]:
    """A value for each argument. Outputs are poisoned, so that a missing store shows."""
    values = _by_position(given, args)
    known, indices = _solved(given, args, values), _index_arguments(function)
    rng, made = np.random.default_rng(0), []
    for arg, value in zip(args, values, strict=True):
        lanes = (arg.dtype.lanes,) * (arg.dtype.lanes > 1)
        shape = (*(_size(size, known) for size in _shape(arg)), *lanes)
        if value is not None or isinstance(arg, Var):
            scalar = known[arg] if isinstance(arg, Var) and value is None else value
            made.append(_converted(np.asarray(scalar), shape, arg))
        elif is_output(arg):
            made.append(np.full(shape, np.nan if arg.dtype.is_float else 113, arg.dtype.numpy))
        elif arg.name in indices:
            raise TuningError(
                f"{arg.name} (declared at {arg.op.source}) holds indices or loop bounds, so "
                "it cannot take random values",
                hint=_HOW,
            )
        else:
            least = -0.5 if is_signed else 0.125
            made.append(np.asarray(_random(shape, arg, rng, least, avoids_ties)))
    return made
