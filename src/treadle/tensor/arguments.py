"""Helpers for the arguments of declarations and schedule primitives."""

from typing import Any

from treadle.errors import ExpressionError
from treadle.ir.expr import Expr


def as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, tuple | list) else [given]


def not_an_integer(what: str, value: Expr) -> ExpressionError:
    return ExpressionError(
        f"{what} must be an integer, but {value} is {value.dtype}",
        hint='use // for division, or convert with .astype("int32")',
    )
