"""LLVM types, constants and a few conveniences on llvmlite's builder."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir

from treadle.ir.dtypes import HANDLE, DType

Value: TypeAlias = Any
Type: TypeAlias = Any

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
NULL = ir.Constant(POINTER, None)
_LONGEST_BLOCK = 1000


def is_half(dtype: DType) -> bool:
    """Whether the dtype is held as 16 raw bits and computed in float32."""
    return dtype.is_float and dtype.bits == 16


def vector_of(element: Type, lanes: int) -> Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def lanes_of(value: Value) -> int:
    return int(value.type.count) if isinstance(value.type, ir.VectorType) else 1


def element_of(value: Value) -> Type:
    return value.type.element if isinstance(value.type, ir.VectorType) else value.type


def shaped_like(element: Type, value: Value) -> Type:
    return vector_of(element, lanes_of(value))


def register_type(dtype: DType) -> Type:
    if dtype.is_float and not is_half(dtype):
        return vector_of(F32 if dtype.bits == 32 else F64, dtype.lanes)
    return vector_of(ir.IntType(dtype.bits), dtype.lanes)


def memory_type(dtype: DType) -> Type:
    return vector_of(I8, dtype.lanes) if dtype.is_bool else register_type(dtype)


class _BrainFloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BrainFloat)

    def __hash__(self) -> int:
        return hash(_BrainFloat)


def foreign_type(dtype: DType) -> Type:
    """The type that C and LLVM's intrinsics know."""
    if is_half(dtype):
        return vector_of(F16 if dtype.scalar == "float16" else _BrainFloat(), dtype.lanes)
    return POINTER if dtype is HANDLE else register_type(dtype)


class _Splat(ir.FormattedConstant):  # type: ignore[misc]
    """Spelling out every lane would dominate the time to print and parse wide vectors."""

    def __init__(self, scalar: Value, lanes: int) -> None:
        self.type, self.constant = ir.VectorType(scalar.type, lanes), f"splat ({scalar})"


def constant(of_type: Type, number: float | Sequence[float]) -> Value:
    if isinstance(of_type, ir.VectorType) and not isinstance(number, Sequence):
        return _Splat(ir.Constant(of_type.element, number), of_type.count)
    return ir.Constant(of_type, number)


def like(value: Value, number: float) -> Value:
    return constant(value.type, number)


def scalar_constant(dtype: DType, number: float) -> Value:
    if is_half(dtype):
        number = int(np.array(number, dtype.numpy).view(np.uint16))
    elif not dtype.is_float:
        number = int(number) % (1 << dtype.bits)
    return constant(register_type(dtype), number)


def plain_name(name: str) -> str:
    """A user's name with nothing in it that LLVM's text could misread."""
    return re.sub(r"[^A-Za-z0-9_.]", "_", name)[:64]


