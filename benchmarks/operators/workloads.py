"""The workloads: each one's inputs, its answer in float64, and how each library computes it."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

import halide_peers as halide
import numpy as np
import scipy.sparse
import scipy.special
import torch

from treadle import ops
from treadle.cli.matrix_market import read_matrix

random = np.random.default_rng(0)
warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")

PRODUCTS = [(n, n, n) for n in (127, 512, 1009, 1024, 2048)] + [(64, 4096, 4096), (4096, 64, 4096)]
# A matrix times a vector, and one row times a matrix, which may be stored transposed.
THIN_PRODUCTS = [(4096, 4096, 1), (1, 4096, 4096), (1, 768, 3072, True), (1, 4096, 4096, True)]
ROWS = [(2048, 1021), (2048, 1024), (64, 50257)]
WIDTHS = 16, 127, 128
# Channels, filters, the side of the input, taps and stride, for each distinct layer of ResNet-50.
LAYERS = [(64, 64, 56, 1, 1), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1), (256, 64, 56, 1, 1)] + [
    layer
    for n, side in ((128, 28), (256, 14), (512, 7))
    for layer in (
        (2 * n, n, 2 * side, 1, 1),
        (n, n, 2 * side, 3, 2),
        (2 * n, 4 * n, 2 * side, 1, 2),
        (n, 4 * n, side, 1, 1),
        (4 * n, n, side, 1, 1),
        (n, n, side, 3, 1),
    )
]


@dataclass
class Work:
    name: str
    # NumPy arrays and SciPy matrices.
    inputs: list
    expected: np.ndarray
    treadle: object
    pytorch: object
    # Calls that need no arguments.
    others: dict = field(default_factory=dict)
    flops: int = 0

    @property
    def bytes(self):
        """What must cross the memory bus at least once, unless a cache holds it."""
        sparse = [each for each in self.inputs if scipy.sparse.issparse(each)]
        dense = [each for each in self.inputs if isinstance(each, np.ndarray)]
        return 4 * (sum(e.size for e in (*dense, self.expected)) + sum(2 * e.nnz for e in sparse))


def draw(*shape):
    return random.standard_normal(shape, "float32")


def as_tensor(array, device="cpu"):
    if not scipy.sparse.issparse(array):
        return torch.from_numpy(array).to(device)
    parts = map(torch.from_numpy, (array.indptr, array.indices, array.data))
    return torch.sparse_csr_tensor(*parts, size=array.shape).to(device)


def power_law_graph(nodes=200_000, entries=5_000_000):
    """Both ends of an edge are drawn by Zipf's law, which gives degrees an exponent of 2.5."""
    weights = random.permutation(np.arange(1, nodes + 1) ** (-2 / 3))
    ends = random.choice(nodes, (2, entries * 11 // 10), p=weights / weights.sum())
    edges = random.permutation(np.unique(ends[0] * nodes + ends[1]))[:entries]
    rows, columns = (each.astype("int32") for each in np.divmod(edges, nodes))
    return scipy.sparse.csr_matrix((draw(len(edges)), (rows, columns)), (nodes, nodes))


def _graphs(paths):
    yield from ((Path(path).stem, read_matrix(path).astype("float32")) for path in paths)
    yield "power law", power_law_graph()


def _product(rows, depth, columns, is_transposed=False):
    a, b = draw(rows, depth), draw(columns, depth).T if is_transposed else draw(depth, columns)
    others, flops = {"NumPy": lambda: a @ b}, 0
    if min(rows, columns) > 1:
        others["Halide"], flops = halide.matmul(a, b), 2 * rows * depth * columns
    name = f"{rows} x {depth} x {columns}" + ", transposed" * is_transposed
    return Work(name, [a, b], a.astype("float64") @ b, ops.matmul, torch.matmul, others, flops)


def matmul(_):
    return (_product(*shape) for shape in PRODUCTS + THIN_PRODUCTS)


def _spmm(name, matrix, width):
    x = draw(matrix.shape[1], width)
    others = {"SciPy": lambda: matrix @ x, "Halide": halide.spmm(matrix, x)}
    expected = matrix.astype("float64") @ x
    return Work(f"{name} x {width}", [matrix, x], expected, ops.spmm, torch.matmul, others)


def spmm(paths):
    return (_spmm(*graph, width) for graph in _graphs(paths) for width in WIDTHS)


def _sddmm(name, matrix, width):
    left, right = (draw(size, width) for size in matrix.shape)
    rows = matrix.tocoo().row

    def with_numpy(dtype="float32"):
        pieces = [slice(at, at + 2048) for at in range(0, matrix.nnz, 2048)]
        dots = [
            np.einsum("ij,ij->i", left[rows[e]], right[matrix.indices[e]], dtype=dtype)
            for e in pieces
        ]
        return np.concatenate(dots) * matrix.data

    def with_pytorch(pattern, a, b):
        return torch.sparse.sampled_addmm(pattern, a, b.T, beta=0).values().mul_(pattern.values())

    others = {"NumPy": with_numpy, "Halide": halide.sddmm(matrix, left, right)}
    inputs = [matrix, left, right]
    return Work(f"{name} x {width}", inputs, with_numpy("float64"), ops.sddmm, with_pytorch, others)


def sddmm(paths):
    return (_sddmm(*graph, width) for graph in _graphs(paths) for width in WIDTHS)


def _softmax(x):
    others = {"SciPy": lambda: scipy.special.softmax(x, 1), "Halide": halide.softmax(x)}
    expected = scipy.special.softmax(x.astype("float64"), 1)
    return Work(str(x.shape), [x], expected, ops.softmax, lambda x: torch.softmax(x, 1), others)


def softmax(_):
    return (_softmax(draw(*shape)) for shape in ROWS)


def _layer_norm(x):
    weight, bias = draw(2, x.shape[1])

    def with_numpy(x=x):
        centred = x - x.mean(1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(1, keepdims=True) + 1e-5) * weight + bias

    def with_pytorch(x, weight, bias):
        return torch.layer_norm(x, weight.shape, weight, bias)

    others = {"NumPy": with_numpy, "Halide": halide.layer_norm(x, weight, bias)}
    expected = with_numpy(x.astype("float64"))
    return Work(str(x.shape), [x, weight, bias], expected, ops.layer_norm, with_pytorch, others)


def layer_norm(_):
    return (_layer_norm(draw(*shape)) for shape in ROWS)


def _layer(channels, filters, side, taps, stride):
    x, w = draw(1, channels, side, side), draw(filters, channels, taps, taps)

    def with_pytorch(x, w):
        return torch.conv2d(x, w, None, stride, taps // 2)

    def with_treadle(x, w):
        return ops.conv2d(x, w, None, stride, taps // 2)

    expected = with_pytorch(as_tensor(x).double(), as_tensor(w).double()).numpy()
    others = {"Halide": halide.conv2d(x, w, stride)}
    if taps == stride == 1:
        others["NumPy"] = lambda: (w[:, :, 0, 0] @ x.reshape(channels, -1)).reshape(expected.shape)
    name = f"{taps}x{taps}/{stride}, {channels} to {filters}, {side}²"
    return Work(
        name, [x, w], expected, with_treadle, with_pytorch, others, 2 * expected.size * w[0].size
    )


def conv2d(_):
    return (_layer(*layer) for layer in LAYERS)
