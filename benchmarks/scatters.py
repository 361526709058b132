"""Scatters and gradients, against PyTorch and parallel Numba. Each result is checked first.

python benchmarks/scatters.py --graph pubmed.mtx
"""

import argparse
import os
import runpy
import statistics
from pathlib import Path

import numba
import numpy as np
import torch
from operators.timing import in_turn

import treadle
from treadle import te

NETWORK = Path(__file__).parents[1] / "examples" / "graph_network.py"


def trained(function, leaves, head):
    """A call of the forward and the backward pass."""

    def call():
        result = function(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, head)

    return call


def attention(options):
    network = runpy.run_path(str(NETWORK))
    graph = network["graph_of"](links := network["read_links"](options.graph))
    scores = torch.randn(links.nnz, options.heads, requires_grad=True)
    values = torch.randn(links.shape[0], options.heads, options.width, requires_grad=True)
    head = torch.randn_like(values)
    return {
        name: trained(lambda *given, f=network[key]: f(graph, *given), (scores, values), head)
        for name, key in {"Treadle": "attend", "PyTorch": "torch_attend"}.items()
    }


@treadle.jit
def counts_of(image):
    return te.scatter((256,), image.shape, lambda y, x: (image[y, x], 1))


@numba.njit(parallel=True)
def numba_counts_of(image, threads):
    counts, rows = np.zeros((threads, 256), np.int32), len(image)
    for part in numba.prange(threads):
        own = counts[part]
        for y in range(part * rows // threads, (part + 1) * rows // threads):
            for x in range(image.shape[1]):
                own[image[y, x]] += 1
    return counts.sum(0)


def histogram(options):
    image = np.random.default_rng(0).integers(256, size=(1080, 1920), dtype="uint8")
    return {
        "Treadle": lambda: [counts_of(image)],
        "Numba": lambda: [numba_counts_of(image, options.threads)],
    }


@treadle.jit
def moved_centres(points, centres):
    d = te.reduce_axis((0, points.shape[1]))

    def distance(i, c):
        gap = points[i, d] - centres[c, d]
        return te.sum(gap * gap, axis=d)

    nearest = te.argmin(te.compute((points.shape[0], centres.shape[0]), distance), axis=1)
    totals = te.scatter(centres.shape, points.shape, lambda i, j: ((nearest[i], j), points[i, j]))
    counts = te.scatter(centres.shape[:1], nearest.shape, lambda i: (nearest[i], 1))
    return totals / te.max(counts, 1)[:, None]


@numba.njit(parallel=True, fastmath={"reassoc", "contract"})
def numba_moved_centres(points, centres, threads):
    count, (clusters, width) = len(points), centres.shape
    totals = np.zeros((threads, clusters, width), np.float32)
    counts = np.zeros((threads, clusters), np.int32)
    for part in numba.prange(threads):
        for i in range(part * count // threads, (part + 1) * count // threads):
            nearest, least = 0, np.float32(np.inf)
            for c in range(clusters):
                distance = np.float32(0)
                for d in range(width):
                    gap = points[i, d] - centres[c, d]
                    distance += gap * gap
                if distance < least:
                    nearest, least = c, distance
            counts[part, nearest] += 1
            for d in range(width):
                totals[part, nearest, d] += points[i, d]
    return totals.sum(0) / np.maximum(counts.sum(0), 1).reshape(clusters, 1)


def k_means(options):
    # Whole numbers make the distances exact, so that both choose the same centres.
    points = np.random.default_rng(0).integers(-99, 100, (200_000, 16)).astype("float32")
    centres = points[:32].copy()
    return {
        "Treadle": lambda: [moved_centres(points, centres)],
        "Numba": lambda: [numba_moved_centres(points, centres, options.threads)],
    }


@treadle.jit
def normalized(x, weight):
    return x * te.rsqrt(te.sum(x * x, axis=1, keepdims=True) / x.shape[1] + 1e-6) * weight


def rms_norm(_):
    leaves = torch.randn(8, 1024, requires_grad=True), torch.randn(1024, requires_grad=True)
    head = torch.randn(8, 1024)
    return {
        "Treadle": trained(normalized, leaves, head),
        "PyTorch": trained(lambda x, w: torch.rms_norm(x, [1024], w, 1e-6), leaves, head),
    }


WORK = {each.__name__: each for each in (attention, histogram, k_means, rms_norm)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--graph", help="a Matrix Market file, for attention")
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--width", type=int, default=8, help="the features of each head")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if "attention" in options.only and options.graph is None:
        parser.error("attention needs --graph; or choose other work with --only")
    os.environ["TREADLE_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    numba.set_num_threads(options.threads)
    torch.manual_seed(0)
    print("| Work | Treadle, ms | Against | Its ms | Ratio |\n|---|---|---|---|---|")
    for name in options.only:
        calls = WORK[name](options)
        for found, expected in zip(*(call() for call in calls.values()), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4, err_msg=name)
        ours, theirs = map(statistics.median, in_turn(calls, options.rounds).values())
        cells = name, f"{ours * 1e3:.3f}", list(calls)[1], f"{theirs * 1e3:.3f}"
        print(f"| {' | '.join(cells)} | {theirs / ours:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
