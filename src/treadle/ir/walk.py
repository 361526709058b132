"""Visitors and rewriters for expressions and statements."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from treadle.errors import InternalError
from treadle.forking import safe_lock
from treadle.ir.calls import Extern, Pointer
from treadle.ir.expr import MAX_DEPTH, Binary, Expr, Indexable, Load, Op, Select, Var
from treadle.ir.kernel import Launch
from treadle.ir.memory import Buffer
from treadle.ir.stmt import (
    AllReduce,
    Barrier,
    Block,
    Check,
    Collect,
    Deferred,
    Evaluate,
    For,
    If,
    ImportLlvm,
    Let,
    OnDevice,
    Prefetch,
    Stmt,
    Store,
    While,
    block,
)

Operands = Callable[[Expr], Iterable[Expr]]

_WITHOUT_BODIES = Store, Prefetch, Evaluate, Barrier, Check, Collect, Launch, ImportLlvm
_WITHOUT_EXPRESSIONS = Block, Barrier, Collect, Deferred, ImportLlvm


def unknown_node(node: Stmt | Expr, reader: str) -> InternalError:
    """The error for an unknown node. Skipping it would hide its contents from the verifier."""
    return InternalError(f"{reader} does not know the node {type(node).__name__}")


def _expect(stmt: Stmt, kinds: tuple[type[Stmt], ...]) -> None:
    if not isinstance(stmt, kinds):
        raise unknown_node(stmt, "the walk over statements")


def post_order(roots: Iterable[Expr], operands: Operands | None = None) -> Iterator[Expr]:
    """Each distinct node once, operands first, left to right."""
    seen: set[int] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif node.serial not in seen:
            seen.add(node.serial)
            pending.append((node, True))
            below = node.operands if operands is None else tuple(operands(node))
            pending += [(operand, False) for operand in below[::-1]]


def loads(roots: Iterable[Expr]) -> list[Load]:
    nodes = post_order(roots, lambda node: node.operands if node.has_loads else ())
    return [node for node in nodes if isinstance(node, Load)]


def _through_calls(roots: Iterable[Expr]) -> Iterator[Expr]:
    calling = [root for root in roots if root.has_calls]
    return post_order(calling, lambda node: node.operands if node.has_calls else ())


def calls(roots: Iterable[Expr]) -> list[Extern]:
    return [node for node in _through_calls(roots) if isinstance(node, Extern)]


def pointers(roots: Iterable[Expr]) -> list[Pointer]:
    """The pointers in `roots`. The element of each is also among the `loads`."""
    return [node for node in _through_calls(roots) if isinstance(node, Pointer)]


def loaded_values(roots: Iterable[Expr]) -> list[Load]:
    """The loads, without the elements whose address alone is taken."""

    def operands(node: Expr) -> tuple[Expr, ...]:
        below = node.element if isinstance(node, Pointer) else node
        return below.operands if node.has_loads else ()

    return [node for node in post_order(roots, operands) if isinstance(node, Load)]


def _always_evaluated(node: Expr) -> tuple[Expr, ...]:
    if not node.has_loads:
        return ()
    lazy = isinstance(node, Binary) and node.op in (Op.AND, Op.OR) and node.dtype.is_bool
    return node.operands[:1] if lazy or isinstance(node, Select) else node.operands


def evaluated_operands(node: Expr) -> list[tuple[Expr, tuple[Expr, bool] | None]]:
    """Each operand, and the value that a condition must have for it to be evaluated.

    For a pointer, only the indices of its element are evaluated.
    """
    match node:
        case Select(condition, yes, no):
            return [(condition, None), (yes, (condition, True)), (no, (condition, False))]
        case Binary(Op.AND | Op.OR as op, a, b) if node.dtype.is_bool:
            return [(a, None), (b, (a, op is Op.AND))]
        case Pointer(element):
            return [(index, None) for index in element.indices]
    return [(operand, None) for operand in node.operands]


def certain_loads(roots: Iterable[Expr]) -> list[Load]:
    """The loads that are evaluated unconditionally."""
    return [node for node in post_order(roots, _always_evaluated) if isinstance(node, Load)]


def rewrite(
    root: Expr,
    after: Callable[[Expr], Expr] | None = None,
    before: Callable[[Expr], Expr | None] | None = None,
    memo: dict[int, Expr] | None = None,
) -> Expr:
    """Rebuild `root` from its leaves up, each distinct node once.

    `before` may replace a node outright. `after` gets a node whose operands are rewritten.
    """
    done = {} if memo is None else memo
    pending = [(root, False)]
    while pending:
        node, expanded = pending.pop()
        if node.serial in done:
            continue
        if not expanded:
            if before is not None and (replacement := before(node)) is not None:
                done[node.serial] = replacement
                continue
            if node.operands:
                pending.append((node, True))
                pending += [(operand, False) for operand in node.operands[::-1]]
                continue
        result = node
        for operand in node.operands:
            if done[operand.serial] is not operand:
                result = node.with_operands([done[each.serial] for each in node.operands])
                if type(node).with_operands is Expr.with_operands:
                    raise unknown_node(node, "the walk over expressions")
                break
        done[node.serial] = result if after is None else after(result)
    return done[root.serial]


def substitution(mapping: Mapping[Expr, Expr] | Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces variables, or expressions of variables, all at once."""
    replacements = {old.serial: new for old, new in mapping.items()}
    variables = {var for old in mapping for var in old.variables}
    memo: dict[int, Expr] = {}

    def replaced(node: Expr) -> Expr | None:
        return node if variables.isdisjoint(node.variables) else replacements.get(node.serial)

    return lambda expr: rewrite(expr, before=replaced, memo=memo)


