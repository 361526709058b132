"""The driver code that an exported library shares between CUDA and OpenCL."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from treadle.codegen.library.abi import Status
from treadle.codegen.library.tensors import Placement
from treadle.codegen.library.writer import Operand, Record, Unit, Writer
from treadle.codegen.llvm.builder import I32, I64, NULL, POINTER, VOID, Type, Value
from treadle.ir.stmt import DETAIL_WORDS

# The device table of `codegen/llvm/host.py`.
TABLE = "context", "allocate", "free", "launch", "call", "read", "report"
# The state of one call: the table, and what its functions need. Its `context` points to itself.
SESSION = Record(
    **dict.fromkeys(TABLE, POINTER),
    message=POINTER,
    stream=POINTER,
    # What is kept for the device from call to call.
    loaded=POINTER,
)
# Where one function's failed checks are reported on one device. This linked list only grows.
REPORT = Record(next=POINTER, loaded=POINTER, memory=POINTER, first=I32)
REPORT_BYTES = 8 * DETAIL_WORDS
_RTLD_NOW, _MUTEX_WORDS = 2, 16


class Driver(ABC):
    """Emits the functions through which one call reaches a GPU."""

    placement: Placement
    # Extra contents of the object file, by symbol.
    data: dict[str, bytes]

    def __init__(self, unit: Unit, library: str, names: Sequence[str], has_reports: bool) -> None:
        self._unit, self._library, self._names = unit, library, list(names)
        self._functions = unit.variable("driver", POINTER, len(names))
        self._has_reports, self._reports = has_reports, unit.variable("reports", POINTER)
        # On Linux a mutex of zeros is ready for use.
        self._mutex = unit.variable("mutex", I64, _MUTEX_WORDS)

    def _place_of(self, b: Writer, name: str) -> Value:
        return b.element(self._functions, POINTER, self._names.index(name))

    def _call(self, b: Writer, name: str, *operands: Operand, result: Type = I32) -> Value:
        return b.through(b.load(self._place_of(b, name), typ=POINTER), result, *operands)

    @abstractmethod
    def _describe(self, b: Writer, status: Value) -> Sequence[Value | str]:
        """A status of the driver's, as parts of a message."""

    def _say_failure(self, b: Writer, name: str, status: Value) -> None:
        b.say(f"{name} failed with ", *self._describe(b, status))

    def _check(self, b: Writer, name: str, status: Value) -> None:
        with b.when(b.test(status, "!=", 0)):
            self._say_failure(b, name, status)
            b.ret(I32(int(Status.DRIVER_ERROR)))

    def _must(self, b: Writer, name: str, *operands: Operand) -> None:
        """Call the driver, and return from the generated function if that fails."""
        self._check(b, name, self._call(b, name, *operands))

    def _open_library(self, b: Writer, missing: str) -> Value:
        """The driver's library is never closed, since it may have threads of its own."""
        library = b.c("dlopen", POINTER, self._library, I32(_RTLD_NOW))
        with b.when(b.test(library, "==", None)):
            b.fail(Status.NO_DRIVER, f"{missing}: ", b.c("dlerror", POINTER))
        return library

    def _in_session(self, name: str, *parameters: Type, result: Type = I32) -> Writer:
        b = self._unit.function(name, POINTER, *parameters, result=result)
        b.message = b.get(b.args[0], SESSION, "message")
        return b

    @abstractmethod
    def _start(self, b: Writer) -> None:
        """Find the driver's functions, or return a failure."""

    @abstractmethod
    def _prepare(self, b: Writer, session: Value, device_id: Value) -> None:
        """Load the kernels unless that was done before, or return a failure."""

    @abstractmethod
    def _allocate(self, b: Writer, session: Value, size: Value) -> None: ...

    @abstractmethod
    def _free(self, b: Writer, session: Value, address: Value) -> None: ...

    @abstractmethod
    def _launch(self, b: Writer, session: Value, kernel: Value, words: Value, count: Value) -> None:
        """Falling off the end of this or of `_read` is success."""

    @abstractmethod
    def _read(
        self, b: Writer, session: Value, address: Value, into: Value, size: Value
    ) -> None: ...

    @abstractmethod
    def _new_report(self, b: Writer, session: Value) -> Value:
        """`REPORT_BYTES` zeros that kernels can write, or null. It must not wait for them."""

    @abstractmethod
    def wait(self, b: Writer, session: Value) -> None:
        """This and the next two emit code that returns early if the driver fails."""

    @abstractmethod
    def read_report(self, b: Writer, session: Value, memory: Value, into: Value) -> None: ...

    @abstractmethod
    def clear_report(self, b: Writer, session: Value, memory: Value) -> None: ...

    @contextlib.contextmanager
    def each_report(self, b: Writer, session: Value) -> Iterator[Value]:
        """A loop over the reports of the session's device."""
        cursor = b.holding(b.load_atomic(self._reports, "acquire", 8, typ=POINTER))
        with b.repeating(lambda: b.test(b.load(cursor, typ=POINTER), "!=", None)):
            report = b.load(cursor, typ=POINTER)
            b.store(b.get(report, REPORT, "next"), cursor)
            loaded = b.get(session, SESSION, "loaded")
            with b.when(b.test(b.get(report, REPORT, "loaded"), "==", loaded)):
                yield report

    def _define_report(self) -> Value:
        b = find = self._in_session("find_report", I32, result=POINTER)
        session, first = b.args
        with self.each_report(b, session) as report:
            is_ours = b.test(b.get(report, REPORT, "first"), "==", first)
            with b.when(is_ours):
                b.ret(b.get(report, REPORT, "memory"))
        report = b.c("malloc", POINTER, 8 * len(REPORT.names))
        with b.when(b.test(report, "==", None)):
            b.ret(NULL)
        memory = self._new_report(b, session)
        with b.when(b.test(memory, "==", None)):
            b.c("free", VOID, report)
            b.ret(NULL)
        b.put(report, REPORT, next=b.load(self._reports, typ=POINTER), memory=memory, first=first)
        b.put(report, REPORT, loaded=b.get(session, SESSION, "loaded"))
        b.fence("release")  # A wait reads the list without the mutex.
        b.store(report, self._reports)
        b.ret(memory)
        b = self._in_session("report", I32, result=POINTER)
        b.ret(self._locked(b, find, *b.args))
        return b.function

    def _locked(self, b: Writer, helper: Writer, *operands: Value) -> Value:
        b.c("pthread_mutex_lock", I32, self._mutex)
        result = b.run(helper, *operands)
        b.c("pthread_mutex_unlock", I32, self._mutex)
        return result

    def check_memory(self, b: Writer, label: Value, data: Value, size: Value) -> None:  # noqa: B027
        """Refuse a tensor that the driver knows to be wrong."""

    def close(self, b: Writer) -> None:  # noqa: B027
        """Undo what opening did to the calling thread."""

    def _define_table(self) -> dict[str, Value]:
        allocate = self._in_session("allocate", I64, result=POINTER)
        self._allocate(allocate, *allocate.args)
        free = self._in_session("free", POINTER, result=VOID)
        self._free(free, *free.args)
        free.ret_void()
        launch = self._in_session("launch", I32, POINTER, I32)
        self._launch(launch, *launch.args)
        read = self._in_session("read", POINTER, POINTER, I64)
        self._read(read, *read.args)
        made = {"allocate": allocate, "free": free, "launch": launch.succeed()}
        return {name: b.function for name, b in (made | {"read": read.succeed()}).items()}

    def define_opening(self) -> Writer:
        """`status open(session, device_id, stream, message)`. A failure is retried next time."""
        unit = self._unit
        b = prepare = self._in_session("prepare", I32)
        has_started = unit.variable("has_started", I32)
        with b.when(b.test(b.load(has_started, typ=I32), "==", 0)):
            self._start(b)
            b.store(I32(1), has_started)
        self._prepare(b, *b.args)
        b.succeed()

        b = unit.function("open", POINTER, I32, POINTER, POINTER)
        session, device_id, stream, message = b.args
        b.put(session, SESSION, context=session, call=None, message=message, stream=stream)
        b.put(session, SESSION, **self._define_table())
        b.put(session, SESSION, report=self._define_report() if self._has_reports else None)
        b.ret(self._locked(b, prepare, session, device_id))
        return b
