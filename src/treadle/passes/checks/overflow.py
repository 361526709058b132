"""Check that index arithmetic fits 64 bits, which the proof and the passes assume."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from treadle.arith.facts import Facts
from treadle.ir.dtypes import FLOAT32, INDEX, UINT64
from treadle.ir.expr import TRUE, Binary, Call, Cast, Expr, FloatImm, IntImm, Op, Select, Var
from treadle.ir.memory import Buffer
from treadle.ir.ops import conjunction
from treadle.ir.stmt import DETAIL_WORDS, FIRST_VALUE, Check, Complaint, For, Function, Stmt
from treadle.ir.walk import bodies, expressions, post_order

# No array is this long, and no loop gets this far.
_LONGEST = 1 << 48
# The limit for an index. It leaves room for the rounding of an estimate.
_SAFE_LIMIT = 1 << 62
_RING = Op.ADD, Op.SUB, Op.MUL
_NO_LARGER = Op.MIN, Op.MAX, Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD


def _parts(node: Expr) -> tuple[Expr, ...]:
    """The operands whose magnitudes bound that of `node`."""
    if isinstance(node, Select):
        return node.operands[1:]
    return node.operands if isinstance(node, Binary) and node.op in (*_RING, *_NO_LARGER) else ()


def _is_ring(node: Expr) -> bool:
    return isinstance(node, Binary) and node.op in _RING and node.dtype is INDEX


def _combining(node: Expr) -> Op:
    if not isinstance(node, Binary) or node.op not in _RING:
        return Op.MAX
    return Op.MUL if node.op is Op.MUL else Op.ADD


class Magnitudes:
    """Bounds on the absolute values of scalar indices, while the loops of `extents` run.

    With `is_lenient` it follows only sums and products, and counts other varying parts as zero.
    """

    def __init__(
        self,
        extents: Mapping[Var, Expr],
        is_length: Callable[[Expr], bool],
        is_lenient: bool = False,
    ) -> None:
        self._extents, self._is_length, self._is_lenient = extents, is_length, is_lenient
        self._largest: dict[int, int] = {}
        self._estimates: dict[int, Expr] = {}

    def _below(self, node: Expr, known: Mapping[int, object]) -> tuple[Expr, ...]:
        if node.serial in known:
            return ()
        if isinstance(node, Var) and node in self._extents:
            return (self._extents[node],)
        return _parts(node)

    def largest(self, index: Expr) -> int:
        """The bound that the dtypes give."""
        known = self._largest
        for node in post_order([index], lambda node: self._below(node, known)):
            if node.serial not in known:
                known[node.serial] = min(self._largest_of(node), 4 * _SAFE_LIMIT)
        return known[index.serial]

    def _largest_of(self, node: Expr) -> int:
        if parts := [self._largest[each.serial] for each in self._below(node, {})]:
            op = _combining(node)
            return max(parts) if op is Op.MAX else sum(parts) if op is Op.ADD else math.prod(parts)
        if isinstance(node, IntImm):
            return abs(node.value)
        is_narrow = isinstance(node, Cast) and not node.value.dtype.is_float
        limit = max(map(abs, (node.operands[0] if is_narrow else node).dtype.limits))
        return min(limit, _LONGEST) if self._is_length(node) else limit

    def may_overflow(self, index: Expr) -> bool:
        is_computed = index.dtype is INDEX and bool(_parts(index))
        return is_computed and self.largest(index) > INDEX.limits[1]

    def _estimate(self, index: Expr) -> Expr:
        """The bound that the values give. It is a float32, so that it cannot wrap."""
        known = self._estimates

        def below(node: Expr, done: Mapping[int, object] = known) -> tuple[Expr, ...]:
            is_skipped = self._is_lenient and node.operands and not _is_ring(node)
            return () if is_skipped else self._below(node, done)

        for node in post_order([index], below):
            if node.serial in known:
                continue
            if parts := [known[each.serial] for each in below(node, {})]:
                combine = functools.partial(Binary, _combining(node))
                known[node.serial] = functools.reduce(combine, parts)
            elif self._is_lenient and (node.has_loads or node.variables & self._extents.keys()):
                known[node.serial] = FloatImm(FLOAT32, 0)
            elif isinstance(node, IntImm) or node.variables & self._extents.keys():
                known[node.serial] = FloatImm(FLOAT32, self.largest(node))
            else:
                known[node.serial] = Call(FLOAT32, "abs", [Cast(FLOAT32, node)])
        return known[index.serial]

    def fit(self, indices: Iterable[Expr]) -> Expr:
        """A condition under which none of them overflows. It mentions none of the loops."""
        risky = {each.serial: each for each in indices if self.may_overflow(each)}
        limit = FloatImm(FLOAT32, _SAFE_LIMIT)
        return conjunction(Binary(Op.LT, self._estimate(each), limit) for each in risky.values())


def lengths_of(function: Function) -> set[int]:
    """The serials of the dimensions of the arguments."""
    return {size.serial for p in function.params if isinstance(p, Buffer) for size in p.shape}


def lengths_at(lengths: set[int], facts: Facts) -> Callable[[Expr], bool]:
    """Whether an index is a dimension of an argument, or the variable of an enclosing loop."""
    return lambda node: node.serial in lengths or (isinstance(node, Var) and facts.depth(node) > 0)


def scalar_checks(function: Function, size_checks: Sequence[Check]) -> list[Check]:
    """Checks for the start of a call, that no scalar argument makes an index overflow."""
    lengths = lengths_of(function)
    shapes = [size for each in function.params if isinstance(each, Buffer) for size in each.shape]
    given = [each for each in function.params if isinstance(each, Var)]
    known = {*given, *(var for size in shapes for var in size.variables)}
    scalars = {
        each
        for each in given
        if each.dtype.is_integer and each.dtype.lanes == 1
        if Cast(INDEX, each).serial not in lengths
    }
    found: dict[int, Check] = {}

    def require(indices: Iterable[Expr], extents: Mapping[Var, Expr]) -> None:
        for index in indices:
            condition = Magnitudes(extents, lambda node: node.serial in lengths, True).fit([index])
            is_known = not condition.has_loads and not condition.has_calls
            if condition is not TRUE and is_known and condition.variables <= known:
                found[condition.serial] = _refusal(function, condition, scalars & index.variables)

    def visit(stmt: Stmt, extents: Mapping[Var, Expr]) -> None:
        # A scalar plus a constant is only ever a limit, where the largest integer may mean "none".
        indices = _sums_and_products(expressions(stmt), scalars)
        require([each for each in indices if len(each.variables) > 1], extents)
        inner = {**extents, stmt.var: stmt.extent} if isinstance(stmt, For) else extents
        for body in bodies(stmt):
            visit(body, inner)

    if scalars:
        require(_sums_and_products([each.condition for each in size_checks], scalars), {})
        visit(function.body, {})
    return list(found.values())


def _sums_and_products(roots: Iterable[Expr], scalars: set[Var]) -> list[Expr]:
    """The outermost that mention one of `scalars`.

    The dividend of a remainder may wrap, as a hash does, since the remainder is still in range.
    """

    def below(node: Expr) -> tuple[Expr, ...]:
        if scalars.isdisjoint(node.variables):
            return ()
        return node.operands[isinstance(node, Binary) and node.op is Op.FLOORMOD :]

    nodes = [e for e in post_order(roots, below) if _is_ring(e) and scalars & e.variables]
    inner = {operand.serial for each in nodes for operand in each.operands}
    return [each for each in nodes if each.serial not in inner]


def _refusal(function: Function, condition: Expr, scalars: set[Var]) -> Check:
    named = sorted(scalars, key=lambda var: var.serial)
    # A value is reported as an int64.
    shown = [var for var in named if var.dtype is not UINT64][: DETAIL_WORDS - FIRST_VALUE]
    parts = [f"{' and ' * bool(at)}{var.name} is " for at, var in enumerate(shown)]
    cause = ", so" if shown else f"{named[0].name} is so large that"
    parts.append(f"{cause} an index of {function.name} would overflow 64 bits")
    hint = "keep each index below 2**62"
    complaint = Complaint(tuple(parts), named[0].source, hint, is_about_sizes=True)
    return Check(condition, complaint, tuple(Cast(INDEX, var) for var in shown))
