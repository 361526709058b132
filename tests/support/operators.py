"""Random operands for the operators, and comparisons with answers in float64."""

import numpy as np
from scipy import sparse, special

from treadle import nd

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
}


def normal(rng, *shapes, dtype="float32"):
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def wide(*arrays):
    return [each.astype("float64") for each in arrays]


def agrees(operator, device, arrays, expected, *leading, **options):
    """Call it on `device`, into a poisoned output."""
    dtype = arrays[0].dtype
    out = nd.array(np.full(np.shape(expected), np.nan, dtype), device)
    given = [each if each is None else nd.array(each, device) for each in arrays]
    assert operator(*leading, *given, **options, out=out) is out
    close(out.numpy(), expected)


def close(result, expected):
    result = np.asarray(result)
    assert result.shape == np.shape(expected)
    bound = 1e-4 if result.dtype == "float32" else 1e-12
    np.testing.assert_allclose(result, expected, rtol=bound, atol=bound)


def ragged(rng, lengths, count, dtype="float32", index="int32"):
    """Its columns are unsorted, and repeat."""
    starts = np.cumsum([0, *lengths])
    columns = rng.integers(0, max(count, 1), starts[-1])
    matrix = sparse.csr_array(
        (*normal(rng, starts[-1], dtype=dtype), columns, starts), (len(lengths), count)
    )
    matrix.indptr, matrix.indices = starts.astype(index), columns.astype(index)
    return matrix


def dense(matrix):
    return matrix.toarray().astype("float64")
