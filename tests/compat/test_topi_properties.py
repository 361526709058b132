"""Each of topi's operators, on random shapes, options and awkward values, against NumPy or PyTorch.

`topi.testing`'s own answer must agree too. Odd seeds make the sizes symbolic. Half the seeds have
the default schedule, and half the automatic one.
"""

import os
from typing import Any, NamedTuple

import numpy as np
import pytest
import scipy.special
from support.common import poisoned

import treadle
from treadle import te

torch = pytest.importorskip("torch")
F = torch.nn.functional

SEEDS = int(os.environ.get("TREADLE_RANDOM_OPERATORS", "2"))
FLOATS, INTEGERS = ["float32", "float64", "float16"], ["int8", "uint8", "int16", "int32", "int64"]
EDGES = [np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -2.5, 3e4, 1e-4]
DRAWS = []


class Case(NamedTuple):
    operator: Any
    arrays: list
    expected: Any
    reference: Any = None
    # The positions of the arrays whose shape the operator must know.
    fixed: Any = ()


class Draw:
    def __init__(self, topi, rng):
        self.topi, self.nn, self.testing, self.rng = topi, topi.nn, topi.testing, rng

    def number(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def numbers(self, least, most, count):
        return [self.number(least, most) for _ in range(count)]

    def pick(self, *options):
        return options[self.number(0, len(options) - 1)]

    def shape(self, least=1, most=3):
        return self.numbers(1, 4, self.number(least, most))

    def axis(self, x):
        return self.number(-x.ndim, x.ndim - 1)

    def plain(self, shape, dtype="float32"):
        return np.asarray(self.rng.normal(0, 3, shape)).astype(dtype)

    def array(self, shape=None, dtypes=FLOATS + INTEGERS, rarity=4):
        """About one element in `rarity` is NaN, an infinity, a zero or the end of its dtype."""
        shape, dtype = self.shape() if shape is None else shape, np.dtype(self.pick(*dtypes))
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.6)
        limits = None if dtype.kind == "f" else np.iinfo(dtype)
        edges = np.array([limits.min, limits.max, 0] if limits else EDGES, dtype)
        usual = self.rng.integers(-9, 10, shape) if limits else self.plain(shape)
        is_edge = self.rng.integers(rarity, size=shape) == 0
        return np.where(is_edge, self.rng.choice(edges, shape), np.asarray(usual).astype(dtype))

    def indices(self, shape, least, most):
        dtype = self.pick("int8", "int32", "int64", *["uint8", "uint32"] * (least >= 0))
        return np.asarray(self.rng.integers(least, most + 1, shape)).astype(dtype)

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(1, n, n) for n in shape][self.number(0, len(shape)) :]


def draw(function):
    DRAWS.append(function)
    return function


def in_torch(function, *arrays, **options):
    """The answer in float64, rounded to the first array's dtype."""
    given = [torch.from_numpy(each.astype("float64")) for each in arrays]
    return function(*given, **options).numpy().astype(arrays[0].dtype)


def every(d, table, arrays):
    """One case for a table of topi's names, each with its answer."""
    expected = [np.asarray(answer(*arrays)) for answer in table.values()]
    return Case(lambda *xs: [getattr(d.topi, name)(*xs) for name in table], arrays, expected)


def numpy_names(names):
    return {name: getattr(np, name) for name in names.split()}


@draw
def math(d):
    table = numpy_names(
        "abs ceil floor trunc sign negative isnan isinf isfinite exp log log2 log10"
    )
    table |= numpy_names("sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh")
    table |= {
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "erf": lambda x: scipy.special.erf(x).astype(x.dtype),
        "sigmoid": lambda x: scipy.special.expit(x).astype(x.dtype),
        "round": lambda x: np.trunc(np.float64(x) + np.copysign(0.5, x)).astype(x.dtype),
        "fast_exp": np.exp,
    }
    return every(d, table, [d.array([24], FLOATS, 2)])


@draw
def integer_math(d):
    table = numpy_names("abs negative sign bitwise_not logical_not isnan isfinite floor")
    return every(d, table, [d.array([12], INTEGERS, 2)])


def truncated(a, b):
    return (a - np.fmod(a, b)) // b


