"""Emulated classes, for IR nodes that have a class of their own in TVM but not in Treadle."""

from collections.abc import Callable
from typing import Any


class Kind(type):
    """Calling such a class makes a node of Treadle's, and `isinstance` recognises one."""

    make: Callable[..., Any]
    holds: Callable[[Any], bool]

    def __call__(cls, *args: Any, span: object = None, **options: Any) -> Any:
        return cls.make(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return cls.holds(instance)


def kind(name: str, make: Callable[..., Any], test: Any, **members: Any) -> Any:
    """`test` is a class, a union of classes, or a function of a node."""
    is_function = callable(test) and not isinstance(test, type)
    holds = test if is_function else lambda node: isinstance(node, test)
    return Kind(name, (), {"make": staticmethod(make), "holds": staticmethod(holds), **members})
