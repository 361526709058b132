"""Shared, warp and private memory, and the barriers between their users."""

import re

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from support.common import sparse_product, whole
from support.gpu import bind, build, call, check, draw, fetch_together, source_of, spread

import treadle
from treadle import te, tir
from treadle.codegen.nvrtc import compile_cuda
from treadle.errors import LimitError


def test_padded_stencil_fetched_into_shared_memory_with_uneven_tiles(runner, rng):
    """Edge tiles of a zero-padded image are fetched whole and in bounds."""
    h, w = 10, 13
    img = te.placeholder((h, w), name="img")

    def framed_at(y, x):
        inside = tir.all(y >= 1, y <= h, x >= 1, x <= w)
        return tir.if_then_else(inside, img[y - 1, x - 1], tir.const(0, "float32"))

    framed = te.compute((h + 2, w + 2), framed_at, name="framed")
    edge = te.compute((h, w), lambda y, x: framed[y, x] - framed[y + 2, x + 2], name="edge")
    s = te.create_schedule(edge.op)
    by, bx, ty, tx = s[edge].tile(*edge.op.axis, 4, 4)
    bind(s[edge], (by, "blockIdx.y"), (bx, "blockIdx.x"), (ty, "threadIdx.y"), (tx, "threadIdx.x"))
    s[framed].set_scope("shared")
    s[framed].compute_at(s[edge], bx)
    for loop, tag in zip(framed.op.axis, ["threadIdx.y", "threadIdx.x"], strict=True):
        bind(s[framed], (s[framed].split(loop, factor=4)[1], tag))
    x = draw(rng, h, w)
    p = np.pad(x, 1)
    check(runner, s, [img, edge], [x], p[:-2, :-2] - p[2:, 2:])


def test_cooperative_fetch_with_a_symbolic_row_count(runner, rng):
    """Threads past the last row still fetch their share and reach every barrier."""
    n = te.var("n")
    mat = te.placeholder((n, 24), name="mat")
    vec = te.placeholder((24,), name="vec")
    k = te.reduce_axis((0, 24), name="k")
    prod = te.compute((n,), lambda i: te.sum(mat[i, k] * vec[k], axis=k), name="prod")
    s = te.create_schedule(prod.op)
    staged = s.cache_read(vec, "shared", [prod])
    acc = s.cache_write(prod, "local")
    _, thread = spread(s[prod], prod.op.axis[0], 8)
    s[acc].compute_at(s[prod], thread)
    chunk, _ = s[acc].split(s[acc].op.reduce_axis[0], factor=8)
    s[staged].compute_at(s[acc], chunk)
    fetch_together(s[staged], 8)
    func = build(runner, s, [mat, vec, prod])
    for rows in (16, 11, 1):
        a, v = draw(rng, rows, 24), draw(rng, 24)
        call(func, runner[1], [a, v], a @ v)


def test_chain_of_shared_stages_with_disjoint_lifetimes(runner, rng):
    """Shared stages that could reuse each other's storage never overwrite live values."""
    seed = te.placeholder((64,), name="seed")
    first = te.compute((64,), lambda i: seed[i] + 1, name="first")
    second = te.compute((64,), lambda i: first[63 - i] * 2, name="second")
    third = te.compute((64,), lambda i: second[i] - 3, name="third")
    last = te.compute((64,), lambda i: third[63 - i], name="last")
    s = te.create_schedule(last.op)
    block, _ = spread(s[last], last.op.axis[0], 64)
    for stage in (first, second, third):
        s[stage].set_scope("shared")
        s[stage].compute_at(s[last], block)
        fetch_together(s[stage], 64)
    x = draw(rng, 64)
    check(runner, s, [seed, last], [x], (x + 1) * 2 - 3)


