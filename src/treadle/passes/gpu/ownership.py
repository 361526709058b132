"""Check that in a single-kernel scan, each block reads only the state that it writes."""

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear, factors, product
from treadle.arith.simplify import linear
from treadle.errors import ScheduleError
from treadle.ir.expr import Load, Var
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.stmt import Stmt, Store
from treadle.ir.walk import expressions, loads
from treadle.passes.gpu.accesses import cyclic_layouts
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.traversal import with_facts

Access = tuple[Load, Facts]


def check_block_ownership(body: Stmt, config: LaunchConfig) -> Stmt:
    """Blocks cannot wait for each other, so none may read what another writes."""
    found = list(with_facts(body, config.facts)) if config.is_persistent else []
    stores = [(Load(s.buffer, s.indices), facts) for s, facts in found if isinstance(s, Store)]
    reads = [(load, facts) for stmt, facts in found for load in loads(expressions(stmt))]
    for buffer in dict.fromkeys(load.source for load, _ in stores):
        assert isinstance(buffer, Buffer)
        own_reads = [each for each in reads if each[0].source is buffer]
        if buffer.scope.sharing is not Sharing.GRID or not own_reads:
            continue
        writes = [each for each in stores if each[0].source is buffer]
        for block in config.blocks:
            for read in own_reads:
                if others := [w for w in writes if not _same_block(w, read, block, buffer)]:
                    raise ScheduleError(
                        f"the scan {config.stage} cannot be one kernel: along {block.name}, a "
                        f"block reads {read[0]}, which another may write as {others[0][0]}, and "
                        "blocks cannot wait for each other",
                        source=config.source,
                        hint="bind init and update to blocks alike, on an axis that update does "
                        "not read across; or leave out env_threads, to launch each time step",
                    )
    return body


def _same_block(write: Access, read: Access, block: Var, buffer: Buffer) -> bool:
    pinned = [(f.least(Linear.of(block)), f.greatest(Linear.of(block))) for _, f in (write, read)]
    if pinned[0] == pinned[1] and pinned[0][0] == pinned[0][1]:
        return True
    layouts = [cyclic_layouts(buffer, load.indices, block, facts) for load, facts in (write, read)]
    if layouts[0] & layouts[1]:
        return True
    for dimension, index in enumerate(write[0].indices):
        run = _run_of(linear(index, write[1]), block)
        offsets = [
            (linear(load.indices[dimension], facts) - run * Linear.of(block), facts)
            for load, facts in (write, read)
        ]
        if all(
            facts.proves(offset) and facts.proves(run - 1 - offset) for offset, facts in offsets
        ):
            return True
    return False


def _run_of(index: Linear, block: Var) -> Linear:
    """How far `index` moves from one block to the next."""
    run = Linear.of(0)
    for atom, scale in index.terms.items():
        others = [each for each in factors(atom) if each is not block]
        if len(others) == len(factors(atom)) - 1:
            run += product(others) * scale
    return run
