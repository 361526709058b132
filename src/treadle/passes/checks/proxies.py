"""Check reads against a tensor's declared shape, when its buffer holds only a region of it.

A region is computed only where it lies inside its tensor. So a read past the tensor may stay inside
the buffer, at an uninitialised element. To catch that, it is sent to a proxy: a buffer of the
declared shape that is never allocated. It is then refuted, or checked, in the user's terms.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.arith.simplify import simplify
from treadle.ir.calls import Pointer
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import TRUE, ZERO, Binary, Expr, IntImm, Load, Op, Select, Var
from treadle.ir.memory import Buffer, Region
from treadle.ir.ops import conjunction, const
from treadle.ir.stmt import For, Function, Stmt
from treadle.ir.walk import map_all_expressions, map_expressions, post_order, rewrite, substitution
from treadle.passes.checks.accesses import in_range
from treadle.passes.simplify import facts_of_arguments
from treadle.passes.traversal import bodies_with_facts, with_bodies


def _is_irregular(index: Expr) -> bool:
    """Whether it is beyond the verifier's exact, affine model."""
    for node in post_order([index]):
        if isinstance(node, Binary) and node.dtype is INDEX:
            is_linear = node.op in (Op.ADD, Op.SUB, Op.MIN, Op.MAX) or type(node.b) is IntImm
            if not is_linear or node.op in (Op.AND, Op.OR, Op.XOR):
                return True
        elif node.dtype is not INDEX and node.operands and not node.dtype.is_bool:
            return True
    return index.has_loads or index.has_calls


class _Redirector:
    def __init__(self, regions: Collection[Region], only_irregular: bool) -> None:
        self._regions, self._only_irregular = regions, only_irregular
        self.proxies: dict[Region, Buffer] = {}
        self._bounded_by_data: set[Var] = set()

    def visit(self, stmt: Stmt, facts: Facts) -> Stmt:
        memo: dict[int, Expr] = {}
        if isinstance(stmt, For) and stmt.extent.has_loads:
            self._bounded_by_data.add(stmt.var)

        def untouched(node: Expr) -> Expr | None:
            return node if isinstance(node, Pointer) or not node.has_loads else None

        def redirected(node: Expr) -> Expr:
            return self._read(node, facts) if isinstance(node, Load) else node

        done = map_expressions(stmt, lambda expr: rewrite(expr, redirected, untouched, memo))
        pairs = bodies_with_facts(stmt, facts)
        return with_bodies(done, [self.visit(body, inner) for body, inner in pairs])

    def _read(self, load: Load, facts: Facts) -> Expr:
        buffer = load.source
        if not isinstance(buffer, Buffer) or (region := buffer.region) not in self._regions:
            return load
        assert region is not None
        if len(load.indices) != len(region.starts) or buffer.rows_may_be_overrun:
            return load
        pairs = zip(_starts(region, facts), load.indices, strict=True)
        indices = [simplify(Binary(Op.ADD, start, offset), facts) for start, offset in pairs]
        is_open = any(each.variables & self._bounded_by_data for each in indices)
        if self._only_irregular and not is_open and not any(map(_is_irregular, indices)):
            return load
        inside = simplify(conjunction(map(in_range, indices, region.shape)), facts)
        if inside is TRUE:
            return load
        proxy = Buffer(region.name, region.shape, buffer.dtype, buffer.source)
        return Select(inside, load, Load(self.proxies.setdefault(region, proxy), indices))


def _starts(region: Region, facts: Facts) -> list[Expr]:
    """The region's start, in the loops in scope. Lowering has dropped those of one iteration."""
    values: dict[Var, Expr] = {}
    for var in {var for start in region.starts for var in start.variables if var.dtype is INDEX}:
        in_scope = (each for each in (var, *region.aliases.get(var, ())) if facts.depth(each))
        values[var] = next(in_scope, ZERO)
    return list(map(substitution(values), region.starts))


def with_proxies(function: Function, regions: Collection[Region], only_irregular: bool) -> Function:
    """A function straight from lowering, with the proxies that it needs as its last parameters."""
    redirector = _Redirector(regions, only_irregular)
    body = redirector.visit(function.body, facts_of_arguments(function.params))
    params = (*function.params, *redirector.proxies.values())
    return replace(function, params=params, body=body) if redirector.proxies else function


def without_proxies(function: Function, proxies: Sequence[Buffer | Var]) -> Function:
    """Once their reads are proved or checked, none can happen, so they are removed."""
    if not proxies:
        return function

    def reads_one(node: Expr) -> bool:
        return isinstance(node, Load) and any(node.source is each for each in proxies)

    def strip(expr: Expr) -> Expr:
        def replaced(node: Expr) -> Expr | None:
            if isinstance(node, Select) and reads_one(node.false_value):
                # Where a GPU thread must skip the read, the proxy's has a guard of its own.
                return strip(node.true_value)
            return const(0, node.dtype) if reads_one(node) else None if node.has_loads else node

        return rewrite(expr, before=replaced)

    params = function.params[: len(function.params) - len(proxies)]
    return replace(function, params=params, body=map_all_expressions(function.body, strip))
