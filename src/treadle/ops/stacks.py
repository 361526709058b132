"""The batch dimensions of matmul's operands, which its kernels broadcast without a copy."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from treadle import te


class Stacks:
    """`holders` names the operands that have each dimension, as `Matmul.dimensions` does.

    The result has one dimension for them all, of the size `batch`.
    """

    def __init__(self, holders: Sequence[str]) -> None:
        names = [f"stack{at}" for at in range(len(holders))] if len(holders) > 1 else ["batch"]
        self._holders, self.sizes = holders, [*map(te.size_var, names)][: len(holders)]
        self.batch: Any = functools.reduce(operator.mul, self.sizes) if holders else 1
        # No operand tells the kernel these sizes.
        self.scalars = [size for size, each in zip(self.sizes, holders, strict=True) if not each]

    def shape(self, operand: str) -> list[Any]:
        pairs = zip(self.sizes, self._holders, strict=True)
        return [size if operand in each else 1 for size, each in pairs] or [1]

    def indices(self, operand: str, n: Any) -> list[Any]:
        """The batch indices of the operand's matrix that goes into the result's matrix `n`."""
        digits: list[Any] = []
        for size in reversed(self.sizes):
            digits.insert(0, n % size if len(self.sizes) > 1 else n)
            n //= size
        pairs = zip(digits, self._holders, strict=False)
        return [digit if operand in each else 0 for digit, each in pairs] or [0]
