"""The dense operators. Each checks its arguments, and describes the call as a problem."""

import itertools
import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.errors import ArgumentError
from treadle.frontend.arrays import ArraySpec, Shape
from treadle.ops import formulas, problems
from treadle.ops.calls import Operand, Operator, Recipe, Zeros


def _activation(given: Any) -> str | None:
    if given is None or (isinstance(given, str) and given in problems.ACTIVATIONS):
        return given
    known = ", ".join(map(repr, problems.ACTIVATIONS))
    raise ArgumentError(f"unknown activation {given!r}", hint=f"use one of {known}")


def _optional(
    position: int, spec: ArraySpec | None, what: str, length: int, why: str
) -> list[Operand]:
    if spec is None:
        return []
    if spec.shape != (length,):
        raise ArgumentError(
            f"{what} must have the shape {(length,)}, one value for each {why}, not {spec.shape}"
        )
    return [Operand(position, (length,))]


def _without_repeats(spec: ArraySpec) -> ArraySpec:
    """With one matrix along each leading dimension of stride zero, as from `broadcast_to`."""
    pairs = zip(spec.shape[:-2], spec.strides, strict=False)
    stack = (size if stride else min(size, 1) for size, stride in pairs)
    return spec._replace(shape=(*stack, *spec.shape[-2:]))


def _dimensions(batch: Shape, a: ArraySpec, b: ArraySpec) -> list[tuple[int, str]]:
    """Each batch dimension's size, and the operands that have it. Like neighbours are merged."""
    a_stack, b_stack = ((1,) * (len(batch) - len(e.shape[:-2])) + e.shape[:-2] for e in (a, b))
    each = [
        (size, "a" * (in_a != 1) + "b" * (in_b != 1))
        for size, in_a, in_b in zip(batch, a_stack, b_stack, strict=True)
        if size != 1
    ]
    runs = itertools.groupby(each, lambda pair: pair[1])
    return [(math.prod(size for size, _ in run), holders) for holders, run in runs]


def _factor(
    position: int, given: ArraySpec, spec: ArraySpec, stack: Shape, sides: Shape
) -> Operand:
    shape = (*stack, *(sides[::-1] if spec.is_transposed else sides))
    return Operand(position, shape, spec.is_transposed, None if spec == given else spec.shape)


class _Matmul(Operator):
    """`activation(a @ b + bias)`, with NumPy's rules for vectors and for stacks of matrices."""

    _name, _operands, _optional = "matmul", ("a", "b", "bias"), ("bias",)
    _problem, _formula = problems.Matmul, staticmethod(formulas.matmul)

    def __call__(
        self, a: Any, b: Any, bias: Any = None, activation: str | None = None, *, out: Any = None
    ) -> Any:
        return self._run((a, b, bias), (activation,), out)

    def _recipe(self, *given: Any) -> Recipe:
        a, b, bias, activation = given
        refusal = f"matmul cannot multiply the shapes {a.shape} and {b.shape}"
        if not a.shape or not b.shape:
            raise ArgumentError(f"{refusal}: each needs at least one dimension")
        rows, depth = (1, *a.shape)[-2:]
        b_depth, columns = b.shape[-2:] if len(b.shape) > 1 else (*b.shape, 1)
        if depth != b_depth:
            raise ArgumentError(f"{refusal}: a has {depth} columns, and b has {b_depth} rows")
        a_stack, b_stack = a.shape[:-2], b.shape[:-2]
        try:
            batch = np.broadcast_shapes(a_stack, b_stack)
        except ValueError:
            raise ArgumentError(f"{refusal}: {a_stack} and {b_stack} do not broadcast") from None
        result = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
        left, right = _without_repeats(a), _without_repeats(b)
        dimensions = _dimensions(batch, left, right)
        if depth == 0:
            rows, dimensions = rows * math.prod(batch), []
        elif dimensions and dimensions[-1][1] == "a" and not left.is_transposed:
            # Neighbouring matrices of `a` that meet the same one of `b` are one taller matrix.
            rows *= dimensions.pop()[0]
        stack, holders = tuple(n for n, _ in dimensions), tuple(each for _, each in dimensions)
        problem = problems.Matmul(
            a.dtype.name,
            math.prod(stack),
            rows,
            max(depth, 1),
            columns,
            a_is_batched=any("a" in each for each in holders),
            b_is_batched=any("b" in each for each in holders),
            a_is_transposed=left.is_transposed,
            b_is_transposed=right.is_transposed,
            has_bias=bias is not None,
            activation=_activation(activation),
        )
        if problem.dimensions != holders:
            problem = replace(problem, stack=stack, holders=holders)
        factors: list[Any] = [
            _factor(0, a, left, problem.leading_shape("a"), (rows, depth)),
            _factor(1, b, right, problem.leading_shape("b"), (depth, columns)),
        ]
        if depth == 0:
            factors = [Zeros((1, rows, 1), a.dtype), Zeros((1, 1, columns), a.dtype)]
        factors += _optional(2, bias, "bias of matmul", columns, "column")
        factors += [np.array(size, "int32") for size in problem.unheld_sizes]
        return Recipe(problem, factors, (problem.batch, rows, columns), result)


