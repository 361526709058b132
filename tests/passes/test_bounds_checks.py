"""A default build checks at run time every bound that it has not proved."""

import os
import random

import numpy as np
import pytest
import scipy.sparse
from support.c_caller import gather
from support.common import line, poisoned, sparse_product, whole
from support.devices import GPUS
from support.gpu import fetch_together, spread
from support.handwritten import buffers, function_of, launched, run_on
from support.mock_scenarios import on_mock_driver

import treadle
from treadle import te, tir
from treadle.driver import pipeline
from treadle.errors import ArgumentError, CheckError, VerificationError
from treadle.ir.stmt import Check, For, If, Store
from treadle.ir.walk import bodies, statements

CPU = "llvm", treadle.cpu()
SIMULATOR = "cuda", treadle.simulator()


@pytest.fixture(params=["cpu", *GPUS])
def machine(request):
    if request.param == "cuda" and not treadle.cuda(0).exist:
        pytest.skip("there is no CUDA GPU")
    others = {"opencl": ("opencl", treadle.opencl()), "cuda": ("cuda", treadle.cuda())}
    return {"cpu": CPU, "simulator": SIMULATOR, **others}[request.param]


def plain_schedule(y, machine):
    s = te.create_schedule(y.op)
    if machine is not CPU:
        spread(s[y], s[y].fuse(*y.op.axis), 8)
    return s


# Each takes the two axes, two scalars, and a function that looks up an index.
INDICES = [
    lambda i, j, a, b, p: i * a + j,
    lambda i, j, a, b, p: i * a + j * b,
    lambda i, j, a, b, p: (i - j) * a + b,
    lambda i, j, a, b, p: i * j + b,
    lambda i, j, a, b, p: (i * 5 + j) % (a * a + 1) + b,
    lambda i, j, a, b, p: (i * a + j) // (b * b + 1),
    lambda i, j, a, b, p: (i ^ j) * a,
    lambda i, j, a, b, p: p(i) + j,
    lambda i, j, a, b, p: p(i) * a + j,
    lambda i, j, a, b, p: p(i + j) - b,
    lambda i, j, a, b, p: p(i) * j + p(j),
]
GUARDS = [
    None,
    None,
    lambda i, j, a, b, p, at: i + j < a + 3,
    lambda i, j, a, b, p, at: j >= b,
    lambda i, j, a, b, p, at: at >= 0,
    lambda i, j, a, b, p, at: at < 11,
    lambda i, j, a, b, p, at: p(j) > 1,
]


def random_loops(chance, stage, on_gpu):
    """The loops at which a producer can be computed."""
    i, j = stage.op.axis
    if on_gpu:
        if chance.random() < 0.5:
            return [spread(stage, stage.fuse(i, j), chance.choice([4, 32]))[1]]
        return [spread(stage, i, 4)[1], stage.split(j, 3)[0]]
    if chance.random() < 0.25:
        loops = list(stage.split(stage.fuse(i, j), chance.choice([4, 7])))
    else:
        loops = [*stage.split(i, **{chance.choice(["factor", "nparts"]): 3}), *stage.split(j, 4)]
        loops[:3] = chance.sample(loops[:3], 3)
        stage.reorder(*loops)
    if chance.random() < 0.3:
        stage.parallel(loops[0])
    if (kind := chance.choice([None, stage.vectorize, stage.unroll])) is not None:
        kind(loops[-1])
    return loops[:-1]


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "simulator"])
def test_a_call_fails_just_if_the_formula_leaves_its_tensor(on_gpu):
    outcomes = set()
    for seed in range(int(os.environ.get("TREADLE_RANDOM_BOUNDS", "24"))):
        outcomes |= set(random_case(seed, SIMULATOR if on_gpu else CPU))
    assert outcomes == {"computed", "refused"}


