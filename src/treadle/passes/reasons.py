"""Why a guard or a barrier is there. Passes carry it along, and never act on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from treadle.ir.expr import Expr, Var
from treadle.ir.memory import Thread
from treadle.ir.stmt import If, Stmt

# The loop of each virtual thread also counts as an axis of its own, by its variable.
Axes = frozenset[Thread | Var]


class Reason(str):
    """Words for people, which also know the unit, the loop variable or the buffer they concern."""

    subject: object

    def __new__(cls, text: str, subject: object) -> Self:
        reason = super().__new__(cls, text)
        reason.subject = subject
        return reason


@dataclass(frozen=True, eq=False)
class Guard:
    """A guard that is being sunk into the statements under it."""

    condition: Expr
    # The thread axes along which it may differ.
    axes: Axes
    reason: str


def under(guards: Sequence[If | Guard], body: Stmt) -> Stmt:
    """`body` in the place of each guard's own, the first outermost."""
    for guard in reversed(guards):
        body = If(guard.condition, body, reason=guard.reason)
    return body
