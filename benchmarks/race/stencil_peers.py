"""The stencil and image formulas in Halide, under its autoschedulers, and as Numba loops."""

import functools
import operator
import os
from pathlib import Path

import formulas
import halide as hl
import numba
import numpy as np

AUTOSCHEDULERS = "Adams2019", "Mullapudi2016"
for each in AUTOSCHEDULERS:
    hl.load_plugin(str(next(Path(hl.__file__).parent.rglob(f"*autoschedule_{each.lower()}*"))))
VARIABLES = [hl.Var(name) for name in "xyzw"]


def _number(value, kind):
    return hl.f64(value) if kind.bits() == 64 else hl.f32(value)


def _arithmetic(function, is_reflected=False):
    def method(self, other):
        value = other.value if isinstance(other, Sliced) else _number(other, self.value.type())
        pair = (value, self.value) if is_reflected else (self.value, value)
        return Sliced(function(*pair), self.shape)

    return method


class Sliced:
    """A Halide expression with NumPy's slices. Each one that is sliced becomes a Func."""

    def __init__(self, value, shape):
        self.value = hl.Expr(value) if isinstance(value, hl.FuncRef) else value
        self.shape, self.at = shape, VARIABLES[: len(shape)]

    @functools.cached_property
    def func(self):
        made = hl.Func()
        made[self.at] = self.value
        return made

    def __getitem__(self, given):
        parts = list(given) if isinstance(given, tuple) else [given]
        rest = [slice(None)] * (len(self.shape) - sum(each is not ... for each in parts))
        parts = rest + parts[1:] if parts[0] is ... else parts + rest
        spans = [range(size)[part] for size, part in zip(self.shape, parts, strict=True)]
        shifted = [var + span.start for var, span in zip(self.at, spans[::-1], strict=True)]
        return Sliced(self.func[shifted], [*map(len, spans)])

    __add__, __sub__ = _arithmetic(operator.add), _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__ = _arithmetic(operator.truediv)


def _filtered(image, weights):
    (x, y), (rows, columns) = image.at, weights.shape
    taps = hl.RDom([(0, columns), (0, rows)])
    total = hl.Func()
    total[x, y] = hl.f32(0)
    total[x, y] += image.func[x + taps.x, y + taps.y] * weights.func[taps.x, taps.y]
    return Sliced(total[x, y], [image.shape[0] - rows + 1, image.shape[1] - columns + 1])


def _halide(function, arrays, autoscheduler):
    buffers = [hl.Buffer(each) for each in arrays]
    parameters = [hl.ImageParam(each.type(), each.dimensions()) for each in buffers]
    for parameter, array in zip(parameters, arrays, strict=True):
        parameter.set_estimates([(0, size) for size in array.shape[::-1]])
    pairs = zip(parameters, arrays, strict=True)
    result = function(*(Sliced(e[VARIABLES[: a.ndim]], a.shape) for e, a in pairs))
    result.func.set_estimates([(0, size) for size in result.shape[::-1]])
    pipeline, target = hl.Pipeline(result.func), hl.get_host_target()
    options = {"parallelism": os.environ["HL_NUM_THREADS"]}
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, options))
    compiled = pipeline.compile_to_callable(parameters, target)

    def call():
        compiled(*buffers, out := np.empty(result.shape, arrays[0].dtype))
        return out

    return call


loops, f32 = numba.njit(parallel=True, fastmath=True), np.float32


@loops
def _corners(x):
    out = np.empty((x.shape[0] - 4, x.shape[1] - 4), x.dtype)
    for i in numba.prange(out.shape[0]):
        sums = np.empty((3, x.shape[1] - 2), x.dtype)
        for j in range(x.shape[1] - 2):
            a = b = c = f32(0)
            for r in range(3):
                across = x[i + r + 1, j + 2] - x[i + r + 1, j]
                down = x[i + r + 2, j + 1] - x[i + r, j + 1]
                a, b, c = a + across * across, b + across * down, c + down * down
            sums[0, j], sums[1, j], sums[2, j] = a, b, c
        for j in range(out.shape[1]):
            a = sums[0, j] + sums[0, j + 1] + sums[0, j + 2]
            b = sums[1, j] + sums[1, j + 1] + sums[1, j + 2]
            c = sums[2, j] + sums[2, j + 1] + sums[2, j + 2]
            out[i, j] = a * c - b * b - f32(0.04) * (a + c) * (a + c)
    return out


@loops
def _diffusion_step(u):
    out = np.empty((u.shape[0] - 2, u.shape[1] - 2), u.dtype)
    for i in numba.prange(out.shape[0]):
        for j in range(out.shape[1]):
            row = u[i + 1, j] + u[i + 1, j + 1] + u[i + 1, j + 2]
            out[i, j] = (u[i, j + 1] + row + u[i + 2, j + 1]) * 0.2
    return out


@loops
def _unsharp_mask(x):
    out = np.empty((x.shape[0], x.shape[1] - 4, x.shape[2] - 4), x.dtype)
    for c in range(x.shape[0]):
        for i in numba.prange(out.shape[1]):
            d, p = np.empty(x.shape[2], x.dtype), x[c]
            for j in range(x.shape[2]):
                near = p[i + 1, j] + p[i + 3, j]
                d[j] = p[i, j] + p[i + 4, j] + f32(4) * near + f32(6) * p[i + 2, j]
            for j in range(out.shape[2]):
                blur = d[j] + d[j + 4] + f32(4) * (d[j + 1] + d[j + 3]) + f32(6) * d[j + 2]
                out[c, i, j] = f32(2) * p[i + 2, j + 2] - blur / f32(256)
    return out


@loops
def _heat_step(u):
    out = np.empty((u.shape[0] - 2, u.shape[1] - 2, u.shape[2] - 2), u.dtype)
    for i in numba.prange(out.shape[0]):
        for j in range(out.shape[1]):
            for k in range(out.shape[2]):
                own, sides = u[i + 1, j + 1, k + 1], u[i, j + 1, k + 1] + u[i + 2, j + 1, k + 1]
                sides += u[i + 1, j, k + 1] + u[i + 1, j + 2, k + 1]
                sides += u[i + 1, j + 1, k] + u[i + 1, j + 1, k + 2]
                out[i, j, k] = own + f32(0.1) * (sides - f32(6) * own)
    return out


@loops
def _image_filter(x, w):
    out = np.zeros((x.shape[0] - w.shape[0] + 1, x.shape[1] - w.shape[1] + 1), x.dtype)
    for i in numba.prange(out.shape[0]):
        row = out[i]
        for r in range(w.shape[0]):
            for s in range(w.shape[1]):
                shifted, weight = x[i + r, s:], w[r, s]
                for j in range(len(row)):
                    row[j] += shifted[j] * weight
    return out


def _repeated(step, times):
    return lambda u: functools.reduce(lambda value, _: step(value), range(times), u)


PEERS = {
    "corners": (formulas.harris, _corners),
    "diffusion": (formulas.diffused, _repeated(_diffusion_step, 4)),
    "unsharp_mask": (formulas.sharpened, _unsharp_mask),
    "heat_3d": (_repeated(formulas.laplacian, 2), _repeated(_heat_step, 2)),
    "image_filter": (_filtered, _image_filter),
}


def peers_of(name, arrays):
    if name not in PEERS:
        return {}
    for_halide, with_numba = PEERS[name]
    calls = {each: _halide(for_halide, arrays, each) for each in AUTOSCHEDULERS}
    return calls | {"Numba": functools.partial(with_numba, *arrays)}
