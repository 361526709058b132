"""What earlier releases saved must load and run. Never change the files of saved/ to pass this."""

import dataclasses
import functools
import hashlib
import io
import json
import re
import struct
import zipfile
from enum import Enum

import numpy as np
import pytest
from support.c_caller import Status, call, check_sum, execute, library, needs_compiler
from support.common import poisoned, run, whole
from support.handwritten import run_on
from support.paths import SAVED

import treadle
from treadle.errors import ArgumentError, CheckError
from treadle.ir.dtypes import FLOAT32
from treadle.ir.expr import Binary, FloatImm, Op, Var
from treadle.ir.memory import Scope, Sharing
from treadle.runtime import load_module
from treadle.runtime.shipping import package, records, saved_names
from treadle.target.cpu import IS_X86

FILES = sorted(SAVED.glob("version*.tar.gz"))
SIMULATOR = treadle.simulator()
# These serve messages, or passes and printers that run before a module is saved.
NOT_SAVED = "reason", "region", "slide", "kept_rows", "base_alignment", "is_padded"
_BUFFER = "name shape dtype source scope strides double_buffered has_fixed_writers"
# The fields of each kind of record, or the members of an enum, that a file of version 1 may name.
VOCABULARY = {
    "EntryPoint": "name symbol parameters is_parallel python_calls",
    "Parameter": "name dtype shape is_output rank sizes",
    "Failure": "fault subject argument dimension source parts hint",
    "PythonCall": "name source operands result",
    "ViewOperand": "buffer dtype rank writes argument",
    "Source": "file line",
    "DeviceKernel": "name stage source buffers written scalars indices grid block shared "
    "dynamic_offsets shared_bytes body shared_alignment",
    "Buffer": f"{_BUFFER} rows_may_be_overrun",
    "Fragments": f"{_BUFFER} rows_may_be_overrun role mnk layout",
    "Scope": "name sharing",
    "Store": "buffer indices value",
    "For": "var extent body kind thread source",
    "If": "condition body otherwise",
    "While": "condition body",
    "Evaluate": "value",
    "Let": "var value body",
    "Block": "stmts buffers",
    "Barrier": "",
    "Fault": "RANK SIZE SIZE_OVERFLOW NEGATIVE_SIZE ALLOCATION LAUNCH PYTHON CHECK REQUIREMENT",
    "Builtin": "ATOMIC_ADD FILL_FRAGMENT LOAD_MATRIX STORE_MATRIX MMA",
    "Callee": "C BUILTIN",
    "Role": "A B ACCUMULATOR",
    "Layout": "ROWS COLUMNS",
    "Sharing": "THREAD WARP BLOCK GRID",
    "Thread": "BLOCK_X BLOCK_Y BLOCK_Z THREAD_X THREAD_Y THREAD_Z",
    "Op": "ADD SUB MUL DIV FLOORDIV FLOORMOD TRUNCDIV TRUNCMOD MIN MAX AND OR XOR SHL SHR LT LE GT "
    "GE EQ NE",
    "LoopKind": "SERIAL UNROLLED",
}


@pytest.fixture(scope="module", params=FILES, ids=lambda path: path.name)
def path(request):
    if not IS_X86:
        pytest.skip("the saved code is for x86-64")
    return request.param


@pytest.fixture(scope="module")
def module(path):
    return load_module(path)


def test_each_version_has_its_file():
    versions = range(1, package.FORMAT_VERSION + 1)
    assert {each.name for each in FILES} == {f"version{each}.tar.gz" for each in versions}


def test_cpu_kernels(module, rng):
    check_sum(module, rng, factor=2)
    x = whole(rng, 5)
    treadle.register_func(
        "tests.scale", lambda a, b, n, text: b.copyfrom(a.numpy() * n + len(text))
    )
    try:
        np.testing.assert_array_equal(run(module["asks"], [x], x), 3 * x + 1)
    finally:
        treadle.runtime.remove_global_func("tests.scale")
    with pytest.raises(ArgumentError, match="must be 5, since n is dimension 0 of a"):
        module(x, x, x[:4].copy())


@pytest.mark.parametrize(
    ("name", "device"), [("gather", treadle.cpu()), ("cuda_gather", SIMULATOR)]
)
def test_checked_kernels(module, rng, name, device):
    table, picks = whole(rng, 9), rng.integers(0, 9, 20, "int32")
    found = run_on(device, module[name], table, picks, poisoned(table[picks]))[2]
    np.testing.assert_array_equal(found, table[picks])
    picks[13] = 4321
    with pytest.raises(CheckError, match=r"table.*4321"):
        run_on(device, module[name], table, picks, found)


@pytest.mark.parametrize(("name", "device"), [("cuda", SIMULATOR), ("opencl", treadle.opencl())])
def test_bounds_checks_that_are_raised_at_the_next_wait(rng, name, device):
    if not IS_X86:
        pytest.skip("the saved code is for x86-64")
    kernel = load_module(FILES[1])[f"{name}_default"]
    table, picks = whole(rng, 9), rng.integers(0, 9, 20, "int32")
    found = run_on(device, kernel, table, picks, poisoned(table[picks]))[2]
    np.testing.assert_array_equal(found, table[picks])
    picks[13] = 4321
    with pytest.raises(CheckError, match=r"table.*4321"):
        run_on(device, kernel, table, picks, found)


