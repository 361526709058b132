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


def _direct(kernel: CpuKernel) -> Launch:
    """Try the native entry first. Our scalars are already arrays, so it can take them too."""
    native = kernel._native

    def run(*arrays: Any) -> None:
        if native(*arrays) is not None:
            kernel(*arrays)  # This copies what is strided or overlaps, or raises an error.

    return Launch(run, native)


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
                _launches[key] = (
                    _direct(kernel) if isinstance(kernel, CpuKernel) else Launch(kernel)
                )
    return _launches[key]
