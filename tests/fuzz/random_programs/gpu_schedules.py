"""Random GPU schedules. Stages are scheduled once each, consumers first.

A stage gets its place and scope, and then a recipe that people write or a wild one. A recipe may
place the stages that it makes. Any that it leaves take their turn like the declared ones.
"""

from contextlib import suppress
from dataclasses import replace

from . import schedules as moves
from .gpu_primitives import GpuScheduler, supposing
from .kernels import (
    is_kernel,
    is_launchable,
    kernel_of,
    reducing_threads,
    scope_of,
    spanned_threads,
    tags_of,
)
from .nests import BLOCKS, THREADS, VIRTUAL
from .primitives import Skipped
from .schedules import legal_attach_points, maybe_annotate, pick, plain

X, Y, Z = THREADS
USUAL_COUNTS = (2, 4, 4, 8, 8, 16, 32, 32, 64)
ODD_COUNTS = (1, 2, 3, 3, 5, 7, 13, 24, 33, 48, 96, 160)
WARP_LANES = (32, 32, 32, 16, 16, 8, 8, 4, 5, 13, 33, 64)
SCOPES = {None: 6, "shared": 5, "shared.dyn": 1, "local": 3, "warp": 2.5, "global": 2.5}
MOST_STAGES = 12

LOOP_MOVES = {moves.split: 10, moves.tile: 2, moves.fuse: 5, moves.reorder: 6, moves.rebase: 1}
FINISHING_MOVES = {
    moves.reorder: 4,
    moves.unroll: 5,
    moves.vectorize: 5,
    moves.pragma: 1,
    moves.prefetch: 0.5,
}


def maybe(plan, probability, move, *arguments):
    if plan.chance(probability):
        with suppress(Skipped):
            move(plan, *arguments)


# Bindings


def thread_count(plan, nest, tag, counts=None):
    """Often as many threads as the kernel already has along `tag`, but also fewer or more."""
    present = plan.pipeline.block(nest)[tag]
    if present > 1 and plan.chance(0.6):
        return present
    counts = counts or plan.one_of(USUAL_COUNTS, USUAL_COUNTS, ODD_COUNTS)
    return plan.rng.choice([n for n in counts if n <= plan.room_along(nest, tag)] or [1])


def distribute(plan, nest, leaf, tag, counts=None):
    """Split a loop over threads, usually adjacent ones on adjacent iterations. Gives both loops."""
    count = thread_count(plan, nest, tag, counts)
    if plan.chance(0.8):
        rest, thread = plan.split(nest, leaf, factor=count)
    else:
        thread, rest = plan.split(nest, leaf, nparts=count)
    plan.bind(nest, thread, tag)
    return rest, thread


def unused(nest, tags):
    return [tag for tag in tags if tag not in tags_of(nest.leaves)]


def bind_blocks(plan, nest, leaves):
    """Innermost first, as far as the grid's dimensions go. Now and then one stays serial."""
    if len(leaves) > 1 and plan.chance(0.2):
        leaves = leaves[1:]
    for leaf, tag in zip(leaves[::-1], unused(nest, BLOCKS), strict=False):
        if plan.chance(0.95):
            plan.bind(nest, leaf, tag)


def flatten(plan, nest):
    leaves = nest.spatial_leaves
    return leaves[0] if len(leaves) == 1 else plan.fuse(nest, leaves)


def peel_vector(plan, nest, leaf):
    rest, lanes = plan.split(nest, leaf, factor=plan.one_of(2, 4, 4, 4, 8, 3))
    maybe_annotate(plan, 1, nest, lanes, "vectorize")
    return rest


def limit_stores(plan, nest):
    """Choose the storing thread along an axis that shares out none of the stage's elements."""
    tag = pick(plan, reducing_threads(nest) or THREADS)
    if tag in tags_of(nest.spatial_leaves):
        raise Skipped
    launched = kernel_of(nest).leaves + (nest.leaves if tag in spanned_threads(nest) else [])
    count = max([1, *(x.extent for x in launched if x.annotation == tag and x.is_fixed)])
    plan.set_store_predicate(nest, tag, plan.one_of(0, 0, count - 1, plan.rng.randrange(count)))


# Stages that a recipe makes


