"""Which of two events a thread comes to first."""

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

Steps = Mapping[Symbol, Form]


def common_loops(first: Event, second: Event) -> list[Loop]:
    return [a for a, b in zip(first.loops, second.loops, strict=False) if a is b]


def step_of(loop: Loop, steps: Steps) -> Form:
    return steps.get(loop.step) or Form.of(loop.step)


def comes_before(first: Event, its_steps: Steps, second: Event, other_steps: Steps) -> Formula:
    """Each event has the given steps, or else its own. Threads run side by side."""
    formula: Formula = TRUE if first.time < second.time else FALSE
    for loop in reversed(common_loops(first, second)):
        if loop.thread is None:
            gap = step_of(loop, other_steps) - step_of(loop, its_steps)
            formula = some([not_negative(gap - 1), every([is_zero(gap), formula])])
    return formula
