"""Build a traced formula, or take its kernel from the disk cache with no lowering and no proof."""

import contextlib
import copy
import gc
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle import cache
from treadle.codegen.llvm.entry import CompiledModule
from treadle.codegen.llvm.machine import compiler_key
from treadle.driver import options
from treadle.frontend.tracing import Trace
from treadle.ir.expr import Var
from treadle.runtime import thread_pool
from treadle.runtime.gpu_module import GpuModule
from treadle.runtime.kernel import Kernel
from treadle.runtime.module import Module
from treadle.runtime.shipping import package
from treadle.runtime.source_callbacks import has_callbacks
from treadle.target import Target
from treadle.tensor.buffers import DeclaredBuffer, decl_buffer
from treadle.tensor.digests import FormulaDigest
from treadle.tensor.extern import ExternOp
from treadle.tensor.operation import ComputeOp, Operation, Tensor, producers_first

if TYPE_CHECKING:
    from treadle.schedule.schedule import Schedule

# Every kernel is built under this name, so that the function's own is no part of the cache's key.
_NAME = "jit_function"


def _compiler_version() -> list[tuple[str, int, int]]:
    """Reading every source file would take longer than the rest of a warm start."""
    found, folders = [], [str(Path(__file__).parent.parent)]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for each in entries:
                if each.name.endswith((".py", ".ll")):
                    found.append((each.name, each.stat().st_size, each.stat().st_mtime_ns))
                elif each.is_dir() and each.name != "__pycache__":
                    folders.append(each.path)
    return sorted(found)


# Taken on import, since the files may be replaced while this process runs the old ones.
_COMPILER = hash(tuple((size, changed) for _, size, changed in _compiler_version()))


class Layouts(NamedTuple):
    """How a call's arrays lie in memory."""

    # For each input, and each result: None if it is compact, or its dimension of stride 1, or -1.
    inputs: tuple[int | None, ...]
    results: tuple[int | None, ...]
    # Each input that is the very array of a result, with that result.
    shared: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Program:
    """A trace with the layouts and the target that it is built for."""

    trace: Trace
    layouts: Layouts
    target: Target
    # Typical values of some symbolic sizes, and which of the scheduler's plans to take.
    estimates: dict[Var, int] = field(default_factory=dict)
    plan: int = 0

    def scheduled(self) -> tuple["Schedule", list[Tensor | Var]]:
        # The compiler takes longer to import than a warm start takes in all.
        from treadle.autoscheduler import autoschedule

        known: Any = {"binds": self.binds, "sizes": self.estimates, "plan": self.plan}
        return autoschedule(self.args, self.target, **known)

    @property
    def sizes(self) -> list[Var]:
        """The sizes that are passed as scalars, since an overwritten input is not passed at all."""
        inputs = [self.trace.inputs[at] for at, _ in self.layouts.shared]
        return list(dict.fromkeys(e for each in inputs for e in each.shape if isinstance(e, Var)))

    @property
    def args(self) -> list[Tensor | Var]:
        trace = self.trace
        return [*trace.inputs, *trace.scalars.values(), *self.sizes, *trace.results]

    @property
    def binds(self) -> dict[Tensor, DeclaredBuffer]:
        tensors = *self.trace.inputs, *self.trace.results
        units = *self.layouts.inputs, *self.layouts.results
        return {
            tensor: decl_buffer(
                tensor.shape,
                tensor.dtype,
                tensor.name,
                strides=[1 if at == unit else Var("stride") for at in range(tensor.ndim)],
            )
            for tensor, unit in zip(tensors, units, strict=False)
            if unit is not None
        }

    @property
    def operations(self) -> list[Operation]:
        return producers_first([each.op for each in (*self.trace.inputs, *self.trace.results)])


class Built(NamedTuple):
    kernel: Kernel
    # The inputs that it reads from the results that hold them, and so does not take.
    overwritten: tuple[int, ...]


