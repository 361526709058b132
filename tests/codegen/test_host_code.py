"""The host code of GPU modules: its allocations and launches, and its clean-up after a failure."""

import ctypes
import gc
import shutil
import signal
import subprocess
import weakref

import pytest
from support.device_kernels import buffer, index
from support.gpu_modules import build, function, launch

import treadle
from treadle.errors import AllocationError
from treadle.ir.dtypes import INDEX, as_dtype
from treadle.ir.expr import Address, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Block, For, If, Let
from treadle.runtime import device as devices
from treadle.runtime.backend import Backend, Memory, Properties


class Recorded(Memory):
    upload = download = copy_from = None

    def __init__(self, device, size):
        device.addresses += 16
        self._device, self.address, self.size = device, device.addresses, size

    def release(self):
        self._device.note(f"free {self.size}")


class Recorder(Backend):
    """A device that only notes what it is asked. It raises `failures[n]` at request n."""

    target_kind = "cuda"
    properties = Properties("recorder", 1024, (1024, 1024, 64), 48 << 10, 32, "8.0")

    def __init__(self):
        self.log, self.failures, self.live, self.addresses = [], {}, weakref.WeakSet(), 0

    def note(self, request):
        self.log.append(request)
        if failure := self.failures.get(len(self.log) - 1):
            raise failure

    def allocate(self, size):
        self.note(f"allocate {size}")
        memory = Recorded(self, size)
        self.live.add(memory)
        return memory

    def load(self, code):
        def launcher(stage):
            return lambda shape, buffers, scalars: self.note(" ".join(map(str, [stage, *scalars])))

        return [launcher(kernel.stage) for kernel in code.kernels]

    def sync(self):
        pass


@pytest.fixture
def recorder(monkeypatch):
    """Stands in for cuda(0)."""
    device = Recorder()
    monkeypatch.setitem(devices._OPENERS, devices.CUDA, lambda _: device)
    return device


