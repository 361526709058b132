"""A program under construction.

Data is drawn with each input, and each stage is evaluated as it is added. So whether an index
needs a guard is a fact to look up, and a stage that would round is dropped at once.
"""

import math
from contextlib import contextmanager

import numpy as np

from .evaluator import Unsuitable, evaluate, evaluate_size, evaluate_stage, sweep
from .language import (
    COMPARISONS,
    Axis,
    Choice,
    Const,
    Load,
    Stage,
    Tensor,
    Var,
    apply,
    cast,
    is_float,
    walk,
)

MOST_ELEMENTS = 8000
DTYPES = {
    "float32": 44,
    "int32": 28,
    "int8": 5,
    "uint8": 5,
    "int64": 5,
    "float64": 5,
    "float16": 4,
    "bool": 4,
}
SMALL_SIZES = (2, 3, 4, 5, 6, 7, 8)
MEDIUM_SIZES = (5, 7, 8, 9, 11, 12, 13, 16, 17, 19, 23, 24)
LARGE_SIZES = (15, 16, 17, 31, 32, 33, 37, 48, 53, 64, 67, 71, 97)


class Dice:
    """Shorthands for drawing from `self.rng`."""

    def __init__(self, rng):
        self.rng = rng

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *options):
        return self.rng.choice(options)

    def weighted(self, weights):
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def some_of(self, items):
        """At least one of the items, if there are any, in their order."""
        count = self.rng.randint(min(1, len(items)), len(items))
        return [items[at] for at in sorted(self.rng.sample(range(len(items)), count))]


