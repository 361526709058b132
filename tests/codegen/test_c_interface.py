"""Exported CPU libraries, called from C, C++ and ctypes."""

import ctypes
import importlib.util
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.c_caller import (
    Status,
    call,
    execute,
    library,
    needs_compiler,
    scalar,
    scaled_sum,
    tensor,
)
from support.common import line, matmul, poisoned, whole
from support.gpu_modules import DTYPES
from support.paths import ROOT

import treadle
from treadle import te, tir
from treadle.codegen.library import processor
from treadle.codegen.library.writer import Unit
from treadle.codegen.llvm.machine import NativeCode
from treadle.runtime.execution_engine import LoadedCode
from treadle.target.cpu import host_processor

pytestmark = needs_compiler
x86_only = pytest.mark.skipif(not processor.IS_X86, reason="only x86 code tests its processor")
EXAMPLE = ROOT / "examples" / "cpp"
STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Werror"
ODD_NAME = 'x */ "%s%n" \\\n??/ é /*'


def _echo():
    scalars = [te.var(f"a_{dtype}", dtype) for dtype in DTYPES]
    outs = [te.compute((), (lambda var: lambda: var)(each), name="int") for each in scalars]
    return te.create_schedule([each.op for each in outs]), [*scalars, *outs]


def _doubling(dtype="float32", size="int32", name="x"):
    x = te.placeholder((te.var("n", size),), dtype, name=name)
    y = te.compute(x.shape, lambda i: x[i] + x[i], name="y")
    return te.create_schedule(y.op), [x, y]


def _huge_temporary():
    n = te.size_var("n", "int64")
    big = te.compute((n, n), lambda i, j: (i ^ j).astype("int32"), name="big")
    rows, columns = te.reduce_axis((0, n)), te.reduce_axis((0, n))
    total = te.compute((), lambda: te.sum(big[rows, columns], axis=[rows, columns]), name="total")
    return te.create_schedule(total.op), [n, total]


BIG_LINE = line(-6)


def _asking_python():
    out = te.extern((1,), [], lambda _, outs: tir.call_packed("tests.fill", outs[0]), dtype="int32")
    return te.create_schedule(out.op), [out]


def _prefix():
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute((te.var("m"),), lambda i: x[i], name="y")
    return te.create_schedule(y.op), [x, y]


@pytest.fixture(scope="module")
def module():
    programs = {
        "product": matmul(te.var("rows"), te.var("depth"), 3),
        "echo": _echo(),
        "vectors": _doubling("float32x4"),
        "narrow": _doubling(size="int8"),
        "huge": _huge_temporary(),
        "prefix": _prefix(),
        "asks": _asking_python(),
        ODD_NAME: _doubling(name=ODD_NAME * 60),
        **{name: _doubling() for name in ("a-b", "a_b", "parallel_for", "kernel_echo", "main")},
    }
    lowered = [treadle.lower(*each, name=name) for name, each in programs.items()]
    made = treadle.build(lowered, verify=True)
    made.import_module(scaled_sum())
    return made


@pytest.fixture(scope="module")
def lib(module, tmp_path_factory):
    return library(module, tmp_path_factory.mktemp("library"))


def test_the_cpp_example_runs_without_python(tmp_path):
    execute(sys.executable, EXAMPLE / "export.py", tmp_path / "out")
    command = re.search(r"c\+\+ .*", (EXAMPLE / "main.cpp").read_text())[0].replace("'", "").split()
    command[command.index("main.cpp")] = EXAMPLE / "main.cpp"
    execute(*command, *STRICT, cwd=tmp_path)
    assert execute(tmp_path / "out" / "main", env={"TREADLE_NUM_THREADS": "3"}).splitlines() == [
        "all 100003 sums are right",
        "refused: argument 3 (c) of vector_sum must have the shape (n,): dimension 0 is 5, and "
        "must be 100003, since n is dimension 0 of a",
    ]
    needs = execute("ldd", tmp_path / "out" / "libvector_sum.so")
    assert "libc." in needs and not re.search("(?i)python|llvm", needs)


