"""Choose padding values whose extra terms leave a reduction's accumulators unchanged."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from treadle.arith.evaluate import Values, evaluate
from treadle.arith.linear import Linear
from treadle.ir.dtypes import DType
from treadle.ir.expr import COMPARISONS, Binary, Expr, Indexable, Load, Var
from treadle.ir.ops import const, max_value, min_value
from treadle.ir.walk import loads, post_order, rewrite
from treadle.tensor.reduction import Combiner

_TRIALS = 200
_MOST_PADDED_OPERANDS = 4


def _extremes(dtype: DType) -> list[Expr]:
    if dtype.is_float:
        return [const(-math.inf, dtype), const(math.inf, dtype)]
    return [min_value(dtype), max_value(dtype)]


def _trial_values(dtype: DType, random: np.random.Generator) -> Values:
    pool: list[Any] = [0, 1, 2, 7, *([-3] if dtype.is_float or dtype.limits[0] else [])]
    pool += [-math.inf, math.inf, math.nan] if dtype.is_float else dtype.limits
    return random.choice(np.array(pool, object), _TRIALS).astype(dtype.numpy)


def _is_picked_by(load: Load, var: Var, points: Collection[Var]) -> bool:
    """Whether no two iterations of `var` read the same element."""
    if any(index.has_loads for index in load.indices):
        return False
    forms = [Linear.of(index) for index in load.indices]
    return any(var in f.terms and f.without(var).variables.isdisjoint(points) for f in forms)


def neutral_padding(
    combiner: Combiner, terms: Sequence[Expr], cut: Collection[Var], points: Collection[Var]
) -> dict[Indexable, Expr] | None:
    """What to fill each operand with beyond the end of the axes `cut`, if anything is safe.

    An operand that is not filled there holds real data, infinities and NaN included.
    """
    read = loads(terms)
    sources = [load.source for load in read]
    filled = {
        var: [e for e in read if sources.count(e.source) == 1 and _is_picked_by(e, var, points)]
        for var in cut
    }
    operands = list(dict.fromkeys(load.source for each in filled.values() for load in each))
    if len(operands) > _MOST_PADDED_OPERANDS or any(
        e.has_calls for e in (*terms, *combiner.results)
    ):
        return None
    choices = [[const(0, e.dtype), *_extremes(e.dtype), const(1, e.dtype)] for e in operands]
    for chosen in itertools.product(*choices):
        padding = dict(zip(operands, chosen, strict=True))
        constants = [
            {load.serial: padding[load.source] for load in each} for each in filled.values()
        ]
        # A point may lie beyond several ends at once.
        for count in range(1, len(constants) + 1):
            groups = itertools.combinations(constants, count)
            merged = ({k: v for part in group for k, v in part.items()} for group in groups)
            if not all(_changes_nothing(combiner, terms, each) for each in merged):
                break
        else:
            return padding
    return None


def _changes_nothing(combiner: Combiner, terms: Sequence[Expr], constants: dict[int, Expr]) -> bool:
    stand_ins: dict[int, Expr] = {}

    def padded(node: Expr) -> Expr | None:
        if node.serial in constants:
            return constants[node.serial]
        is_data = isinstance(node, Load | Var)
        return stand_ins.setdefault(node.serial, Var("data", node.dtype)) if is_data else None

    extra = [rewrite(each, before=padded) for each in terms]
    # Trying a few values shows nothing about a comparison with one that was not tried.
    if any(
        isinstance(e, Binary) and e.op in COMPARISONS and e.variables for e in post_order(extra)
    ):
        return False
    random = np.random.default_rng(0)
    drawn: dict[int, Values] = {}

    def value_of(node: Expr) -> Values:
        return drawn.setdefault(node.serial, _trial_values(node.dtype, random))

    count = len(terms)
    results = evaluate([*combiner.totals, *combiner.combine(combiner.totals, extra)], value_of)
    return all(
        np.all((before == after) | (np.isnan(before) & np.isnan(after)))
        for before, after in zip(results[:count], results[count:], strict=True)
    )