def test_shared_reduction_that_leaves_a_thread_axis_unused(runner, rng):
    """Thread rows that a shared reduction does not use must not also accumulate into it."""
    table = te.placeholder((6, 8), name="table")
    r = te.reduce_axis((0, 6), name="r")
    total = te.compute((8,), lambda j: te.sum(table[r, j], axis=r), name="total")
    rest = te.compute((6, 8), lambda i, j: total[j] - table[i, j], name="rest")
    s = te.create_schedule(rest.op)
    block, row = s[rest].split(rest.op.axis[0], factor=3)
    lanes = te.thread_axis("threadIdx.x")
    bind(s[rest], (block, "blockIdx.x"), (row, "threadIdx.y"))
    s[rest].bind(rest.op.axis[1], lanes)
    s[total].set_scope("shared")
    s[total].compute_at(s[rest], rest.op.axis[1])
    s[total].bind(s[total].split(total.op.axis[0], factor=8)[1], lanes)
    x = draw(rng, 6, 8)
    check(runner, s, [table, rest], [x], x.sum(0) - x)


def test_double_buffered_fetch_with_a_partial_last_chunk(runner, rng):
    """Prefetching the next chunk neither reads past the input nor races with the readers."""
    depth = 21
    mat = te.placeholder((16, depth), name="mat")
    vec = te.placeholder((depth,), name="vec")
    k = te.reduce_axis((0, depth), name="k")
    prod = te.compute((16,), lambda i: te.sum(mat[i, k] * vec[k], axis=k), name="prod")
    s = te.create_schedule(prod.op)
    staged = s.cache_read(vec, "shared", [prod])
    spread(s[prod], prod.op.axis[0], 8)
    chunk, _ = s[prod].split(k, factor=8)
    s[staged].compute_at(s[prod], chunk)
    fetch_together(s[staged], 8)
    s[staged].double_buffer()
    a, v = draw(rng, 16, depth), draw(rng, depth)
    check(runner, s, [mat, vec, prod], [a, v], a @ v)


def test_two_warp_scope_caches_read_across_lanes(runner, rng):
    """Every warp-scope stage of a kernel can be read from another lane."""
    left = te.placeholder((32,), name="left")
    right = te.placeholder((32,), name="right")
    mix = te.compute((32,), lambda i: left[31 - i] * right[(i + 5) % 32], name="mix")
    s = te.create_schedule(mix.op)
    caches = [s.cache_read(t, "warp", [mix]) for t in (left, right)]
    lanes = te.thread_axis("threadIdx.x")
    block, lane = s[mix].split(mix.op.axis[0], factor=32)
    bind(s[mix], (block, "blockIdx.x"))
    s[mix].bind(lane, lanes)
    for cache in caches:
        s[cache].compute_at(s[mix], block)
        s[cache].bind(s[cache].split(cache.op.axis[0], factor=32)[1], lanes)
    a, b = draw(rng, 32), draw(rng, 32)
    check(runner, s, [left, right, mix], [a, b], a[::-1] * np.roll(b, -5))


def reversed_tiles(size, tile, threads, scope, dtype="float32"):
    """Each block reverses a tile, through a cache that its threads fill together."""
    x = te.placeholder((size,), dtype, name="x")
    y = te.compute((size,), lambda i: x[i // tile * tile + tile - 1 - i % tile], name="y")
    s = te.create_schedule(y.op)
    cache = s.cache_read(x, scope, [y])
    block, rest = s[y].split(y.op.axis[0], tile)
    bind(s[y], (block, "blockIdx.x"), (s[y].split(rest, threads)[1], "threadIdx.x"))
    s[cache].compute_at(s[y], block)
    fetch_together(s[cache], threads)
    return s, [x, y]


def flipped(values, tile):
    return values.reshape(-1, tile)[:, ::-1].ravel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile", "scope", "is_dynamic"),
    [(12288, "shared", False), (12292, "shared", True), (64, "shared.dyn", True)],
)
def test_shared_memory_is_dynamic_above_48_kib(runner, rng, tile, scope, is_dynamic):
    values = draw(rng, 2 * tile)
    s, args = reversed_tiles(2 * tile, tile, 64, scope)
    source = source_of(check(runner, s, args, [values], flipped(values, tile)))
    assert ("extern __shared__" in source) == (is_dynamic and runner[0] == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(("scope", "tile"), [("global", 70000), ("local", 9000)])
def test_a_buffer_that_fits_nowhere_else_gets_slices_of_device_memory(runner, rng, scope, tile):
    values = draw(rng, 2 * tile)
    check(runner, *reversed_tiles(2 * tile, tile, 8, scope), [values], flipped(values, tile))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tile", "threads", "shuffles"),
    [(32, 32, True), (64, 16, True), (12, 12, True), (64, 64, False), (40, 32, False)],
)
def test_warp_memory_is_shuffled_where_it_has_a_lane_pattern(runner, rng, tile, threads, shuffles):
    values = draw(rng, 3 * tile)
    s, args = reversed_tiles(3 * tile, tile, threads, "warp")
    source = source_of(check(runner, s, args, [values], flipped(values, tile)))
    if runner[0] == "cuda":
        assert ("__shfl_sync" in source, "__shared__" in source) == (shuffles, not shuffles)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "bool", "float64", "int64"])
