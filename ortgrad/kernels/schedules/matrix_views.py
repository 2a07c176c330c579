"""Reading an operand as a matrix, and packing blocks of it for the micro-kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from onnx_ir import DataType

from ortgrad.kernels.codegen.evaluation import Coordinates, Point, split_coordinate
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import SCALAR, Int, Lanes, Var, smaller, where
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.matmul.micro_kernel import Prefetcher
from ortgrad.kernels.symbolic import expressions
from ortgrad.kernels.symbolic.expressions import Expression, Load
from ortgrad.kernels.symbolic.indexing import Axis
from ortgrad.kernels.symbolic.polynomial import Size, product

# The first two map a block's row and column to an address, or to the vector that starts there.
Addressing = Callable[[Int, Int], Pointer]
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
        """Wrap a reader so that its rows and columns count from the block's corner."""
        return lambda i, j, lanes: read(self.top + i, self.left + j, lanes)


class Matrix:
    """A view of two axes of an operand, at fixed coordinates on the other axes."""

    def __init__(self, k: Kernel, x: Expression, shape: Sequence[Size], axes: tuple[int, int]):
        self.k, self.x, self._cuts = k, x, expressions.cuts([x])
        self._axes = [Axis(product(shape[i + 1 :]), size) for i, size in enumerate(shape)]
        self._rows, self._columns = (self._axes[axis] for axis in axes)
        self._at: Coordinates = {}
        # Permutations of the rows and the columns. No vector may run along a permuted axis.
        self.row_order: Order = in_order
        self.column_order: Order = in_order
        self.corner: tuple[Int, Int] = 0, 0  # The row and the column where the view starts.

    def move(self, coordinates: dict[int, Int]) -> None:
        """Set the coordinates on the other axes."""
        self._at = {}
        for axis, coordinate in coordinates.items():
            self._at |= split_coordinate(self.k, self._axes[axis], coordinate, self._cuts)

    def along_row(self, row: Int, column: Int, lanes: Lanes) -> Var:
        row = self.row_order(row)
        return self._point(self._rows, row, self._columns, column, lanes).vector(self.x)

    def along_column(self, row: Int, column: Int, lanes: Lanes) -> Var:
        column = self.column_order(column)
        return self._point(self._columns, column, self._rows, row, lanes).vector(self.x)

    def stride(self, axis: int, dtype: DataType) -> Size | None:
        """Return the stride of axis 0 or 1, or None unless it is strided in memory as `dtype`."""
        line, x = (self._rows, self._columns)[axis], self.x
        if not isinstance(x, Load) or x.tensor.dtype != dtype or x.guard or x.index.picks:
            return None
        is_strided = line.extent == 1 or any(part.holds(line) for part, _ in x.index.axes)
        return x.index.step(line) if is_strided else None

    def address(self, row: Int, column: Int) -> Pointer:
        """Return an element's address. The matrix must have a stride along its rows."""
        assert isinstance(self.x, Load)
        point = self._point(self._rows, self.row_order(row), self._columns, column, SCALAR)
        return self.k.read(self.x.tensor) + point.offset(self.x.index)

    def prefetchers(self, block: Block, by_row: bool, rate: int) -> list[Prefetcher]:
        fixed, along = (self._rows, self._columns)[:: 1 if by_row else -1]
        line, start, count, length = block if by_row else (block[i] for i in (1, 0, 3, 2))
        line = (self.row_order if by_row else self.column_order)(line)
        row_starts = [self._point(fixed, line + i, along, start, SCALAR) for i in range(2)]
        return prefetchers(row_starts, expressions.leaves([self.x]), count, length, rate)

    def _point(self, fixed: Axis, coordinate: Int, along: Axis, start: Int, lanes: Lanes) -> Point:
        first, second = self.corner[:: 1 if fixed is self._rows else -1]
        coordinate, start = coordinate + first, start + second
        at = self._at | split_coordinate(self.k, fixed, coordinate, self._cuts) | {along: start}
        return Point(self.k, at, along, lanes)


def prefetchers(
    row_starts: Sequence[Point], loads: Iterable[Any], rows: Int, columns: Int, rate: int
) -> list[Prefetcher]:
    """Return a prefetcher for each load. `row_starts` has the starts of the first two rows."""
    result = []
    for load in (x for x in loads if isinstance(x, Load) and not x.index.picks):
        first, second = (point.offset(load.index) for point in row_starts)
        k = row_starts[0].k
        memory = k.outputs.get(load.tensor) or k.read(load.tensor)
        result.append(Prefetcher(memory + first, second - first, rows, columns, rate))
    return result


def is_contiguous_along(x: Expression, shape: Sequence[Size], axis: int) -> bool:
    """Return whether every load in the expression is contiguous or constant along the axis."""
    line = Axis(product(shape[axis:][1:]), shape[axis])
    loads = [leaf for leaf in expressions.leaves([x]) if isinstance(leaf, Load)]
    return line.extent != 1 and all(load.index.step(line) in (0, 1) for load in loads)


def pack(k: Kernel, address: Addressing, read: Reader, rows: Int, columns: Int, lanes: int) -> None:
    """Copy a block whose rows are contiguous. Each row's last vector is padded with zeros."""
    for i in k.loop(rows):
        for j, active in k.vector_loop(columns, lanes):
            x = read(i, j, active)
            address(i, j).store(
                x if active.mask is None else where(active.mask, x, 0), Lanes(lanes)
            )


def pack_transposed(
    k: Kernel, address: Addressing, read: Reader, rows: Int, columns: Int, lanes: int
) -> None:
    """Copy a block whose columns are contiguous. It is written in full squares of vectors."""
    exact = isinstance(columns, int) and columns % lanes == 0
    for j in k.loop(columns, step=lanes):
        sources = [j + n if exact else smaller(j + n, columns - 1) for n in range(lanes)]
        for i in k.loop(rows, step=lanes):
            active = k.lanes_from(i, rows, lanes)
            square = transpose_square([read(i, column, active) for column in sources])
            for n, line in enumerate(square):
                address(i + n, j).store(line, Lanes(lanes))


def transpose_square(square: list[Var]) -> list[Var]:
    """Transpose a square of vectors by swapping ever smaller off-diagonal blocks."""
    count = half = len(square)
    square = list(square)
    while half := half // 2:
        low = [i + count - half if i & half else i for i in range(count)]
        high = [i + count if i & half else i + half for i in range(count)]
        for i in (i for i in range(count) if not i & half):
            a, b = square[i], square[i + half]
            square[i], square[i + half] = a.shuffle(b, low), a.shuffle(b, high)
    return square
