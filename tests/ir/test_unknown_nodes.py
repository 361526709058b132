"""A kind of node that a walker or the verifier does not know must never be skipped."""

from dataclasses import dataclass, replace

import pytest

import treadle
from treadle import te
from treadle.errors import InternalError
from treadle.ir import walk
from treadle.ir.check import check_well_formed
from treadle.ir.expr import ZERO, Expr
from treadle.ir.printer import format_function
from treadle.ir.stmt import Stmt
from treadle.proof.prove import prove


@dataclass(frozen=True, eq=False)
class Timed(Stmt):
    body: Stmt


class Doubled(Expr):
    def __new__(cls, value):
        return cls._create(value.dtype, (value,))


def lowered():
    x = te.placeholder((8,), name="x")
    y = te.compute((8,), lambda i: x[i], name="y")
    return treadle.lower(te.create_schedule(y.op), [x, y])._function


@pytest.mark.parametrize(
    "read",
    [
        prove,
        format_function,
        lambda function: check_well_formed(function, "a test"),
        lambda function: walk.bodies(function.body),
        lambda function: walk.expressions(function.body),
        lambda function: walk.map_bodies(function.body, lambda each: each),
        lambda function: walk.map_expressions(function.body, lambda each: each),
    ],
)
def test_a_new_statement_is_refused(read):
    function = lowered()
    with pytest.raises(InternalError, match="Timed"):
        read(replace(function, body=Timed(function.body)))


def test_a_new_expression_is_refused():
    function = lowered()
    loop = function.body
    store = replace(loop.body, value=Doubled(loop.body.value))
    with pytest.raises(InternalError, match="Doubled"):
        prove(replace(function, body=replace(loop, body=store)))
    with pytest.raises(InternalError, match="Doubled"):
        walk.substitute_in(store, {loop.var: ZERO})