def _mangled(of_type: Type) -> str:
    if isinstance(of_type, ir.VectorType):
        return f"v{of_type.count}{_mangled(of_type.element)}"
    return str(of_type.intrinsic_name)


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def external(self, name: str, result: Type, *operands: Value) -> Value:
        """Call a function that is defined elsewhere."""
        function = self.module.globals.get(name)
        if function is None:
            types = [POINTER if each.type == POINTER else each.type for each in operands]
            function = ir.Function(self.module, ir.FunctionType(result, types), name)
        return self.call(function, operands)

    def intrinsic(
        self, name: str, result: Type, *operands: Value, overloads: Sequence[Type] = ()
    ) -> Value:
        suffix = ".".join(map(_mangled, overloads or [result]))
        return self.external(f"llvm.{name}.{suffix}", result, *operands)

    def stack_slot(self, of_type: Type, count: int, name: str = "") -> Value:
        slot = self.alloca(of_type, constant(I64, count), name)
        slot.type = POINTER
        return slot

    def zero_fill(self, address: Value, size: int) -> None:
        operands = address, constant(I8, 0), constant(I64, size), constant(I1, 0)
        self.intrinsic("memset", VOID, *operands, overloads=[POINTER, I64])

    def is_nonzero(self, value: Value) -> Value:
        return self.icmp_unsigned("!=", value, like(value, 0))

    def element(self, base: Value, of_type: Type, offset: Value | int) -> Value:
        offset = constant(I64, offset) if isinstance(offset, int) else offset
        address = self.gep(base, [offset], source_etype=of_type)
        address.type = shaped_like(POINTER, offset)
        return address

    def field(self, base: Value, record: Type, position: int) -> Value:
        return self.gep(base, [constant(I32, 0), constant(I32, position)], source_etype=record)

    def freeze(self, value: Value) -> Value:
        """LLVM's `freeze`, for a value that may have come from uninitialised memory."""
        if isinstance(value, ir.Constant):
            return value
        frozen = ir.Instruction(self.block, value.type, "freeze", [value])
        self._insert(frozen)
        return frozen

    def shuffle(self, vector: Value, picks: Sequence[int]) -> Value:
        mask = constant(ir.VectorType(I32, len(picks)), list(picks))
        return self.shuffle_vector(vector, ir.Constant(vector.type, ir.Undefined), mask)

    def splat(self, scalar: Value, lanes: int) -> Value:
        wide = ir.VectorType(scalar.type, lanes)
        if isinstance(scalar, ir.Constant):
            return _Splat(scalar, lanes)
        undefined = ir.Constant(wide, ir.Undefined)
        first = self.insert_element(undefined, scalar, constant(I32, 0))
        return self.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(I32, lanes), None))

    def limit_block_length(self) -> None:
        """Cut a very long block, by a branch that is never taken but that LLVM cannot remove.

        Its time to select instructions grows much faster than the length of a block.
        """
        if len(self.block.instructions) > _LONGEST_BLOCK:
            zero = constant(I32, 0)
            hidden = self.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [zero], side_effect=False)
            with self.when(self.icmp_unsigned("!=", hidden, zero)):
                self.asm(ir.FunctionType(VOID, []), "", "", [], side_effect=True)

    def any_lane(self, mask: Value) -> Value:
        return self.intrinsic("vector.reduce.or", I1, mask, overloads=[mask.type])

    def lane_by_lane(self, function: Callable[..., Value], *operands: Value) -> Value:
        if not isinstance(operands[0].type, ir.VectorType):
            return function(*operands)
        result = ir.Constant(operands[0].type, ir.Undefined)
        for lane in (constant(I32, at) for at in range(lanes_of(result))):
            value = function(*(self.extract_element(each, lane) for each in operands))
            result = self.insert_element(result, value, lane)
        return result

    def c_math(self, name: str, *operands: Value) -> Value:
        """Call a function of the C library on each lane. `name` is that of its double version."""
        element = element_of(operands[0])
        symbol = name + ("f" if element == F32 else "")
        result = self.lane_by_lane(lambda *lane: self.external(symbol, element, *lane), *operands)
        # Given constants, LLVM would use a function of its own, whose last bit may differ.
        self.module.globals[symbol].attributes.update(("nobuiltin", "nounwind", "readnone"))
        return result

    @contextlib.contextmanager
    def when(self, condition: Value, is_rare: bool = False) -> Iterator[None]:
        """Like `if_then`, whose block names grow with every level of nesting."""
        body, after = self.append_basic_block("then"), self.append_basic_block("after")
        branch = self.cbranch(condition, body, after)
        if is_rare:
            branch.set_weights([1, 1 << 20])
        self.position_at_end(body)
        yield
        if not self.block.is_terminated:
            self.branch(after)
        self.position_at_end(after)

    def value_or_zero(self, condition: Value, emit: Callable[[], Value]) -> Value:
        """What `emit` computes, in a block that runs only if `condition` holds."""
        before = self.block
        with self.when(condition):
            inner, inside = emit(), self.block
        value = self.phi(inner.type)
        value.add_incoming(ir.Constant(inner.type, None), before)
        value.add_incoming(inner, inside)
        return value

    @contextlib.contextmanager
    def repeating(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop, whose condition is what `condition` emits."""
        head = self.append_basic_block("while")
        self.branch(head)
        self.position_at_end(head)
        with self.when(condition()):
            yield
            self.branch(head)

    @contextlib.contextmanager
    def counting(
        self, begin: Value, end: Value, name: str, unrolls: bool = True
    ) -> Iterator[Value]:
        """A loop from `begin` up to `end`, which LLVM may unroll."""
        with self.when(self.icmp_signed("<", begin, end)):
            before, body = self.block, self.append_basic_block(f"for.{name}")
            self.branch(body)
            self.position_at_end(body)
            index = self.phi(I64, name)
            index.add_incoming(begin, before)
            yield index
            following = self.add(index, constant(I64, 1), flags=["nsw"])
            index.add_incoming(following, self.block)
            done = self.append_basic_block("done")
            latch = self.cbranch(self.icmp_signed("<", following, end), body, done)
            if not unrolls:
                latch.set_metadata("llvm.loop", self._loop_hint("llvm.loop.unroll.disable"))
            self.position_at_end(done)

    def _loop_hint(self, hint: str) -> Value:
        # LLVM tells loops apart by a node whose first operand is the node itself.
        said = self.module.add_metadata([hint])
        node = ir.MDValue(self.module, [said], name=str(len(self.module.metadata)))
        node.operands = (node, said)
        return node
