"""Converting SciPy's and PyTorch's sparse matrices to checked CSR arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import ArgumentError
from treadle.frontend import arrays
from treadle.ops import patterns
from treadle.ops.patterns import Pattern, malformed
from treadle.runtime import ndarray
from treadle.runtime.device import Device, require


class CSR:
    """A checked matrix on a device, whose pattern cannot change. `treadle.ops.csr` makes one."""

    __slots__ = ("_adjoint", "_columns", "_shape", "_starts", "_values")
    _starts: Any
    _columns: Any
    _values: Any
    _shape: tuple[int, int]
    # What training has worked out from the pattern, if it has.
    _adjoint: Any

    def __init__(self, *_: object) -> None:
        raise ArgumentError(
            "a CSR is not made directly", hint="use treadle.ops.csr(matrix, device)"
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def device(self) -> Device:
        return arrays.spec_of(self._values).device

    @property
    def values(self) -> ndarray.NDArray:
        """The entries, row after row. Writing to them changes the matrix."""
        return ndarray.from_dlpack(self._values)

    @arrays.reports_out_of_memory
    def scipy(self) -> Any:
        """A copy, as a `scipy.sparse.csr_array`."""
        from scipy.sparse import csr_array  # Slow to load.

        parts: Any = tuple(np.array(each) for each in (self._values, self._columns, self._starts))
        return csr_array(parts, shape=self._shape)

    def __repr__(self) -> str:
        values = self.values
        entries = f"{values.shape[0]} {values.dtype} entries"
        return f"<treadle.ops.CSR shape={self._shape}, {entries}, {self.device}>"


def _new_csr(starts: Any, columns: Any, values: Any, shape: tuple[int, int]) -> CSR:
    matrix = object.__new__(CSR)
    matrix._starts, matrix._columns, matrix._values, matrix._shape = starts, columns, values, shape
    return matrix


class Rows(NamedTuple):
    """A matrix as the kernels take it."""

    starts: Any
    columns: Any
    values: Any
    shape: tuple[int, int]
    # Where the caller's matrix stores each entry, or None if the order is the same.
    order: patterns.Indices | None
    # Makes the same kind of matrix from other values in stored order. A true flag shares indices.
    refill: Callable[[Any, bool], Any]


def _in_rows(pattern: Pattern, values: Any, shape: tuple[int, int], refill: Any) -> Rows:
    starts, columns, order = pattern
    stored, entries = values.shape, len(columns)
    if len(stored) != 1 or stored[0] < entries:
        raise malformed(f"it has {entries} entries, and values of shape {tuple(stored)}")
    if order is not None:
        values = values[order]
    elif stored[0] > entries:
        values = values[:entries]
    return Rows(starts, columns, values, shape, order, refill)


def _kept(indices: Any, shares: bool) -> Any:
    """SciPy sorts and prunes indices in place, which must not reach another matrix."""
    if not shares:
        return indices.copy()
    view = indices.view()
    view.setflags(write=False)
    return view


def refilled(matrix: Any, new: Any, shares: bool) -> Any:
    """A SciPy matrix with other values. SciPy's constructors take longer than a small product."""
    # Almost any call sorts the indices of a matrix that is not canonical, and both would see that.
    shares = shares and matrix.has_canonical_format
    result = object.__new__(type(matrix))
    result.__dict__ = matrix.__dict__.copy()
    layout = matrix.format
    result.data = new.reshape(-1, *matrix.blocksize) if layout == "bsr" else new
    if layout == "coo":
        result.coords = tuple(_kept(each, shares) for each in matrix.coords)
    else:
        result.indptr = _kept(matrix.indptr, shares)
        result.indices = _kept(matrix.indices[: len(result.data)], shares)
    return result


def _as_coordinates(matrix: Any) -> Any:
    """SciPy's conversions trust these sizes."""
    if matrix.format == "lil":
        lengths = [list(map(len, each)) for each in (matrix.rows, matrix.data)]
        if lengths[0] != lengths[1] or len(lengths[0]) != matrix.shape[0]:
            raise malformed("its lists of columns and of values differ in length")
    elif matrix.format == "dia":
        if matrix.data.ndim != 2 or matrix.offsets.shape != matrix.data.shape[:1]:
            raise malformed("it does not have one offset for each diagonal")
        if len(np.unique(matrix.offsets)) != len(matrix.offsets):
            raise malformed("two of its diagonals have the same offset")
    try:
        return matrix.tocoo()
    except (OverflowError, TypeError, ValueError) as error:
        raise malformed(str(error)) from None


