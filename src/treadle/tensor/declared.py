"""The base class of axes, tensors, operations, buffers and intrinsics."""

from typing import Self


class Declared:
    """Immutable, and compared by identity. So a deep copy of a schedule shares it."""

    __slots__ = ()

    def same_as(self, other: object) -> bool:
        return self is other

    def __deepcopy__(self, memo: object) -> Self:
        return self
