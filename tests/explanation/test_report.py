"""What an explanation says of stages, loops, buffers, guards, barriers and kernels."""

import functools
import itertools
import re

import pytest
import scipy.sparse
from support.common import line, matmul, sparse_product
from support.explanations import losses, transposition
from support.gpu import bind, fetch_together, source_of, spread

import treadle
from treadle import te, tir
from treadle.errors import ArgumentError, LimitError, ScheduleError, TreadleWarning
from treadle.explanation import explain

AVX2 = "llvm -mcpu=core-avx2"


def two_stages(size=256, formula=lambda staged, i: staged[i] * 2, halo=0):
    source = te.placeholder((size + halo,), name="source")
    staged = te.compute(source.shape, lambda i: source[i] + 1, name="staged")
    result = te.compute((size,), lambda i: formula(staged, i), name="result")
    return te.create_schedule(result.op), [source, result], staged


def staged_through_shared(size, formula=lambda staged, i: staged[i] * 2, halo=0):
    s, args, staged = two_stages(size, formula, halo)
    block, _ = spread(s[args[1]], args[1].op.axis[0], 32)
    s[staged].compute_at(s[args[1]], block)
    s[staged].set_scope("shared")
    bind(s[staged], (staged.op.axis[0], "threadIdx.x"))
    return s, args


@pytest.mark.slow
def test_explain_shows_the_inferred_range():
    explanation = treadle.explain(*staged_through_shared(256))
    report = str(explanation)
    assert all(word in report for word in ("staged", "shared", "blockIdx.x", "threadIdx.x", "32"))
    stage = explanation.stages["staged"]
    assert stage.place.startswith("in each iteration of i.outer of result, which is blockIdx.x")
    assert stage.region == "staged[blockIdx.x * 32 : +32], 32 elements"
    assert stage.causes[0].startswith("result reads staged[blockIdx.x * 32 + threadIdx.x]")
    assert stage.buffers == (
        "staged: float32[32], 128 bytes, in shared memory, one for each block",
    )
    ((loop,),) = [stage.loops]
    assert (loop.extent, loop.binding) == (32, "threadIdx.x")
    assert loop.origin == "axis i, counted from blockIdx.x * 32"
    assert not stage.guards and not stage.barriers and not explanation.losses


# Regions


def test_the_reads_that_set_the_ends_of_a_region_are_named():
    s, args, staged = two_stages(64, lambda t, i: t[i + 1] + t[i] + t[i + 5], halo=5)
    s[staged].compute_at(s[args[1]], s[args[1]].split(args[1].op.axis[0], 8)[0])
    stage = explain(s, args).stages["staged"]
    assert stage.region == "staged[i.outer * 8 : +13], 13 elements"
    middle, first, last = stage.causes
    assert "sets" not in middle and "i.inner + 1]" in middle
    assert first.endswith("spans staged[i.outer * 8 : +8], and so sets the start of i")
    assert last.endswith("spans staged[i.outer * 8 + 5 : +8], and so sets the end of i")


def test_of_many_reads_only_the_deciding_ones_are_shown():
    s, args, _ = two_stages(9, lambda t, i: sum(t[i + 3 + tap] for tap in range(40)), halo=50)
    stage = explain(s, args).stages["staged"]
    assert stage.region == "staged[3:51], 48 elements"
    first, last, rest = stage.causes
    assert "staged[i + 3]" in first and "staged[i + 42]" in last and rest == "and 38 more reads"


def test_a_condition_that_narrows_a_region_is_shown():
    s, args, _ = two_stages(64, lambda t, i: te.if_then_else(i < 10, t[i], 0))
    stage = explain(s, args).stages["staged"]
    assert stage.region.startswith("staged[0:10]") and "where i < 10" in stage.causes[0]


