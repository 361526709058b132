"""What the scripts share. They import it as any script imports its neighbour."""

import contextlib

import numpy as np
import tvm

rng = np.random.default_rng(11)


def whole(*shape, dtype="float32"):
    """Small random whole numbers, whose sums are exact in any order."""
    return rng.integers(-9, 10, shape).astype(dtype)


def check(function, inputs, *expected, device=None, rtol=0):
    """Call a kernel that takes its outputs last, on outputs that start out wrong."""
    device = device or tvm.cpu()
    given = [tvm.nd.array(x, device) if isinstance(x, np.ndarray) else x for x in inputs]
    wanted = [np.asarray(each) for each in expected]
    outputs = [tvm.nd.array(np.where(x == 91, 0, 91).astype(x.dtype), device) for x in wanted]
    assert function(*given, *outputs) is None
    for output, each in zip(outputs, wanted, strict=True):
        np.testing.assert_allclose(output.numpy(), each, rtol=rtol, atol=rtol)


@contextlib.contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
