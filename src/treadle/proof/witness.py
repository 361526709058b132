"""Evaluate symbols at a point that isl has found, to describe a failing run."""

import hashlib
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from treadle.errors import ExpressionError
from treadle.ir.expr import Binary, Call, Cast, Expr, FloatImm, IntImm, Load, Op
from treadle.ir.ops import cast, const, fold
from treadle.proof.algebra import Part, Recipe
from treadle.proof.layout import is_flat, shape_of
from treadle.proof.meaning import Loop, bits_of
from treadle.proof.model import Access, Model
from treadle.proof.report import Witness
from treadle.proof.terms import FALSE, TRUE, Form, Point, Symbol


class _NoValue(Exception):
    pass


class Run:
    """With `invents_data`, the inputs hold arbitrary numbers. Other memory never has a value."""

    def __init__(self, model: Model, point: Point, invents_data: bool = False) -> None:
        self._model, self._values, self._invents_data = model, dict(point), invents_data

    def value(self, form: Form) -> int | None:
        try:
            return form.at(self._for(form))
        except _NoValue:
            return None

    def _for(self, part: Part) -> Point:
        for symbol in part.symbols:
            if symbol not in self._values:
                self._values[symbol] = self._compute(symbol)
        return self._values

    def _compute(self, symbol: Symbol) -> int:
        if symbol.recipe is None:
            return max(symbol.low, int(not symbol.loop_vars))
        numbers = [part.at(self._for(part)) for part in symbol.parts]
        if isinstance(symbol.recipe, Recipe):
            parts = [(TRUE if n else FALSE) if isinstance(n, bool) else Form.of(n) for n in numbers]
            return self._model.algebra.remade(symbol, parts).constant
        node = symbol.origin
        if isinstance(node, Load) and self._invents_data and self._model.is_constant(node.source):
            digest = hashlib.sha256(repr((node.source.name, numbers)).encode()).digest()
            number = digest[0] % 2 if node.dtype.is_bool else digest[0] % 127 + 1
            return bits_of(number) if node.dtype.is_float else number
        if not isinstance(node, Binary | Cast | Call) or len(numbers) != len(node.operands):
            raise _NoValue
        return _applied(node, numbers)

    def loop_values(
        self, loops: Iterable[Loop], twins: dict[Symbol, Form] | None = None
    ) -> dict[str, int]:
        found: dict[str, int] = {}
        for loop in loops:
            name = loop.var.name
            while name in found:
                name += "'"
            found[name] = self.value((twins or {}).get(loop.var, Form.of(loop.var))) or 0
        return found

    @property
    def sizes(self) -> dict[str, int]:
        return {e.name: self.value(Form.of(e)) or 0 for e in self._model.sizes.values()}

    def witness(self, access: Access, others: dict[str, int] | None = None) -> Witness:
        index = tuple(map(self.value, access.index))
        shape = shape_of(access, self._model)
        if is_flat(access):
            shape = [self._model.outside.number(access.buffer.element_count)]
        loops = self.loop_values(access.loops)
        return Witness(self.sizes, loops, index, tuple(map(self.value, shape)), others or {})


def _applied(node: Binary | Cast | Call, numbers: Sequence[int]) -> int:
    """Floats come and go as their bits."""
    try:
        operands = [_constant(*pair) for pair in zip(node.operands, numbers, strict=True)]
        result: Expr | None = None
        if isinstance(node, Cast):
            result = cast(operands[0], node.dtype.scalar)
        elif isinstance(node, Binary) and node.op in (Op.MIN, Op.MAX):
            result = (min if node.op is Op.MIN else max)(operands, key=lambda each: each.value)
        elif isinstance(node, Binary):
            result = fold(node.op, *operands)
        elif node.name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "abs", "negative"):
            with np.errstate(all="ignore"):
                result = const(getattr(np, node.name)(operands[0].value), node.dtype.scalar)
    except ExpressionError:
        raise _NoValue from None
    if isinstance(result, IntImm | FloatImm):
        return result.value if isinstance(result, IntImm) else bits_of(result.value)
    raise _NoValue


def _constant(like: Expr, number: int) -> IntImm | FloatImm:
    dtype = like.dtype.scalar
    if dtype.is_float:
        return FloatImm(dtype, struct.unpack("d", struct.pack("q", number))[0])
    return IntImm(dtype, number)
