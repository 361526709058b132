"""The base class of the operators: it turns a call's arguments into a kernel launch."""

import inspect
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from treadle.errors import ArgumentError
from treadle.frontend import arrays
from treadle.frontend.arrays import Array, ArraySpec, Shape
from treadle.ops import autocast, automatic, tuning
from treadle.ops.kernels import Launch, compiled
from treadle.ops.problems import DTYPES, Program, Sparse
from treadle.runtime.arguments import why_read_only
from treadle.runtime.device import CPU, Device
from treadle.runtime.libraries import call_untraced, mark_written
from treadle.target import Target
from treadle.tune import Task, create, dispatch_token

_MOST_REMEMBERED_CALLS = 4096
_NUMPY: Any = np.ndarray

# An argument of a kernel: the position of an operand, or a function of the operands.
Argument = int | Callable[[Sequence[Any]], Any]


class Operand(NamedTuple):
    """An argument that is one of the operands, in another shape."""

    position: int
    shape: Shape
    is_transposed: bool = False
    # For a broadcast operand, the shape of the leading part that the rest repeats.
    corner: Shape | None = None


class Zeros(NamedTuple):
    """An argument that stands in for an empty operand, so that no kernel meets a size of zero."""

    shape: Shape
    dtype: np.dtype[Any]


class Recipe(NamedTuple):
    """A call's problem, and its kernel's arguments. A NumPy array among `inputs` is a scalar."""

    problem: Any
    inputs: Sequence[Operand | Zeros | np.ndarray[Any, Any]]
    output_shape: Shape
    result_shape: Shape


@dataclass(frozen=True, slots=True)
class _Call:
    """What is cached for operands of the same specs. An empty result has no `launch`."""

    launch: Launch | None
    inputs: Sequence[Argument]
    output_shape: Shape
    result_shape: Shape
    dtype: np.dtype[Any]
    device: Device


def _argument(
    source: Operand | Zeros | np.ndarray[Any, Any], specs: Any, device: Device
) -> Argument:
    if isinstance(source, np.ndarray):
        return lambda _: source
    if isinstance(source, Zeros):
        return lambda _: arrays.to_device(np.zeros(source.shape, source.dtype), device)
    position, shape, is_transposed, corner = source
    if not is_transposed and corner is None:
        if specs[position].shape == shape:
            return position
        if device.device_type == CPU:
            return lambda operands: operands[position].reshape(shape)

    def rearranged(operands: Sequence[Array]) -> Array:
        array = operands[position] if corner is None else arrays.corner(operands[position], corner)
        return arrays.reshaped(arrays.transposed(array) if is_transposed else array, shape)

    return rearranged


