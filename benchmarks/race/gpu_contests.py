"""What a worker of the GPU's race does: it compiles, checks and times one formula at a time."""

import contextlib
import gc
import statistics
import time

import contests
import torch
from formulas import case

import treadle
from treadle.tune.locks import machine_lock

# A timing lasts about this long. A graph holds at most this many calls.
_BURST_SECONDS, _MOST_CALLS = 0.01, 50
_SIDE = 4096


@case((_SIDE, _SIDE), (_SIDE, _SIDE), twin=torch.matmul)
def float32_product(a, b):
    return a @ b


@case(*[lambda: torch.randn(_SIDE, _SIDE).half()] * 2, twin=torch.matmul)
def float16_product(a, b):
    return a @ b


PRODUCTS = float32_product, float16_product


def formulas_of(section):
    return [*PRODUCTS * (section == "forward"), *contests.ALL]


def _as_called(call, count):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def _replaying(call, count, stream):
    """What times the calls on the GPU's clock, from a graph, so that no host's time counts."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        for _ in range(count):
            call()

    def seconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # This one keeps the GPU busy while the next are queued.
        graph.replay()
        start.record()
        for _ in range(2):
            graph.replay()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end) / 1e3 / (2 * count)

    return seconds


def _in_turn(row, what, timers, rounds):
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds)]
    for name in timers:
        row[f"{name} us{what}"] = statistics.median(each[name] for each in times) * 1e6
    ratios = (min(t for name, t in e.items() if name != "Treadle") / e["Treadle"] for e in times)
    row[f"speed-up{what}"] = statistics.median(ratios)


def _first_line(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"[:300]


def _first_calls(row, calls, exact):
    """Gives the calls that are right. The race can do without `torch.compile`."""
    right = {}
    for name, call in calls.items():
        try:
            start = time.perf_counter()
            got = call()
            treadle.cuda().sync()
            row[f"{name} first s"] = time.perf_counter() - start
            if not contests.is_right(got, exact):
                raise AssertionError(f"{name} is wrong")
            right[name] = call
        except Exception as error:
            if name != "compiled":
                raise
            row["note"] = f"without torch.compile: {_first_line(error)}"
    return right


def _race(row, formula, options, turn, stream):
    with turn(is_exclusive=False):
        if not (contest := getattr(contests, options.section)(formula, "cuda")):
            row["is_skipped"] = True
            return
        calls = _first_calls(row, *contest)
    with turn(is_exclusive=True):
        counts = {
            name: max(min(int(_BURST_SECONDS / _as_called(call, 2)), _MOST_CALLS), 1)
            for name, call in calls.items()
        }
        timers = {name: lambda name=name: _as_called(calls[name], counts[name]) for name in calls}
        _in_turn(row, " as called", timers, options.rounds)
        timers = {name: _replaying(call, counts[name], stream) for name, call in calls.items()}
        _in_turn(row, "", timers, options.rounds)


def serve(pipe, options):
    @contextlib.contextmanager
    def turn(is_exclusive):
        with machine_lock(is_exclusive, "race"):
            pipe.send(True)
            yield
        pipe.send(False)

    # Treadle's float32 is exact float32, and so must its peers' be.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    formulas = {each.__name__: each for each in formulas_of(options.section)}
    with turn(is_exclusive=False):
        stream = torch.cuda.Stream()
        for compiler in treadle.jit, torch.compile:  # Their start-up is no formula's time.
            with contextlib.suppress(Exception):  # Each row will say what is wrong.
                compiler(lambda x: x * 3)(torch.ones(5).to("cuda"))
    # Each capture starts with a collection.
    gc.freeze()
    # The default stream cannot be captured.
    with torch.cuda.stream(stream):
        while True:
            row, formula = {}, formulas[pipe.recv()]
            try:
                _race(row, formula, options, turn, stream)
            except Exception as error:
                row["note"] = _first_line(error)
            pipe.send(row)