def programs():
    n, m, step, half = Var("n"), Var("m"), Var("step", INDEX), Var("half", INDEX)
    a, b, c, unused = (buffer(name, index(n) * k, "int8") for k, name in enumerate("abcd", 1))
    stages = launch([a]), launch([a, b]), launch([b, c])
    yield function("chain", [n], [], *stages, temporaries=[unused, c, b, a])

    inner = Block((launch([a, b], scalars=[step, half]),), (b,))
    choice = If(step % 2 < 1, Let(half, step // 2, inner), Block((launch([b]),), (b,)))
    yield function("loop", [n, m], [], For(step, index(m), choice), temporaries=[a])

    data = buffer("data", 1)
    one, sizes = index(1), [Var(name, "int64") for name in "xyz"]
    shape = {"grid": (one, index(sizes[0]), index(sizes[1])), "block": (index(sizes[2]), one, one)}
    yield function("sized", sizes, [data], launch([data], **shape))

    either = If(Address(a) % 32 < 1, launch([data], stage="even"), launch([data], stage="odd"))
    yield function("aligned", [n], [data], either, temporaries=[a])

    cube = Buffer("cube", tuple(map(index, sizes)), as_dtype("float64"), a.source)
    yield function("cube", [n, *sizes], [], launch([a]), launch([a, cube]), temporaries=[a, cube])


@pytest.fixture(scope="module")
def module():
    return build(list(programs()), "cuda")


CHAIN = ["allocate 5", "a", "allocate 10", "b", "free 5", "allocate 15", "c", "free 10", "free 15"]


def test_a_temporary_lives_from_its_first_use_to_its_last(module, recorder):
    module["chain"](5)
    assert recorder.log == CHAIN


def test_loops_choices_and_their_own_temporaries(module, recorder):
    module["loop"](1, 3)
    steps = [line for each in ("b 0 0", "b", "b 2 1") for line in ("allocate 2", each, "free 2")]
    assert recorder.log == ["allocate 1", *steps, "free 1"]
    recorder.log.clear()
    module["loop"](0, -3)
    assert recorder.log == ["allocate 0", "free 0"]


def test_an_empty_launch_is_skipped_and_a_tall_one_refused(module, recorder):
    data = treadle.nd.empty(1, device=treadle.cuda())
    for sizes in [(0, 1, 1), (1, -1, 1), (-2, -2, 1), (2**40, 1, 0), (65535, 2, 3)]:
        module["sized"](*sizes, data)
    with pytest.raises(
        treadle.TreadleError, match=r"data .* 4,294,967,297 blocks along blockIdx\.z"
    ):
        module["sized"](1, 2**32 + 1, 1, data)
    assert recorder.log == ["allocate 4", "data"]


def test_a_condition_on_an_address(module, recorder):
    data = treadle.nd.empty(1, device=treadle.cuda())
    for _ in range(2):
        module["aligned"](1, data)
    assert recorder.log[2::3] == ["even", "odd"]


@pytest.mark.parametrize("sizes", [(2**21, 2**21, 2**22), (2**62, 4, 1), (-1, -1, 1)])
def test_an_absurd_temporary_never_reaches_the_device(module, recorder, sizes):
    with pytest.raises(AllocationError, match="more bytes than any machine has for cube"):
        module["cube"](3, *sizes)
    assert recorder.log == ["allocate 3", "a", "free 3"]


def test_a_full_device_names_the_temporary(module, recorder):
    recorder.failures[2] = AllocationError("full")
    with pytest.raises(AllocationError, match=r"chain cannot allocate 10 bytes for b \(declared"):
        module["chain"](5)
    assert recorder.log == [*CHAIN[:3], "free 5"]


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
def test_an_exception_comes_back_intact_and_leaves_no_memory(module, recorder, kind):
    for position in range(len(CHAIN)):
        recorder.log, recorder.failures = [], {position: kind("the very one")}
        with pytest.raises(kind) as caught:
            module["chain"](5)
        assert caught.value is recorder.failures[position]
        assert caught.traceback[-1].name == "note" and recorder.log == CHAIN[: position + 1]
        # The traceback keeps only the memory that the failing request was given.
        assert not (recorder.live and CHAIN[position].startswith("allocate"))
        caught.value.__traceback__ = caught = None
        assert not recorder.live


@pytest.mark.slow
def test_a_signal_is_never_lost(module, recorder):
    """Wherever in a call it lands, the endless loop ends."""

    def interrupt(*_):
        raise KeyboardInterrupt

    recorder.live = set()  # A weak set would run Python code that cannot raise.
    module["loop"](1, 1)
    gc.disable()  # So would the finalisers of what other tests left behind.
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(50):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                module["loop"](1, 10**6)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        gc.enable()


NATIVE_CALLER = """
#include <stdint.h>
#include <stdio.h>
typedef struct {
    void *data;
    int32_t device[2], rank, dtype;
    int64_t *shape, *strides, offset;
} Tensor;
typedef struct {
    void *context;
    void *(*allocate)(void *context, int64_t bytes);
    void (*free)(void *context, void *address);
    int32_t (*launch)(void *context, int32_t kernel, const int64_t *words, int32_t count);
} TreadleDevice;
int32_t treadle_kernel_chain(Tensor *arguments, const TreadleDevice *device, int64_t *detail);

static char *end;
static void *allocate(void *context, int64_t bytes) { return (void *)(16 * bytes); }
static void release(void *context, void *address) { end += sprintf(end, "-%ld ", (long)address); }
static int32_t launch(void *context, int32_t kernel, const int64_t *words, int32_t count) {
    end += sprintf(end, "%d:%ld ", kernel, (long)words[count - 1]);
    return kernel == *(int *)context ? -7 : 0;
}
void run(int32_t n, int failing, char *log) {
    Tensor argument = {&n};
    TreadleDevice device = {&failing, allocate, release, launch};
    int64_t detail = 0;
    end = log;
    int32_t status = treadle_kernel_chain(&argument, &device, &detail);
    sprintf(end, "%s %ld", status ? "failed" : "done", (long)detail);
}
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("gcc") is None, reason="needs gcc")
def test_the_saved_object_runs_on_a_table_that_c_fills(module, tmp_path):
    module.save(tmp_path / "host.o")
    (tmp_path / "caller.c").write_text(NATIVE_CALLER)
    command = ["gcc", "-shared", "-fPIC", "caller.c", "host.o", "-o", "both.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    run, log = ctypes.CDLL(str(tmp_path / "both.so")).run, ctypes.create_string_buffer(200)
    run(1, -1, log)
    assert log.value == b"0:16 1:32 -16 2:48 -32 -48 done 0"
    run(1, 1, log)
    assert log.value == b"0:16 1:32 -16 -32 failed -7"
