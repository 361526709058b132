"""Stands in for `te`, so that a formula's own source runs on NumPy. It knows nothing of Treadle.

Integers are exact. A float is a float64, with a bound on the error that its dtype may have. Inside
a formula each axis is an array along a dimension of its own, so broadcasting does the loops.
"""

import builtins
import functools
import itertools
import math
import operator

import ml_dtypes
import numpy as np
import scipy.special

from .evaluator import Unsuitable

MOST_POINTS = 600_000
_positions = itertools.count()


def is_float(dtype):
    return "float" in dtype


def _rounding(array, dtype, ulps=1):
    limits = ml_dtypes.finfo(dtype)
    size = np.abs(np.where(np.isfinite(array), array, 0))
    if size.size and size.max() > builtins.min(float(limits.max) / 4, 1e12):
        raise Unsuitable("it might overflow")
    # Some math functions flush what is below the normal numbers of float32.
    return ulps * (size * float(limits.eps) + builtins.max(float(limits.smallest_subnormal), 1e-37))


def _accumulated(magnitude, count, dtype):
    """The error of adding `count` terms in any order, as it is in all but contrived data."""
    return _rounding(magnitude, "float64" if dtype == "float64" else "float32", 2 + count**0.5 / 2)


def _promoted(a, b):
    if {a, b} == {"float16", "bfloat16"}:
        return "float32"
    return builtins.max(
        a, b, key=lambda t: (t != "bool", is_float(t), np.dtype(t).itemsize, t[0] == "u")
    )


def _unified(*operands):
    """Values of one dtype. A Python float takes that of the others."""
    dtypes = [
        e.dtype if isinstance(e, Value) else "int32" for e in operands if type(e) is not float
    ]
    dtype = functools.reduce(_promoted, dtypes)
    if not is_float(dtype) and float in map(type, operands):
        raise Unsuitable("a weak float")
    values = [e.astype(dtype) if isinstance(e, Value) else const(e, dtype) for e in operands]
    _check_size(*values)
    return values


def _check_size(*values):
    if math.prod(np.broadcast_shapes(*(each.shape for each in values))) > MOST_POINTS:
        raise Unsuitable("too much work")


def _arithmetic(function, spread=None):
    def apply(*operands):
        a, b = _unified(*operands)
        result = function(a.array, b.array)
        if not is_float(a.dtype):
            return Value(result, a.dtype)
        return Value(result, a.dtype, spread(a, b) + _rounding(result, a.dtype))

    return apply, lambda a, b: apply(b, a)


def _of_sum(a, b):
    return a.error + b.error


def _of_product(a, b):
    return abs(a.array) * b.error + abs(b.array) * a.error + a.error * b.error


def _of_quotient(a, b):
    if np.any(abs(b.array) < 2 * b.error):
        raise Unsuitable("the divisor might be zero")
    # It may be a product with the reciprocal.
    size = abs(a.array / b.array)
    return 2 * (a.error + size * b.error) / abs(b.array) + _rounding(size, a.dtype)


def _comparison(function):
    def apply(*operands):
        a, b = _unified(*operands)
        if is_float(a.dtype) and np.any(abs(a.array - b.array) < a.error + b.error):
            raise Unsuitable("rounding decides a comparison")
        return Value(function(a.array, b.array), "bool")

    return apply


def _smooth(function, ulps=4):
    def apply(x):
        result = function(x.array)
        ends = [function(x.array + sign * x.error) for sign in (-1, 1)]
        if np.any(np.isfinite(result) & ~np.isfinite(ends[0] + ends[1])):
            raise Unsuitable("rounding might leave the function's domain")
        spread = np.maximum(*(abs(each - result) for each in ends))
        return Value(result, x.dtype, 2 * spread + _rounding(result, x.dtype, ulps))

    return apply


