"""The simplifier, the prover and the bounds, against every point of small loop nests."""

import itertools
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.arith.evaluate import evaluate
from treadle.arith.facts import Facts
from treadle.arith.intervals import extreme
from treadle.arith.simplify import linear, simplify
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Cast, Op, Select, SizeVar, Var, index_constant

OPERATORS = [Op.ADD, Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.MIN, Op.MAX, Op.TRUNCDIV]
COMPARISONS = [Op.LT, Op.LE, Op.GT, Op.GE, Op.EQ, Op.NE]
SIDE = 9


def draw_index(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(leaves) if rng.random() < 0.75 else index_constant(rng.randint(-4, 9))
    a, b = draw_index(rng, leaves, depth - 1), draw_index(rng, leaves, depth - 1)
    op = rng.choice(OPERATORS)
    if op in (Op.MUL, Op.FLOORDIV, Op.FLOORMOD) and rng.random() < 0.7:
        b = index_constant(rng.choice([-2, 0, 2, 2, 3, 4, 4, 8]))
    return Select(draw_condition(rng, leaves, 1), a, b) if rng.random() < 0.05 else Binary(op, a, b)


def draw_condition(rng, leaves, depth):
    sides = draw_index(rng, leaves, depth), draw_index(rng, leaves, depth)
    return Binary(rng.choice(COMPARISONS), *sides)


@pytest.mark.slow
@settings(max_examples=600, derandomize=True, database=None, deadline=None)
@given(st.binary(min_size=5, max_size=5))
def test_what_is_derived_holds_at_every_point(seed):
    rng, n = random.Random(seed), SizeVar("n")
    loops = [Var(name, INDEX) for name in "ijk"]
    points = np.array(list(itertools.product(range(SIDE), repeat=4))).T

    def values(expr):
        columns = dict(zip([n, *loops], points, strict=True))
        return np.broadcast_to(evaluate([expr], columns.get)[0], points.shape[1])

    leaves, facts, extents = [Cast(INDEX, n)], Facts(), {}
    for var in loops:
        extent = index_constant(rng.randint(1, SIDE))
        extent = extent if rng.random() < 0.5 else draw_index(rng, leaves, 2)
        extents[var] = simplify(extent, facts)
        points = points[:, values(var) < values(extent)]
        leaves, facts = [*leaves, var], facts.within(var, extents[var])
        if rng.random() < 0.4:
            guard = draw_condition(rng, leaves, 2)
            points, facts = points[:, values(guard)], facts.assuming(simplify(guard, facts))

    index, condition = draw_index(rng, leaves, 3), draw_condition(rng, leaves, 2)
    form, actual = linear(index, facts), values(index)
    assert (values(form.expr()) == actual).all(), f"{index} is not {form}"
    assert (values(simplify(condition, facts)) == values(condition)).all(), str(condition)
    assert ((facts.least(form) <= actual) & (actual <= facts.greatest(form))).all(), str(index)
    running = {var: extents[var] for var in loops[rng.randrange(3) :]}
    for upper, holds in ((False, np.less_equal), (True, np.greater_equal)):
        if (bound := extreme(form, running, facts, upper)) is not None:
            assert bound.variables.isdisjoint(running)
            assert holds(values(bound.expr()), actual).all(), f"{bound} does not bound {index}"
