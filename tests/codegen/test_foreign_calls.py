"""Calls to C, to LLVM intrinsics and to Python, atomics and while loops, on the CPU."""

import ctypes
import gc
import platform
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import ml_dtypes
import numpy as np
import pytest
from support.common import elementwise, line, run, whole

import treadle
from treadle import TreadleError, te, tir
from treadle.errors import AllocationError, LimitError, TargetError

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="uses x86 instructions")


def by_hand(write, *like, imports=(), name="main"):
    """The function that `write(ib, *pointers)` emits, over buffers like these arrays."""
    buffers = [tir.decl_buffer(x.shape, x.dtype, f"x{at}") for at, x in enumerate(like)]
    ib = tir.ir_builder.create()
    for each in imports:
        ib.scope_attr(None, "pragma_import_llvm", each)
    write(ib, *map(ib.buffer_ptr, buffers))
    return treadle.lower(tir.PrimFunc(buffers, ib.get()).with_attr("global_symbol", name))


def execute(write, *arrays, imports=(), target="llvm"):
    kernel = treadle.build(by_hand(write, *arrays, imports=imports), target=target)
    kernel(*arrays)
    return kernel


def build_call(call, imports=(), target="llvm"):
    """Build a kernel that only makes `call(x)`, where x holds float32."""
    function = by_hand(lambda ib, x: ib.emit(call(x)), np.ones(16, "float32"), imports=imports)
    return treadle.build(function, target=target)


@pytest.fixture
def register():
    """Registers a function for one test, and gives its name."""
    names = []

    def add(function):
        names.append(f"tests.{len(names)}")
        treadle.register_func(names[-1], function)
        return names[-1]

    yield add
    for name in names:
        treadle.runtime.remove_global_func(name)


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setenv("TREADLE_NUM_THREADS", "4")


# ---- While loops, atomics and vectors ----


def test_while_loop_tests_its_condition_afresh(rng):
    def euclid(ib, a, b):
        with ib.for_range(0, 50, kind="parallel") as i, ib.while_loop(b[i] != 0):
            rest = ib.let("rest", a[i] % b[i])
            a[i] = b[i]
            b[i] = rest

    a, b = rng.integers(0, 1000, (2, 50), "int32")
    b[0] = 0
    expected = np.gcd(a, b)
    execute(euclid, a, b)
    np.testing.assert_array_equal(a, expected)


def test_atomic_add_loses_nothing_in_a_parallel_loop(rng, four_threads):
    dtypes = ["int8", "uint16", "int32", "int64", "float32", "float64"]
    bins = rng.integers(0, 3, 300_000, "int32")
    totals = [np.zeros(3, dtype) for dtype in dtypes]

    def count(ib, bins, *totals):
        with ib.for_range(0, 300_000, kind="parallel") as i:
            for total in totals:
                ib.emit(tir.atomic_add(tir.address_of(total[bins[i]]), 1))

    execute(count, bins, *totals)
    for total in totals:
        np.testing.assert_array_equal(total, np.bincount(bins).astype(total.dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float16, ml_dtypes.bfloat16])
def test_atomic_add_gives_each_old_value_once(dtype, four_threads):
    def draw(ib, counter, tickets):
        with ib.for_range(0, 250, kind="parallel") as i:
            tickets[i] = tir.atomic_add(tir.address_of(counter[1]), 1)

    counter, tickets = np.array([7, 2, 7], dtype), np.zeros(250, dtype)
    execute(draw, counter, tickets)
    assert counter.tolist() == [7, 252, 7]
    assert sorted(tickets.tolist()) == list(range(2, 252))


def test_reinterpret_changes_the_lane_count(rng):
    def swap(ib, small, large, small_out, large_out):
        with ib.for_range(0, 5) as i:
            large_out[i] = tir.reinterpret("int32", small.buffer.vload(4 * i, "int8x4"))
            ib.emit(small_out.buffer.vstore(4 * i, tir.reinterpret("int8x4", large[i])))

    small, large = rng.integers(-128, 128, 20, "int8"), rng.integers(-(2**31), 2**31, 5, "int32")
    small_out, large_out = np.zeros_like(small), np.zeros_like(large)
    execute(swap, small, large, small_out, large_out)
    np.testing.assert_array_equal(large_out, small.view("int32"))
    np.testing.assert_array_equal(small_out, large.view("int8"))


def test_tensor_cores_are_refused_on_a_cpu():
    def fill(ib, x):
        fragment = ib.allocate("float32", (16, 16), "fragment", scope="wmma.accumulator")
        ib.emit(tir.tvm_fill_fragment(fragment.buffer.data, 16, 16, 16, 0, 0.0))

    with pytest.raises(TreadleError, match="tensor cores"):
        execute(fill, np.ones(1, "float32"))


# ---- Calls that a condition protects ----


