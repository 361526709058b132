"""`tvm.testing.autotvm`: a small task, and trials of it that take no time."""

import random
import time
from collections.abc import Sequence
from typing import Any

from treadle import te, tune
from treadle.compat.autotvm import create
from treadle.tune.settings import BuildResult, Runner
from treadle.tune.trials import MeasureInput, MeasureResult, Record

__all__ = ["DummyRunner", "get_sample_records", "get_sample_task", "matmul"]


class DummyRunner(Runner):
    """Makes up a time for each candidate."""

    def run(
        self, measure_inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult]
    ) -> list[MeasureResult]:
        return [MeasureResult([1 - random.random()], 0, 0, time.time()) for _ in measure_inputs]


@tune.template("testing/matmul")
def matmul(rows: int, depth: int, columns: int, dtype: str) -> Any:
    a, b = te.placeholder((rows, depth), dtype, "A"), te.placeholder((depth, columns), dtype, "B")
    k = te.reduce_axis((0, depth), "k")
    c = te.compute((rows, columns), lambda y, x: te.sum(a[y, k] * b[k, x], axis=k), name="C")
    s, cfg, pieces = te.create_schedule(c.op), tune.get_config(), []
    for axis in c.op.axis:
        cfg.define_split(f"tile_{axis.name}", axis, num_outputs=2)
        pieces.append(cfg[f"tile_{axis.name}"].apply(s, c, axis))
    outer, inner = zip(*pieces, strict=True)
    s[c].reorder(*outer, k, *inner)
    return s, [a, b, c]


def get_sample_task(n: int = 128) -> tuple[tune.Task, Any]:
    task = create(matmul, (n, n, n, "float32"))
    return task, task.target


def get_sample_records(n: int) -> list[Record]:
    """The configurations in order, each a second slower than the last."""
    task, target = get_sample_task()
    configs = (task.config_space.get(at % len(task.config_space)) for at in range(n))
    return [
        (MeasureInput(target, task, config), MeasureResult([at + 1], 0, at, time.time()))
        for at, config in enumerate(configs)
    ]
