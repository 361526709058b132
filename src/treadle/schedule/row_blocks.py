"""The rewrite behind `cache_rows`: private copies of some stages, for one block of rows at a time.

In a copy, the dimension of the rows counts blocks, and a new last one counts the rows of a block.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from treadle.arith.facts import Facts
from treadle.arith.indexing import to_index
from treadle.arith.intervals import extreme
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, divide, linear, maximum, minimum, simplify
from treadle.errors import ScheduleError
from treadle.ir.dtypes import FLOAT32, INDEX
from treadle.ir.expr import TRUE, ZERO, Binary, Call, Cast, Expr, Load, Op, Select, Var
from treadle.ir.ops import cast, conjunction, const, fold
from treadle.ir.walk import load_rewriter, loads, post_order
from treadle.schedule.gathering import gather
from treadle.schedule.masks import Skip, skipped_terms, vanishing
from treadle.schedule.softmax import divided_last, online, weighted_by_softmax
from treadle.tensor.axis import AxisKind, AxisVar, IterVar, Range, axis_over, new_axis
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Tensor
from treadle.tensor.reduction import Reduce, max_reducer

# Sums and products of a few numbers below this do not overflow float32.
_FINITE = 2.0**30


def row_dimension(load: Load, row: IterVar) -> int | None:
    """The dimension that `load` indexes by `row` alone, if it is as long and no other uses it."""
    using = [at for at, index in enumerate(load.indices) if row.var in index.variables]
    if len(using) != 1 or row.dom is None or not isinstance(load.source, Tensor):
        return None
    is_plain = simplify(load.indices[using[0]], Facts()) is position_of(row)
    sizes = (linear(to_index(e), Facts()) for e in (load.source.shape[using[0]], row.dom.extent))
    return using[0] if is_plain and len({each.expr() for each in sizes}) == 1 else None


def _op(name: str, axes: Sequence[IterVar], body: Sequence[Expr], like: Operation) -> ComputeOp:
    return ComputeOp(name, axes, body, source=like.source, has_typed_indices=True)


@dataclass
class Blocked:
    # Producers first: the tests for finite values, the copies, and what gathers several results.
    tests: list[ComputeOp] = field(default_factory=list)
    copies: list[ComputeOp] = field(default_factory=list)
    gathered: ComputeOp | None = None
    # The new formula of each result.
    results: list[ComputeOp] = field(default_factory=list)


class _Blocker:
    def __init__(
        self, formulas: dict[Operation, ComputeOp], factor: int, known: dict[Operation, Skip | None]
    ) -> None:
        self._formulas, self._factor, self._known = formulas, factor, known
        self._copies: dict[tuple[object, int], ComputeOp] = {}
        # Positive if a skip's assumption fails.
        self._fails: Expr = ZERO
        self._finite: dict[Expr, dict[IterVar, Range]] = {}
        self._skips: dict[tuple[Operation, int], Skip | None] = {}

    def find_skips(self, op: Operation, dimension: int) -> None:
        if (op, dimension) in self._skips:
            return
        own = self._formulas[op]
        self._skips[op, dimension] = skip = self._known.get(op) or self._skip(
            own, own.axis[dimension]
        )
        for each in skip.finite if skip else ():
            assert skip is not None
            self._finite[each] = root_ranges(own) | skip.ranges
        for load in loads(own.body):
            at = row_dimension(load, own.axis[dimension])
            if at is not None and (source := load.source.op) in self._formulas:  # type: ignore[attr-defined]
                self.find_skips(source, at)

    def _skip(self, op: ComputeOp, row: IterVar) -> Skip | None:
        reduction = op.reduction
        if reduction is None or not _is_simple(reduction) or reduction.init:
            return None
        ranges, term = root_ranges(op), _selected(reduction, [])
        is_ragged = any(_varies(e.min) or _varies(e.extent) for e in ranges.values())
        for axis in () if is_ragged else reduction.axis:
            if (
                skip := skipped_terms(term, axis, row, self._formulas, ranges[axis].min is ZERO)
            ) is None:
                continue
            others = {each.var for each in reduction.axis if each is not axis}
            skip.forms = [each for each in skip.forms if others.isdisjoint(each.variables)]
            is_counted = bool(reduction.combiner.plain_sums) and vanishing(skip.term) is None
            if skip.forms and not (others and (is_counted or others & skip.term.variables)):
                return skip
        return None

    def tests(self, like: ComputeOp) -> list[ComputeOp]:
        """One pass over each shape of what must be finite, and then their verdict."""
        groups: dict[tuple[Expr, ...], tuple[list[IterVar], dict[Expr, None]]] = {}
        for expr, ranges in self._finite.items():
            by_var = {axis.var: axis for axis in ranges}
            indices = [*(e for load in loads([expr]) for e in load.indices), expr]
            order = [e for index in indices for e in post_order([index]) if e in by_var]
            used = [by_var[var] for var in dict.fromkeys(order)]  # type: ignore[index]
            shape = tuple(ranges[each].extent for each in used)
            fresh = [new_axis(e.name, AxisKind.REDUCE, n) for e, n in zip(used, shape, strict=True)]
            axes, terms = groups.setdefault(shape, (fresh, {}))
            places = zip(used, axes, strict=True)
            bind = axis_binding({e: fold(Op.ADD, ranges[e].min, position_of(a)) for e, a in places})
            value = cast(bind(expr), FLOAT32) if expr.dtype.bytes < 4 else bind(expr)
            is_small = Binary(Op.LT, Call(value.dtype, "abs", [value]), const(_FINITE, value.dtype))
            terms[Select(is_small, const(0), const(1))] = None
        found, verdicts = [], list[Expr]()
        for shape, (axes, terms) in groups.items():
            body = functools.reduce(functools.partial(Binary, Op.MAX), terms)
            if axes:
                spans, combiner = [Range(ZERO, e) for e in shape], max_reducer(body, axes).combiner
                reduction = Reduce(combiner, axes, spans, [body])
                found.append(_op(f"{like.name}.infinite", [], [reduction], like))
            verdicts.append(Load(found[-1].output(0), []) if axes else body)
        if len(verdicts) > 1 or len(verdicts) > len(found):
            verdict = functools.reduce(functools.partial(Binary, Op.MAX), verdicts)
            found.append(_op(f"{like.name}.any_infinite", [], [verdict], like))
        if found:
            self._fails = Cast(INDEX, Load(found[-1].output(0), []))
        return found

    def copy(self, tensor: Tensor, dimension: int) -> Tensor:
        op = self._formulas.get(tensor.op)
        if (key := (tensor.op if op else tensor, dimension)) not in self._copies:
            skip = self._skips.get((tensor.op, dimension))
            self._copies[key] = self._copied(op or _identity(tensor), dimension, skip, bool(op))
        return self._copies[key].output(tensor.value_index if op else 0)

    @property
    def copies(self) -> list[ComputeOp]:
        return list(self._copies.values())

    def _copied(self, op: ComputeOp, dimension: int, skip: Skip | None, packs: bool) -> ComputeOp:
        row, ranges = op.axis[dimension], root_ranges(op)
        count = Linear.of(ranges[row].extent)
        axes = [IterVar(e.name, e.kind, e.dom, e.dtype) for e in op.axis]
        blocks = ceil_divide(count, Linear.of(self._factor), Facts()).expr()
        axes[dimension] = new_axis(f"{row.name}.block", AxisKind.SPATIAL, blocks)
        lane = new_axis(f"{row.name}.lane", AxisKind.SPATIAL, const(self._factor))
        first = Linear.of(position_of(axes[dimension])) * self._factor
        position = first + Linear.of(position_of(lane))
        if count.terms or count.constant % self._factor:
            position = Linear.of(Binary(Op.MIN, position.expr(), (count - 1).expr()))

        def blocked(load: Load) -> Expr:
            if not packs or (at := row_dimension(load, row)) is None:
                return load
            assert isinstance(load.source, Tensor)
            indices = [*load.indices[:at], position_of(axes[dimension]), *load.indices[at + 1 :]]
            return Load(self.copy(load.source, at), [*indices, position_of(lane)])

        values = {old: position_of(new) for old, new in zip(op.axis, axes, strict=True)}
        bind, redirect = axis_binding(values | {row: position.expr()}), load_rewriter(blocked)
        body = op.body
        if op.reduction is not None:
            rows = _Rows(row, first, self._factor)
            body = [*_over_the_block(op.reduction, ranges, rows, skip, self._fails).outputs()]
        return _op(f"{op.name}.rows", [*axes, lane], [bind(redirect(e)) for e in body], op)


def _varies(bound: Expr) -> bool:
    return bound.has_loads or any(isinstance(var, AxisVar) for var in bound.variables)


def _untransposed(load: Load, members: Collection[Operation]) -> Expr:
    """An input that only permutes the dimensions of another is read from that one."""
    source = load.source
    while (
        isinstance(source, Tensor) and isinstance(source.op, ComputeOp) and source.op not in members
    ):
        inner = (op := indexed(source.op)).body[source.value_index]
        places = sorted(position_of(each).serial for each in op.axis)
        if not isinstance(inner, Load) or sorted(each.serial for each in inner.indices) != places:
            break
        # A slice from the start has plain indices too, but the rest may not be valid.
        if sorted(e.serial for e in inner.source.shape) != sorted(e.serial for e in op.shape):
            break
        load = Load(
            inner.source,
            [*map(axis_binding(dict(zip(op.axis, load.indices, strict=True))), inner.indices)],
        )
        source = load.source
    return load


def _identity(tensor: Tensor) -> ComputeOp:
    axes = [axis_over(f"ax{at}", AxisKind.SPATIAL, size) for at, size in enumerate(tensor.shape)]
    return _op(tensor.name, axes, [Load(tensor, [*map(position_of, axes)])], tensor.op)


def _is_simple(reduction: Reduce) -> bool:
    return reduction.combiner.is_built_in and len(reduction.source) == 1


def _selected(reduction: Reduce, conditions: Sequence[Expr]) -> Expr:
    """The term, or the identity where it is left out."""
    condition, (term,) = conjunction([*conditions, reduction.condition]), reduction.source
    identity = cast(reduction.combiner.identity[0], term.dtype)
    return term if condition is TRUE else Select(condition, term, identity)


@dataclass(frozen=True)
class _Rows:
    axis: IterVar
    first: Linear
    count: int

    def extreme(self, form: Linear, upper: bool) -> Linear | None:
        """Over the rows of a block."""
        lane, count = Var("lane", INDEX), const(self.count, INDEX)
        facts = Facts().within(lane, count)
        own = axis_binding({self.axis: (self.first + Linear.of(lane)).expr()})(form.expr())
        return extreme(linear(own, facts), {lane: count}, facts, upper)


def _over_the_block(
    reduction: Reduce, ranges: dict[IterVar, Range], rows: _Rows, skip: Skip | None, fails: Expr
) -> Reduce:
    """The reduction with ranges that are the same for all the rows of a block."""
    facts, spans, conditions = Facts(), [], []
    init = list(reduction.init)
    for axis in reduction.axis:
        span, position = ranges[axis], position_of(axis)
        begin, end = Linear.of(span.min), Linear.of(span.min) + Linear.of(span.extent)
        if rows.axis.var in begin.variables | end.variables:
            conditions += [Binary(Op.GE, position, span.min), Binary(Op.LT, position, end.expr())]
            last = Linear.of(ranges[rows.axis].extent) - 1
            clamp = axis_binding({rows.axis: Binary(Op.MIN, position_of(rows.axis), last.expr())})
            low = rows.extreme(Linear.of(clamp(begin.expr())), False)
            high = rows.extreme(Linear.of(clamp(end.expr())), True)
            if low is None or high is None:
                raise ScheduleError(
                    f"the range of {axis.name} has no bound over a block of {rows.axis.name}",
                    hint="leave its reduction out of cache_rows",
                )
            begin, end = low, high
        elif skip is not None and axis is skip.axis:
            whole = end - begin
            begin, end = _narrowed(skip, (begin, end), rows, fails, _facts_of(ranges))
            init = _skipped(
                reduction, skip.term, (whole - maximum(end - begin, Linear.of(0), facts))
            )
        spans.append(Range(begin.expr(), (end - begin).expr()))
    if _is_simple(reduction):
        return Reduce(
            reduction.combiner, reduction.axis, spans, [_selected(reduction, conditions)], init
        )
    condition = conjunction([*conditions, reduction.condition])
    return Reduce(reduction.combiner, reduction.axis, spans, reduction.source, init, condition)


def _facts_of(ranges: dict[IterVar, Range]) -> Facts:
    spatial = [(Linear.of(position_of(a)), e) for a, e in ranges.items() if not a.reduces]
    return Facts().given(e for at, span in spatial for e in (at, Linear.of(span.extent) - 1 - at))


def _narrowed(
    skip: Skip, ends: tuple[Linear, Linear], rows: _Rows, fails: Expr, facts: Facts
) -> tuple[Linear, Linear]:
    (begin, end), (low, high), position = ends, ends, position_of(skip.axis)
    for form in skip.forms:
        scale, rest = form.terms[position], rows.extreme(form.without(position), upper=True)
        if rest is None or not facts.can_evaluate(rest.expr()):
            continue
        quotient = divide(rest, Linear.of(abs(scale)), facts)[0]
        if scale > 0:
            low = maximum(low, -quotient, facts)
        else:
            high = minimum(high, quotient + 1, facts)
    if fails is ZERO:
        return low, high
    test = Binary(Op.GT, fails, ZERO)
    pairs = (begin, low), (end, high)
    first, last = (a if a is b else Linear.of(Select(test, a.expr(), b.expr())) for a, b in pairs)
    return first, last


def _skipped(reduction: Reduce, term: Expr, count: Linear) -> list[Expr]:
    """The initial value that stands for `count` terms, each of which is `term`."""
    identity = cast(reduction.combiner.identity[0], term.dtype)
    if term is identity or len(reduction.source) > 1:
        return []
    if reduction.combiner.plain_sums and vanishing(term) is None:
        term = Binary(Op.MUL, term, Cast(term.dtype, count.expr()))
    return [Select(Binary(Op.GT, count.expr(), ZERO), term, identity)]


def in_row_blocks(
    results: Sequence[tuple[Operation, int]],
    factor: int,
    formulas: dict[Operation, ComputeOp],
    tile: int | None,
) -> Blocked:
    """`formulas` has the present formula of each result, and of each producer to copy."""
    direct = load_rewriter(lambda load: _untransposed(load, formulas))
    typed = {
        key: op.with_body([*map(direct, indexed(op).body)], True) for key, op in formulas.items()
    }
    rewritten = dict(typed)
    skips: dict[Operation, Skip | None] = {}
    for key, dimension in results:
        if (found := weighted_by_softmax(typed[key], typed)) is None:
            continue
        if tile and (parts := online(found, tile, found.op.axis[dimension], typed)):
            stages, skips[parts[0][-2]] = parts
        else:
            stages = divided_last(found)
        rewritten |= {each: each for each in stages[:-1]} | {key: stages[-1]}
    blocker, made = _Blocker(rewritten, factor, skips), Blocked()
    for key, dimension in results:
        blocker.find_skips(key, dimension)
    made.tests = blocker.tests(typed[results[0][0]])

    def element(key: Operation, dimension: int, at: Sequence[Expr], output: int = 0) -> Expr:
        block, lane = divide(Linear.of(at[dimension]), Linear.of(factor), Facts())
        indices = [*at[:dimension], block.expr(), *at[dimension + 1 :], lane.expr()]
        return Load(blocker.copy(key.output(output), dimension), indices)

    if len(results) == 1:
        ((key, dimension),) = results
        places = [*map(position_of, typed[key].axis)]
        body = [element(key, dimension, places, at) for at in range(key.num_outputs)]
        made.results, made.copies = [typed[key].with_body(body)], blocker.copies
        return made

    made.gathered, made.results = gather(
        [(key, at, typed[key]) for key, at in results], typed, element
    )
    made.copies = blocker.copies
    return made
