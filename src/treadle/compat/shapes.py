"""Shapes that also act as lists, which is what a slice of one is in TVM."""

from typing import Any


class Shape(tuple[Any, ...]):
    __slots__ = ()
    __hash__ = tuple.__hash__

    def __getitem__(self, where: Any) -> Any:
        found = super().__getitem__(where)
        return Shape(found) if isinstance(where, slice) else found

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if isinstance(other, list | tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        if isinstance(other, list):
            return [*other, *self]
        return Shape((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return super().__eq__(tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return super().__ne__(tuple(other) if isinstance(other, list) else other)


class ShapeAttribute:
    """It has no `__get__`, so that reading a shape stays a plain look-up."""

    def __set__(self, tensor: object, shape: Any) -> None:
        vars(tensor)["shape"] = Shape(shape)
