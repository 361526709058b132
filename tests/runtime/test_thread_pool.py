"""The thread pool, driven through its native interface."""

import ctypes
import functools
import os
import platform
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from support.paths import TESTS

from treadle.codegen.llvm.machine import NativeCode
from treadle.runtime import thread_pool
from treadle.runtime.execution_engine import LoadedCode
from treadle.target.cpu import host_processor

VARIABLE = "TREADLE_NUM_THREADS"
PATIENCE = 30  # Seconds after which a wait counts as a hang.

Task = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
Launcher = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

NATIVE_TASKS = """
declare i32 @treadle_parallel_for(ptr, ptr, i64)

define i32 @count_visits(ptr %visits, i64 %begin, i64 %end) {
entry:
  br label %loop
loop:
  %index = phi i64 [%begin, %entry], [%next, %loop]
  %at = getelementptr i32, ptr %visits, i64 %index
  atomicrmw add ptr %at, i32 1 monotonic
  %next = add i64 %index, 1
  %more = icmp slt i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret i32 0
}

define i32 @count_visits_in_rows_of_50(ptr %visits, i64 %begin, i64 %end) {
  %rows = sub i64 %end, %begin
  %count = mul i64 %rows, 50
  %first = getelementptr [50 x i32], ptr %visits, i64 %begin
  %status = call i32 @treadle_parallel_for(ptr @count_visits, ptr %first, i64 %count)
  ret i32 %status
}

define void @fill_8_mb_of_stack() {
  %buffer = alloca [8000000 x i8]
  call void @llvm.memset.p0.i64(ptr %buffer, i8 1, i64 8000000, i1 true)
  ret void
}
"""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs affinity masks and /proc")


@functools.cache
def native_tasks() -> LoadedCode:
    return LoadedCode(
        NativeCode(NATIVE_TASKS, host_processor()).object_file,
        ["count_visits", "count_visits_in_rows_of_50", "fill_8_mb_of_stack"],
        thread_pool.symbols(),
    )


def configure(threads: int | str | None) -> int:
    if threads is None:
        os.environ.pop(VARIABLE, None)
    else:
        os.environ[VARIABLE] = str(threads)
    return ctypes.PYFUNCTYPE(ctypes.c_int32)(thread_pool.symbols()["treadle_pool_configure"])()


def launch(body: Callable[[int, int], int | None], count: int) -> int:
    """Run a Python function on the pool, and raise here what it raises there."""
    errors: list[Exception] = []

    def task(_: int, begin: int, end: int) -> int:
        try:
            return body(begin, end) or 0
        except Exception as error:
            errors.append(error)
            return -1

    status = Launcher(thread_pool.symbols()["treadle_parallel_for"])(Task(task), None, count)
    if errors:
        raise errors[0]
    return status


def visits_each_once(count: int, task: str = "count_visits", row: int = 1) -> bool:
    visits = np.zeros(count * row + 2, np.int32)
    parallel_for = Launcher(thread_pool.symbols()["treadle_parallel_for"])
    status = parallel_for(native_tasks().address(task), visits[1:].ctypes.data, count)
    return status == visits[0] == visits[-1] == 0 and bool((visits[1:-1] == 1).all())


def ranges_of(count: int) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    assert launch(lambda begin, end: ranges.append((begin, end)), count) == 0
    return sorted(ranges)


def first_iterations(threads: int, count: int) -> dict[int, int]:
    """Where each thread starts, by its id, in a launch that needs `threads` threads to finish."""
    barrier = threading.Barrier(threads, timeout=PATIENCE)
    starts: dict[int, int] = {}

    def meet(begin: int, _: int) -> None:
        if threading.get_native_id() not in starts:
            starts[threading.get_native_id()] = begin
            barrier.wait()

    launch(meet, count)
    return starts


def workers_among(threads: int) -> set[int]:
    return set(first_iterations(threads, threads)) - {threading.get_native_id()}


def threads_used() -> int:
    used: set[int] = set()

    def linger(*_: int) -> None:
        used.add(threading.get_native_id())
        time.sleep(0.001)

    launch(linger, 40)
    return len(used)


def thread_ids() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def in_new_process(scenario: Callable[[], None]) -> None:
    """Run a function of this module where the pool has never been used."""
    program = f"import {__name__} as tests; tests.{scenario.__name__}()"
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=TESTS,
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture(autouse=True)
def restore_configuration() -> Iterator[None]:
    original = os.environ.get(VARIABLE)
    yield
    configure(original)


@pytest.fixture
def cpus() -> Iterator[set[int]]:
    allowed = os.sched_getaffinity(0)
    yield allowed
    os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("threads", [1, 2, 3, 4, 7, 16, 33])
def test_every_iteration_runs_once(threads: int) -> None:
    configure(threads)
    for count in [*range(140), 997, 4096, 100_003]:
        assert visits_each_once(count), count


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("count", [1, 2, 61, 10**6, 2**63 - 1])
def test_ranges_tile_the_loop_and_are_few(threads: int, count: int) -> None:
    configure(threads)
    begins, ends = zip(*ranges_of(count), strict=True)
    assert (*begins, count) == (0, *ends)
    assert all(begin < end for begin, end in zip(begins, ends, strict=True))
    assert len(begins) <= 10 * threads * count.bit_length()


