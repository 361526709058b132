"""Emits the native code between a call and the CUDA driver.

It is the device table of `codegen/llvm/host.py`, and the choice of a stream for `fast_call.ll`.
`cuda_launch.py` fills in the records.
"""

from collections.abc import Sequence

from llvmlite import ir

from treadle.codegen.library.cuda import LONGEST_EXTENT, OUT_OF_MEMORY, launch_operands
from treadle.codegen.library.devices import TABLE
from treadle.codegen.library.writer import Operand, Record, Unit, Writer, i32
from treadle.codegen.llvm.builder import I8, I32, I64, NULL, POINTER, VOID, Type, Value, constant
from treadle.codegen.llvm.host import SHAPE_WORDS
from treadle.ir.stmt import CHECK_STATUS
from treadle.runtime.libraries import LEGACY_STREAM

EXPORTS = "treadle_cuda_call", "treadle_cuda_run", "treadle_cuda_launch_one", "treadle_set_flag"
FUNCTIONS = (
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing", "cuStreamSynchronize"),
    *("cuLaunchKernel", "cuMemAllocFromPoolAsync", "cuMemFreeAsync", "cuMemcpyDtoHAsync"),
)
MOST_GPUS = 64
# Statuses beside the host code's own. The first is that of `fast_call.ll`.
DECLINED, DRIVER_FAILED = -1, -3
# What `fast_call.ll` says of a call's arrays.
_HAS_TENSORS, _HAS_OWN = 1, 2
_INVALID_VALUE, _DLPACK_CUDA = 1, 2

# `is_forked` points to a flag. `callbacks` counts the running functions that call Python.
GPU = Record(
    context=POINTER,
    pool=POINTER,
    make_room=POINTER,
    is_forked=POINTER,
    callbacks=I64,
    **dict.fromkeys(FUNCTIONS, POINTER),
)
KERNEL = Record(function=POINTER, is_dynamic=I32)
# One function's host code on one GPU. `first_status` points to where its `Report` keeps that.
BINDING = Record(
    entry=POINTER, gpu=POINTER, kernels=POINTER, report=POINTER, first_status=POINTER, waits=I32
)
# What `fast_call.ll` calls for one function. `work_stream` points to where it keeps PyTorch's
# function of that name, and the next two are Python objects.
CALLER = Record(
    call=POINTER,
    work_stream=POINTER,
    modules=POINTER,
    is_on_default_stream=POINTER,
    bindings=ir.ArrayType(POINTER, MOST_GPUS),
)
# The first failure of a call, which becomes its detail. `function` is a position in FUNCTIONS.
FAILURE = Record(status=I64, function=I64, kernel=I64, shape=ir.ArrayType(I64, SHAPE_WORDS))
_FAILURE_BYTES = 8 * (3 + SHAPE_WORDS)
_SESSION = Record(
    **dict.fromkeys(TABLE, POINTER), binding=POINTER, stream=POINTER, failure=FAILURE.type
)


class _Session:
    """The state of one call, inside a function whose builder is `b`."""

    def __init__(self, b: Writer, address: Value) -> None:
        self.b, self.failure = b, b.place(address, _SESSION, "failure")
        self.binding, self.stream = (b.get(address, _SESSION, e) for e in ("binding", "stream"))
        self.gpu = b.get(self.binding, BINDING, "gpu")

    def call(self, name: str, *operands: Operand) -> Value:
        return self.b.through(self.b.get(self.gpu, GPU, name), I32, *operands)

    @property
    def has_failed(self) -> Value:
        return self.b.test(self.b.get(self.failure, FAILURE, "status"), "!=", 0)

    def note(self, name: str, status: Value) -> Value:
        """Keep the status if it is the first failure, and give whether it is any."""
        b = self.b
        fails = b.test(status, "!=", 0)
        with b.when(b.and_(fails, b.not_(self.has_failed)), is_rare=True):
            b.put(self.failure, FAILURE, status=b.sext(status, I64), function=FUNCTIONS.index(name))
        return fails

    def must(self, result: Value, name: str, *operands: Operand) -> None:
        """Call the driver, and return `result` if that fails."""
        with self.b.when(self.note(name, self.call(name, *operands)), is_rare=True):
            self.b.ret(result)


def _table_function(
    unit: Unit, name: str, result: Type, *parameters: Type
) -> tuple[Writer, _Session, Sequence[Value]]:
    b = unit.function(name, POINTER, *parameters, result=result)
    return b, _Session(b, b.args[0]), b.args[1:]


