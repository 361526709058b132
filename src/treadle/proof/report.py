"""The verifier's report: obligations, verdicts and witnesses, in the user's names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from treadle.errors import Source, VerificationError
from treadle.ir.printer import format_shape


class Kind(StrEnum):
    BOUNDS = "bounds"
    RACES = "races"
    BARRIERS = "barriers"
    INITIALISATION = "initialisation"


class Verdict(StrEnum):
    PROVED = "proved"
    REFUTED = "refuted"
    UNKNOWN = "unknown"


def _assignments(values: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())


@dataclass(frozen=True)
class Witness:
    """One run in which an obligation fails. An index that is loaded from memory is None."""

    sizes: Mapping[str, int]
    loops: Mapping[str, int]
    index: tuple[int | None, ...] = ()
    shape: tuple[int | None, ...] = ()
    # For a race or a barrier: the loops of the other thread.
    other_loops: Mapping[str, int] = field(default_factory=dict)

    def __str__(self) -> str:
        parts = [f"with {_assignments(self.sizes)}"] * bool(self.sizes)
        runs = [f"at {_assignments(each)}" for each in (self.loops, self.other_loops) if each]
        parts += [" and ".join(runs)] * bool(runs)
        index, shape = (["?" if e is None else e for e in x] for x in (self.index, self.shape))
        if index:
            place = ", ".join(map(str, index))
            parts.append(f"the index is [{place}] and the shape is {format_shape(shape)}")
        return ", ".join(parts) or "in every run"


@dataclass(eq=False, repr=False)
class Obligation:
    """One thing that must hold for a kernel to be safe."""

    kind: Kind
    source: Source
    # Most claims are never read, and a long formula is slow to print.
    _claim: Callable[[], str]
    verdict: Verdict = Verdict.PROVED
    # What goes wrong if it is refuted or has a check, or why it is unknown.
    reason: str = ""
    # A failing run, if it is refuted or has a check.
    witness: Witness | None = None
    # What the kernel checks of its data, for an index that is unknown.
    assumptions: tuple[str, ...] = ()
    # A condition on the sizes that every call checks. The obligation is proved where it holds.
    check: str | None = None
    depends_on_data: bool = False

    @property
    def claim(self) -> str:
        return self._claim()

    def __repr__(self) -> str:
        start = f"{self.source}: {self.claim}: {self.verdict}"
        if self.check is not None:
            return f"{start} where {self.check}"
        if self.verdict is Verdict.REFUTED:
            return f"{start}: {self.reason} ({self.witness})"
        return f"{start}: {self.reason}" if self.reason else start


def _needs_vast_sizes(obligation: Obligation) -> bool:
    sizes = obligation.witness.sizes.values() if obligation.witness else ()
    return any(abs(size) > 1 << 24 for size in sizes)


HINTS = {
    Kind.BOUNDS: "guard the access with te.if_then_else, or make the shapes agree",
    Kind.RACES: "give each element one writer, or use rfactor or tir.atomic_add",
    Kind.BARRIERS: "move the barrier out of what differs between threads",
    Kind.INITIALISATION: "write the element first, and keep each read inside its tensor's shape",
}


@dataclass(frozen=True, repr=False)
class Report:
    """What `treadle.verify` returns. Print it for a summary and all that was not proved."""

    name: str
    obligations: Sequence[Obligation]
    # The obligations' assumptions, in the indices that the user wrote.
    _assumptions: Sequence[str] = ()

    def _with(self, verdict: Verdict) -> list[Obligation]:
        return [each for each in self.obligations if each.verdict is verdict]

    @property
    def proved(self) -> list[Obligation]:
        return self._with(Verdict.PROVED)

    @property
    def refuted(self) -> list[Obligation]:
        return self._with(Verdict.REFUTED)

    @property
    def unknown(self) -> list[Obligation]:
        return self._with(Verdict.UNKNOWN)

    @property
    def assumptions(self) -> list[str]:
        own = (text for each in self.unknown for text in each.assumptions)
        return list(dict.fromkeys(self._assumptions or own))

    @property
    def checks(self) -> list[str]:
        """The conditions on sizes that every call checks."""
        return list(dict.fromkeys(e.check for e in self.obligations if e.check is not None))

    def error(self) -> VerificationError | None:
        """What `build` raises."""
        if not (refuted := self.refuted):
            return None
        first, more = min(refuted, key=_needs_vast_sizes), len(refuted) - 1
        others = f"; treadle.verify lists {more} more" if more else ""
        return VerificationError(
            f"{first.reason}: {first.witness}{others}",
            source=first.source,
            hint=f"{HINTS[first.kind]}; verify=False builds it as it is, with no checks",
        )

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(self._with(verdict))} {verdict}" for verdict in Verdict)
        doubts = [each for each in self.unknown if not each.assumptions]
        sections = {
            "refuted": [f"{e.source}: {e.reason}: {e.witness}" for e in self.refuted],
            "each call checks that": self.checks,
            "the kernel checks that": self.assumptions,
            "unknown": [f"{e.source}: whether {e.claim}: {e.reason}" for e in doubts],
        }
        lines = [f"{self.name}: {counts}"]
        for title, entries in sections.items():
            lines += [f"{title}:"] * bool(entries) + [f"  {e}" for e in dict.fromkeys(entries)]
        return "\n".join(lines)
