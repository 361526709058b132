"""PyTorch's tensors as arguments, and kernels as its operators. These skip where it is absent."""

import copy
import shutil
import sys
from functools import cache

import numpy as np
import pytest
from support.common import line, whole
from support.gpu import spread

import treadle
from treadle import nd, te, tir
from treadle.errors import ArgumentError, TargetError
from treadle.torch import custom_op


@pytest.fixture
def torch(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")  # Or it compiles trials of the processor.
    torch = pytest.importorskip("torch")
    torch.manual_seed(7)
    return torch


def build(args, target="llvm", name="kernel"):
    outputs = [each for each in args if isinstance(getattr(each, "op", None), te.ComputeOp)]
    s = te.create_schedule([each.op for each in outputs])
    for each in outputs * (target != "llvm"):
        spread(s[each], s[each].fuse(*each.op.axis), 32)
    return treadle.build(s, args, target, name=name)


def tensors(names, shape, dtype="float64"):
    return [te.placeholder(shape, dtype, name=name) for name in names.split()]


@cache
def reversal(dtype="float32", target="llvm"):
    (x,) = tensors("x", (te.var("n"), te.var("m")), dtype)
    return build([x, te.compute(x.shape, lambda i, j: x[x.shape[0] - 1 - i, j], name="y")], target)


@cache
def product(target="llvm"):
    """c = scale * a @ b, and a backward kernel for each of a and b."""
    n, m, p, scale = te.var("n"), te.var("m"), te.var("p"), te.var("scale", "float64")
    (a,), (b,), (grad,) = tensors("a", (n, m)), tensors("b", (m, p)), tensors("grad_c", (n, p))

    def total(name, shape, length, term):
        k = te.reduce_axis((0, length), name="k")
        return te.compute(shape, lambda i, j: te.sum(scale * term(i, j, k), axis=k), name=name)

    c = total("c", (n, p), m, lambda i, j, k: a[i, k] * b[k, j])
    grad_a = total("grad_a", (n, m), p, lambda i, j, k: grad[i, k] * b[j, k])
    grad_b = total("grad_b", (m, p), n, lambda i, j, k: a[k, i] * grad[k, j])
    lists = [a, c, b, scale], [grad_a, scale, grad, b], [a, grad, scale, grad_b]
    return [build(args, target, "product") for args in lists]


@cache
def product_op():
    forward, *backward = product()
    return custom_op(forward, backward)


def random(torch, *shape, **options):
    return torch.randn(shape, dtype=torch.float64, **options).requires_grad_()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "bool", "uint8", "int64"])
def test_tensors_pass_both_ways_without_a_copy(torch, rng, dtype):
    x = torch.from_numpy(whole(rng, 6, 5) % 3).to(getattr(torch, dtype))
    out = x.flip(0) == 0 if dtype == "bool" else torch.full_like(x, 91)
    reversal(dtype)(x[1:], out[:5])
    assert torch.equal(out[:5], x[1:].flip(0)) and not torch.equal(out[5], x[0])
    ours = nd.from_dlpack(x[1:])
    for back in (torch.from_dlpack(ours), torch.from_dlpack(ours.to_dlpack())):
        assert (back.data_ptr(), back.dtype, back.shape) == (x[1:].data_ptr(), x.dtype, (5, 5))


def test_strided_and_overlapping_tensors(torch):
    x = torch.randn(6, 6)
    for source, target in [
        (lambda t: t.T, lambda t: t),
        (lambda t: t[:3, ::2], lambda t: t[2:5, 1::2]),
        (lambda t: t[0].expand(4, 6), lambda t: t[:4]),
        (lambda t: t[:0], lambda t: t[:0]),
    ]:
        expected = x.clone()
        target(expected).copy_(source(x).flip(0))
        reversal()(source(x), target(x))
        assert torch.equal(x, expected)


