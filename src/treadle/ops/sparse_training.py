"""`spmm` and `sddmm` for the calls that autograd records.

Both are made of two products over a pattern, whose gradients are those products again, over the
pattern or its transpose. So they can be differentiated to any order. Values are in row order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.errors import ArgumentError
from treadle.forking import cached_property
from treadle.frontend import arrays
from treadle.ops import patterns
from treadle.ops.matrices import CSR, Rows, rows_of

Check = Callable[[Sequence[Any], tuple[Any, ...]], None]


class Products(NamedTuple):
    """The operators' kernels, which take a matrix that has been checked."""

    spmm: Callable[..., Any]
    sddmm: Callable[..., Any]


def _on_host(indices: Any) -> patterns.Indices:
    return np.array(indices.cpu().numpy() if isinstance(indices, torch.Tensor) else indices)


class _Pattern:
    """It has its own indices: the caller's may change before the backward pass trusts them."""

    def __init__(self, starts: Any, columns: Any, shape: tuple[int, int], device: Any) -> None:
        self.starts, self.columns = _on_host(starts), _on_host(columns)
        self.shape, self.device = shape, device

    def tensor(self, indices: patterns.Indices) -> Any:
        return torch.from_numpy(indices).to(self.device)

    @cached_property
    def on_device(self) -> list[Any]:
        indices = [self.starts, self.columns]
        return indices if self.device.type == "cpu" else [*map(self.tensor, indices)]

    @cached_property
    def rows(self) -> patterns.Indices:
        return np.repeat(np.arange(self.shape[0], dtype=np.int64), np.diff(self.starts))

    @cached_property
    def keys(self) -> patterns.Indices:
        """Each entry's position in the dense matrix."""
        keys: patterns.Indices = self.rows * self.shape[1] + self.columns
        return keys

    @cached_property
    def transposed(self) -> tuple["_Pattern", Any]:
        """With the position here of each of its entries."""
        shape = self.shape[1], self.shape[0]
        starts, columns, order = patterns.from_coordinates(self.columns, self.rows, shape)
        assert order is not None
        return _Pattern(starts, columns, shape, self.device), self.tensor(order)

    def run(self, product: Callable[..., Any], values: Any, *dense: Any) -> Any:
        starts, columns = self.on_device
        rows = Rows(starts, columns, values.resolve_neg(), self.shape, None, lambda new, _: new)
        return product(None, rows, tuple(each.resolve_neg() for each in dense), None)


