"""Emits an exported library's OpenCL launch code, which uses the caller's command queue."""

from collections.abc import Sequence

from llvmlite import ir

from treadle.codegen.c.pocl import for_pocl
from treadle.codegen.device_code import DeviceCode
from treadle.codegen.library.abi import Status
from treadle.codegen.library.devices import REPORT_BYTES, SESSION, Driver
from treadle.codegen.library.tensors import Placement
from treadle.codegen.library.writer import Record, Unit, Writer, i32
from treadle.codegen.llvm.builder import I8, I32, I64, POINTER, Type, Value, constant
from treadle.codegen.llvm.host import SHAPE_WORDS
from treadle.ir.kernel import VECTOR_BYTES, DeviceKernel

_FUNCTIONS = (
    *("clGetCommandQueueInfo", "clGetDeviceInfo", "clGetPlatformInfo", "clGetMemObjectInfo"),
    *("clCreateProgramWithSource", "clBuildProgram", "clReleaseProgram"),
    *("clCreateKernel", "clSetKernelArg", "clEnqueueNDRangeKernel", "clReleaseKernel"),
    *("clCreateBuffer", "clReleaseMemObject", "clEnqueueReadBuffer", "clEnqueueWriteBuffer"),
    "clFinish",
)
# Constants from cl.h.
_PLATFORM_NAME, _DEVICE_TYPE, _FLOAT_ABILITIES, _DEVICE_PLATFORM = 0x902, 0x1000, 0x101B, 0x1031
_QUEUE_CONTEXT, _QUEUE_DEVICE, _QUEUE_PROPERTIES, _MEMORY_SIZE = 0x1090, 0x1091, 0x1093, 0x1102
_IS_GPU, _ROUNDS_DIVISION, _IS_OUT_OF_ORDER, _READ_WRITE = 1 << 2, 1 << 7, 1, 1
_COPY_HOST_MEMORY = 1 << 5
_NAME_BYTES, _LONGEST_EXTENT = 256, 2**31 - 1
_PLAIN, _FOR_POCL = "own.source", "own.source_for_pocl"
_POCL = "Portable Computing Language"

# `sizes` are those of its parameters, in bytes.
_KERNEL = Record(symbol=POINTER, is_dynamic=I32, sizes=POINTER)
_SIZE = Record(bytes=I64)
# A program keeps its context alive, so no later context can have the same address.
_BUILT = Record(next=POINTER, context=POINTER, device=POINTER, program=POINTER)