def attach(plan, nest, host, attach_point):
    if attach_point not in legal_attach_points(plan, nest, host) or plan.doubt_about(
        nest, host=host, attach_point=attach_point
    ):
        raise Skipped
    plan.compute_at(nest, host, attach_point)
    plan.placed.add(nest)


def cache_inputs(plan, nest, attach_point, scope, fill, register_attach_point=None):
    """Copy some of what `nest` reads at `attach_point`, and from there perhaps into registers."""
    for source, tensor in plan.tensors_read(nest):
        if len(plan.pipeline.computed) >= MOST_STAGES or plan.chance(0.25):
            continue
        with suppress(Skipped):
            cache = plan.cache_read(source, tensor, scope, [nest])
            if register_attach_point and plan.chance(0.5):
                copy = plan.cache_read(cache, cache.name, "local", [nest])
                attach(plan, copy, nest, register_attach_point)
                maybe(plan, 0.3, moves.vectorize, copy)
            attach(plan, cache, nest, attach_point)
            maybe(plan, 0.95, fill, cache)
            arrange_storage(plan, cache)


def cache_in_shared(plan, nest, attach_point, register_attach_point=None):
    scope = "shared.dyn" if plan.chance(0.1) else "shared"
    cache_inputs(plan, nest, attach_point, scope, plan.weighted(FETCHES), register_attach_point)


def arrange_storage(plan, nest):
    if nest.is_argument:
        return
    maybe(plan, 0.2, moves.storage_align, nest)
    if plan.chance({"shared": 0.25}.get(scope_of(nest), 0.05)):
        plan.double_buffer(nest)


def split_reduction(plan, nest):
    """Gives the loop over chunks of terms, and the loop over one chunk."""
    leaf = pick(plan, plain(nest.reduce_leaves))
    return plan.split(nest, leaf, factor=plan.one_of(2, 3, 4, 4, 8, 8, 16, 32))


# Recipes for a stage inside a kernel


def thread_tags(plan, nest):
    """The axes that the kernel has, x first, and sometimes one more or one fewer."""
    block = plan.pipeline.block(nest)
    return [tag for tag in THREADS if plan.chance(0.9 if block[tag] > 1 else 0.1)] or [X]


def fetched_flat(plan, nest):
    rest = flatten(plan, nest)
    if plan.chance(0.35):
        rest = peel_vector(plan, nest, rest)
    for tag in thread_tags(plan, nest):
        rest, _ = distribute(plan, nest, rest, tag)
    if rest.extent <= 8:
        maybe_annotate(plan, 0.3, nest, rest, "unroll")


def fetched_by_axes(plan, nest):
    leaves = nest.spatial_leaves[::-1]
    if leaves and plan.chance(0.3):
        leaves[0] = peel_vector(plan, nest, leaves[0])
    for leaf, tag in zip(leaves, thread_tags(plan, nest), strict=False):
        if leaf.extent <= plan.room_along(nest, tag) and plan.chance(0.4):
            plan.bind(nest, leaf, tag)
        else:
            distribute(plan, nest, leaf, tag)


def fetched_by_lanes(plan, nest):
    leaf = flatten(plan, nest) if plan.chance(0.5) else pick(plan, nest.spatial_leaves[-1:])
    distribute(plan, nest, leaf, X, WARP_LANES)


def serial(plan, nest):
    for _ in range(plan.one_of(0, 0, 1, 2)):
        maybe(plan, 1, plan.weighted(LOOP_MOVES | FINISHING_MOVES), nest)


def reduce_across(plan, nest, tags):
    """Bind a piece of the reduction to each of `tags`. Gives the partial results, if any."""
    leaves = plain(nest.reduce_leaves)
    if len(leaves) > 1 and not any(leaf.is_ragged for leaf in leaves) and plan.chance(0.4):
        leaves = [plan.fuse(nest, leaves)]
    leaf, partial = pick(plan, leaves), None
    counts = plan.one_of(USUAL_COUNTS, ODD_COUNTS, WARP_LANES)
    if plan.chance(0.5):
        count = thread_count(plan, nest, tags[0], counts)
        by_factor = plan.chance(0.8)
        pieces = plan.split(nest, leaf, **{"factor" if by_factor else "nparts": count})
        partial = plan.rfactor(nest, pieces[by_factor], plan.one_of(0, len(nest.axes)))
        leaf = nest.reduce_axes[0]
    for tag in tags[:-1]:
        leaf, _ = distribute(plan, nest, leaf, tag, counts)
    fits = leaf.extent <= plan.room_along(nest, tags[-1]) and not leaf.is_ragged
    if fits and plan.chance(0.9 if partial else 0.4):
        plan.bind(nest, leaf, tags[-1])
    else:
        distribute(plan, nest, leaf, tags[-1], counts)
    return partial


