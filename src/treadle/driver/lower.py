"""`lower`, and the snapshot that it returns."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.driver.pipeline import resolve_target, trace_passes
from treadle.errors import ArgumentError, ScheduleError, user_source, warn
from treadle.ir.check import check_well_formed
from treadle.ir.dtypes import HANDLE
from treadle.ir.expr import IntImm, Var
from treadle.ir.printer import format_function
from treadle.ir.stmt import Function
from treadle.ir.walk import deep_recursion
from treadle.lowering.lower import lower_function, lower_schedule, states_of
from treadle.lowering.record import Record
from treadle.passes import pipeline
from treadle.passes.remarks import collecting_remarks
from treadle.schedule.history import Step
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.tensor.axis import AxisVar
from treadle.tensor.buffers import DeclaredBuffer
from treadle.tensor.extern import ExternOp, check_fits
from treadle.tensor.operation import PlaceholderOp, Tensor
from treadle.tir.prim_func import PrimFunc

__all__ = ["LoweredFunction", "lower"]


class LoweredFunction:
    """A snapshot of a schedule as a loop nest. Print it, or give it to `build`."""

    def __init__(
        self,
        function: Function,
        record: Record,
        history: list[Step],
        omission: str | None,
        by_formula: Collection[object] = (),
    ) -> None:
        self.name, self._function, self._source = function.name, function, user_source()
        self._history, self._steps, self._omission = history, len(history), omission
        self._record = record
        # The outputs that a formula computes, and so writes in full.
        self._by_formula = by_formula
        if pipeline.check_every_pass:
            with deep_recursion():
                check_well_formed(function, "lowering")

    def _warn_of_surprises(self) -> None:
        if self._omission is not None:
            warn(self._omission, source=self._source, hint="list each result among the arguments")
        for step in self._history[self._steps :][:1]:
            warn(
                f"{step.primitive} on {step.stage} at {step.source} came after the call to lower "
                f"at {self._source}, so {self.name} is built without it",
                hint="call lower after the last primitive, or give build the schedule itself",
            )

    def _refuse_late_bind(self) -> None:
        for step in self._history[self._steps :]:
            if step.primitive == "bind":
                raise ScheduleError(
                    f"{self.name} was lowered at {self._source}, before bind was called on "
                    f"{step.stage} at {step.source}, so it does not have that binding",
                    hint="call lower after the last bind, or give build the schedule itself",
                )

    def _trace(self, target: str | Target | None) -> Iterator[str]:
        """The text of the function after each step and each pass that changed it."""
        chosen, machine = resolve_target(target, self._function)
        trace = trace_passes(self._function, machine)
        own = [(title, replace(self._function, body=body)) for title, body in self._record.steps]
        passes = [(f"{title}, for {chosen}", function) for title, function in trace.steps]
        last = None
        for title, function in own + passes:
            if (text := format_function(function)) != last:
                yield f"# After {title}\n{text}\n"
            last = text
        if trace.refusal is not None:
            lines = f"The passes for {chosen} stop here.\n{trace.refusal}".splitlines()
            yield "".join(f"# {line}\n" for line in lines)

    def __repr__(self) -> str:
        return format_function(self._function)


def _omission(schedule: Schedule, args: list[Tensor | Var]) -> str | None:
    """A warning about results that the caller will never see."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    read = {tensor for stage in schedule.stages for tensor in stage.op.input_tensors}
    lost = [each.name for op in schedule.outputs for each in op.results if each not in tensors]
    if not lost:
        return None
    message = f"the result {', '.join(lost)} is not among the arguments, so it is thrown away"
    unused = [t.name for t in tensors if isinstance(t.op, PlaceholderOp) and t not in read]
    return message + (f"; the argument {', '.join(unused)} is never used" if unused else "")


def _argument(schedule: Schedule, arg: object) -> Tensor | Var:
    if isinstance(arg, Var) and not isinstance(arg, AxisVar) and arg.dtype is not HANDLE:
        return arg
    if not isinstance(arg, Tensor):
        raise ArgumentError(
            f"an argument must be a tensor or a te.var, not {arg!r}",
            hint="list the symbolic inputs and outputs here, and pass arrays to the built kernel",
        )
    if arg in schedule:
        return schedule.graph.canonical(arg)
    if not isinstance(arg.op, PlaceholderOp):
        raise ArgumentError(
            f"this schedule does not compute the argument {arg.name} (declared at {arg.op.source})",
            hint=f"add {arg.name}.op to the list given to create_schedule",
        )
    return arg


