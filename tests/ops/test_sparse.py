"""The sparse operators, on every device and in every format, against SciPy in float64."""

import dataclasses

import numpy as np
import pytest
from scipy import sparse
from support.operators import agrees, close, dense, normal, ragged, wide

import treadle
from treadle import nd, ops
from treadle.errors import ArgumentError

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta|invariant)")


def sampled(matrix, left, right):
    entries = matrix.tocoo()
    left, right = wide(left, right)
    return entries.data * (left[entries.row] * right[entries.col]).sum(1)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "longest"), [(16, 700), (131, 3)])
def test_both_products_on_each_device(device, rng, width, longest):
    matrix = ragged(rng, [0, 1, longest, 0, 0, 7, 2, 13, 1, 5, 0], 23)
    held, (left, right) = ops.csr(matrix, device), normal(rng, (11, width), (23, width))
    agrees(ops.spmm, device, [right], dense(matrix) @ right, held)
    out = nd.array(np.full(matrix.nnz, np.nan, "float32"), device)
    result = ops.sddmm(held, nd.array(left, device), nd.array(right, device), out=out)
    close(out.numpy(), sampled(matrix, left, right))
    assert result.device == device and (result.scipy().indices == matrix.indices).all()
    close(result.values.numpy(), sampled(matrix, left, right))


@pytest.mark.slow
@pytest.mark.parametrize("place", [treadle.cpu(), treadle.simulator()], ids=str)
def test_empty_dimensions(place, rng):
    for lengths, count, width in [([], 3, 2), ([0, 0], 0, 2), ([0, 0], 3, 2), ([2, 1], 3, 0)]:
        matrix = ragged(rng, lengths, count)
        held = ops.csr(matrix, place)
        left, right = normal(rng, (len(lengths), width), (count, width))
        agrees(ops.spmm, place, [right], dense(matrix) @ right, held)
        result = ops.sddmm(held, nd.array(left, place), nd.array(right, place))
        close(result.values.numpy(), np.zeros(matrix.nnz))


def test_a_vector_in_float64_with_wide_indices(rng):
    matrix, x = ragged(rng, [3, 0, 9], 7, "float64", "int64"), rng.standard_normal(7)
    close(ops.spmm(matrix, x), dense(matrix) @ x)


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("family", [sparse.csr_array, sparse.csr_matrix])
def test_scipys_formats(layout, family, rng):
    matrix = family(ragged(rng, [3, 0, 9, 1], 6))
    matrix = matrix.tobsr((2, 3)) if layout == "bsr" else matrix.asformat(layout)
    (left, right), before = normal(rng, (4, 16), (6, 16)), dense(matrix)
    close(ops.spmm(matrix, right), before @ right)
    close(dense(ops.csr(matrix).scipy()), before)
    result = ops.sddmm(matrix, left, right)
    assert type(result) is type(matrix)
    close(result.toarray(), before * (left @ right.T))
    if layout in ("csr", "csc", "coo", "bsr"):
        result.sum_duplicates()
        close(dense(matrix), before)
        out = np.full(matrix.nnz, np.nan, "float32")
        assert np.shares_memory(ops.sddmm(matrix, left, right, out=out).data, out)
        close(out, sampled(matrix, left, right))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "bsc"])
def test_pytorchs_layouts(layout, rng):
    torch = pytest.importorskip("torch")
    full = torch.from_numpy(ragged(rng, [3, 0, 9, 1], 6).toarray())
    blocks = (2, 3) if layout[0] == "b" else None
    matrix = full.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    left, right = map(torch.from_numpy, normal(rng, (4, 16), (6, 16)))
    close(ops.spmm(matrix, right).numpy(), (full.double() @ right.double()).numpy())
    for out in (None, np.full(matrix.values().numel(), np.nan, "float32")):
        result = ops.sddmm(matrix, left, right, out=out)
        assert result.layout == matrix.layout
        close(result.to_dense().numpy(), (full * (left.double() @ right.double().T)).numpy())
    close(out, result.values().flatten().numpy())
    indices = {"o": "_indices", "r": "col_indices", "c": "row_indices"}[layout[-1]]
    getattr(matrix, indices)().fill_(6)
    with pytest.raises(ArgumentError, match="malformed"):
        ops.spmm(matrix, right)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "index"), [(37, "int32"), (37, "int64"), (20011, "int32")])
def test_any_index_that_was_spoiled_since_the_last_call_is_found(rng, rows, index):
    matrix, (x,) = ragged(rng, [4] * rows, 23, index=index), normal(rng, (23, 16))
    limits, expected = np.iinfo(index), dense(matrix) @ x
    for array, wrong in [
        (matrix.indices, [-1, 23, limits.min, limits.max]),
        (matrix.indptr, [-1, matrix.nnz + 1, limits.min, limits.max]),
    ]:
        for at in [0, 1, -2, -1, *rng.integers(len(array), size=20)]:
            close(ops.spmm(matrix, x)[:9], expected[:9])
            right = array[at]
            for array[at] in wrong:
                with pytest.raises(ArgumentError, match="malformed"):
                    ops.spmm(matrix, x)
            array[at] = right


