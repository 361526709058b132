"""JAX's arrays on the CPU. These skip where JAX is absent."""

import numpy as np
import pytest
from support.common import poisoned, whole

import treadle
from treadle import nd, te
from treadle.errors import ArgumentError

jax = pytest.importorskip("jax")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def reversal(dtype="float32"):
    x = te.placeholder((te.var("n"),), dtype, name="x")
    y = te.compute(x.shape, lambda i: x[x.shape[0] - 1 - i], name="y")
    return treadle.build(te.create_schedule(y.op), [x, y])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "int8"])
def test_arrays_pass_both_ways_without_a_copy(rng, dtype):
    x = (whole(rng, 37) % 3).astype(dtype)
    given, out = jax.numpy.asarray(x), nd.array(poisoned(x[::-1]))
    reversal(dtype)(given, out)
    result = jax.numpy.from_dlpack(out)
    np.testing.assert_array_equal(np.asarray(result), x[::-1], strict=True)
    for theirs, ours in [(given, nd.from_dlpack(given)), (result, out)]:
        assert theirs.unsafe_buffer_pointer() == np.asarray(ours).ctypes.data


def test_an_array_of_jaxs_is_never_written(rng):
    kernel, x, fixed = reversal(), whole(rng, 5), jax.numpy.zeros(5)
    for out in (fixed, nd.from_dlpack(fixed)):
        with pytest.raises(ArgumentError, match=r"\(y\) .* read-only"):
            kernel(x, out)
    with pytest.raises(ArgumentError, match="read-only"):
        nd.from_dlpack(fixed).copyfrom(x)
    assert not fixed.any()


def test_inside_jit_a_kernel_needs_a_callback(rng):
    kernel, x = reversal(), whole(rng, 5)

    def reverse(values):
        kernel(values, out := np.empty(values.shape, values.dtype))
        return out

    with pytest.raises(ArgumentError, match=r"\(x\) .* cannot share its memory.*trace"):
        jax.jit(reverse)(x)
    np.testing.assert_array_equal(jax.jit(lambda v: jax.pure_callback(reverse, v, v))(x), x[::-1])