def _pair(name: str, given: Any, least: int) -> tuple[int, int]:
    pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2 or not all(isinstance(n, numbers.Integral) and int(n) >= least for n in pair):
        raise ArgumentError(
            f"{name} of conv2d must be a whole number of at least {least}, or a pair of those, "
            f"not {given!r}"
        )
    return int(pair[0]), int(pair[1])


class _Conv2d(Operator):
    """The cross-correlation of NCHW images with OIHW weights, as PyTorch defines it."""

    _name, _operands, _optional = "conv2d", ("x", "weight", "bias"), ("bias",)
    _problem, _formula = problems.Conv2d, staticmethod(formulas.conv2d)

    def __call__(
        self,
        x: Any,
        weight: Any,
        bias: Any = None,
        stride: int | tuple[int, int] = 1,
        padding: int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        activation: str | None = None,
        *,
        out: Any = None,
    ) -> Any:
        return self._run((x, weight, bias), (stride, padding, dilation, activation), out)

    def _recipe(self, *given: Any) -> Recipe:
        x, weight, bias, stride, padding, dilation, activation = given
        if len(x.shape) != 4 or len(weight.shape) != 4 or x.shape[1] != weight.shape[1]:
            raise ArgumentError(
                "conv2d takes x as (batch, channels, height, width) and weight as "
                f"(filters, channels, height, width), not {x.shape} and {weight.shape}"
            )
        batch, channels, height, width = x.shape
        filters, window = weight.shape[0], weight.shape[2:]
        problem = problems.Conv2d(
            *(x.dtype.name, batch, channels, height, width, filters, window),
            stride=_pair("stride", stride, 1),
            padding=_pair("padding", padding, 0),
            dilation=_pair("dilation", dilation, 1),
            has_bias=bias is not None,
            activation=_activation(activation),
        )
        size = problem.output_size
        if min(*window, *size) < 1:
            raise ArgumentError(
                f"conv2d cannot place a window of {window} with the dilation {problem.dilation} "
                f"in an image of {(height, width)} with the padding {problem.padding}",
                hint="the window must not be empty, nor larger than the padded image",
            )
        inputs: list[Any] = [Operand(0, x.shape), Operand(1, weight.shape)]
        if 0 in x.shape:
            inputs = [Zeros((batch, 1, *size), x.dtype), Zeros((filters, 1, 1, 1), x.dtype)]
            plain = problems.Conv2d(problem.dtype, batch, 1, *size, filters, (1, 1))
            problem = replace(plain, has_bias=problem.has_bias, activation=problem.activation)
        inputs += _optional(2, bias, "bias of conv2d", filters, "filter")
        return Recipe(problem, inputs, (batch, filters, *size), (batch, filters, *size))


class _Softmax(Operator):
    """`exp(x)` over its sum along an axis, computed so that it cannot overflow."""

    _name, _operands = "softmax", ("x",)
    _problem, _formula = problems.Softmax, staticmethod(formulas.softmax)

    def __call__(self, x: Any, axis: int = -1, *, out: Any = None) -> Any:
        return self._run((x,), (axis,), out)

    def _recipe(self, *given: Any) -> Recipe:
        x, axis = given
        if not isinstance(axis, numbers.Integral) or not -len(x.shape) <= int(axis) < len(x.shape):
            raise ArgumentError(f"x of softmax has the shape {x.shape}, so it has no axis {axis!r}")
        at = int(axis) % len(x.shape)
        rows, length, inner = math.prod(x.shape[:at]), x.shape[at], math.prod(x.shape[at + 1 :])
        shape = (rows, length, inner) if inner > 1 else (rows, length)
        problem = problems.Softmax(x.dtype.name, rows, length, inner)
        return Recipe(problem, [Operand(0, shape)], shape, x.shape)


class _LayerNorm(Operator):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, along the last axis."""

    _name, _operands, _optional = "layer_norm", ("x", "weight", "bias"), ("weight", "bias")
    _problem, _formula = problems.LayerNorm, staticmethod(formulas.layer_norm)

    def __call__(
        self, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
    ) -> Any:
        return self._run((x, weight, bias), (eps,), out)

    def _recipe(self, *given: Any) -> Recipe:
        x, weight, bias, eps = given
        wide = problems.wide_dtype(x.dtype.name)
        if not x.shape:
            raise ArgumentError("x of layer_norm needs at least one dimension")
        if not isinstance(eps, numbers.Real) or not 0 <= float(eps) <= float(np.finfo(wide).max):
            raise ArgumentError(
                f"eps of layer_norm must be a finite number that is not negative, not {eps!r}"
            )
        shape = rows, length = math.prod(x.shape[:-1]), x.shape[-1]
        inputs: list[Any] = [
            Operand(0, shape),
            *_optional(1, weight, "weight of layer_norm", length, "column"),
            *_optional(2, bias, "bias of layer_norm", length, "column"),
            np.array(eps, wide),
        ]
        flags = weight is not None, bias is not None
        return Recipe(
            problems.LayerNorm(x.dtype.name, rows, length, *flags), inputs, shape, x.shape
        )


matmul, conv2d, softmax, layer_norm = _Matmul(), _Conv2d(), _Softmax(), _LayerNorm()
