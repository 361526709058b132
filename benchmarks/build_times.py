"""How the time of a build grows with the size of the program.

    python benchmarks/build_times.py [--scale 1.0] [PROGRAM ...]

Each program is declared, scheduled and built at sizes n, 2n and 4n, without the disk cache. The
times are CPU seconds. The growth is the factor for each doubling: 2 is linear, and 4 quadratic.
"""

import argparse
import functools
import itertools
import math
import os
import time

import treadle
from treadle import te, tir
from treadle.errors import LimitError

PROGRAMS = {}


def program(smallest, target="llvm"):
    """Register a function that gives a schedule of size n, and its arguments."""

    def register(declare):
        PROGRAMS[declare.__name__] = declare, smallest, target
        return declare

    return register


def scaled(before, *at):
    return before[at] * 1.5 + 1


def padded(before, i):
    last = before.shape[0] - 1
    left, right = te.if_then_else(i > 0, before[i - 1], 0), before[i + 1]
    return left + before[i] + te.if_then_else(i < last, right, 0)


def clamped(before, i):
    return before[te.max(i - 1, 0)] + before[i] + before[te.min(i + 1, before.shape[0] - 1)]


def chain(length, step=scaled, shape=None):
    """A schedule of `length` stages that each read the one before, its stages and arguments."""
    stages = [te.placeholder(shape or (te.var("n"),), name="x")]
    for position in range(length):
        formula = functools.partial(step, stages[-1])
        stages.append(te.compute(stages[0].shape, formula, name=f"s{position}"))
    return te.create_schedule(stages[-1].op), stages[1:], [stages[0], stages[-1]]


def single(formula, shape=None):
    """The same for one stage, which comes with its loops."""
    s, [out], args = chain(1, formula, shape)
    return s, s[out], args


def bind(stage, loop):
    block, thread = stage.split(loop, 64)
    stage.bind(block, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))
    return block, thread


@program(250)
def unroll_symbolic(n):
    s, stage, args = single(scaled)
    stage.unroll(stage.split(stage.op.axis[0], n)[1])
    return s, args


@program(250)
def unroll_reduction(n):
    x = te.placeholder((te.var("m"), te.var("n")), name="x")
    k = te.reduce_axis((0, x.shape[1]), "k")
    y = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), name="y")
    s = te.create_schedule(y.op)
    s[y].unroll(s[y].split(k, n)[1])
    return s, [x, y]


@program(6)
def split_outer(n):
    s, stage, args = single(scaled)
    loop = stage.op.axis[0]
    for _ in range(n):
        loop = stage.split(loop, 2)[0]
    return s, args


@program(6)
def split_inner(n):
    s, stage, args = single(scaled)
    loop = stage.op.axis[0]
    for step in range(n):
        loop = stage.split(loop, 3 * (n - step) + 1)[1]
    return s, args


@program(3)
def split_swap_fuse(n):
    s, stage, args = single(scaled, (1000,))
    loop = stage.op.axis[0]
    for step in range(n):
        outer, inner = stage.split(loop, 3 + step % 5)
        stage.reorder(inner, outer)
        loop = stage.fuse(inner, outer)
    return s, args


@program(50)
def at_root(n):
    s, _, args = chain(n)
    return s, args


@program(50)
def attached(n, step=scaled, shape=(1000,)):
    s, stages, args = chain(n, step, shape)
    host = s[stages[-1]]
    outer = host.split(host.op.axis[0], 32)[0]
    for each in stages[:-1]:
        s[each].compute_at(host, outer)
    return s, args


@program(8)
def attached_stencils(n):
    return attached(n, padded, None)


@program(8)
def attached_clamps(n):
    return attached(n, clamped, None)


@program(50)
def grouped(n):
    s, stages, args = chain(n)
    outer = s[stages[-1]].split(stages[-1].op.axis[0], 32)[0]
    s.create_group(stages[-2], args[0]).compute_at(s[stages[-1]], outer)
    return s, args