def test_call_in_the_unchosen_arm_is_not_made(rng, register):
    seen = []
    name = register(lambda label, i: seen.append((label, i)) or i + 100)
    x = rng.integers(-2, 3, 40, "int32")

    def choose(ib, x, out):
        with ib.for_range(0, 40) as i:
            a, b, c, d, shared = (tir.call_packed(name, label, i) for label in "abcds")
            out[0, i] = tir.Select(x[i] > 0, a, tir.Select(x[i] < 0, b, -1))
            out[1, i] = ((x[i] > 0) & (c > 120)).astype("int32")
            out[2, i] = ((x[i] > 0) | (d > 120)).astype("int32")
            out[3, i] = tir.Select(x[i] > 0, shared, 0) + tir.Select(x[i] % 2 == 1, shared, 0)

    out, value = np.full((4, 40), 91, "int32"), np.arange(100, 140)
    execute(choose, x, out)
    np.testing.assert_array_equal(out[0], np.where(x == 0, -1, value))
    np.testing.assert_array_equal(out[1], (x > 0) & (value > 120))
    np.testing.assert_array_equal(out[2], (x > 0) | (value > 120))
    np.testing.assert_array_equal(out[3], value * (x > 0) + value * (x % 2))
    made = {"a": x > 0, "b": x < 0, "c": x > 0, "d": x <= 0, "s": (x > 0) | (x % 2 == 1)}
    assert sorted(seen) == [(label, i) for label in made for i in np.flatnonzero(made[label])]


def test_call_that_a_formula_shares_is_made_once_where_it_is_needed(register):
    seen = []
    name = register(lambda x: seen.append(x) or x + 100)

    def formula(x):
        shared = tir.call_packed(name, x)
        first = tir.Select(x > 4, shared, 0)
        return tir.Select((first > 106) | (x < 2), shared * 2, first)

    x = np.arange(10, dtype="int32")
    expected = np.where((x > 6) | (x < 2), 2 * (x + 100), (x + 100) * (x > 4))
    np.testing.assert_array_equal(elementwise(formula, x, lanes=4), expected)
    assert seen == [0, 1, 5, 6, 7, 8, 9]


def test_pure_call_is_protected_too():
    def length(ib, out):
        for at, name in enumerate(["PATH", "a name that is not set"]):
            text = ib.let("text", tir.call_extern("handle", "getenv", name))
            size = tir.call_pure_extern("int64", "strlen", text)
            out[at] = tir.Select(tir.reinterpret("uint64", text) != 0, size, -1)

    out = np.zeros(2, "int64")
    execute(length, out)
    assert out[0] > 0
    assert out[1] == -1


def test_many_choices_around_a_call_do_not_explode():
    def formula(x, is_always_called=False):
        value = root = tir.call_pure_extern("float32", "cbrtf", x)
        for step in range(30):
            value = tir.Select(x > step, value + 1, 0) + tir.Select(x < -step, value * 2, 1)
        return root + value if is_always_called else value

    # Of the last iteration only 0 + 1 is left.
    assert elementwise(lambda x: formula(x, True), np.ones(4, "float32")).tolist() == [2] * 4
    with pytest.raises(LimitError, match="cbrtf"):
        elementwise(formula, np.ones(4, "float32"))


# ---- C symbols of this process ----


def test_numbers_reach_the_c_library(rng):
    x, small = rng.normal(size=64).astype("float32"), rng.integers(-128, 128, 64, "int8")

    def formula(x, small):
        return (
            tir.call_pure_extern("float32", "expm1f", x),
            tir.call_pure_extern("float64", "ldexp", x.astype("float64"), 3),
            # One symbol with three signatures. Each argument must be widened in its own way.
            tir.call_pure_extern("int32", "abs", small * small),
            tir.call_pure_extern("int32", "abs", (small * small).astype("uint8")),
            tir.call_pure_extern("int32", "abs", small > 0),
        )

    grown, scaled, signed, unsigned, truth = elementwise(formula, x, small)
    np.testing.assert_allclose(grown, np.expm1(x), rtol=1e-6)
    np.testing.assert_array_equal(scaled, x * 8)
    np.testing.assert_array_equal(signed, abs((small * small).astype("int32")))
    np.testing.assert_array_equal(unsigned, (small * small).astype("uint8"))
    np.testing.assert_array_equal(truth, small > 0)


def test_strings_and_variadic_arguments():
    text = 'a "quoted" \\00 é\n'

    def show(ib, x, out):
        numbers = x[0], x[0].astype("float16"), tir.const(-3, "int8"), tir.const(2**40, "int64")
        size = tir.const(80, "int64")
        ib.emit(
            tir.call_extern("int32", "snprintf", out, size, "%s|%.2f %g %d %ld", text, *numbers)
        )

    out = np.zeros(80, "uint8")
    execute(show, np.array([1.5], "float32"), out)
    assert out.tobytes().rstrip(b"\0").decode() == f"{text}|1.50 1.5 -3 {2**40}"


