"""For tuning the operators: random inputs, and float64 reference answers from NumPy and SciPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
from scipy import special

from treadle.ops.problems import Conv2d, LayerNorm, Matmul, Softmax, Sparse, wide_dtype

_ACTIVATIONS: dict[str | None, Any] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
}
_ENTRIES_AT_ONCE = 1 << 14


def _shapes(name: str, p: Any) -> list[tuple[int, ...]]:
    match p:
        case Matmul():
            a = (p.depth, p.rows) if p.a_is_transposed else (p.rows, p.depth)
            b = (p.columns, p.depth) if p.b_is_transposed else (p.depth, p.columns)
            first, second = map(p.leading_shape, "ab")
            return [(*first, *a), (*second, *b), *[(p.columns,)] * p.has_bias]
        case Conv2d():
            x, weight = (p.batch, p.channels, p.height, p.width), (p.filters, p.channels, *p.window)
            return [x, weight, *[(p.filters,)] * p.has_bias]
        case Softmax():
            return [(p.rows, p.length, p.inner) if p.inner > 1 else (p.rows, p.length)]
        case LayerNorm():
            return [(p.rows, p.length), *[(p.length,)] * (p.has_weight + p.has_bias)]
    return [(p.entries,), *[(p.rows, p.width)] * (name == "sddmm"), (p.count, p.width)]


def inputs(name: str, problem: Any) -> list[Any]:
    """A sparse matrix has its entries scattered evenly, as few real ones do."""
    rng = np.random.default_rng(0)
    drawn: Any = wide_dtype(problem.dtype)
    arrays: list[Any] = [
        rng.standard_normal(e, drawn).astype(problem.dtype) for e in _shapes(name, problem)
    ]
    if isinstance(problem, Sparse):
        lengths = rng.multinomial(problem.entries, np.full(problem.rows, 1 / problem.rows))
        pattern = np.cumsum([0, *lengths]), rng.integers(problem.count, size=problem.entries)
        return [*(each.astype(problem.index_dtype) for each in pattern), *arrays]
    if isinstance(problem, Matmul):
        return arrays + problem.unheld_sizes
    return arrays + [1e-5] * isinstance(problem, LayerNorm)


def _convolved(p: Conv2d, x: Any, weight: Any) -> Any:
    padded = np.pad(x, [(0, 0), (0, 0), *((each, each) for each in p.padding)])
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(p.window, p.dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, tuple(spans), (2, 3))
    taken = windows[:, :, *(slice(None, None, step) for step in (*p.stride, *p.dilation))]
    return np.einsum("nchwyx,fcyx->nfhw", taken, weight, optimize=True)


def _sparse_answer(p: Sparse, starts: Any, columns: Any, values: Any, *dense: Any) -> Any:
    if len(dense) == 1:
        return scipy.sparse.csr_array((values, columns, starts), (p.rows, p.count)) @ dense[0]
    (left, right), rows = dense, np.repeat(np.arange(p.rows), np.diff(starts))
    pieces = (slice(at, at + _ENTRIES_AT_ONCE) for at in range(0, p.entries, _ENTRIES_AT_ONCE))
    return values * np.concatenate([np.vecdot(left[rows[e]], right[columns[e]]) for e in pieces])


def answer(p: Any, given: Sequence[Any]) -> Any:
    x, *rest = (e if e.dtype.kind == "i" else e.astype("float64") for e in map(np.asarray, given))
    match p:
        case Matmul():
            a = x.mT if p.a_is_transposed else x
            b = rest[0].mT if p.b_is_transposed else rest[0]
            sides = p.rows, p.columns
            product = np.broadcast_to(a @ b, (*(p.stack or [p.batch]), *sides)).reshape(-1, *sides)
            return _ACTIVATIONS[p.activation](product + (rest[1] if p.has_bias else 0))
        case Conv2d():
            bias = rest[1][:, None, None] if p.has_bias else 0
            return _ACTIVATIONS[p.activation](_convolved(p, x, rest[0]) + bias)
        case Softmax():
            return special.softmax(x, 1)
        case LayerNorm():
            normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + rest[-1])
            return normal * (rest[0] if p.has_weight else 1) + (rest[-2] if p.has_bias else 0)
    return _sparse_answer(p, x, *rest)
