"""Turn a read of a tensor into what it adds to each element of that tensor's adjoint."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from treadle.arith.facts import Facts, inequalities
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide, maximum, simplify
from treadle.autodiff import loops as nests
from treadle.autodiff.derivatives import Flow, times
from treadle.autodiff.loops import Loops, bound_of, facts_in, is_size, size_of, stage, where
from treadle.autodiff.solving import Read, UnsolvableError, pieces, solved
from treadle.ir.dtypes import INDEX
from treadle.ir.expr import (
    TRUE,
    ZERO,
    Binary,
    Call,
    Cast,
    Expr,
    IntImm,
    Load,
    Op,
    Select,
    Var,
    index_constant,
)
from treadle.ir.ops import cast, conjunction, const
from treadle.ir.walk import post_order, substitution
from treadle.tensor.axis import AxisKind
from treadle.tensor.operation import Tensor
from treadle.tensor.scatter import scattered

# A sum of this few terms is written out, and so can be fused like any elementwise formula.
_MOST_WRITTEN_TERMS = 4


def contributions(
    name: str, read: Read, outer: Loops, shape: Sequence[Expr]
) -> Iterator[tuple[Flow, bool]]:
    """Terms of the element at `outer`, each with whether a condition of the formula guards it."""
    for piece in pieces(read, outer):
        targets = [
            None if e.has_loads else var for e, var in zip(piece.indices, outer, strict=True)
        ]
        found = next(_solutions(piece, targets, outer))
        left, targets = found[0].simplified(outer, assumes_guards=not found[0].loops), found[1]
        if left is None:
            continue
        open_ = [var for var, target in zip(outer, targets, strict=True) if target is None]
        if not open_ and (terms := _written_out(left, outer)) is not None:
            yield from (
                (Flow(conjunction(e.ranges + e.guards), e.value), bool(e.guards)) for e in terms
            )
        elif not left.loops:
            hits = [
                Binary(Op.EQ, index, var) for index, var in zip(left.indices, open_, strict=True)
            ]
            guard = conjunction([*left.ranges, *left.guards, *hits])
            yield Flow(guard, left.value), bool(left.guards or hits)
        elif open_:
            yield Flow(TRUE, _scatter(name, left, open_, outer, shape)), False
        else:
            yield _gather(name, left, outer, shape), False


def _written_out(read: Read, outer: Loops) -> list[Read] | None:
    counts = [e.value if isinstance(e, IntImm) else math.inf for e in read.loops.values()]
    if math.prod(counts) > _MOST_WRITTEN_TERMS or math.inf in counts:
        return None
    points = itertools.product(*(map(index_constant, range(int(each))) for each in counts))
    values = (dict[Var, Expr](zip(read.loops, each, strict=True)) for each in points)
    terms = (replace(read, loops={}).mapped(substitution(e)).simplified(outer) for e in values)
    return [each for each in terms if each is not None]


def _solutions(
    read: Read, targets: Sequence[Var | None], outer: Loops
) -> Iterator[tuple[Read, list[Var | None]]]:
    """With as many dimensions solved as can be."""
    wanted = [at for at, each in enumerate(targets) if each is not None]
    for count in range(len(wanted) + 1):
        for dropped in itertools.combinations(wanted, count):
            kept = [None if at in dropped else each for at, each in enumerate(targets)]
            try:
                yield solved(read, kept, outer), kept
            except UnsolvableError:
                continue


def _used(exprs: Sequence[Expr]) -> set[Var]:
    return {var for each in exprs for var in each.variables}


def _safe_loops(read: Read) -> Loops:
    """An extent from data is loaded only where the solved loops are in range."""
    test = conjunction(e for e in read.ranges if e.variables.isdisjoint(read.loops))
    return {var: where(test, e) if e.has_loads else e for var, e in read.loops.items()}


def _scatter(
    name: str, read: Read, open_: Sequence[Var], outer: Loops, shape: Sequence[Expr]
) -> Expr:
    tests, value, loops = [*read.ranges, *read.guards], read.value, _safe_loops(read)
    needed = _used([*read.indices, *tests, *loops.values()])
    if inner := {var: extent for var, extent in loops.items() if var not in needed}:
        # Terms for the same element are summed in registers first.
        value, loops = (
            nests.reduction(inner, value, []),
            {v: loops[v] for v in loops if v in needed},
        )
    axes = nests.spatial_axes(outer, shape)
    running = nests.axes_for(loops, AxisKind.REDUCE, nests.positions(axes))
    bind = substitution(nests.positions(axes | running))
    given = dict(zip(open_, map(bind, read.indices), strict=True))
    indices = [given.get(var, axis.var) for var, axis in axes.items()]
    value, test, *indices = nests.renested([bind(value), bind(conjunction(tests)), *indices])
    parts = [*axes.values()], [*running.values()], indices, value, test
    return Load(scattered(name, *parts), list(outer))


def _factors(value: Expr, loops: Loops) -> tuple[list[Expr], list[Expr]]:
    """The factors that change in the loops, and those that do not."""
    if value.variables.isdisjoint(loops):
        return [], [value]
    one = const(1, value.dtype)
    match value:
        case Binary(Op.MUL, a, b):
            parts = [a, b]
        case Binary(Op.DIV, a, b) if b.variables.isdisjoint(loops) and value.dtype.bits > 16:
            parts = [a, one / b]
        case Call("negative", (a,)):
            parts = [a, -one]
        case _:
            return [value], []
    (first, second), (third, fourth) = (_factors(each, loops) for each in parts)
    return first + third, second + fourth


def _gather(name: str, read: Read, outer: Loops, shape: Sequence[Expr]) -> Flow:
    """The sum over the loops that remain, as a stage over the dimensions that it varies along."""
    bound = [e for e in read.ranges if not e.variables.isdisjoint(read.loops)]
    used = _used([read.value, *read.guards, *bound, *read.loops.values()])
    inside = [e for e in read.ranges if e.variables.intersection(outer) <= used]
    outside = [e for e in read.ranges if all(e is not each for each in inside)]
    own = {var: extent for var, extent in outer.items() if var in used}
    read, own, indices, unread = _by_phase(replace(read, ranges=inside), own)
    changing, fixed = _factors(read.value, read.loops)
    if (tests := [*read.ranges, *read.guards]) or unread:
        # A constant is safe outside the guards, unlike a load.
        changing += [each for each in fixed if each.variables or each.has_loads]
        fixed = [each for each in fixed if not (each.variables or each.has_loads)]
        padded = _padded(changing, tests, own | read.loops)
        changing, tests = (changing, unread + tests) if padded is None else (padded, [])
    elif any(each.has_loads or each.variables & own.keys() for each in read.loops.values()):
        changing, fixed = [read.value], []
    one = const(1, read.value.dtype)
    term = functools.reduce(times, changing, one)
    loops = _safe_loops(replace(read, ranges=unread + read.ranges))
    # A test of data would mask each update, where it need only choose the term.
    first = next((at for at, each in enumerate(tests) if each.has_loads), len(tests))
    body = nests.reduction(loops, where(conjunction(tests[first:]), term), tests[:first])
    kept = [var in body.variables for var in own]
    own = dict(itertools.compress(own.items(), kept))
    is_whole = len(own) == len(outer) and all(a is b for a, b in zip(own, outer, strict=True))
    total = stage(name, own, body, shape if is_whole else None)
    value: Expr = Load(total, list(itertools.compress(indices, kept)))
    return Flow(conjunction(outside), functools.reduce(times, filter(_is_not_one, fixed), value))


def _is_not_one(factor: Expr) -> bool:
    return factor is not const(1, factor.dtype)


def _by_phase(read: Read, outer: Loops) -> tuple[Read, Loops, list[Expr], list[Expr]]:
    """Split each dimension that a stride divides, so that the sum has plain indices again.

    Gives the read, its new outer loops, their indices, and the tests that they are in the tensor.
    """
    strides: dict[Var, tuple[int, int]] = {}
    for node in post_order([read.value, *read.ranges]):
        match node:
            case Binary(Op.FLOORMOD, a, IntImm(value=stride)) if node.dtype is INDEX:
                form = Linear.of(a)
                for var in (e for e in outer if list(form.terms) == [e] and e not in strides):
                    strides[var] = stride, form.constant % stride * (form.terms[var] == 1)
    if not strides or any(stride > 16 for stride, _ in strides.values()):
        return read, outer, list(outer), []
    parts: list[list[tuple[Var, Expr, Expr]]] = [[], [], []]
    values, tests = {}, []
    for var, extent in outer.items():
        if var not in strides:
            parts[2 * bool(parts[2])].append((var, extent, var))
            continue
        (stride, shift), facts = strides[var], Facts()
        phase, step = Var(f"{var.name}_phase", INDEX), Var(var.name, INDEX)
        whole, rest = divide(Linear.of(var) + shift, Linear.of(stride), facts)
        count = divide(Linear.of(extent) + shift + stride - 1, Linear.of(stride), facts)[0]
        parts[1].append((phase, Linear.of(stride).expr(), rest.expr()))
        parts[2].append((step, count.expr(), whole.expr()))
        values[var] = value = (Linear.of(step) * stride + Linear.of(phase) - shift).expr()
        tests += [Binary(Op.GE, value, ZERO), Binary(Op.LT, value, extent)]
    entries = [each for part in parts for each in part]
    loops = {var: extent for var, extent, _ in entries}
    changed = read.mapped(substitution(values)).simplified(loops, assumes_guards=False)
    if changed is None:
        return read, outer, list(outer), []
    unread = [e for e in (simplify(each, facts_in(loops)) for each in tests) if e is not TRUE]
    return changed, loops, [index for _, _, index in entries], unread


def _padded(factors: Sequence[Expr], tests: Sequence[Expr], loops: Loops) -> list[Expr] | None:
    """The factors with borders of zeros, if they are loads and the tests only keep them in bounds.

    The sum is then a plain product, which can be tiled.
    """
    wanted = [inequalities(each) for each in tests]
    if not all(len(each) == 1 for each in wanted):
        return None
    missing = {form.reduced().expr().serial for (form,) in wanted}
    if not all(is_size(each, loops) for each in loops.values()):
        return None
    padded, facts = [], facts_in(loops)
    for factor in factors:
        load = factor.value if isinstance(factor, Cast) else factor
        if not factor.has_loads and factor.variables.isdisjoint(loops):
            padded.append(factor)
            continue
        if not isinstance(load, Load) or not isinstance(load.source, Tensor):
            return None
        margins = []
        for index, size in zip(load.indices, load.source.shape, strict=True):
            for gap in Linear.of(index), Linear.of(size_of(size)) - 1 - Linear.of(index):
                missing.discard(gap.reduced().expr().serial)
                least = Linear.of(0) if facts.proves(gap) else bound_of(gap, loops, False)
                if least is None:
                    return None
                margins.append(maximum(-least, Linear.of(0), Facts()))
        padded.append(cast(_with_border(load, load.source, margins), factor.dtype))
    return None if missing else padded


def _with_border(load: Load, tensor: Tensor, margins: Sequence[Linear]) -> Expr:
    """`margins` has the elements before and after each dimension."""
    if all(each.expr() is ZERO for each in margins):
        return load
    loops, tests, inner, indices = {}, [], [], []
    for at, (index, size) in enumerate(zip(load.indices, map(size_of, tensor.shape), strict=True)):
        (before, after), var = margins[2 * at : 2 * at + 2], Var(f"i{at}", INDEX)
        loops[var] = (Linear.of(size) + before + after).expr()
        inner.append(position := (Linear.of(var) - before).expr())
        tests += [Binary(Op.GE, position, ZERO), Binary(Op.LT, position, size)]
        indices.append((Linear.of(index) + before).expr())
    element = Select(conjunction(tests), Load(tensor, inner), const(0, tensor.dtype))
    body = simplify(element, facts_in(loops))
    return Load(stage(f"{tensor.name}.padded", loops, body), indices)
