"""Emits expressions that contain pointers, or calls to C, LLVM intrinsics and Python."""

from llvmlite import ir

from treadle.codegen.llvm import memory
from treadle.codegen.llvm.atomics import atomic_add
from treadle.codegen.llvm.builder import (
    I1,
    I64,
    Value,
    constant,
    lanes_of,
    like,
    memory_type,
    register_type,
)
from treadle.codegen.llvm.c_calls import Argument, CCalls, as_pointer
from treadle.codegen.llvm.expressions import Expressions
from treadle.codegen.llvm.function import FunctionBuilder
from treadle.codegen.python_calls import PythonCall, ViewOperand, word_count
from treadle.codegen.signature import Failure, Fault
from treadle.errors import ExpressionError, LimitError, TargetError
from treadle.ir.calls import Builtin, Callee, Extern, Pointer, Text, View
from treadle.ir.dtypes import HANDLE, DType
from treadle.ir.expr import Binary, Expr, Op, Select
from treadle.ir.walk import calls, post_order

_MOST_COPIES = 256


def _is_branch(node: Expr) -> bool:
    """Whether the node's first operand decides if a call is made."""
    is_lazy = isinstance(node, Binary) and node.op in (Op.AND, Op.OR) and node.dtype.is_bool
    return (is_lazy or isinstance(node, Select)) and any(x.has_calls for x in node.operands[1:])


