"""What Treadle costs apart from its kernels: a call, a cold build, the import, and many stages."""

import functools
import operator
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import halide_peers as halide
import numpy as np
import torch
from timing import in_turn
from workloads import draw

import treadle
from treadle import te

sys.path.append(str(Path(__file__).parent.parent))
import schedules

CHAIN = """
import pathlib, sys, time, treadle
from treadle import te
def peak():
    # getrusage would count the parent's memory.
    return int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
def build(stages):
    x = y = te.placeholder((1024,), name="x")
    for _ in range(stages):
        y = te.compute((1024,), lambda i: y[i] * 2 + y[1023 - i])
    start = time.perf_counter()
    treadle.build(te.create_schedule(y.op), [x, y])
    return time.perf_counter() - start, peak()
before, (seconds, after) = build(1)[1], build(int(sys.argv[1]))
print(seconds, after - before)
"""
FIRST_CALL = """
import os, sys, time
os.environ |= {"TREADLE_CACHE": "1", "TREADLE_CACHE_DIR": sys.argv[1]}
import numpy as np, treadle
from treadle import te
@treadle.jit
def rms_norm(x, weight):
    return x * te.rsqrt(te.sum(x * x, axis=1, keepdims=True) / x.shape[1] + 1e-6) * weight
x = np.ones((64, 131), "float32")
start = time.perf_counter()
rms_norm(x, x[0])
print(time.perf_counter() - start)
"""


def _python(*arguments):
    return subprocess.run(
        [sys.executable, "-c", *arguments], check=True, capture_output=True
    ).stdout


def _compare(name, ours, peer, theirs, rounds, scale, unit):
    times = in_turn({"Treadle": ours, peer: theirs}, rounds)
    ratios = [a / b for a, b in zip(*times.values(), strict=True)]
    figures = ", ".join(
        f"{who} {statistics.median(e) * scale:.3g} {unit}" for who, e in times.items()
    )
    spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"  {name:28}{statistics.median(ratios):6.2f} times as long {spread}: {figures}")


def _call(rounds):
    a, b = te.placeholder((131,), name="a"), te.placeholder((131,), name="b")
    total = te.compute((131,), lambda i: a[i] + b[i], name="total")
    s = te.create_schedule(total.op)
    s[total].vectorize(s[total].split(total.op.axis[0], 16)[1])
    kernel, (x, y, out) = treadle.build(s, [a, b, total]), draw(3, 131)
    kernel(x, y, out)
    np.testing.assert_array_equal(out, x + y)

    jitted, (p, q, r) = treadle.jit(operator.add), map(torch.from_numpy, (x, y, out))
    np.testing.assert_array_equal(jitted(p, q), x + y)
    for name, ours, peer, theirs in (
        ("a call on 131 values", "kernel(x, y, out)", "np.add", "np.add(x, y, out)"),
        ("the same on tensors", "kernel(p, q, r)", "torch.add", "torch.add(p, q, out=r)"),
        ("a jit call", "jitted(x, y)", "NumPy's +", "x + y"),
        ("the same on tensors", "jitted(p, q)", "PyTorch's +", "p + q"),
    ):
        names = globals() | {"kernel": kernel, "jitted": jitted, "p": p, "q": q, "r": r}
        names |= {"x": x, "y": y, "out": out}
        first, second = (
            functools.partial(timeit.Timer(each, globals=names).timeit, 1000)
            for each in (ours, theirs)
        )
        _compare(name, first, peer, second, rounds, 1e3, "µs")


def _first_calls(rounds):
    with tempfile.TemporaryDirectory() as folder:
        cold, *warm = (float(_python(FIRST_CALL, folder)) * 1e3 for _ in range(1 + rounds))
    print(f"  jit's first call: {cold:.0f} ms, or {statistics.median(warm):.1f} with a warm cache")
    step = treadle.jit(lambda w, grad, rate: w - rate * grad)
    for length in range(100, 300):
        step(*draw(2, length), 1 / length)
    print(f"  200 calls, each with a new length and scalar: {step.compilations} compilations")


def _build(name, declared, with_halide, rounds):
    _compare(
        f"building {name}",
        lambda: treadle.build(*declared[:2]),
        "Halide",
        with_halide,
        rounds,
        1e3,
        "ms",
    )


def overheads(rounds):
    _call(rounds)
    _first_calls(rounds)
    for size in (1008, 1009):
        with_halide = functools.partial(halide.matmul, *draw(2, size, size))
        _build(f"matmul {size}", schedules.dense(size), with_halide, rounds)
    for side in (1024, 1021):
        with_halide = functools.partial(halide.blur, draw(side + 2, side + 2))
        _build(f"blur {side}", schedules.blur(side), with_halide, rounds)
    theirs = functools.partial(_python, "import numpy")
    for line in ("import treadle", "from treadle import build"):
        _compare(line, functools.partial(_python, line), "NumPy", theirs, rounds, 1e3, "ms")
    for stages in (20, 200, 2000):
        seconds, kibibytes = map(float, _python(CHAIN, str(stages)).split())
        each = f"{seconds / stages * 1e3:.1f} ms and {kibibytes / stages:.0f} KiB"
        print(f"  building {stages:4} stages takes {seconds:.2f} s: {each} for each")