def test_handles_and_symbols_that_generated_code_uses_too(rng):
    count = 10_000
    size = tir.const(4 * count, "int64")

    def round_trip(ib, x, out):
        block = ib.let(
            "block", tir.call_extern("handle", "aligned_alloc", tir.const(4, "int64"), size)
        )
        ib.emit(tir.call_extern("handle", "memcpy", block, x, size))
        with ib.for_range(0, 3, kind="parallel") as row:
            temporary = ib.allocate("float32", count, "temporary")
            ib.emit(tir.call_extern("int32", "memcpy", temporary, block, size))
            with ib.for_range(0, count) as i:
                out[row, i] = tir.call_extern("float32", "atanf", temporary[i]) + te.atan(x[i])
        ib.emit(tir.call_extern("int32", "free", block))

    x, out = rng.normal(size=count).astype("float32"), np.zeros((3, count), "float32")
    execute(round_trip, x, out)
    np.testing.assert_allclose(out, np.tile(2 * np.arctan(x), (3, 1)), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_library_that_the_user_loads(rng, tmp_path):
    (tmp_path / "mix.c").write_text("""
        double treadle_test_mix(signed char a, float b, unsigned short c, double d, _Bool e, long f,
                                const float *g, int h, signed char i, _Bool j, short k) {
            return a + 2 * b + 3 * c + 4 * d + 5 * e + 6 * f + 7 * g[1] + 8 * h + 9 * i + 10 * j
                + 11 * k;
        }
        _Bool treadle_test_odd(int x) { return x & 1; }
        signed char treadle_test_low(int x) { return x; }
    """)
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-o", "mix.so", "mix.c"], cwd=tmp_path, check=True
    )
    dtypes = [
        "int8",
        "float32",
        "uint16",
        "float64",
        "bool",
        "int64",
        "float32",
        "int32",
        "int8",
        "bool",
        "int16",
    ]
    x, out = whole(rng, 12), np.zeros(3)

    def mix(ib, x, out):
        operands = [x[at].astype("int32").astype(dtype) for at, dtype in enumerate(dtypes)]
        operands[6] = tir.address_of(x[5])
        out[0] = tir.call_extern("float64", "treadle_test_mix", *operands)
        out[1] = tir.call_extern("bool", "treadle_test_odd", 0x302).astype("float64")
        out[2] = tir.call_extern("int8", "treadle_test_low", 0x3FE).astype("float64")

    with pytest.raises(TreadleError, match="RTLD_GLOBAL"):
        execute(mix, x, out)
    ctypes.CDLL(tmp_path / "mix.so", ctypes.RTLD_GLOBAL)
    execute(mix, x, out)
    terms = [float(x[at].astype("int32").astype(dtype)) for at, dtype in enumerate(dtypes)]
    assert out.tolist() == [np.dot(terms, range(1, 12)), 0, -2]


@pytest.mark.parametrize(
    "name",
    [
        "missing",
        'a"b\\ c\n',
        "abs\0x",
        "名前",
        "\ud800",
        "llvm.trap",
        "treadle_kernel_main",
        "environ",
    ],
)
def test_symbol_that_is_no_function_is_refused_with_its_line(name):
    with pytest.raises(TreadleError) as caught:
        build_call(lambda x: tir.call_extern("int32", name, x))
    assert str(caught.value).startswith(line(-1))
    assert repr(name) in str(caught.value)


# ---- Imports ----

# As clang 14 writes it, with typed pointers, and for another processor than the target.
SCALE = """
source_filename = "scale.c"
@calls = dso_local local_unnamed_addr global i32 0, align 4

define dso_local void @scale(float* nocapture noundef %0, i8 noundef signext %1) #0 {
  %3 = load float, float* %0, align 4
  %4 = sitofp i8 %1 to float
  %5 = fmul float %3, %4
  %6 = call float @cbrtf(float %5)
  store float %6, float* %0, align 4
  %7 = load i32, i32* @calls, align 4
  %8 = add nsw i32 %7, 1
  store i32 %8, i32* @calls, align 4
  ret void
}
define dso_local i32 @count() #0 {
  %1 = load i32, i32* @calls, align 4
  ret i32 %1
}
define fastcc <8 x float> @square(<8 x float> %x) #0 {
  %y = fmul <8 x float> %x, %x
  ret <8 x float> %y
}
define half @negate(half %x) #0 {
  %y = fneg half %x
  ret half %y
}
define float @atanf(float %x) #0 {
  ret float 42.0
}
define void @never_called() #0 {
  call void @nowhere()
  ret void
}
declare dso_local float @cbrtf(float)
declare void @nowhere()
attributes #0 = { nounwind "target-cpu"="knl" "target-features"="+avx512f" }
"""


