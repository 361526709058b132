"""An interpreter that counts stores and memory traffic thread by thread, to check explanations."""

import itertools
import math
import operator
from collections import Counter, defaultdict

from treadle.ir.expr import Address, Binary, Cast, IntImm, Load, Ramp, Select, Var
from treadle.ir.kernel import Launch
from treadle.ir.stmt import Barrier, Block, For, If, Let, Prefetch, Store

_OPERATIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": lambda a, b: a // b if b else 0,
    "%": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


class OutOfReach(Exception):
    """The code is too long to interpret, or its control flow depends on data."""


def _number(expr, values):
    match expr:
        case IntImm():
            return expr.value
        case Var() if expr in values:
            return values[expr]
        case Address():
            return 0
        case Cast(value) if not expr.dtype.is_float:
            return expr.dtype.wrap(_number(value, values))
        case Binary(op, a, b) if op in _OPERATIONS:
            return _OPERATIONS[op](_number(a, values), _number(b, values))
        case Select(condition, yes, no):
            return _number(yes if _number(condition, values) else no, values)
    raise OutOfReach


class ThreadInterpreter:
    """`stores` counts the elements stored in each buffer, by name."""

    def __init__(self, function, sizes, fuel=300_000):
        self.stores, self._fuel = Counter(), fuel
        # For each visit of a warp to an access, the lanes' ranges of bytes.
        self._requests = defaultdict(dict)
        self._run(function.body, dict(sizes), (), None)

    def _run(self, stmt, values, steps, lane):
        self._fuel -= 1
        if self._fuel < 0:
            raise OutOfReach
        match stmt:
            case Block():
                for at, each in enumerate(stmt.stmts):
                    self._run(each, values, (*steps, at), lane)
            case For():
                for step in range(_number(stmt.extent, values)):
                    self._run(stmt.body, values | {stmt.var: step}, (*steps, step), lane)
            case If():
                holds = bool(_number(stmt.condition, values))
                if arm := stmt.body if holds else stmt.otherwise:
                    self._run(arm, values, (*steps, holds), lane)
            case Let():
                try:
                    inner = values | {stmt.var: _number(stmt.value, values)}
                except OutOfReach:
                    inner = values
                self._loads(stmt.value, values, steps, lane, set())
                self._run(stmt.body, inner, (*steps, "let"), lane)
            case Store():
                self.stores[stmt.buffer.name] += stmt.value.dtype.lanes
                self._loads(stmt.value, values, steps, lane, set())
                self._access(Load(stmt.buffer, stmt.indices), True, values, steps, lane)
            case Launch(kernel):
                self._launch(kernel, values, steps)
            case _ if not isinstance(stmt, Barrier | Prefetch):
                raise OutOfReach

    def _launch(self, kernel, values, steps):
        tags = [f"{kind}Idx.{axis}" for kind in ("block", "thread") for axis in "zyx"]
        grid, block = (
            [range(_number(n, values)) for n in e[::-1]] for e in (kernel.grid, kernel.block)
        )
        for place in itertools.product(*grid):
            for number, thread in enumerate(itertools.product(*block)):
                indices = dict(zip(tags, place + thread, strict=True))
                own = values | {var: indices[axis] for axis, var in kernel.indices.items()}
                self._run(kernel.body, own, (*steps, place, number // 32), number % 32)

    def _loads(self, expr, values, steps, lane, seen):
        if lane is None or not expr.has_loads or expr.serial in seen:
            return
        seen.add(expr.serial)
        operands = expr.operands
        if isinstance(expr, Load):
            self._access(expr, False, values, steps, lane)
        elif isinstance(expr, Select):
            operands = [operands[1 if _number(expr.condition, values) else 2]]
        elif isinstance(expr, Binary) and expr.op in "&|" and expr.dtype == "bool":
            operands = operands[: 1 + (bool(_number(expr.a, values)) == (expr.op == "&"))]
        for operand in operands:
            self._loads(operand, values, steps, lane, seen)

    def _access(self, access, writes, values, steps, lane):
        buffer = access.source
        if lane is not None and buffer.scope.name.startswith(("global", "shared")):
            (index,) = access.indices
            first = _number(index.base if isinstance(index, Ramp) else index, values)
            start = first * buffer.dtype.bytes
            span = range(start, start + access.dtype.bytes)
            self._requests[buffer, writes, writes or access.serial, steps][lane] = span

    def traffic(self):
        """By (is shared, writes): the requests, their cost, and the least that it could be."""
        totals = defaultdict(lambda: [0, 0, 0])
        for (buffer, writes, _, _), lanes in self._requests.items():
            is_shared = buffer.scope.name.startswith("shared")
            for at, part in enumerate((1, *(bank_cycles if is_shared else sectors)(lanes))):
                totals[is_shared, writes][at] += part
        return dict(totals)


def sectors(lanes):
    touched = {byte for span in lanes.values() for byte in span}
    return len({byte // 32 for byte in touched}), math.ceil(len(touched) / 32)


def bank_cycles(lanes):
    """128 bytes' worth of lanes go together, and a bank gives them one word a cycle."""
    groups = defaultdict(set)
    for lane, span in lanes.items():
        groups[lane * max(len(span), 4) // 128].update(byte // 4 for byte in span)
    cycles = [max(Counter(word % 32 for word in words).values()) for words in groups.values()]
    return sum(cycles), len(cycles)
