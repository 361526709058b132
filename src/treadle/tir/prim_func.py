"""`tir.PrimFunc`: a whole function, written by hand."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import ExpressionError, user_source
from treadle.ir.dtypes import HANDLE
from treadle.ir.expr import Var
from treadle.ir.printer import format_function
from treadle.ir.stmt import Function
from treadle.tensor.buffers import DataVar, DeclaredBuffer
from treadle.tensor.statements import as_statement


class PrimFunc:
    """`params` are buffers and scalar variables. Give it to `lower` or `build`."""

    def __init__(
        self,
        params: Sequence[DeclaredBuffer | Var],
        body: Any,
        ret_type: None = None,
        buffer_map: Mapping[Var, DeclaredBuffer] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        if ret_type is not None:
            raise ExpressionError("a kernel returns nothing", hint="write the result to a buffer")
        self.params: list[DeclaredBuffer | Var] = []
        for given in params:
            param: Any = (buffer_map or {}).get(given, given) if isinstance(given, Var) else given
            param = param.buffer if isinstance(param, DataVar) else param
            is_scalar = isinstance(param, Var) and param.dtype is not HANDLE
            if not is_scalar and not isinstance(param, DeclaredBuffer):
                raise ExpressionError(
                    f"a parameter must be a buffer or a scalar variable, not {param!r}",
                    hint="make buffers with tir.decl_buffer",
                )
            if any(param is other for other in self.params):
                raise ExpressionError(f"{param.name} is among the parameters twice")
            self.params.append(param)
        self.body = as_statement(body, "the body of a function")
        self.attrs, self.source = dict(attrs or {}), user_source()

    def with_attr(
        self, attr_key_or_dict: str | Mapping[str, Any], attr_value: Any = None
    ) -> PrimFunc:
        """A copy with more attributes. "global_symbol" names it, and no other has any effect."""
        given = attr_key_or_dict
        more = {given: attr_value} if isinstance(given, str) else given
        result = copy.copy(self)
        result.attrs = {**self.attrs, **more}
        return result

    def __repr__(self) -> str:
        name = str(self.attrs.get("global_symbol", "main"))
        return format_function(Function(name, tuple(self.params), frozenset(), self.body))