def test_a_read_through_an_inlined_stage_and_one_that_data_steers():
    picks, x = te.placeholder((32,), "int32", name="picks"), te.placeholder((99,), name="x")
    table = te.compute((99,), lambda i: x[i] * x[i], name="table")
    picked = te.compute((32,), lambda i: table[picks[i]] + 1, name="picked")
    out = te.compute((32,), lambda i: picked[i] * 2, name="out")
    s = te.create_schedule(out.op)
    s[picked].compute_inline()
    s[table].compute_at(s[out], s[out].split(out.op.axis[0], 8)[0])
    stages = explain(s, [picks, x, out]).stages
    assert stages["picked"].place == f"inlined into out ({line(-3)})"
    assert stages["table"].region.startswith("table[0:99]") and stages["table"].repeats == 4
    read, widening = stages["table"].causes
    assert "through the inlined picked" in read and "no bound" in widening


def test_an_attached_argument_is_two_stages():
    s, (source, result), staged = two_stages()
    s[staged].compute_at(s[result], result.op.axis[0])
    stages = explain(s, [source, staged, result]).stages
    assert stages["staged"].place == "at the root"
    assert "the caller's array is computed separately" in stages["staged_1"].place


def test_stages_of_one_name_are_told_apart():
    x = te.placeholder((4,))
    out = ((x + 1) + 1) + 1
    s = te.create_schedule(out.op)
    s[out.op.input_tensors[0]].compute_inline()
    assert len(explain(s, [x, out]).stages) == 3


# Loops


def test_each_loop_has_its_range_origin_and_binding():
    n = te.var("n")
    s, (a, b, c) = matmul(n, 7, 50)
    (i, j), (k,) = c.op.axis, c.op.reduce_axis
    j_outer, j_inner = s[c].split(j, 8)
    k_outer, k_inner = s[c].split(k, nparts=2)
    fused = s[c].fuse(i, j_outer)
    s[c].reorder(fused, k_outer, k_inner, j_inner)
    s[c].parallel(fused)
    s[c].unroll(k_inner)
    s[c].vectorize(j_inner)
    explanation = explain(s, [a, b, c], AVX2)
    assert [(e.name, e.extent, e.origin, e.binding) for e in explanation.stages["c"].loops] == [
        ("i.j.outer.fused", "n * 7", "i fused with j.outer", "parallel"),
        ("k.outer", 2, "outer piece of k, split into 2 parts", "serial"),
        ("k.inner", 4, "inner piece of k, split into 2 parts", "unrolled"),
        ("j.inner", 8, "inner piece of j, split by 8", "vectorized"),
    ]
    assert explanation.stages["c"].loops[-1].remark == "on 8 lanes"
    assert "n = 1024" in str(explanation) and not explanation.losses


def vectorized(formula, target=AVX2, size=(64, 64), axis=1, dtype="float32"):
    x = te.placeholder(size, dtype, name="x")
    y = te.compute(size, lambda i, j: formula(x, i, j), name="y")
    s = te.create_schedule(y.op)
    if target == "cuda":
        bind(s[y], (y.op.axis[1 - axis], "blockIdx.x"))
    s[y].vectorize(s[y].split(y.op.axis[axis], 4)[1])
    return s, [x, y], target


@pytest.mark.parametrize(
    ("given", "why"),
    [
        (vectorized(lambda x, i, j: tir.call_extern("float32", "cbrtf", x[i, j])), "calls cbrtf"),
        (vectorized(lambda x, i, j: te.tan(x[i, j])), "C library is called for each lane"),
        (vectorized(lambda x, i, j: te.sin(x[i, j]) ** 1.7), None),
        (vectorized(lambda x, i, j: x[i, j] ** 1.7, dtype="float64"), "power stays scalar"),
        (vectorized(lambda x, i, j: te.sqrt(te.exp(x[i, j]))), None),
        (vectorized(lambda x, i, j: x[i, j], dtype="float32x4"), "float32x4 vectors already"),
        (vectorized(lambda x, i, j: x[i, j], "cuda", axis=0), "not reach adjacent elements of y"),
        (vectorized(lambda x, i, j: x[i, j], "cuda", (8, 67)), "not sure to be aligned"),
        (vectorized(lambda x, i, j: x[i, j] + 1, "cuda"), None),
        (vectorized(lambda x, i, j: x[i, j] + 1), None),
    ],
)
def test_a_loop_that_stays_scalar_says_why(given, why):
    found = losses(explain(*given), "scalar loop")
    assert [why in loss.message for loss in found] == [True] * bool(why)
    if given[2] == "cuda":
        assert ("float4" in source_of(treadle.build(*given))) == (why is None)


