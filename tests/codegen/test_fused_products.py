"""Multiply-adds are fused only within one formula, so inlining a stage never changes rounding."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from support.common import elementwise, matmul, poisoned, run
from support.gpu import source_of, spread

import treadle
from treadle import te, tir
from treadle.codegen.nvrtc import compile_cuda
from treadle.target.cpu import host_processor

has_fma = pytest.mark.skipif("fma" not in host_processor().features, reason="there is no FMA unit")
TARGETS = ["llvm", "llvm -mcpu=x86-64"] if "sse2" in host_processor().features else ["llvm"]


def product_less_itself(dtype, size=1009):
    """x * y - z, with the product in an inlined stage. It is zero if z is the rounded product."""
    x, y, z = (te.placeholder((size,), dtype, name) for name in "xyz")
    product = te.compute((size,), lambda i: x[i] * y[i], name="product")
    out = te.compute((size,), lambda i: product[i] - z[i], name="out")
    s = te.create_schedule(out.op)
    s[product].compute_inline()
    return s, [x, y, z, out]


def factors(rng, dtype, size=1009):
    x, y = rng.uniform(1, 2, (2, size)).astype(dtype)
    return [x, y, x * y]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("target", TARGETS)
def test_an_inlined_product_rounds_as_the_stored_one(rng, dtype, target):
    s, args = product_less_itself(dtype)
    s[args[-1]].vectorize(s[args[-1]].split(args[-1].op.axis[0], 16)[1])
    inputs = factors(rng, dtype)
    assert not run(treadle.build(s, args, target), inputs, inputs[0]).any()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_an_inlined_product_rounds_on_a_gpu(rng, runner, dtype):
    s, args = product_less_itself(dtype)
    spread(s[args[-1]], args[-1].op.axis[0], 64)
    inputs = factors(rng, dtype)
    arrays = [treadle.nd.array(each, runner[1]) for each in (*inputs, poisoned(inputs[0]))]
    treadle.build(s, args, runner[0])(*arrays)
    assert not arrays[-1].numpy().any()


def test_nvrtc_fuses_only_what_the_text_does():
    def ptx(s, args):
        spread(s[args[-1]], args[-1].op.axis[0], 64)
        return compile_cuda(source_of(treadle.build(s, args, "cuda")), "sm_80").ptx

    apart = ptx(*product_less_itself("float32"))
    # Without a rounding mode, the assembler could still fuse the two.
    assert "fma" not in apart and "mul.rn.f32" in apart
    assert "fma.rn.f32" in ptx(*matmul(64, 8, 1))


@pytest.mark.slow
@has_fma
@pytest.mark.skipif(shutil.which("gcc") is None, reason="there is no C compiler")
def test_a_c_compiler_fuses_only_what_the_text_does(rng, tmp_path):
    (tmp_path / "kernel.c").write_text(
        treadle.build(*product_less_itself("float32"), "c").get_source()
    )
    command = ["gcc", "-O3", "-mfma", "-shared", "-fPIC", "kernel.c", "-o", "kernel.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    arrays = [*factors(rng, "float32"), np.ones(1009, "float32")]
    kernel = ctypes.CDLL(str(tmp_path / "kernel.so")).default_function_kernel
    kernel(*(ctypes.c_void_p(each.ctypes.data) for each in arrays))
    assert not arrays[-1].any()


def test_an_inlined_product_is_not_fused_with_an_accumulator(rng):
    x, y, z = (te.placeholder((1009,), name=name) for name in "xyz")
    product, k = te.compute(x.shape, lambda i: x[i] * y[i], name="product"), te.reduce_axis((0, 1))
    out = te.compute(x.shape, lambda i: te.sum(product[i + k], axis=k, init=-z[i]), name="out")
    s = te.create_schedule(out.op)
    s[product].compute_inline()
    inputs = factors(rng, "float32")
    assert not run(treadle.build(s, [x, y, z, out]), inputs, inputs[0]).any()


@has_fma
@pytest.mark.parametrize("lanes", [None, 16])
def test_a_formulas_own_product_is_fused(rng, lanes):
    x, y, z = factors(rng, "float32")
    lost = (x.astype("float64") * y - z).astype("float32")
    for formula, expected in [
        (lambda a, b, c: a * b - c, lost),
        (lambda a, b, c: c - a * b, -lost),
        (lambda a, b, c: -c + a * b, lost),
    ]:
        np.testing.assert_array_equal(elementwise(formula, x, y, z, lanes=lanes), expected)


@has_fma
def test_hand_written_products_are_fused(rng):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        x, y, z, out = map(ib.buffer_ptr, (*ins, *outs))
        with ib.for_range(0, 1009) as i:
            out[i] = x[i] * y[i] - z[i]
        return ib.get()

    inputs = [te.placeholder((1009,), name=name) for name in "xyz"]
    out, (x, y, z) = te.extern((1009,), inputs, code, dtype="float32"), factors(rng, "float32")
    result = run(treadle.build(te.create_schedule(out.op), [*inputs, out]), [x, y, z], z)
    np.testing.assert_array_equal(result, (x.astype("float64") * y - z).astype("float32"))


def test_a_product_that_a_formula_uses_twice_has_one_value(rng):
    x, y, _ = factors(rng, "float32")
    assert not elementwise(lambda a, b: a * b - te.max(a * b, 0.0), x, y).any()


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_element_is_the_same_where_its_operands_are_constants(dtype, target):
    """Unrolled, the compiler works these out itself."""
    functions = [lambda v: v, te.exp, te.tanh, te.log, te.erf, te.sigmoid, te.sin, te.cos, te.tan]
    functions += [te.atan, te.sinh, lambda v: te.power(v, 1.7)]

    def formula(i):
        value = i.astype(dtype) * tir.const(0.037, dtype) + tir.const(0.11, dtype)
        return [function(value) for function in functions]

    outs, results = te.compute((100,), formula, name="out"), []
    for primitive in ("parallel", "vectorize", "unroll"):
        s = te.create_schedule(outs[0].op)
        getattr(s[outs[0]], primitive)(outs[0].op.axis[0])
        results.append(run(treadle.build(s, outs, target), [], *np.zeros((len(outs), 100), dtype)))
    for other in results[1:]:
        assert (np.array(other) != results[0]).sum(axis=1).tolist() == [0] * len(outs)


@pytest.mark.parametrize("exponent", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("lanes", [None, 16])
def test_a_simple_power_rounds_once(rng, exponent, lanes):
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, *rng.uniform(-9, 9, 100)])
    with np.errstate(divide="ignore"):
        expected = (x.astype("float64") ** exponent).astype("float32")
    result = elementwise(lambda a: te.power(a, exponent), x, lanes=lanes)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("is_inlined", [False, True])
def test_a_pattern_matches_whichever_way_the_stage_is_fused(rng, is_inlined):
    piece = te.placeholder((4,), name="piece")
    pattern = te.compute((4,), lambda i: 1 - piece[i] * 2, name="pattern")
    intrinsic = te.decl_tensor_intrin(
        pattern.op,
        lambda ins, outs: outs[0].vstore([0], 1 - ins[0].vload([0], "float32x4") * 2),
        default_buffer_params={"offset_factor": 1},
    )
    x = te.placeholder((10,), name="x")
    twice = te.compute((10,), lambda i: x[i] * 2, name="twice")
    y = te.compute((10,), lambda i: 1 - (twice[i] if is_inlined else x[i] * 2), name="y")
    s = te.create_schedule(y.op)
    te.schedule.AutoInlineInjective(s)
    s[y].tensorize(s[y].split(y.op.axis[0], 4)[1], intrinsic)
    values = rng.random(10, "float32")
    np.testing.assert_array_equal(run(treadle.build(s, [x, y]), [values], values), 1 - values * 2)
