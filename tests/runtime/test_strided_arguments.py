"""Strided arguments are used in place, and PyTorch's tensors are read by native code."""

import functools
import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.c_caller import Status, call, library, needs_compiler, tensor
from support.common import matmul, poisoned, whole
from support.gpu import bind, fetch_together
from support.handwritten import run_on
from support.mock_scenarios import with_libraries
from support.strided import flipped, strided

import treadle
from treadle import nd, te, tir
from treadle.errors import ArgumentError, CheckError
from treadle.runtime import load_module
from treadle.runtime.arguments import CpuArguments

flip = functools.cache(flipped)
# Each gives a view of the shape (n, m) into a larger square. The first three have compact rows.
VIEWS = {
    "corner": lambda a, n, m: a[1 : n + 1, 2 : m + 2],
    "alternate_rows": lambda a, n, m: a[: 2 * n : 2, :m],
    "upside_down": lambda a, n, m: a[::-1][:n, :m],
    "transposed": lambda a, n, m: a.T[:n, :m],
    "alternate_columns": lambda a, n, m: a[:n, : 2 * m : 2],
    "reversed": lambda a, n, m: a[::-1, ::-2][:n, :m],
}
each_view = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@pytest.fixture
def copies(monkeypatch):
    """The positions of the arguments that CPU calls have copied."""
    found, separate = [], CpuArguments.separate

    def noting(self):
        given = list(self.arrays)
        separate(self)
        found.extend(at for at, each in enumerate(given) if self.arrays[at] is not each)

    monkeypatch.setattr(CpuArguments, "separate", noting)
    return found


def check_views(kernel, rng, view, shapes, shape, formula, *more):
    """The output gets NumPy's answer, and nothing around it changes."""
    side = 2 * max(max(each) for each in [*shapes, shape]) + 3
    inputs = [view(whole(rng, side, side), *each) for each in shapes]
    around = whole(rng, side, side) + 1000
    expected = around.copy()
    view(expected, *shape)[...] = formula(*inputs)
    kernel(*inputs, *more, view(around, *shape))
    np.testing.assert_array_equal(around, expected)


def check_flip(kernel, rng, view, shape=(5, 7)):
    check_views(kernel, rng, view, [shape], shape, lambda x: 2 * x[::-1])


@pytest.mark.parametrize("unit", [1, 0, None])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_copied_only_if_it_lacks_the_unit_stride(rng, copies, name, unit):
    check_flip(flip(unit=unit), rng, VIEWS[name])
    fits = unit is None or VIEWS[name](np.empty((20, 20), "int8"), 5, 7).strides[unit] == 1
    assert copies == ([] if fits else [0, 1])
    for shape in [(1, 7), (5, 1), (0, 7), (5, 0), (1, 1)]:
        check_flip(flip(unit=unit), rng, VIEWS[name], shape)


@pytest.mark.parametrize("unit", [1, 0, None])
def test_zero_and_odd_strides_of_an_input(rng, unit):
    records = np.zeros((5, 7), [("value", "float32"), ("tag", "int8")])
    records["value"] = whole(rng, 5, 7)
    repeated = [np.broadcast_to(whole(rng, *shape), (5, 7)) for shape in [(7,), (5, 1), (1,)]]
    for x in [*repeated, as_strided(whole(rng, 11), (5, 7), (4, 4)), records["value"]]:
        flip(unit=unit)(x, y := poisoned(x))
        np.testing.assert_array_equal(y, 2 * x[::-1])
    flip(unit=unit)(y, records["value"])
    np.testing.assert_array_equal(records["value"], 2 * y[::-1])
    assert not records["tag"].any()


@pytest.mark.parametrize("unit", [1, None])
def test_an_output_may_be_interleaved_but_may_not_overlap_itself(rng, unit):
    x, memory = whole(rng, 3, 2), np.zeros(12, "float32")
    for strides in [(0, 4), (4, 4), (8, 0), (4, 8)]:
        with pytest.raises(ArgumentError, match="share memory"):
            flip(unit=unit)(x, as_strided(memory, (3, 2), strides))
    assert not memory.any()
    flip(unit=unit)(x, woven := as_strided(memory, (3, 2), (8, 12)))
    np.testing.assert_array_equal(woven, 2 * x[::-1])


def test_an_input_is_copied_only_if_it_shares_elements_with_an_output(rng, copies):
    both = whole(rng, 6, 8)
    for x, y, copied in [(both[:, :4], both[:, 4:], []), (both[:, :4], both[:, 3:7], [0])]:
        expected = 2 * x[::-1]
        flip()(x, y)
        np.testing.assert_array_equal(y, expected)
        assert copies == copied


