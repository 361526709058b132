"""Detect races at run time, using only atomic additions on shadow memory.

Each access adds a token to its element's shadow word: 1 in the low half, and a hash of the thread
in the high half. The word equals the count times the token exactly if one thread made every access.
So there are no false alarms, and a race is missed only if 32-bit hashes collide.
"""

from collections.abc import Collection

from treadle.errors import Source
from treadle.ir.dtypes import UINT64, as_dtype
from treadle.ir.expr import Call, Expr, Load, Op, Var
from treadle.ir.memory import GLOBAL, Buffer
from treadle.ir.ops import binary, cast, conjunction, const
from treadle.ir.stmt import Let, Stmt
from treadle.passes.checks.accesses import Access
from treadle.passes.checks.shadows import atomic_add, shadow_of

_HINT = "give each element one writer, or use tir.atomic_add"
# By whether an access reads, and whether it writes.
_ROLES = {(True, False): "readers", (False, True): "writers", (True, True): "adders"}
_MIXERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def _word(number: int) -> Expr:
    return const(number, UINT64)


def _token(value: Expr) -> Expr:
    if value.dtype.is_float:
        value = Call(as_dtype(f"uint{value.dtype.bits}"), "reinterpret", [value])
    mixed = cast(value, UINT64)
    for factor in _MIXERS:
        mixed = (mixed ^ (mixed >> _word(29))) * _word(factor)
    return binary(Op.ADD, mixed >> _word(32) << _word(32), _word(1))


def _is_all(word: Expr, token: Expr) -> Expr:
    return binary(Op.EQ, word, (word & _word(0xFFFFFFFF)) * token)


class RaceChecker:
    """Tracks which threads access each element of one buffer, in one run of a loop or a kernel."""

    def __init__(self, buffer: Buffer, uses: Collection[tuple[bool, bool]], thread: Expr, who: str):
        roles = [role for use, role in _ROLES.items() if use in uses]
        roles += ["values"] * ("writers" in roles)
        self.shadows = {role: shadow_of(buffer, role, UINT64, GLOBAL) for role in roles}
        self._mine, self._who = _token(thread), who

    def check(self, access: Access, source: Source) -> Stmt:
        own = _ROLES[access.reads, access.writes]
        # It adds its own token first, so of two racing threads at least one sees the other.
        added = {own: self._mine}
        if access.value is not None:
            added["values"] = _token(access.value)
        added |= {role: _word(0) for role in self.shadows if role not in (*added, "values")}
        seen = {role: Var(role, UINT64, source) for role in added}
        safe = [_is_all(seen[role], self._mine) for role in seen if role not in (own, "values")]
        if access.value is not None:
            safe.append(_is_all(seen[own], self._mine) | _is_all(seen["values"], added["values"]))
        fault = f"is raced on by two {self._who}, at {source}"
        stmt: Stmt = access.check(conjunction(safe), fault, source, _HINT)
        for role, term in reversed(added.items()):
            word = Load(self.shadows[role], [access.offset])
            stmt = Let(seen[role], atomic_add(word, term, source), stmt)
        return stmt
