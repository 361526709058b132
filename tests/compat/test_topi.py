"""topi's operators at NaN, infinities, narrow integers and symbolic sizes, and what they refuse."""

import numpy as np
import pytest

import treadle
from treadle import te
from treadle.compat.topi import (
    convolutions,
    elementwise,
    images,
    indexing,
    layouts,
    nn,
    reductions,
    windows,
)

INF, NAN = np.inf, np.nan


def declared(arrays):
    """A placeholder for each array."""
    return [te.placeholder(a.shape, str(a.dtype), name=f"in{at}") for at, a in enumerate(arrays)]


def call(schedule, inputs, out, arrays, shape=None):
    """Build for the CPU, run, and return the one output."""
    shape = [int(size) for size in out.shape] if shape is None else shape
    result = np.full(shape, 91).astype(str(out.dtype))
    treadle.build(schedule, [*inputs, out])(*arrays, result)
    return result


def run(operator, *arrays):
    """The unscheduled result of a function of whole tensors."""
    inputs = declared(arrays)
    out = operator(*inputs)
    return call(te.create_schedule(out.op), inputs, out, arrays)


def test_argmax_points_at_the_first_nan():
    """As `max` gives NaN, `argmax` gives its place, wherever in the row that is."""
    x = np.float32([[NAN, 3, 8, 1], [3, NAN, 8, 1], [3, 8, 1, NAN], [3, 8, 1, 0]])
    np.testing.assert_array_equal(run(lambda a: reductions.argmax(a, axis=1), x), x.argmax(axis=1))


def test_argmax_of_more_than_2_31_elements():
    """A flat position beyond int32 is refused."""
    with pytest.raises(treadle.TreadleError, match="int32"):
        reductions.argmax(te.placeholder((2**16, 2**15 + 1), "uint8"))


def test_argmax_of_an_empty_axis_is_refused():
    """There is no such position, as NumPy and PyTorch say. -1 would pass for the last one."""
    with pytest.raises(treadle.TreadleError):
        run(lambda a: reductions.argmax(a, axis=1), np.zeros((3, 0), "float32"))


def test_max_pool_padding_never_wins():
    """A masked image stays at minus infinity at its border as well as inside."""
    x = np.full((1, 1, 4, 4), -INF, "float32")
    result = run(lambda a: windows.pool2d(a, (3, 3), (1, 1), (1, 1), (1,) * 4, "max"), x)
    np.testing.assert_array_equal(result, x)


def test_average_pool_of_bytes_does_not_wrap():
    """The mean of bright pixels fits a byte, though their total does not."""
    x = np.full((1, 1, 4, 4), 200, "uint8")
    result = run(lambda a: windows.pool2d(a, (2, 2), (2, 2), (1, 1), (0,) * 4, "avg"), x)
    np.testing.assert_array_equal(result, np.full((1, 1, 2, 2), 200))