def test_tensors_that_would_give_a_wrong_answer_are_refused(torch):
    x, out = torch.randn(3, 4), torch.full((3, 4), 91.0)
    learned = torch.nn.Parameter(x)
    for args, message in [
        ((learned, out), r"\(x\) .* requires grad.*\.detach\(\).*custom_op"),
        ((x, torch.nn.Parameter(out)), r"\(y\) .* requires grad"),
        ((x, out[0].expand(3, 4)), "read-only"),
        ((x, out.view(-1)[:6].unfold(0, 4, 1)), "read-only"),
        ((torch.complex(x, x).conj().imag, out), r"resolve_neg"),
        ((x.to_sparse(), out), "cannot share its memory"),
        ((x.to("meta"), out), "cannot share its memory"),
        ((x.to(torch.complex64), out), "complex64, which no kernel takes"),
        ((x.to(torch.float8_e5m2), out), "which no kernel takes"),
        ((x.double(), out), "float32, not float64"),
    ]:
        with pytest.raises(ArgumentError, match=f"(?s){line(1)}: .*{message}"):
            reversal()(*args)
        assert (out == 91).all()
    with torch.no_grad():
        reversal()(learned, out)
    assert torch.equal(out, x.flip(0))


@pytest.mark.slow
def test_an_operator_and_its_gradients(torch):
    op, a, b = product_op(), random(torch, 3, 5), random(torch, 4, 5).detach().T.requires_grad_()
    torch.testing.assert_close(op(a, b, 0.5), 0.5 * a @ b)
    torch.testing.assert_close(op(scale=2, b=b, a=a[:0]), 2 * a[:0] @ b)
    assert torch.autograd.gradcheck(op, (a, b, 0.5))
    assert set(torch.library.opcheck(op, (a, b, 0.5)).values()) == {"SUCCESS"}
    assert op(a.to("meta"), b.to("meta"), 1.0).shape == (3, 4)
    with torch.inference_mode():
        torch.testing.assert_close(op(a, b, 1.0), a @ b)


def test_only_what_a_gradient_needs_is_kept_and_run(torch):
    a, b = random(torch, 3, 5), random(torch, 5, 4).detach()
    result = product_op()(a, b, 3.0)
    (kept,) = result.grad_fn.saved_tensors
    assert kept.data_ptr() == b.data_ptr()
    result.sum().backward(retain_graph=True)
    torch.testing.assert_close(a.grad, 3 * b.sum(1).expand(3, 5))
    b += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_missing_gradient_is_an_error(torch):
    forward, for_a, _ = product()
    a, b = random(torch, 3, 5), random(torch, 5, 4)
    for op, name in [(custom_op(forward), "a"), (custom_op(forward, for_a), "b")]:
        with pytest.raises(ArgumentError, match=f"{line(1)}: .* no backward .* grad_{name}"):
            op(a, b, 1.0).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_makes_one_graph_for_all_sizes(torch, backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("PyTorch's compiler needs g++")
    from torch._dynamo.testing import CompileCounterWithBackend

    op, counter = product_op(), CompileCounterWithBackend(backend)
    torch._dynamo.reset()
    # It has nothing but views around the operators, which spares the compiler a minute of C++.
    compiled = torch.compile(
        lambda a, b: op(op(a, b, 0.5), b.T, 2.0), backend=counter, fullgraph=True, dynamic=True
    )
    for n, m, p in [(3, 5, 4), (7, 2, 9), (6, 6, 6)]:
        a, b, grad = random(torch, n, m), random(torch, m, p), random(torch, n, m).detach()
        found, expected = compiled(a, b), a @ b @ b.T
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(x, (a, b), grad) for x in (found, expected))
        )
    assert counter.frame_count == 1


def test_several_outputs_and_a_backward_kernel_that_reads_one(torch):
    x, y, grad_y, grad_twice = tensors("x y grad_y grad_twice", (te.var("n"),))
    outputs = [
        te.compute(x.shape, lambda i: te.exp(x[i]), name="y"),
        te.compute(x.shape, lambda i: x[i] > 0, name="is_positive"),
        te.compute(x.shape, lambda i: 2 * x[i], name="twice"),
    ]
    grad_x = te.compute(x.shape, lambda i: grad_y[i] * y[i] + 2 * grad_twice[i], name="grad_x")
    backward = build([y, grad_y, grad_twice, grad_x])
    op, values = custom_op(build([x, *outputs]), backward, name="tests::three"), random(torch, 7)
    torch.testing.assert_close(
        torch.ops.tests.three(values), (values.exp(), values > 0, 2 * values)
    )
    assert torch.autograd.gradcheck(lambda v: op(v)[::2], values)
    torch.testing.assert_close(*torch.autograd.grad(op(values)[0].sum(), values), values.exp())


