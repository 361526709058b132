"""Solve a load's indices for its reader's loops, so that its adjoint is a gather."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from treadle.arith.facts import Facts, inequalities, is_index_comparison, negation
from treadle.arith.linear import Linear, factors, product
from treadle.arith.simplify import divide, linear, simplify
from treadle.autodiff.loops import Loops, bound_of, facts_in, is_size
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import FALSE, TRUE, ZERO, Binary, Expr, IntImm, Op, Select, Var
from treadle.ir.ops import conjuncts
from treadle.ir.walk import post_order, substitution

# A clamp has three pieces, so this covers the clamps of two dimensions.
_MOST_PIECES = 9


class UnsolvableError(Exception):
    """The caller falls back on a scatter."""


@dataclass
class Read:
    """In each iteration of `loops` in which the guards hold, `value` goes to `indices`."""

    loops: Loops
    indices: list[Expr]
    value: Expr
    # The formula's own conditions, in the order in which they may be evaluated.
    guards: list[Expr]
    # That the solved loops are within their ranges. These come before the guards.
    ranges: list[Expr] = field(default_factory=list)

    def mapped(self, change: Callable[[Expr], Expr]) -> "Read":
        loops = {var: change(extent) for var, extent in self.loops.items()}
        guards, ranges = ([*map(change, each)] for each in (self.guards, self.ranges))
        return Read(loops, [*map(change, self.indices)], change(self.value), guards, ranges)

    def with_loop(self, var: Var, value: Expr, new: Loops) -> "Read":
        """The loop's variable gets a value, and `new` takes the loop's place."""
        pairs = (new.items() if own is var else [(own, e)] for own, e in self.loops.items())
        loops = dict(pair for each in pairs for pair in each)
        return replace(self, loops=loops).mapped(substitution({var: value}))

    def simplified(self, outer: Loops, assumes_guards: bool = True) -> "Read | None":
        """None if the guards never hold."""
        facts, kept = facts_in(outer | self.loops), ([], [])  # type: ignore[var-annotated]
        plain = facts
        for own, tests in zip(kept, (self.ranges, self.guards), strict=True):
            for test in (part for each in tests for part in conjuncts(each)):
                if (test := simplify(test, facts)) is FALSE:
                    return None
                own += [each for each in conjuncts(test) if each is not TRUE]
                facts = facts.assuming(test)
        facts = facts if assumes_guards else plain
        loops = {var: simplify(each, facts_in(outer)) for var, each in self.loops.items()}
        indices = [simplify(each, facts) for each in self.indices]
        return Read(loops, indices, simplify(self.value, facts), kept[1], kept[0])


def _below(a: Linear, b: Linear) -> Expr:
    return Binary(Op.LT, a.expr(), b.expr())


def _is_zero(form: Linear) -> Expr:
    return Binary(Op.EQ, form.expr(), ZERO)


def pieces(read: Read, outer: Loops) -> list[Read]:
    """The read, split at each clamp or choice in its indices, and with its loops narrowed."""
    found = []
    # A tensor that is read is not empty.
    facts = facts_in(outer | read.loops, is_entered=True)
    read = replace(read, indices=[simplify(each, facts) for each in read.indices])
    for each in _pieces(read, facts):
        found.append(each)
        if len(found) > _MOST_PIECES:
            return [e for e in [read.simplified({})] if e]
    return [e for e in map(_narrowed, found) if e]


def _pieces(given: Read, facts: Facts) -> Iterator[Read]:
    if (read := given.simplified({})) is None:
        return
    for node in post_order(read.indices):
        if node.dtype is not INDEX or node.has_loads or is_size(node, read.loops):
            continue
        match node:
            case Binary(Op.MIN, yes, no):
                test: Expr = Binary(Op.LE, yes, no)
            case Binary(Op.MAX, yes, no):
                test = Binary(Op.GE, yes, no)
            case Select(test, yes, no) if is_index_comparison(test):
                pass
            case _:
                continue
        for guard, arm in (test, yes), (negation(test), no):
            chosen: dict[Expr, Expr] = {node: arm}
            piece = read.mapped(substitution(chosen))
            piece.indices = [simplify(each, facts) for each in piece.indices]
            yield from _pieces(replace(piece, guards=[*piece.guards, guard]), facts)
        return
    yield read


def _narrowed(read: Read) -> Read | None:
    """Without the iterations at either end of a loop that the guards rule out.

    A loop is narrowed only to a constant length, which is cheap to solve for and to verify.
    """
    for var in list(read.loops):
        if not is_size(read.loops[var], read.loops):
            continue
        extent = Linear.of(read.loops[var])
        lows, highs = [Linear.of(0)], [extent]
        for form in (each for guard in read.guards for each in inequalities(guard)):
            scale, rest = form.terms.get(var, 0), form.without(var)
            if abs(scale) == 1 and (most := bound_of(rest, read.loops, True)) is not None:
                (lows if scale > 0 else highs).append(-most if scale > 0 else most + 1)
        spans = [(low, high - low) for low in lows for high in highs if not (high - low).terms]
        if not spans:
            continue
        low, count = min(spans, key=lambda span: span[1].constant)
        if count.constant <= 0:
            return None
        if count.constant == 1 or count.expr() is not extent.expr():
            loops = {var: count.expr()} if count.constant > 1 else {}
            value = low + Linear.of(var if loops else 0)
            read = read.with_loop(var, value.expr(), loops)
            read.ranges[:0] = [_below(Linear.of(-1), value), _below(value, extent)]
    return read.simplified({})


class _Solver:
    """Each index of `read` is a difference that must be zero."""

    def __init__(self, read: Read, outer: Loops) -> None:
        self.read, self._outer = read, outer
        # A divisor or a stride that is the extent of a loop is positive.
        self._facts = facts_in(outer | read.loops, is_entered=True)

    def _is_constant(self, expr: Expr) -> bool:
        return is_size(expr, self._outer | self.read.loops)

    def _is_positive(self, form: Linear) -> bool:
        return self._is_constant(form.expr()) and self._facts.proves(form - 1)

    def _coefficients(self, difference: Expr) -> tuple[dict[Var, Linear], Linear]:
        """Of each loop's variable, and what their sum must equal."""
        form, found = linear(difference, facts_in(self._outer)), dict[Var, Linear]()
        for atom, scale in form.terms.items():
            if not atom.variables.isdisjoint(self.read.loops):
                moving = [each for each in factors(atom) if not self._is_constant(each)]
                if len(moving) > 1 or not isinstance(var := moving[0], Var):
                    raise UnsolvableError
                rest = product(each for each in factors(atom) if each is not var)
                found[var] = found.get(var, Linear.of(0)) + rest * scale
                form = form.without(atom)
        return found, -form

    def name_divisions(self) -> None:
        """Give each quotient and remainder a loop, and an equation that ties them together."""
        for node in post_order(self.read.indices):
            is_division = isinstance(node, Binary) and node.op in (Op.FLOORDIV, Op.FLOORMOD)
            if not is_division or node.variables.isdisjoint(self.read.loops):
                continue
            a, b = map(Linear.of, node.operands)
            low, high = (bound_of(a, self.read.loops, upper) for upper in (False, True))
            if low is None or high is None or not self._is_positive(b):
                raise UnsolvableError
            first, last = (divide(each, b, self._facts)[0] for each in (low, high))
            whole, rest = Var("q", INDEX), Var("r", INDEX)
            quotient = first + Linear.of(whole)
            names: dict[Expr, Expr] = {
                Binary(Op.FLOORDIV, *node.operands): quotient.expr(),
                Binary(Op.FLOORMOD, *node.operands): rest,
            }
            self.read.loops |= {whole: (last - first + 1).expr(), rest: b.expr()}
            tie = a - quotient * b - Linear.of(rest)
            self.read.indices = [*map(substitution(names), self.read.indices), tie.expr()]
            self.name_divisions()
            return

    def solve(self) -> None:
        while indices := self.read.indices:
            systems = [self._coefficients(each) for each in indices]
            at = min(range(len(indices)), key=lambda at: len(systems[at][0]))
            del indices[at]
            coefficients, total = systems[at]
            if not coefficients:
                self.read.ranges.append(_is_zero(total))
            elif not self._leading_digit(coefficients, total):
                self._window(coefficients, total)

    def _assign(self, var: Var, value: Linear, new: Loops | None = None) -> None:
        bounds = [_below(Linear.of(-1), value), _below(value, Linear.of(self.read.loops[var]))]
        # An extent from data may be loaded only once the loops around it are in range.
        late = [e for e in self.read.ranges if e.has_loads]
        self.read.ranges = [*(e for e in self.read.ranges if not e.has_loads), *bounds, *late]
        self.read = self.read.with_loop(var, value.expr(), new or {})

    def _leading_digit(self, coefficients: dict[Var, Linear], total: Linear) -> bool:
        """Solve for a variable whose step is more than all the others can add up to."""
        signs = {var: 1 if self._is_positive(e) else -1 for var, e in coefficients.items()}
        steps = {var: each * signs[var] for var, each in coefficients.items()}
        if not all(map(self._is_positive, steps.values())):
            raise UnsolvableError
        for var, step in steps.items():
            others = {e: self.read.loops[e] for e in steps if e is not var}
            if not all(map(self._is_constant, others.values())):
                continue
            spans = {e: steps[e] * (Linear.of(extent) - 1) for e, extent in others.items()}
            if self._facts.proves(step - 1 - Linear.total(spans.values())):
                lift = Linear.total(span for e, span in spans.items() if signs[e] < 0)
                digit, rest = divide(total + lift, step, facts_in(self._outer))
                lower = Linear.total(coefficients[e] * Linear.of(e) for e in others)
                self.read.indices.append((lower + lift - rest).expr())
                self._assign(var, digit * signs[var])
                return True
        return False

    def _window(self, coefficients: dict[Var, Linear], total: Linear) -> None:
        """Solve for the longest loop. The others remain, to be summed over."""
        loops, facts = self.read.loops, facts_in(self._outer)
        needed = {var for extent in loops.values() for var in extent.variables}
        steps = {v: e.constant for v, e in coefficients.items() if not e.terms and v not in needed}
        if not steps:
            raise UnsolvableError

        def length(var: Var) -> tuple[float, int]:
            extent = loops[var]
            return extent.value if isinstance(extent, IntImm) else math.inf, -abs(steps[var])

        var = max(steps, key=length)
        step, others = abs(steps[var]), [e for e in steps if e is not var]
        rest = total - Linear.total(
            c * Linear.of(e) for e, c in coefficients.items() if e is not var
        )
        tap = min(others, key=lambda e: math.gcd(steps[e], step), default=None)
        if tap is not None and (period := step // (common := math.gcd(steps[tap], step))) > 1:
            # Only the taps of one phase reach this element.
            known = divide(rest + Linear.of(tap) * steps[tap], Linear.of(common), facts)[0]
            inverse = pow(steps[tap] // common, -1, period)
            whole, phase = divide(known * inverse, Linear.of(period), facts)
            count = divide(Linear.of(loops[tap]) + period - 1, Linear.of(period), facts)[0]
            value = phase + Linear.of(later := Var(tap.name, INDEX)) * period
            self._assign(tap, value, {later: count.expr()})
            # Without the remainder, what is left is plainly a multiple of the step.
            rest = (
                rest.without(tap) - (value - phase + known * inverse - whole * period) * steps[tap]
            )
        quotient, remainder = divide(rest, Linear.of(step), facts)
        self.read.ranges.append(_is_zero(remainder))
        self._assign(var, quotient * (steps[var] // step))


def solved(read: Read, targets: Sequence[Var | None], outer: Loops) -> Read:
    """The read of the element at `targets`, which are variables of `outer`.

    The result has the loops that remain, and the indices whose target is None.
    """
    pairs = list(zip(read.indices, targets, strict=True))
    differences = [(Linear.of(e) - Linear.of(var)).expr() for e, var in pairs if var is not None]
    solver = _Solver(replace(read, loops=dict(read.loops), indices=differences), outer)
    solver.read.ranges = list(read.ranges)
    # The other indices ride along as guards, so that they get the same substitutions.
    solver.read.guards = [*read.guards, *(e for e, var in pairs if var is None)]
    solver.name_divisions()
    solver.solve()
    count, result = len(read.guards), solver.read
    return replace(result, indices=result.guards[count:], guards=result.guards[:count])