def test_every_width_of_value_passes_between_lanes(runner, rng, dtype):
    values = whole(rng, 64).astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    check(runner, *reversed_tiles(64, 32, 32, "warp", dtype), [values], flipped(values, 32))


def test_a_thread_that_reads_only_what_it_wrote_needs_no_barrier():
    x = te.placeholder((96,), name="x")
    y = te.compute((96,), lambda i: x[i] + 1, name="y")
    s = te.create_schedule(y.op)
    cache = s.cache_read(x, "shared", [y])
    s[cache].compute_at(s[y], spread(s[y], y.op.axis[0], 32)[0])
    fetch_together(s[cache], 32)
    assert "__syncthreads" not in source_of(treadle.build(s, [x, y], "cuda"))


def chunked_product(depth, chunk_size, double_buffer):
    mat, vec = te.placeholder((8, depth), name="mat"), te.placeholder((depth,), name="vec")
    k = te.reduce_axis((0, depth), name="k")
    y = te.compute((8,), lambda i: te.sum(mat[i, k] * vec[k], axis=k), name="y")
    s = te.create_schedule(y.op)
    staged = s.cache_read(vec, "shared", [y])
    spread(s[y], y.op.axis[0], 8)
    s[staged].compute_at(s[y], s[y].split(k, chunk_size)[0])
    fetch_together(s[staged], 8)
    if double_buffer:
        s[staged].double_buffer()
    return source_of(treadle.build(s, [mat, vec, y], "cuda"))


def test_a_double_buffer_needs_one_barrier_in_each_iteration():
    single, double = (chunked_product(64, 8, flag).partition("for (")[2] for flag in (False, True))
    assert (single.count("__syncthreads"), double.count("__syncthreads")) == (2, 1)
    assert "vec_shared[16]" in chunked_product(64, 8, True)


def test_a_double_buffer_that_would_not_fit_stays_single():
    assert chunked_product(90000, 30000, True) == chunked_product(90000, 30000, False)


def test_storage_align_pads_a_shared_transpose(runner, rng):
    x = te.placeholder((19, 21), name="x")
    y = te.compute((21, 19), lambda i, j: x[j, i], name="y")
    s = te.create_schedule(y.op)
    tile = s.cache_read(x, "shared", [y])
    loops = s[y].tile(*y.op.axis, 8, 8)
    tags = ["blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"]
    bind(s[y], *zip(loops, tags, strict=True))
    s[tile].compute_at(s[y], loops[1])
    bind(s[tile], *zip(tile.op.axis, tags[2:], strict=True))
    s[tile].storage_align(tile.op.axis[0], 8, 1)
    values = draw(rng, 19, 21)
    assert "x_shared[72]" in source_of(check(runner, s, [x, y], [values], values.T))


def test_a_private_stage_that_feeds_a_shared_one_runs_on_the_spare_threads(runner, rng):
    x = te.placeholder((13,), name="x")
    first = te.compute((13,), lambda i: x[i] + 1, name="first")
    second = te.compute((13,), lambda i: first[12 - i] * 2, name="second")
    y = te.compute((13,), lambda i: second[i] - first[i], name="y")
    s = te.create_schedule(y.op)
    _, thread = spread(s[y], y.op.axis[0], 5)
    for stage, scope in ((first, "local"), (second, "shared")):
        s[stage].compute_at(s[y], thread)
        s[stage].set_scope(scope)
    bind(s[second], (s[second].split(second.op.axis[0], nparts=7)[0], "threadIdx.x"))
    values = draw(rng, 13)
    check(runner, s, [x, y], [values], (values[::-1] + 1) * 2 - (values + 1))


