"""`tvm.lower`, `tvm.build` and `IRModule`, with the signatures of every TVM release."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import treadle
from treadle import te
from treadle.compat import config, rules
from treadle.compat.targets import Target
from treadle.compat.unsupported import StandIn, refusal
from treadle.driver.lower import LoweredFunction
from treadle.errors import ArgumentError, TreadleError, warn
from treadle.lowering.lower import states_of
from treadle.runtime import Module
from treadle.tir import PrimFunc


class _ModuleKind(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, LoweredFunction) or super().__instancecheck__(instance)


class IRModule(metaclass=_ModuleKind):
    """Functions by name, for `build`. What `lower` gives counts as one too."""

    def __init__(self, functions: Mapping[str, Any] | None = None) -> None:
        self.functions: dict[str, Any] = {}
        for name, function in (functions or {}).items():
            self[name] = function

    @staticmethod
    def from_expr(expr: Any) -> "IRModule":
        _refuse_stand_in(expr)
        is_by_hand = isinstance(expr, PrimFunc)
        name = expr.attrs.get("global_symbol", "main") if is_by_hand else getattr(expr, "name", "")
        return IRModule({name: expr})

    def __setitem__(self, name: str, function: Any) -> None:
        _refuse_stand_in(function)
        if not isinstance(function, PrimFunc | LoweredFunction):
            raise ArgumentError(
                f"an IRModule holds what tvm.lower and tir.PrimFunc give, not {function!r}"
            )
        self.functions[name] = function

    def __getitem__(self, name: str) -> Any:
        if name not in self.functions:
            raise ArgumentError(
                f"this module has no function {name!r}", hint=f"it has {', '.join(self.functions)}"
            )
        return self.functions[name]

    def update(self, other: Any) -> None:
        self.functions |= other.functions

    def script(self, **options: Any) -> str:
        return str(self)

    def __repr__(self) -> str:
        return "\n\n".join(map(str, _lowered(self)))


def _refuse_stand_in(given: object) -> None:
    if isinstance(given, StandIn):
        raise refusal(given.__name__)


def _lowered(module: IRModule) -> list[LoweredFunction]:
    return [treadle.lower(each, name=name) for name, each in module.functions.items()]


def _printable(schedule: te.Schedule, args: Sequence[Any], binds: Mapping[Any, Any]) -> list[Any]:
    """Arguments for printing may repeat a tensor, name an old one or omit an input."""

    def is_stale(arg: Any) -> bool:
        is_computed = isinstance(arg, te.Tensor) and not isinstance(arg.op, te.PlaceholderOp)
        return is_computed and arg not in schedule

    states = states_of(schedule)
    inputs = [s.op.output(0) for s in schedule.stages if isinstance(s.op, te.PlaceholderOp)]
    listed = {each for each in args if isinstance(each, te.Tensor)}
    listed |= {tensor for tensor, buffer in binds.items() if any(buffer is each for each in args)}
    omitted = [each for each in inputs if each not in listed and each not in states]
    given = {id(each): each for each in (*args, *omitted)}.values()
    return [te.placeholder(x.shape, x.dtype, x.name) if is_stale(x) else x for x in given]


def lower(
    inp: Any = None,
    args: Any = None,
    name: str = "main",
    binds: Any = None,
    simple_mode: bool = False,
    *,
    sch: Any = None,
    **options: Any,
) -> Any:
    """The loop nest of a schedule, to print or to build."""
    inp = sch if inp is None else inp
    _refuse_stand_in(inp)
    if type(inp) is IRModule:
        return IRModule({each.name: each for each in _lowered(inp)})
    if simple_mode and isinstance(inp, te.Schedule) and isinstance(args, list | tuple):
        args = _printable(inp, args, binds or {})
    return treadle.lower(inp, args, name, binds, simple_mode, **options)


def _flat(inputs: Any) -> list[Any]:
    _refuse_stand_in(inputs)
    if isinstance(inputs, list | tuple):
        return [function for each in inputs for function in _flat(each)]
    return _lowered(inputs) if type(inputs) is IRModule else [inputs]


def build(
    inputs: Any = None,
    args: Any = None,
    target: Any = None,
    target_host: Any = None,
    runtime: Any = None,
    name: Any = "default_function",
    binds: Any = None,
    *,
    sch: Any = None,
    **options: Any,
) -> Module:
    """Compile a schedule with its arguments, what `lower` gave, or a list of those."""
    inputs = sch if inputs is None else inputs
    if isinstance(runtime, str):  # `name` and `binds` came fifth and sixth before 0.9.
        runtime, name, binds = None, runtime, binds if isinstance(name, str) else name
    if isinstance(args, str | treadle.target.Target) and target is None:
        args, target = None, args
    if isinstance(inputs, Mapping):
        if len(inputs) != 1:
            raise refusal("one module for several targets")
        ((target, inputs),) = inputs.items()
    if config.option("instrument_bound_checkers"):
        options.setdefault("checked", True)
    chosen = Target(target or Target.current() or "llvm", target_host or None)
    functions = _flat(inputs)
    if rules.are_in_use():
        lowered = [treadle.lower(each, args, name, binds) for each in functions]
        functions, args, binds = [rules.applied(x, chosen.kind.name) for x in lowered], None, None
    make = functools.partial(
        treadle.build, functions, args, runtime=runtime, name=name, binds=binds, **options
    )
    module = make(target=chosen)
    if chosen.kind.is_cpu and (missing := chosen.processor.missing_on_host):
        # Tutorials name their author's processor, so build again for this one. Code that uses the
        # missing instructions by name cannot be built again, and refuses to be called.
        with contextlib.suppress(TreadleError):
            twin = make(target="llvm")
            module._kernels, module._entry = twin._kernels, twin._entry
            warn(
                f"this machine lacks {', '.join(missing)}, so calls run code for this machine; "
                f'get_source and saved files have the code for "{chosen}"',
                hint='build for "llvm", which means this machine',
            )
    return module
