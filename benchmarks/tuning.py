"""Does the model help? 200 guided trials against 400 random ones, on a product of size 1009.

    python benchmarks/tuning.py [--seeds 0 1 2 3 4] [--folder build/tuning] [--overheads]

The logs stay in the folder, so a run that is stopped resumes. The winner of each search is timed
afresh, in turn with NumPy, since the fastest of many noisy times is partly luck.
"""

import argparse
import functools
import itertools
import os
import runpy
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
from operators.timing import in_turn

import treadle
from treadle import te, tune

ROOT = Path(__file__).parent.parent
SIZE, ROUNDS, SLOTS = 1009, 15, 200
SEARCHES = {"guided": (tune.XGBTuner, 200), "random": (tune.RandomTuner, 400)}
# A longer gap between two trials is a pause between two runs.
_PAUSE_SECONDS = 60


def winners(task, logs):
    """A checked call of the fastest kernel in each log, and one of NumPy."""
    rng = np.random.default_rng(0)
    arrays = [treadle.nd.array(rng.random((SIZE, SIZE), "float32")) for _ in range(3)]
    a, b, c = map(np.from_dlpack, arrays)
    expected = a.astype("float64") @ b
    calls = {"numpy": functools.partial(np.matmul, a, b, out=c)}
    for key, log in logs.items():
        with tune.apply_history_best(log):
            kernel = treadle.build(*task.template(*task.args))
        calls[key] = functools.partial(kernel, *arrays)
        c.fill(np.nan)
        calls[key]()
        np.testing.assert_allclose(c, expected, rtol=1e-4)
    return calls


def cost_per_trial(logs):
    """Seconds on the clock, and seconds of a worker process."""
    gaps, work = [], []
    for log in logs:
        results = [result for _, result in tune.record.load_from_file(log)]
        gaps += [b.timestamp - a.timestamp for a, b in itertools.pairwise(results)]
        work += [result.all_cost for result in results]
    return statistics.fmean(gap for gap in gaps if gap < _PAUSE_SECONDS), statistics.fmean(work)


def report(task, logs, seeds):
    times = in_turn(winners(task, logs), ROUNDS)
    speeds = {
        key: statistics.median(
            theirs / ours for theirs, ours in zip(times["numpy"], each, strict=True)
        )
        for key, each in times.items()
    }
    print(f"\n{task.config_space.range_length:,} configurations", end="; ")
    print(f"NumPy takes {statistics.median(times['numpy']) * 1e3:.2f} ms\n")
    print("| Speed against NumPy |", *(f"Seed {seed} |" for seed in seeds), "Mean |")
    print("|---" * (len(seeds) + 2) + "|")
    for name, (_, trials) in SEARCHES.items():
        row = [speeds[name, seed] for seed in seeds]
        print(
            f"| {trials} {name} trials |", *(f"{x:.2f}x |" for x in [*row, statistics.fmean(row)])
        )
    for name in SEARCHES:
        clock, work = cost_per_trial(logs[name, seed] for seed in seeds)
        print(
            f"\nA {name} trial takes {clock:.2f} s, and {work:.2f} s of a worker process.", end=""
        )
    print()


def idle():
    """A template whose trials cost a worker nothing."""
    tune.get_config().define_knob("step", range(10_000))
    tune.get_config().raise_error("declined")
    x = te.placeholder((1,))
    return te.create_schedule(x.op), [x]


def overheads(task, logs):
    """The work of the tuner itself, which more workers cannot speed up."""
    from distributed import Client

    # The scheduler of a local cluster runs in this process.
    with Client(n_workers=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        clock = []
        tuner, option = tune.RandomTuner(tune.create(idle, ())), tune.measure_option(client=client)
        with warnings.catch_warnings(action="ignore"):
            tuner.tune(501, option, callbacks=[lambda *_: clock.append(time.process_time())])
    print(f"On Dask, a trial takes {(clock[-1] - clock[0]) * 2:.1f} ms of the tuner and scheduler.")

    tuner = tune.XGBTuner(task, plan_size=SLOTS, seed=0)
    tuner.update(*zip(*tune.record.records_in(logs), strict=True))
    tuner.cost_model.rows(tuner.xs)
    start, lowering = time.process_time(), os.times().children_user
    tuner.next_batch(1)
    own = time.process_time() - start
    print(
        f"After {len(tuner.xs)} trials, a plan of {SLOTS} takes {own:.1f} s of the tuner, "
        f"and {os.times().children_user - lowering:.0f} s of workers for lowering."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "tuning")
    parser.add_argument(
        "--overheads", action="store_true", help="also measure the tuner's own work"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    template = runpy.run_path(str(ROOT / "examples" / "tuned_product.py"))["matmul"]
    task, logs = tune.create(template, (SIZE, SIZE, SIZE), "llvm"), {}
    for seed, (name, (search, trials)) in itertools.product(options.seeds, SEARCHES.items()):
        logs[name, seed] = log = options.folder / f"{name}-{seed}.log"
        progress = tune.callback.progress_bar(prefix=f"{name}, seed {seed}:")
        # Apart, so that the two searches do not start from the same candidates.
        tuner = search(task, seed=2 * seed + (name == "random"))
        tuner.tune(trials, callbacks=[progress], log=log)
    report(task, logs, options.seeds)
    if options.overheads:
        overheads(task, list(logs.values())[:2])


if __name__ == "__main__":
    main()