def test_float_floor_divide_just_below_a_whole_quotient():
    """A quotient that only rounds up to a whole number still floors to the one below."""
    a, b = np.float64([2, 0.9, 7, 9]), np.float64([0.2, 0.3, 0.1, 2])
    np.testing.assert_array_equal(run(elementwise.floor_divide, a, b), a // b)


def test_float_floor_mod_lies_between_zero_and_the_divisor():
    """The remainder is exact for a large quotient, and is the dividend for an infinite divisor."""
    a, b = np.float32([1e10, 3, 2.5, -7]), np.float32([7, 0.1, INF, 2])
    np.testing.assert_allclose(run(elementwise.floor_mod, a, b), a % b, rtol=1e-6)


def test_integer_floor_mod_by_zero_is_zero():
    """`topi.floor_mod` agrees with `%` and with NumPy where the divisor is zero."""
    a, b = np.int32([17, -5, 9]), np.int32([0, 0, 4])
    operator = run(lambda p, q: te.compute((3,), lambda i: p[i] % q[i]), a, b)
    np.testing.assert_array_equal(operator, [0, 0, 1])
    np.testing.assert_array_equal(run(elementwise.floor_mod, a, b), operator)


def test_logical_operators_on_integers_are_not_bitwise():
    """2 and 1 are both true, though they share no bit."""
    a, b = np.int32([2, 0, 4, 3]), np.int32([1, 5, 8, 0])
    np.testing.assert_array_equal(run(elementwise.logical_and, a, b), np.logical_and(a, b))


def test_zero_stride_is_refused():
    """`topi.nn.conv2d` refuses a stride of zero, as `ops.conv2d` and PyTorch do."""
    x, weight = np.ones((1, 1, 6, 6), "float32"), np.ones((2, 1, 3, 3), "float32")
    with pytest.raises(treadle.TreadleError):
        run(lambda a, w: convolutions.conv2d(a, w, 0, 0, 1), x, weight)


def test_symbolic_reshape_drops_no_elements():
    """Eleven elements do not make rows of four, and the call says so."""
    data = te.placeholder((te.var("n"),), name="data")
    out = layouts.reshape(data, (-1, 4))
    s, x = te.create_schedule(out.op), np.arange(12, dtype="float32")
    np.testing.assert_array_equal(call(s, [data], out, [x], (3, 4)), x.reshape(3, 4))
    with pytest.raises(treadle.TreadleError):
        call(s, [data], out, [x[:11]], (2, 4))


def test_split_along_a_symbolic_axis():
    """A vector of any even length splits in two."""
    data = te.placeholder((te.var("n"),), name="data")
    out, x = layouts.split(data, 2)[1], np.arange(10, dtype="float32")
    result = call(te.create_schedule(out.op), [data], out, [x], (5,))
    np.testing.assert_array_equal(result, np.split(x, 2)[1])


def test_broadcast_of_a_symbolic_size_with_a_fixed_one(rng):
    """A tensor of n rows adds to one of four rows, when n is four at the call."""
    left, right = (
        te.placeholder((te.var("n"), 3), name="left"),
        te.placeholder((4, 3), name="right"),
    )
    out, (a, b) = elementwise.add(left, right), rng.random((2, 4, 3), "float32")
    result = call(te.create_schedule(out.op), [left, right], out, [a, b], (4, 3))
    np.testing.assert_array_equal(result, a + b)
    for rows in (3, 5):
        with pytest.raises(treadle.TreadleError):
            call(
                te.create_schedule(out.op), [left, right], out, [np.resize(a, (rows, 3)), b], (4, 3)
            )


def test_batch_matmul_shares_a_batch_of_one(rng):
    """One matrix of weights serves every item of the batch."""
    a, b = rng.integers(-9, 9, (3, 2, 4)), rng.integers(-9, 9, (1, 5, 4))
    np.testing.assert_array_equal(run(nn.batch_matmul, a, b), a @ b.swapaxes(1, 2))


def test_batch_matmul_takes_its_later_options(rng):
    """`transpose_b=False` gives the plain product."""
    a, b = rng.integers(-9, 9, (2, 3, 4)), rng.integers(-9, 9, (2, 4, 5))
    result = run(lambda p, q: nn.batch_matmul(p, q, transpose_b=False), a, b)
    np.testing.assert_array_equal(result, a @ b)


@pytest.mark.parametrize(
    ("operator", "answer"),
    [
        (lambda a: reductions.argmax(a, 1, False, True), lambda x: 3 - x[:, ::-1].argmax(1)),
        (lambda a: reductions.any(a, 0), lambda x: x.any(0)),
        (lambda a: reductions.all(a, 1, True), lambda x: x.all(1, keepdims=True)),
        (lambda a: layouts.stack([a, layouts.flip(a)], 1), lambda x: np.stack([x, x[::-1]], 1)),
        (lambda a: indexing.take(a, a, 1, "wrap"), lambda x: x.take(x, 1, mode="wrap")),
        (lambda a: nn.matmul(a, a, transpose_a=True), lambda x: x.T @ x),
        (lambda a: nn.dense(a, a, out_dtype="int32"), lambda x: np.int32(x) @ x.T),
        (lambda a: elementwise.clip(a, -1000, 3), lambda x: x.clip(None, 3)),
        (elementwise.sign, np.sign),
    ],
)
def test_operators_on_bytes(operator, answer):
    x = np.int8([[0, 100, 100, -7], [5, 5, -128, 2], [0, 1, 2, 3]])
    np.testing.assert_array_equal(run(operator, x), answer(x))


def test_stages_have_the_names_of_tvm():
    image = te.placeholder((1, 1, 6, 6), name="image")
    depthwise = convolutions.depthwise_conv2d_nchw(image, te.placeholder((1, 2, 3, 3)), 1, 0)
    assert [each.name for each in depthwise.op.reduce_axis] == ["di", "dj"]
    out = nn.softmax(windows.pool(depthwise, (2, 2), (2, 2), (1, 1, 1, 1), "avg"))
    stages = [e.op.name for e in te.create_schedule(out.op).stages if e.op.input_tensors]
    assert " ".join(stages) == (
        "PaddedInput DepthwiseConv2d pad_temp pool_sum pool_avg T_softmax_maxelem T_softmax_exp "
        "T_softmax_expsum T_softmax_norm"
    )
    assert image.name == "image"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("reshape(X, (1, 32))", "cannot reshape X"),
        ("expand_like(V, X, [0, 1])", "takes 4 dimensions"),
        ("repeat(X, -1, 0)", "at least 0"),
        ("strided_slice(V, [0], [3], [0])", "step of a slice"),
        ("strided_slice(V, [0, 0], [3, 3])", "more bounds than axes"),
        ("strided_set(V, X, I, I)", "more bounds than V"),
        ("gather_nd(V, I)", "coordinates of V"),
        ("one_hot(I, 300, 0, 4, -1, 'uint8')", "does not fit uint8"),
        ("adv_index(V, [I, I])", "at least 2 dimensions"),
        ("sequence_mask(X, I)", "lengths of sequence_mask"),
        ("reverse_sequence(X, I, 0, 0)", "different axes"),
        ("sparse_to_dense(I, [4, 4], V)", "indices of 2 dimensions"),
        ("matrix_set_diag(X, V, 6)", "names no diagonals"),
        ("layout_transform(X, 'NCHW', 'NCHW0c')", "cannot read the layout"),
        ("layout_transform(X, 'NCHW', 'NCDW')", "different axes"),
        ("layout_transform(X, 'NCH4c', 'NCH')", "does not have the blocks"),
        ("sliding_window(V, 0, [6], [1])", "spans 6 elements"),
        ("shape(topi.tile(V, 30), 'int8')", "does not fit int8"),
        ("collapse_sum(X, [5])", "does not broadcast"),
        ("fixed_point_multiply(I, 1, 40)", "shift of"),
        ("nn.pool2d(X, (2, 2), (0, 1), (1, 1), (0,) * 4, 'max')", "stride of"),
        ("nn.pool1d(X, (2,), (1,), (0, 0), 'max')", "takes 3 dimensions"),
        ("nn.global_pool(X, 'max', 'NHW2h')", "whole axes HW"),
        ("nn.adaptive_pool(X, 2, 'sum')", "pool_type"),
        ("nn.pool_grad(X, X, (2, 2), (2, 2), 0, 'max')", "grads of"),
        ("nn.upsampling(X, 0, 2)", "positive number"),
        ("nn.upsampling(X, 2, 2, method='area')", "method"),
        ("nn.lrn(X, 0)", "size of"),
        ("nn.space_to_depth(X, 4)", "cannot divide axis 2"),
        ("nn.conv2d(X, X, 1, 0, 1, 'NCHW', 'OIHH')", "letters of OIHW"),
        ("nn.group_conv2d_nchw(X, X, 1, 0, 1, 0)", "groups of"),
        ("nn.conv2d_transpose_nchw(X, X, 1, 6, None)", "leaves no output"),
        ("nn.matmul(X, V)", "at least 2 dimensions"),
        ("generic.schedule_injective([])", "takes a tensor or a list"),
        ("testing.dispatch('llvm', {'gpu': 0})", "no entry for llvm"),
    ],
)
def test_bad_input_is_refused(tvm, mistake, words):
    shapes = {"X": ((2, 2, 6, 6), "float32"), "V": ((5,), "float32"), "I": ((3,), "int32")}
    tensors = {name: te.placeholder(*each, name) for name, each in shapes.items()}
    with pytest.raises(treadle.TreadleError, match=words):
        eval(f"topi.{mistake}", {"topi": tvm.topi, **tensors})


