"""The gradients of a recurrence's weights, added up a few steps at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import Cell, Int, Lanes, Var, ceil_div, least, most
from ortgrad.kernels.matrices import Block, pack
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT, RUN, Tile, multiply

_GRAIN = 48  # Workers share the result's rows in these: whole tiles, and whole vectors.


class Term(NamedTuple):
    """`result += left.T @ right`. With no right operand, it is the sum of the left one's rows."""

    result: Pointer
    left: Pointer
    right: Callable[[Int], Pointer] | None  # From a row's number to that row.
    width: int


class OuterSums:
    """Each result has `height` rows. The left operands' own rows are `stride` apart."""

    OVERRUN = 8  # A last tile reads so far past the end of a left operand.
    memory: Pointer  # It must be given `room` elements.

    def __init__(self, k: Kernel, kind: str, height: int, stride: int, work: Int) -> None:
        """`work` is about how many multiplications a row of a result takes in one `add`."""
        self.k, self.kind, self.height, self.stride = k, kind, height, stride
        self.lanes, self.units = k.processor.lanes(kind), ceil_div(height, _GRAIN)
        self.workers = k.workers(self.units, height * work // MULTIPLICATIONS_PER_ELEMENT)
        self._panel = RUN * 4 * self.lanes
        self.room = self.workers * self._panel

    def add(self, terms: Sequence[Term], depth: Int, *, adds: Var | bool) -> None:
        """Unless it `adds`, the results start at zero."""
        k, runs = self.k, most(ceil_div(depth, RUN), 1)
        for worker in k.parallel(self.workers) if terms else ():
            top, bottom = (n * _GRAIN for n in portion(self.units, worker, self.workers))
            for run in k.loop(runs):
                first, last = portion(depth, run, runs)
                block = Block(top, first, least(bottom, self.height) - top, last - first)
                for term in terms:
                    if term.right is None:
                        self._sum(term, block, adds | (run > 0))
                    else:
                        panel = self.memory + worker * self._panel
                        self._product(term, block, adds | (run > 0), panel)

    def _sum(self, term: Term, block: Block, adds: Var | bool) -> None:
        """`block` is of the left operand, transposed."""
        k = self.k
        for i in k.loop(block.bottom, start=block.top, step=self.lanes):
            total, active = (
                Cell(k.constant(0, self.kind, self.lanes)),
                k.first(block.bottom - i, self.lanes),
            )
            for row in k.loop(block.right, start=block.left):
                total.value += (term.left + (row * self.stride + i)).load(Lanes(self.lanes))
            self._store(term.result + i, total.value, active, adds)

    def _product(self, term: Term, block: Block, adds: Var | bool, panel: Pointer) -> None:
        k, tile, right = self.k, Tile.best(self.k, self.kind, self.height, term.width), term.right
        assert right is not None
        sums, line = Pointer.on_stack(k, self.kind, tile.rows * tile.columns), tile.columns
        for left in k.loop(term.width, step=line):
            width = line if term.width % line == 0 else least(term.width - left, line)

            def read(i: Int, j: Int, active: Lanes, left: Int = left) -> Var:
                return (right(block.left + i) + (left + j)).load(active)

            pack(k, lambda i, j: panel + (i * line + j), read, block.width, width, self.lanes)
            for top in k.loop(block.bottom, start=block.top, step=tile.rows):
                corner, rows = (
                    term.result + (top * term.width + left),
                    least(block.bottom - top, tile.rows),
                )
                for i in k.loop(rows):
                    for j in range(0, line, self.lanes):
                        (corner + (i * term.width + j)).prefetch(2)
                first = term.left + (block.left * self.stride + top)
                a = [first + i for i in range(tile.rows)], self.stride
                for vectors in tile.widths(k, width, term.width):
                    multiply(tile, vectors, block.width, a, (panel, line), (sums, line))
                for i in k.loop(rows):
                    for j, active in k.vectors(width, self.lanes):
                        x = (sums + (i * line + j)).load(Lanes(self.lanes))
                        self._store(corner + (i * term.width + j), x, active, adds)

    def _store(self, place: Pointer, x: Var, active: Lanes, adds: Var | bool) -> None:
        total = Cell(x)
        with self.k.when(adds):
            total.value += place.load(active)
        place.store(total.value, active)
