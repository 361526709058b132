"""Saving modules, loading them again, and refusing what must not run."""

import copy
import ctypes
import io
import os
import pickle
import re
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support.c_caller import check_sum, execute, needs_compiler, scaled_sum
from support.common import line, run
from support.gpu_modules import build, check_echo, check_mirror, check_reverse, sample_functions
from support.paths import TESTS

import treadle
from treadle import te, tir
from treadle.codegen import nvrtc
from treadle.codegen.library.processor import needed_features
from treadle.codegen.llvm.machine import NativeCode
from treadle.errors import ArgumentError, DeviceError, TargetError, TreadleWarning
from treadle.runtime import load_module
from treadle.runtime.shipping import package
from treadle.runtime.shipping.linker import create_shared
from treadle.target.cpu import IS_X86, Processor, host_processor

pytestmark = needs_compiler
x86_only = pytest.mark.skipif(not IS_X86, reason="names x86 processors")
SUFFIXES = "so", "o", "tar"
GPUS = {"cuda -arch=sm_80": treadle.simulator(), "opencl": treadle.opencl()}


@pytest.fixture(scope="module")
def add():
    return scaled_sum()


@pytest.fixture(scope="module")
def saved(add, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for suffix in SUFFIXES:
        add.export_library(folder / f"add.{suffix}")
    return folder


def compile_c(source, path, *options):
    execute("gcc", "-fPIC", *options, "-xc", "-", "-o", path, input=source)


def refusal(path, kind=ArgumentError):
    with pytest.raises(kind) as caught:
        load_module(path)
    assert os.fspath(path) in caught.value.message
    return str(caught.value)


NEW_PROCESS = """
import sys, numpy as np, treadle
from support.c_caller import check_sum
for name in sys.argv[1:]:
    device = {"llvm": "cpu", "cuda": "simulator"}.get(name[:4], "opencl")
    module = treadle.runtime.load_module(name)
    check_sum(module, np.random.default_rng(0), device=treadle.device(device))
    print(module, [each.type_key for each in module.imported_modules])
"""


def test_every_kind_of_file_runs_in_a_new_process_that_has_no_linker(tmp_path, monkeypatch):
    modules = {target: scaled_sum(target=target) for target in ("llvm", *GPUS)}
    for target, module in modules.items():
        module.export_library(tmp_path / f"{target}.so")
    linker = os.path.dirname(shutil.which("ld"))
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(tmp_path))
        for target, module in modules.items():
            module.save(tmp_path / f"{target}.o")
            module.export_library(tmp_path / f"{target}.tar")
    script = sys.executable, "-c", NEW_PROCESS
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    # PoCL itself needs the linker.
    plain = [f"{kind}.{suffix}" for kind in ("llvm", "cuda -arch=sm_80") for suffix in SUFFIXES]
    for path, names in [("", plain), (linker, ["opencl.so", "opencl.tar"])]:
        printed = execute(*script, *names, cwd=tmp_path, env=env | {"PATH": path})
        devices = [re.findall("cuda|opencl", name) for name in names]
        assert printed.splitlines() == [f"<treadle module with add> {each}" for each in devices]


@pytest.mark.parametrize("target", GPUS)
def test_a_loaded_gpu_module_keeps_its_kernels_and_its_limits(tmp_path, rng, target):
    built, device = build(sample_functions(), target), GPUS[target]
    built.save(tmp_path / "first.o")
    load_module(tmp_path / "first.o").save(tmp_path / "second.o")
    assert (tmp_path / "first.o").read_bytes() == (tmp_path / "second.o").read_bytes()
    module = load_module(tmp_path / "second.o")
    assert module.imported_modules[0].get_source() == built.imported_modules[0].get_source()
    check_mirror(module, device, rng)
    check_echo(module, device)
    check_reverse(module, device, rng, 300)
    x = treadle.nd.empty((4,), "float32", device)
    with pytest.raises(treadle.errors.LimitError, match=r"device_kernels.py:\d+\) needs 2,048"):
        module["reverse"](1, 2048, x, x)