@draw
def binary(d):
    a = d.array([3, 8], rarity=2)
    table = numpy_names("add subtract multiply maximum minimum floor_divide less less_equal equal")
    table |= numpy_names("not_equal greater greater_equal logical_and logical_or logical_xor")
    table |= {"floor_mod": np.remainder, "mod": np.fmod}
    if a.dtype.kind == "f":
        table |= numpy_names("divide power")
    else:
        table |= numpy_names("bitwise_and bitwise_or bitwise_xor") | {"divide": truncated}
    return every(d, table, [a, d.array(d.narrowed(a.shape), [a.dtype], 2)])


@draw
def shifts(d):
    a = d.array([12], INTEGERS)
    places = d.rng.integers(a.itemsize * 8, size=12).astype(a.dtype)
    return every(d, numpy_names("left_shift right_shift"), [a, places])


@draw
def fixed_point(d):
    x, factor, shift = d.array([9], ["int32"]), d.number(2**30, 2**31 - 1), d.number(-31, 0)
    expected = [(int(each) * factor * 2 + 2 ** (31 - shift)) // 2 ** (32 - shift) for each in x]
    return Case(lambda a: d.topi.fixed_point_multiply(a, factor, shift), [x], np.int32(expected))


@draw
def choices(d):
    x = d.array()
    test, y = d.array(d.narrowed(x.shape)), d.array(d.narrowed(x.shape), [x.dtype])

    def operator(c, a, b):
        topi = d.topi
        total, bits = topi.elemwise_sum([a, a, a]), topi.reinterpret(a, f"uint{8 * x.itemsize}")
        return topi.where(c, a, b), topi.clip(a, 1, 7), topi.full_like(a, 5), total, bits

    expected = np.where(test, x, y), x.clip(1, 7), np.full_like(x, 5), x + x + x
    return Case(operator, [test, x, y], [*expected, x.view(f"u{x.itemsize}")])


@draw
def reductions(d):
    x, keep = d.array(dtypes=FLOATS[:2] + INTEGERS, rarity=9), d.pick(False, True)
    axis = d.pick(None, d.axis(x), tuple(d.rng.permutation(x.ndim)[:2].tolist()))
    names = ["max", "min", "all", "any", "sum", "prod"]
    expected = [
        getattr(np, name)(x, axis, keepdims=keep, **{"dtype": x.dtype} if at > 3 else {})
        for at, name in enumerate(names)
    ]
    return Case(lambda a: [getattr(d.topi, name)(a, axis, keep) for name in names], [x], expected)


@draw
def positions(d):
    x, name, last = d.array(), d.pick("argmax", "argmin"), d.pick(False, True)
    axis = d.pick(None, d.axis(x))
    found = getattr(np, name)(np.flip(x, axis) if last else x, axis)
    expected = np.int32(np.size(x, axis) - 1 - found if last else found)
    return Case(lambda a: getattr(d.topi, name)(a, axis, False, last), [x], expected)


@draw
def collapse_sum(d):
    x = d.array(dtypes=INTEGERS)
    shape = d.narrowed(x.shape)
    expected = torch.from_numpy(np.int64(x)).sum_to_size(shape).numpy().astype(x.dtype)
    return Case(lambda a: d.topi.collapse_sum(a, shape), [x], expected, fixed=[0])


@draw
def scans(d):
    x, name = d.array(dtypes=FLOATS[:2] + INTEGERS, rarity=9), d.pick("cumsum", "cumprod")
    axis, exclusive = d.axis(x), d.pick(False, True)
    whole = getattr(np, f"cumulative_{name[3:]}")(x, axis=axis, dtype=x.dtype, include_initial=True)
    expected = np.delete(whole, -1 if exclusive else 0, axis)
    return Case(lambda a: getattr(d.topi, name)(a, axis, None, exclusive), [x], expected)


@draw
def rearranging(d):
    x, topi = d.array(), d.topi
    axis, order = d.axis(x), d.rng.permutation(x.ndim).tolist()
    reps, times = d.numbers(0, 3, d.number(1, 4)), d.number(1, 3)

    def operator(a):
        moved = topi.transpose(a, order), topi.flip(a, axis), topi.reshape(a, (-1, 1))
        joined = topi.concatenate([a, a], axis), topi.stack([a, a], axis)
        return *moved, *joined, topi.tile(a, reps), topi.repeat(a, times, axis)

    moved = x.transpose(order), np.flip(x, axis), x.reshape(-1, 1)
    joined = np.concatenate([x, x], axis), np.stack([x, x], axis)
    return Case(operator, [x], [*moved, *joined, np.tile(x, reps), x.repeat(times, axis)])


@draw
def sizes(d):
    x = d.array(d.shape(0, 3))
    like = np.zeros((2, *x.shape, 3), "int8")

    def operator(a, b):
        return d.topi.shape(a), d.topi.ndarray_size(a, "int64"), d.topi.expand_like(a, b, [0, -1])

    expanded = np.broadcast_to(x[None, ..., None], like.shape)
    return Case(operator, [x, like], [np.int32(x.shape), np.int64(x.size), expanded])


@draw
def ranges(d):
    bounds = [d.pick(1, 0.25, 0.1) * each for each in (*d.numbers(-9, 9, 2), d.pick(-2, 1, 3))]
    vectors, order = [d.array(d.shape(0, 1)) for _ in range(d.number(1, 3))], d.pick("xy", "ij")
    expected = [np.float32(np.arange(*bounds)), *np.meshgrid(*vectors, indexing=order)]
    return Case(
        lambda *xs: [d.topi.arange(*bounds), *d.topi.meshgrid(xs, order)], vectors, expected
    )


@draw
def take(d):
    x, mode = d.array(), d.pick("clip", "wrap")
    axis, picks = d.pick(None, d.axis(x)), d.indices(d.shape(0, 2), d.pick(0, -9), 99)
    expected = x.take(picks, axis, mode=mode)
    return Case(lambda a, i: d.topi.take(a, i, axis, mode=mode), [x, picks], expected)


@draw
def take_in_batches(d):
    x = d.array(d.shape(2, 3))
    axis, picks = d.number(1, x.ndim - 1), d.indices([len(x), *d.shape(0, 2)], -2, 5)
    expected = np.stack([a.take(i, axis - 1, mode="clip") for a, i in zip(x, picks, strict=True)])
    return Case(lambda a, i: d.topi.take(a, i, axis, 1), [x, picks], expected)


@draw
def gather(d):
    x = d.array()
    axis, shape = d.axis(x), [d.number(1, size) for size in x.shape]
    shape[axis] = d.number(1, 6)
    picks = d.indices(shape, 0, x.shape[axis] - 1)
    expected = torch.from_numpy(x).gather(axis, torch.from_numpy(np.int64(picks))).numpy()
    reference = d.testing.gather_python(x, axis, picks)
    return Case(lambda a, i: d.topi.gather(a, axis, i), [x, picks], expected, reference)


@draw
def gather_nd(d):
    x, shape = d.array(), d.shape(1, 2)
    rows = [d.rng.integers(-size, size, shape) for size in x.shape[: d.number(1, x.ndim)]]
    picks = np.array(rows, d.pick("int8", "int64", "float32"))
    reference = d.testing.gather_nd_python(x, picks)
    return Case(d.topi.gather_nd, [x, picks], x[tuple(rows)], reference, [1])


@draw
def gather_nd_in_batches(d):
    x = d.array(d.shape(2, 3))
    picks = d.indices([1, len(x), 3], 0, x.shape[1] - 1)
    expected = np.stack([item[own] for item, own in zip(x, picks[0], strict=True)])
    reference = d.testing.gather_nd_python(x, picks, 1)
    return Case(lambda a, i: d.topi.gather_nd(a, i, 1), [x, picks], expected, reference, [0, 1])


@draw
def adv_index(d):
    x, shape = d.array(), d.shape()
    picks = [d.indices(d.narrowed(shape), -n, n - 1) for n in x.shape[: d.number(1, x.ndim)]]
    return Case(lambda a, *i: d.topi.adv_index(a, i), [x, *picks], x[tuple(picks)])


@draw
def one_hot(d):
    picks, depth = d.indices(d.shape(0, 2), d.pick(-1, 0), 5), d.pick(4, 300)
    options = 7, 2, depth, d.number(-1, picks.ndim), d.pick("uint8", "float16", "int64")
    marks = F.one_hot(torch.from_numpy(np.array(picks, "int64")) + 1, 301)[..., 1 : depth + 1]
    expected = np.moveaxis(marks.numpy() * 5 + 2, -1, options[3]).astype(options[4])
    reference = d.testing.one_hot(picks, *options)
    return Case(lambda i: d.topi.one_hot(i, *options), [picks], expected, reference)


def bounds(d, x):
    steps = [d.pick(-2, -1, 1, 1, 3) for _ in x.shape]
    ends = [d.numbers(-5, 5, x.ndim) for _ in range(2)]
    if d.number(0, 2):  # Mostly not empty.
        ends = [[e * d.pick(1, 2**31 - 1) * np.sign(s).item() for s in steps] for e in (-1, 1)]
    return *ends, steps


@draw
def strided_slice(d):
    x = d.array()
    axes = d.rng.permutation(x.ndim)[: d.number(1, x.ndim)].tolist()
    given, parts = [each[: len(axes)] for each in bounds(d, x)], [slice(None)] * x.ndim
    for at, *own in zip(axes, *given, strict=True):
        parts[at] = slice(*own)
    reference = d.testing.strided_slice_python(x, *given, axes=axes)
    return Case(lambda a: d.topi.strided_slice(a, *given, axes), [x], x[*parts], reference)


@draw
def slice_of_a_size(d):
    x, start, size = d.array([6]), d.number(-6, 5), d.number(-1, 7)
    expected, options = (
        x[start:][: None if size < 0 else size],
        ([start], [size], None, None, "size"),
    )
    reference = d.testing.strided_slice_python(x, *options)
    return Case(lambda a: d.topi.strided_slice(a, *options), [x], expected, reference)


@draw
def slices_from_data(d):
    x = d.array()
    given = [np.array(each, d.pick("int32", "int64")) for each in bounds(d, x)]
    where, changed = tuple(map(slice, *given)), x.copy()
    changed[where] = values = d.array(x[where].shape, [x.dtype])

    def operator(a, v, *ends):
        return d.topi.strided_slice(a, *ends), d.topi.strided_set(a, v, *ends)

    reference = [x[where], d.testing.strided_set_python(x, values, *given)]
    return Case(operator, [x, values, *given], [x[where], changed], reference, [2, 3, 4])


@draw
def sequences(d):
    x, axis = d.array(d.shape(2, 3)), d.number(0, 1)
    lengths, masked, flipped = d.indices([x.shape[1 - axis]], 0, 5), x.copy(), x.copy()
    for at, n in enumerate(lengths):
        masked.swapaxes(0, 1 - axis)[at, n:] = 3
        flipped.swapaxes(0, 1 - axis)[at, :n] = x.swapaxes(0, 1 - axis)[at, :n][::-1]

    def operator(a, n):
        return d.topi.sequence_mask(a, n, 3, axis), d.topi.reverse_sequence(a, n, axis, 1 - axis)

    reference = [d.testing.sequence_mask(x, lengths, 3, axis), flipped]
    return Case(operator, [x, lengths], [masked, flipped], reference)


@draw
def unravel_index(d):
    shape = np.int32(d.shape())
    flat = d.indices(d.shape(0, 2), 0, shape.prod() - 1)
    expected = np.array(np.unravel_index(flat, shape), flat.dtype)
    return Case(d.topi.unravel_index, [flat, shape], expected, fixed=[1])


@draw
def scatters(d):
    shape, values = d.shape(), d.array([5])
    places = np.stack([d.rng.integers(size, size=5) for size in shape], 1)
    dense, order = np.full(shape, 3, values.dtype), np.int32(d.rng.permutation(5))
    dense[*places.T] = values

    def operator(i, v, p):
        return d.topi.sparse_to_dense(i, shape, v, 3), d.topi.invert_permutation(p)

    return Case(operator, [places, values, order], [dense, np.int32(order.argsort())], fixed=[0, 1])


@draw
def triangles(d):
    x, k = d.array(d.shape(2, 3)), np.array(d.number(-4, 4), "int8")

    def operator(a, offset):
        return d.topi.trilu(a, offset, True), d.topi.trilu(a, int(k), False)

    return Case(operator, [x, k], [np.triu(x, int(k)), np.tril(x, int(k))])


@draw
def matrix_set_diag(d):
    x, align = (
        d.array(d.shape(2, 3)),
        d.pick("RIGHT_LEFT", "LEFT_RIGHT", "LEFT_LEFT", "RIGHT_RIGHT"),
    )
    low, high = sorted(d.numbers(1 - x.shape[-2], x.shape[-1] - 1, 2))
    expected = x.copy()
    views = {k: torch.from_numpy(expected).diagonal(k, -2, -1) for k in range(high, low - 1, -1)}
    longest = max(each.shape[-1] for each in views.values())
    bands = d.array([*x.shape[:-2], len(views), longest], [x.dtype])
    for row, (k, view) in enumerate(views.items()):
        start = (longest - view.shape[-1]) * (align.split("_")[k < 0] == "RIGHT")
        view.numpy()[...] = bands[..., row, start : start + view.shape[-1]]
    bands, options = bands[..., 0, :] if low == high else bands, ((low, high), align)
    reference = d.testing.matrix_set_diag(x, bands, *options)
    arrays = [x, bands]
    return Case(
        lambda *xs: d.topi.matrix_set_diag(*xs, *options), arrays, expected, reference, [0, 1]
    )


@draw
def sliding_window(d):
    x, taps, steps = d.array([2, 5, 6]), d.numbers(1, 4, 2), d.numbers(1, 3, 2)
    expected = torch.from_numpy(x).unfold(1, taps[0], steps[0]).unfold(2, taps[1], steps[1])
    return Case(lambda a: d.topi.sliding_window(a, 1, taps, steps), [x], expected.numpy())


@draw
def layout_transform(d):
    x, block = d.array([2, 3, 2, 2]), d.number(1, 7)
    channels = np.pad(np.moveaxis(x, 3, 2).reshape(2, 6, 2), [(0, 0), (0, -6 % block), (0, 0)])
    expected = channels.reshape(2, -1, block, 2).transpose(3, 1, 0, 2)
    return Case(
        lambda a: d.topi.layout_transform(a, "NCW2c", f"WCN{block}c"), [x], expected, fixed=[0]
    )


@draw
def blocks_of_pixels(d):
    size, mode = d.number(1, 3), d.pick("DCR", "CDR")
    x = d.array([2, 2 * size * size, 3, 2])
    ordered = x.reshape(2, -1, 2, 3, 2).swapaxes(1, 2).reshape(x.shape) if mode == "DCR" else x
    wide = F.pixel_shuffle(torch.from_numpy(ordered.copy()), size).numpy()
    deep = F.pixel_unshuffle(torch.from_numpy(wide), size).numpy().reshape(2, 2, -1, 3, 2)

    def operator(a, b):
        return d.nn.depth_to_space(a, size, "NCHW", mode), d.nn.space_to_depth(b, size)

    reference = [
        d.testing.depth_to_space_python(x, size, mode),
        d.testing.space_to_depth_python(wide, size),
    ]
    return Case(operator, [x, wide], [wide, deep.swapaxes(1, 2).reshape(x.shape)], reference)


@draw
def padding(d):
    x, mode = d.array([3, 4]), d.pick("SYMMETRIC", "REFLECT")
    sides, steps = [d.numbers(0, 2, 2) for _ in range(2)], d.numbers(1, 3, 2)
    widths, spread = np.transpose(sides), d.testing.dilate_python(x, steps)
    assert spread[:: steps[0], :: steps[1]].tobytes() == x.tobytes()

    def operator(a):
        return d.nn.pad(a, *sides, 5), d.nn.mirror_pad(a, *sides, mode), d.nn.dilate(a, steps)

    expected = [np.pad(x, widths, constant_values=5), np.pad(x, widths, mode.lower()), spread]
    return Case(operator, [x], expected)


def laid_out(d, rank):
    """A layout, and what puts an array of NC... in it."""
    spatial = "DHW"[-rank:]
    layout = d.pick(f"NC{spatial}", f"N{spatial}C")
    return layout, lambda x: np.einsum(f"NC{spatial}->{layout}", x).copy()


@draw
def pooling(d):
    rank, kind, counts_padding = d.number(1, 3), d.pick("max", "avg"), d.pick(False, True)
    x = d.array([1, 2, *d.numbers(5, 6, rank)], rarity=30, dtypes=[*FLOATS, "int8", "uint8"])
    taps, ceil, (layout, moved) = d.numbers(1, 3, rank), d.pick(False, True), laid_out(d, rank)
    gaps = d.numbers(1, 2 if kind == "max" else 1, rank)
    margins = [d.number(0, n // 2) for n in taps]
    # With a longer stride, PyTorch drops a last window that TVM keeps.
    steps = [d.number(1, n - e if ceil else 3) for n, e in zip(taps, margins, strict=True)]
    own = {"dilation": gaps} if kind == "max" else {"count_include_pad": counts_padding}
    pool = getattr(F, f"{kind}_pool{rank}d")
    expected = in_torch(lambda a: pool(a, taps, steps, margins, ceil_mode=ceil, **own), x)
    options = taps, steps, gaps, margins * 2, kind, ceil, layout, counts_padding
    reference = d.testing.poolnd_python(
        moved(x), taps, steps, gaps, margins, margins, kind, counts_padding, ceil, x.dtype, layout
    )
    operator = getattr(d.nn, f"pool{rank}d")
    return Case(lambda a: operator(a, *options), [moved(x)], moved(expected), reference)


@draw
def pooling_with_uneven_padding(d):
    x, kind = d.array([1, 1, 5, 6, 2], ["float32", "int8"], 30), d.pick("max", "avg")
    windows, sides = [d.numbers(1, most, 2) for most in (3, 4, 2)], d.numbers(0, 3, 4)
    ceil, counts = d.pick(False, True), d.pick(False, True)
    expected = d.testing.poolnd_python(
        x, *windows, sides[:2], sides[2:], kind, counts, ceil, x.dtype, "NCHW2c"
    )
    return Case(
        lambda a: d.nn.pool2d(a, *windows, sides, kind, ceil, "NCHW2c", counts), [x], expected
    )


@draw
def adaptive_pooling(d):
    rank, kind = d.number(1, 3), d.pick("max", "avg")
    x, size = d.array([1, 2, *d.numbers(1, 6, rank)], [*FLOATS, "uint8"], 30), d.numbers(1, 4, rank)
    layout, moved = laid_out(d, rank)
    expected = in_torch(lambda a: getattr(F, f"adaptive_{kind}_pool{rank}d")(a, size) + 1e-9, x)
    operator = getattr(d.nn, "adaptive_pool" + f"{rank}d" * (rank != 2))
    reference = d.testing.adaptive_pool(moved(x), size, kind, layout)
    return Case(lambda a: operator(a, size, kind, layout), [moved(x)], moved(expected), reference)


@draw
def pool_grad(d):
    x, kind, counts = d.plain([1, 2, 6, 5]), d.pick("max", "avg"), d.pick(False, True)
    taps, steps, margins = d.numbers(2, 3, 2), d.numbers(1, 2, 2), d.numbers(0, 1, 2)
    leaf, own = torch.tensor(x, requires_grad=True), {"count_include_pad": counts}
    pooled = getattr(F, f"{kind}_pool2d")(
        leaf, taps, steps, margins, **own if kind == "avg" else {}
    )
    head, options = d.plain(pooled.shape), (taps, steps, margins * 2, kind, False, counts)
    pooled.backward(torch.from_numpy(head))
    reference = d.testing.pool_grad_nchw(x, head, *options)
    arrays, expected = [head, x], leaf.grad.numpy()
    return Case(lambda *xs: d.nn.pool_grad(*xs, *options), arrays, expected, reference, [0, 1])


@draw
def resizing(d):
    rank = d.number(1, 3)
    x, size = d.plain([1, 2, *d.numbers(1, 5, rank)], d.pick(*FLOATS)), d.numbers(1, 8, rank)
    linear, (layout, moved) = ["linear", "bilinear", "trilinear"][rank - 1], laid_out(d, rank)
    method, mode, own = d.pick(
        ("nearest_neighbor", "asymmetric", {"mode": "nearest"}),
        ("nearest_neighbor", "tf_half_pixel_for_nn", {"mode": "nearest-exact"}),
        ("linear", "half_pixel", {"mode": linear}),
        ("linear", "align_corners", {"mode": linear, "align_corners": True}),
        *[("cubic", "half_pixel", {"mode": "bicubic"})] * 2 * (rank == 2),
    )
    expected, options = in_torch(F.interpolate, x, size=size, **own), (layout, method, mode)
    scales = np.divide(size, x.shape[2:])
    reference = getattr(d.testing, f"resize{rank}d_python")(moved(x), scales, *options)
    resize = getattr(d.topi.image, f"resize{rank}d")

    def operator(a):
        return resize(a, [0.0] * 2 * rank, size, *options, bicubic_alpha=-0.75)

    return Case(operator, [moved(x)], moved(expected), None if method == "cubic" else reference)


@draw
def upsampling(d):
    x, scales = d.plain([1, 2, 4, 3]), [d.pick(2, 3.0, 1.5, 0.6) for _ in range(2)]
    method, corners = d.pick("nearest_neighbor", "bilinear", "bicubic"), d.pick(False, True)
    mode = "align_corners" if corners else "asymmetric"
    expected = d.testing.resize2d_python(x, scales, "NCHW", method, mode)
    return Case(lambda a: d.nn.upsampling(a, *scales, "NCHW", method, corners), [x], expected)


@draw
def bright_bytes_are_upsampled(d):
    x = np.repeat(d.pick(np.uint8([0, 255]), np.int8([127, -128])), 4).reshape(1, 1, 1, 8)
    method = d.pick("bilinear", "bicubic")
    expected = d.testing.resize2d_python(x, (3, 3), "NCHW", method, "asymmetric")
    assert (expected[..., :10] == x.flat[0]).all() and (expected[..., 12:] == x.flat[-1]).all()
    return Case(lambda a: d.nn.upsampling(a, 3, 3, method=method), [x], expected)


@draw
def activations(d):
    x, slope = d.array([2, 3, 4], FLOATS, 9), d.plain([3], "float16")
    axis, slope, nn = d.axis(x), slope.astype(x.dtype), d.nn

    def operator(a, b):
        rectified = nn.relu(a), nn.leaky_relu(a, 0.25), nn.prelu(a, b)
        return *rectified, nn.softmax(a, axis), nn.log_softmax(a, axis)

    rectified = in_torch(F.relu, x), in_torch(F.leaky_relu, x, negative_slope=0.25)
    rows = in_torch(F.softmax, x, dim=axis), in_torch(F.log_softmax, x, dim=axis)
    return Case(operator, [x, slope], [*rectified, in_torch(F.prelu, x, slope), *rows])


@draw
def norms(d):
    x, size, axis = d.array([2, 5, 3, 4], FLOATS, 40), d.number(1, 5), d.pick(1, 3, -2)
    own = {"size": size, "alpha": 0.3, "beta": 0.5, "k": 2}
    local = in_torch(F.local_response_norm, x.swapaxes(1, axis), **own).swapaxes(1, axis)
    unit = in_torch(F.normalize, x, dim=axis, eps=2)

    def operator(a):
        return d.nn.lrn(a, size, axis, 0.3, 0.5, 2), d.nn.l2_normalize(a, 4, [axis])

    testing = d.testing
    reference = [
        testing.lrn_python(x, size, axis, 2, 0.3, 0.5),
        testing.l2_normalize_python(x, 4, axis),
    ]
    return Case(operator, [x], [local, unit], reference)


@draw
def products(d):
    dtype, flips = d.pick("int8", "float32"), (d.pick(False, True), d.pick(False, True))
    a, b = (d.array([d.pick(1, 3), *shape], [dtype], 20) for shape in ((2, 4), (4, 5)))
    wide = "int32" if dtype == "int8" else dtype
    bias, expected = d.plain([5], wide), a.astype(wide) @ b
    a, b = (e.swapaxes(1, 2).copy() if flip else e for e, flip in zip((a, b), flips, strict=True))

    def operator(x, y, z):
        return d.nn.batch_matmul(x, y, None, wide, *flips), d.nn.matmul(x, y, z, wide, *flips)

    reference = [d.testing.batch_matmul(a, b, wide, *flips), expected + bias]
    return Case(operator, [a, b, bias], [expected, expected + bias], reference)


@draw
def convolution(d):
    rank, groups = d.pick((1, 1), (2, 1), (2, 2), (3, 2))
    x = d.plain([2, 2 * groups, *d.numbers(5, 6, rank)])
    w, (layout, moved) = d.plain([4, 2, *d.numbers(1, 3, rank)]), laid_out(d, rank)
    steps, gaps, sides = d.numbers(1, 2, rank), d.numbers(1, 2, rank), d.numbers(0, 2, 2 * rank)
    padded = np.pad(x, [(0, 0), (0, 0), *zip(sides[:rank], sides[rank:], strict=True)])
    expected = in_torch(
        getattr(F, f"conv{rank}d"), padded, w, stride=steps, dilation=gaps, groups=groups
    )
    name = f"{'group_' * (rank == groups == 2)}conv{rank}d_{layout.lower()}"
    arrays = [moved(x), w if layout[1] == "C" else np.moveaxis(w, (0, 1), (-1, -2)).copy()]
    options = steps, sides, gaps, *[groups] * (groups > 1)
    spread = d.testing.dilate_python(w, [1, 1, *gaps])
    reference = moved(d.testing.conv2d_nchw_python(x, spread, steps, sides, groups))
    operator = getattr(d.nn, name)
    return Case(lambda *xs: operator(*xs, *options), arrays, moved(expected), reference, [0, 1])


@draw
def depthwise_convolution(d):
    x, w, (layout, moved) = (
        d.plain([1, 3, 6, 5]),
        d.plain([3, d.number(1, 2), 3, 3]),
        laid_out(d, 2),
    )
    expected = in_torch(F.conv2d, x, w.reshape(-1, 1, 3, 3), stride=2, padding=1, groups=3)
    arrays = [moved(x), w if layout == "NCHW" else w.transpose(2, 3, 0, 1).copy()]
    operator = getattr(d.nn, f"depthwise_conv2d_{layout.lower()}")
    reference = getattr(d.testing, f"depthwise_conv2d_python_{layout.lower()}")(*arrays, 2, "SAME")
    return Case(lambda *xs: operator(*xs, 2, "SAME", 1), arrays, moved(expected), reference, [0, 1])


@draw
def transposed_convolution(d):
    rank = d.number(1, 3)
    x, w = d.plain([1, 2, *d.numbers(2, 3, rank)]), d.plain([2, 3, *d.numbers(2, 3, rank)])
    steps, margins = d.numbers(1, 2, rank), d.numbers(0, 1, rank)
    extras, name = [d.number(0, e - 1) for e in steps], f"conv{rank}d_transpose_nc{'dhw'[-rank:]}"
    own = {"stride": steps, "padding": margins, "output_padding": extras}
    expected = in_torch(getattr(F, f"conv_transpose{rank}d"), x, w, **own)
    reference = getattr(d.testing, f"{name}_python")(x, w, steps, margins, extras)

    def operator(*xs):
        return getattr(d.nn, name)(*xs, steps, margins, "float32", extras)

    return Case(operator, [x, w], expected, reference, [0, 1])


def as_list(given):
    return list(given) if isinstance(given, list | tuple) else [given]


def assert_same(found, expected, what):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    if found.dtype.kind != "f":
        np.testing.assert_array_equal(found, expected, what)
    else:
        tolerance = {2: 4e-3, 4: 3e-5, 8: 1e-8}[found.itemsize]
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=what)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("make", DRAWS)
def test_an_operator_agrees_with_numpy_or_pytorch(tvm, make, seed):
    with np.errstate(all="ignore"):
        case = make(Draw(tvm.topi, np.random.default_rng([seed, *make.__name__.encode()])))
    expected = [np.asarray(each) for each in as_list(case.expected)]
    for at, each in enumerate([] if case.reference is None else as_list(case.reference)):
        assert_same(np.asarray(each), expected[at], "the reference")
    variables = {size: te.var(f"n{size}") for size in range(2, 20 if seed % 2 else 0)}
    inputs = [
        te.placeholder([n if at in case.fixed else variables.get(n, n) for n in x.shape], x.dtype)
        for at, x in enumerate(case.arrays)
    ]
    outputs = as_list(case.operator(*inputs))
    schedule = tvm.topi.generic.schedule_injective if seed % 4 in (0, 3) else te.create_schedule
    found = [poisoned(each) for each in expected]
    treadle.build(schedule(outputs), inputs + outputs)(*case.arrays, *found)
    for at, pair in enumerate(zip(found, expected, strict=True)):
        assert_same(*pair, f"result {at}, {outputs[at].name}")
