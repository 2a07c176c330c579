"""Direct convolution as a matrix product, on patches that are gathered a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ortgrad.kernels.codegen.kernel import Kernel, portion
from ortgrad.kernels.codegen.language import (
    I32,
    Int,
    Lanes,
    ceil_div,
    larger,
    round_up,
    smaller,
    where,
)
from ortgrad.kernels.codegen.pointers import Pointer
from ortgrad.kernels.schedules.conv.stencils import Geometry, Stencil, unravel
from ortgrad.kernels.schedules.conv.weight_layout import (
    PartialSums,
    filter_taps,
    lane_numbers,
    read_taps,
)
from ortgrad.kernels.schedules.matmul.epilogues import Epilogue
from ortgrad.kernels.schedules.matmul.micro_kernel import (
    FMAS_PER_WORK_UNIT,
    Tile,
    block_product,
    panel_product,
)
from ortgrad.kernels.schedules.scratch import even_block_length, fill, padded_stride
from ortgrad.kernels.symbolic.polynomial import estimate

_PIXELS = 48  # The pixels in a block of the result. Every tile height divides it.
# A block of the weight's gradient has this many summed pixels, rows and columns.
_SUMMED, _ROWS, _COLUMNS = 128, 384, 192
_SHORT_ROW = 192
_MIN_FILTERS = 192  # The fewest filters that a worker takes when the filters are split.


class _Patches:
    """Gathers patches. A patch is one pixel's window in one group, as lines of `run` elements."""

    def __init__(self, k: Kernel, g: Geometry, x: Pointer) -> None:
        self.k, self.g, self.x, self.lanes = k, g, x, k.processor.lanes(x.kind)
        self.stencil = Stencil(k, g, longest=g.kernel[-1] if g.groups == 1 else 1)
        self.run = self.stencil.span * g.depth

    def scratch_size(self, lines: int) -> int:
        return padded_stride((lines - 1) * self.run + round_up(self.run, self.lanes), self.x.kind)

    def copy(self, patch: Pointer, point: Sequence[Any], group: Any, first: Any, last: Any) -> None:
        """Copy a patch's lines. Full vectors are written, so each spills into the next's space."""
        k, g, stencil, unmasked = self.k, self.g, self.stencil, Lanes(self.lanes)
        for line in k.loop(last, start=first):
            row, exists, column = stencil.read(point, line)
            source = self.x + ((row + column) * g.source[-1] + group * g.depth)
            target = patch + (line - first) * self.run
            inside = exists & (column >= 0) & (column + stencil.span <= stencil.width)
            with k.when(inside):
                for j, active in k.vector_loop(self.run, self.lanes):
                    (target + j).store((source + j).load(active), unmasked)
            with k.when(~inside):
                stop = where(exists, smaller(stencil.width - column, stencil.span), 0)
                bounds = (smaller(larger(n, 0), stencil.span) * g.depth for n in (-column, stop))
                low, high = (bound.to(I32) for bound in bounds)
                for j in k.loop(self.run, step=self.lanes):
                    at = k.vector(range(self.lanes), I32) + k.index(j).to(I32)
                    active = Lanes(self.lanes, (at >= low) & (at < high))
                    (target + j).store((source + j).load(active), unmasked)


