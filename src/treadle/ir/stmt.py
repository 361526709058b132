"""IR statements and functions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from treadle.errors import Source
from treadle.ir.expr import Expr, Var
from treadle.ir.memory import Buffer, Thread

# The error record of a failed call has this many 64-bit words: one for any kind of failure, then
# the status of the first check that failed, and then that check's values.
DETAIL_WORDS, CHECK_STATUS, FIRST_VALUE = 64, 1, 2


class Stmt:
    """An immutable statement. Statements compare by identity."""

    __slots__ = ()


@dataclass(frozen=True, slots=True, eq=False)
class Store(Stmt):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Prefetch(Stmt):
    """A hint to fetch one cache line. The address may be out of bounds."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    # The line is used once, and should not displace others.
    is_transient: bool = False


class LoopKind(StrEnum):
    SERIAL = "range"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unrolled"
    BOUND = "bound"


@dataclass(frozen=True, slots=True, eq=False)
class For(Stmt):
    """A loop from zero to `extent`, which may be negative. `thread` is set on a bound loop.

    With a vector extent, each lane is masked off after its own last iteration.
    """

    var: Var
    extent: Expr
    body: Stmt
    kind: LoopKind = LoopKind.SERIAL
    thread: Thread | None = None
    # The user's line that gave the loop its kind.
    source: Source | None = None
    # Whether its body is so nearly free of tails that a second version would not pay.
    is_padded: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class If(Stmt):
    """A guard. With a vector condition it masks lanes."""

    condition: Expr
    body: Stmt
    otherwise: Stmt | None = None
    # Why it is there, for `explain`.
    reason: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class While(Stmt):
    condition: Expr
    body: Stmt


@dataclass(frozen=True, slots=True, eq=False)
class Evaluate(Stmt):
    """A call whose result is not used."""

    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Let(Stmt):
    """Evaluates `value` once, before `body` can change the memory that it reads."""

    var: Var
    value: Expr
    body: Stmt


@dataclass(frozen=True, slots=True, eq=False)
class Block(Stmt):
    """Statements in order, and the temporaries that live as long as they run."""

    stmts: tuple[Stmt, ...]
    buffers: tuple[Buffer, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Barrier(Stmt):
    """Waits for all the threads of the block, and makes their writes visible to each other."""

    # Why it is there, for `explain`.
    reason: str = ""


@dataclass(frozen=True, slots=True, eq=False)
class ImportLlvm(Stmt):
    """Asks, in hand-written code, for an LLVM module to be linked in. Lowering removes it."""

    text: str
    source: Source


@dataclass(frozen=True)
class Complaint:
    """The error message of a failed check. The check's values go between `parts`."""

    parts: tuple[str, ...]
    source: Source
    hint: str
    # Whether it is about the sizes of the arguments, and comes before anything is written.
    is_about_sizes: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Check(Stmt):
    """Ends the call with an error unless `condition` holds in every lane. `values` are indices."""

    condition: Expr
    complaint: Complaint
    values: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Collect(Stmt):
    """Host code that waits for the kernels, and ends the call if one of their checks has failed.

    `report` is an error record, whose status is a one-based index into `complaints`.
    """

    report: Buffer
    complaints: tuple[Complaint, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Deferred(Stmt):
    """Host code whose kernels leave their first failed check in `report`, for the next wait.

    The report is laid out as for `Collect`, but the device keeps it from call to call.
    """

    report: Buffer
    complaints: tuple[Complaint, ...]
    body: Stmt


@dataclass(frozen=True, slots=True, eq=False)
class AllReduce(Stmt):
    """A cross-thread reduction. Every thread along `threads` gets the combined result.

    `body` folds `terms` into the accumulators, `totals`. Both are loads of thread-private elements.
    """

    totals: tuple[Expr, ...]
    terms: tuple[Expr, ...]
    threads: frozenset[Thread]
    body: Stmt


@dataclass(frozen=True, slots=True, eq=False)
class OnDevice(Stmt):
    """One GPU kernel. Every thread runs `body`, and executes one iteration of each bound loop."""

    stage: str
    source: Source
    body: Stmt
    # The size of the launch along each axis. An axis whose size the host cannot know is missing.
    extents: tuple[tuple[Thread, Expr], ...] = ()
    # Whether it is a whole scan, whose time steps read what earlier ones wrote.
    is_persistent: bool = False
    # Once the bound loops are gone: the variable of each axis whose extent is not one.
    indices: tuple[tuple[Thread, Var], ...] = ()


NOTHING = Block(())


def block(stmts: Iterable[Stmt], buffers: Sequence[Buffer] = ()) -> Stmt:
    """The simplest statement that runs `stmts` in order. Nested blocks are flattened."""
    flat: list[Stmt] = []
    for stmt in stmts:
        if isinstance(stmt, Block) and not stmt.buffers:
            flat += stmt.stmts
        else:
            flat.append(stmt)
    if not flat:
        return NOTHING
    return flat[0] if len(flat) == 1 and not buffers else Block(tuple(flat), tuple(buffers))


def guarded(conditions: Sequence[Expr], body: Stmt, reason: str = "") -> Stmt:
    """`body` under each condition, the first outermost."""
    for condition in reversed(conditions):
        body = If(condition, body, reason=reason)
    return body


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel. A variable that is no parameter is read from the shape of one."""

    name: str
    params: tuple[Buffer | Var, ...]
    outputs: frozenset[Buffer]
    body: Stmt
    # What each import_llvm pragma gave, and its line: LLVM text, or the path of a .ll or .bc file.
    imports: tuple[tuple[str, Source], ...] = ()
    # Each argument that may be strided: its position, and its dimension of stride 1 or else -1.
    strided: tuple[tuple[int, int], ...] = ()