@pytest.mark.slow
def test_a_fetch_inside_a_loop_whose_length_differs_between_threads(runner, rng):
    x = te.placeholder((27,), name="x")

    def running_sum(i):
        k = te.reduce_axis((0, i), name="k")
        return te.sum(x[k], axis=k)

    y = te.compute((27,), running_sum, name="y")
    s = te.create_schedule(y.op)
    staged = s.cache_read(x, "shared", [y])
    spread(s[y], y.op.axis[0], 12)
    s[staged].compute_at(s[y], s[y].split(y.op.reduce_axis[0], 4)[0])
    fetch_together(s[staged], 4)
    values = draw(rng, 27)
    check(runner, s, [x, y], [values], np.cumsum(values) - values)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [32, 8])
def test_rows_of_threads_cache_their_own_sparse_rows_in_warp_memory(runner, rng, lanes):
    matrix = scipy.sparse.random(11, 60, 0.6, "csr", "float32", random_state=3)
    s, args = sparse_product(matrix, 45)
    product = args[-1]
    caches = [s.cache_read(each, "warp", [product]) for each in args[1:3]]
    loops = s[product].tile(*product.op.axis, 3, lanes)
    tags = ["blockIdx.x", "blockIdx.y", "threadIdx.y", "threadIdx.x"]
    bind(s[product], *zip(loops, tags, strict=True))
    chunk, _ = s[product].split(s[product].op.reduce_axis[0], lanes)
    for cache in caches:
        s[cache].compute_at(s[product], chunk)
        fetch_together(s[cache], lanes)
    x = draw(rng, 60, 45)
    source = source_of(
        check(runner, s, args, [matrix.indptr, matrix.indices, matrix.data, x], matrix @ x)
    )
    if runner[0] == "cuda" and lanes == 32:
        assert "__shfl_sync" in source and "__syncthreads" not in source


def test_a_fetch_that_the_threads_do_not_divide_needs_one_barrier():
    x = te.placeholder((66, 66), name="x")
    y = te.compute((64, 64), lambda i, j: x[i, j] + x[i + 2, j + 2], name="y")
    s = te.create_schedule(y.op)
    halo = s.cache_read(x, "shared", [y])
    loops = s[y].tile(*y.op.axis, 16, 16)
    bind(s[y], *zip(loops, ["blockIdx.y", "blockIdx.x", "threadIdx.y"], strict=False))
    s[halo].compute_at(s[y], loops[1])
    bind(s[halo], (s[halo].split(s[halo].fuse(*halo.op.axis), nparts=16)[0], "threadIdx.y"))
    assert source_of(treadle.build(s, [x, y], "cuda")).count("__syncthreads") == 1


def test_the_simulator_holds_a_module_to_the_shared_memory_of_its_architecture(rng):
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: x[i] + 1, name="y")
    s = te.create_schedule(y.op)
    staged, block = s.cache_read(x, "shared", [y]), s[y].fuse()
    bind(s[y], (block, "blockIdx.x"))
    s[staged].compute_at(s[y], block)
    values = draw(rng, 30000)
    call(treadle.build(s, [x, y], "cuda -arch=sm_80"), treadle.simulator(), [values], values + 1)
    with pytest.raises(LimitError, match="120,000 bytes of shared memory"):
        call(treadle.build(s, [x, y], "cuda -arch=sm_86"), treadle.simulator(), [values], values)


@pytest.mark.slow
def test_a_stack_frame_is_a_few_kib_at_most(rng):
    """The driver reserves one for every thread that the GPU could run."""
    x = te.placeholder((2, 2048), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j * 7 % 2048], name="y")
    s = te.create_schedule(y.op)
    bind(s[y], (y.op.axis[0], "threadIdx.x"))
    s[s.cache_read(x, "local", [y])].compute_at(s[y], y.op.axis[0])
    data = draw(rng, 2, 2048)
    expected = data[:, np.arange(2048) * 7 % 2048]
    module = check(("cuda", treadle.simulator()), s, [x, y], [data], expected)
    frames = re.findall(r"(\d+) bytes stack frame", compile_cuda(source_of(module), "sm_90").log)
    assert max(map(int, frames)) <= 4 << 10
