"""`tir.call_intrin`, with the intrinsic names of every TVM release."""

from typing import Any

from treadle import tir
from treadle.compat import rules, scalars
from treadle.ir.expr import Expr

__all__ = ["call_intrin", "call_pure_intrin"]

_RENAMED = {"fabs": "abs", "tvm_address_of": "address_of", "tvm_if_then_else": "if_then_else"}


def call_intrin(dtype: object, func_name: str | rules.Op, *args: Any) -> Expr:
    """A built-in operation by name, with or without "tir." in front."""
    name = func_name.name if isinstance(func_name, rules.Op) else str(func_name)
    name = name.removeprefix("tir.")
    if name in scalars.__all__:
        return tir.PrimExpr.astype(getattr(scalars, name)(*args), dtype)
    if rules.is_user_defined(name):
        return tir.call_pure_extern(dtype, name, *args)
    return tir.call_intrin(dtype, _RENAMED.get(name, name), *args)


call_pure_intrin = call_intrin
