"""The reasons for guards and barriers, which passes carry along for `explain`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from treadle.ir.expr import Expr, Var
from treadle.ir.memory import Thread
from treadle.ir.stmt import If, Stmt

# The loop of each virtual thread also counts as an axis of its own, by its variable.
Axes = frozenset[Thread | Var]


class Reason(str):
    """A sentence, with the stage, loop variable or buffer that it concerns. No pass acts on it."""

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
    """`body` under the conditions of `guards`, the first outermost."""
    for guard in reversed(guards):
        body = If(guard.condition, body, reason=guard.reason)
    return body
