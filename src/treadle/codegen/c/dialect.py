"""The interface of a dialect: what differs between CUDA, OpenCL and C."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from typing import ClassVar

from treadle.codegen.c.names import RESERVED
from treadle.codegen.c.syntax import Code
from treadle.errors import InternalError
from treadle.ir.dtypes import DType
from treadle.ir.expr import Op
from treadle.ir.memory import Thread

# The name of dynamic shared memory, which holds the shared buffers that have dynamic offsets.
SHARED_MEMORY = "shared_memory"


class Feature(Enum):
    """What needs a header or an extension, as some dtypes do."""

    WIDE_ATOMICS = auto()
    TENSOR_CORES = auto()


class Dialect(ABC):
    """Syntax only. The semantics are decided elsewhere, once for all dialects."""

    types: ClassVar[Mapping[str, str]]
    keywords: ClassVar[frozenset[str]] = RESERVED
    long_suffix: ClassVar[str] = "LL"
    # Ends the name of a math function on float32.
    single_suffix: ClassVar[str] = "f"
    helper_qualifiers: ClassVar[str] = "static inline"
    # Built-in functions, by the dtypes that they convert from and to.
    conversions: ClassVar[Mapping[tuple[str, str], str]] = {}
    # Built-in functions between a float and its bits. A dtype that is held as bits has none.
    to_bits: ClassVar[Mapping[str, str]] = {"float32": "as_uint", "float64": "as_ulong"}
    from_bits: ClassVar[Mapping[str, str]] = {"float32": "as_float", "float64": "as_double"}
    # Built-in functions on 16-bit floats that round once, and are never contracted.
    half_operators: ClassVar[Mapping[Op, str]] = {}
    # By the width of the operand.
    popcounts: ClassVar[Mapping[int, str]]
    # By dtype, where there is a built-in function.
    atomic_adds: ClassVar[Mapping[str, str]]
    # The same for the minimum and the maximum.
    atomic_extremes: ClassVar[Mapping[str, tuple[str, str]]] = {}
    # Compare-and-swap, by width. Code that has only one thread has none.
    atomic_swaps: ClassVar[Mapping[int, str]] = {}
    has_half_types: ClassVar[bool] = False
    # Whether `min` and `max` are built in for every integer type.
    has_min_and_max: ClassVar[bool] = True
    # Whether every processor that runs the text has a fused multiply-add.
    has_fast_fma: ClassVar[bool] = True
    restrict: ClassVar[str]
    # To be formatted with a number of bytes.
    aligned: ClassVar[str] = "__attribute__((aligned({}))) "

    @abstractmethod
    def preamble(self, dtypes: Collection[DType], features: Collection[Feature]) -> list[str]:
        """The lines that a source with these dtypes and features starts with."""


class GpuDialect(Dialect):
    """The syntax that only GPU kernels have."""

    bool_parameter: ClassVar[str]
    global_pointer: ClassVar[str]
    shared_array: ClassVar[str]
    shared_pointer: ClassVar[str]
    barrier: ClassVar[str]
    # A kernel gets `SHARED_MEMORY` either as a parameter or from a declaration.
    shared_memory_parameter: ClassVar[str | None] = None
    shared_memory_declaration: ClassVar[str | None] = None
    shared_memory_bytes: ClassVar[str] = SHARED_MEMORY

    @abstractmethod
    def kernel_head(self, block: Sequence[int] | None, most_threads: int, has_loops: bool) -> str:
        """All that precedes a kernel's name. `block` is None if it is symbolic."""

    @abstractmethod
    def thread_index(self, thread: Thread) -> str: ...

    @abstractmethod
    def largest_extent(self, thread: Thread) -> int:
        """The largest extent that any launch can have along this axis."""

    @abstractmethod
    def vector_copy(self, destination: str, source: str, dtype: DType) -> str:
        """The statement that copies one vector, given the first element on each side."""

    def shuffle(self, mask: Code, value: Code, lane: Code) -> Code:
        raise InternalError(f"{type(self).__name__} has no shuffle")