class Operator(ABC):
    """A function of arrays, whose kernel is compiled on first use."""

    _name: ClassVar[str]
    _problem: ClassVar[type]
    # The arrays that `_run` is given, as errors name them. The first ones may hold indices.
    _operands: ClassVar[tuple[str, ...]]
    _optional: ClassVar[tuple[str, ...]] = ()
    _first_float: ClassVar[int] = 0
    # The result is an array of the same library as this operand.
    _model: ClassVar[int] = 0
    # What `_run` calls with the operands and the options, if autograd records the call.
    _formula: ClassVar[Any]

    def __init__(self) -> None:
        self._calls: dict[Hashable, _Call] = {}
        self._labels = [f"{each} of {self._name}" for each in self._operands]
        self.__name__ = self._name
        self.template = tuning.template_of(self._name, self._problem)

    __call__: Callable[..., Any]

    @abstractmethod
    def _recipe(self, *specs_and_options: Any) -> Recipe:
        """Check the shapes and the options. An absent operand is None."""

    def plan(self, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Any:
        """The tile sizes, and all else that is compiled in, for a call with these arguments.

        Calls with equal plans share a kernel. `target` defaults to that of the arrays' device.
        """
        recipe, _, chosen = self._bind(args, kwargs, target)
        return tuning.planned(self._name, recipe.problem, chosen)

    def program(self, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Program:
        """A new copy of the te program for a call with these arguments, or for one plan."""
        is_given = len(args) == 1 and not kwargs and is_dataclass(args[0])
        plan = args[0] if is_given else self.plan(*args, target=target, **kwargs)
        schedules = tuning.by_hand(self._name)
        if isinstance(plan, automatic.Plan) and plan.name == self._name:
            schedules = automatic.Schedules
        elif schedules is None or not isinstance(plan, schedules.Plan):
            raise ArgumentError(
                f"this {type(plan).__name__} is no plan of {self._name}",
                hint=f"pass one from {self._name}.plan, or the arguments of a call",
            )
        program: Program = schedules.program(plan)
        return program

    @arrays.reports_out_of_memory
    def task(self, *args: Any, target: str | Target | None = None, **kwargs: Any) -> Task:
        """The task of tuning a call with these arguments, which it is measured on."""
        recipe, operands, chosen = self._bind(args, kwargs, target)
        on_host = [None if each is None else np.asarray(each) for each in operands]
        specs = [None if each is None else arrays.spec_of(each) for each in on_host]
        sources = (_argument(each, specs, arrays.HOST) for each in recipe.inputs)
        inputs = [on_host[each] if isinstance(each, int) else each(on_host) for each in sources]
        return create(self.template, tuning.arguments_of(recipe.problem), chosen, inputs=inputs)

    def __repr__(self) -> str:
        return f"<treadle.ops.{self._name}>"

    def __reduce__(self) -> str:
        return self._name

    def _split(self, given: list[Any]) -> tuple[Sequence[Any], tuple[Any, ...]]:
        """The operands and the options that `__call__` would pass to `_run`."""
        count = len(self._operands)
        return given[:count], tuple(given[count:])

    def _bind(self, args: Any, kwargs: Any, target: Any) -> tuple[Recipe, list[Any], Target]:
        try:
            bound = inspect.signature(self).bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"these are not the arguments of {self._name}: {error}") from None
        bound.apply_defaults()
        given, options = self._split(list(bound.args))
        operands = [
            None if each is None else arrays.as_array(each, label)
            for each, label in zip(given, self._labels, strict=True)
        ]
        specs = [None if each is None else arrays.spec_of(each) for each in operands]
        device = self._common_spec(specs).device
        recipe = self._recipe(*specs, *options)
        if 0 in recipe.result_shape:
            raise ArgumentError(f"{self._name} has no kernel for a result that is empty")
        return recipe, operands, arrays.target_for(device) if target is None else Target(target)

    def _common_spec(self, specs: Sequence[ArraySpec | None]) -> ArraySpec:
        """The first operand's spec, after checking that the others have its dtype and device."""
        present = []
        for name, spec in list(zip(self._operands, specs, strict=True))[self._first_float :]:
            if spec is not None:
                present.append((name, spec))
            elif name not in self._optional:
                raise ArgumentError(f"{name} of {self._name} must be an array, not None")
        first_name, first = present[0]
        for name, spec in present:
            if spec.dtype.name not in DTYPES or not spec.dtype.isnative:
                raise ArgumentError(
                    f"{name} of {self._name} must be floats of 16, 32 or 64 bits, not {spec.dtype}",
                    hint='convert it, as with .astype("float32")',
                )
            self._require_alike(name, spec, first_name, first.dtype, first.device)
        return first

    def _require_alike(
        self, name: str, spec: ArraySpec, other: str, dtype: np.dtype[Any], device: Device
    ) -> None:
        if spec.device != device:
            movers = "treadle.nd.array(values, device)"
            raise ArgumentError(
                f"{name} of {self._name} is on {spec.device}, but {other} is on {device}",
                hint=f"move one of them, with {movers}"
                + (" or treadle.ops.csr(matrix, device)" if self._first_float else ""),
            )
        if spec.dtype != dtype:
            raise ArgumentError(
                f"{name} of {self._name} is {spec.dtype}, but {other} is {dtype}",
                hint="convert one of them, as with .astype",
            )

    def _prepare(self, operands: Sequence[Array | None], options: tuple[Any, ...]) -> _Call:
        specs = [None if each is None else arrays.spec_of(each) for each in operands]
        _, _, dtype, device = self._common_spec(specs)
        problem, sources, output_shape, result_shape = self._recipe(*specs, *options)
        launch = None
        if math.prod(result_shape):
            target = arrays.target_for(device)
            schedules = tuning.schedules_of(self._name, problem, target)
            plan = tuning.planned(self._name, problem, target)
            if hasattr(schedules, "for_call"):
                plan = schedules.for_call(plan, problem)
            is_validated = isinstance(problem, Sparse) and target.kind.is_cpu
            launch = compiled(self._name, schedules.program, plan, target, is_validated)
        inputs = [_argument(each, specs, device) for each in sources]
        return _Call(launch, inputs, output_shape, result_shape, np.dtype(dtype.name), device)

    def _call_for(self, given: Sequence[Any], options: tuple[Any, ...]) -> tuple[_Call, list[Any]]:
        operands: list[Any] = []
        parts: list[Any] = [options, dispatch_token()]
        for each in given:
            array = each
            if type(each) is not _NUMPY and each is not None:
                array = arrays.as_array(each, self._labels[len(operands)])
            operands.append(array)
            if type(array) is _NUMPY:
                parts.append((array.shape, array.strides, array.dtype))
            elif array is None:
                parts.append(None)
            else:
                parts.append((array.described.shape, array.spread and array.spread.strides))
                parts += array.dtype.numpy, array.device
        key = tuple(parts)
        try:
            return self._calls[key], operands
        except KeyError:
            is_hashable = True
        except TypeError:
            is_hashable = False
        call = self._prepare(operands, options)
        if is_hashable:
            if len(self._calls) >= _MOST_REMEMBERED_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return call, operands

    def _checked_out(self, out: Any, shape: Shape, dtype: np.dtype[Any], device: Device) -> Array:
        array = out if type(out) is _NUMPY else arrays.as_array(out, f"out of {self._name}")
        if isinstance(array, np.ndarray):
            fits = array.shape == shape and array.dtype == dtype and device.device_type == CPU
            if fits and array.flags.forc and array.flags.writeable:
                return array
        spec = arrays.spec_of(array)
        self._require_alike("out", spec, "the result", dtype, device)
        if spec.shape != shape:
            raise ArgumentError(
                f"out of {self._name} must have the shape {shape}, not {spec.shape}"
            )
        if reason := why_read_only(array):
            raise ArgumentError(
                f"out of {self._name} is {reason}", hint="leave it out to get a new array"
            )
        return array

    def _run(self, given: Sequence[Any], options: tuple[Any, ...], out: Any) -> Any:
        return call_untraced(self._run_untraced, given, options, out)

    @arrays.reports_out_of_memory
    def _run_untraced(self, given: Sequence[Any], options: tuple[Any, ...], out: Any) -> Any:
        if "torch" in sys.modules:
            given = autocast.widened(given)
            if out is None and arrays.is_recorded(*given):
                self._check(given, options)
                return self._formula(*given, *options)
        call, operands = self._call_for(given, options)
        return self._execute(call, operands, given[self._model], out)

    def _check(self, given: Sequence[Any], options: tuple[Any, ...]) -> None:
        """Refuse what a call would, for operands that may require grad."""
        with sys.modules["torch"].no_grad():
            specs = [
                None if each is None else arrays.spec_of(arrays.as_array(each, label))
                for each, label in zip(given, self._labels, strict=True)
            ]
        self._common_spec(specs)
        self._recipe(*specs, *options)

    def _execute(self, call: _Call, operands: Sequence[Any], model: Any, out: Any) -> Any:
        shape = call.result_shape
        if out is not None:
            array = self._checked_out(out, shape, call.dtype, call.device)
        elif type(model) is _NUMPY:
            out = array = arrays.host_empty(shape, call.dtype)
        else:
            out, array = arrays.new_result(model, shape, call.dtype, call.device)
        if call.launch is not None:
            inputs = []
            for each in call.inputs:
                inputs.append(operands[each] if isinstance(each, int) else each(operands))
            if not isinstance(array, np.ndarray):
                call.launch.run(*inputs, arrays.reshaped(array, call.output_shape))
                mark_written(out)  # The kernel saw only a view.
            elif shape == call.output_shape:
                call.launch.run(*inputs, array)
            elif array.flags.c_contiguous:
                call.launch.run(*inputs, array.reshape(call.output_shape))
            else:
                compact = arrays.host_empty(call.output_shape, call.dtype)
                call.launch.run(*inputs, compact)
                arrays.assign(array, compact.reshape(shape))
        return arrays.wrap_like(model, array) if out is None else out
