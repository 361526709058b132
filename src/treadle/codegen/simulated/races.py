"""The simulator's data-race detector, which does not depend on the order that threads run in.

Each element has a record of its stores and one of its loads. A record holds a phase and two of the
threads that touched the element in it, which differ if they can. So if any other thread touched it,
the record names one. Phases are numbered from one through the whole launch, and zero means never.

A new phase replaces the record, since a barrier lies between. The exception is a record that an
earlier block left in global memory: nothing can ever be ordered after that, so it stays.

A buffer that has atomics keeps a third record for those, in a table of its own.
"""

from enum import StrEnum

from llvmlite import ir

from treadle.codegen.llvm.builder import I1, I64, POINTER, Builder, Value
from treadle.codegen.simulated.layout import Fault, LaunchWord, Words, define, word

STORES, LOADS, RECORDS_PER_ELEMENT = 0, 1, 2
MOST_THREADS = 1024

# From the lowest bit up: flags, the second thread, the first, whether they differ, and the phase.
_SECOND_SHIFT, _FIRST_SHIFT = 3, 13
_TWO_THREADS, ONE_PHASE = 1 << 23, 1 << 24
_FIRST, _SECOND = (MOST_THREADS - 1 << shift for shift in (_FIRST_SHIFT, _SECOND_SHIFT))
# In a verdict these bits hold the fault.
FLAGS = (1 << _SECOND_SHIFT) - 1
# The stores did not all have the same bits, so matching the last of them is not enough.
_VARIED_IN_PHASE, _VARIED_IN_LAUNCH = 1, 2


def decode_record(bits: int) -> tuple[int, int, int]:
    """The start of its phase, and its two threads."""
    return bits & -ONE_PHASE, (bits & _FIRST) >> _FIRST_SHIFT, (bits & _SECOND) >> _SECOND_SHIFT


def record_of(b: Builder, phase_start: Value, thread: Value) -> Value:
    """The record of an element that only `thread` has touched."""
    return b.add(phase_start, b.mul(thread, word(1 << _FIRST_SHIFT | 1 << _SECOND_SHIFT)))


def load_needs_check(b: Builder, records: Value, phase_start: Value) -> Value:
    """Once two threads have loaded an element in a phase, more loads can tell nothing new."""
    by_two_threads = b.or_(phase_start, word(_TWO_THREADS))
    return b.icmp_unsigned("<", Words(b, records).get(LOADS), by_two_threads)


class Check(StrEnum):
    LOAD = "load"
    # Also takes whether the store changes the element's bits.
    STORE = "store"
    # These also take the record of the atomics. The second goes with a load or a store.
    ATOMIC = "atomic"
    BESIDE_ATOMICS = "beside_atomics"


_MORE_PARAMETERS = dict(zip(Check, ([], [I1], [POINTER], [POINTER]), strict=True))


def check_symbol(kind: Check, is_shared: bool) -> str:
    return f"treadle_check_{'shared' if is_shared else 'global'}_{kind}"


