"""Barriers in loops and under conditions, which PoCL miscompiles unless they are rewritten."""

import numpy as np
import pytest
from support.device_kernels import (
    BLOCK,
    Program,
    X,
    backend_named,
    buffer,
    index,
    kernel,
    load,
    store,
)
from support.devices import OPENCL
from support.gpu import draw

from treadle.errors import user_source
from treadle.ir.calls import Builtin, Callee, Extern, Pointer
from treadle.ir.dtypes import FLOAT32, INDEX, INT32
from treadle.ir.expr import Var
from treadle.ir.memory import LOCAL, SHARED
from treadle.ir.stmt import Barrier, Block, For, If, Let, LoopKind, While, block


@pytest.fixture(params=[OPENCL, "simulator"])
def run(request):
    """The simulator vouches that a kernel has no race, and so has only one right answer."""
    backend = backend_named(request.param)
    return lambda built, *arguments: Program([built], backend)[built.name](*arguments)


def test_unrolled_barriers_after_a_skipped_loop_under_a_condition(run, rng):
    """Left to itself, PoCL 3.0 loses the last store of the unrolled loop."""
    x, slots, out = buffer("x", 13), buffer("slots", 15, "int32"), buffer("out", 15)
    tile, chosen = buffer("tile", 13, scope=SHARED), buffer("chosen", 3, "int32", SHARED)
    scalars = [Var(name, INT32) for name in ("peeled", "steps", "pieces", "n")]
    peeled, steps, pieces, n = map(index, scalars)

    def fetch(start, count):
        k, lane = Var("k", INDEX), Var("lane", INDEX)
        piece = k + steps * X + start
        at = k * 8 + steps * X * 8 + start * 8 + lane
        copy = If(piece < pieces, If(at < n, store(tile, at, load(x, at))))
        return For(k, count, For(lane, index(8), block([copy, Barrier()]), LoopKind.UNROLLED))

    i = Var("i", INDEX)
    body = [
        fetch(index(0), peeled),
        fetch(peeled, steps - peeled),
        If(X < 3, store(chosen, X, load(slots, BLOCK * 3 + X))),
        Barrier(),
        If(X < 1, For(i, index(3), store(out, BLOCK * 3 + i, load(tile, index(load(chosen, i)))))),
    ]
    launch = {"blocks": 6, "threads": 16, "scalars": scalars, "shared": [tile, chosen]}
    values, picks, result = draw(rng, 13), np.arange(15, dtype="int32") % 13, draw(rng, 15)
    built = kernel([x, slots, out], If(BLOCK < 5, block(body)), **launch)
    run(built, values, picks, result, 0, 1, 2, 13)
    np.testing.assert_array_equal(result, values[picks])


def test_many_loops_of_barriers_in_a_row(run, rng):
    """Each may be skipped, so there are 2 ** 24 ways through."""
    counts, x = buffer("counts", 24, "int32"), buffer("x", 8)
    tile = buffer("tile", 8, scope=SHARED)
    loops = []
    for number in range(24):
        turn = [store(tile, X, load(x, X)), Barrier(), store(x, X, load(tile, (X + 1) % 8) + 1)]
        loops.append(For(Var("k", INDEX), index(load(counts, number)), block([*turn, Barrier()])))
    steps, values = rng.integers(-1, 4, 24, "int32"), rng.permutation(8).astype("float32")
    total = steps.clip(0).sum()
    expected = np.roll(values, -total) + total
    run(kernel([counts, x], *loops, threads=8, shared=[tile]), steps, values)
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("threads", [1, 2, 1024])
def test_each_thread_keeps_its_own_values_across_barriers(run, rng, threads):
    """The names are ones that the resumable form of a kernel has its own uses for."""
    x, tile = buffer("x", threads), buffer("case", threads, scope=SHARED)
    kept, left = buffer("state", 3, scope=LOCAL), buffer("M_PI", 1, "int32", LOCAL)
    first, mirror, k = Var("resume_at", FLOAT32), Var("k", INDEX), Var("k", INDEX)
    step = [
        store(tile, X, first + k.astype("float32")),
        Barrier(),
        store(kept, k, load(tile, mirror)),
        # The loop has read its extent already.
        store(left, 0, load(left, 0) - 1),
        Barrier(),
    ]
    steps = [
        store(left, 0, index(3).astype("int32")),
        For(k, index(load(left, 0)), block(step)),
        store(x, X, load(kept, X % 3) - first),
    ]
    body = Let(first, load(x, X), Let(mirror, threads - 1 - X, Block(tuple(steps), (kept, left))))
    values = rng.integers(-999, 999, threads).astype("float32")
    expected = values[::-1] + np.arange(threads) % 3 - values
    run(kernel([x], body, threads=threads, shared=[tile]), values)
    np.testing.assert_array_equal(values, expected)


def test_a_ticket_outlives_a_while_loop_of_barriers(run):
    counter, tickets = buffer("counter", 1, "int32"), buffer("tickets", 8, "int32")
    rounds, ticket = buffer("rounds", 1, "int32"), Var("ticket", INT32)
    operands = Pointer(load(counter, 0), reads=True, writes=True), index(1).astype("int32")
    take = Extern(INT32, Callee.BUILTIN, Builtin.ATOMIC_ADD, operands, user_source(), object())
    count_down = block([Barrier(), If(X < 1, store(rounds, 0, load(rounds, 0) - 1)), Barrier()])
    body = Let(
        ticket, take, block([While(load(rounds, 0) > 0, count_down), store(tickets, X, ticket)])
    )
    taken, left, result = np.array([5], "int32"), np.array([3], "int32"), np.zeros(8, "int32")
    run(kernel([counter, rounds, tickets], body, threads=8), taken, left, result)
    assert (taken, left, sorted(result)) == (13, 0, list(range(5, 13)))
