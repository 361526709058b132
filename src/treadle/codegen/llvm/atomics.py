"""Emits atomic addition on the CPU."""

from llvmlite import ir

from treadle.codegen.llvm.builder import I16, I32, Builder, Value, constant, is_half, register_type
from treadle.codegen.llvm.casts import Casts
from treadle.ir.dtypes import DType


def atomic_add(b: Builder, casts: Casts, address: Value, value: Value, dtype: DType) -> Value:
    """Gives the old value. Each lane of a vector is added by itself."""
    if dtype.lanes > 1:
        old = ir.Constant(value.type, ir.Undefined)
        for lane in range(dtype.lanes):
            place, at = b.element(address, register_type(dtype.scalar), lane), constant(I32, lane)
            before = atomic_add(b, casts, place, b.extract_element(value, at), dtype.scalar)
            old = b.insert_element(old, before, at)
        return old
    if not is_half(dtype):
        return b.atomic_rmw("fadd" if dtype.is_float else "add", address, value, "monotonic")
    # LLVM's own loop would round through a runtime library.
    first, start = b.load_atomic(address, "monotonic", 2, typ=I16), b.block
    again, done = b.append_basic_block("again"), b.append_basic_block("added")
    b.branch(again)
    b.position_at_end(again)
    old = b.phi(I16)
    new = casts.narrow(b.fadd(casts.widen(old, dtype), casts.widen(value, dtype)), dtype)
    attempt = b.cmpxchg(address, old, new, "monotonic")
    old.add_incoming(first, start)
    old.add_incoming(b.extract_value(attempt, 0), b.block)
    b.cbranch(b.extract_value(attempt, 1), done, again)
    b.position_at_end(done)
    return old
