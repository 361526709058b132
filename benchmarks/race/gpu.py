"""The race on a CUDA GPU. Several processes compile at once, and take turns to time.

A formula that fails, faults or hangs costs its own row and its process, and the race goes on.
"""

import contextlib
import csv
import math
import multiprocessing
import statistics
import time
from multiprocessing.connection import wait

import treadle
from treadle.runtime.thread_pool import usable_cpus

# For one formula to compile, and again for it to be timed.
_PHASE_SECONDS, _MOST_WORKERS = 75, 6
CONTESTANTS = "Treadle", "eager", "compiled"
COLUMNS = [
    *("formula", "speed-up", "speed-up as called"),
    *(f"{name} {what}" for what in ("us", "us as called", "first s") for name in CONTESTANTS),
    "note",
]


def _work(pipe, options):
    from gpu_contests import serve  # Only workers load PyTorch's CUDA half.

    serve(pipe, options)


class _Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, options), daemon=True)
        self._process.start()
        theirs.close()
        self.formula, self.deadline = None, math.inf

    def begin(self, formula):
        self.formula, self.deadline = formula, math.inf
        with contextlib.suppress(OSError):  # `poll` then finds that it has ended.
            self.pipe.send(formula)

    def poll(self):
        """Its formula's row, once that has ended. A row with a note ends the worker too."""
        try:
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), dict):
                    return message
                # It says whether it is working, or waiting for its turn.
                self.deadline = time.monotonic() + _PHASE_SECONDS if message else math.inf
        except (EOFError, OSError):
            self._process.join(1)
            return {"note": f"its process ended with the status {self._process.exitcode}"}
        return (
            {"note": f"it took over {_PHASE_SECONDS} s"}
            if time.monotonic() > self.deadline
            else None
        )

    def close(self):
        self._process.kill()
        self._process.join()


def _rows(formulas, options, count, deadline):
    left, workers = list(formulas), []
    try:
        while (left or workers) and time.monotonic() < deadline:
            while left and len(workers) < count:
                workers.append(_Worker(options))
                workers[-1].begin(left.pop(0))
            wait([each.pipe for each in workers], timeout=0.5)
            for worker in list(workers):
                if (row := worker.poll()) is None:
                    continue
                yield {"formula": worker.formula} | row
                if left and not row.get("note"):
                    worker.begin(left.pop(0))
                else:
                    workers.remove(worker)
                    worker.close()
        for formula in [*(each.formula for each in workers), *left]:
            yield {"formula": formula, "note": "the time ran out"}
    finally:
        for worker in workers:
            worker.close()


def _line(row):
    def figures(what):
        return ", ".join(
            f"{name} {row[key]:.4g}" for name in CONTESTANTS if (key := f"{name} {what}") in row
        )

    parts = [f"{row['speed-up']:6.2f}x; µs: {figures('us')}"] if "speed-up" in row else []
    if "speed-up as called" in row:
        parts.append(f"as called {row['speed-up as called']:.2f}x")
        parts.append(f"first call {row['Treadle first s']:.1f} s")
    return f"{row['formula']:22}{'; '.join(filter(None, [*parts, row.get('note')]))}"


def _summarise(rows, products):
    race = [each for each in rows if each["formula"] not in products]
    for column, title in ("speed-up", "on the GPU's clock"), ("speed-up as called", "as called"):
        if ratios := {each["formula"]: each[column] for each in race if column in each}:
            worst, mean = min(ratios, key=ratios.get), statistics.geometric_mean(ratios.values())
            print(
                f"{title}, {len(ratios)} of {len(race)} formulas: geometric mean {mean:.2f}x, "
                f"least {ratios[worst]:.2f}x ({worst})"
            )
    for row in rows:
        if row["formula"] in products and "speed-up" in row:
            print(f"{row['formula']}: {row['eager us'] / row['Treadle us']:.2f}x cuBLAS")


def run(options, started):
    """Gives the exit status, which is 1 if Treadle has no time for some formula."""
    try:
        print(f"{treadle.cuda().device_name}, compute capability {treadle.cuda().compute_version}")
    except treadle.TreadleError as error:
        raise SystemExit(error.message) from None
    from contests import chosen_formulas
    from gpu_contests import PRODUCTS, formulas_of

    formulas = [each.__name__ for each in chosen_formulas(formulas_of(options.section), options)]
    count = min(max(usable_cpus() // 2, 1), _MOST_WORKERS)
    count = 1 if treadle.cuda()._properties.is_exclusive else count
    rows = []
    with open(options.out, "w", newline="", buffering=1) as file:
        (table := csv.DictWriter(file, COLUMNS)).writeheader()
        for row in _rows(formulas, options, count, started + 60 * options.minutes):
            if not row.get("is_skipped"):
                table.writerow({k: f"{v:.5g}" if type(v) is float else v for k, v in row.items()})
                print(_line(row), flush=True)
                rows.append(row)
    _summarise(rows, [each.__name__ for each in PRODUCTS])
    print(f"the rows are in {options.out}; it took {time.monotonic() - started:.0f} s")
    return int(any("speed-up as called" not in each for each in rows))