def reduced_across_threads(plan, nest):
    """A kernel gets its rows spread over the blocks too."""
    tags = plan.weighted({(X,): 12, (Y,): 2, (Z,): 0.5, (X, Y): 2, (Y, X): 1, (X, Z): 1})
    partial = reduce_across(plan, nest, tags)
    rows = nest.spatial_leaves
    if rows and plan.chance(0.6 if is_kernel(nest) else 0.3):
        if plan.chance(0.3):
            rows = [flatten(plan, nest)]
        rows[-1], _ = distribute(plan, nest, rows[-1], unused(nest, THREADS)[0], (2, 3, 4, 8))
    if is_kernel(nest):
        bind_blocks(plan, nest, rows)
    if partial and plan.chance(0.85):
        attach(plan, partial, nest, nest.leaves[-1])
        serial(plan, partial)


# Recipes for a kernel


def spread(plan, nest):
    leaves = [flatten(plan, nest)] if plan.chance(0.6) or not nest.axes else nest.spatial_leaves
    if plan.chance(0.3):
        leaves[-1] = peel_vector(plan, nest, leaves[-1])
    leaves[-1], thread = distribute(plan, nest, leaves[-1], X)
    if plan.chance(0.2):  # A grid of fixed size strides over the rest.
        _, leaves[-1] = plan.split(nest, leaves[-1], factor=plan.one_of(1, 2, 3, 8))
    bind_blocks(plan, nest, leaves)
    if plan.chance(0.4):
        is_chunked = nest.is_reduction and plan.chance(0.7)
        attach_point = (
            split_reduction(plan, nest)[0] if is_chunked else plan.one_of(leaves[-1], thread)
        )
        cache_in_shared(plan, nest, attach_point)


def split_into_levels(plan, nest):
    """Tile the last two axes over blocks, virtual threads and threads.

    Gives the innermost of the block loops, that of the thread loops, and the loops of one thread.
    """
    *batch, last = nest.spatial_leaves or [plan.fuse(nest, [])]
    tiled = [(batch.pop(), Y), (last, X)] if batch else [(last, X)]
    has_virtual, room = plan.chance(0.5), plan.most_threads
    blocks, virtuals, threads, inner = [], [], [], []
    for leaf, _ in tiled:
        count = plan.rng.choice([n for n in (1, 2, 3, 4, 4, 8, 8, 16) if n <= room])
        each, copies = plan.one_of(1, 2, 2, 3, 4, 4), plan.one_of(1, 2, 2, 3) if has_virtual else 1
        room //= count
        block, rest = plan.split(nest, leaf, factor=copies * count * each)
        if has_virtual:
            virtual, rest = plan.split(nest, rest, nparts=copies)
            virtuals.append(virtual)
        thread, rest = plan.split(nest, rest, nparts=count)
        blocks.append(block)
        threads.append(thread)
        inner.append(rest)
    plan.reorder(nest, [*blocks, *virtuals, *threads, *inner])
    bind_blocks(plan, nest, [*batch, *blocks])
    for virtual in virtuals:
        plan.bind(nest, virtual, VIRTUAL)
    for thread, (_, tag) in zip(threads, tiled, strict=True):
        plan.bind(nest, thread, tag)
    return blocks[-1], threads[-1], inner


def tiled(plan, nest):
    block, thread, inner = split_into_levels(plan, nest)
    attach_point = plan.one_of(block, thread)
    if nest.is_reduction and plan.chance(0.6):
        attach_point, _ = split_reduction(plan, nest)
        maybe(plan, 0.6, moves.sink, nest, inner)
    maybe_annotate(plan, 0.4, nest, inner[-1], plan.one_of("vectorize", "unroll"))
    if plan.chance(0.7):
        cache_in_shared(plan, nest, attach_point, thread if attach_point is block else None)