def test_nested_and_reducing_loops_that_cannot_do_as_asked():
    s, (a, b, c) = matmul(16, 16, 16)
    s[c].vectorize(c.op.axis[0])
    s[c].vectorize(c.op.axis[1])
    with pytest.warns(TreadleWarning):
        s[c].vectorize(c.op.reduce_axis[0])
    assert [loss.message for loss in losses(explain(s, [a, b, c]), "scalar loop")] == [
        "i stays scalar: it holds the vectorized loop j",
        "k stays scalar: it reduces, so its iterations depend on each other",
    ]
    s, (a, b, c) = matmul(16, 16, 16)
    s[c].parallel(c.op.axis[0])
    s[c].parallel(c.op.axis[1])
    explanation = explain(s, [a, b, c])  # And it gives no warning.
    (serial,) = explanation.losses
    assert serial.message == "j runs serially: it is inside the parallel loop i"
    assert explanation.stages["c"].loops[-1].remark.startswith("stays scalar: it reduces")


def test_lanes_that_are_far_apart_are_a_gather():
    (loss,) = explain(*vectorized(lambda x, i, j: x[j, i])).losses
    assert loss.message == "the lanes of x are loaded one by one: they are 64 elements apart"


@pytest.mark.parametrize("is_padded", [False, True])
def test_a_short_stride_is_no_gather(is_padded):
    x = te.placeholder((130,), name="x")
    read = (
        (lambda i: te.if_then_else(i > 0, x[2 * i - 1], 0.0)) if is_padded else lambda i: x[2 * i]
    )
    y = te.compute((64,), read, name="y")
    s = te.create_schedule(y.op)
    s[y].vectorize(y.op.axis[0])
    assert "gather" not in treadle.build(s, [x, y], AVX2).get_source()
    assert not losses(explain(s, [x, y], AVX2), "gather")


def test_threads_that_reduce_together_are_neither_idle_nor_in_conflict():
    x, k = te.placeholder((64, 1024, 32), name="x"), te.reduce_axis((0, 1024), "k")
    total = te.compute((64, 32), lambda i, j: te.sum(x[i, k, j], axis=k), name="total")
    y = te.compute((64, 32), lambda i, j: total[i, j] * 2, name="y")
    s = te.create_schedule(y.op)
    block, _ = s[y].split(y.op.axis[0], 8)
    bind(s[y], (block, "blockIdx.x"), (y.op.axis[1], "threadIdx.x"))
    s[total].compute_at(s[y], y.op.axis[1])
    bind(s[total], (s[total].split(k, 8)[1], "threadIdx.y"))
    assert explain(s, [x, y]).losses == ()


def test_idle_threads_and_a_binding_with_no_effect():
    for scope, kind in (("shared", "idle threads"), ("local", "serial loop")):
        s, args, staged = two_stages(256, lambda t, i: t[i] + t[i + 3], halo=3)
        s[staged].compute_at(s[args[1]], spread(s[args[1]], args[1].op.axis[0], 32)[1])
        s[staged].set_scope(scope)
        if scope == "local":
            bind(s[staged], (staged.op.axis[0], "threadIdx.x"))
        (loss,) = losses(explain(s, args), kind)
        assert loss.stage == "staged" and "threadIdx.x" in loss.message


# Guards and barriers


def test_each_guard_has_its_reason():
    explanation = explain(*staged_through_shared(250, lambda t, i: t[i] + t[i + 2], halo=2))
    told = {
        name: [(e.condition, e.reason) for e in s.guards] for name, s in explanation.stages.items()
    }
    assert told == {
        "staged": [
            (
                "blockIdx.x * 32 + threadIdx.x < 252",
                "its region can cross the end of the needed part of staged",
            )
        ],
        "result": [
            ("blockIdx.x * 32 + threadIdx.x < 250", "the split of i can run past its end"),
            ("threadIdx.x < 32", "the launch is longer along threadIdx.x than i.inner"),
        ],
    }
    assert explanation.kernels[0].block == (34, 1, 1)


