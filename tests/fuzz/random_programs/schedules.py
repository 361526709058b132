"""Random schedules: recipes that people write, with single random moves before and after.

Recipes and moves take a `Scheduler` and a stage. A primitive that raises `Skipped` ends them.
"""

from contextlib import suppress
from dataclasses import replace

from .nests import Order, bounds_doubt
from .primitives import Scheduler, Skipped

LANES = (4, 8, 8, 16, 16, 16, 32, 3, 5, 24)
ROWS = (2, 2, 3, 4, 4, 6)
FACTORS = (1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 16)
SCOPES = {"local": 6, "global": 3, "shared": 1}


def pick(plan, items):
    if not items:
        raise Skipped
    return plan.rng.choice(items)


def plain(leaves):
    return [leaf for leaf in leaves if not leaf.annotation]


def maybe_annotate(plan, probability, nest, leaf, annotation):
    if plan.chance(probability):
        with suppress(Skipped):
            plan.annotate(nest, leaf, annotation)


def draw_factor(plan, leaf):
    kind = plan.weighted({"usual": 16, "whole": 1, "above": 2, "symbolic": 1.5})
    if kind == "symbolic":
        return plan.symbolic_factor()
    if kind == "usual":
        return plan.rng.choice(FACTORS)
    return max(leaf.extent, 1) + (plan.one_of(1, 2, 9) if kind == "above" else 0)


def sink(plan, nest, leaves):
    """Move inside all other loops those of `leaves` that no loop's bounds depend on."""
    free = [leaf for leaf in leaves if not any(leaf.roots & x.needs for x in nest.leaves)]
    order = [leaf for leaf in nest.leaves if leaf not in free] + free
    if order != nest.leaves:
        plan.reorder(nest, order)


def legal_attach_points(plan, nest, host):
    pipeline = plan.pipeline
    return [
        attach_point
        for attach_point in host.leaves
        if not pipeline.attachment_doubt(nest, host, attach_point)
        and pipeline.is_affordable(replace(nest, host=host, attach_point=attach_point))
    ]


# Single moves


def split(plan, nest):
    leaf = pick(plan, plain(nest.leaves) if plan.chance(0.9) else nest.leaves)
    plan.split(nest, leaf, **{plan.one_of("factor", "factor", "nparts"): draw_factor(plan, leaf)})


def tile(plan, nest):
    leaves = plain(nest.leaves)
    if len(leaves) >= 2:
        x, y = plan.rng.sample(leaves, 2)
        plan.tile(nest, x, y, draw_factor(plan, x), draw_factor(plan, y))


def fuse(plan, nest):
    count = plan.weighted({0: 1, 2: 14, 3: 4})
    runs = [nest.leaves[at : at + count] for at in range(len(nest.leaves) - count + 1)]
    plan.fuse(nest, pick(plan, [run for run in runs if run == plain(run)]))


def reorder(plan, nest):
    if len(nest.leaves) < 2:
        return
    leaves = plan.shuffled(nest.leaves)
    if plan.chance(0.4):
        leaves = leaves[: plan.rng.randint(2, len(leaves))]
    elif plan.chance(0.8):
        if nest.order is not Order.FREE:
            in_order = iter(nest.reduce_leaves)
            leaves = [next(in_order) if leaf.reduces else leaf for leaf in leaves]
        if bounds_doubt(leaves):
            needed = frozenset().union(*(leaf.needs for leaf in leaves))
            leaves.sort(key=lambda leaf: not leaf.roots & needed)
    plan.reorder(nest, leaves)


def rebase(plan, nest):
    plan.rebase(nest, pick(plan, plain(nest.reduce_leaves) or plain(nest.leaves)))


def vectorize(plan, nest):
    leaves = plain(nest.spatial_leaves if plan.chance(0.9) else nest.leaves)
    plan.annotate(nest, pick(plan, leaves[-1:] if plan.chance(0.7) else leaves), "vectorize")


def unroll(plan, nest):
    plan.annotate(nest, pick(plan, [x for x in plain(nest.leaves) if x.extent <= 32]), "unroll")


def parallel(plan, nest):
    leaves = plain(nest.spatial_leaves if plan.chance(0.8) else nest.leaves)
    plan.annotate(nest, pick(plan, leaves[:1] if plan.chance(0.6) else leaves), "parallel")


def pragma(plan, nest):
    hints = [("auto_unroll_max_step", 0), ("auto_unroll_max_step", 16), ("unroll_explicit", 1)]
    plan.pragma(nest, pick(plan, nest.leaves), *plan.one_of(*hints, ("unheard_of", None)))


def prefetch(plan, nest):
    _, tensor = pick(plan, plan.tensors_read(nest))
    plan.prefetch(nest, tensor, pick(plan, nest.leaves), plan.one_of(1, 2, 8))


