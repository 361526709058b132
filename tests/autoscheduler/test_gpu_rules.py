"""The GPU's rules give NumPy's answers, and kernels in which the analysis finds no waste."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.common import poisoned, whole

import treadle
from autoscheduler.formulas import RULES, centred, numpy_centred, numpy_conv, stencils
from autoscheduler.random_attention import compare
from treadle import nd, oplib, te
from treadle.autoscheduler import plan_count
from treadle.codegen.nvrtc import compile_cuda

pytestmark = pytest.mark.slow

# The formula, NumPy's, the shapes, and words from the reason of the rule.
GPU_RULES = {
    "product": (*RULES["product"][:3], "contraction"),
    "epilogue": (lambda a, b: abs(a @ b.T) + 1, None, [(260, 72), (256, 72)], "contraction"),
    "long product": (lambda a, b: a.T @ b, None, [(2001, 37), (2001, 64)], "share each tile's"),
    "other semiring": (*RULES["other semiring"][:3], "contraction"),
    "convolution": (*RULES["convolution"][:2], [(2, 11, 13, 15), (40, 11, 3, 3)], "contraction"),
    "matrix times vector": (*RULES["matrix times vector"][:3], "adjacent terms"),
    "columns": (*RULES["columns"][:3], "neighbouring rows"),
    "few outputs": (te.sum, np.sum, [(100_003,)], "second kernel"),
    "rows": (centred, numpy_centred, [(121, 1021)], "for each row"),
    "stencils": (lambda u: stencils(abs(stencils(u))), None, [(70, 130)], "in shared memory"),
    "transpose": (*RULES["transpose"][:3], "in shared memory"),
    "pool": (
        lambda x: oplib.max_pool2d(x, 3, 2),
        lambda x: sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2].max((4, 5)),
        [(2, 19, 9, 131)],
        "in shared memory",
    ),
    "vectors": (lambda a, b: a * b, None, [(37, 64), (64,)], "vector of 4"),
}


def declared(name, symbolic=None):
    formula, _, shapes, _ = GPU_RULES[name]
    n = te.size_var("n")
    inputs = [te.placeholder([n if e == symbolic else e for e in shape]) for shape in shapes]
    return [*inputs, formula(*inputs)]


def computed(schedule, args, arrays, like, target="cuda"):
    device = treadle.opencl() if target == "opencl" else treadle.simulator()
    given = [nd.array(each, device) for each in (*arrays, poisoned(like))]
    treadle.build(schedule, args, target)(*given)
    return given[-1].numpy()


@pytest.mark.parametrize("target", ["cuda", "opencl"])
@pytest.mark.parametrize("name", GPU_RULES)
def test_the_answer_is_numpys(name, target, rng):
    """On OpenCL, the longest size is symbolic."""
    formula, twin, shapes, words = GPU_RULES[name]
    arrays, longest = [whole(rng, *each) for each in shapes], max(shapes[0])
    args = declared(name, longest if target == "opencl" else None)
    s, _ = treadle.autoschedule(args, target)
    assert target == "opencl" or words in str(s.reasons)
    expected = np.asarray((twin or formula)(*arrays))
    np.testing.assert_array_equal(computed(s, args, arrays, expected, target), expected)


@pytest.mark.parametrize("name", ["epilogue", "rows", "columns", "stencils", "transpose", "pool"])
def test_nothing_is_uncoalesced_in_conflict_or_spilled(name):
    s, args = treadle.autoschedule(declared(name), "cuda -arch=sm_90")
    kinds = {each.kind for each in treadle.explain(s, args, "cuda -arch=sm_90").losses}
    assert kinds.isdisjoint({"uncoalesced access", "bank conflict"})
    source = treadle.build(s, args, "cuda").imported_modules[0].get_source()
    log = compile_cuda(source, "sm_90").log
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}


def test_a_transposed_convolution_repacks_its_filters(rng):
    x, w = whole(rng, 2, 5, 33, 37), whole(rng, 5, 19, 3, 3)
    inputs = [te.placeholder(each.shape) for each in (x, w)]
    s, args = treadle.autoschedule([*inputs, oplib.conv_transpose2d(*inputs, padding=1)], "cuda")
    assert "repacks" in str(s.reasons)
    expected = numpy_conv(x, w.swapaxes(0, 1)[..., ::-1, ::-1])
    np.testing.assert_array_equal(computed(s, args, [x, w], expected), expected)
    assert "uncoalesced access" not in {e.kind for e in treadle.explain(s, args, "cuda").losses}


@pytest.mark.parametrize(
    ("formula", "twin", "shapes", "dtype"),
    [
        (lambda a, b: a @ b, None, [(67, 45), (45, 83)], np.float16),
        (lambda a, b: a.T @ b.T, None, [(64, 40), (72, 64)], ml_dtypes.bfloat16),
        (
            lambda x, w: oplib.conv2d(x, w, padding=1),
            numpy_conv,
            [(2, 5, 7, 9), (24, 5, 3, 3)],
            "f2",
        ),
    ],
)
def test_tensor_cores_take_16_bit_products(formula, twin, shapes, dtype, rng):
    arrays = [rng.integers(-2, 3, each).astype(dtype) for each in shapes]
    inputs = [te.placeholder(each.shape, each.dtype.name) for each in arrays]
    args, expected = (
        [*inputs, formula(*inputs)],
        (twin or formula)(*(e.astype("f4") for e in arrays)),
    )
    for plan in 0, plan_count(args, "cuda -arch=sm_80") - 1:
        s, _ = treadle.autoschedule(args, "cuda -arch=sm_80", plan=plan)
        assert "wmma_multiply" in s.script()
        found = computed(s, args, arrays, expected.astype(dtype), "cuda -arch=sm_80")
        np.testing.assert_array_equal(found.astype("f4"), expected)


@pytest.mark.parametrize("seed", [0, 1, 5])
def test_attention_matches_the_unscheduled_program(seed):
    assert "sweeps tiles" in str(compare(seed, "cuda", treadle.simulator()).reasons)


def test_shared_buffers_reuse_bytes_across_a_barrier(rng):
    stages = [x := te.placeholder((4, 2048))]
    for _ in range(5):
        stages.append(te.compute(x.shape, lambda i, j: stages[-1][i, (j * 5 + 1) % 2048] + 1))
    s, expected = te.create_schedule(stages[-1].op), (values := whole(rng, 4, 2048))
    s[stages[-1]].bind(row := stages[-1].op.axis[0], te.thread_axis("blockIdx.x"))
    for each in stages[1:]:
        s[each].bind(s[each].split(each.op.axis[1], 64)[1], te.thread_axis("threadIdx.x"))
        expected = expected[:, (np.arange(2048) * 5 + 1) % 2048] + 1
    for each in stages[1:-1]:
        s[each].compute_at(s[stages[-1]], row)
    args = [x, stages[-1]]
    assert treadle.explain(s, args, "cuda").kernels[0].shared_bytes == 2 * 2048 * 4
    for target in "cuda", "opencl":
        np.testing.assert_array_equal(computed(s, args, [values], expected, target), expected)


def test_attention_whose_mask_leaves_keys_unused(rng):
    q, k = (te.placeholder((n, 8)) for n in (70, 150))
    args, arrays = [q, k, oplib.tril(q @ k.T, -40) @ k], [whole(rng, n, 8) for n in (70, 150)]
    expected = np.tril(arrays[0] @ arrays[1].T, -40) @ arrays[1]
    s, _ = treadle.autoschedule(args, "cuda")
    assert "sweeps tiles" in str(s.reasons)
    np.testing.assert_array_equal(computed(s, args, arrays, expected), expected)