def substitute(expr: Expr, mapping: Mapping[Expr, Expr] | Mapping[Var, Expr]) -> Expr:
    return substitution(mapping)(expr)


def load_rewriter(change: Callable[[Load], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `change` to each load, inner loads first."""
    memo: dict[int, Expr] = {}

    def after(node: Expr) -> Expr:
        return change(node) if isinstance(node, Load) else node

    return lambda expr: rewrite(expr, after, lambda node: None if node.has_loads else node, memo)


def redirection(sources: Mapping[Indexable, Indexable]) -> Callable[[Expr], Expr]:
    """A function that makes loads read other tensors at the same indices."""
    return load_rewriter(lambda load: Load(sources.get(load.source, load.source), load.indices))


def bodies(stmt: Stmt) -> tuple[Stmt, ...]:
    match stmt:
        case Block():
            return stmt.stmts
        case If(otherwise=Stmt() as otherwise):
            return stmt.body, otherwise
        case For() | If() | While() | Let() | AllReduce() | OnDevice() | Deferred():
            return (stmt.body,)
    _expect(stmt, _WITHOUT_BODIES)
    return ()


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The expressions that `stmt` itself evaluates, without those of its bodies."""
    match stmt:
        case Store():
            return *stmt.indices, stmt.value
        case Prefetch():
            return stmt.indices
        case For():
            return (stmt.extent,)
        case If() | While():
            return (stmt.condition,)
        case Let() | Evaluate():
            return (stmt.value,)
        case Check():
            return stmt.condition, *stmt.values
        case AllReduce():
            return *stmt.totals, *stmt.terms
        case OnDevice():
            return tuple(extent for _, extent in stmt.extents)
        case Launch(kernel):
            return *kernel.grid, *kernel.block, kernel.shared_bytes, *kernel.scalars
    _expect(stmt, _WITHOUT_EXPRESSIONS)
    return ()


def statements(root: Stmt) -> Iterator[Stmt]:
    """Every statement in `root`, outermost first."""
    pending = [root]
    while pending:
        stmt = pending.pop()
        yield stmt
        pending += bodies(stmt)[::-1]


def all_expressions(root: Stmt) -> list[Expr]:
    return [expr for stmt in statements(root) for expr in expressions(stmt)]


def written_buffers(root: Stmt) -> set[Indexable]:
    stored: set[Indexable] = {stmt.buffer for stmt in statements(root) if isinstance(stmt, Store)}
    return stored | {each.element.source for each in pointers(all_expressions(root)) if each.writes}


def declared_buffers(stmt: Stmt) -> set[Buffer]:
    return {buffer for s in statements(stmt) if isinstance(s, Block) for buffer in s.buffers}


def used_buffers(root: Stmt) -> list[Buffer]:
    """The buffers that `root` reads, writes or prefetches, in a repeatable order."""
    stmts = list(statements(root))
    named = [stmt.buffer for stmt in stmts if isinstance(stmt, Store | Prefetch)]
    named += [b for stmt in stmts if isinstance(stmt, Launch) for b in stmt.kernel.buffers]
    named += [stmt.report for stmt in stmts if isinstance(stmt, Collect)]
    read = [load.source for load in loads(all_expressions(root))]
    return [buffer for buffer in dict.fromkeys([*read, *named]) if isinstance(buffer, Buffer)]


def outer_buffers(root: Stmt) -> list[Buffer]:
    """The buffers that `root` uses and does not declare."""
    own = declared_buffers(root)
    return [buffer for buffer in used_buffers(root) if buffer not in own]


def outer_variables(root: Stmt) -> list[Var]:
    """The variables that `root` and the shapes of its buffers use, and that it does not bind."""
    buffers = (*used_buffers(root), *declared_buffers(root))
    sizes = [size for each in buffers for size in (*each.shape, *(each.strides or ()))]
    used = {var for expr in all_expressions(root) + sizes for var in expr.variables}
    used -= {each.var for each in statements(root) if isinstance(each, For | Let)}
    used -= {var for e in statements(root) if isinstance(e, OnDevice) for _, var in e.indices}
    return sorted(used, key=lambda var: var.serial)


def map_bodies(stmt: Stmt, change: Callable[[Stmt], Stmt]) -> Stmt:
    match stmt:
        case Block():
            return block([change(each) for each in stmt.stmts], stmt.buffers)
        case If():
            otherwise = None if stmt.otherwise is None else change(stmt.otherwise)
            return If(stmt.condition, change(stmt.body), otherwise, stmt.reason)
        case For() | While() | Let() | AllReduce() | OnDevice() | Deferred():
            return replace(stmt, body=change(stmt.body))
    _expect(stmt, _WITHOUT_BODIES)
    return stmt


def map_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """`stmt` with its own expressions changed, and its bodies as they were."""
    match stmt:
        case Store():
            return Store(stmt.buffer, tuple(map(change, stmt.indices)), change(stmt.value))
        case Prefetch():
            return replace(stmt, indices=tuple(map(change, stmt.indices)))
        case For():
            return replace(stmt, extent=change(stmt.extent))
        case If():
            return If(change(stmt.condition), stmt.body, stmt.otherwise, stmt.reason)
        case While():
            return While(change(stmt.condition), stmt.body)
        case Evaluate():
            return Evaluate(change(stmt.value))
        case Let():
            return Let(stmt.var, change(stmt.value), stmt.body)
        case Check():
            return Check(change(stmt.condition), stmt.complaint, tuple(map(change, stmt.values)))
        case AllReduce():
            totals, terms = tuple(map(change, stmt.totals)), tuple(map(change, stmt.terms))
            return replace(stmt, totals=totals, terms=terms)
        case OnDevice():
            return replace(stmt, extents=tuple((axis, change(n)) for axis, n in stmt.extents))
    # The expressions of a launch belong to its kernel, which is final.
    _expect(stmt, (*_WITHOUT_EXPRESSIONS, Launch))
    return stmt


def map_all_expressions(root: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    def visit(stmt: Stmt) -> Stmt:
        return map_bodies(map_expressions(stmt, change), visit)

    return visit(root)


Place = tuple[Buffer, tuple[Expr, ...]]


def relocate(root: Stmt, moves: Mapping[Buffer, Callable[[tuple[Expr, ...]], Place]]) -> Stmt:
    """`root` with each access to these buffers redirected by `moves`. Declarations stay."""

    def moved(buffer: Indexable, indices: tuple[Expr, ...]) -> Place:
        assert isinstance(buffer, Buffer)
        return moves[buffer](indices) if buffer in moves else (buffer, indices)

    change = load_rewriter(lambda load: Load(*moved(load.source, load.indices), load.speculative))

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_bodies(map_expressions(stmt, change), visit)
        return Store(*moved(stmt.buffer, stmt.indices), stmt.value) if type(stmt) is Store else stmt

    return visit(root)


def into(buffer: Buffer, *leading: Expr) -> Callable[[tuple[Expr, ...]], Place]:
    """A move for `relocate`: to `buffer`, with `leading` put before the indices."""
    return lambda indices: (buffer, (*leading, *indices))


def replace_buffers(root: Stmt, replacements: Mapping[Buffer, Buffer], *leading: Expr) -> Stmt:
    """`root` with these buffers replaced, in declarations and in accesses."""
    moves = {old: into(new, *leading) for old, new in replacements.items()}
    return redeclare(relocate(root, moves), replacements) if replacements else root


def redeclare(root: Stmt, replacements: Mapping[Buffer, Buffer | None]) -> Stmt:
    """`root` with the declarations of these buffers replaced, or dropped where None."""
    stmt = map_bodies(root, lambda body: redeclare(body, replacements))
    if not isinstance(stmt, Block):
        return stmt
    return block(stmt.stmts, [new for old in stmt.buffers if (new := replacements.get(old, old))])


def substitute_in(root: Stmt, mapping: Mapping[Var, Expr]) -> Stmt:
    return map_all_expressions(root, substitution(mapping))


_recursion_lock = safe_lock()
_saved_limits: list[int] = []


@contextlib.contextmanager
def deep_recursion() -> Iterator[None]:
    """Let Python recurse as deep as a program can nest.

    Only calls from Python straight to Python are safe this deep. Recursing through a generator,
    `map` or `sum` would use up the C stack.
    """
    with _recursion_lock:
        _saved_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(max(_saved_limits[0], 20 * MAX_DEPTH))
    try:
        yield
    finally:
        with _recursion_lock:
            sys.setrecursionlimit(_saved_limits.pop())