def _checked_binds(binds: object) -> dict[Tensor, DeclaredBuffer]:
    if not isinstance(binds, Mapping) or not all(isinstance(each, Tensor) for each in binds):
        raise ArgumentError(f"binds must map tensors to buffers, not {binds!r}")
    for tensor, buffer in binds.items():
        check_fits(buffer, tensor.name, tensor.shape, tensor.dtype)
    return dict(binds)


def unit_strides(binds: object) -> dict[Tensor, int]:
    """For each strided tensor, the last dimension that is declared to have the stride 1, or -1."""
    return {
        tensor: max(
            (at for at, e in enumerate(each.strides) if isinstance(e, IntImm) and e.value == 1),
            default=-1,
        )
        for tensor, each in _checked_binds(binds).items()
        if each.strides
    }


def _arguments(
    schedule: Schedule, args: object, binds: Mapping[Tensor, DeclaredBuffer]
) -> list[Tensor | Var]:
    if args is None:
        inputs = [stage.op for stage in schedule.stages if isinstance(stage.op, PlaceholderOp)]
        tensors = [each for op in dict.fromkeys(inputs + schedule.outputs) for each in op.results]
        return [each for each in tensors if each not in states_of(schedule)]
    if not isinstance(args, Iterable) or isinstance(args, Tensor):
        raise ArgumentError(f"the arguments must be a list, not {args!r}")
    checked: dict[Tensor | Var, None] = {}
    for each in args:
        arg = _argument(schedule, next((t for t, b in binds.items() if b is each), each))
        if arg in checked:
            raise ArgumentError(f"{arg.name} is among the arguments twice")
        checked[arg] = None
    return list(checked)


def lower(
    inp: Schedule | PrimFunc | LoweredFunction,
    args: Sequence[Tensor | Var] | None = None,
    name: str = "main",
    binds: Mapping[Tensor, Any] | None = None,
    simple_mode: bool = False,
    *,
    trace: bool = False,
    target: str | Target | None = None,
) -> LoweredFunction:
    """The loop nest of a schedule. Without `args` it takes the placeholders, then the results.

    `binds` gives tensors the buffers of `tir.decl_buffer`, which may then stand in `args`. One
    with `strides` takes a strided array in place: every stride but a 1 is read at the call.
    `simple_mode` changes nothing: the result is always fit to print and to build.
    `trace` prints the code after each pass that changes it, those of `target` included. The result
    is the same for every target.
    """
    if target is not None and not trace:
        raise ArgumentError(
            "lower knows no target: target= only chooses the passes that trace=True shows",
            hint="give the target to build, or add trace=True",
        )
    with deep_recursion():
        lowered = _lowered(inp, args, name, binds)
        for part in lowered._trace(target) if trace else ():
            print(part)
    return lowered


def _lowered(inp: object, args: object, name: object, binds: object) -> LoweredFunction:
    if isinstance(inp, LoweredFunction):
        return inp
    if not isinstance(inp, Schedule | PrimFunc):
        raise ArgumentError(
            f"expected a schedule, a tir.PrimFunc or a lowered function, not {inp!r}",
            hint="make a schedule with te.create_schedule(tensor.op)",
        )
    if not isinstance(name, str):
        raise ArgumentError(f"the name of a function must be a string, not {name!r}")
    with collecting_remarks() as remarks:
        record = Record(remarks=remarks)
        if isinstance(inp, PrimFunc):
            function = lower_function(inp, str(inp.attrs.get("global_symbol", name)), record)
            return LoweredFunction(function, record, [], None)
        buffers = _checked_binds(binds or {})
        checked = _arguments(inp, args, buffers)
        # A computed tensor is written at its own shape, so nothing of it is stretched.
        inputs = [each for each in buffers if isinstance(each.op, PlaceholderOp)]
        stretched = [each for each in inputs if buffers[each].broadcasts]
        function = lower_schedule(inp, checked, name, stretched, record)
    units = unit_strides(buffers)
    strided = [
        (at, units[e]) for at, e in enumerate(checked) if isinstance(e, Tensor) and e in units
    ]
    function = replace(function, strided=tuple(strided))
    by_formula = {
        param
        for param, arg in zip(function.params, checked, strict=True)
        if isinstance(arg, Tensor) and not isinstance(arg.op, PlaceholderOp | ExternOp)
    }
    return LoweredFunction(function, record, inp.graph.history, _omission(inp, checked), by_formula)