def _scipy_rows(matrix: Any) -> Rows:
    shape, layout = matrix.shape, matrix.format
    if len(shape) != 2:
        raise ArgumentError(f"a sparse matrix must have two dimensions, not the shape {shape}")
    if layout in ("dia", "dok", "lil"):
        listed = _scipy_rows(_as_coordinates(matrix))
        return listed._replace(refill=lambda new, _: listed.refill(new, False).asformat(layout))
    if not isinstance(values := matrix.data, np.ndarray):
        raise malformed("its values are not an array")
    if layout == "csr":
        pattern = patterns.compressed(matrix.indptr, matrix.indices, *shape)
    elif layout == "coo":
        pattern = patterns.from_coordinates(matrix.row, matrix.col, shape)
    else:
        block = values.shape[1:] if layout == "bsr" else (1, 1)
        pattern = patterns.from_blocks(matrix.indptr, matrix.indices, shape, block, layout == "csc")
        values = values.reshape(-1) if layout == "bsr" else values

    return _in_rows(pattern, values, shape, functools.partial(refilled, matrix))


def _torch_rows(torch: Any, matrix: Any) -> Rows:
    layout, shape = matrix.layout, tuple(matrix.shape)
    if len(shape) != 2 or matrix.dense_dim():
        raise ArgumentError(
            f"a sparse tensor must have two dimensions, both sparse, not the shape {shape} "
            f"with {matrix.dense_dim()} dense"
        )
    if matrix.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            "the matrix requires grad, but autograd follows only spmm and sddmm without out=",
            hint="pass its .detach()",
        )
    arrays.refuse_transformed(matrix, "the matrix")
    by_column = layout in (torch.sparse_csc, torch.sparse_bsc)
    if layout is torch.sparse_coo:
        indices, values = [matrix._indices()], matrix._values()
    elif by_column:
        indices, values = [matrix.ccol_indices(), matrix.row_indices()], matrix.values()
    else:
        indices, values = [matrix.crow_indices(), matrix.col_indices()], matrix.values()
    is_cpu, block = matrix.is_cpu, tuple(values.shape[1:])
    host = [each.numpy() if is_cpu else each.cpu().numpy() for each in indices]
    if layout is torch.sparse_coo:
        pattern = patterns.from_coordinates(host[0][0], host[0][1], shape)
    elif layout is torch.sparse_csr:
        pattern = patterns.compressed(host[0], host[1], *shape)
    else:
        pattern = patterns.from_blocks(host[0], host[1], shape, block or (1, 1), by_column)

    def refill(new: Any, shares: bool) -> Any:
        kept = [each if shares else each.clone() for each in indices]
        parts = *kept, new.reshape(-1, *block) if block else new, shape
        if layout is torch.sparse_coo:
            flag = matrix.is_coalesced()
            return torch.sparse_coo_tensor(*parts, is_coalesced=flag, check_invariants=False)
        return torch.sparse_compressed_tensor(*parts, layout=layout, check_invariants=False)

    rows = _in_rows(pattern, values.reshape(-1) if block else values, shape, refill)
    if is_cpu:
        return rows
    starts, columns = (torch.from_numpy(each).to(matrix.device) for each in rows[:2])
    return rows._replace(starts=starts, columns=columns)


@arrays.reports_out_of_memory
def rows_of(matrix: Any) -> Rows:
    """Any matrix but our own is checked now, since it may have changed since the last call."""
    if type(matrix) is CSR:
        starts, columns, shape = matrix._starts, matrix._columns, matrix._shape

        def refill(new: Any, _: bool) -> CSR:
            return _new_csr(starts, columns, arrays.as_array(new, "the values"), shape)

        return Rows(starts, columns, matrix._values, shape, None, refill)
    scipy = sys.modules.get("scipy.sparse")
    if scipy is not None and scipy.issparse(matrix):
        return _scipy_rows(matrix)
    torch = arrays.torch_of(matrix)
    if torch is not None and matrix.layout is not torch.strided:
        return _torch_rows(torch, matrix)
    raise ArgumentError(
        f"the matrix must be sparse, not {type(matrix).__name__}",
        hint="pass one of SciPy, of PyTorch or from treadle.ops.csr; matmul takes dense ones",
    )


@arrays.reports_out_of_memory
def csr(matrix: Any, device: Device | None = None) -> CSR:
    """A checked copy of any sparse matrix, on `device` or else where the matrix is.

    Calls that take it skip the check and the conversion.
    """
    rows = rows_of(matrix)
    parts = [arrays.as_array(each, "the matrix") for each in rows[:3]]
    place = arrays.spec_of(parts[2]).device if device is None else require(device)
    index = patterns.narrowest_index(parts[1].shape[0], rows.shape)
    starts, columns, values = (
        arrays.as_array(ndarray.array(np.asarray(each, dtype), place), "the matrix")
        for each, dtype in zip(parts, (index, index, None), strict=True)
    )
    return _new_csr(starts, columns, values, rows.shape)