def random_case(seed, machine):
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    index, guard = chance.choice(INDICES), chance.choice(GUARDS)
    dtype = chance.choice(["int32", "int64"])
    rows, columns, n = (te.var(name, dtype) for name in ("rows", "columns", "n"))
    scalars = [te.var(name, dtype) for name in "ab"]
    x, picks = te.placeholder((n,), name="x"), te.placeholder((32,), dtype, name="picks")
    doubled = te.compute((n,), lambda i: x[i] * 2, name="doubled")

    def cell(i, j):
        given = i, j, *scalars, lambda at: picks[at % 32]
        at = index(*given)
        return (
            doubled[at] if guard is None else te.if_then_else(guard(*given, at), doubled[at], 0.0)
        )

    y = te.compute((rows, columns), cell, name="y")
    s = te.create_schedule(y.op)
    loops, place = random_loops(chance, s[y], machine is not CPU), chance.random()
    if place < 0.4:
        s[doubled].compute_inline()
    elif place < 0.8:
        s[doubled].compute_at(s[y], chance.choice(loops))
    elif machine is not CPU:
        spread(s[doubled], doubled.op.axis[0], 8)
    kernel = treadle.build(s, [x, picks, *scalars, y], machine[0])
    for _ in range(25):
        shape, (a, b) = rng.integers(0, 9, 2), rng.integers(-1, 5, 2).tolist()
        chosen = rng.integers(chance.choice([-1, 0, 0]), 5, 32).astype(dtype)
        given = *np.indices(shape), a, b, chosen.__getitem__
        at = index(*given)
        is_read = np.broadcast_to(True if guard is None else guard(*given, at), at.shape)
        # The size is at the very edge of what the formula needs.
        values = whole(rng, max(at[is_read].max(initial=0) + chance.choice([0, 1, 1]), 0))
        arguments = values, chosen, a, b, np.full(shape, 91, "float32")
        if ((at[is_read] < 0) | (at[is_read] >= values.size)).any():
            with pytest.raises((CheckError, ArgumentError)):
                run_on(machine[1], kernel, *arguments)
            yield "refused"
        else:
            expected = np.zeros(shape, "float32")
            expected[is_read] = values[at[is_read]] * 2
            found = run_on(machine[1], kernel, *arguments)[-1]
            np.testing.assert_array_equal(found, expected, f"seed {seed}")
            yield "computed"


def test_sizes_are_checked_before_anything_is_written(machine, rng):
    n, rows, columns = map(te.var, ["n", "rows", "columns"])
    x = te.placeholder((n,), name="x")
    y = te.compute((rows, columns), lambda i, j: x[i * columns + j], name="y")
    place = line(-1)
    kernel = treadle.build(plain_schedule(y, machine), [x, y], machine[0])
    values = whole(rng, 35)
    found = run_on(machine[1], kernel, values, np.zeros((5, 7), "float32"))[-1]
    np.testing.assert_array_equal(found.ravel(), values)
    short, out = (treadle.nd.array(each, machine[1]) for each in (values[:34], poisoned(found)))
    with pytest.raises(CheckError, match=rf"x\[34\] would be read at {place}.*\(34,\)"):
        kernel(short, out)
    np.testing.assert_array_equal(out.numpy(), poisoned(found))
    if machine is not CPU:
        unchecked = treadle.build(plain_schedule(y, machine), [x, y], machine[0], verify=False)
        sources = {each.imported_modules[0].get_source() for each in (kernel, unchecked)}
        assert len(sources) == 1, "the host's test leaves the kernel as it was"


def instrumented_body(monkeypatch, *args):
    found, instrument = [], pipeline.verify_and_instrument
    monkeypatch.setattr(
        pipeline, "verify_and_instrument", lambda *a: found.append(instrument(*a)) or found[0]
    )
    treadle.build(*args)
    return found[0].body


