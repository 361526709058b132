"""What a traced function gets in place of a Python float."""

import operator
import sys
from collections.abc import Callable
from typing import Any

from treadle.ir import callers, tracing
from treadle.ir.dtypes import FLOAT64
from treadle.ir.expr import Expr, FloatImm, IntImm, WeakCast
from treadle.ir.ops import cast


def _as_float64(value: object) -> Expr | None:
    """None unless it would be a Python number outside a trace."""
    if isinstance(value, RunTimeFloat):
        return value.value
    if type(value) in (int, float) or isinstance(value, IntImm):
        return FloatImm(FLOAT64, float(value))  # type: ignore[arg-type]
    is_size = isinstance(value, Expr) and value.dtype.is_integer and tracing.tracer_for(value)
    return cast(value, FLOAT64) if is_size else None


def _method(name: str, is_reflected: bool = False) -> Any:
    apply: Callable[[Any, Any], Any] = getattr(operator, name)
    inherited = getattr(WeakCast, f"__{'r' * is_reflected}{name}__")

    def method(self: "RunTimeFloat", other: object) -> Any:
        if (number := _as_float64(other)) is None:
            return inherited(self, other)
        result = apply(number, self.value) if is_reflected else apply(self.value, number)
        is_float = isinstance(result, Expr) and result.dtype is FLOAT64
        return RunTimeFloat(result) if is_float else result

    return method


class RunTimeFloat(WeakCast):
    """Among Python's numbers it is a float64, so `1 - 0.99999` and `p > 0` are as in Python.

    It takes the dtype of the first element that it meets.
    """

    __slots__ = ()

    __add__, __radd__ = _method("add"), _method("add", True)
    __sub__, __rsub__ = _method("sub"), _method("sub", True)
    __mul__, __rmul__ = _method("mul"), _method("mul", True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", True)
    __pow__, __rpow__ = _method("pow"), _method("pow", True)
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
    __eq__, __ne__, __hash__ = _method("eq"), _method("ne"), WeakCast.__hash__

    def __neg__(self) -> Expr:
        return RunTimeFloat(-self.value)

    def __abs__(self) -> Expr:
        return RunTimeFloat(abs(self.value))

    def __bool__(self) -> bool:
        return bool(self.value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For the user's code, `isinstance(p, float)` holds."""
        is_traced = tracing.current.get() and callers.user_frame(sys._getframe(1))
        return float if is_traced else RunTimeFloat
