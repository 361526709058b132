"""The simulator's checked loads and stores. It never trusts the prover to omit a check."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from treadle.codegen.llvm import memory
from treadle.codegen.llvm.builder import I8, I32, I64, Builder, Value, constant, like, memory_type
from treadle.codegen.simulated import races
from treadle.codegen.simulated.layout import Fault, FrameWord, LaunchWord, Stop, Words, word
from treadle.codegen.simulated.races import Check
from treadle.ir.calls import Extern
from treadle.ir.expr import Indexable
from treadle.ir.kernel import TILE_ADDRESS_BYTES, TILE_STRIDE_BYTES
from treadle.ir.memory import Buffer

_RECORDS = ir.ArrayType(I64, races.RECORDS_PER_ELEMENT)


@dataclass(frozen=True)
class Access:
    """One memory access in the kernel's code, as a fault report names it."""

    buffer: Buffer
    is_store: bool
    lanes: int = 1
    # The atomic or the warp-level call that makes the access.
    call: Extern | None = None


@dataclass(frozen=True)
class Marks:
    """Shadow memory: for each element, `width` bytes that are all ones once it is written."""

    base: Value
    stride: Value
    width: int


@dataclass(frozen=True)
class Storage:
    """A buffer as the running thread sees it."""

    data: Value
    count: Value
    # None in shared memory, whose records tell what this block has written.
    marks: Marks | None
    # None if there can be no race: the buffer is private, or the kernel only reads it.
    records: Value | None = None
    # In bytes, from an aligned address.
    start: Value | None = None
    atomics: Value | None = None


