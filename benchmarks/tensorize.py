"""A tensorized matrix product at a round size and at a prime one, timed in turn beside NumPy."""

import statistics
import time

import numpy as np
from operators.timing import seconds

import treadle
from treadle import intrinsics, te

SIZES = (1008, 1009)
ROUNDS = 15


def product(size: int, tail: str) -> treadle.runtime.Module:
    a, b = te.placeholder((size, size), name="a"), te.placeholder((size, size), name="b")
    k = te.reduce_axis((0, size), name="k")
    c = te.compute((size, size), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    s, tile = te.create_schedule(c.op), intrinsics.fma_tile()
    panel = s.cache_read(b, "local", [c])
    i_outer, j_outer, i, _ = s[c].tile(*c.op.axis, *tile.shape)
    s[c].reorder(j_outer, i_outer)
    s[c].parallel(j_outer)
    s[c].tensorize(i, tile, tail=tail)
    s[panel].compute_at(s[c], j_outer)
    s[panel].vectorize(panel.op.axis[1])
    return treadle.build(s, [a, b, c])


def best_seconds(call, *args) -> float:
    # NumPy's threads spin for a while after a product.
    time.sleep(0.15)
    return min(seconds(call, *args) for _ in range(3))


def main() -> None:
    rng, runs = np.random.default_rng(0), {}
    for size in SIZES:
        a, b = rng.random((2, size, size), "float32")
        runs["NumPy", size] = np.matmul, a, b, np.empty_like(a)
        for tail in ("loops", "pad"):
            kernel, arrays = product(size, tail), [treadle.nd.array(each) for each in (a, b, a)]
            kernel(*arrays)
            np.testing.assert_allclose(arrays[2].numpy(), a.astype(float) @ b, rtol=1e-4)
            runs[tail, size] = kernel, *arrays
    rates = {key: [] for key in runs}
    for _ in range(ROUNDS):
        for key, run in runs.items():
            rates[key].append(2e-9 * key[1] ** 3 / best_seconds(*run))
    print(f"{'GFLOP/s':8}{SIZES[0]:>8}{SIZES[1]:>8}   kept (range)")
    for name in ("loops", "pad", "NumPy"):
        even, odd = (rates[name, size] for size in SIZES)
        kept = [after / before for before, after in zip(even, odd, strict=True)]
        print(
            f"{name:8}{statistics.median(even):8.1f}{statistics.median(odd):8.1f}   "
            f"{statistics.median(kept):.0%} ({min(kept):.0%} to {max(kept):.0%})"
        )


if __name__ == "__main__":
    main()
