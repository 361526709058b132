"""Where a stage is computed and stored does not change what it computes."""

import numpy as np
import pytest
from support.common import check, matmul, whole

import treadle
from treadle import te, tir
from treadle.errors import ScheduleError


def test_producer_attached_to_chunks_that_straddle_rows(rng):
    """A chunk of a fused loop that wraps into the next row gets its whole producer region."""
    data = te.placeholder((5, 4, 7), name="data")
    tripled = te.compute(data.shape, lambda p, r, c: data[p, r, c] * 3, name="tripled")
    out = te.compute(
        data.shape, lambda p, r, c: tripled[p, r, c] + tripled[p, r, 6 - c], name="out"
    )
    x = whole(rng, 5, 4, 7)
    for chunk in (5, 9):
        s = te.create_schedule(out.op)
        outer, _ = s[out].split(s[out].fuse(*out.op.axis), factor=chunk)
        s[tripled].compute_at(s[out], outer)
        check(s, [data, out], [x], x * 3 + x[..., ::-1] * 3)


def test_reduction_attached_in_a_tail_is_not_reset_out_of_bounds(rng):
    """Tail iterations of the consumer do not write the reduction's start value past a row's end."""
    data = te.placeholder((4, 7, 3), name="data")
    tap = te.reduce_axis((0, 3), name="tap")
    sums = te.compute((4, 7), lambda r, c: te.sum(data[r, c, tap], axis=tap), name="sums")
    out = te.compute((4, 7), lambda r, c: sums[r, c] * 2, name="out")
    s = te.create_schedule(out.op)
    outer, inner = s[out].split(out.op.axis[1], factor=5)
    s[out].reorder(outer, out.op.axis[0], inner)
    s[sums].compute_at(s[out], inner)
    x = whole(rng, 4, 7, 3)
    check(s, [data, sums, out], [x], x.sum(axis=2), x.sum(axis=2) * 2)


def test_producer_read_under_a_guard_stays_inside_its_shape(rng):
    """A reduction attached to a larger zero-padded consumer is computed only where it exists."""
    data = te.placeholder((6, 5, 4), name="data")
    tap = te.reduce_axis((0, 4), name="tap")
    core = te.compute((6, 5), lambda r, c: te.sum(data[r, c, tap], axis=tap), name="core")
    canvas = te.compute(
        (9, 8),
        lambda r, c: tir.if_then_else(tir.all(r < 6, c < 5), core[r, c], 0.0),
        name="canvas",
    )
    s = te.create_schedule(canvas.op)
    row, col = canvas.op.axis
    s[canvas].reorder(col, row)
    s[core].compute_at(s[canvas], row)
    x = whole(rng, 6, 5, 4)
    want = x.sum(axis=2)
    check(s, [data, core, canvas], [x], want, np.pad(want, ((0, 3), (0, 3))))