@pytest.mark.parametrize(
    ("kind", "fate"), [(None, "becomes a loop bound"), ("vectorize", "loops of its own")]
)
def test_what_a_cpu_does_with_a_tail_guard(kind, fate):
    s, args, _ = two_stages(250)
    inner = s[args[1]].split(args[1].op.axis[0], 16)[1]
    if kind:
        s[args[1]].vectorize(inner)
    (guard,) = explain(s, args).stages["result"].guards
    assert guard.condition == "i.outer * 16 + i.inner < 250" and fate in guard.fate


def shared_product(doubled=False):
    s, (a, b, c) = matmul(32, 64, 32)
    tile = s.cache_read(b, "shared", [c])
    bind(s[c], (c.op.axis[0], "blockIdx.x"), (c.op.axis[1], "threadIdx.x"))
    s[tile].compute_at(s[c], s[c].split(c.op.reduce_axis[0], 8)[0])
    bind(s[tile], (s[tile].split(tile.op.axis[1], nparts=8)[0], "threadIdx.x"))
    if doubled:
        s[tile].double_buffer()
    return s, [a, b, c]


def test_each_barrier_has_its_reason():
    barriers = explain(*shared_product()).stages["b.shared"].barriers
    assert barriers == (
        "in each iteration of k.outer: what follows reads b.shared, which other threads have "
        "written",
        "in each iteration of k.outer: the next iteration of k.outer overwrites b.shared, which "
        "other threads may still be reading",
    )
    assert source_of(treadle.build(*shared_product(), "cuda")).count("__syncthreads") == 2


# Kernels


@pytest.mark.parametrize(("doubled", "size"), [(False, 1024), (True, 2048)])
def test_the_launch_and_the_shared_bytes_are_the_real_ones(doubled, size):
    explanation = explain(*shared_product(doubled))
    (kernel,) = explanation.kernels
    assert (kernel.grid, kernel.block, kernel.shared_bytes) == ((32, 1, 1), (32, 1, 1), size)
    source = source_of(treadle.build(*shared_product(doubled), "cuda", name="main"))
    assert f"b_shared[{size // 4}]" in source and kernel.name in source
    assert ("two copies" in explanation.stages["b.shared"].buffers[-1]) == doubled


def test_symbolic_launches_and_storage_that_is_slower_than_asked():
    n, m = te.var("n"), te.var("m")
    s, (a, b, c) = matmul(n, m, 32)
    row, column = s.cache_read(a, "shared", [c]), s.cache_read(b, "local", [c])
    bind(s[c], (c.op.axis[0], "blockIdx.x"), (c.op.axis[1], "threadIdx.x"))
    for cache in (row, column):
        s[cache].compute_at(s[c], c.op.axis[1])
    fetch_together(s[row], 32)
    s[row].double_buffer()
    explanation = explain(s, [a, b, c], sizes={"n": 3, "m": 70})
    (kernel,) = explanation.kernels
    assert (kernel.grid, kernel.shared_bytes) == (("n", 1, 1), "(m + 3) // 4 * 16")
    assert {loss.message.partition(":")[0] for loss in losses(explanation, "slow storage")} == {
        "a.shared is not double-buffered",
        "b.local is kept in device memory, because its size is symbolic",
    }


def test_a_factored_reduction_across_threads():
    x, k = te.placeholder((9, 1000), name="x"), te.reduce_axis((0, 1000), "k")
    y = te.compute((9,), lambda i: te.sum(x[i, k], axis=k), name="y")
    s = te.create_schedule(y.op)
    partial = s.rfactor(y, s[y].split(k, 96)[1])
    bind(s[y], (s[y].op.axis[0], "blockIdx.x"), (s[y].op.reduce_axis[0], "threadIdx.x"))
    s[partial].compute_at(s[y], s[y].op.reduce_axis[0])
    stages = explain(s, [x, y]).stages
    assert stages["y.rf"].region == "y.rf[threadIdx.x, blockIdx.x], 1 element"
    assert stages["y.rf"].guards[0].condition == "k.outer * 96 + threadIdx.x < 1000"
    assert stages["y"].loops[1].remark == "the threads then merge their partial results"
    assert len(stages["y"].barriers) == 1 and stages["y.rf"].repeats == 1


