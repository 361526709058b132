"""What an explanation finds slow on a CPU, and that its advice mends it."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from support.explanations import losses

import treadle
from treadle import ops, te
from treadle.explanation import explain
from treadle.schedule.script import identifier

HASWELL = "llvm -mcpu=haswell -num-cores=4"
ADVISED = "scalar loop", "bad stride", "idle cores", "needless temporary"


def product(n):
    a, b = (te.placeholder((n, n), name=name) for name in "ab")
    k = te.reduce_axis((0, n), "k")
    return a, b, te.compute((n, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")


def crossed_product(n):
    a, b = (te.placeholder((n, n), name=name) for name in "ab")
    k = te.reduce_axis((0, n), "k")
    return a, b, te.compute((n, n), lambda i, j: te.sum(a[k, i] * b[j, k], axis=k), name="c")


def softmax(n):
    x, (k, r) = te.placeholder((n, n), name="x"), (te.reduce_axis((0, n), e) for e in "kr")
    top = te.compute((n,), lambda i: te.max(x[i, k], axis=k), name="top")
    power = te.compute((n, n), lambda i, j: te.exp(x[i, j] - top[i]), name="power")
    total = te.compute((n,), lambda i: te.sum(power[i, r], axis=r), name="total")
    return x, te.compute((n, n), lambda i, j: power[i, j] / total[i], name="y")


def stencils(n):
    x = te.placeholder((n, n), name="x")
    twice = te.compute((n, n), lambda i, j: x[i, j] * 2, name="twice")
    wide = te.compute((n, n - 2), lambda i, j: twice[i, j] + twice[i, j + 2], name="wide")
    return x, te.compute((n - 2, n - 2), lambda i, j: wide[i, j] + wide[i + 2, j], name="y")


def diffusion(n):
    def step(t):
        return te.compute((t.shape[0] - 2, n), lambda i, j: t[i, j] + t[i + 2, j])

    x = y = te.placeholder((n, n), name="x")
    for _ in range(4):
        y = step(y)
    return x, y


def chain(n):
    x = y = te.placeholder((n, n), name="x")
    for _ in range(3):
        y = y * 2
    return x, y


def transpose(n):
    x = te.placeholder((n, n), name="x")
    return x, te.compute((n, n), lambda i, j: x[j, i], name="y")


def column_sums(n):
    x, k = te.placeholder((n, n), name="x"), te.reduce_axis((0, n), "k")
    return x, te.compute((n,), lambda j: te.sum(x[k, j], axis=k), name="y")


def total(n):
    x, (k, r) = te.placeholder((n, n), name="x"), (te.reduce_axis((0, n), e) for e in "kr")
    return x, te.compute((), lambda: te.sum(x[k, r], axis=[k, r]), name="y")


def diffused(x):
    return x[:-8] + 4 * x[2:-6] + 6 * x[4:-4] + 4 * x[6:-2] + x[8:]


def blurred(x):
    wide = 2 * (x[:, :-2] + x[:, 2:])
    return wide[:-2] + wide[2:]


# Each with its size, its answer, and the kinds that following the advice comes across.
PROGRAMS = {
    product: (300, np.matmul, {"scalar loop", "bad stride", "idle cores"}),
    crossed_product: (300, lambda a, b: a.T @ b.T, {"scalar loop", "bad stride", "idle cores"}),
    softmax: (1500, lambda x: scipy.special.softmax(x, 1), {"scalar loop", "idle cores"}),
    stencils: (1500, blurred, {"needless temporary", "idle cores"}),
    diffusion: (1500, diffused, {"needless temporary", "idle cores"}),
    chain: (1500, lambda x: x * 8, {"needless temporary", "idle cores"}),
    transpose: (1500, np.transpose, {"bad stride", "idle cores"}),
    column_sums: (1500, lambda x: x.sum(0), {"scalar loop", "bad stride", "idle cores"}),
    total: (1500, np.sum, {"scalar loop", "idle cores"}),
}


def follow(loss, s, explanation):
    """Run a loss's code, where each stage's tensor goes by the name that the explanation has."""
    stages = [each for each in s.stages if isinstance(each.op, te.ComputeOp)]
    pairs = zip(explanation.stages, stages, strict=True)
    tensors = {identifier(name): each.origin_op.output(0) for name, each in pairs}
    exec("\n".join(loss.code), {"s": s, **tensors})


def places(explanation):
    """Stages of one name are numbered afresh each time, so they go by their order."""
    names = list(explanation.stages)
    return [(each.kind, names.index(each.stage)) for each in explanation.losses]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_piece_of_advice_removes_its_finding(program):
    size = PROGRAMS[program][0]
    args = program(size)
    before = explain(te.create_schedule(args[-1].op), args, HASWELL)
    assert before.losses
    for loss, place in zip(before.losses, places(before), strict=True):
        assert loss.code and 0 < loss.share <= 1 and loss.code[-1] in str(before)
        follow(loss, s := te.create_schedule(args[-1].op), before)
        assert place not in places(explain(s, args, HASWELL))
        assert not treadle.verify(s, args).refuted


@pytest.mark.slow
@pytest.mark.parametrize("is_symbolic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_following_all_the_advice_keeps_the_answer(program, is_symbolic):
    size, answer, kinds = PROGRAMS[program]
    args = program(te.size_var("n") if is_symbolic else size)
    s, seen = te.create_schedule(args[-1].op), set()
    for _ in range(12):
        explanation = explain(s, args, HASWELL, sizes={"n": size} if is_symbolic else None)
        seen |= {each.kind for each in explanation.losses}
        if not (advice := [each for each in explanation.losses if each.code]):
            break
        follow(advice[0], s, explanation)
    assert kinds <= seen <= {*ADVISED, "recomputation"} and not advice
    assert all(each.repeats < 1.5 for each in explanation.stages.values())
    rng = np.random.default_rng(0)
    inputs = [rng.random((size, size), "float32") for _ in args[:-1]]
    expected = np.asarray(answer(*(each.astype("float64") for each in inputs)))
    result = np.full(expected.shape, np.nan, "float32")
    treadle.build(s, args)(*inputs, result)
    np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_tiny_programs_and_automatic_schedules_lose_nothing(program):
    args = program(12)
    assert not explain(te.create_schedule(args[-1].op), args, HASWELL).losses
    s, args = treadle.autoschedule(program(PROGRAMS[program][0]), HASWELL)
    assert not explain(s, args, HASWELL).losses


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 1, 2**31 - 1])
def test_extreme_sizes(size):
    s, args = treadle.autoschedule(product(te.size_var("n")), HASWELL)
    assert "n = " in str(explain(s, args, HASWELL, sizes={"n": size}))
    plain = explain(te.create_schedule(args[-1].op), args, HASWELL, sizes={"n": size})
    assert bool(plain.losses) == (size > 1)


def test_a_finding_names_the_loop_the_stride_and_the_call():
    args = product(512)
    explanation = explain(te.create_schedule(args[-1].op), args, HASWELL)
    (scalar,), (stride,), (idle,) = (losses(explanation, kind) for kind in ADVISED[:3])
    assert stride.message.startswith("k reads b 512 elements apart")
    assert scalar.message.startswith("k stays scalar") and scalar.code == stride.code
    assert idle.code == ("i, j, k = s[c].leaf_iter_vars", "s[c].parallel(i)")
    assert "idle cores in c (about 75% of the time)" in str(explanation)
    assert "s[c].parallel(i)" in explanation.html()
    one_core = explain(te.create_schedule(args[-1].op), args, "llvm -num-cores=1")
    assert not losses(one_core, "idle cores")


@pytest.mark.parametrize(
    ("factor", "fault"),
    [(750, "2 iterations, for 4 cores"), (1400, "the last is short"), (300, "5 iterations")],
)
def test_a_parallel_loop_that_divides_the_work_badly(factor, fault):
    x = te.placeholder((1500, 1500), name="x")
    y = te.compute(x.shape, lambda i, j: te.exp(x[i, j]), name="y")
    s = te.create_schedule(y.op)
    s[y].parallel(s[y].split(y.op.axis[0], factor)[0])
    (loss,) = (explanation := explain(s, [x, y], HASWELL)).losses
    assert loss.kind == "idle cores" and fault in loss.message
    follow(loss, s, explanation)
    assert not explain(s, [x, y], HASWELL).losses


def test_a_parallel_loop_that_is_too_far_in():
    x, y = transpose(1500)
    s = te.create_schedule(y.op)
    s[y].parallel(y.op.axis[1])
    (loss,) = losses(explain(s, [x, y], HASWELL), "idle cores")
    assert "1,500 times" in loss.message and "parallel on i of y" in loss.hint


def test_a_reducer_whose_order_matters_is_left_in_order():
    last = te.comm_reducer(lambda a, b: te.if_then_else(b > 0, b, a), lambda t: te.const(0, t))
    x, k = te.placeholder((1 << 22,), name="x"), te.reduce_axis((0, 1 << 22), "k")
    y = te.compute((), lambda: last(x[k], axis=k), name="y")
    assert not explain(te.create_schedule(y.op), [x, y], HASWELL).losses


def sparse_operands():
    matrix = scipy.sparse.random(2000, 2000, 0.01, "csr", "float32", np.random.default_rng(0))
    return matrix, *[np.ones((2000, 64), "float32")] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(512, 512)] * 2),
        ("conv2d", [(2, 64, 56, 56), (64, 64, 3, 3)]),
        ("softmax", [(1024, 1024)]),
        ("layer_norm", [(1024, 1024)]),
        ("spmm", 2),
        ("sddmm", 3),
    ],
)
def test_the_operators_need_no_advice(name, shapes):
    is_sparse = isinstance(shapes, int)
    given = sparse_operands()[:shapes] if is_sparse else [np.ones(e, "float32") for e in shapes]
    program = getattr(ops, name).program(*given, target=HASWELL)
    explanation = explain(program.schedule, program.args, HASWELL)
    assert [each for each in explanation.losses if each.kind in ADVISED] == []