@pytest.mark.parametrize("count", [0, -1, -(2**63)])
def test_an_empty_loop_calls_nothing(count: int) -> None:
    assert ranges_of(count) == []


@pytest.mark.parametrize("threads", [2, 5])
def test_a_short_loop_goes_singly(threads: int) -> None:
    configure(threads)
    for count in range(1, 8 * threads + 1):
        assert ranges_of(count) == [(index, index + 1) for index in range(count)]


@pytest.mark.parametrize("heavy", [range(4), range(99_996, 100_000)], ids=["start", "end"])
def test_heavy_iterations_at_one_end_go_to_different_threads(heavy: range) -> None:
    configure(len(heavy))
    barrier = threading.Barrier(len(heavy), timeout=PATIENCE)

    def body(begin: int, end: int) -> None:
        for index in heavy:
            if begin <= index < end:
                barrier.wait()

    assert launch(body, 100_000) == 0


def test_each_thread_starts_at_the_same_place_in_every_launch() -> None:
    configure(3)
    starts = first_iterations(3, 3000)
    assert sorted(starts.values()) == [0, 1000, 2000]
    assert all(first_iterations(3, 3000) == starts for _ in range(5))


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("failing", [0, 500, 999])
def test_a_failure_is_returned_and_then_forgotten(threads: int, failing: int) -> None:
    configure(threads)
    assert launch(lambda begin, end: -7 if begin <= failing < end else 0, 1000) == -7
    assert visits_each_once(1000)


def test_a_failed_launch_waits_for_running_tasks() -> None:
    configure(2)
    barrier = threading.Barrier(2, timeout=PATIENCE)
    finished = threading.Event()

    def body(begin: int, _: int) -> int:
        barrier.wait()
        if begin == 0:
            return 3
        time.sleep(0.05)
        finished.set()
        return 0

    assert launch(body, 2) == 3
    assert finished.is_set()


@pytest.mark.parametrize("text", ["0", "-2", "two", "2.5", "2x", "0x2", "1e1", " ", "2,2"])
def test_a_malformed_variable_is_reported(text: str) -> None:
    assert configure(text) != 0
    assert visits_each_once(100)


@pytest.mark.parametrize("text", [None, "", "1", "007", "5000", "9" * 30])
def test_a_well_formed_variable_is_accepted(text: str | None) -> None:
    assert configure(text) == 0
    assert visits_each_once(10)


def test_the_variable_can_change_between_launches() -> None:
    for threads in [5, 1, 3, 6, 2]:
        configure(threads)
        assert len(first_iterations(threads, 100)) == threads
        assert threads_used() <= threads


def test_tvms_variable_counts_where_ours_is_unset(monkeypatch: pytest.MonkeyPatch) -> None:
    for ours, tvms, threads in [(None, "5", 5), ("", "3", 3), (4, "6", 4), (1, "many", 1)]:
        monkeypatch.setenv("TVM_NUM_THREADS", tvms)
        assert configure(ours) == 0
        assert len(first_iterations(threads, 100)) == threads and threads_used() <= threads
    assert configure(None) == 0


@linux_only
@pytest.mark.parametrize("text", [None, ""])
def test_the_default_is_one_thread_per_allowed_cpu(cpus: set[int], text: str | None) -> None:
    for allowed in [cpus, {min(cpus)}]:
        os.sched_setaffinity(0, allowed)
        configure(text)
        usable = thread_pool.usable_cpus()
        assert len(first_iterations(usable, 10_000)) == usable
        assert threads_used() <= usable <= len(allowed)


@linux_only
@pytest.mark.parametrize("threads", [None, 3])
def test_running_workers_follow_the_affinity(cpus: set[int], threads: int | None) -> None:
    configure(3)
    workers = workers_among(3)
    for allowed in [{min(cpus)}, {max(cpus)}, cpus]:
        os.sched_setaffinity(0, allowed)
        configure(threads)
        assert visits_each_once(100)
        # Unless threads outnumber CPUs, the workers keep off the caller's.
        usable = thread_pool.usable_cpus()
        spared = 1 < (threads or usable) <= usable
        for mask in map(os.sched_getaffinity, workers):
            assert mask <= allowed and len(mask) == len(allowed) - spared


@linux_only
@pytest.mark.parametrize("threads", [2, 9])
def test_idle_workers_sleep_until_the_next_launch(threads: int) -> None:
    configure(threads)
    workers = workers_among(threads)

    def activity() -> list[str]:
        return [
            line
            for worker in workers
            for line in Path(f"/proc/self/task/{worker}/status").read_text().splitlines()
            if line.startswith("State") or "ctxt_switches" in line
        ]

    def stay_asleep() -> bool:
        before = activity()
        time.sleep(0.1)
        return before == activity() and sum("sleeping" in line for line in before) == len(workers)

    assert any(stay_asleep() for _ in range(10 * PATIENCE))
    assert workers_among(threads) == workers


