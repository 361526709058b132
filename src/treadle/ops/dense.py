"""The operators on dense arrays: what each accepts, and the problem that a call states."""

import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.errors import ArgumentError
from treadle.ops import problems
from treadle.ops.arrays import Form, Shape
from treadle.ops.calls import Operand, Operator, Recipe, Zeros


def _activation(given: Any) -> str | None:
    if given is None or (isinstance(given, str) and given in problems.ACTIVATIONS):
        return given
    known = ", ".join(map(repr, problems.ACTIVATIONS))
    raise ArgumentError(f"unknown activation {given!r}", hint=f"use one of {known}")


def _optional(position: int, form: Form | None, what: str, length: int, why: str) -> list[Operand]:
    if form is None:
        return []
    if form.shape != (length,):
        raise ArgumentError(
            f"{what} must have the shape {(length,)}, one value for each {why}, not {form.shape}"
        )
    return [Operand(position, (length,))]


def _factor(position: int, form: Form, stack: Shape, batch: Shape, sides: Shape) -> Operand:
    """An operand of matmul, whose leading dimensions `stack` broadcast to `batch`."""
    sides = sides[::-1] if form.is_transposed else sides
    count = 1 if math.prod(stack) == 1 else math.prod(batch)
    repeats = None if math.prod(stack) == count else ((*stack, *sides), (*batch, *sides))
    return Operand(position, (count, *sides), form.is_transposed, repeats)


class _Matmul(Operator):
    """`activation(a @ b + bias)`, with NumPy's rules for vectors and for stacks of matrices."""

    _name, _operands, _optional = "matmul", ("a", "b", "bias"), ("bias",)
    _problem = problems.Matmul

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
        if not a.is_transposed:
            # Neighbouring matrices of `a` that meet the same one of `b` are one taller matrix.
            while batch and b_stack[-1:] in ((), (1,)):
                rows *= batch[-1]
                batch, a_stack, b_stack = batch[:-1], a_stack[:-1], b_stack[:-1]
        factors: list[Any] = [
            _factor(0, a, a_stack, batch, (rows, depth)),
            _factor(1, b, b_stack, batch, (depth, columns)),
        ]
        if depth == 0:
            rows, depth, batch = rows * math.prod(batch), 1, ()
            factors = [Zeros((1, rows, 1), a.dtype), Zeros((1, 1, columns), a.dtype)]
        problem = problems.Matmul(
            a.dtype.name,
            math.prod(batch),
            rows,
            depth,
            columns,
            a_is_batched=factors[0].shape[0] > 1,
            b_is_batched=factors[1].shape[0] > 1,
            a_is_transposed=a.is_transposed,
            b_is_transposed=b.is_transposed,
            has_bias=bias is not None,
            activation=_activation(activation),
        )
        factors += _optional(2, bias, "bias of matmul", columns, "column")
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
    _problem = problems.Conv2d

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
    _problem = problems.Softmax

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
    _problem = problems.LayerNorm

    def __call__(
        self, x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
    ) -> Any:
        return self._run((x, weight, bias), (eps,), out)

    def _recipe(self, *given: Any) -> Recipe:
        x, weight, bias, eps = given
        if not x.shape:
            raise ArgumentError("x of layer_norm needs at least one dimension")
        if not isinstance(eps, numbers.Real) or not 0 <= float(eps) <= float(np.finfo(x.dtype).max):
            raise ArgumentError(
                f"eps of layer_norm must be a finite number that is not negative, not {eps!r}"
            )
        shape = rows, length = math.prod(x.shape[:-1]), x.shape[-1]
        inputs: list[Any] = [
            Operand(0, shape),
            *_optional(1, weight, "weight of layer_norm", length, "column"),
            *_optional(2, bias, "bias of layer_norm", length, "column"),
            np.array(eps, x.dtype.name),
        ]
        flags = weight is not None, bias is not None
        return Recipe(
            problems.LayerNorm(x.dtype.name, rows, length, *flags), inputs, shape, x.shape
        )


matmul, conv2d, softmax, layer_norm = _Matmul(), _Conv2d(), _Softmax(), _LayerNorm()