class OpenClDriver(Driver):
    placement = Placement("an OpenCL device (kDLOpenCL)", (4,), is_opaque=True)

    def __init__(self, unit: Unit, code: DeviceCode, has_reports: bool) -> None:
        super().__init__(unit, "libOpenCL.so.1", _FUNCTIONS, has_reports)
        sources = {_PLAIN: code.source, _FOR_POCL: for_pocl(code).source}
        self.data = {name: text.encode() + b"\0" for name, text in sources.items()}

        def row(symbol: str, kernel: DeviceKernel) -> tuple[str, Value, Value]:
            sizes = [[8]] * len(kernel.buffers) + [[var.dtype.bytes] for var in kernel.scalars]
            return symbol, i32(kernel.dynamic_offsets is not None), unit.table(_SIZE, sizes)

        self._kernels = unit.table(_KERNEL, [*map(row, code.symbols, code.kernels)])

    def _describe(self, b: Writer, status: Value) -> Sequence[Value | str]:
        return "the OpenCL status ", status

    def _start(self, b: Writer) -> None:
        library = self._open_library(b, "no OpenCL library was found")
        for name in _FUNCTIONS:
            function = b.c("dlsym", POINTER, library, name)
            b.fail_if(b.test(function, "==", None), Status.NO_DRIVER, "OpenCL lacks ", name)
            b.store(function, self._place_of(b, name))

    def _ask(self, b: Writer, name: str, subject: Value, question: int, of_type: Type) -> Value:
        answer = b.slot(of_type)
        self._must(b, name, subject, i32(question), 8, answer, None)
        return b.load(answer, typ=of_type)

    def _has(self, b: Writer, name: str, subject: Value, question: int, bit: int) -> Value:
        bits = self._ask(b, name, subject, question, I64)
        return b.test(b.and_(bits, constant(I64, bit)), "!=", 0)

    def _create(self, b: Writer, name: str, *operands: Value | int | None) -> Value:
        status = b.slot(I32)
        made = self._call(b, name, *operands, status, result=POINTER)
        self._check(b, name, b.load(status, typ=I32))
        return made

    def _prepare(self, b: Writer, session: Value, device_id: Value) -> None:
        queue, of_queue = b.get(session, SESSION, "stream"), "clGetCommandQueueInfo"
        b.fail_if(b.test(queue, "==", None), Status.NULL_POINTER, "the command queue is null")
        is_unordered = self._has(b, of_queue, queue, _QUEUE_PROPERTIES, _IS_OUT_OF_ORDER)
        b.fail_if(is_unordered, Status.WRONG_DEVICE, "the command queue must run in order")
        context = self._ask(b, of_queue, queue, _QUEUE_CONTEXT, POINTER)
        device = self._ask(b, of_queue, queue, _QUEUE_DEVICE, POINTER)
        first = self._unit.variable("programs", POINTER)
        cursor = b.holding(b.load(first, typ=POINTER))
        with b.repeating(lambda: b.test(b.load(cursor, typ=POINTER), "!=", None)):
            built = b.load(cursor, typ=POINTER)
            is_ours = b.test(b.get(built, _BUILT, "context"), "==", context)
            with b.when(b.and_(is_ours, b.test(b.get(built, _BUILT, "device"), "==", device))):
                b.put(session, SESSION, loaded=built)
                b.succeed()
            b.store(b.get(built, _BUILT, "next"), cursor)
        program, built = self._build(b, context, device), b.c("malloc", POINTER, 32)
        with b.when(b.test(built, "==", None)):
            self._call(b, "clReleaseProgram", program)
            b.fail(Status.OUT_OF_MEMORY, "there is no memory left")
        b.put(built, _BUILT, next=b.load(first, typ=POINTER), context=context, device=device)
        b.put(built, _BUILT, program=program)
        b.store(built, first)
        b.put(session, SESSION, loaded=built)

    def _build(self, b: Writer, context: Value, device: Value) -> Value:
        unit, name, of_device = self._unit, b.slot(I8, _NAME_BYTES), "clGetDeviceInfo"
        platform = self._ask(b, of_device, device, _DEVICE_PLATFORM, POINTER)
        self._must(b, "clGetPlatformInfo", platform, i32(_PLATFORM_NAME), _NAME_BYTES, name, None)
        is_other = b.test(b.c("strcmp", I32, name, _POCL), "!=", 0)
        is_plain = b.or_(is_other, self._has(b, of_device, device, _DEVICE_TYPE, _IS_GPU))
        source = b.holding(b.select(is_plain, unit.foreign(_PLAIN), unit.foreign(_FOR_POCL)))
        options = b.select(
            self._has(b, of_device, device, _FLOAT_ABILITIES, _ROUNDS_DIVISION),
            unit.value("-w -cl-fp32-correctly-rounded-divide-sqrt"),
            unit.value("-w"),
        )
        program = self._create(b, "clCreateProgramWithSource", context, i32(1), source, None)
        devices = i32(1), b.holding(device)
        status = self._call(b, "clBuildProgram", program, *devices, options, None, None)
        with b.when(b.test(status, "!=", 0)):
            self._call(b, "clReleaseProgram", program)
        self._check(b, "clBuildProgram", status)
        return program

    def check_memory(self, b: Writer, label: Value, data: Value, size: Value) -> None:
        with b.when(b.test(size, "!=", 0)):
            held = self._ask(b, "clGetMemObjectInfo", data, _MEMORY_SIZE, I64)
            words = label, " needs ", size, " bytes, but its buffer has ", held
            b.fail_if(b.test(held, "<", size), Status.WRONG_SHAPE, *words)

    def _allocate(self, b: Writer, session: Value, size: Value) -> None:
        context = b.get(b.get(session, SESSION, "loaded"), _BUILT, "context")
        size = b.intrinsic("smax", I64, size, constant(I64, 1))
        b.ret(
            self._call(b, "clCreateBuffer", context, _READ_WRITE, size, None, None, result=POINTER)
        )

    def _free(self, b: Writer, session: Value, address: Value) -> None:
        # OpenCL keeps a buffer until the commands that use it have finished.
        self._call(b, "clReleaseMemObject", address)

    def _launch(self, b: Writer, session: Value, kernel: Value, words: Value, count: Value) -> None:
        """Arguments are state of a kernel object, so each launch creates its own."""
        row = b.row(self._kernels, _KERNEL, b.sext(kernel, I64))
        program = b.get(b.get(session, SESSION, "loaded"), _BUILT, "program")
        made = self._create(b, "clCreateKernel", program, b.get(row, _KERNEL, "symbol"))
        status = b.run(self._define_enqueueing(), session, made, row, words, count)
        self._call(b, "clReleaseKernel", made)
        with b.when(b.test(status, "!=", 0)):
            b.ret(status)

    def _define_enqueueing(self) -> Writer:
        b = self._in_session("enqueue", POINTER, POINTER, POINTER, I32)
        session, kernel, row, words, count = b.args
        count, values = b.sub(count, i32(SHAPE_WORDS)), b.element(words, I64, SHAPE_WORDS)
        with b.counting(constant(I64, 0), b.sext(count, I64), "parameter") as at:
            size, value = b.word(b.get(row, _KERNEL, "sizes"), at), b.element(values, I64, at)
            self._must(b, "clSetKernelArg", kernel, b.trunc(at, I32), size, value)
        with b.when(b.test(b.get(row, _KERNEL, "is_dynamic"), "!=", 0)):
            shared = b.word(words, SHAPE_WORDS - 1)
            size = b.intrinsic("smax", I64, shared, constant(I64, VECTOR_BYTES))
            self._must(b, "clSetKernelArg", kernel, count, size, None)
        threads, block = b.slot(I64, 3), b.element(words, I64, 3)
        for axis in range(3):
            blocks = b.word(words, axis)
            too_many = "no device allows a launch of ", blocks, " blocks"
            b.fail_if(b.test(blocks, ">", _LONGEST_EXTENT), Status.DRIVER_ERROR, *too_many)
            b.store(b.mul(blocks, b.word(block, axis)), b.element(threads, I64, axis))
        queue, shape = b.get(session, SESSION, "stream"), (i32(3), None, threads, block)
        self._must(b, "clEnqueueNDRangeKernel", queue, kernel, *shape, i32(0), None, None)
        return b.succeed()

    def _read(self, b: Writer, session: Value, address: Value, into: Value, size: Value) -> None:
        queue, waits = b.get(session, SESSION, "stream"), i32(1)
        self._must(
            b, "clEnqueueReadBuffer", queue, address, waits, 0, size, into, i32(0), None, None
        )

    def wait(self, b: Writer, session: Value) -> None:
        self._must(b, "clFinish", b.get(session, SESSION, "stream"))

    def _zeros(self) -> Value:
        return self._unit.constant(ir.ArrayType(I8, REPORT_BYTES)(None))

    def _new_report(self, b: Writer, session: Value) -> Value:
        context = b.get(b.get(session, SESSION, "loaded"), _BUILT, "context")
        contents = _READ_WRITE | _COPY_HOST_MEMORY, REPORT_BYTES, self._zeros()
        return self._call(b, "clCreateBuffer", context, *contents, None, result=POINTER)

    def read_report(self, b: Writer, session: Value, memory: Value, into: Value) -> None:
        self._read(b, session, memory, into, constant(I64, REPORT_BYTES))

    def clear_report(self, b: Writer, session: Value, memory: Value) -> None:
        queue, waits = b.get(session, SESSION, "stream"), i32(1)
        contents = 0, REPORT_BYTES, self._zeros()
        self._must(b, "clEnqueueWriteBuffer", queue, memory, waits, *contents, i32(0), None, None)