class Value:
    """A tensor, or an expression at every point of its axes."""

    def __init__(self, array, dtype, error=0.0):
        self.array = np.asarray(array).astype("float64" if is_float(dtype) else dtype, copy=False)
        self.dtype, self.shape, self.ndim = dtype, self.array.shape, self.array.ndim
        self.error = np.where(np.isfinite(self.array), error, 0.0) if np.any(error) else 0.0

    def moved(self, function):
        """The same elements in other places."""
        error = function(self.error) if np.any(self.error) else 0.0
        return Value(function(self.array), self.dtype, error)

    def astype(self, dtype):
        if dtype == self.dtype:
            return self
        if is_float(dtype):
            exact = self.array.astype("float64")
            is_kept = (exact.astype(dtype).astype("float64") == exact) & (self.error == 0)
            return Value(exact, dtype, self.error + np.where(is_kept, 0, _rounding(exact, dtype)))
        if is_float(self.dtype) and (np.any(self.error) or not np.all(abs(self.array) < 100)):
            raise Unsuitable("rounding or saturation decides an integer")
        if is_float(self.dtype) and dtype[0] == "u":
            return Value(np.maximum(self.array, 0), dtype)
        return Value(self.array, dtype)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if not builtins.any(isinstance(each, Value) for each in key):
            return self.moved(lambda array: array[key])
        key = [each if isinstance(each, Value) else const(each, "int32") for each in key]
        _check_size(*key)
        if not self.array.size:
            return Value(np.zeros(np.broadcast_shapes(*(each.shape for each in key))), self.dtype)
        # What lies outside is under a guard.
        inside = tuple(e.array.clip(0, size - 1) for e, size in zip(key, self.shape, strict=True))
        return self.moved(lambda array: array[inside])

    __add__, __radd__ = _arithmetic(operator.add, _of_sum)
    __sub__, __rsub__ = _arithmetic(operator.sub, _of_sum)
    __mul__, __rmul__ = _arithmetic(operator.mul, _of_product)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, _of_quotient)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv)[0], _arithmetic(operator.mod)[0]
    __and__, __or__ = _arithmetic(operator.and_)[0], _arithmetic(operator.or_)[0]
    __xor__ = _arithmetic(operator.xor)[0]
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__, __hash__ = _comparison(operator.eq), _comparison(operator.ne), None
    T = property(lambda self: self.moved(np.transpose))
    mT = property(lambda self: self.moved(np.matrix_transpose))

    def __neg__(self):
        return Value(-self.array, self.dtype, self.error)

    def __abs__(self):
        return Value(abs(self.array), self.dtype, self.error)

    def __pow__(self, exponent):
        base, _ = _unified(self, exponent)
        if not is_float(base.dtype):
            return Value(base.array**exponent, base.dtype)
        return _smooth(lambda array: array ** float(exponent), 8)(base)

    def __matmul__(self, other):
        return _contraction(np.matmul, self, other)


class Axis(Value):
    """Every value that it may take, and where it is `inside` its range."""

    def __init__(self, begin, end):
        self.position = next(_positions)
        begin, end = (each.array if isinstance(each, Value) else each for each in (begin, end))
        span = (np.min(begin), np.max(end)) if np.size(begin) and np.size(end) else (0, 0)
        super().__init__(np.arange(*span).reshape(-1, *[1] * self.position), "int32")
        self.inside, self.var = Value((begin <= self.array) & (self.array < end), "bool"), self


def const(number, dtype):
    return Value(number, "float64" if is_float(dtype) else "int64").astype(dtype)


def reduce_axis(bounds):
    return Axis(*bounds)


def compute(shape, formula):
    global _positions  # noqa: PLW0603
    if builtins.min(shape, default=0) < 0 or math.prod(shape) > MOST_POINTS:
        raise Unsuitable("a negative or huge size")
    _positions = itertools.count()
    axes = [Axis(0, size) for size in reversed(shape)]
    value = formula(*reversed(axes))
    extra = (1,) * (value.ndim - len(shape))
    return value.moved(lambda array: np.broadcast_to(array, extra + tuple(shape)).reshape(shape))


def if_then_else(condition, then, otherwise):
    a, b = _unified(then, otherwise)
    _check_size(condition, a, b)
    test = condition.array
    return Value(np.where(test, a.array, b.array), a.dtype, np.where(test, a.error, b.error))


def all(*conditions):
    return functools.reduce(operator.and_, conditions)


def _terms(x, axis, where):
    """The terms, the dimensions to reduce, which terms count, and whether they are a formula's."""
    axes = axis if isinstance(axis, list) else [axis]
    if not isinstance(axes[0], Axis):
        return x, axis, np.ones(x.shape, bool), False
    counted = all(*(each.inside for each in axes), *([] if where is None else [where]))
    _check_size(x, counted)
    shape = np.broadcast_shapes(x.shape, counted.shape)
    dimensions = tuple(-1 - each.position for each in axes)
    terms = x.moved(lambda array: np.broadcast_to(array, shape))
    return terms, dimensions, np.broadcast_to(counted.array, shape), True


