"""Skipping the rows of a product, or the steps of its sums, that a call finds unnecessary."""

from __future__ import annotations

import functools
from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel
from ortgrad.kernels.codegen.language import SCALAR, Int, Lanes, Mutable, Var, round_up, smaller
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.live_rows import LiveRows, Row, is_finite, is_nonzero
from ortgrad.kernels.schedules.matmul.epilogues import Epilogue
from ortgrad.kernels.schedules.matmul.operands import LeftOperand, RightOperand
from ortgrad.kernels.schedules.matrix_views import Block, Matrix
from ortgrad.kernels.schedules.scratch import fill
from ortgrad.kernels.symbolic.polynomial import Size, estimate

_ROW_TEST_WORK = 16  # The units of work that testing one row takes.


def is_worth_searching(count: Size, *sides: Size) -> bool:
    """Return whether a search pays off among `count` rows or steps, each costing `sides` FMAs."""
    first, second = map(estimate, sides)
    return min(estimate(count), first, second) >= 64 and first * second >= 2**14


class Skips:
    """The base class, which skips nothing."""

    scratch_size: Any = 0

    def __init__(
        self, k: Kernel, a: LeftOperand, b: RightOperand, sizes: tuple[Any, Any, Any]
    ) -> None:
        self.k, self.a, self.b, self.tile = k, a, b, a.tile
        self.rows, self.columns, self.depth = sizes

    def find(self, memory: Pointer, batch: Int) -> tuple[Any, Any]:
        """Reorder the operands to put live rows or steps first. Return the new rows and depth."""
        rows, depth = self._find(memory)
        total = batch * self.rows * self.depth * self.columns
        self.k.tally(
            total, total - batch * rows * depth * self.columns if self.scratch_size != 0 else 0
        )
        return rows, depth

    def after_tile(self, sums: Pointer, tile: Block) -> None:
        """Inspect a finished tile."""

    def finish(self, epilogue: Epilogue) -> None:
        """Write the results of the skipped rows."""

    def _find(self, memory: Pointer) -> tuple[Any, Any]:
        return self.rows, self.depth


class _RowSkips(Skips):
    """Skips rows. All skipped rows share one row of sums, to which the epilogue is applied."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._row_length = round_up(self.columns, self.tile.columns) + 8 * self.tile.lanes
        self.scratch_size = self._row_length + LiveRows.scratch_size(self.rows)

    def _find(self, memory: Pointer) -> tuple[Any, Any]:
        k, self._sums = self.k, memory
        fill(k, memory, self._row_length, self.tile.lanes)
        self.a.matrix.move({0: 0})
        self._live = LiveRows(
            k, memory + self._row_length, self.rows, self._is_live, self.rows * _ROW_TEST_WORK
        )
        self.a.matrix.row_order, self.a.rows = self._live, self._rows_to_multiply()
        return self.a.rows, self.depth

    def finish(self, epilogue: Epilogue) -> None:
        done = self.a.rows
        with self.k.when(done < self.rows):
            for i in self.k.parallel_loop(self.rows - done, (self.rows - done) * self.columns):
                epilogue.apply_to_row(
                    self._sums, self._live(done + i), 0, self.columns, self.columns
                )

    def _is_live(self, row: Int) -> Var:
        raise NotImplementedError

    def _rows_to_multiply(self) -> Var:
        return self._live.count


class UnwantedRows(_RowSkips):
    """Skips the rows that the mask of a GemmOnRows excludes."""

    def __init__(
        self, k: Kernel, a: LeftOperand, b: RightOperand, sizes: Any, wanted: Matrix
    ) -> None:
        super().__init__(k, a, b, sizes)
        self._wanted = wanted

    def _is_live(self, row: Int) -> Var:
        return self._wanted.along_row(row, 0, SCALAR)


class ZeroRows(_RowSkips):
    """Skips rows of zeros. One is still multiplied, so that an infinity on the right gives NaN."""

    def after_tile(self, sums: Pointer, tile: Block) -> None:
        unmasked = Lanes(self.tile.lanes)
        with self.k.when(tile.bottom > self._live.count):
            last = sums + (tile.height - 1) * self.tile.columns
            for j in self.k.loop(smaller(tile.width, self.tile.columns), step=unmasked.width):
                (self._sums + (tile.left + j)).store((last + j).load(unmasked), unmasked)

    def _is_live(self, row: Int) -> Var:
        read = functools.partial(self.a.matrix.along_row, row)
        return is_nonzero(self.k, read, self.depth, self.tile.lanes)

    def _rows_to_multiply(self) -> Var:
        return smaller(self._live.count + 1, self.rows)


class ZeroSteps(Skips):
    """Skips the steps of the depth at which one operand is zero and the other is finite.

    In a weight's gradient, those steps are the rows whose output gradient is zero.
    """

    def __init__(self, *parts: Any, sums_left: bool) -> None:
        """`sums_left` says that the kernel also sums the left operand's rows."""
        super().__init__(*parts)
        self.scratch_size, self._sums_left = LiveRows.scratch_size(self.depth), sums_left

    def _find(self, memory: Pointer) -> tuple[Any, Any]:
        for operand in (self.a, self.b):
            operand.matrix.move({0: 0})
        live = LiveRows(self.k, memory, self.depth, self._is_live, self.depth * 4 * _ROW_TEST_WORK)
        self.a.matrix.column_order = self.b.matrix.row_order = live
        return self.rows, live.count

    def _is_live(self, step: Int) -> Var:
        k, lanes = self.k, self.tile.lanes

        def column(i: Int, active: Lanes) -> Var:
            return self.a.matrix.along_column(i, step, active)

        left: tuple[Row, Int] = column, self.rows
        right: tuple[Row, Int] = functools.partial(self.b.matrix.along_row, step), self.columns
        live = Mutable(k.index(0).equals(0))
        for one, other in [(left, right), (right, left)][: 1 if self._sums_left else 2]:
            with k.when(live.value), k.when(~is_nonzero(k, *one, lanes)):
                live.value = ~is_finite(k, *other, lanes)
        return live.value
