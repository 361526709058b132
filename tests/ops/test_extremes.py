"""The operators on extreme values, on broadcast stacks, and with no room for an array."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from scipy import special
from support.mock_scenarios import with_libraries
from support.operators import ACTIVATIONS, agrees, close, normal, wide

import treadle
from treadle import nd, ops
from treadle.errors import TuningError


def on(device, operator, *arrays, **options):
    return operator(*(nd.array(each, device) for each in arrays), **options).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "dtype"), [(3, "float64"), (771, "float32"), (16389, "float32")]
)
def test_layer_norm_of_a_constant_row_is_its_bias(device, rng, length, dtype):
    values = np.array([0.1, 101325.3, -1000000.1, 1e-40, np.finfo(dtype).max], dtype)
    weight, bias = normal(rng, length, length, dtype=dtype)
    result = on(device, ops.layer_norm, np.repeat(values[:, None], length, 1), weight, bias)
    np.testing.assert_array_equal(result, np.broadcast_to(bias, result.shape))


@pytest.mark.parametrize("length", [771, 16389])
def test_layer_norm_of_rows_that_barely_vary_or_start_far_out(device, rng, length):
    x, weight, bias = normal(rng, (3, length), length, length)
    x[0] += 1e6
    x[1] = np.where(x[1] > 0, 101325.3, np.nextafter(np.float32(101325.3), np.inf))
    x[2, 0] = 1e7
    exact = x.astype("float64")
    expected = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    result = on(device, ops.layer_norm, x, weight, bias)
    np.testing.assert_allclose(result, expected * weight + bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_extreme_rows(device, rng, axis):
    (x,) = normal(rng, (7, 37))
    x[0], x[1], x[2, ::2], x[3], x[4, 5], x[5, 36] = 3e38, -3e38, -np.inf, -np.inf, np.inf, np.nan
    x[6, :2] = 3e38, -3e38
    x = np.ascontiguousarray(x.T) if axis == 0 else x
    with np.errstate(all="ignore"):
        close(on(device, ops.softmax, x, axis=axis), special.softmax(*wide(x), axis))


@pytest.mark.slow
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_extreme_value_stays_in_its_row_of_a_product(device, activation):
    a = np.float32([[np.inf], [np.nan], [3e38], [-3e38], [200], [-200], [1], [0]])
    b = np.float32([[1, 0.5, 0]])
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[activation](np.multiply(*wide(a, b)))
    close(on(device, ops.matmul, a, b, activation=activation), expected)


@pytest.mark.slow
def test_an_extreme_value_reaches_only_the_entries_that_use_it(device):
    matrix = scipy.sparse.csr_array(np.float32([[1, 0, 2], [0, 0, 0], [0, 3, 0], [0, 0, 4]]))
    x = np.float32([[np.inf] * 5, [1] * 5, [2] * 5])
    held, dense = ops.csr(matrix, device), nd.array(x, device)
    close(ops.spmm(held, dense).numpy(), matrix @ x)
    scores = ops.sddmm(held, nd.array(np.ones((4, 5), "float32"), device), dense)
    close(scores.values.numpy(), [np.inf, 20, 15, 40])


@pytest.mark.slow
@pytest.mark.parametrize(("a_stack", "b_stack"), [((3, 1), (1, 2)), ((2, 3, 1, 2), (3, 2, 1))])
def test_stacks_that_are_broadcast_in_part(device, rng, a_stack, b_stack):
    a, b, bias = normal(rng, (*a_stack, 5, 7), (*b_stack, 7, 3), 3)
    agrees(ops.matmul, device, [a, b, bias], np.matmul(*wide(a, b)) + bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a_stack", "b_stack", "is_transposed"),
    [((3, 1), (1, 2), False), ((2, 1, 3), (4, 1), True), ((1,), (1,), False)],
)
def test_a_broadcast_stack_is_not_copied(rng, a_stack, b_stack, is_transposed):
    a, b = normal(rng, (*a_stack, 2, 20011), (*b_stack, 20011, 3))
    a, b = (np.ascontiguousarray(e.mT).mT if is_transposed else e for e in (a, b))
    batch = 2, *np.broadcast_shapes(a_stack, b_stack, (1,))
    for x, y in (a, b), [np.broadcast_to(e, batch + e.shape[-2:]) for e in (a, b)]:
        np.testing.assert_allclose(ops.matmul(x, y), np.matmul(*wide(x, y)), atol=0.01)
        tracemalloc.start()
        ops.matmul(x, y)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 50_000


@pytest.mark.slow
def test_the_template_of_a_broadcast_stack_checks_its_own_answer(rng):
    a, b = normal(rng, (3, 1, 5, 7), (2, 7, 3))
    task = ops.matmul.task(np.broadcast_to(a, (4, 3, 1, 5, 7)), b)
    template = ops.matmul.template
    inputs, out = template.inputs(*task.args), np.full((24, 5, 3), np.nan, "float32")
    treadle.build(*task.instantiate(task.config_space.get(0)))(*inputs, out)
    close(out, template.reference(inputs, *task.args))
    with pytest.raises(TuningError, match="product is the batch"):
        template.inputs(*task.args[:-2], (4, 3), ("a", "b"))


@with_libraries
def test_an_expanded_stack_on_a_gpu(mock, rng, torch, cupy, jax, other):
    a, b = normal(rng, (1, 2, 5, 7), (7, 3))
    left = other.array(a).view(lambda each: np.broadcast_to(each, (3, 2, 5, 7)))
    right = other.array(b).view(lambda each: np.broadcast_to(each, (2, 7, 3)))
    out = nd.array(np.full((3, 2, 5, 3), np.nan, "float32"), nd.from_dlpack(left).device)
    close(ops.matmul(left, right, out=out).numpy(), np.broadcast_to(a @ b, out.shape))


NO_ROOM = """
import resource
import numpy as np, scipy.sparse
from treadle import errors, ops

def vast(*shape):
    return np.broadcast_to(np.float32(1), shape)

tall = scipy.sparse.coo_array((np.float32([1]), ([0], [0])), (1 << 40, 1))
attempts = [
    lambda: ops.matmul(vast(1 << 30, 1), vast(1, 1 << 10)),
    lambda: ops.matmul(vast(64, 1 << 30), vast(1 << 30, 1)),
    lambda: ops.matmul(np.broadcast_to(np.ones((2, 2, 1), "f"), (2, 2, 1 << 30)), vast(1 << 30, 1)),
    lambda: ops.spmm(tall, vast(1, 1)),
    lambda: ops.sddmm(tall, vast(1 << 40, 1), vast(1, 1)),
    lambda: ops.csr(tall),
]
with open("/proc/self/statm") as file:
    limit = int(file.read().split()[0]) * resource.getpagesize() + (4 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for attempt in attempts:
    try:
        attempt()
    except errors.AllocationError:
        print("refused")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_no_room_for_an_array_is_an_allocation_error():
    ended = subprocess.run([sys.executable, "-c", NO_ROOM], capture_output=True, check=False)
    assert (ended.stderr, ended.stdout.split()) == (b"", [b"refused"] * 6)
