"""What `build` does where its call does not say. `treadle run` sets these for a whole script."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from treadle.driver.lower import LoweredFunction
from treadle.target import Target


@dataclass
class BuildDefaults:
    verify: bool = True
    checked: bool = False
    # Each hears of a build before it is compiled, so also of one that will be refused.
    observers: list[Callable[[Sequence[LoweredFunction], Target], None]] = field(
        default_factory=list
    )


defaults = BuildDefaults()

# What a process that builds for this one must call first, by the name of who asks for it.
preparations: dict[str, Callable[[], None]] = {}
