"""The CUDA C++ dialect."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

from treadle.codegen.c.dialect import SHARED_MEMORY, Feature, GpuDialect
from treadle.codegen.c.syntax import Code, call
from treadle.ir.dtypes import DType
from treadle.ir.expr import Op
from treadle.ir.kernel import MOST_ALIGNMENT
from treadle.ir.memory import BLOCK_AXES, THREAD_AXES, Thread
from treadle.target import cuda

_HEADERS = {"float16": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}
_VECTOR_STEMS = {"float32": "float", "float64": "double", "int32": "int"}
_WORDS = {4: "unsigned", 8: "uint2", 16: "uint4"}


class Cuda(GpuDialect):
    types: ClassVar[Mapping[str, str]] = {
        "bool": "bool",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "int64": "long long",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned",
        "uint64": "unsigned long long",
        "float16": "__half",
        "bfloat16": "__nv_bfloat16",
        "float32": "float",
        "float64": "double",
        # Whatever pointer a call returns.
        "handle": "auto",
    }
    helper_qualifiers = "static __device__ __forceinline__"
    conversions: ClassVar[Mapping[tuple[str, str], str]] = {
        ("float16", "float32"): "__half2float",
        ("float32", "float16"): "__float2half",
        ("float64", "float16"): "__double2half",
        ("bfloat16", "float32"): "__bfloat162float",
        ("float32", "bfloat16"): "__float2bfloat16",
        ("float64", "bfloat16"): "__double2bfloat16",
    }
    to_bits: ClassVar[Mapping[str, str]] = {
        "float16": "__half_as_ushort",
        "bfloat16": "__bfloat16_as_ushort",
        "float32": "__float_as_uint",
        "float64": "__double_as_longlong",
    }
    from_bits: ClassVar[Mapping[str, str]] = {
        "float16": "__ushort_as_half",
        "bfloat16": "__ushort_as_bfloat16",
        "float32": "__uint_as_float",
        "float64": "__longlong_as_double",
    }
    half_operators: ClassVar[Mapping[Op, str]] = {
        Op.ADD: "__hadd_rn",
        Op.SUB: "__hsub_rn",
        Op.MUL: "__hmul_rn",
    }
    popcounts: ClassVar[Mapping[int, str]] = {32: "__popc", 64: "__popcll"}
    atomic_adds: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("int32", "uint32", "uint64", "float16", "bfloat16", "float32", "float64"), "atomicAdd"
    )
    atomic_extremes: ClassVar[Mapping[str, tuple[str, str]]] = dict.fromkeys(
        ("int32", "uint32", "int64", "uint64"), ("atomicMin", "atomicMax")
    )
    atomic_swaps: ClassVar[Mapping[int, str]] = {32: "atomicCAS", 64: "atomicCAS"}
    has_half_types = True

    bool_parameter = "bool"
    global_pointer = ""
    restrict = "__restrict__"
    shared_array = "__shared__ "
    shared_pointer = ""
    aligned = "__align__({}) "
    barrier = "__syncthreads();"
    shared_memory_declaration = (
        # All the kernels of a source declare the same array, so it has the strictest alignment.
        f"extern __shared__ {aligned.format(MOST_ALIGNMENT)}unsigned char {SHARED_MEMORY}[];"
    )

    def preamble(self, dtypes: Collection[DType], features: Collection[Feature]) -> list[str]:
        lines = [f"#include <{header}>" for dtype, header in _HEADERS.items() if dtype in dtypes]
        if Feature.TENSOR_CORES in features:
            lines += ["#include <mma.h>", "", "namespace wmma = nvcuda::wmma;"]
        return lines

    def kernel_head(self, block: Sequence[int] | None, most_threads: int, has_loops: bool) -> str:
        # Unless one block is said to be enough, ptxas spills registers to make room for more.
        return f'extern "C" __global__ void __launch_bounds__({most_threads}{", 1" * has_loops})'

    def thread_index(self, thread: Thread) -> str:
        return str(thread)

    def largest_extent(self, thread: Thread) -> int:
        gpu = cuda().gpu
        return (*gpu.grid_limits, *gpu.block_limits)[(*BLOCK_AXES, *THREAD_AXES).index(thread)]

    def vector_copy(self, destination: str, source: str, dtype: DType) -> str:
        stem = _VECTOR_STEMS.get(dtype.scalar)
        vector = f"{stem}{dtype.lanes}" if stem else _WORDS[dtype.bytes]
        return f"*({vector}*)&{destination} = *(const {vector}*)&{source};"

    def shuffle(self, mask: Code, value: Code, lane: Code) -> Code:
        return call("__shfl_sync", value.dtype, mask, value, lane)
