"""`jit`, and the functions that it makes."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import numbers
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, overload

from treadle.errors import ArgumentError
from treadle.forking import safe_lock
from treadle.frontend import arrays, outputs, scripts, shortcuts, tracing
from treadle.frontend.arguments import ArrayArgument, Call, Instance, by_name
from treadle.frontend.kernels import Program, keep_plan, with_tuned_plan
from treadle.frontend.shortcuts import Shortcut
from treadle.frontend.variants import Chosen, Dynamic, Variant, Variants, layouts_of
from treadle.ir import tracing as hook
from treadle.ir.expr import Symbolic
from treadle.runtime.device import CPU, Device
from treadle.runtime.fast_call import call_key, notice_pytorch
from treadle.runtime.kernel import CpuKernel
from treadle.runtime.libraries import call_untraced
from treadle.target import Target

if TYPE_CHECKING:
    from treadle.explanation import Explanation
    from treadle.frontend.tuning import Tuned

_MOST_SHORTCUTS = 1024


class _Bound(NamedTuple):
    call: Call
    outs: list[ArrayArgument | None]
    device: Device
    target: Target


def _holds_symbols(value: object) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_holds_symbols, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Symbolic)


def _checked_dynamic(given: object, name: str, signature: inspect.Signature) -> Dynamic:
    if given is None or isinstance(given, bool):
        return given
    named = [given] if isinstance(given, str) else given
    hint = 'give True, False, names as in ["x"], or dimensions as in {"x": 0, "y": (0, 1)}'
    if not isinstance(named, Collection):
        raise ArgumentError(f"dynamic= of {name} cannot be {given!r}", hint=hint)
    checked: dict[str, Collection[int] | None] = {}
    for key in named:
        if key not in signature.parameters:
            raise ArgumentError(
                f"dynamic= names {key!r}, which is no parameter of {name}", hint=hint
            )
        value = named[key] if isinstance(named, Mapping) else True
        dimensions = list(value) if isinstance(value, tuple | list | set | range) else [value]
        if not all(isinstance(each, numbers.Integral) for each in dimensions):
            raise ArgumentError(f"dynamic= gives {value!r} for {key} of {name}", hint=hint)
        if value is not False:
            checked[key] = None if value is True else [int(each) for each in dimensions]
    return checked


class JitFunction:
    """A formula that is compiled for the arrays that it is called on. See `jit`."""

    def __init__(
        self, function: Callable[..., Any], dynamic: object, target: str | Target | None
    ) -> None:
        if not callable(function):
            raise ArgumentError(
                f"jit takes a function, not {function!r}", hint="give options by name, as dynamic="
            )
        function = function.__wrapped__ if isinstance(function, JitFunction) else function
        functools.update_wrapper(self, function)
        self.__wrapped__: Callable[..., Any] = function
        self._name = str(getattr(function, "__name__", "function")).strip("<>")
        self._signature = inspect.signature(function)
        if "out" in self._signature.parameters:
            raise ArgumentError(
                f"{self._name} has a parameter called out, which jit keeps for the results' arrays",
                hint="rename it",
            )
        self._options = dynamic, None if target is None else Target(target)
        checked = _checked_dynamic(dynamic, self._name, self._signature)
        self._dynamic_ints = checked if isinstance(checked, Mapping) else ()
        self._variants, self._lock = Variants(function, checked), safe_lock()
        self._shortcuts: dict[Hashable, Shortcut] = {}
        # The same for calls that autograd records.
        self._steps: dict[Hashable, Shortcut] = {}
        self._rule: Callable[..., Any] | None = None
        self._traced = function
        # The native code is loaded at the first call.
        self._key: Callable[..., bytes | None] = lambda *_: None

    @property
    def compilations(self) -> int:
        """How many kernels this function has built, or loaded from the disk cache."""
        return self._variants.compilations

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values, key = args, None if kwargs else self._key(*args)
        if key is None:
            values, key = self._flat_key(args, kwargs)
        # Another thread drops the shortcuts and then the tests, so they are read the other way.
        tests = self._variants.tests
        if (shortcut := self._shortcuts.get(key)) is not None:
            for is_unchanged in tests:
                if not is_unchanged():
                    break
            else:
                try:
                    return shortcut(values)
                except ArgumentError:
                    pass  # Nothing was written, and the checks below name the parameter.
        return call_untraced(self._call, args, kwargs)

    def _flat_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        values, form = shortcuts.flatten(args, kwargs)
        key = None if form is None else self._key(*values)
        return values, (key, form) if key is not None and form else key

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Bound:
        try:
            bound = self._signature.bind(*args, **{k: v for k, v in kwargs.items() if k != "out"})
        except TypeError as error:
            raise _WrongArguments(
                f"{self._name}{self._signature} cannot be called so: {error}"
            ) from None
        bound.apply_defaults()
        call = Call(self._name, bound, self._dynamic_ints)
        outs = outputs.given_outs(self._name, kwargs.get("out"))
        device, target = call.device(outs), self._options[1]
        natural = arrays.target_for(device)
        is_for_device = target is not None and target.kind.name == natural.kind.name
        return _Bound(call, outs, device, target if target and is_for_device else natural)

    def _refresh(self) -> None:
        if not all(each() for each in self._variants.tests):
            self._shortcuts.clear()
            self._variants.forget()

    @arrays.reports_out_of_memory
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._steps and (result := self._known_step(args, kwargs)) is not None:
            return result
        if hook.current.get() or _holds_symbols([args, kwargs]):
            return tracing.on_tensors(self._traced, self._name, args, kwargs)
        if "out" not in kwargs and arrays.is_recorded(args, kwargs):
            return self._train(args, kwargs)
        bound = call, outs, device, target = self._bind(args, kwargs)

        def build(variant: Variant) -> object:
            trace = variant.program.trace
            outputs.check_outs(self._name, outs, trace, trace.values(call) or {})
            return variant.built

        with self._lock:
            self._refresh()
            generation = self._variants.generation
            chosen = self._variants.choose(call, layouts_of(call, outs), target, build)
            outputs.check_outs(self._name, outs, chosen.variant.program.trace, chosen.values)
            if generation != self._variants.generation or len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            if device.device_type == CPU:
                self._remember(args, kwargs, bound, chosen)
        return self._run(bound, chosen)

    def _train(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A call that autograd records."""
        from treadle.frontend import autograd

        with sys.modules["torch"].no_grad():
            call, _, _, target = self._bind(args, kwargs)
        tensors = [autograd.as_tensor(each.given) for each in call.arrays]
        needs, layouts = tuple(each.requires_grad for each in tensors), layouts_of(call, [])

        def build(variant: Variant) -> object:
            return variant.formula.training(needs).forward.kernel(layouts.inputs)

        with self._lock:
            self._refresh()
            chosen = self._variants.choose(call, layouts, target, build)
            self._remember_step(args, kwargs, call, chosen)
        formula, pack = chosen.variant.formula, chosen.variant.program.trace.pack
        scalars = tuple(chosen.values[each] for each in formula.scalars)
        results = autograd.apply(formula, scalars, tensors, tensors[0].device)
        return pack(list(results)) if pack else results[0]

    def _step_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        """The flat arguments, and their key as if none of them required grad."""
        values, form = shortcuts.flatten(args, kwargs)
        plain = [each.detach() if getattr(each, "requires_grad", 0) else each for each in values]
        key = None if form is None else self._key(*plain)
        return values, key and (key, form, self._variants.generation)

    def _remember_step(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], call: Call, chosen: Chosen
    ) -> None:
        from treadle.frontend import autograd

        self._key = call_key()
        notice_pytorch()
        (values, key), trace = self._step_key(args, kwargs), chosen.variant.program.trace
        marked_args, marked_kwargs = shortcuts.positions(args, kwargs)
        marked = by_name(self._signature.bind(*marked_args, **marked_kwargs))
        is_plain = all(e.name in marked and arrays.torch_of(e.given) for e in call.arrays)
        if key is None or trace.tests_floats or not is_plain:
            return
        passed = {var: marked.get(call.scalars[at].name) for at, var in trace.scalars.items()}
        formula = chosen.variant.formula
        scalars = [
            chosen.values[e] if passed.get(e) is None else passed[e] for e in formula.scalars
        ]
        step = autograd.step(formula, [marked[e.name] for e in call.arrays], scalars, trace.pack)
        if len(self._steps) >= _MOST_SHORTCUTS:
            self._steps.clear()
        self._steps[key] = shortcuts.holding_constants(step, [*args, *kwargs.values(), *values])

    def _known_step(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        tests = self._variants.tests
        values, key = self._step_key(args, kwargs)
        step = self._steps.get(key)
        return step(values) if step and all(each() for each in tests) else None

    def backward(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Give the formula of the gradients: `rule(grad, result, *arguments)`.

        It returns a tensor or None for each array among the arguments, in their order.
        """
        if not callable(rule):
            raise ArgumentError(
                f"{self._name}.backward takes a function, not {rule!r}",
                hint="use it as a decorator of the backward formula",
            )
        with self._lock:
            self._rule = rule
            self._traced = functools.partial(tracing.with_rule, self.__wrapped__, rule)
            self._shortcuts.clear()
            self._variants.forget(self._traced)
        return rule

    @staticmethod
    def _inputs(chosen: Chosen, given: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        """The kernel's arguments ahead of the results."""
        program, built = chosen.variant.program, chosen.variant.built
        return [
            *(each for at, each in enumerate(given) if at not in built.overwritten),
            *(scalars[at] for at in program.trace.scalars),
            *(chosen.values[each] for each in program.sizes),
        ]

    def _run(self, bound: _Bound, chosen: Chosen) -> Any:
        call, outs, device, _ = bound
        trace, model = chosen.variant.program.trace, call.arrays[0].given if call.arrays else None
        on_cpu = device.device_type == CPU
        returned, written = list[Any](), list[Any]()
        for at, shape in enumerate(trace.result_shapes(chosen.values)):
            dtype = trace.results[at].dtype.numpy
            if outs and (out := outs[at]) is not None:
                made, array = out.given, out.array
            elif allocate := outputs.allocator(model, shape, dtype, device):
                made = array = allocate()
            else:
                made, array = arrays.new_result(model, shape, dtype, device)
            returned.append(made)
            # A GPU kernel runs on the stream of the library that its arrays come from.
            written.append(array if on_cpu or made is None or _is_capsule(made) else made)
        given = [e.array if on_cpu or _is_capsule(e.given) else e.given for e in call.arrays]
        chosen.variant.built.kernel(
            *self._inputs(chosen, given, [e.value for e in call.scalars]), *written
        )
        pairs = zip(returned, written, strict=True)
        results = [
            arrays.wrap_like(model, array) if made is None else made for made, array in pairs
        ]
        return trace.pack(results) if trace.pack else results[0]

    def _remember(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], bound: _Bound, chosen: Chosen
    ) -> None:
        """Make a shortcut for calls with the same types, layouts and constants."""
        if not self._shortcuts:
            self._key = call_key()
        notice_pytorch()
        call, outs, device, _ = bound
        trace, kernel = chosen.variant.program.trace, chosen.variant.built.kernel
        values, key = self._flat_key(args, kwargs)
        if key is None or trace.tests_floats or not isinstance(kernel, CpuKernel):
            return
        marked_args, marked_kwargs = shortcuts.positions(args, kwargs)
        marked_outs = marked_kwargs.pop("out", [])
        marked = by_name(self._signature.bind(*marked_args, **marked_kwargs))
        if any(each.name not in marked for each in call.arrays):
            return  # An array is a default, and so is not in the key.
        model = call.arrays[0].given if call.arrays else None
        results: list[Any] = []
        for at, shape in enumerate(trace.result_shapes(chosen.values)):
            if outs and outs[at] is not None:
                results.append(marked_outs[at] if isinstance(marked_outs, list) else marked_outs)
            else:
                results.append(
                    outputs.allocator(model, shape, trace.results[at].dtype.numpy, device)
                )
        scalars = [marked.get(each.name, each.value) for each in call.scalars]
        inputs = self._inputs(chosen, [marked[each.name] for each in call.arrays], scalars)
        made = shortcuts.shortcut(kernel, len(values), inputs, results, trace.pack)
        self._shortcuts[key] = shortcuts.holding_constants(made, [*args, *kwargs.values(), *values])

    def _program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call, Program]:
        call, outs, _, target = self._bind(args, kwargs)
        with self._lock:
            self._refresh()
            program = self._variants.program(
                call, layouts_of(call, outs), self._options[1] or target
            )
        return call, program

    def schedule(self, /, *args: Any, **kwargs: Any) -> str:
        """Python source that makes the schedule of such a call as `s`, and its `args`."""
        call, program = self._program(args, kwargs)
        if any(var.dtype.is_integer for each in program.trace.guards for var in each.variables):
            # Outside jit, Python cannot test a symbolic size.
            constant = tracing.constant_trace(self._traced, call)
            program = Program(constant, program.layouts, program.target)
        return scripts.script(call, program, with_tuned_plan(program).scheduled()[0])

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """Why such a call has its schedule, and where it loses speed. Nothing is built or run."""
        from treadle.explanation import explain

        call, program = self._program(args, kwargs)
        binds, values = program.binds, program.trace.values(call) or {}
        schedule, given = with_tuned_plan(program).scheduled()
        sizes = {var: value for var, value in values.items() if var.dtype.is_integer}
        return explain(schedule, given, program.target, name=self._name, binds=binds, sizes=sizes)

    def tune(
        self,
        /,
        *args: Any,
        trials: int = 32,
        client: Any = None,
        progress: bool = True,
        **kwargs: Any,
    ) -> Tuned:
        """Time the best few plans for such a call. This and later processes then use the fastest.

        `client` is a Dask client or a scheduler's address, whose workers then do the timing.
        """
        from treadle.frontend.tuning import fastest_plan

        call, program = self._program(args, kwargs)
        tuned = fastest_plan(self._traced, call, program, trials, client, progress)
        keep_plan(program := dataclasses.replace(program, plan=tuned.plan))
        with self._lock:
            self._shortcuts.clear()
            self._variants.install(call, program)
        return tuned

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> str | tuple[Any, ...]:
        found: Any = sys.modules.get(self.__module__)
        name = getattr(self, "__qualname__", "")
        for part in name.split("."):
            found = getattr(found, part, None)
        dynamic, target = self._options
        options = self.__wrapped__, dynamic, target and str(target)
        return name if found is self else (JitFunction, options, self._rule)

    def __setstate__(self, rule: Callable[..., Any]) -> None:
        self.backward(rule)

    def __repr__(self) -> str:
        return f"<treadle.jit {self._name}{self._signature}>"