def constant_function(value):
    return f"define i32 @answer() {{\n  ret i32 {value}\n}}\n"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "ll", "bc", "twice"])
def test_imported_functions_are_called_and_inlined(rng, tmp_path, form):
    (tmp_path / "scale.ll").write_text(SCALE)
    (tmp_path / "scale.bc").write_bytes(llvm.parse_assembly(SCALE).as_bitcode())
    imports = {"text": [SCALE], "twice": [SCALE, str(tmp_path / "scale.ll"), SCALE]}

    def use(ib, x, squares, out):
        ib.emit(
            squares.buffer.vstore(
                0, tir.call_extern("float32x8", "square", x.buffer.vload(0, "float32x8"))
            )
        )
        with ib.for_range(0, 8) as i:
            ib.emit(tir.call_extern("int32", "scale", tir.address_of(x[i]), tir.const(-3, "int8")))
        out[0] = tir.call_extern("int32", "count").astype("float32")
        out[1] = tir.call_extern("float16", "negate", out[1].astype("float16")).astype("float32")
        out[2] = tir.call_extern("float32", "atanf", out[2])
        out[3] = te.atan(out[3])

    x, squares, out = whole(rng, 8), np.zeros(8, "float32"), np.ones(4, "float32")
    given = x.copy()
    kernel = execute(use, x, squares, out, imports=imports.get(form, [f"{tmp_path}/scale.{form}"]))
    np.testing.assert_array_equal(squares, given**2)
    np.testing.assert_allclose(x, np.cbrt(-3 * given), rtol=1e-6)
    np.testing.assert_allclose(out, [8, -1, 42, np.pi / 4], rtol=1e-6)
    assert "scale(" not in kernel.get_source()


def test_each_function_of_a_module_has_its_own_imports():
    def answer(ib, out):
        out[0] = tir.call_extern("int32", "answer")

    out, values = np.zeros(1, "int32"), {"first": 5, "second": 6, "third": 5}
    module = treadle.build(
        [by_hand(answer, out, imports=[constant_function(v)], name=k) for k, v in values.items()]
    )
    assert {name: run(module[name], [], out)[0] for name in values} == values


def test_imports_call_each_other():
    caller = "declare i32 @answer()\ndefine i32 @ask() {\n %x = call i32 @answer()\n ret i32 %x\n}"

    def ask(ib, out):
        out[0] = tir.call_extern("int32", "ask")

    out = np.zeros(1, "int32")
    execute(ask, out, imports=[caller, constant_function(17)])
    assert out[0] == 17


@pytest.mark.slow
def test_a_later_import_may_repeat_what_an_earlier_one_defines():
    def text(value, number):
        return (
            f"@table = constant i32 {value}\nattributes #{number} = {{ nounwind }}\n"
            f"define i32 @answer() #{number} {{\n %x = load i32, ptr @table\n ret i32 %x\n}}\n"
        )

    def ask(ib, out):
        out[0] = tir.call_extern("int32", "ask")

    caller, out = "define i32 @ask() {\n %x = call i32 @answer()\n ret i32 %x\n}", np.int32([0])
    execute(ask, out, imports=[text(17, 0), text(17, 1) + caller, text(17, 0)])
    assert out[0] == 17
    with pytest.raises(TreadleError, match="clashes"):
        execute(ask, out, imports=[text(17, 0), text(18, 0) + caller])


def defining_answer(body, before=""):
    return f"{before}\ndefine i32 @answer() {{\n{body}\n}}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "complaint"),
    [
        (["int answer() { return 1; }"], "line 1: expected top-level entity"),
        ([defining_answer("%x = add i32 %y, 1\n%y = add i32 %x, 1\nret i32 %x")], "dominate"),
        (["no/such/file.bc"], "cannot read 'no/such/file.bc': No such file"),
        ([constant_function(1) + "\0"], "null character"),
        ([constant_function(1), constant_function(2)], "clashes.*answer"),
        (['target triple = "riscv32-unknown-linux-gnu"'], "it is for riscv32"),
        (['target triple = "x86_64-pc-windows-msvc"'], "it is for x86_64-pc-windows"),
        # LLVM's parser aborts on this one.
        ([defining_answer("%x = call i32 @llvm.x86.avx2.pabs.d()\nret i32 %x")], "cannot use"),
        ([defining_answer('call void asm sideeffect "nonsense", ""()\nret i32 0')], "nonsense"),
        (
            [defining_answer("%x = call i32 @absent()\nret i32 %x", "declare i32 @absent()")],
            "unknown symbol 'absent'",
        ),
        (
            [
                defining_answer(
                    "%x = load volatile i32, ptr @t\nret i32 %x", "@t = thread_local global i32 1"
                )
            ],
            "thread-local",
        ),
        ([constant_function(1).replace("answer", "answers")], "the imports define answers"),
    ],
)
def test_bad_import_is_refused(imports, complaint):
    with pytest.raises(TreadleError, match=complaint) as caught:
        build_call(lambda x: tir.call_extern("int32", "answer"), imports)
    assert caught.value.source.file == __file__


