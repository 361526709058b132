"""The disk cache: what it saves, what its key covers, and what it survives."""

import contextlib
import errno
import fcntl
import importlib
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import llvmlite
import numpy as np
import pytest

import treadle
from treadle import cache, te
from treadle.arith.linear import Linear, product
from treadle.codegen import nvrtc
from treadle.codegen.llvm import machine, standalone, trials
from treadle.errors import DeviceError, Source, TreadleError
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import Binary, Op, Var
from treadle.target.cpu import Processor, host_processor

pytestmark = pytest.mark.usefixtures("own_cache")

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

PROGRAM = """
import sys
import llvmlite.binding as llvm
import numpy as np
import treadle
from treadle import te, tir
from treadle.codegen import nvrtc
from treadle.codegen.llvm import standalone, trials

if sys.argv[1] == "again":
    llvm.parse_assembly = llvm.TargetMachine.emit_object = standalone.optimise = None
    nvrtc._nvrtc().nvrtcCompileProgram = trials._run = None
    earlier_work = [te.var("unused") + 1 for _ in range(99)]

def scheduled(formula, dtype="float32"):
    x = te.placeholder((te.var("n"),), dtype, name="x")
    y = te.compute(x.shape, lambda i: formula(x[i]), name="y")
    s = te.create_schedule(y.op)
    return s, [x, y], s[y], s[y].split(y.op.axis[0], 8)

values = np.random.default_rng().random(37, "float32")
s, args, stage, (outer, _) = scheduled(
    lambda x: tir.call_llvm_pure_intrin("float32", "llvm.canonicalize", x) * 3
)
stage.parallel(outer)
result, kernel = np.zeros_like(values), treadle.build(s, args)
kernel(values, result)
assert (result == values * 3).all()

s, args, stage, (block, thread) = scheduled(lambda x: x + x, "float16")
stage.bind(block, te.thread_axis("blockIdx.x"))
stage.bind(thread, te.thread_axis("threadIdx.x"))
module, values = treadle.build(s, args, "cuda -arch=sm_80"), values.astype("float16")
given, result = (treadle.nd.array(each, treadle.simulator()) for each in (values, -values))
module(given, result)
assert (result.numpy() == values * 2).all()
print(kernel.get_source(), module.imported_modules[0].get_source("ptx"))
"""


def entries():
    return sorted(cache.status().folder.glob("?" * 64))