def test_two_outputs_may_be_interleaved_but_may_not_overlap(rng):
    x = te.placeholder((6,), name="x")
    a, b = te.compute((6,), lambda i: (x[i] + 1, x[i] * 2))
    kernel = treadle.build(te.create_schedule(a.op), [x, a, b], binds=strided(a, b, unit=None))
    values, pairs = whole(rng, 6), np.zeros(12, "float32")
    kernel(values, pairs[::2], pairs[1::2])
    np.testing.assert_array_equal(pairs, np.stack([values + 1, values * 2], 1).ravel())
    with pytest.raises(ArgumentError, match="shares memory"):
        kernel(values, pairs[::2], pairs[6:])


def tiled_product():
    s, (a, b, c) = matmul(6, 5, 12)
    packed, tile = s.cache_read(b, "global", [c]), s.cache_write(c, "local")
    _, column, _, lanes = s[c].tile(*s[c].op.axis, 4, 8)
    s[c].vectorize(lanes)
    s[tile].compute_at(s[c], column)
    s[packed].compute_at(s[c], column)
    s[packed].vectorize(s[packed].op.axis[1])
    return s, [a, b, c], np.matmul


def product_in_place():
    s, (a, b, c) = matmul(6, 5, 12)
    s[c].reorder(c.op.reduce_axis[0], c.op.axis[1])
    s[c].vectorize(c.op.axis[1])
    s[c].prefetch(b, c.op.reduce_axis[0], 1)
    return s, [a, b, c], np.matmul


def tensorized():
    given = te.placeholder((2, 4), name="given")
    pattern = te.compute((2, 4), lambda i, j: given[i, j] + 1, name="pattern")

    def rows(ins, outs):
        return tir.stmt_seq(
            *(outs[0].vstore([i, 0], ins[0].vload([i, 0], "float32x4") + 1) for i in (0, 1))
        )

    binds = {
        each: tir.decl_buffer((2, 4), strides=[te.var("row"), 1], offset_factor=1)
        for each in (given, pattern)
    }
    x = te.placeholder((4, 8), name="x")
    y = te.compute((4, 8), lambda i, j: x[i, j] + 1, name="y")
    s = te.create_schedule(y.op)
    s[y].tensorize(
        s[y].tile(*y.op.axis, 2, 4)[2], te.decl_tensor_intrin(pattern.op, rows, binds=binds)
    )
    return s, [x, y], lambda x: x + 1


def by_hand(body):
    x = te.placeholder((4, 8), name="x")
    y = te.extern((4, 8), [x], lambda ins, outs: body(ins[0], outs[0]), name="y")
    return te.create_schedule(y.op), [x, y], np.copy


def extern_by_flat_index():
    def body(x, y):
        ib = tir.ir_builder.create()
        with ib.for_range(0, 32) as i:
            ib.buffer_ptr(y)[i] = ib.buffer_ptr(x)[i]
        return ib.get()

    return by_hand(body)


def extern_by_address():
    size = tir.const(128, "uint64")
    return by_hand(
        lambda x, y: tir.call_extern("handle", "memcpy", y.access_ptr("w"), x.access_ptr("r"), size)
    )


def extern_in_python():
    treadle.register_func("tests.strided_copy", lambda x, y: y.copyfrom(x.numpy()), override=True)
    return by_hand(lambda x, y: tir.call_packed("tests.strided_copy", x, y))


def scan():
    x, state = te.placeholder((6, 9), name="x"), te.placeholder((6, 9), name="state")
    first = te.compute((1, 9), lambda _, j: x[0, j])
    step = te.compute((6, 9), lambda t, j: state[t - 1, j] + x[t, j])
    y = te.scan(first, step, state, [x])
    s = te.create_schedule(y.op)
    s[step].vectorize(step.op.axis[1])
    return s, [x, y], lambda x: x.cumsum(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"checked": True},
        pytest.param({"target": "c"}, marks=pytest.mark.slow),
    ],
    ids=["default", "checked", "c"],
)
@pytest.mark.parametrize("unit", [1, None])
@pytest.mark.parametrize(
    "program",
    [tiled_product, product_in_place, tensorized, extern_by_flat_index, extern_by_address, scan],
)
@pytest.mark.filterwarnings("ignore::treadle.errors.TreadleWarning")
def test_schedules_by_hand(request, rng, program, unit, options):
    if "target" in options:
        request.getfixturevalue("c_compiler")
    s, args, formula = program()
    kernel = treadle.build(s, args, binds=strided(*args, unit=unit), **options)
    *shapes, shape = (tuple(map(int, each.shape)) for each in args)
    for view in VIEWS.values():
        check_views(kernel, rng, view, shapes, shape, formula)


