"""`te.gradient` against PyTorch's autograd, on the cases that are hard to get right or cheap."""

import functools
import itertools
import math

import numpy as np
import pytest
from support.common import run

import treadle
from treadle import oplib, te
from treadle.errors import ExpressionError
from treadle.tensor.operation import producers_first
from treadle.tensor.scatter import as_scatter

torch = pytest.importorskip("torch")
F = torch.nn.functional
CASES = {}
STARTS, COLUMNS = np.array([0, 2, 2, 5, 6], "int32"), np.array([1, 4, 0, 1, 1, 3], "int32")
ROWS = np.repeat(np.arange(4), np.diff(STARTS))
product = te.comm_reducer(lambda a, b: a * b, lambda dtype: te.const(1, dtype), "product")


def case(name, formula, twin, *inputs):
    """An input is a shape or an array. A twin of None is the formula itself."""
    CASES[name] = formula, twin or formula, inputs


def over(extent, start=0):
    return te.reduce_axis((start, extent))


def each_of(shape, element):
    return lambda *given: te.compute(shape(*given), lambda *at: element(*given, *at))


def same(x, *_):
    return x.shape


def windows(stride, dilation, taps=3):
    def formula(x, w):
        k, count = over(taps), (x.shape[0] - dilation * (taps - 1) - 1) // stride + 1
        return te.compute((count,), lambda i: te.sum(x[i * stride + k * dilation] * w[k], axis=k))

    def twin(x, w):
        return F.conv1d(x[None, None], w[None, None], stride=stride, dilation=dilation)[0, 0]

    case(f"window {taps}/{stride}/{dilation}", formula, twin, (23,), (taps,))


def by_row(reducer, term):
    def formula(starts, columns, values, x):
        def element(i, j):
            k = over(starts[i + 1], starts[i])
            return reducer(term(values[k], x[columns[k], j]), axis=k)

        return te.compute((starts.shape[0] - 1, x.shape[1]), element)

    return formula


def rows_reduced(how, start):
    def twin(_, columns, values, x):
        terms, out = values[:, None] * x[columns], torch.full((4, 3), start, dtype=x.dtype)
        return out.scatter_reduce(0, torch.tensor(ROWS)[:, None].expand(6, 3), terms, how)

    return twin


def nested_in_rows(outer, inner):
    """The inner reduction becomes a ragged stage."""

    def formula(starts, columns, x):
        def element(i):
            k, j = over(starts[i + 1], starts[i]), over(x.shape[1])
            score = inner(x[i, j] * x[columns[k], j], axis=j)
            return outer(te.sin(score), axis=k, init=x[i, 0])

        return te.compute((starts.shape[0] - 1,), element)

    def twin(_, columns, x):
        how = {te.sum: "sum", te.max: "amax", product: "prod"}
        scores = getattr(x[ROWS] * x[columns], how[inner])(1).sin()
        rows = (torch.cat([x[i, :1], scores[STARTS[i] : STARTS[i + 1]]]) for i in range(4))
        return torch.stack([getattr(each, how[outer])() for each in rows])

    return formula, twin, STARTS, COLUMNS, (5, 3)


def recurrent(x, w, first):
    state, k = te.placeholder(x.shape, x.dtype), over(w.shape[0])
    mixed = te.compute(x.shape, lambda t, j: te.sum(state[t - 1, k] * w[k, j], axis=k))
    return te.scan(first, te.compute(x.shape, lambda t, j: te.tanh(mixed[t, j] + x[t, j])), state)


def recurrent_twin(x, w, first):
    rows = [first[0]]
    for row in x[1:]:
        rows.append(torch.tanh(rows[-1] @ w + row))
    return torch.stack(rows)


def softmax_in_a_step(x):
    state, first = te.placeholder(x.shape, x.dtype), x[:1]
    weights = oplib.softmax(state)
    return te.scan(first, te.compute(x.shape, lambda t, j: weights[t - 1, j] * x[t, j]), state)


