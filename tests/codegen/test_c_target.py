"""The target "c" runs with no C compiler, and its text computes the same under one."""

import ctypes
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from support.common import check, matmul, poisoned, whole

import treadle
from treadle import te, tir
from treadle.errors import TargetError

needs_compilers = pytest.mark.skipif(not shutil.which("g++"), reason="there is no C compiler")
STRICT = ["-Wall", "-Werror", "-pedantic"]


def run_text(module, folder, inputs, like, sizes=(), more=(), status=0):
    """What the module's text gives, once it has passed as strict C99 and as C++."""
    source, library = folder / "kernel.c", folder / "kernel.so"
    module.save(source)
    assert source.read_text() == module.get_source()
    subprocess.run(["g++", "-fsyntax-only", "-Wall", "-Werror", "-xc++", source], check=True)
    command = ["gcc", "-std=c99", *STRICT, "-shared", "-fPIC", "-o", library, source, *more, "-lm"]
    subprocess.run(command, check=True)
    outputs = [poisoned(each) for each in like]
    pointers = [ctypes.c_void_p(each.ctypes.data) for each in (*inputs, *outputs)]
    assert ctypes.CDLL(library).default_function_kernel(*pointers, *sizes) == status
    return outputs


@pytest.mark.parametrize("target", ["c", "stackvm", "cpu"])
def test_each_name_of_the_host_runs_without_a_compiler(target, rng, monkeypatch):
    monkeypatch.setenv("PATH", "")
    a, b = whole(rng, 5, 3), whole(rng, 3, 7)
    module = check(*matmul(5, 3, 7), [a, b], a @ b, target=target)
    assert treadle.device(target) == treadle.cpu()
    assert ("#include <stdint.h>" in module.get_source()) == (target == "c")


@pytest.mark.slow
@needs_compilers
def test_a_schedule_with_symbolic_sizes_and_temporaries(rng, tmp_path):
    s, (a, b, c) = matmul(te.var("int"), te.var("malloc"), te.var("NAN"))
    tile = s.cache_write(c, "local")
    panel = s.cache_read(b, "local", [tile])
    s.cache_read(a, "global", [tile])
    _, outer, _, inner = s[c].tile(*c.op.axis, 4, 8)
    s[c].parallel(outer)
    s[c].vectorize(inner)
    s[tile].compute_at(s[c], outer)
    s[tile].prefetch(panel, tile.op.axis[0], 1)
    s[panel].compute_at(s[c], outer)
    x, y = whole(rng, 7, 5), whole(rng, 5, 11)
    (result,) = run_text(treadle.build(s, [a, b, c], "c"), tmp_path, [x, y], [x @ y], (7, 5, 11))
    np.testing.assert_array_equal(result, x @ y)


@pytest.mark.slow
@needs_compilers
def test_values_of_every_kind(rng, tmp_path):
    bits = np.arange(2**16, dtype="uint16")
    x = (rng.standard_normal(2**16) * 10.0 ** rng.integers(-9, 6, 2**16)).astype("float32")
    p = rng.integers(-(2**31), 2**31, 2**16, "int32")
    arrays = [bits.view("float16"), x, p]
    half, real, integer = inputs = [te.placeholder(each.shape, each.dtype) for each in arrays]
    with np.errstate(all="ignore"):
        pairs = [
            (lambda i: half[i].astype("float32"), arrays[0].astype("float32")),
            (lambda i: real[i].astype("float16"), x.astype("float16")),
            (lambda i: real[i].astype("float64").astype("float16"), x.astype("float16")),
            (
                lambda i: real[i].astype("bfloat16").astype("float32"),
                x.astype(ml_dtypes.bfloat16).astype("float32"),
            ),
            (lambda i: te.max(te.floor(real[i]), -np.inf), np.floor(x)),
            (
                lambda i: te.min(integer[i] * 3 // 7, te.popcount(integer[i])),
                np.minimum(p * 3 // 7, np.bitwise_count(p.view("uint32"))),
            ),
            (
                lambda i: te.isnan(half[i]) | (tir.reinterpret("int32", real[i]) < 0),
                np.isnan(arrays[0]) | np.signbit(x),
            ),
        ]
    outputs = te.compute(x.shape, lambda i: [formula(i) for formula, _ in pairs])
    module = treadle.build(te.create_schedule(outputs[0].op), [*inputs, *outputs], "c")
    wanted = [each for _, each in pairs]
    for result, each in zip(run_text(module, tmp_path, arrays, wanted), wanted, strict=True):
        np.testing.assert_array_equal(result, each)


@pytest.mark.slow
@needs_compilers
def test_hand_written_code_with_vectors_atomics_and_calls(rng, tmp_path):
    def code(ins, outs):
        ib = tir.ir_builder.create()
        ib.emit(outs[0].vstore([0], ins[0].vload([0], "float32x4") * 2))
        with ib.for_range(0, 4) as i:
            size = tir.call_pure_extern("float32", "fabsf", ins[0][i])
            ib.emit(tir.atomic_add(outs[0][0], size))
        ib.emit(tir.call_extern("int32", "negate", outs[0].access_ptr("rw", offset=3)))
        return ib.get()

    a = te.placeholder((4,), name="a")
    b = te.extern((4,), [a], code)
    c = te.compute((4,), lambda i: b[i])
    s = te.create_schedule(c.op)
    s[c].pragma(c.op.axis[0], "import_llvm", "define i32 @negate(ptr %p) {\n ret i32 0\n}")
    (tmp_path / "negate.c").write_text("int negate(float* p) { *p = -*p; return 0; }")
    x = whole(rng, 4)
    wanted = 2 * x * np.float32([1, 1, 1, -1]) + np.float32([np.abs(x).sum(), 0, 0, 0])
    module = treadle.build(s, [a, c], "c")
    (result,) = run_text(module, tmp_path, [x], [x], more=[tmp_path / "negate.c"])
    np.testing.assert_array_equal(result, wanted)


def test_a_call_of_python_runs_but_has_no_text(rng):
    treadle.register_func("c_target.copy", lambda x, y: y.copyfrom(x), override=True)
    a = te.placeholder((4,), name="a")
    b = te.extern((4,), [a], lambda ins, outs: tir.call_packed("c_target.copy", *ins, *outs))
    x = whole(rng, 4)
    module = check(te.create_schedule(b.op), [a, b], [x], x, target="c")
    with pytest.raises(TargetError, match="cannot be written in C"):
        module.get_source()
    assert "define" in module.get_source("ll")


@pytest.mark.slow
@needs_compilers
def test_the_text_checks_the_bounds_that_are_not_proved(rng, tmp_path):
    n, m = te.var("n"), te.var("m")
    x, picks = te.placeholder((n,), name="x"), te.placeholder((m,), "int32", name="picks")
    doubled = te.compute((n,), lambda i: x[i] * 2, name="doubled")
    y = te.compute((m,), lambda i: doubled[picks[i]] + x[i], name="y")
    module = treadle.build(te.create_schedule(y.op), [x, picks, y], "c")
    values, good = whole(rng, 9), rng.integers(0, 9, 5, "int32")
    expected = 2 * values[good] + values[:5]
    (found,) = run_text(module, tmp_path, [values, good], [expected], (9, 5))
    np.testing.assert_array_equal(found, expected)
    for bad in -1, 9:
        picked = np.int32([0, 1, bad, 2, 3])
        run_text(module, tmp_path, [values, picked], [expected], (9, 5), status=2)
    run_text(module, tmp_path, [values[:4], good % 4], [expected], (4, 5), status=2)