def test_a_python_function_sees_the_values_of_a_view(rng):
    s, args, formula = extern_in_python()
    try:
        kernel = treadle.build(s, args, binds=strided(*args))
        for view in VIEWS.values():
            check_views(kernel, rng, view, [(4, 8)], (4, 8), formula)
    finally:
        treadle.runtime.remove_global_func("tests.strided_copy")


@pytest.mark.parametrize("unit", [1, None])
def test_gathered_rows_are_prefetched_and_checked(rng, unit):
    table = te.placeholder((te.var("n"), 64), name="table")
    picks, k = te.placeholder((3, 40), "int32", name="picks"), te.reduce_axis((0, 40), "k")
    bags = te.compute((3, 64), lambda i, j: te.sum(table[picks[i, k], j], axis=k), name="bags")
    s = te.create_schedule(bags.op)
    s[bags].reorder(k, bags.op.axis[1])
    s[bags].vectorize(bags.op.axis[1])
    kernel = treadle.build(s, [table, picks, bags], binds=strided(table, picks, bags, unit=unit))
    assert unit is None or "llvm.prefetch" in kernel.get_source()
    rows = rng.integers(0, 9, (6, 50), "int32")[::-2, :40]
    for view in VIEWS.values():
        check_views(kernel, rng, view, [(9, 64)], (3, 64), lambda x: x[rows].sum(1), rows)
    # The row exists in memory, but not in the view.
    rows[1, 17] = 9
    with pytest.raises(CheckError, match=r"table\[9"):
        kernel(whole(rng, 20, 70)[:9, :64], rows, whole(rng, 3, 64))


@pytest.mark.parametrize("suffix", ["tar", pytest.param("so", marks=pytest.mark.slow)])
def test_a_loaded_module_takes_views_in_place(request, rng, tmp_path, copies, suffix):
    if suffix == "so":
        request.getfixturevalue("c_compiler")
    flip().export_library(tmp_path / f"flip.{suffix}")
    loaded = load_module(tmp_path / f"flip.{suffix}")
    for view in list(VIEWS.values())[:3]:
        check_flip(loaded, rng, view)
    assert not copies
    check_flip(loaded, rng, VIEWS["transposed"])