class _WrongArguments(ArgumentError, TypeError):
    """Also what Python raises for a call that does not fit a signature."""


def _is_capsule(value: object) -> bool:
    return type(value).__name__ == "PyCapsule"


class _Method:
    """A `jit` function that is bound to an object."""

    def __init__(self, function: JitFunction, instance: object) -> None:
        self.__func__, self.__self__ = function, instance
        self.__wrapped__ = functools.partial(function.__wrapped__, instance)
        self.schedule = functools.partial(function.schedule, Instance(instance))
        self.explain = functools.partial(function.explain, Instance(instance))
        self.tune = functools.partial(function.tune, Instance(instance))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_traced = hook.current.get() or _holds_symbols([args, kwargs])
        return self.__func__(
            self.__self__ if is_traced else Instance(self.__self__), *args, **kwargs
        )


@overload
def jit(
    function: Callable[..., Any], /, *, dynamic: object = None, target: str | Target | None = None
) -> JitFunction: ...
@overload
def jit(
    *, dynamic: object = None, target: str | Target | None = None
) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    dynamic: object = None,
    target: str | Target | None = None,
) -> Any:
    """Compile a function of te tensors for the arrays that it is called on.

    It is called with a placeholder for each array, and returns a tensor or a tuple of them. A call
    returns arrays of the first argument's kind, or writes them to `out=`. A float is passed to the
    kernel; ints, bools, strings and tuples are compiled in.

    A size becomes symbolic once it changes. `dynamic` says so up front: True for every size, False
    for none, or a mapping such as {"x": 0}. An int parameter that it names is passed to the kernel.
    `target` replaces the default target of its kind of device.
    """
    if function is None:
        return functools.partial(jit, dynamic=dynamic, target=target)
    return JitFunction(function, dynamic, target)
