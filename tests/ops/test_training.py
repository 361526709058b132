"""The operators on tensors that require grad."""

import numpy as np
import pytest
import scipy.sparse

from treadle import ops
from treadle.errors import ArgumentError

torch = pytest.importorskip("torch")
F, close = torch.nn.functional, torch.testing.assert_close
gradcheck, gradgradcheck = torch.autograd.gradcheck, torch.autograd.gradgradcheck
pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta state|implicitly disabled)")


def leaves(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return [torch.randn(each, dtype=dtype, requires_grad=True) for each in shapes]


def same_with_gradients(ours, theirs, inputs):
    close(ours, theirs)
    head = torch.randn_like(ours)
    found = (torch.autograd.grad(e, inputs, head, materialize_grads=True) for e in (ours, theirs))
    close(*found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (
            lambda a, b, c: ops.matmul(a, b, c, "gelu"),
            lambda a, b, c: F.gelu(a @ b + c),
            [(2, 3, 4), (4, 2), (2,)],
        ),
        (
            lambda x, w, b: ops.conv2d(x, w, b, 2, [1, 0], activation="relu"),
            lambda x, w, b: F.conv2d(x, w, b, 2, (1, 0)).relu(),
            [(1, 2, 4, 5), (2, 2, 2, 3), (2,)],
        ),
        (lambda x: ops.softmax(x, 0), lambda x: x.softmax(0), [(3, 4)]),
        (ops.layer_norm, lambda x, w, b: F.layer_norm(x, [4], w, b), [(3, 4), (4,), (4,)]),
    ],
    ids=["matmul", "conv2d", "softmax", "layer_norm"],
)
def test_dense_operators(ours, theirs, shapes):
    given = leaves(*shapes)
    same_with_gradients(ours(*given), theirs(*given), given)
    # Each set of absent gradients would compile a kernel.
    options = {"fast_mode": True, "check_undefined_grad": False}
    assert gradcheck(ours, given, **options) and gradgradcheck(ours, given, **options)


@pytest.mark.slow
def test_vectors_empty_operands_and_constant_rows():
    a, b, bias = given = leaves((3,), (3,), (1,))
    same_with_gradients(ops.matmul(a, b, bias), a @ b + bias[0], given)
    a, b = given = leaves((2, 0), (0, 3))
    same_with_gradients(ops.matmul(a, b), a @ b, given)
    weight, bias = leaves((7,), (7,))
    assert torch.equal(ops.layer_norm(np.full(7, 1e8 + 0.1), weight, bias), bias)


def test_the_checks_are_those_of_any_call():
    a, b = leaves((3, 4), (3, 4))
    with pytest.raises(ArgumentError, match="a has 4 columns, and b has 3 rows"):
        ops.matmul(a, b)
    with pytest.raises(ArgumentError, match="b of matmul is float32, but a is float64"):
        ops.matmul(a, b.T.float())
    with pytest.raises(ArgumentError, match="x must be a vector or a matrix with 2 rows"):
        ops.spmm(scipy.sparse.eye_array(2, format="csr"), a)
    with pytest.raises(ArgumentError, match="the matrix requires grad"):
        ops.spmm(a.to_sparse(), b.T.detach(), out=torch.empty(3, 3, dtype=a.dtype))


# Rectangular, with an empty row and an empty column. The last entry repeats the second.
ROWS, COLUMNS, SHAPE = [3, 0, 0, 2, 3, 0], [1, 4, 0, 1, 3, 4], (4, 5)


def listed(values):
    count = len(values)
    pairs = torch.tensor([ROWS[:count], COLUMNS[:count]])
    return torch.sparse_coo_tensor(pairs, values, SHAPE, check_invariants=True)


def compressed(values):
    indices = torch.tensor([0, 2, 2, 3, 5]), torch.tensor([0, 4, 1, 1, 3])
    return torch.sparse_csr_tensor(*indices, values, SHAPE, check_invariants=True)


