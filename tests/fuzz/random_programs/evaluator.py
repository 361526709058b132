"""What a program computes. It lists every point of a stage and evaluates the body at each."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from .language import Apply, Cast, Choice, Const, Load, Var, is_float, promote

MOST_POINTS = 60_000

OPERATORS = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "//": np.floor_divide,
    "%": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "<": np.less,
    "<=": np.less_equal,
    "==": np.equal,
    "!=": np.not_equal,
    ">=": np.greater_equal,
    ">": np.greater,
    "all": lambda *tests: reduce(np.logical_and, tests),
    "any": lambda *tests: reduce(np.logical_or, tests),
    "&": np.logical_and,
    "|": np.logical_or,
    "~": np.logical_not,
}


class Unsuitable(Exception):
    """The stage is too large or too dull, or its result could depend on rounding."""


@dataclass(frozen=True)
class Points:
    """Values of the axes, as one column per axis."""

    count: int
    columns: dict

    def take(self, rows):
        return Points(len(rows), {name: column[rows] for name, column in self.columns.items()})


ORIGIN = Points(1, {})


def sweep(axes, values, points=ORIGIN):
    """Run `axes` inside each of `points`. Gives the new points in loop order, and their owners."""
    owners = np.arange(points.count)
    for axis in axes:
        begin, end = (evaluate(bound, values, points) for bound in (axis.begin, axis.end))
        lengths = np.maximum(end.astype("int64") - begin, 0)
        if lengths.sum() > MOST_POINTS:
            raise Unsuitable("too many points")
        rows = np.repeat(np.arange(points.count), lengths)
        steps = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        column = (begin[rows] + steps).astype("int32")
        points = Points(len(rows), points.take(rows).columns | {axis.var.name: column})
        owners = owners[rows]
    return points, owners


def evaluate(expr, values, points=ORIGIN):
    """The value of `expr` at each point."""
    match expr:
        case Const(value, dtype):
            return np.full(points.count, value, dtype)
        case Var(name) if name in points.columns:
            return points.columns[name]
        case Var(name, dtype):
            return np.full(points.count, values[name], dtype)
        case Load(tensor, indices):
            return _load(
                values[tensor.name], [evaluate(x, values, points) for x in indices], points
            )
        case Cast(operand, dtype):
            return _convert(evaluate(operand, values, points), dtype)
        case Apply(name, operands):
            common = promote(*(x.dtype for x in operands))
            return _operate(name, [_convert(evaluate(x, values, points), common) for x in operands])
        case Choice(_, condition, then, otherwise):
            holds = evaluate(condition, values, points)
            result = np.empty(points.count, expr.dtype)
            for arm, chosen in ((then, holds), (otherwise, ~holds)):
                result[chosen] = evaluate(arm, values, points.take(np.flatnonzero(chosen)))
            return result
    raise TypeError(expr)


def evaluate_size(size, values):
    return int(evaluate(size, values)[0])


def evaluate_stage(stage, values):
    """The stage's tensors, by name."""
    points, _ = sweep(stage.axes, values)
    if stage.reduction:
        results = _reduce(stage, values, points)
    else:
        results = [evaluate(expr, values, points) for expr in stage.body]
    shape = [evaluate_size(axis.end, values) for axis in stage.axes]
    return {t.name: x.reshape(shape) for t, x in zip(stage.tensors, results, strict=True)}


def _load(array, indices, points):
    for index, size in zip(indices, array.shape, strict=True):
        assert ((index >= 0) & (index < size)).all(), "the program reads out of bounds"
    return array[tuple(indices)] if indices else np.full(points.count, array)


def _require_exact(numbers, dtype):
    """Whole numbers below this limit never round, so FMA and reassociation change nothing."""
    limit = 2.0 ** (np.finfo(dtype).nmant + 1)
    if (np.abs(numbers[np.isfinite(numbers)].astype("float64")) >= limit).any():
        raise Unsuitable(f"{dtype} would round")


def _convert(numbers, dtype):
    if numbers.dtype == dtype:
        return numbers
    if is_float(dtype):
        _require_exact(numbers, dtype)
    elif numbers.dtype.kind == "f" and dtype != "bool":
        wide, limits = numbers.astype("float64"), np.iinfo(dtype)
        if not ((wide >= limits.min) & (wide < limits.max)).all():
            raise Unsuitable(f"a float is outside {dtype}")
    return numbers.astype(dtype)


def _operate(name, operands):
    dtype = operands[0].dtype
    with np.errstate(all="ignore"):
        if dtype.kind == "f" and name in ("+", "-", "*"):
            wide = OPERATORS[name](*operands, dtype="float64")
            _require_exact(wide, dtype)
            return wide.astype(dtype)
        return OPERATORS[name](*operands)


def _extremes(dtype):
    if dtype == "bool":
        return False, True
    return (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def _finite_minimum(dtype):
    return (np.finfo if is_float(dtype) else np.iinfo)(dtype).min


def _pick(wins, old, new):
    return [np.where(wins, b, a) for a, b in zip(old, new, strict=True)]


# Each reducer is its identity, given the dtypes, and how old values `a` take in new ones `b`.
REDUCERS = {
    "sum": (lambda t: [0], lambda a, b: [a[0] + b[0]]),
    "max": (lambda t: [_extremes(t)[0]], lambda a, b: [np.maximum(a[0], b[0])]),
    "min": (lambda t: [_extremes(t)[1]], lambda a, b: [np.minimum(a[0], b[0])]),
    "argmax": (lambda _, t: [-1, _finite_minimum(t)], lambda a, b: _pick(b[1] > a[1], a, b)),
    "last_argmax": (
        lambda where, what: [_finite_minimum(where), _finite_minimum(what)],
        lambda a, b: _pick((b[1] > a[1]) | ((b[1] == a[1]) & (b[0] > a[0])), a, b),
    ),
    "last_nonzero": (lambda t: [0], lambda a, b: _pick(b[0] != 0, a, b)),
    "compose_affine": (lambda *_: [1, 0], lambda a, b: [a[0] * b[0], a[1] * b[0] + b[1]]),
}


def _reduce(stage, values, outputs):
    reduction, dtypes = stage.reduction, [expr.dtype for expr in stage.body]
    points, owners = sweep(reduction.axes, values, outputs)
    if reduction.where:
        kept = np.flatnonzero(evaluate(reduction.where, values, points))
        points, owners = points.take(kept), owners[kept]
    terms = [evaluate(expr, values, points) for expr in stage.body]

    identity, combine = REDUCERS[reduction.reducer]
    totals = [np.full(outputs.count, x, t) for x, t in zip(identity(*dtypes), dtypes, strict=True)]
    if reduction.init:
        totals[0][:] = evaluate(reduction.init, values, outputs)
    if reduction.reducer == "sum" and is_float(dtypes[0]):
        # No partial sum, in any order, is larger than the sum of the magnitudes.
        start, added = (np.where(np.isfinite(x), np.abs(x), 0) for x in (totals[0], terms[0]))
        worst = start.astype("float64") + np.bincount(owners, added, outputs.count)
        _require_exact(worst, dtypes[0])

    lengths = np.bincount(owners, minlength=outputs.count)
    firsts = lengths.cumsum() - lengths
    for step in range(lengths.max(initial=0)):
        live = np.flatnonzero(lengths > step)
        with np.errstate(all="ignore"):
            combined = combine([x[live] for x in totals], [x[firsts[live] + step] for x in terms])
        for total, new in zip(totals, combined, strict=True):
            total[live] = new
    return totals
