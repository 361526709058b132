"""Why a guard or a barrier is there. Passes carry it along, and never act on it."""

from collections.abc import Sequence
from typing import Self

from treadle.ir.stmt import If, Stmt


class Reason(str):
    """Words for people, which also know the unit, the loop variable or the buffer they concern."""

    subject: object

    def __new__(cls, text: str, subject: object) -> Self:
        reason = super().__new__(cls, text)
        reason.subject = subject
        return reason


def under(guards: Sequence[If], body: Stmt) -> Stmt:
    """`body` in the place of each guard's own, the first outermost."""
    for guard in reversed(guards):
        body = If(guard.condition, body, reason=guard.reason)
    return body
