"""Prints the expressions of one statement."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.arith.linear import Linear
from treadle.codegen.c import arithmetic
from treadle.codegen.c.calls import foreign_call
from treadle.codegen.c.casts import Casts, as_value, promoted
from treadle.codegen.c.helpers import unsigned_for
from treadle.codegen.c.names import Names
from treadle.codegen.c.ranges import Ranges
from treadle.codegen.c.subexpressions import always_evaluated, to_hoist
from treadle.codegen.c.syntax import Code, choice, infix
from treadle.errors import InternalError
from treadle.ir.calls import Extern
from treadle.ir.dtypes import BOOL, HANDLE, INDEX, INT32, INT64, UINT8, UINT64, DType
from treadle.ir.expr import (
    COMPARISONS,
    Address,
    Binary,
    Call,
    Cast,
    Expr,
    FloatImm,
    Indexable,
    IntImm,
    Load,
    Op,
    Select,
    Shuffle,
    Var,
)
from treadle.ir.memory import Buffer


@dataclass
class Symbols:
    """The symbol table of a kernel: the C names of its variables and buffers."""

    names: Names
    variables: dict[Var, Code] = field(default_factory=dict)
    buffers: dict[Indexable, str] = field(default_factory=dict)
    # The mask of the lanes that exist in a thread's warp, in a kernel that shuffles.
    warp_mask: Code | None = None


class Expressions:
    """`values` is the text of each root, which `definitions` must precede.

    C's `?:`, `&&` and `||` are lazy, so a load that stays in its place needs no care. A
    subexpression that is hoisted ahead of the statement may be *speculative*: it is evaluated even
    if its conditions fail, so its loads check their own offsets.
    """

    def __init__(
        self, roots: Sequence[Expr], casts: Casts, symbols: Symbols, ranges: Ranges
    ) -> None:
        self._casts, self._symbols, self._ranges = casts, symbols, ranges
        self.definitions: list[str] = []
        self._named: dict[int, Code] = {}
        self._printed: dict[tuple[int, bool], Code] = {}
        hoisted = to_hoist(roots)
        self._certain = always_evaluated(roots) if hoisted else set()
        for node in hoisted:
            self._named[node.serial] = self._define(node, self._value(node, True))
        self.values = [self._value(root, False) for root in roots]

    def _define(self, node: Expr, code: Code) -> Code:
        is_index = node.dtype is INDEX
        dtype = self._ranges.width(node) if is_index else node.dtype
        name = self._symbols.names.declare("index" if is_index else "part")
        self.definitions.append(f"const {self._casts.type(dtype)} {name} = {code.text};")
        return Code(name, dtype)

    def _value(self, node: Expr, speculative: bool) -> Code:
        return self._casts.settled(self._code(node, speculative))

    def _code(self, node: Expr, speculative: bool) -> Code:
        if node.serial in self._named:
            return self._named[node.serial]
        key = node.serial, speculative and node.serial not in self._certain
        if key not in self._printed:
            self._printed[key] = self._print(node, key[1])
        return self._printed[key]

    def _print(self, node: Expr, speculative: bool) -> Code:
        casts = self._casts
        if node.dtype.lanes > 1:
            raise InternalError(f"the vector {node} is not part of a vector copy")
        if isinstance(node, Binary):
            x, y = self._code(node.a, speculative), self._code(node.b, speculative)
            if node.a.dtype is INDEX:
                return self._index_binary(node, casts.settled(x), casts.settled(y), speculative)
            return arithmetic.binary(casts, node.op, x, y, node.a.dtype)
        operands = [self._value(each, speculative) for each in node.operands]
        match node:
            case IntImm(value=value) if node.dtype is INDEX:
                return casts.literal(INT64.wrap(value), self._ranges.width(node))
            case IntImm() | FloatImm():
                return casts.literal(node.value, node.dtype)
            case Var():
                return self._symbols.variables[node]
            case Load():
                return self._load(node, operands[0], speculative)
            case Address(buffer):
                return casts.retype(Code(self._symbols.buffers[buffer], HANDLE), INT64)
            case Cast(value):
                return self._cast(node, operands[0], value.dtype)
            case Select():
                condition, yes, no = operands
                is_alike = yes.dtype is no.dtype
                wider = promoted(max(yes.dtype, no.dtype, key=lambda dtype: dtype.bits))
                return choice(condition, yes, no, yes.dtype if is_alike else wider)
            case Call(name):
                source, result = as_value(node.operands[0].dtype), as_value(node.dtype)
                return arithmetic.function(casts, name, operands, source, result)
            case Extern():
                return foreign_call(casts, node, operands, is_used=True)
            case Shuffle() if self._symbols.warp_mask is not None:
                sent, lane = operands
                sent = sent if sent.dtype.is_float else casts.retype(sent, promoted(sent.dtype))
                return casts.gpu.shuffle(self._symbols.warp_mask, sent, lane)
        raise InternalError(f"no device code for {node}")

    def _cast(self, node: Expr, code: Code, source: DType) -> Code:
        if node.dtype is not INDEX:
            return self._casts.convert(code, source, node.dtype)
        if source.is_float:
            return self._casts.convert(code, source, INT64)
        return self._casts.retype(code, self._ranges.width(node))

    def _index_binary(self, node: Binary, x: Code, y: Code, speculative: bool) -> Code:
        """Indices do not wrap, so they are signed, and each operation is as wide as it must be."""
        casts, ranges, op = self._casts, self._ranges, node.op
        if op in COMPARISONS:
            return infix(op, x, y, BOOL)
        width = INT64 if op in (Op.SHL, Op.SHR) else ranges.width(node, node.a, node.b)
        if width is INT32:
            x, y = casts.retype(x, INT32), casts.retype(y, INT32)
        else:
            x, y = arithmetic.in_common_type(casts, x, y, INT64)
        if op in arithmetic.DIVISIONS:
            return self._index_division(node, x, y, width)
        # A speculative index may overflow 64 bits, unlike one that the program really uses.
        if op in arithmetic.RING and not (speculative and ranges.may_overflow(node)):
            return infix(op, x, y, width)
        return arithmetic.binary(casts, op, x, y, width)

    def _index_division(self, node: Binary, x: Code, y: Code, width: DType) -> Code:
        """The cheapest form of division that the known signs of the operands allow."""
        op, at_least = node.op, self._ranges.is_at_least
        if at_least(node.b, 1) and (op in (Op.TRUNCDIV, Op.TRUNCMOD) or at_least(node.a, 0)):
            return infix(arithmetic.DIVISIONS[op], x, y, width)
        is_unsigned = at_least(node.a, 0) and at_least(node.b, 0)
        result = arithmetic.binary(
            self._casts, op, x, y, unsigned_for(width) if is_unsigned else width
        )
        return self._casts.retype(result, width)

    def _load(self, node: Load, offset: Code, speculative: bool) -> Code:
        casts, buffer = self._casts, node.source
        assert isinstance(buffer, Buffer)
        is_checked = speculative and not self._is_inside(node.indices[0], buffer)
        if is_checked and node.indices[0].operands and node.indices[0].serial not in self._named:
            offset = self._named[node.indices[0].serial] = self._define(node.indices[0], offset)
        stored = UINT8 if node.dtype is BOOL else as_value(node.dtype)
        element = Code(f"{self._symbols.buffers[buffer]}[{offset.text}]", stored)
        if node.dtype is BOOL:
            element = casts.convert(element, UINT8, BOOL)
        if not is_checked:
            return element
        count = self._value(buffer.element_count, False)
        inside = infix("<", casts.retype(offset, UINT64), count, BOOL)
        return choice(inside, element, casts.literal(0, element.dtype), element.dtype)

    def _is_inside(self, offset: Expr, buffer: Buffer) -> bool:
        room = Linear.of(buffer.element_count) - 1 - Linear.of(offset)
        return self._ranges.is_at_least(offset, 0) and self._ranges.facts.proves(room)
