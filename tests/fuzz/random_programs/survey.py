"""Many cases in a worker process, without stopping at failures, crashes or hangs."""

import faulthandler
import re
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from treadle.errors import TreadleError
from treadle.passes import pipeline

from .cases import LEAST_SHARE_RUN

SECONDS_PER_CASE = 60
# Numbers, and the names that the generator gives to tensors, sizes and loops.
PARTICULARS = re.compile(r"[\w.:-]*\d[\w.:]*|\b(?:[ijlkpq]|unit)\b(?:\.\w+)*")


def gist(message):
    """The start of a message, without what differs from case to case."""
    line = PARTICULARS.sub("_", message.strip().partition("\n")[0])
    line = re.sub(r"_(?:(?:,| x| and) _)+", "_", line)
    return re.sub(r"_?[\[(]_[\])]", "_", line)[:120]


def verdict_of(run, seed, log):
    """`ran`, `refused` or `failed`, and a line that cases with one cause are likely to share."""
    pipeline.check_every_pass = True
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
    try:
        outcome = run(seed, log)
        return ("ran", "") if outcome.ran else ("refused", gist(outcome.refusal))
    except Exception as failure:
        log.with_suffix(".txt").write_text("".join(traceback.format_exception(failure)))
        origin = failure.__cause__ or failure
        frame = traceback.extract_tb(origin.__traceback__)[-1]
        place = f"{type(origin).__name__} at {Path(frame.filename).name}:{frame.lineno}"
        message = origin.message if isinstance(origin, TreadleError) else str(origin)
        return "failed", f"{place}: {gist(message)}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def survey(run, seeds):
    """Print the seeds grouped by what `run(seed, log)` makes of them. Say whether all is well."""
    folder, verdicts = Path(tempfile.mkdtemp(prefix="treadle-random-")), defaultdict(list)
    print(f"The scripts and tracebacks of failures go to {folder}", flush=True)
    worker = ProcessPoolExecutor(1)
    for seed in seeds:
        log = folder / f"random_case_{seed}.py"
        try:
            kind, cause = worker.submit(verdict_of, run, seed, log).result()
        except BrokenProcessPool:
            kind, cause, worker = "failed", "crashed or hung", ProcessPoolExecutor(1)
        verdicts[kind, cause].append(seed)
        if kind == "failed":
            print(f"{seed}: {cause}", flush=True)
        else:
            log.unlink()
            log.with_suffix(".npz").unlink(missing_ok=True)
    worker.shutdown()
    for (kind, cause), found in sorted(verdicts.items(), key=lambda x: (x[0][0], -len(x[1]))):
        examples = " ".join(map(str, found[:8]))
        print(f"{len(found):6} {kind}, such as {examples}" + (f": {cause}" if cause else ""))
    has_failures = any(kind == "failed" for kind, _ in verdicts)
    return not has_failures and len(verdicts["ran", ""]) >= LEAST_SHARE_RUN * len(seeds)
