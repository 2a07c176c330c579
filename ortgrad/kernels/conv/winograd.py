"""3x3 convolutions by Winograd's F(4x4, 3x3): 36 multiplications for a tile, in place of 144.

With `d` a 6x6 tile of the source and `w` a filter, the result's 4x4 tile is
`Aᵀ [(G w Gᵀ) ⊙ (Bᵀ d B)] A`. Summed over channels, that is a matrix product in each of 36 planes.
The weight's gradient is `Gᵀ [(A dy Aᵀ) ⊙ (Bᵀ d B)] G`, summed over tiles.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ortgrad.kernels.conv import transforms
from ortgrad.kernels.conv.panels import (
    even_blocks,
    fill,
    panel_product,
    staggered,
)
from ortgrad.kernels.conv.stencils import Geometry, unravel, within
from ortgrad.kernels.conv.transforms import both_ways
from ortgrad.kernels.conv.weights import PartialSums, filter_taps, lane_numbers, read_taps
from ortgrad.kernels.endings import Ending
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import (
    F32,
    PTR,
    Int,
    Lanes,
    Var,
    ceil_div,
    least,
    round_up,
    where,
)
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.polynomial import estimate
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT, Tile, block_product

_PLANES = 36
_FEWEST_CHANNELS = 16
_FEW_TILES = 144  # So many at most share one transform of large filters.
_TYPICAL = 32  # A size that varies counts as this.
_TRANSFORM = 120  # Cycles, for one vector of a tile or of a filter.
# A block of the weight's gradient: the tiles that are summed at once, and its side.
_SUMMED, _SIDE = 48, 128


def _strided(first: Pointer, step: Int) -> Callable[[Any], Pointer]:
    return lambda n: first + n * step


def _loads(first: Pointer, step: Int, lanes: int) -> Callable[[int], Var]:
    return lambda n: (first + n * step).load(Lanes(lanes))


def _estimated_tiles(g: Geometry) -> int:
    batch, height, width = (estimate(size, _TYPICAL) for size in g.result[:-1])
    return batch * ceil_div(height, 4) * ceil_div(width, 4)


def _filter_bytes(g: Geometry) -> int:
    return _PLANES * g.depth * g.filters * 4


def is_quicker(g: Geometry, kind: str, lanes: int) -> bool:
    """Whether it applies, and takes fewer cycles than the direct product by enough to matter."""
    plain = (g.kernel, g.strides, g.dilations, g.groups) == ([3, 3], [1, 1], [1, 1], 1)
    if not plain or kind != F32 or min(g.depth, g.filters) < _FEWEST_CHANNELS:
        return False
    tiles, across = _estimated_tiles(g), ceil_div(g.filters, lanes)
    direct = (estimate(g.pixels, _TYPICAL) + 8) * 9 * g.depth * across / 2
    vectors = tiles * (ceil_div(g.depth, lanes) + across) + 2 * g.depth * across
    return tiles * _PLANES * g.depth * across / 2 + vectors * _TRANSFORM < 0.9 * direct


class _Tiles:
    def __init__(self, k: Kernel, g: Geometry) -> None:
        self.k, self.g, self.lanes = k, g, k.processor.lanes(F32)
        batch, height, width = map(k.size, g.result[:-1])
        self.grid = [batch, ceil_div(height, 4), ceil_div(width, 4)]
        self.count = math.prod(self.grid)

    def pixels(self, tile: Int, side: int) -> list[tuple[Any, Var]]:
        """The source's 6x6 pixels, or the result's 4x4, and whether each exists."""
        k, g, (image, row, column) = self.k, self.g, unravel(tile, self.grid)
        height, width = map(k.size, (g.source if side == 6 else g.result)[1:3])
        top, left = (g.reads(axis, 0)[0][0] if side == 6 else 0 for axis in range(2))
        rows = [(row * 4 + top + i) for i in range(side)]
        columns = [(column * 4 + left + j) for j in range(side)]
        down = [((image * height + i) * width, within(k, i, height)) for i in rows]
        across = [(j, within(k, j, width)) for j in columns]
        return [(i + j, a & b) for (i, a), (j, b) in itertools.product(down, across)]

    def transform(
        self,
        tile: Int,
        side: int,
        memory: Sequence[Pointer],
        channels: Int,
        out: Pointer,
        step: Int,
    ) -> None:
        """`memory` is the first channel of the source or of `dy`, and as many zeros."""
        k, (image, zeros) = self.k, memory
        whole = (self.g.source if side == 6 else self.g.result)[-1]
        starts = Pointer.on_stack(k, PTR, side * side)
        for n, (pixel, exists) in enumerate(self.pixels(tile, side)):
            starts[n] = where(exists, (image + pixel * whole).address, zeros.address)
        for j, active in k.vectors(channels, self.lanes, whole):
            both_ways(
                transforms.source if side == 6 else transforms.result_gradient,
                side,
                lambda n: (Pointer(starts[n], F32) + j).load(active),  # noqa: B023
                _strided(out + j, step),
            )


class _Convolution:
    """Transformed sources are [plane, tile, channel], filters [plane, channel, column], and their
    products [plane, tile, column]. A panel is as many filters as a `Tile` has columns.
    """

    def __init__(self, k: Kernel, g: Geometry, x: Pointer, w: Pointer, ending: Ending) -> None:
        self.k, self.g, self.x, self.w, self.ending = k, g, x, w, ending
        self.tiles, self.lanes = _Tiles(k, g), k.processor.lanes(F32)
        room = round_up(g.depth, self.lanes)
        self.room = room if room < 256 else staggered(room, F32)
        products = self.tiles.count * _PLANES * (g.depth + 32) * round_up(g.filters, self.lanes)
        self.work = products // MULTIPLICATIONS_PER_ELEMENT

    def by_tiles(self) -> None:
        """All filters are transformed first. Each worker then takes blocks of tiles."""
        k, g, count = self.k, self.g, self.tiles.count
        # Small filters stay in the cache beside a short block. Large ones want many tiles.
        longest = 24 if _filter_bytes(g) <= k.processor.cache_bytes else 48
        tile = self._lay_out(Tile.best(k, F32, longest, g.filters), longest, g.depth)
        height, panels = even_blocks(count, longest, tile.rows), ceil_div(g.filters, tile.columns)
        blocks, each = ceil_div(count, height), _PLANES * self.filter_step
        workers = k.workers(blocks, self.work)
        lengths = _PLANES * self.source_step, _PLANES * self.sum_step, self.room
        filters, arrays = k.shared_scratch(F32, panels * each, workers, *lengths)
        for unit in k.share(panels * g.depth, panels * each):
            number, channel = unravel(unit, [panels, g.depth])
            out = filters + (number * each + channel * tile.columns)
            self._transform_filters(number * tile.columns, channel, out)
        for worker in k.parallel(workers):
            sources, sums, zeros = arrays(worker)
            fill(k, zeros, self.room, self.lanes)
            first, last = portion(blocks, worker, workers)
            for block in k.loop(last, start=first):
                top = block * height
                rows = least(count - top, height)
                for i in k.loop(round_up(rows, tile.rows)):
                    self._transform_source(top, i, zeros, sources)
                for j in k.loop(g.filters, step=tile.columns):
                    panel = filters + j // tile.columns * each
                    self._multiply(j, rows, g.depth, (sources, panel, sums), False)
                    self._write(top, rows, j, sums)

    def by_filters(self) -> None:
        """For few tiles. Filters are transformed a block at a time, and never leave the cache."""
        k, g, count = self.k, self.g, self.tiles.count
        tile = Tile.best(k, F32, _FEW_TILES, 2 * self.lanes)
        depth = even_blocks(g.depth, k.processor.cache_bytes // (_PLANES * 4 * tile.columns), 1)
        height, panels = (
            even_blocks(count, _FEW_TILES, tile.rows),
            ceil_div(g.filters, tile.columns),
        )
        self._lay_out(tile, height, depth)
        workers = k.workers(panels, self.work)
        lengths = _PLANES * self.filter_step, _PLANES * self.sum_step
        zeros, arrays = k.shared_scratch(
            F32, self.room + _PLANES * self.source_step, workers, *lengths
        )
        fill(k, zeros, self.room, self.lanes)
        sources = zeros + self.room
        for top in k.loop(count, step=height):
            rows = least(count - top, height)
            for i in k.share(round_up(rows, tile.rows), rows * _PLANES * g.depth):
                self._transform_source(top, i, zeros, sources)
            for worker in k.parallel(workers):
                filters, sums = arrays(worker)
                first, last = (n * tile.columns for n in portion(panels, worker, workers))
                for j in k.loop(last, start=first, step=tile.columns):
                    for start in k.loop(g.depth, step=depth):
                        length = least(g.depth - start, depth)
                        for c in k.loop(length):
                            self._transform_filters(j, start + c, filters + c * tile.columns)
                        self._multiply(j, rows, length, (sources + start, filters, sums), start > 0)
                    self._write(top, rows, j, sums)

    def _lay_out(self, tile: Tile, height: Int, depth: int) -> Tile:
        self.tile, planes = tile, (height * self.room, depth * tile.columns, height * tile.columns)
        self.source_step, self.filter_step, self.sum_step = (staggered(n, F32) for n in planes)
        return tile

    def _transform_source(self, top: Int, i: Int, zeros: Pointer, sources: Pointer) -> None:
        number, out = least(top + i, self.tiles.count - 1), sources + i * self.room
        self.tiles.transform(number, 6, (self.x, zeros), self.g.depth, out, self.source_step)

    def _transform_filters(self, first: Int, channel: Int, out: Pointer) -> None:
        """One channel of the panel that starts at the filter `first`."""
        g, lanes = self.g, self.lanes
        taps = Pointer.on_stack(self.k, F32, 9 * lanes)
        for j in self.k.loop(self.tile.used(g.filters, first), step=lanes):
            numbers = lane_numbers(first + j, lanes, g.filters)
            for tap, vector in read_taps(
                [filter_taps(self.w, g, 0, channel, n) for n in numbers], 9
            ):
                (taps + (8 - tap if g.transposed else tap) * lanes).store(vector, Lanes(lanes))
            read, place = _loads(taps, lanes, lanes), _strided(out + j, self.filter_step)
            both_ways(transforms.weight, 3, read, place)

    def _multiply(
        self, first: Int, rows: Int, depth: Int, arrays: Sequence[Pointer], adds: Var | bool
    ) -> None:
        steps = self.source_step, self.filter_step, self.sum_step
        for width in self.tile.widths(self.k, self.g.filters - first, self.g.filters):
            for plane in self.k.loop(_PLANES):
                a, b, c = (array + plane * step for array, step in zip(arrays, steps, strict=True))
                panel_product(self.tile, width, rows, depth, (a, self.room), b, c, adds)

    def _write(self, top: Int, rows: Int, first: Int, sums: Pointer) -> None:
        k, g, columns = self.k, self.g, self.tile.columns
        results, used = Pointer.on_stack(k, F32, 16 * columns), self.tile.used(g.filters, first)
        height, width = map(k.size, g.result[1:3])
        for number in k.loop(rows):
            for n in k.loop(used, step=self.lanes):
                read = _loads(sums + (number * columns + n), self.sum_step, self.lanes)
                both_ways(transforms.result, 6, read, _strided(results + n, columns))
            image, row, column = unravel(top + number, self.tiles.grid)
            for i in k.loop(least(height - row * 4, 4)):
                for j in k.loop(least(width - column * 4, 4)):
                    pixel = (image * height + row * 4 + i) * width + column * 4 + j
                    run = results + (i * 4 + j) * columns
                    self.ending.finish_run(run, pixel, first, used, g.filters)


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, ending: Ending) -> None:
    convolution = _Convolution(k, g, x, w, ending)
    # The larger of the two operands is the one to keep out of memory.
    if _filter_bytes(g) > 2 * k.processor.cache_bytes and _estimated_tiles(g) <= g.filters:
        convolution.by_filters()
    else:
        convolution.by_tiles()


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    tiles, tile = _Tiles(k, g), Tile.best(k, F32, min(g.depth, _SIDE), g.filters)
    lanes = tile.lanes
    height = even_blocks(g.depth, _SIDE, lanes)
    width = min(even_blocks(g.filters, _SIDE, tile.columns), round_up(g.filters, lanes))
    grid = [ceil_div(g.depth, height), ceil_div(g.filters, width)]
    partial = PartialSums(k, g, lanes, math.prod(grid), tiles.count // (4 * _SUMMED))
    units, rows = partial.chunks * math.prod(grid), round_up(height, tile.rows)
    work = (tiles.count + 16) * _PLANES * (g.depth + 32) * partial.step
    workers = k.workers(units, work // MULTIPLICATIONS_PER_ELEMENT)
    steps = [staggered(n, F32) for n in (_SUMMED * height + lanes, _SUMMED * width, rows * width)]
    lengths = [*(_PLANES * step for step in steps), max(height, width)]
    memory, arrays = k.shared_scratch(F32, partial.size, workers, *lengths)
    for worker in k.parallel(workers):
        sources, slopes, sums, zeros = arrays(worker)
        fill(k, zeros, lengths[-1], lanes)
        first, last = portion(units, worker, workers)
        for unit in k.loop(last, start=first):
            chunk, down, across = unravel(unit, [partial.chunks, *grid])
            channel, left = down * height, across * width
            depth, used = least(g.depth - channel, height), least(g.filters - left, width)
            start, stop = portion(tiles.count, chunk, partial.chunks)
            each = even_blocks(stop - start, _SUMMED, 1)
            # With no tiles, one empty block clears the sums.
            for top in k.loop(where(stop > start, stop, start + 1), start=start, step=each):
                count = least(stop - top, each)
                for i in k.loop(count):
                    tiles.transform(
                        top + i, 6, (x + channel, zeros), depth, sources + i * height, steps[0]
                    )
                    tiles.transform(
                        top + i, 4, (dy + left, zeros), used, slopes + i * width, steps[1]
                    )
                for plane in k.loop(_PLANES):
                    a, b, c = (
                        m + plane * n for m, n in zip((sources, slopes, sums), steps, strict=True)
                    )
                    operands = (a, 1, height), (b, width), (c, width)
                    block_product(tile, (depth, used, count), g.filters, *operands, top > start)
            for i in k.loop(depth):
                for j in k.loop(used, step=lanes):
                    target = partial.row(memory, chunk, 0, channel + i) + (left + j)
                    read = _loads(sums + (i * width + j), steps[2], lanes)
                    both_ways(
                        transforms.weight_gradient,
                        6,
                        read,
                        _strided(target, g.depth * partial.step),
                    )
    partial.finish(memory, dw)