def test_the_header_is_strict_c_and_cpp_whatever_the_names(module, lib, tmp_path):
    module.save(tmp_path / "module.h")
    text = module.get_source("h")
    assert re.findall(r"TREADLE_(\w+) = (\d+)", text) == [(s.name, str(s.value)) for s in Status]
    names = re.findall(r"TreadleStatus (\w+)\(", text)
    assert len(set(names)) == 14 and all(hasattr(lib, name) for name in names)
    assert {"treadle_a_b", "treadle_a_b_2", "treadle_parallel_for_2", "treadle_main"} < {*names}
    (tmp_path / "other.h").write_text(scaled_sum("other").get_source("h"))
    includes = ["", '#include "other.h"\n#include "module.h"\n']
    if torch := importlib.util.find_spec("torch"):
        includes.append(f'#include "{Path(torch.origin).parent}/include/ATen/dlpack.h"\n')
    for first in includes:
        source = (
            f'{first}#include "module.h"\ntypedef char size[sizeof(DLTensor) == 48 ? 1 : -1];\n'
        )
        for language in ("-xc", "-std=c99"), ("-xc++", "-std=c++11"):
            execute("gcc", *language, *STRICT, "-fsyntax-only", "-", input=source, cwd=tmp_path)


def test_offsets_spelt_out_strides_and_odd_addresses_are_fine(lib, rng):
    a, b = whole(rng, 5, 7), whole(rng, 7, 3)
    raw = np.zeros(1 + a.nbytes, np.uint8)
    raw[1:] = a.view(np.uint8).ravel()
    c = poisoned(a @ b)
    given = tensor(a, data=raw.ctypes.data, byte_offset=1), tensor(b, strides=(3, 1), device_type=3)
    assert call(lib.treadle_product, *given, c) == (Status.OK, "")
    np.testing.assert_array_equal(c, a @ b)
    # A dimension of one may have any stride, inputs may overlap, and neighbours may touch.
    both = np.append(b.ravel(), poisoned(b[0]))
    given = tensor(both, ndim=2, shape=(1, 7), strides=(99, 1)), both[:21].reshape(7, 3)
    assert lib.treadle_product(given[0], tensor(given[1]), tensor(both[None, 21:]), None) == 0
    np.testing.assert_array_equal(both[21:], both[:7] @ b)
    empty = tensor(np.zeros((0, 7), "float32"), data=None, strides=(0, 0))
    assert call(lib.treadle_product, empty, b, tensor(c, shape=(0, 3), data=None))[0] == Status.OK


@pytest.mark.parametrize(
    ("position", "changes", "status", "message"),
    [
        (1, None, Status.NULL_POINTER, "argument 2 (b) of product is null"),
        (2, {"data": None}, Status.NULL_POINTER, "argument 3 (c) of product has null data"),
        (0, {"data": None, "byte_offset": 64}, Status.NULL_POINTER, "null data"),
        (0, {"shape": None}, Status.NULL_POINTER, "null shape"),
        (1, {"code": 0}, Status.WRONG_DTYPE, "dtype float32, not {code 0, bits 32, lanes 1}"),
        (2, {"bits": 64}, Status.WRONG_DTYPE, "bits 64"),
        (0, {"lanes": 4}, Status.WRONG_DTYPE, "lanes 4"),
        (0, {"lanes": 0}, Status.WRONG_DTYPE, "lanes 0"),
        (
            1,
            {"device_type": 2},
            Status.WRONG_DEVICE,
            "on the CPU (kDLCPU), not on a device of type 2",
        ),
        (0, {"ndim": 1}, Status.WRONG_SHAPE, "shape (rows, depth), so ndim must be 2, not 1"),
        (0, {"ndim": 2**31 - 1}, Status.WRONG_SHAPE, "not 2147483647"),
        (
            1,
            {"shape": (6, 3)},
            Status.WRONG_SHAPE,
            "is 6, and must be 7, since depth is dimension 1",
        ),
        (2, {"shape": (5, 2)}, Status.WRONG_SHAPE, "(rows, 3): dimension 1 is 2, and must be 3"),
        (0, {"shape": (-5, -7)}, Status.WRONG_SHAPE, "negative size -5"),
        (0, {"shape": (2**31, 2**31)}, Status.WRONG_SHAPE, "more elements than any machine"),
        (0, {"strides": (1, 5)}, Status.WRONG_LAYOUT, "dimension 1 must be 1 elements, not 5"),
        (2, {"strides": (4, 1)}, Status.WRONG_LAYOUT, "dimension 0 must be 3 elements, not 4"),
        (2, {"byte_offset": 2**64 - 4}, Status.WRONG_LAYOUT, "byte_offset -4"),
    ],
)
def test_a_bad_tensor_is_refused_and_nothing_is_written(
    lib, rng, position, changes, status, message
):
    arrays = [whole(rng, 5, 7), whole(rng, 7, 3), np.full((5, 3), 91, "float32")]
    given = list(map(tensor, arrays))
    given[position] = changes and tensor(arrays[position], **changes)
    found, text = call(lib.treadle_product, *given)
    assert found == status == lib.treadle_product(*given, None) and message in text
    assert (arrays[2] == 91).all()


