"""Random float64 formulas to differentiate, as source text.

They are drawn from the output back: a read chooses its indices, and then asks for a tensor of the
shape that they need. So every read is in bounds at all values of the sizes `n` and `m`.
"""

from typing import NamedTuple

UNARY = [
    "te.sin({})",
    "te.tanh({})",
    "te.sigmoid({})",
    "te.abs({})",
    "te.atan({})",
    "-({})",
    "te.max({}, 0.21)",
    "te.exp(te.cos({}))",
    "te.if_then_else({0} > 0.31, te.log({0}), 0.5)",
    "te.if_then_else({0} < 0.31, {0}, te.sqrt({0}))",
]
BINARY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} * {})",
    "({} / (2 + te.sin({})))",
    "te.max({}, {})",
    "te.min({}, {})",
    "te.if_then_else({0} > 0.11, {1}, {0})",
]
# `mixing` multiplies dual numbers, and `largest` keeps the value at a maximum.
REDUCERS = ["te.sum"] * 6 + ["te.max", "te.max", "te.min", "product", "mixing", "largest"]


class Axis(NamedTuple):
    """It is at least 0, and below `limit`."""

    name: str
    limit: str


def value_of(size, n, m):
    return eval(size, {"n": n, "m": m})


class Formula:
    """`lines` declare `output`. The sizes are source text too."""

    def __init__(self, rng):
        self.rng, self.lines, self._made, self._count = rng, [], {}, 0
        self._stages = rng.choice([1, 1, 2, 2, 3])
        self.output = self._tensor(self._shape(), is_stage=True)

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _declare(self, prefix, source):
        self.lines.append(f"{(name := self._name(prefix))} = {source.replace('NAME', repr(name))}")
        return name

    def _size(self):
        return self.rng.choice(["n", "n", "n", "m", "m", "3", "2", "1", "(n + 1)"])

    def _shape(self):
        return [self._size() for _ in range(self.rng.choice([0, 1, 1, 1, 1, 2, 2, 2]))]

    def _axes(self, shape):
        return [Axis(self._name("i"), size) for size in shape]

    def _tensor(self, shape, is_stage=False):
        rng, same = self.rng, self._made.setdefault(tuple(shape), [])
        if same and rng.random() < 0.6:
            return rng.choice(same)
        if is_stage or (self._stages and rng.random() < 0.6):
            self._stages -= 1
            kinds = [self._map] * 2 + [self._reduction] * 4
            kinds += [self._scan, self._scatter] * bool(shape)
            name = rng.choice(kinds)(shape)
        else:
            name = self._declare("x", f"given.floats([{', '.join(shape)}], NAME)")
        same.append(name)
        return name

    def _picks(self, axes, size):
        shape, names = (", ".join(each) for each in ([e.limit for e in axes], _names(axes)))
        return self._declare("at", f"given.indices([{shape}], {size}, NAME)") + f"({names})"

    def _affine(self, axes):
        """A sum of strided and reversed axes, and a size that holds it."""
        rng, terms, spans, slack = self.rng, [], [], -1
        for name, limit in rng.sample(axes, min(len(axes), rng.choice([1, 2, 2]))):
            step = rng.choice([1, 1, 1, 2, 2, 3])
            position = f"({limit} - 1 - {name})" if rng.random() < 0.2 else name
            terms.append(position if step == 1 else f"{position} * {step}")
            spans.append(f"{limit} * {step}")
            slack += step
        offset = rng.choice([0, 0, 0, 1, 2])
        size = " + ".join([*spans, str(offset)])
        slack = min(slack, value_of(size, 0, 0))
        return f"({' + '.join([*terms, str(offset)])})", f"({size} - {slack})"

    def _index(self, axes):
        """An index, the size of its dimension, and what must hold for it to be in bounds."""
        rng = self.rng
        if not axes or rng.random() < 0.04:
            return str(rng.randrange(2)), "2", []
        (name, limit), (index, size) = rng.choice(axes), self._affine(axes)
        by, shift = rng.choice([2, 3, 4]), rng.choice([1, 1, 2])
        other = rng.choice(["(n + 1)", "(m + 1)", "4"])
        match rng.choice(
            ["plain"] * 8 + ["affine"] * 4 + ["//", "%", "clamp", "pad", "data", "rare"]
        ):
            case "plain":
                return name, limit, []
            case "affine":
                return index, size, []
            case "//":
                return f"{index} // {by}", f"({size} // {by} + 1)", []
            case "%":
                return f"({index} - {shift}) % {other}", other, []
            case "clamp":
                return f"te.min(te.max({index} - {shift}, 0), {other} - 1)", other, []
            case "pad":
                moved = f"{index} - {shift}"
                return moved, limit, [f"{moved} >= 0", f"{moved} < {limit}"]
            case "data":
                return (
                    self._picks(rng.sample(axes, rng.randint(1, min(2, len(axes)))), other),
                    other,
                    [],
                )
        second = rng.choice(axes)
        if rng.random() < 0.2:
            return f"{self._picks([second], 2)} + {name}", f"({limit} + 1)", []
        return rng.choice(
            [
                (f"{name} * {second.limit} + {second.name}", f"({limit} * {second.limit})", []),
                (f"{name} * {second.name}", f"({limit} * {second.limit})", []),
                (f"te.abs({name} - {shift})", f"({limit} + {shift})", []),
                (f"te.if_then_else({name} < {shift}, {name}, {name} - 1)", limit, []),
            ]
        )

    def _read(self, axes):
        rank = self.rng.choice([1, 1, 2, 2] if axes else [0, 1])
        parts = [self._index(axes) for _ in range(rank)]
        tensor, tests = self._tensor([e[1] for e in parts]), [t for e in parts for t in e[2]]
        load = f"{tensor}({', '.join(each[0] for each in parts)})"
        return f"te.if_then_else(te.all({', '.join(tests)}), {load}, 0.0)" if tests else load

    def _test(self, axes):
        rng = self.rng
        if not axes or rng.random() < 0.2:
            return f"{self._read(axes)} > 0.13"
        a, b = (rng.choice(axes).name for _ in "ab")
        return rng.choice([f"{a} <= {b}", f"({a} + {b}) % 3 > 0", f"{a} >= 2", f"{a}.equal({b})"])

    def _value(self, axes, depth=2):
        rng = self.rng
        kind = rng.choice(["read"] * 3 + ["unary", "binary", "binary", "binary", "select"])
        if not depth or kind == "read":
            return self._read(axes)
        first = self._value(axes, depth - 1)
        if kind == "unary":
            return rng.choice(UNARY).format(first)
        if kind == "select":
            return f"te.if_then_else({self._test(axes)}, {first}, {self._read(axes)})"
        return rng.choice(BINARY).format(first, self._value(axes, 0))

    def _compute(self, axes, body, before=()):
        function, shape = self._name("element"), ", ".join(each.limit for each in axes)
        self.lines.append(f"def {function}({', '.join(_names(axes))}):")
        self.lines += [f"    {each}" for each in [*before, f"return {body}"]]
        return self._declare("t", f"te.compute([{shape}], {function}, NAME)")

    def _map(self, shape):
        return self._compute(axes := self._axes(shape), self._value(axes))

    def _range(self, axes):
        """The bounds of a reduction, and a limit of them."""
        rng, size = self.rng, self._size()
        kind = rng.choice(["box"] * 6 + ["offset", "lower", "upper", "band", "data", "data"])
        if kind == "box" or not axes:
            return f"0, {size}", size
        name, limit = rng.choice(axes)
        if kind == "data":
            starts = self._declare("starts", f"given.starts({limit}, {size}, NAME)")
            return f"{starts}[{name}], {starts}[{name} + 1]", size
        return {
            "offset": (f"1, {size} + 1", f"({size} + 1)"),
            "lower": (f"0, {name} + {rng.randrange(2)}", limit),
            "upper": (f"{name}, {limit}", limit),
            "band": (f"te.max({name} - 1, 0), te.min({name} + 2, {limit})", limit),
        }[kind]

    def _reduction(self, shape):
        rng, axes, running, before = self.rng, self._axes(shape), [], []
        reducer = rng.choice(REDUCERS)
        for _ in range(rng.choice([1, 1, 1, 2])):
            bounds, limit = self._range(axes)
            running.append(Axis(name := self._name("k"), limit))
            before.append(f"{name} = te.reduce_axis(({bounds}), {name!r})")
        every, options = axes + running, f"axis=[{', '.join(_names(running))}]"
        if rng.random() < 0.15:
            options += f", where={self._test(every)}"
        if reducer in ("mixing", "largest"):
            terms = f"(te.sin({self._read(every)}), {self._read(every)})"
            return self._compute(axes, f"paired({reducer}({terms}, {options}))", before)
        if rng.random() < 0.15:
            options += f", init={self._read(axes)}"
        body = f"{reducer}({self._value(every)}, {options})"
        return self._compute(axes, _finite(reducer, body), before)

    def _scatter(self, shape):
        rng, axes = self.rng, self._axes(shape[1:])
        points = self._axes([self._size() for _ in range(rng.choice([1, 1, 2]))])
        size, reducer = (
            f"{shape[0]} + 1",
            rng.choice(["te.sum"] * 3 + ["te.max", "te.min", "product"]),
        )
        index = ", ".join([self._picks(points, size), *_names(axes)])
        every = points + axes
        element = f"lambda {', '.join(_names(every))}: ([{index}], {self._value(every, 1)})"
        shapes = f"[{', '.join([size, *shape[1:]])}], [{', '.join(e.limit for e in every)}]"
        made = self._declare("t", f"te.scatter({shapes}, {element}, {reducer}, NAME)")
        axes = self._axes(shape)
        return self._compute(axes, _finite(reducer, f"{made}({', '.join(_names(axes))})"))

    def _scan(self, shape):
        rng, lag = self.rng, self.rng.choice([1, 1, 2])
        whole = [f"({shape[0]} + {lag})", *shape[1:]]
        declaration = f"te.placeholder([{', '.join(whole)}], 'float64', NAME)"
        states = [self._declare("state", declaration) for _ in range(rng.choice([1, 1, 2]))]
        starts, steps = [], []
        for _ in states:
            axes = self._axes([str(lag), *shape[1:]])
            starts.append(self._compute(axes, self._value(axes, 0)))
            time, *rest = axes = self._axes(whole)
            places = [rng.choice([e.name, e.name, f"{e.limit} - 1 - {e.name}"]) for e in rest]
            source, back, before = rng.choice(states), f"{time.name} - {rng.randint(1, lag)}", []
            earlier = f"{source}({', '.join([back, *places])})"
            if rest and rng.random() < 0.4:
                before = [f"k = te.reduce_axis((0, {rest[0].limit}), 'k')"]
                term = f"{source}({', '.join([back, 'k', *places[1:]])})"
                term += f" * {self._read([*rest, Axis('k', rest[0].limit)])}"
                inner = self._compute(
                    axes, f"{rng.choice(['te.sum', 'te.max'])}({term}, axis=k)", before
                )
                earlier = f"{inner}({', '.join(_names(axes))})"
            body = rng.choice(BINARY).format(f"te.sin({earlier})", self._value(axes, 0))
            steps.append(self._compute(axes, body))
        lists = ", ".join(f"[{', '.join(each)}]" for each in (starts, steps, states))
        scan = self._declare("t", f"te.scan({lists}, name=NAME)")
        scan += f"[{rng.randrange(2)}]" * (len(states) > 1)
        time, *rest = axes = self._axes(shape)
        return self._compute(axes, f"{scan}({', '.join([f'{time.name} + {lag}', *_names(rest)])})")


def _names(axes):
    return [each.name for each in axes]


def _finite(reducer, body):
    """An empty maximum or minimum is infinite."""
    limit = {"te.max": -3.3, "te.min": 3.3}.get(reducer)
    return body if limit is None else f"{reducer}({body}, {limit})"
