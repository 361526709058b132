"""Strided views: map a buffer that hand-written code declares onto the real buffer."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.arith.facts import Facts
from treadle.arith.linear import Linear
from treadle.arith.simplify import divide
from treadle.errors import ScheduleError
from treadle.ir.expr import ONE, ZERO, Binary, Broadcast, Expr, Load, Op, Ramp
from treadle.ir.memory import Buffer, Sharing
from treadle.ir.ops import broadcast


def strides_of(buffer: Buffer) -> list[Linear]:
    if buffer.strides:
        return [Linear.of(each) for each in buffer.strides]
    return compact_strides([Linear.of(size) for size in buffer.shape])


def compact_strides(shape: Sequence[Linear]) -> list[Linear]:
    strides = [Linear.of(1)]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * size)
    return strides[::-1] if shape else []


def _dot(left: Sequence[Linear], right: Sequence[Linear | int]) -> Linear:
    return sum((a * b for a, b in zip(left, right, strict=True)), Linear.of(0))


@dataclass(frozen=True, eq=False)
class BufferView:
    """An affine view: element (i, j, ...) is at `start + i * matrix[0] + j * matrix[1] + ...`."""

    buffer: Buffer
    shape: list[Linear]
    start: list[Linear]
    matrix: list[list[int]]
    is_writable: bool

    @staticmethod
    def whole(buffer: Buffer, is_writable: bool) -> "BufferView":
        rank = range(len(buffer.shape))
        matrix = [[int(row == column) for column in rank] for row in rank]
        shape = [Linear.of(size) for size in buffer.shape]
        return BufferView(buffer, shape, [Linear.of(0) for _ in rank], matrix, is_writable)

    @property
    def strides(self) -> list[Linear]:
        return [_dot(strides_of(self.buffer), row) for row in self.matrix]

    @property
    def offset(self) -> Linear:
        """Fragments are numbered, not addressed, so their offsets count whole tiles."""
        if not self.buffer.scope.holds_fragments:
            return _dot(strides_of(self.buffer), self.start)
        number, tile = Linear.of(0), Linear.of(1)
        for start, size, span in zip(self.start, self.buffer.shape, self.spans, strict=True):
            tiles, position = (divide(e, span, Facts())[0] for e in (Linear.of(size), start))
            number, tile = number * tiles + position, tile * span
        return number * tile

    @property
    def spans(self) -> list[Linear]:
        """How far the view stretches along each of the buffer's dimensions."""
        lasts = [size - 1 for size in self.shape]
        dimensions = range(len(self.start))
        return [_dot(lasts, [abs(row[at]) for row in self.matrix]) + 1 for at in dimensions]

    def fits(self) -> list[Linear]:
        """Forms that are all >= 0 if the whole view lies inside the buffer."""
        forms, lasts = [], [size - 1 for size in self.shape]
        for at, (start, size) in enumerate(zip(self.start, self.buffer.shape, strict=True)):
            low = start + _dot(lasts, [min(row[at], 0) for row in self.matrix])
            forms += [low, Linear.of(size) - low - self.spans[at]]
        return forms

    def base(self) -> Load:
        return Load(self.buffer, [ZERO for _ in self.buffer.shape])

    def element(self, indices: Sequence[Expr]) -> Load:
        """A single index counts through the view's elements, row by row."""
        if indices and indices[-1].dtype.lanes > 1:
            return self._vector(indices)
        if len(indices) == len(self.shape):
            return self._at([Linear.of(index) for index in indices])
        if self._is_compact:
            return self.raw(indices[0])
        position, rest = [], Linear.of(indices[0])
        for size in self.shape[:0:-1]:
            rest, index = divide(rest, size, Facts())
            position.append(index)
        return self._at([rest, *reversed(position)])

    @property
    def _is_compact(self) -> bool:
        pairs = zip(self.strides, compact_strides(self.shape), strict=True)
        return all(actual.expr() is compact.expr() for actual, compact in pairs)

    def _at(self, position: Sequence[Linear]) -> Load:
        moves = [_dot(position, [row[at] for row in self.matrix]) for at in range(len(self.start))]
        return Load(self.buffer, [(a + b).expr() for a, b in zip(self.start, moves, strict=True)])

    def raw(self, offset: Expr) -> Load:
        return self.beyond(self._at([Linear.of(0) for _ in self.shape]), offset)

    def beyond(self, first: Load, offset: Expr) -> Load:
        """What lies `offset` places further on in memory. The last index may overrun its row."""
        if offset is ZERO:
            return first
        is_start = all(index is ZERO for index in first.indices) and not self.buffer.strides
        # A buffer inside a kernel may yet get more dimensions, so it keeps its indices.
        if is_start and (self.buffer.scope.sharing is Sharing.GRID or len(first.indices) < 2):
            return Load(self.buffer, [offset])
        if strides_of(self.buffer)[-1].expr() is not ONE:
            raise ScheduleError(
                f"hand-written code cannot use a flat offset into {self.buffer.name}: "
                "storage_align has put gaps between the elements of its rows",
                source=self.buffer.source,
                hint="align an outer dimension instead",
            )
        self.buffer.rows_may_be_overrun = True
        *outer, last = first.indices
        if isinstance(offset, Ramp):
            moved: Expr = Ramp(Binary(Op.ADD, last, offset.base), offset.stride, offset.dtype.lanes)
        else:
            moved = Binary(Op.ADD, broadcast(last, offset.dtype.lanes), offset)
        return Load(self.buffer, [*outer, moved])

    def _vector(self, indices: Sequence[Expr]) -> Load:
        *outer, lanes = indices
        count = lanes.dtype.lanes
        if len(indices) != len(self.shape) and not self._is_compact:
            raise ScheduleError(
                f"a vector cannot be accessed by a flat index in a strided view of "
                f"{self.buffer.name}",
                hint="give one index for each dimension",
            )
        stride = self.strides[-1] if len(indices) == len(self.shape) else Linear.of(1)
        if isinstance(lanes, Ramp):
            ramp = Ramp(ZERO, (Linear.of(lanes.stride) * stride).expr(), count)
            return self.beyond(self.element([*outer, lanes.base]), ramp)
        offsets = Binary(Op.MUL, lanes, Broadcast(stride.expr(), count))
        return self.beyond(self.element([*outer, ZERO]), offsets)
