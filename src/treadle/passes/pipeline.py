"""The passes that take a lowered function to what a code generator accepts, in order.

They run in two halves. `arrange` moves accesses, deletes guards and places barriers. The verifier
reads its result. `finish` then unrolls, flattens and vectorizes.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from treadle.arith.facts import Facts
from treadle.ir.check import check_well_formed
from treadle.ir.memory import Buffer
from treadle.ir.pairs import without_pairs
from treadle.ir.stmt import NOTHING, Barrier, For, Function, LoopKind, OnDevice, Prefetch, Stmt
from treadle.ir.walk import map_all_expressions, map_bodies, outer_buffers
from treadle.passes.accumulators import promote_accumulators
from treadle.passes.flatten import flatten_accesses
from treadle.passes.folding import fold_storage
from treadle.passes.footprints import forget_footprints
from treadle.passes.gpu.all_reduce import expand_all_reduces
from treadle.passes.gpu.barriers import place_barriers
from treadle.passes.gpu.bind import bind_threads
from treadle.passes.gpu.double_buffer import double_buffer
from treadle.passes.gpu.host import legalise_host, map_kernels
from treadle.passes.gpu.launch import launch
from treadle.passes.gpu.launch_config import LaunchConfig
from treadle.passes.gpu.ownership import check_block_ownership
from treadle.passes.gpu.registers import unroll_over_registers
from treadle.passes.gpu.uniform_barriers import make_barriers_uniform
from treadle.passes.gpu.vector_copies import strip_vectors
from treadle.passes.gpu.vector_dtypes import split_vector_dtypes
from treadle.passes.gpu.virtual_threads import interleave_virtual_threads
from treadle.passes.gpu.warp_memory import place_warp_memory
from treadle.passes.loop_kinds import legalise_loop_kinds
from treadle.passes.partition import partition_kernel, partition_loops
from treadle.passes.prefetch import insert_prefetches
from treadle.passes.reciprocal_roots import expand_reciprocal_roots
from treadle.passes.simplify import (
    drop_implied_guards,
    facts_of_arguments,
    simplify_statement,
    tighten,
)
from treadle.passes.spread_prefetches import spread_prefetches
from treadle.passes.storage_reuse import reuse_storage
from treadle.passes.strip_mine import strip_mine
from treadle.passes.transposes import transpose_in_registers
from treadle.passes.unroll import check_unrolled_size, unroll_loops, unroll_single_iterations
from treadle.passes.vectorize import vectorize_loops
from treadle.target.cpu import Processor
from treadle.target.gpu import Gpu

# The tests turn this on, so that a malformed function names the pass that made it.
check_every_pass = False


class PortableC:
    """The machine for serial C code, which runs anywhere."""


Machine = Processor | Gpu | PortableC
# Called with the title of each pass, and the function that it leaves.
Observer = Callable[[str, Function], None]
Pass = tuple[str, Callable[[Stmt], Stmt]]
KernelPass = Callable[[Stmt, LaunchConfig], Stmt]


def arrange(function: Function, machine: Machine, observe: Observer | None = None) -> Function:
    """The result's accesses still have dimensions, and on a GPU its kernels have their barriers."""
    function = replace(function, body=expand_reciprocal_roots(function.body))
    if isinstance(machine, Processor):
        return _arrange_for_cpu(function, machine, observe)
    function = replace(function, body=map_all_expressions(function.body, without_pairs))
    if isinstance(machine, Gpu):
        return _arrange_for_gpu(function, machine, observe)
    function, facts = split_vector_dtypes(function), facts_of_arguments(function.params)
    return _run(function, [("serialising", lambda body: tighten(_serial(body), facts))], observe)


def finish(function: Function, machine: Machine, observe: Observer | None = None) -> Function:
    """On a GPU the result is host code, whose launches hold the final kernels."""
    if isinstance(machine, Processor):
        return _finish_for_cpu(function, machine, observe)
    if isinstance(machine, Gpu):
        return _finish_for_gpu(function, machine, observe)
    facts = facts_of_arguments(function.params)
    return _run(function, [("flattening", lambda body: flatten_accesses(body, facts))], observe)


def _after(title: str, function: Function, observe: Observer | None) -> Function:
    if check_every_pass:
        check_well_formed(function, title)
    if observe is not None:
        observe(title, function)
    return function


def _run(function: Function, passes: list[Pass], observe: Observer | None) -> Function:
    for title, run in passes:
        function = _after(title, replace(function, body=run(function.body)), observe)
    return function


