"""The default number of threads under a container's CPU quota, on control groups made of files."""

import ctypes
import os
import sys

import pytest
from support.c_caller import execute, needs_compiler, scaled_sum

from treadle.runtime import thread_pool
from treadle.runtime.execution_engine import LoadedCode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

UNLIMITED = -1


def v1(quota, period=100000):
    return {"cpu.cfs_quota_us": f"{quota}\n", "cpu.cfs_period_us": f"{period}\n"}


def v2(quota, period=100000):
    return {"cpu.max": f"{quota} {period}\n"}


def control_groups(folder, groups, mounts, limits):
    """Stand-ins for /proc/self/cgroup and mountinfo. A mount is (root, point, type, options)."""
    for group, files in limits.items():
        (folder / group).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / group / name).write_text(text)
    lines = ["1 0 8:1 / / rw - overlay overlay rw,lowerdir=" + "/layer:" * 2000, "", "damaged - "]
    for root, point, kind, options in mounts:
        paths = (
            str(p).replace("\\", r"\134").replace(" ", r"\040") for p in (root, folder / point)
        )
        lines.append(f"30 1 0:26 {' '.join(paths)} rw,nosuid shared:4 - {kind} none {options}")
    (folder / "cgroup").write_text(groups + "\n")
    (folder / "mountinfo").write_text("\n".join(lines) + "\n")


def quota_in(folder):
    code = LoadedCode(thread_pool.object_file(), ["treadle_cpu_quota"])
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p)
    read = signature(code.address("treadle_cpu_quota"))
    return read(bytes(folder / "cgroup"), bytes(folder / "mountinfo"))


UNIFIED = [("/", "fs", "cgroup2", "rw,nsdelegate")]
SEPARATE = [("/", "set", "cgroup", "rw,cpuset"), ("/", "fs", "cgroup", "rw,cpuacct,cpu")]
CASES = {
    "own namespace": ("0::/", UNIFIED, {"fs": v2(300000)}, 3),
    "rounded up": ("0::/", UNIFIED, {"fs": v2(75000, 50000)}, 2),
    "less than one": ("0::/", UNIFIED, {"fs": v2(1000)}, 1),
    "max": ("0::/", UNIFIED, {"fs": v2("max")}, UNLIMITED),
    "damaged": ("0::/a", UNIFIED, {"fs": v2(100000, 0), "fs/a": {"cpu.max": ""}}, UNLIMITED),
    "on a grandparent": ("0::/a/b/c", UNIFIED, {"fs/a": v2(200000), "fs/a/b/c": v2(500000)}, 2),
    "on itself": ("0::/a/b", UNIFIED, {"fs/a": v2(700000), "fs/a/b": v2(400000)}, 4),
    "on others": ("0::/a", UNIFIED, {"fs/b": v2(1), "fs/a/c": v2(1), ".": v2(1)}, UNLIMITED),
    "version 1": ("3:cpuset:/x\n2:cpuacct,cpu:/a/b", SEPARATE, {"fs/a": v1(250000)}, 3),
    "version 1, none": ("2:cpuacct,cpu:/", SEPARATE, {"fs": v1(-1)}, UNLIMITED),
    "another controller": ("3:cpuset:/a\n2:cpu:/", SEPARATE, {"fs/a": v1(1)}, UNLIMITED),
    "both versions": (
        "1:cpu:/a\n0::/b",
        [*SEPARATE, ("/", "new", "cgroup2", "rw")],
        {"fs/a": v1(600000), "new/b": {}},
        6,
    ),
    "a part is mounted": (
        "4:cpu:/docker/abc/job",
        [("/docker/ab", "other", "cgroup", "rw,cpu"), ("/docker/abc", "fs", "cgroup", "rw,cpu")],
        {"fs": v1(900000), "fs/job": v1(500000), "other": v1(1)},
        5,
    ),
    "escaped names": (
        r"0::/a\x2db.scope/c:d e",
        [(r"/a\x2db.scope", "f s", "cgroup2", "rw")],
        {"f s/c:d e": v2(200000)},
        2,
    ),
    "not mounted": ("0::/a", [], {}, UNLIMITED),
}


@pytest.mark.parametrize("case", CASES)
def test_the_quota_is_the_least_of_the_enclosing_groups(case, tmp_path):
    *system, expected = CASES[case]
    control_groups(tmp_path, *system)
    assert quota_in(tmp_path) == expected


def test_there_is_no_quota_without_control_groups(tmp_path):
    assert quota_in(tmp_path) == UNLIMITED


REDIRECTING_FOPEN = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
FILE* fopen(const char* name, const char* mode) {
  if (!strcmp(name, "/proc/self/cgroup") || !strcmp(name, "/proc/self/mountinfo")) name += 11;
  return ((FILE* (*)(const char*, const char*))dlsym(RTLD_NEXT, "fopen"))(name, mode);
}
"""
COUNT_WORKERS = """
import ctypes, os
import numpy as np
from support.c_caller import call, scaled_sum
from treadle.runtime.thread_pool import usable_cpus

def workers_of(run):
    before = len(os.listdir("/proc/self/task"))
    run(*np.ones((3, 1000), "float32"))
    return len(os.listdir("/proc/self/task")) - before

library = ctypes.CDLL("./library.so")
exported = lambda *args: call(library.treadle_add, *args)
print(usable_cpus(), workers_of(scaled_sum()), workers_of(exported))
"""


@needs_compiler
@pytest.mark.parametrize(("quota", "variable"), [(1, ""), (1000, ""), (1, "3")])
def test_python_and_exported_libraries_keep_to_the_quota(quota, variable, tmp_path):
    control_groups(tmp_path, "0::/", UNIFIED, {"fs": v2(quota * 100000)})
    scaled_sum().export_library(tmp_path / "library.so")
    (tmp_path / "fopen.c").write_text(REDIRECTING_FOPEN)
    execute("gcc", "-shared", "-fPIC", "fopen.c", "-o", "fopen.so", "-ldl", cwd=tmp_path)
    environment = os.environ | {
        "LD_PRELOAD": str(tmp_path / "fopen.so"),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TREADLE_NUM_THREADS": variable,
        "TVM_NUM_THREADS": "",
    }
    printed = execute(sys.executable, "-c", COUNT_WORKERS, cwd=tmp_path, env=environment)
    cpus = min(quota, len(os.sched_getaffinity(0)))
    workers = min(int(variable or cpus), -(-1000 // 16)) - 1
    assert list(map(int, printed.split())) == [cpus, workers, workers]
