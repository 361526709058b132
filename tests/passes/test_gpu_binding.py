"""Loops bound to blocks, threads and virtual threads."""

import re

import numpy as np
import pytest
from support.common import matmul, whole
from support.gpu import bind, build, call, check, draw, fetch_together, source_of, spread

import treadle
from treadle import te, tir
from treadle.codegen.nvrtc import compile_cuda
from treadle.errors import TreadleWarning


def test_shared_stage_binds_more_threads_than_its_consumer(runner, rng):
    """A halo fetch over 10 threads may feed a consumer that uses 8 on the same axis."""
    wave = te.placeholder((34,), name="wave")
    slope = te.compute((32,), lambda i: wave[i + 2] - wave[i], name="slope")
    s = te.create_schedule(slope.op)
    halo = s.cache_read(wave, "shared", [slope])
    block, _ = spread(s[slope], slope.op.axis[0], 8)
    s[halo].compute_at(s[slope], block)
    _, lane = s[halo].split(halo.op.axis[0], factor=10)
    bind(s[halo], (lane, "threadIdx.x"))
    x = draw(rng, 34)
    check(runner, s, [wave, slope], [x], x[2:] - x[:-2])


def test_two_kernels_reuse_thread_axis_objects_with_different_extents(runner, rng):
    """One thread_axis object can be used in two kernels whose launch configurations differ."""
    table = te.placeholder((12, 5), name="table")
    r = te.reduce_axis((0, 12), name="r")
    peak = te.compute((5,), lambda j: te.max(table[r, j], axis=r), name="peak")
    gap = te.compute((12, 5), lambda i, j: peak[j] - table[i, j], name="gap")
    s = te.create_schedule(gap.op)
    blocks = te.thread_axis("blockIdx.x")
    s[peak].bind(peak.op.axis[0], blocks)
    s[gap].bind(gap.op.axis[0], blocks)
    bind(s[gap], (gap.op.axis[1], "threadIdx.x"))
    x = draw(rng, 12, 5)
    check(runner, s, [table, gap], [x], x.max(0) - x)


def test_reduction_loop_outside_the_bound_loops(runner, rng):
    """A serial reduction loop may be ordered outside the block and thread loops."""
    sales = te.placeholder((7, 24), name="sales")
    day = te.reduce_axis((0, 7), name="day")
    weekly = te.compute((24,), lambda i: te.sum(sales[day, i], axis=day), name="weekly")
    s = te.create_schedule(weekly.op)
    block, thread = spread(s[weekly], weekly.op.axis[0], 8)
    s[weekly].reorder(day, block, thread)
    x = draw(rng, 7, 24)
    check(runner, s, [sales, weekly], [x], x.sum(0))


def test_local_stage_bound_to_threads_and_read_by_its_owner(runner, rng):
    """A local stage split over threads works when each thread reads only what it wrote."""
    cube = te.placeholder((3, 6, 4), name="cube")
    twice = te.compute(cube.shape, lambda b, i, j: cube[b, i, j] * 2, name="twice")
    lifted = te.compute(cube.shape, lambda b, i, j: twice[b, i, j] + 1, name="lifted")
    s = te.create_schedule(lifted.op)
    lanes = te.thread_axis("threadIdx.x")
    bind(s[lifted], (lifted.op.axis[0], "blockIdx.x"))
    s[lifted].bind(lifted.op.axis[1], lanes)
    s[twice].set_scope("local")
    s[twice].compute_at(s[lifted], lifted.op.axis[0])
    s[twice].bind(s[twice].split(twice.op.axis[1], factor=6)[1], lanes)
    x = draw(rng, 3, 6, 4)
    check(runner, s, [cube, lifted], [x], x * 2 + 1)


def test_grid_taller_than_65535_blocks(runner, rng):
    """A loop bound to blockIdx.y may be longer than one CUDA launch allows."""
    ticks = te.placeholder((65540,), name="ticks")
    later = te.compute(ticks.shape, lambda i: ticks[i] + 3, name="later")
    s = te.create_schedule(later.op)
    bind(s[later], (later.op.axis[0], "blockIdx.y"))
    x = draw(rng, 65540)
    check(runner, s, [ticks, later], [x], x + 3)


@pytest.mark.parametrize("lower_first", [False, True])
def test_build_takes_a_schedule_or_a_lowered_function(runner, rng, lower_first):
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: x[i] + 1, name="y")
    s = te.create_schedule(y.op)
    spread(s[y], y.op.axis[0], 64)
    given = [treadle.lower(s, [x, y], name="bump")] if lower_first else [s, [x, y]]
    module = treadle.build(*given, target=runner[0], name="bump")
    assert "bump_kernel" in source_of(module)
    for length in (1, 64, 1000):
        values = draw(rng, length)
        call(module, runner[1], [values], values + 1)


