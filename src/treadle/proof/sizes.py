"""The sizes at which a function fails, and the run-time check that rules them out."""

import functools
from collections.abc import Iterable

import islpy as isl

from treadle.ir.dtypes import INDEX, UINT64
from treadle.ir.expr import (
    COMPARISONS,
    FALSE,
    TRUE,
    ZERO,
    Binary,
    Expr,
    Op,
    Select,
    Var,
    index_constant,
)
from treadle.ir.ops import cast, fold
from treadle.ir.walk import post_order
from treadle.proof.algebra import Recipe
from treadle.proof.prover import Prover
from treadle.proof.solver import SET, Region, is_sized
from treadle.proof.terms import Form, Formula, Junction, Symbol, closure, not_negative, within

_PARAMETER = isl.dim_type.param
# By isl's names.
_OPERATIONS = {
    **dict.fromkeys(("and", "and_", "and_then"), Op.AND),
    **dict.fromkeys(("or", "or_", "or_else"), Op.OR),
    **dict.fromkeys(("div", "fdiv_q", "pdiv_q"), Op.FLOORDIV),
    # Either is only compared with zero, or has a dividend that is not negative.
    **dict.fromkeys(("pdiv_r", "zdiv_r"), Op.FLOORMOD),
    **{op.name.lower(): op for op in (Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, *COMPARISONS)},
}
_PAIRS = (Op.AND, Op.OR), (Op.EQ, Op.NE), (Op.LT, Op.GE), (Op.GT, Op.LE)
_OPPOSITES = dict(_PAIRS) | {second: first for first, second in _PAIRS}
_RECIPES = {
    Recipe.PRODUCT: Op.MUL,
    Recipe.QUOTIENT: Op.FLOORDIV,
    Recipe.REMAINDER: Op.FLOORMOD,
    Recipe.MINIMUM: Op.MIN,
}


class Sizes:
    """Sets of sizes. A function of sizes that is not affine counts as another size."""

    def __init__(self, prover: Prover) -> None:
        self._solver, self._model = prover.solver, prover.model
        self._symbols: dict[str, Symbol] = {}

    def _of(self, region: Region) -> isl.Set:
        sized = list(filter(is_sized, region.space.symbols))
        points = region.points.project_out(SET, len(sized), len(region.space.symbols) - len(sized))
        for at, symbol in enumerate(sized):
            self._symbols[name := f"size{symbol.number}"] = symbol
            points = points.set_dim_name(SET, at, name)
        return points.move_dims(_PARAMETER, 0, SET, 0, len(sized)).params()

    def _union(self, regions: Iterable[Region]) -> isl.Set:
        return functools.reduce(isl.Set.union, map(self._of, regions)).coalesce()

    def _where(self, facts: Iterable[Formula]) -> isl.Set:
        ranges = [symbol.axiom for symbol in self._symbols.values()]
        ranges += [within(each) for each in closure(ranges) if each.recipe is None]
        return self._of(self._solver.region([*facts, *ranges], []))

    def always_fail(self, regions: Iterable[Region]) -> bool:
        """Whether there is a fault at all the sizes that leave no argument empty."""
        with self._solver.asking():
            failing, usual = self._union(regions), self._where(self._model.nonempty)
            usual = self._where(self._model.given) if usual.is_empty() else usual
            return usual.is_subset(failing)

    def avoiding(self, regions: Iterable[Region]) -> Expr:
        """The condition under which none of these faults happens."""
        with self._solver.asking():
            failing = self._union(regions)
            # A call refuses a uint64 that an index would read as negative.
            signed = [
                not_negative(Form.of(INDEX.limits[1]) - Form.of(each))
                for each in self._symbols.values()
                if isinstance(each.origin, Var) and each.origin.dtype is UINT64
            ]
            possible = self._where([*self._model.given, *signed])
            build = isl.AstBuild.from_context(possible)
            safe, unsafe = (
                self._test(build.expr_from_set(each.coalesce().gist(possible).coalesce()))
                for each in (possible.subtract(failing), failing)
            )
        return min(safe, _opposite(unsafe), key=lambda each: len(list(post_order([each]))))

    def _test(self, node: isl.AstExpr) -> Expr:
        expr = self._expression(node)
        return expr if expr.dtype.is_bool else fold(Op.NE, expr, ZERO)

    def _expression(self, node: isl.AstExpr) -> Expr:
        sort = isl.ast_expr_type(node.get_type())
        if sort == isl.ast_expr_type.int:
            return index_constant(int(node.get_val().to_str()))
        if sort == isl.ast_expr_type.id:
            return _computed(Form.of(self._symbols[node.get_id().get_name()]))
        kind = isl.ast_expr_op_type(node.get_op_type()).name
        operands = [node.get_op_arg(at) for at in range(node.get_op_n_arg())]
        if kind == "minus":
            return fold(Op.SUB, ZERO, self._expression(operands[0]))
        if kind in ("cond", "select"):
            return Select(self._test(operands[0]), *map(self._expression, operands[1:]))
        op = _OPERATIONS[kind]
        parts = map(self._test if op in (Op.AND, Op.OR) else self._expression, operands)
        return functools.reduce(functools.partial(fold, op), parts)


def _opposite(test: Expr) -> Expr:
    if not isinstance(test, Binary):
        return FALSE if test is TRUE else TRUE
    if test.op in (Op.AND, Op.OR):
        return fold(_OPPOSITES[test.op], _opposite(test.a), _opposite(test.b))
    return fold(_OPPOSITES[test.op], test.a, test.b)


def _computed(part: Form | Formula) -> Expr:
    if isinstance(part, Junction):
        joined = functools.partial(fold, Op.AND if part.needs_all else Op.OR)
        return functools.reduce(joined, map(_computed, part.parts))
    if not isinstance(part, Form):
        return Binary(Op.EQ if part.is_equality else Op.GE, _computed(part.form), ZERO)
    total: Expr = ZERO
    for symbol, scale in part.terms:
        operands = [_computed(each) for each in symbol.parts]
        if isinstance(symbol.origin, Var):
            value = cast(symbol.origin, INDEX)
        elif isinstance(symbol.recipe, Recipe) and symbol.recipe in _RECIPES:
            value = functools.reduce(functools.partial(fold, _RECIPES[symbol.recipe]), operands)
        else:
            value = Select(*operands)
        term = fold(Op.MUL, value, index_constant(abs(scale)))
        total = fold(Op.ADD if scale > 0 else Op.SUB, total, term)
    return fold(Op.ADD if part.constant > 0 else Op.SUB, total, index_constant(abs(part.constant)))
