"""The printed loop nest, and the optimisations that the generated code must show."""

import platform
import re
from dataclasses import replace

import pytest
import scipy.sparse
from support.common import after_passes, matmul, sparse_product

import treadle
from treadle import te
from treadle.errors import InternalError
from treadle.ir.check import check_well_formed
from treadle.ir.printer import format_function

AVX2 = "llvm -mcpu=core-avx2"
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")


def final_form(s, args):
    return format_function(after_passes(s, args))


def innermost_loops(module):
    """The instructions of each block that jumps back to its own start."""
    pattern = r"^(\.LBB\d+_\d+):\n((?:\t.*\n)*?)\tj\w+\t\1$"
    return [body for _, body in re.findall(pattern, module.get_source("asm"), re.MULTILINE)]


def test_the_loop_nest_reads_in_the_users_names():
    s, (a, b, c) = matmul(te.var("n"), 5, 10)
    outer, inner = s[c].split(c.op.axis[1], 4)
    s[c].reorder(outer, c.op.reduce_axis[0], inner)
    s[c].parallel(c.op.axis[0])
    s[c].vectorize(inner)
    assert str(treadle.lower(s, [a, b, c], simple_mode=True)).splitlines() == [
        "def main(a: float32[n, 5], b: float32[5, 10], c: float32[n, 10]):",
        "    for i in parallel(n):",
        "        for j.outer in range(3):",
        "            for j.inner in vectorized(4):",
        "                if j.outer * 4 + j.inner < 10:",
        "                    c[i, j.outer * 4 + j.inner] = 0.0",
        "            for k in range(5):",
        "                for j.inner in vectorized(4):",
        "                    if j.outer * 4 + j.inner < 10:",
        "                        c[i, j.outer * 4 + j.inner] ="
        " fma(a[i, k], b[k, j.outer * 4 + j.inner], c[i, j.outer * 4 + j.inner])",
    ]


def test_things_of_one_name_are_told_apart():
    first, second = te.placeholder(3, name="x"), te.placeholder(3, name="x")
    out = te.compute(3, lambda i: first[i] - second[i], name="two\nlines")
    assert "'two\\nlines'[i] = x[i] - x_1[i]" in str(treadle.lower(te.create_schedule(out.op)))


def test_the_well_formedness_check_fires():
    function = treadle.lower(*matmul(2, 3, 4))._function
    with pytest.raises(InternalError, match="after a pass, i is used outside its loop"):
        check_well_formed(replace(function, body=function.body.body), "a pass")
    with pytest.raises(InternalError, match="a is used outside its allocation"):
        check_well_formed(replace(function, params=function.params[1:]), "a pass")


@pytest.mark.slow
@needs_x86
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("size", [96, 101, te.var("n")], ids=str)
def test_a_full_tile_is_all_multiply_adds_in_registers(size, cached):
    s, (a, b, c) = matmul(size, size, size)
    tile = s.cache_write(c, "local") if cached else c
    io, jo, row, lane = s[c].tile(*c.op.axis, 6, 16)
    s[c].parallel(io)
    if cached:
        s[tile].compute_at(s[c], jo)
        row, lane = tile.op.axis
    s[tile].reorder(c.op.reduce_axis[0], row, lane)
    s[tile].unroll(row)
    s[tile].vectorize(lane)
    loops = innermost_loops(treadle.build(s, [a, b, c], AVX2))
    clean = [each for each in loops if not re.search(r"mask|blend|ymm\d+, .*\(", each)]
    assert any(each.count("vfmadd") in (12, 24) for each in clean)


@needs_x86
def test_a_sparse_row_of_odd_width_is_summed_in_registers():
    s, args = sparse_product(scipy.sparse.eye(50, format="csr"), 63)
    op = args[-1].op
    s[op].reorder(op.reduce_axis[0], op.axis[1])
    s[op].vectorize(op.axis[1])
    loops = [each for each in innermost_loops(treadle.build(s, args, AVX2)) if "vfmadd" in each]
    assert loops and not any(re.search(r"mm\d+, .*\(", each) for each in loops)


@needs_x86
def test_a_symbolic_tail_is_masked_and_exp_is_inline():
    data = te.placeholder((te.var("n"),), name="data")
    out = te.compute(data.shape, lambda i: te.exp(data[i]), name="out")
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(out.op.axis[0], 8)[1])
    module = treadle.build(s, [data, out], AVX2)
    assert "vmaskmovps" in module.get_source("asm") and "expf" not in module.get_source("asm")
    assert any("ymm" in each and "mask" not in each for each in innermost_loops(module))


@needs_x86
def test_indirect_loads_are_gathers():
    table, slots = te.placeholder(99, name="table"), te.placeholder(64, "int32", name="slots")
    out = te.compute(64, lambda i: table[slots[i]], name="out")
    s = te.create_schedule(out.op)
    s[out].vectorize(out.op.axis[0])
    module = treadle.build(s, [table, slots, out], "llvm -mcpu=skylake-avx512")
    assert "vgather" in module.get_source("asm")


@pytest.mark.parametrize("edge", ["padded", "clamped"])
def test_the_interior_of_a_stencil_has_no_conditions(edge):
    n = te.var("n")
    data = te.placeholder((n,), name="data")

    def at(i):
        if edge == "clamped":
            return data[te.min(te.max(i, 0), n - 1)]
        return te.if_then_else(te.any(i < 0, i >= n), 0.0, data[i])

    out = te.compute((n,), lambda i: at(i - 1) + at(i + 1), name="out")
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(out.op.axis[0], 8)[1])
    interior = r"for .*:\n +out\[ramp[^]]*\] = data\[ramp[^]]*\] \+ data\[ramp[^]]*\]\n"
    assert re.search(interior, final_form(s, [data, out]))


@pytest.mark.parametrize("width", [13, 32, te.var("m")], ids=str)
def test_a_fused_loop_walks_straight_through_memory(width):
    data = te.placeholder((64, 5, width), name="data")
    out = data * 2
    s = te.create_schedule(out.op)
    s[out].vectorize(s[out].split(s[out].fuse(*out.op.axis), 8)[1])
    assert "%" not in final_form(s, [data, out])