def test_a_slice_from_data_refuses_a_result_that_is_too_large():
    x, ends = np.arange(6, dtype="float32"), [np.int32([1]), np.int32([4])]
    inputs = declared([x, *ends])
    out = indexing.strided_slice(*inputs)
    assert call(te.create_schedule(out.op), inputs, out, [x, *ends], [3]).tolist() == [1, 2, 3]
    with pytest.raises(treadle.TreadleError):
        call(te.create_schedule(out.op), inputs, out, [x, *ends], [4])


@pytest.mark.parametrize(
    ("operator", "answer"),
    [
        (elementwise.add, np.add),
        (lambda a, b: layouts.concatenate([a, b], 1), lambda a, b: np.concatenate([a, b], 1)),
        (nn.batch_matmul, lambda a, b: a @ b.swapaxes(1, 2)),
    ],
)
def test_sizes_of_different_names_must_agree_at_the_call(operator, answer, rng):
    inputs = [te.placeholder((te.var("n"), 2, size), "int64") for size in (te.var("k"), 3)]
    out, (a, b) = operator(*inputs), rng.integers(-9, 9, (2, 4, 2, 3))
    s, expected = te.create_schedule(out.op), answer(a, b)
    np.testing.assert_array_equal(call(s, inputs, out, [a, b], expected.shape), expected)
    with pytest.raises(treadle.TreadleError):
        call(s, inputs, out, [a, np.concatenate([b, b])], expected.shape)


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("take(X, I, 1, 'wrap')", (1, 3, 6, 6)),
        ("where(I, P((3, 2)), P((3, 2)))", (3, 2)),
        ("ndarray_size(X)", ()),
        (
            "nn.pool(X, kernel=[2, 2], stride=[2, 2], padding=[1] * 4, pool_type='avg')",
            (1, 4, 4, 4),
        ),
        ("nn.pool2d(X, [2, 2], [3, 3], [1, 1], [1] * 4, pool_type='max')", (1, 4, 3, 3)),
        ("nn.pool2d(X, [2, 2], [4, 4], [1, 1], [1] * 4, 'max', True)", (1, 4, 3, 3)),
        ("nn.pool3d(P((1, 2, 4, 4, 4)), [2] * 3, [2] * 3, [0] * 6, 'max')", (1, 2, 2, 2, 2)),
        ("nn.global_pool(X, 'avg', 'NHWC')", (1, 1, 1, 6)),
        ("nn.adaptive_pool(X[0], (2,), 'max', 'NCW')", (4, 6, 2)),
        ("nn.upsampling(X, scale=2)", (1, 4, 12, 12)),
        ("nn.upsampling(X, 1.75, 0.6)", (1, 4, 11, 4)),
        ("nn.upsampling(P((1, 1, 2, 2, 4)), 2, 3, 'NCHWc')", (1, 1, 4, 6, 4)),
        ("nn.upsampling3d(X[None], 1, 2, 2, method='trilinear')", (1, 1, 4, 12, 12)),
        ("image.resize(X, (5, 9), align_corners=True)", (1, 4, 5, 9)),
        ("nn.conv1d(X[0], P((2, 6, 3)), 1, 'SAME', 1, 'NCW', 'float32')", (4, 2, 6)),
        ("nn.conv1d(X[0], P((2, 3, 3)), 1, 0, 1, 2, 'NCW', '', 'float32')", (4, 2, 4)),
        ("nn.depthwise_conv2d_nhwc(X, P((3, 3, 2, 6)), 1, 0, 1, 'HWIO')", (1, 2, 4, 12)),
        ("nn.scale_shift_nchw(X, P((4,)), P((4,)))", (1, 4, 6, 6)),
        ("utils.const_matrix(np.eye(2, 3))", (2, 3)),
    ],
)
def test_each_spelling_gives_the_shape_of_tvm(tvm, call, shape):
    names = {"X": te.placeholder((1, 4, 6, 6)), "I": te.placeholder((3,), "int32"), "np": np}
    assert eval(f"topi.{call}", {"topi": tvm.topi, "P": te.placeholder, **names}).shape == shape