@pytest.mark.slow
@pytest.mark.parametrize(("build", "count"), [(listed, 5), (listed, 6), (compressed, 5)])
def test_gradients_of_sparse_values(build, count):
    def ours(values, left, right, x):
        scores = ops.sddmm(build(values), left, right)
        return (
            ops.spmm(scores, x)
            + scores.to_dense()[:, :2]
            + ops.spmm(build(values), x[:, 0])[:, None]
        )

    values, left, right, x = given = leaves((count,), (4, 3), (5, 3), (5, 2))
    scores = build(values).to_dense() * (left @ right.T)
    theirs = scores @ x + scores[:, :2] + build(values).to_dense() @ x[:, :1]
    same_with_gradients(ours(*given), theirs, given)
    assert gradcheck(ours, given, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("build", [listed, compressed])
def test_second_derivatives_through_sparse_results(build):
    matrix = build(torch.arange(1.0, 6).double())

    def attend(left, right, x):
        return ops.spmm(ops.sddmm(ops.sddmm(matrix, left, right), left, right), x)

    given = leaves((4, 3), (5, 3), (5, 2))
    assert gradcheck(attend, given) and gradgradcheck(attend, given, fast_mode=True)


@pytest.mark.parametrize("build", [listed, compressed])
def test_a_sparse_leaf_gets_a_sparse_gradient(build):
    matrix, (x,) = build(torch.arange(1.0, 6).double()).requires_grad_(), leaves((5, 2))
    ops.spmm(matrix, x).sum().backward()
    assert matrix.grad.layout == matrix.layout
    close(matrix.grad.to_dense(), (matrix.detach().to_dense() != 0) * x.detach().sum(1))


@pytest.mark.parametrize(
    "convert", [lambda e: e, lambda e: e.tocsr(), lambda e: e.tocsc(), ops.csr]
)
def test_other_matrices_with_operands_that_require_grad(convert):
    graph = scipy.sparse.coo_array((np.arange(1.0, 7), (ROWS, COLUMNS)), SHAPE)
    matrix, dense = convert(graph), torch.tensor(graph.toarray())
    left, right, x = given = leaves((4, 3), (5, 3), (5, 2))
    ours = ops.spmm(matrix, x) + ops.spmm(ops.sddmm(matrix, left, right), x)
    same_with_gradients(ours, dense @ x + (dense * (left @ right.T)) @ x, given)


@pytest.mark.parametrize("build", [listed, compressed])
def test_second_derivatives_in_the_values_of_a_leaf(build):
    matrix, (left, x) = build(torch.arange(1.0, 6).double()), leaves((4, 2), (5, 2))
    matrix = (matrix.coalesce() if matrix.is_sparse else matrix).requires_grad_()
    dense = matrix.detach().to_dense().requires_grad_()
    ours, theirs = ops.spmm(ops.sddmm(matrix, left, x), x), (dense * (left @ x.T)) @ x

    def second(result, leaf, entries):
        first, for_x = torch.autograd.grad(result.square().sum(), [leaf, x], create_graph=True)
        again, for_x = torch.autograd.grad(entries(first).square().sum() + for_x.sum(), [leaf, x])
        return entries(again), for_x

    close(
        second(ours, matrix, lambda e: (e.coalesce() if e.is_sparse else e).values()),
        second(theirs, dense, lambda e: e[dense != 0]),
    )


@pytest.mark.slow
def test_they_train_between_the_graphs_of_torch_compile():
    graph, (x,) = scipy.sparse.eye_array(3, format="csr"), leaves((3, 4))
    step = torch.compile(
        lambda x: ops.softmax(ops.spmm(ops.sddmm(graph, x, x), x * 2), 0), backend="eager"
    )
    same_with_gradients(step(x), ((x * x).sum(1, keepdim=True) * x * 2).softmax(0), [x])


def test_the_backward_pass_does_not_read_a_matrix_that_has_changed():
    graph, (x,) = scipy.sparse.csr_array(np.triu(np.ones((3, 3)))), leaves((3, 2))
    result = ops.spmm(graph, x)
    graph.indices[:], graph.data[:] = 10**9, 0
    result.sum().backward()
    assert x.grad[:, 0].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_autocast_runs_them_in_float32():
    x, w, weight = given = leaves((5, 4), (4, 3), (3,), dtype=torch.float32)
    matrix = compressed(torch.arange(1.0, 6))
    with torch.autocast("cpu", torch.bfloat16):
        hidden = x @ w
        ours = ops.spmm(matrix, hidden) + ops.layer_norm(hidden, weight)[:4]
        close(ops.softmax(hidden.detach()), hidden.detach().float().softmax(1))
    wide = hidden.float()
    theirs = matrix.to_dense() @ wide + F.layer_norm(wide, [3], weight)[:4]
    close(ours, theirs)
    found = (torch.autograd.grad(e.sum(), given, retain_graph=True) for e in (ours, theirs))
    close(*found, rtol=0.03, atol=0.1)
    assert ops.softmax(hidden).dtype == torch.bfloat16


@pytest.mark.slow
def test_sparse_products_take_16_bit_floats():
    matrix = compressed(torch.arange(1.0, 6)).detach().half()
    (rows, count), dense = matrix.shape, matrix.to_dense().double()
    left, right = torch.randn(rows, 70).half(), torch.randn(count, 70).half()
    sampled = dense * (left.double() @ right.double().T)
    torch.testing.assert_close(ops.spmm(matrix, right), (dense @ right.double()).half())
    torch.testing.assert_close(ops.sddmm(matrix, left, right).to_dense(), sampled.half())
