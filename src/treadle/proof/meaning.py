"""Translate the expressions at one program point into linear forms and formulas."""

from __future__ import annotations

import struct
from collections import ChainMap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from treadle.ir.calls import Extern, Pointer, Text, View
from treadle.ir.dtypes import INDEX, DType
from treadle.ir.expr import (
    COMPARISONS,
    Address,
    Binary,
    Broadcast,
    Call,
    Cast,
    Expr,
    FloatImm,
    Indexable,
    IntImm,
    Load,
    Op,
    Ramp,
    Select,
    Shuffle,
    Var,
)
from treadle.ir.memory import Thread
from treadle.ir.stmt import Stmt
from treadle.ir.walk import post_order, unknown_node
from treadle.proof.algebra import Algebra, Limits, loop_symbol
from treadle.proof.terms import (
    FALSE,
    TRUE,
    Fidelity,
    Form,
    Formula,
    Symbol,
    every,
    is_zero,
    negated,
    some,
)

# A condition with more comparisons is left uninterpreted. Shared parts make them exponential.
LARGEST_FORMULA = 128
# What a variable stands for: a form, or the value of a `Let` with the meaning that it has there.
Name: TypeAlias = "Form | tuple[Meaning, Expr]"
_KNOWN_EXPRESSIONS = (
    *(IntImm, FloatImm, Var, Cast, Binary, Select, Call, Load, Ramp, Broadcast, Shuffle, Address),
    *(Text, Pointer, View, Extern),
)


def require_known(roots: Sequence[Expr]) -> None:
    """A new kind of node might reach memory in a way that the proof does not model."""
    for node in post_order(roots):
        if not isinstance(node, _KNOWN_EXPRESSIONS):
            raise unknown_node(node, "the verifier")


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop, an axis of a kernel, or the lanes of a vector."""

    var: Symbol
    stmt: Stmt | None = None
    thread: Thread | None = None
    is_parallel: bool = False

    @property
    def is_within_block(self) -> bool:
        return self.thread is not None and not self.thread.is_block


@dataclass(frozen=True)
class Place:
    """A program point: the loops around it, the facts that hold, and the names in scope."""

    loops: tuple[Loop, ...] = ()
    facts: tuple[Formula, ...] = ()
    names: ChainMap[Var, Name] = field(default_factory=ChainMap)


class World(Protocol):
    algebra: Algebra

    def argument(self, var: Var) -> Form:
        """A variable that the caller gives."""

    def loop_vars_around(self, source: Indexable, place: Place) -> list[Form]:
        """The variables of the loops around its declaration."""

    def state_of(self, source: Indexable, place: Place, time: int) -> tuple[Hashable, list[Form]]:
        """The version of a buffer: where its name and values are equal, so are its contents."""


def limits_of(dtype: DType) -> Limits:
    """A value that is not an integer is only ever compared for equality."""
    return dtype.limits if dtype.is_integer or dtype.is_bool else INDEX.limits


def bits_of(number: float) -> int:
    """The integer that stands for a float."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


