"""Gradients against finite differences of the kernel's own forward pass."""

import random

import numpy as np

import treadle
from treadle import te
from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.ir.walk import substitution

from .guarded import guarded_input, guarded_output

STEP, TOLERANCE, ATTEMPTS = 1e-6, 1e-6, 4

product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "product")
mixing = te.comm_reducer(
    lambda a, b: (a[0] * b[0], a[0] * b[1] + a[1] * b[0]),
    lambda first, second: (te.const(1, first), te.const(0, second)),
    "mixing",
)
largest = te.comm_reducer(
    lambda a, b: tuple(te.if_then_else(b[0] > a[0], y, x) for x, y in zip(a, b, strict=True)),
    lambda first, second: (te.const(-2, first), te.const(0, second)),
    "largest",
)


def paired(results):
    return results[0] + te.tanh(results[1])


class Inputs:
    """The placeholders of a formula, each with a way to draw its data."""

    def __init__(self, n, m):
        self.sizes, self._draws = (n, m), {}
        # The sizes cannot be solved from every shape.
        self.indices([n, m], 1, "sizes")

    def _add(self, shape, dtype, name, draw):
        self._draws[tensor := te.placeholder(shape, dtype, name)] = draw
        return tensor

    def floats(self, shape, name):
        return self._add(
            shape, "float64", name, lambda rng, shape, _: rng.uniform(-1.5, 1.5, shape)
        )

    def indices(self, shape, limit, name):
        def draw(rng, shape, at):
            return rng.integers(0, self.value(limit, at), shape)

        return self._add(shape, "int32", name, draw)

    def starts(self, rows, limit, name):
        def draw(rng, shape, at):
            return np.sort(rng.integers(0, self.value(limit, at) + 1, shape))

        return self._add([rows + 1], "int32", name, draw)

    @property
    def tensors(self):
        return list(self._draws)

    def value(self, size, at):
        if isinstance(size, int):
            return size
        pairs = zip(self.sizes, at, strict=True)
        known = {var: te.const(each) for var, each in pairs if not isinstance(var, int)}
        return int(simplify(substitution(known)(size), Facts()))

    def shape(self, tensor, at):
        return [self.value(each, at) for each in tensor.shape]

    def arrays(self, rng, at):
        draws = self._draws.items()
        return {e: np.asarray(draw(rng, self.shape(e, at), at), e.dtype) for e, draw in draws}


def check(output, given, sizes, order=1, is_scheduled=False):
    """To second order, the first input's gradient is differentiated in turn."""
    claims, results = [], {}
    for level in range(order):
        sources = [each for each in given.tensors if each.dtype.is_float]
        head = given.floats(output.shape, f"head{level}")
        found = te.gradient(output, sources, head)
        claims.append((output, head, dict(zip(sources, found, strict=True))))
        results |= dict.fromkeys([output, *found])
        output = found[0]
    args = [*given.tensors, *results]
    if is_scheduled:
        schedule, args = treadle.autoschedule(args)
    else:
        schedule = te.create_schedule([each.op for each in results])
    kernel, rng, places = (
        treadle.build(schedule, args, target="llvm"),
        np.random.default_rng(0),
        random.Random(0),
    )
    for at in sizes:
        blanks = [np.zeros(given.shape(each, at)) for each in results]

        def call(arrays, blanks=blanks):
            inputs = [guarded_input(each, places) for each in arrays.values()]
            outputs = [guarded_output(each, places) for each in blanks]
            kernel(*(each.array for each in inputs + outputs))
            assert not any(each.stray_offsets().size for each in outputs), "a write went astray"
            return {e: each.array for e, each in zip(results, outputs, strict=True)}

        for claim in claims:
            is_smooth = (
                _compare(call, given.arrays(rng, at), rng, *claim) for _ in range(ATTEMPTS)
            )
            assert any(is_smooth), f"the formula is not smooth at the sizes {at}"


def _compare(call, arrays, rng, output, head, gradients):
    """Along a random direction for each input. False if a kink lies within a step."""
    here = call(arrays)
    assert np.isfinite(here[output]).all(), f"{output.name} is not finite"
    for source, gradient in gradients.items():
        direction = rng.standard_normal(arrays[source].shape)
        ahead, behind = (
            (call(arrays | {source: arrays[source] + direction * step})[output] - here[output])
            / step
            for step in (STEP, -STEP)
        )
        scale = 1 + np.abs(ahead).sum() + np.abs(here[output]).sum() * 1e-2
        if np.abs(ahead - behind).sum() > 100 * TOLERANCE * scale:
            return False
        expected = ((ahead + behind) / 2 * arrays[head]).sum()
        slope = (here[gradient] * direction).sum()
        assert abs(slope - expected) <= TOLERANCE * scale, (
            f"a gradient is wrong: the slope of {output.name} along {source.name} is {expected}, "
            f"not {slope}, with the shape {direction.shape}"
        )
    return True
