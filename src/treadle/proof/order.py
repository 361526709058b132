"""Program order: which of two events a thread reaches first."""

from collections.abc import Mapping

from treadle.proof.meaning import Loop
from treadle.proof.model import Event
from treadle.proof.terms import (
    FALSE,
    TRUE,
    Form,
    Formula,
    Symbol,
    every,
    is_zero,
    not_negative,
    some,
)

Iteration = Mapping[Symbol, Form]


def common_loops(first: Event, second: Event) -> list[Loop]:
    return [a for a, b in zip(first.loops, second.loops, strict=False) if a is b]


def value_of(loop: Loop, values: Iteration) -> Form:
    return values.get(loop.var) or Form.of(loop.var)


def comes_before(
    first: Event, its_values: Iteration, second: Event, other_values: Iteration
) -> Formula:
    """Loop variables have the given values, or else their own. Threads are not ordered."""
    formula: Formula = TRUE if first.time < second.time else FALSE
    for loop in reversed(common_loops(first, second)):
        if loop.thread is None:
            gap = value_of(loop, other_values) - value_of(loop, its_values)
            formula = some([not_negative(gap - 1), every([is_zero(gap), formula])])
    return formula
