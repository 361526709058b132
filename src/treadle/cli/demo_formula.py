"""The first part of `treadle demo`: one formula, from plain loops to an automatic schedule."""

import inspect
import textwrap
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import treadle
from treadle import te
from treadle.errors import TreadleError


def layer(x: Any, weight: Any, bias: Any) -> Any:
    return te.max(x @ weight + bias, 0)


def run(best_seconds: Callable[[Callable[[], object]], float]) -> None:
    shapes = (301, 509), (509, 701), (701,)
    random = np.random.default_rng(0)
    x, weight, bias = arrays = [random.standard_normal(each, "float32") for each in shapes]
    print(f"A formula, for x of {x.shape} and weight of {weight.shape}:\n")
    print(
        textwrap.indent(inspect.getsource(layer).replace(": Any", "").replace(" -> Any", ""), "  ")
    )

    inputs = [te.placeholder(each) for each in shapes]
    result, plain = layer(*inputs), np.full((len(x), len(bias)), np.nan, "float32")
    loops = treadle.build(te.create_schedule(result.op), [*inputs, result])
    loops(*arrays, plain)
    start, fast = time.perf_counter(), treadle.jit(layer)
    scheduled, wait = fast(*arrays), time.perf_counter() - start
    exact = np.maximum(x.astype("float64") @ weight + bias, 0)
    if not all(np.allclose(each, exact, atol=1e-3) for each in (plain, scheduled)):
        raise TreadleError(
            "layer differs from NumPy's. This is a bug in Treadle. Please report it."
        )

    calls: dict[str, Callable[[], object]] = {
        "as plain loops": lambda: loops(*arrays, plain),
        "in NumPy": lambda: np.maximum(x @ weight + bias, 0),
        "under treadle.jit": lambda: fast(*arrays),
    }
    times = {name: best_seconds(call) for name, call in calls.items()}
    for name, seconds in times.items():
        print(f"  {name:18}{seconds * 1e3:9.3f} ms {times['as plain loops'] / seconds:7.1f}x")
    print(f"\njit's first call took {wait:.2f} s. It chose the schedule like this:\n")
    for op, reason in treadle.autoschedule([*inputs, result])[0].reasons:
        print(
            textwrap.fill(
                f"{op.name}: {reason}", 98, initial_indent="  ", subsequent_indent=" " * 6
            )
        )
    print("\nA schedule can also be written by hand. Here are two.\n", flush=True)
