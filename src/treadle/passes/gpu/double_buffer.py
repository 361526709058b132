"""Double buffering: fetch the next iteration's shared region while this one's is read."""

from collections.abc import Collection
from dataclasses import replace

from treadle.arith.linear import Linear
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Op, index_constant
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import Block, For, If, LoopKind, Stmt, block
from treadle.ir.walk import (
    declared_buffers,
    into,
    loads,
    map_bodies,
    outer_buffers,
    relocate,
    replace_buffers,
    substitute_in,
    written_buffers,
)
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.memory import bytes_of, is_shared
from treadle.passes.reasons import Reason, under
from treadle.passes.remarks import Topic, remark

_TWO = index_constant(2)


def double_buffer(body: Stmt, config: LaunchConfig) -> Stmt:
    """A buffer stays single where two would not fit, or its region cannot be filled early."""
    shared = [buffer for buffer in declared_buffers(body) if is_shared(buffer)]
    asked = {
        b: replace(b, double_buffered=False) for b in declared_buffers(body) if b.double_buffered
    }
    if not asked:
        return body
    sizes = [bytes_of(each, config.facts) * (1 + each.double_buffered) for each in shared]
    fits = config.facts.greatest(sum(sizes, Linear.of(0))) <= config.gpu.shared_bytes

    def visit(stmt: Stmt) -> Stmt:
        stmt = map_bodies(stmt, visit)
        if isinstance(stmt, For) and stmt.kind in (LoopKind.SERIAL, LoopKind.UNROLLED):
            return _pipelined(stmt, asked)
        return stmt

    body = visit(body) if fits else body
    why = "it must be a shared stage in a serial loop, and read nothing that the loop writes"
    for buffer in asked.keys() & declared_buffers(body):
        cause = why if fits else "two copies would not fit in shared memory"
        hint = "attach it to a serial loop, in shared scope" if fits else "use smaller tiles"
        remark(Topic.SLOW_STORAGE, buffer, f"is not double-buffered: {cause}", hint)
    # From here on, the flag means that the first dimension picks a half.
    return replace_buffers(body, asked)


def _pipelined(loop: For, asked: Collection[Buffer]) -> Stmt:
    guards, body = [], loop.body
    while isinstance(body, If) and body.otherwise is None:
        guards.append(body)
        body = body.body
    changing = written_buffers(loop)
    tested = loads(guard.condition for guard in guards)
    if not isinstance(body, Block) or any(load.source in changing for load in tested):
        return loop

    def fills(buffer: Buffer) -> list[Stmt]:
        return [each for each in body.stmts if buffer in written_buffers(each)]

    def is_self_contained(buffer: Buffer) -> bool:
        return changing.isdisjoint(set(outer_buffers(block(fills(buffer)))) - {buffer})

    own = [b for b in body.buffers if b in asked and b.scope.sharing is Sharing.BLOCK]
    halves = {buffer: buffer.stacked([_TWO]) for buffer in own if is_self_contained(buffer)}
    if not halves:
        return loop
    for buffer in halves:
        text = f"has two copies, one filled an iteration of {loop.var.name} ahead"
        remark(Topic.STORAGE, buffer, text)
    early = [each for buffer in halves for each in fills(buffer)]

    def in_its_half(stmts: list[Stmt], own: list[Buffer]) -> Stmt:
        half = Binary(Op.FLOORMOD, loop.var, _TWO)
        moves = {old: into(new, half) for old, new in halves.items()}
        return under(guards, relocate(block(stmts, own), moves))

    def fetch(number: Expr) -> Stmt:
        stmt = substitute_in(in_its_half(early, []), {loop.var: number})
        why = Reason(f"{loop.var.name} may have no iteration left to fetch", next(iter(halves)))
        return If(Binary(Op.LT, number, loop.extent), stmt, reason=why)

    rest = [each for each in body.stmts if each not in early]
    work = in_its_half(rest, [buffer for buffer in body.buffers if buffer not in halves])
    pipelined = replace(loop, body=block([fetch(Binary(Op.ADD, loop.var, ONE)), work]))
    return block([fetch(ZERO), pipelined], list(halves.values()))
