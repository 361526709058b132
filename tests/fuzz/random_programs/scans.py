"""Random recurrences, with their answers worked out row by row."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .declaration import placeholder_text, stage_text
from .draft import MEDIUM_SIZES, SMALL_SIZES, Draft
from .evaluator import evaluate_size, evaluate_stage
from .language import Axis, Const, Load, Program, Reduction, Stage, Tensor, Var, apply
from .programs import variables

TIME = Var("t")


@dataclass(frozen=True)
class Scan:
    """Its program's stages are the inits, the cell, whose last are the updates, and a reader."""

    program: Program
    states: list[Tensor]
    inits: list[Stage]
    cell: list[Stage]
    results: list[Tensor]
    reader: Stage | None
    # Whether a column of a step needs other columns of the steps before.
    mixes_columns: bool

    @property
    def updates(self):
        return self.cell[-len(self.states) :]

    def statements(self):
        def names(items):
            return f"[{', '.join(item.name for item in items)}]"

        for var in self.program.variables:
            yield f'{var.name} = te.var("{var.name}")'
        yield from map(placeholder_text, [*self.program.inputs, *self.states])
        yield from map(stage_text, [*self.inits, *self.cell])
        scan = f"te.scan({names(self.inits)}, {names(self.updates)}, {names(self.states)})"
        yield f"{', '.join(each.name for each in self.results)} = {scan}"
        yield from [stage_text(self.reader)] if self.reader else []
        yield f"s = te.create_schedule({(self.reader or self.results[0]).name}.op)"


class ScanDraft(Draft):
    """All values are int32, which wraps alike in any order."""

    def __init__(self, rng):
        super().__init__(rng)
        self.lag, self.mixes, self.is_mixed = self.one_of(1, 1, 2, 3), self.chance(0.6), False
        lengths = [self.lag + self.one_of(0, 1, 2, 5, 6, 9) for _ in self.calls]
        sizes = self.one_of([], *[[(*MEDIUM_SIZES, 37, 70)]] * 4, [SMALL_SIZES, MEDIUM_SIZES])
        self.rows, self.columns = self.size_of(lengths), self.axes(list(map(self.size, sizes)))
        self.extents = [axis.end for axis in self.columns]
        self.data = self.input([self.rows, *self.extents], "int32")

    def tensor(self, name, rows=None):
        return Tensor(name, (rows or self.rows, *self.extents), "int32")

    def stage(self, name, value, rows=None, reduction=None):
        axes = (Axis(TIME, rows or self.rows), *self.columns)
        return Stage(name, (self.tensor(name, rows),), axes, (value,), reduction)

    def at(self, tensor, row, last=None):
        """A load from this column, or from the column `last`."""
        place = variables(self.columns)
        self.is_mixed |= last is not None
        return Load(tensor, (row, *place[:-1], *([last] if last else place[-1:])))

    def nearby(self, tensor, row):
        if not self.columns or not self.mixes or self.chance(0.5):
            return self.at(tensor, row)
        here, width = self.columns[-1].var, self.extents[-1]
        others = ((here + 1) % width, width - 1 - here, apply("max", here - 1, 0), here // 2)
        return self.at(tensor, row, self.one_of(*others))

    def step(self, name, reads):
        """A stage of the cell. `reads` are tensors, each with the row to read."""
        if self.columns and self.mixes and self.chance(0.3):
            k, width = Var("k"), self.extents[-1]
            value = Load(self.input([width, width], "int32"), (k, self.columns[-1].var))
            for tensor, row in reads:
                value = apply(self.one_of("*", "+"), value, self.at(tensor, row, k))
            fold = Reduction(self.one_of("sum", "sum", "max"), (Axis(k, width),))
            return self.stage(name, value, reduction=fold)
        value = self.one_of(self.at(self.data, TIME), self.at(self.data, TIME - 1), TIME)
        for tensor, row in reads:
            term = self.nearby(tensor, row) * self.one_of(1, 1, 3)
            value = apply(self.one_of("+", "+", "-", "max"), term, value)
        return self.stage(name, value)


def draw_scan(rng):
    draft = ScanDraft(rng)
    count = draft.one_of(1, 1, 2, 2, 3)
    states = [draft.tensor(f"state{at}") for at in range(count)]
    inits = [
        draft.stage(f"init{at}", draft.at(draft.data, TIME) + at, Const(draft.lag))
        for at in range(count)
    ]
    names = [f"cell{at}" for at in range(draft.one_of(0, 1, 1, 2, 3))]
    cell, unread = [], []
    for name in [*names, *(f"update{at}" for at in range(count))]:
        earlier = [stage.tensors[0] for stage in cell if draft.chance(0.15)]
        fresh = list(dict.fromkeys(earlier + (unread if name not in names else unread[-1:])))
        unread = [tensor for tensor in unread if tensor not in fresh]
        lagged = draft.some_of(states) if not fresh or draft.chance(0.5) else []
        reads = [(state, TIME - rng.randint(1, draft.lag)) for state in lagged]
        cell.append(draft.step(name, [*reads, *((tensor, TIME) for tensor in fresh)]))
        unread += cell[-1].tensors if name in names else ()
    results, reader = [draft.tensor(f"result{at}") for at in range(count)], None
    is_mixed, kept = draft.is_mixed, results
    if draft.chance(0.4):
        row = draft.one_of(TIME, TIME, draft.rows - 1 - TIME, TIME // 2)
        reader = draft.stage("reader", draft.nearby(results[-1], row) + 1)
        kept = [*reader.tensors, *(each for each in results if draft.chance(0.3))]
    stages = [*inits, *cell, *filter(None, [reader])]
    arguments = [*draft.inputs, *kept]
    program = Program(draft.variables, draft.inputs, stages, [], arguments, draft.calls)
    scan = Scan(program, states, inits, cell, results, reader, is_mixed)
    for values in draft.calls:
        _evaluate(scan, values)
    return scan


def _evaluate(scan, values):
    shape = [evaluate_size(size, values) for size in scan.states[0].shape]
    for each in (*scan.states, *scan.cell):
        values[each.name] = np.zeros(shape, "int32")
    for state, init, result in zip(scan.states, scan.inits, scan.results, strict=True):
        first = evaluate_stage(init, values)[init.name]
        values[result.name] = values[state.name]
        values[state.name][: len(first)] = first
    for row in range(len(first), shape[0]) if math.prod(shape) else ():
        for stage in scan.cell:
            one_row = replace(stage, axes=stage.axes[1:])
            values[stage.name][row] = evaluate_stage(one_row, values | {"t": row})[stage.name]
        for state, update in zip(scan.states, scan.updates, strict=True):
            values[state.name][row] = values[update.name][row]
    if scan.reader:
        values.update(evaluate_stage(scan.reader, values))
