"""The two operands of a matrix product, which are either packed or read in place."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import Value

from ortgrad.graph.values import dtype
from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import Int, Lanes, smaller
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.fuser.group_members import Operands
from ortgrad.kernels.schedules.matmul.micro_kernel import Tile
from ortgrad.kernels.schedules.matrix_views import (
    Block,
    Matrix,
    is_contiguous_along,
    pack,
    pack_transposed,
)
from ortgrad.kernels.symbolic.polynomial import Size, product

BAND = 48  # The left operand is packed this many rows at a time. Every tile height divides it.
_PANEL_LANES = 8  # A packed panel of the left operand has this many lanes per step of the depth.
_L1_ELEMENTS = 2**13  # This many elements stay in the L1 cache, whatever their layout.


class ProductOperand:
    """An operand as [batch, rows, columns], with its views and casts inlined."""

    def __init__(
        self,
        r: Operands,
        x: Value,
        batch: Sequence[Size],
        transposed: bool,
        *,
        by_row: bool = False,
    ) -> None:
        """With `by_row`, vectors run along the last axis, whatever the layout in memory."""
        last_two = r.sizes.shape(x)[-2:]
        self.shape, self.dtype = [product(batch), *last_two], dtype(x)
        expression = r.operand(x, [*batch, *last_two], [])
        is_column_major = is_contiguous_along(
            expression, self.shape, 1
        ) and not is_contiguous_along(expression, self.shape, 2)
        along = 1 if is_column_major and not by_row else 2
        self.expression = r.operand(x, [*batch, *last_two], [along - 3])
        self.axes = (2, 1) if transposed else (1, 2)
        # Whether vectors run along the rows, or else along the columns.
        self.by_row = along == self.axes[1]

    def matrix(self, k: Kernel) -> Matrix:
        return Matrix(k, self.expression, self.shape, self.axes)


class LeftOperand:
    """The left operand. It is read in place if its rows are contiguous or if it is small."""

    def __init__(self, k: Kernel, operand: ProductOperand, tile: Tile) -> None:
        self.k, self.tile, self.by_row, self.matrix = k, tile, operand.by_row, operand.matrix(k)
        self.rows, size = k.size(operand.shape[operand.axes[0]]), product(operand.shape[1:])
        self.step = self.matrix.stride(1, operand.dtype)
        small = isinstance(size, int) and size <= _L1_ELEMENTS
        self.in_place = self.step == 1 or (small and self.step is not None)

    def scratch_size(self, depth: Int) -> Int:
        return 0 if self.in_place else depth * _PANEL_LANES * (BAND // self.tile.rows)

    def prepare(self, memory: Pointer, packed_depth: Int, block: Block) -> None:
        """Pack a band of rows if necessary. `memory` was sized for `packed_depth`."""
        k, height = self.k, self.tile.rows
        self._memory, self._packed_depth, self._block = memory, packed_depth, block
        if self.in_place:
            return
        if self.by_row:
            read = block.reader(self.matrix.along_row)
            pack(k, lambda i, j: memory + (i * packed_depth + j), read, *block[2:], self.tile.lanes)
            return
        tops = range(0, min(BAND, self.rows) if isinstance(self.rows, int) else BAND, height)
        masks = [k.first_lanes(self.rows - block.top - i, _PANEL_LANES) for i in tops]
        for step in k.loop(block.width):
            for i, lanes in zip(tops, masks, strict=True):
                x = block.reader(self.matrix.along_column)(i, step, lanes)
                (memory + (i // height * packed_depth + step) * _PANEL_LANES).store(
                    x, Lanes(_PANEL_LANES)
                )

    def tile_rows(self, i: Int, *, aligned: bool) -> tuple[list[Pointer], Int]:
        """Return the addresses of a tile's rows from row `i` of the band, and their stride.

        Rows past the end repeat the last row. `aligned` says that tiles start at multiples of their
        height.
        """
        height, block = self.tile.rows, self._block
        exact = aligned and isinstance(self.rows, int) and self.rows % height == 0
        rows = [i + n if exact else smaller(i + n, block.height - 1) for n in range(height)]
        if self.in_place:
            addresses = [self.matrix.address(block.top + row, block.left) for row in rows]
            return addresses, self.k.size(self.step or 0)
        if self.by_row:
            return [self._memory + row * self._packed_depth for row in rows], 1
        panel = self._memory + i // height * self._packed_depth * _PANEL_LANES
        return [panel + n for n in range(height)], _PANEL_LANES


class RightOperand:
    """The right operand. It is packed into panels a tile wide, unless it is small and dense."""

    def __init__(self, k: Kernel, operand: ProductOperand, tile: Tile, left_rows: Size) -> None:
        self.k, self.tile, self.by_row, self.matrix = k, tile, operand.by_row, operand.matrix(k)
        columns, size = operand.shape[operand.axes[1]], product(operand.shape[1:])
        self.step = self.matrix.stride(0, operand.dtype)
        has_full_vectors = isinstance(columns, int) and columns % tile.lanes == 0
        few_rows = isinstance(left_rows, int) and left_rows <= BAND
        small = isinstance(size, int) and size <= _L1_ELEMENTS * (4 if few_rows else 1)
        dense = self.step is not None and self.matrix.stride(1, operand.dtype) == 1
        self.in_place = has_full_vectors and small and dense

    def prepare(self, memory: Pointer, packed_depth: Int, block: Block) -> None:
        self._memory, self._packed_depth, self._block = memory, packed_depth, block
        width = self.tile.columns

        def address(i: Int, j: Int) -> Pointer:
            return memory + ((j // width * packed_depth + i) * width + j % width)

        if not self.in_place:
            read = block.reader(self.matrix.along_row if self.by_row else self.matrix.along_column)
            (pack if self.by_row else pack_transposed)(
                self.k, address, read, *block[2:], self.tile.lanes
            )

    def panel(self, j: Int) -> tuple[Pointer, Int]:
        """Return the first row and the row stride of the panel at column `j` of the block."""
        if self.in_place:
            first = self.matrix.address(self._block.top, self._block.left + j)
            return first, self.k.size(self.step or 0)
        return self._memory + j * self._packed_depth, self.tile.columns
