"""The pattern of an intrinsic, derived from the stage whose tiles it is to compute."""

from dataclasses import replace

from .draft import Dice
from .evaluator import Unsuitable
from .language import (
    Apply,
    Axis,
    Choice,
    Const,
    Load,
    Stage,
    Tensor,
    Var,
    walk,
    with_children,
)
from .tiles import keeps_order

COMMUTATIVE = ("+", "*", "min", "max", "==", "!=", "&", "|")
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def conjuncts(test):
    if isinstance(test, Apply) and test.operator in ("all", "&"):
        return [part for operand in test.operands for part in conjuncts(operand)]
    return [test]


class Pattern(Dice):
    """`stage` is the formula of one tile, over `inputs` and the `variables` that a match binds."""

    def __init__(self, rng, tiling):
        super().__init__(rng)
        self._tiling, own = tiling, tiling.stage
        self._loads = [node for node in walk(*own.expressions) if isinstance(node, Load)]
        self._axes = [*own.axes, *own.reduce_axes]
        self._stand_ins, self._regions = {}, {}
        self._is_certain = not any(isinstance(node, Choice) for node in walk(*own.expressions))
        self._is_certain &= not (own.reduction and own.reduction.where)
        self.inputs, self.tables, self.doubts = [], [], []
        self.variables = [x.extent for x in tiling.sides.values() if isinstance(x.extent, Var)]
        self.cut_by = None  # A `where` of the stage that the pattern leaves out.

        sides = self.shuffled(tiling.sides.values()) if self.chance(0.3) else tiling.sides.values()
        axes = [Axis(side.axis.var, side.extent) for side in sides if not side.reduces]
        steps = [Axis(side.axis.var, side.extent) for side in sides if side.reduces]
        if not axes or self.chance(0.1):
            axes.insert(0, Axis(Var("unit"), Const(1)))
        body = tuple(map(self._value, own.body))
        fold = own.reduction and self._reduction(steps or [Axis(Var("once"), Const(1))])
        names = ["tile"] if len(body) == 1 else [f"tile_v{at}" for at in range(len(body))]
        shape = tuple(axis.end for axis in axes)
        tensors = tuple(Tensor(n, shape, x.dtype) for n, x in zip(names, body, strict=True))
        self.stage = Stage("tile", tensors, tuple(axes), body, fold)

    def _reduction(self, axes):
        tiling, own = self._tiling, self._tiling.stage.reduction
        where, init, is_factored = own.where, own.init, tiling.placement == "rfactor"
        if where and all(map(self._only_cuts, conjuncts(where))) and self.chance(0.6):
            self.cut_by, where = where, None
        if where and is_factored:
            raise Unsuitable("rfactor adds its own guard to the where")
        init = None if is_factored or self.chance(0.4) else init
        where, init = (part and self._value(part) for part in (where, init))
        has_ties = keeps_order(tiling.stage)
        return replace(own, axes=tuple(axes), where=where, init=init, has_ties=has_ties)

    def _only_cuts(self, test):
        if not self._tiling.varies(test):
            return True
        is_order = isinstance(test, Apply) and test.operator in MIRRORED
        is_plain = not any(isinstance(node, Load) for node in walk(test))
        return is_order and is_plain and None not in map(self._tiling.affine, test.operands)

    def _stand_in(self, expr):
        if expr not in self._stand_ins:
            self._stand_ins[expr] = Var(f"free{len(self._stand_ins)}", expr.dtype)
            self.variables.append(self._stand_ins[expr])
        return self._stand_ins[expr]

    def _value(self, expr):
        tiling = self._tiling
        if any(x.var == expr and x.end - x.begin in (Const(0), Const(1)) for x in self._axes):
            self.doubts.append("a test of an axis of one step is settled before the match")
        match expr:
            case Var() if expr in tiling.sides:
                return expr + self._stand_in(expr)
            case Var():
                return self._stand_in(expr)
            case Load() if not tiling.varies(expr) and self._is_certain and self.chance(0.5):
                return self._stand_in(expr)
            case Load():
                return self._load(expr)
            case Apply("%" | "//" | "*") if not any(isinstance(x, Load) for x in walk(expr)):
                self.doubts.append("a free variable is matched through a product or a division")
        expr = with_children(expr, self._value)
        match expr:
            case Apply(name, operands) if name in (*COMMUTATIVE, *MIRRORED) and self.chance(0.3):
                return Apply(MIRRORED.get(name, name), operands[::-1], expr.dtype)
        return expr

    # Regions

    def _family(self, load):
        """What is the same for all the loads that can share one region."""
        forms = map(self._tiling.affine, load.indices)
        return load.tensor, *(
            index if form is None else frozenset(x for x in form.items() if x[0] is not None)
            for index, form in zip(load.indices, forms, strict=True)
        )

    def _load(self, load):
        if load not in self._regions:
            self._add_region([x for x in self._loads if self._family(x) == self._family(load)])
        return self._regions[load]

    def _add_region(self, loads):
        """One placeholder that just holds what `loads` read in a tile."""
        source = loads[0].tensor
        dimensions = [
            self._dimension([load.indices[at] for load in loads], size)
            for at, size in enumerate(source.shape)
        ]
        used = [x for _, indices in dimensions for x in set(walk(indices[0]))]
        long = {var for var, side in self._tiling.sides.items() if side.is_long}
        moving = [x for x in dimensions if long.intersection(walk(x[1][0]))]
        is_plain = all(used.count(var) < 2 for var in self._tiling.sides)
        # Only a dimension with an axis of its own shows where it lies.
        if not is_plain:
            self.doubts.append("one axis moves two dimensions of a region")
        is_plain &= all(x in moving or x[0] == Const(1) for x in dimensions)
        if is_plain and self.chance(0.7):
            dimensions = self.shuffled(moving) if self.chance(0.25) else moving
        dimensions = dimensions or [(Const(1), [Const(0) for _ in loads])]
        tensor = Tensor(f"w{len(self.inputs)}", tuple(x[0] for x in dimensions), source.dtype)
        self.inputs.append(tensor)
        if any(self._tiling.affine(index) is None for index in loads[0].indices):
            self.tables.append(tensor)
        for at, load in enumerate(loads):
            self._regions[load] = Load(tensor, tuple(indices[at] for _, indices in dimensions))

    def _dimension(self, indices, size):
        """A region's size, and the place in it of indices that differ by constants."""
        sides, forms = self._tiling.sides, list(map(self._tiling.affine, indices))
        if forms[0] is None:
            if not isinstance(indices[0], Load):
                raise Unsuitable("the index is neither affine nor a gather")
            is_fixed = isinstance(size, Const) and self.chance(0.5)
            whole = size if is_fixed else self._stand_in(size)
            return whole, [self._load(index) for index in indices]
        shifts = [form.get(None, 0) for form in forms]
        factors = {var: factor for var, factor in forms[0].items() if var in sides}
        if len(factors) == 1 and len(set(shifts)) == 1 and self.chance(0.5):
            factors = dict.fromkeys(factors, 1)  # The view takes on the stride.
        place, extent = Const(0), Const(max(shifts) - min(shifts) + 1)
        for var, factor in factors.items():
            last = sides[var].extent - 1
            if factor < 0 and not isinstance(last, Const):
                raise Unsuitable("the formula would depend on the length")
            step = (var if factor > 0 else last - var) * abs(factor)
            place = step if place == Const(0) else place + step
            is_first = extent == Const(1) and abs(factor) == 1
            extent = sides[var].extent if is_first else last * abs(factor) + extent
        return extent, [place + (shift - min(shifts)) for shift in shifts]
