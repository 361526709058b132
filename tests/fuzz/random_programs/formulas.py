"""The steps of a random `jit` function, and `draw_formula`."""

import re
import textwrap

from .formula_checks import VIEWS
from .formula_draft import TINY, FormulaDraft
from .formula_nests import binary, nest, unary

SLICES = [":", ":", "1:", ":-1", "::2", "::-1", "1:-1", "2:5", "-3:", "1::3", "-2::-2", ":7"]
EINSUMS = ["ij,jk->ik", "ij,kj->ik", "ji,jk->ik", "ij,ij->i", "ij,j->i", "i,j->ij", "i,i", "ij->j"]
EINSUMS += ["bij,bjk->bik", "bij,bkj->bik", "bij,jk->kbi", "ijk,jkl->il", "ijk->kij", "ij,jj->i"]
EINSUMS += ["ij,jk,kl->il", "ij,i,j", "bhqd,bhkd->bhqk", "ijk,ik->j", "ij,jk,k->ik"]


def elementwise(draft, x=None):
    x = x or draft.operand()
    if draft.chance(0.45):
        return draft.add(unary(draft, x, x.dtype))
    tail = x.shape[draft.one_of(0, 0, 0, 1, 2) :]
    shape = [draft.fixed(1) if draft.chance(0.15) else each for each in tail]
    other = draft.shaped(shape, x.dtype)
    if draft.chance(0.15):
        mask = f"{draft.shaped(x.shape, x.dtype)} {draft.one_of('>', '<=', '==')} {other}"
        mask = draft.input(shape, "bool") if draft.chance(0.3) else mask
        return draft.add(f"te.if_then_else({mask}, {x}, {other})")
    text = binary(draft, *[x, other][:: draft.one_of(1, -1)], x.dtype)
    return draft.add(unary(draft, text, x.dtype) if draft.chance(0.3) else text)


def conversion(draft):
    x = draft.operand()
    if draft.chance(0.4):
        return draft.add(draft.one_of("{} > 0", "te.sum({} < 1)").format(x))
    return draft.add(f'{x}.astype("{draft.any_dtype()}")')


def movement(draft):
    x = draft.operand(range(1, 5))
    if len(x.shape) > 1 and draft.chance(0.45):
        return draft.add(f"{x}.{draft.one_of('T', 'mT')}")
    parts = [
        draft.one_of("0", "-1") if min(size) and draft.chance(0.15) else draft.one_of(*SLICES)
        for size in x.shape
    ]
    if len(parts) < 4 and draft.chance(0.2):
        parts.insert(draft.rng.randrange(len(parts) + 1), "None")
    parts = ["...", parts[-1]] if draft.chance(0.15) else parts
    return draft.add(f"{x}[{', '.join(parts)}]")


def reduction(draft):
    x = draft.operand(range(1, 5))
    rank, keep = len(x.shape), draft.one_of("", ", keepdims=True")
    axis = draft.one_of(None, *range(-rank, rank), -1)
    name = draft.one_of("sum", "sum", "sum", "max", "min", "argmax", "argmin")
    if rank > 1 and not name.startswith("arg") and draft.chance(0.25):
        axis = tuple(draft.rng.sample(range(rank), 2))
    return draft.add(f"te.{name}({x}, axis={axis}{keep})")


def product(draft):
    a = draft.operand(range(1, 5))
    columns = [draft.size()] * draft.chance(0.85)
    batch = a.shape[:-2] * bool(columns and draft.chance(0.6))
    is_swapped = columns and draft.chance(0.3)
    b = draft.shaped([*batch, *[a.shape[-1], *columns][:: -1 if is_swapped else 1]], a.dtype)
    left = unary(draft, a, a.dtype) if draft.chance(0.25) else a
    right = f"{b}.mT" if is_swapped else b
    result = draft.add(f"{left} @ {unary(draft, right, b.dtype) if draft.chance(0.15) else right}")
    return elementwise(draft, result) if draft.chance(0.5) else result


def einsum(draft):
    subscripts = draft.one_of(*EINSUMS)
    first, *others = subscripts.partition("->")[0].split(",")
    operands = [x := draft.operand([len(first)])]
    sizes = dict(zip(first, x.shape, strict=True))
    for term in others:
        size = draft.size(TINY if len(others) > 1 else None)
        operands.append(draft.shaped([sizes.setdefault(each, size) for each in term], x.dtype))
    return draft.add(f'te.einsum("{subscripts}", {", ".join(map(str, operands))})')


def _sizes(x):
    return [f"{x}.shape[{at}]" for at in range(len(x.shape))]


