"""Each operator's kernel as a plain formula. 16-bit floats are computed with in float32."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle import oplib, te
from treadle.ops.problems import (
    ACTIVATIONS,
    Conv2d,
    LayerNorm,
    Matmul,
    Softmax,
    Sparse,
    csr_placeholders,
    wide_dtype,
)
from treadle.ops.stacks import Stacks

# The kernel's arguments, and typical values of its symbolic sizes.
Formula = tuple[Sequence[Any], Mapping[Any, int]]


class _Sizes(dict[Any, int]):
    def of(self, problem: Any, name: str, is_exact: bool = False) -> Any:
        if is_exact or getattr(problem, name) == 1:
            return getattr(problem, name)
        self[var := te.size_var(name)] = getattr(problem, name)
        return var


def _wide(value: Any) -> Any:
    return value.astype(wide_dtype(str(value.dtype)))


def _matmul(kind: Matmul, is_exact: bool) -> Formula:
    stacks = Stacks(kind.dimensions)
    sizes = _Sizes(zip(stacks.sizes, kind.stack or (kind.batch,), strict=False))

    def operand(name: str, sides: tuple[Any, Any], is_transposed: bool) -> Any:
        step = -1 if is_transposed else 1
        tensor = te.placeholder((*stacks.shape(name), *sides[::step]), kind.dtype, name)
        return tensor, lambda n, *at: _wide(tensor[*stacks.indices(name, n), *at[::step]])

    rows, depth, columns = (sizes.of(kind, e, is_exact) for e in ("rows", "depth", "columns"))
    a, left = operand("a", (rows, depth), kind.a_is_transposed)
    b, right = operand("b", (depth, columns), kind.b_is_transposed)
    bias, k = te.placeholder((columns,), kind.dtype, "bias"), te.reduce_axis((0, depth), "k")

    def element(n: Any, i: Any, j: Any) -> Any:
        total = te.sum(left(n, i, k) * right(n, k, j), axis=k)
        total = total + _wide(bias[j]) if kind.has_bias else total
        return ACTIVATIONS[kind.activation](total).astype(kind.dtype)

    out = te.compute((stacks.batch, rows, columns), element, name="out")
    return [a, b, *[bias] * kind.has_bias, *stacks.scalars, out], sizes


def _conv2d(kind: Conv2d, _: bool) -> Formula:
    batch = (sizes := _Sizes()).of(kind, "batch")
    x = te.placeholder((batch, kind.channels, kind.height, kind.width), kind.dtype, "x")
    weight = te.placeholder((kind.filters, kind.channels, *kind.window), kind.dtype, "weight")
    bias = [te.placeholder((kind.filters,), kind.dtype, "bias")] * kind.has_bias
    geometry = kind.stride, kind.padding, kind.dilation
    out = total = oplib.conv2d(x, weight, bias[0] if bias else None, *geometry)
    if kind.activation is not None:
        activate = ACTIVATIONS[kind.activation]
        out = te.compute(
            total.shape, lambda *at: activate(_wide(total[at])).astype(kind.dtype), "out"
        )
    return [x, weight, *bias, out], sizes


def _softmax(kind: Softmax, is_exact: bool) -> Formula:
    sizes = _Sizes()
    inner = [sizes.of(kind, "inner", is_exact)] * (kind.inner > 1)
    shape = sizes.of(kind, "rows"), sizes.of(kind, "length", is_exact), *inner
    x = te.placeholder(shape, kind.dtype, "x")
    return [x, oplib.softmax(x, 1)], sizes


def _layer_norm(kind: LayerNorm, is_exact: bool) -> Formula:
    sizes, eps = _Sizes(), te.var("eps", wide_dtype(kind.dtype))
    x = te.placeholder(
        (sizes.of(kind, "rows"), sizes.of(kind, "length", is_exact)), kind.dtype, "x"
    )
    weight, bias = (te.placeholder(x.shape[1:], kind.dtype, name) for name in ("weight", "bias"))
    # A shift changes nothing, and makes the result for a constant row exactly the bias.
    shifted = te.compute(x.shape, lambda i, j: _wide(x[i, j]) - _wide(x[i, 0]), "shifted")
    normal = oplib.layer_norm(shifted, eps=eps)

    def element(i: Any, j: Any) -> Any:
        value = normal[i, j] * _wide(weight[j]) if kind.has_weight else normal[i, j]
        return (value + _wide(bias[j]) if kind.has_bias else value).astype(kind.dtype)

    out = te.compute(x.shape, element, "out")
    return [x, *[weight] * kind.has_weight, *[bias] * kind.has_bias, eps, out], sizes


def _matrix(kind: Sparse) -> tuple[Any, Any, Sequence[te.Tensor], dict[Any, int]]:
    rows, count, entries = (
        te.size_var("rows"),
        te.size_var("count"),
        te.size_var("entries", kind.index_dtype),
    )
    sizes = {rows: min(kind.rows, kind.entries), count: kind.count, entries: kind.entries}
    return rows, count, csr_placeholders(kind, rows, entries), sizes


def _spmm(kind: Sparse, _: bool) -> Formula:
    rows, count, (starts, columns, values), sizes = _matrix(kind)
    x = te.placeholder((count, kind.width), kind.dtype, "x")

    def element(i: Any, j: Any) -> Any:
        entry = te.reduce_axis((starts[i], starts[i + 1]), "entry")
        term = _wide(values[entry]) * _wide(x[columns[entry], j])
        return te.sum(term, axis=entry).astype(kind.dtype)

    return [starts, columns, values, x, te.compute((rows, kind.width), element, "out")], sizes


def _sddmm(kind: Sparse, _: bool) -> Formula:
    rows, count, (starts, columns, values), sizes = _matrix(kind)
    left = te.placeholder((rows, kind.width), kind.dtype, "left")
    right = te.placeholder((count, kind.width), kind.dtype, "right")

    def last_row_started_by(entry: Any) -> Any:
        found = te.const(0, "int32")
        for bit in reversed(range(kind.rows.bit_length() - 1)):
            guess = te.min(found + (1 << bit), rows)
            found = te.if_then_else(starts[guess] <= entry, guess, found)
        return found

    row, k = te.compute(values.shape, last_row_started_by, "row"), te.reduce_axis((0, kind.width))

    def element(e: Any) -> Any:
        dot = te.sum(_wide(left[row[e], k]) * _wide(right[columns[e], k]), axis=k)
        return (_wide(values[e]) * dot).astype(kind.dtype)

    return [starts, columns, values, left, right, te.compute(values.shape, element, "out")], sizes


FORMULAS: dict[str, Callable[[Any, bool], Formula]] = {
    each.__name__[1:]: each for each in (_matmul, _conv2d, _softmax, _layer_norm, _spmm, _sddmm)
}