def test_a_loaded_module_behaves_as_a_built_one(add, saved, rng):
    module, x = load_module(saved / "add.so"), np.ones(8, "float32")
    check_sum(module["add"], rng)
    module(x[::2], x[::2], x[1::2])
    assert x.tolist() == [1, 2] * 4
    with pytest.raises(ArgumentError, match=r"argument 3 \(c\) of add .* n is dimension 0 of a"):
        module(x, x, np.ones(3, "float32"))
    assert module.time_evaluator(module.entry_name, treadle.cpu(), 1)(x, x, x.copy()).mean > 0
    assert module.get_source("h") == add.get_source("h")
    with pytest.raises(ArgumentError, match="not the text"):
        module.get_source()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_path_can_be_written_and_loaded_again(tmp_path, rng, add, suffix):
    path, loaded = tmp_path / f"my 'module'; $x.{suffix}", []
    for module in add, scaled_sum(factor=2):
        module.export_library(path)
        loaded.append(load_module(str(path)))
    path.unlink()
    for factor, module in enumerate(loaded, 1):
        check_sum(module, rng, factor)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("fmt", ["ptx", "cubin", "cu", "cl"])
def test_the_route_by_hand(tmp_path, rng, fmt):
    target = "opencl" if fmt == "cl" else "cuda -arch=sm_80"
    module, path = scaled_sum(target=target), tmp_path / f"add.{fmt}"
    module.save(tmp_path / "add.o")
    module.imported_modules[0].save(path)
    create_shared(tmp_path / "add.so", [tmp_path / "add.o"])
    host, device = load_module(tmp_path / "add.so"), load_module(path)
    host.import_module(device)
    host.import_module(module.imported_modules[0])
    check_sum(host, rng, device=GPUS[target])
    assert [each.type_key for each in host.imported_modules] == [device.type_key]
    assert fmt == "cubin" or device.get_source() == module.imported_modules[0].get_source(fmt)

    path.write_bytes(path.read_bytes()[:-20])
    assert "cut short" in refusal(path)
    other = scaled_sum(target=target, factor=3).imported_modules[0]
    other.save(path)
    for wrong in other, load_module(path):
        with pytest.raises(ArgumentError, match="not the device code"):
            host.import_module(wrong)


def test_several_modules_share_a_file(add, saved, tmp_path, rng):
    twice = scaled_sum("twice", 2)
    twice.save(tmp_path / "twice.o")
    create_shared(tmp_path / "linked.so", [saved / "add.o", tmp_path / "twice.o"])
    twice.import_module(add)
    twice.export_library(tmp_path / "imported.tar")
    for name, first in ("linked.so", 1), ("imported.tar", 2):
        module = load_module(tmp_path / name)
        check_sum(module, rng, first)
        check_sum(module.get_function("twice", query_imports=True), rng, 2)
        check_sum(module["add"], rng)
    for wrong, message in (add, "both modules have .* add"), (twice, "both"), ("add.o", "not str"):
        with pytest.raises(ArgumentError, match=message):
            twice.import_module(wrong)
    with pytest.raises(TargetError, match="multiple definition"):
        create_shared(tmp_path / "linked.so", [saved / "add.o"] * 2)
    check_sum(load_module(tmp_path / "linked.so"), rng)


def test_a_library_that_other_tools_made_or_stripped_loads(saved, tmp_path, rng):
    execute("gcc", "-shared", "-Wl,--gc-sections", saved / "add.o", "-o", tmp_path / "own.so")
    execute("strip", saved / "add.so", "-o", tmp_path / "stripped")
    execute("tar", "czf", tmp_path / "packed.tar", "-C", saved, "add.o")
    for name in os.listdir(tmp_path):
        check_sum(load_module(tmp_path / name), rng)