def softmax_in_a_step_twin(x):
    return torch.stack([*itertools.accumulate(x, lambda last, row: last.softmax(0) * row)])


def unread_state(x):
    a, b = (te.placeholder(x.shape, x.dtype) for _ in "ab")
    steps = [te.compute(x.shape, lambda t: b[t - 1] * x[t]) for _ in "ab"]
    return te.scan([x[:1], x[:1]], steps, [a, b])[0]


def trapezium(x):
    def element(i):
        j, k = over(te.min(i + 2, 3), te.max(i - 1, 0)), over(3, i)
        return te.sum(x[(k + 2 * i - 1) % x.shape[0]], axis=[j, k])

    return te.compute((3,), element)


def trapezium_twin(x):
    return torch.stack([x[[0, 1, -1]].sum() * 2, (x[2] + x[3]) * 3, x[5] * 2])


def two_states(x):
    a, b = (te.placeholder(x.shape, x.dtype) for _ in "ab")
    starts = [te.compute((2,), lambda t: x[t]), te.compute((2,), lambda t: x[t] * x[t])]
    steps = te.compute(x.shape, lambda t: (te.sin(b[t - 2]) * x[t], a[t - 1] * b[t - 1] + x[t]))
    return te.scan(starts, list(steps), [a, b])[1]


def two_states_twin(x):
    a, b = list(x[:2]), list(x[:2] ** 2)
    for t in range(2, len(x)):
        a.append(b[t - 2].sin() * x[t])
        b.append(a[t - 1] * b[t - 1] + x[t])
    return torch.stack(b)


def online_logsumexp(x):
    def combine(a, b):
        top = te.max(a[0], b[0])
        return top, a[1] * te.exp(a[0] - top) + b[1] * te.exp(b[0] - top)

    reducer = te.comm_reducer(combine, lambda t, _: (te.min_value(t), te.const(0, t)))
    k = over(x.shape[1])
    top, total = te.compute(x.shape[:1], lambda i: reducer((x[i, k], te.const(1, x.dtype)), axis=k))
    return top + te.log(total)


def masked_softmax(x):
    scores = te.compute(x.shape, lambda i, j: te.if_then_else(j <= i, x[i, j], -math.inf))
    power = te.exp(scores - te.max(scores, axis=1, keepdims=True))
    return power / te.sum(power, axis=1, keepdims=True)


def loose(x):
    steps = te.compute(x.shape, lambda i: x[i + 1] * x[i - 1])
    return te.exp(steps)[1:-1]


def clamped(x, w):
    r, s, (h, n) = over(3), over(3), x.shape

    def element(i, j):
        at = te.min(te.max(i + r - 1, 0), h - 1), te.min(te.max(j + s - 1, 0), n - 1)
        return te.sum(x[at] * w[r, s], axis=[r, s])

    return te.compute(x.shape, element)


def reduced(reducer, **options):
    def formula(x):
        k = over(x.shape[1])
        more = {name: make(x, k) for name, make in options.items()}
        return te.compute(x.shape[:1], lambda i: reducer(x[i, k], axis=k, **more))

    return formula


def triangle(reducer):
    def element(x, i):
        k = over(i + 1)
        return reducer(x[i - k], axis=k)

    return each_of(same, element)


TIES = np.array([[1.0, 3, 3, 0], [2, 2, 2, 2], [0, -1, 5, 4]])
ZEROS = np.array([[2.0, 0, 3, 4], [0, 5, 0, 1], [1, 2, 3, 4]])
PICKS = np.array([3, 0, 3, 1, 3])
for geometry in (2, 1), (2, 2), (3, 2), (2, 3, 4), (4, 6):
    windows(*geometry)