def described(array):
    return tensor(array, strides=tuple(each // array.itemsize for each in array.strides))


@needs_compiler
@pytest.mark.slow
def test_a_c_caller_passes_strides(rng, tmp_path):
    rows, free = (library(flip(unit=e), tmp_path, f"flip{e}").treadle_flip for e in (1, None))

    def caller(function, status=Status.OK):
        return lambda *arrays: np.testing.assert_equal(
            call(function, *map(described, arrays))[0], status
        )

    for name in ("corner", "alternate_rows"):
        check_flip(caller(rows), rng, VIEWS[name])
        check_flip(caller(rows), rng, VIEWS[name], (0, 7))
    for name in ("transposed", "alternate_columns"):
        check_flip(caller(free), rng, VIEWS[name])
    x, y, both = whole(rng, 5, 7), whole(rng, 5, 7), whole(rng, 5, 14)
    assert call(rows, x, y)[0] is Status.OK
    np.testing.assert_array_equal(y, 2 * x[::-1])
    caller(rows)(np.broadcast_to(x[0], (5, 7)), y)
    for given, out, status, message in [
        (both[:, ::2], y, Status.WRONG_LAYOUT, "stride 2 in dimension 1, which must be 1"),
        (x[::-1], y, Status.WRONG_LAYOUT, "negative"),
        (x, as_strided(y, (5, 7), (0, 4)), Status.OVERLAP, "output"),
        (x, as_strided(y, (5, 7), (24, 4)), Status.OVERLAP, "output"),
        (both[:, :7], both[:, 6:13], Status.OVERLAP, ""),
    ]:
        found = call(rows, described(given), described(out))
        assert found[0] is status and message in found[1]
    np.testing.assert_array_equal(y, np.broadcast_to(2 * x[0], (5, 7)))


def test_the_header_says_which_tensors_may_be_strided():
    for unit, text in [(1, "strided, with stride 1 in dimension 1 */"), (None, ", strided */")]:
        assert flip(unit=unit).get_source("h").count(text) == 2


@pytest.mark.parametrize("unit", [1, 0, None])
def test_a_gpu_kernel_takes_compact_arrays(gpu, rng, unit):
    for shape in [(5, 7), (1, 7), (5, 1), (0, 7)]:
        x = whole(rng, *shape)
        np.testing.assert_array_equal(
            run_on(gpu[1], flip(gpu[0], unit), x, poisoned(x))[1], 2 * x[::-1]
        )


def test_a_gpu_kernel_stages_and_gathers_a_strided_argument(gpu, rng):
    x, picks = (
        te.placeholder((te.var("n"), 8), name="x"),
        te.placeholder((3,), "int32", name="picks"),
    )
    y = te.compute((3, 8), lambda i, j: x[picks[i], 7 - j], name="y")
    s = te.create_schedule(y.op)
    staged = s.cache_read(x, "shared", [y])
    bind(s[y], (y.op.axis[0], "blockIdx.x"), (y.op.axis[1], "threadIdx.x"))
    s[staged].compute_at(s[y], y.op.axis[0])
    fetch_together(s[staged], 8)
    kernel = treadle.build(s, [x, picks, y], gpu[0], binds=strided(x, picks, y))
    values, rows = whole(rng, 5, 8), np.int32([4, 0, 2])
    found = run_on(gpu[1], kernel, values, rows, whole(rng, 3, 8))[2]
    np.testing.assert_array_equal(found, values[rows, ::-1])
    with pytest.raises(CheckError, match=r"x\[5"):
        run_on(gpu[1], kernel, values, rows + 1, found)


@with_libraries
def test_cuda_tensors_are_used_in_place(mock, rng, torch, cupy, jax, other):
    for unit in (1, None):
        kernel = flipped("cuda", unit)
        for name, view in VIEWS.items():
            x, y, part = whole(rng, 17, 17), whole(rng, 17, 17), functools.partial(view, n=5, m=7)
            given, out = torch.array(x), torch.array(y)
            mock.launches.clear()
            kernel(given.view(part), out.view(part))
            fits = min(part(x).strides) > 0 and (unit is None or part(x).strides[1] == 4)
            assert (len(mock.launches) == 1) == fits, name
            part(y)[...] = 2 * part(x)[::-1]
            np.testing.assert_array_equal(out.read(), y)
        row, out = cupy.array(x[0]), cupy.array(y)
        kernel(row.view(lambda a: np.broadcast_to(a, (17, 17))), out)
        np.testing.assert_array_equal(out.read(), np.broadcast_to(2 * x[0], (17, 17)))
        both = torch.array(x)
        kernel(both.view(lambda a: a[:, :9]), nd.from_dlpack(both.view(lambda a: a[:, 8:])))
        x[:, 8:] = 2 * x[::-1, :9]
        np.testing.assert_array_equal(both.read(), x)
        with pytest.raises(ArgumentError, match="share memory"):
            kernel(given, out.view(lambda a: as_strided(a, (17, 17), (4, 4))))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def negated(x):
    return te.compute(x.shape, lambda *at: ~x[at] if x.dtype == "bool" else -x[at], name="y")


@functools.cache
def built_negation(dtype, rank):
    x = te.placeholder([te.var(f"n{at}") for at in range(rank)], dtype, name="x")
    y = negated(x)
    return treadle.build(te.create_schedule(y.op), [x, y], binds=strided(x, y, unit=None))


jit_negation = treadle.jit(negated)


@pytest.fixture(params=["built", "jit"])
def negate(request, torch):
    """`negate(x, out)`. It has met plain tensors of three floats, so those now go natively."""

    def function(x, out):
        if request.param == "jit":
            jit_negation(x, out=out)
        else:
            built_negation(str(x.dtype).removeprefix("torch."), x.ndim)(x, out)
        return out

    for _ in range(2):
        function(torch.ones(3), torch.ones(3))
    return function


@pytest.fixture
def detours(monkeypatch):
    """One item for each time that Python had to look at a CPU call's arguments."""
    found, start = [], CpuArguments.__init__
    monkeypatch.setattr(CpuArguments, "__init__", lambda *args: found.append(1) or start(*args))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int64"])
@pytest.mark.parametrize("shape", [(), (3,), (0,), (4, 3)])
def test_tensors_of_any_dtype_and_shape(torch, negate, detours, rng, dtype, shape):
    for _ in range(3):
        detours.clear()
        x = torch.tensor(whole(rng, *shape).clip(-1, 5)).to(getattr(torch, dtype))
        x = x.T if len(shape) == 2 else x
        assert torch.equal(negate(x, x.clone()), ~x if dtype == "bool" else -x)
    assert not detours or not x.numel()


def test_tensors_that_require_grad(torch, negate, detours):
    plain = torch.arange(3.0)
    for x in (plain.clone().requires_grad_(), torch.nn.Parameter(plain.clone())):
        for _ in range(2):
            detours.clear()
            with torch.no_grad():
                assert torch.equal(negate(x, torch.ones(3)), -plain)
                assert torch.equal(negate(-plain, x), plain)
        assert not detours
        for args in [(x, torch.ones(3)), (plain, x)]:
            with pytest.raises(ArgumentError, match="requires grad"):
                negate(*args)
        assert torch.equal(x, plain)
    assert torch.equal(negate(torch.nn.Parameter(plain, False), torch.ones(3)), -plain)


def test_a_subclass_is_read_as_it_exports_itself(torch, negate):
    class Tagged(torch.Tensor):
        pass

    x, out = torch.arange(3.0).as_subclass(Tagged), torch.ones(3).as_subclass(Tagged)
    for _ in range(2):
        before = out._version
        assert negate(x, out).tolist() == [0, -1, -2] and out._version > before


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_whose_values_are_not_in_their_memory_are_refused(torch, negate):
    plain = torch.arange(3.0)
    for odd in (
        plain._neg_view(),
        plain.to_sparse(),
        plain.to("meta"),
        torch._efficientzerotensor(3),
    ):
        for args in [(odd, torch.ones(3)), (torch.ones(3), odd)]:
            with pytest.raises(ArgumentError):
                negate(*args)
    assert plain.tolist() == [0, 1, 2]
    with pytest.raises(ArgumentError, match="share memory"):
        negate(plain, torch.ones(1).expand(3))


def test_transforms_that_wrap_tensors_are_refused(torch, negate):
    for transform, x in [
        (torch.vmap, torch.ones(2, 3)),
        (torch.func.jacrev, torch.ones(3)),
    ]:
        with pytest.raises(ArgumentError):
            transform(lambda row: negate(row, torch.ones(3)))(x)


@pytest.mark.parametrize("start", [0, 2])
def test_a_view_of_a_storage_with_no_memory_is_refused(torch, start):
    kernel, storage = built_negation("float32", 1), torch.ones(start + 3)
    kernel(freed := storage[start:], out := torch.ones(3))
    storage.untyped_storage().resize_(0)
    with pytest.raises(ArgumentError, match="no memory"):
        kernel(freed, out)
    with pytest.raises(ArgumentError, match="no memory"):
        torch.func.functionalize(lambda x: kernel(x[start:], out))(torch.ones(start + 3))


def test_inference_mode(torch, negate):
    with torch.inference_mode():
        x, out = torch.arange(3.0), torch.ones(3)
        for _ in range(2):
            assert torch.equal(negate(x, out), -x)
    assert torch.equal(negate(out, torch.ones(3)), x)


def test_autograd_learns_of_a_write(torch, negate):
    x, weight = torch.arange(3.0), torch.ones(3, requires_grad=True)
    for size, view in [(3, lambda a: a), (6, lambda a: a[::2]), (6, lambda a: a[::2])]:
        saved = torch.ones(size)
        loss = (weight * saved[:3]).sum()
        negate(x, view(saved))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0


@pytest.mark.slow
def test_calls_leak_no_references(torch, negate):
    x, out, refused = torch.ones(3), torch.ones(3), torch.ones(3, requires_grad=True)

    def counts(calls):
        for _ in range(calls):
            negate(x, out)
            with torch.no_grad():
                negate(refused, out)
            with pytest.raises(ArgumentError):
                negate(refused, out)
        gc.collect()
        return [sys.getrefcount(each) for each in (x, out, refused, None, False, True)]

    before, after = counts(2), counts(300)
    assert before[:3] == after[:3] and np.abs(np.subtract(before, after)).max() < 100
    watched = weakref.ref(negate(x, torch.ones(3)))
    assert watched() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_inside_torch_compile(torch, negate):
    torch.compiler.reset()

    @torch.compile(backend="eager")
    def model(x):
        return negate(x + 1, torch.empty_like(x)) * jit_negation(x)

    for start in range(3):
        x = torch.arange(3.0) + start
        assert torch.equal(model(x), (x + 1) * x)
