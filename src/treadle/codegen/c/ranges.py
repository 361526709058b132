"""Value ranges of indices at one point of a kernel, which choose 32-bit or 64-bit arithmetic."""

from treadle.arith.facts import Facts, Range
from treadle.arith.linear import Linear
from treadle.ir.dtypes import INDEX, INT32, INT64, DType
from treadle.ir.expr import Binary, Expr, IntImm, Op, Shuffle
from treadle.ir.walk import post_order

_LEAST, _GREATEST = INT32.limits
# The prover takes time in proportion to the depth, so asking at every node would be quadratic.
_DEEPEST_PROOF = 64


class Ranges:
    """Plain intervals answer most questions. The prover gets only those that they leave open."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._known: dict[int, Range] = {}

    def of(self, index: Expr) -> Range:
        if index.serial not in self._known:
            for node in post_order([index], self._unknown_operands):
                self._known[node.serial] = self._range(node)
        return self._known[index.serial]

    def _unknown_operands(self, node: Expr) -> list[Expr]:
        known = self._known
        return [each for each in node.operands if each.dtype is INDEX and each.serial not in known]

    def width(self, *indices: Expr) -> DType:
        """The narrowest type that holds them all."""
        ranges = map(self.of, indices)
        return INT32 if all(low >= _LEAST and high <= _GREATEST for low, high in ranges) else INT64

    def may_overflow(self, index: Expr) -> bool:
        """The prover takes every index to fit 64 bits, so a bound near that limit says nothing."""
        return max(map(abs, self.of(index))) >= 1 << 62

    def is_at_least(self, index: Expr, least: int) -> bool:
        if self.of(index)[0] >= least:
            return True
        return index.depth <= _DEEPEST_PROOF and self.facts.proves(Linear.of(index) - least)

    def _range(self, node: Expr) -> Range:
        if isinstance(node, IntImm):
            return node.value, node.value
        least, greatest = self._interval(node)
        if node.depth <= _DEEPEST_PROOF:
            if greatest > _GREATEST:
                greatest = min(greatest, self.facts.greatest(Linear.of(node)))
            if least < _LEAST:
                least = max(least, self.facts.least(Linear.of(node)))
        return max(least, INT64.limits[0]), min(greatest, INT64.limits[1])

    def _interval(self, node: Expr) -> Range:
        if isinstance(node, Shuffle):
            return self._known[node.value.serial]
        if isinstance(node, Binary):
            a, b = self._known[node.a.serial], self._known[node.b.serial]
            match node.op:
                case Op.ADD:
                    return a[0] + b[0], a[1] + b[1]
                case Op.SUB:
                    return a[0] - b[1], a[1] - b[0]
                case Op.MUL:
                    corners = [x * y for x in a for y in b]
                    return min(corners), max(corners)
                case Op.AND | Op.OR | Op.XOR if a[0] >= 0 and b[0] >= 0:
                    return 0, (1 << max(a[1], b[1]).bit_length()) - 1
                case Op.FLOORDIV | Op.TRUNCDIV if a[0] >= 0 and b[0] >= 0:
                    return 0, a[1] // max(b[0], 1)
        return self.facts.range_of(Linear.of(node))
