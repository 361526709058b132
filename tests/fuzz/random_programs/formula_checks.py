"""What the script of a `jit` case calls: it makes arrays, and compares a call with its twin."""

import random
import types

import numpy as np

import treadle

from . import twin
from .guarded import GUARD_BYTES, GuardedArray, guarded_input, poison_for

# For a shape: that of the memory that holds a view, and the view of that memory.
VIEWS = {
    "compact": (lambda shape: shape, lambda a: a),
    "rows": (lambda shape: (*shape[:-1], shape[-1] + 3), lambda a: a[..., 1:-2]),
    "stepped": (lambda shape: (*shape[:-1], 2 * shape[-1]), lambda a: a[..., ::2]),
    "reversed": (lambda shape: shape, lambda a: a[..., ::-1]),
    "upside down": (lambda shape: shape, lambda a: a[::-1]),
    "transposed": (lambda shape: shape[::-1], lambda a: a.T),
}


def data(shape, dtype, seed, kind="any", limit=0):
    """`kind` is "any", "ties", "nan", "indices" below `limit`, or "starts" that rise up to it."""
    rng = np.random.default_rng(seed)
    if kind in ("indices", "starts"):
        values = rng.integers(0, limit + (kind == "starts"), shape)
        values = np.sort(values) if kind == "starts" else values
    elif not twin.is_float(dtype):
        values = rng.integers(-9 * (dtype[0] == "i"), 2 if dtype == "bool" else 10, shape)
    else:
        values = rng.integers(-4, 5, shape) / 2 if kind == "ties" else rng.uniform(-2, 2, shape)
        values = np.array(values)
        if kind == "nan" and values.size:
            values.flat[rng.integers(values.size)] = np.nan
    return np.asarray(values).astype(dtype)


def array(shape, dtype, seed, kind="any", limit=0, *, view="compact"):
    """Random data, in such a view of memory that lies against an unreadable page."""
    if view == "broadcast" and shape:
        return np.broadcast_to(array(shape[1:], dtype, seed, kind, limit), shape)
    whole, part = VIEWS[view] if shape else (tuple, np.asarray)
    memory = guarded_input(np.full(whole(shape), 99).astype(dtype), random.Random(seed)).array
    part(memory)[...] = data(shape, dtype, seed, kind, limit)
    return part(memory)


def as_twin(value):
    return twin.Value(value.copy(), value.dtype.name) if isinstance(value, np.ndarray) else value


def expected_of(function, args):
    with np.errstate(all="ignore"):
        results = types.FunctionType(function.__code__, {"te": twin})(*map(as_twin, args))
    return results if isinstance(results, tuple) else (results,)


def compare(name, actual, expected):
    described = actual.dtype.name, actual.shape
    assert described == (expected.dtype, expected.shape), (
        f"{name} is {described}, not {expected.dtype, expected.shape}"
    )
    wanted, error = expected.array, np.broadcast_to(expected.error, expected.shape)
    with np.errstate(all="ignore"):
        got = actual.astype(wanted.dtype)
        is_right = got == wanted
        if twin.is_float(expected.dtype):
            is_right |= (abs(got - wanted) <= 2 * error) | (np.isnan(got) & np.isnan(wanted))
    wrong = np.argwhere(~is_right)
    examples = [f"{e.tolist()} is {got[*e]}, not {wanted[*e]} ± {error[*e]:.1g}" for e in wrong[:4]]
    assert not len(wrong), (
        f"{name} is wrong at {len(wrong)} of {wanted.size} points: {'; '.join(examples)}"
    )


class _Output:
    """A poisoned view, and the memory around it."""

    def __init__(self, expected, view):
        whole, self._part = VIEWS[view] if expected.shape else (tuple, np.asarray)
        ones = np.ones(whole(expected.shape), expected.dtype)
        self._guarded = GuardedArray(ones, at_end=True, gap=GUARD_BYTES)
        self.array = self._part(self._guarded.array)
        self.array[...] = poison_for(expected.array)

    def is_overrun(self):
        around = self._guarded.array.copy()
        self._part(around)[...] = 1
        return bool(self._guarded.stray_offsets().size) or not np.all(around == 1)


def check(function, *args, out=None):
    """For each result, `out` has None, the name of a view, or the position of an argument."""
    expected = expected_of(function.__wrapped__, args)
    before = {at: each.copy() for at, each in enumerate(args) if isinstance(each, np.ndarray)}
    for _ in range(2):  # The second call takes the fast path.
        made = {at: _Output(expected[at], e) for at, e in enumerate(out or ()) if type(e) is str}
        outs = [
            args[each] if type(each) is int else each and made[at].array
            for at, each in enumerate(out or ())
        ]
        results = function(*args, **({"out": outs} if out else {}))
        for at, result in enumerate(results if isinstance(results, tuple) else [results]):
            assert not outs or outs[at] is None or result is outs[at], "out= was not returned"
            assert at not in made or not made[at].is_overrun(), f"result {at} was overrun"
            compare(f"result {at}", result, expected[at])
        for at, old in before.items():
            if at in (out or ()):
                args[at][...] = old
            assert args[at].tobytes() == old.tobytes(), f"argument {at} was written"


def check_script(function, *args):
    """The printed schedule, built by hand, gives the same answer."""
    expected, names = expected_of(function.__wrapped__, args), {"f": function}
    exec(function.schedule(*args), names)
    outs = [_Output(each, "compact").array for each in expected]
    kernel = treadle.build(names["s"], names["args"], binds=names.get("binds"))
    kernel(*(each for each in args if isinstance(each, np.ndarray)), *outs)
    for at, result in enumerate(outs):
        compare(f"result {at}", result, expected[at])


def check_on(device, function, *args, out=None):
    """The same with compact copies on a device, where only an argument is used as `out`."""
    expected = expected_of(function.__wrapped__, args)
    args = [treadle.nd.array(e, device) if isinstance(e, np.ndarray) else e for e in args]
    outs = [args[each] if type(each) is int else None for each in out or ()]
    results = function(*args, **({"out": outs} if out else {}))
    for at, result in enumerate(results if isinstance(results, tuple) else [results]):
        compare(f"result {at}", result.numpy(), expected[at])
