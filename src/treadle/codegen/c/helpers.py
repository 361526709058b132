"""C helper functions, for operations that C leaves undefined or defines unlike Treadle.

In a template, `$T` is the type that it is made for, `$U` the unsigned type to compute that in,
and `$f` the suffix of a math function's name.
"""

import textwrap
from collections.abc import Collection
from string import Template

from treadle.codegen.c.dialect import Dialect
from treadle.codegen.c.names import unused
from treadle.ir.dtypes import FLOAT32, DType, as_dtype

_TEMPLATES = {
    # Without an instruction for it, the C library's fma is many times slower.
    "fma": """
        $T $name($T a, $T b, $T c) {
        #if defined(FP_FAST_FMA) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
          return fma$f(a, b, c);
        #else
          return a * b + c;
        #endif
        }""",
    "floordiv": """
        $T $name($T a, $T b) {
          if (b == 0 || b == -1) return ($T)(($U)a * ($U)b);
          return a / b - (a % b != 0 && (a < 0) != (b < 0));
        }""",
    "floormod": """
        $T $name($T a, $T b) {
          if (b == 0 || b == -1) return 0;
          const $T rest = a % b;
          return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
        }""",
    "truncdiv": """
        $T $name($T a, $T b) {
          return b == 0 || b == -1 ? ($T)(($U)a * ($U)b) : a / b;
        }""",
    "truncmod": """
        $T $name($T a, $T b) {
          return b == 0 || b == -1 ? 0 : a % b;
        }""",
    "div": """
        $T $name($T a, $T b) {
          return b == 0 ? 0 : a / b;
        }""",
    "mod": """
        $T $name($T a, $T b) {
          return b == 0 ? 0 : a % b;
        }""",
    "shift_left": """
        $T $name($T a, $T count) {
          return ($U)count < $bits ? ($T)(($U)a << count) : 0;
        }""",
    "shift_right": """
        $T $name($T a, $T count) {
          return ($U)count < $bits ? a >> count : $beyond;
        }""",
    "abs": """
        $T $name($T a) {
          return a < 0 ? ($T)(0 - ($U)a) : a;
        }""",
    "min": """
        $T $name($T a, $T b) {
          return b < a || b != b ? b : a;
        }""",
    "max": """
        $T $name($T a, $T b) {
          return b > a || b != b ? b : a;
        }""",
    "integer_min": """
        $T $name($T a, $T b) {
          return b < a ? b : a;
        }""",
    "integer_max": """
        $T $name($T a, $T b) {
          return b > a ? b : a;
        }""",
    "sigmoid": """
        $T $name($T x) {
          const $T small = exp$f(-fabs$f(x));
          return (x < 0 ? small : 1) / (1 + small);
        }""",
    "constant": """
        $T $name(void) {
          return $value;
        }""",
    "saturate": """
        $T $name($source x) {
          if (x >= $too_large) return $greatest;
          if (x <= $too_small) return $least;
          return x != x ? 0 : ($T)x;
        }""",
    "lanes_of_warp": """
        unsigned $name(void) {
          const unsigned id = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
          const unsigned left = blockDim.x * blockDim.y * blockDim.z - id / 32 * 32;
          return left < 32 ? (1u << left) - 1 : 0xffffffffu;
        }""",
    "atomic_add_unsigned": """
        $T $name($T* total, $T term) {
          return ($T)atomicAdd(($U*)total, ($U)term);
        }""",
    # A stale first read costs only another turn, since the total moves one way.
    "atomic_extreme_by_swapping": """
        $T $name($space$T* total, $T term) {
          union { $T value; $U bits; } old, given;
          old.value = *(volatile $space$T*)total;
          given.value = term;
          while (term $beats old.value || (term != term && old.value == old.value)) {
            const $U seen = $swap(($space$U*)total, old.bits, given.bits);
            if (seen == old.bits) break;
            old.bits = seen;
          }
          return old.value;
        }""",
    "plain_extreme": """
        $T $name($T* total, $T term) {
          const $T old = *total;
          if (term $beats old || term != term) *total = term;
          return old;
        }""",
    # The result is uniform across a warp, as the operands are.
    "suits_tensor_cores": """
        template <class T>
        bool $name(const T* tile, long long stride, int length) {
          const bool is_in_range = stride >= length && stride == (int)stride;
          return is_in_range && stride * sizeof(T) % 16 == 0 && (unsigned long long)tile % 32 == 0;
        }""",
    # A tile has LINES runs of LENGTH elements.
    "copy_by_warp": """
        template <int LINES, int LENGTH, class T>
        void $name(
            T* to, long long to_stride, const T* from, long long from_stride) {
          const int id = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
          __syncwarp();
          for (int at = id % 32; at < LINES * LENGTH; at += 32) {
            const int line = at / LENGTH, place = at % LENGTH;
            to[line * to_stride + place] = from[line * from_stride + place];
          }
          __syncwarp();
        }""",
    "load_any_matrix": """
        template <int LINES, int LENGTH, int STRIDE, class Fragment, class T, class... Layout>
        void $name(
            Fragment& fragment, const T* tile, long long stride, void* scratch, Layout... layout) {
          if ($is_direct(tile, stride, LENGTH)) {
            wmma::load_matrix_sync(fragment, tile, stride, layout...);
            return;
          }
          $copy<LINES, LENGTH>((T*)scratch, STRIDE, tile, stride);
          wmma::load_matrix_sync(fragment, (const T*)scratch, STRIDE, layout...);
          __syncwarp();
        }""",
    "store_any_matrix": """
        template <int LINES, int LENGTH, int STRIDE, class Fragment, class T>
        void $name(
            T* tile, const Fragment& fragment, long long stride, void* scratch,
            wmma::layout_t layout) {
          if ($is_direct(tile, stride, LENGTH)) {
            wmma::store_matrix_sync(tile, fragment, stride, layout);
            return;
          }
          wmma::store_matrix_sync((T*)scratch, fragment, STRIDE, layout);
          $copy<LINES, LENGTH>(tile, stride, (const T*)scratch, STRIDE);
        }""",
    # The rest are for OpenCL. It has no atomics on floats, and NaN needs a bitwise compare.
    "atomic_add_by_swapping": """
        $T $name(volatile $space $T* total, $T term) {
          $U old, seen = as_$U(*total);
          do {
            old = seen;
            seen = $swap((volatile $space $U*)total, old, as_$U(as_$T(old) + term));
          } while (seen != old);
          return as_$T(old);
        }""",
    # OpenCL converts to and from float16 only through memory.
    "float16_to_float32": """
        float $name(ushort bits) {
          return vload_half(0, (const half*)&bits);
        }""",
    "float32_to_float16": """
        ushort $name(float x) {
          ushort bits;
          vstore_half_rte(x, 0, (half*)&bits);
          return bits;
        }""",
    "bfloat16_to_float32": """
        float $name(ushort bits) {
          return as_float((uint)bits << 16);
        }""",
    "float32_to_bfloat16": """
        ushort $name(float x) {
          const uint bits = as_uint(x);
          return x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
        }""",
    # A float that rounds to 16 bits just as the double would have directly.
    "round_to_odd": """
        float $name(double x) {
          const float near = (float)x;
          if (near == x || x != x) return near;
          return as_float((as_uint(near) - (fabs((double)near) > fabs(x))) | 1);
        }""",
}