def counted(monkeypatch, owner, name):
    """A list that grows with each call of a function."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or function(*args))
    return calls


@pytest.fixture
def compilations(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TREADLE_CACHE", "0")
        check_scaling(1)  # The runtime's own code is compiled once in a process.
    return counted(monkeypatch, standalone, "optimise")


def check_scaling(factor, target="llvm"):
    x = te.placeholder((5,), "int32", name="x")
    y = te.compute((5,), lambda i: x[i] * factor, name="y")
    values, result = np.arange(1, 6, dtype="int32"), np.zeros(5, "int32")
    treadle.build(te.create_schedule(y.op), [x, y], target)(values, result)
    np.testing.assert_array_equal(result, values * factor)


def in_child(work):
    """Start `work` in a forked process, and give a function that waits for its exit code."""
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@contextlib.contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


@pytest.fixture
def common_folder(monkeypatch):
    """A cache folder that every user may write to."""
    cache.load("loads what another user could not read")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        monkeypatch.setenv("TREADLE_CACHE_DIR", folder)
        yield Path(folder)


@pytest.mark.slow
def test_a_second_process_runs_neither_llvm_nor_nvrtc():
    def output(turn, seed):
        command, variables = [sys.executable, "-c", PROGRAM, turn], {"PYTHONHASHSEED": seed}
        ended = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        assert ended.returncode == 0, ended.stderr
        return ended.stdout

    first = output("first", "1")
    assert output("again", "2") == first and "define" in first and ".target sm_80" in first


def test_only_a_changed_kernel_is_compiled(compilations):
    for factor, total in [(3, 1), (3, 1), (4, 2), (3, 2), (4, 2)]:
        check_scaling(factor)
        assert len(compilations) == cache.status().entries == total


def test_the_order_of_terms_is_not_that_in_which_they_were_first_made():
    def written(step):
        i, j, n = (Var(name, INDEX) for name in "ijn")
        pairs = [(Op.FLOORDIV, i), (Op.FLOORMOD, i), (Op.FLOORDIV, j)][::step]
        atoms = [Binary(op, var, n) for op, var in pairs]
        return str(sum(map(Linear.of, atoms), Linear.of(0))), str(product(atoms))

    assert written(1) == written(-1)


def test_the_key_covers_all_that_llvm_sees(compilations, monkeypatch, tmp_path):
    text = "declare i32 @g()\ndefine i32 @f() {\n %x = call i32 @g()\n ret i32 %x\n}"
    host = host_processor()
    feature = max(host.features)

    def is_compiled(processor=host, result=1, symbols=("g",)):
        count, imported = len(compilations), f"define i32 @g() {{\n ret i32 {result}\n}}"
        attachment = machine.Attachment(imported, symbols, Source("here.py", count))
        assert f"ret i32 {result}" in machine.NativeCode(text, processor, [attachment]).optimised_ir
        return len(compilations) > count

    assert is_compiled() and not is_compiled()
    assert is_compiled(result=2) and is_compiled(symbols=())
    assert is_compiled(Processor("generic", host.features, host.disabled))
    assert is_compiled(Processor(host.name, host.features - {feature}, host.disabled))
    assert is_compiled(Processor(host.name, host.features - {feature}, host.disabled | {feature}))
    other_passes = tmp_path / "standalone.py"
    other_passes.write_text(Path(standalone.__file__).read_text().replace("level=2", "level=3"))
    for owner, name, value in [
        (llvmlite, "__version__", "0.50.99"),
        (machine.llvm, "llvm_version_info", (99, 0, 0)),
        (machine.llvm, "get_process_triple", lambda: "x86_64-unknown-freebsd"),
        (standalone, "__file__", str(other_passes)),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert is_compiled(), name
    assert not is_compiled()


@pytest.mark.slow
def test_the_key_covers_all_that_nvrtc_sees(monkeypatch, tmp_path):
    compilations = counted(monkeypatch, nvrtc._nvrtc(), "nvrtcCompileProgram")
    # What a process remembers by itself must not hide what the disk does.
    for name in ("compile_cuda", "_compiler_key", "_headers_key"):
        monkeypatch.setattr(nvrtc, name, getattr(nvrtc, name).__wrapped__)
    monkeypatch.setattr(nvrtc, "_header_directories", lambda: (str(tmp_path),))
    source = "#include <value.h>\n__global__ void k(int *out) { *out = VALUE; }"

    def is_compiled(value, arch="sm_80", extra=""):
        count, ptx = len(compilations), nvrtc.compile_cuda(source + extra, arch).ptx
        assert f", {value};" in ptx and f".target {arch}" in ptx
        return len(compilations) > count

    with pytest.raises(DeviceError, match=r"value\.h"):
        is_compiled(0)
    assert not cache.status().entries
    (tmp_path / "value.h").write_text("#define VALUE 77")
    assert is_compiled(77) and not is_compiled(77)
    assert is_compiled(77, "sm_90") and is_compiled(77, extra="\n")
    (tmp_path / "value.h").write_text("#define VALUE 123")
    assert is_compiled(123) and not is_compiled(123)
    quoted = f'#include "{tmp_path}/value.h"'
    assert is_compiled(123, extra=f"\n{quoted}") and is_compiled(123, extra=f"\n{quoted}")
    pathfinder = importlib.import_module("cuda.pathfinder")
    patched_library = type("Library", (), {"abs_path": str(tmp_path / "value.h")})
    for owner, name, value in [
        (nvrtc._nvrtc(), "nvrtcVersion", lambda: (0, 99, 0)),
        (pathfinder, "load_nvidia_dynamic_lib", lambda name: patched_library),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert is_compiled(123), name


def test_a_trial_that_was_killed_is_tried_again(monkeypatch):
    outcomes = [(True, "text"), (False, "LLVM crashed")]
    monkeypatch.setattr(trials, "_run", lambda jobs, processor: [outcomes.pop()])
    for expected in ["LLVM crashed", "text", "text"]:
        monkeypatch.setattr(trials, "_remembered", {})
        assert trials.attempt([("intrinsic", "")], host_processor())[0].value == expected


@pytest.mark.slow
def test_a_damaged_entry_is_compiled_again_and_replaced(compilations):
    check_scaling(2)
    (other,) = entries()
    check_scaling(3)
    (entry,) = set(entries()) - {other}
    sound = entry.read_bytes()
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (0, 40, 200)]
    for damaged in [b"", sound[:20], sound[:-1], sound + b"\0", *flipped, other.read_bytes(), None]:
        entry.unlink()
        os.mkfifo(entry) if damaged is None else entry.write_bytes(damaged)
        compilations.clear()
        check_scaling(3)
        check_scaling(3)
        assert len(compilations) == 1


def test_the_entries_used_longest_ago_go_first(monkeypatch, rng):
    monkeypatch.setenv("TREADLE_CACHE_SIZE", "100K")
    values = [rng.bytes(10_000) for _ in range(40)]
    for key, value in enumerate(values):
        for entry in entries():  # A file system's clock may be too coarse to order these steps.
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        cache.store(key, value)
        assert cache.load(0) == values[0]
        assert sum(entry.stat().st_size for entry in entries()) <= cache.status().size <= 100 << 10
    kept = [key for key, value in enumerate(values) if cache.load(key) == value]
    assert 5 <= len(kept) <= 8 and kept == [0, *range(41 - len(kept), 40)]
    cache.store("too large", rng.bytes(200_000))
    assert cache.load("too large") is None and cache.status().entries == len(kept)
    monkeypatch.setenv("TREADLE_CACHE_SIZE", "30000")
    cache.store("small", "value")
    assert cache.status().size <= 30_000 and cache.load("small") == "value"


@pytest.mark.parametrize("contents", [b"", b"0", None])
def test_the_bound_outlives_its_ledger(monkeypatch, contents):
    monkeypatch.setenv("TREADLE_CACHE_SIZE", "16KiB")
    for key in range(12):
        cache.store(key, "value")
        assert cache.load(key) == "value" and cache.status().size <= 16 << 10
        ledger = cache.status().folder / "ledger"
        ledger.unlink() if contents is None else ledger.write_bytes(contents)


@pytest.mark.slow
def test_several_processes_store_load_trim_and_clear_at_once(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_SIZE", "200K")

    def value(key):
        return np.random.default_rng(key).bytes(100 + 1000 * key)

    def work(seed):
        made = []
        for step, key in enumerate(np.random.default_rng(seed).integers(30, size=150).tolist()):
            assert cache.remembered(key, lambda k=key: made.append(k) or value(k)) == value(key)
            if step == 10 * seed:
                cache.clear()
        assert len(made) < 150

    waits = [in_child(lambda seed=seed: work(seed)) for seed in range(4)]
    assert [wait() for wait in waits] == [0] * 4
    assert 0 < cache.status().size <= 200 << 10
    assert sum(cache.load(key) == value(key) for key in range(30)) == len(entries())


@pytest.mark.slow
@pytest.mark.parametrize("step", ["pwrite", "ftruncate", "replace"])
def test_a_writer_may_be_killed_at_any_step(compilations, step):
    check_scaling(2)
    folder = cache.status().folder

    def die(*args, **options):
        if step == "replace":
            os.truncate(folder / "draft", 100)
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(lambda: (setattr(os, step, die), check_scaling(3)))() == -signal.SIGKILL
    assert len(entries()) == 1
    for factor in (3, 3, 2):
        check_scaling(factor)
    assert len(compilations) == 2 and set(folder.iterdir()) == {*entries(), folder / "ledger"}


def test_a_suspended_writer_holds_nobody_up(compilations):
    check_scaling(2)
    with open(cache.status().folder / "ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        check_scaling(2)
        check_scaling(3)
    assert (len(compilations), len(entries())) == (2, 1)


def test_a_full_disk_or_one_without_locks(compilations, monkeypatch):
    def fail(code):
        def failing(*args, **options):
            raise OSError(code, os.strerror(code))

        return failing

    monkeypatch.setattr(fcntl, "flock", fail(errno.ENOLCK))
    check_scaling(2)
    monkeypatch.setattr(os, "replace", fail(errno.ENOSPC))
    check_scaling(2)
    check_scaling(3)
    assert len(compilations) == 2 and len(list(cache.status().folder.iterdir())) == 2


def test_a_read_only_folder_still_gives_hits(compilations, common_folder):
    # Permissions do not bind root.
    with as_nobody() if os.geteuid() == 0 else contextlib.nullcontext():
        check_scaling(2)
        folder = cache.status().folder
        for path in [*folder.iterdir(), folder]:
            path.chmod(0o500)
        for factor in (2, 3, 3):
            check_scaling(factor)
        assert (len(compilations), len(entries())) == (3, 1)
        assert cache.status().problem == f"{folder} is read-only"
        with pytest.raises(TreadleError, match=r"(?s)cannot clear the cache.*TREADLE_CACHE_DIR"):
            cache.clear()
        folder.chmod(0o700)


def test_a_folder_that_cannot_exist(compilations, monkeypatch, tmp_path):
    (tmp_path / "file").write_text("mine")
    monkeypatch.chdir(tmp_path)
    for name, problem in [("file/cache", "Not a directory"), ("~no-such-user/cache", "no home")]:
        monkeypatch.setenv("TREADLE_CACHE_DIR", name)
        check_scaling(2)
        assert problem in cache.status().problem
    assert len(compilations) == 2 and os.listdir() == ["file"]


def test_it_is_private_whatever_the_umask(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "new"))
    umask = os.umask(0)
    try:
        cache.store("key", "value")
    finally:
        os.umask(umask)
    folder = cache.status().folder
    paths = [folder.parent, folder, *folder.iterdir()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o700, 0o600, 0o600]
    folder.chmod(0o777)
    assert cache.load("key") == "value" and stat.S_IMODE(folder.stat().st_mode) == 0o700
    entries()[0].chmod(0o666)
    assert cache.load("key") is None


@needs_root
def test_users_of_one_folder_share_nothing(common_folder):
    cache.store("key", "root's")
    with as_nobody():
        assert cache.load("key") is None
        cache.store("key", "nobody's")
        assert cache.load("key") == "nobody's"
    assert cache.load("key") == "root's"
    (entry,), folder = entries(), cache.status().folder
    os.chown(entry, NOBODY, -1)
    assert cache.load("key") is None
    os.chown(entry, 0, -1)
    os.chown(folder, NOBODY, -1)
    cache.store("other", "value")
    assert cache.load("key") is None and len(entries()) == 1
    assert "belongs to another user" in cache.status().problem


def test_status_and_clear_touch_nothing_else(own_cache):
    folder = own_cache / f"code-{os.geteuid()}"
    assert cache.status() == cache.Status(folder, True, 0, 0, 512 << 20, None)
    assert cache.clear() == 0 and not folder.exists()
    for key in range(3):
        cache.store(key, "value")
    others = [own_cache / ("0" * 64), folder / "notes.txt"]
    for path in others:
        path.write_text("mine")
    assert cache.status() == cache.Status(folder, True, 3, 3 * 4096, 512 << 20, None)
    assert cache.clear() == 3 and cache.load(0) is None and cache.status().size == 0
    assert all(path.read_text() == "mine" for path in others)
    shutil.rmtree(own_cache)
    assert cache.remembered(0, lambda: "new") == cache.load(0) == "new"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other folders")
def test_the_default_folder_is_the_systems(monkeypatch, tmp_path):
    monkeypatch.delenv("TREADLE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.status().folder.parent == tmp_path / "treadle"


@pytest.mark.parametrize(
    ("name", "value"),
    [("TREADLE_CACHE", "0"), ("TREADLE_CACHE", "Off"), ("TREADLE_CACHE_SIZE", "0")],
)
def test_turned_off_it_neither_reads_nor_writes(compilations, monkeypatch, name, value):
    check_scaling(2)
    monkeypatch.setenv(name, value)
    check_scaling(2)
    check_scaling(3)
    assert (len(compilations), cache.status().entries, cache.status().enabled) == (3, 1, False)


def test_settings_are_understood_or_refused(monkeypatch):
    for text, size in [("5000", 5000), ("2k", 2048), ("1.5G", 3 << 29), (" 200 MB", 200 << 20)]:
        monkeypatch.setenv("TREADLE_CACHE_SIZE", text)
        assert cache.status().limit == size
    for name, text in [*(("_SIZE", each) for each in ("-1", "lots", "1,5G")), ("", "/tmp/cache")]:
        monkeypatch.setenv(f"TREADLE_CACHE{name}", text)
        with pytest.raises(TreadleError, match=f"(?s)TREADLE_CACHE{name} must .*{text!r}.*hint"):
            check_scaling(2)