def test_workers_have_large_stacks() -> None:
    configure(2)
    fill_stack = ctypes.CFUNCTYPE(None)(native_tasks().address("fill_8_mb_of_stack"))
    barrier = threading.Barrier(2, timeout=PATIENCE)
    caller = threading.get_native_id()

    def body(*_: int) -> None:
        barrier.wait()
        if threading.get_native_id() != caller:
            fill_stack()

    assert launch(body, 2) == 0


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_a_task_can_launch(threads: int) -> None:
    configure(threads)
    for rows in [1, 2, 7, 300]:
        assert visits_each_once(rows, "count_visits_in_rows_of_50", row=50)


def test_several_threads_can_launch_and_configure_at_once() -> None:
    native_tasks()

    def hammer(threads: int) -> bool:
        return all(
            configure(threads) == 0 and visits_each_once(count) for count in range(0, 20_000, 97)
        )

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(hammer, [2, 3, 2, 5]))


def first_use() -> None:
    with ThreadPoolExecutor(4) as executor:
        tables = list(executor.map(lambda _: thread_pool.symbols(), range(4)))
    assert all(table == tables[0] for table in tables)
    before = thread_ids()
    os.environ[VARIABLE] = "4"
    for count, workers in [(1, 0), (2, 1), (100, 3), (100, 3)]:
        assert visits_each_once(count)
        assert len(thread_ids() - before) == workers


@pytest.mark.slow
@linux_only
def test_the_pool_loads_once_configures_itself_and_starts_workers_as_needed() -> None:
    in_new_process(first_use)


def fork_and_launch(generations: int) -> None:
    if generations == 0:
        return
    if (child := os.fork()) == 0:
        status = 1
        try:
            assert len(first_iterations(3, 100)) == 3
            assert visits_each_once(10_000)
            fork_and_launch(generations - 1)
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def forks() -> None:
    configure(3)
    assert visits_each_once(10_000)
    fork_and_launch(generations=2)

    barrier = threading.Barrier(4, timeout=PATIENCE)

    def pause_for_the_fork(*_: int) -> None:
        barrier.wait()
        barrier.wait()

    with ThreadPoolExecutor(1) as executor:
        paused = executor.submit(launch, pause_for_the_fork, 3)
        barrier.wait()
        fork_and_launch(generations=1)
        barrier.wait()
        assert paused.result() == 0


@pytest.mark.slow
def test_a_forked_child_has_workers_even_if_a_launch_was_running() -> None:
    in_new_process(forks)


def shortage_of_memory() -> None:
    import resource

    native_tasks()
    configure(64)
    before = thread_ids()
    original = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 32 * 2**20, original[1]))
    assert all(visits_each_once(1000) for _ in range(10))
    assert len(thread_ids() - before) < 63

    resource.setrlimit(resource.RLIMIT_AS, original)
    deadline = time.monotonic() + PATIENCE
    while len(thread_ids() - before) < 63:
        assert visits_each_once(1000)
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
@linux_only
def test_the_pool_makes_do_with_the_threads_it_can_start() -> None:
    in_new_process(shortage_of_memory)


def exit_amid_launches() -> None:
    configure(2)
    running = threading.Event()

    def launch_forever() -> None:
        while visits_each_once(1000):
            running.set()

    threading.Thread(target=launch_forever, daemon=True).start()
    assert running.wait(PATIENCE)


@pytest.mark.slow
def test_the_process_exits_cleanly_while_workers_run() -> None:
    in_new_process(exit_amid_launches)


@linux_only
def test_workers_take_the_callers_floating_point_mode_at_each_launch() -> None:
    libm, barrier = ctypes.CDLL("libm.so.6"), threading.Barrier(3, timeout=PATIENCE)
    is_x86 = platform.machine() == "x86_64"
    upward, tiny = 0x800 if is_x86 else 0x400000, float.fromhex("0x1p-1060")
    usual, flushing = ((ctypes.c_uint32 * 8)() for _ in range(2))
    libm.fegetenv(usual)
    libm.fegetenv(flushing)
    flushing[7 if is_x86 else 0] |= 0x8040 if is_x86 else 1 << 24

    def modes_of_threads() -> list[tuple[int, bool, bool]]:
        seen = []

        def look(*_: int) -> None:
            barrier.wait()
            seen.append((libm.fegetround(), 1 + tiny > 1, tiny * 2 == 0))

        launch(look, 3)
        return seen

    configure(3)
    assert modes_of_threads() == [(0, False, False)] * 3
    try:
        libm.fesetround(upward)
        assert modes_of_threads() == [(upward, True, False)] * 3
        libm.fesetenv(flushing)
        assert modes_of_threads() == [(0, False, True)] * 3
    finally:
        libm.fesetenv(usual)
    assert modes_of_threads() == [(0, False, False)] * 3


def test_the_pool_compiles_for_aarch64(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=0)
    assembly = machine.emit_assembly(llvm.parse_assembly(thread_pool._source(for_library=True)))
    assert re.search(r"mrs\s+x\d+, FPCR", assembly) and re.search(r"msr\s+FPCR", assembly)
