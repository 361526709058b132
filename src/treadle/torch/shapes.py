"""Shape inference for a kernel's outputs, from input sizes that may be symbolic in PyTorch."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from treadle.codegen.signature import Parameter
from treadle.codegen.size_formulas import SCALAR, SELECT, SIZE, UNKNOWN
from treadle.errors import ArgumentError
from treadle.ir.expr import Op


def _truncated(a: Any, b: Any) -> Any:
    return a // b if bool(a < 0) == bool(b < 0) else -(-a // b)


_DIVISIONS: dict[str, Callable[[Any, Any], Any]] = {
    Op.FLOORDIV: operator.floordiv,
    Op.FLOORMOD: operator.mod,
    Op.TRUNCDIV: _truncated,
    Op.TRUNCMOD: lambda a, b: a - _truncated(a, b) * b,
}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MIN: torch.sym_min,
    Op.MAX: torch.sym_max,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.GT: operator.gt,
    Op.GE: operator.ge,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
}


def _variables(formula: str) -> list[str]:
    return [word for word in formula.split() if word.startswith((SIZE, SCALAR, UNKNOWN))]


def _value(formula: str, known: Mapping[str, Any]) -> Any:
    stack: list[Any] = []
    for word in formula.split():
        if word == SELECT:
            no, yes = stack.pop(), stack.pop()
            stack.append(yes if stack.pop() else no)
        elif word in _DIVISIONS:
            divisor, dividend = stack.pop(), stack.pop()
            stack.append(_DIVISIONS[word](dividend, divisor) if divisor != 0 else 0)
        elif word in _OPERATORS:
            second = stack.pop()
            stack.append(_OPERATORS[word](stack.pop(), second))
        else:
            stack.append(known[word] if word in known else int(word))
    return stack.pop()


def _is_invertible(formula: str, unknown: Sequence[str]) -> bool:
    """Whether it is a multiple of its one unknown plus something, as `n + 1` is."""
    words = formula.split()
    is_polynomial = all(
        word in (Op.ADD, Op.SUB, Op.MUL) or word not in (*_OPERATORS, *_DIVISIONS, SELECT, UNKNOWN)
        for word in words
    )
    return len(unknown) == 1 and is_polynomial


class _SizeSource(NamedTuple):
    """The dimension of an input that gives a symbolic size."""

    variable: str
    position: int
    dimension: int


class Shapes:
    """Solves a kernel's symbolic sizes from its inputs. Arguments are keyed by position."""

    def __init__(self, kernel: str, parameters: Sequence[Parameter]) -> None:
        self._kernel, self._parameters = kernel, parameters
        self._scalars = [at for at, each in enumerate(parameters) if each.shape is None]
        self._dimensions = [
            (at, dimension, formula)
            for at, each in enumerate(parameters)
            if not each.is_output
            for dimension, formula in enumerate(each.sizes)
        ]
        self._sources: list[_SizeSource] = []
        self._known = {f"{SCALAR}{at}" for at in self._scalars}
        while source := self._next_source():
            self._sources.append(source)
            self._known.add(source.variable)
        for each in parameters:
            is_known = all(map(self._is_known, each.sizes)) and len(each.sizes) == each.rank
            if each.is_output and not is_known:
                raise ArgumentError(
                    f"the shape {each.shape} of {each.name}, an output of {kernel}, does not "
                    "follow from the inputs",
                    hint="give it a te.var for each size that no input has, and list that among "
                    "the kernel's arguments",
                )

    def _is_known(self, formula: str) -> bool:
        return self._known.issuperset(_variables(formula))

    def _next_source(self) -> _SizeSource | None:
        # The plainest first, since `n * m` says nothing of n where m is zero.
        for at, dimension, formula in sorted(self._dimensions, key=lambda each: len(each[2])):
            unknown = [each for each in _variables(formula) if each not in self._known]
            if _is_invertible(formula, unknown):
                return _SizeSource(unknown[0], at, dimension)
        return None

    def _misfit(self, at: int, tensor: Any) -> str:
        parameter = self._parameters[at]
        return (
            f"the argument {parameter.name} of {self._kernel} must have the shape "
            f"{parameter.shape}, not {tuple(tensor.shape)}"
        )

    def _solve(self, given: Mapping[int, Any]) -> dict[str, Any]:
        for at, value in given.items():
            if at not in self._scalars and value.dim() != self._parameters[at].rank:
                raise ArgumentError(self._misfit(at, value))
        known = {f"{SCALAR}{at}": given[at] for at in self._scalars}
        for variable, at, dimension in self._sources:
            formula, size = self._parameters[at].sizes[dimension], given[at].shape[dimension]
            if formula != variable:
                base = _value(formula, known | {variable: 0})
                scale = _value(formula, known | {variable: 1}) - base
                size = (size - base) // scale if scale != 0 else 0
            known[variable] = size
        return known

    def of_outputs(self, given: Mapping[int, Any], is_traced: bool) -> dict[int, list[Any]]:
        """When `is_traced` no kernel checks the inputs, so tell PyTorch how their sizes relate."""
        known = self._solve(given)
        for at, dimension, formula in self._dimensions if is_traced else ():
            if self._is_known(formula):
                fits = given[at].shape[dimension] == _value(formula, known)
                torch._check(fits, lambda at=at: self._misfit(at, given[at]))
        shapes = {}
        for at, each in enumerate(self._parameters):
            if each.is_output:
                shapes[at] = shape = [_value(formula, known) for formula in each.sizes]
                if any(isinstance(size, int) and size < 0 for size in shape):
                    raise ArgumentError(
                        f"with these arguments the shape {each.shape} of {each.name}, an output "
                        f"of {self._kernel}, would be {tuple(shape)}"
                    )
        return shapes
