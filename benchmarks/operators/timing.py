"""Timing several libraries in turn, and the machine's peaks."""

import statistics
import time

import numpy as np

import treadle
from treadle import te
from treadle.target.cpu import host_processor

_BURST_SECONDS = 0.08


def wait_until_idle():
    """A thread pool spins for a while after its last call, and would slow the next library."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def seconds(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def burst(call):
    """The median of a run of calls. The first wakes the threads, unless it is the only one."""
    wait_until_idle()
    times = []
    while sum(times) < _BURST_SECONDS:
        times.append(seconds(call))
    return statistics.median(times[1:] or times)


def in_turn(calls, rounds):
    """The seconds of each call in each round."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name].append(burst(call))
    return times


def peak_flops(threads):
    """The rate of multiplications and additions that never leave the registers."""
    lanes, iterations = 3 * host_processor().vector_bytes, 1 << 20
    x, k = te.placeholder((lanes,), name="x"), te.reduce_axis((0, iterations), "k")
    chain = te.comm_reducer(lambda a, b: a * b + b, lambda dtype: te.const(0, dtype))
    y = te.compute((threads, lanes), lambda t, i: chain(x[0], axis=k, init=x[i]), name="y")
    s = te.create_schedule(y.op)
    vector, lane = s[y].split(y.op.axis[1], lanes // 12)
    s[y].reorder(k, vector, lane)
    s[y].parallel(y.op.axis[0])
    s[y].unroll(vector)
    s[y].vectorize(lane)
    kernel = treadle.build(s, [x, y])
    arrays = np.full(lanes, 0.5, "float32"), np.empty((threads, lanes), "float32")
    return 2 * threads * lanes * iterations / min(burst(lambda: kernel(*arrays)) for _ in range(5))


def peak_bandwidth():
    """Bytes read and written in a second, by a copy that no cache holds."""
    x = te.placeholder((1 << 9, 1 << 16), name="x")
    y = te.compute(x.shape, lambda i, j: x[i, j], name="y")
    s = te.create_schedule(y.op)
    s[y].parallel(y.op.axis[0])
    s[y].vectorize(s[y].split(y.op.axis[1], 32)[1])
    kernel = treadle.build(s, [x, y])
    arrays = [treadle.nd.array(np.ones((1 << 9, 1 << 16), "float32")) for _ in range(2)]
    return (2 * 4 << 25) / min(burst(lambda: kernel(*arrays)) for _ in range(5))