def test_a_loop_whose_length_is_data():
    s, args = sparse_product(scipy.sparse.eye(20, format="csr", dtype="float32"), 32)
    copy = s.cache_read(args[3], "local", [args[4]])
    s[copy].compute_at(s[args[4]], s[args[4]].op.reduce_axis[0])
    stages = explain(s, args).stages
    assert stages["product"].loops[-1].extent == "starts[row + 1] - starts[row]"
    assert stages["features.local"].repeats is None
    assert "depends on data" in stages["features.local"].work


# Other kinds of code


def reversal(x, y):
    ib = tir.ir_builder.create()
    thread = te.thread_axis("threadIdx.x")
    ib.scope_attr(thread, "thread_extent", 64)
    held = ib.allocate("float32", (128,), name="held", scope="shared")
    held[thread * 2] = ib.buffer_ptr(x)[thread]
    ib.emit(tir.call_intrin("int32", "tir.tvm_storage_sync", "shared"))
    with ib.if_scope(thread < 50):
        ib.buffer_ptr(y)[thread] = held[126 - thread * 2]
    return ib.get()


@pytest.mark.parametrize("as_a_stage", [False, True])
def test_hand_written_code(as_a_stage):
    if as_a_stage:
        x = te.placeholder((64,), name="x")
        y = te.extern((64,), [x], lambda ins, outs: reversal(*ins, *outs), name="main")
        explanation = explain(te.create_schedule(y.op), [x, y])
    else:
        x, y = (tir.decl_buffer((64,), "float32", name) for name in "xy")
        explanation = explain(tir.PrimFunc([x, y], reversal(x, y)))
    (stage,) = explanation.stages.values()
    assert [(loop.extent, loop.binding) for loop in stage.loops] == [(64, "threadIdx.x")]
    assert [(e.condition, e.reason) for e in stage.guards] == [
        ("threadIdx.x < 50", "it is written by hand")
    ]
    assert stage.barriers == ("once: it is written by hand",)
    assert stage.buffers[-1].startswith("held: float32[128], 512 bytes, in shared memory")
    assert len(losses(explanation, "bank conflict")) == 2
    assert "Elements touched" in explanation.html()


def test_a_scan_is_launched_at_each_step():
    x, state = te.placeholder((10, 64), name="x"), te.placeholder((10, 64), name="state")
    first = te.compute((1, 64), lambda t, j: x[0, j], name="first")
    step = te.compute((10, 64), lambda t, j: state[t - 1, j] + x[t, j], name="step")
    sums = te.scan(first, step, state, [x], name="sums")
    s = te.create_schedule(sums.op)
    for stage in (first, step):
        spread(s[stage], stage.op.axis[1], 32)
    explanation = explain(s, [x, sums])
    assert explanation.stages["step"].region == "step[sums.idx + 1, 0:64], 64 elements"
    assert explanation.stages["sums"].loops[0].extent == 9
    once, stepped = explanation.kernels
    assert not once.remarks and stepped.remarks == ("it is launched in each iteration of sums.idx",)
    assert {each.requests for each in stepped.traffic} == {18}


def test_a_tensorized_stage():
    x = te.placeholder((8,), name="x")
    pattern = te.compute((8,), lambda i: x[i] + 1, name="pattern")

    def call(ins, outs):
        return tir.call_extern("int32", "add_one", outs[0].access_ptr("w"), ins[0].access_ptr("r"))

    intrinsic = te.decl_tensor_intrin(
        pattern.op, call, name="add_one", default_buffer_params={"offset_factor": 1}
    )
    s, args, staged = two_stages(50)
    s[staged].tensorize(s[staged].split(staged.op.axis[0], 8)[1], intrinsic)
    stage = explain(s, args).stages["staged"]
    assert (stage.loops[1].binding, stage.loops[1].remark) == ("tensorized", "inside add_one")
    assert "the intrinsic takes only a full tile" in stage.guards[0].reason


