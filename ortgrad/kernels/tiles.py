"""What products and attention are built from: packing operands, and a product held in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels import expressions
from ortgrad.kernels.expressions import Expression, Load
from ortgrad.kernels.indexing import Axis
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import BITS, Cell, Int, Lanes, Var, ceil_div, fma, least, most, where
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.points import Coordinates, Point, divided
from ortgrad.kernels.polynomial import Size, estimate, product

# So many products at most are summed in one register, which bounds the rounding error.
RUN = 256
TURN = 16  # The steps of a product between two turns of its streams.
_UNROLL = 4
# From a row and a column of a block to that element's address.
Place = Callable[[Int, Int], Pointer]


class Tile(NamedTuple):
    """The block of a product that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @classmethod
    def best(cls, k: Kernel, kind: str, rows: Size, columns: Size) -> Tile:
        lanes = k.processor.lanes(kind)
        shapes = [(6, 4), (8, 3), (8, 2)] if k.processor.registers > 16 else [(6, 2)]
        count, width = estimate(rows, 1000), ceil_div(estimate(columns, 1000), lanes)

        def cycles(height: int, vectors: int) -> float:
            """Two multiplications a cycle, eight in flight, and a little for each load."""
            return (max(height * vectors, 8) + (height + vectors) / 4) / 2 if vectors else 0

        def total(shape: tuple[int, int]) -> float:
            whole, rest = divmod(width, shape[1])
            return ceil_div(count, shape[0]) * (whole * cycles(*shape) + cycles(shape[0], rest))

        height, vectors = min([*shapes, (8, 1)], key=total)
        return cls(height, min(vectors, width), lanes)

    def widths(self, k: Kernel, left: Int, whole: Size) -> Iterator[int]:
        """Branch on how many vectors cover `left` columns, out of `whole` that are cut in tiles."""
        if isinstance(whole, int):
            last = ceil_div(whole % self.columns, self.lanes) or self.vectors
            options = sorted({last, *[self.vectors] * (whole > self.columns)})
        else:
            options = list(range(1, self.vectors + 1))
        if len(options) == 1:
            yield options[0]
            return
        count = k.index(least(ceil_div(left, self.lanes), self.vectors))
        for option in options:
            with k.when(count.equals(option)):
                yield option


class Stream:
    """Fetches a block of memory into the cache, a few lines at a time, while products run."""

    def __init__(self, first: Pointer, step: Int, rows: Int, columns: Int, rate: int) -> None:
        """`step` leads from one row to the next, and `rate` is the lines that a turn fetches."""
        k, self._rate, self._line = first.k, rate, 512 // BITS[first.kind]
        self._first, self._lines = first, ceil_div(columns, self._line)
        self._skip = step - (self._lines - 1) * self._line
        self._left = Cell(k.index(rows * self._lines))
        self._offset, self._in_row = Cell(k.index(0)), Cell(k.index(self._lines))

    def turn(self) -> None:
        with self._first.k.when(self._left.value > 0):
            self._left.value -= self._rate
            for _ in range(self._rate):
                (self._first + self._offset.value).prefetch(2)
                ends = self._in_row.value.equals(1)
                self._offset.value += where(ends, self._skip, self._line)
                self._in_row.value = where(ends, self._lines, self._in_row.value - 1)


