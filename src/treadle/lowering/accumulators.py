"""A reduction's accumulators: their dtypes, initial values and updates."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

from treadle.ir.dtypes import BOOL, FLOAT32, FLOAT64
from treadle.ir.expr import Binary, Call, Expr, Load, Op, Select, Var
from treadle.ir.memory import Buffer
from treadle.ir.ops import cast, const
from treadle.ir.stmt import Let, Stmt, Store, block
from treadle.ir.walk import substitution
from treadle.lowering.contraction import contracted, is_product
from treadle.tensor.reduction import Combiner, Reduce


class Precision(Enum):
    # The tensor's own dtype, for accumulators that an intrinsic also updates.
    STORED = auto()
    # The reducer's accumulator dtype, which is float32 for a 16-bit float.
    ACCUMULATOR = auto()
    # The same, but a float32 sum is taken in short runs, which are added up in float64.
    DOUBLE = auto()
    # The same, but the runs are added up by Kahan's method, which needs no float64.
    COMPENSATED = auto()
    # As `ACCUMULATOR`, but each term of a float32 `te.sum` is added in float64.
    WIDE = auto()


def assign(places: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    stores = []
    for place, value in zip(places, values, strict=True):
        assert isinstance(place.source, Buffer)
        stores.append(Store(place.source, place.indices, value))
    return block(stores)


def _assign_together(places: Sequence[Load], values: Sequence[Expr]) -> Stmt:
    """Every value is computed before any is stored."""
    if len(places) == 1:
        return assign(places, values)
    names = [Var(f"{place.source.name}.next", place.dtype) for place in places]
    stmt = assign(places, names)
    for var, value in reversed(list(zip(names, values, strict=True))):
        stmt = Let(var, value, stmt)
    return stmt


def _in_float64(combiner: Combiner) -> Combiner:
    if not (combiner.is_built_in and combiner.plain_sums and combiner.totals[0].dtype is FLOAT32):
        return combiner
    total, term = Var("total", FLOAT64), Var("term", FLOAT64)
    return replace(combiner, totals=(total,), terms=(term,), results=(Binary(Op.ADD, total, term),))


class Accumulators:
    """One accumulator for each output, and then one error term for each compensated sum."""

    def __init__(self, declared: Reduce, precision: Precision) -> None:
        """`declared` is the stage's reduction before anything is inlined into it."""
        combiner = declared.combiner
        self._outputs = [each.dtype for each in combiner.totals]
        self._combiner = combiner if precision is Precision.STORED else combiner.accumulating
        if precision is Precision.WIDE:
            self._combiner = _in_float64(self._combiner)
        self._sources, self.identity = declared.source, self._combiner.identity
        self.dtypes = [each.dtype for each in self._combiner.totals]
        self.is_compensated = precision is Precision.COMPENSATED
        has_runs = self.is_compensated or precision is Precision.DOUBLE
        sums = self._combiner.plain_sums if has_runs else []
        # The positions of the accumulators that are summed in runs.
        self.long_sums = [at for at in sums if self.dtypes[at].scalar is FLOAT32]
        for at in self.long_sums:
            if self.is_compensated:
                self.dtypes.append(self.dtypes[at])
            else:
                self.dtypes[at] = FLOAT64.with_lanes(self.dtypes[at].lanes)

    @property
    def fit_the_outputs(self) -> bool:
        """Whether the output's own elements can be the accumulators."""
        return self.dtypes == self._outputs

    def start(self, init: Sequence[Expr] = ()) -> list[Expr]:
        errors = len(self.dtypes) - len(self._outputs)
        values = [*(init or self._combiner.identity), *[const(0)] * errors]
        return [cast(value, dtype) for value, dtype in zip(values, self.dtypes, strict=True)]

    def results(self, accumulators: Sequence[Expr]) -> list[Expr]:
        """The final values, each rounded once to its output's dtype."""
        return [
            cast(accumulator, dtype)
            for accumulator, dtype in zip(accumulators, self._outputs, strict=False)
        ]

    def merged(self, accumulators: Sequence[Expr], others: Sequence[Expr]) -> list[Expr]:
        """Combine two partial results."""
        bind = substitution(self._binding(accumulators, others))
        return [bind(each) for each in contracted(self._combiner.results)]

    def merge(self, accumulators: Sequence[Load], others: Sequence[Expr]) -> Stmt:
        return _assign_together(accumulators, self.merged(accumulators, others))

    def _binding(self, accumulators: Sequence[Expr], terms: Sequence[Expr]) -> dict[Var, Expr]:
        variables = self._combiner.totals + self._combiner.terms
        return dict(zip(variables, [*accumulators, *terms], strict=True))

    def update(self, accumulators: Sequence[Load], terms: Sequence[Expr]) -> Stmt:
        """Add one term. Only a product in the stage's own formula is fused into an fma."""
        # Variables stand in for the terms during contraction, since those may hold inlined stages.
        hidden: dict[Var, Expr] = {}
        outlines = []
        for declared, term, wanted in zip(self._sources, terms, self._combiner.terms, strict=True):
            parts = term.operands if is_product(declared) else (term,)
            names = [Var("term", part.dtype) for part in parts]
            hidden |= zip(names, parts, strict=True)
            outline = Binary(Op.MUL, *names) if is_product(declared) else names[0]
            outlines.append(cast(outline, wanted.dtype))
        bind = substitution(self._binding(accumulators, outlines))
        updates = contracted([bind(each) for each in self._combiner.results])
        return _assign_together(accumulators, list(map(substitution(hidden), updates)))

    def add_lanes(self, accumulators: Sequence[Load], results: Sequence[Expr]) -> Stmt:
        """Add what the lanes of a vectorized reduction came to."""
        if not self.long_sums:
            return self.merge(accumulators, results)
        pairs = zip(accumulators, results, strict=True)
        return assign(accumulators, [Binary(Op.ADD, e, cast(run, e.dtype)) for e, run in pairs])

    def add_runs(self, accumulators: Sequence[Load], runs: Sequence[Load]) -> Stmt:
        """Add the float32 sum of a few terms to each of the long sums."""
        sums = [accumulators[at] for at in self.long_sums]
        if not self.is_compensated:
            pairs = zip(sums, runs, strict=True)
            return assign(sums, [Binary(Op.ADD, e, cast(run, e.dtype)) for e, run in pairs])
        stmts = []
        for accumulator, error, run in zip(
            sums, accumulators[len(self._outputs) :], runs, strict=True
        ):
            corrected, new = Binary(Op.SUB, run, error), Binary(Op.ADD, accumulator, run)
            stmts.append(
                assign(
                    [run, error, accumulator], [corrected, _rounding_error(accumulator, run), new]
                )
            )
        return block(stmts)


def _rounding_error(accumulator: Expr, term: Expr) -> Expr:
    """By how much `total + term` is too large. It is zero for an infinite sum, which stays so."""
    error = Binary(Op.SUB, Binary(Op.SUB, Binary(Op.ADD, accumulator, term), accumulator), term)
    is_finite = Call(BOOL.with_lanes(error.dtype.lanes), "isfinite", [error])
    return Select(is_finite, error, const(0, error.dtype))
