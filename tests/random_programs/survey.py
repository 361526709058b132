"""Many cases in a worker process, without stopping at failures, crashes or hangs."""

import faulthandler
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from treadle.lowering import pipeline

from .cases import LEAST_SHARE_RUN, run_case

SECONDS_PER_CASE = 60


def verdict_of(seed, log):
    """`ran`, `refused`, or a line that failures with one cause are likely to share."""
    pipeline.check_every_pass = True
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
    try:
        return "ran" if run_case(seed, log).ran else "refused"
    except Exception as failure:
        log.with_suffix(".txt").write_text("".join(traceback.format_exception(failure)))
        origin = failure.__cause__ or failure
        frame = traceback.extract_tb(origin.__traceback__)[-1]
        return f"{type(origin).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def survey(seeds):
    """Print the seeds grouped by verdict, and say whether all is well."""
    folder, verdicts = Path(tempfile.mkdtemp(prefix="treadle-random-")), defaultdict(list)
    print(f"The scripts and tracebacks of failures go to {folder}", flush=True)
    worker = ProcessPoolExecutor(1)
    for seed in seeds:
        log = folder / f"random_case_{seed}.py"
        try:
            verdict = worker.submit(verdict_of, seed, log).result()
        except BrokenProcessPool:
            verdict, worker = "crashed or hung", ProcessPoolExecutor(1)
        verdicts[verdict].append(seed)
        if verdict in ("ran", "refused"):
            log.unlink()
        else:
            print(f"{seed}: {verdict}", flush=True)
    worker.shutdown()
    for verdict, found in sorted(verdicts.items(), key=lambda item: -len(item[1])):
        print(f"{len(found):6} {verdict}, such as {' '.join(map(str, found[:8]))}")
    ran, refused = len(verdicts["ran"]), len(verdicts["refused"])
    return ran + refused == len(seeds) and ran >= LEAST_SHARE_RUN * len(seeds)