def _arrange_for_cpu(
    function: Function, processor: Processor, observe: Observer | None
) -> Function:
    vector_bytes = processor.vector_bytes
    facts = facts_of_arguments(function.params)
    arguments = {each for each in function.params if isinstance(each, Buffer)}
    passes: list[Pass] = [
        ("legalising loop kinds", legalise_loop_kinds),
        # A guard that becomes a loop bound no longer stands in the way of the passes below.
        ("trimming loops", lambda body: tighten(body, facts)),
        # Needs the initial store beside its loop, so it runs before anything copies them.
        ("promoting accumulators", lambda body: promote_accumulators(body, arguments)),
        # Leaves tail guards for partitioning to peel.
        ("strip-mining", lambda body: tighten(strip_mine(body, facts, vector_bytes), facts)),
        ("checking code size", check_unrolled_size),
        # Before unrolling, while a tile's guards are still one guard in a loop.
        ("partitioning loops", lambda body: partition_loops(body, facts)),
    ]
    return _run(function, passes, observe)


def _finish_for_cpu(function: Function, processor: Processor, observe: Observer | None) -> Function:
    facts = facts_of_arguments(function.params)
    passes: list[Pass] = [
        # Leaves guards for the next passes to turn into loop bounds.
        ("sliding windows", fold_storage),
        ("unrolling single iterations", lambda body: unroll_single_iterations(body, facts)),
        ("unrolling", lambda body: tighten(unroll_loops(forget_footprints(body)), facts)),
        # The last pass to see dimensions. Nothing is simplified after it.
        ("flattening", lambda body: flatten_accesses(body, facts)),
        ("reusing storage", reuse_storage),
        # On flat offsets, while a row is still one vector loop.
        ("prefetching", lambda body: insert_prefetches(body, processor.caches)),
        ("spreading prefetches", spread_prefetches),
        # On flat offsets, where adjacent lanes show as a stride of one.
        ("vectorizing", lambda body: vectorize_loops(body, processor.vector_bytes)),
        ("transposing in registers", transpose_in_registers),
    ]
    return _run(function, passes, observe)


def _serial(stmt: Stmt) -> Stmt:
    if isinstance(stmt, Prefetch | Barrier):
        return NOTHING
    if isinstance(stmt, OnDevice):
        return _serial(stmt.body)
    stmt = map_bodies(stmt, _serial)
    return replace(stmt, kind=LoopKind.SERIAL, thread=None) if isinstance(stmt, For) else stmt


def _simplified(run: KernelPass) -> KernelPass:
    return lambda body, config: simplify_statement(run(body, config), config.facts)


_KERNEL_PASSES: list[tuple[str, KernelPass]] = [
    ("binding threads", _simplified(bind_threads)),
    ("checking a scan", check_block_ownership),
    # Before anything copies a loop, while a virtual thread's buffers are still its own.
    ("interleaving virtual threads", lambda body, _: interleave_virtual_threads(body)),
    ("strip-mining", _simplified(lambda body, config: strip_vectors(body, config.facts))),
    ("checking code size", lambda body, _: check_unrolled_size(body)),
    ("merging guards", lambda body, config: drop_implied_guards(body, config.facts)),
    ("placing warp memory", place_warp_memory),
    ("reducing across threads", _simplified(expand_all_reduces)),
    # Before the barriers, which an accumulator in registers does not need.
    ("promoting accumulators", lambda body, _: promote_accumulators(body, outer_buffers(body))),
    ("double buffering", _simplified(double_buffer)),
    # Before partitioning, which would give those loops bounds that vary.
    ("unrolling over registers", lambda body, _: unroll_over_registers(body)),
    ("partitioning", partition_kernel),
    # No later pass changes where a buffer lives.
    ("placing barriers", place_barriers),
    # Nothing may move a statement under a guard after this.
    ("making barriers uniform", _simplified(make_barriers_uniform)),
]


def _arrange_for_gpu(function: Function, gpu: Gpu, observe: Observer | None) -> Function:
    function = _after("splitting vector dtypes", split_vector_dtypes(function), observe)
    function = legalise_host(function)
    configs: dict[OnDevice, LaunchConfig] = {}

    def apply(run: KernelPass, kernel: OnDevice, facts: Facts) -> Stmt:
        config = configs.pop(kernel, None) or LaunchConfig(kernel, facts, gpu)
        body = run(kernel.body, config)
        kernel = replace(kernel, body=body, indices=tuple(config.indices.items()))
        configs[kernel] = config
        return kernel

    for title, run in _KERNEL_PASSES:
        function = _after(title, map_kernels(function, partial(apply, run)), observe)
    return function


def _finish_for_gpu(function: Function, gpu: Gpu, observe: Observer | None) -> Function:
    numbers = itertools.count()

    def launched(kernel: OnDevice, facts: Facts) -> Stmt:
        number, config = next(numbers), LaunchConfig(kernel, facts, gpu)
        name = f"{function.name}_kernel" + (f"_{number}" if number else "")
        return launch(flatten_accesses(forget_footprints(kernel.body), config.facts), name, config)

    host = map_kernels(function, launched)
    host = replace(host, body=flatten_accesses(host.body, facts_of_arguments(host.params)))
    if observe is not None:
        observe("flattening and launching", host)
    return host
