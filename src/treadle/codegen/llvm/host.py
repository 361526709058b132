"""The host code of a GPU function: it allocates temporaries on a device, and launches kernels.

It knows the device only as a table of functions, so one object file serves CUDA, OpenCL and the
simulator, with or without Python. In C:

    typedef struct {
        void *context;
        /* An address or a handle, which is a multiple of 16. Null if there is no room. */
        void *(*allocate)(void *context, int64_t bytes);
        /* Kernels that were launched, and have not finished, may still be using the memory. */
        void (*free)(void *context, void *address);
        /* Zero if the kernel will run, after all those that were launched before it. */
        int32_t (*launch)(void *context, int32_t kernel, const int64_t *words, int32_t count);
        /* Zero unless the Python function has raised. See `codegen/python_calls.py`. */
        int32_t (*call)(void *context, int32_t request, int64_t *words);
        /* Waits for the kernels, and copies a whole allocation to the host. Zero if it could. */
        int32_t (*read)(void *context, void *address, void *into, int64_t bytes);
        /* The function's own DETAIL_WORDS words on the device, which are zero until a check fails
           and last from call to call. Check number n has the status `first + n - 1`. Null if
           there is no room. */
        void *(*report)(void *context, int32_t first);
    } TreadleDevice;

    int32_t entry(DLTensor *arguments, const TreadleDevice *device, int64_t *detail);

The `count` words of a launch are the grid (x, y, z), the block (x, y, z), the bytes of shared
memory (static or dynamic), the kernel's buffers, and its scalars. A scalar lies in the first bytes
of its word, and the rest are zero. No extent is below one, but `bytes` may be zero.

The data of a scalar argument is on the host. That of any other is never read, only passed on.
"""

import functools

from llvmlite import ir

from treadle.codegen.llvm import memory
from treadle.codegen.llvm.builder import (
    I32,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    constant,
    like,
    plain_name,
)
from treadle.codegen.llvm.calls import CallingExpressions
from treadle.codegen.llvm.frame import Frame
from treadle.codegen.llvm.outlining import lifetimes
from treadle.codegen.llvm.statements import Statements
from treadle.codegen.signature import Failure, Fault
from treadle.errors import InternalError, ScheduleError
from treadle.ir.calls import Callee, Extern, Pointer, View
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import ZERO, Expr, Load
from treadle.ir.kernel import DeviceKernel, Launch
from treadle.ir.memory import Buffer
from treadle.ir.stmt import (
    CHECK_STATUS,
    DETAIL_WORDS,
    Block,
    Check,
    Collect,
    Deferred,
    Evaluate,
    For,
    If,
    Let,
    Stmt,
    While,
)
from treadle.ir.walk import post_order

# The words of a launch that come before its buffers.
SHAPE_WORDS = 7
_REPORT_BYTES = constant(I64, 8 * DETAIL_WORDS)
# In the table's order, after the context.
_FUNCTIONS = {
    "allocate": ir.FunctionType(POINTER, [POINTER, I64]),
    "free": ir.FunctionType(VOID, [POINTER, POINTER]),
    "launch": ir.FunctionType(I32, [POINTER, I32, POINTER, I32]),
    "call": ir.FunctionType(I32, [POINTER, I32, POINTER]),
    "read": ir.FunctionType(I32, [POINTER, POINTER, POINTER, I64]),
    "report": ir.FunctionType(POINTER, [POINTER, I32]),
}


def _call_device(b: Builder, name: str, *operands: Value) -> Value:
    table, position = b.function.args[1], 1 + list(_FUNCTIONS).index(name)
    function = b.load(b.element(table, POINTER, position), typ=POINTER, name=name)
    # llvmlite reads the signature of an indirect call from the callee's type.
    function.type = ir.PointerType(_FUNCTIONS[name])
    return b.call(function, [b.load(table, typ=POINTER, name="context"), *operands])


class _HostExpressions(CallingExpressions):
    """The host cannot reach device memory. It can only hand whole buffers to Python."""

    def _extern(self, call: Extern) -> Value:
        if call.callee is not Callee.PYTHON:
            raise ScheduleError(
                f"{call.name} is called outside every kernel, where a GPU module can only use "
                "call_packed",
                source=call.source,
                hint="put the call under a thread_extent, or in a bound loop",
            )
        for node in post_order(call.operands, _outside_views):
            if isinstance(node, View) and node.pointer.element.indices[0] is not ZERO:
                raise _needs_device_memory(call, "a part of", node.pointer.element)
            if isinstance(node, Pointer):
                raise _needs_device_memory(call, "a pointer into", node.element)
            if isinstance(node, Load):
                raise _needs_device_memory(call, "an element of", node)
        return super()._extern(call)

    def _load(self, node: Load) -> Value:
        raise ScheduleError(
            f"{node.source.name} is in device memory, but it is read outside every kernel",
            hint="read it under a thread_extent, or give all of it to call_packed",
        )


def _outside_views(node: Expr) -> tuple[Expr, ...]:
    if isinstance(node, View):
        return *node.shape, *node.strides
    return () if isinstance(node, Pointer) else node.operands


