"""GPU schedules that are refused, in the user's names and lines."""

import re

import pytest
import scipy.sparse
from support.common import line, matmul, sparse_product
from support.gpu import bind, fetch_together, spread

import treadle
from treadle import te, tir
from treadle.errors import LimitError, ScheduleError


def test_one_thread_axis_on_two_loops_of_a_stage_is_refused():
    """Binding two nested loops to one thread axis would compute only the diagonal."""
    src = te.placeholder((8, 8), name="src")
    board = te.compute((8, 8), lambda rank, file: src[rank, file] + 1, name="board")
    s = te.create_schedule(board.op)
    with pytest.raises(treadle.TreadleError, match=r"(?s)(?=.*threadIdx\.x)(?=.*board)"):
        bind(s[board], (board.op.axis[0], "threadIdx.x"), (board.op.axis[1], "threadIdx.x"))
        treadle.build(s, [src, board], "cuda")


def test_unbound_stage_after_a_kernel_is_refused():
    """The error names the stage that was left off the device."""
    src = te.placeholder((32,), name="src")
    scaled = te.compute((32,), lambda i: src[i] * 4, name="scaled")
    clamped = te.compute((32,), lambda i: te.min(scaled[i], 1.0), name="clamped")
    s = te.create_schedule(clamped.op)
    spread(s[scaled], scaled.op.axis[0], 8)
    with pytest.raises(treadle.TreadleError, match="clamped"):
        treadle.build(s, [src, clamped], "cuda")


def test_output_argument_in_local_scope_is_refused():
    """A tensor that the caller receives cannot live in per-thread memory."""
    src = te.placeholder((16, 6), name="src")
    k = te.reduce_axis((0, 6), name="k")
    tally = te.compute((16,), lambda i: te.sum(src[i, k], axis=k), name="tally")
    s = te.create_schedule(tally.op)
    spread(s[tally], tally.op.axis[0], 4)
    with pytest.raises(treadle.TreadleError, match="tally"):
        s[tally].set_scope("local")
        treadle.build(s, [src, tally], "cuda")


def test_shared_stage_larger_than_a_block_can_hold_is_refused():
    """The error names the tensor whose 4 MiB shared copy does not fit."""
    atlas = te.placeholder((1024, 1024), name="atlas")
    k = te.reduce_axis((0, 1024), name="k")
    total = te.compute((1024,), lambda i: te.sum(atlas[i, k], axis=k), name="total")
    s = te.create_schedule(total.op)
    staged = s.cache_read(atlas, "shared", [total])
    block, rest = s[total].split(total.op.axis[0], nparts=1)
    bind(s[total], (block, "blockIdx.x"), (s[total].split(rest, factor=32)[1], "threadIdx.x"))
    s[staged].compute_at(s[total], block)
    fetch_together(s[staged], 32)
    with pytest.raises(treadle.TreadleError, match="atlas"):
        treadle.build(s, [atlas, total], "cuda")


def refusal(s, args, target="cuda", kind=ScheduleError):
    with pytest.raises(kind) as caught:
        treadle.build(s, args, target)
    assert "hint: " in str(caught.value)
    return str(caught.value)


def bumped(*shape):
    x = te.placeholder(shape, name="x")
    y = te.compute(shape, lambda *at: x[at] + 1, name="bumped")
    return te.create_schedule(y.op), x, y


def test_a_bind_after_lowering_is_shown_with_both_lines():
    s, x, y = bumped(8)
    lowered, lowered_at = treadle.lower(s, [x, y]), line()
    s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
    bound_at = line(-1)
    message = refusal(lowered, None)
    assert f"lowered at {lowered_at}, before bind was called on bumped at {bound_at}" in message


def test_a_stage_with_only_virtual_threads_has_no_binding():
    s, x, y = bumped(8)
    bind(s[y], (y.op.axis[0], "vthread"))
    assert "bumped is written outside every kernel" in refusal(s, [x, y])


def test_a_cache_left_at_the_root_is_told_to_attach():
    s, x, y = bumped(8)
    s.cache_read(x, "shared", [y])
    spread(s[y], y.op.axis[0], 4)
    assert re.search(r"(?s)x\.shared is in shared memory.*compute_at", refusal(s, [x, y]))


