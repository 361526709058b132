"""Kernels written with the IR builder go through the same pipeline as schedules."""

import numpy as np
import pytest
from support.common import check, line, run, whole
from support.gpu import check as check_on_gpu
from support.gpu import draw, source_of, spread

import treadle
from treadle import te, tir
from treadle.errors import ExpressionError, ScheduleError


def written(shape, inputs, write, dtype=None):
    """The schedule and arguments of one stage, which `write(ib, *pointers)` fills."""

    def code(ins, outs):
        ib = tir.ir_builder.create()
        write(ib, *map(ib.buffer_ptr, [*ins, *outs]))
        return ib.get()

    out = te.extern(shape, inputs, code, name="out", dtype=dtype)
    return te.create_schedule(out.op), [*inputs, out]


def launch(ib, **extents):
    tags = {"block": "blockIdx.x", "x": "threadIdx.x", "y": "threadIdx.y"}
    axes = [te.thread_axis(tags[name]) for name in extents]
    for axis, extent in zip(axes, extents.values(), strict=True):
        ib.scope_attr(axis, "thread_extent", extent)
    return axes


@pytest.mark.parametrize("kind", ["serial", "parallel", "vectorize", "unroll"])
def test_each_kind_of_loop_with_a_branch_at_a_symbolic_size(rng, kind):
    n = te.var("n")

    def write(ib, x, out):
        out[0] = x[0]
        with ib.for_range(1, n, kind=kind) as i:
            with ib.if_scope(ib.likely(x[i] > x[i - 1])):
                out[i] = x[i] - x[i - 1]
            with ib.else_scope():
                out[i] = -1.0

    values = whole(rng, 45)
    rises = np.diff(values)
    expected = np.float32([values[0], *np.where(rises > 0, rises, -1)])
    check(*written((n,), [te.placeholder((n,))], write), [values], expected)


def test_guards_and_bounds_are_read_again_after_a_store(rng):
    def write(ib, x, out):
        out[0] = x[0]
        out[1] = 0
        with ib.for_range(0, out[0]):
            out[0] -= 2
            with ib.for_range(0, out[0]):
                out[1] += 1
        with ib.if_scope(out[0] < 0):
            before = ib.let("before", out[0])
            out[0] = 5
            with ib.if_scope(out[0] < 0):
                out[0] = 77
            out[2] = before

    s, args = written((3,), [te.placeholder((1,), "int32")], write)
    check(s, args, [np.int32([7])], np.int32([5, 5 + 3 + 1, -7]))


