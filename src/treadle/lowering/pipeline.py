"""The passes that take a lowered function to what the CPU code generator accepts."""

from collections.abc import Callable
from dataclasses import replace

from treadle.ir.check import check_well_formed
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Function, Stmt
from treadle.lowering.passes.accumulators import promote_accumulators
from treadle.lowering.passes.flatten import flatten_accesses
from treadle.lowering.passes.loop_kinds import settle_loop_kinds
from treadle.lowering.passes.partition import partition_loops
from treadle.lowering.passes.prefetch import insert_prefetches
from treadle.lowering.passes.simplify import facts_of_arguments, tighten
from treadle.lowering.passes.strip_mine import strip_mine
from treadle.lowering.passes.unroll import check_unrolled_size, unroll_loops
from treadle.lowering.passes.vectorize import vectorize_loops
from treadle.target import host_caches

# The tests turn this on, so that a malformed function names the pass that made it.
check_every_pass = False


def prepare_for_cpu(function: Function, vector_bytes: int) -> Function:
    facts = facts_of_arguments(function.params)
    arguments = {each for each in function.params if isinstance(each, Buffer)}
    passes: list[tuple[str, Callable[[Stmt], Stmt]]] = [
        ("settling loop kinds", settle_loop_kinds),
        # A guard that becomes a loop bound no longer stands in the way of the passes below.
        ("trimming loops", lambda body: tighten(body, facts)),
        # Needs the initial store beside its loop, so it runs before anything copies them.
        ("promoting accumulators", lambda body: promote_accumulators(body, arguments)),
        # Leaves tail guards for partitioning to peel.
        ("strip-mining", lambda body: tighten(strip_mine(body, facts, vector_bytes), facts)),
        ("checking code size", check_unrolled_size),
        # Before unrolling, while a tile's guards are still one guard in a loop.
        ("partitioning loops", lambda body: partition_loops(body, facts)),
        ("unrolling", lambda body: tighten(unroll_loops(body), facts)),
        # The last pass to see dimensions. Nothing is simplified after it.
        ("flattening", lambda body: flatten_accesses(body, facts)),
        # On flat offsets, while a row is still one vector loop.
        ("prefetching", lambda body: insert_prefetches(body, host_caches())),
        # On flat offsets, where adjacent lanes show as a stride of one.
        ("vectorizing", lambda body: vectorize_loops(body, vector_bytes)),
    ]
    for name, run in passes:
        function = replace(function, body=run(function.body))
        if check_every_pass:
            check_well_formed(function, name)
    return function
