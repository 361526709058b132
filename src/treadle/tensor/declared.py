"""What all that a user declares has in common."""

from typing import Self


class Declared:
    """It never changes, and is told from others by identity. So a copy of a schedule shares it."""

    __slots__ = ()

    def same_as(self, other: object) -> bool:
        return self is other

    def __deepcopy__(self, memo: object) -> Self:
        return self
