"""The verifier against broken kernels.

TREADLE_MUTANTS is the share of them to draw, up to 1. `pytest -s` prints the counts.
"""

import os
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
from support.common import matmul, sparse_product
from support.gpu import bind, fetch_together, spread

from fuzz.random_programs.mutants import MUTATIONS, Specimen, judge
from treadle import te

pytestmark = pytest.mark.slow

SHARE = float(os.environ.get("TREADLE_MUTANTS", "0.03"))


def ones(*shapes):
    return [np.ones(shape, "float32") for shape in shapes]


def packed_product(size):
    s, (a, b, c) = matmul(size, 5, size)
    tile = s.cache_write(c, "local")
    panel = s.cache_read(b, "global", [tile])
    rows, columns, row, lane = s[c].tile(*c.op.axis, 3, 4)
    s[c].reorder(columns, rows, row, lane)
    s[c].parallel(columns)
    s[c].vectorize(lane)
    s[tile].compute_at(s[c], rows)
    s[tile].reorder(s[tile].op.reduce_axis[0], *s[tile].op.axis)
    s[tile].vectorize(s[tile].op.axis[1])
    s[panel].compute_at(s[c], columns)
    return Specimen(s, [a, b, c], "llvm", ones((11, 5), (5, 11), (11, 11)))


def shared_product(size, is_double):
    s, (a, b, c) = matmul(size, size, size)
    total = s.cache_write(c, "local")
    tiles = [s.cache_read(each, "shared", [total]) for each in (a, b)]
    rows, columns, row, column = s[c].tile(*c.op.axis, 4, 8)
    bind(s[c], (rows, "blockIdx.y"), (columns, "blockIdx.x"))
    bind(s[c], (row, "threadIdx.y"), (column, "threadIdx.x"))
    s[total].compute_at(s[c], column)
    step, _ = s[total].split(s[total].op.reduce_axis[0], 4)
    for tile in tiles:
        s[tile].compute_at(s[total], step)
        fetch_together(s[tile], 8)
        if is_double:
            s[tile].double_buffer()
    return Specimen(s, [a, b, c], "cuda", ones(*[(13, 13)] * 3))


def stencil(target):
    x = te.placeholder((te.var("n"),), name="x")
    n = x.shape[0]
    padded = te.compute((n + 2,), lambda i: te.if_then_else(te.all(i > 0, i <= n), x[i - 1], 0.0))
    y = te.compute((n,), lambda i: padded[i] + padded[i + 1] + padded[i + 2], name="y")
    s = te.create_schedule(y.op)
    if target == "cuda":
        outer, _ = spread(s[y], y.op.axis[0], 8)
        fetch_together(s[padded], 8)
    else:
        outer, _ = s[y].split(y.op.axis[0], 8)
        s[y].parallel(outer)
    s[padded].compute_at(s[y], outer)
    return Specimen(s, [x, y], target, ones(29, 29))


def row_sums():
    x, k = te.placeholder((5, 150), name="x"), te.reduce_axis((0, 150), name="k")
    sums = te.compute((5,), lambda i: te.sum(x[i, k], axis=k), name="sums")
    y = te.compute((5,), lambda i: sums[i] * sums[4 - i], name="y")
    s = te.create_schedule(y.op)
    block, row = s[sums].split(sums.op.axis[0], 2)
    lane = s[sums].split(k, 64)[1]
    bind(s[sums], (block, "blockIdx.x"), (row, "threadIdx.y"), (lane, "threadIdx.x"))
    spread(s[y], y.op.axis[0], 4)
    return Specimen(s, [x, y], "cuda", ones((5, 150), 5))


def sparse(target):
    matrix = scipy.sparse.random(13, 13, 0.4, "csr", "float32", random_state=3)
    s, args = sparse_product(matrix, 6)
    stage, (row, f) = s[args[-1]], args[-1].op.axis
    if target == "cuda":
        block, row = stage.split(row, 4)
        bind(
            stage,
            (block, "blockIdx.x"),
            (row, "threadIdx.y"),
            (stage.split(f, 8)[1], "threadIdx.x"),
        )
    else:
        block, row = stage.split(row, 4)
        stage.parallel(block)
        stage.unroll(row)
    arrays = [matrix.indptr, matrix.indices, matrix.data, *ones((13, 6), (13, 6))]
    return Specimen(s, args, target, arrays)


def specimens():
    yield from (packed_product(11), packed_product(te.var("n")))
    yield from (shared_product(13, False), shared_product(te.var("n"), True))
    yield from (stencil("llvm"), stencil("cuda"), row_sums(), sparse("llvm"), sparse("cuda"))


def test_no_unsafe_mutant_is_called_safe_and_nearly_all_are_refuted():
    counts = sum((judge(each, seed, SHARE) for seed, each in enumerate(specimens())), Counter())
    print(*sorted(counts.items()), sep="\n")
    unsafe = Counter()
    for (_, is_unsafe, verdict), count in counts.items():
        unsafe[verdict] += count * is_unsafe
    assert not unsafe["safe"]
    assert unsafe["refuted"] >= 0.95 * unsafe.total()
    assert {kind for kind, is_unsafe, _ in counts if is_unsafe} == {e.__name__ for e in MUTATIONS}