def elementwise(formula, imports=None, name="main"):
    x = te.placeholder((5,), name="x")
    y = te.compute((5,), lambda i: formula(x[i]), name="y")
    s = te.create_schedule(y.op)
    if imports:
        s[y].pragma(y.op.axis[0], "import_llvm", imports)
    return treadle.build(s, [x, y], name=name)


def test_a_loaded_kernel_calls_python_and_imported_code(tmp_path, rng):
    x = rng.random(5, "float32")
    cube = """
    $cube = comdat any
    define linkonce_odr float @cube(float %x, i32 %n) noinline comdat {
      %y = call float @llvm.powi.f32.i32(float %x, i32 %n)
      ret float %y
    }"""
    for name in "first", "second":
        module = elementwise(
            lambda v: tir.call_extern("float32", "cube", v, v.astype("int32") + 3), cube, name
        )
        module.save(tmp_path / f"{name}.o")
    create_shared(tmp_path / "cubes.so", [tmp_path / "first.o", tmp_path / "second.o"])
    module = load_module(tmp_path / "cubes.so")
    np.testing.assert_allclose(run(module["second"], [x], x), x**3, rtol=1e-6)

    a = te.placeholder((5,), name="a")
    b = te.extern((5,), [a], lambda ins, outs: tir.call_packed("tests.negate", ins[0], outs[0]))
    where = line(-1)
    treadle.build(te.create_schedule(b.op), [a, b]).export_library(tmp_path / "asks.so")
    module = load_module(tmp_path / "asks.so")
    with pytest.raises(ArgumentError, match=f"{where}: .* no function of that name"):
        run(module, [x], x)
    treadle.register_func("tests.negate", lambda given, out: out.copyfrom(-given.numpy()))
    try:
        np.testing.assert_array_equal(run(module, [x], x), -x)
    finally:
        treadle.runtime.remove_global_func("tests.negate")


