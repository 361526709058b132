"""Simulates per-thread calls: device functions and atomics."""

from collections.abc import Sequence

from treadle.codegen.llvm.arithmetic import float_binary, integer_binary
from treadle.codegen.llvm.builder import I64, Builder, Value, is_half, register_type
from treadle.codegen.llvm.casts import Casts
from treadle.codegen.simulated.accesses import Accesses
from treadle.codegen.simulated.functions import INTEGER_ATOMICS, find_overload
from treadle.errors import DeviceError
from treadle.ir.calls import Builtin, Extern, Pointer
from treadle.ir.dtypes import FLOAT32, HANDLE, DType
from treadle.ir.expr import Expr, Indexable, Op
from treadle.ir.kernel import place_of
from treadle.ir.stmt import Stmt
from treadle.ir.walk import all_expressions, calls

_SUMS = (Builtin.ATOMIC_ADD, "atomicAdd")
_EXTREMES: dict[str, Op] = {Builtin.ATOMIC_MIN: Op.MIN, Builtin.ATOMIC_MAX: Op.MAX}
_ATOMICS = frozenset({*_SUMS, *_EXTREMES, "atomicExch", *INTEGER_ATOMICS})


def atomic_buffers(body: Stmt) -> frozenset[Indexable]:
    found = [each for each in calls(all_expressions(body)) if each.name in _ATOMICS]
    return frozenset(place_of(x)[0] for each in found for x in each.operands if type(x) is Pointer)


def _unknown(call: Extern) -> DeviceError:
    kinds = [f"{x.element.dtype}*" if isinstance(x, Pointer) else x.dtype for x in call.operands]
    return DeviceError(
        f"the simulator cannot run the device function {call.name}({', '.join(kinds)})",
        source=call.source,
        hint="it knows the C math library, CUDA's atomics and its common intrinsics on numbers; "
        "run anything else on a GPU",
    )


class Calls:
    def __init__(self, builder: Builder, casts: Casts, accesses: Accesses) -> None:
        self._b, self._casts, self._accesses = builder, casts, accesses

    def emit(self, call: Extern, values: Sequence[Value], is_used: bool = True) -> Value:
        """The value of a pointer is its offset."""
        if any(x.dtype is HANDLE and not isinstance(x, Pointer) for x in call.operands):
            raise _unknown(call)
        pointers = [each for each in call.operands if isinstance(each, Pointer)]
        dtype: DType | None
        if len(pointers) == 1 and pointers[0] is call.operands[0] and call.name in _ATOMICS:
            dtype, result = pointers[0].element.dtype, self._atomic(call, pointers[0], values)
        elif call.name == "__ldg" and len(pointers) == len(values) == 1:
            buffer = place_of(pointers[0])[0]
            dtype, result = buffer.dtype, self._accesses.load(buffer, values[0])
        else:
            dtype, result = self._function(call, pointers, values)
        if not is_used:
            return None
        if dtype is None or call.dtype is HANDLE:
            raise _unknown(call)
        return self._casts.convert(result, dtype, call.dtype)

    def _as(
        self, dtypes: Sequence[DType], given: Sequence[Expr], values: Sequence[Value]
    ) -> list[Value]:
        triples = zip(values, given, dtypes, strict=False)
        return [self._casts.convert(value, each.dtype, dtype) for value, each, dtype in triples]

    def _function(
        self, call: Extern, pointers: list[Pointer], values: Sequence[Value]
    ) -> tuple[DType | None, Value]:
        b, numbers = self._b, call.operands[: len(values) - len(pointers)]
        if any(each.dtype is HANDLE for each in numbers) or not all(x.writes for x in pointers):
            raise _unknown(call)
        outputs = [each.element.dtype for each in pointers]
        overload = find_overload(call.name, [each.dtype for each in numbers], outputs)
        if overload is None:
            raise _unknown(call)
        with b.goto_entry_block():
            slots = [b.stack_slot(I64, 1) for _ in pointers]
        arguments = [
            self._casts.widen(value, dtype) if is_half(dtype) else value
            for value, dtype in zip(
                self._as(overload.parameters, numbers, values), overload.parameters, strict=True
            )
        ]
        result = overload.emit(b, *arguments, *slots)
        if overload.result is not None and is_half(overload.result):
            result = self._casts.narrow(result, overload.result)
        for pointer, offset, slot in zip(pointers, values[len(numbers) :], slots, strict=True):
            output = b.load(slot, typ=register_type(pointer.element.dtype))
            self._accesses.store(place_of(pointer)[0], offset, output)
        return overload.result, result

    def _atomic(self, call: Extern, pointer: Pointer, values: Sequence[Value]) -> Value:
        buffer, count = place_of(pointer)[0], 1 + (call.name == "atomicCAS")
        dtype = buffer.dtype
        fits = dtype.is_integer or (dtype.is_float and call.name not in INTEGER_ATOMICS)
        if not (fits and pointer.writes and len(values) == 1 + count):
            raise _unknown(call)
        operands = self._as([dtype] * count, call.operands[1:], values[1:])

        def updated(old: Value) -> Value:
            if call.name in INTEGER_ATOMICS:
                return INTEGER_ATOMICS[call.name](self._b, dtype, old, *operands)
            if (op := _EXTREMES.get(call.name)) is not None:
                if dtype.is_float:
                    return float_binary(self._b, op, old, operands[0])
                return integer_binary(self._b, op, old, operands[0], dtype)
            return self._sum(dtype, old, *operands) if call.name in _SUMS else operands[0]

        return self._accesses.update(buffer, values[0], updated, call)

    def _sum(self, dtype: DType, x: Value, y: Value) -> Value:
        if is_half(dtype):
            x, y = (self._casts.widen(each, dtype) for each in (x, y))
            return self._casts.narrow(self._sum(FLOAT32, x, y), dtype)
        return self._b.fadd(x, y) if dtype.is_float else self._b.add(x, y)
