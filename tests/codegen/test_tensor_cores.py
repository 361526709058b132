"""Hand-written wmma kernels: as CUDA text, on the simulator, and what is refused."""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.common import poisoned
from support.device_kernels import Program, backend_named
from support.gpu import source_of
from support.handwritten import buffers, function_of, launched, run_on, simulate

import treadle
from treadle import te, tir
from treadle.codegen.nvrtc import compile_cuda
from treadle.errors import DeviceError, ScheduleError, TargetError, VerificationError
from treadle.ir.kernel import is_warp_call
from treadle.ir.walk import map_all_expressions

SQUARE, TALL, WIDE = (16, 16, 16), (32, 8, 16), (8, 32, 16)
ROWS, COLUMNS = "row_major", "col_major"


@pytest.fixture
def cuda(runner):
    if runner[0] != "cuda":
        pytest.skip("OpenCL has no tensor cores")
    return runner[1]


def fragments(ib, role, dtype, size=256):
    return ib.allocate(dtype, size, role.removeprefix("matrix_"), scope=f"wmma.{role}").buffer


def product(name, dtype, total, mnk, layout, depth, pitch, scope=None):
    """c += a b, where two warps take two tiles each. Rows in memory lie `pitch` apart."""
    m, n, k = mnk
    params = [
        tir.decl_buffer((size * pitch,), each, title)
        for title, each, size in [("a", dtype, 128), ("b", dtype, 128), ("c", total, 128)]
    ]
    ib, warp, lane = launched(threadIdx_y=2, threadIdx_x=32)
    a, b, c = given = list(map(ib.buffer_ptr, params))

    def copy(targets, sources):
        ib.emit(tir.tvm_storage_sync("shared"))
        for target, source in zip(targets, sources, strict=True):
            with ib.for_range(0, 2 * pitch) as step:
                target[step * 64 + warp * 32 + lane] = source[step * 64 + warp * 32 + lane]
        ib.emit(tir.tvm_storage_sync("shared"))

    def tile(matrix, row, column):
        at = row * pitch + column if layout == ROWS else column * pitch + row
        return tir.address_of(matrix[at]), pitch, layout

    if scope:
        # An odd size ahead of the others, which must be aligned all the same.
        odd = ib.allocate("int8", 3, "odd", scope=scope)
        a, b, c = (ib.allocate(x.dtype, 128 * pitch, "staged", scope=scope) for x in given)
        odd[0] = tir.const(1, "int8")
        copy([a, b, c], given)
    left, right = fragments(ib, "matrix_a", dtype, m * k), fragments(ib, "matrix_b", dtype, k * n)
    sums = fragments(ib, "accumulator", total, 2 * m * n)
    with ib.for_range(0, 2, "j") as j:
        ib.emit(tir.tvm_load_matrix_sync(sums.data, *mnk, j, *tile(c, warp * m, j * n)))
    with ib.for_range(0, depth // k, "step") as step:
        ib.emit(tir.tvm_load_matrix_sync(left.data, *mnk, 0, *tile(a, warp * m, step * k)))
        with ib.for_range(0, 2, "j") as j:
            ib.emit(tir.tvm_load_matrix_sync(right.data, *mnk, 0, *tile(b, step * k, j * n)))
            ib.emit(tir.tvm_mma_sync(sums.data, j, left.data, 0, right.data, 0, sums.data, j))
    with ib.for_range(0, 2, "j") as j:
        ib.emit(tir.tvm_store_matrix_sync(sums.data, *mnk, j, *tile(c, warp * m, j * n)))
    if scope:
        copy(given[2:], [c])
    return function_of(ib, params, name)


def check_product(rng, device, kernel, dtype, total, mnk, layout, depth, pitch, scope=None):
    least, most = {"int8": (-128, 128), "uint8": (0, 256)}.get(dtype, (-4, 5))
    kinds = [ml_dtypes.bfloat16 if each == "bfloat16" else each for each in (dtype, dtype, total)]
    arrays = [rng.integers(least, most, (128, pitch)).astype(each) for each in kinds]
    exact = [each.astype("float64") for each in arrays]
    a, b, c = (each if layout == ROWS else each.T for each in exact)
    rows, columns = 2 * mnk[0], 2 * mnk[1]
    c[:rows, :columns] += a[:rows, :depth] @ b[:depth, :columns]
    got = run_on(device, kernel, *(each.ravel() for each in arrays))[2]
    np.testing.assert_array_equal(got, exact[2].ravel())


PRODUCTS = {
    "direct": ("float16", "float32", SQUARE, ROWS, 32, 32, "shared"),
    "dynamic": ("float16", "float16", SQUARE, COLUMNS, 32, 48, "shared.dyn"),
    "rows_of_50": ("float16", "float32", SQUARE, ROWS, 48, 50, "shared"),
    "aligned": ("float16", "float32", TALL, COLUMNS, 32, 64),
    "odd": ("float16", "float16", WIDE, ROWS, 32, 67),
    "brain": ("bfloat16", "float32", TALL, ROWS, 32, 33),
    "signed": ("int8", "int32", TALL, ROWS, 32, 35),
    "unsigned": ("uint8", "int32", WIDE, COLUMNS, 16, 37),
}


@pytest.fixture(scope="module")
def products():
    return treadle.build([product(name, *case) for name, case in PRODUCTS.items()], "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(cuda, rng, products, name):
    check_product(rng, cuda, products[name], *PRODUCTS[name])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_text_compiles_to_tensor_core_instructions(products, arch):
    binary = compile_cuda(source_of(products), arch)
    kernels = binary.ptx.split(".entry ")[1:]
    assert len(kernels) == len(PRODUCTS) and all("wmma.mma" in each for each in kernels)
    # The fragments are in registers.
    assert binary.log.count(" 0 bytes stack frame") == len(PRODUCTS)


def test_only_a_tile_that_is_not_proved_aligned_pays_for_scratch(products):
    texts = dict(zip(PRODUCTS, source_of(products).split("__global__")[1:], strict=True))
    assert [name for name in texts if "scratch" not in texts[name]] == ["direct", "dynamic"]
    offsets = re.findall(r"__half\*\)\(shared_memory \+ (\d+)\)", texts["direct"])
    assert [int(each) % 32 for each in offsets] == [0, 0]


def test_a_symbolic_stride(cuda, rng):
    case = "float16", "float32", SQUARE, ROWS, 32
    pitch = te.var("pitch")
    function = product("main", *case, pitch)
    module = treadle.build(tir.PrimFunc([*function.params, pitch], function.body), "cuda")
    for size in (32, 40, 45):
        check_product(rng, cuda, lambda *arrays, n=size: module(*arrays, n), *case, size)


class OneTile:
    """A warp that computes c = a b + 1, by calls that a test may change."""

    def __init__(self, dtype="float16", total="float32", threads=32, size=256):
        self.ib, self.lane = launched(threadIdx_x=threads)
        self.arrays = [np.ones((16, 16), each) for each in (dtype, dtype, total)]
        self.params = self.x, self.y, self.z = buffers(**dict(zip("xyz", self.arrays, strict=True)))
        self.a, self.b = (fragments(self.ib, role, dtype) for role in ("matrix_a", "matrix_b"))
        self.c = fragments(self.ib, "accumulator", total, size)

    def fill(self, value=1, index=0, mnk=SQUARE):
        self.ib.emit(tir.tvm_fill_fragment(self.c.data, *mnk, index, value))
        return self

    def load(self, fragment, memory, offset=0, stride=16, layout=ROWS):
        pointer = memory.access_ptr("r", offset=offset)
        self.ib.emit(tir.tvm_load_matrix_sync(fragment.data, *SQUARE, 0, pointer, stride, layout))
        return self

    def multiply(self, *operands):
        operands = operands or (self.c, self.a, self.b, self.c)
        self.ib.emit(tir.tvm_mma_sync(*(x for each in operands for x in (each.data, 0))))
        return self

    def store(self, fragment=None):
        data, pointer = (fragment or self.c).data, self.z.access_ptr("w")
        self.ib.emit(tir.tvm_store_matrix_sync(data, *SQUARE, 0, pointer, 16, ROWS))
        return self

    def finish(self):
        return self.load(self.a, self.x).load(self.b, self.y).multiply().store()

    def build(self, target="cuda"):
        return treadle.build(function_of(self.ib, self.params), target)

    def run(self, *arrays, verify=True):
        return simulate(self.ib, self.params, *(arrays or self.arrays), verify=verify)[2]


@pytest.mark.parametrize("total", ["float16", "float32"])
def test_products_are_summed_in_float32_and_rounded_once(rng, total):
    # The sums need more bits than float16 has, and no more than float32.
    a, b = (rng.integers(-900, 900, (2, 16, 16)) / 64).astype("float16")
    expected = (a.astype("float64") @ b + 0.5).astype(total)
    got = OneTile(total=total).fill(0.5).finish().run(a, b, poisoned(expected))
    np.testing.assert_array_equal(got, expected)


def test_a_stride_of_zero_repeats_a_row(cuda, rng):
    tile = OneTile()
    tile.fill(0).load(tile.a, tile.x, stride=0).load(tile.b, tile.y).multiply().store()
    a, b = rng.integers(-9, 9, (2, 16, 16)).astype("float16")
    got = run_on(cuda, tile.build(), a, b, poisoned(tile.arrays[2]))[2]
    np.testing.assert_array_equal(got, a[[0] * 16] @ b)


def only_some_lanes(tile):
    with tile.ib.if_scope(tile.lane < 20):
        tile.fill()


def another_lane_reads(tile):
    tile.fill().finish()
    with tile.ib.if_scope(tile.lane.equal(5)):
        tile.ib.buffer_ptr(tile.x)[0] = tile.ib.buffer_ptr(tile.z)[9].astype("float16")


FAULTS = {
    r"only some threads of warp 0 .* fill_fragment: .* threads 20 to 31 stopped": only_some_lanes,
    r"different operands to fill_fragment at .* value is 0.0 in lane 0, and 1.0 in lane 9": (
        lambda t: t.fill((t.lane // 9).astype("float32"))
    ),
    r"the position in x is 0 in lane 0, and 1 in lane 1": lambda t: t.load(t.a, t.x, t.lane),
    r"the stride is 16 in lane 0, and 17 in lane 1": lambda t: t.load(t.a, t.x, 0, t.lane + 16),
    r"writes fragment 1 of accumulator, which is out of range: it has 1": lambda t: t.fill(index=1),
    r"in mma_sync at .* reads fragment 0 of accumulator, which nothing filled": OneTile.finish,
    r"warp 0 of block 0, in load_matrix_sync .* x\[16, 0\] .* out of bounds": (
        lambda t: t.load(t.a, t.x, offset=16)
    ),
    r"race: thread 5 of block 0 reads z\[0, 9\]": another_lane_reads,
}


@pytest.mark.parametrize("complaint", FAULTS, ids=range(len(FAULTS)))
def test_the_simulator_reports(complaint):
    tile = OneTile()
    FAULTS[complaint](tile)
    # Or the function would write nothing.
    tile.fill().store()
    with pytest.raises(DeviceError, match=complaint):
        tile.run(verify=False)


def test_two_warps_race_unless_they_store_the_same_tile():
    np.testing.assert_array_equal(OneTile(threads=64).fill().finish().run(), 17)
    tile = OneTile(threads=64)
    tile.fill((tile.lane // 32).astype("float32")).store()
    with pytest.raises(DeviceError, match=r"race: warp 1 of block 0, in store_matrix_sync"):
        tile.run()


@pytest.mark.parametrize(("offset", "stride"), [(8, 8), (0, 12)])
def test_the_simulator_reports_a_misaligned_direct_access(offset, stride):
    """Lowering gives every such call a scratch tile, so take that away again."""
    tile = OneTile()
    module = tile.load(tile.a, tile.x, offset, stride).fill().store().build()
    (kernel,) = module.imported_modules[0]._code.kernels
    body = map_all_expressions(
        kernel.body, lambda x: x.with_operands(x.operands[:4]) if is_warp_call(x) else x
    )
    program = Program([replace(kernel, body=body)], backend_named("simulator"))
    with pytest.raises(DeviceError, match=f"misaligned tile: .* {2 * offset}, .* {2 * stride} b"):
        program[kernel.name](tile.arrays[0], tile.arrays[2])


def private_memory(tile):
    own = tile.ib.allocate("float16", 256, "own")
    own[0] = tir.const(0, "float16")
    tile.load(tile.a, own.buffer)


def ordinary_store(tile):
    tile.ib.buffer_ptr(tile.c)[tile.lane] = 0.0


def ordinary_load(tile):
    tile.fill().ib.buffer_ptr(tile.z)[tile.lane] = tile.ib.buffer_ptr(tile.c)[tile.lane]


REFUSALS = {
    "accumulator the shape 16x16x8": lambda t: t.fill(mnk=(16, 16, 8)),
    "mixes shapes: accumulator is 32x8x16 at .* is 16x16x16": lambda t: t.fill(mnk=TALL),
    "loads a as row_major, but .* as col_major": lambda t: t.load(t.a, t.x, layout=COLUMNS),
    "fragment in wmma.matrix_a, but b is in wmma.matrix_b": lambda t: t.multiply(
        t.c, t.b, t.a, t.c
    ),
    "fragment in wmma.accumulator, but a is in": lambda t: t.store(t.a),
    "between accumulator, which holds float32, and x": lambda t: t.load(t.c, t.x),
    "whole warp sees, but own is in local": private_memory,
    "accumulator .* ordinary code writes it": ordinary_store,
    "accumulator .* ordinary code reads it": ordinary_load,
}


@pytest.mark.parametrize("complaint", REFUSALS, ids=range(len(REFUSALS)))
def test_inconsistent_calls_are_refused(complaint):
    tile = OneTile()
    REFUSALS[complaint](tile)
    with pytest.raises(ScheduleError, match=complaint):
        tile.fill().finish().build()


@pytest.mark.parametrize(
    ("options", "target", "complaint"),
    [
        ({"dtype": "float32"}, "cuda", "no matrix_a of float32"),
        ({"dtype": "int8"}, "cuda", "a holds int8, b holds int8, accumulator holds float32"),
        ({"threads": 24}, "cuda", "whole warps of 32 threads, .* has 24"),
        ({"size": 300}, "cuda", "whole 16x16 fragments, but it has 300 elements"),
        ({}, "opencl", "OpenCL has no tensor cores"),
        ({}, "cuda -arch=sm_61", "came with sm_70, but the target is sm_61"),
        ({"dtype": "bfloat16"}, "cuda -arch=sm_75", "a needs .* bfloat16, which came with sm_80"),
    ],
)
def test_what_the_hardware_lacks_is_refused(options, target, complaint):
    with pytest.raises(ScheduleError if target == "cuda" else TargetError, match=complaint):
        OneTile(**options).fill().finish().build(target)


def test_a_symbolic_number_of_fragments_is_refused():
    count = te.var("count")
    tile = OneTile(size=256 * count)
    tile.params = [*tile.params, count]
    with pytest.raises(ScheduleError, match=r"accumulator is in registers, so .* constant number"):
        tile.fill().finish().build()


def test_a_call_that_only_some_lanes_reach_is_refuted():
    def built(reached):
        z = tir.decl_buffer((16, 16), "float32", "z")
        ib, lane = tir.ir_builder.create(), te.thread_axis("threadIdx.x")
        ib.scope_attr(lane, "thread_extent", 64)
        tile = ib.allocate("float32", 256, "tile", scope="wmma.accumulator").buffer.data
        ib.emit(tir.tvm_fill_fragment(tile, *SQUARE, 0, 1))
        with ib.if_scope(lane.var < reached):
            ib.emit(tir.tvm_store_matrix_sync(tile, *SQUARE, 0, z.access_ptr("w"), 16, ROWS))
        return treadle.build(tir.PrimFunc([z], ib.get()), "cuda -arch=sm_80")

    assert (run_on(treadle.simulator(), built(32), np.zeros((16, 16), "float32"))[0] == 1).all()
    with pytest.raises(VerificationError, match="one thread of a warp reaches a wmma call"):
        built(20)
