"""Reading an operand as a matrix, and packing its blocks for the inner loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType

from ortgrad.kernels import expressions
from ortgrad.kernels.expressions import Expression, Load
from ortgrad.kernels.indexing import Axis
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import SCALAR, Int, Lanes, Var, least, where
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.points import Coordinates, Point, divided
from ortgrad.kernels.polynomial import Size, product
from ortgrad.kernels.tiles import Stream

# From a row and a column of a block to that element's address, or to a vector that starts there.
Place = Callable[[Int, Int], Pointer]
Reader = Callable[[Int, Int, Lanes], Var]
Order = Callable[[Int], Int]


def in_order(position: Int) -> Int:
    return position


class Block(NamedTuple):
    top: Any
    left: Any
    height: Any
    width: Any

    @property
    def bottom(self) -> Any:
        return self.top + self.height

    @property
    def right(self) -> Any:
        return self.left + self.width

    def reader(self, read: Reader) -> Reader:
        """The same, counted from the block's corner."""
        return lambda i, j, lanes: read(self.top + i, self.left + j, lanes)


class Matrix:
    """Two axes of an operand, at one place in the others."""

    def __init__(self, k: Kernel, x: Expression, shape: Sequence[Size], axes: tuple[int, int]):
        self.k, self.x, self._cuts = k, x, expressions.cuts([x])
        self._axes = [Axis(product(shape[i + 1 :]), size) for i, size in enumerate(shape)]
        self._rows, self._columns = (self._axes[axis] for axis in axes)
        self._at: Coordinates = {}
        # The order in which its rows and its columns are taken. No vector may cross a changed one.
        self.row_order: Order = in_order
        self.column_order: Order = in_order
        self.corner: tuple[Int, Int] = 0, 0  # The row and the column that count as the first.

    def move(self, places: dict[int, Int]) -> None:
        """Set the other axes."""
        self._at = {}
        for axis, place in places.items():
            self._at |= divided(self.k, self._axes[axis], place, self._cuts)

    def along_row(self, row: Int, column: Int, lanes: Lanes) -> Var:
        row = self.row_order(row)
        return self._point(self._rows, row, self._columns, column, lanes).vector(self.x)

    def along_column(self, row: Int, column: Int, lanes: Lanes) -> Var:
        column = self.column_order(column)
        return self._point(self._columns, column, self._rows, row, lanes).vector(self.x)

    def stride(self, axis: int, dtype: DataType) -> Size | None:
        """The step to the next row or column, if the matrix lies in memory so, in that type."""
        line, x = (self._rows, self._columns)[axis], self.x
        if not isinstance(x, Load) or x.tensor.dtype != dtype or x.guard or x.index.picks:
            return None
        whole = line.extent == 1 or any(own.holds(line) for own, _ in x.index.axes)
        return x.index.step(line) if whole else None

    def address(self, row: Int, column: Int) -> Pointer:
        """For a matrix that has a stride along its rows."""
        assert isinstance(self.x, Load)
        point = self._point(self._rows, self.row_order(row), self._columns, column, SCALAR)
        return self.k.read(self.x.tensor) + point.offset(self.x.index)

    def streams(self, block: Block, by_row: bool, rate: int) -> list[Stream]:
        fixed, along = (self._rows, self._columns)[:: 1 if by_row else -1]
        line, start, count, length = block if by_row else (block[i] for i in (1, 0, 3, 2))
        line = (self.row_order if by_row else self.column_order)(line)
        ends = [self._point(fixed, line + i, along, start, SCALAR) for i in range(2)]
        return streams(ends, expressions.leaves([self.x]), count, length, rate)

    def _point(self, fixed: Axis, place: Int, along: Axis, start: Int, lanes: Lanes) -> Point:
        first, second = self.corner[:: 1 if fixed is self._rows else -1]
        place, start = place + first, start + second
        at = self._at | divided(self.k, fixed, place, self._cuts) | {along: start}
        return Point(self.k, at, along, lanes)


def streams(
    ends: Sequence[Point], loads: Iterable[Any], rows: Int, columns: Int, rate: int
) -> list[Stream]:
    """One for each load. `ends` are the starts of a block's first two rows."""
    found = []
    for load in (x for x in loads if isinstance(x, Load) and not x.index.picks):
        first, second = (point.offset(load.index) for point in ends)
        k = ends[0].k
        memory = k.outputs.get(load.tensor) or k.read(load.tensor)
        found.append(Stream(memory + first, second - first, rows, columns, rate))
    return found


def runs_along(x: Expression, shape: Sequence[Size], axis: int) -> bool:
    """Whether its loads are contiguous along that axis."""
    line = Axis(product(shape[axis:][1:]), shape[axis])
    loads = [leaf for leaf in expressions.leaves([x]) if isinstance(leaf, Load)]
    return line.extent != 1 and all(load.index.step(line) in (0, 1) for load in loads)


def pack(k: Kernel, place: Place, read: Reader, rows: Int, columns: Int, lanes: int) -> None:
    """Copy a block whose rows are contiguous. Zeros fill each row's last vector."""
    for i in k.loop(rows):
        for j, active in k.vectors(columns, lanes):
            x = read(i, j, active)
            place(i, j).store(x if active.mask is None else where(active.mask, x, 0), Lanes(lanes))


def pack_turned(k: Kernel, place: Place, read: Reader, rows: Int, columns: Int, lanes: int) -> None:
    """Copy a block whose columns are contiguous. It writes whole squares of `lanes` a side."""
    exact = isinstance(columns, int) and columns % lanes == 0
    for j in k.loop(columns, step=lanes):
        picks = [j + n if exact else least(j + n, columns - 1) for n in range(lanes)]
        for i in k.loop(rows, step=lanes):
            whole = isinstance(rows, int) and rows % lanes == 0
            active = Lanes(lanes) if whole else k.first(rows - i, lanes)
            square = transposed([read(i, column, active) for column in picks])
            for n, line in enumerate(square):
                place(i + n, j).store(line, Lanes(lanes))


def transposed(square: list[Var]) -> list[Var]:
    """Exchange the blocks off the diagonal, then those within each block, down to elements."""
    count = half = len(square)
    square = list(square)
    while half := half // 2:
        low = [i + count - half if i & half else i for i in range(count)]
        high = [i + count if i & half else i + half for i in range(count)]
        for i in (i for i in range(count) if not i & half):
            a, b = square[i], square[i + half]
            square[i], square[i + half] = a.shuffle(b, low), a.shuffle(b, high)
    return square
