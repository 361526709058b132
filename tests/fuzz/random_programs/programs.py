"""Random programs. Each kind of stage is a function that adds itself to a draft."""

from dataclasses import replace

import numpy as np

from .draft import LARGE_SIZES, MEDIUM_SIZES, SMALL_SIZES, Draft
from .evaluator import Unsuitable
from .language import (
    Axis,
    Const,
    Load,
    Program,
    Reduction,
    Var,
    apply,
    cast,
    loaded_tensors,
    walk,
)

NOT_SCALAR = (1, 1, 2, 2, 2, 2, 3)
REDUCE_NAMES = "kpq"


def variables(axes):
    return [axis.var for axis in axes]


def replaced(items, position, *new):
    return [*items[:position], *new, *items[position + 1 :]]


def numeric(value):
    return cast(value, "int32") if value.dtype == "bool" else value


def source_and_dimension(draft):
    source = draft.source(NOT_SCALAR)
    return source, draft.rng.randrange(len(source.shape))


def elementwise(draft):
    """With transposes, broadcasts and, now and then, several outputs."""
    source = draft.source()
    order = list(range(len(source.shape)))
    if draft.chance(0.3):
        order = draft.shuffled(order)
    if len(order) < 3 and draft.chance(0.2 if len(order) == 2 else 0.5):
        order.insert(draft.rng.randint(0, len(order)), None)
    axes = draft.axes([draft.size() if at is None else source.shape[at] for at in order])
    load = Load(source, tuple(axes[order.index(at)].var for at in range(len(source.shape))))
    body = [draft.embellish(load, axes, (1, 1, 2, 3)) for _ in range(draft.one_of(1, 1, 1, 1, 2))]
    draft.add_stage("map", axes, *body)


def diamond(draft):
    """Joins a tensor with one it was made from, as softmax does, or with any other."""
    source = draft.source()
    makers = [stage for stage in draft.stages if source in stage.tensors]
    parents = [t for stage in makers for t in loaded_tensors(*stage.body) if t in draft.readable]
    computed = [tensor for tensor in parents if tensor not in draft.inputs]
    if not computed and draft.chance(0.8):
        raise Unsuitable("there is nothing computed to join")
    other = draft.rng.choice(computed if computed and draft.chance(0.9) else draft.readable)
    axes = draft.axes(max(source.shape, other.shape, key=len))
    value = draft.combine(draft.read_along(source, axes), draft.read_along(other, axes), axes)
    draft.add_stage("join", axes, value)


def generated(draft):
    """Made from its own indices, with perhaps no input at all."""
    axes = draft.axes(draft.shape(NOT_SCALAR))
    value = axes[0].var * 3 - axes[-1].var % 5
    draft.add_stage("ramp", axes, draft.embellish(cast(value, draft.dtype()), axes))


