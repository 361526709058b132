"""The OpenCL C 1.2 dialect. Only 64-bit dtypes need extensions. 16-bit floats are held as bits."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from treadle.codegen.c.dialect import SHARED_MEMORY, Feature, GpuDialect
from treadle.codegen.c.names import RESERVED
from treadle.ir.dtypes import FLOAT64, INT32, DType
from treadle.ir.memory import Thread

_QUALIFIERS = "constant generic global kernel local pipe read_only read_write uniform write_only"
_OTHER_WORDS = """
    clk_event_t complex enqueue_kernel event_t imaginary intptr_t ndrange_t ptrdiff_t quad queue_t
    reserve_id_t sampler_t size_t uintptr_t vec_step
"""
_IMAGES = [
    f"image{form}_t"
    for form in (
        *("1d", "1d_array", "1d_buffer", "3d"),
        *(f"2d{a}{m}{d}" for a in ("", "_array") for m in ("", "_msaa") for d in ("", "_depth")),
    )
]
_NUMBERS = "char uchar short ushort int uint long ulong half float double"
_TYPES = [f"{scalar}{lanes}" for scalar in _NUMBERS.split() for lanes in ("", 2, 3, 4, 8, 16)]


class OpenCl(GpuDialect):
    types: ClassVar[Mapping[str, str]] = {
        "bool": "bool",
        "int8": "char",
        "int16": "short",
        "int32": "int",
        "int64": "long",
        "uint8": "uchar",
        "uint16": "ushort",
        "uint32": "uint",
        "uint64": "ulong",
        "float16": "ushort",
        "bfloat16": "ushort",
        "float32": "float",
        "float64": "double",
        "handle": "__global void*",
    }
    keywords = RESERVED.union(_QUALIFIERS.split(), _OTHER_WORDS.split(), _IMAGES, _TYPES)
    long_suffix = "L"
    single_suffix = ""
    popcounts: ClassVar[Mapping[int, str]] = {32: "popcount", 64: "popcount"}
    atomic_adds: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("int32", "uint32"), "atomic_add"),
        **dict.fromkeys(("int64", "uint64"), "atom_add"),
    }
    atomic_extremes: ClassVar[Mapping[str, tuple[str, str]]] = dict.fromkeys(
        ("int32", "uint32"), ("atomic_min", "atomic_max")
    )
    atomic_swaps: ClassVar[Mapping[int, str]] = {32: "atomic_cmpxchg", 64: "atom_cmpxchg"}

    bool_parameter = "uchar"
    global_pointer = "__global "
    restrict = "restrict"
    shared_array = shared_pointer = "__local "
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);"
    # A driver aligns an argument only as its type needs, and this one's size is MOST_ALIGNMENT.
    shared_memory_parameter = f"__local ulong16* {SHARED_MEMORY}"
    shared_memory_bytes = f"(__local uchar*){SHARED_MEMORY}"

    def preamble(self, dtypes: Collection[DType], features: Collection[Feature]) -> list[str]:
        extensions = ["cl_khr_fp64"] * (FLOAT64 in dtypes)
        extensions += ["cl_khr_int64_base_atomics"] * (Feature.WIDE_ATOMICS in features)
        lines = [f"#pragma OPENCL EXTENSION {each} : enable" for each in extensions]
        return [*lines, "#pragma OPENCL FP_CONTRACT OFF"]

    def kernel_head(self, block: Sequence[int] | None, most_threads: int, has_loops: bool) -> str:
        if block is None:
            return "__kernel void"
        return f"__kernel __attribute__((reqd_work_group_size({', '.join(map(str, block))}))) void"

    def thread_index(self, thread: Thread) -> str:
        return f"{'get_group_id' if thread.is_block else 'get_local_id'}({'xyz'.index(thread[-1])})"

    def largest_extent(self, thread: Thread) -> int:
        return INT32.limits[1] if thread.is_block else 1 << 16

    def vector_copy(self, destination: str, source: str, dtype: DType) -> str:
        return f"vstore{dtype.lanes}(vload{dtype.lanes}(0, &{source}), 0, &{destination});"
