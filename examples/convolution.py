"""A padded 3 x 3 convolution with a ReLU, whose padding is never stored."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import treadle
from treadle import te

channels, filters, height, width = 8, 12, 29, 37
image = te.placeholder((channels, height, width), name="image")
weights = te.placeholder((filters, channels, 3, 3), name="weights")


def pad(c, y, x):
    is_inside = te.all(y >= 1, y <= height, x >= 1, x <= width)
    return te.if_then_else(is_inside, image[c, y - 1, x - 1], 0.0)


padded = te.compute((channels, height + 2, width + 2), pad, name="padded")
c = te.reduce_axis((0, channels), name="c")
dy, dx = te.reduce_axis((0, 3), name="dy"), te.reduce_axis((0, 3), name="dx")
sums = te.compute(
    (filters, height, width),
    lambda f, y, x: te.sum(padded[c, y + dy, x + dx] * weights[f, c, dy, dx], axis=[c, dy, dx]),
    name="sums",
)
out = te.compute(sums.shape, lambda f, y, x: te.max(sums[f, y, x], 0), name="out")

s = te.create_schedule(out.op)
s[padded].compute_inline()
f, y, x = out.op.axis
x_outer, x_inner = s[out].split(x, factor=8)
s[out].parallel(f)
s[out].vectorize(x_inner)
s[sums].compute_at(s[out], x_outer)
s[sums].reorder(c, dy, dx, sums.op.axis[2])
s[sums].vectorize(sums.op.axis[2])
convolve = treadle.build(s, [image, weights, out], name="convolve")

rng = np.random.default_rng(0)
pixels = rng.standard_normal((channels, height, width), "float32")
taps = rng.standard_normal((filters, channels, 3, 3), "float32")
result = np.full((filters, height, width), np.nan, "float32")
convolve(pixels, taps, result)
windows = sliding_window_view(np.pad(pixels, [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2))
np.testing.assert_allclose(result, np.einsum("cyxij,fcij->fyx", windows, taps).clip(0), atol=1e-4)
print("The convolution matches NumPy's.")