@pytest.mark.parametrize(
    ("layout", "part", "spoil", "message"),
    [
        ("csr", "indptr", lambda a: a[:-1], "4 rows need 5 starts, and it has 4"),
        ("csr", "indptr", lambda a: a[[0, 2, 1, 3, 4]], "row 1 starts at 5, and ends at 3"),
        ("csr", "indices", lambda a: a[:-1], "last row ends at 9, and it has 8 indices"),
        ("csr", "indices", lambda a: a.astype("float32"), "arrays of integers"),
        ("csr", "data", lambda a: a[:-1], "it has 9 entries, and values of shape"),
        ("csc", "indices", lambda a: a * 0 + 4, "entry 0 is in row 4, and there are 4 rows"),
        ("coo", "col", lambda a: a * 0 - 1, "entry 0 is in column -1"),
        ("bsr", "indices", lambda a: a + 6, "entry 0 is in"),
        ("dia", "offsets", lambda a: a[:-1], "one offset for each diagonal"),
        ("lil", "data", lambda a: a[::-1], "differ in length"),
    ],
)
def test_malformed_matrices_are_explained(layout, part, spoil, message, rng):
    matrix = ragged(rng, [3, 2, 4, 0], 6).asformat(layout)
    setattr(matrix, part, spoil(getattr(matrix, part)))
    with pytest.raises(ArgumentError, match=message):
        ops.csr(matrix)


def test_a_held_matrix_has_its_own_copy(rng):
    matrix, (x,) = ragged(rng, [3, 2], 6), normal(rng, (6, 16))
    held, expected = ops.csr(matrix), dense(matrix) @ x
    matrix.indices[:], matrix.data[:] = 99, 0
    close(ops.spmm(held, x), expected)
    held.values[:] = 2 * held.values.numpy()
    close(ops.spmm(held, x), 2 * expected)


def test_refusals(rng):
    matrix, (left, right) = ragged(rng, [3, 2], 6), normal(rng, (2, 4), (6, 4))
    for call, message in [
        (lambda: ops.spmm(matrix, left), "x must be a vector or a matrix with 6 rows"),
        (lambda: ops.spmm(left, right), "must be sparse, not ndarray"),
        (lambda: ops.spmm(matrix, *wide(right)), "is float64, but the matrix is float32"),
        (lambda: ops.spmm(matrix, nd.array(right, treadle.simulator())), r"ops\.csr\(matrix"),
        (lambda: ops.sddmm(matrix, left, right.T), r"right as \(6, width\)"),
        (lambda: ops.csr(sparse.coo_array(np.ones(3))), "two dimensions"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()


def test_a_repeated_call_notices_what_has_changed(rng):
    matrix, (left, x) = ragged(rng, [3, 2, 4, 0], 6), normal(rng, (4, 16), (6, 16))
    for _ in range(2):
        close(ops.spmm(matrix, x), dense(matrix) @ x)
        close(ops.sddmm(matrix, left, x).data, sampled(matrix, left, x))
    assert not np.shares_memory(ops.sddmm(matrix, left, x).indices, matrix.indices)
    close(ops.spmm(matrix, np.asfortranarray(x)), dense(matrix) @ x)
    assert isinstance(ops.spmm(matrix, nd.array(x)), nd.NDArray)
    with pytest.raises(ArgumentError, match="is float64"):
        ops.spmm(matrix, x.astype("float64"))
    with pytest.raises(ArgumentError, match="must have the shape"):
        ops.spmm(matrix, x, out=np.empty((5, 16), "float32"))
    expected = dense(matrix) @ x
    close(ops.spmm(matrix, x, out=x[:4]), expected)
    matrix.data = matrix.data[:-1]
    with pytest.raises(ArgumentError, match="malformed"):
        ops.spmm(matrix, x)


@pytest.mark.parametrize("is_canonical", [False, True])
def test_a_result_in_out_survives_the_sorting_of_either_matrix(rng, is_canonical):
    matrix, (left, right) = ragged(rng, [5, 2, 4, 0], 6), normal(rng, (4, 16), (6, 16))
    if is_canonical:
        matrix.sum_duplicates()
    expected = dense(matrix) * (left @ right.T)
    result = ops.sddmm(matrix, left, right, out=np.empty(matrix.nnz, "float32"))
    assert np.shares_memory(result.indices, matrix.indices) == is_canonical
    matrix.sum_duplicates()
    close(abs(result).toarray(), abs(expected))


def test_a_plan_whose_accumulators_cannot_be_halved_is_refused(rng):
    plan = ops.sddmm.plan(ragged(rng, [1], 2), *normal(rng, (1, 16), (2, 16)))
    with pytest.raises(ArgumentError, match="power of two"):
        dataclasses.replace(plan, lanes=12)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1, 7, 65, 131, 300])
@pytest.mark.parametrize("longest", [3, 700])
def test_the_cpu_kernels_stay_in_bounds_given_valid_indices(rng, width, longest):
    """The operators build them without checks, so build them here with."""
    matrix = ragged(rng, [0, 1, longest, 0, 7, 2], 23)
    left, right = normal(rng, (6, width), (23, width))
    parts = matrix.indptr, matrix.indices, matrix.data
    product, values = np.full_like(left, np.nan), np.full_like(matrix.data, np.nan)
    treadle.build(*ops.spmm.program(matrix, right))(*parts, right, product)
    treadle.build(*ops.sddmm.program(matrix, left, right))(*parts, left, right, values)
    close(product, dense(matrix) @ right)
    close(values, sampled(matrix, left, right))
