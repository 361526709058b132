"""Lift the reductions that are nested in a formula into stages of their own.

A lifted stage has one dimension for each enclosing axis that its reduction uses.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear
from treadle.ir.dtypes import INDEX
from treadle.ir.equality import varies
from treadle.ir.expr import TRUE, Cast, Expr, Indexable, Load, Select, Var
from treadle.ir.ops import cast, conjunction, conjuncts, const, invert, max_value
from treadle.ir.walk import deep_recursion, evaluated_operands, loads, substitution
from treadle.tensor.axis import AxisKind, AxisVar, IterVar, Range
from treadle.tensor.reduction import Reduce

# The tag of a stage with a dimension whose range comes from data. It cannot be stored whole, so by
# default it is computed inside its reader.
RAGGED = "ragged"

# Makes a stage from its name, axes, body and tag, and gives its outputs.
Declare = Callable[[str, Sequence[IterVar], Sequence[Expr], str], Sequence[Indexable]]
# The enclosing axes, outermost first.
_Scope = tuple[tuple[IterVar, Range], ...]
# The conditions under which an operand is evaluated, in order.
_Guards = tuple[Expr, ...]


def is_one_reduction(body: Sequence[Expr]) -> bool:
    """Whether each expression is an output of the same reduction."""
    whole = body[0].outputs() if isinstance(body[0], Reduce) else ()
    return all(any(each is output for output in whole) for each in body)


def lift_reductions(
    name: str, axes: Sequence[IterVar], body: Sequence[Expr], declare: Declare
) -> list[Expr]:
    """`body`, which then has no reduction but one that is the whole of it."""
    is_whole = is_one_reduction(body)
    if not any(each.has_reductions for each in (body[0].operands if is_whole else body)):
        return list(body)
    lifter, scope = _Lifter(name, declare), tuple((e, e.dom) for e in axes if e.dom)
    with deep_recursion():
        if not is_whole:
            return [lifter.expression(each, scope, ()) for each in body]
        outputs = [each for each in body if isinstance(each, Reduce)]
        lifted = lifter.inside(outputs[0], scope, ()).outputs()
    return [lifted[each.value_index] for each in outputs]


class _Loops:
    """The enclosing axes as loops from zero, for bounds and proofs."""

    def __init__(self, scope: _Scope) -> None:
        self._values: dict[Expr, Expr] = {}
        self.facts, self._extents = Facts(), dict[Var, Expr]()
        for axis, span in scope:
            var, first, extent = Var(axis.name, INDEX), self.form(span.min), self.form(span.extent)
            self._values[Cast(INDEX, axis.var)] = (first + Linear.of(var)).expr()
            self._values[axis.var] = cast(self._values[Cast(INDEX, axis.var)], axis.dtype)
            self._extents[var] = extent.expr()
            self.facts = self.facts.within(var, extent.expr(), is_entered=False)

    def form(self, index: Expr) -> Linear:
        return linear(substitution(self._values)(to_index(index)), self.facts)

    def hull(self, axis: IterVar, span: Range) -> Range | None:
        """A range of sizes alone that holds every value of `axis`."""
        if not (varies(span.min) or varies(span.extent)):
            return span
        if span.min.has_loads or span.extent.has_loads:
            return None
        form = self.form(axis.var)
        low, high = (extreme(form, self._extents, self.facts, upper) for upper in (False, True))
        if low is None or high is None or low.expr().has_loads or high.expr().has_loads:
            return None
        return Range(cast(low.expr(), axis.dtype), cast((high - low + 1).expr(), axis.dtype))

    def is_within(self, index: Expr, size: Expr) -> bool:
        position, count = self.form(index), self.form(size)
        return self.facts.proves(position) and self.facts.proves(count - 1 - position)


def _axis_variables(exprs: Sequence[Expr]) -> set[Var]:
    return {var for each in exprs for var in each.variables if isinstance(var, AxisVar)}


def _related(guards: _Guards, used: set[Var]) -> _Guards:
    """The guards that share an axis with `used`, or with each other, and those that have none."""
    axes = [_axis_variables([each]) for each in guards]
    for _ in guards:
        used = used.union(*[each for each in axes if each & used])
    return tuple(guard for guard, own in zip(guards, axes, strict=True) if own <= used)


def _may_need(guards: _Guards, reduction: Reduce, scope: _Scope) -> bool:
    """Whether the reduction might go out of bounds, or call foreign code, where a guard fails."""
    own = tuple(zip(reduction.axis, reduction.ranges, strict=True))
    loops, tested = _Loops(scope + own), {var for each in guards for var in each.variables}
    limits: dict[Var, frozenset[Var]] = {
        axis.var: span.min.variables | span.extent.variables for axis, span in own
    }
    for load in loads([reduction]):
        for index, size in zip(load.indices, load.source.shape, strict=False):
            involved = size.variables.union(
                index.variables, *[limits.get(e, ()) for e in index.variables]
            )
            if (index.has_loads or involved & tested) and not loops.is_within(index, size):
                return True
    return reduction.has_calls


def _guarded(reduction: Reduce, guards: _Guards) -> Reduce:
    """The reduction, with nothing evaluated where a guard fails."""
    test, bounds = conjunction(guards), 2 * len(reduction.axis)
    operands = list(reduction.operands)
    for at in (*range(bounds), *range(bounds + len(reduction.source), len(operands) - 1)):
        if operands[at].has_loads:
            operands[at] = Select(test, operands[at], const(0, operands[at].dtype))
    return reduction.with_operands([*operands[:-1], conjunction([*guards, reduction.condition])])


class _Lifted(NamedTuple):
    guards: _Guards
    outputs: list[Expr]


class _Lifter:
    def __init__(self, name: str, declare: Declare) -> None:
        self._name, self._declare = name, declare
        self._done: dict[tuple[int, ...], Expr] = {}
        self._stages: dict[tuple[int, ...], list[_Lifted]] = {}
        # The reduction whose operands are being rewritten.
        self._reader = 0

    def expression(self, node: Expr, scope: _Scope, guards: _Guards) -> Expr:
        if not node.has_reductions:
            return node
        key = node.serial, self._reader, len(scope), *(each.serial for each in guards)
        if key not in self._done and isinstance(node, Reduce):
            self._done[key] = self._load(self.inside(node, scope, guards), scope, guards)
        elif key not in self._done:
            operands: list[Expr] = []
            for operand, needs in evaluated_operands(node):
                test = TRUE if needs is None else operands[0] if needs[1] else invert(operands[0])
                operands.append(self.expression(operand, scope, (*guards, *conjuncts(test))))
            self._done[key] = node.with_operands(operands)
        return self._done[key]

    def inside(self, node: Reduce, scope: _Scope, guards: _Guards) -> Reduce:
        """The reduction, with those in its operands lifted."""
        outer, self._reader = self._reader, node.outputs()[0].serial
        init = [self.expression(each, scope, guards) for each in node.init]
        bounds: list[Expr] = []
        for axis, span in zip(node.axis, node.ranges, strict=True):
            bounds += [self.expression(each, scope, guards) for each in (span.min, span.extent)]
            # An axis may be used again inside a reduction over it.
            guards = tuple(each for each in guards if axis.var not in each.variables)
            scope = (*[each for each in scope if each[0] is not axis], (axis, Range(*bounds[-2:])))
        condition = self.expression(node.condition, scope, guards)
        guards = (*guards, *conjuncts(condition))
        source = [self.expression(each, scope, guards) for each in node.source]
        self._reader = outer
        return node.with_operands([*bounds, *source, *init, condition])

    def _load(self, node: Reduce, scope: _Scope, guards: _Guards) -> Expr:
        own = {axis.var for axis in node.axis}
        used, loops = _axis_variables([node]) - own, _Loops(scope)
        hulls: dict[Var, Range | None] = {axis.var: loops.hull(axis, span) for axis, span in scope}
        # A stage covers the hull of a triangular range, so the range itself becomes a guard.
        ranges = [
            test
            for axis, span in scope
            if axis.var in used and hulls[axis.var] is not span
            for test in (span.min <= axis, axis < span.min + span.extent)
        ]
        guards = _related(tuple(e for e in (*ranges, *guards) if own.isdisjoint(e.variables)), used)
        is_ragged = any(hulls.get(var, True) is None for var in used | _axis_variables(guards))
        wide = tuple((axis, hulls[axis.var] or span) for axis, span in scope)
        if is_ragged:
            # It is computed only inside the loops of its reader.
            guards = tuple(each for each in guards if all(each is not test for test in ranges))
        if guards and not _may_need(guards, node, scope if is_ragged else wide):
            guards = ()
        first = node.outputs()[0]
        made = self._stages.setdefault((first.serial, self._reader * is_ragged), [])
        tests = {each.serial for each in guards}
        lifted = next((e for e in made if all(g.serial in tests for g in e.guards)), None)
        if lifted is None:
            guarded = _guarded(first, guards) if guards else first
            made.append(lifted := _Lifted(guards, self._stage(guarded, scope, hulls)))
        return lifted.outputs[node.value_index]

    def _stage(self, node: Reduce, scope: _Scope, hulls: dict[Var, Range | None]) -> list[Expr]:
        """Declare the stage, and give the loads that stand for its outputs."""
        used = _axis_variables([node]) - {axis.var for axis in node.axis}
        for axis, span in reversed(scope):
            if axis.var in used and hulls[axis.var] is None:
                used |= _axis_variables([span.min])
        axes, indices, tag = [], [], ""
        values: dict[Var, Expr] = {}
        for axis, span in scope:
            if axis.var in used:
                hull = hulls[axis.var]
                start, count = (hull or span).min, hull.extent if hull else max_value(axis.dtype)
                tag = tag if hull else RAGGED
                axes.append(
                    IterVar(
                        axis.name, AxisKind.SPATIAL, Range(const(0, axis.dtype), count), axis.dtype
                    )
                )
                indices.append(axis.var - start)
                values[axis.var] = substitution(values)(start) + axes[-1].var
        body = substitution(values)(node)
        assert isinstance(body, Reduce)
        outputs = self._declare(f"{self._name}.{node.combiner.name}", axes, body.outputs(), tag)
        return [Load(each, indices) for each in outputs]