class _Check:
    """A function of the launch and an element's records, which returns zero or a verdict."""

    def __init__(self, module: ir.Module, kind: Check, is_shared: bool) -> None:
        signature = ir.FunctionType(I64, [POINTER, POINTER, *_MORE_PARAMETERS[kind]])
        b = self._b = define(module, check_symbol(kind, is_shared), signature)
        launch, self._records = (Words(b, each) for each in b.function.args[:2])
        self._is_shared = is_shared
        self._block_start = launch.get(LaunchWord.BLOCK_START)
        self._phase_start = launch.get(LaunchWord.PHASE_START)
        self._running = launch.get(LaunchWord.RUNNING)
        self._stores, self._loads = self._records.get(STORES), self._records.get(LOADS)

    def _is_current(self, record: Value) -> Value:
        return self._b.icmp_unsigned(">=", record, self._phase_start)

    def _is_foreign(self, record: Value) -> Value:
        """Whether another block has touched the element."""
        b = self._b
        if self._is_shared:
            return ir.Constant(I1, 0)
        is_earlier = b.icmp_unsigned("<", record, self._block_start)
        return b.and_(is_earlier, b.is_nonzero(record))

    def _conflicts(self, record: Value) -> Value:
        """Whether another thread has touched the element, with no barrier since."""
        b = self._b
        has_other = b.icmp_unsigned("!=", b.and_(record, word(~FLAGS)), self._running)
        return b.or_(self._is_foreign(record), b.and_(self._is_current(record), has_other))

    def _fail_if(self, condition: Value, fault: Fault, record: Value) -> None:
        b = self._b
        with b.if_then(condition, likely=False):
            b.ret(b.or_(b.and_(record, word(~FLAGS)), word(fault)))

    def _joined(self, record: Value) -> Value:
        """`record` once the running thread has touched the element too."""
        b = self._b
        difference = b.xor(record, self._running)
        as_second = b.or_(b.xor(record, b.and_(difference, word(_SECOND))), word(_TWO_THREADS))
        current = b.select(b.is_nonzero(b.and_(difference, word(_FIRST))), as_second, record)
        older = b.select(self._is_foreign(record), record, self._running)
        return b.select(self._is_current(record), current, older)

    def _check_read(self) -> None:
        b = self._b
        if self._is_shared:
            is_stale = b.icmp_unsigned("<", self._stores, self._block_start)
            self._fail_if(is_stale, Fault.UNWRITTEN, word(0))
        self._fail_if(self._conflicts(self._stores), Fault.RACE_WITH_STORE, self._stores)

    def emit_load(self) -> None:
        self._check_read()
        self._records.set(LOADS, self._joined(self._loads))
        self._b.ret(word(0))

    def emit_atomic(self) -> None:
        atomics = Words(self._b, self._b.function.args[2])
        self._check_read()
        self._fail_if(self._conflicts(self._loads), Fault.RACE_WITH_LOAD, self._loads)
        atomics.set(0, self._joined(atomics.get(0)))
        self._b.ret(word(0))

    def emit_beside_atomics(self) -> None:
        atomics = Words(self._b, self._b.function.args[2]).get(0)
        self._fail_if(self._conflicts(atomics), Fault.RACE_WITH_ATOMIC, atomics)
        self._b.ret(word(0))

    def emit_store(self) -> None:
        b, stores, changes = self._b, self._stores, self._b.function.args[2]
        self._fail_if(self._conflicts(self._loads), Fault.RACE_WITH_LOAD, self._loads)
        varied = b.select(self._is_foreign(stores), word(_VARIED_IN_LAUNCH), word(_VARIED_IN_PHASE))
        differs = b.or_(changes, b.is_nonzero(b.and_(stores, varied)))
        self._fail_if(b.and_(self._conflicts(stores), differs), Fault.RACE_WITH_STORE, stores)

        both = word(_VARIED_IN_PHASE | _VARIED_IN_LAUNCH)
        raised = b.select(self._is_current(stores), both, word(_VARIED_IN_LAUNCH))
        overwrites = b.and_(changes, b.is_nonzero(stores))
        flags = b.select(overwrites, raised, b.and_(stores, word(_VARIED_IN_LAUNCH)))
        self._records.set(STORES, b.or_(self._joined(stores), flags))
        b.ret(word(0))


def define_checks(module: ir.Module) -> list[str]:
    """Add the functions that kernels call at each access, and return their names."""
    for is_shared in (False, True):
        _Check(module, Check.LOAD, is_shared).emit_load()
        _Check(module, Check.STORE, is_shared).emit_store()
        _Check(module, Check.ATOMIC, is_shared).emit_atomic()
        _Check(module, Check.BESIDE_ATOMICS, is_shared).emit_beside_atomics()
    return [check_symbol(kind, shared) for kind in Check for shared in (False, True)]