def attach(plan, nest):
    attach_points = {
        host: legal_attach_points(plan, nest, host) for host in plan.pipeline.downstream(nest)
    }
    host = pick(plan, [host for host, legal in attach_points.items() if legal])
    # Inside a vector loop is legal, but would crowd out the attach points that people choose.
    usual = [
        attach_point
        for attach_point in attach_points[host]
        if attach_point.annotation != "vectorize"
    ]
    plan.compute_at(
        nest, host, pick(plan, usual if usual and plan.chance(0.85) else attach_points[host])
    )


def attach_blindly(plan, nest):
    host = pick(plan, [host for host in plan.pipeline.downstream(nest) if not host.is_inlined])
    plan.compute_at(nest, host, pick(plan, host.leaves))


def inline(plan, nest):
    plan.compute_inline(nest)


def root(plan, nest):
    plan.compute_root(nest)


def cache_read(plan, nest):
    source, tensor = pick(plan, plan.tensors_read(nest))
    others = [
        x for x in plan.pipeline.consumers(source) if (source, tensor) in plan.tensors_read(x)
    ]
    readers = [reader for reader in others if reader is nest or plan.chance(0.4)]
    cache = plan.cache_read(source, tensor, plan.weighted(SCOPES), readers)
    if plan.chance(0.75):
        attach(plan, cache)
    if plan.chance(0.5):
        vectorize(plan, cache)


def cache_write(plan, nest):
    cache = plan.cache_write(nest, plan.weighted(SCOPES))
    if plan.chance(0.6):
        split(plan, nest)
    if plan.chance(0.7):
        attach(plan, cache)


def rfactor(plan, nest):
    leaf = pick(plan, plain(nest.reduce_leaves))
    if plan.chance(0.75):
        keyword = plan.one_of("factor", "nparts")
        pieces = plan.split(nest, leaf, **{keyword: draw_factor(plan, leaf)})
        leaf = pick(plan, [piece for piece in pieces if not piece.is_ragged or plan.chance(0.3)])
    rank = len(nest.axes)
    partial = plan.rfactor(nest, leaf, plan.one_of(0, plan.rng.randint(-rank - 1, rank)))
    if plan.chance(0.25):
        with suppress(Skipped):
            rfactor(plan, plan.one_of(partial, partial, nest))
    if plan.chance(0.6):
        attach(plan, partial)


def set_scope(plan, nest):
    plan.set_scope(nest, plan.weighted(SCOPES))


def storage_align(plan, nest):
    factor = plan.one_of(2, 4, 8, 16)
    axis = pick(plan, nest.axes[:-1] if plan.chance(0.9) else nest.axes)
    plan.storage_align(nest, axis, factor, plan.rng.randrange(factor))


MOVES = {
    split: 14,
    tile: 4,
    fuse: 9,
    reorder: 11,
    rebase: 2,
    vectorize: 6,
    unroll: 5,
    parallel: 4,
    pragma: 1.5,
    prefetch: 2,
    attach: 9,
    attach_blindly: 2,
    inline: 3,
    root: 1,
    cache_read: 5,
    cache_write: 5,
    rfactor: 9,
    set_scope: 2,
    storage_align: 4,
}


# Recipes


def split_into_tiles(plan, nest):
    """Tile the last two spatial loops. Gives the outer loops, then the loops of one tile."""
    batch = plain(nest.spatial_leaves)
    if not batch:
        raise Skipped
    column = batch.pop()
    lanes = plan.rng.choice(LANES)
    if not batch:
        outer, inner = plan.split(nest, column, factor=lanes)
        return [outer], [inner]
    xo, yo, xi, yi = plan.tile(nest, batch.pop(), column, plan.rng.choice(ROWS), lanes)
    if plan.chance(0.3):
        plan.reorder(nest, [yo, xo])
        xo, yo = yo, xo
    if nest.leaves.index(yo) == nest.leaves.index(xo) + 1 and plan.chance(0.25):
        return [*batch, plan.fuse(nest, [xo, yo])], [xi, yi]
    return [*batch, xo, yo], [xi, yi]


def fill_registers(plan, nest, inner):
    """Put the tile inside the reduction, unroll its rows and vectorize its columns."""
    if plain(nest.reduce_leaves) and plan.chance(0.4):
        _, step = plan.split(nest, plain(nest.reduce_leaves)[-1], factor=plan.one_of(2, 3, 4))
        maybe_annotate(plan, 0.6, nest, step, "unroll")
    if plan.chance(0.9):
        sink(plan, nest, inner)
    maybe_annotate(plan, 0.9, nest, inner[-1], "vectorize")
    for row in inner[:-1]:
        maybe_annotate(plan, 0.7, nest, row, "unroll")


def tiled(plan, nest):
    outer, inner = split_into_tiles(plan, nest)
    maybe_annotate(plan, 0.6, nest, outer[0], "parallel")
    fill_registers(plan, nest, inner)


