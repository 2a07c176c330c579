"""Any convolution as a product: a block of pixels' patches is gathered, and stays in the cache."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ortgrad.kernels.conv.panels import (
    even_blocks,
    fill,
    panel_product,
    staggered,
)
from ortgrad.kernels.conv.stencils import Geometry, Stencil, unravel
from ortgrad.kernels.conv.weights import PartialSums, filter_taps, lane_numbers, read_taps
from ortgrad.kernels.endings import Ending
from ortgrad.kernels.kernel import Kernel, portion
from ortgrad.kernels.language import I32, Int, Lanes, ceil_div, least, most, round_up, where
from ortgrad.kernels.memory import Pointer
from ortgrad.kernels.polynomial import estimate
from ortgrad.kernels.tiles import MULTIPLICATIONS_PER_ELEMENT, Tile, block_product

_PIXELS = 48  # In a block of the result: whole tiles of any height.
# A block of the weight's gradient: the pixels that are summed at once, its rows and its columns.
_SUMMED, _ROWS, _COLUMNS = 128, 384, 192
_SHORT_ROW = 192
_FEWEST_FILTERS = 192  # In a share of them.


class _Patches:
    """A patch is what one pixel reads of one group: line after line, each of `run` elements."""

    def __init__(self, k: Kernel, g: Geometry, x: Pointer) -> None:
        self.k, self.g, self.x, self.lanes = k, g, x, k.processor.lanes(x.kind)
        self.stencil = Stencil(k, g, longest=g.kernel[-1] if g.groups == 1 else 1)
        self.run = self.stencil.span * g.depth

    def room(self, lines: int) -> int:
        return staggered((lines - 1) * self.run + round_up(self.run, self.lanes), self.x.kind)

    def copy(self, patch: Pointer, point: Sequence[Any], group: Any, first: Any, last: Any) -> None:
        """Whole vectors are written, so each line runs over into the place of the next."""
        k, g, stencil, whole = self.k, self.g, self.stencil, Lanes(self.lanes)
        for line in k.loop(last, start=first):
            row, exists, place = stencil.read(point, line)
            source = self.x + ((row + place) * g.source[-1] + group * g.depth)
            target = patch + (line - first) * self.run
            inside = exists & (place >= 0) & (place + stencil.span <= stencil.width)
            with k.when(inside):
                for j, active in k.vectors(self.run, self.lanes):
                    (target + j).store((source + j).load(active), whole)
            with k.when(~inside):
                stop = where(exists, least(stencil.width - place, stencil.span), 0)
                bounds = (least(most(n, 0), stencil.span) * g.depth for n in (-place, stop))
                low, high = (bound.to(I32) for bound in bounds)
                for j in k.loop(self.run, step=self.lanes):
                    at = k.vector(range(self.lanes), I32) + k.index(j).to(I32)
                    active = Lanes(self.lanes, (at >= low) & (at < high))
                    (target + j).store((source + j).load(active), whole)


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, ending: Ending) -> None:
    patches = _Patches(k, g, x)
    stencil, tile = patches.stencil, Tile.best(k, x.kind, _PIXELS, g.filters)
    points, room = math.prod(stencil.grid), patches.room(stencil.lines)
    height = even_blocks(points, _PIXELS, tile.rows)
    blocks, across = ceil_div(points, height), round_up(g.filters, tile.columns)
    work = points * g.groups * across * (g.taps * g.depth + 16) // MULTIPLICATIONS_PER_ELEMENT
    # With few pixels the filters are shared out too, though each share gathers the patches anew.
    shares = max(
        min(across // _FEWEST_FILTERS, 32 * _PIXELS // max(estimate(g.pixels) * g.groups, 1)), 1
    )
    grid, length = [shares, blocks, g.groups], g.taps * g.depth
    workers = k.workers(math.prod(grid), work)
    packed, arrays = k.shared_scratch(
        x.kind, g.groups * across * length, workers, _PIXELS * room, _PIXELS * tile.columns
    )

    def panel(group: Any, first: Any) -> Pointer:
        return packed + (group * across + first) * length

    # A filter's channels are adjacent in the weight, unless it is transposed.
    runs, run = (g.depth, g.taps) if g.transposed else (1, length)
    parts = [g.groups, runs, ceil_div(g.filters, tile.lanes)]
    for unit in k.share(math.prod(parts), g.groups * across * length):
        group, channel, number = unravel(unit, parts)
        j = number * tile.lanes
        top = panel(group, j - j % tile.columns) + j % tile.columns
        numbers = lane_numbers(j, tile.lanes, g.filters)
        for i, vector in read_taps([filter_taps(w, g, group, channel, n) for n in numbers], run):
            row = stencil.slots[i % g.taps] * g.depth + channel + i // g.taps
            (top + row * tile.columns).store(vector, Lanes(tile.lanes))
    for worker in k.parallel(workers):
        gathered, sums = arrays(worker)
        first, last = portion(math.prod(grid), worker, workers)
        for unit in k.loop(last, start=first):
            share, block, group = unravel(unit, grid)
            left, right = (n * tile.columns for n in portion(across // tile.columns, share, shares))
            top = block * height
            count = least(points - top, height)
            for phase in stencil.phases():
                for i in k.loop(round_up(count, tile.rows)):
                    point = unravel(least(top + i, points - 1), stencil.grid)
                    patches.copy(gathered + i * room, point, group, phase.first, phase.last)
                depth = (phase.last - phase.first) * patches.run
                for j in k.loop(right, start=left, step=tile.columns):
                    weights = panel(group, j) + phase.first * (patches.run * tile.columns)
                    for width in tile.widths(k, g.filters - j, g.filters):
                        panel_product(tile, width, count, depth, (gathered, room), weights, sums)
                    for i in k.loop(count):
                        pixel, exists = stencil.target(unravel(top + i, stencil.grid), phase)
                        with k.when(exists):
                            place = pixel, group * g.filters + j, tile.used(g.filters, j)
                            ending.finish_run(sums + i * tile.columns, *place, g.filters)


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    """The patches' transpose times `dy`."""
    patches = _Patches(k, g, x)
    stencil = patches.stencil
    lines = even_blocks(stencil.lines, max(_ROWS // patches.run, 1), 1)
    tile = Tile.best(k, x.kind, lines * patches.run, g.filters)
    width = min(even_blocks(g.filters, _COLUMNS, tile.columns), round_up(g.filters, tile.lanes))
    grid = [g.groups, ceil_div(stencil.lines, lines), ceil_div(g.filters, width)]
    pixels, rows = k.size(g.pixels), round_up(lines * patches.run, tile.rows)
    partial = PartialSums(k, g, tile.lanes, math.prod(grid), pixels // (2 * _SUMMED))
    room, step = max(patches.room(lines), staggered(rows, x.kind)), staggered(width, x.kind)
    units = partial.chunks * math.prod(grid)
    work = (pixels + 16) * g.groups * g.taps * g.depth * partial.step
    workers = k.workers(units, work // MULTIPLICATIONS_PER_ELEMENT)
    memory, arrays = k.shared_scratch(
        x.kind, partial.size, workers, _SUMMED * room, _SUMMED * step, rows * step
    )
    whole = Lanes(tile.lanes)
    # Short rows are read where they lie, if no tile would reach past their ends.
    dy_in_place = g.filters % tile.lanes == 0 and g.groups * g.filters <= _SHORT_ROW
    x_in_place = g.is_pointwise and g.depth % tile.rows == 0 and g.groups * g.depth <= _SHORT_ROW
    for worker in k.parallel(workers):
        gathered, slopes, sums = arrays(worker)
        fill(k, gathered, _SUMMED * room, tile.lanes)  # Rows to spare must not be subnormal.
        first, last = portion(units, worker, workers)
        for unit in k.loop(last, start=first):
            chunk, group, down, across = unravel(unit, [partial.chunks, *grid])
            line, left = down * lines, across * width
            end, used = least(line + lines, stencil.lines), least(g.filters - left, width)
            start, stop = portion(pixels, chunk, partial.chunks)
            fill(k, sums, rows * step, tile.lanes)
            for top in k.loop(stop, start=start, step=_SUMMED):
                count = least(stop - top, _SUMMED)
                a = x + (top * g.source[-1] + group * g.depth), 1, g.groups * g.depth
                b = dy + (top * g.result[-1] + group * g.filters + left), g.groups * g.filters
                if not x_in_place:
                    a = gathered, 1, room
                    for i in k.loop(count):
                        point = unravel(top + i, stencil.grid)
                        patches.copy(gathered + i * room, point, group, line, end)
                if not dy_in_place:
                    for i in k.loop(count):
                        for j, active in k.vectors(used, tile.lanes, g.filters):
                            row = (b[0] + (i * b[1] + j)).load(active)
                            (slopes + (i * step + j)).store(row, whole)
                    b = slopes, step
                sizes: tuple[Int, Int, Int] = (end - line) * patches.run, used, count
                block_product(tile, sizes, g.filters, a, b, (sums, step), adds=True)
            for i in k.loop((end - line) * patches.run):
                target = partial.row(memory, chunk, group, line * patches.run + i) + left
                for j in k.loop(used, step=tile.lanes):
                    (target + j).store((sums + (i * step + j)).load(whole), whole)
    partial.finish(memory, dw)