@pytest.mark.parametrize(("name", "device"), [("cuda", SIMULATOR), ("opencl", treadle.opencl())])
def test_gpu_kernels(module, rng, name, device):
    x = rng.uniform(-1, 1, (7, 40)).astype("float32")
    found = run_on(device, module[f"{name}_sums"], x, poisoned(x[:, 0]))[1]
    np.testing.assert_allclose(found, np.where(x > 0, np.exp(x), -0.5).sum(1), rtol=1e-5)


@pytest.fixture(scope="module")
def with_strides():
    if not IS_X86:
        pytest.skip("the saved code is for x86-64")
    return load_module(SAVED / "strided-2.tar.gz")


def test_strided_arguments(with_strides, rng):
    x, y = whole(rng, 2, 9, 14)
    for name, unit_stride in [("flip", 1), ("any_strides", -1), ("on_cuda", 1)]:
        assert [each.unit_stride for each in with_strides[name]._parameters] == [unit_stride] * 2
    for name, view in [("flip", np.s_[::-2, 1:8]), ("any_strides", np.s_[1:6, ::-2])]:
        expected = y.copy()
        expected[view] = 2 * x[view][::-1]
        with_strides[name](x[view], y[view])
        np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(run_on(SIMULATOR, with_strides["on_cuda"], x, y)[1], 2 * x[::-1])


def test_hand_written_kernels(module, rng):
    a, b = whole(rng, 2, 256, dtype="float16")
    outputs = np.full(256, np.nan, "float32"), np.zeros(1, "int32")
    *_, c, count = run_on(SIMULATOR, module["tile"], a, b, *outputs)
    expected = a.reshape(16, 16).astype("float32") @ b.reshape(16, 16)
    assert (c == expected.ravel()).all() and count == sum(range(32))


@needs_compiler
def test_todays_c_interface_calls_the_old_kernels(module, tmp_path, rng):
    lib, (a, b, c) = library(module, tmp_path), whole(rng, 3, 100)
    assert call(lib.treadle_add, a, b, c)[0] == Status.OK and (c == a + 2 * b).all()
    status, text = call(lib.treadle_gather, a, np.array([5, -4321], "int32"), c[:2])
    assert status == Status.CHECK_FAILED and re.search(r"table.*-4321", text)


@needs_compiler
def test_the_layout_is_as_the_manual_says(module, tmp_path):
    module.save(tmp_path / "now.o")
    execute("gcc", "-shared", "now.o", "-o", "now.so", cwd=tmp_path)
    execute("objcopy", "--dump-section", ".treadle=section", "now.so", cwd=tmp_path)
    data = (tmp_path / "section").read_bytes()
    magic, digest, version, length = struct.unpack_from("<8s32sQQ", data)
    assert (magic, version) == (b"\x89treadle", package.FORMAT_VERSION)
    assert digest == hashlib.sha256(data[40 : 56 + length]).digest()
    archive = zipfile.ZipFile(io.BytesIO(data[56 : 56 + length]))
    assert archive.namelist() == ["manifest.json", "host.o", "functions.json"]
    manifest = json.loads(archive.read("manifest.json"))
    assert manifest["machine"] == "x86_64 linux" and "sse2" in manifest["features"]
    assert b"/" not in archive.read("functions.json"), "a folder's name is in the file"


def test_every_old_name_is_still_read_and_every_new_field_has_a_default():
    for name, words in VOCABULARY.items():
        (cls, names), old = saved_names.KINDS[name], set(words.split())
        assert old <= names.keys(), name
        if issubclass(cls, Enum):
            assert cls.__members__.keys() == set(names.values()), name
            continue
        fields = [each for each in dataclasses.fields(cls) if each.name not in NOT_SAVED]
        assert {each.name for each in fields} == set(names.values()), name
        needed = {f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING}
        assert needed <= {names[each] for each in old}, name


def test_renaming_a_class_and_its_fields_changes_no_file(monkeypatch):
    @dataclasses.dataclass
    class Memory:
        label: str
        owners: Sharing

    text = records.dump(Scope("shared", Sharing.BLOCK))
    kind = saved_names.saved_as(Memory, "name=label sharing=owners")
    monkeypatch.setitem(saved_names.KINDS, "Scope", kind)
    monkeypatch.setitem(records._NAME_OF, Memory, "Scope")
    monkeypatch.setitem(records._MAKERS, "Scope", functools.partial(records._make, kind))
    assert records.load(text) == Memory("shared", Sharing.BLOCK)
    assert records.dump(Memory("shared", Sharing.BLOCK)) == text


def test_records_keep_sharing_odd_floats_and_any_depth():
    first, twin = Var("x", "float32"), Var("x", "float32")
    deep = first
    for _ in range(5000):
        deep = Binary(Op.ADD, deep, deep)
    floats = [FloatImm(FLOAT32, each) for each in (-0.0, np.inf, np.nan, 1e-45)]
    first, twin, deep, copies = records.load(records.dump((first, twin, deep, floats)))
    assert first is not twin and deep.depth == 5001 and deep.variables == {first}
    assert all(copy is each for copy, each in zip(copies, floats, strict=True))


@pytest.mark.slow
def test_a_record_cannot_name_a_type_of_its_own_choosing(module, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "dump", lambda _: b'[["print", {"end": "it ran"}]]')
    module.save(tmp_path / "odd.o")
    with pytest.raises(ArgumentError, match=r"(?s)does not know.*print.*upgrade Treadle"):
        load_module(tmp_path / "odd.o")
