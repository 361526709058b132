"""Split, fuse and rebase relations between a stage's axes, and their index arithmetic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import ceil_divide, linear, maximum
from treadle.ir.expr import ONE, ZERO, Binary, Expr, Op
from treadle.tensor.axis import IterVar

AxisMap = dict[IterVar, Expr]


@dataclass(frozen=True, eq=False)
class Split:
    """parent = outer * extent of inner + inner. `size` is the extent of one of the two."""

    parent: IterVar
    outer: IterVar
    inner: IterVar
    size: Expr
    sizes_inner: bool


@dataclass(frozen=True, eq=False)
class Fuse:
    """fused = outer * extent of inner + inner."""

    outer: IterVar
    inner: IterVar
    fused: IterVar


@dataclass(frozen=True, eq=False)
class Rebase:
    parent: IterVar
    rebased: IterVar


@dataclass(frozen=True, eq=False)
class UnitLoop:
    axis: IterVar


Relation = Split | Fuse | Rebase | UnitLoop


def ends(relation: Relation) -> tuple[tuple[IterVar, ...], tuple[IterVar, ...]]:
    """The axes that a relation consumes, and those that it makes."""
    match relation:
        case Split(parent, outer, inner):
            return (parent,), (outer, inner)
        case Fuse(outer, inner, fused):
            return (outer, inner), (fused,)
        case Rebase(parent, rebased):
            return (parent,), (rebased,)
        case UnitLoop(axis):
            return (), (axis,)


def leaves_under(
    relations: Sequence[Relation], leaves: Sequence[IterVar]
) -> dict[IterVar, set[IterVar]]:
    """For every axis, the leaf loops that its value is computed from."""
    under = {leaf: {leaf} for leaf in leaves}
    for relation in reversed(relations):
        consumed, made = ends(relation)
        for axis in consumed:
            under[axis] = {leaf for each in made for leaf in under[each]}
    return under


def all_extents(
    relations: Sequence[Relation], roots: Mapping[IterVar, Expr], facts: Facts
) -> AxisMap:
    extents = dict(roots)

    def at_least(least: int, size: Expr) -> Linear:
        return maximum(linear(size, facts), Linear.of(least), facts)

    for relation in relations:
        match relation:
            case Split(parent, outer, inner, size, sizes_inner):
                # A symbolic factor that turns out below 1 must not change the answer.
                given = at_least(1, size)
                other = ceil_divide(linear(extents[parent], facts), given, facts)
                pair = (other, given) if sizes_inner else (given, other)
                extents[outer], extents[inner] = pair[0].expr(), pair[1].expr()
            case Fuse(outer, inner, fused):
                # Two negative extents are two empty loops, whatever their product.
                extents[fused] = (at_least(0, extents[outer]) * at_least(0, extents[inner])).expr()
            case Rebase(parent, rebased):
                extents[rebased] = extents[parent]
            case UnitLoop(axis):
                extents[axis] = ONE
    return extents


def _position(outer: Expr, inner: Expr, inner_extent: Expr) -> Expr:
    return Binary(Op.ADD, Binary(Op.MUL, outer, inner_extent), inner)


def _parts(position: Expr, inner_extent: Expr) -> tuple[Expr, Expr]:
    return Binary(Op.FLOORDIV, position, inner_extent), Binary(Op.FLOORMOD, position, inner_extent)


def offsets_from_leaves(
    relations: Sequence[Relation], extents: AxisMap, known: Mapping[IterVar, Expr]
) -> AxisMap:
    """Each axis's distance from its start, given that of the loops and perhaps of other axes."""
    offsets = dict(known)
    for relation in reversed(relations):
        match relation:
            case Split(parent, outer, inner) if parent not in offsets and inner in offsets:
                offsets[parent] = _position(offsets[outer], offsets[inner], extents[inner])
            case Fuse(outer, inner, fused) if outer not in offsets and fused in offsets:
                offsets[outer], offsets[inner] = _parts(offsets[fused], extents[inner])
            case Rebase(parent, rebased) if parent not in offsets and rebased in offsets:
                offsets[parent] = offsets[rebased]
    return offsets


def offsets_from_roots(
    relations: Sequence[Relation], extents: AxisMap, roots: Mapping[IterVar, Expr]
) -> AxisMap:
    """The inverse of `offsets_from_leaves`, for the axes that derive from `roots` alone."""
    offsets = dict(roots)
    for relation in relations:
        match relation:
            case Split(parent, outer, inner) if parent in offsets:
                offsets[outer], offsets[inner] = _parts(offsets[parent], extents[inner])
            case Fuse(outer, inner, fused) if outer in offsets and inner in offsets:
                offsets[fused] = _position(offsets[outer], offsets[inner], extents[inner])
            case Rebase(parent, rebased) if parent in offsets:
                offsets[rebased] = offsets[parent]
            case UnitLoop(axis):
                offsets[axis] = ZERO
    return offsets


def tail_guards(
    relations: Sequence[Relation], extents: AxisMap, offsets: AxisMap
) -> list[tuple[IterVar, Expr]]:
    """For each split, the axis and the condition that keeps its two loops within it."""
    parents = [each.parent for each in relations if isinstance(each, Split)]
    return [
        (parent, Binary(Op.LT, offsets[parent], extents[parent]))
        for parent in parents
        if parent in offsets
    ]
