"""Resolves users' calls to LLVM intrinsics.

Each becomes a small function around the call, which is test-compiled and then inlined.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.codegen.llvm.builder import foreign_type, scalar_constant
from treadle.codegen.llvm.imports import Definition
from treadle.codegen.llvm.machine import Attachment
from treadle.codegen.llvm.trials import Outcome, attempt
from treadle.errors import ExpressionError, TargetError, TreadleError
from treadle.ir.calls import Extern
from treadle.ir.dtypes import HANDLE, INT32
from treadle.ir.expr import Expr, IntImm
from treadle.target.cpu import Processor

# Every processor has these, for operands and a result of one type. Each has its count of operands.
_ON_FLOATS = {
    **dict.fromkeys(["sqrt", "fabs", "floor", "ceil", "trunc", "rint", "nearbyint", "round"], 1),
    **dict.fromkeys(["minnum", "maxnum", "copysign"], 2),
    **dict.fromkeys(["fma", "fmuladd"], 3),
}
_ON_INTEGERS = {
    **dict.fromkeys(["ctpop", "bitreverse"], 1),
    **dict.fromkeys(["smin", "smax", "umin", "umax"], 2),
    **dict.fromkeys(["sadd.sat", "uadd.sat", "ssub.sat", "usub.sat"], 2),
}
_AVX512 = "avx2 fma f16c avx512f avx512bw"
# The features that each needs, the type of its result, and that of its two operands.
_X86_PRODUCTS = {
    "llvm.x86.sse2.pmadd.wd": ("sse2", "<4 x i32>", "<8 x i16>"),
    "llvm.x86.avx2.pmadd.wd": ("avx2", "<8 x i32>", "<16 x i16>"),
    "llvm.x86.avx512.pmaddw.d.512": (_AVX512, "<16 x i32>", "<32 x i16>"),
    "llvm.x86.ssse3.pmadd.ub.sw.128": ("sse3 ssse3", "<8 x i16>", "<16 x i8>"),
    "llvm.x86.avx2.pmadd.ub.sw": ("avx2", "<16 x i16>", "<32 x i8>"),
    "llvm.x86.avx512.pmaddubs.w.512": (_AVX512, "<32 x i16>", "<64 x i8>"),
}
# LLVM compiles some of these for any processor, which would then trap at the instruction.
_X86_FAMILIES = {
    r"avx\.": "avx",
    r"avx2\.": "avx2",
    # The dot products also come without the rest of AVX-512.
    r"avx512\.(?!vpdp|vpmadd52)": "avx512f",
    r"(rd|wr)pkru": "pku",
}


@dataclass(frozen=True)
class Intrinsic:
    definition: Definition
    attachment: Attachment
    # The call's operands that the definition takes. The others are constants inside it.
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class _Candidate:
    """One signature that a call may have."""

    call: Extern
    result: str
    operands: tuple[Expr, ...]

    @property
    def types(self) -> list[str]:
        return [str(foreign_type(each.dtype)) for each in self.operands]

    def is_safe(self, processor: Processor) -> bool:
        name, dtype = self.call.name, self.call.dtype
        if name in _X86_PRODUCTS:
            features, result, operand = _X86_PRODUCTS[name]
            fits = self.result == result and self.types == [operand] * 2
            return fits and processor.features.issuperset(features.split())
        is_plain_float = dtype.is_float and dtype.bits > 16
        counts = _ON_FLOATS if is_plain_float else _ON_INTEGERS if dtype.is_integer else {}
        count = counts.get(re.sub(r"^llvm\.|\.(v\d+)?[if]\d+$", "", name))
        return count is not None and self.types == [self.result] * count

    def wrapped(self) -> Intrinsic:
        # Some operands must be constants, so all that can be are kept so.
        passed = {at: each for at, each in enumerate(self.operands) if not isinstance(each, IntImm)}
        arguments = [
            str(scalar_constant(each.dtype, each.value))
            if isinstance(each, IntImm)
            else f"{of_type} %x{at}"
            for at, (each, of_type) in enumerate(zip(self.operands, self.types, strict=True))
        ]
        call = f"call {self.result} @{self.call.name}({', '.join(arguments)})"
        symbol = f"intrinsic.{hashlib.sha256(call.encode()).hexdigest()[:16]}"
        body = f"%y = {call}\nret {self.result} %y"
        text = (
            f"define {self.result} @{symbol}({', '.join(arguments[at] for at in passed)}) "
            "alwaysinline nounwind {\n" + (f"{call}\nret void" if self.result == "void" else body)
        ) + "\n}"
        types = tuple(self.types[at] for at in passed)
        return Intrinsic(
            Definition(symbol, self.result, types, (frozenset(),) * len(passed)),
            Attachment(text, (symbol,), self.call.source),
            tuple(passed.values()),
        )


def _candidates(call: Extern) -> list[_Candidate]:
    """The signatures that `call` may have, likeliest first."""
    if not re.fullmatch(r"llvm\.[\w.]+", call.name, re.ASCII):
        raise _unknown(call)
    operands = [call.operands]
    match call.operands:
        # TVM wants the number of operands that the name's suffix is made from.
        case (IntImm(value=count) as first, *rest) if first.dtype == "uint32":
            if count <= len(rest):
                operands.insert(0, tuple(rest))
    results = [str(foreign_type(call.dtype)), *["void"] * (call.dtype in (INT32, HANDLE))]
    return [_Candidate(call, result, each) for each in operands for result in results]


def _unknown(call: Extern) -> ExpressionError:
    return ExpressionError(
        f"unknown LLVM intrinsic {call.name!r}",
        source=call.source,
        hint='use a name such as "llvm.ctpop" or "llvm.x86.avx2.pmadd.wd"; call_extern calls C',
    )


def _unsupported(call: Extern, processor: Processor, detail: str) -> TargetError:
    return TargetError(
        f"the processor {processor.name} cannot run {call.name} {detail}",
        source=call.source,
        hint="use an intrinsic that it has, or choose a target that has this one with -mcpu or "
        "-mattr",
    )


def _refusal(candidate: _Candidate, outcomes: list[Outcome], processor: Processor) -> TreadleError:
    call = candidate.call
    if any("unknown intrinsic" in each.value for each in outcomes):
        return _unknown(call)
    signature = f"({', '.join(each.dtype for each in candidate.operands)}) -> {call.dtype}"
    if any(each.lacks_instruction for each in outcomes):
        return _unsupported(call, processor, f"as {signature}")
    needs_constant = any("immarg" in each.value for each in outcomes)
    return ExpressionError(
        f"{call.name} cannot be called as {signature}"
        + (": one of its operands must be a constant, in the right range" * needs_constant),
        source=call.source,
        hint="give the operands and the result the types that LLVM declares, with .astype or "
        "tir.reinterpret",
    )


def resolve_intrinsics(calls: Sequence[Extern], processor: Processor) -> dict[int, Intrinsic]:
    """What each call means, by its serial."""
    resolved: dict[int, Intrinsic] = {}
    doubtful: list[list[_Candidate]] = []
    for call in calls:
        for pattern, feature in _X86_FAMILIES.items():
            if re.match(rf"llvm\.x86\.{pattern}", call.name) and feature not in processor.features:
                raise _unsupported(call, processor, f"without {feature}")
        candidates = _candidates(call)
        if safe := next((each for each in candidates if each.is_safe(processor)), None):
            resolved[call.serial] = safe.wrapped()
        else:
            doubtful.append(candidates)
    wrapped = {each: each.wrapped() for candidates in doubtful for each in candidates}
    jobs = [("intrinsic", each.attachment.text) for each in wrapped.values()]
    outcomes = dict(zip(wrapped, attempt(jobs, processor), strict=True))
    for candidates in doubtful:
        chosen = next((each for each in candidates if outcomes[each].succeeded), None)
        if chosen is None:
            raise _refusal(candidates[0], [outcomes[each] for each in candidates], processor)
        resolved[chosen.call.serial] = wrapped[chosen]
    return resolved
