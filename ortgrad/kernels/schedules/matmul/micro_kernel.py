"""The micro-kernel for matrix products, which accumulates one tile of the result in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import (
    BITS,
    Int,
    Lanes,
    Module,
    Mutable,
    Var,
    ceil_div,
    fma,
    larger,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.scratch import even_block_length
from ortgrad.kernels.symbolic.polynomial import Size, estimate, variable

# One register accumulates at most this many terms, which bounds the rounding error.
MAX_DEPTH = 256
PREFETCH_INTERVAL = 16  # The micro-kernel advances its prefetchers once in this many steps.
FMAS_PER_WORK_UNIT = 24  # This many FMAs take as long as one unit of work. See `kernel.GRAIN`.
ANY_WIDTH = variable(0)  # Stands for a number of columns that is known only at run time.
_UNROLL = 4


class Tile(NamedTuple):
    """The shape of the block of a product that stays in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @classmethod
    def best(cls, k: Kernel, kind: str, rows: Size, columns: Size) -> Tile:
        """Return the tile shape with the fewest estimated cycles for a result of this size."""
        lanes = k.processor.lanes(kind)
        shapes = [(6, 4), (8, 3), (8, 2)] if k.processor.registers > 16 else [(6, 2)]
        count, width = estimate(rows, 1000), ceil_div(estimate(columns, 1000), lanes)

        def cycles(height: int, vectors: int) -> float:
            """Assume two FMAs per cycle, a latency that needs eight in flight, and cheap loads."""
            return (max(height * vectors, 8) + (height + vectors) / 4) / 2 if vectors else 0

        def total(shape: tuple[int, int]) -> float:
            full, rest = divmod(width, shape[1])
            return ceil_div(count, shape[0]) * (full * cycles(*shape) + cycles(shape[0], rest))

        height, vectors = min([*shapes, (8, 1)], key=total)
        return cls(height, min(vectors, width), lanes)

    def used(self, total: int, first: Int) -> Any:
        """Return how many of `total` columns lie in the tile that starts at column `first`."""
        if total <= self.columns or total % self.columns == 0:
            return min(total, self.columns)
        return smaller(total - first, self.columns)

    def widths(self, k: Module, remaining: Int, total: Size) -> Iterator[int]:
        """Branch on how many vectors a tile needs, when `remaining` of `total` columns are left."""
        if isinstance(total, int):
            last = ceil_div(total % self.columns, self.lanes) or self.vectors
            options = sorted({last, *[self.vectors] * (total > self.columns)})
        else:
            options = list(range(1, self.vectors + 1))
        if len(options) == 1:
            yield options[0]
            return
        count = k.index(smaller(ceil_div(remaining, self.lanes), self.vectors))
        for option in options:
            with k.when(count.equals(option)):
                yield option


class Prefetcher:
    """Prefetches a block of memory a few cache lines at a time, while the micro-kernel runs."""

    def __init__(self, first: Pointer, step: Int, rows: Int, columns: Int, rate: int) -> None:
        """`step` is the row stride, and `rate` is the number of lines that `advance` fetches."""
        k, self._rate, self._line = first.k, rate, 512 // BITS[first.kind]
        self._first, self._lines = first, ceil_div(columns, self._line)
        self._skip = step - (self._lines - 1) * self._line
        self._remaining = Mutable(k.index(rows * self._lines))
        self._offset, self._in_row = Mutable(k.index(0)), Mutable(k.index(self._lines))

    def advance(self) -> None:
        with self._first.k.when(self._remaining.value > 0):
            self._remaining.value -= self._rate
            for _ in range(self._rate):
                (self._first + self._offset.value).prefetch(2)
                ends_row = self._in_row.value.equals(1)
                self._offset.value += where(ends_row, self._skip, self._line)
                self._in_row.value = where(ends_row, self._lines, self._in_row.value - 1)