def test_file_that_is_not_bitcode_is_refused(tmp_path):
    (tmp_path / "cut.bc").write_bytes(llvm.parse_assembly(SCALE).as_bitcode()[:200])
    with pytest.raises(TreadleError, match="import_llvm cannot use"):
        build_call(lambda x: tir.call_extern("int32", "count"), [str(tmp_path / "cut.bc")])


@pytest.mark.parametrize(
    ("dtype", "operands"),
    [
        ("int32", lambda x: [x]),
        ("int32", lambda x: [x, 3]),
        ("int32", lambda x: [x[0], tir.const(3, "int8")]),
        ("int32", lambda x: [x, tir.const(3, "int8"), 1]),
        ("float32", lambda x: [x, tir.const(3, "int8")]),
    ],
)
def test_call_must_agree_with_the_imported_definition(dtype, operands):
    with pytest.raises(TreadleError, match=r"scale is called as .* is \(ptr, i8\) -> void"):
        build_call(lambda x: tir.call_extern(dtype, "scale", *operands(x)), [SCALE])


# ---- LLVM intrinsics ----


def test_intrinsics_with_and_without_a_suffix_or_a_count(rng):
    bits, x = rng.integers(0, 2**32, 32, "uint32"), whole(rng, 32)
    call = tir.call_llvm_pure_intrin

    def formula(bits, x):
        return (
            call("uint32", "llvm.ctpop.i32", bits),
            call("uint32", "llvm.ctpop", tir.const(1, "uint32"), bits),
            call("uint32", "llvm.umin", tir.const(1, "uint32"), bits),
            call("uint32", "llvm.ctpop", tir.const(7, "uint32")),
            call("uint32", "llvm.bswap", tir.const(0, "uint32"), bits),
            call("uint32", "llvm.ctlz", bits, tir.const(0, "bool")),
            call("float32", "llvm.fma", x, x, x),
            call("float64", "llvm.fma", *[x.astype("float64")] * 3),
            # This one becomes a call to the compiler's own library.
            call("float32", "llvm.powi", x, (bits % 3).astype("int32")),
            call("float16", "llvm.fabs", x.astype("float16")),
            call("bfloat16", "llvm.fabs", x.astype("bfloat16")),
        )

    ones, leading = np.bitwise_count(bits), [32 - int(each).bit_length() for each in bits]
    expected = [ones, ones, bits > 0, 3, bits.byteswap(), leading, x * x + x, x * x + x]
    expected += [x ** (bits % 3), abs(x), abs(x)]
    for result, wanted in zip(elementwise(formula, bits, x), expected, strict=True):
        np.testing.assert_array_equal(result.astype("float64"), wanted)


def test_intrinsics_on_vectors_and_pointers(rng):
    def use(ib, x, out):
        ib.emit(tir.call_llvm_intrin("int32", "llvm.prefetch", tir.const(1, "uint32"), x, 0, 3, 1))
        size, is_volatile = tir.const(12, "int64"), tir.const(0, "bool")
        ib.emit(tir.call_llvm_intrin("handle", "llvm.memcpy", out, x, size, is_volatile))
        out[3] = tir.call_llvm_pure_intrin(
            "int32", "llvm.vector.reduce.add", x.buffer.vload(1, "int32x7")
        )

    x, out = whole(rng, 8, dtype="int32"), np.full(4, 91, "int32")
    execute(use, x, out)
    assert out.tolist() == [*x[:3], x[1:].sum()]