def stencil(draft):
    source = draft.source(NOT_SCALAR)
    moving = draft.some_of(range(len(source.shape)))
    reach = [draft.one_of(1, 2, 2, 4) if at in moving else 0 for at in range(len(source.shape))]
    is_valid, edge = draft.chance(0.45), draft.edge()
    pairs = list(zip(source.shape, reach, strict=True))
    axes = draft.axes([draft.shortened(size, r) if is_valid and r else size for size, r in pairs])
    taps = [[0] * len(reach), reach]
    taps += [[draft.rng.randint(0, r) for r in reach] for _ in range(draft.one_of(0, 1, 1, 2))]
    value = None
    for tap in draft.shuffled(taps):
        offsets = [t if is_valid else t - (r + 1) // 2 for t, r in zip(tap, reach, strict=True)]
        indices = [axis.var + offset for axis, offset in zip(axes, offsets, strict=True)]
        term = numeric(draft.read(source, indices, axes, edge))
        value = term if value is None else apply(draft.one_of("+", "+", "-"), value, term)
    draft.add_stage("stencil", axes, value)


def resample(draft):
    source = draft.source(NOT_SCALAR)
    shape, indices = [], []
    for size, name in zip(source.shape, "ijl", strict=False):
        at, step, shift = Var(name), draft.one_of(2, 2, 3, 4), draft.one_of(1, 2, 3)
        extent, index = draft.one_of(
            (size, at),
            (size, size - 1 - at),
            ((size + (step - 1)) // step, at * step),
            (size // step, at * step + 1),
            (size * step, at // step),
            (size, (at - shift) // step),
            (size + shift, at % size),
            (size, (at * step - shift) % size),
            (size, at % step),
            (size + 2 * shift, at - shift),
            (draft.shortened(size, 2 * shift), at + shift),
        )
        shape.append(extent)
        indices.append(index)
    axes = draft.axes(shape)
    if len(axes) > 1 and draft.chance(0.15):
        indices[-1] = draft.one_of(
            indices[-1] + axes[0].var, indices[-1] - axes[0].var, axes[0].var
        )
    draft.add_stage("sample", axes, draft.embellish(draft.read(source, indices, axes), axes))


def reshape(draft):
    source, at = source_and_dimension(draft)
    shape = list(source.shape)
    if at + 1 < len(shape):
        rows, columns = shape[at : at + 2]
        if draft.chance(0.7):
            axes = draft.axes([*shape[:at], rows * columns, *shape[at + 2 :]])
            flat = axes[at].var
            indices = replaced(variables(axes), at, flat // columns, flat % columns)
        else:
            axes = draft.axes([*shape[:at], columns, rows, *shape[at + 2 :]])
            indices = variables(axes)
            flat = indices[at] * rows + indices[at + 1]
            indices[at : at + 2] = flat // columns, flat % columns
    else:
        width = draft.one_of(2, 3, 4, 8, 16)
        rows = (shape[at] + draft.one_of(0, width - 1)) // width
        axes = draft.axes([*shape[:at], rows, Const(width)])
        indices = [*variables(axes[:at]), axes[at].var * width + axes[at + 1].var]
    draft.add_stage("reshape", axes, draft.embellish(draft.read(source, indices, axes), axes))


def concatenate(draft):
    source, at = source_and_dimension(draft)
    others = replaced(source.shape, at)
    matching = [
        tensor
        for tensor in draft.readable
        if len(tensor.shape) == len(source.shape) and replaced(tensor.shape, at) == others
    ]
    if draft.chance(0.5):
        matching = [draft.input(replaced(source.shape, at, draft.size()), source.dtype)]
    first, second = draft.shuffled([source, draft.rng.choice(matching)])
    seam = first.shape[at]
    axes = draft.axes(replaced(source.shape, at, seam + second.shape[at]))
    indices = variables(axes)
    head = Load(first, tuple(indices))
    tail = Load(second, tuple(replaced(indices, at, indices[at] - seam)))
    draft.add_stage("concat", axes, draft.choice(apply("<", indices[at], seam), head, tail))


def index_input(draft, shape, size, is_wild):
    """Indices into a dimension of `size`. Wild ones miss it by a little or by gigabytes."""
    dtype = draft.weighted({"int32": 8, "int64": 2, "uint8": 0 if is_wild else 1})
    far = 2**32 if dtype == "int64" else 2_000_000_000

    def fill(call, concrete):
        limit = draft.values_of(size)[call]
        slots = draft.numbers.integers(0, max(limit, 1), concrete)
        misses = draft.numbers.choice([-1, limit, far, -far, 1_000_000], concrete)
        return np.where(draft.numbers.random(concrete) < 0.3 * is_wild, misses, slots)

    return draft.input_of("slots", shape, dtype, fill)


def gather(draft):
    source, at = source_and_dimension(draft)
    size = source.shape[at]
    extents = [draft.size(draft.one_of(MEDIUM_SIZES, LARGE_SIZES))]
    if len(source.shape) == 1 and draft.chance(0.4):
        extents.insert(0, draft.size(SMALL_SIZES))
    axes = draft.axes(replaced(source.shape, at, *extents))
    picking = axes if draft.chance(0.2) else axes[at : at + len(extents)]
    slots = index_input(draft, [axis.end for axis in picking], size, is_wild=draft.chance(0.5))
    if draft.chance(0.4):
        inner = draft.axes(slots.shape)
        slot = Load(slots, tuple(variables(inner)))
        value = draft.one_of(slot, size - 1 - slot, slot + 1, (slot + inner[-1].var) % size)
        slots = draft.add_stage("picks", inner, value, readable=False)
    indices = variables(axes)
    indices[at : at + len(extents)] = [Load(slots, tuple(variables(picking)))]
    draft.add_stage("gather", axes, draft.embellish(draft.read(source, indices, axes), axes))


def add_reduction(draft, kind, axes, reduce_axes, term, reducers=("sum",), tests=()):
    reducer = draft.rng.choice(reducers)
    term = numeric(term) if reducer == "sum" else term
    tests, init = list(tests), None
    # A condition on the term would load it, ahead of the checks that keep it in bounds.
    if not tests and draft.chance(0.2):
        tests.append(draft.condition([*axes, *reduce_axes], term))
    if draft.chance(0.2):
        init = cast(draft.operand(axes, term.dtype), term.dtype)
    where = draft.conjunction(tests) if tests else None
    reduction = Reduction(reducer, tuple(reduce_axes), where, init)
    draft.add_stage(kind, axes, term, reduction=reduction)


ANY_REDUCER = ("sum", "sum", "sum", "max", "min")


def split_dimensions(draft, source, reduced):
    """Spatial axes, reduce axes over the dimensions `reduced`, and the load that uses them all."""
    kept = [at for at in range(len(source.shape)) if at not in reduced]
    if not kept and draft.chance(0.6):
        raise Unsuitable("scalars would end too many pipelines")
    axes = draft.axes([source.shape[at] for at in kept])
    reduce_axes = draft.axes([source.shape[at] for at in reduced], REDUCE_NAMES)
    by_dimension = sorted(zip([*kept, *reduced], [*axes, *reduce_axes], strict=True))
    return axes, reduce_axes, Load(source, tuple(axis.var for _, axis in by_dimension))


def reduction(draft):
    source, at = source_and_dimension(draft)
    reduced = [at] if draft.chance(0.6) else draft.shuffled(draft.some_of(range(len(source.shape))))
    axes, reduce_axes, load = split_dimensions(draft, source, reduced)
    for position, axis in enumerate(reduce_axes):
        if draft.chance(0.25):
            begin = draft.one_of(1, 2, 3)
            if isinstance(axis.end, Const):
                begin = min(begin, axis.end.value)
            reduce_axes[position] = replace(axis, begin=Const(begin))
    term = draft.embellish(load, axes + reduce_axes)
    add_reduction(draft, "fold", axes, reduce_axes, term, ANY_REDUCER)


def matmul(draft):
    left = draft.source((1, 2, 2, 2, 2, 2, 3))
    *leading, depth = left.shape
    matching = [t for t in draft.readable if len(t.shape) == 2 and depth in t.shape]
    if matching and draft.chance(0.3):
        right = draft.rng.choice(matching)
    else:
        shape = [depth, draft.size(draft.one_of(MEDIUM_SIZES, LARGE_SIZES))]
        right = draft.input(shape[:: draft.one_of(1, 1, -1)], left.dtype)
    direction = 1 if right.shape[0] == depth else -1
    axes, k = draft.axes([*leading, right.shape[::direction][1]]), Axis(Var("k"), depth)
    a = numeric(Load(left, (*variables(axes[:-1]), k.var)))
    b = cast(Load(right, (k.var, axes[-1].var)[::direction]), a.dtype)
    add_reduction(draft, "matmul", axes, [k], apply("*", a, b))


def convolution(draft):
    """Also pooling, which has no weights."""
    source = draft.source(NOT_SCALAR)
    moving = draft.some_of(range(len(source.shape)))[-2:]
    shape, indices = list(source.shape), variables(draft.axes(source.shape))
    windows, is_padded = [], draft.chance(0.5)
    for at, name in zip(moving, REDUCE_NAMES, strict=False):
        width, stride = draft.one_of(2, 3, 3, 5), draft.one_of(1, 1, 1, 2)
        begin = -(width // 2) if is_padded and draft.chance(0.5) else 0
        windows.append(Axis(Var(name), Const(begin + width), Const(begin)))
        starts = shape[at] if is_padded else draft.shortened(shape[at], width - 1)
        shape[at] = (starts + (stride - 1)) // stride
        indices[at] = indices[at] * stride + Var(name) - (begin + width // 2 if is_padded else 0)
    axes, tests = draft.axes(shape), ()
    if draft.chance(0.3):
        term = Load(source, tuple(indices))
        tests = draft.bounds_tests(source, indices, axes + windows)
    else:
        term = draft.read(source, indices, axes + windows)
    if draft.chance(0.3):
        add_reduction(draft, "pool", axes, windows, term, ANY_REDUCER, tests)
        return
    term = numeric(term)
    weights = draft.input([axis.end - axis.begin for axis in windows], term.dtype)
    weight = Load(weights, tuple(axis.var - axis.begin for axis in windows))
    add_reduction(draft, "conv", axes, windows, apply("*", term, weight), tests=tests)


def running(draft):
    """A reduction whose bounds depend on the output index."""
    source, at = source_and_dimension(draft)
    axes, size = draft.axes(source.shape), source.shape[at]
    here = (axes[at] if draft.chance(0.75) else draft.rng.choice(axes)).var
    begin, end = draft.one_of(
        (Const(0), here + 1),
        (Const(0), here),
        (here, size),
        (here + 1, size),
        (here, here + 3),
        (here // 2, here + 1),
        (apply("max", here - 2, 0), apply("min", here + 3, size)),
    )
    reduce_axes = [Axis(Var("k"), end, begin)]
    if draft.chance(0.2):
        reduce_axes.insert(draft.one_of(0, 1), Axis(Var("p"), Const(draft.one_of(2, 3))))
    term = draft.read(source, replaced(variables(axes), at, Var("k")), axes + reduce_axes)
    term = draft.embellish(term, axes + reduce_axes)
    add_reduction(draft, "running", axes, reduce_axes, term, ANY_REDUCER)


def sparse_rows(draft):
    """CSR: segment reductions, and products with a vector or a matrix."""
    dense, rows = draft.source((1, 2, 2)), draft.size(draft.one_of(MEDIUM_SIZES, LARGE_SIZES))
    is_segmented = draft.chance(0.25)
    cuts = []
    for count, height in zip(draft.values_of(rows), draft.values_of(dense.shape[0]), strict=True):
        if is_segmented:
            cuts.append(np.sort(draft.numbers.integers(0, height + 1, count + 1)))
        else:
            lengths = draft.numbers.choice([0, 0, 0, 1, 1, 2, 3, 4, 5, 8, 19, 35], count)
            cuts.append(np.cumsum([0, *(lengths if height else lengths * 0)]))
    starts = draft.input_of("starts", [rows + 1], "int32", lambda call, _: cuts[call])
    if draft.chance(0.15):
        inner = draft.axes(starts.shape)
        value = apply("max", Load(starts, (inner[0].var,)), 0)
        starts = draft.add_stage("cuts", inner, value, readable=False)

    axes, k = draft.axes([rows, *dense.shape[1:]]), Var("k")
    start, end = Load(starts, (axes[0].var,)), Load(starts, (axes[0].var + 1,))
    axis, entry = draft.one_of((Axis(k, end - start), start + k), (Axis(k, end, start), k))
    if is_segmented:
        term = Load(dense, (entry, *variables(axes[1:])))
    else:
        entries = draft.size_of([int(row_cuts[-1]) for row_cuts in cuts])
        columns = index_input(draft, [entries], dense.shape[0], is_wild=draft.chance(0.1))
        indices = [Load(columns, (entry,)), *variables(axes[1:])]
        term = numeric(draft.read(dense, indices, [*axes, axis]))
        term = apply("*", Load(draft.input([entries], term.dtype), (entry,)), term)
    add_reduction(draft, "csr", axes, [axis], term, ("sum", *ANY_REDUCER))


def argmax(draft):
    source, at = source_and_dimension(draft)
    axes, (k,), load = split_dimensions(draft, source, [at])
    score = cast(load, "float32" if load.dtype == "float32" else "int32")
    reducer, has_ties = draft.one_of(("argmax", True), ("argmax", False), ("last_argmax", False))
    if reducer == "argmax" and not has_ties:
        score = cast(cast(score, "int32") % 16 * 8192 + k.var, score.dtype)
    where = draft.condition([*axes, k], load) if draft.chance(0.2) else None
    fold = Reduction(reducer, (k,), where, has_ties=has_ties)
    draft.add_stage("best", axes, k.var, score, reduction=fold)


def ordered(draft):
    """Reducers that are associative but do not commute."""
    source, at = source_and_dimension(draft)
    reduced = [at] if draft.chance(0.7) else draft.some_of(range(len(source.shape)))
    axes, reduce_axes, load = split_dimensions(draft, source, reduced)
    if draft.chance(0.4):
        add_reduction(draft, "last", axes, reduce_axes, numeric(load), ["last_nonzero"])
        return
    # Odd slopes never wrap to zero, so that every term counts.
    slope, offset = cast(load, "int32") * 2 + 1, cast(load, "int32") + reduce_axes[0].var
    fold = Reduction("compose_affine", tuple(reduce_axes))
    draft.add_stage("chain", axes, slope, offset, reduction=fold)


def oversized(draft):
    """A producer that would read out of bounds if more were computed than its consumer needs."""
    source, at = source_and_dimension(draft)
    axes = draft.axes(source.shape)
    value = numeric(Load(source, tuple(variables(axes))))
    declared = tuple(replaced(source.shape, at, source.shape[at] + draft.one_of(1, 3, 20)))
    value = apply("+", value, draft.constant(value.dtype))
    loose = draft.add_stage("loose", axes, value, oversize=declared, readable=False)
    if draft.chance(0.3):
        add_reduction(draft, "fold", *split_dimensions(draft, loose, [at]), ANY_REDUCER)
    else:
        draft.add_stage("map", axes, draft.embellish(Load(loose, tuple(variables(axes))), axes))


STAGE_KINDS = {
    elementwise: 12,
    diamond: 30,
    generated: 1,
    stencil: 11,
    resample: 8,
    reshape: 4,
    concatenate: 4,
    gather: 6,
    reduction: 10,
    matmul: 10,
    convolution: 7,
    running: 5,
    sparse_rows: 8,
    argmax: 4,
    ordered: 3,
    oversized: 2,
}
MOST_STAGES = 5


def draw_program(rng):
    draft = Draft(rng)
    wanted = draft.one_of(1, 2, 2, 3, 3, 3, 4, 4, 5)
    while len(draft.stages) < wanted:
        with draft.attempt():
            draft.weighted(STAGE_KINDS)(draft)
            if len(draft.stages) > MOST_STAGES:
                raise Unsuitable("too many stages")
    return finish(draft)


def finish(draft):
    """Choose the outputs and the arguments."""
    expressions = [expr for stage in draft.stages for expr in stage.expressions]
    loaded = loaded_tensors(*expressions)
    inputs = [tensor for tensor in draft.inputs if tensor in loaded]
    outputs, results = [], []
    for stage in draft.stages:
        is_last = not any(tensor in loaded for tensor in stage.tensors)
        if is_last or (not stage.oversize and draft.chance(0.15)):
            results += stage.tensors if draft.chance(0.7) else draft.some_of(stage.tensors)
            if is_last or draft.chance(0.3):
                outputs.append(stage)

    dimensions = [size for tensor in inputs + results for size in tensor.shape]
    mentioned = set(walk(*expressions, *dimensions))
    used = [var for var in draft.variables if var in mentioned]
    scalars = [var for var in used if var not in dimensions or draft.chance(0.1)]
    arguments = [*scalars, *inputs, *results]
    if draft.chance(0.2):
        arguments = draft.shuffled(arguments)
    return Program(used, inputs, draft.stages, outputs, arguments, draft.calls)
