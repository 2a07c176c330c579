"""The inner loop of products and attention: one tile of a product, held in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import (
    BITS,
    Cell,
    Int,
    Lanes,
    Module,
    Var,
    ceil_div,
    fma,
    least,
    most,
    where,
)
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.polynomial import Size, estimate

# So many products at most are summed in one register, which bounds the rounding error.
RUN = 256
TURN = 16  # The steps of a product between two turns of its streams.
MULTIPLICATIONS_PER_ELEMENT = 24  # They take as long as one element of a simple formula.
_UNROLL = 4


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

    def used(self, whole: int, first: Int) -> Any:
        """How many of `whole` columns a tile has, if it starts at the column `first`."""
        if whole <= self.columns or whole % self.columns == 0:
            return min(whole, self.columns)
        return least(whole - first, self.columns)

    def widths(self, k: Module, left: Int, whole: Size) -> Iterator[int]:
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


def block_product(
    tile: Tile,
    sizes: tuple[Int, Int, Int],
    columns: Any,
    a: tuple[Pointer, Int, Int],
    b: tuple[Pointer, Int],
    c: tuple[Pointer, Int],
    adds: Var | bool = False,
    streams: Sequence[Stream] = (),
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
                multiply(
                    tile, vectors, depth, (lines, a[2]), (b[0] + j, b[1]), result, adds, streams
                )