@on_x86
def test_common_intrinsics_need_no_second_process(rng, monkeypatch):
    def use(ib, x, out):
        pair = x.buffer.vload(0, "int16x8"), x.buffer.vload(8, "int16x8")
        sums = tir.call_llvm_pure_intrin(
            "int32x4", "llvm.x86.sse2.pmadd.wd", tir.const(2, "uint32"), *pair
        )
        ib.emit(
            out.buffer.vstore(0, tir.call_llvm_pure_intrin("int32x4", "llvm.ctpop.v4i32", sums))
        )

    monkeypatch.setattr(sys, "executable", "/no/such/python")
    x, out = whole(rng, 16, dtype="int16"), np.full(4, 91, "int32")
    execute(use, x, out)
    sums = (x[:8] * x[8:]).reshape(4, 2).sum(1).astype("uint32")
    np.testing.assert_array_equal(out, np.bitwise_count(sums))
    with pytest.raises(TargetError, match="cannot run '/no/such/python'"):
        build_call(lambda x: tir.call_llvm_intrin("float32", "llvm.canonicalize", x[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "name", "operands", "complaint"),
    [
        ("float32", "llvm.nonsense", lambda x: [x[0]], "unknown LLVM intrinsic"),
        ("float32", "sqrt", lambda x: [x[0]], "unknown LLVM intrinsic"),
        ("float32", 'llvm.sqrt"(\n', lambda x: [x[0]], "unknown LLVM intrinsic"),
        ("float32", "llvm.fma", lambda x: [x[0], x[1]], r"as \(float32, float32\) -> float32"),
        ("float32", "llvm.ctpop", lambda x: [x[0]], "cannot be called as"),
        ("int32", "llvm.ctlz", lambda x: [1, x[0] > 0], "must be a constant"),
        ("int32", "llvm.x86.ssse3.pabs.d.128", lambda x: [], "cannot be called as"),
        ("int32", "llvm.nvvm.read.ptx.sreg.tid.x", lambda x: [], "cannot run"),
    ],
)
def test_bad_intrinsic_is_refused_with_its_line(dtype, name, operands, complaint):
    with pytest.raises(TreadleError, match=complaint) as caught:
        build_call(lambda x: tir.call_llvm_intrin(dtype, name, *operands(x)))
    assert str(caught.value).startswith(line(-1))


@on_x86
def test_intrinsic_is_checked_against_the_target_and_not_the_host():
    def call(x):
        wide = tir.reinterpret("int16x32", x.buffer.vload(0, "float32x16"))
        sums = tir.call_llvm_intrin("int32x16", "llvm.x86.avx512.pmaddw.d.512", wide, wide)
        return x.buffer.vstore(0, tir.reinterpret("float32x16", sums))

    assert "vpmaddwd" in build_call(call, target="llvm -mcpu=skylake-avx512").get_source("asm")
    with pytest.raises(TargetError, match=r"haswell cannot run llvm\.x86\.avx512\.pmaddw"):
        build_call(call, target="llvm -mcpu=haswell")


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize(
    ("name", "last"),
    # LLVM aborts on the first, and would emit the second.
    [("llvm.x86.avx512.vpdpbusd.256", []), ("llvm.x86.avx512.pternlog.d.256", [7])],
)
def test_intrinsic_that_the_processor_lacks(name, last):
    def call(x):
        lanes = tir.reinterpret("int32x8", x.buffer.vload(0, "float32x8"))
        return tir.call_llvm_intrin("int32x8", name, lanes, lanes, lanes, *last)

    build_call(call, target="llvm -mcpu=cascadelake -mattr=+avx512vnni")
    with pytest.raises(TargetError, match="haswell cannot run"):
        build_call(call, target="llvm -mcpu=haswell")


# ---- Python functions ----


def test_registry():
    @treadle.register_func
    def tests_bare():
        pass

    named = treadle.register_func("tests.named")(len)
    assert (treadle.get_global_func("tests_bare"), named) == (tests_bare, len)
    with pytest.raises(TreadleError, match="override=True"):
        treadle.register_func("tests.named", abs)
    assert treadle.get_global_func("tests.named") is len
    treadle.register_func("tests.named", abs, override=True)
    assert treadle.get_global_func("tests.named") is abs
    for name in ("tests_bare", "tests.named"):
        treadle.runtime.remove_global_func(name)
        assert treadle.get_global_func(name, allow_missing=True) is None
        for use in (treadle.get_global_func, treadle.runtime.remove_global_func):
            with pytest.raises(TreadleError, match=name):
                use(name)
    for bad in [(3, len), ("tests.number", 3)]:
        with pytest.raises(TreadleError, match="3"):
            treadle.register_func(*bad)


def test_function_is_looked_up_at_each_call(register):
    def ask(ib, out):
        out[0] = tir.call_packed("tests.0")

    out = np.zeros(1, "int32")
    kernel = treadle.build(by_hand(ask, out))
    with pytest.raises(TreadleError, match=rf"{line(-4)}.*'tests\.0'"):
        kernel(out)
    name = register(len)
    for result, expected in [(-5, -5), (None, 0), (True, 1), (np.uint8(200), 200), (2.75, 2)]:
        treadle.register_func(name, lambda result=result: result, override=True)
        assert run(kernel, [], out)[0] == expected
    for result in ["7", 2**31, float("nan"), [1, 2], object()]:
        treadle.register_func(name, lambda result=result: result, override=True)
        with pytest.raises(TreadleError, match="cannot be converted to int32"):
            kernel(out)


def test_scalars_arrive_as_python_values(register):
    seen = []
    name = register(lambda *values: seen.extend(values) or "a result that is not used")
    numbers = {"int8": -3, "uint64": 2**64 - 1, "bool": True, "float16": 1.5, "bfloat16": -2.0}
    numbers |= {"float32": 0.25, "float64": 0.1}

    def send(ib, x):
        constants = [tir.const(value, dtype) for dtype, value in numbers.items()]
        vector = x.buffer.vload(1, "float32x3")
        ib.emit(tir.call_packed(name, vector, *constants, "int32", "é\0", tir.address_of(x[2])))

    x = np.arange(4, dtype="float32")
    execute(send, x)
    expected = [*numbers.values(), "int32", "é\0", x.ctypes.data + 8]
    assert [(type(each), each) for each in seen[1:]] == [(type(each), each) for each in expected]
    assert seen[0].tolist() == [1, 2, 3]


def extern_stage(x, name):
    call = lambda ins, outs: tir.call_packed(name, ins[0], outs[0])  # noqa: E731
    return te.extern(x.shape, [x], call, name="middle")


def between_stages(name, size):
    """x + 1, then the Python function, then a doubling."""
    x = te.placeholder((size,), name="x")
    first = te.compute(x.shape, lambda i: x[i] + 1, name="first")
    middle = extern_stage(first, name)
    last = te.compute(x.shape, lambda i: middle[i] * 2, name="last")
    return te.create_schedule(last.op), x, first, last


def on_cpu(name, size):
    s, x, _, last = between_stages(name, size)
    return treadle.build(s, [x, last])


def reverse(source, result):
    result.copyfrom(source.numpy()[::-1])


def test_arrays_share_the_callers_memory_and_inputs_are_read_only(rng, register):
    seen = []
    x = te.placeholder((te.var("n"), 3), "float32x2", name="x")
    y = extern_stage(x, register(lambda *arrays: seen.extend(arrays) or reverse(*arrays)))
    kernel = treadle.build(te.create_schedule(y.op), [x, y])
    for rows in (0, 5):
        given, out = whole(rng, rows, 3, 2), treadle.nd.empty((rows, 3), "float32x2")
        kernel(given, out)
        np.testing.assert_array_equal(out.numpy(), given[::-1])
    source, result = seen[2:]
    assert isinstance(source, treadle.nd.NDArray)
    assert (source.shape, source.dtype, source.device) == ((5, 3), "float32x2", treadle.cpu())
    assert np.shares_memory(source, given)
    assert np.shares_memory(result, out)
    with pytest.raises(TreadleError, match="read-only"):
        source.copyfrom(given)
    with pytest.raises(TreadleError, match=r"takes 2 arguments \(x, middle\)"):
        kernel(given)


def test_strided_regions_from_a_parallel_loop(rng, register, four_threads):
    name = register(lambda source, result: result.copyfrom(-source.numpy()))

    def negated(shape):
        x = te.placeholder(shape, name="x")
        return x, te.compute(shape, lambda i, j: -x[i, j], name="y")

    tile = negated((2, 4))
    binds = {t: tir.decl_buffer((2, 4), strides=[te.var("s"), 1], offset_factor=1) for t in tile}
    intrinsic = te.decl_tensor_intrin(
        tile[1].op, lambda ins, outs: tir.call_packed(name, *ins, *outs), binds=binds
    )
    x, y = negated((40, 12))
    s = te.create_schedule(y.op)
    rows, _, inner, _ = s[y].tile(*y.op.axis, 2, 4)
    s[y].tensorize(inner, intrinsic)
    s[y].parallel(rows)
    given = whole(rng, 40, 12)
    np.testing.assert_array_equal(run(treadle.build(s, [x, y]), [given], given), -given)


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 1 << 20])
def test_kept_arrays_outlive_the_temporaries(rng, register, size):
    kept = []

    def keep(source, result):
        reverse(source, result)
        kept.append((source, np.asarray(result)[1:], np.from_dlpack(result)))

    kernel, inputs = on_cpu(register(keep), size), [whole(rng, size) for _ in range(3)]
    for x in inputs:
        np.testing.assert_array_equal(run(kernel, [x], x), 2 * (x[::-1] + 1))
    del kernel
    gc.collect()
    for x, (source, view, shared) in zip(inputs, kept, strict=True):
        np.testing.assert_array_equal(source.numpy(), x + 1)
        np.testing.assert_array_equal(view, x[-2::-1] + 1)
        np.testing.assert_array_equal(shared, x[::-1] + 1)


