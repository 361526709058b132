"""Convert index arithmetic to the index dtype, and leave data arithmetic as it is.

Users write indices and data in the same dtypes, but data wraps on overflow and indices do not. The
conversion runs once, on the unscheduled program, so that no schedule can change which is which. A
*position* is an integer that is treated as an index, and a *count* is a size that is used as data.
"""

from collections.abc import Collection

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import fits, linear
from treadle.ir.dtypes import INDEX, INT32, INT64
from treadle.ir.expr import (
    COMPARISONS,
    ZERO,
    Binary,
    Call,
    Cast,
    Expr,
    IntImm,
    Load,
    LoopVar,
    Op,
    Ramp,
    Select,
    Var,
    index_constant,
)
from treadle.ir.ops import cast
from treadle.ir.walk import post_order, rewrite

_RING = frozenset({Op.ADD, Op.SUB, Op.MUL})
_EXACT = _RING | {Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD, Op.MIN, Op.MAX}
# Sums of axes and sizes with factors up to this are positions, however large a symbolic size is.
PLAIN_FACTOR = 1024
# A 32-bit value times more than this overflows 64 bits. It is a hash, not a position.
_LARGEST_STRIDE = 1 << 32


def to_index(expr: Expr) -> Expr:
    """An integer expression that is used as an index or a size, in the index dtype."""
    return _Widener().index(expr)


class _Widener:
    def __init__(self, strides: Collection[int] = ()) -> None:
        # Literals that are treated as sizes, because a tensor in scope has them in its shape.
        self._strides = strides
        self._widened: dict[tuple[int, bool], Expr] = {}
        self._factors: dict[int, int] = {}

    def index(self, node: Expr, outermost: bool = True) -> Expr:
        """`outermost` is true in the top-level sums and products. Below them, data wraps."""
        if isinstance(node, Ramp):
            return Ramp(self.index(node.base), self.index(node.stride), node.dtype.lanes)
        key = node.serial, outermost
        if key not in self._widened:
            is_wide = node.dtype is INT32 or node.dtype is INT64
            ideal = self._ideal(node, outermost) if is_wide else None
            self._widened[key] = (
                cast(node, INDEX.with_lanes(node.dtype.lanes)) if ideal is None else ideal
            )
        return self._widened[key]

    def _factor(self, node: Expr) -> int:
        """The largest literal coefficient of a variable in the top-level sums and products."""
        if node.serial not in self._factors:
            factor = int(bool(node.variables))
            match node:
                case Binary(Op.ADD | Op.SUB, a, b):
                    factor = self._factor(a) + self._factor(b)
                case Binary(Op.MUL, IntImm(value=scale), a) | Binary(
                    Op.MUL, a, IntImm(value=scale)
                ):
                    factor = (1 if scale in self._strides else abs(scale)) * self._factor(a)
                case Binary(Op.MUL, a, b):
                    factor = max(self._factor(a), 1) * max(self._factor(b), 1)
                case Cast(value):
                    factor = self._factor(value)
            self._factors[node.serial] = min(factor, 2 * _LARGEST_STRIDE)
        return self._factors[node.serial]

    def _is_value(self, node: Expr, largest_factor: int) -> bool:
        return node.has_loads or self._factor(node) > largest_factor

    def _ideal(self, node: Expr, outermost: bool) -> Expr | None:
        match node:
            case Binary(op) if (
                op in _RING and not outermost and self._is_value(node, _LARGEST_STRIDE)
            ):
                pass
            case Binary(op, a, b) if op in _EXACT:
                outermost = outermost and op in _RING
                return Binary(op, self.index(a, outermost), self.index(b, outermost))
            case Binary(Op.SHL | Op.SHR as op, a, IntImm(value=bits)):
                if 0 <= bits < 31 and not self._is_value(a, PLAIN_FACTOR):
                    scaling = Op.MUL if op is Op.SHL else Op.FLOORDIV
                    return Binary(scaling, self.index(a, False), index_constant(1 << bits))
            case Binary(Op.AND, a, IntImm(value=mask)) if mask > 0 and mask & (mask + 1) == 0:
                return Binary(Op.FLOORMOD, self.index(a, False), index_constant(mask + 1))
            case Select(condition, yes, no):
                return Select(condition, self.index(yes, outermost), self.index(no, outermost))
            case Call("abs", (value,)) if not value.has_loads:
                position = self.index(value, False)
                return Binary(Op.MAX, position, Binary(Op.SUB, ZERO, position))
            case Cast(value) if node.dtype is INT64 and value.dtype is INT32:
                return self.index(value, False)
            case Cast(value) if is_narrowed(node):
                return value
        return None


def is_narrowed(node: Expr) -> bool:
    """Whether `node` is a cast of an index to int32."""
    return isinstance(node, Cast) and node.dtype is INT32 and node.value.dtype is INDEX


