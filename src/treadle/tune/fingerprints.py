"""Hashes of a program's formula and schedule, which tell whether a logged trial is still valid.

Logs keep them, so the rules of tensor/digests.py hold here too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.ir.expr import (
    Expr,
    IntImm,
    Var,
)
from treadle.schedule.plan import LoopOptions
from treadle.schedule.relations import Split, ends
from treadle.schedule.schedule import Schedule
from treadle.schedule.stage import Stage
from treadle.tensor.digests import FormulaDigest, Numbering, digest
from treadle.tensor.operation import ComputeOp, PlaceholderOp, Tensor, producers_first
from treadle.tune.space import ConfigSpace

# How many of a knob's values `edition_of` hashes.
_SAMPLED_VALUES = 32


class Fingerprint(NamedTuple):
    """Hashes of what a template declares for one configuration."""

    formula: str
    schedule: str


def _constant(size: Expr) -> int | None:
    """The form of a symbolic size comes from the simplifier, so it is left out."""
    return size.value if isinstance(size, IntImm) else None


def _loop(options: LoopOptions) -> Any:
    thread, call = None if options.thread is None else options.thread.thread, options.tensorization
    intrinsic = call and (call.intrinsic.name, list(map(_constant, call.intrinsic.op.shape)))
    return options.kind, thread, options.unroll_steps, intrinsic, call and call.pads


def _plan(stage: Stage, schedule: Schedule, axis: Numbering, number: Numbering) -> Any:
    plan, op = stage.plan, stage.op
    roots = [axis(each) for each in (op.axis + op.reduce_axis if isinstance(op, ComputeOp) else ())]
    relations = [
        (
            [[axis(each) for each in side] for side in ends(relation)],
            (_constant(relation.size), relation.sizes_inner) if isinstance(relation, Split) else (),
        )
        for relation in plan.relations
    ]
    place = plan.attachment and (number(schedule[plan.attachment.host]), axis(plan.attachment.axis))
    choices = {
        "loops": [(axis(each), _loop(plan.options_of(each))) for each in plan.leaves],
        "axes": (roots, relations),
        "shape": list(map(_constant, op.shape)),
        "reads": [number(schedule[each]) for each in op.input_tensors],
        "at": place,
        "inline": plan.inlined_at is not None,
        "scope": plan.scope and plan.scope.name,
        "align": sorted(plan.alignments.items()),
        "rolling": plan.rolling is not None,
        "whole": plan.whole_dimensions,
        "double buffer": plan.double_buffered,
        "predicate": plan.store_predicate is not None,
        "prefetch": [
            (number(schedule[each.tensor]), axis(each.axis), _constant(each.offset))
            for each in plan.prefetches
        ],
        "threads": [each.thread for each in plan.env_threads],
    }
    # What is not used is left out, so that a new primitive changes no earlier digest.
    return number(stage), {name: each for name, each in choices.items() if each}


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def fingerprint_of(made: Any, template_args: Sequence[Any] = ()) -> Fingerprint | None:
    """The fingerprint of what a template returned, if that is a schedule and its arguments.

    A template is tuned on placeholders, so it does not matter how its arguments are computed.
    """
    match made:
        case [Schedule() as schedule, [*args]] if all(isinstance(x, Tensor | Var) for x in args):
            pass
        case _:
            return None
    given = _tensors_in(template_args)
    declared = [
        schedule.graph.canonical(x) if isinstance(x, Tensor) and x in schedule else x for x in args
    ]
    outside = set(producers_first([each.op for each in given]))
    stages = [
        each
        for each in schedule.stages
        if each.origin_op not in outside and not isinstance(each.op, PlaceholderOp)
    ]
    axis, number = Numbering(), Numbering()
    return Fingerprint(
        FormulaDigest(given).of(declared, schedule.outputs),
        digest([_plan(each, schedule, axis, number) for each in stages]),
    )


def edition_of(space: ConfigSpace, first: Fingerprint | None) -> str:
    """A template's edition: a hash of its knobs, and of the program of their first values.

    It groups trials without their template. It misses some edits, so it cannot validate a trial.
    """
    knobs = []
    for name, knob in space.space_map.items():
        positions = range(0, knob.count, -(-knob.count // _SAMPLED_VALUES))
        knobs.append((str(name), knob.count, [knob.at(each).plain for each in positions]))
    return digest(knobs, first)