def sum(x, axis=None, where=None, keepdims=False):
    x, axis, counted, is_formula = _terms(x, axis, where)
    add = functools.partial(np.sum, axis=axis, where=counted, keepdims=keepdims or is_formula)
    total = add(x.array)
    if not is_float(x.dtype):
        return Value(total, x.dtype if is_formula else total.dtype.name)
    order = _accumulated(add(abs(x.array)), x.array.size / builtins.max(total.size, 1), x.dtype)
    carried = add(np.broadcast_to(x.error, x.shape))
    return Value(total, x.dtype, carried + order + _rounding(total, x.dtype))


def _worst(dtype, is_max):
    limits = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return limits[not is_max]


def _extreme(pair):
    def apply(x, other=None, *, axis=None, where=None, keepdims=False):
        if other is not None:
            a, b = _unified(x, other)
            return Value(pair(a.array, b.array), a.dtype, np.maximum(a.error, b.error))
        x, axis, counted, is_formula = _terms(x, axis, where)
        options = {"axis": axis, "where": counted, "keepdims": keepdims or is_formula}
        best = pair.reduce(x.array, initial=_worst(x.dtype, pair is np.maximum), **options)
        return Value(best, x.dtype, np.max(np.broadcast_to(x.error, x.shape), initial=0, **options))

    return apply


def scatter(shape, domain, formula, reducer):
    """As a reduction over all of the domain for each element, which is slow but plain."""

    def element(*places):
        axes = [Axis(0, size) for size in domain]
        indices, value = formula(*axes)
        terms = {"axis": axes, "where": all(*map(operator.eq, indices, places))}
        total = reducer(value, **terms)
        if reducer is not sum or not is_float(total.dtype):
            return total
        # The terms may be added one by one, as in PyTorch's `index_add`.
        count, size = sum(const(1, "int32"), **terms), sum(abs(value), **terms)
        order = _rounding(size.array, _promoted(total.dtype, "float32"), count.array / 4)
        return Value(total.array, total.dtype, total.error + order)

    return compute(shape, element)


def _position(find):
    def apply(x, axis=None, keepdims=False):
        x, dimension, counted, is_formula = _terms(x, axis, None)
        dimension = dimension[0] if is_formula else dimension
        if np.any(x.error) or not counted.size or not counted.all():
            raise Unsuitable("rounding decides a position, or there is none")
        found = find(x.array, dimension, keepdims=keepdims or is_formula)
        return Value(found + (axis.array.flat[0] if is_formula else 0), "int32")

    return apply


def _contraction(product, *operands):
    dtype = functools.reduce(_promoted, [each.dtype for each in operands])
    values = [each.astype(dtype) for each in operands]
    if not builtins.all(np.isfinite(each.array).all() for each in values) and len(values) > 2:
        raise Unsuitable("the order of the products decides a NaN")
    result = product(*(each.array for each in values))
    if np.size(result) > MOST_POINTS:
        raise Unsuitable("too much work")
    if not is_float(dtype):
        return Value(result, dtype)
    magnitude = product(*(abs(each.array) for each in values))
    carried = product(*(abs(each.array) + each.error for each in values)) - magnitude
    count = builtins.max(each.array.size for each in values)
    # Each product of three or more operands is a stage, which rounds.
    stages = _rounding(magnitude if len(values) > 2 else result, dtype, len(values))
    return Value(result, dtype, abs(carried) + _accumulated(magnitude, count, dtype) + stages)


def einsum(subscripts, *operands):
    return _contraction(functools.partial(np.einsum, subscripts), *operands)


max, min = _extreme(np.maximum), _extreme(np.minimum)
argmax, argmin = _position(np.argmax), _position(np.argmin)
exp, log, sqrt, tanh, sin, cos = map(_smooth, (np.exp, np.log, np.sqrt, np.tanh, np.sin, np.cos))
erf, sigmoid = _smooth(scipy.special.erf), _smooth(scipy.special.expit)
rsqrt = _smooth(lambda array: 1 / np.sqrt(array))
