"""Simulates tensor cores. A warp's first lane holds its fragments, and makes calls for all.

A fragment is kept row by row, in float32 or int32, which hold every input and accumulator exactly.
"""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from treadle.codegen.llvm.builder import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Builder,
    Value,
    register_type,
)
from treadle.codegen.llvm.casts import Casts
from treadle.codegen.simulated.accesses import Access, Accesses
from treadle.codegen.simulated.layout import define, word
from treadle.ir.calls import Builtin, Extern, Text
from treadle.ir.dtypes import FLOAT32, INT32, DType
from treadle.ir.expr import Expr
from treadle.ir.kernel import Fragments, Layout, place_of

HELD_BYTES = 4
_PRODUCTS = {FLOAT32: "treadle_multiply_floats", INT32: "treadle_multiply_integers"}


def define_products(module: ir.Module) -> list[str]:
    """Add the functions of D, A, B, C, m, n and k, and return their names. D may be C."""
    for dtype, symbol in _PRODUCTS.items():
        b = define(module, symbol, ir.FunctionType(VOID, [POINTER] * 4 + [I64] * 3))
        d, left, right, c, m, n, k = b.function.args
        held = F32 if dtype.is_float else I32
        add, multiply = (b.fadd, b.fmul) if dtype.is_float else (b.add, b.mul)
        with b.counting(word(0), m, "row") as row, b.counting(word(0), n, "column") as column:
            at = b.add(b.mul(row, n), column)
            accumulator = b.element(d, held, at)
            b.store(b.load(b.element(c, held, at), typ=held), accumulator)
            with b.counting(word(0), k, "step") as index:
                x = b.load(b.element(left, held, b.add(b.mul(row, k), index)), typ=held)
                y = b.load(b.element(right, held, b.add(b.mul(index, n), column)), typ=held)
                b.store(add(b.load(accumulator, typ=held), multiply(x, y)), accumulator)
        b.ret_void()
    return list(_PRODUCTS.values())


def _held(fragments: Fragments) -> DType:
    return FLOAT32 if fragments.dtype.is_float else INT32


def _fragments(pointer: Expr) -> Fragments:
    buffer = place_of(pointer)[0]
    assert isinstance(buffer, Fragments)
    return buffer


class WarpCalls:
    def __init__(self, builder: Builder, casts: Casts, accesses: Accesses) -> None:
        self._b, self._casts, self._accesses = builder, casts, accesses

    def emit(self, call: Extern, values: Sequence[Value]) -> None:
        """`values` are those of its numbers, and the offsets of its pointers."""
        if call.name == Builtin.MMA:
            self._multiply(call, values)
        elif call.name == Builtin.FILL_FRAGMENT:
            fragments = _fragments(call.operands[0])
            value = self._casts.convert(values[1], fragments.dtype, _held(fragments))
            self._map(fragments, self._tile(call, 0, values, is_store=True), lambda _: value)
        else:
            self._move(call, values)

    def _tile(self, call: Extern, position: int, values: Sequence[Value], is_store: bool) -> Value:
        fragments, index = _fragments(call.operands[position]), values[position]
        self._accesses.touch(Access(fragments, is_store, call=call), index)
        start = self._b.mul(index, word(math.prod(fragments.tile) * HELD_BYTES))
        return self._b.element(self._accesses.storage[fragments].data, I8, start)

    def _map(self, fragments: Fragments, tile: Value, change: Callable[[Value], Value]) -> None:
        b, held = self._b, register_type(_held(fragments))
        with b.counting(word(0), word(math.prod(fragments.tile)), "element") as at:
            address = b.element(tile, held, at)
            b.store(change(b.load(address, typ=held)), address)

    def _multiply(self, call: Extern, values: Sequence[Value]) -> None:
        inputs = [self._tile(call, position, values, is_store=False) for position in (1, 2, 3)]
        accumulator, d = self._tile(call, 0, values, is_store=True), _fragments(call.operands[0])
        self._b.external(_PRODUCTS[_held(d)], VOID, accumulator, *inputs, *map(word, d.mnk))
        if d.dtype is not _held(d):
            casts = self._casts
            self._map(d, accumulator, lambda x: casts.widen(casts.narrow(x, d.dtype), d.dtype))

    def _move(self, call: Extern, values: Sequence[Value]) -> None:
        b, accesses, is_store = self._b, self._accesses, call.name == Builtin.STORE_MATRIX
        fragments, memory = _fragments(call.operands[0]), place_of(call.operands[1])[0]
        text, (_, start, stride, *scratch) = call.operands[3], values
        assert isinstance(text, Text)
        layout, held = Layout(text.value), _held(fragments)
        if not scratch:
            access = Access(memory, is_store, call=call)
            accesses.check_tile(access, start, stride, fragments.lines(layout)[1])
        tile = self._tile(call, 0, values, is_store=not is_store)
        rows, columns = fragments.tile
        with b.counting(word(0), word(rows * columns), "element") as at:
            row, column = b.udiv(at, word(columns)), b.urem(at, word(columns))
            line, place = (row, column) if layout is Layout.ROWS else (column, row)
            offset = b.add(start, b.add(b.mul(line, stride), place))
            address = b.element(tile, register_type(held), at)
            if is_store:
                value = b.load(address, typ=register_type(held))
                accesses.store(memory, offset, self._casts.convert(value, held, memory.dtype), call)
            else:
                value = accesses.load(memory, offset, call)
                b.store(self._casts.convert(value, memory.dtype, held), address)