def _needs_device_memory(call: Extern, what: str, element: Load) -> ScheduleError:
    name = element.source.name
    return ScheduleError(
        f"{call.name} runs on the host, so it cannot take {what} {name}, which is on the device",
        source=call.source,
        hint=f"pass the whole buffer of {name}",
    )


class HostFrame(Frame):
    """A frame whose heap is the device's memory."""

    _expressions_type = _HostExpressions

    def ask_python(self, b: Builder, request: int, words: Value) -> Value:
        return _call_device(b, "call", constant(I32, request), words)

    def _may_be_on_stack(self, buffer: Buffer) -> bool:
        return False

    def _obtain(self, b: Builder, size: Value) -> Value:
        return _call_device(b, "allocate", size)

    def _free(self, b: Builder, address: Value) -> None:
        with b.when(b.icmp_unsigned("!=", address, NULL)):
            _call_device(b, "free", address)


class HostStatements(Statements):
    """Emits host statements into a frame, and numbers in `kernels` those that they launch."""

    def __init__(self, frame: HostFrame, kernels: dict[DeviceKernel, int]) -> None:
        super().__init__(frame)
        self._kernels = kernels

    def emit(self, stmt: Stmt) -> None:
        b, expressions = self._b, self._expressions
        match stmt:
            case Launch(kernel):
                self._launch(kernel)
            case Check() | Evaluate() | Let() | While():
                super().emit(stmt)
            case Collect():
                self._collect(stmt)
            case Deferred():
                self._deferred(stmt)
            case Block():
                self._block(stmt)
            case If(condition, body, otherwise):
                holds = expressions.value(condition)
                with b.when(holds):
                    self.emit(body)
                if otherwise is not None:
                    with b.when(b.not_(holds)):
                        self.emit(otherwise)
            case For(var, extent, body):
                end = expressions.value(extent)
                with b.counting(constant(I64, 0), end, plain_name(var.name)) as index:
                    expressions.variables[var] = index
                    self.emit(body)
            case _:
                raise InternalError(f"no host code for {type(stmt).__name__}")

    def _block(self, block: Block) -> None:
        """A temporary lives from the first statement that uses it to the last."""
        for stmt, starting, ending in lifetimes(block.stmts, block.buffers):
            for buffer in starting:
                self._frame.allocate(buffer, once=True)
            self.emit(stmt)
            for buffer in ending:
                self._frame.release(buffer)

    def _collect(self, stmt: Collect) -> None:
        b, frame, report = self._b, self._frame, stmt.report
        source = self._expressions.addresses[report]
        status = _call_device(b, "read", source, frame.detail, _REPORT_BYTES)
        self._leave_if_refused(status, Failure(Fault.LAUNCH, report.name, source=report.source))
        statuses = [frame.state.status_of(Failure.of(each)) for each in stmt.complaints]
        number = b.trunc(b.load(b.element(frame.detail, I64, CHECK_STATUS), typ=I64), I32)
        status = b.add(statuses[0], b.sub(number, like(number, 1)))
        frame.leave_if(b.is_nonzero(number), status)

    def _deferred(self, stmt: Deferred) -> None:
        b, frame, report = self._b, self._frame, stmt.report
        statuses = [frame.state.status_of(Failure.of(each)) for each in stmt.complaints]
        address = self._expressions.addresses[report] = _call_device(b, "report", statuses[0])
        status = frame.state.status_of(Failure(Fault.ALLOCATION, report.name, source=report.source))
        frame.leave_if(b.icmp_unsigned("==", address, NULL), status, _REPORT_BYTES)
        self.emit(stmt.body)

    def _leave_if_refused(self, status: Value, failure: Failure) -> None:
        b, frame = self._b, self._frame
        frame.leave_if(b.is_nonzero(status), frame.state.status_of(failure), b.sext(status, I64))

    def _launch(self, kernel: DeviceKernel) -> None:
        b, expressions = self._b, self._expressions
        shape = [
            expressions.casts.convert(expressions.value(each), each.dtype, INDEX)
            for each in (*kernel.grid, *kernel.block, kernel.shared_bytes)
        ]
        positive = [b.icmp_signed(">", extent, like(extent, 0)) for extent in shape[:-1]]
        with b.when(functools.reduce(b.and_, positive)):
            addresses = [b.ptrtoint(expressions.addresses[each], I64) for each in kernel.buffers]
            values = [*shape, *addresses, *[constant(I64, 0)] * len(kernel.scalars)]
            words = self._frame.stack_slot(I64, len(values), "words")
            for position, value in enumerate(values):
                b.store(value, b.element(words, I64, position))
            for position, var in enumerate(kernel.scalars, len(shape) + len(addresses)):
                word = memory.Access(b.element(words, I64, position), var.dtype, constant(I64, 0))
                memory.store(b, word, expressions.variables[var])
            number = constant(I32, self._kernels.setdefault(kernel, len(self._kernels)))
            status = _call_device(b, "launch", number, words, constant(I32, len(values)))
            failure = Failure(Fault.LAUNCH, kernel.stage, source=kernel.source)
            self._leave_if_refused(status, failure)