class Meaning:
    """The expressions of one statement, which is the one at `time` in the program's text."""

    def __init__(self, world: World, place: Place, time: int) -> None:
        self._world, self._algebra, self.place, self.time = world, world.algebra, place, time
        self._numbers: dict[int, Form] = {}
        self._truths: dict[int, Formula] = {}
        # The loop over the lanes of each vector width.
        self.lanes: dict[int, Loop] = {}

    def _lane(self, count: int) -> Form:
        if count not in self.lanes:
            self.lanes[count] = Loop(loop_symbol("lane", count - 1))
        return Form.of(self.lanes[count].var)

    def number(self, node: Expr) -> Form:
        if (form := self._numbers.get(node.serial)) is None:
            form = self._numbers[node.serial] = self._number(node)
        return form

    def _number(self, node: Expr) -> Form:
        algebra, dtype = self._algebra, node.dtype
        match node:
            case IntImm():
                return Form.of(node.value)
            case Var():
                return self._variable(node)
            case Broadcast(value):
                return self.number(value)
            case Load(source, indices):
                name, loop_vars = self._world.state_of(source, self.place, self.time)
                parts = [self.number(index) for index in indices]
                lanes = [self._lane(source.dtype.lanes)] if source.dtype.lanes > 1 else []
                return self._data(name, [*parts, *lanes, *loop_vars], node)
            case Address(source):
                loop_vars = self._world.loop_vars_around(source, self.place)
                return self._data(("address", id(source)), loop_vars, node)
            case FloatImm():
                return Form.of(bits_of(node.value))
            case Select(condition, yes, no):
                return algebra.choice(self.truth(condition), self.number(yes), self.number(no))
            case Binary() | Cast() if dtype.is_bool and (truth := self._logic(node)) is not None:
                return algebra.choice(truth, Form.of(1), Form())
        exact = self._integer(node) if dtype.is_integer else None
        if exact is None:
            return self._uninterpreted(node)
        return exact if dtype.scalar is INDEX else algebra.wrapped(exact, dtype.limits)

    def _variable(self, var: Var) -> Form:
        named = self.place.names.get(var)
        if isinstance(named, Form):
            return named
        if var.dtype.lanes > 1 and named is not None:
            return self._anything(var)
        return self._world.argument(var) if named is None else named[0].number(named[1])

    def _data(self, name: Hashable, parts: Sequence[Form], node: Expr) -> Form:
        return self._algebra.apply(name, parts, limits_of(node.dtype), Fidelity.DATA, node)

    def _anything(self, node: Expr) -> Form:
        """A value that may differ every time that it is computed."""
        loop_vars = [Form.of(loop.var) for loop in self.place.loops]
        lanes = [self._lane(node.dtype.lanes)] if node.dtype.lanes > 1 else []
        return self._data((node.serial, self.time), loop_vars + lanes, node)

    def _uninterpreted(self, node: Expr) -> Form:
        mixes_lanes = any(each.dtype.lanes != node.dtype.lanes for each in node.operands)
        is_foreign = node.is_foreign or isinstance(node, Shuffle) or not node.operands
        is_function = isinstance(node, Extern) and node.is_pure
        if mixes_lanes or (is_foreign and not is_function):
            return self._anything(node)
        detail = node.op if isinstance(node, Binary) else getattr(node, "name", "")
        dtypes = tuple(each.dtype for each in (node, *node.operands))
        recipe = type(node).__name__, str(detail), dtypes
        parts = [self.number(each) for each in node.operands]
        fidelity = Fidelity.DATA if is_function else Fidelity.NON_AFFINE
        return self._algebra.apply(recipe, parts, self._limits(node, parts), fidelity, node)

    def _limits(self, node: Expr, parts: Sequence[Form]) -> Limits:
        if isinstance(node, Binary) and node.dtype.is_integer:
            highs = [part.limits[1] for part in parts if part.limits[0] >= 0]
            if node.op is Op.AND and highs:
                return 0, min(highs)
            if node.op in (Op.OR, Op.XOR, Op.SHR) and len(highs) == 2:
                return 0, highs[0] if node.op is Op.SHR else (1 << max(highs).bit_length()) - 1
        if isinstance(node, Call) and node.name == "popcount":
            return 0, node.dtype.bits
        return limits_of(node.dtype)

    def _integer(self, node: Expr) -> Form | None:
        """The value before it wraps."""
        match node:
            case Cast(value) if value.dtype.is_integer or value.dtype.is_bool:
                form = self.number(value)
                is_too_wide = value.dtype.scalar == "uint64"
                return self._algebra.wrapped(form, INDEX.limits) if is_too_wide else form
            case Ramp(base, stride):
                offset = self._algebra.product(self.number(stride), self._lane(node.dtype.lanes))
                return self.number(base) + offset
            case Call("abs", (value,)):
                return self._algebra.maximum(self.number(value), -self.number(value))
            case Binary(op, a, b):
                return self._arithmetic(op, self.number(a), self.number(b), node.dtype.bits)
        return None

    def _arithmetic(self, op: Op, a: Form, b: Form, bits: int) -> Form | None:
        algebra, constant = self._algebra, None if b.terms else b.constant
        match op:
            case Op.ADD | Op.SUB:
                return a + b if op is Op.ADD else a - b
            case Op.MUL:
                return algebra.product(a, b)
            case Op.MIN | Op.MAX:
                return algebra.minimum(a, b) if op is Op.MIN else algebra.maximum(a, b)
            case Op.FLOORDIV | Op.FLOORMOD:
                return algebra.quotient(a, b) if op is Op.FLOORDIV else algebra.remainder(a, b)
            case Op.TRUNCDIV | Op.TRUNCMOD:
                divide = algebra.quotient if op is Op.TRUNCDIV else algebra.remainder
                size = algebra.maximum(b, -b)
                result = algebra.choice(algebra.at_least(a), divide(a, size), -divide(-a, size))
                is_plain = TRUE if op is Op.TRUNCMOD else algebra.at_least(b)
                return algebra.choice(is_plain, result, -result)
            case Op.SHL | Op.SHR if constant is not None and 0 <= constant < bits:
                scale = 1 << constant
                return a * scale if op is Op.SHL else algebra.quotient(a, Form.of(scale))
            case Op.AND if constant is not None and constant > 0 and constant & constant + 1 == 0:
                return algebra.remainder(a, Form.of(constant + 1))
        return None

    def truth(self, node: Expr) -> Formula:
        if (formula := self._logic(node)) is None:
            return self._algebra.at_least(self.number(node), 1)
        return formula

    def _logic(self, node: Expr) -> Formula | None:
        """None for a boolean that is not a comparison or a combination of others."""
        if (formula := self._truths.get(node.serial)) is None:
            if (formula := self._combined(node)) is None:
                return None
            if formula.size > LARGEST_FORMULA:
                formula = self.unknown(node.serial, [formula])
            self._truths[node.serial] = formula
        return formula

    def unknown(self, name: Hashable, parts: Sequence[Formula]) -> Formula:
        """An uninterpreted condition on the symbols of `parts`."""
        symbols = dict.fromkeys(symbol for part in parts for symbol in part.symbols)
        forms = [Form.of(symbol) for symbol in symbols]
        value = self._algebra.apply((name, self.time), forms, (0, 1), Fidelity.NON_AFFINE)
        return self._algebra.at_least(value, 1)

    def _combined(self, node: Expr) -> Formula | None:
        match node:
            case IntImm():
                return TRUE if node.value else FALSE
            case Broadcast(value):
                return self.truth(value)
            case Var() if isinstance(named := self.place.names.get(node), tuple):
                return named[0].truth(named[1]) if node.dtype.lanes == 1 else None
            case Cast(value) if value.dtype.is_integer:
                return negated(is_zero(self.number(value)))
            case Select(condition, yes, no):
                test = self.truth(condition)
                return some(
                    [every([test, self.truth(yes)]), every([negated(test), self.truth(no)])]
                )
            case Binary(op, a, b) if op in COMPARISONS and not a.dtype.is_float:
                return self._comparison(op, self.number(a), self.number(b))
            case Binary(Op.AND | Op.OR as op, a, b):
                return (every if op is Op.AND else some)([self.truth(a), self.truth(b)])
            case Binary(Op.XOR, a, b):
                left, right = self.truth(a), self.truth(b)
                return some([every([left, negated(right)]), every([negated(left), right])])
        return None

    def _comparison(self, op: Op, a: Form, b: Form) -> Formula:
        if op is Op.EQ or op is Op.NE:
            return is_zero(a - b) if op is Op.EQ else negated(is_zero(a - b))
        high, low = (a, b) if op in (Op.GT, Op.GE) else (b, a)
        return self._algebra.at_least(high - low, int(op in (Op.GT, Op.LT)))