def multiply_tile(
    tile: Tile,
    vectors: int,
    depth: Int,
    a: tuple[Sequence[Pointer], Int],
    b: tuple[Pointer, Int],
    c: tuple[Pointer, Int],
    accumulate: Var | bool = False,
    prefetchers: Sequence[Prefetcher] = (),
) -> None:
    """Emit `c = a @ b` for one tile, or `c += a @ b` if `accumulate` holds.

    `a` has the address of each row and the stride along a row. `b` and `c` each have the address of
    the first row and the row stride. Only the first `vectors` vectors of a row are computed.
    """
    k, lanes = b[0].k, Lanes(tile.lanes)
    zero = k.constant(0, b[0].kind, tile.lanes)

    def add_steps(sums: list[list[Mutable]], first: Int, count: int) -> None:
        rows, line = [row + first * a[1] for row in a[0]], b[0] + first * b[1]
        for step in range(count):
            right = [(line + (step * b[1] + v * tile.lanes)).load(lanes) for v in range(vectors)]
            for row, row_sums in zip(rows, sums, strict=True):
                left = row[step * a[1]]
                for total, factor in zip(row_sums, right, strict=True):
                    total.value = fma(left, factor, total.value)

    for start in k.loop(larger(depth, 1), step=MAX_DEPTH):
        sums = [[Mutable(zero) for _ in range(vectors)] for _ in range(tile.rows)]
        stop, unroll = smaller(start + MAX_DEPTH, depth), _UNROLL if vectors == tile.vectors else 1
        exact = unroll == 1 or (isinstance(depth, int) and depth % unroll == 0)
        unrolled_stop = stop if exact else stop - stop % unroll
        for step in k.loop(unrolled_stop, start=start, step=unroll):
            if prefetchers:
                with k.when((k.index(step) % PREFETCH_INTERVAL).equals(0)):
                    for prefetcher in prefetchers:
                        prefetcher.advance()
            add_steps(sums, step, unroll)
        for step in () if exact else k.loop(stop, start=unrolled_stop):
            add_steps(sums, step, 1)
        targets = [
            (c[0] + i * c[1] + v * tile.lanes, total)
            for i, row_sums in enumerate(sums)
            for v, total in enumerate(row_sums)
        ]
        adds_to_c = False if isinstance(depth, int) and depth <= MAX_DEPTH else start > 0
        if (adds_to_c := adds_to_c | accumulate) is not False:
            with k.when(adds_to_c):
                for target, total in targets:
                    total.value += target.load(lanes)
        for target, total in targets:
            target.store(total.value, lanes)


def block_product(
    tile: Tile,
    sizes: tuple[Int, Int, Int],
    columns: Any,
    a: tuple[Pointer, Int, Int],
    b: tuple[Pointer, Int],
    c: tuple[Pointer, Int],
    accumulate: Var | bool = False,
    prefetchers: Sequence[Prefetcher] = (),
) -> None:
    """Emit a product in scratch memory, tile by tile. Rows and columns round up to full tiles.

    `sizes` are the rows, the columns and the depth. `columns` is the number of columns as a `Size`,
    which tells whether it is static. `a` has an address, the row stride and the column stride.
    """
    k, (rows, width, depth) = b[0].k, sizes
    for j in k.loop(width, step=tile.columns):
        for vectors in tile.widths(k, width - j, columns):
            for i in k.loop(rows, step=tile.rows):
                lines = [a[0] + i * a[1] + n * a[1] for n in range(tile.rows)]
                result = c[0] + (i * c[1] + j), c[1]
                multiply_tile(
                    tile,
                    vectors,
                    depth,
                    (lines, a[2]),
                    (b[0] + j, b[1]),
                    result,
                    accumulate,
                    prefetchers,
                )


def panel_product(
    tile: Tile,
    width: int,
    rows: Int,
    depth: Any,
    a: tuple[Pointer, Int],
    b: Pointer,
    c: Pointer,
    accumulate: Var | bool = False,
) -> None:
    """Emit `c = a @ b`, or `c += a @ b`, for one panel.

    The rows of `b` and `c` are as wide as a tile, and their first `width` vectors are used.
    """
    k, step, exact = b.k, MAX_DEPTH, False
    if isinstance(depth, int):
        step = even_block_length(depth, MAX_DEPTH, 1)
        exact = depth % step == 0
    for start in k.loop(larger(depth, 1), step=step):
        length = step if exact and depth else smaller(depth - start, step)
        for i in k.loop(rows, step=tile.rows):
            lines = [a[0] + (i * a[1] + start) + n * a[1] for n in range(tile.rows)]
            right, sums = (
                (x, tile.columns) for x in (b + start * tile.columns, c + i * tile.columns)
            )
            multiply_tile(tile, width, length, (lines, 1), right, sums, (start > 0) | accumulate)
