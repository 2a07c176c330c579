"""The time loop of a recurrent layer: each step is a product with the gates as its epilogue.

Workers that own full rows of the batch never wait for each other. With a small batch, workers also
split the columns, so that each reads only part of the weights. They then synchronise after every
product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    Int,
    Lanes,
    Var,
    ceil_div,
    larger,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.matmul.micro_kernel import Tile, multiply_tile
from ortgrad.kernels.schedules.matrix_views import Block, Matrix, pack_transposed
from ortgrad.kernels.schedules.scratch import fill
from ortgrad.kernels.symbolic.polynomial import Size, estimate

_BAND = 48  # At most this many rows of the batch go through the time steps together.
_MIN_ROWS = 12  # A worker with fewer rows would stall on loading the weights.
_MIN_WORK_PER_BARRIER = 2**13  # Vector FMAs per worker and step that justify a barrier.
_GATE_WORK = 24  # A gate's activation costs as much as this many steps of a product's depth.


class Weights:
    """The right operand of each step's product, packed once.

    It has `gates` matrices of [depth, width]. A *strip* has the same few columns of each matrix.
    """

    def __init__(
        self, k: Kernel, kind: str, matrix: Matrix, sizes: tuple[int, int, int], batch: Size
    ) -> None:
        self.k, self.matrix = k, matrix
        self.gates, self.depth, self.width = sizes
        self.tile = tile = _best_tile(k, kind, self.gates, self.width, batch)
        self.vectors = max(tile.vectors, self.gates)  # The number of vectors in one row of a strip.
        self.columns = self.vectors // self.gates * tile.lanes
        self.strips = ceil_div(self.width, self.columns)
        self._padded_depth = round_up(self.depth, tile.lanes)
        self.size = self.strips * self.vectors * tile.lanes * self._padded_depth

    def panel(self, strip: Int, vector: Int) -> Pointer:
        """Return the address of one of a strip's vectors. Panels are as wide as a tile."""
        number, (_, vectors, lanes) = strip * self.vectors + vector, self.tile
        return (
            self.memory
            + (number // vectors * self._padded_depth * vectors + number % vectors) * lanes
        )

    def pack(self, memory: Pointer, *, transposed: bool) -> None:
        """Pack the matrix, which is [gates * width, depth] if `transposed`, else [depth, width]."""
        self.memory = memory
        for strip in self.k.parallel_loop(self.strips, self.size):
            if transposed:
                for vector in self.k.loop(self.vectors):
                    self._pack_transposed(strip, vector)
            else:
                self._pack(strip)

    def _pack(self, strip: Int) -> None:
        k, lanes = self.k, self.tile.lanes
        starts = [strip * self.columns + v * lanes for v in range(self.vectors)]
        exact = self.width % self.columns == 0
        masks = [Lanes(lanes) if exact else k.first_lanes(self.width - j, lanes) for j in starts]
        for i in k.loop(self.depth):
            for v, (start, mask) in enumerate(zip(starts, masks, strict=True)):
                x = self.matrix.along_row(i, start, mask)
                (self.panel(strip, v) + i * self.tile.columns).store(x, Lanes(lanes))

    def _pack_transposed(self, strip: Int, vector: Int) -> None:
        lanes, into = self.tile.lanes, self.panel(strip, vector)
        start, gate = strip * self.columns + vector // self.gates * lanes, vector % self.gates

        def read(i: Int, j: Int, active: Lanes) -> Var:
            row = gate * self.width + smaller(start + j, self.width - 1)
            return self.matrix.along_row(row, i, active)

        step = self.tile.columns
        pack_transposed(self.k, lambda i, _: into + i * step, read, self.depth, lanes, lanes)

    def widths(self, strip: Int) -> Iterable[int]:
        """Branch on a tile's number of vectors. With one gate, the last strip may need fewer."""
        if self.gates > 1:
            return [self.tile.vectors]
        return self.tile.widths(self.k, self.width - strip * self.columns, self.width)


def _best_tile(k: Kernel, kind: str, gates: int, width: int, batch: Size) -> Tile:
    """Choose a tile with one vector each of several gates, or several vectors of the only gate."""
    lanes, rows = k.processor.lanes(kind), estimate(batch)

    def cycles(tile: Tile) -> float:
        passes = ceil_div(rows, tile.rows)
        full, rest = divmod(gates * ceil_div(width, lanes), tile.vectors)
        height, panels = rows / passes, [*[tile.vectors] * full, *[rest] * bool(rest)]
        return passes * sum(max(height * n, 8) + (height + n) / 4 for n in panels)

    widths = [n for n in (4, 3, 2, 1) if gates == 1 or gates % n == 0]
    tiles = (Tile(min((k.processor.registers - 1) // n - 1, 8, rows), n, lanes) for n in widths)
    return min(tiles, key=cycles)


class Site(NamedTuple):
    """The position of one vector in the recurrence: its step, batch row and first column."""

    step: Any
    row: Any
    column: Any
    lanes: Lanes


class Stage(NamedTuple):
    """One product of a time step, with its epilogue."""

    weights: Weights
    # Maps a step to the left operand and its row stride.
    left: Callable[[Int], tuple[Pointer, int]]
    epilogue: Callable[[Site, list[Var]], None]  # Receives one vector of the product per gate.
    # The addresses that the epilogue will read.
    prefetched: Callable[[Site], Sequence[Pointer]] = lambda _: ()
    starts_at_zero: bool = False  # Whether the first step uses zeros in place of a product.


class Recurrence:
    """Runs the stages in order for each time step."""

    def __init__(self, k: Kernel, kind: str, stages: Sequence[Stage], batch: Int) -> None:
        self.k, self.kind, self.stages, self.batch = k, kind, stages, batch

    def write(self, first_phase: Int, last_phase: Int) -> None:
        """Emit the loop over a range of phases. A phase is one stage of one time step."""
        k, phases = self.k, last_phase - first_phase
        row_parts, column_parts = self._grid(phases)
        span = where(column_parts > 1, 1, larger(phases, 1))
        for start in k.loop(last_phase, start=first_phase, step=span):
            for worker in k.parallel(row_parts * column_parts):
                top, bottom = portion(self.batch, worker // column_parts, row_parts)
                bands = ceil_div(bottom - top, _BAND)
                for band in k.loop(bands):
                    first, last = portion(bottom - top, band, bands)
                    for phase in k.loop(start + span, start=start):
                        self._run_phase(
                            phase,
                            Block(top + first, worker % column_parts, last - first, column_parts),
                        )

    def _grid(self, phases: Int) -> tuple[Any, Any]:
        """Return how many ways the workers split the rows and the columns."""
        all_weights = [stage.weights for stage in self.stages]
        strips = min(weights.strips for weights in all_weights)
        per_row = sum(w.strips * w.vectors * (w.depth + _GATE_WORK) for w in all_weights) // len(
            all_weights
        )
        workers = self.k.workers(self.batch * strips, phases * self.batch * per_row)
        if isinstance(workers, int):
            return 1, 1
        row_parts = larger(smaller(self.batch // _MIN_ROWS, workers), 1)
        worthwhile = larger(ceil_div(self.batch, row_parts), 2) * per_row // _MIN_WORK_PER_BARRIER
        column_parts = larger(smaller(smaller(workers // row_parts, strips), worthwhile), 1)
        return larger(smaller(workers // column_parts, self.batch), 1), column_parts

    def _run_phase(self, phase: Int, block: Block) -> None:
        """Run a phase for the block's rows, on part `block.left` of `block.width` column parts."""
        k, step = self.k, self.k.index(phase) // len(self.stages)
        for number, stage in enumerate(self.stages):
            with k.when((k.index(phase) % len(self.stages)).equals(number)):
                first, last = portion(stage.weights.strips, block.left, block.width)
                tiles = ceil_div(block.height, stage.weights.tile.rows)
                for n in k.loop(last, start=first):
                    # Alternate the direction, so that a step starts with weights that are cached.
                    strip = where((step % 2).equals(0), n, first + last - 1 - n)
                    for tile in k.loop(tiles):
                        top, bottom = portion(block.height, tile, tiles)
                        self._tile(stage, step, strip, block.top + top, bottom - top)

    def _tile(self, stage: Stage, step: Var, strip: Int, top: Int, height: Int) -> None:
        k, weights = self.k, stage.weights
        tile, line = weights.tile, weights.vectors * weights.tile.lanes
        sums, unmasked = Pointer.on_stack(k, self.kind, tile.rows * line), Lanes(tile.lanes)
        sites = functools.partial(self._sites, weights, step, strip, top, height)
        for site in sites():
            for address in stage.prefetched(site):
                address.prefetch()
        multiplies: Any = step > 0 if stage.starts_at_zero else True
        if stage.starts_at_zero:
            with k.when(~multiplies):
                fill(k, sums, tile.rows * line, tile.lanes)
        with k.when(multiplies):
            left, stride = stage.left(step)
            for v in k.loop(weights.vectors, step=tile.vectors):
                b, c = (weights.panel(strip, v), tile.columns), (sums + v * tile.lanes, line)
                for vectors in weights.widths(strip):
                    for rows in _each_height(k, height, tile.rows):
                        a = [left + top * stride + i * stride for i in range(rows)], 1
                        multiply_tile(tile._replace(rows=rows), vectors, weights.depth, a, b, c)
        for site in sites():
            first = sums + ((site.row - top) * line + (site.column - strip * weights.columns))
            gates = [(first + gate * tile.lanes).load(unmasked) for gate in range(weights.gates)]
            stage.epilogue(site, gates)

    def _sites(
        self, weights: Weights, step: Var, strip: Int, top: Int, height: Int
    ) -> Iterator[Site]:
        k, lanes, left = self.k, weights.tile.lanes, strip * weights.columns
        width = smaller(weights.width - left, weights.columns)
        if weights.width % lanes:
            columns = k.vector_loop(width, lanes)
        else:
            columns = ((j, Lanes(lanes)) for j in k.loop(width, step=lanes))
        for j, active in columns:
            for i in k.loop(height):
                yield Site(step, top + i, left + j, active)


def _each_height(k: Kernel, height: Int, tallest: int) -> Iterator[int]:
    """Branch on a tile's exact number of rows. With so few rows, padding would be wasteful."""
    if isinstance(height, int):
        yield height
        return
    for rows in range(1, tallest + 1):
        with k.when(height.equals(rows)):
            yield rows
