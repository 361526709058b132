"""The CPU features that compiled code needs, and a library's CPUID check for them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from llvmlite import ir

from treadle.codegen.library.abi import Status
from treadle.codegen.library.writer import Record, Unit, Writer, i32
from treadle.codegen.llvm.builder import I32, I64, POINTER, Value, constant
from treadle.codegen.llvm.machine import NativeCode
from treadle.target.cpu import IS_X86, Processor, host_processor

# The code that does the checking must itself run anywhere.
BASELINE = Processor("x86-64" if IS_X86 else "generic", frozenset(), frozenset())

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED_LEAVES, _HAS_XGETBV = 0x8000_0000, 1 << 27
# The registers that the system must be saving, as bits of XCR0.
_AVX, _AVX512, _APX, _AMX = 0x6, 0xE6, 1 << 19, 3 << 17


class _Probe(NamedTuple):
    """The feature is there if these bits of what CPUID gives are at least `least`."""

    leaf: int
    subleaf: int
    register: int
    mask: int
    least: int
    state: int


_PROBES = {
    name: _Probe(leaf, subleaf, register, 1 << int(bit), 1 << int(bit), state)
    for leaf, subleaf, register, state, bits in [
        (1, 0, _ECX, 0, "sse3:0 pclmul:1 ssse3:9 cx16:13 sse4.1:19 sse4.2:20 crc32:20"),
        (1, 0, _ECX, 0, "movbe:22 popcnt:23 aes:25 rdrnd:30"),
        (1, 0, _ECX, _AVX, "fma:12 avx:28 f16c:29"),
        (1, 0, _EDX, 0, "sse2:26"),
        (7, 0, _EBX, 0, "bmi:3 bmi2:8 rdseed:18 adx:19 sha:29"),
        (7, 0, _EBX, _AVX, "avx2:5"),
        (7, 0, _EBX, _AVX512, "avx512f:16 avx512dq:17 avx512ifma:21 avx512cd:28 avx512bw:30"),
        (7, 0, _EBX, _AVX512, "avx512vl:31"),
        (7, 0, _ECX, 0, "gfni:8"),
        (7, 0, _ECX, _AVX, "vaes:9 vpclmulqdq:10"),
        (7, 0, _ECX, _AVX512, "avx512vbmi:1 avx512vbmi2:6 avx512vnni:11 avx512bitalg:12"),
        (7, 0, _ECX, _AVX512, "avx512vpopcntdq:14"),
        (7, 0, _EDX, _AVX512, "avx512vp2intersect:8 avx512fp16:23"),
        (7, 0, _EDX, _AMX, "amx-bf16:22 amx-tile:24 amx-int8:25"),
        (7, 1, _EAX, _AVX, "avxvnni:4 avxifma:23"),
        (7, 1, _EAX, _AVX512, "avx512bf16:5"),
        (7, 1, _EDX, _AVX, "avxvnniint8:4 avxneconvert:5 avxvnniint16:10"),
        (7, 1, _EDX, _APX, "egpr:21 ndd:21 nf:21 cf:21 zu:21 ccmp:21 ppx:21 push2pop2:21"),
        (_EXTENDED_LEAVES + 1, 0, _ECX, 0, "lzcnt:5 sse4a:6 tbm:21"),
        (_EXTENDED_LEAVES + 1, 0, _ECX, _AVX, "xop:11 fma4:16"),
    ]
    for name, bit in (each.split(":") for each in bits.split())
} | {f"avx10.{version}": _Probe(0x24, 0, _EBX, 0xFF, version, _AVX512) for version in (1, 2)}
# LLVM uses these only where an intrinsic asks for them.
_ON_REQUEST = frozenset(
    {"adx", "aes", "vaes", "sha", "rdrnd", "rdseed", "amx-bf16", "amx-tile", "amx-int8"}
)
_ROW = Record(name=POINTER, **dict.fromkeys(_Probe._fields, I32))


def _implied(processor: Processor) -> set[str]:
    """The features that LLVM infers from the processor's name.

    llvmlite cannot list them, but LLVM inlines a function only into one that has all its features.
    """
    names = sorted(_PROBES)
    text = "@sink = global i32 0\n"
    for at, name in enumerate(names):
        text += f'define internal void @probe{at}() "target-cpu"="x86-64" '
        text += f'"target-features"="+{name}" {{ store volatile i32 {at}, ptr @sink ret void }}\n'
    calls = "".join(f"call void @probe{at}()\n" for at in range(len(names)))
    code = NativeCode(f"{text}define void @all() {{\n{calls}ret void }}", processor)
    apart = {int(at) for at in re.findall(r"@probe([0-9]+)", code.optimised_ir)}
    return {name for at, name in enumerate(names) if at not in apart}


def needed_features(code: NativeCode) -> frozenset[str]:
    """The features that `code` may use. System-only ones vary between like CPUs, so are omitted."""
    processor = code.processor
    if not IS_X86:
        return processor.features
    features = processor.features | (
        set() if processor == host_processor() else _implied(processor)
    )
    return features.intersection(_PROBES) - (set() if code.attachments else _ON_REQUEST)


def _cpuid(b: Writer, leaf: Value, subleaf: Value) -> list[Value]:
    signature = ir.FunctionType(ir.LiteralStructType([I32] * 4), [I32, I32])
    registers = b.asm(signature, "cpuid", "={ax},={bx},={cx},={dx},0,2", [leaf, subleaf], True)
    return [b.extract_value(registers, at) for at in range(4)]


def define_processor_check(unit: Unit, processor: str, features: Iterable[str]) -> Writer:
    """`status check(message)`. On a processor that is not x86 it always passes."""
    b = unit.function("test_processor", POINTER)
    rows = [(name, *map(i32, _PROBES[name])) for name in sorted(features) if name in _PROBES]
    if not IS_X86 or not rows:
        return b.succeed()
    # In a virtual machine CPUID takes far longer than a small kernel.
    has_passed = unit.variable("has_passed", I32)
    with b.when(b.test(b.load_atomic(has_passed, "monotonic", 4, typ=I32), "!=", 0)):
        b.succeed()
    saved, is_lacking, table = b.holding(i32(0)), b.holding(i32(0)), unit.table(_ROW, rows)
    with b.when(b.test(b.and_(_cpuid(b, i32(1), i32(0))[_ECX], i32(_HAS_XGETBV)), "!=", 0)):
        read = ir.FunctionType(I32, [I32])
        b.store(b.asm(read, "xgetbv", "={ax},{cx},~{dx}", [i32(0)], True), saved)
    with b.counting(constant(I64, 0), constant(I64, len(rows)), "feature") as at:
        row = b.row(table, _ROW, at)
        leaf, subleaf, register, mask, least, state = (b.get(row, _ROW, n) for n in _Probe._fields)
        last_leaf = _cpuid(b, b.and_(leaf, i32(_EXTENDED_LEAVES)), i32(0))[_EAX]
        bits, *others = _cpuid(b, leaf, subleaf)
        for number, other in enumerate(others, _EBX):
            bits = b.select(b.test(register, "==", number), other, bits)
        is_absent = b.or_(
            b.icmp_unsigned(">", leaf, last_leaf), b.icmp_unsigned("<", b.and_(bits, mask), least)
        )
        is_off = b.test(b.and_(b.load(saved, typ=I32), state), "!=", state)
        with b.when(b.or_(is_absent, is_off)):
            opening = unit.value(f"the code was built for {processor}, and this machine lacks ")
            is_first = b.test(b.load(is_lacking, typ=I32), "==", 0)
            b.say(b.select(is_first, opening, unit.value(", ")), b.get(row, _ROW, "name"))
            b.store(i32(1), is_lacking)
    with b.when(b.test(b.load(is_lacking, typ=I32), "!=", 0)):
        b.ret(i32(Status.WRONG_PROCESSOR))
    b.atomic_rmw("xchg", has_passed, i32(1), "monotonic")
    return b.succeed()