@pytest.mark.parametrize("kind", ["serial", "parallel"])
@pytest.mark.parametrize("error", [ZeroDivisionError("mine"), KeyboardInterrupt(), SystemExit(3)])
def test_exception_comes_back_as_it_is(register, four_threads, kind, error):
    calls, failing = [], {60}

    def step(i, temporary):
        calls.append(i)
        if i in failing:
            raise error

    name = register(step)

    def steps(ib, out):
        with ib.for_range(0, 64, kind=kind) as i:
            ib.emit(tir.call_packed(name, i, ib.allocate("float32", 10, "temporary")))
            out[i] = 1

    out = np.zeros(64, "int32")
    kernel = treadle.build(by_hand(steps, out))
    with pytest.raises(type(error)) as caught:
        kernel(out)
    assert caught.value is error
    assert "step" in [each.name for each in caught.traceback]
    assert out[60] == 0
    assert kind == "parallel" or calls == list(range(61))
    failing.clear()
    assert run(kernel, [], out).tolist() == [1] * 64


def test_temporaries_are_freed_after_an_exception(register):
    kernel, x = on_cpu(register(lambda *_: 1 / 0), 50_000), np.ones(50_000, "float32")
    out = x.copy()
    tracemalloc.start()
    try:
        for _ in range(20):
            try:
                kernel(x, out)
            except ZeroDivisionError:
                out[0] += 1
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert out[0] == 21
    assert held < x.nbytes < peak < 3 * x.nbytes