def _key(program: Program) -> object:
    """None for a formula with foreign code, which may change while its name stays."""
    operations, args, target = program.operations, program.args, program.target
    formulas = [op for op in operations if isinstance(op, ComputeOp)]
    reducers = [op.reduction.combiner for op in formulas if op.reduction is not None]
    code = [*(op.body for op in formulas), *(each.results for each in reducers)]
    is_foreign = any(each.has_calls for exprs in code for each in exprs)
    if is_foreign or any(isinstance(op, ExternOp) for op in operations) or has_callbacks(target):
        return None
    # Messages quote these names.
    names = [(e.name, getattr(e, "tag", "")) for e in (*operations, *args)]
    host = (target if target.kind.is_cpu else Target("llvm")).processor
    return (
        (
            "jit",
            _COMPILER,
            compiler_key(host),
            tuple(host.caches),
            host.cores or thread_pool.usable_cpus(),
        ),
        FormulaDigest(()).of(args, [each.op for each in program.trace.results]),
        (names, [(each.name, each.is_built_in) for each in reducers]),
        (tuple(program.layouts), str(target), options.defaults.verify, options.defaults.checked),
        [program.estimates.get(e, 0) for e in program.trace.slots.values() if isinstance(e, Var)],
    )


def identity(program: Program) -> str:
    """A name that no other program has, in any process. It is random for foreign code."""
    key = _key(program)
    return os.urandom(16).hex() if key is None else sha256(repr(key).encode()).hexdigest()[:32]


def with_tuned_plan(program: Program, key: object = None) -> Program:
    key = key or _key(program)
    plan = None if key is None or program.plan else cache.load(("plan", key))
    return replace(program, plan=plan) if plan else program


def keep_plan(program: Program) -> None:
    """Have later processes use this program's plan."""
    if (key := _key(program)) is not None:
        cache.store(("plan", key), program.plan)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """With PyTorch loaded, one pass of the cycle collector takes as long as a small build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def _compile(program: Program, name: str) -> tuple[Module, tuple[int, ...]]:
    from treadle.driver.build import build
    from treadle.driver.lower import lower
    from treadle.passes.in_place import overwriting, without_parameters

    binds = program.binds
    schedule, args = program.scheduled()
    lowered = copy.copy(lower(schedule, args, name, binds))
    # A function may return only some outputs of a reduction.
    function, lowered._omission, overwritten = lowered._function, None, []
    for source, result in program.layouts.shared:
        position = len(args) - len(program.trace.results) + result
        is_formula = isinstance(program.trace.results[result].op, ComputeOp)
        if is_formula and (changed := overwriting(function, source, position)) is not None:
            function = changed
            overwritten.append(source)
    lowered._function = without_parameters(function, overwritten)
    return build(lowered, target=program.target), tuple(overwritten)


def _relabelled(
    compiled: CompiledModule, name: str, then: Sequence[str], now: Sequence[Any]
) -> CompiledModule:
    """Its messages name this function, and the lines at which its stages are declared now."""
    sources = dict(zip(then, now, strict=True))
    words = re.compile("|".join(rf"\b{re.escape(each)}\b" for each in (_NAME, *sources)))
    failures = [
        replace(
            each,
            source=sources.get(str(each.source), each.source),
            parts=tuple(
                words.sub(lambda e: str(sources.get(e[0], name)), part) for part in each.parts
            ),
        )
        for each in compiled.failures
    ]
    entries = [replace(each, name=name) for each in compiled.entries]
    return replace(compiled, entries=entries, failures=failures)


def kernel_for(program: Program, name: str) -> Built:
    if (key := _key(program)) is None:
        module, overwritten = _compile(program, name)
        return Built(module[name], overwritten)
    program = with_tuned_plan(program, key)
    sources = [op.source for op in program.operations]

    def make() -> tuple[bytes, tuple[int, ...], list[str]]:
        module, overwritten = _compile(program, _NAME)
        return package.pack(package.Package(*module._parts[0])), overwritten, [*map(str, sources)]

    packed, overwritten, lines = cache.remembered((key, program.plan), make)
    ((compiled, code),) = package.unpack(packed)
    compiled = _relabelled(compiled, name, lines, sources)
    return Built(
        (Module(compiled) if code is None else GpuModule(compiled, code))[name], overwritten
    )
