"""Emits calls to C functions: argument types, extensions and variadic promotion."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir

from treadle.codegen.llvm.builder import (
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Type,
    Value,
    foreign_type,
    is_half,
    register_type,
)
from treadle.codegen.llvm.casts import Casts
from treadle.codegen.llvm.imports import Definition
from treadle.errors import ExpressionError
from treadle.ir.calls import Extern
from treadle.ir.dtypes import FLOAT64, HANDLE, INDEX, INT32, DType, Kind

# How many arguments come before those that C promotes.
_VARIADIC = {"printf": 1, "dprintf": 2, "fprintf": 2, "sprintf": 2, "snprintf": 3}
# LLVM does not mangle a name with this prefix. It keeps the symbol apart from our own names.
_LITERAL = "\1_" if sys.platform == "darwin" else "\1"
_EXTENSIONS = frozenset({"signext", "zeroext"})
_BY_COPY = frozenset({"byval", "sret", "inalloca", "inreg"})


class Argument(NamedTuple):
    dtype: DType
    # As it is held in a register, or a true pointer.
    value: Value


@dataclass(frozen=True)
class _Callee:
    """A symbol with the type of one call, which need not be that of the next."""

    symbol: Value
    function_type: Type

    def get_reference(self) -> str:
        return str(self.symbol.get_reference())


def as_pointer(b: Builder, handle: Value) -> Value:
    return b.inttoptr(handle, POINTER) if handle.type == I64 else handle


def _extension(dtype: DType) -> frozenset[str]:
    if dtype.is_float or dtype.lanes > 1 or dtype.bits >= 32:
        return frozenset()
    return frozenset({"signext" if dtype.kind is Kind.INT else "zeroext"})


def _type_for(dtype: DType, wanted: str) -> Type | None:
    """The type called `wanted`, if a value of `dtype` can have it."""
    choices = [foreign_type(dtype), *[register_type(dtype)] * is_half(dtype)]
    if dtype is INDEX:
        choices.append(I32)
    return next((each for each in choices if str(each) == wanted), None)


class CCalls:
    def __init__(self, builder: Builder, casts: Casts) -> None:
        self._b, self._casts = builder, casts

    def to_process(self, call: Extern, arguments: Sequence[Argument]) -> Value:
        """Call a symbol of this process. Its signature is unknown, so it is treated as variadic."""
        fixed = arguments[: _VARIADIC.get(call.name)]
        types = [foreign_type(each.dtype) for each in fixed]
        signature = ir.FunctionType(foreign_type(call.dtype), types, var_arg=True)
        extensions = [_extension(each.dtype) for each in fixed]
        return self._emit(call, _LITERAL + call.name, signature, arguments, extensions, "")

    def to_definition(self, call: Extern, arguments: Sequence[Argument], to: Definition) -> Value:
        pairs = zip(arguments, to.parameters, strict=False)
        types = [_type_for(each.dtype, wanted) for each, wanted in pairs]
        is_void = to.result == "void" and call.dtype in (INT32, HANDLE)
        result = VOID if is_void else _type_for(call.dtype, to.result)
        spare = len(arguments) - len(to.parameters)
        if any(each & _BY_COPY for each in to.attributes):
            raise ExpressionError(
                f"the imported {call.name} takes or gives a struct or a wide vector by copying it",
                source=call.source,
                hint="make it take pointers",
            )
        is_miscounted = spare < 0 or (spare > 0 and not to.is_variadic)
        if is_miscounted or any(each is None for each in (*types, result)):
            raise ExpressionError(
                f"{call.name} is called as ({', '.join(each.dtype for each in arguments)}) -> "
                f"{call.dtype}, but its imported definition is "
                f"({', '.join([*to.parameters, *['...'] * to.is_variadic])}) -> {to.result}",
                source=call.source,
                hint="convert numbers with .astype or tir.const, and get a ptr from access_ptr",
            )
        signature = ir.FunctionType(result, types, to.is_variadic)
        extensions = [each & _EXTENSIONS for each in to.attributes]
        return self._emit(call, to.symbol, signature, arguments, extensions, to.convention)

    def _emit(
        self,
        call: Extern,
        symbol: str,
        signature: Type,
        arguments: Sequence[Argument],
        extensions: Sequence[frozenset[str]],
        convention: str,
    ) -> Value:
        b, fixed = self._b, len(signature.args)
        declared = b.module.globals.get(symbol) or ir.Function(b.module, signature, symbol)
        values = [
            self._retyped(each.value, wanted)
            for each, wanted in zip(arguments, signature.args, strict=False)
        ]
        values += [self._promoted(each) for each in arguments[fixed:]]
        result = b.call(
            _Callee(declared, signature),
            values,
            cconv=convention,
            arg_attrs={at: each for at, each in enumerate(extensions) if each},
        )
        if signature.return_type == VOID:
            return ir.Constant(register_type(call.dtype), None)
        return self._retyped(result, register_type(call.dtype))

    def _retyped(self, value: Value, wanted: Type) -> Value:
        b = self._b
        if wanted == POINTER:
            return as_pointer(b, value)
        if value.type == POINTER:
            return b.ptrtoint(value, wanted)
        if (value.type, wanted) in ((I64, I32), (I32, I64)):
            return (b.trunc if wanted == I32 else b.sext)(value, wanted)
        return b.bitcast(value, wanted)

    def _promoted(self, argument: Argument) -> Value:
        dtype, value = argument
        if dtype.lanes == 1 and (dtype.is_float or dtype.bits < 32):
            return self._casts.convert(value, dtype, FLOAT64 if dtype.is_float else INT32)
        return self._retyped(value, foreign_type(dtype))
