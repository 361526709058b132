"""The description of a program: expressions, stages, and the calls to make."""

import operator
from dataclasses import dataclass

import numpy as np

COMPARISONS = ("<", "<=", "==", "!=", ">=", ">")
CONNECTIVES = ("all", "any", "&", "|", "~")


class Expr:
    """The operators are for sizes and indices, and fold constants. Data goes through `apply`."""

    def __add__(self, other):
        return _fold("+", operator.add, self, other, neutral=0)

    def __sub__(self, other):
        return _fold("-", operator.sub, self, other, neutral=0)

    def __mul__(self, other):
        return _fold("*", operator.mul, self, other, neutral=1)

    def __floordiv__(self, other):
        return _fold("//", lambda a, b: a // b if b else 0, self, other, neutral=1)

    def __mod__(self, other):
        return _fold("%", lambda a, b: a % b if b else 0, self, other, neutral=None)


@dataclass(frozen=True)
class Const(Expr):
    value: int
    dtype: str = "int32"


@dataclass(frozen=True)
class Var(Expr):
    """An axis, a symbolic size or a scalar argument."""

    name: str
    dtype: str = "int32"


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[Expr, ...]
    dtype: str


@dataclass(frozen=True)
class Load(Expr):
    tensor: Tensor
    indices: tuple[Expr, ...]

    @property
    def dtype(self):
        return self.tensor.dtype


@dataclass(frozen=True)
class Apply(Expr):
    operator: str
    operands: tuple[Expr, ...]
    dtype: str


@dataclass(frozen=True)
class Cast(Expr):
    operand: Expr
    dtype: str


@dataclass(frozen=True)
class Choice(Expr):
    """Only the chosen arm is evaluated, however it is spelt."""

    spelling: str
    condition: Expr
    then: Expr
    otherwise: Expr

    @property
    def dtype(self):
        return self.then.dtype


@dataclass(frozen=True)
class Axis:
    var: Var
    end: Expr
    begin: Expr = Const(0)


@dataclass(frozen=True)
class Reduction:
    reducer: str
    axes: tuple[Axis, ...]
    where: Expr | None = None
    init: Expr | None = None
    # Reordering may move a tie, so a schedule that does has no single right answer.
    has_ties: bool = False


@dataclass(frozen=True)
class Stage:
    name: str
    tensors: tuple[Tensor, ...]
    axes: tuple[Axis, ...]
    body: tuple[Expr, ...]
    reduction: Reduction | None = None
    # The declared shape, where it is larger than the part that is needed and can be computed.
    oversize: tuple[Expr, ...] | None = None

    @property
    def declared_shape(self):
        return self.oversize or self.tensors[0].shape

    @property
    def reduce_axes(self):
        return self.reduction.axes if self.reduction else ()

    @property
    def prelude(self):
        """What is evaluated before the reduction's first term."""
        bounds = [bound for axis in self.reduce_axes for bound in (axis.begin, axis.end)]
        return bounds + ([self.reduction.init] if self.reduction and self.reduction.init else [])

    @property
    def expressions(self):
        where = [self.reduction.where] if self.reduction and self.reduction.where else []
        return [*self.declared_shape, *self.prelude, *where, *self.body]


@dataclass(frozen=True)
class Program:
    variables: list[Var]
    inputs: list[Tensor]
    stages: list[Stage]
    outputs: list[Stage]
    arguments: list[Var | Tensor]
    # For each call of the kernel, the value of every variable and tensor, by name.
    calls: list[dict]


def as_expr(value):
    return value if isinstance(value, Expr) else Const(value)


def is_float(dtype):
    return dtype.startswith("float")


def promote(*dtypes):
    """Floats beat integers, then the wider wins, then the unsigned."""
    return max(dtypes, key=lambda t: (is_float(t), t != "bool", np.dtype(t).itemsize, t[0] == "u"))


def apply(name, *operands):
    operands = tuple(map(as_expr, operands))
    is_test = name in COMPARISONS + CONNECTIVES
    return Apply(name, operands, "bool" if is_test else promote(*(x.dtype for x in operands)))


def cast(expr, dtype):
    if expr.dtype == dtype:
        return expr
    if is_float(expr.dtype) and dtype in ("int8", "uint8"):
        expr = Cast(expr, "int32")  # A float out of range is undefined, where an integer wraps.
    return Cast(expr, dtype)


def walk(*expressions):
    """Every node of the expressions, repeats included."""
    for expr in expressions:
        yield expr
        match expr:
            case Load(_, children) | Apply(_, children):
                yield from walk(*children)
            case Cast(operand):
                yield from walk(operand)
            case Choice(_, condition, then, otherwise):
                yield from walk(condition, then, otherwise)


def with_children(expr, change):
    """The same node, with `change` applied to each of its operands or indices."""
    match expr:
        case Load(tensor, indices):
            return Load(tensor, tuple(map(change, indices)))
        case Apply(name, operands, dtype):
            return Apply(name, tuple(map(change, operands)), dtype)
        case Cast(operand, dtype):
            return Cast(change(operand), dtype)
        case Choice(spelling, condition, then, otherwise):
            return Choice(spelling, change(condition), change(then), change(otherwise))
    return expr


def loaded_tensors(*expressions):
    return [node.tensor for node in walk(*expressions) if isinstance(node, Load)]


def _fold(name, function, left, right, neutral):
    right = as_expr(right)
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(function(left.value, right.value))
    return left if right == Const(neutral) else apply(name, left, right)