class CallingExpressions(Expressions):
    """A handle is held as an integer, and becomes a pointer only when passed to a call."""

    def __init__(self, function: FunctionBuilder, spare_slot: Value) -> None:
        super().__init__(function.builder, function.state.processor, spare_slot)
        self._function, self._c = function, CCalls(self._b, self.casts)
        # One call may appear in several branches, so each call has a "done" flag and a result slot.
        self._made: dict[int, tuple[Value, Value]] = {}
        self._copies: dict[int, int] = {}
        self._ignored: Expr | None = None

    def evaluate(self, expr: Expr) -> None:
        self._ignored = expr
        self.value(expr)
        self._ignored = None

    def _begin(self, *roots: Expr) -> None:
        super()._begin(*roots)
        self._made, self._copies = {}, {}
        calling = [root for root in roots if root.has_calls]
        if any(map(_is_branch, post_order(calling, lambda x: x.operands * x.has_calls))):
            for call in calls(calling):
                flag = self._function.stack_slot(I1)
                self._b.store(constant(I1, 0), flag)
                self._made[call.serial] = flag, self._function.stack_slot(register_type(call.dtype))

    def _emits_own_operands(self, node: Expr) -> bool:
        return node.is_foreign or _is_branch(node) or super()._emits_own_operands(node)

    def _node(self, node: Expr) -> Value:
        if isinstance(node, Text | Pointer | View):
            return self._b.ptrtoint(self._pointer(node), I64)
        if isinstance(node, Extern):
            return self._once(node) if node.serial in self._made else self._extern(node)
        return self._branch(node) if _is_branch(node) else super()._node(node)

    def _branch(self, node: Expr) -> Value:
        b, condition = self._b, self._emit(node.operands[0])
        opposite = b.xor(condition, like(condition, 1))
        if isinstance(node, Select):
            yes = self._only_if(condition, node.true_value)
            return b.select(condition, yes, self._only_if(opposite, node.false_value))
        assert isinstance(node, Binary)
        if node.op is Op.AND:
            return b.and_(condition, self._only_if(condition, node.b))
        return b.or_(condition, self._only_if(opposite, node.b))

    def _only_if(self, condition: Value, arm: Expr) -> Value:
        """The value of `arm`, or maybe zero if no lane of `condition` is true."""
        if not self._has_call_to_make(arm):
            return self._emit(arm)
        b, known = self._b, len(self._values)
        is_wanted = condition if lanes_of(condition) == 1 else b.any_lane(condition)
        value = b.value_or_zero(b.freeze(is_wanted), lambda: self._emit(arm))
        self._forget(known)
        return value

    def _has_call_to_make(self, root: Expr) -> bool:
        def is_open(node: Expr) -> bool:
            return node.has_calls and node.serial not in self._values

        nodes = post_order([root], lambda node: node.operands if is_open(node) else ())
        return any(isinstance(node, Extern) and is_open(node) for node in nodes)

    def _forget(self, known: int) -> None:
        """Drop the values that were computed in a block which may not have run."""
        while len(self._values) > known:
            self._values.popitem()

    def _once(self, call: Extern) -> Value:
        self._copies[call.serial] = self._copies.get(call.serial, 0) + 1
        if self._copies[call.serial] > _MOST_COPIES:
            raise LimitError(
                f"one expression reaches {call.name} through more than {_MOST_COPIES} different "
                "choices",
                source=call.source,
                hint="do not inline the stage that makes the call",
            )
        b, (flag, slot), known = self._b, self._made[call.serial], len(self._values)
        with b.when(b.not_(b.load(flag, typ=I1))):
            b.store(self._extern(call), slot)
            b.store(constant(I1, 1), flag)
        self._forget(known)
        return b.load(slot, typ=register_type(call.dtype))

    def _pointer(self, handle: Expr) -> Value:
        b = self._b
        match handle:
            case Text(value):
                return self._function.state.text(value)
            case View(pointer):
                return self._pointer(pointer)
            case Pointer(element):
                buffer, offset = element.source, self._emit(element.indices[0])
                if lanes_of(offset) > 1:
                    offset = b.extract_element(offset, constant(I64, 0))
                offset = b.mul(offset, like(offset, buffer.dtype.lanes))
                return b.element(self.addresses[buffer], memory_type(buffer.dtype.scalar), offset)
        return as_pointer(b, self._emit(handle))

    def _arguments(self, operands: tuple[Expr, ...]) -> list[Argument]:
        return [
            Argument(each.dtype, self._pointer(each) if each.dtype is HANDLE else self._emit(each))
            for each in operands
        ]

    def _extern(self, call: Extern) -> Value:
        state = self._function.state
        if call.callee is Callee.PYTHON:
            return self._python(call)
        if call.callee is Callee.LLVM:
            intrinsic = state.intrinsics[call.serial]
            arguments = self._arguments(intrinsic.operands)
            return self._c.to_definition(call, arguments, intrinsic.definition)
        if call.callee is Callee.C:
            definition = state.libraries[self._function.kernel.function].find(call)
            if definition is None:
                return self._c.to_process(call, self._arguments(call.operands))
            return self._c.to_definition(call, self._arguments(call.operands), definition)
        if call.name == Builtin.ATOMIC_ADD:
            return self._atomic_add(call)
        raise TargetError(
            f"{call.name} runs on tensor cores, which a CPU does not have",
            source=call.source,
            hint='build for "cuda", which also runs on treadle.simulator()',
        )

    def _atomic_add(self, call: Extern) -> Value:
        place, term = call.operands
        dtype = term.dtype
        if isinstance(place, Pointer):
            dtype = place.element.dtype.with_lanes(dtype.lanes)
        if not (dtype.is_float or dtype.is_integer):
            raise ExpressionError(
                f"atomic_add cannot add {dtype} values", source=call.source, hint="count in int32"
            )
        value = self.casts.convert(self._emit(term), term.dtype, dtype)
        old = atomic_add(self._b, self.casts, self._pointer(place), value, dtype)
        if call.dtype is HANDLE or call is self._ignored:
            return ir.Constant(register_type(call.dtype), None)
        return self.casts.convert(old, dtype, call.dtype)

    def _python_operand(self, operand: Expr) -> ViewOperand | DType | str:
        if not isinstance(operand, View):
            return str.__str__(operand.value) if isinstance(operand, Text) else operand.dtype
        buffer, params = operand.pointer.element.source, self._function.kernel.function.params
        argument = next((at for at, each in enumerate(params) if each is buffer), None)
        rank, writes = len(operand.shape), operand.pointer.writes
        return ViewOperand(buffer.name, buffer.dtype, rank, writes, argument)

    def _python(self, call: Extern) -> Value:
        b, function = self._b, self._function
        values: list[tuple[DType, Value]] = []
        for operand in call.operands:
            if isinstance(operand, View):
                base = b.ptrtoint(self.addresses[operand.pointer.element.source], I64)
                parts = operand.pointer, *operand.shape, *operand.strides
                values += [(HANDLE, base), *((each.dtype, self._emit(each)) for each in parts)]
            elif not isinstance(operand, Text):
                values.append((operand.dtype, self._emit(operand)))
        count = max(sum(word_count(dtype) for dtype, _ in values), word_count(call.dtype))
        words, position, zero = function.stack_slot(I64, count, "words"), 0, constant(I64, 0)
        for dtype, value in values:
            memory.store(b, memory.Access(b.element(words, I64, position), dtype, zero), value)
            position += word_count(dtype)
        result = None if call.dtype is HANDLE or call is self._ignored else call.dtype
        operands = tuple(map(self._python_operand, call.operands))
        known = function.kernel.python_calls
        known.append(PythonCall(call.name, call.source, operands, result))
        status = function.ask_python(b, len(known) - 1, words)
        failure = function.state.status_of(Failure(Fault.PYTHON, call.name, source=call.source))
        function.leave_if(b.is_nonzero(status), failure)
        if result is None:
            return ir.Constant(register_type(call.dtype), None)
        return memory.load(b, memory.Access(words, result, zero))