def test_temporary_that_is_too_large_is_named(register):
    n, name = te.var("n", "int64"), register(len)
    ib = tir.ir_builder.create()
    ib.emit(tir.call_packed(name, ib.allocate("float32", n, "vast")))
    with pytest.raises(AllocationError, match="vast"):
        treadle.build(tir.PrimFunc([n], ib.get()))(2**50)


def test_functions_call_kernels_from_several_threads(rng, register, four_threads):
    inner, meeting = on_cpu(register(reverse), 6), threading.Barrier(3, timeout=60)

    def row(i, x, out):
        if i == 0:
            meeting.wait()
        if x.numpy()[i, 0] == 99:
            raise LookupError(i)
        inner(np.asarray(x)[i], np.asarray(out)[i])

    name = register(row)

    def rows(ib, x, out):
        with ib.for_range(0, 30, kind="parallel") as i:
            ib.emit(tir.call_packed(name, i, x, out))

    inputs = [whole(rng, 30, 6) for _ in range(3)]
    inputs[1][29, 0] = 99
    outer = treadle.build(by_hand(rows, *inputs[:2]))

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(run, outer, [x], x) for x in inputs]
    assert isinstance(futures[1].exception(), LookupError)
    for at in (0, 2):
        np.testing.assert_array_equal(futures[at].result(), 2 * (inputs[at][:, ::-1] + 1))


# ---- Python between the kernels of a GPU module ----


def on_gpu(name, target):
    s, x, first, last = between_stages(name, 24)
    for stage in (first, last):
        s[stage].bind(stage.op.axis[0], te.thread_axis("threadIdx.x"))
    return treadle.build(s, [x, last], target)


def test_python_gets_device_arrays_between_kernels(rng, register, gpu):
    (target, device), kept = gpu, []
    name = register(lambda *arrays: kept.append(arrays[0]) or reverse(*arrays))
    kernel, out = on_gpu(name, target), treadle.nd.empty(24, "float32", device)
    inputs = [whole(rng, 24) for _ in range(3)]
    for x in inputs:
        kernel(treadle.nd.array(x, device), out)
        np.testing.assert_array_equal(out.numpy(), 2 * (x[::-1] + 1))
    for x, source in zip(inputs, kept, strict=True):
        assert source.device == device
        np.testing.assert_array_equal(source.numpy(), x + 1)
    with pytest.raises(TreadleError, match="read-only"):
        kept[0].copyfrom(x)
    with pytest.raises(TreadleError, match="read-only"):
        kernel(out, kept[0])
    treadle.register_func(name, lambda *_: 1 / 0, override=True)
    with pytest.raises(ZeroDivisionError):
        kernel(treadle.nd.array(x, device), out)


def test_python_steers_the_host_loops_of_a_gpu(register):
    seen = []
    is_short, note = register(lambda x: x.numpy().sum() < 20), register(seen.append)

    def grow(ib, x):
        thread = te.thread_axis("threadIdx.x")
        with ib.while_loop(tir.call_packed(is_short, x) != 0), ib.new_scope():
            ib.scope_attr(thread, "thread_extent", 4)
            x[thread] = x[thread] + 2
        with ib.for_range(0, 3, kind="parallel") as i:
            ib.emit(tir.call_packed(note, i))

    x = treadle.nd.array(np.zeros(4, "float32"), treadle.simulator())
    execute(grow, x, target="cuda")
    assert (x.numpy().tolist(), seen) == ([6] * 4, [0, 1, 2])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: tir.call_packed("anything", x[0]),
        lambda x: tir.call_packed("anything", tir.address_of(x[0])),
        lambda x: tir.call_extern("int32", "puts", "text"),
        lambda x: tir.call_llvm_intrin("int32", "llvm.ctpop", 3),
    ],
)
def test_host_of_a_gpu_can_do_nothing_else(call):
    with pytest.raises(TreadleError, match=r"device|kernel"):
        build_call(call, target="cuda")
