"""Products in low precision give NumPy's results, with the target's dot-product instructions."""

import ml_dtypes
import numpy as np
import pytest
from support.common import check, run, whole

import treadle
from autoscheduler.formulas import numpy_conv
from treadle import oplib, te
from treadle.errors import ScheduleError
from treadle.target.cpu import IS_X86

pytestmark = pytest.mark.slow


def product(a_shape, b_shape, dtypes, wide="int32"):
    a, b = (te.placeholder(*each) for each in zip((a_shape, b_shape), dtypes, strict=True))
    return [a, b, a.astype(wide) @ b.astype(wide)]


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "dtypes"),
    [
        ((67, 301), (301, 277), ("int8", "int8")),
        ((37, 64), (64, 50), ("uint8", "int8")),
        ((33, 1021), (1021,), ("int8", "uint8")),
        ((19, 77), (77, 45), ("int16", "int16")),
    ],
)
def test_integer_products_are_exact(a_shape, b_shape, dtypes, rng):
    a, b = (
        rng.choice([np.iinfo(e).min, np.iinfo(e).max, 0, 3, 101], shape).astype(e)
        for shape, e in zip((a_shape, b_shape), dtypes, strict=True)
    )
    s, args = treadle.autoschedule(product(a_shape, b_shape, dtypes))
    check(s, args, [a, b], (a.astype("int64") @ b).astype("int32"))


def test_a_symbolic_depth_may_be_odd_or_zero(rng):
    n = te.size_var("n")
    kernel = treadle.build(*treadle.autoschedule(product((20, n), (n, 40), ["int8"] * 2)))
    for depth in 0, 1, 2, 77:
        a, b = whole(rng, 20, depth, dtype="int8"), whole(rng, depth, 40, dtype="int8")
        expected = a.astype("int32") @ b
        np.testing.assert_array_equal(run(kernel, [a, b], expected), expected)


@pytest.mark.skipif(not IS_X86, reason="these are x86's instructions")
@pytest.mark.parametrize(
    ("cpu", "dtype", "instruction"),
    [
        ("haswell", "int8", "vpmaddwd"),
        ("cascadelake", "int8", "vpdpwssd"),
        ("alderlake", "int8", "vpdpwssd"),
        ("znver4", "bfloat16", "vdpbf16ps"),
    ],
)
def test_the_targets_instruction_is_used(cpu, dtype, instruction, rng):
    wide, target = "int32" if dtype == "int8" else "float32", f"llvm -mcpu={cpu}"
    s, args = treadle.autoschedule(product((48, 71), (71, 128), [dtype] * 2, wide), target)
    assert instruction in treadle.build(s, args, target).get_source("asm")
    # The same schedule runs here, with whatever instructions this machine has.
    kind = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    a, b = whole(rng, 48, 71, dtype=kind), whole(rng, 71, 128, dtype=kind)
    check(s, args, [a, b], a.astype(wide) @ b.astype(wide))


@pytest.mark.parametrize(("rows", "bits", "word"), [(1, 4, 8), (3, 4, 32), (40, 4, 8), (1, 2, 8)])
def test_packed_weights_with_a_scale_for_each_group(rows, bits, word, rng):
    count, depth, group = word // bits, 224, 32

    @treadle.jit
    def linear(x, w, scales):
        def weight(n, k):
            level = w[n, k // count].astype("int32") >> k % count * bits & (1 << bits) - 1
            return (level - (1 << bits - 1)).astype("float32") * scales[n, k // group]

        k = te.reduce_axis((0, depth))
        return te.compute((rows, w.shape[0]), lambda i, n: te.sum(x[i, k] * weight(n, k), axis=k))

    levels, x = rng.integers(0, 1 << bits, (53, depth)), whole(rng, rows, depth)
    packed = (levels.reshape(53, -1, count) << np.arange(count) * bits).sum(2).astype(f"uint{word}")
    scales = whole(rng, 53, depth // group)
    expected = x @ ((levels - (1 << bits - 1)) * scales.repeat(group, 1)).T
    np.testing.assert_array_equal(linear(x, packed, scales), expected)
    assert "group_terms" in linear.schedule(x, packed, scales)


@pytest.mark.parametrize("target", ["llvm", "cuda"])
def test_grouped_terms_keep_an_init_and_an_offset(target, rng):
    a, k = te.placeholder((5, 30), "int8"), te.reduce_axis((3, 30))
    y = te.compute((5,), lambda i: te.sum(a[i, k].astype("int32") * 3, axis=k, init=i))
    s, values = te.create_schedule(y.op), whole(rng, 5, 30, dtype="int8")
    s.group_terms(y, k, 2)
    if target == "cuda":
        s[y].bind(y.op.axis[0], te.thread_axis("threadIdx.x"))
        assert "dot(" not in treadle.build(s, [a, y], target).imported_modules[0].get_source()
    else:
        check(s, [a, y], [values], (3 * values[:, 3:].sum(1) + np.arange(5)).astype("int32"))


def test_only_a_sum_is_grouped():
    y = te.max(te.placeholder((5, 30)), axis=1)
    with pytest.raises(ScheduleError, match=r"needs a te\.sum"):
        te.create_schedule(y.op).group_terms(y, y.op.reduce_axis[0], 2)


def test_a_padded_convolution_with_a_zero_point_is_paired(rng):
    function = treadle.jit(
        lambda x, zero, w: oplib.conv2d(
            x.astype("int32") - zero.astype("int32"), w.astype("int32"), padding=1
        )
    )
    x, zero, w = (whole(rng, *e, dtype="int8") for e in [(1, 16, 9, 9), (1,), (24, 16, 3, 3)])
    assert "group_terms" in function.schedule(x, zero, w)
    np.testing.assert_array_equal(function(x, zero, w), numpy_conv(x.astype("int32") - zero, w))