@pytest.mark.parametrize("how", ["directly", "split by one", "rebase"])
def test_an_axis_binds_wherever_its_range_starts(runner, rng, how):
    x = te.placeholder((250,), name="x")
    staged = te.compute((250,), lambda i: x[i] + 1, name="staged")
    y = te.compute((250,), lambda i: staged[i] * 2, name="y")
    s = te.create_schedule(y.op)
    s[staged].compute_at(s[y], spread(s[y], y.op.axis[0], 32)[0])
    axis = staged.op.axis[0]
    if how != "directly":
        axis = s[staged].rebase(axis) if how == "rebase" else s[staged].split(axis, 1)[0]
    s[staged].bind(axis, te.thread_axis((0, 32), "threadIdx.x"))
    values = draw(rng, 250)
    source = source_of(check(runner, s, [x, y], [values], (values + 1) * 2))
    assert re.search(r"(__shared__|__local).*float staged\[32\]", source)


def tiled_product(rows, depth, columns, double_buffer=False):
    """Tiles of 16 x 32 in shared memory, with two virtual threads each way and a tile each."""
    s, (a, b, c) = matmul(rows, depth, columns)
    shared = [s.cache_read(each, "shared", [c]) for each in (a, b)]
    private = [s.cache_read(each, "local", [c]) for each in shared]
    total = s.cache_write(c, "local")
    pieces = []
    for axis, size in zip(c.op.axis, (16, 32), strict=True):
        block, rest = s[c].split(axis, size)
        virtual, rest = s[c].split(rest, nparts=2)
        pieces.append((block, virtual, *s[c].split(rest, nparts=4)))
    loops = [loop for pair in zip(*pieces, strict=True) for loop in pair]
    s[c].reorder(*loops)
    tags = ["blockIdx.y", "blockIdx.x", "vthread", "vthread", "threadIdx.y", "threadIdx.x"]
    bind(s[c], *zip(loops, tags, strict=False))
    s[c].vectorize(loops[-1])
    s[total].compute_at(s[c], loops[5])
    chunk, step = s[total].split(s[total].op.reduce_axis[0], 8)
    s[total].reorder(chunk, step, *s[total].op.axis)
    for cache in private:
        s[cache].compute_at(s[total], step)
    for cache in shared:
        s[cache].compute_at(s[total], chunk)
        rest, lanes = s[cache].split(s[cache].fuse(*cache.op.axis), 4)
        rest, x = s[cache].split(rest, 4)
        bind(s[cache], (x, "threadIdx.x"), (s[cache].split(rest, 4)[1], "threadIdx.y"))
        s[cache].vectorize(lanes)
        if double_buffer:
            s[cache].double_buffer()
    return s, [a, b, c]


