"""On a GPU, a failed check ends the loops that bad data would keep going for ever."""

import numpy as np
import pytest
from support.common import poisoned, whole
from support.gpu import bind, build, fetch_together, source_of
from support.handwritten import run_on

import treadle
from treadle import te, tir
from treadle.errors import CheckError

# Longer than the stretch between two tests for a failure.
SIZE = 40_000
# A signal cannot end a test that hangs in native code.
pytestmark = pytest.mark.timeout(120, method="thread")


def sums(term):
    x, ends = te.placeholder((SIZE,), name="x"), te.placeholder((4,), "int64", name="ends")

    def total(i):
        k = te.reduce_axis((0, ends[i]), "k")
        return te.sum(term(x, k), axis=k)

    y = te.compute((4,), total, name="y")
    return te.create_schedule(y.op), [x, ends, y]


def by_thread(term=lambda x, k: x[k]):
    s, (x, ends, y) = sums(term)
    bind(s[y], (y.op.axis[0], "threadIdx.x"))
    return s, [x, ends, y]


def with_a_check_in_the_loop():
    return by_thread(lambda x, k: x[(k ^ 5) ^ 5 | k])


def across_threads():
    s, (x, ends, y) = sums(lambda x, k: x[k])
    lane = s[y].split(y.op.reduce_axis[0], 32)[1]
    bind(s[y], (y.op.axis[0], "blockIdx.x"), (lane, "threadIdx.x"))
    return s, [x, ends, y]


def staged(scope, threads):
    s, (x, ends, y) = sums(lambda x, k: x[k])
    copy = s.cache_read(x, scope, [y])
    outer, _ = s[y].split(y.op.reduce_axis[0], 32 if scope == "warp" else 8)
    bind(s[y], (s[y].split(y.op.axis[0], threads)[1], "threadIdx.x"))
    s[copy].compute_at(s[y], outer)
    fetch_together(s[copy], threads)
    return s, [x, ends, y]


def with_barriers():
    return staged("shared", 4)


def with_idle_threads():
    return staged("shared", 16)


def with_shuffles():
    return staged("warp", 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    "program",
    [
        by_thread,
        with_a_check_in_the_loop,
        across_threads,
        with_barriers,
        with_idle_threads,
        with_shuffles,
    ],
)
def test_a_wild_bound_raises(gpu, rng, program):
    kernel, x, ends = build(gpu, *program()), whole(rng, SIZE), np.int64([SIZE, -3, 1024, 8193])
    expected = np.float32([x[: max(end, 0)].sum() for end in ends])
    for wild in (SIZE + 1, 2**40, 2**62):
        with pytest.raises(CheckError, match="x"):
            run_on(gpu[1], kernel, x, np.int64([5, 0, wild, 7]), poisoned(expected))
    np.testing.assert_array_equal(run_on(gpu[1], kernel, x, ends, poisoned(expected))[2], expected)


@pytest.mark.slow
def test_a_search_with_barriers_that_runs_off_its_array_raises(gpu):
    def search(ins, outs):
        ib, thread = tir.ir_builder.create(), te.thread_axis("threadIdx.x")
        ib.scope_attr(thread, "thread_extent", 2)
        marks, found = ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0])
        at = ib.allocate("int32", 1, "at", scope="local")
        at[0] = thread
        with ib.while_loop(marks[at[0]] == 0):
            at[0] += 2
            ib.emit(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
        found[thread] = at[0]
        return ib.get()

    marks = te.placeholder((3000,), "int32", name="marks")
    found = te.extern((2,), [marks], search, dtype="int32")
    kernel = build(gpu, te.create_schedule(found.op), [marks, found])
    values, out = np.zeros(3000, "int32"), np.zeros(2, "int32")
    values[4] = 1
    with pytest.raises(CheckError, match="marks"):
        run_on(gpu[1], kernel, values, out)
    values[2999] = 1
    np.testing.assert_array_equal(run_on(gpu[1], kernel, values, out)[1], [4, 2999])


def test_a_loop_with_no_check_in_it_stays_a_counted_loop():
    assert "while" not in source_of(treadle.build(*by_thread(lambda x, k: x[k % SIZE]), "cuda"))


def test_a_cache_does_not_hide_a_bound_past_the_end(rng):
    s, (x, ends, y) = sums(lambda x, k: x[k])
    copy = s.cache_read(x, "local", [y])
    s[copy].compute_at(s[y], s[y].split(y.op.reduce_axis[0], 8)[0])
    kernel, values, out = treadle.build(s, [x, ends, y]), whole(rng, SIZE), whole(rng, 4)
    kernel(values, np.int64([5, 0, SIZE, 7]), out)
    np.testing.assert_array_equal(out, [values[:end].sum() for end in (5, 0, SIZE, 7)])
    with pytest.raises(CheckError, match=str(SIZE)):
        kernel(values, np.int64([5, 0, SIZE + 1, 7]), out)