@pytest.mark.parametrize("shift", [-9, 0, 9])
def test_an_output_may_share_no_byte(lib, shift):
    memory = np.ones(30, "float32")
    output = tensor(memory[:10], byte_offset=4 * (10 + shift))
    assert call(lib.treadle_add, memory[:10].copy(), memory[10:20], output) == (
        Status.OVERLAP,
        "argument 3 (c) of add is an output, and shares memory with argument 2 (b) of add",
    )
    assert (memory == 1).all()


def test_scalars_pass_by_value(lib):
    values = [True, -128, -30000, -(2**31), -(2**63), 255, 65535, 2**32 - 1, 2**64 - 1]
    values += [-0.1, 3e38, 1 / 3, 1e300]
    outs = [np.zeros((), dtype) for dtype in DTYPES]
    given = [tensor(each, shape=None) for each in outs]
    assert call(lib.treadle_echo, *map(scalar, values, DTYPES), *given)[0] == Status.OK
    assert [x.tobytes() for x in outs] == [x.tobytes() for x in map(np.array, values, DTYPES)]


def test_lanes_are_in_the_dtype_or_the_last_dimension(lib, rng):
    x, y = whole(rng, 6, 4), np.full((6, 4), 91, "float32")
    packed = tensor(x, ndim=1, lanes=4, shape=(6,), strides=(1,))
    assert call(lib.treadle_vectors, packed, y)[0] == Status.OK
    np.testing.assert_array_equal(y, 2 * x)
    assert call(lib.treadle_vectors, x.reshape(12, 2), y)[0] == Status.WRONG_SHAPE
    assert call(lib.treadle_vectors, packed, tensor(y, data=x[5:].ctypes.data))[0] == Status.OVERLAP


def test_what_a_kernel_reports_is_put_into_words(lib):
    x, total = np.zeros(200, "float32"), np.zeros((), "int32")
    status, text = call(lib.treadle_narrow, x, x.copy())
    assert status == Status.WRONG_SHAPE and text.endswith("size 200, which is too large for n")
    for size, status, text in [
        (-1, Status.WRONG_SHAPE, "argument 1 (n) of huge is a size, so it cannot be negative"),
        (2**26, Status.OUT_OF_MEMORY, f"allocate {2**54} bytes for big (declared at {BIG_LINE})"),
        (2**40, Status.OUT_OF_MEMORY, "no machine has enough memory for big"),
        (3, Status.OK, ""),
    ]:
        found = call(lib.treadle_huge, ctypes.c_int64(size), total)
        assert found[0] == status and text in found[1]
    assert total == sum(i ^ j for i in range(3) for j in range(3))
    asking = call(lib.treadle_asks, total[None])
    assert asking == (Status.NEEDS_PYTHON, "asks calls the Python function tests.fill")


def test_sizes_that_the_verifier_rules_out_are_refused_as_in_python(module, lib):
    x, y = np.ones(7, "float32"), np.zeros(1234, "float32")
    with pytest.raises(treadle.errors.ArgumentError, match="1234") as caught:
        module["prefix"](x, y)
    expected = f"{caught.value.message}; {caught.value.hint}"
    assert call(lib.treadle_prefix, x, y) == (Status.WRONG_SHAPE, expected) and not y.any()
    assert call(lib.treadle_prefix, x, y[:5])[0] == Status.OK and y.sum() == 5


def test_names_stay_text_in_a_message_of_bounded_length(lib):
    function = lib["treadle_" + re.sub("[^a-z]", "_", ODD_NAME)]
    status, text = call(function, None, None)
    assert status == Status.NULL_POINTER and text.startswith(f"argument 1 ({ODD_NAME * 30}")


def test_threads_call_at_once_and_heed_the_variable(lib, rng, monkeypatch):
    def work(size):
        a, b = np.arange(2 * size, dtype="float32").reshape(2, size)
        for _ in range(50):
            c = poisoned(a)
            assert call(lib.treadle_add, a, b, c)[0] == Status.OK and (c == a + b).all()
            assert f"must be {size}," in call(lib.treadle_add, a, b, c[1:])[1]

    monkeypatch.setenv("TREADLE_NUM_THREADS", "3")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, rng.integers(1000, 5000, 3)))
    monkeypatch.setenv("TREADLE_NUM_THREADS", "many")
    assert call(lib.treadle_add, *whole(rng, 3, 9))[0] == Status.BAD_ENVIRONMENT


