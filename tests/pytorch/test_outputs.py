"""An operator allocates its outputs, except those that its kernel updates in place."""

import numpy as np
import pytest
from support.handwritten import launched

import treadle
from treadle import te, tir
from treadle.errors import ArgumentError

torch = pytest.importorskip("torch")


def adds(ib, n, x, picks, out):
    with ib.for_range(0, n) as i:
        out[i] += x[i]


def adds_where_positive(ib, n, x, picks, out):
    with ib.for_range(0, n) as i, ib.if_scope(x[i] > 0):
        out[i] += x[i]


def counts(ib, n, x, picks, out):
    with ib.for_range(0, n) as i:
        out[picks[i]] += x[i]


def clears_half_and_adds(ib, n, x, picks, out):
    with ib.for_range(0, n // 2) as i:
        out[i] = 0.0
    adds(ib, n, x, picks, out)


def reads_ahead(ib, n, x, picks, out):
    with ib.for_range(0, n - 1) as i:
        out[i] = out[i + 1] + x[i]


def clears_and_counts(ib, n, x, picks, out):
    with ib.for_range(0, n) as i:
        out[i] = 0.0
    counts(ib, n, x, picks, out)


def running_total(ib, n, x, picks, out):
    with ib.for_range(0, n) as i:
        out[i] = te.if_then_else(i > 0, out[i - 1], 0.0) + x[i]


def scatters(ib, n, x, picks, out):
    with ib.for_range(0, n) as i:
        out[picks[i]] = 1.0


def writes_half(ib, n, x, picks, out):
    with ib.for_range(0, n // 2) as i:
        out[i] = x[i]


@pytest.fixture(params=["built", "loaded"])
def kernel_of(request, tmp_path):
    def make(write):
        n = 64 if request.param == "built" else te.var("n")
        x, picks = te.placeholder((n,), name="x"), te.placeholder((n,), "int64", name="picks")

        def body(ins, outs):
            ib = tir.ir_builder.create()
            write(ib, n, *map(ib.buffer_ptr, [*ins, *outs]))
            return ib.get()

        out = te.extern((n,), [x, picks], body, dtype="float32", name="out")
        module = treadle.build(te.create_schedule(out.op), [x, picks, out])
        if request.param == "built":
            return module
        module.export_library(tmp_path / "kernel.o")
        return treadle.runtime.load_module(tmp_path / "kernel.o")

    return make


@pytest.fixture
def poisoned_allocations():
    """In this mode PyTorch fills what `torch.empty` gives with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write", [adds, adds_where_positive, counts, clears_half_and_adds, reads_ahead]
)
def test_an_output_that_is_read_first_is_updated_in_place(kernel_of, write, rng):
    kernel, x, picks = kernel_of(write), rng.standard_normal(64, "float32"), rng.integers(0, 64, 64)
    whole, expected = torch.ones(64, 2), np.ones(64, "float32")
    kernel(x, picks, expected)
    operator = treadle.torch.custom_op(kernel)
    assert operator(torch.from_numpy(x), torch.from_numpy(picks), whole[:, 0]) is None
    np.testing.assert_array_equal(whole, np.stack([expected, np.ones(64)], 1))
    assert whole._version > 0


@pytest.mark.slow
def test_a_named_update_under_torch_compile(kernel_of):
    torch.compiler.reset()
    operator = treadle.torch.custom_op(kernel_of(writes_half), updates="out")

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x, picks, cache):
        before = cache * 2
        operator(x + 1, picks, cache)
        return before + cache

    cache = torch.ones(64)
    assert step(torch.ones(64) * 4, torch.arange(64), cache).tolist() == [7] * 32 + [3] * 32
    assert cache.tolist() == [5] * 32 + [1] * 32


def test_an_update_has_no_gradient(kernel_of):
    kernel, learned = kernel_of(adds), torch.ones(64, requires_grad=True)
    operator = treadle.torch.custom_op(kernel)
    with pytest.raises(ArgumentError, match="autograd cannot follow its update of out"):
        operator(learned, torch.arange(64), torch.ones(64))
    with torch.no_grad():
        operator(torch.ones(64), torch.arange(64), learned)
    assert learned.tolist() == [2] * 64
    with pytest.raises(ArgumentError, match="updates out in place, so it can have no backward"):
        treadle.torch.custom_op(kernel, kernel)
    with pytest.raises(ArgumentError, match=r"backward kernel .* reads its output out before"):
        treadle.torch.custom_op(kernel_of(scatters), kernel)
    with pytest.raises(ArgumentError, match=r"(?s)updates= names 'x'.*its outputs are out"):
        treadle.torch.custom_op(kernel, updates=["x"])


def test_a_gpu_kernel_that_reads_its_output_first_updates_it():
    x, out = (tir.decl_buffer((32,), "float32", name) for name in ("x", "out"))
    ib, thread = launched(threadIdx_x=32)
    ib.buffer_ptr(out)[thread] += ib.buffer_ptr(x)[thread]
    operator = treadle.torch.custom_op(treadle.build(tir.PrimFunc([x, out], ib.get()), "cuda"))
    assert [each.is_write for each in operator._opoverload._schema.arguments] == [False, True]


@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(
    ("write", "reference"),
    [
        (clears_and_counts, lambda x, picks: np.bincount(picks, x, 64)),
        (running_total, lambda x, picks: np.cumsum(x)),
        (scatters, lambda x, picks: np.isin(np.arange(64), picks)),
        (writes_half, lambda x, picks: np.where(np.arange(64) < 32, x, 0)),
    ],
)
def test_what_a_kernel_leaves_unwritten_is_zero(kernel_of, write, reference, rng):
    x, picks = rng.integers(-9, 9, 64).astype("float32"), rng.integers(0, 64, 64)
    result = treadle.torch.custom_op(kernel_of(write))(*map(torch.from_numpy, (x, picks)))
    np.testing.assert_array_equal(result, reference(x, picks))


def test_the_output_of_a_formula_is_not_cleared_first(monkeypatch):
    x, k = te.placeholder((3, 5), name="x"), te.reduce_axis((0, 5), name="k")
    y = te.compute((3,), lambda i: te.sum(x[i, k], axis=k), name="y")
    operator = treadle.torch.custom_op(treadle.build(te.create_schedule(y.op), [x, y]))
    monkeypatch.setattr(torch, "zeros", None)
    assert operator(torch.ones(3, 5)).tolist() == [5, 5, 5]