def _define_allocate(unit: Unit) -> Writer:
    b, session, (size,) = _table_function(unit, "allocate", POINTER, I64)
    name, address = "cuMemAllocFromPoolAsync", b.slot(POINTER)
    size, pool = b.intrinsic("smax", I64, size, constant(I64, 1)), b.get(session.gpu, GPU, "pool")
    for is_last in (False, True):
        status = session.call(name, address, size, pool, session.stream)
        with b.when(b.test(status, "!=", OUT_OF_MEMORY)):
            b.ret(b.select(session.note(name, status), NULL, b.load(address, typ=POINTER)))
        if not is_last:
            b.through(b.get(session.gpu, GPU, "make_room"), VOID)
    b.ret(NULL)
    return b


def _define_free(unit: Unit) -> Writer:
    b, session, (address,) = _table_function(unit, "free", VOID, POINTER)
    session.note("cuMemFreeAsync", session.call("cuMemFreeAsync", address, session.stream))
    b.ret_void()
    return b


def _define_launch(unit: Unit) -> Writer:
    b, session, (number, words, count) = _table_function(unit, "launch", I32, I32, POINTER, I32)
    with b.when(session.has_failed):
        b.ret(i32(1))
    kernel = b.row(b.get(session.binding, BINDING, "kernels"), KERNEL, b.sext(number, I64))
    pointers = b.alloca(POINTER, count)
    pointers.type = POINTER
    sizes, largest = launch_operands(b, words, count, b.get(kernel, KERNEL, "is_dynamic"), pointers)
    status = b.holding(i32(_INVALID_VALUE))
    with b.when(b.test(largest, "<=", LONGEST_EXTENT)):
        function = b.get(kernel, KERNEL, "function")
        operands = function, *sizes, session.stream, pointers, None
        b.store(session.call("cuLaunchKernel", *operands), status)
    with b.when(session.note("cuLaunchKernel", b.load(status, typ=I32))):
        b.put(session.failure, FAILURE, kernel=b.sext(number, I64))
        b.c("memcpy", POINTER, b.place(session.failure, FAILURE, "shape"), words, 8 * SHAPE_WORDS)
        b.ret(i32(1))
    return b.succeed()


def _define_read(unit: Unit) -> Writer:
    b, session, (address, into, size) = _table_function(unit, "read", I32, POINTER, POINTER, I64)
    b.put(session.binding, BINDING, waits=i32(1))
    # This is refused under capture, before a graph can record a copy into the caller's stack.
    session.must(i32(1), "cuStreamSynchronize", session.stream)
    session.must(i32(1), "cuMemcpyDtoHAsync", into, address, size, session.stream)
    session.must(i32(1), "cuStreamSynchronize", session.stream)
    return b.succeed()


def _define_report(unit: Unit) -> Writer:
    b, session, (first,) = _table_function(unit, "report", POINTER, I32)
    b.store(first, b.get(session.binding, BINDING, "first_status"))
    b.ret(b.get(session.binding, BINDING, "report"))
    return b


def _define_run(unit: Unit) -> Writer:
    """`status run(binding, arguments, stream, detail, declines_capture)`, without the GIL."""
    table = {
        "allocate": _define_allocate(unit),
        "free": _define_free(unit),
        "launch": _define_launch(unit),
        "read": _define_read(unit),
        "report": _define_report(unit),
    }
    b = unit.public("treadle_cuda_run", [POINTER, POINTER, POINTER, POINTER, I32])
    binding, arguments, stream, detail, declines_capture = b.args
    own = b.slot(_SESSION.type)
    b.put(own, _SESSION, **{name: each.function for name, each in table.items()})
    b.put(own, _SESSION, context=own, call=None, binding=binding, stream=stream)
    session, status, capture = _Session(b, own), b.holding(i32(DECLINED)), b.holding(i32(0))
    b.put(session.failure, FAILURE, status=0)
    pushed = session.call("cuCtxPushCurrent", b.get(session.gpu, GPU, "context"))
    with b.when(b.not_(session.note("cuCtxPushCurrent", pushed))):
        with b.when(b.test(declines_capture, "!=", 0)):
            name = "cuStreamIsCapturing"
            session.note(name, session.call(name, stream, capture))
        is_plain = b.test(b.load(capture, typ=I32), "==", 0)
        with b.when(b.and_(is_plain, b.not_(session.has_failed))):
            entry = b.get(binding, BINDING, "entry")
            b.store(b.through(entry, I32, arguments, own, detail), status)
        session.note("cuCtxPopCurrent", session.call("cuCtxPopCurrent", b.slot(POINTER)))
    with b.when(session.has_failed, is_rare=True):
        b.c("memcpy", POINTER, detail, session.failure, _FAILURE_BYTES)
        b.ret(i32(DRIVER_FAILED))
    b.ret(b.load(status, typ=I32))
    return b


