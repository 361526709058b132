"""Access patterns: how each index of a load moves with the loops around it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import recombine
from treadle.ir.expr import Binary, Cast, Expr, IntImm, Load, Op, Var
from treadle.tensor.operation import Tensor


@dataclass(frozen=True)
class Index:
    """An index as a function of its stage's axes, which are known by their positions."""

    # By how much it moves in one iteration of each axis. A quotient moves by a fraction.
    steps: Mapping[int, float] = field(default_factory=dict)
    # The least and the greatest value of the rest.
    low: float = 0
    high: float = 0
    # The axes along which it moves in no regular way, as an index from data does.
    scattered: frozenset[int] = frozenset()
    # Whether the rest is unknown, and else its part that is a formula of symbolic sizes.
    is_opaque: bool = False
    symbolic: frozenset[tuple[Expr, float]] = frozenset()

    @property
    def axes(self) -> frozenset[int]:
        return self.scattered.union(self.steps)

    def __add__(self, other: "Index") -> "Index":
        keys = dict.fromkeys([*self.steps, *other.steps])
        steps = {at: e for at in keys if (e := self.steps.get(at, 0) + other.steps.get(at, 0))}
        ends = self.low + other.low, self.high + other.high
        rest = self.is_opaque or other.is_opaque, self.symbolic | other.symbolic
        return Index(steps, *ends, self.scattered | other.scattered, *rest)

    def __mul__(self, scale: float) -> "Index":
        steps = {at: step * scale for at, step in self.steps.items()}
        low, high = sorted((self.low * scale, self.high * scale))
        symbolic = frozenset((atom, factor * scale) for atom, factor in self.symbolic)
        return Index(steps, low, high, self.scattered, self.is_opaque, symbolic)


def index_of(form: Linear, positions: Mapping[Var, int]) -> Index:
    total = Index(low=form.constant, high=form.constant)
    for atom, scale in form.terms.items():
        total += _atom(atom, positions) * scale
    return total


def _atom(atom: Expr, positions: Mapping[Var, int]) -> Index:
    axes = frozenset(positions[var] for var in atom.variables if var in positions)
    if not axes and not atom.has_loads:
        return Index(symbolic=frozenset({(atom, 1.0)}))
    match atom:
        case Cast(Var() as var):
            return Index({positions[var]: 1})
        case Binary(Op.FLOORDIV, a, IntImm(value=divisor)) if divisor > 0:
            return index_of(Linear.of(a), positions) * (1 / divisor)
        case Binary(Op.FLOORMOD, _, IntImm(value=divisor)) if divisor > 0:
            return Index(high=divisor - 1, scattered=axes)
        case Binary(Op.MIN | Op.MAX, a, b):
            # A clamp is idle in all but a few iterations.
            moving = [e for e in (a, b) if e.has_loads or not e.variables.isdisjoint(positions)]
            if len(moving) == 1:
                return index_of(Linear.of(moving[0]), positions)
    return Index(scattered=axes, is_opaque=True)


@dataclass(frozen=True, eq=False)
class Access:
    tensor: Tensor
    indices: tuple[Index, ...]
    # The offset in memory, in elements.
    offset: Index
    axes: frozenset[int]
    # Whether it is made only under a condition, and so may have to test its address.
    is_guarded: bool

    def stride(self, axis: int) -> float | None:
        """None if the elements along `axis` are not evenly spaced."""
        return None if axis in self.offset.scattered else self.offset.steps.get(axis, 0)

    def distinct(self, sizes: Mapping[int, int]) -> float:
        """How many elements it reads as these axes run over these many values."""
        count = math.prod(size for axis, size in sizes.items() if axis in self.axes)
        box = 1.0
        for index in self.indices:
            if index.is_opaque and not index.scattered.isdisjoint(sizes):
                return count
            moves = [abs(step) * (sizes.get(axis, 1) - 1) for axis, step in index.steps.items()]
            box *= 1 + sum(moves) + (index.high - index.low)
        return min(count, box)


def access_of(
    load: Load, strides: Sequence[int], positions: Mapping[Var, int], facts: Facts, is_guarded: bool
) -> Access:
    assert isinstance(load.source, Tensor)
    forms = [Linear.of(each) for each in load.indices]
    flat = Linear.total(form * stride for form, stride in zip(forms, strides, strict=True))
    indices = tuple(index_of(form, positions) for form in forms)
    axes = frozenset[int]().union(*(each.axes for each in indices))
    # The quotients and remainders of a reshape add up to a plain offset again.
    return Access(
        load.source, indices, index_of(recombine(flat, facts), positions), axes, is_guarded
    )