def tiled_with_accumulator(plan, nest):
    if not nest.axes:
        raise Skipped
    total = plan.cache_write(nest, "local")
    _, thread, inner = split_into_levels(plan, nest)
    maybe_annotate(plan, 0.4, nest, inner[-1], "vectorize")
    attach(plan, total, nest, thread)
    tile = total.axes[-len(inner) :]
    for leaf, model in zip(tile, inner, strict=True):  # Attached, it shrinks to one tile.
        leaf.extent = model.extent
    if not total.is_reduction:
        return
    chunk, step = split_reduction(plan, total)
    maybe(plan, 0.8, moves.sink, total, tile)
    maybe_annotate(plan, 0.3, total, tile[-1], plan.one_of("unroll", "vectorize"))
    maybe_annotate(plan, 0.2, total, step, "unroll")
    cache_in_shared(plan, total, chunk, step)


def in_warps(plan, nest):
    *rows, last = nest.spatial_leaves or [plan.fuse(nest, [])]
    outer, lane = distribute(plan, nest, last, X, WARP_LANES)
    if rows and plan.chance(0.5):
        rows[-1], _ = distribute(plan, nest, rows[-1], Y, (2, 2, 3, 4))
    bind_blocks(plan, nest, [*rows, outer])
    attach_point = plan.one_of(outer, lane)
    if nest.is_reduction and plan.chance(0.7):
        leaf = pick(plan, nest.reduce_leaves)
        attach_point, _ = plan.split(
            nest, leaf, factor=plan.one_of(lane.extent, lane.extent, 4, 32)
        )
    cache_inputs(plan, nest, attach_point, "warp", fetched_by_lanes)


# The wild recipe, for either


def rewrite(plan, nest):
    if nest.is_reduction and plan.chance(0.6):
        leaf = pick(plan, plain(nest.reduce_leaves))
        keyword = plan.one_of("factor", "nparts")
        pieces = plan.split(nest, leaf, **{keyword: moves.draw_factor(plan, leaf)})
        fixed = [piece for piece in pieces if not piece.is_ragged]
        plan.rfactor(nest, pick(plan, fixed), plan.rng.randint(0, len(nest.axes)))
    else:
        plan.cache_write(nest, plan.weighted(SCOPES) or "local")


def cache_anywhere(plan, nest):
    source, tensor = pick(plan, plan.tensors_read(nest))
    readers = [x for x in plan.pipeline.computed if (source, tensor) in plan.tensors_read(x)]
    chosen = [reader for reader in readers if reader is nest or plan.chance(0.4)]
    plan.cache_read(source, tensor, plan.weighted(SCOPES) or "shared", chosen)


def bind_anything(plan, nest):
    leaf = pick(plan, plain(nest.leaves))
    block_share = 0 if leaf.reduces else 4 if is_kernel(nest) else 1
    family = plan.weighted(
        {THREADS: 6, BLOCKS: block_share, (VIRTUAL,): 0.2 if leaf.reduces else 2}
    )
    tag = pick(plan, family if VIRTUAL in family or plan.chance(0.05) else unused(nest, family))
    if tag in THREADS and (leaf.extent > plan.room_along(nest, tag) or plan.chance(0.5)):
        distribute(plan, nest, leaf, tag, plan.one_of(ODD_COUNTS, USUAL_COUNTS))
        return
    if tag == VIRTUAL and (leaf.extent > 4 or plan.chance(0.5)):
        by_factor, count = plan.chance(0.4), plan.one_of(1, 2, 2, 3, 4)
        leaf = plan.split(nest, leaf, **{"factor" if by_factor else "nparts": count})[by_factor]
    plan.bind(nest, leaf, tag)


def wild(plan, nest):
    has_room = len(plan.pipeline.computed) < MOST_STAGES
    maybe(plan, 0.2 * has_room, rewrite, nest)
    for _ in range(plan.one_of(0, 1, 2, 3, 5)):
        maybe(plan, 1, plan.weighted(LOOP_MOVES), nest)
    maybe(plan, 0.1 * has_room, rewrite, nest)
    for _ in range(plan.one_of(1, 2, 2, 3, 4, 6)):
        maybe(plan, 1, bind_anything, nest)
    for _ in range(plan.one_of(0, 1, 1, 2, 3)):
        maybe(plan, 1, plan.weighted(FINISHING_MOVES), nest)
    maybe(plan, 0.35 * has_room, cache_anywhere, nest)


