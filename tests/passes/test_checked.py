"""`checked=True` checks at run time what the verifier has not proved."""

import contextlib
import warnings

import numpy as np
import pytest
import scipy.sparse
from support.common import line, poisoned, sparse_product, whole
from support.devices import GPUS
from support.gpu import fetch_together, spread
from support.handwritten import buffers, function_of, launched, run_on

import treadle
from treadle import te, tir
from treadle.errors import CheckError, DeviceError

CPU = "llvm", treadle.cpu()


@pytest.fixture(params=["cpu", *GPUS])
def machine(request):
    if request.param == "cuda" and not treadle.cuda(0).exist:
        pytest.skip("there is no CUDA GPU")
    devices = {"simulator": treadle.simulator, "opencl": treadle.opencl, "cuda": treadle.cuda}
    target = "opencl" if request.param == "opencl" else "cuda"
    return CPU if request.param == "cpu" else (target, devices[request.param]())


def share_out(s, tensor, machine):
    stage = s[tensor]
    if machine is CPU:
        stage.parallel(tensor.op.axis[0])
        stage.vectorize(stage.split(tensor.op.axis[-1], 4)[1])
    else:
        spread(stage, stage.fuse(*tensor.op.axis), 16)


@pytest.mark.slow
def test_a_sparse_product_names_a_bad_column_and_then_still_works(machine, rng):
    matrix = scipy.sparse.random(41, 41, 0.1, "csr", "float32", random_state=3)
    s, args = sparse_product(matrix, 7)
    share_out(s, args[-1], machine)
    kernel, x = treadle.build(s, args, machine[0], checked=True), whole(rng, 41, 7)

    def product(starts=matrix.indptr, columns=matrix.indices):
        return run_on(machine[1], kernel, starts, columns, matrix.data, x, poisoned(x))[-1]

    for bad in (41, 4000, -1, 2**31 - 1):
        columns = matrix.indices.copy()
        columns[5] = bad
        with pytest.raises(CheckError, match=rf"features\[{bad}, \d\] would be read.*\(41, 7\)"):
            product(columns=columns)
    starts = matrix.indptr.copy()
    starts[-1] += 1
    with pytest.raises(CheckError, match=rf"(weights|columns)\[{matrix.nnz}\]"):
        product(starts=starts)
    np.testing.assert_allclose(product(), matrix @ x, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("verify", [True, False])
def test_a_read_is_checked_only_where_it_is_made(machine, rng, verify):
    rows, size = te.var("rows"), te.var("size")
    x, picks = te.placeholder((size,), name="x"), te.placeholder((rows, 6), "int32", name="picks")
    y = te.compute(picks.shape, lambda i, j: te.if_then_else(picks[i, j] >= 0, x[picks[i, j]], 0.0))
    place, s = line(-1), te.create_schedule(y.op)
    share_out(s, y, machine)
    kernel = treadle.build(s, [x, picks, y], machine[0], checked=True, verify=verify)
    values, chosen = whole(rng, 9), rng.integers(-5, 9, (5, 6)).astype("int32")
    expected = np.where(chosen >= 0, values[chosen], 0)
    assert (run_on(machine[1], kernel, values, chosen, poisoned(expected))[-1] == expected).all()
    for position in range(6):
        bad = chosen.copy()
        bad[3, position] = 9 + position
        with pytest.raises(CheckError, match=rf"x\[{9 + position}\].*{place}.*\(9,\)"):
            run_on(machine[1], kernel, values, bad, expected)


def test_threads_that_fail_together_give_one_whole_report(machine):
    x, picks = te.placeholder((3, 3), name="x"), te.placeholder((64, 4), "int32", name="picks")
    y = te.compute(picks.shape, lambda i, j: x[picks[i, j], picks[i, j] + 1000], name="y")
    s = te.create_schedule(y.op)
    share_out(s, y, machine)
    kernel = treadle.build(s, [x, picks, y], machine[0], checked=True)
    chosen = np.arange(100, 356, dtype="int32").reshape(64, 4)
    for _ in range(10):
        with pytest.raises(CheckError, match=r"x\[(\d\d\d), 1\1\]"):
            run_on(
                machine[1], kernel, np.zeros((3, 3), "float32"), chosen, chosen.astype("float32")
            )


def parallel_loop(machine, count):
    """A builder, and a context that gives each of `count` threads its number."""
    if machine is CPU:
        ib = tir.ir_builder.create()
        return ib, ib.for_range(0, count, kind="parallel")
    ib, block, thread = launched(blockIdx_x=count // 4, threadIdx_x=4)
    return ib, contextlib.nullcontext(block * 4 + thread)


def scatter(machine, is_atomic):
    params = buffers(x=np.zeros(8, "float32"), to=np.zeros(8, "int32"), y=np.zeros(8, "float32"))
    ib, loop = parallel_loop(machine, 8)
    x, to, y = map(ib.buffer_ptr, params)
    with loop as i:
        if is_atomic:
            ib.emit(tir.atomic_add(tir.address_of(y[to[i]]), x[i]))
        else:
            y[to[i]] = x[i]
    return treadle.build(function_of(ib, params), machine[0], checked=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_bad_store_is_never_made(machine, rng, is_atomic):
    kernel, values, to = (
        scatter(machine, is_atomic),
        whole(rng, 8),
        rng.permutation(8).astype("int32"),
    )
    assert (run_on(machine[1], kernel, values, to, np.zeros(8, "float32"))[-1][to] == values).all()
    to[2], memory = 8, np.zeros(16, "float32")
    arguments = values + 100, to, memory[:8]
    with pytest.raises(CheckError, match=r"y\[8\] would be written"):
        kernel(*arguments) if machine is CPU else run_on(machine[1], kernel, *arguments)
    assert not memory[8:].any()


def test_a_race_is_found_unless_the_values_agree(machine):
    kernel, to = scatter(machine, False), np.int32([0, 1, 2, 3, 4, 5, 1, 7])
    result = run_on(machine[1], kernel, to.astype("float32"), to, np.zeros(8, "float32"))[-1]
    assert result.tolist() == [0, 1, 2, 3, 4, 5, 0, 7]
    # The simulator sees it first.
    with pytest.raises((CheckError, DeviceError), match=r"(?s)y\[1\].*race|race.*y\[1\]"):
        run_on(machine[1], kernel, np.arange(8, dtype="float32"), to, result)


@pytest.mark.parametrize("scope", ["local", "global"])
def test_a_read_of_what_nothing_stored(machine, rng, scope):
    params = buffers(x=np.zeros(8, "float32"), at=np.zeros(8, "int32"), y=np.zeros(8, "float32"))
    ib, loop = parallel_loop(machine, 8)
    x, at, y = map(ib.buffer_ptr, params)
    with loop as i, ib.for_range(0, 2) as turn:
        own = ib.allocate("float32", 4, name="own", scope=scope)
        own[turn] = x[i]
        own[3] = x[i] * 2
        y[i] = own[te.if_then_else(turn == 0, 0, at[i])]
    kernel, values = treadle.build(function_of(ib, params), machine[0], checked=True), whole(rng, 8)
    picks = np.int32([1, 3] * 4)
    assert (
        run_on(machine[1], kernel, values, picks, poisoned(values))[-1] == values * ([1, 2] * 4)
    ).all()
    picks[5] = 0  # Only the turn before has stored there.
    with pytest.raises(CheckError, match=r"own\[0\]"):
        run_on(machine[1], kernel, values, picks, values)


@pytest.mark.slow
@pytest.mark.parametrize("scope", ["shared", "global"])
def test_a_staged_table_on_a_gpu(gpu, rng, scope):
    x, picks = te.placeholder((10,), name="x"), te.placeholder((3, 20), "int32", name="picks")
    table = te.compute((10,), lambda i: x[i] + 1, name="table")
    y = te.compute((3, 20), lambda i, j: table[picks[i, j]], name="y")
    s = te.create_schedule(y.op)
    block, thread = spread(s[y], y.op.axis[1], 8)
    s[y].reorder(block, thread, y.op.axis[0])
    if scope == "shared":
        s[table].set_scope(scope)
        s[table].compute_at(s[y], block)
    fetch_together(s[table], 8)
    with warnings.catch_warnings(action="ignore", category=treadle.TreadleWarning):
        kernel = treadle.build(s, [x, picks, y], gpu[0], checked=True, verify=False)
    values, chosen = whole(rng, 10), rng.integers(0, 10, (3, 20)).astype("int32")
    expected = values[chosen] + 1
    assert (run_on(gpu[1], kernel, values, chosen, poisoned(expected))[-1] == expected).all()
    chosen[2, 19] = 10
    with pytest.raises(CheckError, match=r"table\[10\].*\(10,\)"):
        run_on(gpu[1], kernel, values, chosen, expected)


def test_a_search_that_runs_off_its_array_ends(machine):
    params = buffers(x=np.zeros(6, "int32"), found=np.zeros(4, "int32"))
    ib, loop = parallel_loop(machine, 4)
    x, found = map(ib.buffer_ptr, params)
    with loop as i:
        found[i] = 0
        with ib.while_loop(x[found[i]] != i + 1):
            found[i] = found[i] + 1
    kernel, empty = (
        treadle.build(function_of(ib, params), machine[0], checked=True),
        np.zeros(4, "int32"),
    )
    assert run_on(machine[1], kernel, np.int32([9, 4, 3, 9, 1, 2]), empty)[-1].tolist() == [
        4,
        5,
        2,
        1,
    ]
    with pytest.raises(CheckError, match=r"x\[6\]"):
        run_on(machine[1], kernel, np.int32([9, 4, 3, 9, 1, 9]), empty)


def test_what_is_proved_costs_nothing():
    x = te.placeholder((te.var("n"),), name="x")
    s = te.create_schedule((y := te.compute(x.shape, lambda i: x[i] + 1, name="y")).op)
    plain, checked = (treadle.build(s, [x, y], checked=each).get_source() for each in (False, True))
    assert plain == checked


def test_what_cannot_be_checked_is_named():
    x = te.placeholder((8,), name="x")
    y = te.extern((8,), [x], lambda i, o: tir.call_packed("fill", i[0], o[0]), name="y")
    with pytest.warns(treadle.TreadleWarning, match="cannot check.*by fill"):
        treadle.build(te.create_schedule(y.op), [x, y], checked=True)


def test_a_cached_row_is_blamed_on_the_table_that_it_comes_from(machine, rng):
    x, picks = te.placeholder((te.var("n"), 4), name="x"), te.placeholder((8,), "int32", "picks")
    y = te.compute((8, 4), lambda i, j: x[picks[i], j] * 2, name="y")
    s = te.create_schedule(y.op)
    row = s.cache_read(x, "local", [y])
    s[row].compute_at(s[y], y.op.axis[0] if machine is CPU else spread(s[y], y.op.axis[0], 4)[1])
    assert treadle.verify(s, [x, picks, y]).assumptions == ["picks[...] lies in 0..n - 1"]
    kernel = treadle.build(s, [x, picks, y], machine[0], checked=True)
    values, chosen = whole(rng, 5, 4), rng.integers(0, 5, 8).astype("int32")
    expected = values[chosen] * 2
    assert (run_on(machine[1], kernel, values, chosen, poisoned(expected))[-1] == expected).all()
    chosen[6] = 4000
    with pytest.raises(CheckError, match=r"x\[4000, \d\].*\(5, 4\)"):
        run_on(machine[1], kernel, values, chosen, expected)
