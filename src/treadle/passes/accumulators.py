"""Keep a reduction's accumulators in registers (scalar replacement).

A loop that updates the same few elements in every iteration gets a small private buffer for them.
Its indices become constants once the loops over it are unrolled, so it never touches memory.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from treadle.arith.linear import Linear
from treadle.ir.expr import ZERO, Binary, Expr, IntImm, Load, Op, Var
from treadle.ir.memory import LOCAL, Buffer
from treadle.ir.stmt import Barrier, Block, For, If, Let, LoopKind, Stmt, Store, While, block
from treadle.ir.walk import (
    all_expressions,
    bodies,
    expressions,
    load_rewriter,
    loads,
    map_bodies,
    map_expressions,
    pointers,
    statements,
)

# No register file holds more.
_LARGEST_TILE_BYTES = 2048

Path = list[Stmt]


def promote_accumulators(stmt: Stmt, arguments: Collection[Buffer]) -> Stmt:
    done: list[Stmt] = []
    for each in stmt.stmts if isinstance(stmt, Block) else [stmt]:
        promoted = each
        if isinstance(each, For) and each.kind is LoopKind.SERIAL:
            promoted = _promote_all(each, done, arguments)
        if promoted is each and isinstance(each, Block):
            promoted = promote_accumulators(each, arguments)
        elif promoted is each:
            promoted = map_bodies(each, lambda body: promote_accumulators(body, arguments))
        done.append(promoted)
    return block(done, stmt.buffers if isinstance(stmt, Block) else ())


def _stores(stmt: Stmt, path: Path) -> list[tuple[Store, Path]]:
    """Each store, with the statements around it."""
    if isinstance(stmt, Store):
        return [(stmt, path)]
    return [found for body in bodies(stmt) for found in _stores(body, [*path, stmt])]


def _promote_all(loop: For, earlier: list[Stmt], arguments: Collection[Buffer]) -> Stmt:
    """Promote the accumulators of `loop`. An initial store is taken off the end of `earlier`."""
    before: list[Stmt] = []
    after: list[Stmt] = []
    registers, result, certain = [], loop, False
    for store, path in _stores(loop, []):
        if loop.var in {var for index in store.indices for var in index.variables}:
            continue
        tile = _tile(store, path, arguments)
        if tile is None or not _is_only_access(store, loop):
            continue
        element = Load(store.buffer, store.indices)
        nest, is_unconditional = _tile_nest(path, tile)
        initial = _initial_store(earlier[-1], store, nest) if earlier and not before else None
        if initial is None and (certain or not is_unconditional):
            continue
        name, shape = f"{store.buffer.name}.total", tuple(each.extent for each in tile)
        held = Buffer(name, shape, store.buffer.dtype, store.buffer.source, LOCAL)
        place = tuple(each.var for each in tile)
        if initial is not None:
            earlier.pop()
            certain, (start, nest) = True, initial
        before.append(_wrap(nest, Store(held, place, start if initial else element)))
        after.append(_wrap(nest, Store(store.buffer, store.indices, Load(held, place))))
        result = replace(result, body=_redirect(result.body, store.buffer, held, place))
        registers.append(held)
    if not registers:
        return loop
    promoted = block([*before, result, *after], registers)
    # Without an initial store, the elements are known to exist only if the loop runs.
    why = f"accumulators are loaded only if {loop.var.name} runs, which shows that they exist"
    return promoted if certain else If(Binary(Op.LT, ZERO, loop.extent), promoted, reason=why)


def _tile(store: Store, path: Path, arguments: Collection[Buffer]) -> list[For] | None:
    """The loops over the elements that `store` updates, if those can live in registers."""
    used = {var for index in store.indices for var in index.variables}
    tile = [each for each in path if isinstance(each, For) and each.var in used]
    sizes = {each.var: each.extent.value for each in tile if isinstance(each.extent, IntImm)}
    count = math.prod(sizes.values())
    if (
        len(sizes) < len(tile)
        or any(each.kind not in (LoopKind.UNROLLED, LoopKind.VECTORIZED) for each in tile)
        or any(isinstance(each, Block) and store.buffer in each.buffers for each in path)
        or any(isinstance(each, Let) and each.var in used for each in path)
        or store.value.dtype is not store.buffer.dtype
        or any(index.has_loads for index in store.indices)
        or count * store.buffer.dtype.bytes > _LARGEST_TILE_BYTES
        or not _is_one_to_one(store.indices, sizes)
    ):
        return None
    is_its_own_tile = store.buffer not in arguments and store.buffer.element_count == count
    return None if is_its_own_tile else tile


def _is_one_to_one(indices: Sequence[Expr], sizes: dict[Var, int]) -> bool:
    """Whether different iterations of the tile's loops reach different elements."""
    determined: set[Var] = set()
    for form in map(Linear.of, indices):
        present = [var for var in sizes if form.mentions(var)]
        if any(form.without(var).mentions(var) for var in present):
            continue
        span = 0
        for scale, size in sorted((abs(form.terms[var]), sizes[var]) for var in present):
            if scale <= span:
                break
            span += scale * (size - 1)
        else:
            determined.update(present)
    return len(determined) == len(sizes)


