"""`explain`, and what it returns."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.driver.lower import LoweredFunction, lower
from treadle.errors import ArgumentError, TreadleError
from treadle.explanation import markup, text
from treadle.explanation.findings import Findings, find
from treadle.explanation.reports import KernelReport, Loss, StageReport
from treadle.explanation.study import Study
from treadle.ir.expr import Var
from treadle.ir.walk import deep_recursion
from treadle.schedule.schedule import Schedule
from treadle.target import Target
from treadle.tensor.operation import Tensor
from treadle.tir.prim_func import PrimFunc


class Explanation:
    """Print it, save it as a page, or leave it at the end of a Jupyter cell."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.name: str = findings.study.function.name
        self.target: Target = findings.study.target
        # By name, producers first. Stages that were given one name are numbered, as in the code.
        self.stages: dict[str, StageReport] = {e.name: e for e in findings.stages.values()}
        self.kernels: tuple[KernelReport, ...] = tuple(findings.kernels)
        self.losses: tuple[Loss, ...] = tuple(findings.losses)
        # What the target's passes refused the function with, if they did.
        self.refusal: TreadleError | None = findings.study.trace.refusal

    def __repr__(self) -> str:
        return text.render(self._findings)

    def html(self) -> str:
        """One page that needs nothing else."""
        return page([self], self.name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page, or the text if the name ends in .txt."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"an explanation is saved to a path, not to {path!r}")
        contents = f"{self}\n" if Path(path).suffix == ".txt" else self.html()
        try:
            Path(path).write_text(contents, "utf-8")
        except (OSError, ValueError) as error:
            raise ArgumentError(
                f"cannot save the explanation: {error}", hint="give a file in a folder that exists"
            ) from None

    def _repr_html_(self) -> str:
        with deep_recursion():
            return markup.fragment(self._findings)


def explain(
    inp: Schedule | PrimFunc | LoweredFunction,
    args: Sequence[Tensor | Var] | str | Target | None = None,
    target: str | Target | None = None,
    *,
    name: str = "main",
    binds: Mapping[Tensor, Any] | None = None,
    sizes: Mapping[Var, int] | Mapping[str, int] | None = None,
) -> Explanation:
    """Why a schedule lowers as it does, and where it loses speed. Nothing is compiled or run.

    Without a target it is that of the enclosing `with Target(...)`, or else "cuda" if a loop is
    bound to a block or a thread, and "llvm" if none is. `sizes` gives the symbolic sizes, by
    variable or by name, at which costs are counted.
    """
    if isinstance(args, str | Target):
        if target is not None:
            raise ArgumentError(f"the arguments must be a list, not {args!r}")
        args, target = None, args
    lowered = lower(inp, args, name, binds)
    reasons = inp.reasons if isinstance(inp, Schedule) else ()
    with deep_recursion():
        return Explanation(find(Study(lowered, target, {} if sizes is None else sizes, reasons)))


def page(explanations: Iterable[Explanation], title: str = "Treadle") -> str:
    """One HTML page of several explanations."""
    given = list(explanations) if isinstance(explanations, Iterable) else [None]
    findings = [each._findings for each in given if isinstance(each, Explanation)]
    if len(findings) < len(given):
        raise ArgumentError("page takes a list of what treadle.explain returns")
    with deep_recursion():
        return markup.document(findings, str(title))