def unsigned_for(dtype: DType) -> DType:
    """At least 32 bits: C promotes anything narrower to a signed int, which must not overflow."""
    return as_dtype(f"uint{max(dtype.bits, 32)}")


class Helpers:
    """The definitions that one source needs, in the order of their first use."""

    def __init__(self, dialect: Dialect, callees: Collection[str]) -> None:
        """No helper takes the name of one of the user's `callees`."""
        self._dialect, self._callees = dialect, callees
        self.definitions: dict[str, str] = {}

    def use(self, template: str, dtype: DType, name: str | None = None, **fields: str) -> str:
        """Define the helper once, and give its name. By default that is `{template}_{dtype}`."""
        dialect, name = self._dialect, unused(name or f"{template}_{dtype}", self._callees)
        if name not in self.definitions:
            text = Template(textwrap.dedent(_TEMPLATES[template]).strip()).substitute(
                fields,
                name=name,
                T=dialect.types[dtype],
                U=dialect.types[unsigned_for(dtype)],
                bits=dtype.bits,
                f=dialect.single_suffix if dtype is FLOAT32 else "",
            )
            head = text.index("\n") + 1 if text.startswith("template") else 0
            self.definitions[name] = f"{text[:head]}{dialect.helper_qualifiers} {text[head:]}"
        return name
