"""The kernels of one function, and the choice of which sizes are symbolic in the next."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import ArgumentError, TreadleError
from treadle.forking import cached_property
from treadle.frontend import captures
from treadle.frontend.arguments import ArrayArgument, Call
from treadle.frontend.arrays import ArraySpec
from treadle.frontend.kernels import Built, Layouts, Program, kernel_for
from treadle.frontend.tracing import SCALAR, Slot, Trace, trace, value_in
from treadle.ir.expr import Var
from treadle.runtime.ndarray import DeviceArray
from treadle.runtime.strided import Layout
from treadle.target import Target

if TYPE_CHECKING:
    from treadle.frontend.formulas import Formula

MOST_KERNELS = 64
# In elements, and along one dimension.
_LARGE_ARRAY, _SHORT, _LONG = 1 << 17, 16, 256
# Which dimensions are symbolic from the start: all, none ever, or some of each parameter.
Dynamic = bool | Mapping[str, Collection[int] | None] | None


def unit_stride(spec: ArraySpec) -> int | None:
    """None if the array is compact. Otherwise its dimension of stride 1, or -1."""
    size = spec.dtype.itemsize
    if Layout(0, spec.shape, spec.strides, size).is_plain:
        return None
    pairs = list(enumerate(zip(spec.shape, spec.strides, strict=True)))
    units = [at for at, (count, stride) in pairs if stride == size and count > 1]
    return max(units or [at for at, (count, _) in pairs[-1:] if count == 1], default=-1)


def _place(argument: ArrayArgument) -> Hashable:
    array, spec = argument.array, argument.spec
    address = array.memory.address if isinstance(array, DeviceArray) else array.ctypes.data
    strides = [e for e, count in zip(spec.strides, spec.shape, strict=True) if count > 1]
    return address, spec.shape, strides, spec.dtype  # type: ignore[return-value]


def layouts_of(call: Call, outs: Sequence[ArrayArgument | None]) -> Layouts:
    written = [
        (at, _place(each)) for at, each in enumerate(outs) if each and 0 not in each.spec.shape
    ]
    shared = [
        (source, result)
        for result, place in written
        for source, each in enumerate(call.arrays)
        if _place(each) == place
    ]
    results = tuple(each and unit_stride(each.spec) for each in outs)
    inputs = tuple(unit_stride(each.spec) for each in call.arrays)
    return Layouts(inputs, results if any(e is not None for e in results) else (), tuple(shared))


def _takes(built: Layouts, wanted: Layouts, trace: Trace) -> bool:
    """A kernel for strided rows also takes compact ones, as when a cache has become full."""
    inputs = zip(built.inputs, wanted.inputs, trace.inputs, strict=True)
    rows_fit = all(a == b or (b is None and a == each.ndim - 1) for a, b, each in inputs)
    return rows_fit and built[1:] == wanted[1:]


def _is_large(call: Call) -> bool:
    return max(map(math.prod, call.sizes), default=0) >= _LARGE_ARRAY


def _estimates(made: Trace, call: Call, outgrown: Collection[Slot]) -> dict[Var, int]:
    """A large call shows what sizes to plan for. A small one is soon done under any plan."""
    found: dict[Var, int] = {}
    for slot, var in made.slots.items() if _is_large(call) else ():
        if slot[0] != SCALAR and isinstance(var, Var):
            size = max(value_in(call, slot), _LONG if slot in outgrown else 1, found.get(var, 1))
            found[var] = 1 << (size - 1).bit_length()
    return found


def _outgrown(program: Program, call: Call) -> set[Slot]:
    """The sizes that are far above the short ones that the program was planned for."""
    slots = program.trace.slots
    planned = {at: program.estimates.get(e, _LONG) for at, e in slots.items() if isinstance(e, Var)}
    return {at for at, size in planned.items() if size < _LONG and value_in(call, at) > 8 * size}


@dataclass(eq=False)
class Variant:
    program: Program
    name: str
    # Holding them keeps the identities in the structure from being reused.
    objects: list[object]
    # The sizes that a caller asked to be symbolic, if one did.
    asked: frozenset[Slot] | None = None

    @cached_property
    def built(self) -> Built:
        return kernel_for(self.program, self.name)

    @cached_property
    def formula(self) -> "Formula":
        """For calls that autograd sees, which have kernels of their own."""
        from treadle.frontend.formulas import Formula

        return Formula.of(self.program, self.name)


class Chosen(NamedTuple):
    variant: Variant
    values: dict[Var, Any]


@dataclass(eq=False)
class _Family:
    """The calls of one structure on one target."""

    sizes: list[tuple[int, ...]]
    changing: set[Slot] = field(default_factory=set)
    variants: list[Variant] = field(default_factory=list)


class Variants:
    """Not safe from several threads: its function holds a lock."""

    def __init__(self, function: Callable[..., Any], dynamic: Dynamic) -> None:
        self._function, self._dynamic = function, dynamic
        self._families: dict[Hashable, _Family] = {}
        # Least recently chosen first, each with its family's key.
        self._ages: OrderedDict[Variant, Hashable] = OrderedDict()
        # All of these hold while the values that the traces captured are unchanged.
        self.tests: list[captures.Test] = []
        # The same by root: the function, and each object that it was given.
        self._watched: dict[int, tuple[object, list[captures.Test]]] = {}
        # How many kernels were made, and how often any were dropped.
        self.compilations = self.generation = 0

    def forget(self, function: Callable[..., Any] | None = None) -> None:
        """Drop every kernel. `function` is the one to trace from now on."""
        self._function = function or self._function
        self._families.clear()
        self._ages.clear()
        self._watched.clear()
        self.tests = []
        self.generation += 1

    def _declared(self, call: Call) -> set[Slot]:
        found = set()
        for at, each in enumerate(call.arrays):
            rank, given = len(each.spec.shape), self._dynamic
            wanted = (
                given.get(each.parameter, ())
                if isinstance(given, Mapping)
                else None
                if given
                else ()
            )
            for dimension in range(rank) if wanted is None else wanted:
                if not -rank <= dimension < rank:
                    raise ArgumentError(
                        f"dynamic= names dimension {dimension} of {each.name}, but {call.function} "
                        f"was given the shape {each.spec.shape} for it"
                    )
                # Window sizes and colour channels are short, seldom change, and need unrolling.
                is_short = given is True and each.spec.shape[dimension] <= _SHORT
                if not (is_short and _is_large(call)):
                    found.add((at, dimension % rank))
        return found

    def _symbolic(self, call: Call, family: _Family | None) -> list[Slot]:
        changing = set(family.changing) if family else set()
        if family and self._dynamic is not False:
            for at, shapes in enumerate(zip(family.sizes, call.sizes, strict=True)):
                changing |= {
                    (at, e) for e, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b
                }
        return sorted(changing - self._ones(call) | self._declared(call))

    def _trace(self, call: Call, sizes: Collection[Slot]) -> Trace:
        roots = [self._function, *call.objects]
        for root in roots:
            if id(root) not in self._watched:
                self._watched[id(root)] = root, captures.watch([self._function, root])
        try:
            return trace(self._function, call, sizes)
        finally:
            used = {*map(id, roots), *(id(e) for variant in self._ages for e in variant.objects)}
            # What tracing itself changes, such as a count of calls, is no input of the formula.
            self._watched = {
                key: (root, [each for each in tests if each()])
                for key, (root, tests) in self._watched.items()
                if key in used
            }
            self.tests = [each for _, tests in self._watched.values() for each in tests]

    def _ones(self, call: Call) -> set[Slot]:
        """A product with one row needs another schedule, so a 1 in a large call stays constant."""
        if not _is_large(call):
            return set()
        ones = {
            (at, e) for at, shape in enumerate(call.sizes) for e, n in enumerate(shape) if n == 1
        }
        return ones - self._declared(call)

    def _existing(
        self, call: Call, layouts: Layouts, family: _Family | None, asked: object = None
    ) -> Chosen | None:
        ones = self._ones(call)
        for variant in family.variants if family else ():
            made = variant.program.trace
            if (
                asked in (None, variant.asked)
                and _takes(variant.program.layouts, layouts, made)
                and (values := made.values(call)) is not None
                and not any(isinstance(made.slots[each], Var) for each in ones)
                and not _outgrown(variant.program, call)
            ):
                return Chosen(variant, values)
        return None

    def program(self, call: Call, layouts: Layouts, target: Target) -> Program:
        """What such a call would run now. Nothing is built, and no size is taken to change."""
        family = self._families.get((call.structure, str(target)))
        if chosen := self._existing(call, layouts, family):
            return chosen.variant.program
        return self._program(call, self._symbolic(call, family), layouts, target)

    def _program(
        self, call: Call, sizes: Collection[Slot], layouts: Layouts, target: Target
    ) -> Program:
        made = self._trace(call, sizes)
        family = self._families.get((call.structure, str(target)))
        earlier = [each.program for each in (family.variants if family else ())]
        outgrown = {slot for each in earlier for slot in _outgrown(each, call)}
        return Program(made, layouts, target, _estimates(made, call, outgrown))

    def install(self, call: Call, program: Program) -> None:
        """Build this program in place of the one with its trace."""
        key = call.structure, str(program.target)
        variant = self._build(call, program, lambda made: made.built)
        family = self._families.setdefault(key, _Family(call.sizes))
        for old in [each for each in family.variants if each.program.trace is program.trace]:
            family.variants.remove(old)
            del self._ages[old]
        self.generation += 1
        self._add(key, family, variant)

    def _add(self, key: Hashable, family: _Family, variant: Variant) -> None:
        family.variants.insert(0, variant)
        self._ages[variant] = key
        self._trim()

    def choose(
        self,
        call: Call,
        layouts: Layouts,
        target: Target,
        build: Callable[[Variant], object],
        asked: frozenset[Slot] | None = None,
    ) -> Chosen:
        """`build` checks a new variant, and builds the kernel that the call needs.

        `asked` says which sizes change, in place of what earlier calls have shown.
        """
        key = call.structure, str(target)
        family = self._families.get(key)
        if chosen := self._existing(call, layouts, family, asked):
            self._ages.move_to_end(chosen.variant)
            return chosen
        sizes = self._symbolic(call, family) if asked is None else sorted(asked)
        try:
            variant = self._build(call, self._program(call, sizes, layouts, target), build)
        except TreadleError:
            if not sizes:
                raise
            # The constant program may be legal, and if not, its error is the plainer one.
            variant = self._build(call, self._program(call, (), layouts, target), build)
        family = self._families.setdefault(key, _Family(call.sizes))
        family.changing.update(sizes)
        variant.asked = asked
        self._add(key, family, variant)
        return Chosen(variant, variant.program.trace.values(call) or {})

    def _build(self, call: Call, program: Program, build: Callable[[Variant], object]) -> Variant:
        build(variant := Variant(program, call.function, call.objects))
        self.compilations += 1
        return variant

    def _trim(self) -> None:
        while len(self._ages) > MOST_KERNELS:
            variant, key = self._ages.popitem(last=False)
            self._families[key].variants.remove(variant)
            if not self._families[key].variants:
                del self._families[key]
            self.generation += 1
