"""Templates and checks that the tests of tuning share."""

import json
import time
from pathlib import Path

from treadle import te, tune

# For a script or a file of its own, with no guard around the search.
SCALE = """
    import treadle
    from treadle import te, tune

    @tune.template("scale")
    def scale(n, dtype="float32"):
        cfg, x = tune.get_config(), te.placeholder((n,), dtype, "x")
        y = te.compute((n,), lambda i: x[i] * 3, name="y")
        s = te.create_schedule(y.op)
        cfg.define_split("tile", y.op.axis[0], "any")
        cfg["tile"].apply(s, y, y.op.axis[0])
        return s, [x, y]
"""


def increment(value=lambda x: x + 1, n=5):
    x = te.placeholder((n,), name="x")
    y = te.compute((n,), lambda i: value(x[i]), name="y")
    return te.create_schedule(y.op), [x, y]


def knob(name, candidates):
    tune.get_config().define_knob(name, candidates)
    return tune.get_config()[name].val


def grid(task, trials=1000, jobs=1, builder=None, **runner):
    """The results of a grid search, in order."""
    results = []
    builder = builder or tune.LocalBuilder(600, jobs)
    option = tune.measure_option(builder, tune.LocalRunner(**{"timeout": 600} | runner))
    tune.GridSearchTuner(task).tune(trials, option, callbacks=[lambda _, __, x: results.extend(x)])
    return results


def rows(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]


def indices(log):
    return [row["config"]["index"] for row in rows(log)]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
