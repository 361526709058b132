"""Find the terms of a reduction that an affine mask makes all alike, so that they can be skipped.

Under the mask, the term is folded until it no longer depends on the reduction's axis. That may take
`0 * x == 0` or `-inf + x == -inf`, which hold only for a finite x, so each such x is listed.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.arith.facts import Facts, inequalities, is_index_comparison, negation
from treadle.arith.linear import Linear
from treadle.arith.simplify import simplify
from treadle.ir.dtypes import INDEX, INT32, INT64
from treadle.ir.expr import (
    COMPARISONS,
    TRUE,
    Binary,
    Call,
    Cast,
    Expr,
    FloatImm,
    IntImm,
    Load,
    Op,
    Select,
    Var,
)
from treadle.ir.ops import cast, const, fold
from treadle.ir.walk import load_rewriter, loads, post_order, rewrite
from treadle.tensor.axis import IterVar, Range
from treadle.tensor.indexed import axis_binding, indexed, position_of, root_ranges
from treadle.tensor.operation import ComputeOp, Operation, Tensor

# These are finite wherever their operand is.
_BOUNDED_CALLS = "abs", "negative", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "ceil"
_MOST_FORMS = 16


@dataclass
class Skip:
    axis: IterVar
    # Wherever one of `forms` is negative, the term equals `term`, provided all of `finite` are so.
    term: Expr
    forms: list[Linear] = field(default_factory=list)
    finite: dict[Expr, None] = field(default_factory=dict)
    # Of the axes that `finite` uses.
    ranges: dict[IterVar, Range] = field(default_factory=dict)


class _Value(NamedTuple):
    """Unless it is exact, `expr` has 1 in place of each finite part that varies."""

    expr: Expr
    is_exact: bool
    finite: tuple[Expr, ...] = ()


def _is_constant(expr: Expr, value: float) -> bool:
    return isinstance(expr, FloatImm | IntImm) and expr.value == value


def vanishing(expr: Expr) -> frozenset[Expr] | None:
    """None unless it is zero or NaN. It is sure to be NaN if one of the result is -inf."""
    match expr:
        case FloatImm(value=0) | IntImm(value=0):
            return frozenset()
        case Call("exp", (Binary(Op.SUB, FloatImm(value=value), shift),)) if value == -math.inf:
            return frozenset({shift})
        case Call("negative", (a,)) | Binary(Op.DIV, a, _) | Cast(a) if expr.dtype.is_float:
            return vanishing(a)
        case Binary(Op.MUL, a, b):
            return first if (first := vanishing(a)) is not None else vanishing(b)
        case Select(_, a, b) if vanishing(a) is not None and vanishing(b) is not None:
            return frozenset()
        case Binary(Op.ADD | Op.SUB, a, b) if (first := vanishing(a)) is not None:
            match b:
                # The gradient of a maximum, which is not zero only in a row that is NaN anyway.
                case Select(Binary(Op.EQ, low, top), _, other) if top in first:
                    b = other if _is_constant(low, -math.inf) else b
            return None if (second := vanishing(b)) is None else first | second
    return None


class _Folder:
    def __init__(
        self, row: Var, axes: Collection[Var], formulas: dict[Operation, ComputeOp]
    ) -> None:
        """`axes` are those along which the result must not vary."""
        self._row, self._varying, self._formulas = row, set(axes), formulas
        self._known: dict[Expr, _Value | None] = {}
        self.ranges: dict[IterVar, Range] = {}

    def _formula(self, load: Load) -> ComputeOp | None:
        return self._formulas.get(load.source.op) if isinstance(load.source, Tensor) else None

    def expanded(self, expr: Expr) -> Expr:
        def expand(load: Load) -> Expr:
            assert isinstance(load.source, Tensor)
            op = None if self._varying.isdisjoint(load.variables) else self._formula(load)
            if not load.dtype.is_float and isinstance(load.source.op, ComputeOp):
                # A mask may compare tensors of positions.
                op = indexed(load.source.op)
            if op is None or op.reduction is not None:
                return load
            bind = axis_binding(dict(zip(op.axis, load.indices, strict=True)))
            return inline(bind(op.body[load.source.value_index]))

        inline = load_rewriter(expand)
        return inline(expr)

    def _is_cheap_to_check(self, expr: Expr) -> bool:
        is_narrow = self._row not in expr.variables or self._key.isdisjoint(expr.variables)
        return is_narrow and not any(map(self._formula, loads([expr])))

    @property
    def _key(self) -> set[Var]:
        return self._varying - {axis.var for axis in self.ranges}

    def value(self, expr: Expr) -> _Value | None:
        """None if it may be anything."""
        if expr not in self._known:
            self._known[expr] = self._value(expr)
        return self._known[expr]

    def _value(self, expr: Expr) -> _Value | None:
        if self._varying.isdisjoint(expr.variables):
            is_nothing = isinstance(expr, Call) and expr.name == "exp"
            is_nothing = is_nothing and _is_constant(expr.operands[0], -math.inf)
            return _Value(const(0, expr.dtype) if is_nothing else expr, True)
        if expr.dtype.is_integer and not expr.dtype.is_bool:
            return self._structural(expr) or _Value(const(1, expr.dtype), False)
        found = self._structural(expr)
        if (found and found.is_exact) or not expr.dtype.is_float:
            return found
        is_whole = not isinstance(expr, Binary | Select) or found is None
        if is_whole and self._is_cheap_to_check(expr):
            return _Value(const(1, expr.dtype), False, (expr,))
        return found

    def _structural(self, expr: Expr) -> _Value | None:
        match expr:
            case Load():
                return self._product(expr)
            case Select(condition, yes, no):
                return self._choice(condition, yes, no)
            case Binary(op, a, b) if (first := self.value(a)) and (second := self.value(b)):
                first, second = self._beside(first, second), self._beside(second, first)
                if op is Op.DIV and not second.is_exact:
                    if not self._is_cheap_to_check(b):
                        return None
                    inverse = Binary(Op.DIV, const(1, b.dtype), b)
                    second = _Value(const(1, b.dtype), False, (*second.finite, inverse))
                return _combined(op, first, second)
            case Call(_, (a,)) | Cast(a) if inner := self.value(a):
                if inner.is_exact:
                    whole = self.value(expr.with_operands([inner.expr]))
                    return whole and whole._replace(finite=inner.finite)
                is_bounded = isinstance(expr, Cast) or getattr(expr, "name", "") in _BOUNDED_CALLS
                if is_bounded and expr.dtype.is_float and not inner.expr.variables:
                    return inner._replace(expr=const(1, expr.dtype))
        return None

    def _beside(self, own: _Value, other: _Value) -> _Value:
        """An exact operand as merely finite, if the other is no more than that."""
        expr = own.expr
        is_input = expr.dtype.is_float and not isinstance(expr, FloatImm)
        is_input = is_input and self._is_cheap_to_check(expr)
        if own.is_exact and not other.is_exact and is_input and vanishing(expr) is None:
            return _Value(const(1, expr.dtype), False, (*own.finite, expr))
        return own

    def _choice(self, condition: Expr, yes: Expr, no: Expr) -> _Value | None:
        test = self.value(condition)
        if test and isinstance(test.expr, IntImm):
            taken = self.value(yes if test.expr is TRUE else no)
            return taken and taken._replace(finite=test.finite + taken.finite)
        first, second = self.value(yes), self.value(no)
        if first is None or second is None:
            return None
        # An arm may be valid only where it is taken.
        finite = [Select(condition, e, const(0, e.dtype)) for e in first.finite]
        finite += [Select(condition, const(0, e.dtype), e) for e in second.finite]
        if not all(map(self._is_cheap_to_check, finite)):
            return None
        is_exact = first.is_exact and second.is_exact
        if is_exact and test:
            return _Value(Select(test.expr, first.expr, second.expr), True, (*test.finite, *finite))
        if is_exact and first.expr is second.expr:
            return _Value(first.expr, True, tuple(finite))
        if _is_finite(first.expr) and _is_finite(second.expr):
            return _Value(const(1, yes.dtype), False, tuple(finite))
        return None

    def _product(self, load: Load) -> _Value | None:
        """A sum of finite terms is taken to be finite."""
        op = self._formula(load)
        if op is None or (own := op.reduction) is None or own.combiner.plain_sums != [0]:
            return None
        spans = list(root_ranges(op).items())[len(op.axis) :]
        bounds = [e for _, span in spans for e in (span.min, span.extent)]
        is_ragged = any(e.has_loads or any(a.var in e.variables for a in op.axis) for e in bounds)
        if is_ragged or own.init or own.condition is not TRUE or op.num_outputs > 1:
            return None
        axes = {axis: IterVar(axis.name, axis.kind, axis.dom, axis.dtype) for axis, _ in spans}
        self.ranges |= {axes[axis]: span for axis, span in spans}
        self._varying |= {each.var for each in axes.values()}
        values = dict(zip(op.axis, load.indices, strict=True))
        term = axis_binding(values | {e: position_of(new) for e, new in axes.items()})(
            own.source[0]
        )
        found = self.value(self.expanded(term))
        if found is None or not _is_finite(found.expr):
            return None
        return _Value(const(1, load.dtype), False, found.finite)


def _is_finite(expr: Expr) -> bool:
    return isinstance(expr, FloatImm | IntImm) and math.isfinite(expr.value)


def _combined(op: Op, a: _Value, b: _Value) -> _Value | None:
    expr, finite = fold(op, a.expr, b.expr), a.finite + b.finite
    if a.is_exact and b.is_exact:
        return _Value(expr, True, finite)
    exact, other = (a, b) if a.is_exact else (b, a)
    scales = op is Op.MUL or (op is Op.DIV and a.is_exact)
    if scales and exact.is_exact and vanishing(exact.expr) is not None:
        return _Value(expr, True, finite)
    if exact.is_exact and _is_constant(exact.expr, -math.inf) and _is_finite(other.expr):
        is_decided = op in (Op.ADD, Op.SUB, Op.EQ, Op.NE, Op.LT, Op.LE, Op.GT, Op.GE)
        return _Value(expr, True, finite) if is_decided else None
    is_bounded = op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MIN, Op.MAX) and expr.dtype.is_float
    if not is_bounded or (isinstance(expr, FloatImm) and not _is_finite(expr)):
        return None
    # A minimum or a maximum would hide an infinite operand.
    if expr.variables and op in (Op.MIN, Op.MAX):
        return None
    return _Value(expr if expr.variables or expr.has_loads else const(1, expr.dtype), False, finite)


def _in_indices(node: Expr) -> Expr:
    """A comparison with a length from data, or with a scalar, has the dtype of that."""
    if isinstance(node, Binary) and node.op in COMPARISONS and node.a.dtype in (INT32, INT64):
        return Binary(node.op, cast(node.a, INDEX), cast(node.b, INDEX))
    if isinstance(node, Cast) and node.dtype is INT64 and node.value.dtype is INT32:
        return Cast(INT64, Cast(INDEX, node.value))
    return node


def _affine_forms(term: Expr, position: Expr) -> Iterator[Linear]:
    """The inequalities that the term tests, and their opposites, which are linear in `position`."""
    for node in filter(is_index_comparison, post_order([term])):
        pending = [*inequalities(node), *inequalities(negation(node))]
        while pending:
            form = pending.pop()
            inside = [e for e in form.terms if e.variables & position.variables]
            if len(inside) == 1 and inside[0] is position:
                yield form
            for atom in inside if len(inside) == 1 else ():
                rest, scale = form.without(atom), form.terms[atom]
                match atom:
                    # As in abs(i - j) < 128, and in j // 64 <= i // 64.
                    case Binary(op) if op is (Op.MAX if scale < 0 else Op.MIN):
                        pending += [rest + Linear.of(each) * scale for each in atom.operands]
                    case Binary(Op.FLOORDIV, a, IntImm(value=by)) if by > 0 and abs(scale) == 1:
                        pending.append(rest * by + Linear.of(a) * scale + (by - 1) * (scale < 0))


def skipped_terms(
    term: Expr,
    axis: IterVar,
    row: IterVar,
    formulas: dict[Operation, ComputeOp],
    starts_at_zero: bool,
) -> Skip | None:
    """`formulas` has the producers to look into, with typed indices."""
    folder, found = _Folder(row.var, [axis.var], formulas), None
    known = Facts().given(Linear.of(position_of(each)) for each in (row, *[axis] * starts_at_zero))
    whole = simplify(rewrite(folder.expanded(term), _in_indices), known)
    forms = {each.expr(): each for each in _affine_forms(whole, position_of(axis))}
    for form in list(forms.values())[:_MOST_FORMS]:
        value = folder.value(simplify(whole, known.given([-form - 1])))
        if value is not None and value.is_exact:
            found = found or Skip(axis, value.expr, ranges=folder.ranges)
            if value.expr is found.term:
                found.forms.append(form)
                found.finite |= dict.fromkeys(value.finite)
    return found
