"""The frame of one LLVM function: its temporaries on the stack and the heap, and its checks."""

import mmap

from llvmlite import ir

from treadle.codegen.llvm.builder import (
    F64,
    I1,
    I8,
    I32,
    I64,
    NULL,
    POINTER,
    VOID,
    Builder,
    Value,
    constant,
    lanes_of,
    like,
    plain_name,
)
from treadle.codegen.llvm.calls import CallingExpressions
from treadle.codegen.llvm.expressions import Expressions
from treadle.codegen.llvm.function import FunctionBuilder
from treadle.codegen.llvm.state import KernelState
from treadle.codegen.signature import Failure, Fault
from treadle.ir.expr import IntImm
from treadle.ir.memory import Buffer
from treadle.ir.stmt import CHECK_STATUS, FIRST_VALUE, Check, Stmt
from treadle.ir.walk import declared_buffers

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64
_LARGEST_STACK_BUFFER = 16 << 10
_STACK_BUDGET = 96 << 10
# No address space is larger, and below this no size calculation can overflow.
_LARGEST_ALLOCATION = 2.0**56


def _first_lane(b: Builder, vector: Value, mask: Value | None) -> Value:
    """The value of the first active lane."""
    if mask is None:
        return b.extract_element(vector, constant(I32, 0))
    bits = b.bitcast(mask, ir.IntType(lanes_of(mask)))
    return b.extract_element(vector, b.cttz(bits, constant(I1, 1)))


def fits_on_stack(buffer: Buffer) -> bool:
    count = buffer.element_count
    return isinstance(count, IntImm) and count.value * buffer.dtype.bytes <= _LARGEST_STACK_BUFFER


