"""Each primitive as a line of the script and a change to our model of the schedule."""

import itertools
import math
from dataclasses import replace

from treadle.errors import ScheduleError
from treadle.tir import IntImm

from .declaration import NOT_COMMUTATIVE
from .draft import Dice
from .evaluator import ORIGIN, evaluate, evaluate_size, sweep
from .language import Var, loaded_tensors, walk
from .nests import (
    MOST_INLINED_LOADS,
    MOST_ITERATIONS,
    Leaf,
    Nest,
    Order,
    Pipeline,
    bounds_doubt,
    iterations,
)

# How often a doubtful call is made all the same. It must then be refused or give the right answer.
DARING = 0.1


class Skipped(Exception):
    """The primitive was too costly, too doubtful or refused. The schedule is as it was."""


class Scheduler(Dice):
    pipeline_type = Pipeline

    def __init__(self, rng, program, script):
        super().__init__(rng)
        self.program, self.script = program, script
        self.doubts = []  # Those that Treadle has accepted so far. Any may fail a later call.
        self.factors = {}  # Scalar arguments used as split factors, with a value for each call.
        self._serials = itertools.count()
        self._nests = [Nest([tensor.name], is_input=True) for tensor in program.inputs]
        for stage in program.stages:
            self._add_declared(stage)
        self._read_pipeline()

    # Loops

    def split(self, nest, leaf, *, factor=None, nparts=None):
        """`factor` and `nparts` are numbers, or names from `symbolic_factor`."""
        keyword, given = ("factor", factor) if factor else ("nparts", nparts)
        outer, inner = self._pieces(nest, leaf, given, by_factor=bool(factor))
        call = f"{outer.name}, {inner.name} = s[{nest.name}].split({leaf.name}, {keyword}={given})"
        self._call(call, self._annotation_doubt(leaf))
        self._replace(nest, [leaf], [outer, inner])
        self._check_leaves(nest)
        return outer, inner

    def tile(self, nest, x, y, x_factor, y_factor):
        xo, xi = self._pieces(nest, x, x_factor, by_factor=True)
        yo, yi = self._pieces(nest, y, y_factor, by_factor=True)
        tiles, pieces = [xo, yo, xi, yi], {x: [xo, xi], y: [yo, yi]}
        before = [piece for leaf in nest.leaves for piece in pieces.get(leaf, [leaf])]
        after = _permuted(before, tiles)
        doubt = self._reorder_doubt(nest, before, after) or self._annotation_doubt(x, y)
        arguments = f"{x.name}, {y.name}, {x_factor}, {y_factor}"
        self._call(f"{_names(tiles)} = s[{nest.name}].tile({arguments})", doubt)
        for leaf, halves in pieces.items():
            self._replace(nest, [leaf], halves)
        self._set_order(nest, after)
        return tiles

    def fuse(self, nest, leaves):
        """With no leaves, adds an outermost unit loop."""
        fused = Leaf(
            self._fresh("fused"),
            math.prod(leaf.extent for leaf in leaves),
            is_spatial=not leaves or any(leaf.is_spatial for leaf in leaves),
            reduces=any(leaf.reduces for leaf in leaves),
            roots=frozenset().union(*(leaf.roots for leaf in leaves)),
            needs=frozenset().union(*(leaf.needs for leaf in leaves)),
            is_ragged=any(leaf.is_ragged for leaf in leaves),
        )
        doubt = bounds_doubt([fused]) or self._annotation_doubt(*leaves)
        named = leaves[::-1] if len(leaves) == 2 and self.chance(0.1) else leaves
        call = f"{fused.name} = s[{nest.name}].fuse({_names(named)})"
        self._call(call, doubt or self._guest_doubt(nest, leaves))
        self._replace(nest, leaves, [fused])
        self._check_leaves(nest)
        return fused

    def reorder(self, nest, leaves):
        after = _permuted(nest.leaves, leaves)
        doubt = self._reorder_doubt(nest, nest.leaves, after)
        self._call(f"s[{nest.name}].reorder({_names(leaves)})", doubt)
        self._set_order(nest, after)

    def rebase(self, nest, leaf):
        rebased = replace(leaf, name=self._fresh("rebased"))
        doubt = self._annotation_doubt(leaf) or self._guest_doubt(nest, [leaf])
        self._call(f"{rebased.name} = s[{nest.name}].rebase({leaf.name})", doubt)
        self._replace(nest, [leaf], [rebased])
        self._check_leaves(nest)

    def symbolic_factor(self):
        name = self._fresh("factor")
        self.factors[name] = [self.one_of(1, 2, 3, 4, 7, 16) for _ in self.program.calls]
        self.script.run(f'{name} = te.var("{name}")')
        return name

    # Annotations

    def annotate(self, nest, leaf, annotation):
        """`annotation` is vectorize, unroll or parallel."""
        doubt = self._annotation_doubt(leaf)
        if annotation == "parallel" and leaf.reduces:
            doubt = "a reduction axis is parallel"
        previous, leaf.annotation = leaf.annotation, annotation
        is_affordable = all(map(self.pipeline.is_affordable, self.pipeline.computed))
        leaf.annotation = previous
        if not is_affordable:
            raise Skipped
        if annotation != "parallel" and self.chance(0.05):
            self._call(f's[{nest.name}].pragma({leaf.name}, "{annotation}")', doubt)
        else:
            self._call(f"s[{nest.name}].{annotation}({leaf.name})", doubt)
        leaf.annotation = annotation

    def pragma(self, nest, leaf, name, value):
        self._call(f's[{nest.name}].pragma({leaf.name}, "{name}", {value})')

    def prefetch(self, nest, tensor, leaf, offset):
        self._call(f"s[{nest.name}].prefetch({tensor}, {leaf.name}, {offset})")

    # Placement and storage

    def compute_at(self, nest, host, attach_point):
        """Whether the attachment is legal is settled only at the end, as it is in Treadle."""
        self._call(f"s[{nest.name}].compute_at(s[{host.name}], {attach_point.name})")
        self._place(nest, host=host, attach_point=attach_point)

    def compute_root(self, nest):
        self._call(f"s[{nest.name}].compute_root()")
        self._place(nest)

    def compute_inline(self, nest):
        was_inlined, nest.is_inlined = nest.is_inlined, True
        loads = max(map(self.pipeline.inlined_loads, self.pipeline.computed))
        nest.is_inlined = was_inlined
        if loads > MOST_INLINED_LOADS:
            raise Skipped
        doubt = self._guest_doubt(nest, nest.leaves)
        if nest.is_reduction or not self.pipeline.consumers(nest):
            doubt = "a reduction or a final result is inlined"
        self._call(f"s[{nest.name}].compute_inline()", doubt)
        self._place(nest, is_inlined=True)

    def set_scope(self, nest, scope):
        self._call(f's[{nest.name}].set_scope("{scope}")', _storage_doubt(nest))
        nest.scope = scope

    def storage_align(self, nest, axis, factor, offset):
        call = f"s[{nest.name}].storage_align({axis.name}, {factor}, {offset})"
        self._call(call, _storage_doubt(nest))

    # New stages

    def tensors_read(self, nest):
        """The stage and the script's name of each tensor that `nest` reads now."""
        tensors = self._stage(nest).op.input_tensors
        nests = [self._nest_of(self.script["s"][tensor]) for tensor in tensors]
        return [(x, x.tensors[t.value_index]) for x, t in zip(nests, tensors, strict=True)]

    def cache_read(self, source, tensor, scope, readers):
        cache = Nest([self._fresh(f"{tensor}_copy")], scope=scope)
        self._call(f'{cache.name} = s.cache_read({tensor}, "{scope}", [{_names(readers)}])')
        for reader in readers:
            if source in reader.prelude_reads:
                reader.prelude_reads = [*reader.prelude_reads, cache]
        if source.is_input:
            shape = next(x.shape for x in self.program.inputs if x.name == tensor)
            extents = [self._largest(size) for size in shape]
        else:
            extents = [axis.extent for axis in source.axes]
        axes = [Leaf("", n, roots=frozenset([at])) for at, n in enumerate(extents)]
        self._add(cache, axes, [])
        self._read_pipeline()
        return cache

    def cache_write(self, nest, scope):
        doubt = self._rewrite_doubt(nest)
        if not all(leaf.roots for leaf in nest.leaves):
            doubt = "a unit loop from fuse() would be a dimension of the cache"
        cache = self._offshoot(nest, "cache")
        written = nest.name if len(nest.tensors) == 1 else f"[{', '.join(nest.tensors)}]"
        self._call(f'{", ".join(cache.tensors)} = s.cache_write({written}, "{scope}")', doubt)
        cache.scope = scope
        self._add(cache, nest.spatial_leaves, nest.reduce_axes)
        nest.is_reduction, nest.prelude_reads, nest.loads = False, [], 1
        self._reset(nest, nest.axes, [])
        self._read_pipeline()
        return cache

    def rfactor(self, nest, leaf, factor_axis):
        rest = [other for other in nest.reduce_leaves if other is not leaf]
        # With several axes, the leftover pieces move behind the untouched ones.
        has_simple_order = len(nest.reduce_axes) == 1 or nest.reduce_leaves == nest.reduce_axes
        keeps_order = leaf is nest.reduce_leaves[0] and has_simple_order
        doubt = _order_doubt(nest, keeps_order) or self._rewrite_doubt(nest)
        if leaf.is_ragged:
            doubt = "the extent of the factored axis varies"
        partial = self._offshoot(nest, "partial")
        call = f"s.rfactor({nest.name}, {leaf.name}, factor_axis={factor_axis})"
        self._call(f"{', '.join(partial.tensors)} = {call}", doubt)

        axes = list(nest.axes)
        across = Leaf("", leaf.extent, roots=frozenset([leaf.name]))
        axes.insert(factor_axis % (len(axes) + 1), across)
        leftover = Leaf(
            "",
            max((other.extent for other in rest), default=1),
            is_spatial=False,
            reduces=True,
            roots=frozenset(["leftover"]),
            needs=frozenset().union(*(other.needs for other in nest.reduce_leaves)),
            is_ragged=any(other.is_ragged for other in rest),
        )
        live = self._stage(partial).op.reduce_axis
        sizes = [axis.dom.extent for axis in live]
        extents = [int(n) if isinstance(n, IntImm) else leftover.extent for n in sizes]
        self._add(partial, axes, [replace(leftover, extent=n) for n in extents])
        self._reset(nest, nest.axes, [replace(across, is_spatial=False, reduces=True)])
        self._read_pipeline()
        return partial

    # Doubts

    def _reorder_doubt(self, nest, before, after):
        keeps_order = [x for x in before if x.reduces] == [x for x in after if x.reduces]
        return _order_doubt(nest, keeps_order) or bounds_doubt(after)

    def _annotation_doubt(self, *leaves):
        return "an annotated loop is changed" if any(x.annotation for x in leaves) else None

    def _guest_doubt(self, nest, leaves):
        if any(guest.attach_point in leaves for guest in self.pipeline.guests(nest)):
            return "a loop is replaced while a stage is attached to it"
        return None

    def _rewrite_doubt(self, nest):
        if nest.has_mixed_leaf:
            return "a stage is rewritten while a spatial axis is fused with a reduction axis"
        return self._guest_doubt(nest, nest.leaves)

    def _call(self, statement, doubt=None):
        if doubt and not self.chance(DARING):
            raise Skipped
        try:
            self.script.run(statement + (f"  # doubtful: {doubt}" if doubt else ""))
        except ScheduleError as refusal:
            if not doubt and not self.doubts:
                raise AssertionError(f"a legal primitive was refused: {statement}") from refusal
            self.script.strike_last_line(refusal.message)
            for nest in self.pipeline.computed:
                self._check_leaves(nest)
            raise Skipped from None
        if doubt:
            self.doubts.append(doubt)

    # Bookkeeping

    def _fresh(self, stem):
        return f"{stem}_{next(self._serials)}"

    def _largest(self, size):
        return max(evaluate_size(size, call) for call in self.program.calls)

    def _stage(self, nest):
        return self.script["s"][self.script[nest.name]]

    def _nest_of(self, stage):
        return next(nest for nest in self._nests if self._stage(nest) is stage)

    def _read_pipeline(self):
        nests = [self._nest_of(stage) for stage in self.script["s"].stages]
        producers = {x: [read for read, _ in self.tensors_read(x)] for x in nests}
        self.pipeline = self.pipeline_type(producers)

    def _check_leaves(self, nest):
        live = [id(axis) for axis in self._stage(nest).leaf_iter_vars]
        expected = [id(self.script[leaf.name]) for leaf in nest.leaves]
        assert live == expected, f"the loops of {nest.name} should be {_names(nest.leaves)}"

    def _add_declared(self, stage):
        reduction, order = stage.reduction, Order.FREE
        if reduction and reduction.has_ties:
            order = Order.MOVES_TIES
        elif reduction and reduction.reducer in NOT_COMMUTATIVE:
            order = Order.MATTERS
        early = [tensor.name for tensor in loaded_tensors(*stage.prelude)]
        bounds = [bound for axis in stage.reduce_axes for bound in (axis.begin, axis.end)]
        nest = Nest(
            [tensor.name for tensor in stage.tensors],
            is_argument=any(tensor in self.program.arguments for tensor in stage.tensors),
            is_reduction=bool(reduction),
            order=order,
            loads=max(1, len(loaded_tensors(*stage.expressions))),
            prelude_reads=[x for x in self._nests if any(name in early for name in x.tensors)],
            loads_bounds=bool(loaded_tensors(*bounds)),
        )
        axes = [
            Leaf("", self._largest(size), roots=frozenset([axis.var]))
            for axis, size in zip(stage.axes, stage.declared_shape, strict=True)
        ]
        self._add(nest, axes, [self._declared_reduce_leaf(stage, k) for k in stage.reduce_axes])

    def _declared_reduce_leaf(self, stage, axis):
        mentioned = [node for node in walk(axis.begin, axis.end) if isinstance(node, Var)]
        needs = frozenset(mentioned) & {spatial.var for spatial in stage.axes}
        longest = 0
        for call in self.program.calls:
            points = sweep(stage.axes, call)[0] if needs else ORIGIN
            lengths = evaluate(axis.end - axis.begin, call, points)
            longest = max(longest, int(lengths.max(initial=0)))
        return Leaf("", longest, False, True, frozenset([axis.var]), needs, is_ragged=bool(needs))

    def _offshoot(self, nest, suffix):
        """A stage that takes over the computation of `nest`."""
        return Nest(
            [self._fresh(f"{tensor}_{suffix}") for tensor in nest.tensors],
            is_reduction=nest.is_reduction,
            order=nest.order,
            loads=nest.loads,
            prelude_reads=nest.prelude_reads,
            loads_bounds=nest.loads_bounds,
            owner=nest,
        )

    def _add(self, nest, axes, reduce_axes):
        self._nests.append(nest)
        self._reset(nest, axes, reduce_axes)

    def _reset(self, nest, axes, reduce_axes):
        """Name the axes of the stage's current op, which are modelled on the given leaves."""

        def named(models, attribute, stem):
            count = len(getattr(self._stage(nest).op, attribute))
            if self.doubts:  # Nothing says what a doubtful rewrite leaves behind.
                models = [*models, *[Leaf("", 8, stem == "i", stem == "k")] * count][:count]
            assert len(models) == count, f"{nest.name} should have {len(models)} of {attribute}"
            leaves = [
                replace(x, name=self._fresh(stem), is_fixed=False, annotation=None) for x in models
            ]
            if leaves:
                self.script.run(f"[{_names(leaves)}] = s[{nest.name}].op.{attribute}")
            return leaves

        nest.axes = named(axes, "axis", "i")
        nest.reduce_axes = named(reduce_axes, "reduce_axis", "k")
        # After rfactor, a custom reducer's loops keep their old order, whatever the axes' order.
        order = {id(axis): at for at, axis in enumerate(self._stage(nest).leaf_iter_vars)}
        reducing = sorted(nest.reduce_axes, key=lambda leaf: order[id(self.script[leaf.name])])
        nest.leaves = nest.axes + reducing
        self._check_leaves(nest)

    def _pieces(self, nest, leaf, given, *, by_factor):
        values = self.factors.get(given, [given])
        fixed = replace(leaf, extent=max(values), is_ragged=False, annotation=None)
        other = replace(leaf, extent=math.ceil(leaf.extent / min(values)), annotation=None)
        fixed.is_fixed, other.is_fixed = given not in self.factors, False
        if iterations([*nest.leaves, fixed, other]) > MOST_ITERATIONS * max(leaf.extent, 1):
            raise Skipped
        outer, inner = (other, fixed) if by_factor else (fixed, other)
        stem = self._fresh("k" if leaf.reduces else "i")
        outer.name, inner.name = f"{stem}o", f"{stem}i"
        return outer, inner

    def _replace(self, nest, old, new):
        start = nest.leaves.index(old[0]) if old else 0
        nest.leaves = [*nest.leaves[:start], *new, *nest.leaves[start + len(old) :]]
        for guest in self.pipeline.guests(nest):
            if guest.attach_point in old:
                guest.attach_point, guest.attach_point_was_split = new[-1], True

    def _set_order(self, nest, leaves):
        nest.leaves = leaves
        self._check_leaves(nest)
        for guest in self.pipeline.guests(nest):
            if guest.attach_point_was_split:
                guest.attach_point = None  # Which piece is the innermost one is no longer clear.

    def _place(self, nest, *, host=None, attach_point=None, is_inlined=False):
        nest.host, nest.attach_point, nest.is_inlined, nest.attach_point_was_split = (
            host,
            attach_point,
            is_inlined,
            False,
        )


def _names(items):
    return ", ".join(item.name for item in items)


def _permuted(leaves, chosen):
    """`leaves`, with `chosen` put in that order into the positions they hold."""
    queue = iter(chosen)
    return [next(queue) if leaf in chosen else leaf for leaf in leaves]


def _order_doubt(nest, keeps_order):
    if keeps_order or nest.order is Order.FREE:
        return None
    if nest.order is Order.MOVES_TIES:
        raise Skipped
    return "the terms of a reducer that does not commute are reordered"


def _storage_doubt(nest):
    return "the storage of an argument is changed" if nest.is_argument else None
