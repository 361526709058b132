"""Formulas over loops that count from zero, and the stages that are made from them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, ZERO, Expr, IntImm, Load, Select, Var
from treadle.ir.ops import conjunction, const
from treadle.ir.walk import load_rewriter, substitution
from treadle.tensor.axis import AxisKind, IterVar, Range, axis_over, counting_dtype
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.nesting import RAGGED, lift_reductions
from treadle.tensor.operation import ComputeOp, Tensor
from treadle.tensor.reduction import Combiner, Reduce, sum_reducer

# Each index variable with its extent, outermost first. An extent may use the variables before it.
Loops = dict[Var, Expr]


class Opened(NamedTuple):
    """An operation's loops, and the value of each of its axes in them."""

    spatial: Loops
    reducing: Loops
    values: dict[IterVar, Expr]


def size_of(size: Expr) -> Expr:
    return linear(to_index(size), Facts()).expr()


def loops_over(shape: Sequence[Expr], names: Iterable[str] = ()) -> Loops:
    given = [*names, *(f"i{at}" for at in range(len(shape)))]
    return {Var(name, INDEX): size_of(size) for name, size in zip(given, shape, strict=False)}


def opened(op: ComputeOp, indices: Sequence[Expr] = ()) -> Opened:
    """With `indices`, only the loops of that element."""
    made = Opened({}, {}, dict(zip(op.axis, indices, strict=False)))
    for axis, span in list(root_ranges(op).items())[len(indices) :]:
        bind, var = axis_binding(made.values), Var(axis.name, INDEX)
        (made.reducing if axis.reduces else made.spatial)[var] = bind(span.extent)
        made.values[axis] = (Linear.of(bind(span.min)) + Linear.of(var)).expr()
    return made


def facts_in(loops: Loops, is_entered: bool = False) -> Facts:
    facts = Facts()
    for var, extent in loops.items():
        facts = facts.within(var, extent, is_entered)
    return facts


def is_size(expr: Expr, loops: Loops) -> bool:
    """Whether it has one value throughout the loops, which is known at the call."""
    return not expr.has_loads and expr.variables.isdisjoint(loops)


def bound_of(form: Linear, loops: Loops, upper: bool) -> Linear | None:
    """The least or the greatest value in the loops, as a formula of sizes."""
    found = extreme(form, loops, facts_in(loops), upper)
    return found if found is not None and is_size(found.expr(), loops) else None


def where(guard: Expr, value: Expr) -> Expr:
    return value if guard is TRUE else Select(guard, value, const(0, value.dtype))


def _declared(extent: Expr) -> Expr:
    return const(max(extent.value, 0)) if isinstance(extent, IntImm) else extent


def axes_for(loops: Loops, kind: AxisKind, known: Mapping[Var, Expr]) -> dict[Var, IterVar]:
    """`known` has the values of the outer variables that the extents use."""
    axes, values = {}, dict(known)
    for var, extent in loops.items():
        span = Range(ZERO, substitution(values)(extent))
        axes[var] = IterVar(var.name, kind, span, counting_dtype(_declared(extent)))
        values[var] = position_of(axes[var])
    return axes


def positions(axes: Mapping[Var, IterVar]) -> dict[Var, Expr]:
    return {var: position_of(axis) for var, axis in axes.items()}


def reduction(loops: Loops, term: Any, guards: Sequence[Expr], reducer: Any = sum_reducer) -> Any:
    axes = axes_for(loops, AxisKind.REDUCE, {})
    bind = substitution(positions(axes))
    terms = tuple(map(bind, term)) if isinstance(term, list) else bind(term)
    return reducer(terms, axis=[*axes.values()], where=bind(conjunction(guards)))


def spatial_axes(loops: Loops, shape: Sequence[Expr] | None) -> dict[Var, IterVar]:
    sizes = map(_declared, loops.values()) if shape is None else shape
    pairs = zip(loops, sizes, strict=True)
    return {var: axis_over(var.name, AxisKind.SPATIAL, size) for var, size in pairs}


def tensor_of(load: Load) -> Tensor:
    assert isinstance(load.source, Tensor)
    return load.source


class Fold(NamedTuple):
    """A reduction over loops."""

    combiner: Combiner
    loops: Loops
    terms: list[Expr]
    init: list[Expr]
    condition: Expr

    @classmethod
    def of(cls, reduction: Reduce, loops: Loops, values: Mapping[IterVar, Expr]) -> "Fold":
        bind = axis_binding(values)
        terms, init = ([*map(bind, each)] for each in (reduction.source, reduction.init))
        return cls(reduction.combiner, loops, terms, init, bind(reduction.condition))

    @classmethod
    def behind(cls, load: Load) -> "Fold":
        """The reduction that gives this element of a stage."""
        op = tensor_of(load).op
        assert isinstance(op, ComputeOp)
        (_, loops, values), reduction = opened(op, load.indices), indexed(op).reduction
        assert reduction is not None
        return cls.of(reduction, loops, values)

    def results(self) -> tuple[Reduce, ...]:
        """With axes of its own, so that it can be nested anywhere."""
        axes = axes_for(self.loops, AxisKind.REDUCE, {})
        bind, own = substitution(positions(axes)), [*axes.values()]
        ranges, terms = [each.dom for each in own if each.dom], [*map(bind, self.terms)]
        return Reduce(self.combiner, own, ranges, terms, self.init, bind(self.condition)).outputs()


def is_ragged(load: Load) -> bool:
    return isinstance(load.source, Tensor) and load.source.op.tag == RAGGED


def renested(exprs: Iterable[Expr]) -> list[Expr]:
    """With each ragged stage as a nested reduction again, since it can have only one reader."""
    made: dict[tuple[object, ...], list[Expr]] = {}

    def change(load: Load) -> Expr:
        if not is_ragged(load):
            return load
        assert isinstance(load.source, Tensor)
        if (key := (load.source.op, *(each.serial for each in load.indices))) not in made:
            made[key] = renested(Fold.behind(load).results())
        return made[key][load.source.value_index]

    return [*map(load_rewriter(change), exprs)]


def _declare(name: str, axes: Sequence[IterVar], body: Sequence[Expr], tag: str) -> Any:
    # The loads of lifted reductions are indexed in the axes' own dtypes.
    typed = load_rewriter(lambda load: Load(load.source, [*map(to_index, load.indices)]))
    return ComputeOp(name, axes, [*map(typed, body)], tag, has_typed_indices=True).outputs


def stages(
    name: str, loops: Loops, body: Sequence[Expr], shape: Sequence[Expr] | None = None
) -> tuple[Tensor, ...]:
    """`shape` gives the extents as the user wrote them, for a tensor that the user gets."""
    axes = spatial_axes(loops, shape)
    bound, own = renested(map(substitution(positions(axes)), body)), [*axes.values()]
    made: tuple[Tensor, ...] = _declare(name, own, lift_reductions(name, own, bound, _declare), "")
    return made


def stage(name: str, loops: Loops, body: Expr, shape: Sequence[Expr] | None = None) -> Tensor:
    return stages(name, loops, [body], shape)[0]