class Frame(FunctionBuilder):
    """However the function exits, it frees what it has allocated."""

    _expressions_type = CallingExpressions

    def __init__(self, kernel: KernelState, function: Value, body: Stmt) -> None:
        super().__init__(kernel, function)
        self._first_blocks = self._prologue.block, self.builder.block
        spare = self.stack_slot(I64, name="spare")
        self._entry.store(constant(I64, 0), spare)
        self.expressions = self._expressions_type(self, spare)
        self._in_prologue = Expressions(self._prologue, self.state.processor, spare)
        self._in_prologue.variables = self.expressions.variables
        self._most_buffers, self._stack_left = len(declared_buffers(body)), _STACK_BUDGET
        self._hoisted: dict[Buffer, Value] = {}
        self._heap_table: Value | None = None
        self._heap_slots: dict[Buffer, int] = {}

    def _may_be_on_stack(self, buffer: Buffer) -> bool:
        return True

    def check(self, check: Check) -> None:
        """Emit a run-time check. If several threads fail it, only the first writes the details."""
        b, expressions = self.builder, self.expressions
        holds = expressions.value(check.condition)
        fails = b.xor(holds, like(holds, 1))
        if lanes_of(fails) > 1:
            fails = expressions.masked(fails)
        with b.when(fails if lanes_of(fails) == 1 else b.any_lane(fails), is_rare=True):
            own = b.zext(self.state.status_of(Failure.of(check.complaint)), I64)
            slot = b.element(self.detail, I64, CHECK_STATUS)
            claim = b.cmpxchg(slot, like(own, 0), own, "monotonic")
            is_first = b.extract_value(claim, 1)
            with b.when(is_first):
                lanes = fails if lanes_of(fails) > 1 else expressions.mask
                for position, each in enumerate(check.values, FIRST_VALUE):
                    value = expressions.value(each)
                    value = value if lanes_of(value) == 1 else _first_lane(b, value, lanes)
                    b.store(value, b.element(self.detail, I64, position))
            self._leave(b, b.trunc(b.select(is_first, own, b.extract_value(claim, 0)), I32))

    def allocate(self, buffer: Buffer, once: bool) -> None:
        """Give `buffer` an address. A heap buffer is hoisted out of loops unless `once`."""
        count = buffer.element_count
        size = count.value * buffer.dtype.bytes if isinstance(count, IntImm) else None
        room = min(_LARGEST_STACK_BUFFER, self._stack_left)
        if size is not None and size <= room and self._may_be_on_stack(buffer):
            # Each copy of a loop body gets its own, so a tail cannot keep it out of registers.
            self._stack_left -= size + _ALIGNMENT
            address = self.stack_slot(I8, max(size, 1), plain_name(buffer.name))
            address.align = _ALIGNMENT
            self.expressions.private.add(buffer)
        elif once:
            address = self._from_heap(buffer, self.builder, self.expressions)
        else:
            if buffer not in self._hoisted:
                self._hoisted[buffer] = self._from_heap(buffer, self._prologue, self._in_prologue)
            address = self._hoisted[buffer]
        self.expressions.addresses[buffer] = address

    def _from_heap(self, buffer: Buffer, b: Builder, expressions: Expressions) -> Value:
        estimate = constant(F64, float(buffer.dtype.bytes))
        for size in buffer.shape:
            estimate = b.fmul(estimate, b.uitofp(expressions.value(size), F64))
        status = self.state.status_of(Failure(Fault.ALLOCATION, buffer.name, source=buffer.source))
        is_too_large = b.fcmp_ordered(">", estimate, like(estimate, _LARGEST_ALLOCATION))
        self.leave_if(is_too_large, status, constant(I64, -1), b)
        count = expressions.value(buffer.element_count)
        size = b.mul(count, like(count, buffer.dtype.bytes))
        address = self._obtain(b, size)
        address.name = plain_name(buffer.name)
        self.leave_if(b.icmp_unsigned("==", address, NULL), status, size, b)
        b.store(address, self._heap_slot(b, buffer))
        return address

    def _obtain(self, b: Builder, size: Value) -> Value:
        """The address of `size` new bytes, or null."""
        is_huge = b.icmp_signed(">=", size, like(size, 2 * _HUGE_PAGE))
        alignment = b.select(is_huge, like(size, _HUGE_PAGE), like(size, _ALIGNMENT))
        padded = b.and_(b.add(size, alignment), b.neg(alignment))
        address = b.external("aligned_alloc", POINTER, alignment, padded)
        if hasattr(mmap, "MADV_HUGEPAGE"):
            # Small pages would cost a fault each, and then miss the TLB. Advice may be ignored.
            with b.when(b.and_(is_huge, b.icmp_unsigned("!=", address, NULL))):
                b.external("madvise", I32, address, padded, constant(I32, mmap.MADV_HUGEPAGE))
        return address

    def _free(self, b: Builder, address: Value) -> None:
        """`address` may be null."""
        b.external("free", VOID, address)

    def _heap_slot(self, b: Builder, buffer: Buffer) -> Value:
        if self._heap_table is None:
            self._heap_table = self.stack_slot(POINTER, self._most_buffers, "heap")
            self._entry.zero_fill(self._heap_table, 8 * self._most_buffers)
        position = self._heap_slots.setdefault(buffer, len(self._heap_slots))
        return b.element(self._heap_table, POINTER, position)

    def release(self, buffer: Buffer) -> None:
        """Free, ahead of the function's end, a buffer that was allocated for one use."""
        if buffer in self._heap_slots:
            self._free(self.builder, self.expressions.addresses[buffer])
            self.builder.store(NULL, self._heap_slot(self.builder, buffer))

    def finish(self) -> None:
        self._prologue.branch(self._first_blocks[1])
        self._leave(self.builder, constant(I32, 0))
        b = self._exit
        if self._heap_table is not None:
            with b.counting(constant(I64, 0), constant(I64, len(self._heap_slots)), "slot") as slot:
                self._free(b, b.load(b.element(self._heap_table, POINTER, slot), typ=POINTER))
        b.ret(self._status)
        # Last, since freeing may need stack slots too.
        self._entry.branch(self._first_blocks[0])