def _inside(indices, sizes):
    pairs = zip(indices, sizes, strict=True)
    return f"te.all({', '.join(f'{index} >= 0, {index} < {size}' for index, size in pairs)})"


def stencils(draft):
    x = draft.operand([1, 2, 2, 3])
    axes, edge = "ijl"[: len(x.shape)], draft.one_of("valid", "valid", "clamp", "zero")
    for _ in range(draft.one_of(1, 2, 2, 3)):
        reach = [draft.one_of(0, 1, 2, 2) for _ in axes]
        sizes, taps = _sizes(x), []
        for number in range(draft.one_of(2, 3, 3, 5)):
            shifts = [(0, most, draft.rng.randint(0, most))[min(number, 2)] for most in reach]
            shifts = [each - (edge != "valid") for each in shifts]
            at = [f"{a} + {by}" if by else a for a, by in zip(axes, shifts, strict=True)]
            if edge == "clamp":
                at = [f"te.min(te.max({e}, 0), {n} - 1)" for e, n in zip(at, sizes, strict=True)]
            tap = f"{x}[{', '.join(at)}]"
            taps.append(
                f"te.if_then_else({_inside(at, sizes)}, {tap}, 0)" if edge == "zero" else tap
            )
        if edge == "valid":
            sizes = [f"{size} - {most}" for size, most in zip(sizes, reach, strict=True)]
        body = f"({draft.one_of(' + ', ' + ', ' - ').join(taps)})"
        x = draft.compute(sizes, axes, unary(draft, body, x.dtype) if draft.chance(0.4) else body)
    return x


def windows(draft):
    """A convolution or a pooling, with the channels first or last."""
    x = draft.operand([3, 4, 4])
    rank, is_last = len(x.shape) - 2, draft.chance(0.3)

    def laid_out(batch, channel, places):
        return [batch, *places, channel] if is_last else [batch, channel, *places]

    step, gap, pad = draft.one_of(1, 1, 2, 3), draft.one_of(1, 1, 1, 2), draft.one_of(0, 1, 1, 2)
    spans, places = [draft.one_of(1, 2, 3, 3) for _ in range(rank)], "hw"[:rank]
    batch, *rest = _sizes(x)
    channels, image = (rest[-1], rest[:-1]) if is_last else (rest[0], rest[1:])
    sizes = [
        f"({size} + {2 * pad - gap * (span - 1) - 1}) // {step} + 1"
        for size, span in zip(image, spans, strict=True)
    ]
    source, offset = x, ""
    if pad and draft.chance(0.6):
        at = [f"{each} - {pad}" for each in places]
        body = f"te.if_then_else({_inside(at, image)}, {x}[{', '.join(laid_out('b', 'c', at))}], 0)"
        padded = laid_out(batch, channels, [f"{size} + {2 * pad}" for size in image])
        source = draft.compute(padded, laid_out("b", "c", places), body)
    elif pad:
        offset = f" - {pad}"
    at = [f"{each} * {step} + r{each} * {gap}{offset}" for each in places]
    where = f", where={_inside(at, image)}" if offset else ""
    over = {f"r{each}": span for each, span in zip(places, spans, strict=True)}
    term, name = f"{source}[{', '.join(laid_out('b', 'c', at))}]", "sum"
    if draft.chance(0.55):
        shape = [draft.size(), x.shape[-1 if is_last else 1], *map(draft.fixed, spans)]
        weight = draft.input(shape, x.dtype)
        term = (
            f"{source}[{', '.join(laid_out('b', 'rc', at))}] * {weight}[c, rc, {', '.join(over)}]"
        )
        over, channels = {"rc": channels} | over, f"{weight}.shape[0]"
    elif draft.chance(0.4):
        weight = draft.input([x.shape[-1 if is_last else 1], *map(draft.fixed, spans)], x.dtype)
        term += f" * {weight}[c, {', '.join(over)}]"
    else:
        name = draft.one_of("sum", "max")
    declarations = [f"{axis} = te.reduce_axis((0, {size}))" for axis, size in over.items()]
    body = f"te.{name}({term}, axis=[{', '.join(over)}]{where})"
    shape, axes = laid_out(batch, channels, sizes), laid_out("b", "c", places)
    result = draft.compute(shape, axes, body, declarations)
    return elementwise(draft, result) if draft.chance(0.3) else result


