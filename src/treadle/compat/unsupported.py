"""Stand-ins for the parts of TVM that Treadle lacks. Naming one is harmless, and using it fails."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from treadle.errors import TreadleError

_GUIDE = "docs/migrating.md lists what runs and what is absent"
_BY_HAND = "declare the computation with tvm.te, and schedule it with te.create_schedule"
_PASSES = "Treadle has an IR of its own; print(tvm.lower(s, args)) shows the loops"
_REASONS = {
    "Relay": (
        "relay contrib.graph_executor contrib.graph_runtime auto_scheduler.ApplyHistoryBest "
        "auto_scheduler.extract_tasks",
        _BY_HAND,
    ),
    "Relax": ("relax dlight", _BY_HAND),
    "RPC": ("rpc exec", "build and run in one process, or ship a module with export_library"),
    "RPC runners": (
        "autotvm.RPCRunner autotvm.measure.RPCRunner auto_scheduler.RPCRunner",
        "use LocalRunner, and for other machines measure_option(client=) with a Dask cluster",
    ),
    "the tuning of networks and of topi": (
        "autotvm.apply_graph_best autotvm.graph_tuner autotvm.register_topi_compute "
        "autotvm.register_topi_schedule autotvm.task.extract_from_program",
        "write a template, as docs/tuning.md shows",
    ),
    "TVMScript": ("script tir.Schedule tir.schedule te.create_prim_func", _BY_HAND),
    "hybrid script": ("hybrid te.hybrid", "write the loops with te.extern and tir.ir_builder"),
    "TVM's sketches and their steps": (
        "auto_scheduler.PreloadCustomSketchRule auto_scheduler.feature auto_scheduler.loop_state",
        "take the text of task.print_best(log), and edit that schedule",
    ),
    "MetaSchedule": ("meta_schedule", _BY_HAND),
    "microTVM": ("micro", _GUIDE),
    "TVM's compiler internals": (
        "ir_pass arith transform tir.transform tir.analysis tir.stmt_functor "
        "te.schedule.InferBound te.schedule.ScheduleOps",
        _PASSES,
    ),
    "topi's computes for special layouts and instructions": (
        "topi.generic topi.cuda topi.x86",
        "use the compute of topi.nn, with any of the schedule_* functions",
    ),
}

_is_deferring: ContextVar[bool] = ContextVar("deferring", default=False)


class UnsupportedError(TreadleError, NotImplementedError):
    """A program uses a part of TVM that Treadle lacks."""


class MissingName(UnsupportedError, AttributeError):
    """Also what `hasattr` expects."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not supported by Treadle", hint=_GUIDE)

    def __reduce__(self) -> tuple[Any, ...]:
        return MissingName, (self.message.partition(" ")[0],), vars(self)


def refusal(name: str) -> UnsupportedError:
    for part, (prefixes, hint) in _REASONS.items():
        if f"{name}.".startswith(tuple(f"tvm.{each}." for each in prefixes.split())):
            return UnsupportedError(
                f"{name} is not supported: Treadle leaves out {part}", hint=hint
            )
    return UnsupportedError(f"{name} is not supported by Treadle", hint=_GUIDE)


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Inside, using a stand-in gives a stand-in, which fails when it is used outside."""
    token = _is_deferring.set(True)
    try:
        yield
    finally:
        _is_deferring.reset(token)


class StandIn(ModuleType):
    """A module, a class or a function. Each of its attributes is a stand-in too."""

    def __getattr__(self, name: str) -> Any:
        # Tools probe every object that they meet for such names.
        if name.startswith(("_", "pytest")):
            raise AttributeError(f"{self.__name__} has no attribute {name!r}")
        return vars(self).setdefault(name, StandIn(f"{self.__name__}.{name}"))

    def __call__(self, *args: Any, **options: Any) -> Any:
        if _is_deferring.get():
            return StandIn(self.__name__)
        raise refusal(self.__name__)

    __getitem__ = __enter__ = __exit__ = __index__ = __neg__ = __call__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __call__

    def __iter__(self) -> Iterator[Any]:
        return iter([self()])

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type, ...]:
        self()
        return ()

    def __instancecheck__(self, instance: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def __or__(self, other: object) -> "StandIn":
        """A type annotation such as `X | None` does not count as a use."""
        return self

    __ror__ = __or__

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self.__name__,)

    def __repr__(self) -> str:
        return f"<{self.__name__}, which is not supported by Treadle>"