def tiled_with_accumulator(plan, nest):
    if not nest.axes:
        raise Skipped
    cache = plan.cache_write(nest, plan.weighted(SCOPES))
    outer, inner = split_into_tiles(plan, nest)
    maybe_annotate(plan, 0.6, nest, outer[0], "parallel")
    fill_registers(plan, nest, inner)
    plan.compute_at(cache, nest, outer[-1])
    cached_tile = cache.axes[-len(inner) :]
    if len(cache.axes) == len(nest.axes):
        # Attached, the cache shrinks to one tile, which is small enough to unroll.
        for leaf, tile_leaf in zip(cached_tile, inner, strict=False):
            leaf.extent = tile_leaf.extent
    if cached_tile:
        fill_registers(plan, cache, cached_tile)
    if plan.chance(0.5):
        cache_read(plan, cache)


def in_bands(plan, nest):
    leaves = plain(nest.spatial_leaves)
    band, rest = plan.split(nest, pick(plan, leaves[:1]), factor=plan.one_of(2, 4, 8, 16, 64))
    maybe_annotate(plan, 0.7, nest, band, "parallel")
    _, lane = plan.split(nest, leaves[-1] if leaves[1:] else rest, factor=plan.rng.choice(LANES))
    fill_registers(plan, nest, [lane])


def in_vectors(plan, nest):
    lane = pick(plan, plain(nest.spatial_leaves)[-1:])
    if plan.chance(0.65):
        _, lane = plan.split(nest, lane, factor=plan.rng.choice(LANES))
    fill_registers(plan, nest, [lane])


def flattened(plan, nest):
    leaves = nest.spatial_leaves
    if len(leaves) < 2 or leaves != nest.leaves[: len(leaves)]:
        raise Skipped
    outer, lane = plan.split(nest, plan.fuse(nest, leaves), factor=plan.rng.choice(LANES))
    maybe_annotate(plan, 0.6, nest, outer, "parallel")
    fill_registers(plan, nest, [lane])


def reduced_in_lanes(plan, nest):
    leaf = pick(plan, plain(nest.reduce_leaves)[-1:])
    _, lane = plan.split(nest, leaf, factor=plan.rng.choice(LANES))
    partial = plan.rfactor(nest, lane, len(nest.axes))
    fill_registers(plan, partial, partial.axes[-1:])
    if nest.axes:
        maybe_annotate(plan, 0.5, nest, nest.axes[0], "parallel")
    attach(plan, partial)


def reduced_in_chunks(plan, nest):
    leaf = pick(plan, plain(nest.reduce_leaves)[:1])
    chunk, _ = plan.split(nest, leaf, nparts=plan.one_of(2, 3, 4, 7))
    partial = plan.rfactor(nest, chunk, 0)
    maybe_annotate(plan, 0.8, partial, partial.axes[0], "parallel")
    if plan.chance(0.5):
        plan.one_of(in_vectors, reduced_in_lanes)(plan, partial)


RECIPES = {tiled: 3, tiled_with_accumulator: 1, in_bands: 3, in_vectors: 3, flattened: 2}
REDUCTION_RECIPES = RECIPES | {tiled_with_accumulator: 8, reduced_in_lanes: 4, reduced_in_chunks: 2}


def follow_recipes(plan):
    """Consumers go first, so that their producers have loops to attach to."""
    # A producer with several consumers has a legal attach point only if they are all attached too.
    attached_share = plan.one_of(0.5, 0.8, 1, 1)
    for nest in plan.pipeline.computed[::-1]:
        if not nest.is_reduction and plan.pipeline.consumers(nest) and plan.chance(0.25):
            with suppress(Skipped):
                inline(plan, nest)
        if nest.is_inlined:
            continue
        if plan.chance(attached_share):
            with suppress(Skipped):
                attach(plan, nest)
        if plan.chance(0.65 if nest.host else 0.95):
            with suppress(Skipped):
                plan.weighted(REDUCTION_RECIPES if nest.is_reduction else RECIPES)(plan, nest)


def make_moves(plan, count):
    for _ in range(count):
        move = plan.weighted(MOVES)
        nests = [nest for nest in plan.pipeline.computed if move is root or not nest.is_inlined]
        with suppress(Skipped):
            move(plan, pick(plan, nests))


def settle_attachments(plan):
    """Mend most of the attachments that later moves have spoilt, and own up to the rest."""
    pipeline = plan.pipeline
    for nest in pipeline.computed[::-1]:
        if not nest.host:
            continue
        doubt = pipeline.attachment_doubt(nest, nest.host, nest.attach_point)
        if not pipeline.is_affordable(nest) or (doubt and plan.chance(0.85)):
            try:
                attach(plan, nest)
            except Skipped:
                with suppress(Skipped):
                    root(plan, nest)
        elif doubt:
            plan.script.write(f"# doubtful: {doubt}")
            plan.doubts.append(doubt)


def draw_schedule(rng, program, script):
    """Schedule the script's `s`. The result has the doubts and the extra scalar arguments."""
    plan = Scheduler(rng, program, script)
    if plan.chance(0.65):
        make_moves(plan, plan.one_of(0, 0, 0, 2, 4))
        follow_recipes(plan)
        make_moves(plan, plan.one_of(0, 0, 2, 4, 8))
    else:
        make_moves(plan, rng.randint(3, 8 + 5 * len(program.stages)))
    settle_attachments(plan)
    return plan
