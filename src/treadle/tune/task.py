"""Tuning tasks: a template, with its arguments and its target."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from treadle.analysis.flop import compute_flop
from treadle.errors import TuningError
from treadle.forking import cached_property
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.tune.config import Config
from treadle.tune.entities import InstantiationError
from treadle.tune.fingerprints import Fingerprint, edition_of, fingerprint_of
from treadle.tune.plain import Workload, args_to_workload, deserialize_args, detached
from treadle.tune.space import ConfigSpace
from treadle.tune.templates import Template, template_named

Program = tuple[Schedule, list[Any]]


class Task:
    """A task that is read from a log has only a name and arguments, until it needs its template."""

    def __init__(self, name: str, args: Sequence[Any]) -> None:
        self.name = name
        self.workload: Workload = args_to_workload(args, name)
        self.args: tuple[Any, ...] = self.workload[1:]
        self.kwargs: dict[str, Any] = {}
        self.target = Target("llvm")
        # The arrays to measure with, if they are not the template's.
        self.inputs: Any = None
        # A hash of the template as it was then: see `edition_of`. Older logs have none.
        self.edition: str | None = None

    @cached_property
    def template(self) -> Template:
        return template_named(self.name)

    @property
    def func(self) -> Template:
        return self.template

    @property
    def target_host(self) -> Target | None:
        return self.target.host

    def instantiate(self, config: Config) -> Program:
        """The schedule and the arguments, also for a configuration that the template declines."""
        with self.target:
            made = self.template.instantiate(config, deserialize_args(self.args))
        match made:
            case [Schedule() as schedule, [*args]]:
                return schedule, args
        raise TuningError(
            f"the template {self.name} must return a schedule and its arguments, not {made!r:.80}",
            hint="end it with `return s, [A, B, C]`",
        )

    def accepted(self, config: Config) -> Program:
        program = self.instantiate(config)
        if not config.valid():
            raise InstantiationError("; ".join(map(str, config.errors)))
        return program

    def fingerprint(self, config: Config) -> Fingerprint | None:
        """A configuration's fingerprint, or None if the template raises or declines."""
        try:
            program = self.accepted(config)
        except (Exception, SystemExit):
            return None
        return fingerprint_of(program)

    def with_args(self, args: Sequence[Any]) -> "Task":
        """The task of the same template and target for other arguments."""
        task = Task(self.name, args)
        task.template, task.target = self.template, self.target
        return task

    @cached_property
    def _definition(self) -> tuple[ConfigSpace, Fingerprint | None]:
        program = self.instantiate(space := ConfigSpace())
        with contextlib.suppress(TuningError):
            space.flop = space.flop or compute_flop(program[0])
        return space, fingerprint_of(program)

    @cached_property
    def config_space(self) -> ConfigSpace:
        return self._definition[0]

    @property
    def first_fingerprint(self) -> Fingerprint | None:
        """The fingerprint of the program with each knob at its first value."""
        return self._definition[1]

    @cached_property
    def flop(self) -> float:
        """The operations of one call, or 0 if they are neither stated nor countable."""
        return self.config_space.flop

    def __copy__(self) -> "Task":
        twin = object.__new__(Task)
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        from treadle.tune import pickling  # Reading a log must not load cloudpickle.

        derived = "config_space", "_definition"
        state = {name: each for name, each in vars(self).items() if name not in derived}
        if "template" in state:
            state["template"] = pickling.pack(self.template, self.template)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        from treadle.tune import pickling

        vars(self).update(state)
        if "template" in state:
            self.template = pickling.unpack(state["template"])

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args}, workload={self.workload})"


def create(
    task_name: str | Callable[..., Any],
    args: Sequence[Any],
    target: str | Target = "llvm",
    target_host: str | Target | None = None,
    *,
    inputs: Any = None,
) -> Task:
    """The task of a template, or of its name. The template runs once, to define its space.

    `inputs` has the arrays and scalars to measure with: a list in the order of the kernel's
    arguments, with or without the outputs, or a dictionary by name, or a function of `args` that
    gives either. What it leaves out, or gives as None, gets random values.
    """
    if isinstance(task_name, str):
        template = template_named(task_name)
    elif isinstance(task_name, Template):
        template = task_name
    elif callable(task_name):
        template = Template(getattr(task_name, "__name__", "template"), task_name)
    else:
        raise TuningError(f"a task needs a template or its name, not {task_name!r}")
    if not isinstance(args, list | tuple):
        raise TuningError(
            f"the arguments of a task must be a tuple, not {args!r}", hint=f"write ({args!r},)"
        )
    task = Task(template.name, template.positional(*args))
    task.template, task.args, task.inputs = template, detached(tuple(args)), inputs
    task.target = (type(target) if isinstance(target, Target) else Target)(target, target_host)
    task.flop = task.config_space.flop
    task.edition = edition_of(task.config_space, task.first_fingerprint)
    return task