class Accesses:
    """Emits accesses. One that is at fault leaves its details in the frame, and ends the thread."""

    def __init__(self, builder: Builder, launch: Value, frame: Value) -> None:
        self._b, self._launch = builder, launch
        self._phase = Words(builder, launch).get(LaunchWord.PHASE_START)
        weights = [constant(I32, 1), constant(I32, 1 << 20)]
        self._rarely = builder.module.add_metadata(["branch_weights", *weights])
        self.storage: dict[Indexable, Storage] = {}
        self.numbers: dict[Access, int] = {}
        self._exit = Builder(builder.append_basic_block("fault"))
        words = (FrameWord.VERDICT, FrameWord.ACCESS, FrameWord.OFFSET)
        self._details = [self._exit.phi(I64, each.name.lower()) for each in words]
        for position, detail in zip(words, self._details, strict=True):
            Words(self._exit, frame).set(position, detail)
        self._exit.ret(word(Stop.ERROR))

    def _leave_if(self, condition: Value, *details: Value) -> None:
        b = self._b
        for phi, detail in zip(self._details, details, strict=True):
            phi.add_incoming(detail, b.block)
        sound = b.append_basic_block("sound")
        b.cbranch(condition, self._exit.block, sound).set_metadata("prof", self._rarely)
        b.position_at_end(sound)

    def give_up_if(self, condition: Value) -> None:
        self._leave_if(condition, word(Fault.NONE), word(0), word(0))

    def _fail_if(self, condition: Value, verdict: Value, access: Access, offset: Value) -> None:
        number = self.numbers.setdefault(access, len(self.numbers))
        self._leave_if(condition, verdict, word(number), offset)

    def _is_outside(self, buffer: Buffer, offset: Value) -> Value:
        return self._b.icmp_unsigned(">=", offset, self.storage[buffer].count)

    def _check_bounds(self, access: Access, offset: Value) -> None:
        is_outside = self._is_outside(access.buffer, offset)
        self._fail_if(is_outside, word(Fault.OUT_OF_BOUNDS), access, offset)

    def _records(self, buffer: Buffer, offset: Value) -> Value:
        return self._b.element(self.storage[buffer].records, _RECORDS, offset)

    def _check_records(self, kind: Check, access: Access, offset: Value, *more: Value) -> None:
        b, storage = self._b, self.storage[access.buffer]
        if kind in (Check.ATOMIC, Check.BESIDE_ATOMICS):
            more = (b.element(storage.atomics, I64, offset),)
        elif storage.atomics is not None:
            self._check_records(Check.BESIDE_ATOMICS, access, offset)
        records = self._records(access.buffer, offset)
        symbol = races.check_symbol(kind, is_shared=storage.marks is None)
        verdict = b.external(symbol, I64, self._launch, records, *more)
        self._fail_if(b.is_nonzero(verdict), verdict, access, offset)

    def _mark(self, marks: Marks, offset: Value) -> tuple[Value, Value]:
        """Where an element's mark is, and what it holds once the element is written."""
        address = self._b.element(marks.base, I8, self._b.mul(offset, marks.stride))
        return address, constant(ir.IntType(8 * marks.width), -1)

    def _element(self, buffer: Buffer, offset: Value) -> memory.Access:
        first = self._b.mul(offset, word(buffer.dtype.lanes)) if buffer.dtype.lanes > 1 else offset
        return memory.Access(self.storage[buffer].data, buffer.dtype, first)

    def _is_misaligned(self, buffer: Buffer, offset: Value, alignment: int) -> Value:
        b, start = self._b, self.storage[buffer].start
        byte = b.add(b.mul(offset, word(buffer.dtype.bytes)), word(0) if start is None else start)
        return b.is_nonzero(b.urem(byte, word(alignment)))

    def check_alignment(self, access: Access, offset: Value) -> None:
        size = access.buffer.dtype.bytes * access.lanes
        is_misaligned = self._is_misaligned(access.buffer, offset, size)
        self._fail_if(is_misaligned, word(Fault.MISALIGNED), access, offset)

    def check_tile(self, access: Access, offset: Value, stride: Value, length: int) -> None:
        """Check the alignment and stride of a tensor-core tile with rows of `length` elements."""
        b, buffer = self._b, access.buffer
        stride_bytes = b.mul(stride, word(buffer.dtype.bytes))
        is_odd = b.is_nonzero(b.urem(stride_bytes, word(TILE_STRIDE_BYTES)))
        is_unfit = b.or_(is_odd, b.icmp_signed("<", stride, word(length)))
        is_unfit = b.or_(is_unfit, self._is_misaligned(buffer, offset, TILE_ADDRESS_BYTES))
        self._fail_if(is_unfit, word(Fault.MISALIGNED), access, offset)

    def _require_mark(self, access: Access, offset: Value) -> None:
        if (marks := self.storage[access.buffer].marks) is not None:
            b, (address, written) = self._b, self._mark(marks, offset)
            is_blank = b.icmp_unsigned("!=", b.load(address, typ=written.type, align=1), written)
            self._fail_if(is_blank, word(Fault.UNWRITTEN), access, offset)

    def _set_mark(self, access: Access, offset: Value) -> None:
        if (marks := self.storage[access.buffer].marks) is not None:
            address, written = self._mark(marks, offset)
            self._b.store(written, address, align=1)

    def touch(self, access: Access, offset: Value) -> None:
        """All the checks that a buffer needs if no other thread can reach it."""
        self._check_bounds(access, offset)
        (self._set_mark if access.is_store else self._require_mark)(access, offset)

    def check_load(self, buffer: Buffer, offset: Value, call: Extern | None = None) -> None:
        b, access = self._b, Access(buffer, is_store=False, call=call)
        self.touch(access, offset)
        if self.storage[buffer].records is not None:
            with b.when(races.load_needs_check(b, self._records(buffer, offset), self._phase)):
                self._check_records(Check.LOAD, access, offset)

    def load(self, buffer: Buffer, offset: Value, call: Extern | None = None) -> Value:
        self.check_load(buffer, offset, call)
        return memory.load(self._b, self._element(buffer, offset))

    def peek(self, buffer: Buffer, offset: Value) -> Value:
        """An unchecked, unrecorded load. Out of bounds it gives an arbitrary value."""
        inside = self._b.select(self._is_outside(buffer, offset), like(offset, 0), offset)
        return memory.load(self._b, self._element(buffer, inside))

    def store(
        self, buffer: Buffer, offset: Value, value: Value, call: Extern | None = None
    ) -> None:
        b, access, storage = self._b, Access(buffer, True, call=call), self.storage[buffer]
        self._check_bounds(access, offset)
        element = self._element(buffer, offset)
        if storage.records is not None:
            bits = ir.IntType(8 * buffer.dtype.bytes)
            address = b.element(element.base, memory_type(buffer.dtype.scalar), element.offset)
            new = b.bitcast(b.zext(value, memory_type(buffer.dtype)), bits)
            changes = b.icmp_unsigned("!=", b.load(address, typ=bits, align=1), new)
            self._check_records(Check.STORE, access, offset, changes)
        self._set_mark(access, offset)
        memory.store(b, element, value)

    def update(
        self, buffer: Buffer, offset: Value, change: Callable[[Value], Value], call: Extern
    ) -> Value:
        """An atomic read-modify-write. Gives the old value."""
        access, element = Access(buffer, is_store=False, call=call), self._element(buffer, offset)
        self.touch(access, offset)
        if self.storage[buffer].atomics is not None:
            self._check_records(Check.ATOMIC, access, offset)
        old = memory.load(self._b, element)
        memory.store(self._b, element, change(old))
        return old