def test_the_inner_loop_of_a_sparse_product_checks_only_its_column(monkeypatch):
    matrix = scipy.sparse.random(41, 43, 0.1, "csr", "float32", random_state=3)
    s, args = sparse_product(matrix, 16)
    out = args[-1]
    s[out].reorder(out.op.reduce_axis[0], out.op.axis[1])
    s[out].vectorize(out.op.axis[1])
    loops = [e for e in statements(instrumented_body(monkeypatch, s, args)) if isinstance(e, For)]
    (entries,) = [
        each
        for each in loops
        if each.var.name == "k" and any(isinstance(e, Store) for e in statements(each))
    ]
    (check,) = [each for each in statements(entries) if isinstance(each, Check)]
    assert check.complaint.parts[0] == "features[" and check in bodies(entries.body)
    assert not any(isinstance(each, If) for each in statements(entries))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_bad_row_starts_are_found_however_large(machine, dtype):
    starts = te.placeholder((3,), dtype, name="starts")
    x = te.placeholder((te.var("n"),), name="x")

    def row(i):
        k = te.reduce_axis((0, starts[i + 1] - starts[i]), name="k")
        return te.sum(x[(starts[i] + k) * 4], axis=k)

    y = te.compute((2,), row, name="y")
    kernel = treadle.build(plain_schedule(y, machine), [starts, x, y], machine[0])
    values, out = np.arange(20, dtype="float32"), np.zeros(2, "float32")
    assert run_on(machine[1], kernel, np.array([0, 2, 5], dtype), values, out)[-1].tolist() == [
        4,
        36,
    ]
    most = np.iinfo(dtype).max
    for bad in [0, 2, 6], [-1, 2, 5], [most - 3, most - 1, most], [most // 2 - 1, most // 2, 0]:
        with pytest.raises(CheckError, match=r"x\[-?\d+\]"):
            run_on(machine[1], kernel, np.array(bad, dtype), values, out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "dtype", "values"),
    [
        (lambda i, a, b: i + a, "uint64", (2**64 - 1, 0)),
        (lambda i, a, b: i + a, "uint64", (2**64 - 2**44, 0)),
        (lambda i, a, b: i + a - b, "int64", (2**50, 2**49)),
        (lambda i, a, b: i + a % 16, "int64", (2**50 + 15, 0)),
        (lambda i, a, b: i + a * b, "int64", (2**48 + 1, 2**16)),
        (lambda i, a, b: i * a, "int64", (2**62, 0)),
        (lambda i, a, b: te.min(i * te.max(a, 0), 4), "int64", (2**63 - 1, 0)),
    ],
)
def test_vast_scalars_cannot_wrap_their_way_past_a_check(index, dtype, values):
    x, scalars = te.placeholder((te.var("n"),), name="x"), [te.var(each, dtype) for each in "ab"]
    y = te.compute((te.var("m"),), lambda i: x[index(i, *scalars)], name="y")
    kernel = treadle.build(te.create_schedule(y.op), [x, *scalars, y])
    with pytest.raises((ArgumentError, CheckError)):
        kernel(np.ones(8, "float32"), *values, out := np.zeros(5, "float32"))
    assert not out.any()
    kernel(np.ones(8, "float32"), 1, 1, out)
    assert out.all()


