"""A random `te.compute`, with reductions nested in its expressions and in each other."""

from .draft import Dice
from .twin import is_float

SMOOTH = ["te.tanh({})", "te.sigmoid({})", "te.erf({})", "te.sin({})", "te.cos({})", "abs({})"]
SMOOTH += ["te.exp(-abs({}))", "te.exp({})", "te.log(abs({}) + 1)", "te.sqrt(abs({}) + 0.5)"]
SMOOTH += ["te.rsqrt({} ** 2 + 1)", "te.max({}, 0)", "({} ** 2)", "({} ** 3)", "(-{})"]
SMOOTH += ["((abs({}) + 1) ** -0.5)", "((abs({}) + 0.5) ** 1.3)", "((abs({}) + 1) ** -2)"]
EXACT = ["abs({})", "(-{})", "({} ** 2)", "({} // 3)", "({} % 5)", "({} + 1)", "({} & 6)"]
PAIRS = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "te.max({}, {})", "te.min({}, {})"]


def unary(draft, operand, dtype):
    if is_float(dtype) and draft.chance(0.25):
        return f"({operand} {draft.one_of('*', '*', '+', '/')} {draft.scalar()})"
    return draft.one_of(*(SMOOTH if is_float(dtype) else EXACT)).format(operand)


def binary(draft, a, b, dtype):
    return draft.one_of(*PAIRS, *["({} / (abs({}) + 1))"] * is_float(dtype)).format(a, b)


class Nest(Dice):
    """A scope maps each axis to a size that it stays below."""

    def __init__(self, draft, dtype):
        super().__init__(draft.rng)
        self.draft, self.dtype, self.declarations = draft, dtype, []

    def typed(self, text, dtype):
        is_alike = is_float(dtype) == is_float(self.dtype) and dtype != "bool"
        return text if is_alike else f'{text}.astype("{self.dtype}")'

    def load(self, scope):
        """It uses the innermost axis more often than not."""
        draft, last = self.draft, [*scope][-1:] * self.chance(0.8)
        fits = [
            each
            for each in draft.tensors
            if each.shape
            and set(each.shape) <= set(scope.values())
            and all(scope[axis] in each.shape for axis in last)
        ]
        if fits and self.chance(0.8):
            tensor = fits[-1] if self.chance(0.4) else self.one_of(*fits)
        else:
            axes = {*last, *self.rng.sample([*scope], min(len(scope), self.one_of(1, 2)))}
            order = [each for each in scope if each in axes][:: self.one_of(1, 1, -1)]
            tensor = draft.input([scope[each] for each in order] or [draft.fixed(1)], self.dtype)
            if not order:
                return f"{tensor}[0]"
        indices = []
        for size in reversed(tensor.shape):
            alike = [axis for axis in scope if scope[axis] == size]
            unused = [axis for axis in alike if axis not in indices] or alike
            indices.insert(0, unused[-1] if self.chance(0.7) else self.one_of(*unused))
        at, form = self.rng.randrange(len(indices)), "{}"
        axis, size = indices[at], f"{tensor}.shape[{at}]"
        if self.chance(0.08):
            picks = draft.input(
                [scope[axis]], self.one_of("int32", "int64"), "indices", scope[axis]
            )
            indices[at] = f"{picks}[{axis}]"
        elif self.chance(0.06):
            indices[at] = self.one_of(f"{size} - 1 - {axis}", f"{axis} // 2")
        elif self.chance(0.08):
            indices[at], test = self.one_of(
                (f"{axis} - 1", f"{axis} > 0"), (f"{axis} + 2", f"{axis} + 2 < {size}")
            )
            form = f"te.if_then_else({test}, {{}}, 1)"
        return form.format(self.typed(f"{tensor}[{', '.join(indices)}]", tensor.dtype))

    def condition(self, scope):
        if not scope or self.chance(0.4):
            return f"{self.expression(scope, self.one_of(0, 0, 1))} > {self.one_of(0, 1)}"
        a, b = [*scope][-1], self.one_of(*scope)
        return self.one_of(f"{a} <= {b}", f"{a} != {b}", f"{a} % 2 == 0", f"{a} + {b} < 5")

    def reduction(self, scope, depth):
        inner, axes = dict(scope), []
        for _ in range(self.one_of(1, 1, 1, 1, 2)):
            size, outer = self.draft.known_size(), self.one_of(*inner) if inner else None
            # With the latest tensor's other dimensions in scope, the term can read it.
            missing = [e for e in self.draft.tensors[-1].shape if e not in inner.values()]
            size = self.one_of(*missing) if missing and self.chance(0.6) else size
            if outer and self.chance(0.2):
                size = inner[outer]
                whole = self.draft.size_text(size)
                bounds = self.one_of(f"0, {outer} + 1", f"0, {outer}", f"{outer}, {whole}")
            elif outer and self.chance(0.15):
                starts = self.draft.input(
                    [tuple(e + 1 for e in inner[outer])], "int32", "starts", size
                )
                bounds = f"{starts}[{outer}], {starts}[{outer} + 1]"
            else:
                bounds = f"0, {self.draft.size_text(size)}"
            axes.append(self.draft.fresh("k"))
            inner[axes[-1]] = size
            self.declarations.append(f"{axes[-1]} = te.reduce_axis(({bounds}))")
        if len(axes) == 1 and self.chance(0.1):
            found = f"te.{self.one_of('argmax', 'argmin')}({self.load(inner)}, axis={axes[0]})"
            return self.typed(found, "int32")
        term = self.expression(inner, depth - 1)
        if self.chance(0.35):
            term = f"{term} * {self.load(inner)}"
        over = axes[0] if len(axes) == 1 else f"[{', '.join(axes)}]"
        where = f", where={self.condition(inner)}" if self.chance(0.2) else ""
        return f"te.{self.one_of('sum', 'sum', 'sum', 'max', 'min')}({term}, axis={over}{where})"

    def expression(self, scope, depth):
        if depth <= 0 or self.chance(0.1):
            return self.load(scope)
        if len(scope) < 5 and self.chance(0.45):
            return self.reduction(scope, depth)
        first = self.expression(scope, depth - 1)
        if self.chance(0.3):
            return unary(self.draft, first, self.dtype)
        second = self.expression(scope, depth - 1)
        if self.chance(0.25):
            return f"te.if_then_else({self.condition(scope)}, {first}, {second})"
        return binary(self.draft, first, second, self.dtype)


def nest(draft):
    model = draft.operand()
    sizes = [each for each in model.shape if draft.chance(0.8)][:3]
    sizes += [draft.known_size()] * (len(sizes) < 3 and draft.chance(0.3))
    scope, formula = dict(zip("ijl", sizes, strict=False)), Nest(draft, model.dtype)
    body = formula.expression(scope, draft.one_of(1, 2, 2, 3))
    return draft.compute([*map(draft.size_text, sizes)], scope, body, formula.declarations)