class _CountWidener(_Widener):
    """Keeps arithmetic on sizes exact where it is used as a value, as in `total / (n * m)`.

    Such a count is computed as an index and cast to int32. A consumer that can use the full
    width removes that cast again.
    """

    def __init__(self, positions: set[Var], facts: Facts, strides: Collection[int]) -> None:
        super().__init__(strides)
        self._positions, self._facts = positions, facts

    def convert(self, node: Expr) -> Expr:
        """`node`, whose operands are converted already."""
        if not any(map(is_narrowed, node.operands)):
            return Cast(INT32, self.index(node, False)) if self._may_overflow(node) else node
        match node:
            case Cast(Cast(count)):
                return cast(count, node.dtype)
            case Binary(op, a, b) if op in COMPARISONS:
                sides = [self.index(a, False), self.index(b, False)]
                # The prover assumes comparisons of indices, so they must not read mutable data.
                if all(isinstance(e.value, Var) for e in post_order(sides) if isinstance(e, Cast)):
                    return Binary(op, *sides)
                return Binary(op, *(self.convert(Cast(INT64, each)) for each in (a, b)))
            case Binary(Op.ADD | Op.SUB) if node.has_loads and self._factor(node) <= PLAIN_FACTOR:
                return Cast(
                    INT32, node.with_operands([self.index(e, False) for e in node.operands])
                )
        exact = self._ideal(node, False) if node.dtype is INT32 else None
        return node if exact is None else Cast(INT32, exact)

    def _is_value(self, node: Expr, largest_factor: int) -> bool:
        is_of_sizes = all(var.is_size for var in node.variables)
        limit = _LARGEST_STRIDE if is_of_sizes else PLAIN_FACTOR
        return node.has_loads or node.has_calls or self._factor(node) > limit

    def _may_overflow(self, node: Expr) -> bool:
        """Whether `node` is a count that may not fit its int32."""
        if node.dtype is not INT32:
            return False
        if isinstance(node, LoopVar):
            return node.is_long
        if not self._has_size(node) or self._ideal(node, False) is None:
            return False
        # A variable of hand-written code may hold data.
        if any(isinstance(var, LoopVar) for var in node.variables - self._positions):
            return False
        form = linear(self.index(node, False), self._facts)
        # Literals that overflow even 64 bits are a hash.
        is_hash = not form.terms and INT64.wrap(form.constant) != form.constant
        return not (is_hash or fits(form, INT32, self._facts))

    def _has_size(self, node: Expr) -> bool:
        """Whether `node` multiplies by a size, or adds one to more than a literal."""
        has_size = any(var.is_size for var in node.variables)
        match node:
            case Binary(Op.MUL, a, b) if a.variables and b.variables:
                return not all(isinstance(var, LoopVar) for var in node.variables)
            case Binary(Op.MUL | Op.SHL):
                literals = [each.value for each in node.operands if isinstance(each, IntImm)]
                is_flat = all(isinstance(var, LoopVar) for var in node.variables)
                is_flat = is_flat and any(each in self._strides for each in literals)
                return has_size or is_flat or not node.variables
            case Binary(Op.ADD, a, b):
                return not node.variables or (has_size and bool(a.variables and b.variables))
        return False


def is_long(extent: Expr) -> bool:
    """Whether a loop of this int32 extent may count past 2**31, as it may for `n * m`."""
    parts = () if extent.has_loads else post_order([extent])
    return any(isinstance(each, Binary) and each.op is Op.MUL for each in parts)


def with_indices(
    expr: Expr, positions: set[Var], facts: Facts, strides: Collection[int] = ()
) -> Expr:
    """`expr` with its indices, its comparisons of positions and its counts in the index dtype.

    `positions` are the axes and sizes in scope, and `facts` knows their ranges. `strides` are the
    constant sizes and strides of the tensors in scope.
    """
    widener = _Widener()

    def convert(node: Expr) -> Expr:
        match node:
            case Load(source, indices):
                return Load(source, [widener.index(index) for index in indices])
            case Binary(op, a, b) if op in COMPARISONS and a.dtype in (INT32, INT64):
                if not node.has_loads and all(map(is_position, post_order([a, b]))):
                    return Binary(op, widener.index(a), widener.index(b))
        return node

    def is_position(node: Expr) -> bool:
        if not node.operands or node.dtype not in (INT32, INT64):
            return True
        form = linear(widener.index(node), facts)
        return fits(form, node.dtype, facts) or is_plain(form)

    def is_plain(form: Linear) -> bool:
        """Whether it is a modest sum that only the unknown size of a symbol could overflow."""
        is_symbolic = any(facts.range_of(Linear.of(atom))[1] >= 2**31 - 2 for atom in form.terms)
        is_modest = all(
            abs(scale) <= PLAIN_FACTOR and isinstance(atom, Cast) and atom.value in positions
            for atom, scale in form.terms.items()
        )
        return is_symbolic and is_modest and abs(form.constant) < 1 << 30

    return rewrite(rewrite(expr, convert), _CountWidener(positions, facts, strides).convert)
