"""A target carries the description of its machine, and a named one owes nothing to the host."""

import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest

import treadle
from treadle import ops, te
from treadle.codegen.library.processor import needed_features
from treadle.codegen.llvm.machine import NativeCode
from treadle.errors import TargetError
from treadle.target import Target, cpu

on_x86 = pytest.mark.skipif(not cpu.IS_X86, reason="the named processors are x86")


def compiled_for(target):
    """A gather that prefetches if its table overflows the caches, and an operator's schedule."""
    table, picks = te.placeholder((4096, 64), name="table"), te.placeholder((999,), "int32")
    rows = te.compute((999, 64), lambda i, j: table[picks[i], j] * 2, name="rows")
    s = te.create_schedule(rows.op)
    s[rows].vectorize(rows.op.axis[1])
    module, square = treadle.build(s, [table, picks, rows], target), np.ones((300, 300), "float32")
    product = ops.matmul.program(square, square, target=target)
    return module.get_source("asm"), product.schedule.script()


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("name", ["haswell", "znver3", "skylake-avx512"])
def test_a_named_processor_gives_the_same_code_on_another_host(name, monkeypatch):
    named, native = compiled_for(f"llvm -mcpu={name}"), compiled_for("llvm")
    host = cpu.host_processor()
    other = replace(
        host, name=name, features=host.features - {"fma"}, disabled=host.disabled | {"fma"}
    )
    monkeypatch.setattr(cpu, "host_processor", lambda: other)
    monkeypatch.setattr(cpu, "host_caches", lambda: cpu.Caches(4096, 8192))
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert compiled_for(f"llvm -mcpu={name}") == named
        assert compiled_for("llvm") != native
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("name", cpu._X86_PROCESSORS)
def test_a_name_implies_nothing_that_the_call_does_not_test_for(name):
    """Apart from what every processor with the listed features has."""
    processor = Target(f"llvm -mcpu={name}").processor
    implied = needed_features(NativeCode("", processor)) - processor.features
    assert implied <= {
        "cx16",
        "crc32",
        "lzcnt",
        "movbe",
        "pclmul",
        "sse3",
        "ssse3",
        "sse4.1",
        "f16c",
    }


def test_options_describe_the_machine():
    processor = Target("llvm -num-cores=48 -l2-cache-bytes=4096 -l3-cache-bytes=8192").machine
    assert (processor.cores, processor.caches) == (48, (4096, 8192))
    assert compiled_for("llvm -l2-cache-bytes=4096 -l3-cache-bytes=8192") != compiled_for("llvm")
    with pytest.raises(TargetError, match="-num-cores must be a whole number, not 'many'"):
        compiled_for("llvm -num-cores=many")


def test_a_gpu_with_fewer_multiprocessors_gets_larger_tiles():
    square = np.ones((1024, 1024), "float32")
    targets = "cuda -arch=sm_90", "cuda -arch=sm_90 -num-sms=16"
    reasons = (str(ops.matmul.program(square, square, target=e).schedule.reasons) for e in targets)
    many, few = (math.prod(map(int, re.search(r"(\d+) x (\d+)", e).groups())) for e in reasons)
    assert many < few == 128 * 128