def _is_only_access(store: Store, loop: For) -> bool:
    """Whether `loop` touches the buffer only to update this element."""
    if any(each.element.source is store.buffer for each in pointers(all_expressions(loop))):
        return False
    if any(isinstance(each, Barrier | While) for each in statements(loop)):
        return False
    writes = [each for each in statements(loop) if isinstance(each, Store)]
    reads = [load for load in loads(all_expressions(loop)) if load.source is store.buffer]
    is_update = len(reads) == 1 and reads[0] is Load(store.buffer, store.indices)
    # If each iteration writes it before reading it, it is no accumulator and may be uninitialised.
    earlier = itertools.takewhile(lambda each: each is not store, statements(loop))
    first = loads([store.value, *(expr for each in earlier for expr in expressions(each))])
    is_update = is_update and any(load is reads[0] for load in first)
    return is_update and sum(each.buffer is store.buffer for each in writes) == 1


def _tile_nest(path: Path, tile: list[For]) -> tuple[list[For | If], bool]:
    """The tile's loops and guards, and whether the store always runs inside those."""
    others = {each.var for each in path if isinstance(each, For | Let) and each not in tile}
    nest: list[For | If] = []
    is_unconditional = True
    for each in path[1:]:
        if isinstance(each, For) and each in tile:
            nest.append(each)
        elif isinstance(each, For):
            is_unconditional &= isinstance(each.extent, IntImm)
        elif isinstance(each, If):
            varies = each.condition.has_loads or not others.isdisjoint(each.condition.variables)
            if varies or each.otherwise is not None:
                is_unconditional = False
            else:
                nest.append(each)
    return nest, is_unconditional


def _initial_store(
    stmt: Stmt, update: Store, nest: list[For | If]
) -> tuple[Expr, list[For | If]] | None:
    """The value and the nest of `stmt`, if it sets every element that `update` can reach."""
    own: list[For | If] = []
    while isinstance(stmt, For) or (isinstance(stmt, If) and stmt.otherwise is None):
        own.append(stmt)
        stmt = stmt.body

    def loops(parts: list[For | If]) -> set[tuple[int, int]]:
        return {(each.var.serial, each.extent.serial) for each in parts if isinstance(each, For)}

    def guards(parts: list[For | If]) -> set[int]:
        return {each.condition.serial for each in parts if isinstance(each, If)}

    if (
        isinstance(stmt, Store)
        and Load(stmt.buffer, stmt.indices) is Load(update.buffer, update.indices)
        and loops(own) == loops(nest)
        and guards(own) <= guards(nest)
        and all(load.source is not update.buffer for load in loads([stmt.value]))
    ):
        return stmt.value, own
    return None


def _wrap(nest: Sequence[For | If], stmt: Stmt) -> Stmt:
    for each in reversed(nest):
        stmt = replace(each, body=stmt)
    return stmt


def _redirect(root: Stmt, old: Buffer, new: Buffer, place: tuple[Expr, ...]) -> Stmt:
    rewrite = load_rewriter(lambda load: Load(new, place) if load.source is old else load)

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_bodies(map_expressions(stmt, rewrite), visit)
        return Store(new, place, stmt.value) if type(stmt) is Store and stmt.buffer is old else stmt

    return visit(root)
