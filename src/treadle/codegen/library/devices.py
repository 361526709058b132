"""What the CUDA and the OpenCL side of a library have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.codegen.library.abi import Status
from treadle.codegen.library.tensors import Placement
from treadle.codegen.library.writer import Operand, Record, Unit, Writer
from treadle.codegen.llvm.builder import I32, I64, POINTER, VOID, Type, Value

# The table of `codegen/llvm/host.py`, followed by what its functions need. It is its own context.
SESSION = Record(
    context=POINTER,
    allocate=POINTER,
    free=POINTER,
    launch=POINTER,
    call=POINTER,
    read=POINTER,
    message=POINTER,
    stream=POINTER,
    # What is kept for the device from call to call.
    loaded=POINTER,
)
_RTLD_NOW, _MUTEX_WORDS = 2, 16


class Driver(ABC):
    """Emits the functions through which one call reaches a GPU."""

    placement: Placement
    # Extra contents of the object file, by symbol.
    data: dict[str, bytes]

    def __init__(self, unit: Unit, library: str, names: Sequence[str]) -> None:
        self._unit, self._library, self._names = unit, library, list(names)
        self._functions = unit.variable("driver", POINTER, len(names))

    def _place_of(self, b: Writer, name: str) -> Value:
        return b.element(self._functions, POINTER, self._names.index(name))

    def _call(self, b: Writer, name: str, *operands: Operand, result: Type = I32) -> Value:
        return b.through(b.load(self._place_of(b, name), typ=POINTER), result, *operands)

    @abstractmethod
    def _describe(self, b: Writer, status: Value) -> Sequence[Value | str]:
        """A status of the driver's, as parts of a message."""

    def _blame(self, b: Writer, name: str, status: Value) -> None:
        b.say(f"{name} failed with ", *self._describe(b, status))

    def _check(self, b: Writer, name: str, status: Value) -> None:
        with b.when(b.test(status, "!=", 0)):
            self._blame(b, name, status)
            b.ret(I32(int(Status.DRIVER_ERROR)))

    def _must(self, b: Writer, name: str, *operands: Operand) -> None:
        self._check(b, name, self._call(b, name, *operands))

    def _open_library(self, b: Writer, missing: str) -> Value:
        """It is never closed, since it may have threads of its own."""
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
        # On Linux a mutex of zeros is ready for use.
        mutex = unit.variable("mutex", I64, _MUTEX_WORDS)
        b.c("pthread_mutex_lock", I32, mutex)
        status = b.run(prepare, session, device_id)
        b.c("pthread_mutex_unlock", I32, mutex)
        b.ret(status)
        return b
