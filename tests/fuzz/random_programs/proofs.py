"""How much the verifier proves of the random cases, all of which are correct."""

import warnings
from collections import Counter
from unittest import mock

import treadle
from treadle.errors import LimitError, ScheduleError


class _Reached(BaseException):
    """Stops a case at its call of `build`."""


def report_of(run, seed):
    """What `treadle.verify` says of a case, or None if its schedule is refused."""

    def stop(schedule, args, target):
        raise _Reached(schedule, args, target)

    with mock.patch.object(treadle, "build", stop):
        try:
            run(seed)
        except _Reached as reached:
            given = reached.args
        else:
            return None
    try:
        with warnings.catch_warnings(action="ignore", category=treadle.TreadleWarning):
            return treadle.verify(*given)
    except (ScheduleError, LimitError):
        return None


def tally(report):
    """Obligations that depend on data are set apart, unless they are refuted."""
    return Counter(
        "refuted"
        if each.verdict == "refuted"
        else "on data"
        if each.depends_on_data
        else "checked at the call"
        if each.check and each.verdict == "proved"
        else str(each.verdict)
        for each in report.obligations
    )


def share_proved(counts):
    return counts["proved"] / (counts.total() - counts["on data"])


def survey_proofs(run, seeds):
    """Print the figures, and say whether nothing was refuted."""
    counts, cases = Counter(), 0
    for seed in seeds:
        if (report := report_of(run, seed)) is not None:
            counts, cases = counts + tally(report), cases + 1
            if report.refuted:
                print(f"{seed}: {report.refuted[0]}", flush=True)
    print(f"{cases} cases:", ", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(f"{share_proved(counts):.1%} of the obligations that do not depend on data are proved")
    return not counts["refuted"]
