"""The lowering record and pass trace of one function, which every part of an explanation reads."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Integral

from treadle.driver.lower import LoweredFunction
from treadle.driver.pipeline import resolve_target, trace_passes
from treadle.errors import ArgumentError
from treadle.explanation.listing import Listing
from treadle.explanation.owners import Owners
from treadle.explanation.words import Words, listed
from treadle.ir.expr import Indexable, Load, Var
from treadle.ir.memory import Buffer
from treadle.ir.stmt import Function
from treadle.lowering.stages import LoweredStage
from treadle.passes.remarks import Remark, Topic
from treadle.target import Target
from treadle.tensor.operation import Operation

# For counting, where no value is given: a size of a tensor, and any other whole number.
_EXAMPLE_SIZE, _EXAMPLE_NUMBER = 1024, 4


def _sizes(function: Function, given: Mapping[Var, int] | Mapping[str, int]) -> dict[Var, int]:
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"sizes must map variables to numbers, not {given!r}", hint='write sizes={"n": 1000}'
        )
    sizes: dict[Var, int] = {}
    for param in function.params:
        for size in param.shape if isinstance(param, Buffer) else ():
            sizes |= dict.fromkeys(sorted(size.variables, key=lambda v: v.serial), _EXAMPLE_SIZE)
    for param in function.params:
        if isinstance(param, Var) and param.dtype.is_integer:
            sizes.setdefault(param, _EXAMPLE_NUMBER)
    for key, value in given.items():
        meant = [var for var in sizes if var is key or (isinstance(key, str) and var.name == key)]
        if not meant:
            raise ArgumentError(
                f"{key!r} is not a symbolic size of {function.name}",
                hint=f"its sizes are {listed([var.name for var in sizes], 20)}"
                if sizes
                else "it has none, so leave out sizes",
            )
        for var in meant:
            most = min(var.dtype.limits[1], 2**31 - 1)
            if not isinstance(value, Integral) or not 0 <= int(value) <= most:
                raise ArgumentError(
                    f"the size {var.name} must be a whole number from 0 to {most:,}, not {value!r}"
                )
            sizes[var] = int(value)
    return sizes


class Study:
    def __init__(
        self,
        lowered: LoweredFunction,
        target: str | Target | None,
        sizes: Mapping[Var, int] | Mapping[str, int],
        reasons: Iterable[tuple[Operation, str]],
    ) -> None:
        self.reasons: dict[Operation, dict[str, None]] = defaultdict(dict)
        for op, reason in reasons:
            self.reasons[op][reason] = None
        self.lowered, self.function, self.record = lowered, lowered._function, lowered._record
        self.source, self.history = lowered._source, lowered._history[: lowered._steps]
        self.later_calls = lowered._history[lowered._steps :]
        self.sizes = _sizes(self.function, sizes)
        self.target, self.machine = resolve_target(target, self.function)
        self.trace = trace_passes(self.function, self.machine)
        self.on_gpu = not self.target.kind.is_cpu
        self.layout = self.record.layout
        # Producers first.
        self.stages: list[LoweredStage | None] = [None]
        if self.layout is not None:
            self.stages = list(self.layout.program.stages)
        self.owners = Owners(self.layout)
        self.sites = list(self.owners.sites(self.function.body))
        self.owners.adopt(self.sites)
        final = self.trace.final
        # Those of the code that the target runs. There are none if it refuses the function.
        self.final_sites = [] if final is None else list(self.owners.sites(final.body))
        self.listing = Listing(self.function, self.sites, self.owners)
        self.words = Words(self.listing.first_names, self.layout, self.function.name)
        self.remarks: dict[Topic, list[Remark]] = defaultdict(list)
        for each in (*self.record.remarks, *self.trace.remarks):
            self.remarks[each.topic].append(each)
        # For each inlined tensor, the stages that compute it, each with the element.
        self.inlined_uses: dict[Indexable, list[tuple[LoweredStage, Load]]] = defaultdict(list)
        for reader, elements in self.layout.regions.inliner.elements.items() if self.layout else ():
            for element in elements:
                self.inlined_uses[element.source].append((reader, element))
