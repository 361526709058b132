"""Formulas as users write them, each with the PyTorch code that computes the same."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from treadle import oplib, te


def case(*inputs, twin):
    """An input is the shape of a normal float32 array, or a function that makes an array."""

    def mark(formula):
        formula.inputs, formula.torch = inputs, twin
        return formula

    return mark


def over(extent, name="k"):
    return te.reduce_axis((0, extent), name)


def framed(x, by, value=0.0):
    """`x` with a border around its last two dimensions."""
    *outer, height, width = x.shape

    def element(*at):
        *rest, i, j = at
        inside = te.all(i >= by, i < height + by, j >= by, j < width + by)
        return te.if_then_else(inside, x[(*rest, i - by, j - by)], value)

    return te.compute((*outer, height + 2 * by, width + 2 * by), element, name="framed")


def convolved(x, w, stride=1):
    taps = int(w.shape[2])
    image = framed(x, taps // 2) if taps > 1 else x
    c, r, s = over(x.shape[1], "c"), over(taps, "r"), over(taps, "s")
    sides = [(n - taps) // stride + 1 for n in image.shape[2:]]

    def element(n, o, i, j):
        return te.sum(image[n, c, i * stride + r, j * stride + s] * w[o, c, r, s], axis=[c, r, s])

    return te.compute((x.shape[0], w.shape[0], *sides), element, name="convolved")


def softmax_along(x, axis):
    power = te.exp(x - te.max(x, axis=axis, keepdims=True))
    return power / te.sum(power, axis=axis, keepdims=True)


def normalised(x, axis, count):
    gap = x - te.sum(x, axis=axis, keepdims=True) / count
    return gap * te.rsqrt(te.sum(gap * gap, axis=axis, keepdims=True) / count + 1e-5)


# Products


@case((1024, 1024), (1024, 1024), twin=torch.matmul)
def square_product(a, b):
    return a @ b


@case((1009, 1009), (1009, 1009), twin=torch.matmul)
def prime_product(a, b):
    return a @ b


@case((384, 768), (3072, 768), (3072,), twin=lambda *given: F.gelu(F.linear(*given)))
def linear_gelu(x, weight, bias):
    z = x @ weight.T + bias
    return z * (1 + te.erf(z / math.sqrt(2))) / 2


@case((4096, 4096), (4096,), twin=torch.matmul)
def matrix_times_vector(a, x):
    return a @ x


@case((20000, 24), (50, 24), twin=lambda x, c: (x[:, None] - c).square().sum(2).amin(1))
def nearest_centre(points, centres):
    return te.min(te.sum((points[:, None] - centres) ** 2, axis=2), axis=1)


@case((24, 197, 64), (24, 197, 64), twin=lambda q, k: q @ k.mT)
def batched_scores(q, k):
    return te.einsum("hid,hjd->hij", q, k)


@case((4000, 300), (4000, 300), twin=lambda a, b: a.T @ b)
def tall_gram(a, b):
    return a.T @ b


@case((3000,), (3000, 5000), twin=torch.matmul)
def row_times_matrix(x, w):
    return x @ w


@case((12, 2048), (4096, 2048), twin=F.linear)
def few_rows_linear(x, w):
    return x @ w.T


@case((16, 2048), (2048, 4096), twin=torch.matmul)
def few_rows_product(x, w):
    return x @ w


@case((600, 256), (256, 1024), (1024, 256), twin=lambda x, a, b: x + (x @ a).relu() @ b)
def residual_mlp(x, up, down):
    return x + te.max(x @ up, 0) @ down


@case(*[lambda: torch.randn(700, 700, dtype=torch.float64)] * 2, twin=torch.matmul)
def double_product(a, b):
    return a @ b


@case((300, 300), (300, 300), twin=lambda a, b: (a[:, :, None] + b).amin(1))
def shortest_paths(a, b):
    k = over(a.shape[1])
    return te.compute(a.shape, lambda i, j: te.min(a[i, k] + b[k, j], axis=k))


@case((20000, 8, 8), (20000, 8, 8), twin=torch.matmul)
def tiny_products(a, b):
    return a @ b


@case((2048, 128), (1000, 128), twin=lambda x, w: F.linear(x, w).log_softmax(-1))
def classifier(x, w):
    z = x @ w.T
    z = z - te.max(z, axis=1, keepdims=True)
    return z - te.log(te.sum(te.exp(z), axis=1, keepdims=True))


# Convolutions and pooling


@case((2, 64, 56, 56), (64, 64, 3, 3), twin=lambda x, w: F.conv2d(x, w, padding=1).relu())
def conv_relu(x, w):
    return te.max(convolved(x, w), 0)


@case((4, 96, 56, 56), (96, 1, 7, 7), twin=lambda x, w: F.conv2d(x, w, padding=3, groups=96))
def depthwise_conv(x, w):
    return oplib.conv2d(x, w, padding=3, groups=96)


@case((4, 64, 112, 112), twin=lambda x: F.max_pool2d(x, 3, 2, 1))
def max_pool(x):
    return oplib.max_pool2d(x, 3, 2, 1)


@case((4, 256, 28, 28), (128, 256, 1, 1), twin=F.conv2d)
def pointwise_conv(x, w):
    return convolved(x, w)


@case((1, 256, 14, 14), (256, 256, 3, 3), twin=lambda x, w: F.conv2d(x, w, padding=1))
def deep_conv(x, w):
    return convolved(x, w)


@case((2, 3, 224, 224), (64, 3, 7, 7), twin=lambda x, w: F.conv2d(x, w, stride=2, padding=3))
def stem_conv(x, w):
    return convolved(x, w, 2)


@case((4, 64, 2000), (96, 64, 5), twin=F.conv1d)
def audio_conv(x, w):
    c, t = over(x.shape[1], "c"), over(w.shape[2], "t")
    shape = x.shape[0], w.shape[0], x.shape[2] - w.shape[2] + 1
    return te.compute(shape, lambda n, o, i: te.sum(x[n, c, i + t] * w[o, c, t], axis=[c, t]))


@case((8, 48, 96, 96), twin=lambda x: F.avg_pool2d(x, 2))
def average_pool(x):
    r, s, shape = over(2, "r"), over(2, "s"), (*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2)
    return te.compute(
        shape, lambda n, c, i, j: te.sum(x[n, c, 2 * i + r, 2 * j + s], axis=[r, s]) / 4
    )


@case((64, 1024, 7, 7), twin=lambda x: x.mean((2, 3)))
def global_pool(x):
    return te.sum(x, axis=(2, 3)) / (x.shape[2] * x.shape[3])


@case((2, 32, 100, 100), twin=lambda x: F.interpolate(x, scale_factor=2))
def upsample(x):
    shape = (*x.shape[:2], 2 * x.shape[2], 2 * x.shape[3])
    return te.compute(shape, lambda n, c, i, j: x[n, c, i // 2, j // 2])


# Rows and reductions


@case((2048, 1021), twin=lambda x: x.softmax(1))
def softmax(x):
    return softmax_along(x, 1)


@case((2048, 1024), (1024,), twin=lambda x, w: F.rms_norm(x, w.shape, w, 1e-6))
def rms_norm(x, weight):
    return x * weight * te.rsqrt(te.sum(x * x, axis=1, keepdims=True) / x.shape[1] + 1e-6)


@case((512, 8191), lambda: torch.randint(8191, (512,)), twin=nn.CrossEntropyLoss(reduction="none"))
def cross_entropy(x, labels):
    top = te.max(x, axis=1)
    total = te.sum(te.exp(x - top[:, None]), axis=1)
    return te.log(total) + top - te.compute(top.shape, lambda i: x[i, labels[i]])


@case((4096, 1000), twin=lambda x: x.var(0, correction=0))
def column_variance(x):
    return te.sum((x - te.sum(x, axis=0) / x.shape[0]) ** 2, axis=0) / x.shape[0]


@case((4_000_037,), (4_000_037,), twin=lambda a, b: (a - b).square().sum())
def squared_error(a, b):
    return te.sum((a - b) ** 2)


@case((4096, 768), (768,), (768,), twin=lambda x, w, b: F.layer_norm(x, w.shape, w, b))
def layer_norm(x, weight, bias):
    return normalised(x, 1, x.shape[1]) * weight + bias


@case((16, 64, 48, 48), twin=lambda x: F.batch_norm(x, None, None, training=True))
def batch_norm(x):
    return normalised(x, (0, 2, 3), x.shape[0] * x.shape[2] * x.shape[3])


@case((8, 21, 128, 128), twin=lambda x: x.softmax(1))
def channel_softmax(x):
    return softmax_along(x, 1)


@case((100_000, 10), twin=lambda x: x.softmax(1))
def short_softmax(x):
    return softmax_along(x, 1)


@case((3000, 1500), twin=lambda x: x.logsumexp(0))
def column_logsumexp(x):
    top = te.max(x, axis=0)
    return top + te.log(te.sum(te.exp(x - top), axis=0))


@case((1000, 4000), twin=lambda x: x.argmax(1))
def row_argmax(x):
    return te.argmax(x, axis=1).astype("int64")


@case((8000, 384), (8000, 384), twin=F.cosine_similarity)
def cosine_similarity(a, b):
    return te.sum(a * b, axis=1) * te.rsqrt(te.sum(a * a, axis=1) * te.sum(b * b, axis=1))


@case((1500, 2100), twin=lambda x: x.abs().amax())
def largest_magnitude(x):
    return te.max(abs(x))


def torch_forces(p):
    gap = p[None] - p[:, None]
    return (gap * ((gap * gap).sum(-1, keepdim=True) + 0.1) ** -1.5).sum(1)


@case((1500, 3), twin=torch_forces)
def gravity(p):
    j, d = over(p.shape[0], "j"), over(3, "d")

    def element(i, c):
        squared = te.sum((p[j, d] - p[i, d]) ** 2, axis=d) + 0.1
        return te.sum((p[j, c] - p[i, c]) / (squared * te.sqrt(squared)), axis=j)

    return te.compute(p.shape, element)


# Elementwise and layout


@case((1024, 2816), (1024, 2816), twin=lambda a, b: F.silu(a) * b)
def swiglu(gate, value):
    return gate * te.sigmoid(gate) * value


@case((2003, 1021), (1021, 2003), twin=lambda a, b: a + b.T)
def add_transposed(a, b):
    return a + b.T


@case(
    (50000, 96),
    lambda: torch.randint(50000, (4096, 20)),
    twin=lambda table, ids: F.embedding_bag(ids, table, mode="sum"),
)
def embedding_bag(table, ids):
    return te.sum(oplib.take(table, ids, axis=0), axis=1)


@case((2048, 1536), (1536,), twin=lambda x, b: F.gelu(x + b, approximate="tanh"))
def bias_gelu(x, bias):
    z = x + bias
    return 0.5 * z * (1 + te.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))


def torch_rotary(x, angle):
    first, second = x.chunk(2, -1)
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@case((32, 1024, 64), (1024, 32), twin=torch_rotary)
def rotary(x, angle):
    half, cos, sin = angle.shape[1], te.cos(angle), te.sin(angle)

    def element(h, t, d):
        first = x[h, t, d] * cos[t, d] - x[h, t, d + half] * sin[t, d]
        second = x[h, t, d] * cos[t, d - half] + x[h, t, d - half] * sin[t, d - half]
        return te.if_then_else(d < half, first, second)

    return te.compute(x.shape, element)


@case((8, 96, 56, 56), twin=lambda x: x.permute(0, 2, 3, 1).contiguous())
def channels_last(x):
    return te.einsum("nchw->nhwc", x)


@case((1080, 1920, 3), (3,), twin=torch.matmul)
def grey(image, weights):
    return image @ weights


@case((30000, 256), lambda: torch.randint(30000, (8192,)), twin=lambda t, i: t[i] * 16)
def embedding(table, ids):
    return te.compute((ids.shape[0], table.shape[1]), lambda i, j: table[ids[i], j] * 16)


# Stencils


def blurred(x):
    down = (x[..., :-4, :] + x[..., 4:, :]) + 4 * (x[..., 1:-3, :] + x[..., 3:-1, :])
    down = down + 6 * x[..., 2:-2, :]
    across = (down[..., :-4] + down[..., 4:]) + 4 * (down[..., 1:-3] + down[..., 3:-1])
    return (across + 6 * down[..., 2:-2]) / 256


def sharpened(x):
    return 2 * x[..., 2:-2, 2:-2] - blurred(x)


@case((3, 1080, 1920), twin=sharpened)
def unsharp_mask(x):
    return sharpened(x)


def harris(x):
    def box(t):
        down = t[:-2] + t[1:-1] + t[2:]
        return down[:, :-2] + down[:, 1:-1] + down[:, 2:]

    across, down = x[1:-1, 2:] - x[1:-1, :-2], x[2:, 1:-1] - x[:-2, 1:-1]
    a, b, c = box(across * across), box(across * down), box(down * down)
    return a * c - b * b - 0.04 * (a + c) * (a + c)


@case((1536, 2560), twin=harris)
def corners(x):
    return harris(x)


def diffused(u):
    for _ in range(4):
        u = (u[:-2, 1:-1] + u[1:-1, :-2] + u[1:-1, 1:-1] + u[1:-1, 2:] + u[2:, 1:-1]) * 0.2
    return u


@case(lambda: torch.randn(1500, 1500, dtype=torch.float64), twin=diffused)
def diffusion(u):
    return diffused(u)


def laplacian(u):
    inner = u[1:-1, 1:-1, 1:-1]
    sides = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1] + u[1:-1, :-2, 1:-1] + u[1:-1, 2:, 1:-1]
    return inner + 0.1 * (sides + u[1:-1, 1:-1, :-2] + u[1:-1, 1:-1, 2:] - 6 * inner)


@case((130, 160, 200), twin=lambda u: laplacian(laplacian(u)))
def heat_3d(u):
    return laplacian(laplacian(u))


@case((1200, 1600), (9, 9), twin=lambda x, w: F.conv2d(x[None, None], w[None, None])[0, 0])
def image_filter(x, w):
    r, s = over(w.shape[0], "r"), over(w.shape[1], "s")
    shape = x.shape[0] - w.shape[0] + 1, x.shape[1] - w.shape[1] + 1
    return te.compute(shape, lambda i, j: te.sum(x[i + r, j + s] * w[r, s], axis=[r, s]))


@case((2000, 1024), twin=lambda x: x.cumsum(0))
def running_sum(x):
    state = te.placeholder(x.shape, x.dtype)
    first = te.compute((1, x.shape[1]), lambda _, j: x[0, j])
    return te.scan(first, te.compute(x.shape, lambda t, j: state[t - 1, j] + x[t, j]), state)