@pytest.mark.slow
def test_the_shapes_of_outputs_follow_from_formulas(torch, tmp_path):
    # Two sizes share a name, and n is only ever exactly a dimension of an output.
    n, m, count = te.var("n"), te.var("n"), te.size_var("count")
    starts, table = te.placeholder((2 * n + 1,), "int32"), te.placeholder((m,), "float32x2")
    shapes = [
        (n, count + 1),
        ((m + 1) // 2, te.min(m, count), m % 3),
        (tir.truncdiv(n - 9, 2) + 5, tir.Select(m > n, m, n)),
        (),
    ]
    outputs = [te.compute(shape, lambda *at: starts[0] + count) for shape in shapes]
    outputs.append(te.compute((m,), lambda i: table[i]))
    build([starts, count, table, *outputs]).save(tmp_path / "shapes.o")
    op = custom_op(treadle.runtime.load_module(tmp_path / "shapes.o"))
    torch._dynamo.reset()
    compiled = torch.compile(op, backend="eager", fullgraph=True, dynamic=True)
    for n, m, count in [(4, 7, 2), (12, 5, 9), (0, 0, 0)]:
        args = torch.full((2 * n + 1,), 5, dtype=torch.int32), count, torch.randn(m, 2)
        shapes = [(n, count + 1), ((m + 1) // 2, min(m, count), m % 3)]
        shapes += [(int((n - 9) / 2) + 5, max(m, n)), ()]
        expected = [torch.full(shape, 5 + count, dtype=torch.int32) for shape in shapes]
        for function in (op, compiled):
            torch.testing.assert_close(function(*args), (*expected, args[2]))
        meta = op(args[0].to("meta"), count, args[2].to("meta"))
        assert [each.shape for each in meta] == [*shapes, (m, 2)]
    with pytest.raises(ArgumentError, match=r"would be \(-1, 1\)"):
        op(args[0][:0], *args[1:])
    with pytest.raises(ArgumentError, match="must have the shape"):
        op(args[0].repeat(4), *args[1:])


def test_a_wrong_call_names_the_argument_and_the_callers_line(torch):
    op, a, b = product_op(), random(torch, 3, 5), random(torch, 5, 4)
    for args, message in [
        ((a[0], b), r"a of product must have the shape \(n, m\), not \(5,\)"),
        ((a, b.T), r"\(b\) of product .* must be 5"),
        ((a, b.float()), r"b of product must have the dtype torch\.float64.*\.to\("),
        ((a, b.to("meta")), "b of product is on meta"),
    ]:
        with pytest.raises(ArgumentError, match=f"(?s){line(1)}: .*{message}"):
            op(*args, 1.0)
    with pytest.raises(RuntimeError, match="b of product must have the shape"):
        op(a.to("meta"), b.T.to("meta"), 1.0)
    with pytest.raises(ArgumentError, match="built for cuda, but its arguments are on cpu"):
        custom_op(reversal(target="cuda"))(a.float())
    both = custom_op([reversal(target="cuda"), reversal()])
    assert torch.equal(both(a.float()), a.float().flip(0))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused_and_never_gives_zero(torch):
    op, x = custom_op(reversal()), torch.rand(3, 2)
    with pytest.raises(ArgumentError, match="no forward-mode derivative"):
        torch.func.jvp(op, (x,), (x,))
    with torch.autograd.forward_ad.dual_level():
        assert torch.equal(op(x), x.flip(0))
        with pytest.raises(ArgumentError, match="no forward-mode derivative"):
            op(torch.autograd.forward_ad.make_dual(x, x))


def test_an_operator_takes_only_dense_tensors(torch):
    op = custom_op(reversal())
    for wrong in (None, torch.eye(2).to_sparse()):
        with pytest.raises(ArgumentError, match="x of kernel must be a dense tensor"):
            op(wrong)


def test_a_model_that_holds_kernels_can_be_copied(torch):
    model, x, y = torch.nn.Module(), torch.rand(3, 2), torch.zeros(3, 2)
    model.op, model.kernel = custom_op(reversal()), reversal()
    twin = copy.deepcopy(model)
    twin.kernel(x, y)
    assert torch.equal(y, x.flip(0)) and torch.equal(twin.op(x), y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_a_plain_call_runs_under_torch_compile(torch):
    kernel, x = reversal(), torch.rand(3, 2)

    def step(x):
        y = torch.zeros_like(x)
        kernel(x * 2, y)
        return y + 1

    assert torch.equal(torch.compile(step, backend="aot_eager")(x), x.flip(0) * 2 + 1)


@pytest.mark.slow
def test_kernels_that_make_no_operator(torch):
    shape = te.var("n"), te.var("m")

    def backward(reads, writes="grad_x", dtype="float32"):
        given = te.placeholder(shape, dtype, name=reads)
        return build([given, te.compute(shape, lambda i, j: given[i, j], name=writes)])

    (x,) = tensors("x", shape[:1])
    unknown = build([x, te.compute(shape, lambda i, j: x[i], name="y")])
    for args, message in [
        ((np.add,), "must be a built module"),
        (([],), "no kernel"),
        ((unknown,), r"\(n, m\) of y.* does not follow.*te\.var"),
        ((reversal(target="opencl"),), "built for opencl"),
        (([reversal(), reversal("bool")],), "must have the same arguments"),
        (([reversal(), reversal()],), "both are for cpu"),
        ((reversal(), backward("dy")), "input dy .* stands for nothing.*one of x, y, grad_y"),
        ((reversal(), backward("grad_y", "dx")), "output dx .*one of grad_x"),
        ((reversal(), backward("grad_y", dtype="float64")), "float64 .* but y .* float32"),
        ((reversal(), [backward("grad_y"), backward("x")]), "grad_x is written more than once"),
        ((backward("x", "x"), backward("x")), "any of 2 arguments"),
        ((reversal("int64"), backward("x", dtype="int64")), "only an input tensor of floats"),
    ]:
        with pytest.raises(ArgumentError, match=f"(?s){line(1)}: .*{message}"):
            custom_op(*args)
    for name in ("a::b::c", "my op", "lib::", 3, "prim::flip"):
        with pytest.raises(ArgumentError, match=r"cannot (be called|define)"):
            custom_op(reversal(), name=name)
    values = torch.randn(2, 3)
    for name in ("in", "x) -> Tensor", "self", "é"):
        assert torch.equal(custom_op(backward(name, "y"))(values), values)


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(TargetError, match=r"(?s)needs PyTorch.*pip install torch"):
        custom_op(reversal())


@pytest.fixture
def cuda(torch):
    if not (torch.cuda.is_available() and treadle.cuda().exist):
        pytest.skip("there is no CUDA GPU that PyTorch can use")
    return torch.device("cuda")


@pytest.mark.gpu
def test_a_kernel_runs_in_order_on_a_busy_stream(torch, cuda):
    kernel, x = reversal(target="cuda"), torch.randn(301, 203)
    for view in (lambda t: t, lambda t: t[1:], lambda t: t.T, lambda t: t[3:, ::2]):
        with torch.cuda.stream(torch.cuda.Stream()):
            values, given, out = x.to(cuda), *torch.full((2, *x.shape), 91.0, device=cuda)
            torch.cuda._sleep(10**8)
            given.copy_(values)
            kernel(view(given), view(out))
            kernel(view(given), ours := nd.empty(view(x).shape, "float32", treadle.cuda()))
            kernel(view(given), view(given))
            for result in (view(out), torch.from_dlpack(ours), view(given)):
                assert torch.equal(result.cpu(), view(x).flip(0))
            np.testing.assert_array_equal(nd.from_dlpack(view(out)).numpy(), view(x).flip(0))


@pytest.mark.gpu
def test_an_operator_on_a_gpu(torch, cuda):
    (on_cpu, *for_cpu), (on_gpu, *for_gpu) = product(), product("cuda")
    op = custom_op([on_cpu, on_gpu], for_cpu + for_gpu)
    a, b = random(torch, 3, 5, device=cuda), random(torch, 5, 4, device=cuda)
    torch.testing.assert_close(op(a, b, 0.5), 0.5 * a @ b)
    assert torch.autograd.gradcheck(op, (a, b, 0.5))
    torch.library.opcheck(op, (a, b, 0.5))


@pytest.mark.gpu
def test_cupy_and_pytorch_in_one_call(torch, cuda):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        x, out = torch.randn(301, 203, device=cuda), cupy.full((301, 203), 91, "float32")
        torch.cuda._sleep(10**8)
        reversal(target="cuda")(x + 1, out[::-1])
        np.testing.assert_array_equal(out.get(), (x + 1).cpu())
