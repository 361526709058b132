"""The same work in Halide, scheduled by hand and compiled for each shape.

Halide lists dimensions innermost first. Each function gives a call that returns a new array.
"""

import halide as hl
import numpy as np

LANES = hl.get_host_target().natural_vector_size(hl.Float(32))
GUARD = hl.TailStrategy.GuardWithIf
x, y, c, xo, yo, xi, yi, u = (hl.Var(name) for name in ("x", "y", "c", "xo", "yo", "xi", "yi", "u"))


def compiled(out, shape):
    for var, size in zip(out.args(), reversed(shape), strict=True):
        out.bound(var, 0, size)
    pipeline = out.compile_to_callable([])

    def call():
        result = np.empty(shape, "float32")
        pipeline(result)
        return result

    return call


def _tiled(out, total, k, panel, width, outer):
    """Register tiles of six rows, with the right operand packed into panels."""
    out.tile(x, y, xo, yo, xi, yi, width, 6).reorder(xi, yi, yo, xo).vectorize(xi).unroll(yi)
    out.parallel(outer)
    total.compute_at(out, yo).vectorize(x).unroll(y)
    total.update().reorder(x, y, *k).vectorize(x).unroll(y)
    panel.compute_at(out, xo).vectorize(x)


def matmul(left, right):
    a, b, k = hl.Buffer(left), hl.Buffer(right), hl.RDom([(0, left.shape[1])])
    panel, total, out = hl.Func("panel"), hl.Func("total"), hl.Func("out")
    panel[x, y] = b[x, y]
    total[x, y] = hl.f32(0)
    total[x, y] += a[k.x, y] * panel[x, k.x]
    out[x, y] = total[x, y]
    _tiled(out, total, [k.x], panel, 2 * LANES, xo)
    return compiled(out, (left.shape[0], right.shape[1]))


def conv2d(images, weights, stride):
    (_, channels, side, _), (filters, _, taps, _) = images.shape, weights.shape
    size, w = (side - 1) // stride + 1, hl.Buffer(weights.reshape(filters, -1))
    image = hl.BoundaryConditions.constant_exterior(hl.Buffer(images[0]), 0.0)
    panel, total, out = hl.Func("panel"), hl.Func("total"), hl.Func("out")
    k, pad = hl.RDom([(0, channels * taps * taps)]), taps // 2
    if taps == stride == 1:
        panel[x, y] = hl.Buffer(images.reshape(channels, -1))[x, y]
    else:
        column, row = x % size * stride + y % taps, x / size * stride + y / taps % taps
        panel[x, y] = image[column - pad, row - pad, y / (taps * taps)]
    total[x, y] = hl.f32(0)
    total[x, y] += w[k.x, y] * panel[x, k.x]
    out[x, y] = total[x, y]
    _tiled(out, total, [k.x], panel, 2 * LANES, xo)
    call = compiled(out, (filters, size * size))
    return lambda: call().reshape(1, filters, size, size)


def _row_reduction(term, length, out, is_max=False):
    """A reduction of each row, in several vectors of partial results."""
    total, k = hl.Func("total"), hl.RDom([(0, length)])
    total[y] = hl.f32(-np.inf if is_max else 0)
    total[y] = hl.max(total[y], term(k.x)) if is_max else total[y] + term(k.x)
    outer, inner = hl.RVar("outer"), hl.RVar("inner")
    partial = total.update().split(k.x, outer, inner, 4 * LANES, GUARD).rfactor(inner, u)
    partial.compute_at(out, y).vectorize(u).update().reorder(u, outer).vectorize(u)
    total.compute_at(out, y)
    return total


def softmax(values):
    data, length = hl.Buffer(values), values.shape[1]
    power, out = hl.Func("power"), hl.Func("out")
    peak = _row_reduction(lambda k: data[k, y], length, out, is_max=True)
    power[x, y] = hl.exp(data[x, y] - peak[y])
    total = _row_reduction(lambda k: power[k, y], length, out)
    out[x, y] = power[x, y] * (1 / total[y])
    power.compute_at(out, y).vectorize(x, 2 * LANES)
    out.vectorize(x, 2 * LANES).parallel(y)
    return compiled(out, values.shape)


def layer_norm(values, weight, bias):
    data, length, out = hl.Buffer(values), values.shape[1], hl.Func("out")
    total = _row_reduction(lambda k: data[k, y], length, out)
    mean = total[y] / length
    squares = _row_reduction(lambda k: (data[k, y] - mean) * (data[k, y] - mean), length, out)
    scale = 1 / hl.sqrt(squares[y] / length + hl.f32(1e-5))
    out[x, y] = (data[x, y] - mean) * scale * hl.Buffer(weight)[x] + hl.Buffer(bias)[x]
    out.vectorize(x, 2 * LANES).parallel(y)
    return compiled(out, values.shape)


def _within(index, count):
    return hl.unsafe_promise_clamped(index, 0, count - 1)


def spmm(matrix, features):
    starts, columns, values, data = map(
        hl.Buffer, (matrix.indptr, matrix.indices, matrix.data, features)
    )
    (count, width), total, out = features.shape, hl.Func("total"), hl.Func("out")
    k = hl.RDom([(0, int(np.diff(matrix.indptr).max()))])
    k.where(k.x < starts[y + 1] - starts[y])
    entry = _within(starts[y] + k.x, matrix.nnz)
    total[x, y] = hl.f32(0)
    total[x, y] += values[entry] * data[x, _within(columns[entry], count)]
    out[x, y] = total[x, y]
    out.tile(x, y, xo, yo, xi, yi, min(width, 8 * LANES), 32).reorder(xi, xo, yi, yo)
    out.vectorize(xi).parallel(yo)
    total.compute_at(out, xo).vectorize(x).update().reorder(x, k.x).vectorize(x)
    return compiled(out, (matrix.shape[0], width))


def sddmm(matrix, left, right):
    """It is given the row of each entry, which it cannot find from the starts."""
    rows, columns, values, a, b = map(
        hl.Buffer, (matrix.tocoo().row, matrix.indices, matrix.data, left, right)
    )
    width, total, out = left.shape[1], hl.Func("total"), hl.Func("out")
    k, outer, inner = hl.RDom([(0, width)]), hl.RVar("outer"), hl.RVar("inner")
    total[y] = hl.f32(0)
    total[y] += a[k.x, _within(rows[y], len(left))] * b[k.x, _within(columns[y], len(right))]
    out[y] = values[y] * total[y]
    out.split(y, yo, yi, 1024).parallel(yo)
    partial = total.update().split(k.x, outer, inner, 2 * LANES, GUARD).rfactor(inner, u)
    partial.compute_at(out, yi).vectorize(u).update().reorder(u, outer).vectorize(u).unroll(outer)
    total.compute_at(out, yi).update().atomic().vectorize(inner)
    return compiled(out, (matrix.nnz,))


def blur(image):
    data, rows, out = hl.Buffer(image), hl.Func("rows"), hl.Func("out")
    rows[x, y] = data[x, y] + data[x + 1, y] + data[x + 2, y]
    out[x, y] = rows[x, y] + rows[x, y + 1] + rows[x, y + 2]
    out.split(y, yo, yi, 16).parallel(yo).vectorize(x, 16)
    rows.compute_at(out, yo).vectorize(x, 16)
    return compiled(out, tuple(side - 2 for side in image.shape))