@pytest.mark.slow
@pytest.mark.parametrize("double_buffer", [False, True])
def test_register_tiles_at_symbolic_sizes(runner, rng, double_buffer):
    module = build(runner, *tiled_product(*map(te.var, "nkm"), double_buffer))
    for rows, depth, columns in [(32, 24, 64), (37, 19, 41), (17, 8, 36), (3, 0, 2)]:
        a, b = whole(rng, rows, depth), whole(rng, depth, columns)
        call(module, runner[1], [a, b], a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("size", [64, 61])
def test_virtual_threads_share_one_fetch_and_keep_their_tiles_in_registers(size):
    source = source_of(treadle.build(*tiled_product(size, size, size), "cuda"))
    assert "a_shared[128]" in source and "b_shared[256]" in source
    assert set(re.findall(r"(\d+) bytes stack frame", compile_cuda(source, "sm_80").log)) == {"0"}


def test_a_virtual_thread_on_a_reduction_counts_every_term(runner):
    k = te.reduce_axis((0, 6), name="k")
    count = te.compute((5,), lambda i: te.sum(tir.const(1), axis=k), name="count")
    s = te.create_schedule(count.op)
    bind(s[count], (count.op.axis[0], "threadIdx.x"), (s[count].split(k, 2)[0], "vthread"))
    check(runner, s, [count], [], np.full(5, 6, "int32"))


def test_a_private_stage_outside_the_bound_loops_holds_only_its_threads_reads(runner, rng):
    x = te.placeholder((3, 50), name="x")
    twice = te.compute(x.shape, lambda b, i: x[b, i] * 2, name="twice")
    y = te.compute((3, 49), lambda b, i: twice[b, i] + twice[b, i + 1], name="y")
    s = te.create_schedule(y.op)
    spread(s[y], y.op.axis[1], 16)
    s[twice].compute_at(s[y], y.op.axis[0])
    s[twice].set_scope("local")
    assert "twice = allocate(float32[1, 2]" in str(treadle.lower(s, [x, y]))
    values = draw(rng, 3, 50)
    check(runner, s, [x, y], [values], 2 * (values[:, :-1] + values[:, 1:]))


def test_a_global_stage_inside_a_serial_loop_is_launched_in_each_iteration(runner, rng):
    x = te.placeholder((te.var("n"), 20), name="x")
    square = te.compute(x.shape, lambda r, j: x[r, j] * x[r, j], name="square")
    r = te.reduce_axis((0, x.shape[0]), name="r")
    total = te.compute((20,), lambda j: te.sum(square[r, 19 - j], axis=r), name="total")
    s = te.create_schedule(total.op)
    s[total].reorder(r, *spread(s[total], total.op.axis[0], 8))
    s[square].compute_at(s[total], r)
    spread(s[square], square.op.axis[1], 4)
    values = draw(rng, 3, 20)
    check(runner, s, [x, total], [values], (values**2).sum(0)[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["shared", "local", "inlined"])
def test_an_attached_argument_is_written_through(runner, rng, how):
    x = te.placeholder((te.var("n"),), name="x")
    middle = te.compute(x.shape, lambda i: x[i] * 3, name="middle")
    y = te.compute(x.shape, lambda i: middle[x.shape[0] - 1 - i] + 1, name="y")
    s = te.create_schedule(y.op)
    block, thread = spread(s[y], y.op.axis[0], 8)
    if how == "inlined":
        s[middle].compute_inline()
    else:
        s[middle].compute_at(s[y], block if how == "shared" else thread)
        fetch_together(s[middle], 8)
    values = draw(rng, 21)
    module = check(runner, s, [x, middle, y], [values], values * 3, values[::-1] * 3 + 1)
    assert len(re.findall("__global__|__kernel", source_of(module))) == 1


def test_a_symbolic_number_of_threads(runner, rng):
    x = te.placeholder((3, te.var("n")), name="x")
    y = te.compute(x.shape, lambda b, i: x[b, x.shape[1] - 1 - i], name="y")
    s = te.create_schedule(y.op)
    staged = s.cache_read(x, "shared", [y])
    bind(s[y], (y.op.axis[0], "blockIdx.x"), (y.op.axis[1], "threadIdx.x"))
    s[staged].compute_at(s[y], y.op.axis[0])
    bind(s[staged], (staged.op.axis[1], "threadIdx.x"))
    module = build(runner, s, [x, y])
    for length in (0, 1, 45):
        values = draw(rng, 3, length)
        call(module, runner[1], [values], values[:, ::-1])


def test_a_parallel_loop_in_a_kernel_runs_serially_with_a_warning(rng):
    x = te.placeholder((4, 5), name="x")
    y = te.compute(x.shape, lambda row, j: x[row, j] + 1, name="y")
    s = te.create_schedule(y.op)
    s[y].parallel(y.op.axis[0])
    bind(s[y], (y.op.axis[1], "threadIdx.x"))
    values = draw(rng, 4, 5)
    with pytest.warns(TreadleWarning, match="row runs serially"):
        check(("cuda", treadle.simulator()), s, [x, y], [values], values + 1)


def test_an_attached_argument_is_written_even_if_its_reader_is_empty(runner, rng):
    x, scales = te.placeholder((5,), name="x"), te.placeholder((te.var("m"),), name="scales")
    middle = te.compute((5,), lambda i: x[i] + 1, name="middle")
    y = te.compute((5, *scales.shape), lambda i, j: middle[i] * scales[j], name="y")
    s = te.create_schedule(y.op)
    bind(s[y], (y.op.axis[0], "blockIdx.y"))
    s[middle].compute_at(s[y], spread(s[y], y.op.axis[1], 4)[0])
    module = build(runner, s, [x, scales, middle, y])
    for columns in (9, 0):
        a, b = draw(rng, 5), draw(rng, columns)
        call(module, runner[1], [a, b], a + 1, np.outer(a + 1, b))


@pytest.mark.slow
@pytest.mark.parametrize("size", [61, te.var("n")])
def test_full_tiles_have_no_guards_when_the_reduction_is_unrolled(size):
    s, args = tiled_product(size, size, size)
    (total,) = [stage for stage in s.stages if stage.name == "c.local"]
    total.unroll(total.leaf_iter_vars[1])
    source = source_of(treadle.build(s, args, "cuda"))
    before_updates = re.findall(r"(.*)\n\s*c_local\[.*\] = fmaf?\(", source)
    assert "if (" not in before_updates[0] and "if (" in before_updates[-1]
    assert set(re.findall(r"float a_shared_local\[(\d+)\]", source)) == {"4"}
