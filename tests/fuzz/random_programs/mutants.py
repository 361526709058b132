"""Mutation testing of the verifier: break a kernel, and compare the verdict with a run.

The judge is the simulator on a GPU. On the CPU it is a checked build that was told nothing.
"""

import math
import random
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import treadle
from treadle.driver import pipeline
from treadle.driver.safety import verify_and_instrument
from treadle.errors import ArgumentError, CheckError, DeviceError
from treadle.ir.expr import ONE, Binary, IntImm, Load, Op, index_constant
from treadle.ir.stmt import NOTHING, Barrier, Block, For, If, Let, Store, block
from treadle.ir.walk import (
    expressions,
    loads,
    map_bodies,
    map_expressions,
    replace_buffers,
    rewrite,
    statements,
)
from treadle.proof.prove import prove
from treadle.target.cpu import host_processor


def _replaced(root, old, new):
    return new if root is old else map_bodies(root, lambda body: _replaced(body, old, new))


def drop_a_guard(body):
    for stmt in statements(body):
        if isinstance(stmt, If):
            yield _replaced(body, stmt, stmt.body)


def drop_a_barrier(body):
    for stmt in statements(body):
        if isinstance(stmt, Barrier):
            yield _replaced(body, stmt, NOTHING)


def shrink_a_buffer(body):
    declared = [b for each in statements(body) if isinstance(each, Block) for b in each.buffers]
    for buffer in dict.fromkeys(declared):
        for at, size in enumerate(buffer.shape):
            if not isinstance(size, IntImm) or size.value > 1:
                less = index_constant(size.value - 1) if isinstance(size, IntImm) else size - ONE
                shape = (*buffer.shape[:at], less, *buffer.shape[at + 1 :])
                yield replace_buffers(body, {buffer: replace(buffer, shape=shape)})


def _shifts(indices):
    for at, index in enumerate(indices):
        for op in (Op.ADD, Op.SUB):
            yield (*indices[:at], Binary(op, index, ONE), *indices[at + 1 :])


def _with_load(stmt, old, new):
    return map_expressions(stmt, lambda expr: rewrite(expr, memo={old.serial: new}))


def shift_an_index(body):
    for stmt in statements(body):
        for indices in _shifts(stmt.indices if isinstance(stmt, Store) else ()):
            yield _replaced(body, stmt, replace(stmt, indices=indices))
        for load in loads(expressions(stmt)):
            for indices in _shifts(load.indices):
                yield _replaced(body, stmt, _with_load(stmt, load, Load(load.source, indices)))


def hoist_a_loaded_bound(body):
    """The length of a sparse row is read ahead of the guard of that row."""
    for guard in (each for each in statements(body) if isinstance(each, If)):
        inner = list(statements(guard.body))
        bound = {each.var for each in inner if isinstance(each, For | Let)}
        own = {buffer for each in inner if isinstance(each, Block) for buffer in each.buffers}
        for loop in (each for each in inner if isinstance(each, For) and each.extent.has_loads):
            is_free = own.isdisjoint(load.source for load in loads([loop.extent]))
            if is_free and bound.isdisjoint(loop.extent.variables):
                length = type(loop.var)("length", loop.var.dtype)
                hoisted = Let(
                    length, loop.extent, _replaced(guard, loop, replace(loop, extent=length))
                )
                yield _replaced(body, guard, hoisted)


MUTATIONS = [drop_a_guard, drop_a_barrier, shrink_a_buffer, shift_an_index, hoist_a_loaded_bound]


@dataclass
class Specimen:
    schedule: object
    args: list
    target: str
    # Arrays and scalars for one call.
    arguments: list


def _built(specimen, change):
    with mock.patch.object(
        pipeline, "verify_and_instrument", lambda function, *_, **__: change(function)
    ):
        return treadle.build(specimen.schedule, specimen.args, specimen.target)


def _call(kernel, specimen):
    device = treadle.simulator() if specimen.target == "cuda" else treadle.cpu()
    kernel(*[treadle.nd.array(x, device) if hasattr(x, "ndim") else x for x in specimen.arguments])


def is_unsafe(specimen, mutant):
    def checked(_):
        return verify_and_instrument(mutant, mutant, host_processor(), verifies=False, checked=True)

    kernel = _built(specimen, checked if specimen.target == "llvm" else lambda _: mutant)
    try:
        _call(kernel, specimen)
    except (CheckError, DeviceError):
        return True
    return False


def verdict_on(specimen, mutant):
    """For the call that the specimen makes: "refuted", "unknown" or "safe"."""
    proof = prove(mutant)
    if proof.report.refuted:
        return "refuted"
    if proof.size_checks:
        try:
            gate = replace(mutant, body=block(proof.size_checks))
            _call(_built(specimen, lambda _: gate), specimen)
        except ArgumentError:
            return "refuted"
    return "unknown" if proof.report.unknown else "safe"


def mutants_of(specimen, rng, share):
    """That share of each kind, or all of a kind that has only two."""
    found = []

    def stop(function):
        found.append(function)
        return replace(function, body=NOTHING)

    _built(specimen, stop)
    for mutation in MUTATIONS:
        bodies = list(mutation(found[0].body))
        for body in rng.sample(
            bodies, len(bodies) if len(bodies) <= 2 else math.ceil(share * len(bodies))
        ):
            yield mutation.__name__, replace(found[0], body=body)


def judge(specimen, seed, share):
    """How many mutants of each kind had each outcome of the run, and each verdict."""
    counts = Counter()
    with warnings.catch_warnings(action="ignore", category=treadle.TreadleWarning):
        for kind, mutant in mutants_of(specimen, random.Random(seed), share):
            counts[kind, is_unsafe(specimen, mutant), verdict_on(specimen, mutant)] += 1
    return counts
