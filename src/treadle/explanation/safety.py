"""A short summary of what the verifier finds."""

from treadle.driver.verify import verify
from treadle.explanation.study import Study

_MOST_LINES = 5
_ALL_IS_WELL = "every access is in bounds, nothing races, and nothing is read before it is written"


def summary(study: Study) -> dict[str, list[str]]:
    if study.trace.refusal is not None:
        return {"unknown": [f"there is no code for {study.target} to verify"]}
    report = verify(study.lowered, target=study.target)
    sections = {
        "refuted": [f"{each.source}: {each.reason}: {each.witness}" for each in report.refuted],
        "checked": [f"each call checks that {check}" for check in report.checks]
        + [f"the kernel checks that {text}" for text in report.assumptions],
        "unknown": [f"whether {e.claim}: {e.reason}" for e in report.unknown if not e.assumptions],
    }
    found = {title: list(dict.fromkeys(lines)) for title, lines in sections.items() if lines}
    for lines in found.values():
        if (more := len(lines) - _MOST_LINES) > 0:
            lines[_MOST_LINES:] = [f"and {more:,} more, which treadle.verify lists"]
    return found | {"proved": ["all the rest" if found else _ALL_IS_WELL]}
