"""`build`: lower, run the pipeline, generate code, and load it."""

from collections.abc import Mapping, Sequence
from typing import Any

from treadle.codegen.c.source import device_code
from treadle.codegen.llvm.entry import compile_functions, compile_host
from treadle.driver import options
from treadle.driver.lower import LoweredFunction, lower
from treadle.driver.output_use import with_output_use
from treadle.driver.pipeline import resolve_target, run_pipeline
from treadle.errors import ArgumentError, TargetError
from treadle.ir.expr import Var
from treadle.ir.stmt import Function
from treadle.ir.walk import deep_recursion
from treadle.passes.pipeline import PortableC
from treadle.runtime.c_module import CModule
from treadle.runtime.device_calls import check_device_calls
from treadle.runtime.gpu_module import GpuModule
from treadle.runtime.module import Module
from treadle.runtime.source_callbacks import apply_callbacks
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.target.cpu import Processor
from treadle.tensor.operation import Tensor
from treadle.tir.prim_func import PrimFunc

__all__ = ["build"]


def _functions(inputs: Any, args: Any, name: str, binds: Any) -> list[LoweredFunction]:
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not given:
        raise ArgumentError("build was given no functions")
    if args is None and any(isinstance(each, Schedule) for each in given):
        raise ArgumentError(
            "building a schedule needs its arguments",
            hint="write build(s, [inputs..., outputs...])",
        )
    functions = [lower(each, args, name, binds) for each in given]
    seen: dict[str, LoweredFunction] = {}
    for function in functions:
        if function.name in seen:
            raise ArgumentError(
                f"the functions lowered at {seen[function.name]._source} and {function._source} "
                f"are both called {function.name}",
                hint="give each call to lower its own name=",
            )
        seen[function.name] = function
    return functions


def build(
    inputs: Schedule | PrimFunc | LoweredFunction | Sequence[PrimFunc | LoweredFunction],
    args: Sequence[Tensor | Var] | str | Target | None = None,
    target: str | Target | None = None,
    target_host: str | Target | None = None,
    runtime: None = None,
    name: str = "default_function",
    binds: Mapping[Tensor, Any] | None = None,
    *,
    verify: bool | None = None,
    checked: bool | None = None,
) -> Module:
    """Compile a schedule with its arguments, a lowered function, or a list of those.

    Without a target it is that of the enclosing `with Target(...)`, or else this machine's CPU.
    It refuses what `treadle.verify` refutes, and the kernel checks each bound that was not proved.
    `verify=False` drops both. With `checked`, the kernel also looks for races and unwritten reads.
    """
    if isinstance(args, str | Target) and target is None:
        args, target = None, args
    chosen, machine = resolve_target(target, host=target_host)
    if runtime is not None:
        raise ArgumentError("runtime is not supported: kernels run in this process")
    functions = _functions(inputs, args, name, binds)
    for observer in options.defaults.observers:
        observer(functions, chosen)
    verifies = options.defaults.verify if verify is None else bool(verify)
    checks = options.defaults.checked if checked is None else bool(checked)

    host = machine if isinstance(machine, Processor) else _host_of(chosen)
    for each in () if chosen.kind.is_cpu else functions:
        each._refuse_late_bind()

    def in_c() -> list[Function]:
        with deep_recursion():
            return [run_pipeline(e._function, PortableC(), verifies or checks) for e in functions]

    with deep_recursion():
        finished = [run_pipeline(each._function, machine, verifies, checks) for each in functions]
        if chosen.kind.is_cpu:
            compiled = with_output_use(compile_functions(finished, host), functions, verifies)
            module = CModule(compiled, in_c) if chosen.kind.name == "c" else Module(compiled)
        else:
            compiled, kernels = compile_host(finished, host)
            code = apply_callbacks(device_code(kernels, chosen))
            check_device_calls(code)
            module = GpuModule(with_output_use(compiled, functions, verifies), code)
    for each in functions:
        each._warn_of_surprises()
    return module


def _host_of(target: Target) -> Processor:
    if target.host is not None and not target.host.kind.is_cpu:
        raise TargetError(f"the host of a GPU must be a CPU, not {target.host}", hint='use "llvm"')
    return (target.host or Target("llvm")).processor
