"""`build`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from treadle import options
from treadle.codegen.c.source import device_code
from treadle.codegen.llvm.entry import compile_functions, compile_host
from treadle.errors import ArgumentError, TargetError
from treadle.ir.expr import Var
from treadle.ir.stmt import Function
from treadle.ir.walk import deep_recursion
from treadle.lowered import LoweredFunction, lower
from treadle.output_use import with_output_use
from treadle.passes import pipeline
from treadle.runtime.c_module import CModule
from treadle.runtime.device_calls import check_device_calls
from treadle.runtime.gpu_module import GpuModule
from treadle.runtime.module import Module
from treadle.runtime.source_callbacks import apply_callbacks
from treadle.schedule.schedule import Schedule
from treadle.target import Gpu, Processor, Target, processor_of
from treadle.tensor.operation import Tensor
from treadle.tir.prim_func import PrimFunc
from treadle.verification import arrange, gpu_for, secured

__all__ = ["build"]

Securing = Callable[[Function, Processor | Gpu], Function]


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
    chosen = Target(target or Target.current() or "llvm", target_host)
    if runtime is not None:
        raise ArgumentError("runtime is not supported: kernels run in this process")
    functions = _functions(inputs, args, name, binds)
    for observer in options.defaults.observers:
        observer(functions, chosen)
    verifies = options.defaults.verify if verify is None else bool(verify)
    checks = options.defaults.checked if checked is None else bool(checked)

    def secure(function: Function, machine: Processor | Gpu) -> Function:
        return secured(arrange(function, machine, checks), function, machine, verifies, checks)

    with deep_recursion():
        module = (_for_cpu if chosen.kind.is_cpu else _for_gpu)(functions, chosen, secure, verifies)
    for each in functions:
        each._warn_of_surprises()
    return module


def _for_cpu(
    functions: list[LoweredFunction], target: Target, secure: Securing, verifies: bool
) -> Module:
    processor, plain = processor_of(target), [each._function for each in functions]
    width = processor.vector_bytes
    prepared = [pipeline.finish_for_cpu(secure(each, processor), width) for each in plain]
    compiled = with_output_use(compile_functions(prepared, processor), functions, verifies)
    return CModule(compiled, plain) if target.kind.name == "c" else Module(compiled)


def _for_gpu(
    functions: list[LoweredFunction], target: Target, secure: Securing, verifies: bool
) -> Module:
    if target.host is not None and not target.host.kind.is_cpu:
        raise TargetError(f"the host of a GPU must be a CPU, not {target.host}", hint='use "llvm"')
    processor, gpu = processor_of(target.host or Target("llvm")), gpu_for(target)
    for each in functions:
        each._refuse_late_bind()
    arranged = [secure(each._function, gpu) for each in functions]
    host, kernels = compile_host([pipeline.finish_for_gpu(e, gpu) for e in arranged], processor)
    code = apply_callbacks(device_code(kernels, target))
    check_device_calls(code)
    return GpuModule(with_output_use(host, functions, verifies), code)