def test_c_functions_come_from_the_process_or_the_library(tmp_path, rng):
    x, source = rng.random(5, "float32"), "float shipping_scale(float x) {{ return {} * x; }}"
    compile_c(source.format(1), tmp_path / "scale.so", "-shared")
    scale = ctypes.CDLL(str(tmp_path / "scale.so"), ctypes.RTLD_GLOBAL)
    module = elementwise(lambda v: tir.call_extern("float32", "shipping_scale", v))
    module.save(tmp_path / "bare.o")
    np.testing.assert_array_equal(run(load_module(tmp_path / "bare.o"), [x], x), x)
    # The process can no longer supply it, as a new one could not.
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(scale._handle))
    module.export_library(tmp_path / "bare.so")
    for name in "bare.o", "bare.so":
        assert re.search(
            "(?s)calls shipping_scale.*RTLD_GLOBAL", refusal(tmp_path / name, TargetError)
        )
    for factor in 2, 4:
        (tmp_path / "scale.c").write_text(source.format("FACTOR"))
        options = {"addons": [tmp_path / "scale.c"], "options": [f"-DFACTOR={factor}"]}
        module.export_library(tmp_path / "whole.so", **options)
        np.testing.assert_array_equal(run(load_module(tmp_path / "whole.so"), [x], x), factor * x)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_that_is_cut_short_is_refused(saved, tmp_path, rng, suffix):
    data, path = (saved / f"add.{suffix}").read_bytes(), tmp_path / f"cut.{suffix}"
    near_the_end = [len(data) - each for each in (1, 48, 64, 511, 512, 1024, 1025, 5000)]
    for size in [0, 3, 4, 63, 64, 512, *near_the_end, *rng.integers(len(data), size=60)]:
        path.write_bytes(data[:size])
        assert ("cut short" if size > 300 else "it is") in refusal(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_with_a_changed_bit_is_refused(saved, tmp_path, rng, suffix):
    data, path = (saved / f"add.{suffix}").read_bytes(), tmp_path / f"damaged.{suffix}"
    start, size = (512, (saved / "add.o").stat().st_size) if suffix == "tar" else (0, len(data))
    seal = data.index(b"treadle seal") - start
    for at in [*range(64), seal, seal + 20, size - 1, *rng.integers(size, size=100)]:
        changed = bytearray(data)
        changed[start + at] ^= 1 << rng.integers(8)
        path.write_bytes(changed)
        refusal(path)
    if suffix == "o":
        with pytest.raises(ArgumentError, match=r"cannot link .* damaged"):
            create_shared(tmp_path / "laundered.so", [path])


def test_damage_is_found_without_the_seal_too(saved, tmp_path):
    execute("strip", saved / "add.so", "-o", path := tmp_path / "stripped.so")
    data = path.read_bytes()
    for offset in 0, 8, 40, 48, 500:
        changed = bytearray(data)
        changed[data.index(b"\x89treadle") + offset] ^= 1
        path.write_bytes(changed)
        assert "damaged" in refusal(path)


def test_a_foreign_file_is_refused_and_never_run(add, tmp_path):
    mark = tmp_path / "it ran"
    source = f"""
    #include <stdio.h>
    __attribute__((constructor)) static void start(void) {{ fopen("{mark}", "w"); }}
    """
    compile_c(source, tmp_path / "other.so", "-shared")
    compile_c(source, tmp_path / "other.o", "-c")
    compile_c(source + 'char __tvm_main__[] = "add";', tmp_path / "tvm.so", "-shared")
    execute("tar", "czf", "tvm.tar", "tvm.so", cwd=tmp_path)
    execute("tar", "cf", "other.tar", "other.o", cwd=tmp_path)
    for name in "notes.so", "notes.ptx":
        (tmp_path / name).write_text("not a module\n" * 100)
    add.save(tmp_path / "add.ll")
    (tmp_path / "folder.so").mkdir()
    os.mkfifo(tmp_path / "pipe.so")
    for names, message in [
        ("other.so other.o other.tar notes.so", "not a module that Treadle saved"),
        ("tvm.so tvm.tar", "built by TVM"),
        ("notes.ptx", "no GPU kernel"),
        ("add.ll", "source text"),
        ("folder.so", "a folder"),
        ("pipe.so", "not a plain file"),
        ("absent.so", "No such file"),
    ]:
        assert all(message in refusal(tmp_path / name) for name in names.split()), names
    assert not mark.exists()
    with pytest.raises(ArgumentError, match="not NoneType"):
        load_module(None)


def test_a_later_format_or_another_machine_is_named(add, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(package, "FORMAT_VERSION", 99)
        add.save(tmp_path / "later.o")
    assert re.search("(?s)format version 99.*upgrade Treadle", refusal(tmp_path / "later.o"))
    with monkeypatch.context() as patch:
        patch.setattr(package.platform, "machine", lambda: "riscv64")
        add.save(tmp_path / "far.o")
    assert "built for riscv64 linux" in refusal(tmp_path / "far.o", TargetError)


@x86_only
def test_a_file_for_another_processor_is_refused(tmp_path):
    absent = min({"avx512f", "xop"} & host_processor().disabled)
    module = scaled_sum(target=f"llvm -mattr=+{absent}")
    for suffix in SUFFIXES:
        module.export_library(path := tmp_path / f"add.{suffix}")
        assert re.search(f"(?s)lacks .*{absent}.*-mcpu", refusal(path, TargetError))


@x86_only
def test_the_needed_features_are_those_that_llvm_may_use():
    def needed(target):
        return needed_features(scaled_sum(target=target)._code)

    assert needed("llvm -mcpu=x86-64") <= {"sse2", "cx16"}
    # The name implies these beyond x86-64-v4, and a server with AVX-512 may well lack them.
    zen = NativeCode("", Processor("znver4", frozenset({"avx512f"}), frozenset()))
    assert {"avx512vbmi", "gfni", "sse4a"} < needed_features(zen) and "xop" not in needed_features(
        zen
    )
    assert not needed("llvm") & {"xsaves", "rdrnd", "clzero", "pku"}


def test_a_missing_or_failing_linker_is_explained_and_destroys_nothing(add, tmp_path, monkeypatch):
    path = tmp_path / "old.so"
    path.write_text("precious")

    def half_way(output, objects):
        Path(output).write_text("half")
        raise RuntimeError("interrupted")

    for options, kind, message in [
        ({"options": ["-lno_such_library"]}, TargetError, "(?s)could not link.*no_such_library"),
        ({"cc": "no-such-cc"}, TargetError, "(?s)no-such-cc.*install gcc"),
        ({"addons": [tmp_path / "absent.o"]}, ArgumentError, "No such file"),
        ({"fcompile": half_way}, RuntimeError, "interrupted"),
        ({"fcompile": lambda *_: None}, ArgumentError, "made no file"),
        ({"optimise": True}, ArgumentError, "no option optimise"),
    ]:
        with pytest.raises(kind, match=message):
            add.export_library(path, **options)
    with pytest.raises(ArgumentError, match=r"(?s)no format 'dll'.*\.so, \.o or \.tar"):
        add.export_library(tmp_path / "add.dll")
    with pytest.raises(ArgumentError, match="without a linker"):
        add.export_library(tmp_path / "add.tar", options=["-lm"])
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(TargetError, match=r"(?s)needs a linker.*install gcc or clang.*\.tar"):
        add.export_library(path)
    assert os.listdir(tmp_path) == ["old.so"] and path.read_text() == "precious"


def test_a_function_of_the_users_can_do_the_linking(add, tmp_path, rng):
    path = tmp_path / "libadd.bundle"
    add.export_library(path, create_shared, workspace_dir=tmp_path, options=["-s"])
    add.export_library(tmp_path / "libadd.so.1.2")
    for name in path.name, "libadd.so.1.2", "module.o":
        check_sum(load_module(tmp_path / name), rng)


def test_one_string_may_hold_several_options(add, tmp_path):
    add.export_library(tmp_path / "add.so", options=f"-s '-Wl,-Map={tmp_path}/a map'")
    assert "treadle_add" in (tmp_path / "a map").read_text()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_module_can_be_copied_but_not_pickled(add, rng, duplicate):
    twin = duplicate(add)
    twin.import_module(scaled_sum("twice", factor=2))
    check_sum(twin, rng)
    check_sum(duplicate(twin["twice"]), rng, factor=2)
    assert "twice" in twin and "twice" not in add and not add.imported_modules
    for each in (add, add["add"]):
        with pytest.raises(ArgumentError, match=r"(?s)cannot be pickled.*export_library"):
            pickle.dumps(each)


def test_a_tar_holds_the_object_and_its_header(add, saved):
    with tarfile.open(fileobj=io.BytesIO((saved / "add.tar").read_bytes())) as archive:
        members = {each.name: archive.extractfile(each).read() for each in archive}
    header = add.get_source("h").encode()
    assert members == {"module.o": (saved / "add.o").read_bytes(), "module.h": header}


def test_cuda_is_saved_without_nvrtc_but_not_if_it_cannot_compile(tmp_path, rng, monkeypatch):
    with pytest.raises((TargetError, DeviceError), match="sm_10"):
        scaled_sum(target="cuda -arch=sm_10").save(tmp_path / "add.o")

    def absent():
        raise TargetError("compiling CUDA needs NVRTC")

    monkeypatch.setattr(nvrtc, "_nvrtc", absent)
    with pytest.warns(TreadleWarning, match="only Python can run it"):
        scaled_sum(target="cuda").save(tmp_path / "add.o")
    check_sum(load_module(tmp_path / "add.o"), rng, device=treadle.simulator())