def collatz(ib, x, out, i):
    value = ib.allocate("int32", 1, "value")
    value[0], out[i] = x[i], 0
    with ib.while_loop(value[0] > 1):
        value[0] = tir.Select(value[0] % 2 == 0, value[0] // 2, 3 * value[0] + 1)
        out[i] += 1


STARTS, STEPS = np.int32([1, 2, 3, 6, 7, 27]), np.int32([0, 1, 7, 8, 16, 111])


def test_a_while_loop_inside_a_vector_loop():
    def write(ib, x, out):
        with ib.for_range(0, 6, kind="vectorize") as i:
            collatz(ib, x, out, i)

    check(*written((6,), [te.placeholder((6,), "int32")], write), [STARTS], STEPS)


def test_a_flat_index_and_indices_reach_the_same_elements(rng):
    n, m = te.var("n"), te.var("m")

    def write(ib, x, out):
        kept = ib.allocate("float32", (n, m), "kept")
        with ib.for_range(0, n * m) as i:
            kept[i] = x[i] * 2
        with ib.for_range(0, n) as i, ib.for_range(0, m) as j:
            out[j * n + i] = kept[i, j]

    values = whole(rng, 3, 5)
    check(*written((m, n), [te.placeholder((n, m))], write), [values], 2 * values.T)


def test_a_stage_between_computes_with_outputs_of_two_shapes(rng):
    x = te.placeholder((4, 6), name="x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")

    def code(ins, outs):
        ib = tir.ir_builder.IRBuilder()
        with ib.for_range(0, 4) as i:
            ib.emit(outs[0].vstore([i], ins[0][i, 0].astype("int32")))
            ib.emit(outs[1].vstore([i, 1], ins[0].vload([i, 2], "float32x4")))
            ib.emit(outs[1].vstore([i, 0], 9.0))
        return ib.get()

    firsts, rest = te.extern([(4,), (4, 5)], [doubled], code, dtype=["int32", "float32"])
    y = te.compute((4, 5), lambda i, j: rest[i, j] + firsts[i] + doubled[i, j], name="y")
    s = te.create_schedule(y.op)
    s[doubled].compute_inline()
    s[s.cache_read(rest, "local", [y])].compute_at(s[y], y.op.axis[0])
    values = whole(rng, 4, 6)
    twice = 2 * values
    check(
        s,
        [x, y],
        [values],
        np.hstack([np.full((4, 1), 9, "float32"), twice[:, 2:]]) + twice[:, :1] + twice[:, :5],
    )


@pytest.mark.parametrize(
    "attributes", [{}, {"from_legacy_te_schedule": True, "global_symbol": "axpy"}]
)
def test_a_prim_func_updates_its_argument(rng, attributes):
    n, alpha = te.var("n"), te.var("alpha", "float32")
    x, y = tir.decl_buffer((n,), name="x"), tir.decl_buffer((n,), name="y")
    ib = tir.ir_builder.create()
    with ib.for_range(0, n) as i:
        ib.buffer_ptr(y)[i] += alpha * x[i]
    function = tir.PrimFunc([alpha, x, y], ib.get()).with_attr(attributes)
    assert "for i in range(n)" in str(function)
    a, b = whole(rng, 2, 19)
    a.flags.writeable, expected = False, 3 * a + b
    treadle.build(function, target="llvm")[attributes.get("global_symbol", "default_function")](
        3.0, a, b
    )
    np.testing.assert_array_equal(b, expected)


def test_a_block_sums_with_explicit_barriers_beside_a_scheduled_stage(runner, rng):
    x = te.placeholder((100,), name="x")
    squares = te.compute((100,), lambda i: x[i] * x[i], name="squares")

    def write(ib, source, out):
        sums = ib.allocate("float32", 64, "sums", scope="shared")
        block, thread = launch(ib, block=2, x=64)
        at, stride = block * 64 + thread, ib.allocate("int32", 1, "stride")
        sums[thread], stride[0] = te.if_then_else(at < 100, source[at], 0.0), 32
        with ib.while_loop(stride[0] > 0):
            ib.emit(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
            with ib.if_scope(thread < stride[0]):
                sums[thread] += sums[thread + stride[0]]
            stride[0] //= 2
        with ib.if_scope(thread == 0):
            out[block] = sums[0]

    s, (_, out) = written((2,), [squares], write)
    spread(s[squares], squares.op.axis[0], 32)
    values = draw(rng, 100)
    check_on_gpu(runner, s, [x, out], [values], np.add.reduceat(values**2, [0, 64]))


def test_a_barrier_in_a_while_loop_that_threads_leave_apart(runner):
    def write(ib, x, out):
        (thread,) = launch(ib, x=6)
        left = ib.allocate("int32", 1, "left")
        left[0], out[thread] = x[thread], 0
        with ib.while_loop(left[0] > 0):
            ib.emit(tir.tvm_storage_sync("shared"))
            left[0] -= 2
            out[thread] += 1

    s, args = written((6,), [te.placeholder((6,), "int32")], write)
    check_on_gpu(runner, s, args, [STARTS], (STARTS + 1) // 2)


def test_two_kernels_pass_a_device_temporary_and_add_atomically(runner, rng):
    def write(ib, x, out):
        bins = ib.allocate("int32", 90, "bins")
        with ib.new_scope():
            (thread,) = launch(ib, x=90)
            bins[thread] = x[thread] % 7
            with ib.if_scope(thread < 7):
                out[thread] = 0
        with ib.new_scope():
            block, thread = launch(ib, block=3, x=30)
            ib.emit(tir.atomic_add(out[bins[89 - block * 30 - thread]], 1))

    values = whole(rng, 90, dtype="int32")
    s, args = written((7,), [te.placeholder((90,), "int32")], write)
    check_on_gpu(runner, s, args, [values], np.bincount(values % 7, minlength=7).astype("int32"))


@pytest.mark.slow
@pytest.mark.parametrize("threads", [32, 16, 5, 48])
def test_warp_memory_rotates_in_place_for_any_thread_count(runner, rng, threads):
    def write(ib, x, out):
        block, thread = launch(ib, block=3, x=threads)
        lanes = ib.allocate("float32", threads, "lanes", scope="warp")
        lanes[thread] = x[block, thread]
        lanes[thread] = lanes[(thread + 1) % threads]
        out[block, thread] = lanes[(thread + 2) % threads]

    values = draw(rng, 3, threads)
    s, args = written(values.shape, [te.placeholder(values.shape)], write)
    source = source_of(check_on_gpu(runner, s, args, [values], np.roll(values, -3, 1)))
    if runner[0] == "cuda":
        assert ("__shfl" in source, "__shared__" in source) == (threads <= 32, threads > 32)


def test_vectors_in_a_kernel_read_before_they_write(runner, rng):
    def write(ib, x, out):
        (thread,) = launch(ib, x=3)
        row = tir.Ramp(thread * 4, 1, 4)
        out[row] = x[row] * 2
        out[row] = out[tir.Ramp(thread * 4 + 3, -1, 4)]

    values = draw(rng, 3, 4)
    check_on_gpu(
        runner, *written((3, 4), [te.placeholder((3, 4))], write), [values], 2 * values[:, ::-1]
    )


def test_a_warp_buffer_that_nothing_writes_is_refused_by_name():
    ib = tir.ir_builder.IRBuilder()
    launch(ib, block=4, x=32)
    lanes, at = ib.allocate("float32", 16, name="lanes", scope="warp"), line()
    ib.allocate("float32", 16, name="mine", scope="local")[0] = lanes[0]
    with pytest.raises(ExpressionError, match=f"{at}: the warp buffer lanes is read, but nothing"):
        treadle.lower(tir.PrimFunc([], ib.get()))


def store_to_input(ib, x, out):
    x[0] = 1.0


def leak_a_loop(ib, x, out):
    with ib.for_range(0, 4, "row") as i:
        out[i] = x[i]
    out[i] = 0.0


def leak_a_buffer(ib, x, out):
    with ib.new_scope():
        kept = ib.allocate("float32", 1, "kept")
    out[0] = kept[0]


def store_another_dtype(ib, x, out):
    out[0] = x[0].astype("int32")


def size_from_data(ib, x, out):
    ib.allocate("float32", x[0].astype("int32"), "scratch")[0] = 1.0


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (store_to_input, "out writes to its input x"),
        (leak_a_loop, "uses row .* outside its scope"),
        (leak_a_buffer, "uses kept .* not one of its buffers"),
        (store_another_dtype, "out holds float32"),
        (size_from_data, "of scratch is not known"),
        (lambda ib, x, out: ib.else_scope(), "right after an if_scope"),
        (lambda ib, x, out: out.__setitem__(te.thread_axis("threadIdx.x"), 1.0), "thread_extent"),
        (lambda ib, x, out: ib.emit(tir.tvm_storage_sync("global")), "another kernel"),
        (lambda ib, x, out: ib.emit(tir.call_intrin("int32", "tir.nonsense")), "unknown intrinsic"),
    ],
)
def test_mistakes_are_named(write, complaint):
    with pytest.raises(ExpressionError, match=f"(?s){complaint}"):
        treadle.lower(*written((4,), [te.placeholder((4,), name="x")], write))


def test_a_hand_written_stage_has_no_loops_to_schedule_and_needs_threads_on_a_gpu():
    s, args = written((1,), [], lambda ib, out: out.__setitem__(0, 1.0), "float32")
    assert run(treadle.build(s, args), [], np.float32([0])) == 1
    with pytest.raises(ScheduleError, match="written by hand"):
        s.cache_write(args[0], "local")
    with pytest.raises(ScheduleError, match="out is written outside every kernel"):
        treadle.build(s, args, "cuda")


def test_a_prim_func_takes_handles_that_a_buffer_map_describes():
    handle, buffer = tir.Var("data", "handle"), tir.decl_buffer((1,), name="out")
    function = tir.PrimFunc([handle], buffer.vstore([0], 4.0), buffer_map={handle: buffer})
    assert run(treadle.build(function), [], np.float32([0])) == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_llvm_text_is_read_as_windows_saves_it(rng, tmp_path, encoding):
    path = tmp_path / "twice.ll"
    text = "define float @twice(float %x) {\n  %y = fadd float %x, %x\n  ret float %y\n}\n"
    path.write_text(text, encoding, newline="\r\n")
    x = te.placeholder((5,), name="x")
    y = te.compute((5,), lambda i: tir.call_pure_extern("float32", "twice", x[i]))
    s = te.create_schedule(y.op)
    s[y].pragma(y.op.axis[0], "import_llvm", path)
    values = whole(rng, 5)
    check(s, [x, y], [values], 2 * values)


def test_a_formula_must_give_a_number_and_a_factored_reducer_must_be_triable():
    with pytest.raises(ExpressionError, match="gives a pointer"):
        te.compute((3,), lambda i: tir.call_extern("handle", "malloc", i))
    gap = te.comm_reducer(
        lambda a, b: tir.call_pure_extern("float32", "fdimf", a, b), lambda t: tir.const(0, t)
    )
    x, k = te.placeholder((4,)), te.reduce_axis((0, 4))
    y = te.compute((), lambda: gap(x[k], axis=k))
    with pytest.raises(ScheduleError, match="calls fdimf"):
        te.create_schedule(y.op).rfactor(y, k)


def test_a_while_condition_reads_another_lane_afresh(runner):
    def write(ib, out):
        (thread,) = launch(ib, x=4)
        counts = ib.allocate("int32", 4, "counts", scope="warp")
        counts[thread], out[thread] = 0, 0
        with ib.while_loop(te.all(out[thread] < 50, counts[0] < 7)):
            counts[thread] += 1
            out[thread] += 1

    check_on_gpu(runner, *written((4,), [], write, "int32"), [], np.full(4, 7, "int32"))


def test_what_stands_outside_the_thread_scope_happens_once_for_each_block(runner):
    def write(ib, out):
        count = ib.allocate("int32", 1, "count")
        with ib.new_scope():
            launch(ib, x=1)
            count[0] = 0
        with ib.new_scope():
            launch(ib, block=3)
            ticket = ib.let("ticket", tir.atomic_add(count[0], 1))
            out[ticket, 0] = 10
            out[ticket, 0] += 5
            (thread,) = launch(ib, x=6)
            out[ticket, thread + 1] = out[ticket, 0] + thread

    expected = np.tile(np.int32([15, 15, 16, 17, 18, 19, 20]), (3, 1))
    check_on_gpu(runner, *written((3, 7), [], write, "int32"), [], expected)


def test_a_named_value_wraps_also_as_an_index(rng):
    def write(ib, x, out):
        with ib.for_range(0, 9) as i:
            out[i] = x[ib.let("slot", (i * 1103515245 + 12345) % 1000)]

    values, slots = whole(rng, 1000), (np.arange(9, dtype="int32") * 1103515245 + 12345) % 1000
    check(*written((9,), [te.placeholder((1000,))], write), [values], values[slots])


def test_a_vector_loop_whose_iterations_depend_on_each_other_runs_in_order(rng):
    def write(ib, x, out):
        out[0] = x[0]
        with ib.for_range(1, 40, kind="vectorize") as i:
            out[i] = out[i - 1] + x[i]

    values = whole(rng, 40)
    check(*written((40,), [te.placeholder((40,))], write), [values], values.cumsum())


@pytest.mark.parametrize("how", ["as vectors", "reinterpreted"])
def test_four_bytes_go_to_dp4a_as_one_word(rng, how):
    def write(ib, x, w, out):
        (row,) = launch(ib, x=5)
        words = [each.asobject().vload([row, 0], "int8x4") for each in (x, w)]
        if how == "reinterpreted":
            words = [tir.reinterpret("int32", each) for each in words]
            words[0] = tir.reinterpret("int8x4", words[0])
        out[row] = tir.call_pure_extern("int32", "__dp4a", *words, 3)

    s, args = written((5,), [te.placeholder((5, 4), "int8") for _ in "xw"], write, "int32")
    a, b = rng.integers(-128, 128, (2, 5, 4), "int8")
    expected = (a.astype("int32") * b).sum(1, dtype="int32") + 3
    check_on_gpu(("cuda", treadle.simulator()), s, args, [a, b], expected)
