"""The ready intrinsics, at sizes that their tiles do not divide."""

import numpy as np
import pytest
from support.common import check, matmul, run, whole
from support.gpu import bind, build, call, source_of

import treadle
from treadle import intrinsics, te
from treadle.errors import ArgumentError, ScheduleError, TargetError


def fma_product(sizes, tail, chunk=None):
    s, args = matmul(*sizes)
    c, tile = args[-1], intrinsics.fma_tile()
    *_, i, j = s[c].tile(*c.op.axis, *tile.shape)
    if chunk:
        s[c].reorder(s[c].split(c.op.reduce_axis[0], chunk)[0], i, j)
    s[c].tensorize(i, tile, tail=tail)
    return s, args


@pytest.mark.slow
@pytest.mark.parametrize("tail", ["loops", "pad"])
@pytest.mark.parametrize("chunk", [None, 8])
def test_the_fma_tile_multiplies_at_any_size(rng, tail, chunk):
    s, args = fma_product(map(te.var, "nkm"), tail, chunk)
    assert "totals" in str(treadle.lower(s, args))
    kernel = treadle.build(s, args)
    for rows, depth, columns in [(24, 16, 64), (29, 21, 71), (2, 3, 5), (13, 0, 33)]:
        a, b = whole(rng, rows, depth), whole(rng, depth, columns)
        np.testing.assert_array_equal(run(kernel, [a, b], a @ b), a @ b)


@pytest.mark.slow
@pytest.mark.parametrize("x_dtype", ["int8", "uint8"])
@pytest.mark.parametrize("chunk", [None, 48])
def test_the_int8_dot_product_is_exact_at_the_extremes(rng, x_dtype, chunk):
    x, w = te.placeholder((3, 133), x_dtype, "x"), te.placeholder((10, 133), "int8", "w")
    k = te.reduce_axis((0, 133), name="k")
    y = te.compute(
        (3, 10), lambda i, j: te.sum(w[j, k].astype("int32") * x[i, k].astype("int32"), axis=k)
    )
    s = te.create_schedule(y.op)
    _, inner = s[y].split(y.op.axis[1], 4)
    if chunk:
        s[y].reorder(s[y].split(k, chunk)[0], inner)
    s[y].tensorize(inner, intrinsics.int8_dot(x_dtype=x_dtype))
    left, right = (
        rng.choice([np.iinfo(t).min, np.iinfo(t).max, 3], (n, 133)).astype(t)
        for t, n in ((x_dtype, 3), ("int8", 10))
    )
    kernel = check(s, [x, w, y], [left, right], left.astype("int32") @ right.astype("int32").T)
    assert "vector.reduce.add" in kernel.get_source()


def test_the_fma_tile_fills_the_registers_of_its_target():
    assert intrinsics.fma_tile(3, 8).shape == (3, 8)
    with pytest.raises(ArgumentError, match="rows"):
        intrinsics.fma_tile(0)


