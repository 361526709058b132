"""What a call on a CUDA GPU costs the host, against a driver that does nothing.

    pip install ".[cuda]" torch && python benchmarks/launches

It needs gcc, and no GPU. The tensors are PyTorch's own, on the CPU, and only say that they are on a
GPU. A real driver adds its own time for each launch.
"""

import ctypes
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import treadle
from treadle import nd, te
from treadle.target.cpu import host_processor

HERE = Path(__file__).parent
CALLS, ROUNDS, LENGTH = 2000, 25, 1009


def load_driver():
    """Gives its count of launches."""
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        options = "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
        subprocess.run(["gcc", *options, HERE / "driver.c", "-o", library], check=True)
        return ctypes.c_int64.in_dll(ctypes.CDLL(library), "launches")


def built(formula):
    a, b = (te.placeholder((n,), name=name) for n in [te.var("n")] for name in "ab")
    s = te.create_schedule((result := formula(a, b)).op)
    for stage in s.stages:
        if getattr(stage.op, "axis", None):
            block, thread = stage.split(stage.op.axis[0], 128)
            stage.bind(block, te.thread_axis("blockIdx.x"))
            stage.bind(thread, te.thread_axis("threadIdx.x"))
    return treadle.build(s, [a, b, result], "cuda")


def add(a, b):
    return te.compute(a.shape, lambda i: a[i] + b[i])


def measure(title, statement, names, launches):
    timer = timeit.Timer(statement, globals=names)
    timer.timeit(3)
    before = launches.value
    times = [timer.timeit(CALLS) / CALLS * 1e6 for _ in range(ROUNDS)]
    each = (launches.value - before) / (CALLS * ROUNDS)
    if each < 1:
        raise SystemExit(f"{statement} did not reach the driver")
    spread = f"({min(times):.2f} to {max(times):.2f})"
    print(
        f"  {title:38}{statistics.median(times):6.2f} µs {spread}, launches: {each:g}", flush=True
    )


def main():
    launches = load_driver()
    names = {
        "kernel": built(add),
        "two_stages": built(lambda a, b: add(add(a, b), b)),
        "jitted": treadle.jit(add),
        "step": treadle.jit(lambda w, grad, rate: w - rate * grad),
    }

    def rows(title, arrays):
        print(title)
        given = names | dict(zip(("a", "b", "out"), arrays, strict=True))
        for row, statement in (
            ("a built kernel", "kernel(a, b, out)"),
            ("two kernels and a temporary", "two_stages(a, b, out)"),
            ("a jit call, which makes its result", "jitted(a, b)"),
            ("a jit call with a scalar and out=", "step(a, b, 0.5, out=out)"),
        ):
            measure(row, statement, given, launches)

    print(f"{host_processor().name}, Python {sys.version.split()[0]}")
    rows("treadle.nd arrays", [nd.empty(LENGTH, "float32", treadle.cuda()) for _ in range(3)])
    sys.path.append(str(HERE.parent.parent / "tests"))
    import torch
    from support.disguised_torch import disguise_tensors

    # On a stream other than the default one, each call also asks whether it is being captured.
    disguise_tensors(torch).value = 0x1000
    rows(f"tensors of PyTorch {torch.__version__}", [torch.empty(LENGTH) for _ in range(3)])


if __name__ == "__main__":
    main()
