"""Workloads, which are functions that declare tensors, and the graphs that they declare."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle import te
from treadle.analysis.flop import compute_flop
from treadle.autoscheduler import autoschedule, plan_count
from treadle.errors import TuningError, warn
from treadle.tensor.digests import FormulaDigest
from treadle.tensor.operation import producers_first
from treadle.tune.plain import deserialize_args, serialize_args
from treadle.tune.task import Program

__all__ = [
    "ComputeDAG",
    "make_workload_key",
    "register_workload",
    "register_workload_tensors",
    "workload_key_to_tensors",
]

Workload = Callable[..., Sequence[te.Tensor]]
_registry: dict[str, Workload] = {}
# By the whole key, which has no function.
_graphs: dict[str, list[te.Tensor]] = {}


def register_workload(func_name: Any, f: Workload | None = None, override: bool = False) -> Any:
    """Name a function that takes plain values and gives the kernel's tensors, in order."""
    if callable(func_name):
        func_name, f = _name_of(func_name), func_name
    if not isinstance(func_name, str):
        raise TuningError(f"register_workload takes a function or a name, not {func_name!r}")

    def register(function: Workload) -> Workload:
        if func_name in _registry and not override:
            raise TuningError(
                f"the workload {func_name} has been registered already",
                hint="pass override=True to replace it",
            )
        _registry[func_name] = function
        return function

    return register if f is None else register(f)


def register_workload_tensors(workload_key: str, tensors: Sequence[te.Tensor]) -> str:
    _graphs[workload_key] = list(tensors)
    return workload_key


def _name_of(function: Any) -> str:
    return str(getattr(function, "__qualname__", function))


def workload_named(func: Any) -> Workload:
    if callable(func):
        return func  # type: ignore[no-any-return]
    if func not in _registry:
        raise TuningError(
            f"there is no workload called {func!r}",
            hint="put @auto_scheduler.register_workload on its function, and import that first",
        )
    return _registry[func]


def make_workload_key(func: Any, args: Sequence[Any]) -> str:
    """The JSON text of [name, *args]."""
    if not isinstance(args, list | tuple):
        raise TuningError(f"the arguments of a workload must be a tuple, not {args!r}")
    function = workload_named(func)
    names = (name for name, each in _registry.items() if each is function)
    name = func if isinstance(func, str) else next(names, _name_of(func))
    return json.dumps([name, *serialize_args(args)])


def parts_of(workload_key: str) -> Any:
    """What a key holds, so that its spacing does not matter."""
    with contextlib.suppress(ValueError):
        if isinstance(parts := json.loads(workload_key), list) and parts:
            return serialize_args(parts)
    return (workload_key,)


def workload_key_to_tensors(workload_key: str) -> Sequence[te.Tensor]:
    if workload_key in _graphs:
        return _graphs[workload_key]
    name, *args = parts_of(workload_key)
    return workload_named(name)(*deserialize_args(args))


class State(NamedTuple):
    """A plan of `autoschedule` for a target, or with no plan the unscheduled program."""

    plan: int | None = None
    target: Any = None
    # Whether it stands for steps that TVM logged.
    is_foreign: bool = False


def _line(op: te.Operation) -> str:
    if isinstance(op, te.ComputeOp):
        values = ", ".join(map(str, op.body))
        return f"{op.name}({', '.join(each.name for each in op.axis)}) = {values}"
    kind = type(op).__name__.removesuffix("Op").upper()
    return f"{op.name} = {kind} [{', '.join(map(str, op.shape))}]"


class ComputeDAG:
    """The tensors of a kernel, from a list of them or from a workload's key."""

    init_state = State()

    def __init__(self, compute_or_sche: Any) -> None:
        given = compute_or_sche
        tensors = workload_key_to_tensors(given) if isinstance(given, str) else given
        is_list = isinstance(tensors, list | tuple) and all(
            isinstance(e, te.Tensor) for e in tensors
        )
        if not is_list or all(isinstance(each.op, te.PlaceholderOp) for each in tensors):
            raise TuningError(
                f"a workload must give a list of its input and output tensors, not {tensors!r:.80}",
                hint="end it with `return [A, B, C]`",
            )
        self.tensors = list(tensors)
        self._results = [e.op for e in tensors if not isinstance(e.op, te.PlaceholderOp)]
        self.ops = producers_first(self._results)

    @property
    def flop_ct(self) -> float:
        """The operations of one call, or -1 if they cannot be counted."""
        with contextlib.suppress(TuningError):
            return float(compute_flop(te.create_schedule(self._results)))
        return -1.0

    def workload_key(self) -> str:
        formula = FormulaDigest(()).of(self.tensors, self._results)
        return json.dumps([formula, *serialize_args(each.shape for each in self.tensors)])

    def get_init_state(self) -> State:
        return self.init_state

    def infer_bound_from_state(self, state: State) -> State:
        return state

    def apply_steps_from_state(self, state: State, layout_rewrite: Any = None) -> Program:
        """The schedule and the arguments, which keep their shapes."""
        if not isinstance(state, State):
            raise TuningError(f"expected a state, such as a record's inp.state, not {state!r}")
        plan = state.plan
        if state.is_foreign:
            warn(
                "TVM wrote this record, and Treadle cannot replay its steps, so it gives its own "
                "schedule",
                hint="tune the task to time Treadle's plans; the same log will do",
            )
        elif plan and plan >= plan_count(self.tensors, state.target):
            warn(f"there is no plan {plan} of this workload here, so the first is used")
            plan = 0
        if plan is None:
            return te.create_schedule(self._results), list(self.tensors)
        return autoschedule(self.tensors, state.target, plan=plan)

    def print_python_code_from_state(self, state: State) -> str:
        return self.apply_steps_from_state(state)[0].script()

    def __repr__(self) -> str:
        return "".join(f"{_line(op)}\n" for op in self.ops)
