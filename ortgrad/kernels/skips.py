"""What a product leaves out: rows of its result, or steps of its sums, as each call finds."""

from __future__ import annotations

import functools
from typing import Any

from ortgrad.kernels.endings import Ending
from ortgrad.kernels.factors import Left, Right
from ortgrad.kernels.kernel import Kernel
from ortgrad.kernels.language import SCALAR, Cell, Int, Lanes, Var, least, round_up
from ortgrad.kernels.live_rows import LiveRows, Row, is_finite, is_nonzero
from ortgrad.kernels.matrices import Block, Matrix
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.polynomial import Size, estimate

_LOOK = 16  # Looking at a row takes as long as so many elements of a simple formula.


def is_worth_a_search(count: Size, *sides: Size) -> bool:
    """Among so many rows or steps, each of which costs the product of `sides`."""
    first, second = map(estimate, sides)
    return min(estimate(count), first, second) >= 64 and first * second >= 2**14


class Skips:
    """Nothing is left out."""

    room: Any = 0

    def __init__(self, k: Kernel, a: Left, b: Right, sizes: tuple[Any, Any, Any]) -> None:
        self.k, self.a, self.b, self.tile = k, a, b, a.tile
        self.rows, self.columns, self.depth = sizes

    def find(self, memory: Pointer, batch: Int) -> tuple[Any, Any]:
        """Renumber the operands, and return the rows and the depth that are left."""
        rows, depth = self._find(memory)
        due = batch * self.rows * self.depth * self.columns
        self.k.tally(due, due - batch * rows * depth * self.columns if self.room != 0 else 0)
        return rows, depth

    def see(self, sums: Pointer, tile: Block) -> None:
        """Called with each finished tile."""

    def finish(self, ending: Ending) -> None:
        """Write what was left out."""

    def _find(self, memory: Pointer) -> tuple[Any, Any]:
        return self.rows, self.depth


class _Rows(Skips):
    """All the rows that are left out have the same sums, and go through the ending as others do."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._line = round_up(self.columns, self.tile.columns) + 8 * self.tile.lanes
        self.room = self._line + LiveRows.room(self.rows)

    def _find(self, memory: Pointer) -> tuple[Any, Any]:
        k, self._sums = self.k, memory
        for j in k.loop(self._line, step=self.tile.lanes):
            (memory + j).store(0, Lanes(self.tile.lanes))
        self.a.matrix.move({0: 0})
        self._live = LiveRows(k, memory + self._line, self.rows, self._is_live, self.rows * _LOOK)
        self.a.matrix.row_order, self.a.rows = self._live, self._multiplied()
        return self.a.rows, self.depth

    def finish(self, ending: Ending) -> None:
        done = self.a.rows
        with self.k.when(done < self.rows):
            for i in self.k.share(self.rows - done, (self.rows - done) * self.columns):
                ending.finish_run(self._sums, self._live(done + i), 0, self.columns, self.columns)

    def _is_live(self, row: Int) -> Var:
        raise NotImplementedError

    def _multiplied(self) -> Var:
        return self._live.count


class UnwantedRows(_Rows):
    def __init__(self, k: Kernel, a: Left, b: Right, sizes: Any, wanted: Matrix) -> None:
        super().__init__(k, a, b, sizes)
        self._wanted = wanted

    def _is_live(self, row: Int) -> Var:
        return self._wanted.along_row(row, 0, SCALAR)


class ZeroRows(_Rows):
    """One row of zeros is multiplied for all, so an infinity on the right still gives NaN."""

    def see(self, sums: Pointer, tile: Block) -> None:
        whole = Lanes(self.tile.lanes)
        with self.k.when(tile.bottom > self._live.count):
            last = sums + (tile.height - 1) * self.tile.columns
            for j in self.k.loop(least(tile.width, self.tile.columns), step=whole.width):
                (self._sums + (tile.left + j)).store((last + j).load(whole), whole)

    def _is_live(self, row: Int) -> Var:
        read = functools.partial(self.a.matrix.along_row, row)
        return is_nonzero(self.k, read, self.depth, self.tile.lanes)

    def _multiplied(self) -> Var:
        return least(self._live.count + 1, self.rows)


class ZeroSteps(Skips):
    """A weight's gradient sums over rows. Zero times a finite factor adds nothing to that."""

    def __init__(self, *parts: Any, sums_left: bool) -> None:
        """`sums_left` says that the left factor is also summed alone."""
        super().__init__(*parts)
        self.room, self._sums_left = LiveRows.room(self.depth), sums_left

    def _find(self, memory: Pointer) -> tuple[Any, Any]:
        for factor in (self.a, self.b):
            factor.matrix.move({0: 0})
        live = LiveRows(self.k, memory, self.depth, self._is_live, self.depth * 4 * _LOOK)
        self.a.matrix.column_order = self.b.matrix.row_order = live
        return self.rows, live.count

    def _is_live(self, step: Int) -> Var:
        k, lanes = self.k, self.tile.lanes

        def column(i: Int, active: Lanes) -> Var:
            return self.a.matrix.along_column(i, step, active)

        left: tuple[Row, Int] = column, self.rows
        right: tuple[Row, Int] = functools.partial(self.b.matrix.along_row, step), self.columns
        live = Cell(k.index(0).equals(0))
        for one, other in [(left, right), (right, left)][: 1 if self._sums_left else 2]:
            with k.when(live.value), k.when(~is_nonzero(k, *one, lanes)):
                live.value = ~is_finite(k, *other, lanes)
        return live.value
