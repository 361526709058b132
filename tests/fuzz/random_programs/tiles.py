"""A program with one stage cut into tiles, and how many of those an intrinsic must compute."""

from dataclasses import dataclass

import numpy as np

from . import programs
from .declaration import NOT_COMMUTATIVE
from .draft import Draft
from .evaluator import Unsuitable, evaluate, evaluate_size, sweep
from .language import Apply, Axis, Const, Load, Stage, Var, apply, walk

STAGE_KINDS = {
    programs.elementwise: 14,
    programs.stencil: 10,
    programs.resample: 4,
    programs.concatenate: 2,
    programs.gather: 7,
    programs.reduction: 14,
    programs.matmul: 18,
    programs.convolution: 14,
    programs.running: 3,
    programs.sparse_rows: 10,
    programs.argmax: 5,
    programs.ordered: 3,
}
LENGTHS = (1, 2, 2, 3, 3, 4, 4, 4, 5, 8, 8, 16)
LONGEST_WHOLE_AXIS = 24


@dataclass(frozen=True)
class Side:
    """How far a tile reaches along one axis."""

    axis: Axis
    reduces: bool
    length: int | None  # None for the whole axis.
    # The tiles start afresh at each multiple of this, because of an attachment or an rfactor.
    block: int | None
    # In the pattern: a constant, or a variable for an intrinsic that takes any length.
    extent: Const | Var

    @property
    def is_long(self):
        """Whether it is left as a loop."""
        return self.length != 1 and self.axis.end - self.axis.begin != Const(1)


@dataclass(frozen=True)
class Tiling:
    stage: Stage
    sides: dict[Var, Side]
    placement: str  # "root", "attached", "cache_write" or "rfactor".
    pads: bool

    def varies(self, expr):
        return any(node in self.sides for node in walk(expr))

    def affine(self, index):
        """Each term of a sum with its factor, the constant under None.

        None, if the tile's axes are used in any other way.
        """
        match index:
            case Const(value):
                return {None: value}
            case Apply("+" | "-" as sign, (left, right)):
                left, right = self.affine(left), self.affine(right)
                if left is None or right is None:
                    return None
                scale = 1 if sign == "+" else -1
                sums = {
                    term: left.get(term, 0) + scale * right.get(term, 0) for term in left | right
                }
                return {term: factor for term, factor in sums.items() if factor}
            case Apply("*", (left, Const(scale))):
                form = self.affine(left)
                return form and {term: factor * scale for term, factor in form.items()}
        return {index: 1} if index in self.sides or not self.varies(index) else None

    @property
    def has_outer_reduction(self):
        sides = [self.sides.get(axis.var) for axis in self.stage.reduce_axes]
        return any(side is None or side.length for side in sides)

    def least_calls(self, values, cut_by=None):
        """The number of tiles that are full, or sure to be padded. `cut_by` is a `where`."""
        axes = [*self.stage.axes, *self.stage.reduce_axes]
        points, _ = sweep(axes, values)
        if not points.count:
            return 0
        loads = [node for node in walk(*self.stage.expressions) if isinstance(node, Load)]
        indices = [pair for x in loads for pair in zip(x.indices, x.tensor.shape, strict=True)]
        pads = self.pads and all(self.affine(index) is not None for index, _ in indices)
        keys, everywhere, somewhere = [np.zeros(points.count, int)], [], []
        for axis in axes:
            step = points.columns[axis.var.name] - evaluate(axis.begin, values, points)
            side = self.sides.get(axis.var)
            if side is None:
                keys.append(step)
            elif side.length:
                block, within = np.divmod(step, side.block or side.length)
                keys += [block, within // side.length]
                # A `where` is evaluated over the longest that a tile can be.
                if cut_by or (isinstance(side.extent, Const) and (side.reduces or not pads)):
                    somewhere.append(within % side.length == side.length - 1)
        for index, size in indices:
            if self.affine(index) is not None:
                taken = evaluate(index, values, points)
                everywhere.append((taken >= 0) & (taken < evaluate_size(size, values)))
        if cut_by:
            everywhere.append(evaluate(cut_by, values, points))
        tiles = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].ravel()
        counts = np.ones(tiles.max() + 1, bool)
        for holds in everywhere:
            counts &= np.bincount(tiles, ~holds) == 0
        for holds in somewhere:
            counts &= np.bincount(tiles, holds) > 0
        return int(counts.sum())


def keeps_order(stage):
    """Whether the order of the reduction's terms matters."""
    fold = stage.reduction
    return fold is not None and (fold.reducer in NOT_COMMUTATIVE or fold.has_ties)


def draw_tiled_program(rng):
    """A program and its tiling. The stage may have a producer, and a consumer that is a host."""
    draft = Draft(rng)
    kinds = [draft.weighted(programs.STAGE_KINDS)] * draft.chance(0.25)
    for kind in [*kinds, draft.weighted(STAGE_KINDS)]:
        kind(draft)
    stage = draft.stages[-1]
    placement = draft.weighted({"root": 5, "attached": 2, "cache_write": 2, "rfactor": 1.5})
    if placement == "attached":
        here = tuple(programs.variables(stage.axes))
        results = [apply("+", programs.numeric(Load(x, here)), 1) for x in stage.tensors]
        draft.add_stage("host", stage.axes, *results)
    program = programs.finish(draft)
    if placement == "attached" and set(stage.tensors) & set(program.arguments):
        placement = "root"
    if placement == "rfactor" and not _can_factor(draft, stage):
        placement = "root"
    sides = _draw_sides(draft, stage, placement)
    return program, Tiling(stage, sides, placement, pads=draft.chance(0.45))


def _can_factor(draft, stage):
    axes = stage.reduce_axes
    is_plain = len(axes) == 1 and draft.is_size(axes[0].end - axes[0].begin)
    # Its partial sums would be float32, which a pattern in the stage's own dtypes does not match.
    is_widened = is_plain and stage.reduction.reducer == "sum" and stage.body[0].dtype == "float16"
    return is_plain and not keeps_order(stage) and not is_widened


def _draw_sides(draft, stage, placement):
    bounds = set(walk(*(end for axis in stage.reduce_axes for end in (axis.begin, axis.end))))
    spatial = [axis for axis in stage.axes if axis.var not in bounds and draft.chance(0.75)]
    reducing = stage.reduce_axes[-1:] if keeps_order(stage) else stage.reduce_axes
    reducing = [axis for axis in reducing if placement == "rfactor" or draft.chance(0.85)]
    if not spatial and not reducing:
        raise Unsuitable("the tile has no axis")
    symbolic_share, sides = draft.one_of(0, 0, 0, 0.5, 1), {}
    for axis in [*spatial, *reducing]:
        reduces, whole = axis in reducing, axis.end - axis.begin
        has_blocks = placement in (("rfactor",) if reduces else ("attached", "cache_write"))
        is_short = isinstance(whole, Const) and 0 < whole.value <= LONGEST_WHOLE_AXIS
        is_symbolic, length, block = draft.chance(symbolic_share), draft.one_of(*LENGTHS), None
        extent = Const(length)
        if has_blocks:
            block = length * draft.one_of(1, 1, 2, 3) + draft.one_of(0, 0, 0, 1)
        elif (is_short or is_symbolic) and draft.chance(0.4 if reduces else 0.15):
            length, extent = None, whole
        extent = Var(f"{axis.var.name}_length") if is_symbolic else extent
        sides[axis.var] = Side(axis, reduces, length, block, extent)
    return sides