UNLOADING = r"""
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include "add.h"

/* A thread that was joined may stay listed for a moment. */
static void expect_threads(int wanted) {
  for (int tries = 0; tries < 5000; tries++, usleep(1000)) {
    int count = -2;
    DIR *folder = opendir("/proc/self/task");
    while (readdir(folder)) count++;
    closedir(folder);
    if (count == wanted) return;
  }
  exit(2);
}

static void sum(void *library, int factor) {
  static float a[4001], b[4001], c[4001];
  int64_t n = 4001;
  for (int i = 0; i < n; i++) a[i] = i, b[i] = 1, c[i] = -1;
  DLTensor x = {a, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &n, NULL, 0}, y = x, z = x;
  y.data = b, z.data = c;
  __typeof__(&treadle_add) add = dlsym(library, "treadle_add");
  if (add(&x, &y, &z, NULL)) exit(3);
  for (int i = 0; i < n; i++) if (c[i] != i + factor) exit(4);
}

static void in_a_child(void *library) {
  int status;
  if (fork() == 0) {
    if (library) sum(library, 2), expect_threads(3);
    exit(0);
  }
  if (wait(&status) < 0 || status) exit(5);
}

static void *for_ever(void *library) {
  for (;;) sum(library, 1);
}

int main(void) {
  for (int round = 0; round < 20; round++) {
    void *once = dlopen("./once.so", RTLD_NOW | RTLD_GLOBAL);
    void *twice = dlopen("./twice.so", RTLD_NOW);
    sum(once, 1), sum(twice, 2), expect_threads(5);
    if (round % 2) usleep(2000);
    dlclose(once), expect_threads(3), sum(twice, 2), in_a_child(twice);
    dlclose(twice), expect_threads(1), in_a_child(NULL);
    if (dlopen("./twice.so", RTLD_NOW | RTLD_NOLOAD)) return 6;
  }
  pthread_t busy;
  pthread_create(&busy, NULL, for_ever, dlopen("./once.so", RTLD_NOW));
  expect_threads(4);
  puts("done");
}
"""


def test_each_library_has_a_pool_that_ends_with_it(tmp_path):
    scaled_sum().export_library(tmp_path / "once.so")
    for suffix in "oh":
        scaled_sum(factor=2).save(tmp_path / f"add.{suffix}")
    execute("gcc", "-shared", "-Wl,--gc-sections", "add.o", "-o", "twice.so", cwd=tmp_path)
    execute("gcc", "-xc", "-", "-ldl", "-pthread", "-o", "main", input=UNLOADING, cwd=tmp_path)
    assert execute("./main", cwd=tmp_path, env={"TVM_NUM_THREADS": "3"}) == "done\n"


def test_objects_link_statically_side_by_side(tmp_path):
    module = scaled_sum("vector_sum")
    module.export_library(tmp_path / "module.tar")
    scaled_sum("other", 2).save(tmp_path / "other.o")
    execute("tar", "xf", "module.tar", cwd=tmp_path)
    os.rename(tmp_path / "module.h", tmp_path / "vector_sum.h")
    execute("g++", EXAMPLE / "main.cpp", "-I.", "other.o", "module.o", "-pthread", cwd=tmp_path)
    assert execute("./a.out", cwd=tmp_path).startswith("all 100003 sums are right")


@x86_only
def test_a_library_finds_the_same_features_as_llvm():
    unit, host = Unit(), host_processor()
    test = processor.define_processor_check(
        unit, "everything", host.features | host.disabled
    ).function
    test.linkage = "external"
    code = LoadedCode(NativeCode(str(unit.module), processor.BASELINE).object_file, [test.name])
    message = ctypes.create_string_buffer(1024)
    status = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(code.address(test.name))(message)
    lacking = set(message.value.decode().partition(" lacks ")[2].split(", "))
    assert status == Status.WRONG_PROCESSOR and lacking == host.disabled & processor._PROBES.keys()
    assert processor._PROBES.keys() <= host.features | host.disabled


@x86_only
def test_a_library_for_another_processor_returns_an_error(tmp_path, rng):
    absent = min({"avx512f", "xop"} & host_processor().disabled)
    other = library(scaled_sum(target=f"llvm -mattr=+{absent}"), tmp_path)
    for _ in range(2):
        status, text = call(other.treadle_add, *whole(rng, 3, 100))
        assert status == Status.WRONG_PROCESSOR and absent in text.partition("lacks")[2]
