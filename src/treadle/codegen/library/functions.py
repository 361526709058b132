"""Emits a library's public C functions. Each checks its arguments and calls an entry point."""

from dataclasses import dataclass

from llvmlite import ir

from treadle.codegen.device_code import DeviceCode
from treadle.codegen.library import processor, tensors
from treadle.codegen.library.abi import MESSAGE_BYTES, POOL_CONFIGURE, Status, c_names
from treadle.codegen.library.cuda import CudaDriver
from treadle.codegen.library.devices import SESSION, Driver
from treadle.codegen.library.failures import define_explanation
from treadle.codegen.library.opencl import OpenClDriver
from treadle.codegen.library.reports import define_wait
from treadle.codegen.library.tensors import PARAMETER, SPAN, TENSOR
from treadle.codegen.library.writer import Unit, Writer, i32
from treadle.codegen.llvm.builder import I8, I32, I64, POINTER, Type, Value, constant, memory_type
from treadle.codegen.llvm.entry import CompiledModule, EntryPoint
from treadle.codegen.llvm.machine import NativeCode
from treadle.codegen.llvm.python_frame import ASK_PYTHON
from treadle.codegen.signature import Parameter
from treadle.ir.stmt import DETAIL_WORDS, FIRST_VALUE


@dataclass(frozen=True)
class Interface:
    """An object file, and the data that it needs, by symbol."""

    object_file: bytes
    data: dict[str, bytes]


def _c_type(parameter: Parameter) -> Type:
    is_number = parameter.shape is None and parameter.dtype.lanes == 1
    return memory_type(parameter.dtype) if is_number else POINTER