def test_global_pool_has_the_tags_that_schedules_look_for():
    image = te.placeholder((1, 2, 4, 4))
    assert windows.global_pool(image, "max").op.tag == "adaptive_pool_max"
    assert windows.global_pool(image, "avg").op.input_tensors[0].op.tag == "adaptive_pool_sum"


def test_float_bounds_leave_large_integers_exact():
    x = np.int32([2**24 + 1, -(2**31), 2**31 - 1])
    found = run(lambda a: elementwise.clip(a, -INF, 2e9), x)
    np.testing.assert_array_equal(found, x.clip(None, 2 * 10**9))


@pytest.mark.parametrize("index", [-1, 6])
def test_an_index_outside_the_shape_is_not_unravelled(index):
    with pytest.raises(treadle.TreadleError):
        run(indexing.unravel_index, np.int32([0, index]), np.int32([2, 3]))


@pytest.mark.parametrize("width", [5000, te.var("n")])
def test_a_scale_of_many_digits_does_not_overflow_a_wide_image(width):
    image, x = te.placeholder((1, 1, 1, width)), np.arange(5000, dtype="float32")
    out = images.upsampling(image, 1, 1.9545454978, method="bilinear")
    found = call(te.create_schedule(out.op), [image], out, [x[None, None, None]], (1, 1, 1, 9773))
    np.testing.assert_allclose(found.ravel(), np.interp(np.arange(9773) * 5000 / 9773, x, x), 1e-6)


