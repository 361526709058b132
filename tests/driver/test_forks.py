"""Forking while another thread builds or holds a lock, and memory leaks of builds."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs fork and glibc"),
]

PRELUDE = """
import itertools, os, signal, sys, threading, time
import numpy as np
import treadle
from treadle import te

def build_and_check(constant):
    x = te.placeholder((te.var("n"),), name="x")
    y = te.compute(x.shape, lambda i: x[i] + float(constant), name="y")
    s = te.create_schedule(y.op)
    s[y].parallel(s[y].split(y.op.axis[0], 8)[0])
    out = np.full(67, np.nan, "float32")
    treadle.build(s, [x, y])(np.ones(67, "float32"), out)
    assert (out == 1 + constant).all()

def fork_and(task):
    if not (child := os.fork()):
        signal.alarm(60)
        task()
        os._exit(0)
    return child

def require_success(*children):
    assert [os.waitpid(each, 0)[1] for each in children] == [0] * len(children)
"""


def run_alone(script, **environment):
    ended = subprocess.run(
        [
            sys.executable,
            "-W",
            "ignore::DeprecationWarning",
            "-c",
            PRELUDE + textwrap.dedent(script),
        ],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert (ended.returncode, ended.stderr) == (0, "")


def test_children_build_while_their_parent_does():
    run_alone("""
        def keep_building():
            for constant in itertools.takewhile(lambda _: not done, itertools.count(1)):
                build_and_check(constant)

        done = False
        build_and_check(0)
        (builder := threading.Thread(target=keep_building)).start()
        for attempt in range(10):
            time.sleep(0.007 * attempt)
            require_success(fork_and(lambda: build_and_check(-1)))
        done = True
        builder.join()
    """)


@pytest.mark.parametrize("module", ["treadle.driver.build", "llvmlite.binding.module", "islpy"])
def test_a_child_forked_while_a_first_build_imports_can_build(module):
    run_alone(f"""
        class Slow:
            def find_spec(self, name, *_):
                if name == "{module}" and not reached.is_set():
                    reached.set()
                    time.sleep(0.2)

        reached = threading.Event()
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=build_and_check, args=[1]).start()
        assert reached.wait(60)
        require_success(fork_and(lambda: build_and_check(2)))
    """)


@pytest.mark.parametrize("lock", ["llvmlite.binding.ffi.lib._lock", "treadle.forking.safe_lock()"])
def test_a_fork_waits_for_a_lock_that_another_thread_holds(lock):
    run_alone(f"""
        import llvmlite.binding

        def hold():
            with lock:
                taken.set()
                time.sleep(0.2)

        def use_in_a_new_thread():
            (thread := threading.Thread(target=hold)).start()
            thread.join()

        lock, taken = {lock}, threading.Event()
        threading.Thread(target=hold).start()
        taken.wait()
        require_success(fork_and(hold), fork_and(use_in_a_new_thread))
    """)


def test_builds_give_their_memory_back():
    run_alone(
        """
        import ctypes, gc

        def allocated_after(constants):
            for constant in constants:
                x = te.placeholder((64,), name="x")
                y = te.compute((64,), lambda i: x[i] + float(constant), name="y")
                treadle.build(te.create_schedule(y.op), [x, y])
            gc.collect()
            return statistics().in_use

        class Statistics(ctypes.Structure):
            _fields_ = [(name, ctypes.c_int) for name in [*"abcdefg", "in_use", *"ij"]]

        statistics = ctypes.CDLL(None).mallinfo
        statistics.restype = Statistics
        before = allocated_after(range(32))
        each = (allocated_after(range(32, 96)) - before) // 64
        assert each < 6000, each
        """,
        TREADLE_CACHE="0",
    )