class _Functions:
    def __init__(self, compiled: CompiledModule, code: DeviceCode | None) -> None:
        self.unit = unit = Unit()
        self.driver: Driver | None = None
        if code is not None:
            kind = CudaDriver if code.target.kind.name == "cuda" else OpenClDriver
            self.driver = kind(unit, code, any(each.defers_checks for each in compiled.entries))
            self._open = self.driver.define_opening()
        placement = self.driver.placement if self.driver else tensors.ON_CPU
        cpu, entries = compiled.code.processor, compiled.entries
        self._check_processor = processor.define_processor_check(unit, cpu.name, cpu.features)
        self._check_tensor = tensors.define_tensor_check(unit, placement)
        self._check_overlaps = tensors.define_overlap_check(unit, placement)
        self._explain = define_explanation(unit, compiled.failures)
        self._most = max(len(each.parameters) for each in entries) + 1
        self._stride = max((p.rank for each in entries for p in each.parameters), default=0) * 2 + 1
        self._invoke = self._define_invocation()
        for helper in (self._check_processor, self._check_tensor, self._explain, self._invoke):
            helper.function.attributes.add("noinline")
        names = c_names(entries)
        for name, entry in zip(names, entries, strict=False):
            self._define(name, entry)
        if self.driver is not None and (waits := names[len(entries) :]):
            wait = define_wait(unit, self.driver, self._open, self._explain)
            for name in waits:
                b = self._public(name, [I32, POINTER])
                b.ret(b.run(wait, *b.args[:2], b.message))
        if code is None and any(each.python_calls for each in entries):
            unit.public(ASK_PYTHON, [POINTER, I32, POINTER]).ret(i32(1))

    def _public(self, name: str, types: list[Type]) -> Writer:
        """A function whose last parameter, after `types`, is an error that may be null."""
        b = self.unit.public(name, [*types, POINTER])
        error = b.args[-1]
        b.message = b.select(b.test(error, "==", None), b.slot(I8, MESSAGE_BYTES), error)
        b.store(constant(I8, 0), b.message)
        return b

    def _define(self, name: str, entry: EntryPoint) -> None:
        b = self._public(name, [*map(_c_type, entry.parameters), *[POINTER] * bool(self.driver)])
        if entry.python_calls:
            callee = entry.python_calls[0].name
            b.fail(Status.NEEDS_PYTHON, f"{entry.name} calls the Python function {callee}")
            return
        b.require(self._check_processor)
        if entry.is_parallel:
            is_malformed = b.test(b.c(POOL_CONFIGURE, I32), "!=", 0)
            complaint = "TREADLE_NUM_THREADS must be a whole number of at least 1"
            b.fail_if(is_malformed, Status.BAD_ENVIRONMENT, complaint)
        count = len(entry.parameters)
        given = b.slot(POINTER, count + 1)
        for at, value in enumerate(b.args[:count]):
            address = value if value.type == POINTER else b.holding(value)
            b.store(address, b.element(given, POINTER, at))
        signature = ir.FunctionType(I32, [POINTER] * (3 if self.driver else 2))
        callee = ir.Function(self.unit.module, signature, entry.symbol)
        parameters = tensors.parameter_table(self.unit, entry)
        stream = b.args[-2] if self.driver else None
        b.ret(b.run(self._invoke, callee, parameters, given, count, stream, b.message))

    def _define_invocation(self) -> Writer:
        """`status invoke(entry, parameters, given, count, stream, message)`."""
        b = self.unit.function("invoke", POINTER, POINTER, POINTER, I64, POINTER, POINTER)
        entry, parameters, given, count, stream, _ = b.args
        packed, spans = b.slot(TENSOR.type, self._most), b.slot(SPAN.type, self._most)
        device_id = self._pack(b, parameters, given, count, packed, spans)
        b.require(self._check_overlaps, parameters, spans, count)
        detail = b.slot(I64, DETAIL_WORDS)
        for at in range(FIRST_VALUE):
            b.store(constant(I64, 0), b.element(detail, I64, at))
        if self.driver is None:
            status = b.through(entry, I32, packed, detail)
        else:
            session = b.slot(SESSION.type)
            b.require(self._open, session, device_id, stream)
            with b.counting(constant(I64, 0), count, "argument") as at:
                label = b.get(b.row(parameters, PARAMETER, at), PARAMETER, "label")
                data = b.get(b.row(packed, TENSOR, at), TENSOR, "data")
                size = b.get(b.row(spans, SPAN, at), SPAN, "bytes")
                self.driver.check_memory(b, label, data, size)
            status = b.through(entry, I32, packed, session, detail)
            self.driver.close(b)
        with b.when(b.test(status, "!=", 0)):
            b.require(self._explain, status, detail, parameters, packed)
        return b.succeed()

    def _pack(
        self, b: Writer, parameters: Value, given: Value, count: Value, packed: Value, spans: Value
    ) -> Value:
        """Fill `packed` and `spans`, and give the id of the device."""
        sizes = b.slot(I64, self._most * self._stride)
        device_id, first = b.holding(i32(0)), b.holding(None)
        with b.counting(constant(I64, 0), count, "argument") as at:
            declared, tensor = b.row(parameters, PARAMETER, at), b.row(packed, TENSOR, at)
            value, span = b.load(b.element(given, POINTER, at), typ=POINTER), b.row(spans, SPAN, at)
            label = b.get(declared, PARAMETER, "label")
            b.fail_if(b.test(value, "==", None), Status.NULL_POINTER, label, " is null")
            b.put(tensor, TENSOR, data=value)
            b.put(span, SPAN, start=0, bytes=0)
            with b.when(b.test(b.get(declared, PARAMETER, "shape"), "!=", None)):
                own_sizes = b.element(sizes, I64, b.mul(at, constant(I64, self._stride)))
                b.require(self._check_tensor, value, declared, tensor, own_sizes, span)
                if self.driver is not None:
                    own_id = b.get(value, TENSOR, "device_id")
                    _check_same_device(b, label, own_id, first, device_id)
        return b.load(device_id, typ=I32)


def _check_same_device(b: Writer, label: Value, own: Value, first: Value, device_id: Value) -> None:
    """`first` and `device_id` hold the label and the device of the first tensor."""
    with b.when(b.test(b.load(first, typ=POINTER), "==", None)):
        b.store(label, first)
        b.store(own, device_id)
    chosen = b.load(device_id, typ=I32)
    differs, other = b.test(own, "!=", chosen), b.load(first, typ=POINTER)
    parts = label, " is on device ", own, ", but ", other, " is on device ", chosen
    b.fail_if(differs, Status.WRONG_DEVICE, *parts)


def compile_interface(compiled: CompiledModule, code: DeviceCode | None) -> Interface:
    """Every call checks that the machine has the features of `compiled`'s processor."""
    made = _Functions(compiled, code)
    native = NativeCode(str(made.unit.module), processor.BASELINE)
    return Interface(native.object_file, made.driver.data if made.driver else {})
