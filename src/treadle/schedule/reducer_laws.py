"""Test a custom reducer for commutativity and associativity, on small whole numbers."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from treadle.arith.evaluate import Values, evaluate
from treadle.ir.expr import Expr
from treadle.ir.walk import calls
from treadle.tensor.reduction import Combiner

# One value for each operand of the reducer, in each of the trials at once.
State = list[Values]

_TRIALS = 200
_TERMS = 4
_LARGEST = 12
_TOLERANCES = {16: 0.1, 32: 1e-4, 64: 1e-9}


class _Trials:
    def __init__(self, combiner: Combiner, signed: bool) -> None:
        self._combiner, self._signed = combiner, signed
        random = np.random.default_rng(0)
        pool = np.arange(-_LARGEST if signed else 1, _LARGEST + 1)
        self._scalar = random.choice(pool, _TRIALS)
        # No value repeats within a trial, so a tie, which may go either way, never decides.
        draws = [random.permuted(np.tile(pool, (_TRIALS, 1)), axis=1) for _ in combiner.terms]
        self.terms = [
            [
                (draw[:, at] % 2 if var.dtype.is_bool else draw[:, at]).astype(var.dtype.numpy)
                for draw, var in zip(draws, combiner.terms, strict=True)
            ]
            for at in range(_TERMS)
        ]
        self.identity = self._evaluate(combiner.identity, {})

    def _evaluate(self, exprs: Sequence[Expr], bound: dict[int, Values]) -> State:
        values = evaluate(exprs, lambda var: bound.get(var.serial, self._scalar))
        return [np.broadcast_to(value, _TRIALS) for value in values]

    def fold(self, start: State, terms: Sequence[State]) -> State:
        serials = [var.serial for var in self._combiner.totals + self._combiner.terms]
        for term in terms:
            bound = dict(zip(serials, start + term, strict=True))
            start = self._evaluate(self._combiner.results, bound)
        return start

    def difference(self, expected: State, actual: State) -> str | None:
        """A description of one trial on which two ways to reduce disagree."""
        differs, meaningful = np.zeros(_TRIALS, bool), np.ones(_TRIALS, bool)
        for want, got, var in zip(expected, actual, self._combiner.terms, strict=True):
            if not var.dtype.is_float:
                differs |= want != got
                continue
            first, second = want.astype(float), got.astype(float)
            tolerance = _TOLERANCES[var.dtype.bits]
            differs |= ~np.isclose(first, second, tolerance, 10 * tolerance)
            # Negative numbers and zero may lie outside what the reducer is meant for.
            meaningful &= np.isfinite(first) & (np.isfinite(second) | (not self._signed))
        for trial in np.flatnonzero(differs & meaningful)[:1]:
            terms = ", ".join(_shown(term, trial) for term in self.terms)
            return (
                f"on {terms} it would give {_shown(actual, trial)}, not {_shown(expected, trial)}"
            )
        return None


def _shown(state: State, trial: int) -> str:
    text = ", ".join(f"{float(values[trial]):g}" for values in state)
    return text if len(state) == 1 else f"({text})"


def _trials(combiner: Combiner) -> Iterator[_Trials]:
    if not combiner.is_built_in:
        yield from (_Trials(combiner, signed) for signed in (False, True))


def _untriable(combiner: Combiner) -> str | None:
    made = calls([*combiner.results, *combiner.identity])
    return (
        f"as far as can be told: it calls {made[0].name}, which cannot be tried" if made else None
    )


@functools.lru_cache(maxsize=64)
def order_counterexample(combiner: Combiner) -> str | None:
    """A counterexample to commutativity, if one is found."""
    if reason := _untriable(combiner):
        return reason
    for trials in _trials(combiner):
        expected = trials.fold(trials.identity, trials.terms)
        for order in itertools.permutations(trials.terms):
            if found := trials.difference(expected, trials.fold(trials.identity, order)):
                return found
    return None


def grouping_counterexample(
    combiner: Combiner, has_init: bool, may_start_empty: bool
) -> str | None:
    """A counterexample to reducing chunks of terms and then merging them, if one is found."""
    if reason := _untriable(combiner):
        return reason
    for trials in _trials(combiner):
        start = trials.terms[0] if has_init else trials.identity
        terms = trials.terms[has_init:]
        expected = trials.fold(start, terms)
        cuts = range(0 if may_start_empty else 1, len(terms) + 1)
        for cut, end in itertools.combinations_with_replacement(cuts, 2):
            runs = terms[:cut], terms[cut:end], terms[end:]
            partials = [trials.fold(trials.identity, run) for run in runs]
            if found := trials.difference(expected, trials.fold(start, partials)):
                return found
    return None
