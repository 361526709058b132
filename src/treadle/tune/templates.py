"""Schedule templates: functions that return a schedule for each configuration."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self, overload

from treadle.errors import TuningError
from treadle.target import Target
from treadle.tune.config import Config
from treadle.tune.dispatch import DispatchContext
from treadle.tune.plain import Workload, args_to_workload

Function = Callable[..., Any]

_registry: dict[str, Template] = {}
_running: ContextVar[Config | None] = ContextVar("the running template's config", default=None)


class Template:
    """Calling it runs its function, with the configuration that the dispatch context has for it."""

    def __init__(
        self, name: str, function: Function, inputs: Any = None, reference: Function | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.name, self.function, self.inputs, self.reference = name, function, inputs, reference

    def positional(self, *args: Any, **named: Any) -> tuple[Any, ...]:
        """The arguments of a call, all by position."""
        signature = inspect.signature(self.function)
        try:
            bound = signature.bind(*args, **named)
        except TypeError as error:
            raise TuningError(
                f"the template {self.name} cannot take these arguments: {error}",
                hint=f"its parameters are {signature}",
            ) from None
        if not named:
            return args
        given = list(bound.arguments)
        bound.apply_defaults()
        if given[-1] in bound.kwargs or named.keys() - set(given):
            raise TuningError(f"the template {self.name} must take all its arguments by position")
        return bound.args[: list(signature.parameters).index(given[-1]) + 1]

    def workload(self, *args: Any, **named: Any) -> Workload:
        """The key under which a log holds the results for these arguments."""
        return args_to_workload(self.positional(*args, **named), self.name)

    def instantiate(self, config: Config, args: Sequence[Any]) -> Any:
        """What the function gives for one configuration."""
        config.flop, config.errors = 0, []
        token = _running.set(config)
        try:
            return self.function(*args)
        finally:
            _running.reset(token)

    def __call__(self, *args: Any, **named: Any) -> Any:
        if _running.get() is not None:
            # Called by another template, it adds its knobs to that one's.
            return self.function(*args, **named)
        call = Call(self, self.positional(*args, **named))
        return call.result(DispatchContext.current.query(Target.current(), call))

    def __repr__(self) -> str:
        return f"<template {self.name}>"


class Call(tuple[Any, ...]):
    """A workload that knows its template, so that a context can try a configuration on it."""

    template: Template
    args: Sequence[Any]
    _last: tuple[Config, Any] | None

    def __new__(cls, template: Template, args: Sequence[Any]) -> Self:
        call = super().__new__(cls, args_to_workload(args, template.name))
        call.template, call.args, call._last = template, args, None
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)

    def run(self, config: Config) -> Any:
        self._last = config, self.template.instantiate(config, self.args)
        return self._last[1]

    def result(self, config: Config) -> Any:
        """The template is not run again for the configuration that was tried last."""
        if self._last is not None and self._last[0] is config:
            return self._last[1]
        return self.run(config)


@overload
def template(task_name: Function) -> Template: ...
@overload
def template(
    task_name: str | None = None, *, inputs: Any = None, reference: Function | None = None
) -> Callable[[Function], Template]: ...
@overload
def template(
    task_name: str, func: Function, *, inputs: Any = None, reference: Function | None = None
) -> Template: ...
def template(
    task_name: Any = None,
    func: Function | None = None,
    *,
    inputs: Any = None,
    reference: Function | None = None,
) -> Any:
    """Make a function that returns (schedule, args) tunable, under this name or else its own.

    `inputs(*args)` gives the arrays to measure with. `reference(inputs, *args)` gives the outputs
    that candidates must match, in the place of the unscheduled program's.
    """
    if callable(task_name):
        task_name, func = None, task_name
    if not isinstance(task_name, str | None):
        raise TuningError(f"the name of a template must be a string, not {task_name!r}")

    def register(function: Function) -> Template:
        if not callable(function):
            raise TuningError(f"a template must be a function, not {function!r}")
        name = task_name or getattr(function, "__name__", "template")
        # A notebook defines it again each time that its cell is run.
        _registry[name] = Template(name, function, inputs, reference)
        return _registry[name]

    return register if func is None else register(func)


def template_named(name: str) -> Template:
    if name not in _registry:
        like = difflib.get_close_matches(name, _registry, 3, 0.0)
        raise TuningError(
            f"there is no template called {name!r}",
            hint=f"the nearest are {', '.join(like)}" if like else "import its module first",
        )
    return _registry[name]


def get_config() -> Config:
    """The configuration of the template that is running."""
    running = _running.get()
    return DispatchContext.current.query(Target.current(), None) if running is None else running
