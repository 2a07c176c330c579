"""A product's two operands: where its tiles read them, and how they get there."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Value

from ortgrad.graph.values import dtype
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import Int, Lanes, least
from ortgrad.kernels.matrices import Block, Matrix, pack, pack_turned, runs_along
from ortgrad.kernels.members import Operands
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.polynomial import Size, product
from ortgrad.kernels.tiles import Tile

BAND = 48  # The rows of the left operand that are packed at once: whole tiles of any height.
_SLIVER = 8  # The lanes that one step of a tile's rows takes up, when packed.
_FIRST_LEVEL = 2**13  # So many elements stay in the fastest cache, however they lie.


class Factor:
    """An operand as [batch, rows, columns], with any views and casts folded in."""

    def __init__(
        self,
        r: Operands,
        x: Value,
        batch: Sequence[Size],
        transposed: bool,
        *,
        by_row: bool = False,
    ) -> None:
        """With `by_row`, it is read along its last axis however it lies."""
        own = r.sizes.shape(x)[-2:]
        self.shape, self.dtype = [product(batch), *own], dtype(x)
        found = r.operand(x, [*batch, *own], [])
        turned = runs_along(found, self.shape, 1) and not runs_along(found, self.shape, 2)
        along = 1 if turned and not by_row else 2
        self.expression = r.operand(x, [*batch, *own], [along - 3])
        self.axes = (2, 1) if transposed else (1, 2)
        self.by_row = along == self.axes[1]  # Whether its rows are contiguous, or else its columns.

    def matrix(self, k: Kernel) -> Matrix:
        return Matrix(k, self.expression, self.shape, self.axes)


class Left:
    """It is read where it lies if its rows are contiguous, or if it is small."""

    def __init__(self, k: Kernel, factor: Factor, tile: Tile) -> None:
        self.k, self.tile, self.by_row, self.matrix = k, tile, factor.by_row, factor.matrix(k)
        self.rows, size = k.size(factor.shape[factor.axes[0]]), product(factor.shape[1:])
        self.step = self.matrix.stride(1, factor.dtype)
        small = isinstance(size, int) and size <= _FIRST_LEVEL
        self.in_place = self.step == 1 or (small and self.step is not None)

    def room(self, depth: Int) -> Int:
        return 0 if self.in_place else depth * _SLIVER * (BAND // self.tile.rows)

    def prepare(self, memory: Pointer, room: Int, block: Block) -> None:
        """Make a band ready. `room` is the depth that `memory` was measured for."""
        k, height = self.k, self.tile.rows
        self._memory, self._room, self._block = memory, room, block
        if self.in_place:
            return
        if self.by_row:
            read = block.reader(self.matrix.along_row)
            pack(k, lambda i, j: memory + (i * room + j), read, *block[2:], self.tile.lanes)
            return
        tops = range(0, min(BAND, self.rows) if isinstance(self.rows, int) else BAND, height)
        masks = [k.first(self.rows - block.top - i, _SLIVER) for i in tops]
        for step in k.loop(block.width):
            for i, lanes in zip(tops, masks, strict=True):
                x = block.reader(self.matrix.along_column)(i, step, lanes)
                (memory + (i // height * room + step) * _SLIVER).store(x, Lanes(_SLIVER))

    def tile_rows(self, i: Int, *, aligned: bool) -> tuple[list[Pointer], Int]:
        """From row `i` of the band on, and the step along them. The last row stands for any more.

        `aligned` says that tiles start at multiples of their height.
        """
        height, block = self.tile.rows, self._block
        exact = aligned and isinstance(self.rows, int) and self.rows % height == 0
        rows = [i + n if exact else least(i + n, block.height - 1) for n in range(height)]
        if self.in_place:
            found = [self.matrix.address(block.top + row, block.left) for row in rows]
            return found, self.k.size(self.step or 0)
        if self.by_row:
            return [self._memory + row * self._room for row in rows], 1
        sliver = self._memory + i // height * self._room * _SLIVER
        return [sliver + n for n in range(height)], _SLIVER


class Right:
    """It is packed in panels as wide as a tile, unless too few rows would read those."""

    def __init__(self, k: Kernel, factor: Factor, tile: Tile, readers: Size) -> None:
        self.k, self.tile, self.by_row, self.matrix = k, tile, factor.by_row, factor.matrix(k)
        columns, size = factor.shape[factor.axes[1]], product(factor.shape[1:])
        self.step = self.matrix.stride(0, factor.dtype)
        whole = isinstance(columns, int) and columns % tile.lanes == 0
        few = isinstance(readers, int) and readers <= BAND
        small = isinstance(size, int) and size <= _FIRST_LEVEL * (4 if few else 1)
        dense = self.step is not None and self.matrix.stride(1, factor.dtype) == 1
        self.in_place = whole and small and dense

    def prepare(self, memory: Pointer, room: Int, block: Block) -> None:
        self._memory, self._room, self._block = memory, room, block
        width = self.tile.columns

        def place(i: Int, j: Int) -> Pointer:
            return memory + ((j // width * room + i) * width + j % width)

        if not self.in_place:
            read = block.reader(self.matrix.along_row if self.by_row else self.matrix.along_column)
            (pack if self.by_row else pack_turned)(self.k, place, read, *block[2:], self.tile.lanes)

    def panel(self, j: Int) -> tuple[Pointer, Int]:
        """From column `j` of the block on: its first row, and the step to the next."""
        if self.in_place:
            first = self.matrix.address(self._block.top, self._block.left + j)
            return first, self.k.size(self.step or 0)
        return self._memory + j * self._room, self.tile.columns