case("arithmetic", lambda a, b: (a * b - a / b + -a) ** 3 + abs(b), None, (4, 5), (4, 5))
case("broadcast", lambda a, b, c: a[:, None] * b + c, None, (4,), (5,), ())
case("product", lambda a, b: a @ b.T, None, (2, 4, 5), (3, 5))
case("slices", lambda x: x[1:, ::2] * x[:-1, 1::2], None, (4, 6))
case("reversed", lambda x: x[::-1] * x, lambda x: x.flip(0) * x, (5,))
case("diagonal", lambda x: te.einsum("ii->i", x * x), lambda x: x.diagonal() ** 2, (4, 4))
case(
    "trace",
    lambda x, y: te.einsum("ii,ij->", x, y),
    lambda x, y: x.diag() @ y.sum(1),
    (4, 4),
    (4, 3),
)
case(
    "reshape",
    lambda x: oplib.reshape(x * x, (4, -1, 3)),
    lambda x: (x * x).reshape(4, -1, 3),
    (6, 10),
)
case(
    "roll",
    each_of(same, lambda x, i: x[(i + 2) % x.shape[0]] * x[i]),
    lambda x: x.roll(-2) * x,
    (7,),
)
case(
    "repeat",
    each_of(lambda x: (x.shape[0] * 3,), lambda x, i: x[i // 3]),
    lambda x: x.repeat_interleave(3),
    (4,),
)
case("squares", each_of(lambda x: (3,), lambda x, i: x[i * i]), lambda x: x[[0, 1, 4]], (6,))
case(
    "concatenate",
    lambda a, b: oplib.concatenate([a, b * b, a], 1),
    lambda a, b: torch.cat([a, b * b, a], 1),
    (2, 3),
    (2, 4),
)
case(
    "reflect",
    each_of(lambda x: (x.shape[0] + 2,), lambda x, i: x[te.abs(i - 2)]),
    lambda x: torch.cat([x[1:3].flip(0), x]),
    (5,),
)
case(
    "clamped",
    clamped,
    lambda x, w: F.conv2d(F.pad(x[None, None], [1] * 4, "replicate"), w[None, None])[0, 0],
    (5, 6),
    (3, 3),
)
case(
    "conv2d",
    lambda x, w: oplib.conv2d(x, w, None, 2, 1, groups=2),
    lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2),
    (2, 4, 7, 6),
    (6, 2, 3, 3),
)
case(
    "max_pool",
    lambda x: oplib.max_pool2d(x, 3, 2, 1),
    lambda x: F.max_pool2d(x, 3, 2, 1),
    (1, 2, 7, 8),
)
case(
    "layer_norm",
    lambda x, w: oplib.layer_norm(x, None, w),
    lambda x, w: F.layer_norm(x, [5], w),
    (3, 5),
    (5,),
)
case("ties", lambda x: te.max(x, axis=1) - te.min(x), lambda x: x.amax(1) - x.amin(), TIES)
case(
    "pairwise ties",
    lambda x: te.max(x, 2.0) + te.min(x, x.T[0][0]),
    lambda x: x.maximum(x.new_tensor(2)) + x.minimum(x[0, 0]),
    TIES,
)
case("relu at zero", oplib.relu, F.relu, ZEROS - 2)
case("abs at zero", abs, None, ZEROS)
case("zeros in a product", reduced(product), lambda x: x.prod(1), ZEROS)
case(
    "init and where",
    reduced(te.sum, init=lambda x, _: x[0, 0], where=lambda _, k: k % 2 > 0),
    lambda x: x[:, 1::2].sum(1) + x[0, 0],
    (3, 5),
)
case(
    "init of max",
    reduced(te.max, init=lambda x, _: x[0, 1]),
    lambda x: torch.cat([x, x[0, 1].expand(3, 1)], 1).amax(1),
    TIES,
)
case("running sum", triangle(te.sum), lambda x: x.cumsum(0), (6,))
case("running product", triangle(product), lambda x: x.cumprod(0), (6,))
case("tuple reducer", online_logsumexp, lambda x: x.logsumexp(1), (3, 5))
case(
    "untaken arm",
    each_of(same, lambda x, i, j: te.if_then_else(x[i, j] > 0, te.log(x[i, j]), x[i, j])),
    lambda x: torch.where(x > 0, x.clamp(1e-9).log(), x),
    ZEROS - 1,
)
case(
    "untaken stage",
    lambda x: te.if_then_else(x > 0, x * te.log(te.sqrt(x)), x),
    lambda x: torch.where(x > 0, x * x.clamp(1e-9).log() / 2, x),
    ZEROS - 1,
)
case(
    "masked softmax",
    masked_softmax,
    lambda x: x.masked_fill(x.new_ones(4, 4).triu(1) > 0, -math.inf).softmax(1),
    (4, 4),
)
case("valid only where read", loose, lambda x: (x[2:] * x[:-2]).exp(), (6,))
case("gather", lambda x, at: oplib.take(x, at, axis=0), lambda x, at: x[at], (4, 3), PICKS)
case(
    "pick",
    each_of(lambda _, at: at.shape, lambda x, at, i: x[i, at[i]]),
    lambda x, at: x[range(5), at],
    (5, 4),
    PICKS,
)
case(
    "scatter",
    lambda x, at: te.scatter((4, 3), x.shape, lambda e, j: ((at[e], j), x[e, j] ** 2)),
    lambda x, at: x.new_zeros(4, 3).index_add(0, at, x * x),
    (5, 3),
    PICKS,
)
case(
    "scatter max",
    lambda x, at: te.max(te.scatter((4,), x.shape, lambda e: (at[e], x[e]), te.max), -9.0),
    lambda x, at: x.new_full((4,), -9).scatter_reduce(0, at, x, "amax"),
    np.array([2.0, 1, 2, 5, 0]),
    PICKS,
)
case(
    "csr", by_row(te.sum, lambda a, b: a * b), rows_reduced("sum", 0), STARTS, COLUMNS, (6,), (5, 3)
)
case(
    "csr max",
    lambda *given: te.max(by_row(te.max, lambda a, b: a * b)(*given), -99.0),
    rows_reduced("amax", -99),
    STARTS,
    COLUMNS,
    (6,),
    (5, 3),
)
case(
    "csr product",
    by_row(product, lambda a, b: a * b),
    rows_reduced("prod", 1),
    STARTS,
    COLUMNS,
    (6,),
    (5, 3),
)
case("sum in a row's max", *nested_in_rows(te.max, te.sum))
case("sum in a row's product", *nested_in_rows(product, te.sum))
case(
    "scatter product",
    lambda x, at: te.scatter((4,), x.shape, lambda e: (at[e], x[e]), product),
    lambda x, at: torch.stack([x[at == each].prod() for each in range(4)]),
    np.array([2.0, 1, 0, 5, 3]),
    PICKS,
)
case("recurrent", recurrent, recurrent_twin, (5, 3), (3, 3), (1, 3))
case("softmax in a step", softmax_in_a_step, softmax_in_a_step_twin, (4, 3))
case("unread state", unread_state, lambda x: x.cumprod(0), (5,))
case("trapezium", trapezium, trapezium_twin, (7,))
case("two states", two_states, two_states_twin, (6,))
case("stopped", lambda x: x * te.stop_gradient(x * x), lambda x: x * (x * x).detach(), (4,))
case("power", te.power, torch.pow, ZEROS, TIES + 1)
case("fmod", te.fmod, torch.fmod, (5,), (5,))


def arrays_for(inputs, rng):
    return [rng.standard_normal(each) if isinstance(each, tuple) else each for each in inputs]


def computed(placeholders, results, arrays, expected, schedules=False):
    args = [*placeholders, *results]
    s = treadle.autoschedule(args)[0] if schedules else te.create_schedule([e.op for e in results])
    got = run(treadle.build(s, args), arrays, *expected)
    for ours, theirs in zip(got if len(expected) > 1 else [got], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-9, 1e-11, equal_nan=False)


def expected_gradients(twin, arrays, head, second=None):
    leaves = [torch.tensor(each, requires_grad=each.dtype.kind == "f") for each in arrays]
    wanted = [each for each in leaves if each.requires_grad]
    found = torch.autograd.grad(twin(*leaves), wanted, torch.tensor(head), create_graph=True)
    if second is not None:
        total = (found[0] * torch.tensor(second)).sum() + 0 * sum(each.sum() for each in wanted)
        found = torch.autograd.grad(total, wanted)
    return [each.detach().numpy() for each in found]


def declared(name, rng, is_symbolic=False):
    formula, twin, inputs = CASES[name]
    arrays, size = arrays_for(inputs, rng), functools.cache(lambda n: te.size_var(f"n{n}"))
    shapes = [[size(n) if is_symbolic and n > 4 else n for n in each.shape] for each in arrays]
    given = [te.placeholder(shape, e.dtype) for shape, e in zip(shapes, arrays, strict=True)]
    output = treadle.jit(formula)(*given)
    head = np.asarray(rng.standard_normal(twin(*map(torch.tensor, arrays)).shape))
    wanted = [each for each in given if each.dtype.is_float]
    return given, wanted, output, arrays, head, twin


QUICK = "broadcast", "reversed", "diagonal", "ties", "untaken arm", "gather", "scatter", "stopped"
# The fuzzer has far more cases of these two kinds.
SYMBOLIC = (
    "window 3/2/2",
    "clamped",
    "gather",
    "csr",
    "recurrent",
    "unread state",
    "trapezium",
)
TWICE = (
    "window 3/2/1",
    "ties",
    "zeros in a product",
    "untaken stage",
    "masked softmax",
    "scatter max",
    "csr",
    "csr max",
    "recurrent",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [e if e in QUICK else pytest.param(e, marks=pytest.mark.slow) for e in CASES]
)
def test_first_derivatives(name, rng):
    given, wanted, output, arrays, head, twin = declared(name, rng)
    found = te.gradient(output, wanted, tensor := te.placeholder(output.shape, "float64"))
    computed([*given, tensor], found, [*arrays, head], expected_gradients(twin, arrays, head))


@pytest.mark.slow
@pytest.mark.parametrize("name", SYMBOLIC)
def test_at_symbolic_sizes_under_the_scheduler(name, rng):
    given, wanted, output, arrays, head, twin = declared(name, rng, is_symbolic=True)
    found = te.gradient(output, wanted, tensor := te.placeholder(output.shape, "float64"))
    expected = expected_gradients(twin, arrays, head)
    computed([*given, tensor], found, [*arrays, head], expected, schedules=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", TWICE)
def test_second_derivatives(name, rng):
    given, wanted, output, arrays, head, twin = declared(name, rng)
    heads = [te.placeholder(each.shape, "float64") for each in (output, wanted[0])]
    second = np.asarray(rng.standard_normal([int(n) for n in wanted[0].shape]))
    found = te.gradient(te.gradient(output, wanted[0], heads[0])[0], wanted, heads[1])
    expected = expected_gradients(twin, arrays, head, second)
    computed([*given, *heads], found, [*arrays, head, second], expected)


NAMES = "exp log log2 log10 sqrt rsqrt sigmoid erf sin cos tan sinh cosh tanh asin acos atan asinh"


@pytest.mark.slow
def test_every_math_function(rng):
    names = [*NAMES.split(), "atanh", "acosh", "floor", "ceil", "trunc", "round"]
    x, data = te.placeholder((9,), "float64"), rng.uniform(0.1, 0.9, 9)
    shifts = [float(each == "acosh") for each in names]
    pairs = list(zip(names, shifts, strict=True))
    found = [te.gradient(te.sum(getattr(te, e)(x + by)), x)[0] for e, by in pairs]
    expected = [
        expected_gradients(getattr(torch, e), [data + by], np.ones(9))[0] for e, by in pairs
    ]
    computed([x], found, [data], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gather", "recurrent", "scatter", "init of max"])
def test_the_whole_jacobian_and_a_stack_of_heads(name, rng):
    given, wanted, output, arrays, head, twin = declared(name, rng)
    rest = [torch.tensor(each) for each in arrays[1:]]
    jacobian = torch.func.jacrev(lambda x: twin(x, *rest))(torch.tensor(arrays[0])).numpy()
    heads, tensor = rng.random((2, *head.shape)), te.placeholder((2, *output.shape), "float64")
    found = te.gradient(output, wanted[0]) + te.gradient(output, wanted[0], tensor)
    expected = [jacobian, np.tensordot(heads, jacobian, head.ndim)]
    computed([*given, tensor], found, [*arrays, heads], expected)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        (lambda x, w: oplib.conv2d(x, w, None, 3, 2, 2), [(1, 8, 90, 90), (8, 8, 5, 5)]),
        (lambda x: oplib.reshape(x, (35, -1, 6)), [(210, 100)]),
        (lambda x: oplib.max_pool2d(x, 3, 2, 1), [(1, 1, 200, 200)]),
        (clamped, [(200, 200), (3, 3)]),
    ],
)
def test_an_adjoint_is_a_gather_that_costs_about_what_the_formula_does(formula, shapes):
    def terms(tensor):
        stages = [op for op in producers_first([tensor.op]) if isinstance(op, te.ComputeOp)]
        assert not any(map(as_scatter, stages))
        ranges = [
            [*op.shape, *(e.extent for e in getattr(op.reduction, "ranges", ()))] for op in stages
        ]
        return sum(math.prod(map(int, each)) for each in ranges)

    inputs = [te.placeholder(each) for each in shapes]
    output = formula(*inputs)
    (found,) = te.gradient(output, inputs[0], te.placeholder(output.shape))
    assert terms(found) < 8 * terms(output)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_more_ties_than_the_dtype_can_count(dtype):
    x, head = te.placeholder((70000,), dtype), te.placeholder((), dtype)
    arrays = [np.ones(70000, dtype), np.array(35000, dtype)]
    expected = np.full(70000, float(arrays[1]) / 70000, dtype)
    computed([x, head], te.gradient(te.max(x), x, head), arrays, [expected])


def test_with_respect_to_an_intermediate_and_the_output(rng):
    x, head = (te.placeholder((4,), "float64") for _ in range(2))
    middle, (data, given) = te.sin(x), rng.random((2, 4))
    found = te.gradient(output := middle * middle * x, [output, middle, x], head)
    slope = 2 * np.sin(data) * data * given
    expected = [given, slope, slope * np.cos(data) + np.sin(data) ** 2 * given]
    computed([x, head], found, [data, given], expected)


def test_unused_and_integer_inputs_get_zeros():
    x, unused, count = te.placeholder((3,)), te.placeholder((2,)), te.placeholder((3,), "int32")
    found = te.gradient(te.sum(x * count), [unused, count, x])
    arrays = [np.ones(3, "float32"), np.ones(2, "float32"), np.arange(3, dtype="int32")]
    expected = [np.zeros(2, "float32"), np.zeros(3, "int32"), np.arange(3, dtype="float32")]
    computed([x, unused, count], found, arrays, expected)


def test_errors_name_their_cause():
    x = te.placeholder((3,), name="x")
    copy = te.extern((3,), [x], lambda a, b: treadle.tir.call_packed("f", *a, *b), name="foreign")
    with pytest.raises(ExpressionError, match="foreign is hand-written code"):
        te.gradient(copy * 2, x)
    odd = te.compute((3,), lambda i: treadle.tir.call_pure_extern("float32", "cbrtf", x[i]), "odd")
    with pytest.raises(ExpressionError, match=r"odd cannot be differentiated.*cbrtf"):
        te.gradient(odd, x)
    with pytest.raises(ExpressionError, match="does not end with that of x"):
        te.gradient(x, x, te.placeholder((3, 2)))
    with pytest.raises(ExpressionError, match="as its output"):
        te.gradient(x[0], x)