def test_a_hash_may_wrap_and_a_limit_may_be_the_largest_integer(rng):
    x, seed, limit = (
        te.placeholder((7,), name="x"),
        *(te.var(e, "int64") for e in ("seed", "limit")),
    )
    y = te.compute((9,), lambda i: te.if_then_else(i + 1 < limit, x[i * seed % 7], 0.0), name="y")
    kernel, values = treadle.build(te.create_schedule(y.op), [x, seed, limit, y]), whole(rng, 7)
    kernel(values, 2**62 + 12345, 2**63 - 1, out := np.zeros(9, "float32"))
    np.testing.assert_array_equal(out, values[np.arange(9) * np.int64(2**62 + 12345) % 7])


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["local", "shared", "warp"])
def test_a_cache_does_not_hide_a_bad_index(machine, rng, scope):
    if machine is CPU and scope != "local":
        pytest.skip("only a GPU has that scope")
    x, picks = te.placeholder((5, 32), name="x"), te.placeholder((6,), "int32", "picks")
    y = te.compute((6, 32), lambda i, j: x[picks[i], 31 - j] * 2, name="y")
    s = te.create_schedule(y.op)
    row = s.cache_read(x, scope, [y])
    s[row].compute_at(s[y], y.op.axis[0])
    if machine is not CPU:
        s[y].bind(y.op.axis[0], te.thread_axis("blockIdx.x"))
        s[y].bind(y.op.axis[1], te.thread_axis("threadIdx.x"))
        if scope != "local":
            fetch_together(s[row], 32)
    kernel = treadle.build(s, [x, picks, y], machine[0])
    values, chosen = whole(rng, 5, 32), rng.integers(0, 5, 6).astype("int32")
    expected = values[chosen, ::-1] * 2
    assert (run_on(machine[1], kernel, values, chosen, poisoned(expected))[-1] == expected).all()
    chosen[4] = 5
    with pytest.raises(CheckError, match=r"x\[5, \d+\].*\(5, 32\)"):
        run_on(machine[1], kernel, values, chosen, expected)


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["root", "element", "tile"])
@pytest.mark.parametrize(("shift", "index"), [(1, 8), (-1, -1)])
def test_a_refusal_has_the_users_index_and_shape(machine, placement, shift, index):
    x = te.placeholder((8,), name="x")
    a = te.compute((8,), lambda i: x[i] * 2, name="a")
    y = te.compute((8,), lambda i: a[i + shift], name="y")
    s = te.create_schedule(y.op)
    loops = s[y].split(y.op.axis[0], 4) if machine is CPU else spread(s[y], y.op.axis[0], 4)
    if placement != "root":
        s[a].compute_at(s[y], loops[placement == "element"])
    elif machine is not CPU:
        spread(s[a], a.op.axis[0], 4)
    with pytest.raises(VerificationError) as caught:
        treadle.build(s, [x, y], machine[0])
    assert f" {'+-'[shift < 0]} 1] for y is out of bounds" in caught.value.message
    assert f"the index is [{index}] and the shape is (8,)" in caught.value.message


def test_a_call_in_an_index_is_made_once():
    x = te.placeholder((4,), name="x")
    y = te.compute((3,), lambda i: x[tir.call_packed("tests.next_pick")], name="y")
    picks = iter([3, 0, 2, 1, 4])
    treadle.register_func("tests.next_pick", lambda: next(picks))
    try:
        kernel, out = treadle.build(te.create_schedule(y.op), [x, y]), np.zeros(3, "float32")
        kernel(np.float32([10, 11, 12, 13]), out)
        assert out.tolist() == [13, 10, 12]
        with pytest.raises(CheckError, match=r"x\[4\]"):
            kernel(np.float32([10, 11, 12, 13]), out)
    finally:
        treadle.runtime.remove_global_func("tests.next_pick")


def test_a_test_does_not_overtake_the_store_that_it_depends_on():
    params = buffers(x=np.zeros(4, "float32"), at=np.zeros(1, "int32"), y=np.zeros(6, "float32"))
    ib = tir.ir_builder.create()
    x, at, y = map(ib.buffer_ptr, params)
    with ib.for_range(0, 6) as i:
        y[i] = x[at[0]]
        at[0] = at[0] + 1
    kernel, out = treadle.build(function_of(ib, params)), np.zeros(6, "float32")
    with pytest.raises(CheckError, match=r"x\[4\]"):
        kernel(np.ones(4, "float32"), np.zeros(1, "int32"), out)
    assert out.tolist() == [1, 1, 1, 1, 0, 0]


def test_a_tile_for_a_tensor_core_is_checked_whole(rng):
    params = buffers(
        x=np.zeros(512, "float32"), at=np.zeros(1, "int32"), y=np.zeros(256, "float32")
    )
    ib, _ = launched(threadIdx_x=32)
    tile = ib.allocate("float32", 256, "tile", scope="wmma.accumulator").buffer.data, 16, 16, 16, 0
    start = params[0].access_ptr("r", offset=ib.buffer_ptr(params[1])[0] * 16)
    ib.emit(tir.tvm_fill_fragment(*tile, 0.0))
    ib.emit(tir.tvm_load_matrix_sync(*tile, start, 16, "row_major"))
    ib.emit(tir.tvm_store_matrix_sync(*tile, params[2].access_ptr("w"), 16, "row_major"))
    kernel = treadle.build(function_of(ib, params), "cuda -arch=sm_80")
    values, out = whole(rng, 512), np.zeros(256, "float32")
    assert (run_on(SIMULATOR[1], kernel, values, np.int32([16]), out)[-1] == values[256:]).all()
    with pytest.raises(CheckError, match=r"x\[527\]"):
        run_on(SIMULATOR[1], kernel, values, np.int32([17]), out)