def test_floor_division_of_an_inlined_offset_rounds_down(rng):
    """Inlining an added constant into floordiv and floormod is exact for either sign."""
    data = te.placeholder((64,), "int32", name="data")
    raised = te.compute((64,), lambda i: data[i] + 6, name="raised")
    quot = te.compute((64,), lambda i: te.floordiv(raised[i], 7), name="quot")
    rem = te.compute((64,), lambda i: te.floormod(raised[i], 7), name="rem")
    s = te.create_schedule([quot.op, rem.op])
    s[raised].compute_inline()
    x = rng.integers(-500, 500, 64).astype("int32")
    check(s, [data, quot, rem], [x], (x + 6) // 7, (x + 6) % 7)


def test_inlining_keeps_nan_from_infinite_operands(rng):
    """Subtracting a value from an inlined copy of itself gives NaN for infinities and NaN."""
    data = te.placeholder((12,), name="data")
    copy = te.compute((12,), lambda i: data[i], name="copy")
    gap = te.compute((12,), lambda i: copy[i] - data[i], name="gap")
    s = te.create_schedule(gap.op)
    s[copy].compute_inline()
    x = whole(rng, 12)
    x[[2, 5, 9]] = np.inf, np.nan, -np.inf
    check(s, [data, gap], [x], np.where(np.isfinite(x), 0, np.nan).astype("float32"))


def test_attaching_a_producer_that_another_output_needs_is_refused():
    """A stage cannot live inside one consumer's loop while a separate output also reads it."""
    data = te.placeholder((6, 9), name="data")
    centred = te.compute(data.shape, lambda r, c: data[r, c] - 4, name="centred")
    scaled = te.compute(data.shape, lambda r, c: centred[r, c] * 5, name="scaled")
    margin = te.compute((6,), lambda r: centred[r, 8], name="margin")
    s = te.create_schedule([scaled.op, margin.op])
    with pytest.raises(treadle.TreadleError, match="centred") as refusal:
        s[centred].compute_at(s[scaled], scaled.op.axis[0])
        treadle.build(s, [data, scaled, margin], target="llvm")
    assert "margin" in str(refusal.value)


def test_local_cache_larger_than_a_thread_stack(rng):
    """A local buffer of 12 MB inside a parallel loop does not overflow the stack."""
    size = 3_000_000
    data = te.placeholder((2, 8), name="data")
    wide = te.compute((2, size), lambda r, c: data[r, c % 8] + 1, name="wide")
    probe = te.reduce_axis((0, 4), name="probe")
    out = te.compute((2,), lambda r: te.sum(wide[r, probe * 999_999], axis=probe), name="out")
    s = te.create_schedule(out.op)
    s[wide].set_scope("local")
    s[wide].compute_at(s[out], out.op.axis[0])
    s[out].parallel(out.op.axis[0])
    x = whole(rng, 2, 8)
    check(s, [data, out], [x], (x[:, np.arange(4) * 999_999 % 8] + 1).sum(axis=1))


def stencil(size):
    data = te.placeholder((size + 2,), name="data")
    doubled = te.compute((size + 2,), lambda i: data[i] * 2, name="doubled")
    out = te.compute((size,), lambda i: doubled[i] + doubled[i + 2], name="out")
    return te.create_schedule(out.op), data, doubled, out


def test_an_attachment_follows_a_later_split_to_the_innermost_piece(rng):
    s, data, doubled, out = stencil(10)
    s[doubled].compute_at(s[out], out.op.axis[0])
    s[out].split(out.op.axis[0], 4)
    assert "doubled = allocate(float32[3])" in str(treadle.lower(s, [data, out]))
    x = whole(rng, 12)
    check(s, [data, out], [x], 2 * (x[:-2] + x[2:]))


@pytest.mark.parametrize("how", ["inlined", "attached"])
def test_an_argument_is_written_in_full_wherever_it_is_placed(rng, how):
    data = te.placeholder((10,), name="data")
    first = te.compute((10,), lambda i: data[i] + 1, name="first")
    second = te.compute((10,), lambda i: first[i] * 2, name="second")
    out = te.compute((3,), lambda i: second[2 * i], name="out")
    s = te.create_schedule(out.op)
    s[first].compute_at(s[out], out.op.axis[0])
    if how == "inlined":
        s[second].compute_inline()
    else:
        s[second].compute_at(s[out], out.op.axis[0])
    s[out].compute_inline()
    x = whole(rng, 10)
    check(s, [data, second, out], [x], (x + 1) * 2, (x[:6:2] + 1) * 2)


def test_a_cache_has_the_shape_of_the_loops(rng):
    data = te.placeholder((4, 6), name="data")
    out = te.compute((4, 6), lambda i, j: data[i, j] + 1, name="out")
    s = te.create_schedule(out.op)
    outer, inner = s[out].split(out.op.axis[1], 4)
    s[out].reorder(outer, out.op.axis[0], inner)
    cache = s.cache_write(out, "local")
    assert (cache.name, cache.shape) == ("out.local", (2, 4, 4))
    assert s[out].leaf_iter_vars == out.op.axis
    x = whole(rng, 4, 6)
    padded = np.pad(x + 1, ((0, 0), (0, 2))).reshape(4, 2, 4).transpose(1, 0, 2)
    check(s, [data, cache, out], [x], padded, x + 1)


def test_cache_read_redirects_only_its_readers_and_chains(rng):
    data = te.placeholder((7,), name="data")
    left = te.compute((7,), lambda i: data[i] + 1, name="left")
    out = te.compute((7,), lambda i: left[i] * data[6 - i], name="out")
    s = te.create_schedule(out.op)
    shared = s.cache_read(data, "shared", left)
    local = s.cache_read(shared, "local", [left.op])
    assert local.name == "data.shared.local"
    assert s[left].op.input_tensors == [local] and left.op.input_tensors == [data]
    assert s[out].op.input_tensors == [left, data]
    x = whole(rng, 7)
    check(s, [data, out], [x], (x + 1) * x[::-1])


def test_storage_align_pads_a_stride(rng):
    s, (a, b, c) = matmul(5, 8, 16)
    packed = s.cache_read(b, "global", [c])
    s[packed].storage_align(packed.op.axis[0], 8, 3)
    assert "strides=[19, 1]" in str(treadle.lower(s, [a, b, c]))
    x, y = whole(rng, 5, 8), whole(rng, 8, 16)
    check(s, [a, b, c], [x, y], x @ y)


def test_a_region_may_start_at_a_loaded_index(rng):
    data, picks = te.placeholder((50, 4), name="data"), te.placeholder((9,), "int32", name="picks")
    doubled = te.compute((50, 4), lambda i, j: data[i, j] * 2, name="doubled")
    out = te.compute((9, 4), lambda i, j: doubled[picks[i], j], name="out")
    s = te.create_schedule(out.op)
    s[doubled].compute_at(s[out], out.op.axis[0])
    assert "allocate(float32[1, 4])" in str(treadle.lower(s, [data, picks, out]))
    x, rows = whole(rng, 50, 4), rng.integers(0, 50, 9).astype("int32")
    check(s, [data, picks, out], [x, rows], x[rows] * 2)


@pytest.mark.parametrize(("scope", "size"), [("shared", 34), ("local", 3), ("global", 3)])
def test_a_region_covers_the_threads_that_its_scope_spans(scope, size):
    """Under a thread's loop, global memory means a slice of it for each thread."""
    s, data, doubled, out = stencil(256)
    block, thread = s[out].split(out.op.axis[0], 32)
    s[out].bind(block, te.thread_axis("blockIdx.x"))
    s[out].bind(thread, te.thread_axis("threadIdx.x"))
    s[doubled].compute_at(s[out], thread)
    s[doubled].set_scope(scope)
    assert f"doubled = allocate(float32[{size}]" in str(treadle.lower(s, [data, out]))
    with pytest.raises(ScheduleError, match=r"i\.outer of out is bound to blockIdx\.x"):
        treadle.build(s, [data, out], "llvm")


def test_virtual_threads_run_on_a_cpu(rng):
    s, data, doubled, out = stencil(10)
    virtual, _ = s[out].split(out.op.axis[0], nparts=3)
    s[out].bind(virtual, te.thread_axis("vthread"))
    s[doubled].compute_at(s[out], virtual)
    x = whole(rng, 12)
    check(s, [data, out], [x], 2 * (x[:-2] + x[2:]))


def test_a_reduction_can_be_inlined_into_a_copy_only(rng):
    s, (a, b, c) = matmul(5, 3, 4)
    s[s.cache_write(c, "local")].compute_inline()
    x, y = whole(rng, 5, 3), whole(rng, 3, 4)
    check(s, [a, b, c], [x, y], x @ y)
    with pytest.raises(ScheduleError, match=r"c is a reduction.* T_add"):
        te.create_schedule((c + 1).op)[c].compute_inline()
