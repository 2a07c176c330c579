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

from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    F32,
    PTR,
    Int,
    Lanes,
    Var,
    ceil_div,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.conv import winograd_transforms
from ortgrad.kernels.schedules.conv.stencils import Geometry, unravel, within
from ortgrad.kernels.schedules.conv.weight_layout import (
    PartialSums,
    filter_taps,
    lane_numbers,
    read_taps,
)
from ortgrad.kernels.schedules.conv.winograd_transforms import transform_2d
from ortgrad.kernels.schedules.matmul.epilogues import Epilogue
from ortgrad.kernels.schedules.matmul.micro_kernel import (
    FMAS_PER_WORK_UNIT,
    Tile,
    block_product,
    panel_product,
)
from ortgrad.kernels.schedules.scratch import even_block_length, fill, padded_stride
from ortgrad.kernels.symbolic.polynomial import estimate

_PLANES = 36
_MIN_CHANNELS = 16
_FEW_TILES = 144  # At most this many tiles share one transform of large filters.
_TYPICAL = 32  # The assumed value of a dynamic size.
_TRANSFORM_CYCLES = 120  # The cost of transforming one vector of a tile or of a filter.
# A block of the weight's gradient sums this many tiles at once, and has this side length.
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


def is_faster(g: Geometry, kind: str, lanes: int) -> bool:
    """Return whether Winograd applies and is estimated to be clearly faster than `direct`."""
    plain = (g.kernel, g.strides, g.dilations, g.groups) == ([3, 3], [1, 1], [1, 1], 1)
    if not plain or kind != F32 or min(g.depth, g.filters) < _MIN_CHANNELS:
        return False
    tiles, across = _estimated_tiles(g), ceil_div(g.filters, lanes)
    direct = (estimate(g.pixels, _TYPICAL) + 8) * 9 * g.depth * across / 2
    vectors = tiles * (ceil_div(g.depth, lanes) + across) + 2 * g.depth * across
    return tiles * _PLANES * g.depth * across / 2 + vectors * _TRANSFORM_CYCLES < 0.9 * direct


class _Tiles:
    def __init__(self, k: Kernel, g: Geometry) -> None:
        self.k, self.g, self.lanes = k, g, k.processor.lanes(F32)
        batch, height, width = map(k.size, g.result[:-1])
        self.grid = [batch, ceil_div(height, 4), ceil_div(width, 4)]
        self.count = math.prod(self.grid)

    def pixels(self, tile: Int, side: int) -> list[tuple[Any, Var]]:
        """Return a tile's 6x6 source or 4x4 result pixels, each with whether it is in bounds."""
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
        """Transform one tile. `memory` has the first channel of the source or `dy`, and zeros."""
        k, (image, zeros) = self.k, memory
        all_channels = (self.g.source if side == 6 else self.g.result)[-1]
        starts = Pointer.on_stack(k, PTR, side * side)
        for n, (pixel, exists) in enumerate(self.pixels(tile, side)):
            starts[n] = where(exists, (image + pixel * all_channels).address, zeros.address)
        for j, active in k.vector_loop(channels, self.lanes, all_channels):
            transform_2d(
                winograd_transforms.source if side == 6 else winograd_transforms.result_gradient,
                side,
                lambda n: (Pointer(starts[n], F32) + j).load(active),  # noqa: B023
                _strided(out + j, step),
            )


