"""The gradients of a recurrent layer's weights, accumulated a few time steps at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import Int, Lanes, Mutable, Var, ceil_div, larger, smaller
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.matmul.micro_kernel import (
    FMAS_PER_WORK_UNIT,
    MAX_DEPTH,
    Tile,
    multiply_tile,
)
from ortgrad.kernels.schedules.matrix_views import Block, pack

_GRAIN = 48  # Workers split rows in multiples of this. All tile heights and vectors divide it.


class Term(NamedTuple):
    """`result += left.T @ right`, or the sum of the rows of `left` if `right` is None."""

    result: Pointer
    left: Pointer
    right: Callable[[Int], Pointer] | None  # Maps a row's number to its address.
    width: int


class WeightGradients:
    """Accumulates terms whose results have `height` rows and whose left operands have `stride`."""

    OVERRUN = 8  # The last tile reads up to this many elements past the end of a left operand.
    memory: Pointer  # The caller sets this to an array of `scratch_size` elements.

    def __init__(self, k: Kernel, kind: str, height: int, stride: int, work: Int) -> None:
        """`work` estimates the multiplications per result row in one call of `add`."""
        self.k, self.kind, self.height, self.stride = k, kind, height, stride
        self.lanes, self.units = k.processor.lanes(kind), ceil_div(height, _GRAIN)
        self.workers = k.workers(self.units, height * work // FMAS_PER_WORK_UNIT)
        self._panel = MAX_DEPTH * 4 * self.lanes
        self.scratch_size = self.workers * self._panel

    def add(self, terms: Sequence[Term], depth: Int, *, accumulate: Var | bool) -> None:
        """Add the terms to their results. Unless `accumulate` holds, the results start at zero."""
        k, runs = self.k, larger(ceil_div(depth, MAX_DEPTH), 1)
        for worker in k.parallel(self.workers) if terms else ():
            top, bottom = (n * _GRAIN for n in portion(self.units, worker, self.workers))
            for run in k.loop(runs):
                first, last = portion(depth, run, runs)
                block = Block(top, first, smaller(bottom, self.height) - top, last - first)
                for term in terms:
                    if term.right is None:
                        self._sum(term, block, accumulate | (run > 0))
                    else:
                        panel = self.memory + worker * self._panel
                        self._product(term, block, accumulate | (run > 0), panel)

    def _sum(self, term: Term, block: Block, accumulate: Var | bool) -> None:
        """Sum the left operand's rows. `block` is a block of its transpose."""
        k = self.k
        for i in k.loop(block.bottom, start=block.top, step=self.lanes):
            total = Mutable(k.constant(0, self.kind, self.lanes))
            active = k.first_lanes(block.bottom - i, self.lanes)
            for row in k.loop(block.right, start=block.left):
                total.value += (term.left + (row * self.stride + i)).load(Lanes(self.lanes))
            self._store(term.result + i, total.value, active, accumulate)

    def _product(self, term: Term, block: Block, accumulate: Var | bool, panel: Pointer) -> None:
        k, tile, right = self.k, Tile.best(self.k, self.kind, self.height, term.width), term.right
        assert right is not None
        sums, line = Pointer.on_stack(k, self.kind, tile.rows * tile.columns), tile.columns
        for left in k.loop(term.width, step=line):
            width = line if term.width % line == 0 else smaller(term.width - left, line)

            def read(i: Int, j: Int, active: Lanes, left: Int = left) -> Var:
                return (right(block.left + i) + (left + j)).load(active)

            pack(k, lambda i, j: panel + (i * line + j), read, block.width, width, self.lanes)
            for top in k.loop(block.bottom, start=block.top, step=tile.rows):
                corner = term.result + (top * term.width + left)
                rows = smaller(block.bottom - top, tile.rows)
                for i in k.loop(rows):
                    for j in range(0, line, self.lanes):
                        (corner + (i * term.width + j)).prefetch(2)
                first = term.left + (block.left * self.stride + top)
                a = [first + i for i in range(tile.rows)], self.stride
                for vectors in tile.widths(k, width, term.width):
                    multiply_tile(tile, vectors, block.width, a, (panel, line), (sums, line))
                for i in k.loop(rows):
                    for j, active in k.vector_loop(width, self.lanes):
                        x = (sums + (i * line + j)).load(Lanes(self.lanes))
                        self._store(corner + (i * term.width + j), x, active, accumulate)

    def _store(self, address: Pointer, x: Var, active: Lanes, accumulate: Var | bool) -> None:
        total = Mutable(x)
        with self.k.when(accumulate):
            total.value += address.load(active)
        address.store(total.value, active)