class Draft(Dice):
    def __init__(self, rng):
        super().__init__(rng)
        self.numbers = np.random.default_rng(rng.getrandbits(64))
        self.symbolic_share = self.one_of(0, 0, 0.5, 1)
        self.usual_dtype = self.weighted(DTYPES)
        self.calls = [{} for _ in range(self.one_of(2, 3) if self.symbolic_share else 1)]
        self.variables, self.inputs, self.stages = [], [], []
        self.readable = []  # Tensors that any later stage may use as data.

    @contextmanager
    def attempt(self):
        """Undo the block's additions if they prove unsuitable."""
        lists = (self.variables, self.inputs, self.stages, self.readable)
        lengths = [len(items) for items in lists]
        try:
            yield
        except Unsuitable:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]

    # Sizes and variables

    def values_of(self, size):
        return [evaluate_size(size, call) for call in self.calls]

    def variable(self, stem, dtype, values):
        var = Var(f"{stem}{len(self.variables)}", dtype)
        self.variables.append(var)
        for call, value in zip(self.calls, values, strict=True):
            call[var.name] = value
        return var

    def size_of(self, values):
        """A size with one given value per call."""
        if len(set(values)) == 1 and not self.chance(self.symbolic_share):
            return Const(values[0])
        return self.variable("n", "int32", values)

    def size(self, usual=MEDIUM_SIZES):
        def draw(zero, one):
            return self.weighted({0: zero, 1: one, self.rng.choice(usual): 100 - zero - one})

        if not self.chance(self.symbolic_share):
            return Const(draw(2, 6))
        # One call is at an ordinary size, so that the others can afford to be degenerate.
        values = [self.rng.choice(usual), *(draw(10, 15) for _ in self.calls[1:])]
        return self.variable("n", "int32", values)

    def shape(self, ranks):
        rank = self.rng.choice(ranks)
        last = self.one_of(MEDIUM_SIZES, LARGE_SIZES, LARGE_SIZES)
        usual = [SMALL_SIZES, MEDIUM_SIZES if rank < 3 else SMALL_SIZES + MEDIUM_SIZES, last]
        shape = [self.size(sizes) for sizes in usual[3 - rank :]]
        if rank == 2 and self.chance(0.15):
            shape[0] = shape[1]
        return shape

    def shortened(self, size, amount):
        shorter = size - amount
        if min(self.values_of(shorter)) >= 0:
            return shorter
        return Const(0) if isinstance(size, Const) else apply("max", shorter, 0)

    # Tensors

    def dtype(self):
        return self.usual_dtype if self.chance(0.75) else self.weighted(DTYPES)

    def _concrete_shapes(self, shape):
        shapes = [[evaluate_size(size, call) for size in shape] for call in self.calls]
        if len(shape) > 3 or any(math.prod(max(n, 1) for n in x) > MOST_ELEMENTS for x in shapes):
            raise Unsuitable("too many elements")
        return shapes

    def input_of(self, stem, shape, dtype, fill):
        """An input whose data is `fill(call number, shape)`."""
        tensor = Tensor(f"{stem}{len(self.inputs)}", tuple(shape), dtype)
        for number, concrete in enumerate(self._concrete_shapes(shape)):
            self.calls[number][tensor.name] = np.asarray(fill(number, concrete)).astype(dtype)
        self.inputs.append(tensor)
        return tensor

    def input(self, shape, dtype=None):
        dtype = dtype or self.dtype()
        low, high = {
            "bool": (0, 1),
            "uint8": (0, 255),
            "int8": (-128, 127),
            "float16": (-3, 3),
        }.get(dtype, (-9, 9))
        has_specials = is_float(dtype) and self.chance(0.06)

        def fill(_, concrete):
            data = self.numbers.integers(low, high + 1, concrete)
            if not has_specials:
                return data
            specials = self.numbers.choice([np.inf, -np.inf, np.nan], concrete)
            return np.where(self.numbers.random(concrete) < 0.02, specials, data)

        tensor = self.input_of("x", shape, dtype, fill)
        self.readable.append(tensor)
        return tensor

    def source(self, ranks=(0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3)):
        """The tensor that a new stage is about: usually the latest, so that pipelines run deep."""
        fitting = [tensor for tensor in self.readable if len(tensor.shape) in ranks]
        computed = [tensor for tensor in fitting if tensor not in self.inputs]
        if computed and self.chance(0.97):
            return computed[-1] if self.chance(0.85) else self.rng.choice(fitting)
        if self.stages and self.chance(0.7):
            raise Unsuitable("unconnected stages test little")
        return self.input(self.shape(ranks))

    def axes(self, shape, names="ijl"):
        self._concrete_shapes(shape)
        return [Axis(Var(name), size) for name, size in zip(names, shape, strict=False)]

    def add_stage(self, kind, axes, *body, reduction=None, oversize=None, readable=True):
        name, shape = f"{kind}{len(self.stages)}", tuple(axis.end for axis in axes)
        names = [name] if len(body) == 1 else [f"{name}_v{at}" for at in range(len(body))]
        tensors = tuple(Tensor(n, shape, expr.dtype) for n, expr in zip(names, body, strict=True))
        stage = Stage(name, tensors, tuple(axes), body, reduction, oversize)
        for call in self.calls:
            call.update(evaluate_stage(stage, call))
        self.stages.append(stage)
        if readable:
            self.readable.extend(self.shuffled(tensors))
        return tensors[0]

    # Reads

    def _escapes(self, index, size, axes):
        """Whether `index` ever falls below zero, and whether it ever reaches `size`."""
        below = above = False
        for call in self.calls:
            taken = evaluate(index, call, sweep(axes, call)[0]).astype("int64")
            below |= bool((taken < 0).any())
            above |= bool((taken >= evaluate_size(size, call)).any())
        return below, above

    def bounds_tests(self, tensor, indices, axes):
        """Comparisons that together keep a load in bounds, some of them needless."""
        tests = []
        for index, size in zip(indices, tensor.shape, strict=True):
            below, above = self._escapes(index, size, axes)
            both = (below or above) and self.chance(0.4)
            if below or both:
                tests.append(self.one_of(apply(">=", index, 0), apply("<", -1, index)))
            if above or both:
                tests.append(self.one_of(apply("<", index, size), apply(">=", size - 1, index)))
        return tests

    def _folded_back(self, index, size, axes, edge):
        if not any(self._escapes(index, size, axes)):
            return index
        folded = index % size if edge == "wrap" else apply("min", apply("max", index, 0), size - 1)
        # An empty dimension has nowhere to fold back to.
        return index if any(self._escapes(folded, size, axes)) else folded

    def edge(self):
        return self.weighted({"pad": 6, "clamp": 3, "wrap": 1})

    def read(self, tensor, indices, axes, edge=None):
        """A load inside `axes`, padded, clamped or wrapped wherever it would leave the tensor."""
        edge = edge or self.edge()
        if edge != "pad":
            pairs = zip(indices, tensor.shape, strict=True)
            indices = [self._folded_back(index, size, axes, edge) for index, size in pairs]
        load, tests = Load(tensor, tuple(indices)), self.bounds_tests(tensor, indices, axes)
        if not tests:
            return load
        padding = self.constant(tensor.dtype)
        if self.chance(0.6):
            return self.choice(self.conjunction(tests), load, padding)
        opposite = {"<": ">=", ">=": "<"}
        outside = [apply(opposite[test.operator], *test.operands) for test in tests]
        return self.choice(apply("any", *outside), padding, load)

    def read_along(self, tensor, axes):
        """A load that pairs each dimension with an axis, of the same size if there is one."""
        unused, indices = list(axes), []
        for size in tensor.shape:
            if not unused:
                indices.append(self.one_of(Const(0), Const(1), size - 1))
                continue
            axis = self.rng.choice([axis for axis in unused if axis.end == size] or unused)
            unused.remove(axis)
            indices.append(axis.var)
        return self.read(tensor, indices, axes)

    # Values

    def constant(self, dtype):
        return Const(
            self.rng.randint(*{"bool": (0, 1), "uint8": (0, 5)}.get(dtype, (-3, 5))), dtype
        )

    def choice(self, condition, then, otherwise):
        spelling = self.one_of("te.if_then_else", "te.if_then_else", "tir.Select")
        return Choice(spelling, condition, then, cast(otherwise, then.dtype))

    def conjunction(self, tests):
        if len(tests) == 1:
            return tests[0]
        return apply("&" if len(tests) == 2 and self.chance(0.3) else "all", *tests)

    def operand(self, axes, dtype):
        """Something to combine with: another tensor, a broadcast input, an axis or a scalar."""
        kind = self.weighted({"tensor": 4, "input": 3, "axis": 1.5, "scalar": 1, "constant": 2})
        plain = [axis for axis in axes if axis.begin == Const(0) and self.is_size(axis.end)]
        if kind == "tensor" and self.readable:
            return self.read_along(self.rng.choice(self.readable), axes)
        if kind == "input":
            spanned = self.some_of(plain)[-3:]
            spanned = self.shuffled(spanned) if self.chance(0.25) else spanned
            tensor = self.input([axis.end for axis in spanned], dtype if self.chance(0.8) else None)
            return Load(tensor, tuple(axis.var for axis in spanned))
        if kind == "axis" and axes:
            return self.rng.choice(axes).var * self.one_of(1, 1, 2) - self.one_of(0, 0, 3)
        if kind == "scalar":
            dtype = self.one_of("int32", "int32", "float32", "float32", "int64", "float64")
            number = float if is_float(dtype) else int
            return self.variable("a", dtype, [number(self.rng.randint(-4, 6)) for _ in self.calls])
        return self.constant(dtype)

    def is_size(self, expr):
        """Whether `expr` is the same all through a call."""
        return all(node in self.variables for node in walk(expr) if isinstance(node, Var | Load))

    def condition(self, axes, value):
        """A test of the position or of `value`."""
        if axes and self.chance(0.55):
            first, second = self.rng.choice(axes), self.rng.choice(axes)
            other = first.end // 2 if first is second else second.var
            test = self.one_of(
                apply(self.one_of("==", "!="), first.var % self.one_of(2, 3, 4), 1),
                apply(self.one_of("<", "<=", ">=", "!="), first.var, other),
            )
        elif value.dtype == "bool":
            test = value
        else:
            test = apply(self.rng.choice(COMPARISONS), value, self.constant(value.dtype))
        if self.chance(0.15):
            return apply(self.one_of("all", "any", "&", "|"), test, self.condition(axes, value))
        return apply("~", test) if self.chance(0.08) else test

    def combine(self, left, right, axes):
        if "bool" in (left.dtype, right.dtype) or self.chance(0.8):
            right = cast(right, left.dtype)
        if self.chance(0.1):
            return self.choice(self.condition(axes, left), left, right)
        if left.dtype == "bool":
            return apply(self.one_of("all", "any", "!=", "!="), left, right)
        weights = {"+": 10, "-": 6, "*": 5, "min": 1, "max": 1.5}
        if not is_float(left.dtype) and not is_float(right.dtype):
            weights |= {"//": 1, "%": 1}
        return apply(self.weighted(weights), left, right)

    def embellish(self, value, axes, counts=(0, 0, 1)):
        for _ in range(self.rng.choice(counts)):
            value = self.combine(value, self.operand(axes, value.dtype), axes)
        return cast(value, self.dtype()) if self.chance(0.15) else value
