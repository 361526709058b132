"""Building a kernel for the CPU and checking its outputs, and a few common programs."""

import inspect
from dataclasses import replace
from pathlib import Path

import numpy as np

import treadle
from treadle import te
from treadle.driver.pipeline import run_pipeline


def poisoned(like):
    """An array shaped like `like`, and different from it everywhere."""
    if like.dtype == bool:
        return np.array(~like)
    return np.where(like == 91, 92, 91).astype(like.dtype)


def run(kernel, inputs, *like):
    """The outputs of a kernel that takes them last."""
    outputs = [poisoned(np.asarray(each)) for each in like]
    kernel(*inputs, *outputs)
    return outputs[0] if len(outputs) == 1 else outputs


def check(schedule, args, inputs, *expected, target="llvm"):
    """Build, run on poisoned outputs, and require exactly `expected` and untouched inputs."""
    kernel = treadle.build(schedule, args, target)
    given = [treadle.nd.array(array) for array in inputs]
    results = [treadle.nd.array(poisoned(np.asarray(array))) for array in expected]
    kernel(*given, *results)
    for result, array in zip(results + given, [*expected, *inputs], strict=True):
        np.testing.assert_array_equal(result.numpy(), array)
    return kernel


def whole(rng, *shape, dtype="float32"):
    """Small random whole numbers, whose sums are exact in any order."""
    return rng.integers(-20, 21, shape).astype(dtype)


def elementwise(formula, *arrays, lanes=None, target="llvm"):
    """What a formula gives on one-dimensional arrays: a list, if it returns several values."""
    inputs = [te.placeholder(each.shape, each.dtype, f"x{at}") for at, each in enumerate(arrays)]
    out = te.compute(arrays[0].shape, lambda i: formula(*(each[i] for each in inputs)), name="out")
    outputs = list(out) if isinstance(out, tuple) else [out]
    s = te.create_schedule(outputs[0].op)
    if lanes:
        s[outputs[0]].vectorize(s[outputs[0]].split(outputs[0].op.axis[0], lanes)[1])
    results = [np.full(arrays[0].shape, 91).astype(each.dtype.numpy) for each in outputs]
    treadle.build(s, inputs + outputs, target)(*arrays, *results)
    return results if isinstance(out, tuple) else results[0]


def line(offset=0):
    """How an error names the caller's line, or the one `offset` below it."""
    frame = inspect.currentframe().f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno + offset}"


def matmul(rows, depth, columns):
    a = te.placeholder((rows, depth), name="a")
    b = te.placeholder((depth, columns), name="b")
    k = te.reduce_axis((0, depth), name="k")
    c = te.compute((rows, columns), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name="c")
    return te.create_schedule(c.op), [a, b, c]


def sparse_product(matrix, width):
    """The schedule and arguments of `matrix @ features`, for a CSR matrix."""
    starts = te.placeholder(matrix.indptr.shape, "int32", name="starts")
    columns = te.placeholder(matrix.indices.shape, "int32", name="columns")
    weights = te.placeholder(matrix.data.shape, name="weights")
    features = te.placeholder((matrix.shape[1], width), name="features")

    def cell(row, f):
        k = te.reduce_axis((0, starts[row + 1] - starts[row]), name="k")
        return te.sum(weights[starts[row] + k] * features[columns[starts[row] + k], f], axis=k)

    product = te.compute((matrix.shape[0], width), cell, name="product")
    return te.create_schedule(product.op), [starts, columns, weights, features, product]


def after_passes(s, args=None):
    """The function that the code generator gets, for 32-byte vectors and with no checks."""
    processor = replace(treadle.target.Target("llvm").processor, features=frozenset({"avx"}))
    return run_pipeline(treadle.lower(s, args)._function, processor, verifies=False)
