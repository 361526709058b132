"""Find the buffers of which only a window of rows is ever needed: sliding stages, and scans."""

from collections.abc import Iterator

from treadle.arith.facts import Facts, inequalities
from treadle.arith.linear import Linear
from treadle.arith.simplify import linear
from treadle.errors import ScheduleError
from treadle.ir.expr import Expr, IntImm, Var
from treadle.ir.memory import Buffer, Slide
from treadle.ir.stmt import Block, For, LoopKind, Stmt, Store
from treadle.ir.walk import expressions, loads, used_buffers
from treadle.lowering.nest import Nest
from treadle.passes.strided_arguments import needing_compact_rows
from treadle.passes.traversal import bodies_with_facts

# A scan whose steps look further back than this is stored whole.
_MOST_KEPT_ROWS = 64


def _skips_no_first_iterations(host: Nest, var: Var) -> bool:
    """Whether the host's guards, once false, stay false for the rest of the loop."""
    guards = [host.expand(each) for each in host.domain_guards]
    guards += [guard for _, guard in host.tail_guards()]
    if host.reduction is not None:
        guards.append(host.expand(host.reduction.condition))
    for guard in (each for each in guards if var in each.variables):
        forms = inequalities(guard)
        if len(forms) != 1 or forms[0].without(var).mentions(var) or forms[0].terms[var] > 0:
            return False
    return True


def slide_of(nest: Nest) -> Slide | None:
    """How the region of a stage that was asked to roll moves, if that lets it keep any rows."""
    plan, host, level = nest.stage.plan, nest.host, nest.placement.level
    if plan.rolling is None or host is None or not level:
        return None
    loop, facts = host.loops[level - 1], nest.placement.facts
    if (stored := plan.rolling.stored_at) is not None:
        position = host.stage.plan.innermost_piece(stored.axis)
        is_host = stored.host is host.stage.declared and position is not None
        if is_host and position is not None and position >= level - 1:
            if position >= level:
                raise ScheduleError(
                    f"{nest.stage.name} is stored at {stored.axis.name}, inside the loop "
                    f"{loop.axis.name} at which it is computed",
                    source=stored.source,
                    hint="give store_at a loop further out",
                )
            return None
    moving = [at for at, each in enumerate(nest.windows) if loop.var in each.start.variables]
    if loop.options.kind is not LoopKind.SERIAL or len(moving) != 1 or nest.stage.is_tensorized:
        return None
    (at,), var = moving, loop.var
    start, extent = linear(nest.windows[at].start, facts), nest.windows[at].extent
    step = start.terms.get(var, 0)
    is_steady = isinstance(extent, IntImm) and 0 < step < extent.value
    if (
        not is_steady
        or start.without(var).mentions(var)
        or not _skips_no_first_iterations(host, var)
    ):
        return None
    # Each iteration must compute its whole window, whatever part of it that iteration reads.
    for dimension, window in enumerate(nest.windows):
        for clip in window.clips:
            is_window = clip.low.expr() is start.expr() and clip.extent.expr() is extent
            is_fixed = not (clip.low.mentions(var) or clip.high.mentions(var))
            if not (is_fixed or (dimension == at and is_window)):
                return None
    return Slide(var, at, step)


def _rows(stmt: Stmt, buffer: Buffer, facts: Facts) -> Iterator[tuple[Expr, bool, Facts]]:
    """The first index of each access, whether it stores, and the facts there."""
    if isinstance(stmt, Store) and stmt.buffer is buffer:
        yield stmt.indices[0], True, facts
    yield from (
        (e.indices[0], False, facts) for e in loads(expressions(stmt)) if e.source is buffer
    )
    for body, inner in bodies_with_facts(stmt, facts):
        yield from _rows(body, buffer, inner)


def rows_to_keep(body: Stmt, buffer: Buffer, facts: Facts) -> int:
    """How many of a scan's latest rows its steps and its readers need, or zero for all."""
    parts = [
        e for e in (body.stmts if isinstance(body, Block) else ()) if buffer in used_buffers(e)
    ]
    if not buffer.shape or buffer in needing_compact_rows(body):
        return 0
    accesses = [list(_rows(each, buffer, facts)) for each in parts]
    at = max((at for at, own in enumerate(accesses) if any(e[1] for e in own)), default=0)
    if not parts or not isinstance(time := parts[at], For) or time.kind is not LoopKind.SERIAL:
        return 0
    ahead = [(Linear.of(row) - Linear.of(time.var), stores) for row, stores, _ in accesses[at]]
    written = {form.constant for form, stores in ahead if stores}
    if any(form.terms for form, _ in ahead) or written != {max(e.constant for e, _ in ahead)}:
        return 0
    (first,) = written
    # The first rows come before the loop, and the readers of the last ones after it.
    if any(
        known.greatest(Linear.of(row)) >= first for own in accesses[:at] for row, _, known in own
    ):
        return 0
    end = Linear.of(time.extent) + first
    depths = [
        known.greatest(end - Linear.of(row)) for own in accesses[at + 1 :] for row, _, known in own
    ]
    kept = max(first, *depths, *(first - form.constant + 1 for form, _ in ahead))
    return kept if kept <= _MOST_KEPT_ROWS and not facts.proves(-end + kept) else 0
