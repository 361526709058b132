"""Tiled GPU matrix products on the simulator, with all its checks, beside NumPy's product.

    python benchmarks/simulator.py [--size 1024]

Each simulated figure is one first call, so it includes compiling the kernel for the simulator.
"""

import argparse
import functools
import os

import numpy as np
from operators.timing import seconds

import treadle
from treadle import te
from treadle.autoscheduler.gpu.threads import bind


def tiled_product(size, threads, per_thread, depth):
    """A block has `threads` squared threads, and each sums `per_thread` squared outputs."""
    a, b = (te.placeholder((size, size), name=name) for name in "ab")
    k = te.reduce_axis((0, size), name="k")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")

    s = te.create_schedule(c.op)
    tiles = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    fragments = [s.cache_read(each, "local", [c]) for each in tiles if per_thread > 1]
    sums = s.cache_write(c, "local")

    by, bx, rows, columns = s[c].tile(*c.op.axis, threads * per_thread, threads * per_thread)
    ty, tx, _, _ = s[c].tile(rows, columns, per_thread, per_thread)
    bind(s[c], block_y=by, block_x=bx, thread_y=ty, thread_x=tx)
    s[sums].compute_at(s[c], tx)
    chunk, inner = s[sums].split(s[sums].op.reduce_axis[0], depth)
    s[sums].reorder(chunk, inner, *s[sums].op.axis)
    for fragment in fragments:
        s[fragment].compute_at(s[sums], inner)
    for tile in tiles:
        s[tile].compute_at(s[sums], chunk)
        rest, tx = s[tile].split(s[tile].fuse(*tile.op.axis), threads)
        bind(s[tile], thread_y=s[tile].split(rest, threads)[1], thread_x=tx)
    return s, [a, b, c]


PRODUCTS = {
    "16 x 16 shared tiles": functools.partial(tiled_product, threads=16, per_thread=1, depth=16),
    "32 x 32 shared tiles": functools.partial(tiled_product, threads=32, per_thread=1, depth=32),
    "8 x 8 register tiles": functools.partial(tiled_product, threads=16, per_thread=8, depth=8),
}


def main():
    os.environ["TREADLE_CACHE"] = "0"  # The times include compiling.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    size = parser.parse_args().size
    left, right = np.random.default_rng(0).random((2, size, size), "float32")
    expected = left @ right

    print(f"{f'{size} cubed':24}{'simulator s':>12}{'NumPy ms':>10}{'ratio':>8}")
    for name, declare in PRODUCTS.items():
        kernel = treadle.build(*declare(size), "cuda")
        arrays = [treadle.nd.array(x, treadle.simulator()) for x in (left, right, left * np.nan)]
        ours = seconds(kernel, *arrays)
        np.testing.assert_allclose(arrays[-1].numpy(), expected, rtol=1e-4)
        theirs = min(seconds(np.matmul, left, right) for _ in range(10))
        print(f"{name:24}{ours:12.1f}{theirs * 1e3:10.1f}{ours / theirs:8.0f}")


if __name__ == "__main__":
    main()