@pytest.mark.parametrize(("target", "kept"), [("cuda", "registers"), ("opencl", "shared memory")])
def test_where_warp_memory_is_kept(target, kept):
    s, args = staged_through_shared(256, lambda t, i: t[i // 32 * 32 + 31 - i % 32])
    s.stages[1].set_scope("warp")
    explanation = explain(s, args, target)
    assert kept in explanation.stages["staged"].buffers[-1]
    assert len(losses(explanation, "slow storage")) == (target == "opencl")
    assert ("shfl" in source_of(treadle.build(s, args, target))) == (target == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["root", "inlined", "in the next"])
def test_long_chains(placement, monkeypatch):
    monkeypatch.setattr(treadle.passes.pipeline, "check_every_pass", False)
    stages = [te.placeholder((7,), "int32", name="data")]
    for at in range(2000 if placement == "inlined" else 100):
        formula = functools.partial(lambda before, i: before[i] * 3, stages[-1])
        stages.append(te.compute((7,), formula, f"s{at}"))
    s = te.create_schedule(stages[-1].op)
    for stage, following in itertools.pairwise(stages[1:]):
        if placement == "inlined":
            s[stage].compute_inline()
        elif placement != "root":
            s[stage].compute_at(s[following], following.op.axis[0])
    explanation = explain(s, [stages[0], stages[-1]])
    assert [stage.repeats for stage in explanation.stages.values()] == [1] * (len(stages) - 1)
    assert len(explanation.html()) < 4000 * len(stages)


# The call


def test_a_lowered_function_is_explained_as_it_was():
    s, args, staged = two_stages()
    outer, inner = s[args[1]].split(args[1].op.axis[0], 16)
    lowered = treadle.lower(s, args)
    before = explain(lowered)
    s[staged].compute_at(s[args[1]], outer)
    s[args[1]].vectorize(s[args[1]].split(inner, 4)[1])
    after = explain(lowered)
    assert after.stages == before.stages != explain(s, args).stages
    assert f"without the later compute_at on staged at {line(-4)}" in str(after)


def test_what_a_target_refuses_is_explained_as_far_as_it_can_be():
    on_a_cpu = explain(*transposition(64), "llvm")
    assert isinstance(on_a_cpu.refusal, ScheduleError)
    assert "a CPU has no such threads" in str(on_a_cpu)
    assert (
        on_a_cpu.stages["x.shared"].region == explain(*transposition(64)).stages["x.shared"].region
    )
    s, args, _ = two_stages(4096)
    for stage in s.stages[1:]:
        bind(stage, (stage.op.axis[0], "threadIdx.x"))
    too_wide = explain(s, args)
    assert isinstance(too_wide.refusal, LimitError) and "may be missing" in too_wide.html()
    assert [(e.block, e.shared_bytes) for e in too_wide.kernels] == [((4096, 1, 1), None)] * 2


def test_the_target_is_chosen_as_the_schedule_suggests():
    assert str(explain(*transposition(64)).target) == "cuda"
    assert str(explain(*matmul(2, 2, 2)).target) == "llvm"
    with treadle.target.Target("opencl"):
        assert str(explain(*transposition(64)).target) == "opencl"
    assert str(explain(treadle.lower(*transposition(64)), "opencl").target) == "opencl"


@pytest.mark.parametrize(
    ("sizes", "complaint"),
    [({"m": 3}, "its sizes are n"), ({"n": -1}, "from 0 to"), ({"n": 2.5}, "whole"), ([3], "map")],
)
def test_wrong_sizes_are_refused(sizes, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        explain(*matmul(te.var("n"), 2, 2), sizes=sizes)


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 1, 2**31 - 1])
def test_extreme_sizes(size):
    explanation = explain(*transposition(te.var("n")), sizes={"n": size})
    assert re.search(r"n = \d+", explanation.html())
    assert bool(explanation.losses) == (size > 1)


def test_the_proof_is_summed_up():
    assert "proved    every access is in bounds" in str(explain(*transposition(64)))
    x = te.placeholder((8,), name="x")
    y = te.compute((8,), lambda i: x[i + 1], name="y")
    overrun = explain(te.create_schedule(y.op), [x, y])
    assert f"refuted   {line(-2)}" in str(overrun) and "refuted" in overrun.html()
    gathered = str(explain(*sparse_product(scipy.sparse.eye(20, format="csr"), 4)))
    assert "the kernel checks that" in gathered and "columns[...]" in gathered