def wmma_product(rows, depth, columns, through_shared, b_transposed=False, used_depth=None):
    """Blocks of 64 x 32, with two warps that each hold 2 x 2 fragments."""
    a = te.placeholder((rows, depth), "float16", "a")
    b = te.placeholder((columns, depth) if b_transposed else (depth, columns), "float16", "b")
    k = te.reduce_axis((0, used_depth or depth), name="k")

    def element(i, j):
        right = b[j, k] if b_transposed else b[k, j]
        return te.sum(a[i, k].astype("float32") * right.astype("float32"), axis=k)

    c = te.compute((rows, columns), element, name="c")
    s = te.create_schedule(c.op)
    sources = [s.cache_read(each, "shared", [c]) if through_shared else each for each in (a, b)]
    fragments = [
        s.cache_read(e, f"wmma.matrix_{n}", [c]) for e, n in zip(sources, "ab", strict=True)
    ]
    totals = s.cache_write(c, "wmma.accumulator")

    block_i, block_j, i, j = s[c].tile(*c.op.axis, 64, 32)
    warp, i = s[c].split(i, 32)
    bind(s[c], (block_i, "blockIdx.y"), (block_j, "blockIdx.x"), (warp, "threadIdx.y"))
    s[c].tensorize(s[c].tile(i, j, 16, 16)[2], intrinsics.wmma_store())

    s[totals].compute_at(s[c], warp)
    tile_i, tile_j, i, j = s[totals].tile(*totals.op.axis, 16, 16)
    chunk, rest = s[totals].split(k, 32)
    step, inner = s[totals].split(rest, 16)
    s[totals].reorder(chunk, step, tile_i, tile_j, i, j, inner)
    s[totals].tensorize(i, intrinsics.wmma_multiply(b_transposed=b_transposed))
    for fragment, name in zip(fragments, "ab", strict=True):
        s[fragment].compute_at(s[totals], step)
        load = intrinsics.wmma_load(name, transposed=b_transposed and name == "b")
        s[fragment].tensorize(s[fragment].tile(*fragment.op.axis, 16, 16)[2], load)
    for cache in sources if through_shared else ():
        s[cache].compute_at(s[totals], chunk)
        rest, x = s[cache].split(s[cache].fuse(*cache.op.axis), 32)
        bind(s[cache], (x, "threadIdx.x"), (s[cache].split(rest, 2)[1], "threadIdx.y"))
    return s, [a, b, c]


def halves(rng, *shape):
    return rng.uniform(-1, 1, shape).astype("float16")


@pytest.fixture
def cuda(runner):
    if runner[0] != "cuda":
        pytest.skip("tensor cores need CUDA")
    return runner


@pytest.mark.slow
@pytest.mark.parametrize("through_shared", [False, True])
@pytest.mark.parametrize("sizes", [(100, 50, 72), (100, 72, 50), (5, 3, 7)])
def test_a_wmma_product_at_uneven_sizes(cuda, rng, sizes, through_shared):
    module = build(cuda, *wmma_product(*sizes, through_shared))
    a, b = halves(rng, *sizes[:2]), halves(rng, *sizes[1:])
    call(module, cuda[1], [a, b], a.astype("float32") @ b.astype("float32"))
    assert "wmma::mma_sync" in source_of(module)


@pytest.mark.slow
def test_a_wmma_product_at_symbolic_sizes_with_a_transposed_operand(cuda, rng):
    module = build(cuda, *wmma_product(*map(te.var, "nkm"), True, b_transposed=True))
    for rows, depth, columns in [(64, 64, 32), (70, 33, 41), (3, 0, 3)]:
        a, b = halves(rng, rows, depth), halves(rng, columns, depth)
        call(module, cuda[1], [a, b], a.astype("float32") @ b.astype("float32").T)


def test_round_sizes_need_no_padding():
    assert "padded" not in str(treadle.lower(*wmma_product(128, 64, 64, True)))


@pytest.mark.slow
def test_a_filled_accumulator_is_stored(cuda):
    c = te.compute((20, 20), lambda i, j: 2.5, name="c")
    s = te.create_schedule(c.op)
    totals = s.cache_write(c, "wmma.accumulator")
    block_i, block_j, i, _ = s[c].tile(*c.op.axis, 16, 16)
    bind(s[c], (block_i, "blockIdx.y"), (block_j, "blockIdx.x"))
    s[c].tensorize(i, intrinsics.wmma_store())
    s[totals].compute_at(s[c], block_j)
    s[totals].tensorize(totals.op.axis[0], intrinsics.wmma_fill())
    call(build(cuda, s, [c]), cuda[1], [], np.full((20, 20), 2.5, "float32"))


def test_a_reduction_that_ends_inside_its_operands_fragments_is_refused():
    with pytest.raises(ScheduleError, match=r"ends inside a fragment of a\.wmma"):
        treadle.lower(*wmma_product(64, 64, 32, False, used_depth=50))


def test_tensor_cores_are_refused_on_opencl():
    with pytest.raises((TargetError, ScheduleError), match=r"(?i)cuda"):
        treadle.build(*wmma_product(64, 32, 32, False), "opencl")