class _Convolution:
    """Emits a convolution. A panel is as many filters as a `Tile` has columns.

    The transformed sources are [plane, tile, channel], the transformed filters are [plane, channel,
    column], and their products are [plane, tile, column].
    """

    def __init__(self, k: Kernel, g: Geometry, x: Pointer, w: Pointer, epilogue: Epilogue) -> None:
        self.k, self.g, self.x, self.w, self.epilogue = k, g, x, w, epilogue
        self.tiles, self.lanes = _Tiles(k, g), k.processor.lanes(F32)
        padded_depth = round_up(g.depth, self.lanes)
        self.padded_depth = padded_depth if padded_depth < 256 else padded_stride(padded_depth, F32)
        products = self.tiles.count * _PLANES * (g.depth + 32) * round_up(g.filters, self.lanes)
        self.work = products // FMAS_PER_WORK_UNIT

    def by_tiles(self) -> None:
        """Transform all the filters first, then give each worker blocks of tiles."""
        k, g, count = self.k, self.g, self.tiles.count
        # Small filters stay in the cache beside a short block. Large ones need more reuse.
        longest = 24 if _filter_bytes(g) <= k.processor.cache_bytes else 48
        tile = self._lay_out(Tile.best(k, F32, longest, g.filters), longest, g.depth)
        height, panels = (
            even_block_length(count, longest, tile.rows),
            ceil_div(g.filters, tile.columns),
        )
        blocks, panel_size = ceil_div(count, height), _PLANES * self.filter_step
        workers = k.workers(blocks, self.work)
        lengths = _PLANES * self.source_step, _PLANES * self.sum_step, self.padded_depth
        filters, arrays = k.shared_scratch(F32, panels * panel_size, workers, *lengths)
        for unit in k.parallel_loop(panels * g.depth, panels * panel_size):
            number, channel = unravel(unit, [panels, g.depth])
            out = filters + (number * panel_size + channel * tile.columns)
            self._transform_filters(number * tile.columns, channel, out)
        for worker in k.parallel(workers):
            sources, sums, zeros = arrays(worker)
            fill(k, zeros, self.padded_depth, self.lanes)
            first, last = portion(blocks, worker, workers)
            for block in k.loop(last, start=first):
                top = block * height
                rows = smaller(count - top, height)
                for i in k.loop(round_up(rows, tile.rows)):
                    self._transform_source(top, i, zeros, sources)
                for j in k.loop(g.filters, step=tile.columns):
                    panel = filters + j // tile.columns * panel_size
                    self._multiply(j, rows, g.depth, (sources, panel, sums), False)
                    self._write(top, rows, j, sums)

    def by_filters(self) -> None:
        """Transform the filters a cached block at a time, which suits few tiles."""
        k, g, count = self.k, self.g, self.tiles.count
        tile = Tile.best(k, F32, _FEW_TILES, 2 * self.lanes)
        depth = even_block_length(
            g.depth, k.processor.cache_bytes // (_PLANES * 4 * tile.columns), 1
        )
        height = even_block_length(count, _FEW_TILES, tile.rows)
        panels = ceil_div(g.filters, tile.columns)
        self._lay_out(tile, height, depth)
        workers = k.workers(panels, self.work)
        lengths = _PLANES * self.filter_step, _PLANES * self.sum_step
        zeros, arrays = k.shared_scratch(
            F32, self.padded_depth + _PLANES * self.source_step, workers, *lengths
        )
        fill(k, zeros, self.padded_depth, self.lanes)
        sources = zeros + self.padded_depth
        for top in k.loop(count, step=height):
            rows = smaller(count - top, height)
            for i in k.parallel_loop(round_up(rows, tile.rows), rows * _PLANES * g.depth):
                self._transform_source(top, i, zeros, sources)
            for worker in k.parallel(workers):
                filters, sums = arrays(worker)
                first, last = (n * tile.columns for n in portion(panels, worker, workers))
                for j in k.loop(last, start=first, step=tile.columns):
                    for start in k.loop(g.depth, step=depth):
                        length = smaller(g.depth - start, depth)
                        for c in k.loop(length):
                            self._transform_filters(j, start + c, filters + c * tile.columns)
                        self._multiply(j, rows, length, (sources + start, filters, sums), start > 0)
                    self._write(top, rows, j, sums)

    def _lay_out(self, tile: Tile, height: Int, depth: int) -> Tile:
        self.tile, planes = (
            tile,
            (height * self.padded_depth, depth * tile.columns, height * tile.columns),
        )
        self.source_step, self.filter_step, self.sum_step = (padded_stride(n, F32) for n in planes)
        return tile

    def _transform_source(self, top: Int, i: Int, zeros: Pointer, sources: Pointer) -> None:
        number, out = smaller(top + i, self.tiles.count - 1), sources + i * self.padded_depth
        self.tiles.transform(number, 6, (self.x, zeros), self.g.depth, out, self.source_step)

    def _transform_filters(self, first: Int, channel: Int, out: Pointer) -> None:
        """Transform one channel of the panel that starts at the filter `first`."""
        g, lanes = self.g, self.lanes
        taps = Pointer.on_stack(self.k, F32, 9 * lanes)
        for j in self.k.loop(self.tile.used(g.filters, first), step=lanes):
            numbers = lane_numbers(first + j, lanes, g.filters)
            for tap, vector in read_taps(
                [filter_taps(self.w, g, 0, channel, n) for n in numbers], 9
            ):
                (taps + (8 - tap if g.transposed else tap) * lanes).store(vector, Lanes(lanes))
            read, address = _loads(taps, lanes, lanes), _strided(out + j, self.filter_step)
            transform_2d(winograd_transforms.weight, 3, read, address)

    def _multiply(
        self, first: Int, rows: Int, depth: Int, arrays: Sequence[Pointer], accumulate: Var | bool
    ) -> None:
        steps = self.source_step, self.filter_step, self.sum_step
        for width in self.tile.widths(self.k, self.g.filters - first, self.g.filters):
            for plane in self.k.loop(_PLANES):
                a, b, c = (array + plane * step for array, step in zip(arrays, steps, strict=True))
                panel_product(
                    self.tile, width, rows, depth, (a, self.padded_depth), b, c, accumulate
                )

    def _write(self, top: Int, rows: Int, first: Int, sums: Pointer) -> None:
        k, g, columns = self.k, self.g, self.tile.columns
        results, used = Pointer.on_stack(k, F32, 16 * columns), self.tile.used(g.filters, first)
        height, width = map(k.size, g.result[1:3])
        for number in k.loop(rows):
            for n in k.loop(used, step=self.lanes):
                read = _loads(sums + (number * columns + n), self.sum_step, self.lanes)
                transform_2d(winograd_transforms.result, 6, read, _strided(results + n, columns))
            image, row, column = unravel(top + number, self.tiles.grid)
            for i in k.loop(smaller(height - row * 4, 4)):
                for j in k.loop(smaller(width - column * 4, 4)):
                    pixel = (image * height + row * 4 + i) * width + column * 4 + j
                    run = results + (i * 4 + j) * columns
                    self.epilogue.apply_to_row(run, pixel, first, used, g.filters)


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, epilogue: Epilogue) -> None:
    convolution = _Convolution(k, g, x, w, epilogue)
    # Keep the larger of the two transformed operands out of main memory.
    if _filter_bytes(g) > 2 * k.processor.cache_bytes and _estimated_tiles(g) <= g.filters:
        convolution.by_filters()
    else:
        convolution.by_tiles()


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    tiles, tile = _Tiles(k, g), Tile.best(k, F32, min(g.depth, _SIDE), g.filters)
    lanes = tile.lanes
    height = even_block_length(g.depth, _SIDE, lanes)
    width = min(even_block_length(g.filters, _SIDE, tile.columns), round_up(g.filters, lanes))
    grid = [ceil_div(g.depth, height), ceil_div(g.filters, width)]
    partial = PartialSums(k, g, lanes, math.prod(grid), tiles.count // (4 * _SUMMED))
    units, rows = partial.chunks * math.prod(grid), round_up(height, tile.rows)
    work = (tiles.count + 16) * _PLANES * (g.depth + 32) * partial.step
    workers = k.workers(units, work // FMAS_PER_WORK_UNIT)
    steps = [
        padded_stride(n, F32) for n in (_SUMMED * height + lanes, _SUMMED * width, rows * width)
    ]
    lengths = [*(_PLANES * step for step in steps), max(height, width)]
    memory, arrays = k.shared_scratch(F32, partial.size, workers, *lengths)
    for worker in k.parallel(workers):
        sources, grads, sums, zeros = arrays(worker)
        fill(k, zeros, lengths[-1], lanes)
        first, last = portion(units, worker, workers)
        for unit in k.loop(last, start=first):
            chunk, row_block, column_block = unravel(unit, [partial.chunks, *grid])
            channel, left = row_block * height, column_block * width
            depth, used = smaller(g.depth - channel, height), smaller(g.filters - left, width)
            start, stop = portion(tiles.count, chunk, partial.chunks)
            block = even_block_length(stop - start, _SUMMED, 1)
            # Without tiles, one empty block still clears the sums.
            for top in k.loop(where(stop > start, stop, start + 1), start=start, step=block):
                count = smaller(stop - top, block)
                for i in k.loop(count):
                    tiles.transform(
                        top + i, 6, (x + channel, zeros), depth, sources + i * height, steps[0]
                    )
                    tiles.transform(
                        top + i, 4, (dy + left, zeros), used, grads + i * width, steps[1]
                    )
                for plane in k.loop(_PLANES):
                    a, b, c = (
                        m + plane * n for m, n in zip((sources, grads, sums), steps, strict=True)
                    )
                    operands = (a, 1, height), (b, width), (c, width)
                    block_product(tile, (depth, used, count), g.filters, *operands, top > start)
            for i in k.loop(depth):
                for j in k.loop(used, step=lanes):
                    target = partial.row(memory, chunk, 0, channel + i) + (left + j)
                    read = _loads(sums + (i * width + j), steps[2], lanes)
                    transform_2d(
                        winograd_transforms.weight_gradient,
                        6,
                        read,
                        _strided(target, g.depth * partial.step),
                    )
    partial.finish(memory, dw)
