"""A loop over time. Each step multiplies by the same weights, and finishes each tile as it is made.

Workers that have whole rows of the batch never wait for each other. Where rows are few, workers
share the columns too, so that each reads a part of the weights, and they meet after every product.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import Int, Lanes, Var, ceil_div, least, most, round_up, where
from ortgrad.kernels.matrices import Block, Matrix, pack_turned
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.polynomial import Size, estimate
from ortgrad.kernels.tiles import Tile, multiply

_BAND = 48  # The most rows that go through the steps together.
_FEW_ROWS = 12  # With fewer, a worker would wait for the weights to arrive.
_WORTH_MEETING = 2**13  # In multiplications of vectors, for each worker in each step.
_GATE_WORK = 24  # A gate's activation, as a depth of product.


class Weights:
    """The right operand of each step's product, packed once.

    It has `gates` matrices of [depth, width]. A strip has the same few columns of each.
    """

    def __init__(
        self, k: Kernel, kind: str, matrix: Matrix, sizes: tuple[int, int, int], batch: Size
    ) -> None:
        self.k, self.matrix = k, matrix
        self.gates, self.depth, self.width = sizes
        self.tile = tile = _best_tile(k, kind, self.gates, self.width, batch)
        self.vectors = max(tile.vectors, self.gates)  # In a row of a strip.
        self.columns = self.vectors // self.gates * tile.lanes
        self.strips = ceil_div(self.width, self.columns)
        self._room = round_up(self.depth, tile.lanes)
        self.size = self.strips * self.vectors * tile.lanes * self._room

    def panel(self, strip: Int, vector: Int) -> Pointer:
        """The start of a strip's vector. Panels are as wide as a tile."""
        number, (_, vectors, lanes) = strip * self.vectors + vector, self.tile
        return self.memory + (number // vectors * self._room * vectors + number % vectors) * lanes

    def pack(self, memory: Pointer, *, turned: bool) -> None:
        """`turned` says that the matrix is [gates * width, depth], and not [depth, width]."""
        self.memory = memory
        for strip in self.k.share(self.strips, self.size):
            if turned:
                for vector in self.k.loop(self.vectors):
                    self._pack_turned(strip, vector)
            else:
                self._pack(strip)

    def _pack(self, strip: Int) -> None:
        k, lanes = self.k, self.tile.lanes
        starts = [strip * self.columns + v * lanes for v in range(self.vectors)]
        exact = self.width % self.columns == 0
        masks = [Lanes(lanes) if exact else k.first(self.width - j, lanes) for j in starts]
        for i in k.loop(self.depth):
            for v, (start, mask) in enumerate(zip(starts, masks, strict=True)):
                x = self.matrix.along_row(i, start, mask)
                (self.panel(strip, v) + i * self.tile.columns).store(x, Lanes(lanes))

    def _pack_turned(self, strip: Int, vector: Int) -> None:
        lanes, into = self.tile.lanes, self.panel(strip, vector)
        start, gate = strip * self.columns + vector // self.gates * lanes, vector % self.gates

        def read(i: Int, j: Int, active: Lanes) -> Var:
            row = gate * self.width + least(start + j, self.width - 1)
            return self.matrix.along_row(row, i, active)

        step = self.tile.columns
        pack_turned(self.k, lambda i, _: into + i * step, read, self.depth, lanes, lanes)

    def widths(self, strip: Int) -> Iterable[int]:
        """Branch on a tile's vectors. The last strip of a lone gate may need fewer."""
        if self.gates > 1:
            return [self.tile.vectors]
        return self.tile.widths(self.k, self.width - strip * self.columns, self.width)


def _best_tile(k: Kernel, kind: str, gates: int, width: int, batch: Size) -> Tile:
    """A tile has whole gates of one vector, or else several vectors of the only gate."""
    lanes, rows = k.processor.lanes(kind), estimate(batch)

    def cycles(tile: Tile) -> float:
        passes = ceil_div(rows, tile.rows)
        whole, rest = divmod(gates * ceil_div(width, lanes), tile.vectors)
        height, panels = rows / passes, [*[tile.vectors] * whole, *[rest] * bool(rest)]
        return passes * sum(max(height * n, 8) + (height + n) / 4 for n in panels)

    widths = [n for n in (4, 3, 2, 1) if gates == 1 or gates % n == 0]
    tiles = (Tile(min((k.processor.registers - 1) // n - 1, 8, rows), n, lanes) for n in widths)
    return min(tiles, key=cycles)


class Place(NamedTuple):
    """A vector of one row of the batch, at one step."""

    step: Any
    row: Any
    column: Any
    lanes: Lanes


class Stage(NamedTuple):
    """One product of a step, and what becomes of it."""

    weights: Weights
    left: Callable[[Int], tuple[Pointer, int]]  # From a step to its left operand and its stride.
    finish: Callable[[Place, list[Var]], None]  # It is given the product for each gate.
    reads: Callable[[Place], Sequence[Pointer]] = lambda _: ()  # What is worth fetching ahead.
    starts_at_zero: bool = False  # Whether the first step has no product, and zeros in its place.


class Recurrence:
    """Runs the stages in turn, step after step."""

    def __init__(self, k: Kernel, kind: str, stages: Sequence[Stage], batch: Int) -> None:
        self.k, self.kind, self.stages, self.batch = k, kind, stages, batch

    def write(self, first_turn: Int, last_turn: Int) -> None:
        """A turn is one stage of one step."""
        k, turns = self.k, last_turn - first_turn
        tall, wide = self._grid(turns)
        span = where(wide > 1, 1, most(turns, 1))
        for start in k.loop(last_turn, start=first_turn, step=span):
            for worker in k.parallel(tall * wide):
                top, bottom = portion(self.batch, worker // wide, tall)
                bands = ceil_div(bottom - top, _BAND)
                for band in k.loop(bands):
                    first, last = portion(bottom - top, band, bands)
                    for turn in k.loop(start + span, start=start):
                        self._turn(turn, Block(top + first, worker % wide, last - first, wide))

    def _grid(self, turns: Int) -> tuple[Any, Any]:
        """How many workers share the rows, and how many the columns."""
        every = [stage.weights for stage in self.stages]
        strips = min(weights.strips for weights in every)
        per_row = sum(w.strips * w.vectors * (w.depth + _GATE_WORK) for w in every) // len(every)
        workers = self.k.workers(self.batch * strips, turns * self.batch * per_row)
        if isinstance(workers, int):
            return 1, 1
        tall = most(least(self.batch // _FEW_ROWS, workers), 1)
        worthwhile = most(ceil_div(self.batch, tall), 2) * per_row // _WORTH_MEETING
        wide = most(least(least(workers // tall, strips), worthwhile), 1)
        return most(least(workers // wide, self.batch), 1), wide

    def _turn(self, turn: Int, block: Block) -> None:
        """`block` has some rows, and of so many parts of the columns, one."""
        k, step = self.k, self.k.index(turn) // len(self.stages)
        for number, stage in enumerate(self.stages):
            with k.when((k.index(turn) % len(self.stages)).equals(number)):
                first, last = portion(stage.weights.strips, block.left, block.width)
                tiles = ceil_div(block.height, stage.weights.tile.rows)
                for n in k.loop(last, start=first):
                    # Going to and fro, each step starts with the weights that are still in cache.
                    strip = where((step % 2).equals(0), n, first + last - 1 - n)
                    for tile in k.loop(tiles):
                        top, bottom = portion(block.height, tile, tiles)
                        self._tile(stage, step, strip, block.top + top, bottom - top)

    def _tile(self, stage: Stage, step: Var, strip: Int, top: Int, height: Int) -> None:
        k, weights = self.k, stage.weights
        tile, line = weights.tile, weights.vectors * weights.tile.lanes
        sums, whole = Pointer.on_stack(k, self.kind, tile.rows * line), Lanes(tile.lanes)
        places = functools.partial(self._places, weights, step, strip, top, height)
        for place in places():
            for address in stage.reads(place):
                address.prefetch()
        multiplies: Any = step > 0 if stage.starts_at_zero else True
        if stage.starts_at_zero:
            with k.when(~multiplies):
                for i in k.loop(tile.rows * line, step=tile.lanes):
                    (sums + i).store(0, whole)
        with k.when(multiplies):
            left, stride = stage.left(step)
            for v in k.loop(weights.vectors, step=tile.vectors):
                b, c = (weights.panel(strip, v), tile.columns), (sums + v * tile.lanes, line)
                for vectors in weights.widths(strip):
                    for rows in _each_height(k, height, tile.rows):
                        a = [left + top * stride + i * stride for i in range(rows)], 1
                        multiply(tile._replace(rows=rows), vectors, weights.depth, a, b, c)
        for place in places():
            first = sums + ((place.row - top) * line + (place.column - strip * weights.columns))
            gates = [(first + gate * tile.lanes).load(whole) for gate in range(weights.gates)]
            stage.finish(place, gates)

    def _places(
        self, weights: Weights, step: Var, strip: Int, top: Int, height: Int
    ) -> Iterator[Place]:
        k, lanes, left = self.k, weights.tile.lanes, strip * weights.columns
        width = least(weights.width - left, weights.columns)
        if weights.width % lanes:
            columns = k.vectors(width, lanes)
        else:
            columns = ((j, Lanes(lanes)) for j in k.loop(width, step=lanes))
        for j, active in columns:
            for i in k.loop(height):
                yield Place(step, top + i, left + j, active)


def _each_height(k: Kernel, height: Int, tallest: int) -> Iterator[int]:
    """Branch on a tile's rows. So few are multiplied that none should be spare."""
    if isinstance(height, int):
        yield height
        return
    for rows in range(1, tallest + 1):
        with k.when(height.equals(rows)):
            yield rows