def convolve(k: Kernel, g: Geometry, x: Pointer, w: Pointer, epilogue: Epilogue) -> None:
    patches = _Patches(k, g, x)
    stencil, tile = patches.stencil, Tile.best(k, x.kind, _PIXELS, g.filters)
    points, patch_stride = math.prod(stencil.grid), patches.scratch_size(stencil.lines)
    height = even_block_length(points, _PIXELS, tile.rows)
    blocks, padded_filters = ceil_div(points, height), round_up(g.filters, tile.columns)
    work = points * g.groups * padded_filters * (g.taps * g.depth + 16) // FMAS_PER_WORK_UNIT
    # With few pixels the filters are split too, although each part gathers the patches again.
    filter_parts = max(
        min(padded_filters // _MIN_FILTERS, 32 * _PIXELS // max(estimate(g.pixels) * g.groups, 1)),
        1,
    )
    grid, length = [filter_parts, blocks, g.groups], g.taps * g.depth
    workers = k.workers(math.prod(grid), work)
    packed, arrays = k.shared_scratch(
        x.kind,
        g.groups * padded_filters * length,
        workers,
        _PIXELS * patch_stride,
        _PIXELS * tile.columns,
    )

    def panel(group: Any, first: Any) -> Pointer:
        return packed + (group * padded_filters + first) * length

    # A filter's channels are adjacent in the weight, unless it is transposed.
    runs, run = (g.depth, g.taps) if g.transposed else (1, length)
    parts = [g.groups, runs, ceil_div(g.filters, tile.lanes)]
    for unit in k.parallel_loop(math.prod(parts), g.groups * padded_filters * length):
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
            filter_part, block, group = unravel(unit, grid)
            left, right = (
                n * tile.columns
                for n in portion(padded_filters // tile.columns, filter_part, filter_parts)
            )
            top = block * height
            count = smaller(points - top, height)
            for phase in stencil.phases():
                for i in k.loop(round_up(count, tile.rows)):
                    point = unravel(smaller(top + i, points - 1), stencil.grid)
                    patches.copy(gathered + i * patch_stride, point, group, phase.first, phase.last)
                depth = (phase.last - phase.first) * patches.run
                for j in k.loop(right, start=left, step=tile.columns):
                    weights = panel(group, j) + phase.first * (patches.run * tile.columns)
                    for width in tile.widths(k, g.filters - j, g.filters):
                        panel_product(
                            tile, width, count, depth, (gathered, patch_stride), weights, sums
                        )
                    for i in k.loop(count):
                        pixel, exists = stencil.target(unravel(top + i, stencil.grid), phase)
                        with k.when(exists):
                            target = pixel, group * g.filters + j, tile.used(g.filters, j)
                            epilogue.apply_to_row(sums + i * tile.columns, *target, g.filters)


def weight_gradient(k: Kernel, g: Geometry, x: Pointer, dy: Pointer, dw: Pointer) -> None:
    """Compute the weight's gradient as the transposed patches times `dy`."""
    patches = _Patches(k, g, x)
    stencil = patches.stencil
    lines = even_block_length(stencil.lines, max(_ROWS // patches.run, 1), 1)
    tile = Tile.best(k, x.kind, lines * patches.run, g.filters)
    width = min(
        even_block_length(g.filters, _COLUMNS, tile.columns), round_up(g.filters, tile.lanes)
    )
    grid = [g.groups, ceil_div(stencil.lines, lines), ceil_div(g.filters, width)]
    pixels, rows = k.size(g.pixels), round_up(lines * patches.run, tile.rows)
    partial = PartialSums(k, g, tile.lanes, math.prod(grid), pixels // (2 * _SUMMED))
    patch_stride, step = (
        max(patches.scratch_size(lines), padded_stride(rows, x.kind)),
        padded_stride(width, x.kind),
    )
    units = partial.chunks * math.prod(grid)
    work = (pixels + 16) * g.groups * g.taps * g.depth * partial.step
    workers = k.workers(units, work // FMAS_PER_WORK_UNIT)
    memory, arrays = k.shared_scratch(
        x.kind, partial.size, workers, _SUMMED * patch_stride, _SUMMED * step, rows * step
    )
    unmasked = Lanes(tile.lanes)
    # Short rows are read in place, provided that no tile reads past their ends.
    dy_in_place = g.filters % tile.lanes == 0 and g.groups * g.filters <= _SHORT_ROW
    x_in_place = g.is_pointwise and g.depth % tile.rows == 0 and g.groups * g.depth <= _SHORT_ROW
    for worker in k.parallel(workers):
        gathered, packed_dy, sums = arrays(worker)
        # The padding rows must not hold subnormals.
        fill(k, gathered, _SUMMED * patch_stride, tile.lanes)
        first, last = portion(units, worker, workers)
        for unit in k.loop(last, start=first):
            chunk, group, row_block, column_block = unravel(unit, [partial.chunks, *grid])
            line, left = row_block * lines, column_block * width
            end, used = smaller(line + lines, stencil.lines), smaller(g.filters - left, width)
            start, stop = portion(pixels, chunk, partial.chunks)
            fill(k, sums, rows * step, tile.lanes)
            for top in k.loop(stop, start=start, step=_SUMMED):
                count = smaller(stop - top, _SUMMED)
                a = x + (top * g.source[-1] + group * g.depth), 1, g.groups * g.depth
                b = dy + (top * g.result[-1] + group * g.filters + left), g.groups * g.filters
                if not x_in_place:
                    a = gathered, 1, patch_stride
                    for i in k.loop(count):
                        point = unravel(top + i, stencil.grid)
                        patches.copy(gathered + i * patch_stride, point, group, line, end)
                if not dy_in_place:
                    for i in k.loop(count):
                        for j, active in k.vector_loop(used, tile.lanes, g.filters):
                            row = (b[0] + (i * b[1] + j)).load(active)
                            (packed_dy + (i * step + j)).store(row, unmasked)
                    b = packed_dy, step
                sizes: tuple[Int, Int, Int] = (end - line) * patches.run, used, count
                block_product(tile, sizes, g.filters, a, b, (sums, step), accumulate=True)
            for i in k.loop((end - line) * patches.run):
                target = partial.row(memory, chunk, group, line * patches.run + i) + left
                for j in k.loop(used, step=tile.lanes):
                    (target + j).store((sums + (i * step + j)).load(unmasked), unmasked)
    partial.finish(memory, dw)
