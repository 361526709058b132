"""The C99 dialect, which also compiles as C++. The 16-bit floats are held as bits."""

import re
import textwrap
from collections.abc import Collection, Mapping
from typing import ClassVar

from treadle.codegen.c.dialect import Dialect, Feature
from treadle.ir.dtypes import DType

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_HALVES = ("float16", "bfloat16")
_TYPES = {
    "bool": "bool",
    **{name: f"{name}_t" for name in _INTEGERS},
    **dict.fromkeys(_HALVES, "uint16_t"),
    "float32": "float",
    "float64": "double",
    "handle": "void*",
}

# GCC does not know the standard's pragma.
_NO_CONTRACTION = """
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif"""


def _same_bits(name: str, result: str, source: str) -> str:
    return f"""
        {result} {name}({source} x) {{
          {result} same;
          memcpy(&same, &x, sizeof same);
          return same;
        }}"""


def _fetch_add(dtype: str) -> str:
    """The C code is single-threaded, so a plain addition is atomic."""
    element, result = _TYPES[dtype], "old + term"
    if dtype in _HALVES:
        result = f"to_{dtype}(from_{dtype}(old) + from_{dtype}(term))"
    elif dtype in _INTEGERS:
        result = f"({element})((uint64_t)old + (uint64_t)term)"
    return f"""
        {element} fetch_add_{dtype}({element}* total, {element} term) {{
          const {element} old = *total;
          *total = {result};
          return old;
        }}"""


# What the GPU languages have built in. Each may call those before it.
_BUILT_INS = [
    _same_bits("as_float", "float", "uint32_t"),
    _same_bits("as_double", "double", "uint64_t"),
    _same_bits("as_uint", "uint32_t", "float"),
    _same_bits("as_ulong", "uint64_t", "double"),
    """
        float from_float16(uint16_t bits) {
          const uint32_t sign = (uint32_t)(bits & 0x8000) << 16;
          const uint32_t rest = (uint32_t)(bits & 0x7fff) << 13;
          if (rest >= 0x0f800000) return as_float(sign | rest | 0x7f800000);
          return as_float(sign | as_uint(as_float(rest) * as_float(0x77800000)));
        }""",
    """
        uint16_t to_float16(float x) {
          const uint32_t sign = (as_uint(x) >> 16) & 0x8000, size = as_uint(x) & 0x7fffffff;
          if (size >= 0x47800000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
          if (size < 0x38800000) return sign | (as_uint(as_float(size) + 0.5f) - 0x3f000000);
          return sign | ((size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13);
        }""",
    """
        float from_bfloat16(uint16_t bits) {
          return as_float((uint32_t)bits << 16);
        }""",
    """
        uint16_t to_bfloat16(float x) {
          const uint32_t bits = as_uint(x);
          return x != x ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
        }""",
    *(_fetch_add(dtype) for dtype in _TYPES if dtype not in ("bool", "handle")),
]


def built_ins_used(text: str) -> list[str]:
    """The definitions that `text` needs, callees first."""
    needed: list[str] = []
    for definition in reversed(_BUILT_INS):
        name = definition.partition("(")[0].split()[-1]
        if re.search(rf"\b{name}\(", "".join([text, *needed])):
            needed.insert(0, f"{PlainC.helper_qualifiers} {textwrap.dedent(definition).strip()}")
    return needed


class PlainC(Dialect):
    types: ClassVar[Mapping[str, str]] = _TYPES
    conversions: ClassVar[Mapping[tuple[str, str], str]] = {
        **{(half, "float32"): f"from_{half}" for half in _HALVES},
        **{("float32", half): f"to_{half}" for half in _HALVES},
    }
    popcounts: ClassVar[Mapping[int, str]] = {32: "__builtin_popcount", 64: "__builtin_popcountll"}
    atomic_adds: ClassVar[Mapping[str, str]] = {dtype: f"fetch_add_{dtype}" for dtype in _TYPES}
    has_min_and_max = False
    has_fast_fma = False
    restrict = "__restrict"

    def preamble(self, dtypes: Collection[DType], features: Collection[Feature]) -> list[str]:
        headers = ("math", "stdbool", "stdint", "stdio", "stdlib", "string")
        return [*(f"#include <{header}.h>" for header in headers), _NO_CONTRACTION]
