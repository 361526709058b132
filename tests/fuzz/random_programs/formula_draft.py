"""A `jit` function under construction. Each line is run on NumPy as it is added.

A size is a tuple with its value in each call.
"""

import itertools
import math
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from . import twin
from .draft import Dice
from .evaluator import Unsuitable
from .formula_checks import VIEWS, as_twin, data

DTYPES = {"float32": 58, "float64": 9, "float16": 6, "bfloat16": 4, "int32": 9, "int64": 3}
DTYPES |= dict.fromkeys(["int8", "uint8"], 3) | dict.fromkeys(["int16", "uint16", "uint32"], 1)
DTYPES |= {"uint64": 1}
TINY = (1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9)
MEDIUM = (11, 13, 15, 16, 17, 23, 24, 31, 32, 33, 37, 48)
LARGE = (61, 64, 65, 96, 97, 127, 128, 131, 200, 256, 257, 389)
MOST_ELEMENTS = 160_000
MOST_INPUTS = 8


class Tensor(NamedTuple):
    name: str
    shape: tuple
    dtype: str

    def __str__(self):
        return self.name

    @property
    def is_float(self):
        return twin.is_float(self.dtype)


class FormulaDraft(Dice):
    def __init__(self, rng):
        super().__init__(rng)
        self.calls = [{"te": twin} for _ in range(self.one_of(2, 3, 3))]
        self.dtype, self.lines, self.tensors = self.any_dtype(), [], []
        # For each parameter, the source of its value in each call.
        self.parameters, self.views = {}, {}
        self.shares_of_sizes = self.one_of(*[(1, 0, 0)] * 3, *[(2, 2, 0)] * 2, (2, 2, 3), (1, 1, 4))
        self._kind = self.one_of(*["any"] * 9, "ties", "ties", "nan")
        self.has_infinities = self.chance(0.3)
        self._is_strided, self._serials = self.chance(0.45), itertools.count()

    def any_dtype(self):
        return self.rng.choices(list(DTYPES), list(DTYPES.values()))[0]

    def fresh(self, stem):
        return f"{stem}{next(self._serials)}"

    def fixed(self, count):
        return (count,) * len(self.calls)

    def size(self, choices=None):
        choices = choices or self.rng.choices([TINY, MEDIUM, LARGE], self.shares_of_sizes)[0]
        if self.chance(0.45):
            return self.fixed(self.one_of(*choices))
        rare = 0, 1, 1, *TINY[:5]
        return tuple(self.one_of(*(rare if self.chance(0.12) else choices)) for _ in self.calls)

    def size_text(self, size):
        places = [(e, at) for e in self.tensors for at, own in enumerate(e.shape) if own == size]
        if not places and len(set(size)) > 1:
            places = [(self.input([size]), 0)]
        return "{}.shape[{}]".format(*self.one_of(*places)) if places else str(size[0])

    def input(self, shape, dtype=None, kind=None, limit=None):
        """With a `limit`, it holds indices or starts, and is no operand of later steps."""
        made = Tensor(self.fresh("x"), tuple(shape), dtype or self.dtype)
        views = [*VIEWS, "rows", *["broadcast"] * (limit is None and len(shape) > 1)]
        view = self.one_of(*views) if self._is_strided and self.chance(0.6) else "compact"
        texts, kind = [], kind or self._kind
        for number, names in enumerate(self.calls):
            sizes, seed = tuple(each[number] for each in shape), self.rng.randrange(1000)
            is_impossible = kind == "indices" and not limit[number]
            if math.prod(sizes) > MOST_ELEMENTS or is_impossible or self._has_enough_inputs():
                raise Unsuitable("too large, or an index into nothing")
            more = [kind] * (kind != "any") + ([limit[number]] if limit else [])
            values = data(sizes[view == "broadcast" :], made.dtype, seed, *more)
            names[made.name] = as_twin(np.broadcast_to(values, sizes))
            words = [*map(repr, (sizes, made.dtype, seed, *more))]
            texts.append(f"array({', '.join(words + [f'view={view!r}'] * (view != 'compact'))})")
        self.parameters[made.name], self.views[made.name] = texts, view
        self.tensors += [made] * (limit is None)
        return made

    def _has_enough_inputs(self):
        return len(self.parameters) >= MOST_INPUTS

    def scalar(self):
        """A positive float: a literal, a size, or a parameter that changes from call to call."""
        if self.chance(0.5) or self._has_enough_inputs():
            return repr(self.one_of(0.5, 2.0, 0.1, 1.5, 0.25))
        if self.chance(0.4):
            return f"(1.0 / ({self.size_text(self.known_size())} + 1))"
        name = self.fresh("p")
        for names in self.calls:
            names[name] = self.rng.randrange(1, 200) / 100
        self.parameters[name] = [repr(names[name]) for names in self.calls]
        return name

    def known_size(self):
        sizes = [size for each in self.tensors for size in each.shape]
        return self.one_of(*sizes) if sizes and self.chance(0.8) else self.size()

    def operand(self, ranks=range(5), *, floats=False):
        """Most often the latest tensor that fits."""
        fits = [e for e in self.tensors if len(e.shape) in ranks and e.dtype != "bool"]
        if fits and self.chance(0.92):
            found = fits[-1] if self.chance(0.65) else self.one_of(*fits)
        else:
            rank = self.one_of(*[e for e in (0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4) if e in ranks])
            found = self.input([self.size(TINY if at > 1 else None) for at in range(rank)][::-1])
        return self.add(f'{found}.astype("float32")') if floats and not found.is_float else found

    def shaped(self, shape, dtype):
        """A tensor that there is, or a new input."""
        fits = [e for e in self.tensors if e.shape == tuple(shape) and e.dtype != "bool"]
        if fits and self.chance(0.5):
            return self.one_of(*fits)
        return self.input(shape, self.any_dtype() if self.chance(0.06) else dtype)

    def run(self, line):
        code = compile(line, "draft", "exec")
        with np.errstate(all="ignore"):
            for names in self.calls:
                exec(code, names)
        self.lines.append(line)

    def add(self, text):
        name = self.fresh("t")
        self.run(f"{name} = {text}")
        values = [names[name] for names in self.calls]
        if not self.has_infinities and any(np.isinf(each.array).any() for each in values):
            raise Unsuitable("infinities would hide the rest")
        shape = tuple(zip(*(each.shape for each in values), strict=True))
        self.tensors.append(Tensor(name, shape, values[0].dtype))
        return self.tensors[-1]

    def compute(self, sizes, axes, body, declarations=()):
        shape = f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"
        if not declarations:
            return self.add(f"te.compute({shape}, lambda {', '.join(axes)}: {body})")
        name = self.fresh("at")
        self.run(
            "\n    ".join([f"def {name}({', '.join(axes)}):", *declarations, f"return {body}"])
        )
        return self.add(f"te.compute({shape}, {name})")

    @contextmanager
    def attempt(self):
        """Drop all that the block added if it proves unsuitable."""
        before = self.lines[:], self.tensors[:], dict(self.parameters)
        try:
            yield
        except Unsuitable:
            self.lines, self.tensors, self.parameters = before