class _Step(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ArgumentError(
            "an operand of a sparse product has a tangent, but Treadle has no forward-mode "
            "derivatives",
            hint="use .backward() or torch.autograd.grad",
        )


def _transposed_product(products: Products, pattern: _Pattern, values: Any, x: Any) -> Any:
    transposed, order = pattern.transposed
    return Spmm.apply(products, transposed, values.index_select(0, order), x)


class Spmm(_Step):
    @staticmethod
    def forward(ctx: Any, products: Products, pattern: _Pattern, values: Any, x: Any) -> Any:
        ctx.given, (*_, for_values, for_x) = (products, pattern), ctx.needs_input_grad
        ctx.save_for_backward(values if for_x else None, x if for_values else None)
        return pattern.run(products.spmm, values, x)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> Any:
        (products, pattern), (values, x), (head,) = ctx.given, ctx.saved_tensors, heads
        return (
            None,
            None,
            None if x is None else Dots.apply(products, pattern, head, x),
            None if values is None else _transposed_product(products, pattern, values, head),
        )


class Dots(_Step):
    """`left[row] @ right[column]` for each entry."""

    @staticmethod
    def forward(ctx: Any, products: Products, pattern: _Pattern, left: Any, right: Any) -> Any:
        ctx.given, (*_, for_left, for_right) = (products, pattern), ctx.needs_input_grad
        ctx.save_for_backward(left if for_right else None, right if for_left else None)
        return pattern.run(products.sddmm, left.new_ones(len(pattern.columns)), left, right)

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> Any:
        (products, pattern), (left, right), (head,) = ctx.given, ctx.saved_tensors, heads
        return (
            None,
            None,
            None if right is None else Spmm.apply(products, pattern, head, right),
            None if left is None else _transposed_product(products, pattern, head, left),
        )


# Makes a sparse tensor of a pattern's values.
_Build = Callable[[Any], Any]


class SparseValues(_Step):
    """PyTorch's own steps between a sparse tensor and its values go through a dense matrix."""

    @staticmethod
    def forward(ctx: Any, pattern: _Pattern, build: _Build, values: Any, matrix: Any) -> Any:
        ctx.given = pattern, build
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> Any:
        return None, None, None, SparseMatrix.apply(*ctx.given, *heads)


class SparseMatrix(_Step):
    @staticmethod
    def forward(ctx: Any, pattern: _Pattern, build: _Build, values: Any) -> Any:
        ctx.pattern = pattern
        return build(values.detach().clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, *heads: Any) -> Any:
        return None, None, _sampled(heads[0], ctx.pattern)


def _sampled(matrix: Any, wanted: _Pattern) -> Any:
    """A matrix's elements at the entries of a pattern, which need not be its own."""
    if matrix.layout is torch.strided:
        return matrix[wanted.tensor(wanted.rows), wanted.tensor(wanted.columns)]
    pattern, values, _ = _entries(matrix.coalesce() if matrix.is_sparse else matrix)
    if np.array_equal(pattern.keys, wanted.keys):
        return values
    order = np.append(np.argsort(pattern.keys), len(pattern.keys))
    keys = np.append(pattern.keys, np.iinfo(np.int64).max)[order]
    found = np.searchsorted(keys, wanted.keys)
    places = np.where(keys[found] == wanted.keys, order[found], len(pattern.keys))
    return torch.cat([values, values.new_zeros(1)])[wanted.tensor(places)]


def _builder(matrix: Any, rows: Rows, pattern: _Pattern) -> _Build:
    """SciPy's matrices and ours cannot require grad, so a sparse tensor takes their place."""
    places = None if rows.order is None else pattern.tensor(np.argsort(rows.order))

    def build(values: Any) -> Any:
        stored = values if places is None else values[places]
        if isinstance(matrix, torch.Tensor):
            return rows.refill(stored, False)
        if places is None and (np.diff(pattern.keys) > 0).all():
            indices = (pattern.tensor(each.copy()) for each in (pattern.starts, pattern.columns))
            return torch.sparse_csr_tensor(*indices, values, pattern.shape, check_invariants=False)
        pairs = pattern.tensor(np.stack([pattern.rows, pattern.columns]))
        pairs = pairs if places is None else pairs[:, places]
        return torch.sparse_coo_tensor(pairs, stored, pattern.shape, check_invariants=False)

    return build


def _as_tensor(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array
    # Autograd would not notice a later change to another library's array.
    if isinstance(array, np.ndarray):
        return torch.from_numpy(np.array(array))
    return torch.from_dlpack(array).clone()


def _entries(matrix: Any, check: Callable[[Rows], None] | None = None) -> tuple[_Pattern, Any, Any]:
    """The pattern, the values, and what makes a matrix of other values."""
    is_learned = arrays.is_recorded(matrix)
    if is_learned and matrix.is_sparse:
        # The gradient of a repeated entry would be counted once for each repeat.
        matrix = matrix.coalesce()
    with torch.no_grad():
        rows = rows_of(matrix.detach() if is_learned else matrix)
    if check is not None:
        check(rows)
    is_ours = type(matrix) is CSR
    values = _as_tensor(matrix.values if is_ours else rows.values)
    pattern = getattr(matrix, "_adjoint", None)
    pattern = pattern or _Pattern(rows.starts, rows.columns, rows.shape, values.device)
    if is_ours:
        matrix._adjoint = pattern
    build = _builder(matrix, rows, pattern)
    if is_learned:
        values = SparseValues.apply(pattern, build, values, matrix)
    return pattern, values, build


def spmm(products: Products, check: Check, matrix: Any, x: Any) -> Any:
    pattern, values, _ = _entries(matrix, lambda rows: check((*rows[:3], x), rows.shape))
    x = _as_tensor(x)
    result: Any = Spmm.apply(products, pattern, values, x if x.ndim == 2 else x[:, None])
    return result if x.ndim == 2 else result[:, 0]


def sddmm(products: Products, check: Check, matrix: Any, left: Any, right: Any) -> Any:
    pattern, values, build = _entries(matrix, lambda e: check((*e[:3], left, right), e.shape))
    dots = Dots.apply(products, pattern, _as_tensor(left), _as_tensor(right))
    return SparseMatrix.apply(pattern, build, values * dots)
