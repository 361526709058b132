"""The defaults of `build`, which `treadle run` sets for a whole script."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `jit` reads the defaults, and on a warm start imports no more of the compiler.
    from treadle.driver.lower import LoweredFunction
    from treadle.target import Target


@dataclass
class BuildDefaults:
    verify: bool = True
    checked: bool = False
    # Each is called before a build is compiled, and so also for one that will be refused.
    observers: list[Callable[[Sequence[LoweredFunction], Target], None]] = field(
        default_factory=list
    )


defaults = BuildDefaults()

# What a worker process must call before it builds, by the name of who registered it.
preparations: dict[str, Callable[[], None]] = {}