def norm(draft, x=None):
    x = x or draft.operand(range(1, 5), floats=True)
    axis = -1 if draft.chance(0.7) else draft.rng.randrange(len(x.shape))
    over, count = f"axis={axis}, keepdims=True", f"{x}.shape[{axis}]"
    if draft.chance(0.5):
        shifted = draft.add(f"{x} - te.max({x}, {over})")
        if draft.chance(0.3):
            return draft.add(f"{shifted} - te.log(te.sum(te.exp({shifted}), {over}))")
        weights = draft.add(f"te.exp({shifted})")
        return draft.add(f"{weights} / te.sum({weights}, {over})")
    if draft.chance(0.5):
        x = draft.add(f"{x} - te.sum({x}, {over}) / {count}")
    scale = f"te.rsqrt(te.sum({x} * {x}, {over}) / {count} + {draft.scalar()})"
    return draft.add(f"{x} * {scale} * {draft.shaped(x.shape[-1:], x.dtype)}")


def attention(draft):
    query = draft.operand([2, 3], floats=True)
    keys = draft.shaped([*query.shape[:-2], draft.size(), query.shape[-1]], query.dtype)
    scores = draft.add(f"{query} @ {keys}.mT * {draft.scalar()}")
    if draft.chance(0.4):
        axes = "bij"[-len(scores.shape) :]
        low = 'float("-inf")' if draft.has_infinities else -9.0
        masked = f"te.if_then_else(j <= i, {scores}[{', '.join(axes)}], {low})"
        scores = draft.compute(_sizes(scores), axes, masked)
    return draft.add(f"{norm(draft, scores)} @ {draft.shaped(keys.shape, query.dtype)}")


def scatter(draft):
    """Some dimensions are kept, and the others give way to one or two that data picks."""
    x = draft.operand(range(1, 4))
    axes = "ijl"[: len(x.shape)]
    parts = [pair for pair in zip(axes, _sizes(x), strict=True) if draft.chance(0.4)]
    for _ in range(draft.one_of(1, 1, 1, 2)):
        count = draft.size(TINY)
        used = [at for at in range(len(axes)) if draft.chance(0.6)] or [0]
        dtype = draft.one_of("int32", "int32", "int64", "uint8", "int16")
        picks = draft.input([x.shape[at] for at in used], dtype, "indices", count)
        index = f"{picks}[{', '.join(axes[at] for at in used)}]"
        parts.insert(draft.rng.randint(0, len(parts)), (index, draft.size_text(count)))
    indices, shape = (", ".join(each) for each in zip(*parts, strict=True))
    value = f"{x}[{', '.join(axes)}]"
    value = unary(draft, value, x.dtype) if draft.chance(0.3) else value
    formula = f"lambda {', '.join(axes)}: (({indices},), {value})"
    reducer = draft.one_of("sum", "sum", "max", "min")
    return draft.add(f"te.scatter(({shape},), {x}.shape, {formula}, te.{reducer})")


STEPS = {elementwise: 16, conversion: 4, movement: 10, reduction: 11, product: 10, einsum: 7}
STEPS |= {nest: 24, stencils: 8, windows: 9, norm: 6, attention: 3, scatter: 6}


def draw_formula(rng):
    """The source of a function `f`, and for each call the source of its arguments."""
    draft, wanted = FormulaDraft(rng), rng.choice([1, 1, 2, 2, 3, 3, 4, 5])
    made = []
    while len(made) < wanted:
        # A few tries at each kind, or those that are often unsuitable would be rare.
        step, count = rng.choices(list(STEPS), list(STEPS.values()))[0], len(made)
        for _ in range(4):
            with draft.attempt():
                made += [step(draft)] if len(made) == count else []
        wanted -= len(made) == count and count > 0
    body = "\n".join(draft.lines)
    # The sizes of a tensor are no use of its elements.
    unused = [e for e in made if len(re.findall(rf"\b{e}\b(?!\.shape)", body)) == 1]
    results = [e for e in made if e in unused or draft.chance(0.12)] or made[-1:]
    body += f"\nreturn {', '.join(map(str, results))}"
    options = draft.one_of("", "", "", "(dynamic=True)")
    source = f"@treadle.jit{options}\ndef f({', '.join(draft.parameters)}):\n"
    outs = _draw_outs(draft, results)
    calls = [[*each, *outs] for each in zip(*draft.parameters.values(), strict=True)]
    return source + textwrap.indent(body, "    "), calls


def _draw_outs(draft, results):
    if draft.chance(0.45):
        return []
    outs, names = [], list(draft.parameters)
    for result in results:
        alike = [
            names.index(each.name)
            for each in draft.tensors
            if each.name in names and each[1:] == result[1:]
            if draft.views[each.name] != "broadcast" and names.index(each.name) not in outs
        ]
        is_update = alike and draft.chance(0.7)
        outs.append(draft.one_of(*alike if is_update else (None, *["compact"] * 4, *VIEWS)))
    return [f"out={outs}"]