def _define_default_stream_test(unit: Unit) -> Writer:
    """Whether no library has chosen another stream. Only one that is loaded can have."""
    b = unit.function("is_on_default_stream", POINTER, I32)
    caller, gpu = b.args
    modules = b.get(caller, CALLER, "modules")
    torch, cupy = (b.c("PyDict_GetItemString", POINTER, modules, e) for e in ("torch", "cupy"))
    with b.when(b.and_(b.test(torch, "==", None), b.test(cupy, "==", None))):
        b.ret(i32(1))
    number = b.c("PyLong_FromLongLong", POINTER, b.sext(gpu, I64))  # Small ones always exist.
    ask = b.get(caller, CALLER, "is_on_default_stream")
    answer = b.c("PyObject_CallOneArg", POINTER, ask, number)
    b.c("Py_DecRef", VOID, number)
    with b.when(b.test(answer, "==", None)):
        b.ret(i32(-1))
    is_true = b.c("PyObject_IsTrue", I32, answer)
    b.c("Py_DecRef", VOID, answer)
    b.ret(is_true)
    return b


def _define_call(unit: Unit, run: Writer) -> None:
    """`status call(caller, arguments, gpu, kinds, detail)`, with the GIL. It may raise.

    It declines a call that must load code, join streams, raise an earlier failure, or be captured.
    """
    is_on_default_stream = _define_default_stream_test(unit)
    b = unit.public("treadle_cuda_call", [POINTER, POINTER, I32, I32, POINTER])
    caller, arguments, number, kinds, detail = b.args

    def decline_if(condition: Value) -> None:
        with b.when(condition, is_rare=True):
            b.ret(i32(DECLINED))

    def has(kind: int) -> Value:
        return b.test(b.and_(kinds, i32(kind)), "!=", 0)

    decline_if(b.icmp_unsigned(">=", number, i32(MOST_GPUS)))
    place = b.element(b.place(caller, CALLER, "bindings"), POINTER, b.sext(number, I64))
    binding = b.load(place, typ=POINTER)
    decline_if(b.test(binding, "==", None))
    gpu, report = b.get(binding, BINDING, "gpu"), b.get(binding, BINDING, "report")
    decline_if(b.test(b.load(b.get(gpu, GPU, "is_forked"), typ=I8), "!=", 0))
    decline_if(b.test(b.get(gpu, GPU, "callbacks"), "!=", 0))
    with b.when(b.test(report, "!=", None)):
        decline_if(b.test(b.word(report, CHECK_STATUS), "!=", 0))
    chosen = b.holding(None)
    with b.when(has(_HAS_OWN)):
        decline_if(b.test(b.run(is_on_default_stream, caller, number), "!=", 1))
    with b.when(has(_HAS_TENSORS)):
        work_stream = b.load(b.get(caller, CALLER, "work_stream"), typ=POINTER)
        decline_if(b.test(work_stream, "==", None))
        decline_if(b.test(b.through(work_stream, I32, i32(_DLPACK_CUDA), number, chosen), "!=", 0))
    stream = b.load(chosen, typ=POINTER)
    may_be_captured = b.test(stream, "!=", None)
    stream = b.select(may_be_captured, stream, b.inttoptr(constant(I64, LEGACY_STREAM), POINTER))
    # A launch blocks while the driver's queue is full.
    thread = b.c("PyEval_SaveThread", POINTER)
    status = b.run(run, binding, arguments, stream, detail, b.zext(may_be_captured, I32))
    b.c("PyEval_RestoreThread", VOID, thread)
    b.ret(status)


def _define_single_launch(unit: Unit) -> None:
    """Host code that launches kernel 0. Its argument is the count of words, and then the words."""
    b = unit.public("treadle_cuda_launch_one", [POINTER] * 3)
    words, table, _ = b.args
    launch, count = b.get(table, _SESSION, "launch"), b.trunc(b.word(words, 0), I32)
    b.ret(b.through(launch, I32, table, i32(0), b.element(words, I64, 1), count))


def source() -> str:
    unit = Unit()
    _define_call(unit, _define_run(unit))
    _define_single_launch(unit)
    b = unit.public("treadle_set_flag", [POINTER], VOID)
    b.store(constant(I8, 1), b.args[0])
    b.ret_void()
    return str(unit.module)
