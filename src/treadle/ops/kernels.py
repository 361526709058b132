"""The operators' in-process cache of compiled kernels, keyed by plan."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from treadle.driver.build import build
from treadle.forking import safe_lock
from treadle.ops.problems import Program
from treadle.runtime.kernel import CpuKernel
from treadle.target import Target


class Launch(NamedTuple):
    run: Callable[..., None]
    # The CPU's native entry. It runs and returns None only if the arrays need no conversion.
    attempt: Callable[..., object] | None = None


_launches: dict[Hashable, Launch] = {}
_building = safe_lock()


def compiled(
    name: str,
    program: Callable[[Any], Program],
    plan: Hashable,
    target: Target,
    is_validated: bool = False,
) -> Launch:
    """`is_validated` says that each call checks its indices first, so the kernel need not."""
    key = program, plan, str(target)
    if key not in _launches:
        with _building:
            if key not in _launches:
                verify = False if is_validated else None
                kernel = build(*program(plan), target, name=name, verify=verify)[name]
                native = kernel._native if isinstance(kernel, CpuKernel) else None
                _launches[key] = Launch(kernel, native)
    return _launches[key]