FETCHES = {fetched_flat: 6, fetched_by_axes: 3, wild: 1}
RECIPES_BY_SCOPE = {
    "shared": {fetched_flat: 4, fetched_by_axes: 3, serial: 1.5, wild: 4},
    "global": {fetched_flat: 2, fetched_by_axes: 2, serial: 2, wild: 4},
    "warp": {fetched_by_lanes: 6, serial: 1, wild: 3},
    "local": {serial: 5, fetched_by_axes: 1, wild: 3},
}
KERNEL_RECIPES = {spread: 3, tiled: 3, tiled_with_accumulator: 0.5, in_warps: 1.5, wild: 6}


def recipes_for(nest):
    recipes = KERNEL_RECIPES if is_kernel(nest) else RECIPES_BY_SCOPE[scope_of(nest)]
    if not nest.is_reduction:
        return recipes
    extra = {tiled_with_accumulator: 5} if is_kernel(nest) else {}
    return recipes | extra | {reduced_across_threads: 6}


def appeal(placed):
    """The weight of an attach point. Few make the stage a kernel of its own, so those get more."""
    if is_kernel(placed):
        return 10
    return (
        0.2 if placed.attach_point.annotation == "vectorize" else 1 + placed.attach_point.is_bound
    )


def place(plan, nest):
    """Inline the stage or attach it. Raises `Skipped` to leave it at the root."""
    consumers = plan.pipeline.consumers(nest)
    # Only an argument with one reader stands a chance of being written through.
    if not consumers or (nest.is_argument and (len(consumers) > 1 or plan.chance(0.75))):
        raise Skipped
    if not nest.is_reduction and not nest.scope and plan.chance(0.2):
        plan.compute_inline(nest)
        return
    scope = None if nest.is_argument else nest.scope or plan.weighted(SCOPES)
    with supposing(nest, scope=scope):
        legal = [
            (x, at)
            for x in plan.pipeline.downstream(nest)
            for at in legal_attach_points(plan, nest, x)
        ]
    attach_points = {
        (host, attach_point): appeal(
            replace(nest, host=host, attach_point=attach_point, scope=scope)
        )
        for host, attach_point in legal
        if nest.is_argument
        or not plan.doubt_about(nest, host=host, attach_point=attach_point, scope=scope)
    }
    if not attach_points or plan.chance(0.1 if nest.scope else 0.2):
        raise Skipped
    if scope != nest.scope:
        plan.set_scope(nest, scope)
    plan.compute_at(nest, *plan.weighted(attach_points))


def make_launchable(plan, nest):
    for leaf in plan.shuffled(plain(nest.spatial_leaves)):
        if not is_launchable(nest):
            maybe(plan, 1, GpuScheduler.bind, nest, leaf, plan.one_of(*BLOCKS, X))
    if not is_launchable(nest):
        plan.bind(nest, plan.fuse(nest, []), plan.one_of(BLOCKS[0], X))


def schedule_stage(plan, nest):
    plan.placed.add(nest)
    maybe(plan, 1, place, nest)
    if nest.is_inlined:
        return
    if not nest.host and scope_of(nest) != "global" and plan.chance(0.99):
        plan.set_scope(nest, "global")
    maybe(plan, 1, plan.weighted(recipes_for(nest)), nest)
    if is_kernel(nest):
        maybe(plan, 0.997, make_launchable, nest)
    maybe(plan, 0.5 if reducing_threads(nest) else 0.04, limit_stores, nest)
    arrange_storage(plan, nest)


def draw_gpu_schedule(rng, program, script):
    """Schedule the script's `s`. The result has the doubts and the extra scalar arguments."""
    plan = GpuScheduler(rng, program, script)
    while waiting := [nest for nest in plan.pipeline.computed if nest not in plan.placed]:
        schedule_stage(plan, waiting[-1])
    plan.own_up()
    return plan
