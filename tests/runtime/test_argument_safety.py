"""Unsafe arguments: reused DLPack capsules, masked arrays, and outputs that overlap themselves."""

import ctypes
import gc
import itertools
import weakref

import numpy as np
import pytest
import scipy.sparse
from numpy.lib.stride_tricks import as_strided

import treadle
from treadle import nd, ops, te
from treadle.errors import ArgumentError
from treadle.runtime import dlpack
from treadle.runtime.strided import Layout


@pytest.fixture(scope="module")
def plus():
    x, step = te.placeholder((te.var("n"), te.var("m")), name="x"), te.var("step", "float32")
    y = te.compute(x.shape, lambda i, j: x[i, j] + step, name="y")
    return treadle.build(te.create_schedule(y.op), [x, step, y])


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.fixture(params=["from_dlpack", "array", "copyfrom", "input", "output", "operator"])
def consume(request, plus):
    return {
        "from_dlpack": nd.from_dlpack,
        "array": nd.array,
        "copyfrom": nd.empty((2, 3)).copyfrom,
        "input": lambda given: plus(given, 1, ones(2, 3)),
        "output": lambda given: plus(ones(2, 3), 1, given),
        "operator": ops.softmax,
    }[request.param]


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_a_capsule_is_renamed_and_its_tensor_deleted_once(consume, version):
    array = ones(2, 3)
    capsule, alive = array.__dlpack__(max_version=version), weakref.ref(array)
    del array
    consume(capsule)
    assert ('"used_dltensor_versioned"' if version else '"used_dltensor"') in repr(capsule)
    assert alive() is None
    with pytest.raises(ArgumentError, match="already used"):
        consume(capsule)


@pytest.mark.slow
def test_memory_lasts_as_long_as_any_view_of_it(rng):
    array = rng.random(1000)
    expected, alive = array.copy(), weakref.ref(array)
    view = np.asarray(nd.from_dlpack(array.__dlpack__()))[::2]
    del array
    gc.collect()
    assert alive() is not None and (view == expected[::2]).all()
    del view
    assert alive() is None


def test_a_capsule_that_is_refused_stays_its_owners():
    array = np.ones(3, "complex64")
    capsule, alive = array.__dlpack__(), weakref.ref(array)
    del array
    with pytest.raises(ArgumentError, match="complex64"):
        nd.from_dlpack(capsule)
    assert '"dltensor"' in repr(capsule) and alive() is not None
    del capsule
    assert alive() is None


def test_a_tensor_need_not_have_a_deleter():
    array = ones(3)
    described = dlpack.Described(array.ctypes.data, treadle.cpu(), (3,), nd.empty(1).dtype)
    managed, name = ctypes.create_string_buffer(described.tensor + bytes(16)), b"dltensor"
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_char_p] * 3)
    capsule = signature(("PyCapsule_New", ctypes.pythonapi))(managed, name, None)
    assert nd.from_dlpack(capsule).numpy().tolist() == [1, 1, 1]


def test_masked_arrays_are_refused(plus):
    masked, matrix = np.ma.array(ones(3, 3), mask=np.eye(3)), scipy.sparse.csr_array(ones(3, 3))
    ops.spmm(matrix, ones(3, 3))
    attempts = [
        lambda: plus(masked, 1, ones(3, 3)),
        lambda: plus(ones(3, 3), 1, masked),
        lambda: plus(ones(3, 3), np.ma.masked, ones(3, 3)),
        lambda: plus.time_evaluator(plus.entry_name, treadle.cpu())(masked, 1, ones(3, 3)),
        lambda: nd.array(masked),
        lambda: nd.from_dlpack(masked),
        lambda: nd.empty((3, 3)).copyfrom(masked),
        lambda: ops.softmax(masked),
        lambda: ops.softmax(ones(3, 3), out=masked),
        lambda: ops.matmul(ones(3, 3), ones(3, 3), bias=masked[0]),
        lambda: ops.spmm(matrix, masked),
        lambda: ops.spmm(matrix, ones(3, 3), out=masked),
        lambda: ops.sddmm(matrix, ones(3, 3), ones(3, 3), out=masked.ravel()),
    ]
    for attempt in attempts:
        with pytest.raises(ArgumentError, match=r"(?s)masked array.*\.filled"):
            attempt()
    assert (masked.data == 1).all()


@pytest.mark.parametrize("strides", [(0, 4), (16, 0), (4, 4), (24, 12), (16, 2), (-4, 8)])
@pytest.mark.parametrize("kind", [np.asarray, nd.from_dlpack])
def test_an_output_whose_elements_share_memory_is_refused(plus, strides, kind):
    memory, matrix = ones(64), scipy.sparse.csr_array(ones(3, 3))
    out = kind(as_strided(memory[8:], (3, 4), strides))
    attempts = [
        lambda: plus(ones(3, 4), 1, out),
        lambda: ops.softmax(ones(3, 4), out=out),
        lambda: ops.matmul(ones(3, 2), ones(2, 4), out=out),
        lambda: ops.spmm(matrix, ones(3, 4), out=out),
    ]
    for attempt in attempts:
        with pytest.raises(ArgumentError, match="elements share memory"):
            attempt()
    assert (memory == 1).all()


@pytest.mark.parametrize(
    ("shape", "strides"), [((3, 2), (8, 12)), ((1, 3), (0, 8)), ((0, 3), (0, 0))]
)
def test_an_output_may_interleave_its_rows(plus, rng, shape, strides):
    x, out = rng.random(shape, "float32"), as_strided(ones(64), shape, strides)
    plus(x, 1, out)
    np.testing.assert_array_equal(out, x + 1)


def test_overlap_is_decided_exactly(rng):
    for _ in range(2000):
        rank = rng.integers(4)
        shape, strides = rng.integers(0, 5, rank).tolist(), rng.integers(-24, 25, rank).tolist()
        starts = sorted(np.dot(at, strides) for at in itertools.product(*map(range, shape)))
        layout = Layout(1 << 20, tuple(shape), tuple(strides), 2)
        assert dlpack.overlaps_itself(layout) == (np.diff(starts) < 2).any(), layout
