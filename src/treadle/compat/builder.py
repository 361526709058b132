"""The IR builder, with its parameters as they were before 0.8 too."""

from contextlib import AbstractContextManager
from typing import Any

from treadle.ir.expr import Expr
from treadle.tir import ir_builder

__all__ = ["IRBuilder", "create"]


class IRBuilder(ir_builder.IRBuilder):
    def for_range(
        self,
        begin: Any,
        end: Any,
        name: str = "i",
        dtype: object = None,
        kind: str = "serial",
        *,
        for_type: str | None = None,
    ) -> AbstractContextManager[Expr]:
        return super().for_range(begin, end, name, dtype, for_type or kind)

    def allocate(
        self,
        dtype: object,
        shape: Any,
        name: str = "buf",
        axis_separators: Any = None,
        scope: str = "",
    ) -> ir_builder.BufferPointer:
        if isinstance(axis_separators, str):  # The scope used to come fourth.
            axis_separators, scope = None, axis_separators
        return super().allocate(dtype, shape, name, axis_separators, scope)


def create() -> IRBuilder:
    return IRBuilder()
