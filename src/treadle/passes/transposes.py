"""Transpose in registers: turn gathers of neighbouring columns into loads of rows, and shuffles."""

from collections import defaultdict

from treadle.arith.linear import Linear
from treadle.ir.expr import ONE, Call, Expr, IntImm, Load, Ramp, index_constant
from treadle.ir.stmt import Block, For, If, Stmt, Store, block
from treadle.ir.walk import certain_loads, load_rewriter, map_bodies, map_expressions

# The call whose operands are the rows of a square tile, and then the number of the column it gives.
COLUMN = "column"
_LEAST_LANES, _MOST_LANES = 4, 16


def _columns(stores: list[Store]) -> dict[int, Expr]:
    """By serial: a replacement for each load that is a column of a tile which is read whole."""
    written = {each.buffer for each in stores}
    tiles: dict[object, dict[int, Load]] = defaultdict(dict)
    for load in certain_loads([each.value for each in stores]):
        (offset,), lanes = load.indices, load.dtype.lanes
        if isinstance(offset, Ramp) and not load.speculative and load.source not in written:
            is_near = isinstance(offset.stride, IntImm) and abs(offset.stride.value) < lanes
            if _LEAST_LANES <= lanes <= _MOST_LANES and not is_near and not offset.has_loads:
                first = Linear.of(offset.base)
                tiles[load.source, first.key, offset.stride.serial, lanes][first.constant] = load
    found: dict[int, Expr] = {}
    for loads in tiles.values():
        for start in sorted(loads):
            load = loads[start]
            (offset,), lanes = load.indices, load.dtype.lanes
            columns = [loads.get(start + at) for at in range(lanes)]
            if load.serial in found or any(each is None for each in columns):
                continue
            base, stride = map(Linear.of, offset.operands)
            ramps = [Ramp((base + stride * at).expr(), ONE, lanes) for at in range(lanes)]
            rows = [Load(load.source, [each]) for each in ramps]
            for at, each in enumerate(columns):
                assert each is not None
                found[each.serial] = Call(load.dtype, COLUMN, [*rows, index_constant(at)])
    return found


def transpose_in_registers(stmt: Stmt) -> Stmt:
    """Needs vectorized code. Under a mask, a lane's row may not exist, so nothing is done there."""
    test = (
        stmt.condition if isinstance(stmt, If) else stmt.extent if isinstance(stmt, For) else None
    )
    if test is not None and test.dtype.lanes > 1:
        return stmt
    stmt = map_bodies(stmt, transpose_in_registers)
    if not isinstance(stmt, Block):
        return stmt
    stores = [each for each in stmt.stmts if isinstance(each, Store)]
    if len(stores) < _LEAST_LANES or not (columns := _columns(stores)):
        return stmt
    change = load_rewriter(lambda load: columns.get(load.serial, load))
    stmts = [map_expressions(e, change) if isinstance(e, Store) else e for e in stmt.stmts]
    return block(stmts, stmt.buffers)