@program(50)
def nested(n, step=scaled):
    s, stages, args = chain(n, step)
    for each, following in itertools.pairwise(stages):
        s[each].compute_at(s[following], following.op.axis[0])
    return s, args


@program(2)
def nested_stencils(n):
    return nested(n, padded)


@program(250)
def inlined(n, step=scaled):
    s, stages, args = chain(n, step)
    for each in stages[:-1]:
        s[each].compute_inline()
    return s, args


@program(5)
def inlined_stencils(n):
    return inlined(n, padded)


@program(250)
def taps(n):
    size = te.var("n")
    x = te.placeholder((size + n,), name="x")
    y = te.compute((size,), lambda i: sum(x[i + tap] for tap in range(n)), name="y")
    return te.create_schedule(y.op), [x, y, size]


@program(100)
def choices(n):
    def formula(x, i):
        value = x[i]
        for edge in range(n):
            value = te.if_then_else(i < 3 * (n - edge), x[i] * edge, value)
        return value

    s, _, args = single(formula)
    return s, args


@program(25)
def index_chain(n):
    def formula(x, i):
        return x[functools.reduce(lambda at, _: (at * 5 + at // 3) % 1009, range(n), i)]

    s, _, args = single(formula, (1009,))
    return s, args


@program(25)
def gathers(n):
    x = te.placeholder((te.var("n"),), "int32", name="x")
    y = te.compute(x.shape, lambda i: functools.reduce(lambda at, _: x[at], range(n), i), name="y")
    return te.create_schedule(y.op), [x, y]


def by_hand(write):
    def body(ins, outs):
        ib = tir.ir_builder.create()
        write(ib, ib.buffer_ptr(ins[0]), ib.buffer_ptr(outs[0]))
        return ib.get()

    x = te.placeholder((64,), name="x")
    y = te.extern(x.shape, [x], body, name="y")
    return te.create_schedule(y.op), [x, y]


@program(200)
def builder_lets(n):
    def write(ib, x, y):
        value = x[0]
        for step in range(n):
            value = ib.let("value", value * x[step % 64] + 1)
        y[0] = value

    return by_hand(write)


@program(200)
def builder_positions(n):
    def write(ib, x, y):
        with ib.for_range(0, 64) as i:
            at = i
            for _ in range(n):
                at = ib.let("at", 63 - at)
                y[at] = x[i]

    return by_hand(write)


@program(25, "opencl")
def gpu_kernels(n):
    s, stages, args = chain(n)
    for each in stages:
        bind(s[each], each.op.axis[0])
    return s, args


@program(12, "opencl")
def gpu_shared_stages(n):
    s, stages, args = chain(n)
    block, _ = bind(s[stages[-1]], stages[-1].op.axis[0])
    for each in stages[:-1]:
        s[each].compute_at(s[stages[-1]], block)
        s[each].bind(each.op.axis[0], te.thread_axis("threadIdx.x"))
    return s, args


def build_time(name, n):
    """CPU seconds, or None if a limit refuses the program."""
    declare, _, target = PROGRAMS[name]
    start = time.process_time()
    try:
        treadle.build(*declare(n), target)
    except LimitError:
        return None
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=", ".join(PROGRAMS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every n")
    options = parser.parse_args()
    os.environ["TREADLE_CACHE"] = "0"
    build_time("split_inner", 2)  # Loads LLVM and isl.
    print(f"{'program':22}{'n':>6}{'at n':>9}{'at 2n':>9}{'at 4n':>9}{'growth':>8}")
    for name in options.programs or PROGRAMS:
        n = math.ceil(PROGRAMS[name][1] * options.scale)
        times = [build_time(name, n * factor) for factor in (1, 2, 4)]
        cells = "".join(f"{'refused':>9}" if t is None else f"{t:9.2f}" for t in times)
        growth = "" if None in times else f"{math.sqrt(times[2] / times[0]):8.1f}"
        print(f"{name:22}{n:6}{cells}{growth}", flush=True)


if __name__ == "__main__":
    main()
