"""The entry point of a kernel, which checks its arguments' shapes before anything is written.

In C it is `int32_t entry(DLTensor *arguments, int64_t *detail)`. A scalar is a tensor of rank 0.
`detail` has room for `DETAIL_WORDS` words, of which the first two are zero.
The caller guarantees the dtypes, the layouts that `Parameter` states, and that no output overlaps
another argument. A strided argument's `strides` are not null.
The entry point of a GPU module also takes a device, as `host.py` describes. That of a CPU kernel
which calls Python has one more tensor, as `python_frame.py` describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir

from treadle.codegen.llvm import memory
from treadle.codegen.llvm.builder import (
    I32,
    I64,
    POINTER,
    Value,
    constant,
    like,
    memory_type,
    plain_name,
)
from treadle.codegen.llvm.frame import Frame
from treadle.codegen.llvm.host import HostFrame, HostStatements
from treadle.codegen.llvm.machine import NativeCode
from treadle.codegen.llvm.python_frame import CONTEXT, PythonFrame, frame_for
from treadle.codegen.llvm.state import KernelState, ModuleState
from treadle.codegen.llvm.statements import Statements, new_function
from treadle.codegen.python_calls import PythonCall
from treadle.codegen.signature import Failure, Fault, Parameter, parameters, size_sources
from treadle.codegen.size_formulas import array_shape
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import SizeVar, Var
from treadle.ir.kernel import DeviceKernel
from treadle.ir.memory import Buffer, StridedArgument
from treadle.ir.stmt import Deferred, For, Function, LoopKind
from treadle.ir.walk import statements
from treadle.target.cpu import Processor

# data, device type, device id, rank, dtype, shape, strides, byte offset
_DL_TENSOR = ir.LiteralStructType([POINTER, I32, I32, I32, I32, POINTER, POINTER, I64])
_DATA, _RANK, _SHAPE, _STRIDES = 0, 3, 5, 6


@dataclass(frozen=True)
class EntryPoint:
    name: str
    symbol: str
    parameters: list[Parameter]
    is_parallel: bool
    python_calls: Sequence[PythonCall]
    # Whether its GPU kernels have checks, whose failure only a later wait can report.
    defers_checks: bool = False


@dataclass(frozen=True)
class CompiledModule:
    code: NativeCode
    entries: list[EntryPoint]
    failures: list[Failure]


class _Arguments:
    def __init__(self, frame: Frame, function: Function) -> None:
        self._frame, self._b, self._function = frame, frame.builder, function
        params = enumerate(function.params)
        self._shapes = {at: array_shape(each) for at, each in params if isinstance(each, Buffer)}

    def _field(self, argument: int, position: int) -> Value:
        b = self._b
        tensor = b.element(b.function.args[0], _DL_TENSOR, argument)
        return b.load(b.field(tensor, _DL_TENSOR, position), typ=_DL_TENSOR.elements[position])

    def _size(self, argument: int, dimension: int) -> Value:
        return self._b.load(self._b.element(self._field(argument, _SHAPE), I64, dimension), typ=I64)

    def _refuse(self, condition: Value, failure: Failure, detail: Value | None = None) -> None:
        self._frame.leave_if(condition, self._frame.state.status_of(failure), detail)

    def unpack(self) -> None:
        b, expressions = self._b, self._frame.expressions
        if isinstance(self._frame, PythonFrame):
            context = self._field(len(self._function.params), _DATA)
            expressions.variables[CONTEXT] = b.load(context, typ=I64)
        for at, param in enumerate(self._function.params):
            data = self._field(at, _DATA)
            if isinstance(param, Var):
                value = memory.load(b, memory.Access(data, param.dtype, constant(I64, 0)))
                expressions.variables[param] = value
                if isinstance(param, SizeVar) and param.dtype.limits[0] < 0:
                    is_negative = b.icmp_signed("<", value, like(value, 0))
                    self._refuse(is_negative, Failure(Fault.NEGATIVE_SIZE, argument=at))
            else:
                expressions.addresses[param] = data
                rank = constant(I32, len(self._shapes[at]))
                differs = b.icmp_signed("!=", self._field(at, _RANK), rank)
                self._refuse(differs, Failure(Fault.RANK, argument=at))
        origins = {}
        for var, (at, dimension) in size_sources(self._function).items():
            size = self._size(at, dimension)
            overflows = b.icmp_unsigned(">", size, like(size, var.dtype.limits[1]))
            self._refuse(overflows, Failure(Fault.SIZE_OVERFLOW, var.name, at, dimension))
            expressions.variables[var] = expressions.casts.convert(size, INDEX, var.dtype)
            origins[var] = (
                f"{var.name} is dimension {dimension} of {self._function.params[at].name}"
            )
        for at, shape in self._shapes.items():
            for dimension, size in enumerate(shape):
                expected = expressions.value(size)
                reasons = ", ".join(origins[var] for var in origins if var in size.variables)
                differs = b.icmp_signed("!=", self._size(at, dimension), expected)
                self._refuse(differs, Failure(Fault.SIZE, reasons, at, dimension), expected)
        for at, param in enumerate(self._function.params):
            if isinstance(param, StridedArgument):
                self._read_strides(at, param)

    def _read_strides(self, argument: int, buffer: StridedArgument) -> None:
        b, expressions = self._b, self._frame.expressions
        for dimension, stride in enumerate(buffer.strides):
            for var in stride.variables:
                word = b.element(self._field(argument, _STRIDES), I64, dimension)
                expressions.variables[var] = b.load(word, typ=I64)
        lowest = b.neg(expressions.value(buffer.origin))
        element = memory_type(buffer.dtype)
        expressions.addresses[buffer] = b.element(expressions.addresses[buffer], element, lowest)


def _new_entry(state: ModuleState, function: Function, pointers: int) -> Value:
    # The prefix keeps a kernel called "exp" or "free" from replacing the C library's.
    return new_function(state, f"treadle_kernel_{plain_name(function.name)}", [POINTER] * pointers)


def _describe(kernel: KernelState, entry: Value, is_parallel: bool) -> EntryPoint:
    name, given = kernel.function.name, parameters(kernel.function)
    defers = any(isinstance(each, Deferred) for each in statements(kernel.function.body))
    return EntryPoint(name, entry.name, given, is_parallel, kernel.python_calls, defers)


def compile_functions(functions: Sequence[Function], processor: Processor) -> CompiledModule:
    """Machine code for functions that have been through the CPU passes."""
    state, entries = ModuleState(processor), []
    state.link(functions)
    for function in functions:
        entry, kernel = _new_entry(state, function, pointers=2), KernelState(state, function)
        frame = frame_for(kernel, entry, function.body)
        _Arguments(frame, function).unpack()
        Statements(frame).emit_program(function.body)
        frame.finish()
        kinds = {each.kind for each in statements(function.body) if isinstance(each, For)}
        entries.append(_describe(kernel, entry, LoopKind.PARALLEL in kinds))
    return CompiledModule(state.compile(), entries, state.failures)


def compile_host(
    functions: Sequence[Function], processor: Processor
) -> tuple[CompiledModule, tuple[DeviceKernel, ...]]:
    """Host code for functions that have been through the GPU passes.

    It launches each kernel by its position in the tuple.
    """
    state, entries = ModuleState(processor), []
    kernels: dict[DeviceKernel, int] = {}
    for function in functions:
        entry, kernel = _new_entry(state, function, pointers=3), KernelState(state, function)
        frame = HostFrame(kernel, entry, function.body)
        _Arguments(frame, function).unpack()
        HostStatements(frame, kernels).emit(function.body)
        frame.finish()
        entries.append(_describe(kernel, entry, is_parallel=False))
    return CompiledModule(state.compile(), entries, state.failures), tuple(kernels)
