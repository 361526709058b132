"""Random variants of attention, with masks, biases and odd values, and their gradients."""

import math

import numpy as np

import treadle
from treadle import oplib, te


def _mask(rng, rows, keys, lengths):
    offset, window = int(rng.choice([0, keys - rows, -3])), int(rng.integers(1, 40))
    return rng.choice(
        [
            lambda h, i, j: j <= i + offset,
            lambda h, i, j: (j <= i + offset) & (i - j < window),
            lambda h, i, j: te.abs(i - j) <= window,
            lambda h, i, j: j < lengths[h],
            lambda h, i, j: te.all(i >= j, j < lengths[h]),
            lambda h, i, j: 2 * j > i,
            lambda h, i, j: j // 8 <= i // 8,
            lambda h, i, j: (i - j < window) & (j <= i) | (j < 2),
            lambda h, i, j: j >= 0,
        ]
    )


def _softmax(rng, x):
    if rng.random() < 0.4:
        return oplib.softmax(x)
    j, k = (te.reduce_axis((0, x.shape[2])) for _ in range(2))
    top = te.compute(x.shape[:2], lambda h, i: te.max(x[h, i, j], axis=j), "top")
    shift = rng.choice(
        [
            lambda h, i: top[h, i],
            lambda h, i: te.if_then_else(top[h, i] == -math.inf, 0, top[h, i]),
            lambda h, i: 0,
        ],
        p=[0.7, 0.15, 0.15],
    )
    power = te.compute(x.shape, lambda h, i, t: te.exp(x[h, i, t] - shift(h, i)), "power")
    total = te.compute(x.shape[:2], lambda h, i: te.sum(power[h, i, k], axis=k), "total")
    return te.compute(x.shape, lambda h, i, t: power[h, i, t] / total[h, i], "weights")


def declare(rng):
    """The inputs, their arrays, and the results."""
    group, shared = (int(each) for each in rng.choice([1, 1, 2, 3], 2))
    heads, dtype = group * shared, str(rng.choice(["float32"] * 3 + ["float64"]))
    rows, keys = (int(each) for each in rng.choice([9, 24, 37, 61, 130, 301], 2))
    keys = rows if rng.random() < 0.5 else keys
    width, depth = (int(each) for each in rng.choice([1, 5, 8, 19], 2))
    shapes = (heads, rows, width), (shared, keys, width), (shared, keys, depth), (heads, rows, keys)
    arrays = [rng.standard_normal(each).astype(dtype) for each in shapes]
    arrays.append(rng.integers(-1, keys + 2, heads).astype("int32"))
    n, m = (
        te.size_var(e) if rng.random() < 0.15 else size for e, size in (("n", rows), ("m", keys))
    )
    shapes = (heads, n, width), (shared, m, width), (shared, m, depth), (heads, n, m), (heads,)
    inputs = [te.placeholder(e, str(a.dtype)) for e, a in zip(shapes, arrays, strict=True)]
    q, k, v, bias, lengths = inputs
    d, t, keep = te.reduce_axis((0, width)), te.reduce_axis((0, m)), _mask(rng, rows, keys, lengths)
    dots = te.compute(bias.shape, lambda h, i, j: te.sum(q[h, i, d] * k[h // group, j, d], axis=d))
    change = rng.choice(
        [
            lambda h, i, j: dots[h, i, j] * 0.25,
            lambda h, i, j: dots[h, i, j] / 4 - (h + 1) * 0.01 * (i - j),
            lambda h, i, j: te.tanh(dots[h, i, j] / 3) * 3,
            lambda h, i, j: dots[h, i, j] + bias[h, i, j],
        ]
    )
    fill, style = te.const(rng.choice([-math.inf] * 4 + [-1e9]), dtype), rng.integers(8)
    if style < 2:
        added = te.compute(dots.shape, lambda *at: te.if_then_else(keep(*at), 0, fill), "mask")
        scores = te.compute(dots.shape, lambda *at: change(*at) + added[at], "scores")
    else:
        fill = 0 if style == 2 else fill
        scores = te.compute(dots.shape, lambda *at: te.if_then_else(keep(*at), change(*at), fill))
    weights = scores if style == 2 else _softmax(rng, scores)

    def element(h, i, c):
        if style == 3:
            own = te.reduce_axis((0, te.min(i + 1, m)))
            return te.sum(weights[h, i, own] * v[h // group, own, c], axis=own)
        where = keep(h, i, t) if style == 4 else None
        return te.sum(weights[h, i, t] * v[h // group, t, c], axis=t, where=where)

    if rng.random() < 0.25:
        out = te.compute((n, heads, depth), lambda i, h, c: element(h, i, c), "out")
    else:
        out = te.compute((heads, n, depth), element, "out")
    results = [out]
    if rng.random() < 0.35:
        inputs.append(te.placeholder(out.shape, dtype, "head"))
        sizes = [rows if each is n else int(each) for each in out.shape]
        arrays.append(rng.standard_normal(sizes).astype(dtype))
        results = te.gradient(out, [q, k, v], head=inputs[-1])
    if rng.random() < 0.4:
        spoiled = arrays[rng.choice([0, 1, 2, len(arrays) - 1 if len(results) > 1 else 2])]
        spoiled.flat[rng.integers(spoiled.size)] = rng.choice([np.nan, np.inf, -np.inf])
    sizes = {id(n): rows, id(m): keys}
    return inputs, arrays, results, [[sizes.get(id(e)) or int(e) for e in r.shape] for r in results]


def compare(seed, target="llvm", device=None):
    """Gives the schedule, after checking it against the unscheduled program."""
    inputs, arrays, results, shapes = declare(np.random.default_rng(seed))
    args, found = [*inputs, *results], []
    schedule, _ = treadle.autoschedule(args, target)
    for each, place in (schedule, device), (te.create_schedule([e.op for e in results]), None):
        outs = [np.full(shape, 12345, arrays[0].dtype) for shape in shapes]
        given = [treadle.nd.array(e, place or treadle.cpu()) for e in (*arrays, *outs)]
        treadle.build(each, args, target if place else "llvm")(*given)
        found.append([e.numpy() for e in given[len(arrays) :]])
    for own, wanted in zip(*found, strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        np.testing.assert_allclose(own, wanted, 0, scale * 300 * np.finfo(own.dtype).eps)
    return schedule
