"""Fixed schedules, each checked and then timed beside the library call that it replaces.

    python benchmarks/schedules.py [--runs 5] [MATRIX.mtx ...]

Each figure is the median, over the runs, of the best time in a run.
"""

import argparse
import functools
import os
import statistics
import time
from pathlib import Path

import numpy as np
import scipy.special

import treadle
from treadle import te
from treadle.cli import demo
from treadle.cli.matrix_market import read_matrix

random = np.random.default_rng(0)


def dense(size, symbolic=False):
    left, right = random.random((2, size, size), "float32")
    schedule, arguments = demo.dense_schedule(te.var("n") if symbolic else size)
    return schedule, arguments, [left, right], lambda: left @ right


def sparse(matrix, width):
    product = demo.sparse_product(matrix.astype("float32"), width)
    return product.schedule, product.arguments, product.inputs, lambda: product.left @ product.right


def in_vectors(stage):
    stage.vectorize(stage.split(stage.op.axis[-1], 16)[1])


def softmax(width):
    logits = te.placeholder((2048, width), name="logits")
    k = te.reduce_axis((0, width), name="k")
    top = te.compute((2048,), lambda i: te.max(logits[i, k], axis=k), name="top")
    weights = te.compute(logits.shape, lambda i, j: te.exp(logits[i, j] - top[i]), name="weights")
    mass = te.compute((2048,), lambda i: te.sum(weights[i, k], axis=k), name="mass")
    shares = te.compute(logits.shape, lambda i, j: weights[i, j] / mass[i], name="shares")

    s = te.create_schedule(shares.op)
    per_lane = [s.rfactor(each, s[each].split(k, 16)[1], 1) for each in (top, mass)]
    for each in per_lane:
        s[each].reorder(each.op.reduce_axis[0], each.op.axis[1])
        s[each].vectorize(each.op.axis[1])
    for each in (*per_lane, top, weights, mass):
        s[each].compute_at(s[shares], shares.op.axis[0])
    in_vectors(s[weights])
    in_vectors(s[shares])
    s[shares].parallel(shares.op.axis[0])
    x = random.standard_normal((2048, width), "float32")
    return s, [logits, shares], [x], lambda: scipy.special.softmax(x, axis=1)


def blur(side):
    image = te.placeholder((side + 2, side + 2), name="image")
    rows = te.compute((side + 2, side), lambda i, j: sum(image[i, j + d] for d in range(3)), "rows")
    both = te.compute((side, side), lambda i, j: sum(rows[i + d, j] for d in range(3)), "both")

    s = te.create_schedule(both.op)
    strip = s[both].split(both.op.axis[0], 16)[0]
    s[both].parallel(strip)
    s[rows].compute_at(s[both], strip)
    in_vectors(s[rows])
    in_vectors(s[both])
    x = random.random((side + 2, side + 2), "float32")

    def with_numpy():
        summed = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
        return summed[:-2] + summed[1:-1] + summed[2:]

    return s, [image, both], [x], with_numpy


def best_time(call):
    time.sleep(0.3)  # Lets the other library's threads stop spinning.
    best, deadline = np.inf, time.perf_counter() + 0.7
    while (start := time.perf_counter()) < deadline:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def measure(schedule, arguments, inputs, library):
    start = time.perf_counter()
    kernel = treadle.build(schedule, arguments)
    build_time, expected = time.perf_counter() - start, library()
    arrays = [treadle.nd.array(each) for each in (*inputs, expected * np.nan)]
    kernel(*arrays)
    np.testing.assert_allclose(arrays[-1].numpy(), expected, atol=1e-5 * abs(expected).max())
    ours, theirs = best_time(lambda: kernel(*arrays)), best_time(library)
    return build_time * 1e3, ours * 1e3, theirs * 1e3, theirs / ours


def parse_work(description, runs):
    """A function that declares each piece of work, by its name, and the number of runs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("matrices", nargs="*", help="Matrix Market files; else one is generated")
    parser.add_argument("--runs", type=int, default=runs)
    options = parser.parse_args()
    matrices = {Path(path).stem: read_matrix(path) for path in options.matrices}

    work = {f"matmul {size}": functools.partial(dense, size) for size in (1008, 1009)}
    work["matmul 1009, symbolic"] = functools.partial(dense, 1009, symbolic=True)
    for name, matrix in (matrices or {"generated": demo.generate_matrix()}).items():
        work |= {f"spmm {name} x {w}": functools.partial(sparse, matrix, w) for w in (128, 127)}
    for declare in (softmax, blur):
        work |= {f"{declare.__name__} {n}": functools.partial(declare, n) for n in (1024, 1021)}
    return work, options.runs


def main():
    os.environ["TREADLE_CACHE"] = "0"  # The times include compiling.
    work, count = parse_work(__doc__, runs=5)
    runs = [[measure(*declare()) for declare in work.values()] for _ in range(count)]
    print(f"{'':26}{'build ms':>10}{'Treadle ms':>12}{'library ms':>12}{'speed-up':>10}  range")
    for name, results in zip(work, zip(*runs, strict=True), strict=True):
        build, ours, theirs, ratio = map(statistics.median, zip(*results, strict=True))
        ratios = [each[-1] for each in results]
        figures = f"{build:10.0f}{ours:12.2f}{theirs:12.2f}{ratio:10.2f}"
        print(f"{name:26}{figures}  {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