def test_rectifiers_keep_every_digit_of_an_integer():
    x, slopes = np.int64([[2**60 + 1, -(2**55) - 1], [-7, 2**31 - 1]]), np.int64([2, 3])
    np.testing.assert_array_equal(run(nn.prelu, x, slopes), np.where(x > 0, x, x * slopes))
    x = np.int32([2**24 + 1, -(2**25) - 2, -7])
    expected = np.where(x > 0, x, (x * 0.5).astype("int32"))
    np.testing.assert_array_equal(run(lambda a: nn.leaky_relu(a, 0.5), x), expected)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_ceil_log2_is_exact(dtype):
    most = int(np.iinfo(dtype).max)
    values = [e for at in range(1, 65) for e in (2**at - 1, 2**at, 2**at + 1) if e <= most]
    found = run(elementwise.ceil_log2, np.array(values, dtype))
    assert found.tolist() == [(each - 1).bit_length() for each in values]


def test_the_old_upsampling_aligns_corners():
    found = run(
        lambda a: images.upsampling(a, 2, "NCHW", "BILINEAR", True), np.float32([[[[0, 3]]]])
    )
    np.testing.assert_allclose(found[0, 0], [[0, 1, 2, 3]] * 2, rtol=1e-6)


def test_axes_and_widths_may_be_arrays(rng):
    x, order = rng.random((2, 3), "float32"), np.array([1, 0])
    np.testing.assert_array_equal(run(lambda a: layouts.transpose(a, order), x), x.T)
    np.testing.assert_array_equal(
        run(lambda a: nn.pad(a, order, order), x), np.pad(x, [(1, 1), (0, 0)])
    )


@pytest.mark.parametrize(
    ("rest", "options"),
    [
        (("NCHW",), {"count_include_pad": False}),
        ((False,), {"layout": "NCHW"}),
        ((False, "NCHW"), {}),
    ],
)
def test_pool_grad_takes_either_order(rest, options):
    def gradient(head, a):
        return windows.pool_grad(head, a, (2, 2), (2, 2), (1,) * 4, "avg", False, *rest, **options)

    # Each window holds one element that is not padding.
    head = np.float32([[[[1, 2], [3, 4]]]])
    np.testing.assert_array_equal(run(gradient, head, head), head)


def test_ceil_log2_and_the_rectifiers_take_booleans():
    x = np.array([[True, False]])
    assert not run(elementwise.ceil_log2, x)[0, 0]
    np.testing.assert_array_equal(run(lambda a: nn.leaky_relu(a, 0.5), x), x)
    np.testing.assert_array_equal(run(nn.prelu, x, np.int32([2, 3])), x)