@pytest.mark.parametrize("target", ["cuda", "opencl"])
def test_too_many_threads_are_counted_over_all_the_stages(target):
    s, x, y = bumped(64, 64)
    staged = s.cache_read(x, "shared", [y])
    block, row = s[y].split(y.op.axis[0], 32)
    bind(s[y], (block, "blockIdx.x"), (row, "threadIdx.y"))
    s[staged].compute_at(s[y], block)
    s[staged].bind(staged.op.axis[1], te.thread_axis("threadIdx.x"))
    bound_at = line(-1)
    message = refusal(s, [x, y], target, LimitError)
    assert "bumped needs 2,048 threads" in message
    assert f"64 along threadIdx.x for ax1 ({bound_at})" in message


def test_a_block_is_at_most_64_deep():
    s, x, y = bumped(65)
    bind(s[y], (y.op.axis[0], "threadIdx.z"))
    assert "64 along threadIdx.z" in refusal(s, [x, y], kind=LimitError)


def test_the_shared_limit_is_that_of_the_architecture():
    s, x, y = bumped(30000)
    staged = s.cache_read(x, "shared", [y])
    block = s[y].fuse()
    bind(s[y], (block, "blockIdx.x"))
    s[staged].compute_at(s[y], block)
    treadle.build(s, [x, y], "cuda -arch=sm_90")
    assert "x.shared (30000,) takes 120,000" in refusal(s, [x, y], "cuda -arch=sm_86", LimitError)


def test_a_launch_size_read_from_memory_is_refused_but_can_be_printed():
    s, args = sparse_product(scipy.sparse.eye(4, format="csr"), 2)
    s[args[-1]].bind(args[-1].op.reduce_axis[0], te.thread_axis("threadIdx.x"))
    bound_at = line(-1)
    message = refusal(treadle.lower(s, args), None)
    assert message.startswith(bound_at) and "k is bound" in message
    assert "starts in device memory" in message


def test_a_reducer_that_is_not_commutative_cannot_cross_threads():
    first = te.comm_reducer(
        lambda a, b: tir.Select(a == 0, b, a), lambda t: tir.const(0, t), "first"
    )
    x, k = te.placeholder((8,), "int32", name="x"), te.reduce_axis((0, 8), name="k")
    y = te.compute((), lambda: first(x[k], axis=k), name="y")
    with pytest.raises(ScheduleError, match="first is not commutative"):
        bind(te.create_schedule(y.op)[y], (k, "threadIdx.x"))


def test_a_loop_of_both_kinds_cannot_be_bound():
    s, (_, _, c) = matmul(4, 4, 4)
    with pytest.raises(ScheduleError, match=r"(?s)race.*rfactor"):
        bind(s[c], (s[c].fuse(c.op.axis[1], c.op.reduce_axis[0]), "threadIdx.x"))


@pytest.mark.parametrize("mistake", ["a thread with elements", "no such thread", "a loop"])
def test_a_store_predicate_may_not_drop_elements(mistake):
    s, args = matmul(4, 8, 4)
    (i, j), (k,), stage = args[2].op.axis, args[2].op.reduce_axis, s[args[2]]
    bind(stage, (j, "threadIdx.y"), (k, "threadIdx.x"))
    predicates = {"a thread with elements": j.equal(0), "no such thread": k > 7, "a loop": i < 2}
    stage.set_store_predicate(predicates[mistake])
    set_at = line(-1)
    assert re.match(f"{set_at}.*elements of c unwritten", refusal(s, args))


def test_an_attached_argument_whose_tiles_overlap_is_refused():
    s, x, middle = bumped(17)
    y = te.compute((16,), lambda i: middle[i] + middle[i + 1], name="y")
    s = te.create_schedule(y.op)
    s[middle].compute_at(s[y], spread(s[y], y.op.axis[0], 4)[0])
    assert re.search(r"(?s)bumped.*partition.*compute_root", refusal(s, [x, middle, y]))


def test_a_bound_schedule_is_refused_on_a_cpu():
    s, x, y = bumped(8)
    spread(s[y], y.op.axis[0], 4)
    assert re.search(r"(?s)bumped is bound to blockIdx\.x.*cuda", refusal(s, [x, y], "llvm"))
