"""`jit`, and the functions that it makes."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, overload

from treadle.errors import ArgumentError
from treadle.frontend import arrays, outputs, scripts, shortcuts, tracing
from treadle.frontend.arguments import Call, Instance, by_name
from treadle.frontend.kernels import Program, keep_plan, with_tuned_plan
from treadle.frontend.state import Bound, State
from treadle.frontend.variants import Chosen, Variant, layouts_of
from treadle.ir import tracing as hook
from treadle.ir.expr import Symbolic
from treadle.runtime.device import CPU
from treadle.runtime.fast_call import call_key, notice_pytorch
from treadle.runtime.gpu_module import GpuKernel
from treadle.runtime.libraries import call_untraced
from treadle.target import Target

if TYPE_CHECKING:
    from treadle.explanation import Explanation
    from treadle.frontend.training import Steps
    from treadle.frontend.tuning import Tuned


def _holds_symbols(value: object) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_holds_symbols, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Symbolic)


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
        self._options = dynamic, None if target is None else Target(target)
        self._state = state = State(function, self._name, *self._options)
        # A warm call reads these two, and has no time for another lookup.
        self._variants, self._shortcuts = state.variants, state.shortcuts
        self._steps: Steps | None = None
        self._rule: Callable[..., Any] | None = None
        # The native code is loaded at the first call.
        self._key: Callable[..., bytes | None] = lambda *_: None

    @property
    def compilations(self) -> int:
        """How many kernels this function has built, or loaded from the disk cache."""
        return self._variants.compilations

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from treadle.frontend import compiling

            return compiling.call(self._state, self, self._call, args, kwargs)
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

    @arrays.reports_out_of_memory
    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._steps and (result := self._steps.known(args, kwargs)) is not None:
            return result
        if hook.current.get() or _holds_symbols([args, kwargs]):
            return tracing.on_tensors(self._state.traced, self._name, args, kwargs)
        if "out" not in kwargs and arrays.is_recorded(args, kwargs):
            from treadle.frontend.training import Steps

            self._steps = self._steps or Steps(self._state)
            return self._steps.call(args, kwargs)
        bound = call, outs, _, target = self._state.bind(args, kwargs)

        def build(variant: Variant) -> object:
            trace = variant.program.trace
            outputs.check_outs(self._name, outs, trace, trace.values(call) or {})
            return variant.built

        with self._state.lock:
            self._state.refresh()
            generation = self._variants.generation
            chosen = self._variants.choose(call, layouts_of(call, outs), target, build)
            outputs.check_outs(self._name, outs, chosen.variant.program.trace, chosen.values)
            if (
                generation != self._variants.generation
                or len(self._shortcuts) >= shortcuts.MOST_KEPT
            ):
                self._shortcuts.clear()
            self._remember(args, kwargs, bound, chosen)
        return self._run(bound, chosen)

    def backward(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Give the formula of the gradients: `rule(grad, result, *arguments)`.

        It returns a tensor or None for each array among the arguments, in their order.
        """
        if not callable(rule):
            raise ArgumentError(
                f"{self._name}.backward takes a function, not {rule!r}",
                hint="use it as a decorator of the backward formula",
            )
        with self._state.lock:
            self._rule = rule
            self._state.traced = functools.partial(tracing.with_rule, self.__wrapped__, rule)
            self._state.forget()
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

    def _run(self, bound: Bound, chosen: Chosen) -> Any:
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
        self, args: Sequence[Any], kwargs: Mapping[str, Any], bound: Bound, chosen: Chosen
    ) -> None:
        """Make a shortcut for calls with the same types, layouts and constants."""
        if not self._shortcuts:
            self._key = call_key()
        notice_pytorch()
        call, outs, device, _ = bound
        trace, kernel = chosen.variant.program.trace, chosen.variant.built.kernel
        values, key = self._flat_key(args, kwargs)
        if key is None or trace.tests_floats:
            return
        if isinstance(kernel, GpuKernel):
            kernel._load(device)  # That gives it its fast path.
        marked_args, marked_kwargs = shortcuts.positions(args, kwargs)
        marked_outs = marked_kwargs.pop("out", [])
        marked = by_name(self._state.signature.bind(*marked_args, **marked_kwargs))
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
        if None in results:
            return
        scalars = [marked.get(each.name, each.value) for each in call.scalars]
        inputs = self._inputs(chosen, [marked[each.name] for each in call.arrays], scalars)
        made = shortcuts.shortcut(kernel, len(values), inputs, results, trace.pack)
        if any(map(arrays.torch_of, values)):
            made = shortcuts.outside_forward_mode(made)
        self._shortcuts[key] = shortcuts.holding_constants(made, [*args, *kwargs.values(), *values])

    def _program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Call, Program]:
        call, outs, _, target = self._state.bind(args, kwargs)
        with self._state.lock:
            self._state.refresh()
            program = self._variants.program(
                call, layouts_of(call, outs), self._options[1] or target
            )
        return call, program

    def schedule(self, /, *args: Any, **kwargs: Any) -> str:
        """Python source that makes the schedule of such a call as `s`, and its `args`."""
        call, program = self._program(args, kwargs)
        if any(var.dtype.is_integer for each in program.trace.guards for var in each.variables):
            # Outside jit, Python cannot test a symbolic size.
            constant = tracing.constant_trace(self._state.traced, call)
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
        tuned = fastest_plan(self._state.traced, call, program, trials, client, progress)
        keep_plan(program := dataclasses.replace(program, plan=tuned.plan))
        with self._state.lock:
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
        return f"<treadle.jit {self._name}{self._state.signature}>"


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
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return self.__func__(Instance(self.__self__), *args, **kwargs)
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
