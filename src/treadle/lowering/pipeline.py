"""The passes that take a lowered function to what a code generator accepts."""

from collections.abc import Callable
from dataclasses import replace

from treadle.arith.facts import Facts
from treadle.ir.check import check_well_formed
from treadle.ir.expr import Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Function, OnDevice, Stmt
from treadle.ir.walk import outer_buffers
from treadle.lowering.gpu.all_reduce import expand_all_reduces
from treadle.lowering.gpu.barriers import place_barriers
from treadle.lowering.gpu.bind import bind_threads
from treadle.lowering.gpu.converge import converge
from treadle.lowering.gpu.double_buffer import double_buffer
from treadle.lowering.gpu.host import launch_kernels
from treadle.lowering.gpu.launch import launch
from treadle.lowering.gpu.ownership import check_block_ownership
from treadle.lowering.gpu.registers import unroll_only_over_registers, unroll_over_registers
from treadle.lowering.gpu.team import Team
from treadle.lowering.gpu.vector_copies import strip_vectors
from treadle.lowering.gpu.vector_dtypes import split_vector_dtypes
from treadle.lowering.gpu.virtual_threads import interleave_virtual_threads
from treadle.lowering.gpu.warp_memory import place_warp_memory
from treadle.lowering.passes.accumulators import promote_accumulators
from treadle.lowering.passes.flatten import flatten_accesses
from treadle.lowering.passes.loop_kinds import settle_loop_kinds
from treadle.lowering.passes.partition import partition_kernel, partition_loops
from treadle.lowering.passes.prefetch import insert_prefetches
from treadle.lowering.passes.simplify import (
    drop_implied_guards,
    facts_of_arguments,
    simplify_statement,
    tighten,
)
from treadle.lowering.passes.strip_mine import strip_mine
from treadle.lowering.passes.unroll import check_unrolled_size, unroll_loops
from treadle.lowering.passes.vectorize import vectorize_loops
from treadle.target import Gpu, host_caches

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


def prepare_for_gpu(function: Function, gpu: Gpu) -> Function:
    """Host code whose launches hold the final kernels."""
    function = split_vector_dtypes(function)
    return launch_kernels(function, lambda kernel, name, facts: _kernel(kernel, name, facts, gpu))


def _kernel(kernel: OnDevice, name: str, host_facts: Facts, gpu: Gpu) -> Stmt:
    team = Team(kernel, host_facts, gpu)
    facts = team.facts
    passes: list[tuple[str, Callable[[Stmt], Stmt]]] = [
        ("binding threads", lambda body: simplify_statement(bind_threads(body, team), facts)),
        (
            "checking a scan",
            lambda b: check_block_ownership(b, team) if kernel.is_persistent else b,
        ),
        # Before anything copies a loop, while a virtual thread's buffers are still its own.
        ("interleaving virtual threads", interleave_virtual_threads),
        ("strip-mining", lambda body: simplify_statement(strip_vectors(body, facts), facts)),
        ("checking code size", check_unrolled_size),
        ("merging guards", lambda body: drop_implied_guards(body, facts)),
        ("placing warp memory", lambda body: place_warp_memory(body, team)),
        (
            "reducing across threads",
            lambda body: simplify_statement(expand_all_reduces(body, team), facts),
        ),
        # Before the barriers, which a total that is kept in registers does not need.
        ("promoting accumulators", lambda body: promote_accumulators(body, outer_buffers(body))),
        ("double buffering", lambda body: simplify_statement(double_buffer(body, team), facts)),
        # Before partitioning, which would give those loops bounds that vary.
        ("unrolling over registers", unroll_over_registers),
        (
            "partitioning",
            lambda body: partition_kernel(
                body, facts, team.blocks, team.threads, unroll_only_over_registers
            ),
        ),
        # Storage is settled now.
        ("placing barriers", lambda body: place_barriers(body, team)),
        # Nothing may move a statement under a guard after this.
        ("converging", lambda body: simplify_statement(converge(body, team), facts)),
        ("flattening", lambda body: flatten_accesses(body, facts)),
    ]
    body = kernel.body
    given: tuple[Buffer | Var, ...] = (*outer_buffers(body), *team.variables)
    for title, run in passes:
        body = run(body)
        if check_every_pass:
            check_well_formed(Function(name, given, frozenset(), body), title)
    return launch(body, name, team)