def test_verify_false_opts_out():
    texts = [gather(verify=each).get_source() for each in (True, False)]
    assert "cmpxchg" in texts[0] and "cmpxchg" not in texts[1]


def bad_gather(device, rng):
    table, picks = whole(rng, 9), rng.integers(0, 9, 20, "int32")
    expected = table[picks]
    picks[13], expected[13] = -(2**31), 0
    return [treadle.nd.array(each, device) for each in (table, picks, poisoned(expected))], expected


@pytest.mark.slow
@pytest.mark.parametrize("wait", ["sync", "numpy"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_gpu_skips_the_access_and_the_next_wait_raises(gpu, rng, tmp_path, wait, is_saved):
    kernel, (arrays, expected) = gather(gpu[0]), bad_gather(gpu[1], rng)
    if is_saved:
        kernel.save(tmp_path / "gather.o")
        kernel = treadle.runtime.load_module(tmp_path / "gather.o")
    kernel(*arrays)
    del kernel
    with pytest.raises(CheckError, match=r"call of gather, table\[-2147483648\].*\(9,\)"):
        gpu[1].sync() if wait == "sync" else arrays[0].numpy()
    np.testing.assert_array_equal(arrays[2].numpy(), expected)


def test_each_functions_failure_is_raised_once(gpu, rng):
    kernels, (arrays, _) = [gather(gpu[0], name) for name in "fg"], bad_gather(gpu[1], rng)
    for _ in range(2):
        for kernel in kernels:
            kernel(*arrays)
        for name in "fg":
            with pytest.raises(CheckError, match=f"call of {name},"):
                gpu[1].sync()
        gpu[1].sync()
    with pytest.raises(CheckError):
        kernels[0].time_evaluator("f", gpu[1])(*arrays)


@on_mock_driver
def test_a_cuda_call_does_not_wait_and_the_next_call_says_what_is_known(mock, rng):
    kernel, (arrays, expected) = gather("cuda"), bad_gather(treadle.cuda(), rng)
    mock.calls.clear()
    kernel(*arrays)
    kernel(*arrays)
    assert mock.calls.count("cuLaunchKernel") == 2
    assert not [name for name in mock.calls if "Synchronize" in name or "Memcpy" in name]
    mock.gpus[0].wait_for(*mock.streams)  # As PyTorch would, without Treadle.
    with pytest.raises(CheckError, match="table"):
        kernel(*arrays)
    np.testing.assert_array_equal(arrays[2].numpy(), expected)
    kernel(*arrays)
    with pytest.raises(CheckError, match="table"):
        arrays[2].numpy()


@pytest.mark.parametrize(("target", "device"), [CPU, SIMULATOR])
def test_a_call_in_the_index_of_a_while_is_made_once_in_each_iteration(target, device):
    text, cursor = np.int32([4, 9, 2, 0, 5]), np.zeros(2, "int32")
    params = buffers(text=text, cursor=cursor)
    ib = launched(threadIdx_x=1)[0] if target == "cuda" else tir.ir_builder.create()
    letters, counts = map(ib.buffer_ptr, params)
    with ib.while_loop(letters[tir.atomic_add(tir.address_of(counts[0]), 1)] != 0):
        counts[1] += 1
    kernel = treadle.build(function_of(ib, params), target)
    assert run_on(device, kernel, text, cursor)[1].tolist() == [4, 3]
    with pytest.raises(CheckError, match=r"text\[5\]"):
        run_on(device, kernel, text + 1, cursor)
