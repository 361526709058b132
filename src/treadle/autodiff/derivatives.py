"""Reverse-mode differentiation of one element's formula."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from treadle.arith.facts import negation
from treadle.autodiff.loops import where
from treadle.errors import ExpressionError
from treadle.ir.expr import TRUE, Binary, Call, Cast, Expr, FloatImm, Load, Op, Select, Var
from treadle.ir.ops import cast, conjunction, conjuncts, const
from treadle.ir.walk import post_order
from treadle.tir import functions as f

# The derivative from the operand and the result.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "exp": lambda _, y: y,
    "log": lambda x, _: 1 / x,
    "log2": lambda x, _: (1 / math.log(2)) / x,
    "log10": lambda x, _: (1 / math.log(10)) / x,
    "sqrt": lambda _, y: 0.5 / y,
    "rsqrt": lambda x, y: -0.5 * y / x,
    "sigmoid": lambda _, y: y * (1 - y),
    "erf": lambda x, _: f.exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    "sin": lambda x, _: f.cos(x),
    "cos": lambda x, _: -f.sin(x),
    "tan": lambda _, y: 1 + y * y,
    "sinh": lambda x, _: f.cosh(x),
    "cosh": lambda x, _: f.sinh(x),
    "tanh": lambda _, y: 1 - y * y,
    "asin": lambda x, _: f.rsqrt((1 - x) * (1 + x)),
    "acos": lambda x, _: -f.rsqrt((1 - x) * (1 + x)),
    "atan": lambda x, _: 1 / (1 + x * x),
    "asinh": lambda x, _: f.rsqrt(x * x + 1),
    "acosh": lambda x, _: f.rsqrt((x - 1) * (x + 1)),
    "atanh": lambda x, _: 1 / ((1 - x) * (1 + x)),
    "abs": lambda x, _: Select(x > 0, const(1, x.dtype), where(x < 0, const(-1, x.dtype))),
}
_FLAT = frozenset({"floor", "ceil", "trunc", "round", "nearbyint"})


class Flow(NamedTuple):
    """An adjoint, and where it counts. Elsewhere it may be NaN, or read out of bounds."""

    guard: Expr
    value: Expr


def times(a: Expr, b: Expr) -> Expr:
    return b if isinstance(a, FloatImm) and a.value == 1 else a * b


def merged(flows: Iterable[Flow]) -> Flow:
    """Their sum."""
    by_guard: dict[int, Flow] = {}
    for guard, value in flows:
        same = by_guard.get(guard.serial)
        by_guard[guard.serial] = Flow(guard, value if same is None else same.value + value)
    first, *rest = by_guard.values()
    if not rest:
        return first
    parts = [conjuncts(each.guard) for each in by_guard.values()]
    shared = 0
    while all(len(each) > shared and each[shared] is parts[0][shared] for each in parts):
        shared += 1
    tails = [conjunction(each[shared:]) for each in parts]
    values = map(where, tails, (each.value for each in by_guard.values()))
    is_total = any(a is TRUE or a is negation(b) for a in tails for b in tails)
    either = TRUE if is_total else functools.reduce(operator.or_, tails)
    return Flow(conjunction([*parts[0][:shared], either]), functools.reduce(operator.add, values))


def _power(base: Expr, exponent: Expr, result: Expr, adjoint: Expr) -> list[Flow]:
    """As in PyTorch, the slopes of `x ** 0` and of `0 ** y` are zero."""
    by_base = exponent * f.power(base, exponent - 1)
    is_flat = base.equal(0) & (exponent >= 0)
    return [
        Flow(Binary(Op.NE, exponent, const(0, exponent.dtype)), times(adjoint, by_base)),
        Flow(~is_flat, times(adjoint, result * f.log(base))),
    ]


def _into_operands(node: Expr, result: Expr, adjoint: Expr) -> list[Flow | None]:
    """One for each operand. `result` is the node, or a load of its stored value."""
    values: list[Expr]
    match node:
        case Select(condition):
            return [None, Flow(condition, adjoint), Flow(negation(condition), adjoint)]
        case Binary(Op.MIN | Op.MAX as op, a, b):
            # A tie is shared. NaN loses to nothing.
            share, loses = (
                Select(a.equal(b), adjoint * 0.5, adjoint),
                Op.GT if op is Op.MIN else Op.LT,
            )
            return [Flow(~Binary(loses, *pair), share) for pair in ((a, b), (b, a))]
        case Call("power", (base, exponent)):
            return [*_power(base, exponent, result, adjoint)]
        case Call(name) if name in _FLAT:
            return [None]
        case Binary(Op.ADD):
            values = [adjoint, adjoint]
        case Binary(Op.SUB):
            values = [adjoint, -adjoint]
        case Binary(Op.MUL, a, b):
            values = [times(adjoint, b), times(adjoint, a)]
        case Binary(Op.DIV, _, b):
            values = [adjoint / b, -(times(adjoint, result) / b)]
        case Cast(value):
            values = [cast(adjoint, value.dtype)]
        case Call("negative"):
            values = [-adjoint]
        case Call("fmod", (a, b)):
            values = [adjoint, -times(adjoint, f.trunc(a / b))]
        case Call(name, (x,)) if name in _SLOPES:
            values = [times(adjoint, _SLOPES[name](x, result))]
        case _:
            raise ExpressionError(f"{repr(node)[:80]} has no known derivative")
    return [Flow(TRUE, each) for each in values]


def backpropagate(
    roots: Iterable[tuple[Expr, Flow]],
    is_active: Callable[[Expr], bool],
    stored: Mapping[int, Expr] | None = None,
) -> list[tuple[Expr, Flow]]:
    """The adjoint of each load or variable that `is_active`.

    `stored` has loads that give the values of some nodes, by their serials.
    """
    flows: dict[int, list[Flow]] = {}
    given = list(roots)
    for root, flow in given:
        flows.setdefault(root.serial, []).append(flow)

    def operands(node: Expr) -> tuple[Expr, ...]:
        return node.operands if node.dtype.is_float and not isinstance(node, Load) else ()

    order, active = list(post_order([root for root, _ in given], operands)), set[int]()
    for node in order:
        is_leaf = isinstance(node, Load | Var) and node.dtype.is_float and is_active(node)
        if is_leaf or any(each.serial in active for each in operands(node)):
            active.add(node.serial)
    found: list[tuple[Expr, Flow]] = []
    for node in reversed(order):
        if node.serial not in active or node.serial not in flows:
            continue
        flow = merged(flows[node.serial])
        if isinstance(node, Load | Var):
            found.append((node, flow))
            continue
        result = (stored or {}).get(node.serial, node)
        parts = _into_operands(node, result, flow.value)
        for operand, part in zip(node.operands, parts, strict=True):
            if part is not None and operand.serial in active:
                guard = conjunction([*conjuncts(flow.guard), *conjuncts(part.guard)])
                flows.setdefault(operand.serial, []).append(Flow(guard, part.value))
    return found[::-1]
