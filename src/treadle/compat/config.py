"""`build_config` and `PassContext`. Most of their options are hints that change no result."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

from treadle import te
from treadle.compat.unsupported import refusal

_DEFAULTS = {
    "auto_unroll_max_depth": 8,
    "auto_unroll_max_extent": 0,
    "auto_unroll_max_step": 0,
    "data_alignment": -1,
    "instrument_bound_checkers": False,
    "offset_factor": 0,
    "unroll_explicit": True,
}

_entered: ContextVar[tuple["_Scope", ...]] = ContextVar("entered options", default=())


class _Scope:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {name.removeprefix("tir."): value for name, value in options.items()}
        # Leaving out a pass could change the result.
        if self._options.get("add_lower_pass"):
            raise refusal("a custom pass (add_lower_pass)")

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    @classmethod
    def current(cls) -> Self:
        found = [each for each in _entered.get() if isinstance(each, cls)]
        return found[-1] if found else cls()  # type: ignore[call-arg]


class BuildConfig(_Scope):
    """Each option is an attribute."""

    def __init__(self, **options: Any) -> None:
        super().__init__(options)
        vars(self).update(_DEFAULTS | options)


class PassContext(_Scope):
    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Sequence[str] | None = None,
        disabled_pass: Sequence[str] | None = None,
        instruments: Sequence[Any] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if instruments:
            raise refusal("tvm.instrument")
        super().__init__(config or {})
        self.opt_level, self.config = opt_level, dict(config or {})
        self.required_pass = list(required_pass or ())
        self.disabled_pass = list(disabled_pass or ())


build_config, current_build_config = BuildConfig, BuildConfig.current


def option(name: str) -> Any:
    """Its value in the innermost scope."""
    scopes = _entered.get()
    return (scopes[-1]._options if scopes else {}).get(name, _DEFAULTS[name])


def decl_tensor_intrin(
    op: Any,
    fcompute: Callable[..., Any],
    name: str = "tensor_intrin",
    binds: Any = None,
    scalar_params: Any = None,
    default_buffer_params: Mapping[str, Any] | None = None,
) -> te.TensorIntrin:
    """An intrinsic. An enclosing `build_config` shapes the buffers that `binds` leaves out."""
    layout = {each: option(each) for each in ("offset_factor", "data_alignment")}
    layout |= default_buffer_params or {}
    return te.decl_tensor_intrin(op, fcompute, name, binds, scalar_params, layout)