def multiply(
    tile: Tile,
    vectors: int,
    depth: Int,
    a: tuple[Sequence[Pointer], Int],
    b: tuple[Pointer, Int],
    c: tuple[Pointer, Int],
    adds: Var | bool = False,
    streams: Sequence[Stream] = (),
) -> None:
    """`c = a @ b`, or `c += a @ b`, for one tile.

    `a` is its rows and the step along them. `b` and `c` are their first rows and the step down.
    """
    k, lanes = b[0].k, Lanes(tile.lanes)
    zero = k.constant(0, b[0].kind, tile.lanes)

    def accumulate(sums: list[list[Cell]], first: Int, count: int) -> None:
        rows, line = [row + first * a[1] for row in a[0]], b[0] + first * b[1]
        for step in range(count):
            right = [(line + (step * b[1] + v * tile.lanes)).load(lanes) for v in range(vectors)]
            for row, cells in zip(rows, sums, strict=True):
                left = row[step * a[1]]
                for cell, factor in zip(cells, right, strict=True):
                    cell.value = fma(left, factor, cell.value)

    for start in k.loop(most(depth, 1), step=RUN):
        sums = [[Cell(zero) for _ in range(vectors)] for _ in range(tile.rows)]
        stop, unroll = least(start + RUN, depth), _UNROLL if vectors == tile.vectors else 1
        exact = unroll == 1 or (isinstance(depth, int) and depth % unroll == 0)
        whole = stop if exact else stop - stop % unroll
        for step in k.loop(whole, start=start, step=unroll):
            if streams:
                with k.when((k.index(step) % TURN).equals(0)):
                    for stream in streams:
                        stream.turn()
            accumulate(sums, step, unroll)
        for step in () if exact else k.loop(stop, start=whole):
            accumulate(sums, step, 1)
        places = [
            (c[0] + i * c[1] + v * tile.lanes, cell)
            for i, cells in enumerate(sums)
            for v, cell in enumerate(cells)
        ]
        again = False if isinstance(depth, int) and depth <= RUN else start > 0
        if (again := again | adds) is not False:
            with k.when(again):
                for place, cell in places:
                    cell.value += place.load(lanes)
        for place, cell in places:
            place.store(cell.value, lanes)


class Matrix:
    """The last two axes of an operand, or any two that are chosen, at one place in the others."""

    def __init__(self, k: Kernel, x: Expression, shape: Sequence[Size], axes: tuple[int, int]):
        self.k, self.x, self._cuts = k, x, expressions.cuts([x])
        self._axes = [Axis(product(shape[i + 1 :]), size) for i, size in enumerate(shape)]
        self._rows, self._columns = (self._axes[axis] for axis in axes)
        self._at: Coordinates = {}

    def at(self, places: dict[int, Int]) -> Matrix:
        """Set the other axes."""
        self._at = {}
        for axis, place in places.items():
            self._at |= divided(self.k, self._axes[axis], place, self._cuts)
        return self

    def along_row(self, row: Int, column: Int, lanes: Lanes) -> Var:
        return self._point(self._rows, row, self._columns, column, lanes).vector(self.x)

    def along_column(self, row: Int, column: Int, lanes: Lanes) -> Var:
        return self._point(self._columns, column, self._rows, row, lanes).vector(self.x)

    def row_in_memory(self, row: Int) -> Pointer:
        assert isinstance(self.x, Load)
        point = self._point(self._rows, row, self._columns, 0, Lanes())
        return self.k.read(self.x.tensor) + point.offset(self.x.index)

    def streams(
        self, rows: tuple[Int, Int], columns: tuple[Int, Int], by_row: bool, rate: int
    ) -> list[Stream]:
        """For a block, given by its start and its length each way."""
        (fixed, (place, count)), (along, (start, length)) = [
            (self._rows, rows),
            (self._columns, columns),
        ][:: 1 if by_row else -1]
        ends = [self._point(fixed, place + i, along, start, Lanes()) for i in range(2)]
        return streams(ends, expressions.leaves([self.x]), count, length, rate)

    def _point(self, fixed: Axis, place: Int, along: Axis, start: Int, lanes: Lanes) -> Point:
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


Reader = Callable[[Int, Int, Lanes], Var]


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


def block_product(
    tile: Tile,
    sizes: tuple[Int, Int, Int],
    columns: Any,
    a: tuple[Pointer, Int, Int],
    b: tuple[Pointer, Int],
    c: tuple[Pointer, Int],
    adds: bool = False,
) -> None:
    """A product in scratch memory, of `sizes` rows, columns and depth, rounded up to whole tiles.

    `a` has the step to its next row and the step along one. `columns` is their count, if static.
    """
    k, (rows, width, depth) = b[0].k, sizes
    for j in k.loop(width, step=tile.columns):
        for vectors in tile.widths(k, width - j, columns):
            for i in k.loop(rows, step=tile.rows):
                lines = [a[0] + i * a[1] + n * a[1] for n in range(tile.rows)]
                result = c[0] + (i * c[1] + j), c[1]
                multiply(tile, vectors, depth, (lines, a[2]), (b[0] + j, b[1]), result, adds)
