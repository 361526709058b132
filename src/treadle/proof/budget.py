"""Limits on the work of a proof, so that no program can make the verifier hang."""

# For one question, by isl's own count, which is of allocations and pivots.
ISL_OPERATIONS = 100_000
# A step is one case of a search, or one pair of accesses.
_STEPS_PER_OBLIGATION = 400
# An obligation that depends on data can at best be proved, and seldom is if that takes long.
_STEPS_ON_DATA = 80
# A whole function gets this many, and some more for each access.
_STEPS_PER_FUNCTION, _STEPS_PER_ACCESS = 1_500, 20
# What it costs when isl gives up.
GIVING_UP = 200


class OutOfBudget(Exception):
    pass


class Budget:
    def __init__(self, accesses: int) -> None:
        self._in_all = _STEPS_PER_FUNCTION + _STEPS_PER_ACCESS * accesses
        self._left = _STEPS_PER_OBLIGATION

    def renew(self, is_on_data: bool = False) -> None:
        """Start on an obligation. When the function's share is gone, it still gets a few steps."""
        share = _STEPS_ON_DATA if is_on_data else _STEPS_PER_OBLIGATION
        self._left = max(min(share, self._in_all), 12)

    @property
    def is_spent(self) -> bool:
        """Whether the function's share is gone, and as much again."""
        return self._in_all < -_STEPS_PER_FUNCTION

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        self._in_all -= steps
        if self._left < 0:
            raise OutOfBudget
