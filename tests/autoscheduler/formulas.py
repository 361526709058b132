"""A formula for each of the scheduler's rules, with NumPy's twin."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from treadle import oplib, te


def shortest_paths(a, b):
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.min(a[i, k] + b[k, j], axis=k))


def numpy_conv(x, w, stride=1):
    pad = w.shape[2] // 2
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("ncijrs,ocrs->noij", windows, w, optimize=True)


def stencils(u):
    for _ in range(3):
        u = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 3 * u[1:-1, 1:-1]
    return u


def centred(x):
    top = te.max(x, axis=1, keepdims=True)
    return x - top + te.sum(x - top, axis=1, keepdims=True)


def numpy_centred(x):
    gap = x - x.max(1, keepdims=True)
    return gap + gap.sum(1, keepdims=True)


# The formula, NumPy's, the shapes, and words from the reason of the CPU's rule.
RULES = {
    "product": (lambda a, b: a @ b, None, [(67, 301), (301, 211)], "it is a contraction"),
    "transposed product": (lambda a, b: a.T @ b.T, None, [(301, 67), (211, 301)], "contraction"),
    "long product": (lambda a, b: a.T @ b, None, [(9001, 37), (9001, 101)], "at a time"),
    "other semiring": (
        shortest_paths,
        lambda a, b: (a[:, :, None] + b).min(1),
        [(53, 101), (101, 131)],
        "it is a contraction",
    ),
    "convolution": (
        lambda x, w: oplib.conv2d(x, w, padding=1),
        numpy_conv,
        [(2, 67, 13, 15), (70, 67, 3, 3)],
        "it is a contraction",
    ),
    "strided pixels": (
        lambda x, w: oplib.conv2d(x, w, stride=2),
        lambda x, w: numpy_conv(x, w, 2),
        [(1, 130, 27, 27), (301, 130, 1, 1)],
        "it is a contraction",
    ),
    "matrix times vector": (lambda a, x: a @ x, None, [(203, 1021), (1021,)], "lanes"),
    "columns": (lambda x: te.sum(x, axis=0), lambda x: x.sum(0), [(1500, 333)], "accumulators"),
    "few outputs": (te.sum, np.sum, [(1_000_003,)], "fixed blocks"),
    "rows": (centred, numpy_centred, [(1201, 1021)], "for each tile"),
    "stencils": (stencils, None, [(700, 1300)], "keeps the rows"),
    "transpose": (lambda a, b: a + b.T, None, [(203, 331), (331, 203)], "in registers"),
    "small": (lambda a: a * a, None, [(131,)], "too little work"),
}
