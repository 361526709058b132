"""The work that a proof may take, so that no program can make the verifier hang."""

# For one question, by isl's own count, which is of allocations and pivots.
ISL_OPERATIONS = 300_000
# A step is one case of a search, or one pair of accesses.
_STEPS_PER_OBLIGATION = 2_000
# A whole function gets this many, and some more for each access.
_STEPS_PER_FUNCTION, _STEPS_PER_ACCESS = 10_000, 50
# What it costs when isl gives up.
GIVING_UP = 1_000


class OutOfBudget(Exception):
    pass


class Budget:
    def __init__(self, accesses: int) -> None:
        self._in_all = _STEPS_PER_FUNCTION + _STEPS_PER_ACCESS * accesses
        self._left = _STEPS_PER_OBLIGATION

    def renew(self) -> None:
        """Start on an obligation. When the function's share is gone, it still gets a few steps."""
        self._left = max(min(_STEPS_PER_OBLIGATION, self._in_all), 8)

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        self._in_all -= steps
        if self._left < 0:
            raise OutOfBudget
