"""What safety costs: the verifier's share of a build, and the run-time checks' share of a call.

    python benchmarks/verification.py [--runs 9] [MATRIX.mtx ...]

Each run times both variants in turn. The figures are medians over the runs.
"""

import functools
import os
import statistics
import time

import numpy as np
from operators.timing import seconds
from schedules import parse_work

import treadle
from treadle import te


def build_times(declare):
    return [seconds(treadle.build, *declare()[:2], verify=verify) for verify in (False, True)]


def call_timer(declare):
    schedule, arguments, inputs, library = declare()
    expected = library()
    arrays = [treadle.nd.array(each) for each in (*inputs, expected)]
    kernels = [treadle.build(schedule, arguments, verify=verify) for verify in (False, True)]
    for kernel in kernels:
        arrays[-1].copyfrom(expected * np.nan)
        kernel(*arrays)
        np.testing.assert_allclose(arrays[-1].numpy(), expected, atol=1e-5 * abs(expected).max())

    def best_times():
        """The calls alternate, so both meet the same load."""
        best, deadline = [np.inf, np.inf], time.perf_counter() + 0.3
        while time.perf_counter() < deadline:
            for at, kernel in enumerate(kernels):
                best[at] = min(best[at], seconds(kernel, *arrays))
        return best

    return best_times


def gather(size=1 << 20):
    """Nothing but a check and a load for each element, from a table that fits the cache."""
    table, picks = te.placeholder((4096,), name="table"), te.placeholder((size,), "int32")
    y = te.compute((size,), lambda i: table[picks[i]], name="y")
    rng = np.random.default_rng(0)
    values, chosen = rng.random(4096, "float32"), rng.integers(0, 4096, size, "int32")
    return te.create_schedule(y.op), [table, picks, y], [values, chosen], lambda: values[chosen]


def flat_index():
    x, rows, columns = te.placeholder((te.var("n"),), name="x"), te.var("rows"), te.var("columns")
    y = te.compute((rows, columns), lambda i, j: x[i * columns + j] * 2, name="y")
    values = np.random.default_rng(0).random(1 << 18, "float32")
    return te.create_schedule(y.op), [x, y], [values], lambda: values.reshape(512, 512) * 2


def compare(name, measure, runs):
    pairs = [measure() for _ in range(runs)]
    without, with_it = (statistics.median(each) * 1e3 for each in zip(*pairs, strict=True))
    ratios = [second / first for first, second in pairs]
    figures = f"{without:10.2f}{with_it:10.2f}{statistics.median(ratios):8.2f}"
    print(f"{name:26}{figures}  {min(ratios):.2f} to {max(ratios):.2f}")


def main():
    os.environ["TREADLE_CACHE"] = "0"  # The times include compiling.
    work, runs = parse_work(__doc__, runs=9)
    print(f"{'Build, ms':26}{'plain':>10}{'verified':>10}{'ratio':>8}  range")
    for name, declare in work.items():
        compare(name, functools.partial(build_times, declare), runs)
    print(f"\n{'Call, ms':26}{'plain':>10}{'checked':>10}{'ratio':>8}  range")
    for name, declare in work.items():
        if name.startswith("spmm"):
            compare(name, call_timer(declare), runs)
    for name, declare in {"gather": gather, "flat index": flat_index}.items():
        compare(name, call_timer(declare), runs)


if __name__ == "__main__":
    main()
